"""Debezium's envelopes.

captured.ndjson is what Debezium 3.0.8 wrote for table.sql and changes.sql: the schemas, then each message's key and value.
"""

import base64
import json
import pickle
import random
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pytest
from support import append, every, in_any_order, oracle, query, read_ndjson, refusal, rows_of, run_rows
from support.jobs import OutTable

import ubik_duck
from ubik_duck.formats.debezium.payload import DebeziumRows
from ubik_duck.formats.payloads import JsonText

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
SCHEMAS, *MESSAGES = read_ndjson(HERE / "captured.ndjson")
UNAVAILABLE = "__debezium_unavailable_value"
DEBEZIUM = {"changelog": "debezium"}


def change(op, before=None, after=None):
    return {"before": before, "after": after, "op": op, "source": {"table": "e"}, "ts_ms": 1}


def described(envelope, **fields):
    row = {"type": "struct", "fields": [{"field": name, **kind} for name, kind in fields.items()]}
    return {"schema": {"fields": [row | {"field": "before"}, row | {"field": "after"}]}, "payload": envelope}


def unscaled(number):
    return base64.b64encode(number.to_bytes(number.bit_length() // 8 + 1, signed=True)).decode()


def decimal(precision, scale):
    parameters = {"scale": str(scale), "connect.decimal.precision": str(precision)}
    return {"type": "bytes", "name": "org.apache.kafka.connect.data.Decimal", "parameters": parameters}


def things():
    """The table as DuckDB has it after the same statements."""
    con, script = oracle(), (HERE / "table.sql").read_text()
    for theirs, ours in {
        "free numeric": "free double",
        "time(3)": "time",
        "timestamp(3)": "timestamp",
        "jsonb": "json",
        r"\x00ff5c": r"\x00\xff\x5c",
        "{1.5,NULL,-0.1}": "[1.5,NULL,-0.1]",
        " PRIMARY KEY": "",
        "ALTER TABLE": "--",
    }.items():
        script = script.replace(theirs, ours)
    con.execute(script + (HERE / "changes.sql").read_text().replace("\n", ";"))
    return con


@pytest.mark.parametrize("batch_rows", every(2, [100, 1]))
def test_real_envelopes_give_the_tables_values_and_types(tmp_path, batch_rows):
    source = append(tmp_path / "e.ndjson", [{"schema": SCHEMAS[1], "payload": value} for _, value in MESSAGES])
    sql = "SELECT COLUMNS(*)::VARCHAR, typeof(COLUMNS(*)) FROM things ORDER BY 1"
    assert run_rows(sql, source, key="id", batch_rows=batch_rows, **DEBEZIUM) == query(things(), sql)


@pytest.mark.long
@pytest.mark.parametrize("has_schemas", [True, False])
def test_a_topics_keys_find_the_rows(cluster, has_schemas):
    topic = cluster.topic(partitions=1)
    for pair in MESSAGES * 2:
        key, value = (
            each and json.dumps({"schema": schema, "payload": each} if has_schemas else each)
            for schema, each in zip(SCHEMAS, pair, strict=True)
        )
        cluster.send(topic, 0, [value], key=key)
    rows = run_rows("SELECT id, note, _offset FROM e ORDER BY id", cluster.url(topic), **DEBEZIUM)
    assert [row[:2] for row in rows] == query(things(), "SELECT id, note FROM things ORDER BY id")
    assert [row[2] % len(MESSAGES) for row in rows] == [0, 4, 7]


def random_changes(rng, table, *, is_full):
    def old(row):
        return row if is_full else {"id": row["id"], "k": None, "v": 0}

    for _ in range(25):
        new = {"id": rng.randrange(1, 8), "k": rng.choice("ab"), "v": rng.randrange(1, 4)}
        moved = table.pop(rng.choice(list(table))) if table and new["id"] not in table and rng.random() < 0.3 else None
        was = moved or table.pop(new["id"], None)
        if was and not moved and rng.random() < 0.4:
            yield from [change("d", old(was)), "null"] * rng.choice([1, 2])
        elif rng.random() < 0.04:
            table.clear()
            yield change("t")
        else:
            table[new["id"]] = new
            envelope = change("u", old(was) if is_full or moved else None, new) if was else change("c", None, new)
            yield from [envelope] * rng.choice([1, 2])


@pytest.mark.parametrize(
    ("key", "is_full", "has_schema"),
    every(6, [(*way, has) for has in (False, True) for way in ((None, True), ("id", True), ("id", False))]),
)
def test_each_run_gives_duckdbs_answer_though_changes_come_twice(tmp_path, key, is_full, has_schema):
    rng, table, sink, con = random.Random(f"{key}{is_full}"), {}, OutTable(tmp_path / "out.duckdb"), oracle()
    sql, number = "SELECT k, count(*), sum(v * id)::BIGINT FROM e GROUP BY k", {"type": "int32"}
    for _ in range(3):
        changes = random_changes(rng, table, is_full=is_full)
        if has_schema:
            changes = (described(e, id=number, k={"type": "string"}, v=number) if e != "null" else e for e in changes)
        source = append(tmp_path / "e.ndjson", changes)
        options = {"key": key, "batch_rows": rng.choice([7, 50]), "checkpoint": tmp_path / "job.duckdb"}
        ubik_duck.stream(sql, source, to=sink.to, **options, **DEBEZIUM).run()
        con.execute("CREATE OR REPLACE TABLE e (id BIGINT, k VARCHAR, v BIGINT)")
        con.executemany("INSERT INTO e VALUES ($id, $k, $v)", list(table.values())) if table else None
        assert in_any_order(sink.rows()) == in_any_order(query(con, sql))


def test_logical_types():
    def logical(name, kind="int64"):
        return {"type": kind, "name": name}

    variable = logical("io.debezium.data.VariableScaleDecimal", "struct")
    cases = [
        (decimal(38, 38), unscaled(1 - 10**38), f"'-0.{'9' * 38}'::DECIMAL(38,38)"),
        (decimal(38, 0), unscaled(10**38 - 1), f"{'9' * 38}::DECIMAL(38,0)"),
        (decimal(3, -2), unscaled(-129), "-12900::DECIMAL(5,0)"),
        (decimal(6, 2), 1234, "1234::DECIMAL(6,2)"),
        (decimal(78, 0), unscaled(-(2**200)), "-pow(2, 200)"),
        (variable, {"scale": 3, "value": unscaled(5)}, "0.005::DOUBLE"),
        (logical("org.apache.kafka.connect.data.Date", "int32"), -1, "DATE '1969-12-31'"),
        (logical("org.apache.kafka.connect.data.Time", "int32"), 86400000, "TIME '24:00:00'"),
        (logical("org.apache.kafka.connect.data.Timestamp"), 1, "TIMESTAMP '1970-01-01 00:00:00.001'"),
        (logical("io.debezium.time.NanoTime"), 61000000100, "'00:01:01.0000001'::TIME_NS"),
        (logical("io.debezium.time.NanoTimestamp"), 1, "'1970-01-01 00:00:00.000000001'::TIMESTAMP_NS"),
        (logical("com.example.Date", "int16"), 1, "1::SMALLINT"),
        ({"type": "struct", "fields": [{"field": "a/'b", **decimal(2, 1)}]}, {"a/'b": "AQ=="}, "{'a/''b': 0.1}"),
        ({"type": "map"}, {"a": 1}, """'{"a":1}'::JSON"""),
    ]
    fields, row, expected = ({f"c{i}": case[part] for i, case in enumerate(cases)} for part in range(3))
    sql = "SELECT COLUMNS(*)::VARCHAR, typeof(COLUMNS(*)) FROM "
    values = ", ".join(f"{value} AS {name}" for name, value in expected.items())
    found = run_rows(f"{sql} e", [described(change("r", None, row), **fields)], **DEBEZIUM)
    assert found == query(oracle(), f"{sql} (SELECT {values})")


@pytest.mark.long
def test_a_declared_type_takes_a_variable_decimal_exactly():
    kind, digits = {"type": "struct", "name": "io.debezium.data.VariableScaleDecimal"}, "12345678901234567890123"
    rows = [described(change("c", None, {"v": {"scale": 2, "value": unscaled(int(digits))}}), v=kind)]
    assert run_rows("FROM e", rows, schema={"v": "DECIMAL(30,2)"}, **DEBEZIUM) == [(Decimal(f"{digits}e-2"),)]


@pytest.mark.parametrize(("has_schema", "batch_rows"), every(4, [(True, 1), (True, 9), (False, 1), (False, 9)]))
def test_a_column_may_be_added(tmp_path, has_schema, batch_rows):
    number, price = {"type": "int32"}, unscaled(150) if has_schema else 1.5
    added = change("u", {"price": None, "v": 2, "id": 1}, {"id": 1, "v": 2, "price": price})
    rows = [described(change("c", None, {"id": i, "v": 2}), id=number, v=number) for i in (1, 2)]
    rows.append(described(added, id=number, v=number, price=decimal(4, 2)))
    source = append(tmp_path / "e.ndjson", rows if has_schema else [row["payload"] for row in rows])
    assert run_rows("FROM e ORDER BY id", source, batch_rows=batch_rows, **DEBEZIUM) == [(1, 2, 1.5), (2, 2, None)]


@pytest.mark.parametrize(("key", "batch_rows"), every(3, [("id", 1), ("id", 9), (None, 1), (None, 9)]))
def test_a_placeholder_keeps_the_old_value(key, batch_rows):
    rows = [{"id": 1 + (v > 2), "v": v, "note": "long", "tags": [7]} for v in (1, 2, 3, 4)]
    left_out = {"note": UNAVAILABLE, "tags": list(UNAVAILABLE.encode())}
    changes = [change("c", None, rows[0])]
    changes += [change("u", rows[i - 1] | (left_out if key else {}), rows[i] | left_out) for i in (1, 2, 3)]
    assert ubik_duck.stream("FROM e", changes, key=key, batch_rows=batch_rows, **DEBEZIUM).rows() == rows[-1:]


def test_what_changes_no_row_is_ignored():
    others = [
        {"ts_ms": 1},
        {"op": "m", "message": {"prefix": "p", "content": ""}},
        {"source": {}, "databaseName": "d", "ddl": "ALTER TABLE e", "tableChanges": []},
        {"status": "BEGIN", "id": "1:2", "event_count": None},
        {"schema": {"fields": []}, "payload": {"ts_ms": 1}},
        {"schema": None, "payload": None},
    ]
    with ubik_duck.stream("FROM e", [*others, change("c", None, {"op": "d", "payload": 1})], **DEBEZIUM) as stream:
        assert (stream.rows(), stream.stats.tombstones) == ([{"op": "d", "payload": 1}], 1)


ROW = {"id": 1, "k": "a", "v": 2}
BAD = [
    ("has no op", ROW, None),
    ("REPLICA IDENTITY FULL", change("u", None, ROW), None),
    ("does not have", change("d", {"id": 1, "k": None, "v": 0}), None),
    ("does not have", change("d", {"id": 1, "k": "", "v": 0}), "k"),
    ("not valid JSON", '{"op": "c", "after": {', None),
    ("has no op", "[1]", None),
    ("its op is x", change("x", None, ROW), None),
    ("its after is not a row", change("c", None, json.dumps(ROW)), None),
    ("no row in before", change("d"), "id"),
    ("placeholder for the value of k", change("c", None, ROW | {"id": 2, "k": UNAVAILABLE}), "id"),
    ("cannot take", change("u", ROW | {"v": "x"}, ROW | {"v": "y"}), None),
    ("cannot take", change("u", ROW, ROW | {"v": "y"}), "id"),
]


@pytest.mark.parametrize(("words", "record", "key"), every(4, BAD))
def test_a_bad_record_is_explained_and_can_be_skipped(tmp_path, words, record, key):
    source = append(tmp_path / "e.ndjson", [change("c", None, ROW), record])
    options = {"key": key, "schema": {"v": "INTEGER"}, **DEBEZIUM}
    assert words in refusal("BAD_ROW", run_rows, "FROM e", source, **options).message
    with ubik_duck.stream("FROM e", source, on_error="skip", rejects=tmp_path / "bad.ndjson", **options) as stream:
        assert (stream.rows(), stream.stats.bad_row) == ([ROW], 1)
    assert len(read_ndjson(tmp_path / "bad.ndjson")) == 1


def test_a_value_that_does_not_fit_its_schema_is_a_bad_row():
    rows = [described(change("c", None, {"v": text}), v=decimal(4, 2)) for text in ("AQ==", "no base64")]
    assert "its v does not fit" in refusal("BAD_ROW", run_rows, "FROM e", rows, **DEBEZIUM).message


def test_csv_is_refused(tmp_path):
    assert "CSV" in refusal("USAGE", run_rows, "FROM e", append(tmp_path / "e.csv", ["op", "c"]), **DEBEZIUM).message


@pytest.mark.long
def test_envelopes_may_have_types_already():
    table = pa.Table.from_pylist([change("c", None, ROW), change("u", ROW, ROW | {"v": 3})])
    assert run_rows("FROM e", table, **DEBEZIUM) == [(1, "a", 3)]


def test_a_payload_can_be_sent_to_a_worker():
    payload = DebeziumRows(JsonText(memoryview(json.dumps(change("c", None, ROW)).encode())), ("id",))
    assert rows_of(pickle.loads(pickle.dumps(payload)).texts()) == [(0, '{"id":1,"k":"a","v":2}')]


@pytest.mark.long
def test_on_ray(tmp_path, inline_ray):
    source = append(tmp_path / "e.ndjson", [{"schema": SCHEMAS[1], "payload": value} for _, value in MESSAGES])
    sql = "SELECT day, sum(price), max(note) FROM things GROUP BY day ORDER BY day"
    assert run_rows(sql, source, key="id", executor="ray", batch_rows=3, **DEBEZIUM) == query(things(), sql)
