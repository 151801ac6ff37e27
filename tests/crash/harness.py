"""A job that is killed again and again must leave its sink as an unbroken run does."""

import contextlib
import functools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import duckdb
from support import append, assert_close, at, query, read_ndjson

SINKS = {
    "ndjson": "out.ndjson",
    "csv": "out.csv",
    "parquet": "parquet://out",
    "duckdb": "duckdb://out.duckdb/results",
    "checkpoint": "duckdb://job.duckdb/results",
}
EVERY_KIND = """count(*) AS n, sum(v) AS total, avg(v) AS mean, min(v) AS lo, var_samp(v) AS spread, median(v) AS middle,
    count(DISTINCT u) AS users, mode(u) AS usual, approx_count_distinct(u) AS about, approx_quantile(v, 0.9) AS p90,
    sumMapIf(v, u % 3, v > 5)::VARCHAR AS by_third"""
ORDERED = "first(v) AS opening, last(v) AS closing, arg_max(id, v) AS best, string_agg(id, ' ') AS ids"
# Their results are final. Those that change are in changing.py.
QUERIES = {
    "tumble": f"SELECT window_start AS w, k, {EVERY_KIND}, {ORDERED} FROM e GROUP BY k, TUMBLE(ts, INTERVAL 20 SECOND)",
    "hop": f"SELECT window_start AS w, k, {EVERY_KIND} FROM e GROUP BY k, HOP(ts, INTERVAL 20 SECOND, INTERVAL 50 SECOND)",
    "session": f"SELECT window_start AS w, k, {EVERY_KIND}, {ORDERED} FROM e GROUP BY k, SESSION(ts, INTERVAL 3 SECOND)",
    "plain": f"SELECT k, {EVERY_KIND}, {ORDERED} FROM e GROUP BY k",
    "rows": "SELECT id, v + 1 AS next FROM e WHERE v > 20",
    "dedup": "SELECT DISTINCT ON (u) u, id FROM e",
    "over": """SELECT id, sum(v) OVER w AS so_far, lag(v) OVER w AS before, lead(id) OVER w AS next,
        count(*) OVER (w RANGE INTERVAL 5 SECOND PRECEDING) AS recent FROM e WINDOW w AS (PARTITION BY k ORDER BY ts)""",
    "earliest": """SELECT window_start AS w, count(*) AS n, lag(n) OVER (ORDER BY window_start) AS before
        FROM (FROM e QUALIFY row_number() OVER (PARTITION BY u ORDER BY ts) = 1) GROUP BY TUMBLE(ts, INTERVAL 20 SECOND)""",
    "as of": """SELECT window_start AS w, count(*) AS n, count(r.id) AS matched, sum(e.v * r.id)::BIGINT AS total
        FROM e ASOF LEFT JOIN (FROM e WHERE v > 70) r ON e.k = r.k AND e.ts > r.ts GROUP BY TUMBLE(e.ts, INTERVAL 5 SECOND)""",
    "counts": "SELECT window_start AS w, k, count(*) AS n FROM e GROUP BY k, TUMBLE(ts, INTERVAL 20 SECOND)",
}
IN_ANY_ORDER = {"over"}


def events(count, rng):
    for i in range(count):
        row = at(
            100 + i // 2 - rng.choice([0, 0, 0, 1, 30]),
            id=i,
            k=rng.choice("abc"),
            u=rng.randrange(300),
            v=rng.randrange(100),
        )
        yield "{broken" if i % 97 == 50 else row


def run(args, folder, *, step=0, after=None, meanwhile=None, delivery_rows="", delivering_seconds=""):
    """Whether the job was killed: at a step, or some seconds after it took its lock and `meanwhile` was called.

    victim.py explains the last two.
    """
    command = [sys.executable, str(Path(__file__).with_name("victim.py")), str(step), *args]
    began, env = (
        time.time_ns(),
        os.environ | {"DELIVERY_ROWS": str(delivery_rows), "DELIVERING_SECONDS": str(delivering_seconds)},
    )
    with subprocess.Popen(
        command, cwd=folder, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as process:
        lock = Path(folder, "job.duckdb.lock")
        while after is not None and process.poll() is None and _modified(lock) < began:
            time.sleep(0.002)
        try:
            if meanwhile:
                meanwhile()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(after)
        finally:
            process.kill()
        complaint = process.stderr.read()
    assert process.returncode in (0, -9), complaint
    return process.returncode != 0


def wait_for(condition, seconds, what):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"not within {seconds} s: {what}"
        time.sleep(0.2)


def _modified(path):
    try:
        return path.stat().st_mtime_ns
    except FileNotFoundError:
        return 0


def contents(folder, sink):
    """What a reader sees in the sink now. A text file's last line may be unfinished."""
    if sink in ("ndjson", "csv"):
        path = folder / SINKS[sink]
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) if sink == "ndjson" else list(map(_cell, line.split(","))) for line in lines]
    if sink == "parquet":
        files = sorted(map(str, folder.glob("out/*.parquet")))
        return query(duckdb.connect(), f"FROM read_parquet({files})") if files else []
    path = folder / SINKS[sink].split("/")[2]
    if not path.exists():
        return []
    with duckdb.connect(str(path), read_only=True) as con:
        return query(con, "FROM results") if ("results",) in query(con, "SHOW TABLES") else []


def _cell(text):
    try:
        return float(text)
    except ValueError:
        return text


def torture(sink, name, seed, plans, rows=600):
    """Runs a job with each of `plans` (arguments of `run`) until it finishes. Gives the number of kills.

    A plan may also have `batch_rows` and more `flags`, and its `meanwhile` is given the job's folder.
    """
    rng = random.Random(seed)
    with tempfile.TemporaryDirectory() as temporary:
        source = append(Path(temporary, "e.ndjson"), events(rows, rng))
        args = ["--from", source, QUERIES[name], "--checkpoint", "job.duckdb", "--to", SINKS[sink]]
        args += ["--flush", "--watermark-delay", "2s", "--on-error", "skip", "--rejects", "rejects.ndjson"]
        args += ["--roll-rows", "7"] if sink == "parquet" else []
        whole, broken = Path(temporary, "whole"), Path(temporary, "broken")
        whole.mkdir(), broken.mkdir()
        run(args, whole)
        expected, kills = contents(whole, sink), 0
        assert expected
        for plan in plans:
            own = ["--batch-rows", str(plan.pop("batch_rows", rng.randrange(10, 60))), *plan.pop("flags", ())]
            if "meanwhile" in plan:
                plan["meanwhile"] = functools.partial(plan["meanwhile"], broken)
            if not run([*args, *own], broken, **plan):
                break
            kills += 1
            seen = contents(broken, sink)
            due = [row for row in seen if row in expected] if name in IN_ANY_ORDER else expected[: len(seen)]
            assert_close(seen, due, f"a row was shown and is not final: {sink} {name} {seed}")
        else:
            run(args, broken)
        arrange = functools.partial(sorted, key=repr) if name in IN_ANY_ORDER else list
        assert_close(arrange(contents(broken, sink)), arrange(expected), f"{sink} {name} {seed}")
        assert read_ndjson(broken / "rejects.ndjson") == read_ndjson(whole / "rejects.ndjson")
        return kills


def at_random(rng, most):
    return (
        {"after": rng.uniform(0, 0.4)} if rng.random() < 0.5 else {"step": rng.randrange(1, 40)} for _ in range(most)
    )
