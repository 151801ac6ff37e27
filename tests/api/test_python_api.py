import datetime
import decimal
import os

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support import append, at, refusal, run_rows

import ubik_duck

TOTALS = "SELECT k, sum(v) AS total FROM e GROUP BY k"
DATA = {"k": ["a", "b", "a"], "v": [1, 2, 4]}
TABLE = pa.table(DATA)


@pytest.mark.parametrize(
    "source",
    [
        lambda: TABLE,
        lambda: pd.DataFrame(DATA).astype({"k": "category"}),
        lambda: pl.DataFrame(DATA),
        lambda: pl.LazyFrame(DATA),
        lambda: duckdb.connect().from_arrow(TABLE),
        TABLE.to_reader,
        lambda: TABLE.to_batches(1),
        lambda: iter(TABLE.to_pylist()),
        lambda: ubik_duck.stream("FROM e", TABLE),
    ],
)
def test_sources(source):
    assert ubik_duck.stream(TOTALS, source()).rows() == [{"k": "a", "total": 5}, {"k": "b", "total": 2}]


def test_ways_to_take_results():
    def totals():
        return ubik_duck.stream(TOTALS, TABLE)

    assert totals().df().to_dict("list") == totals().pl().to_dict(as_series=False) == {"k": ["a", "b"], "total": [5, 2]}
    assert type(totals().rows()[0]["total"]) is int
    relation = totals().relation(duckdb.connect())
    assert (relation.fetchall(), list(map(str, relation.types))) == ([("a", 5), ("b", 2)], ["VARCHAR", "HUGEINT"])
    my_stream = totals()
    assert pa.table(totals()).schema == my_stream.schema == ubik_duck.validate(TOTALS, TABLE)
    assert duckdb.sql("SELECT max(total) FROM my_stream").fetchall() == [(5,)]
    refusal("USAGE", my_stream.rows)


def test_snapshot_shows_open_groups_and_consumes_nothing(tmp_path):
    source = append(tmp_path / "e.ndjson", [at(1), at(61), at(62)])
    sql, job = "SELECT count(*) AS n FROM e GROUP BY TUMBLE(ts, INTERVAL 1 MINUTE)", tmp_path / "job.duckdb"
    for options in ({}, {"checkpoint": job}):
        stream = ubik_duck.stream(sql, source, flush=False, **options)
        assert (len(stream.snapshot()), stream.rows(), stream.snapshot().to_pylist()) == (0, [{"n": 1}], [{"n": 2}])
        assert stream.stats.watermark == datetime.datetime(2026, 1, 1, 0, 1, 2)
    assert run_rows(sql, source, checkpoint=job) == [(2,)]


def test_html_escapes_and_consumes_nothing():
    stream = ubik_duck.stream('SELECT v AS "<script>" FROM e', TABLE)
    assert "&lt;script&gt;" in stream._repr_html_() and "<script>" not in stream._repr_html_()
    assert len(stream.rows()) == 3


def test_an_iterable_widens_its_types_until_results_are_out():
    assert run_rows("SELECT sum(v) FROM e", ({"v": 0.5 if i == 9000 else 1} for i in range(10_000))) == [(9999.5,)]


def test_a_failing_iterable_is_a_source_error():
    assert "ZeroDivisionError" in refusal("SOURCE_ERROR", run_rows, "FROM e", ({"v": 1 // v} for v in (1, 0))).message


def test_bad_arguments():
    assert "watermark_delay" in refusal("USAGE", ubik_duck.stream, TOTALS, TABLE, watermark="1s").hint
    refusal("USAGE", ubik_duck.stream, TOTALS, 5)
    refusal("USAGE", ubik_duck.stream(TOTALS, TABLE, follow=True).arrow)


def test_dicts_keep_values_that_json_lacks():
    row = {"b": b" \xff'a\\", "t": datetime.timedelta(-1, 2, 3), "d": decimal.Decimal("1.00000000000000000001")}
    schema = "b BLOB, t INTERVAL, d DECIMAL(30, 20)"
    (got,) = ubik_duck.stream("SELECT b, epoch_us(t) AS t, d FROM e", [row], schema=schema).rows()
    assert got == row | {"t": -86_397_999_997}


def test_rows_gives_python_values_where_arrow_has_only_bytes():
    sql = f"SELECT {{n: ['{10**50}'::BIGNUM], k: k}} AS n, '101'::BIT AS b, '10:00:00+02'::TIMETZ AS t FROM e"
    at_ten = datetime.time(10, tzinfo=datetime.timezone(datetime.timedelta(hours=2)))
    assert ubik_duck.stream(sql, [{"k": "a"}]).rows() == [{"n": {"n": [10**50], "k": "a"}, "b": "101", "t": at_ten}]


def test_rejects_need_a_regular_file():
    assert "regular file" in refusal("SINK_ERROR", run_rows, "FROM e", [{"k": 1}], rejects=os.devnull).message
