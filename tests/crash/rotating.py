"""A job that is killed again and again while its log is rotated: python -m crash.rotating [ROTATIONS]"""

import gzip
import itertools
import os
import random
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support import append, read_ndjson

from .harness import run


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


if __name__ == "__main__":
    for way in itertools.product(("rename", "compress", "delaycompress"), ("logs", "logs/e.log")):
        print(*way, f"lost and repeated nothing in {torture(*way, int(sys.argv[1]) if sys.argv[1:] else 100)} kills")
