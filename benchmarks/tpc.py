"""TPC-H and TPC-DS with every table a stream, fed in several runs. After each, the sink must have DuckDB's answer."""

import json
import math
import re
import subprocess
import tempfile
import time
import warnings
from pathlib import Path

import duckdb

import ubik_duck

from . import data
from .measure import python_with

MAKERS = ("duckdb==1.5.5", "duckdb-extension-tpch==1.5.5", "duckdb-extension-tpcds==1.5.5")
SCALE = 0.01
FACTS = re.compile("lineitem|partsupp|inventory|_sales|_returns")
# How much of each table a run has seen. Facts come before the rows that they refer to.
SHARES = [(0.4, 0), (0.8, 0.6), (1, 1)]
_LIMIT = re.compile(r"\s+LIMIT\s+\d+\s*$", re.IGNORECASE)


def tpch(args):
    _report("tpch", args)


def tpcds(args):
    _report("tpcds", args)


def folder_of(suite, scale):
    folder = data.CACHE / f"{suite} {scale:g}"
    if not (folder / "queries.json").exists():
        script = Path(__file__).with_name("tpc_data.py")
        subprocess.run([python_with("tpc", *MAKERS), "-I", script, suite, str(scale), folder], check=True)
    return folder


def _report(suite, args):
    folder = folder_of(suite, SCALE)
    queries = json.loads((folder / "queries.json").read_text())
    print("| Query | Steps that run again in full | Seconds, final | Seconds, changes |\n|---|---|---|---|")
    wrong = []
    for name in args.queries or queries:
        try:
            (_, final), (full, live) = (_fed(queries[name], folder, emit) for emit in ("final", "changes"))
            print(f"| {name} | {full} | {final:.1f} | {live:.1f} |", flush=True)
        except (ubik_duck.UbikError, AssertionError) as error:
            print(f"| {name} | {' '.join(str(error).split())[:300]} | | |", flush=True)
            wrong.append(name)
    if wrong:
        raise SystemExit(f"{suite}: {', '.join(wrong)} did not give DuckDB's answer")


def _fed(sql, source, emit):
    """Run a query as its tables grow. Return how many of its steps run in full, and the seconds of all runs."""
    names = [path.stem for path in source.glob("*.parquet") if re.search(rf"\b{path.stem}\b", sql)]
    with tempfile.TemporaryDirectory() as folder, duckdb.connect() as con, warnings.catch_warnings(action="ignore"):
        streams, seconds = {name: f"{folder}/{name}" for name in names}, 0
        for number, (before, now) in enumerate(zip([(0, 0), *SHARES], SHARES, strict=False)):
            for name in names:
                low, high = (shares[not FACTS.search(name)] for shares in (before, now))
                rows = con.sql(
                    f"FROM '{source / name}.parquet' t WHERE hash(t) % 100 BETWEEN {100 * low} AND {100 * high - 1}"
                )
                Path(streams[name]).mkdir(exist_ok=True)
                rows.write_parquet(f"{streams[name]}/{number}.parquet")
                rows.insert_into(name) if number else rows.create(name)
            began, sink = time.perf_counter(), f"{folder}/sink.duckdb"
            options = {"checkpoint": f"{folder}/job.duckdb", "to": f"duckdb://{sink}/result", "emit": emit}
            with ubik_duck.stream(sql, streams=streams, **options) as stream:
                full = stream.explain().count("in full")
                stream.run()
            seconds += time.perf_counter() - began
            with duckdb.connect(sink) as result:
                got = result.sql("FROM result").fetchall()
            assert is_answer(got, con, sql), f"run {number + 1} under {emit} differs from DuckDB's answer"
    return full, seconds


def is_answer(got, con, sql):
    """Rows that tie at a LIMIT may be any of those that tie, so then it is enough that the query has them."""
    expected = con.sql(sql).fetchall()
    if len(got) != len(expected):
        return False
    return _are_among(got, expected) or (
        _ties_at_limit(con, sql) and _are_among(got, con.sql(_LIMIT.sub("", sql)).fetchall())
    )


def _ties_at_limit(con, sql):
    """Return whether a query's rows depend on how ties are broken."""
    if not (limit := _LIMIT.search(sql)):
        return False
    numbers = range(1, len(con.sql(sql).columns) + 1)
    unlimited = sql[: limit.start()]
    ways = (", ".join(f"{number} {way}" for number in numbers) for way in ("ASC", "DESC"))
    joint = (
        ","
        if re.search(r"ORDER\s+BY[^)]*(\([^()]*(\([^()]*\)[^()]*)*\)[^()]*)*$", unlimited, re.IGNORECASE)
        else "ORDER BY"
    )
    first, last = (con.sql(f"{unlimited} {joint} {way} {limit[0]}").fetchall() for way in ways)
    return not _are_among(first, last)


def _are_among(rows, others):
    others = list(others)
    for row in rows:
        if (found := next((other for other in others if all(map(_is_close, row, other))), None)) is None:
            return False
        others.remove(found)
    return True


def _is_close(first, second):
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-9, abs_tol=1e-9) or (math.isnan(first) and math.isnan(second))
    return first == second
