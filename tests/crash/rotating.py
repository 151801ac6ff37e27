"""A job that is killed again and again while its logs are rotated: python -m crash.rotating [ROTATIONS] [HOSTS]

With HOSTS, each has a log of its own, and the installed logrotate rotates them.
"""

import gzip
import itertools
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support import append, at, oracle, query, read_ndjson

from .harness import run

DIRECTIVES = {
    "rename": "create",
    "rename, compress": "create\ncompress\ndelaycompress",
    "copytruncate": "copytruncate",
    "copytruncate, compress": "copytruncate\ncompress",
}
BY_HOST = "SELECT second({0}) + 60 * minute({0}) + 3600 * hour({0}) AS w, host, count(*) AS n, sum(v) AS total FROM e"


def rotate(log, style, kept=2):
    """As logrotate does."""
    for age, ending in itertools.product(range(kept, 0, -1), ("", ".gz")):
        if os.path.exists(old := f"{log}.{age}{ending}"):
            os.unlink(old) if age == kept else os.rename(old, f"{log}.{age + 1}{ending}")
    os.rename(log, f"{log}.1")
    append(log, [])
    if style != "rename" and os.path.exists(old := f"{log}.{1 if style == 'compress' else 2}"):
        Path(f"{old}.gz").write_bytes(gzip.compress(Path(old).read_bytes()))
        shutil.copystat(old, f"{old}.gz")
        os.unlink(old)


def torture(style, source, rotations):
    rng, numbers = random.Random(style + source), itertools.count()
    args = ["--from", source, "SELECT v FROM e", "--checkpoint", "job.duckdb", "--to", "out.ndjson"]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        os.mkdir(f"{folder}/logs")
        log = append(f"{folder}/logs/e.log", [{"v": next(numbers)}])
        run(args, folder)

        def write():
            for _ in range(rotations):
                for _ in range(rng.randint(1, 4)):
                    append(log, [{"v": next(numbers)} for _ in range(rng.choice([1, 30, 500]))])
                    time.sleep(rng.uniform(0.01, 0.06))
                rotate(log, style, rotations)

        writer, kills = pool.submit(write), 0
        while not writer.done():
            kills += run([*args, "--follow"], folder, after=random.uniform(0, 2))
        writer.result()
        run(args, folder)
        got, count = [row["v"] for row in read_ndjson(f"{folder}/out.ndjson")], next(numbers)
        assert got == list(range(count)), f"{style} {source}: {len(got)} rows, {len(set(got))} distinct, of {count}"
    return kills


def torture_hosts(style, hosts, rotations):
    """Nothing is written during a rotation, since copytruncate itself loses what comes before its truncation."""
    rng, numbers, written = random.Random(style), itertools.count(), []
    sql = BY_HOST.format("window_start") + " GROUP BY host, TUMBLE(ts, INTERVAL 10 SECOND)"
    args = ["--from", "logs", sql, "--checkpoint", "job.duckdb", "--to", "out.ndjson", "--watermark-per", "file"]
    args += ["--watermark-delay", "0s"]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        os.mkdir(f"{folder}/logs")
        Path(folder, "conf").write_text(f"{folder}/logs/*.log {{\nrotate {rotations}\n{DIRECTIVES[style]}\n}}\n")
        clocks = [0] * hosts

        def log(host, count):
            rows = [at(clocks[host] + i // 4, host=host, v=next(numbers)) for i in range(count)]
            clocks[host] += count // 4
            written.extend(rows)
            append(f"{folder}/logs/web{host}.log", rows)

        def write():
            for _ in range(rotations):
                for _ in range(3 * hosts):
                    log(rng.randrange(hosts), rng.choice([1, 30, 200]))
                    time.sleep(rng.uniform(0, 1 / hosts))
                subprocess.run(["logrotate", "--force", "--state", "state", "conf"], cwd=folder, check=True)

        for host in range(hosts):
            log(host, 1)
        run([*args, "--no-flush"], folder)
        writer, kills = pool.submit(write), 0
        while not writer.done():
            kills += run([*args, "--follow"], folder, after=random.uniform(0, 3))
        writer.result()
        run(args, folder)
        everything = f"FROM read_json('{append(Path(folder, 'all.ndjson'), written)}')"
        once = BY_HOST.format("time_bucket(INTERVAL 10 SECOND, ts)")
        expected = query(oracle(), f"WITH e AS ({everything}) {once} GROUP BY ALL ORDER BY ALL")
        got = sorted(tuple(row.values()) for row in read_ndjson(f"{folder}/out.ndjson"))
        assert got == expected, f"{style}: {sum(row[2] for row in got)} rows of {len(written)}"
    return len(written), kills


if __name__ == "__main__" and sys.argv[2:]:
    for style in DIRECTIVES:
        rows, kills = torture_hosts(style, int(sys.argv[2]), int(sys.argv[1]))
        print(f"{style}: DuckDB's answer for {rows:,} rows in {kills} kills", flush=True)
elif __name__ == "__main__":
    for way in itertools.product(("rename", "compress", "delaycompress"), ("logs", "logs/e.log")):
        print(*way, f"lost and repeated nothing in {torture(*way, int(sys.argv[1]) if sys.argv[1:] else 100)} kills")
