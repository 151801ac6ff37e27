"""The planner against DuckDB, on tables so small that only planning takes time."""

import time

import pyarrow as pa
import pytest
from support import refusal, rows_of
from support.suites.small import NAMES, connection, result_of

import ubik_duck


def chained(count, first, step):
    return f"WITH c0 AS ({first})" + "".join(f", c{i + 1} AS ({step.format(f'c{i}')})" for i in range(count))


def test_a_chain_takes_columns():
    assert ubik_duck.sql(connection(), "SELECT sumIf(COLUMNS('id|v'), k = 'a') FROM e").fetchall() == [(5, 3)]


def test_aggregates_of_null_have_duckdbs_types():
    sql = "SELECT sum(NULL), min(NULL), avg(NULL), first(NULL), mode(NULL), bit_or(NULL), count(NULL) FROM e"
    assert result_of(sql) == connection().sql(sql).to_arrow_table()


def test_chained_ctes_are_not_written_out():
    """Either chain would have 2**40 terms."""
    of_stream = chained(40, "FROM e", "SELECT greatest(v, v) AS v FROM {}")
    assert rows_of(result_of(f"{of_stream} SELECT sum(v) FROM c40")) == [(9,)]
    of_table = chained(40, "FROM n", "SELECT k FROM {0} JOIN {0} AS again USING (k)")
    assert rows_of(result_of(f"{of_table} SELECT sum(v) FROM e JOIN c40 USING (k)")) == [(6,)]


@pytest.mark.parametrize("sample", ["USING SAMPLE 1", "TABLESAMPLE 50%"])
def test_a_sample_in_a_subquery_is_refused_with_a_checkpoint(sample, tmp_path):
    sql = f"SELECT id FROM e WHERE k IN (SELECT k FROM n {sample})"
    options = {"tables": {"n": NAMES}, "checkpoint": tmp_path / "job.duckdb"}
    source = tmp_path / "e.ndjson"
    source.write_text('{"id": 1, "k": "a"}\n')
    refusal("DETERMINISM_NOT_SUPPORTED", ubik_duck.stream, sql, source, **options)


def test_casts_that_fail_in_a_cte_are_not_searched_for_one_by_one():
    source = pa.table({"s": ["1", "x"] * 2000})
    sql = "WITH c AS (SELECT s::INT AS i FROM e) SELECT count(*), max(i) FROM c"
    started = time.process_time()
    assert rows_of(ubik_duck.stream(sql, source, on_error="skip").arrow()) == [(2000, 1)]
    assert time.process_time() - started < 10  # a search costs some 20 ms a row
