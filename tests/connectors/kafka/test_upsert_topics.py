"""A topic that is read as the table that its upserts and tombstones describe."""

import json
import random
import time

import pytest
from support import append, every, folded, oracle, query, refusal, rows_of, run_rows

import ubik_duck

for module in ("fastavro", "pyruhvro", "grpc_tools", "confluent_kafka.schema_registry"):
    pytest.importorskip(module)
from support.avro import StandIn, encoded, framed, record  # noqa: E402
from support.framed import Topic, message_class  # noqa: E402

from scripts import kafka_broker  # noqa: E402

pytestmark = pytest.mark.xdist_group("kafka")
real = pytest.mark.skipif(not kafka_broker.can_run(), reason="needs a real broker, and so Java and Maven")
AVRO = record(shop="string", id="long", v="long")
PROTO = 'syntax = "proto3"; message M { string shop = 1; int64 id = 2; int64 v = 3; }'
PROTO_KEY = 'syntax = "proto3"; message M { int64 id = 1; }'  # with another field number than in the value
TOTALS = "SELECT shop, count(*), sum(v), min(id) FROM e GROUP BY shop ORDER BY shop"


@pytest.fixture
def topic(cluster):
    with StandIn() as registry:
        yield Topic(cluster, registry)


def encoder(topic, schema):
    """Return a function from a row to its bytes. With no schema they are JSON."""
    if schema is None:
        return lambda row: json.dumps(row).encode()
    number = topic.register(schema)
    if not isinstance(schema, str):
        return lambda row: framed(number, encoded(schema, row))
    message = message_class({"m.proto": schema}, "M")
    return lambda row: framed(number, b"\0" + message(**row).SerializeToString())


def key_encoder(topic, kind):
    if kind in ("text", "binary"):
        return lambda row: str(row["id"]).encode() if kind == "text" else row["id"].to_bytes(8)
    if kind == "bare avro":
        encode = encoder(topic, {"type": "long"})
        return lambda row: encode(row["id"])
    return encoder(topic, {"json": None, "avro": record(id="long"), "protobuf": PROTO_KEY}[kind])


def by_duckdb(sql, rows):
    con = oracle()
    con.execute("CREATE TABLE e AS SELECT unnest(?, recursive := true)", [list(rows)])
    return query(con, sql)


@pytest.mark.parametrize(
    ("format", "keys", "key"),
    every(
        12,
        [
            ("json", "text", "id"),
            ("json", "json", "ID"),
            ("json", "binary", None),
            ("json", "text", "_key"),
            ("avro", "avro", None),
            ("avro", "avro", "id"),
            ("avro", "bare avro", "id"),
            ("avro", "text", "id"),
            ("avro", "json", "ID"),
            ("protobuf", "protobuf", "id"),
            ("protobuf", "text", "id"),
            ("protobuf", "binary", None),
        ],
    ),
)
def test_the_query_sees_the_latest_row_of_each_key(topic, tmp_path, format, keys, key):
    value_of = encoder(topic, {"json": None, "avro": AVRO, "protobuf": PROTO}[format])
    key_of, draw, table, changes = key_encoder(topic, keys), random.Random(1), {}, []
    options = {"format": format, "changelog": "upsert", "key": key, "checkpoint": tmp_path / "job.duckdb"}
    topic.send(None, key=key_of({"id": 999}))  # of a row that was never seen
    for _ in range(2):
        for _ in range(100):
            row = {"shop": draw.choice("abc"), "id": draw.randrange(120, 140), "v": draw.randrange(100)}
            table[row["id"]] = row if draw.random() < 0.7 else None
            deletion = draw.choice([None, b" null"]) if format == "json" else None
            value = value_of(row) if table[row["id"]] else deletion
            topic.cluster.producer.produce(topic.name, value, key_of({"id": row["id"]}), partition=0)
        topic.cluster.producer.flush(60)
        changes += topic.rows(TOTALS, emit="changes", batch_rows=60, **options)
        assert folded(changes) == by_duckdb(TOTALS, filter(None, table.values()))
    got = [row[:3] for row in topic.rows("FROM e ORDER BY id", **options | {"checkpoint": None})]  # less any _key
    assert got == by_duckdb("FROM e ORDER BY id", filter(None, table.values()))


def test_a_tombstone_needs_a_changelog(topic):
    topic.send({"v": 1}, None, key="k")
    error = refusal("BAD_ROW", run_rows, "FROM e", topic.url)
    assert "offset 1: it is a tombstone" in error.message
    assert "changelog='upsert'" in error.hint and "changelog='none'" in error.hint


@pytest.mark.long
@pytest.mark.parametrize("format", ["json", "avro"])
def test_a_message_that_lacks_its_key_is_a_bad_row(topic, format):
    value_of = encoder(topic, AVRO if format == "avro" else None)
    options = {"format": format, "changelog": "upsert"}
    topic.send(value_of({"shop": "a", "id": 1, "v": 1}), None)
    assert "offset 0: " in (message := refusal("BAD_ROW", topic.rows, **options).message) and "no key" in message
    topic.send(None, key=json.dumps({"id": 1}))
    topic.send(None, key=(1).to_bytes(8))
    assert "Leave key out" in refusal("BAD_ROW", topic.rows, key="shop, id", **options).hint
    for key, left, bad, tombstones in (("shop, id", [("a", 1, 1)], 3, 0), ("id", [], 2, 1)):
        stream = topic.stream("FROM e", key=key, on_error="skip", **options)
        assert (rows_of(stream.arrow()), stream.stats.bad_row, stream.stats.tombstones) == (left, bad, tombstones)


@pytest.mark.long
def test_keys_go_by_their_bytes_and_leave_types_alone(topic):
    for key, id in ((b"\xff", "1e3"), (rb"\xff", "null"), (b"x", "007")):
        topic.send({"id": id}, key=key)
    assert len(run_rows("FROM e", topic.url, changelog="upsert")) == 3
    for key in ("1e3", "null"):
        topic.send(None, key=key)
    topic.send(None, key='{"id": "7", "other": 1}')
    assert run_rows("FROM e", topic.url, changelog="upsert", key="id") == [("007",)]


@pytest.mark.long
def test_a_followed_topic_that_begins_empty(topic):
    with ubik_duck.stream("FROM e", topic.url, changelog="upsert", key="id", follow=True) as stream:
        topic.send(None, {"id": 1, "v": 2}, key="1")
        assert next(batches := iter(stream)).to_pylist() == [{"_op": "insert", "id": 1, "v": 2}]
        topic.send(None, key="1")
        assert next(batches).to_pylist() == [{"_op": "delete", "id": 1, "v": 2}]


@real
@pytest.mark.long
@pytest.mark.parametrize(
    ("columns", "format", "writing", "reading"),
    [
        ("k, sum(v) AS s", "json", {}, {"changelog": "upsert"}),
        ("k, sum(v) AS s", "json", {}, {"changelog": "upsert", "key": "k"}),
        ("k, sum(v) AS s", "avro", {}, {"changelog": "upsert"}),
        ("k, sum(v) AS s", "avro", {}, {"changelog": "upsert", "key": "k"}),
        ("sum(v) AS s", "json", {}, {}),
        ("sum(v) AS s", "avro", {"to_key": "s"}, {}),
    ],
)
def test_one_job_feeds_another(topic, tmp_path, columns, format, writing, reading):
    first, second = f"SELECT {columns} FROM e GROUP BY k HAVING s < 10", "SELECT count(*), sum(s) FROM e HAVING true"
    registry, rows = {"schema_registry": topic.registry.url} if format == "avro" else {}, []
    writing = writing | registry | {"to": topic.url, "emit": "changes", "checkpoint": tmp_path / "first.duckdb"}
    for step in range(3):
        rows += (new := [{"k": k, "v": k + step} for k in range(6)])
        run_rows(first, append(tmp_path / "e.ndjson", new), **writing)
        time.sleep(0.3)  # the broker writes a transaction's marker after it has answered
        got = run_rows(second, topic.url, format=format, checkpoint=tmp_path / "second.duckdb", **reading | registry)
        assert got == by_duckdb(second.replace("FROM e", f"FROM ({first})"), rows)
