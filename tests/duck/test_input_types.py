"""Types keep their meaning on the way in, and from one run to the next."""

import contextlib
import pickle

import pandas as pd
import polars as pl
import pytest
from support import append, every, oracle, query, refusal, run_rows

import ubik_duck
from ubik_duck.duck.quoting import commas, ident
from ubik_duck.duck.typed_table import as_table

MISMATCH = "CHECKPOINT_JOB_MISMATCH"
LONG = "to_hours(3000000)"
EXTRA = {
    "mood": "(['mid', 'high', 'low'][n])::ENUM('low', 'mid', 'high')",
    "long": "to_microseconds([9223372036854775807, -9000000000000000001, 1][n]) + to_days(n::INTEGER - 2)",
    "nested": f"{{'u': [uhugeint], 'm': MAP {{n: {LONG}}}, 't': time_tz, 'b': bit, 'e': [small_enum]}}",
    "either": f"union_value(i := {LONG})::UNION(i INTERVAL, u UHUGEINT)",
    "document": "to_json([n])",
}


@pytest.fixture(scope="module")
def con():
    con = oracle()
    extra = commas(f"{sql} AS {name}" for name, sql in EXTRA.items())
    con.execute(
        f"CREATE TABLE every AS SELECT *, {extra} FROM (SELECT row_number() OVER () AS n, * FROM test_all_types())"
    )
    return con


def texts(relation):
    """Types and values, since Python has no value for many of these."""
    return list(map(str, relation.types)), relation.project("COLUMNS(*)::VARCHAR").fetchall()


def columns(con):
    return [ident(name) for name in con.table("every").columns[1:]]


@pytest.mark.parametrize("shape", every(3, ["pass", "key", "max"]))
def test_every_type_comes_through_from_a_relation(con, shape):
    sql = {
        "pass": "FROM every",
        "key": "SELECT *, count(*) FROM every GROUP BY ALL ORDER BY n",
        "max": f"SELECT {commas(f'max({name})' for name in columns(con))} FROM every",
    }[shape]
    got = ubik_duck.stream(sql, con.table("every"), batch_rows=2).relation(oracle())
    assert texts(got) == texts(con.sql(sql))


@pytest.mark.parametrize("shape", every(2, ["key", "max"]))
@pytest.mark.slow
def test_every_type_of_a_table_comes_through_a_restart(con, tmp_path, shape):
    selected = "every.*, count(*)" if shape == "key" else commas(f"max({name})" for name in columns(con))
    sql = f"SELECT {selected} FROM e JOIN every ON id = n GROUP BY ALL"
    job = {"tables": {"every": con.table("every")}, "checkpoint": tmp_path / "job.duckdb"}
    ubik_duck.stream(sql, append(tmp_path / "e.ndjson", [{"id": 2}, {"id": 1}]), flush=False, **job).run()
    got = ubik_duck.stream(sql, append(tmp_path / "e.ndjson", [{"id": 3}, {"id": 1}]), **job).relation(oracle())
    assert texts(got) == texts(con.sql(f"WITH e(id) AS (VALUES (2), (1), (3), (1)) {sql} ORDER BY 1"))


def test_a_table_named_through_the_plugin_keeps_its_types(tmp_path):
    con = ubik_duck.load(oracle())
    con.execute(f"""CREATE TABLE t AS SELECT n, {EXTRA["mood"]} AS mood, {LONG} AS i, ~0::UHUGEINT AS u,
        '01:00:00+05'::TIMETZ AS z FROM range(1, 4) r(n)""")
    sql = "SELECT max(mood), max(i), max(u), max(z) FROM e JOIN t USING (n)"
    source = append(tmp_path / "e.ndjson", [{"n": 1}, {"n": 2}])
    got = con.sql(f"FROM ubik_stream('{sql}', '{source}', tables := {{t: 't'}})")
    assert texts(got) == texts(con.sql(f"WITH e AS (FROM '{source}') {sql}"))


def test_a_table_travels_to_another_process(con):
    other = oracle()
    pickle.loads(pickle.dumps(as_table(con.table("every")))).register(other, "copy")
    assert texts(other.sql("FROM copy")) == texts(con.table("every"))


LEVELS, VALUES = ["low", "mid", "high"], ["mid", "high", "low"]
FRAMES = {
    "pandas": pd.DataFrame({"m": pd.Categorical(VALUES, LEVELS, ordered=True)}),
    "polars": pl.DataFrame({"m": pl.Series(VALUES, dtype=pl.Enum(LEVELS))}),
}


@pytest.mark.parametrize("library", FRAMES)
@pytest.mark.slow
def test_ordered_categories_keep_their_order(library, tmp_path):
    frame, sql = FRAMES[library], "SELECT min(m), max(m) FROM e"
    run_rows(sql, frame[:2], checkpoint=tmp_path / "job.duckdb", flush=False)
    assert run_rows(sql, frame, checkpoint=tmp_path / "job.duckdb") == [("low", "high")]
    assert run_rows(sql, iter([frame[:1], frame[1:]])) == [("low", "high")]
    assert run_rows("SELECT max(m) FROM e, t", [{"v": 1}], tables={"t": frame}) == [("high",)]


def test_a_polars_enum_inside_a_list():
    frame = FRAMES["polars"].select(pl.struct(pl.concat_list("m")).alias("s"))
    assert run_rows("SELECT max(s.m[1]) FROM e", frame) == [("high",)]


def test_categories_without_an_order_may_grow(tmp_path):
    job = {"sql": "SELECT m, count(*) FROM e GROUP BY m", "checkpoint": tmp_path / "job.duckdb"}
    run_rows(source=pd.DataFrame({"m": pd.Categorical(["b"])}), **job)
    assert run_rows(source=pd.DataFrame({"m": pd.Categorical(["b", "a"])}), **job) == [("a", 1)]


@pytest.mark.parametrize(
    "value", ["'a' COLLATE nocase", "'a' COLLATE noaccent", "'a' COLLATE nfc", "[{'x': 'a' COLLATE de}]"]
)
def test_a_collation_is_refused_where_the_query_reads_it(value):
    rows = oracle().sql(f"SELECT 1 AS n, {value} AS c")
    assert "column c of the source" in refusal("NOT_SUPPORTED", run_rows, "SELECT max(c) FROM e", rows).message
    error = refusal("NOT_SUPPORTED", run_rows, "SELECT t.* FROM e, t", [{"v": 1}], tables={"t": rows})
    assert "column c of the table t" in error.message
    assert run_rows("SELECT sum(e.n + t.n) FROM e, t", rows, tables={"t": rows}) == [(2,)]


def test_the_fix_for_a_collation_works():
    rows = oracle().sql("SELECT unnest(['a', 'A']) COLLATE nocase AS c")
    fix = refusal("NOT_SUPPORTED", run_rows, "FROM e", rows).hint.removeprefix("Select it as ").split(",")[0]
    assert run_rows("SELECT lower(c), count(*) FROM e GROUP BY 1", rows.project(fix)) == [("a", 2)]


@pytest.mark.parametrize("select", ["max(i)", "[{'i': max(i)}]"])
def test_a_long_interval_is_whole_in_a_file_and_refused_by_arrow(tmp_path, select):
    job = f"SELECT {select} AS i FROM e", append(tmp_path / "e.ndjson", [{"i": "3000000 hours"}])
    ubik_duck.stream(*job, schema="i INTERVAL", to=str(tmp_path / "out.ndjson")).run()
    assert '"3000000:00:00"' in (tmp_path / "out.ndjson").read_text()
    refusal("LIMIT_EXCEEDED", run_rows, *job, schema="i INTERVAL")


def joined(tmp_path, sql, *tables, flush=False):
    """The last result of a job that gets one row and one table in each run."""
    for number, table in enumerate(tables, 1):
        source = append(tmp_path / "e.ndjson", [{"k": 1, "v": 3}])
        options = {"tables": {"t": oracle().sql(f"SELECT {table}")}, "flush": flush or number == len(tables)}
        rows = run_rows(sql, source, checkpoint=tmp_path / "job.duckdb", **options)
    return rows


@pytest.mark.parametrize(
    "rates",
    every(4, [["2", "0.4"], ["2", "0.4::DOUBLE", "3"], ["0.5", "0.25", "100"], ["0.5", "NULL::VARCHAR", "2"]]),
    ids=str,
)
def test_a_table_whose_types_change(tmp_path, rates):
    select = "SELECT sum(v * rate), min(rate), count(DISTINCT rate)"
    got = joined(tmp_path, f"{select} FROM e JOIN t USING (k)", *(f"1 AS k, {rate} AS rate" for rate in rates))
    rows = commas(f"(3, {rate.removesuffix('::VARCHAR')})" for rate in rates)
    assert got == [pytest.approx(query(oracle(), f"{select} FROM (VALUES {rows}) r(v, rate)")[0])]


def test_a_table_changes_under_a_job_with_no_state(tmp_path):
    assert joined(tmp_path, "SELECT v * rate FROM e, t", "2 AS rate", "0.5::DOUBLE AS rate") == [(1.5,)]
    (tmp_path / "b").mkdir()
    assert joined(tmp_path / "b", "SELECT rate FROM e, t", "2 AS rate", "'x' AS rate") == [("x",)]


def test_undelivered_results_widen_with_a_table(tmp_path):
    job = {"sql": "SELECT v * rate FROM e, t", "checkpoint": tmp_path / "job.duckdb"}
    source = append(tmp_path / "e.ndjson", [{"v": 3}])
    with contextlib.closing(iter(ubik_duck.stream(source=source, tables={"t": {"rate": [2]}}, **job))) as batches:
        next(batches)
    assert run_rows(source=append(source, [{"v": 1}]), tables={"t": {"rate": [0.4]}}, **job) == [(6,), (0.4,)]


def test_a_table_whose_columns_move_or_go_unused(tmp_path):
    sql = "SELECT t.* EXCLUDE (note), sum(v) FROM e, t GROUP BY ALL"
    tables = "'x' AS a, 'y' AS b, 1 AS note", "'z' AS note, 'y' AS b, 'x' AS a"
    assert joined(tmp_path, sql, *tables) == [("x", "y", 6)]
    (tmp_path / "b").mkdir()
    assert joined(tmp_path / "b", "SELECT a, sum(e.v) FROM e, t GROUP BY a", "1 AS a, 2 AS b", "9 AS v, 1 AS a") == [
        (1, 6)
    ]


@pytest.mark.parametrize(
    ("select", "before", "after"),
    [
        ("t.*, count(*)", "1 AS a", "1 AS a, 2 AS c"),
        ("t.*, count(*)", "1 AS a, 2 AS c", "1 AS a"),
        ("max(c)", "9 AS c", "'10' AS c"),
        ("max(c)", "'10' AS c", "9 AS c"),
        ("sum(v // c)", "2 AS c", "0.4::DOUBLE AS c"),
        ("max(c)", "'a'::ENUM('a', 'b') AS c", "'a'::ENUM('b', 'a') AS c"),
    ],
)
def test_a_table_that_the_state_cannot_follow(tmp_path, select, before, after):
    error = refusal(MISMATCH, joined, tmp_path, f"SELECT {select} FROM e, t GROUP BY ALL", before, after)
    assert "table t" in error.message and "column c" in error.message


SPOILED = [
    ("SELECT max(v) FROM e", [9, 10], "2", "VARCHAR"),
    ("SELECT v, count(*) FROM e GROUP BY v", [1.5, 2], "2", "VARCHAR"),
    ("SELECT sum(w // 2) FROM (SELECT v + 2 AS w FROM e)", [1], 0.5, "DOUBLE"),
    ("SELECT count(DISTINCT v::VARCHAR) FROM e", [1], 1.0, "DOUBLE"),
    ("SELECT string_agg(v) FROM e", [1], 1.5, "DOUBLE"),
    ("SELECT approx_count_distinct(v) FROM e", ["2026-01-01"], "2026-01-01 00:00:00", "TIMESTAMP"),
]


def widened(tmp_path, sql, first, later, kind, *, flush):
    """The rows of a resumed job, and those of DuckDB."""
    job = {"source": append(tmp_path / "e.ndjson", [{"v": v} for v in first]), "checkpoint": tmp_path / "job.duckdb"}
    run_rows(sql, flush=flush, **job)
    source = append(job["source"], [{"v": later}])
    expected = query(oracle(), f"WITH e AS (FROM read_json('{source}', columns := {{v: '{kind}'}})) {sql} ORDER BY 1")
    return run_rows(sql, schema={"v": kind}, **job), expected


@pytest.mark.parametrize("scene", SPOILED, ids=lambda scene: scene[0])
@pytest.mark.slow
def test_state_that_a_cast_would_spoil_is_built_again_or_refused(tmp_path, scene):
    got, expected = widened(tmp_path, *scene, flush=False)
    assert got == expected
    (tmp_path / "delivered").mkdir()
    error = refusal(MISMATCH, widened, tmp_path / "delivered", *scene, flush=True)
    assert "column v" in error.message and "new checkpoint" in error.hint


@pytest.mark.parametrize(
    "scene",
    [
        ("SELECT sum(abs(v) * 2)::VARCHAR, approx_count_distinct(v) FROM e WHERE v > 0", [1, 2], 0.5, "DOUBLE"),
        ("SELECT min(v), count(DISTINCT year(v)) FROM e", ["2026-01-01"], "2026-01-02 03:00:00", "TIMESTAMP"),
        ("SELECT max(v) FROM e", [None], "x", "VARCHAR"),
    ],
    ids=lambda scene: scene[0],
)
def test_state_that_a_cast_keeps(tmp_path, scene):
    got, expected = widened(tmp_path, *scene, flush=True)
    assert got == expected


def test_deduplication_rests_only_on_its_keys(tmp_path):
    job = {"sql": "SELECT DISTINCT ON (k) k, v FROM e", "checkpoint": tmp_path / "job.duckdb"}
    run_rows(source=append(tmp_path / "e.ndjson", [{"k": 1, "v": 1}]), **job)
    job["source"] = append(tmp_path / "e.ndjson", [{"k": 1, "v": "a"}, {"k": 2, "v": "b"}])
    refusal(MISMATCH, run_rows, schema="k VARCHAR", **job)
    assert run_rows(schema="v VARCHAR", **job) == [(2, "b")]


@pytest.mark.parametrize(
    ("select", "advice"),
    [("v", "checkpoint stays valid"), ("max(v)", "with a new checkpoint"), ("sum(v)", "Fix the row")],
)
def test_a_hint_recommends_only_what_works(tmp_path, select, advice):
    job = {"sql": f"SELECT {select} FROM e", "source": append(tmp_path / "e.ndjson", [{"v": 9}])}
    run_rows(checkpoint=tmp_path / "job.duckdb", **job)
    append(job["source"], [{"v": "x"}])
    hint = refusal("BAD_ROW", run_rows, checkpoint=tmp_path / "job.duckdb", **job).hint
    assert advice in hint
    if "schema='v VARCHAR'" in hint:
        checkpoint = tmp_path / ("new.duckdb" if "new checkpoint" in hint else "job.duckdb")
        assert run_rows(checkpoint=checkpoint, schema="v VARCHAR", **job) == [("x",)]


def test_an_iterable_is_not_widened_in_place_under_an_expression_that_changes():
    rows = ({"v": 0.5 if i == 9000 else 1} for i in range(10_000))
    assert "schema='v DOUBLE'" in refusal("BAD_ROW", run_rows, "SELECT sum(v // 2) FROM e", rows).hint
