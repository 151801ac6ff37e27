"""Checks and times each engine on each query."""

import statistics
import subprocess
import sys

from .. import data
from ..digest import agrees
from ..measure import contend, middle
from . import events, flink, timings

QUERIES = data.workloads(data.ROOT / "sql/nexmark.sql")
USUAL_ENGINES = ("ubik-duck", "duckdb", "flink")
ENGINES = (*USUAL_ENGINES, "flink-rocksdb")
CHANGING = ("q4", "q6", "q9", "q15", "q16", "q17", "q18", "q19")  # these emit their changes as they go, as in Flink
PARTITIONED = {"q10": {"partition_by": ["day", "minute"]}}  # these are written to Parquet files
FLINK_CHECK_ROWS = 200_000


def nexmark(args):
    """The engines take turns, a query at a time."""
    names = args.queries or list(QUERIES)
    ways = {"ubik-duck": _ours, "duckdb": _one_shot}
    runs = [ways.get(engine, _flink)(engine, names, args.rows, args.repeats) for engine in args.engines]
    for turn in zip(*runs, strict=True):
        for engine, (name, timing) in zip(args.engines, turn, strict=True):
            timings.save(args.rows, engine, name, timing)
            print(engine, name, timing, file=sys.stderr, flush=True)
    timings.print_table(args.rows, QUERIES)


def _ours(engine, names, rows, repeats):
    oracle = events.oracle(rows)
    for name in names:
        sql, one_shot = QUERIES[name]
        streams, tables = events.inputs(rows, sql)
        options = {"tables": tables} | ({"emit": "changes"} if name in CHANGING else {}) | PARTITIONED.get(name, {})
        try:
            if agrees(oracle.sql(one_shot), engine, streams, sql, **options):
                yield name, _median(repeats, engine, streams, sql, **options)
            else:
                yield name, {"problem": "wrong result"}
        except subprocess.CalledProcessError:
            yield name, {"problem": "fails"}


def _one_shot(engine, names, rows, repeats):
    for name in names:
        # A file has no rowid, and DuckDB is spared breaking ties by it.
        sql = QUERIES[name][1].replace(", rowid", "")
        streams, tables = events.inputs(rows, sql)
        yield (
            name,
            _median(repeats, engine, streams, sql, tables=tables, columns=events.COLUMNS, **PARTITIONED.get(name, {})),
        )


def _median(repeats, *job, **settings):
    usage = middle([contend(*job, **settings) for _ in range(repeats)])
    return {"seconds": round(usage.seconds, 3), "megabytes": round(usage.megabytes)}


def _flink(engine, names, rows, repeats):
    """A small run checks each query's number of rows, and warms the JVM up for it."""
    few = min(rows, FLINK_CHECK_ROWS)
    oracle = events.oracle(few)
    with flink.Flink("rocksdb" if engine == "flink-rocksdb" else "hashmap") as jobs:
        for _ in range(2):  # small runs leave its readers only partly compiled
            jobs.seconds("q0", rows)
        for name in names:
            try:
                count = jobs.count(name, few)
            except flink.Refused as refusal:
                yield name, {"problem": "cannot run it", "detail": str(refusal).partition("\n\tat ")[0]}
                continue
            if count == (expected := len(oracle.sql(QUERIES[name][1]))):
                yield name, {"seconds": statistics.median(jobs.seconds(name, rows) for _ in range(repeats))}
            else:
                yield name, {"problem": "wrong result", "detail": f"{count} rows for DuckDB's {expected}"}
