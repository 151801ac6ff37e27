"""Start-up, latency, and what a large or long-lived state costs."""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import duckdb

import ubik_duck

from . import data
from .measure import clocked, contend, timed

UBIK = [sys.executable, "-P", "-m", "ubik_duck"]
SIX_ROWS = [*UBIK, "--from", data.ROOT / "examples/sales.ndjson", "SELECT region, sum(amount) FROM sales GROUP BY 1"]
IMPORT_DUCKDB = [sys.executable, "-c", "import duckdb"]
SECONDS = "SELECT window_start, count(*) AS n FROM e GROUP BY TUMBLE(ts, INTERVAL 1 SECOND)"
BY_KEY = "SELECT k, count(*) AS n FROM e GROUP BY k"
FAN_OUTS = {
    1500: "SELECT window_start, count(*) AS n FROM e GROUP BY HOP(ts, INTERVAL 1 SECOND, INTERVAL 20 HOUR)",
    80_000: "SELECT k, unnest(range(300)) AS n FROM e",
}


def generated(path, query):
    duckdb.connect().execute("SET enable_progress_bar = false").execute(f"COPY ({query}) TO ?", [str(path)])
    return path


def startup(args):
    rounds = [(timed(SIX_ROWS).seconds, timed(IMPORT_DUCKDB).seconds) for _ in range(15)]
    ours, bare = map(statistics.median, zip(*rounds, strict=True))
    print(f"six rows {ours * 1000:.0f} ms, import duckdb {bare * 1000:.0f} ms: {ours / bare:.1f}x")
    print(f"load() {statistics.median(clocked(ubik_duck.connect) for _ in range(3)):.2f} s")


def latency(args):
    """From appending the line that closes a window to reading its result from the command's stdout."""
    with tempfile.TemporaryDirectory(dir=data.CACHE) as folder, open(f"{folder}/e.ndjson", "w", buffering=1) as file:

        def append(second):
            file.write(json.dumps({"ts": f"2026-01-01 00:{second // 60:02}:{second % 60:02}"}) + "\n")

        append(0)
        command = [*UBIK, "--from", file.name, SECONDS, "--follow", "--checkpoint", f"{folder}/job.duckdb"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as job:
            waits = []
            for second in range(1, 302):
                time.sleep(random.uniform(0.01, 0.04))
                waits.append(clocked(lambda second=second: (append(second), job.stdout.readline())))
            cuts = statistics.quantiles(waits[1:], n=100)
            print(f"median {cuts[49] * 1000:.0f} ms, 99th percentile {cuts[98] * 1000:.0f} ms")
            if os.path.exists(status := f"/proc/{job.pid}/stat"):
                before = sum(map(int, Path(status).read_text().split()[13:15]))
                time.sleep(5)
                ticks = sum(map(int, Path(status).read_text().split()[13:15])) - before
                print(f"idle: {ticks / os.sysconf('SC_CLK_TCK') / 5:.1%} of a core")
            job.terminate()


def memory(args):
    for rows in (args.rows // 10, args.rows, 4 * args.rows):
        usage = contend("ubik-duck", data.orders(rows), data.workloads()["tumble"][0])
        print(f"tumble, {rows:,} rows: {usage.megabytes:.0f} MB")
    with tempfile.TemporaryDirectory(dir=data.CACHE) as folder:
        source = generated(f"{folder}/e.parquet", f"SELECT hash(i) AS k FROM range({2 * args.rows}) r(i)")
        job = [*UBIK, "--from", source, BY_KEY, "--memory-limit", "512MB", "--checkpoint", f"{folder}/job.duckdb"]
        usage = timed([*job, "--to", f"parquet://{folder}/out"])
        groups = duckdb.read_parquet(f"{folder}/out/*.parquet").count("*").fetchall()[0][0]
        print(f"{groups:,} groups under memory_limit='512MB': {usage.seconds:.0f} s, {usage.megabytes:.0f} MB")
    for rows, sql in FAN_OUTS.items():
        usage = fan_out(rows, sql)
        print(f"{sql}, {rows:,} rows under memory_limit='200MB': {usage.seconds:.0f} s, {usage.megabytes:.0f} MB")


def fan_out(rows, sql):
    with tempfile.TemporaryDirectory(dir=data.CACHE) as folder:
        events = f"SELECT i AS k, TIMESTAMP '2026-01-01' + to_seconds(i) AS ts FROM range({rows}) r(i)"
        job = [*UBIK, "--from", generated(f"{folder}/e.ndjson", events), sql, "--memory-limit", "200MB"]
        return timed([*job, "--checkpoint", f"{folder}/job.duckdb", "--to", f"parquet://{folder}/out"])


def windows(args):
    """One job that closes more and more windows."""
    for count in (100_000, 400_000, 1_600_000):
        with tempfile.TemporaryDirectory(dir=data.CACHE) as folder:
            rows = f"SELECT TIMESTAMP '2026-01-01' + to_seconds(i // 3) AS ts FROM range({3 * count}) r(i)"
            job = [*UBIK, "--from", generated(f"{folder}/e.ndjson", rows), SECONDS, "--watermark-delay", "1s"]
            usage = timed(
                [*job, "--batch-rows", 3000, "--checkpoint", f"{folder}/job.duckdb", "--to", f"{folder}/out.csv"]
            )
            size = os.path.getsize(f"{folder}/job.duckdb") / 2**20
            print(f"{count:,} windows: {usage.megabytes:.0f} MB of memory, a checkpoint of {size:.1f} MB")


def state(args):
    """A batch of ten rows against many stored groups."""
    for groups in (10_000, args.rows):
        with tempfile.TemporaryDirectory(dir=data.CACHE) as folder:
            source = generated(f"{folder}/e.ndjson", f"SELECT i AS k FROM range({groups}) r(i)")
            options = {"checkpoint": f"{folder}/job.duckdb", "to": f"parquet://{folder}/out"}
            ubik_duck.stream(BY_KEY, source, **options).run()

            def append(source=source, groups=groups):
                with open(source, "a") as file:
                    file.write("".join(f'{{"k":{random.randrange(groups)}}}\n' for _ in range(10)))

            append()
            flags = [text for name, setting in options.items() for text in (f"--{name}", setting)]
            resumed = timed([*UBIK, "--from", source, BY_KEY, *flags])
            with ubik_duck.stream(BY_KEY, source, follow=True, **options) as stream:
                batches = iter(stream)
                update = statistics.median(clocked(lambda b=batches: (append(), next(b))) for _ in range(30))
            print(
                f"{groups:,} groups: {update * 1000:.0f} ms to emit a batch's updates; "
                f"{resumed.seconds:.2f} s and {resumed.megabytes:.0f} MB to resume, emit and exit"
            )
