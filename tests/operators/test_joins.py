"""Joins and set operations give DuckDB's answer over the rows that were not rejected, however the streams interleave."""

import random

import pyarrow as pa
import pytest
from support import (
    append,
    at,
    every,
    oracle,
    query,
    rows_of,
    run_rows,
)
from support.suites.changes import LAYERS
from support.suites.joins import JoinJob, random_rows, run_in_parts

import ubik_duck
from ubik_duck.api.inspection import describe_job

pytestmark = pytest.mark.filterwarnings("ignore:The query does not read")


def random_join(rng):
    """Its SQL, and whether its result changes."""
    low, high = sorted(rng.randint(-12, 12) for _ in "lh")
    lower = rng.choice([f"b.ts >= a.ts + to_seconds({low})", f"a.ts < b.ts - to_seconds({low})"])
    upper = rng.choice([f"b.ts - a.ts <= to_seconds({high})", f"b.ts < to_seconds({high}) + a.ts", "a.till >= b.ts"])
    is_bounded = rng.random() < 0.8
    key = rng.choice(["a.k = b.k", "b.k IS NOT DISTINCT FROM a.k", "a.v % 2 = b.v % 2 AND a.k = b.k"])
    on = " AND ".join(
        [key, lower, upper if is_bounded else "true", rng.choice(["true", "a.v < 3", "b.v > 0", "a.v <= b.v"])]
    )
    kind = rng.choice(["INNER", "LEFT", "RIGHT", "FULL", "SEMI", "ANTI"])
    other = "0" if kind in ("SEMI", "ANTI") else "b.id"
    where = rng.choice(["true", "a.v <> 2", f"{other} % 3 IS DISTINCT FROM 1"])
    sql = (
        f"SELECT a.id AS x, {other} AS y, a.ts FROM a {kind} JOIN {rng.choice(['b', 'b', 'a b'])} ON {on} WHERE {where}"
    )
    if is_bounded and kind not in ("RIGHT", "FULL") and rng.random() < 0.4:
        sql = f"SELECT TUMBLE(ts, INTERVAL 7 SECOND) AS w, count(*), sum(x * 100 + y) FROM ({sql}) GROUP BY ALL"
    return sql, not is_bounded and kind != "INNER"


@pytest.mark.slow
@pytest.mark.parametrize("seed", every(120, range(120)))
def test_random_joins(seed, tmp_path):
    sql, changes = random_join(rng := random.Random(seed))
    rows, outcomes = {name: list(random_rows(rng, 40)) for name in "ab"}, []
    for attempt in ("one", "another"):  # way to interleave them
        (tmp_path / attempt).mkdir()
        job = run_in_parts(sql, sql, tmp_path / attempt, rng, changes=changes, rows=rows)
        outcomes.append(job.rejected())
    assert outcomes[0] == outcomes[1]


def random_composition(rng, depth):
    """Of the columns k, g and v."""
    if not depth:
        return f"SELECT k, id % 3 AS g, v FROM {rng.choice('abc')} WHERE id % {rng.randint(2, 4)} = 0"
    left, right = (random_composition(rng, rng.randrange(depth)) for _ in "lr")
    kind = rng.choice(["INNER", "LEFT", "RIGHT", "FULL"])
    operation = rng.choice(["UNION ALL", "UNION", "EXCEPT", "EXCEPT ALL", "INTERSECT ALL"])
    combined = rng.choice(
        [
            f"SELECT k, l.g, l.v + r.g AS v FROM ({left}) l {kind} JOIN ({right}) r USING (k, v)",
            f"FROM ({left}) l WHERE {rng.choice(['', 'NOT'])} EXISTS (FROM ({right}) r WHERE r.g = l.g AND r.v > l.v)",
            f"({left}) {operation} ({right})",
        ]
    )
    return rng.choice(LAYERS).format(combined)


@pytest.mark.parametrize("seed", every(60, range(60)))
@pytest.mark.long
def test_random_compositions(seed, tmp_path):
    rng = random.Random(seed)
    sql, rows = random_composition(rng, 3), {name: list(random_rows(rng, 30)) for name in "abc"}
    job = JoinJob(sql, sql, tmp_path, rows, checkpoint=tmp_path / "job.duckdb", emit="changes")
    for _ in range(3):
        for name in rows:
            job.grow(name, rng.choice([2, 6, 15]))
        job.run(flush=False, batch_rows=7)
        job.check()
    job.result.clear()
    job.options |= {"checkpoint": None, "emit": None}
    job.run()
    job.check()


def test_a_key_that_fails_is_a_bad_row():
    streams = {"a": pa.table({"k": ["1", "2"]}), "b": pa.table({"k": ["02", "y"]})}
    stream = ubik_duck.stream("FROM a JOIN b ON a.k::INT = b.k::INT", streams=streams, on_error="skip")
    assert (rows_of(stream.arrow()), stream.stats["streams"]["b"]["bad_row"]) == ([("2", "02")], 1)


@pytest.mark.parametrize(
    ("join", "most"),
    [
        ("LEFT JOIN b ON a.k = b.k AND b.ts BETWEEN a.ts AND a.ts + INTERVAL 5 SECOND", 10),
        ("ASOF JOIN b USING (g, ts)", 12),
    ],
)
def test_time_frees_the_state_of_keys_that_never_return(join, most, tmp_path):
    streams = {name: append(tmp_path / name, [at(i, k=i, g=i % 3) for i in range(300)]) for name in "ab"}
    options = {"streams": streams, "checkpoint": tmp_path / "job.duckdb", "flush": False, "batch_rows": 70}
    assert len(ubik_duck.stream(f"SELECT a.k FROM a {join}", **options).arrow()) >= 299
    assert 0 < describe_job(str(options["checkpoint"]))["state_rows"] <= most


def test_an_unmatched_row_comes_when_the_watermark_proves_it(tmp_path):
    sql = "SELECT k FROM a ANTI JOIN b ON a.k = b.k AND b.ts >= a.ts AND b.ts < a.ts + INTERVAL 10 SECOND"
    streams = {"a": append(tmp_path / "a", [at(0, k=1), at(1, k=2)]), "b": tmp_path / "b"}
    for second, unmatched in [(9, []), (10, [(1,)]), (10, []), (11, [(2,)])]:
        append(streams["b"], [at(second, k=0)])
        assert run_rows(sql, None, streams=streams, checkpoint=tmp_path / "job.duckdb", flush=False) == unmatched


def test_a_join_that_keeps_everything_says_how_to_bound_it():
    streams = dict.fromkeys("ab", pa.table({"k": [1]}))
    for kind in ("INNER", "LEFT"):
        said = ubik_duck.stream(f"FROM a {kind} JOIN b USING (k)", streams=streams).explain()
        assert "unbounded" in said and "BETWEEN" in said


@pytest.mark.parametrize("kind", every(3, ["FULL", "INNER", "ANTI"]))
def test_a_large_batch_of_few_keys(kind):
    con = oracle()
    for name, count in (("a", 7000), ("b", 9000)):
        rows = f"SELECT i, hash(i, '{name}') % 3 AS k, TIMESTAMP '1969-12-31 23:00' + to_seconds(i * 9000 // {count}) AS ts"
        con.sql(f"{rows} FROM range({count}) r(i)").create(name)
    band = "b.ts BETWEEN a.ts + INTERVAL 1 SECOND AND a.ts + to_seconds(a.i % 7)"
    sql = f"SELECT count(*), sum(hash(COLUMNS('i'))) FROM (FROM a {kind} JOIN b ON a.k = b.k AND {band})"
    streams = {name: con.table(name).to_arrow_table() for name in "ab"}
    assert run_rows(sql, None, streams=streams) == query(con, sql)
