"""DuckDB's aggregates are all durable, and ClickHouse's names give ClickHouse's answers."""

import json
import math
import random
import sys
from datetime import date

import pyarrow as pa
import pytest
from support import CASES, append, assert_close, every, oracle, query, refusal, run_rows

import ubik_duck
from ubik_duck.udaf import factory, registry

NAMES = json.loads((CASES / "names.json").read_text())
ALL_AT_ONCE = ", ".join(
    f"{case['sql'].removeprefix('SELECT g, ').split(' AS r')[0]} AS c{i}" for i, case in enumerate(NAMES["cases"])
)
RECORDED = [[group, *(case["expect"][group] for case in NAMES["cases"])] for group in "ab"]


def plain(value):
    """As the answers were recorded: structs are lists, and booleans 0 and 1."""
    if isinstance(value, dict | list | tuple):
        return [plain(each) for each in (value.values() if isinstance(value, dict) else value)]
    return int(value) if isinstance(value, bool) else value


@pytest.mark.parametrize("batch_rows", every(3, [33, None, 7]))
def test_recorded_answers(batch_rows, tmp_path):
    source = append(tmp_path / "e.ndjson", NAMES["rows"])
    assert_close(plain(run_rows(f"SELECT g, {ALL_AT_ONCE} FROM e GROUP BY g", source, batch_rows=batch_rows)), RECORDED)


def test_recorded_answers_across_a_restart(tmp_path):
    for rows in (NAMES["rows"][:77], NAMES["rows"][77:]):
        source = append(tmp_path / "e.ndjson", rows)
        got = run_rows(f"SELECT g, {ALL_AT_ONCE} FROM e GROUP BY g", source, checkpoint=tmp_path / "job.duckdb")
    assert_close(plain(got), RECORDED)


def test_recorded_answers_in_one_off_queries(tmp_path):
    con = oracle()
    con.read_json(append(tmp_path / "e.ndjson", NAMES["rows"])).create("e")
    got = ubik_duck.sql(con, f"SELECT g, {ALL_AT_ONCE} FROM e GROUP BY g ORDER BY g").fetchall()
    assert_close(plain(got), RECORDED)


def test_every_aggregate_of_duckdb_is_durable_or_has_a_reason():
    listed = "SELECT DISTINCT function_name FROM duckdb_functions() WHERE function_type = 'aggregate'"
    refused = {
        name: chain.base.refusal for (name,) in query(oracle(), listed) if (chain := factory.resolve(name)).base.refusal
    }
    assert refused == registry.NOT_DURABLE
    refusal("DURABILITY_NOT_SUPPORTED", run_rows, "SELECT reservoir_quantile(x, 0.5) FROM t", [{"x": 1}])


def test_chains_of_clickhouses_names():
    con = oracle()
    states = "SELECT x % 3 AS part, uniqCombinedIfState(x % 10, x < 7) AS u, topKState(2)(x // 8) AS top FROM range(20) r(x) GROUP BY 1"
    merged = f"SELECT uniqCombinedIfMergeIf(u, part < 2), list_sort(topKMerge(2)(top)) FROM ({states})"
    assert ubik_duck.sql(con, merged).fetchall() == [(5, [0, 1])]
    refusal("ILLEGAL_AGGREGATION", ubik_duck.sql, con, "SELECT uniqCombinedIfIf(1, true, true)")


def test_moments_near_a_billion_merge_stably():
    rng = random.Random(1)
    small = [round(rng.expovariate(1) * 1024) / 1024 for _ in range(300)]
    calls = "SELECT skewness(x), kurtosis(x), kurtosis_pop(x), var_samp(x) FROM t"
    con = oracle()
    con.register("t", pa.table({"x": small}))
    (got,) = run_rows(calls, pa.table({"x": [1e9 + x for x in small]}), batch_rows=23)
    assert got == pytest.approx(query(con, calls)[0], rel=1e-6)


@pytest.mark.parametrize("batch_rows", [None, 1, 4])
def test_a_compensated_sum_keeps_its_compensation(batch_rows):
    values = [1e16, *[1.0] * 11, -1e16, 0.5]
    got = run_rows("SELECT fsum(x), favg(x) FROM t", pa.table({"x": values}), batch_rows=batch_rows)
    assert got == [(math.fsum(values), math.fsum(values) / len(values))]


@pytest.mark.parametrize("odd", every(3, [math.nan, math.inf, -math.inf]))
def test_values_that_are_not_finite(odd):
    groups = [[odd], [odd, 1.0], [1.0, odd, 2.0, 5.0], [odd, odd], [1.0, odd]]
    rows = pa.Table.from_pylist(
        [{"g": g, "x": x, "y": i + 0.5} for g, xs in enumerate(groups) for i, x in enumerate(xs)]
    )
    con = oracle()
    con.register("t", rows)
    pairs = [f"{name}({args})" for name in ("covar_pop", "regr_sxx", "regr_intercept") for args in ("x, y", "y, x")]
    calls = ", ".join(f"replace({call}::VARCHAR, '-nan', 'nan')" for call in ["var_pop(x)", "stddev_pop(x)", *pairs])
    sql = f"SELECT g, {calls} FROM t GROUP BY g ORDER BY g"
    assert run_rows(sql, rows) == query(con, sql)
    # Where an infinity comes last, DuckDB's own covariance depends on how it splits the rows.
    assert run_rows(sql, rows, batch_rows=1)[:-1] == query(con, sql)[:-1]


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("countResample('2026-01-31', '2026-02-02', INTERVAL 1 DAY)(d)", [1, 2]),
        ("countResample(TIMESTAMP '2026-01-01', TIMESTAMPTZ '2026-04-01 00:00:00Z', INTERVAL 1 MONTH)(d::TIMESTAMP)", [1, 2, 0]),
        ("sumResample(day(d), d::TIMESTAMPTZ, DATE '2026-01-31', DATE '2026-02-02', INTERVAL 36 HOUR)", [33, None]),
        ("map_values(histogram(d, [DATE '2026-01-31', DATE '2026-03-01']))", [1, 2]),
        ("windowFunnel(INTERVAL 1 DAY)(d, day(d) = 31, day(d) = 1)", 2),
    ],
)  # fmt: skip
def test_times_as_parameters(call, expected, tmp_path):
    rows, con = pa.table({"d": [date(2026, 1, 31), date(2026, 2, 1), date(2026, 2, 1)]}), oracle()
    con.register("t", rows)
    assert run_rows(f"SELECT {call} FROM t", rows, batch_rows=1) == [(expected,)]
    assert ubik_duck.sql(con, f"SELECT {call} FROM t").fetchall() == [(expected,)]


def test_a_state_resampled_by_time_merges():
    state = "SELECT countResampleState(DATE '2026-01-01', DATE '2026-01-03', INTERVAL 1 DAY)(DATE '2026-01-02') AS st"
    assert ubik_duck.sql(oracle(), f"SELECT countResampleMerge(st) FROM ({state})").fetchall() == [([0, 1],)]


@pytest.mark.parametrize(
    ("call", "spelling"), [("toStartOfMinute(ts)", "date_trunc('minute', ts)"), ("toDate(ts)", "::DATE")]
)
def test_a_scalar_of_clickhouse_gets_duckdbs_spelling(call, spelling):
    error = refusal("BIND_ERROR", run_rows, f"SELECT {call}, count(*) FROM t GROUP BY 1", [{"ts": "2026-01-01"}])
    assert spelling in error.hint


@pytest.mark.parametrize("is_before_load", every(2, [True, False]))
def test_a_users_macro_is_not_hidden(is_before_load):
    con = oracle() if is_before_load else ubik_duck.load(oracle())
    con.execute("CREATE MACRO uniq(l) AS list_distinct(l); CREATE MACRO topKIf(x) AS -x; CREATE MACRO sumArray(l) AS 7")
    con = ubik_duck.load(con) if is_before_load else con
    added, released = "SELECT uniq([1, 1]), topKIf(2)", "SELECT sumArray([1])"
    assert (
        query(con, added)
        == query(con, f"FROM ubik_query('{added}')")
        == ubik_duck.sql(con, added).fetchall()
        == [([1], -2)]
    )
    assert query(ubik_duck.load(con), released) == ubik_duck.sql(con, released).fetchall() == [(7,)]


def test_clickhouses_names_work_in_plain_sql():
    con = ubik_duck.load(oracle())
    calls = "uniq(x), varPop(x), topK(x // 3, 1), groupArrayIf(x, x > 2), skewnessIf(x, x < 3), retention(x = 0, x = 9)"
    assert query(con, f"SELECT {calls} FROM range(5) r(x)") == [(5, 2.0, [0], [3, 4], 0.0, [True, False])]
    con.execute("CREATE TABLE t AS SELECT 1")
    assert query(con, "SELECT database_name FROM duckdb_tables()") == [("memory",)]


def test_only_the_hyperloglog_needs_datasketches(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasketches", None)
    assert run_rows("SELECT uniqExact(x), approx_quantile(x, 0.5) > 0 FROM t", [{"x": 1}]) == [(1, True)]
    assert "datasketches" in str(refusal("NOT_SUPPORTED", run_rows, "SELECT uniq(x) FROM t", [{"x": 1}]))


def test_aggregates_of_null_and_of_whole_rows():
    rows, con = pa.table({"x": [1, 2]}), oracle()
    con.register("t", rows)
    for sql in ("SELECT bool_and(NULL), count_if(NULL) FROM t", "SELECT first(t), list(t) FROM t"):
        assert run_rows(sql, rows) == ubik_duck.sql(con, sql).fetchall() == query(con, sql)


@pytest.mark.parametrize("setting", every(2, ["enable_external_access = false", "lock_configuration = true"]))
def test_load_works_on_a_restricted_connection(setting):
    con = oracle()
    con.execute(f"SET {setting}")
    assert query(ubik_duck.load(con), "FROM ubik_query('SELECT uniq(x), sumIf(x, x > 1) FROM range(3) r(x)')") == [
        (3, 2)
    ]
