"""Debezium's envelopes in Avro and Protobuf. The messages are built here, in the forms that Confluent's converters use."""

import datetime as dt
from decimal import Decimal

import pytest
from support.avro import StandIn, framed, record
from support.framed import Topic, message_class

pytestmark = pytest.mark.long
UNAVAILABLE = "__debezium_unavailable_value"
PROTO = """syntax = "proto3"; import "confluent/type/decimal.proto"; import "google/protobuf/timestamp.proto";
    message Envelope {
        Value before = 1; Value after = 2; string op = 3;
        message Value { int32 id = 1; confluent.type.Decimal price = 2; google.protobuf.Timestamp at = 3; }
    }"""


@pytest.fixture
def topic(cluster):
    with StandIn() as registry:
        yield Topic(cluster, registry)


def envelope(**fields):
    return record("Envelope", before=["null", record("Value", **fields)], after=["null", "Value"], op="string")


def test_avro_with_a_new_column_and_a_new_schema_of_the_key(topic):
    day = {"type": "int", "connect.name": "io.debezium.time.Date"}
    first = envelope(id="int", note="bytes", days={"type": "array", "items": ["null", day]})
    second = envelope(id="int", note="bytes", days={"type": "array", "items": ["null", day]}, day=["null", day])
    for schema, key_schema, op, row in [
        (first, 1, "r", {"id": 1, "note": b"\xff", "days": []}),
        (first, 1, "r", {"id": 2, "note": b"", "days": []}),
        (second, 200, "u", {"id": 1, "note": UNAVAILABLE.encode(), "days": [1, None], "day": 2}),
        (second, 200, "d", {"id": 2, "note": b"", "days": [], "day": None}),
    ]:
        rows = {"before": row, "after": None} if op == "d" else {"before": None, "after": row}
        tombstones = [None] * (op == "d")
        topic.send(*topic.avro(schema, rows | {"op": op}), *tombstones, key=framed(key_schema, bytes([2 * row["id"]])))
    expected = [(1, b"\xff", [dt.date(1970, 1, 2), None], dt.date(1970, 1, 3))]
    assert topic.rows(changelog="debezium") == topic.rows(changelog="debezium", batch_rows=1) == expected
    assert topic.rows("SELECT id, _offset FROM e", changelog="debezium", key="id") == [(1, 2)]


def test_protobuf(topic):
    kind, number = message_class({"main.proto": PROTO}, "Envelope"), topic.register(PROTO)
    row = {"id": 1, "price": {"value": b"\xfb\x1e", "precision": 4, "scale": 2}, "at": {"seconds": 5}}
    messages = [kind(op="c", after={"id": 2}), kind(op="u", after=row), kind(op="d", before={"id": 2})]
    topic.send(*(framed(number, b"\0" + each.SerializeToString()) for each in messages))
    options = {"format": "protobuf", "changelog": "debezium", "key": "id", "schema": {"price": "DECIMAL(4,2)"}}
    assert topic.rows('SELECT id, price, epoch("at") FROM e', **options) == [(1, Decimal("-12.50"), 5)]


def test_a_key_whose_schemas_id_is_in_a_header_is_taken_whole(topic):
    for shop, number in [(0, 1), (0, 2)]:
        event = topic.avro(
            envelope(shop="int", id="int"), {"before": None, "after": {"shop": shop, "id": number}, "op": "c"}
        )
        topic.send(*event, key=bytes([2 * shop, 2 * number]), headers={"__key_schema_id": framed(1, b"")})
    assert topic.rows(changelog="debezium") == [(0, 1), (0, 2)]
