"""The planner against DuckDB, on tables so small that only planning takes time."""

import time

import pyarrow as pa
import pytest
from support import oracle, refusal, rows_of

import ubik_duck
from ubik_duck.duck import catalog

EVENTS = pa.table({"id": range(6), "k": ["b", "a", "c", None, "a", "b"], "v": [0, 3, 2, 1, 0, 3]})
NAMES = pa.table({"k": ["a", "b", "z"], "rn": [1, 2, 1]})


@pytest.fixture(scope="module")
def con():
    con = oracle()
    con.register("e", EVENTS)
    con.register("n", NAMES)
    return con


def streamed(sql):
    return ubik_duck.stream(sql, EVENTS, tables={"n": NAMES}, batch_rows=4).arrow()


def assert_as_duckdb(got, con, sql):
    expected = con.sql(sql).to_arrow_table()
    assert got.column_names == expected.column_names
    assert list(map(repr, rows_of(got))) == list(map(repr, rows_of(expected)))


def nested(levels, outer, innermost):
    for _ in range(levels):
        innermost = outer.format(innermost)
    return innermost


def chained(count, first, step):
    return f"WITH c0 AS ({first})" + "".join(f", c{i + 1} AS ({step.format(f'c{i}')})" for i in range(count))


STREAMS = {
    "another table's rn is no deduplication": """SELECT id FROM (SELECT *, row_number() OVER (PARTITION BY k) rn FROM e)
        JOIN n r USING (k) WHERE r.rn = 1 ORDER BY id""",
    "DISTINCT by a column that is not selected": "SELECT DISTINCT k FROM e ORDER BY id",
    "DISTINCT of a constant over no rows": "SELECT DISTINCT 1 FROM e WHERE id < 0",
    "GROUP BY ALL of a constant": "SELECT 1 FROM e GROUP BY ALL",
    "a percentage as LIMIT": "SELECT k, count(*) FROM e GROUP BY k ORDER BY 2 DESC, 1 LIMIT 50% OFFSET 1",
    "keywords that call functions": "SELECT id, current_date IS NULL, current_schema, user, current_user FROM e",
    "the clock keeps its name": "SELECT current_date, current_timestamp, localtime FROM e WHERE id < 0",
    "REPLACE of a name in two tables": "SELECT * REPLACE (upper(e.k) AS k) FROM e JOIN n ON e.k = n.k ORDER BY id",
    "a PIVOT beside the stream": "SELECT id, p.* FROM e, n PIVOT (sum(rn) FOR k IN ('a', 'b')) p ORDER BY id",
    "a nested join that is only tested": """SELECT k, count(*) FROM e SEMI JOIN (n JOIN n m USING (k)) ON v = m.rn
        GROUP BY e.k ORDER BY 1""",
    "names in a subquery on tables": "SELECT * FROM e, (SELECT [x FOR x IN [1]], 1::double) ORDER BY id",
    "constant expressions as parameters": """SELECT 0.5 AS p, quantile_cont(v, p), max(v, 1 + 1), min(v, (SELECT 2)),
        quantile_cont(v, list_transform([1, 3], lambda x: x / 4)), string_agg(k, chr(45) || '>') FROM e""",
    "levels from the top, with 0 among them": """SELECT quantile_cont(id, [0, 0.3] ORDER BY id DESC),
        quantile_disc(id, [1, 0] ORDER BY id DESC), quantile_cont(id, [0, 0] ORDER BY id DESC),
        percentile_cont([0.3, 0]) WITHIN GROUP (ORDER BY id DESC), percentile_disc(0) WITHIN GROUP (ORDER BY id DESC) FROM e""",
    "a deep sum keeps its name": f"SELECT sum({' + '.join(['v'] * 490)}) FROM e",
    "a long OR": f"SELECT id FROM e WHERE {' OR '.join(f'v = {i}' for i in range(1, 600))}",
    "nested subqueries": nested(100, "SELECT v FROM ({})", "SELECT v FROM e"),
    "nested subqueries in an expression": f"SELECT ({nested(30, 'SELECT v FROM ({})', 'SELECT 1 v')}) AS x FROM e",
}


@pytest.mark.parametrize("sql", STREAMS.values(), ids=STREAMS)
def test_a_stream_gives_what_duckdb_gives(con, sql):
    assert_as_duckdb(streamed(sql), con, sql)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT first(v), v.sum(), 1::double, list_transform(['a'], lambda x: x.upper()) FROM e",
        "SELECT id, (SELECT list(rn + v) FROM n), ARRAY(SELECT rn FROM n) FROM e ORDER BY id",
        "SELECT first(COLUMNS('id|v')), max(COLUMNS('id|v')) FROM e",
        "SELECT k, first(v) FROM e GROUP BY k ORDER BY k LIMIT 50%",
        "SELECT list(column_name) FROM (DESCRIBE e)",
        "DESCRIBE SELECT 1 AS a",
    ],
)
def test_a_one_off_query_gives_what_duckdb_gives(con, sql):
    assert_as_duckdb(ubik_duck.sql(con, sql).to_arrow_table(), con, sql)


def test_a_chain_takes_columns(con):
    assert ubik_duck.sql(con, "SELECT sumIf(COLUMNS('id|v'), k = 'a') FROM e").fetchall() == [(5, 3)]


def test_aggregates_of_null_have_duckdbs_types(con):
    sql = "SELECT sum(NULL), min(NULL), avg(NULL), first(NULL), mode(NULL), bit_or(NULL), count(NULL) FROM e"
    assert streamed(sql) == con.sql(sql).to_arrow_table()


def test_chained_ctes_are_not_written_out():
    """Either chain would have 2**40 terms."""
    of_stream = chained(40, "FROM e", "SELECT greatest(v, v) AS v FROM {}")
    assert rows_of(streamed(f"{of_stream} SELECT sum(v) FROM c40")) == [(9,)]
    of_table = chained(40, "FROM n", "SELECT k FROM {0} JOIN {0} AS again USING (k)")
    assert rows_of(streamed(f"{of_table} SELECT sum(v) FROM e JOIN c40 USING (k)")) == [(6,)]


@pytest.mark.parametrize("terms", [510, 2000])
def test_too_deep_a_query_is_refused(terms):
    refusal("LIMIT_EXCEEDED", streamed, f"SELECT {' + '.join(['v'] * terms)} FROM e")


def test_a_hint_is_given_only_when_near():
    assert 'Did you mean "sum"' in str(refusal("BIND_ERROR", streamed, "SELECT summ(v) FROM e"))
    assert "Did you mean" not in str(refusal("BIND_ERROR", streamed, "SELECT tupK(k) FROM e"))


def test_an_empty_descriptor_is_refused():
    refusal("BIND_ERROR", streamed, "SELECT count(*) FROM TUMBLE(e, descriptor(), INTERVAL 1 HOUR)")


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


def test_the_aggregates_that_are_known_without_the_catalog_are_as_it_has_them():
    assert {catalog.functions()[name] for name in catalog._AGGREGATES} == {catalog.Function(is_aggregate=True)}
