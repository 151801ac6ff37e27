"""Joins and set operations give DuckDB's answer over the rows that were not rejected, however the streams interleave."""

import collections
import json
import random
import re

import pyarrow as pa
import pytest
from support import (
    ROOT,
    append,
    assert_close,
    at,
    every,
    in_any_order,
    oracle,
    query,
    read_ndjson,
    refusal,
    rows_of,
    run_rows,
)
from support.cases import read_cases
from test_changes import LAYERS

import ubik_duck
from ubik_duck.api.inspection import describe_job

pytestmark = pytest.mark.filterwarnings("ignore:The query does not read")
SCHEMA = "id BIGINT, ts TIMESTAMP, till TIMESTAMP, k VARCHAR, v BIGINT"
DIM = pa.table({"k": list("abb"), "label": list("XYZ")})
DELAY = 4
TIES = {
    "{tie}": ", id",
    "{first}": " ORDER BY id",
    "{order}": " ORDER BY a.id, b.id",
    "{by side}": " ORDER BY side, id",
}
CASES = {case.name.removeprefix("joins: "): case for case in read_cases(ROOT / "sql" / "joins.sql")}
RUNNING = [name for name, case in CASES.items() if not case.error]


def random_rows(rng, count):
    """With ties, NULLs, rows out of order and late rows."""

    def maybe(value, chance=0.1):
        return None if rng.random() < chance else value

    second = 30
    for number in range(count):
        second += rng.choice([0, 0, 1, 2, 3, 7])
        time = second - rng.choice([0] * 6 + [1, DELAY, DELAY + 1, 25])
        times = {"ts": maybe(at(time)["ts"], 0.03), "till": maybe(at(time + rng.randrange(-2, 30))["ts"])}
        yield {"id": number, **times, "k": maybe(rng.choice("abc")), "v": maybe(rng.randrange(5))}


def streaming(sql):
    return re.sub(r"\{[\w ]+\}", "", sql)


def one_shot(sql):
    sql = re.sub(r"\{[\w ]+\}", lambda word: TIES[word[0]], sql)
    bounds = r"time_bucket(\2, ts) AS window_start, window_start + \2 AS window_end"
    sql = re.sub(r"TUMBLE\((\w), ts, (INTERVAL \d+ SECOND)\)", rf"(SELECT *, {bounds} FROM \1)", sql)
    return re.sub(r"TUMBLE\((.*?), (INTERVAL \d+ SECOND)\)", r"time_bucket(\2, \1)", sql)


class Job:
    """Each `run` is a restart, after more rows have come."""

    def __init__(self, sql, oracle_sql, folder, rows, **options):
        self.sql, self.oracle_sql, self.rows, self.folder = streaming(sql), one_shot(oracle_sql), rows, folder
        self.written, self.result = dict.fromkeys(rows, 0), collections.defaultdict(list)
        streams = {name: append(folder / f"{name}.ndjson", []) for name in rows if re.search(rf"[ (]{name}\b", sql)}
        self.options = {
            "streams": {name: {"source": path, "schema": SCHEMA} for name, path in streams.items()},
            "tables": {"dim": DIM},
            "rejects": folder / "rejects.json",
        }
        self.options |= options

    def grow(self, name, count):
        append(self.folder / f"{name}.ndjson", more := self.rows[name][self.written[name] :][:count])
        self.written[name] += len(more)

    def run(self, **options):
        with ubik_duck.stream(self.sql, **self.options, **options) as stream:
            given = stream.arrow()
        for row in rows_of(given):
            op, *row = row if given.column_names[0] == "_op" else ("insert", *row)
            self.result[repr(row)].append(tuple(row)) if op == "insert" else self.result[repr(row)].pop()
        return stream

    def rejected(self):
        path = self.options["rejects"]
        return {
            (each["stream"], json.loads(each["raw"])["id"]) for each in (read_ndjson(path) if path.exists() else ())
        }

    def check(self):
        con, rejected = oracle(), self.rejected()
        con.register("dim", DIM)
        for name, rows in self.rows.items():
            con.execute(f"CREATE TABLE {name} ({SCHEMA})").fetchall()
            if kept := [row for row in rows[: self.written[name]] if (name, row["id"]) not in rejected]:
                con.from_arrow(pa.Table.from_pylist(kept)).insert_into(name)
        got = [row for copies in self.result.values() for row in copies]
        assert_close(in_any_order(got), in_any_order(query(con, self.oracle_sql)), self.sql)
        assert rejected <= {(name, number) for name, rows in self.rows.items() for number in untimely(rows)}
        return got


def untimely(rows):
    """Those with no time, or before their own stream's watermark."""
    greatest = 0
    for row in rows:
        second = row["ts"] and sum(
            int(part) * unit for part, unit in zip(row["ts"][11:].split(":"), (3600, 60, 1), strict=True)
        )
        if second is None or second < greatest - DELAY:
            yield row["id"]
        greatest = max(greatest, second or 0)


def run_in_parts(sql, oracle_sql, folder, rng, *, changes, rows=None):
    rows = rows or {name: list(random_rows(rng, 40)) for name in "abc"}
    options = {
        "checkpoint": folder / "job.duckdb",
        "watermark_delay": f"{DELAY}s",
        "emit": "changes" if changes else None,
    }
    job = Job(sql, oracle_sql, folder, rows, **options)
    for is_last in (False, False, True):
        for name in rows:
            job.grow(name, 40 if is_last else rng.choice([0, 1, 9, 25]))
        stream = job.run(flush=is_last, batch_rows=rng.choice([4, 11, None]))
        assert stream._job.emission.waiting.changes == changes
        if changes and not any(program.time for program in stream._job.plan.programs.values()):
            job.check()
    job.check()
    return job


@pytest.mark.parametrize(("seed", "name"), every(10, [(0, name) for name in RUNNING]))
def test_across_restarts(seed, name, tmp_path):
    case, rng = CASES[name], random.Random(f"{seed} {name}")
    job = run_in_parts(case.sql, case.oracle, tmp_path, rng, changes=name.startswith("changing"))
    assert job.check()


@pytest.mark.parametrize("name", every(5, RUNNING))
def test_in_one_run(name, tmp_path):
    case, rng = CASES[name], random.Random(name)
    job = Job(case.sql, case.oracle, tmp_path, {stream: list(random_rows(rng, 40)) for stream in "abc"})
    for stream in "abc":
        job.grow(stream, 40)
    assert job.run(batch_rows=15).stats.late == 0
    assert job.check()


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


@pytest.mark.parametrize("seed", every(60, range(120)))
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
def test_random_compositions(seed, tmp_path):
    rng = random.Random(seed)
    sql, rows = random_composition(rng, 3), {name: list(random_rows(rng, 30)) for name in "abc"}
    job = Job(sql, sql, tmp_path, rows, checkpoint=tmp_path / "job.duckdb", emit="changes")
    for _ in range(3):
        for name in rows:
            job.grow(name, rng.choice([2, 6, 15]))
        job.run(flush=False, batch_rows=7)
        job.check()
    job.result.clear()
    job.options |= {"checkpoint": None, "emit": None}
    job.run()
    job.check()


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.error])
def test_refusals(name, tmp_path):
    code, words = CASES[name].error.split(" ", 1)
    job = Job(CASES[name].sql, "", tmp_path, {stream: list(random_rows(random.Random(0), 9)) for stream in "abc"})
    for stream in "abc":
        job.grow(stream, 9)
    assert words in str(refusal(code, job.run, **CASES[name].options))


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
