"""Avro and Protobuf on Kafka. What needs no outage or password runs on a real registry too."""

import base64
import datetime as dt
import json
import logging
import subprocess
import sys
import threading
import time
import traceback
import uuid

import pytest
from support import append, oracle, query, read_ndjson, refusal, rows_of, run_rows

import ubik_duck

for module in ("fastavro", "pyruhvro", "grpc_tools", "confluent_kafka.schema_registry"):
    pytest.importorskip(module)
from confluent_kafka.schema_registry.common.serde import SchemaId  # noqa: E402
from google.protobuf import descriptor_pb2, json_format  # noqa: E402
from support.avro import BATCHED, ONE_BY_ONE, StandIn, encoded, framed, logical, of_every_type, record  # noqa: E402
from support.framed import Topic, message_class  # noqa: E402

from scripts import kafka_broker, local_ray  # noqa: E402
from scripts.loopback import free_port  # noqa: E402
from ubik_duck.connectors.kafka import writers  # noqa: E402
from ubik_duck.formats.protobuf import descriptors  # noqa: E402
from ubik_duck.runtime.cautions import about_options  # noqa: E402

pytestmark = pytest.mark.xdist_group("kafka")
real_broker = pytest.mark.skipif(not kafka_broker.can_run(), reason="needs a real broker, and so Java and Maven")
V, VS = record(v="int"), record(v="long", s="string")
SPELLED = "SELECT COLUMNS(*)::VARCHAR, typeof(COLUMNS(*)) FROM "


@pytest.fixture
def stand_in():
    with StandIn() as running:
        yield running


@pytest.fixture(params=["stand_in", pytest.param("apicurio", marks=pytest.mark.long)])
def topic(request, cluster):
    return Topic(cluster, request.getfixturevalue(request.param))


@pytest.fixture
def mocked(cluster, stand_in):
    return Topic(cluster, stand_in)


@pytest.mark.parametrize("cases", [BATCHED, pytest.param(BATCHED + ONE_BY_ONE, marks=pytest.mark.long)], ids=len)
def test_every_type_and_every_cut(topic, cases):
    schema, rows, sql = of_every_type(cases)
    first, *rest = topic.avro(schema, *rows)
    spoiled = [*(first[:size] for size in range(1, len(first))), first + b"\0"]
    topic.send(first, *spoiled, *rest)
    stream = topic.stream(SPELLED + "e", on_error="skip")
    assert rows_of(stream.arrow()) == query(oracle(), f"{SPELLED}({sql})")
    assert stream.stats.bad_row == len(spoiled)


def test_several_schemas_and_foreign_messages(topic, tmp_path):
    (one, three), (two,) = topic.avro(V, {"v": 1}, {"v": 3}), topic.avro(VS, {"v": 2**40, "s": "a"})
    proto = topic.register('syntax = "proto3"; message M { int32 v = 1; }')
    foreign = [b'{"v": 9}', framed(999_999, b"\2"), framed(2**32 - 1, b"\2"), framed(proto, b"\0"), one[:5] + two[5:-2]]
    topic.send(one, None, two, *foreign, three, key="k")
    stream = topic.stream(
        "SELECT *, _offset, _key FROM e", changelog="none", on_error="skip", rejects=tmp_path / "bad.ndjson"
    )
    got = [(row["v"], row["s"], row["_offset"], row["_key"]) for row in stream.rows()]
    assert got == [(1, None, 0, "k"), (2**40, "a", 2, "k"), (3, None, 8, "k")]
    assert (stream.stats.bad_row, stream.stats.tombstones) == (5, 1)
    assert [row["raw"] for row in read_ndjson(tmp_path / "bad.ndjson")][:2] == ['{"v": 9}', r"\x00\x00\x0FB?\x02"]
    assert "offset 3: it lacks a schema registry's framing" in refusal("BAD_ROW", topic.rows, changelog="none").message


@pytest.mark.long
def test_references_and_a_newest_schema_that_is_not_used_yet(topic):
    names = [uuid.uuid4().hex for _ in range(2)]
    city, address = record("geo.City", name="string"), record("geo.Address", city="City")
    topic.register(city, names[0])
    topic.register(address, names[1], **{"geo.City": names[0]})
    number = topic.register(record(home="geo.Address"), **{"geo.Address": names[1]})
    topic.register(record(later=["null", "int"]), f"{topic.name}-value")
    assert topic.stream("FROM e").arrow().column_names == ["later"]
    topic.send(framed(number, encoded("string", "Oslo")))
    assert topic.rows("SELECT home.city.name, later FROM e") == [("Oslo", None)]


def test_a_compatible_schema_in_mid_run(topic):
    old = record(v="int", gone="string", at=record("At", x="int", z="int"))
    new = record(added="string", v="long", at=record("At", y="string", x="int"))
    topic.send(*topic.avro(old, {"v": 1, "gone": "g", "at": {"x": 1, "z": 1}}))
    named = topic.stream('SELECT v, gone, "at".x, "at".z FROM e', follow=True)
    with named, topic.stream("FROM e", follow=True) as starred:
        assert rows_of(next(named)) == [(1, "g", 1, 1)]
        assert rows_of(next(starred)) == [(1, "g", {"x": 1, "z": 1})]
        topic.send(*topic.avro(new, {"added": "a", "v": 2, "at": {"x": 2, "y": "y"}}))
        assert rows_of(next(named)) == [(2, None, 2, None)]
        assert "a new column, added" in refusal("SOURCE_CHANGED", next, starred).message


@pytest.mark.long
def test_a_late_row_is_recorded_as_json(mocked, tmp_path):
    schema = record(ts=logical("long", "timestamp-millis"), v="int")
    mocked.send(*mocked.avro(schema, {"ts": 120_000, "v": 1}, {"ts": 0, "v": 2}))
    sql = "SELECT sum(v) FROM e GROUP BY TUMBLE(ts, INTERVAL 1 MINUTE)"
    assert mocked.rows(sql, watermark_delay="0s", rejects=tmp_path / "late.ndjson") == [(1,)]
    assert json.loads(read_ndjson(tmp_path / "late.ndjson")[0]["raw"])["v"] == 2


@pytest.mark.long
def test_a_framed_topic_says_what_it_needs(mocked):
    mocked.send(*mocked.avro(V, {"v": 1}))
    for options in ({}, {"schema_registry": mocked.registry.url}):
        error = refusal("SOURCE_ERROR", run_rows, "SELECT v FROM e", mocked.url, **options)
        assert "format='avro'" in error.hint and "schema_registry" in error.hint
    assert "needs schema_registry" in refusal("USAGE", run_rows, "FROM e", mocked.url, format="avro").message
    mocked.send({"v": 2})
    assert "schema_registry" in refusal("BAD_ROW", run_rows, "FROM e", mocked.url).message
    assert run_rows("FROM e", mocked.url, on_error="skip") == [(2,)]


@pytest.mark.long
def test_each_stream_has_its_own_registry(cluster, mocked, tmp_path):
    with StandIn() as second:
        other = Topic(cluster, second)
        mocked.send(*mocked.avro(V, {"v": 1}))
        other.send(*other.avro(record(s="string", v="int"), {"v": 2, "s": "a"}))
        streams = {name: {"source": each.url, **each.options} for name, each in (("a", mocked), ("b", other))}
        with ubik_duck.stream("SELECT v FROM a UNION ALL SELECT v FROM b", streams=streams) as stream:
            assert not list(about_options(stream._job))
            assert sorted(row["v"] for row in stream.rows()) == [1, 2]
    with ubik_duck.stream("FROM e", append(tmp_path / "e.ndjson", [{"v": 1}]), schema_registry=second.url) as stream:
        assert "schema_registry has no effect" in next(iter(about_options(stream._job)))


@pytest.mark.long
@pytest.mark.parametrize("resumed", [False, True])
def test_an_outage_is_waited_out(mocked, tmp_path, monkeypatch, resumed):
    registry, options = mocked.registry, {"checkpoint": tmp_path / "job.duckdb", "on_error": "skip"}
    monkeypatch.setattr(writers, "_PATIENCE", 0)
    mocked.send(*mocked.avro(V, {"v": 1}))
    later = mocked.avro(VS, {"v": 2, "s": "a"})

    def come_back():
        while registry.refusals < 5:
            time.sleep(0.05)
        registry.is_down = False

    def go_down():
        registry.is_down = True
        mocked.send(*later)
        threading.Thread(target=come_back, daemon=True).start()

    if resumed:
        assert mocked.rows("SELECT v FROM e", **options) == [(1,)]
        go_down()
    with mocked.stream("SELECT v FROM e", follow=True, **options) as stream, pytest.warns(match="The job waits for it"):
        batches = iter(stream)
        if not resumed:
            assert rows_of(next(batches)) == [(1,)]
            go_down()
        assert rows_of(next(batches)) == [(2,)]
    assert not stream.stats.bad_row
    registry.is_down = True
    assert "does not answer" in refusal("SOURCE_ERROR", mocked.rows).message


@pytest.mark.long
def test_a_real_registry_restarts(cluster, apicurio, tmp_path):
    topic = Topic(cluster, apicurio)
    topic.send(*topic.avro(V, {"v": 1}))
    later = topic.avro(VS, {"v": 2, "s": "a"})
    with topic.stream("SELECT v FROM e", follow=True) as stream, pytest.warns(match="The job waits for it"):
        assert rows_of(next(batches := iter(stream))) == [(1,)]
        apicurio.stop()
        topic.send(*later)
        (starting := threading.Thread(target=apicurio.start)).start()
        assert rows_of(next(batches)) == [(2,)]
        starting.join()
    wrong_path = apicurio.url.replace("ccompat", "other")
    assert "cannot be used" in refusal("SOURCE_ERROR", topic.rows, schema_registry=wrong_path).message


@pytest.mark.long
def test_a_password_is_asked_for_and_kept_secret(mocked, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    mocked.send(*mocked.avro(V, {"v": 1}))
    url, mocked.registry.user_info, said = mocked.registry.url, "me:hunter2/@", []
    wrong = [url, url.replace("//", "//me:hunter2@"), {"url": url, "basic.auth.user.info": "me:hunter2"}]
    for settings in wrong:
        error = refusal("SOURCE_ERROR", mocked.rows, schema_registry=settings)
        assert "wants a password" in error.message and "basic.auth.user.info" in error.hint
        said += traceback.format_exception(error)
    for settings in ({"url": url, "me:hunter2": ""}, {"url": "me:hunter2@host"}):
        said += traceback.format_exception(refusal("USAGE", mocked.rows, schema_registry=settings))
    right = [url.replace("//", f"//me:hunter2{end}@") for end in ("%2F%40", "/@")]
    for number, settings in enumerate([*right, {"url": url, "basic.auth.user.info": "me:hunter2/@", "timeout": "9"}]):
        stream = mocked.stream("FROM e", schema_registry=settings, checkpoint=tmp_path / f"{number}.duckdb")
        said += [str(stream.explain()), repr(stream)]
        assert stream.rows() == [{"v": 1}]
    said += [caplog.text, *(path.read_bytes().decode("latin-1") for path in tmp_path.iterdir() if path.is_file())]
    assert not [text for text in said if "hunter2" in text]


MONEY = 'syntax = "proto3"; package shop; message Money { int64 cents = 1; }'
ORDER = """syntax = "proto3"; package shop;
import "lib/money.proto"; import "google/protobuf/timestamp.proto"; import "google/protobuf/duration.proto";
import "google/protobuf/wrappers.proto"; import "google/protobuf/struct.proto"; import "google/protobuf/empty.proto";
import "google/type/date.proto";
message First { int32 v = 1; }
message Outer {
  message Order {
    enum State { NEW = 0; PAID = 1; }
    int32 v = 1; State state = 2; repeated Money prices = 3; map<string, Money> fees = 4; optional uint64 big = 5;
    google.protobuf.Timestamp ts = 6; google.protobuf.Duration took = 7; google.protobuf.BytesValue data = 8;
    google.protobuf.Struct extra = 9; google.protobuf.Empty mark = 10; google.type.Date day = 11; Order parent = 12;
    oneof payer { string card = 13; string bank = 14; }
  }
}"""


@pytest.mark.long
def test_protobuf_with_imports_indexes_and_well_known_types(topic):
    topic.register(MONEY, money := uuid.uuid4().hex)
    number = topic.register(ORDER, **{"lib/money.proto": money})
    order = {
        "v": 2, "state": "PAID", "prices": [{"cents": 5}], "fees": {"k": {"cents": 6}}, "big": 2**64 - 1, "took": "1.5s",
        "ts": "2026-01-02T03:04:05.006Z", "data": "/w==", "extra": {"a": [{"b": True}]}, "mark": {}, "bank": "b",
        "day": {"year": 2026, "month": 1, "day": 2}, "parent": {"v": 7},
    }  # fmt: skip
    kind = message_class({"lib/money.proto": MONEY, "main.proto": ORDER}, "shop.Outer.Order")
    body, nested = json_format.ParseDict(order, kind()).SerializeToString(), b"\x04\x02\x00"
    spoiled = [nested + body[:-1], b"\x02\x0a", b"\x04\x02", b"", nested + b"\x1a" + b"\xff" * 9 + b"\x01"]
    topic.send(*(framed(number, each) for each in (b"\0\x08\x01", nested + body, *spoiled, nested)))
    stream = topic.stream("FROM e", format="protobuf", on_error="skip")
    first, full, blank = stream.rows()
    assert full == order | {
        "fees": full["fees"], "ts": dt.datetime(2026, 1, 2, 3, 4, 5, 6000, dt.UTC), "took": full["took"], "data": b"\xff",
        "extra": '{"a": [{"b": true}]}', "mark": True, "day": dt.date(2026, 1, 2), "parent": '{"v": 7}', "card": None,
    }  # fmt: skip
    assert first == dict.fromkeys(full) | {"v": 1}
    assert blank == dict.fromkeys(full) | {"v": 0, "state": "NEW", "prices": [], "fees": blank["fees"]}
    assert stream.stats.bad_row == len(spoiled)
    sql = "SELECT fees['k'].cents, epoch(took) FROM e WHERE v = 2"
    assert topic.rows(sql, format="protobuf", on_error="skip") == [(6, 1.5)]


def proto(fields, more=""):
    return f'syntax = "proto3"; import "google/type/date.proto"; message M {{ {fields} }} {more}'


@pytest.mark.long
def test_a_protobuf_field_is_known_by_its_number(mocked, tmp_path):
    old = mocked.register(proto("int32 amt = 1; N at = 2; int32 gone = 3;", "message N { int32 x = 1; }"))
    new = mocked.register(proto("int64 amount = 1; N place = 2; string note = 3;", "message N { int32 lat = 1; }"))
    by_old, options = 'SELECT sum(amt), sum("at".x), count(gone) FROM e', {"checkpoint": tmp_path / "job.duckdb"}
    mocked.send(framed(old, b"\0\x08\x05\x12\x02\x08\x01"))
    mocked.rows(by_old, format="protobuf", flush=False, **options)
    mocked.send(framed(new, b"\0\x08\x07\x12\x02\x08\x02"))
    assert mocked.rows(by_old, format="protobuf", **options) == [(12, 3, 1)]
    assert mocked.rows("SELECT sum(amount), sum(place.lat), count(note) FROM e", format="protobuf") == [(12, 3, 1)]


@pytest.mark.long
def test_a_date_that_lacks_a_part_is_text(mocked):
    number = mocked.register(proto("google.type.Date day = 1;"))
    whole, birthday = b"\0\x0a\x07\x08\xea\x0f\x10\x03\x18\x0e", b"\0\x0a\x04\x10\x03\x18\x0e"
    mocked.send(*(framed(number, each) for each in (whole, birthday, b"\0\x0a\0")))
    assert mocked.rows(format="protobuf") == [("2026-03-14",), ("XXXX-03-14",), (None,)]
    assert "XXXX-03-14" in refusal("BAD_ROW", mocked.rows, format="protobuf", schema="day DATE").message


@pytest.mark.parametrize("format", ["avro", "json", pytest.param("protobuf", marks=pytest.mark.long)])
def test_an_id_is_a_number_or_a_guid_before_the_value_or_in_a_header(mocked, format):
    schema, body, indexes = {
        "avro": (V, encoded(V, {"v": 1}), b""),
        "json": ({"properties": {"v": {"type": "integer"}}}, b'{"v": 1}', b""),
        "protobuf": (proto("int32 v = 1;"), b"\x08\x01", b"\0"),
    }[format]
    number = mocked.register(schema)
    for written in (SchemaId("", number).id_to_bytes(), SchemaId("", guid=str(uuid.UUID(int=number))).guid_to_bytes()):
        mocked.send(written + indexes + body)
        mocked.send(body, None, headers=[("other", b"x"), ("__value_schema_id", written + indexes)])
    stream = mocked.stream("FROM e", format=format, changelog="none")
    assert (stream.rows(), stream.stats.tombstones) == ([{"v": 1}] * 4, 2)
    assert not list(about_options(stream._job))


def test_serialized_descriptors_need_no_compiler(mocked, monkeypatch):
    text = 'syntax = "proto3"; import "confluent/type/decimal.proto"; message M { confluent.type.Decimal d = 1; }'
    file = descriptor_pb2.FileDescriptorSet.FromString(descriptors.described({"default": text})).file[-1]
    mocked.registry.serialized[text] = base64.b64encode(file.SerializeToString()).decode()
    mocked.send(framed(mocked.register(text), b"\0\x0a\x02\x18\x03"))
    monkeypatch.delattr(descriptors, "_compiled")
    assert mocked.rows("SELECT d.scale FROM e", format="protobuf") == [(3,)]


@pytest.mark.long
def test_on_ray(mocked):
    pytest.importorskip("ray")
    mocked.send(*mocked.avro(V, {"v": 1}), b"\0", *mocked.avro(VS, {"v": 2, "s": "a"}))
    mocked.send(framed(mocked.register('syntax = "proto3"; message M { int32 v = 1; }'), b"\0\x08\x07"))
    script = f"""import ubik_duck, {local_ray.__name__} as local_ray
with local_ray.start(num_cpus=2, object_store_memory=200 * 2**20):
    for format in ("avro", "protobuf"):
        options = {mocked.options} | dict(format=format, executor="ray", on_error="skip")
        print("got", ubik_duck.stream("SELECT list(v) AS vs FROM e", "{mocked.url}", **options).rows())"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=140)
    assert [line for line in output.splitlines() if "got" in line] == ["got [{'vs': [1, 2]}]", "got [{'vs': [7]}]"]


WRITTEN = r"""SELECT true AS b, 1::UTINYINT AS i, 4294967295::UINTEGER AS u, 18446744073709551615::UBIGINT AS ub,
    (-5)::HUGEINT AS h, 1.5::FLOAT AS f, 'nan'::DOUBLE AS d, -1.25 AS n, 'é' AS s, '\xFF'::BLOB AS blob, NULL AS nothing_,
    'a'::ENUM('a') AS e, '{}'::JSON AS j, '00000000-0000-0000-0000-000000000007'::UUID AS id, DATE '12026-01-02' AS day,
    TIME '03:04:05.000006' AS t, TIMESTAMP_S '2026-01-02' AS ts, TIMESTAMPTZ '2026-01-02 03:04:05.000006+00' AS tz,
    TIMESTAMP_NS '2026-01-02 00:00:00.000000001' AS ns, [{x: DATE '2026-01-02', y: {z: [1, NULL]}}, NULL] AS l,
    MAP {'k': {x: 1.5}} AS m, [1, 2]::INT[2] AS pair, NULL::STRUCT(x INT) AS absent"""


@real_broker
@pytest.mark.long
def test_every_type_is_written_and_read_back(topic, tmp_path):
    source = append(tmp_path / "e.ndjson", [{"v": 1}])
    ubik_duck.stream(f"{WRITTEN} FROM e", source, to=topic.url, schema_registry=topic.registry.url).arrow()
    as_text = "SELECT COLUMNS(*)::VARCHAR FROM "
    assert topic.rows(as_text + "e") == query(oracle(), f"{as_text}({WRITTEN})")


@real_broker
@pytest.mark.long
def test_keys_and_tombstones_are_written(topic, tmp_path):
    source, sql = tmp_path / "e.ndjson", "SELECT k, sum(v) AS total FROM e GROUP BY k HAVING total < 5"
    options = {"to": topic.url, "emit": "changes", "checkpoint": tmp_path / "job.duckdb"}
    for v in (1, 2, 3):
        run_rows(sql, append(source, [{"k": "a", "v": v}]), schema_registry=topic.registry.url, **options)
    key = {"k": "a"}
    assert topic.written() == [(key, {"k": "a", "total": 1}), (key, {"k": "a", "total": 3}), (key, None)]
    for part, names in (("key", ["k"]), ("value", ["k", "total"])):
        schema = json.loads(topic.client.get_latest_version(f"{topic.name}-{part}").schema.schema_str)
        assert [field["name"] for field in schema["fields"]] == names
    assert "would now write json" in refusal("SINK_ERROR", run_rows, sql, source, **options).message


@real_broker
@pytest.mark.long
def test_the_jobs_own_registry_decides_what_is_written(cluster, mocked):
    mocked.send(*mocked.avro(V, {"v": 1}))
    as_avro, as_json = Topic(cluster, mocked.registry), Topic(cluster, mocked.registry)
    mocked.rows(to=as_avro.url)
    ubik_duck.stream("FROM e", streams={"e": {"source": mocked.url, **mocked.options}}, to=as_json.url).rows()
    assert as_avro.written() == cluster.committed(as_json.name) == [(None, {"v": 1})]


@real_broker
@pytest.mark.long
def test_an_incompatible_result_waits_in_the_checkpoint(cluster, apicurio, tmp_path):
    topic, source = Topic(cluster, apicurio), append(tmp_path / "e.ndjson", [{"v": 1}])
    topic.register(record("ubik.Value", v="string"), subject := f"{topic.name}-value")
    topic.client.set_compatibility(subject, "BACKWARD")
    options = {"to": topic.url, "schema_registry": apicurio.url, "checkpoint": tmp_path / "job.duckdb"}
    assert "incompatible" in refusal("SINK_ERROR", run_rows, "FROM e", source, **options).message
    topic.client.set_compatibility(subject, "NONE")
    run_rows("FROM e", source, **options)
    assert topic.written() == [(None, {"v": 1})]


@pytest.mark.parametrize(
    "column", ["INTERVAL 1 DAY AS c", "[MAP {1: 2}] AS c", "v + 1", "{'a b': 1} AS c", "1::UHUGEINT AS c", "v, v"]
)
def test_what_avro_cannot_hold_is_refused_at_plan_time(tmp_path, column):
    source, nowhere = append(tmp_path / "e.ndjson", [{"v": 1}]), f"127.0.0.1:{free_port()}"
    options = {"to": f"kafka://{nowhere}/t", "schema_registry": f"http://{nowhere}"}
    assert "Avro" in refusal("NOT_SUPPORTED", ubik_duck.stream, f"SELECT {column} FROM e", source, **options).message
