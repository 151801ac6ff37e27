"""Results that change, and OVER: over a backlog, and for a few new rows against a large state."""

import itertools
import json
import os
import random
import statistics
import tempfile
from datetime import datetime, timedelta

import ubik_duck

from . import data
from .costs import generated
from .measure import clocked, contend
from .speed import race

CHANGING = ("top ten", "keep-last", "sum of totals", "max of totals")
FINAL = ("running sum", "lag", "5-minute frame")


def live(args):
    print("| Workload | ubik-duck | DuckDB one-shot | Over DuckDB | Peak memory | With 30% of the rows |")
    print("|---|---|---|---|---|---|")
    for name in (*CHANGING, *FINAL):
        options = {"emit": "changes"} if name in CHANGING else {}
        ours, duck = race(name, data.orders(args.rows), ["ubik-duck", "duckdb"], args.repeats, **options)
        fewer = contend("ubik-duck", data.orders(args.rows * 3 // 10), data.workloads()[name][0], **options)
        times = f"{ours.seconds:.1f} s | {duck.seconds:.1f} s | {ours.seconds / duck.seconds:.2f}x"
        print(f"| {name} | {times} | {ours.megabytes:.0f} MB | {fewer.megabytes:.0f} MB |", flush=True)


def updates(args):
    """Ten new rows, each of which changes the result."""
    print(f"| Workload | 10,000 keys | {args.rows:,} keys | Ratio |\n|---|---|---|---|")
    for name in (*CHANGING, FINAL[0]):
        few, many = (_seconds_for_ten_rows(data.workloads()[name][0], keys) for keys in (10_000, args.rows))
        print(f"| {name} | {few * 1000:.0f} ms | {many * 1000:.0f} ms | {many / few:.1f}x |", flush=True)


def again(args):
    """A run from cron that finds 1,000 new rows, each of which is a result of its own."""
    few, many = 10_000, args.rows // 5
    print(f"| Sink | watermark_delay | {few:,} results so far | {many:,} |\n|---|---|---|---|")
    for to, delay in itertools.product(("{}/out.csv", "parquet://{}/out", "duckdb://{}/out.duckdb/out"), ("5s", None)):
        times = (f"{_seconds_for_next_run(to, delay, results):.2f} s" for results in (few, many))
        print(f"| {to.format('.')} | {delay or 'none'} | {' | '.join(times)} |", flush=True)


def _seconds_for_next_run(to, delay, results):
    sql = "SELECT window_start, k, count(*) AS n FROM e GROUP BY k, TUMBLE(ts, INTERVAL 1 MINUTE)"
    rows = "SELECT TIMESTAMP '2026-01-01' + to_milliseconds(100 * i) AS ts, i % 600 AS k FROM range({}, {}) r(i)".format
    with tempfile.TemporaryDirectory(dir=data.CACHE) as folder:
        os.mkdir(source := f"{folder}/rows")
        options = {"checkpoint": f"{folder}/job.duckdb", "to": to.format(folder), "watermark_delay": delay}

        def run(start, end):
            generated(f"{source}/{start:09}.ndjson", rows(start, end))
            return clocked(lambda: ubik_duck.stream(sql, source, **options).run())

        run(0, results)
        return statistics.median(run(start, start + 1000) for start in range(results, results + 3000, 1000))


def _seconds_for_ten_rows(sql, keys):
    stored = f"""SELECT i AS order_id, TIMESTAMP '2026-01-01' + to_milliseconds(i) AS ts, i * 7919 % {keys} AS user_id,
        (1 + hash(i) % 50000) / 100 AS amount FROM range({keys}) r(i)"""
    with tempfile.TemporaryDirectory(dir=data.CACHE) as folder:
        source, numbers = generated(f"{folder}/orders.ndjson", stored), itertools.count(keys)
        options = {"checkpoint": f"{folder}/job.duckdb", "emit": "changes", "flush": False}
        for _ in ubik_duck.stream(sql, source, **options):
            pass

        def order(number):
            time = datetime(2026, 1, 1) + timedelta(milliseconds=number)
            amount = 1e3 * 2.0 ** (number - keys)  # more than any total so far
            return {"order_id": number, "ts": str(time), "user_id": random.randrange(keys), "amount": amount}

        def update(batches):
            with open(source, "a") as file:
                file.write("".join(json.dumps(order(next(numbers))) + "\n" for _ in range(10)))
            next(batches)

        with ubik_duck.stream(sql, source, follow=True, **options) as stream:
            return statistics.median(clocked(lambda: update(stream)) for _ in range(20))
