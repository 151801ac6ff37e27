"""The suites `final` and `changing`: the streams a, b and c of random rows, and the table dim."""

import collections
import json
import random
import re

import pyarrow as pa

import ubik_duck

from .. import append, assert_close, at, in_any_order, oracle, query, read_ndjson, rows_of

SCHEMA = "id BIGINT, ts TIMESTAMP, till TIMESTAMP, k VARCHAR, v BIGINT"
DIM = pa.table({"k": list("abb"), "label": list("XYZ")})
DELAY = 4


def random_rows(rng, count):
    """Yield rows with ties, NULLs, rows out of order and late rows."""

    def maybe(value, chance=0.1):
        return None if rng.random() < chance else value

    second = 30
    for number in range(count):
        second += rng.choice([0, 0, 1, 2, 3, 7])
        time = second - rng.choice([0] * 6 + [1, DELAY, DELAY + 1, 25])
        times = {"ts": maybe(at(time)["ts"], 0.03), "till": maybe(at(time + rng.randrange(-2, 30))["ts"])}
        yield {"id": number, **times, "k": maybe(rng.choice("abc")), "v": maybe(rng.randrange(5))}


def one_shot(sql):
    """Return the query with each TUMBLE as time_bucket."""
    bounds = r"time_bucket(\2, ts) AS window_start, window_start + \2 AS window_end"
    sql = re.sub(r"TUMBLE\((\w), ts, (INTERVAL \d+ SECOND)\)", rf"(SELECT *, {bounds} FROM \1)", sql)
    return re.sub(r"TUMBLE\((.*?), (INTERVAL \d+ SECOND)\)", r"time_bucket(\2, \1)", sql)


class JoinJob:
    """A query over streams that grow, and the result that its runs have given."""

    def __init__(self, sql, oracle_sql, folder, rows, **options):
        self.sql, self.oracle_sql, self.rows, self.folder = sql, one_shot(oracle_sql), rows, folder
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
    """Yield the ids of the rows with no time, or before their own stream's watermark."""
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
    job = JoinJob(sql, oracle_sql, folder, rows, **options)
    for is_last in (False, False, True):
        for name in rows:
            job.grow(name, 40 if is_last else rng.choice([0, 1, 9, 25]))
        stream = job.run(flush=is_last, batch_rows=rng.choice([4, 11, None]))
        assert stream._job.own.changes == changes
        if changes and stream.stats.rows_in and not any(program.time for program in stream._job.plan.programs.values()):
            job.check()
    job.check()
    return job


def across_restarts(case, folder):
    suite = case.get("suite")
    rng = random.Random(f"{case.seed} {suite}: {case.title}")
    assert run_in_parts(case.sql, case.oracle, folder, rng, changes=suite == "changing").check()


def in_one_run(case, folder):
    rng = random.Random(f"{case.get('suite')}: {case.title}")
    job = JoinJob(case.sql, case.oracle, folder, {stream: list(random_rows(rng, 40)) for stream in "abc"})
    for stream in "abc":
        job.grow(stream, 40)
    assert job.run(batch_rows=15).stats.late == 0
    assert job.check()


def refused(case, folder):
    job = JoinJob(case.sql, "", folder, {stream: list(random_rows(random.Random(0), 9)) for stream in "abc"})
    for stream in "abc":
        job.grow(stream, 9)
    case.assert_refused(job.run, **case.options)
