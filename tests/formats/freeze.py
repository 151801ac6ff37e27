"""Writes the fixtures of a new format version: cd tests && python -m formats.freeze v2"""

import gzip
import json
import os
import random
import shutil
import sys
from pathlib import Path

import duckdb
from support import append, at

import ubik_duck
from ubik_duck.udaf import registry

# A checkpoint records absolute paths. The test moves them from here to its own folder.
ORIGIN = Path("/tmp/ubik-fixture")
STOPPED_AFTER = 60
CHAINS = """sumIf(x, b); sumArray([x, x]); avgForEach([y, x]); maxMap(y, s); minTuple({p: x, q: s}); listDistinct(x);
    countResample(x, -4, 4, 3); sumArgMin(y, x); lastArgMax(s, x); maxOrNullIf(x, x > 9); sumOrDefaultMapIf(y, x, b);
    approx_count_distinct(s); approx_count_distinct(y); sum(x * (1::HUGEINT << 90)); sum(x::DECIMAL(20, 2)); avg(ts);
    min(x, 2); arg_max(s, y, 2); list(s ORDER BY y); first(s ORDER BY y); count(DISTINCT s)"""


def calls():
    for entry in registry.definitions():
        if not entry.refusal and entry.version is None:
            one = "b" if entry.name.startswith(("bool_", "count_if")) else "x" + ", 0.3" * min(entry.parameters)
            yield f"{entry.name}({'y, x' if 2 in entry.arguments else one})"
    yield from map(str.strip, CHAINS.split(";"))


def jobs():
    every = ", ".join(f"{call} AS c{i}" for i, call in enumerate(calls()))
    few = "count(*) AS n, sum(x) AS total, median(y) AS middle"
    first_of_each = "(FROM e QUALIFY row_number() OVER (PARTITION BY i // 2) = 1)"
    return {
        "tumble": (f"SELECT window_start, k, {every} FROM e GROUP BY k, TUMBLE(ts, INTERVAL 40 SECOND)", "out.ndjson"),
        "hop": (
            f"SELECT window_end, {few} FROM {first_of_each} GROUP BY HOP(ts, INTERVAL 10 SECOND, INTERVAL 25 SECOND)",
            "parquet://out",
        ),
        "session": (f"SELECT window_start, k, {few} FROM e GROUP BY k, SESSION(ts, INTERVAL 3 SECOND)", None),
        "plain": (f"SELECT k, {few} FROM e GROUP BY k", "duckdb://job.duckdb/results"),
    }


def events(rng):
    """Some are late and one is broken. The last before the stop is so far ahead that max_skew holds it."""
    for i in range(100):
        second = 80_000 if i == STOPPED_AFTER - 1 else 100 + i - 50 * (i % 17 == 16)
        values = {"x": rng.choice([None, *range(-4, 5)]), "y": round(rng.random(), 3), "b": rng.random() < 0.7}
        yield "{broken" if i == 20 else at(second, i=i, k=rng.choice("ab"), s=rng.choice("pqrs"), **values)


def freeze(home):
    home.mkdir()
    lines = Path(append(home / "events.ndjson", events(random.Random(1)))).read_text().splitlines()
    options = {"watermark_delay": "2s", "max_skew": "1h", "on_error": "skip", "rejects": "rejects.ndjson"}
    for name, (sql, to) in jobs().items():
        ORIGIN.mkdir()
        os.chdir(ORIGIN)
        source = append("e.ndjson", lines[:STOPPED_AFTER])
        with ubik_duck.stream(sql, source, checkpoint="job.duckdb", to=to, flush=name == "plain", **options) as stream:
            stream.run() if to else next(stream)  # which leaves results undelivered
        Path("job.json").write_text(json.dumps({"sql": sql, "to": to, **options}, indent=1) + "\n")
        Path("job.duckdb.gz").write_bytes(gzip.compress(Path("job.duckdb").read_bytes(), mtime=0))
        os.unlink("job.duckdb"), os.unlink("e.ndjson")
        os.chdir(home)
        shutil.move(ORIGIN, home / name)
    states = [call for call in calls() if "ORDER BY" not in call and "DISTINCT" not in call]
    columns = ", ".join(f'{call.replace("(", "State(", 1)} AS "{call}"' for call in states)
    source = append(home / "first.ndjson", lines[:STOPPED_AFTER])
    stream = ubik_duck.stream(f"SELECT k, {columns} FROM e GROUP BY k", source, on_error="skip")
    stream.relation(duckdb.connect()).write_parquet(str(home / "states.parquet"), compression="zstd")
    os.unlink(source)


if __name__ == "__main__":
    freeze(Path(__file__).resolve().with_name(sys.argv[1]))
