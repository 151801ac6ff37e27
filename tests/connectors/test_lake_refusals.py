"""Parquet and Delta sinks name the rows that they can never take, and write nothing of that delivery."""

from dataclasses import replace

import pyarrow as pa
import pytest
from support import every, oracle, refusal
from support.delta import Delta
from support.s3 import ParquetOnS3

from ubik_duck.connectors.schemes import parse_target
from ubik_duck.connectors.sink import Delivery, Refused, Revision
from ubik_duck.duck.engine import carry, integers, scratch
from ubik_duck.duck.results import Results
from ubik_duck.options import parse_options

deltalake = pytest.importorskip("deltalake")
LONG = f"{10**38}::HUGEINT"


def sink_at(to, partition_by=None):
    target = parse_target(to)
    return target.open(parse_options({"to": to, "partition_by": partition_by}), None)


def delivery(*values, first=0, deletes=None, **fields):
    """With the columns id and x."""
    sql = f"FROM (VALUES {', '.join(f'({i}::BIGINT, {value})' for i, value in enumerate(values))}) t(c0, c1)"
    results = Results(carry(scratch(), sql), ["id", "x"], list(map(str, scratch().sql(sql).types)))
    steps, deletes = (pa.chunked_array([integers(each)]) for each in ([0] * len(values), deletes or [0] * len(values)))
    return Delivery("0" * 32, first, results, steps=steps, deletes=deletes, **fields)


def refused(sink, delivery):
    with pytest.raises(Refused) as raised:
        sink.deliver(delivery)
    assert raised.value.hint
    return raised.value.causes


@pytest.mark.parametrize(
    ("kind", "partition_by", "good", "bad", "words"),
    [
        *(
            (kind, None, shape.format(f"{LONG} - 1"), shape.format(f"-{LONG}"), "39 digits")
            for kind in ("parquet", "delta")
            for shape in ("{}", "[{{'a': MAP {{1: {}}}}}]")
        ),
        ("parquet", "x", "'a'", "repeat('x', 400)", "too long"),
        ("parquet", "x", "repeat('x', 253)", "repeat('é', 50)", "too long"),
        ("delta", "x", "DATE '9999-12-31'", "DATE '10000-01-01'", "years"),
        ("delta", "x", "TIMESTAMPTZ '0001-01-01 00:00:00+00'", "'-infinity'::TIMESTAMPTZ", "infinite"),
        ("delta", "x", "repeat('x', 400)", "''", "empty"),
    ],
)
def test_the_rows_are_named_and_the_rest_is_taken(tmp_path, kind, partition_by, good, bad, words):
    sink, keyed = sink_at(f"{kind}://{tmp_path}", partition_by), {"keys": (0, 1), "revision": Revision.BY_KEY}
    causes = refused(sink, delivery(good, bad, "NULL", bad, **keyed))
    assert list(causes) == [1, 3] and words in causes[1]
    assert not list(tmp_path.iterdir())
    sink.deliver(delivery(good, "NULL", **keyed))
    assert oracle().sql(f"SELECT count(*) FROM '{tmp_path}/**/part-*.parquet'").fetchall() == [(2,)]


def test_parquet_takes_an_infinite_time_in_seconds(tmp_path):
    sink_at(f"parquet://{tmp_path}").deliver(delivery("'infinity'::TIMESTAMP_S", "'2026-01-01'"))
    texts = oracle().sql(f"SELECT x::VARCHAR FROM '{tmp_path}/*.parquet'").fetchall()
    assert texts == [("infinity",), ("2026-01-01 00:00:00",)]


def test_a_key_on_s3_has_at_most_1024_bytes(memory_s3):
    files = ParquetOnS3(memory_s3, f"lake/{'p' * 800}")
    assert list(refused(sink_at(files.to, "x"), delivery("'a'", "repeat('x', 200)"))) == [1]
    assert not memory_s3.objects


def test_a_row_is_refused_before_it_is_staged(tmp_path):
    assert list(refused(sink_at(f"delta://{tmp_path}"), delivery("1", LONG, ends_commit=False))) == [1]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("revision", "partition_by", "good", "bad"),
    [(Revision.BY_KEY, "x", "NULL::VARCHAR", "''"), (Revision.BY_ROW, None, "1::HUGEINT", LONG)],
)
def test_the_delete_of_a_refused_row_takes_no_other(tmp_path, revision, partition_by, good, bad):
    table, how = Delta(tmp_path), {"keys": (1,), "revision": revision}
    (sink := sink_at(table.to, partition_by)).deliver(delivery(good, **how))
    delete = delivery(bad, first=1, deletes=[1], **how)
    assert "lacks the row" in refusal("SINK_ERROR", sink.deliver, delete).message
    sink.deliver(replace(delete, has_refused=True))
    assert len(table.rows()) == 1


REQUIRED = pa.field("a", pa.int32(), nullable=False)
INNER = pa.struct([REQUIRED, pa.field("b", pa.int32())])
NOT_NULL = [
    (pa.field("x", INNER), ["{'a': 1, 'b': NULL::INT}", "NULL"], "{'a': NULL, 'b': 1}"),
    (REQUIRED.with_name("x"), ["1"], "NULL"),
    (pa.field("x", pa.list_(REQUIRED)), ["[1]", "[]", "NULL"], "[1, NULL]"),
    (pa.field("x", pa.list_(INNER)), ["[{'a': 1, 'b': 2}, NULL]", "[]"], "[NULL, {'a': NULL, 'b': 1}]"),
    (pa.field("x", pa.map_(pa.string(), REQUIRED)), ["MAP {'k': 1}", "NULL"], "MAP {'k': NULL}"),
]


@pytest.mark.parametrize(("field", "good", "bad"), every(2, NOT_NULL))
def test_not_null_holds_at_any_depth(tmp_path, field, good, bad):
    table = Delta(tmp_path)
    schema = deltalake.DeltaTable.create(table.uri, pa.schema([("id", pa.int64()), field])).schema()
    causes = refused(sink := sink_at(table.to), delivery(bad, *good))
    assert list(causes) == [0] and "NOT NULL" in causes[0]
    assert table.open().version() == 0
    sink.deliver(taken := delivery(*good))
    assert table.arrow().to_pylist() == taken.results.arrow().to_pylist()
    assert len(table.polars()) == len(good) and table.open().schema() == schema


def test_an_empty_partition_value_is_null_to_not_null(tmp_path):
    schema = pa.schema([("id", pa.int64()), pa.field("x", pa.string(), nullable=False)])
    deltalake.DeltaTable.create(str(tmp_path), schema, partition_by="x")
    assert list(refused(sink_at(f"delta://{tmp_path}", "x"), delivery("'a'", "''"))) == [1]


def test_a_not_null_column_that_the_result_lacks_is_no_fault_of_a_row(tmp_path):
    deltalake.DeltaTable.create(str(tmp_path), pa.schema([("id", pa.int64()), REQUIRED]))
    assert "lacks a," in refusal("SINK_ERROR", sink_at(f"delta://{tmp_path}").deliver, delivery("1")).message
