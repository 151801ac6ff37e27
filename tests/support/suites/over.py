"""The suites `over` and `over, then changing`: a stream e of random rows, some of them late, read in three runs."""

import collections
import random
import re

import pyarrow as pa

import ubik_duck

from .. import append, assert_close, at, in_any_order, oracle, query, rows_of

SCHEMA = "ts TIMESTAMP, id BIGINT, k VARCHAR, g BIGINT, v BIGINT, x DOUBLE"
DELAY = 6


def seconds(count):
    return f"INTERVAL {count} SECOND"


def random_rows(rng, count):
    """Return rows with ties, NULLs, pauses, and rows out of order by more than the delay."""

    def maybe(value):
        return None if rng.random() < 0.1 else value

    now, rows = 30, []
    for i in range(count):
        now += rng.choice([0, 0, 1, 1, 2, 3, 12])
        values = {"k": maybe(rng.choice("abc")), "g": maybe(rng.randrange(3)), "v": maybe(rng.randint(-4, 4))}
        rows.append(at(now - rng.choice([0, 0, 0, 2, DELAY, DELAY + 3]), id=i, x=rng.random(), **values))
    return rows


def oracle_of(rows, *, is_timely="ts >= watermark", ttl=None):
    """Return a connection whose `e` has the rows that are not late, each with the `part` of its key."""
    con = oracle()
    con.execute(f"CREATE TABLE every ({SCHEMA})").fetchall()
    con.from_arrow(pa.Table.from_pylist(rows).select(re.findall(r"(\w+) [A-Z]", SCHEMA))).insert_into("every")
    con.execute(
        f"""CREATE TABLE e AS
        SELECT *, count(*) FILTER (gap > {seconds(ttl or 10**6)}) OVER (PARTITION BY k ORDER BY ts) AS part
        FROM (
            SELECT *, ts - lag(ts) OVER (PARTITION BY k ORDER BY ts) AS gap
            FROM (SELECT *, max(ts) OVER (ORDER BY id) - {seconds(DELAY)} AS watermark FROM every)
            WHERE {is_timely})"""
    ).fetchall()
    return con


def in_three_runs(sql, rows, rng, folder, **options):
    """Return the results of each run, of which only the last flushes, and the job's counts."""
    results, done = [], 0
    options |= {"schema": SCHEMA, "watermark_delay": f"{DELAY}s", "checkpoint": folder / "job.duckdb"}
    for end in (rng.randint(1, 15), rng.randint(30, 45), len(rows)):
        source = append(folder / "e.ndjson", rows[done:end])
        stream = ubik_duck.stream(sql, source, flush=end == len(rows), batch_rows=rng.choice([5, 11, 50]), **options)
        results.append(rows_of(stream.arrow()))
        done = end
    return results, stream.stats


def assert_same_rows(got, expected):
    assert_close(in_any_order(got), in_any_order(expected))


def each_row_once(case, folder):
    ttl = int(case.options["state_ttl"].removesuffix("s")) if case.options else None
    rng = random.Random(f"{case.seed} {case.one_line} {ttl}")
    con = oracle_of(rows := random_rows(rng, 60), ttl=ttl)
    results, stats = in_three_runs(case.sql, rows, rng, folder, **case.options)
    assert_same_rows([row for run in results for row in run], query(con, case.oracle))
    assert results[0] or results[1], "all waited for the flush"
    counted = case.get("late rows count where", "true")
    assert [(stats.late,)] == query(con, f"SELECT count(*) FROM every ANTI JOIN e USING (id) WHERE {counted}")


def then_changing(case, folder):
    rng = random.Random(case.one_line)
    con = oracle_of(rows := random_rows(rng, 60))
    results, _ = in_three_runs(case.sql, rows, rng, folder, **case.options)
    got = [row for run in results for row in run]
    if case.options["emit"] == "changes":
        counts = collections.Counter()
        for op, *row in got:
            counts[tuple(row)] += 1 if op == "insert" else -1
        assert min(counts.values()) >= 0
        got = list(counts.elements())
    assert_same_rows(got, query(con, case.oracle))
