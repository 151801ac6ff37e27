"""Real power cuts: python -m crash.power. It needs Linux, root, loop devices and mkfs.ext4.

A job writes to an ext4 image that commits its journal only when asked to. The job is killed, and the image is copied
while it is still mounted, so the copy has only what was synced. The copy is mounted in its place, and the job goes on.
"""

import argparse
import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from support import append, assert_close, read_ndjson

from . import provisional
from .harness import QUERIES, SINKS, contents, events, run

IMAGE_BYTES = 128 * 2**20
ROWS = 1500
MOST_CUTS_PER_JOB = 6
NEEDS = "Power cuts need Linux, root, loop devices and mkfs.ext4"


class Disk:
    """An image, mounted at `folder` for the length of a with block."""

    def __init__(self, home):
        self.folder, self._image, self._copy = home / "disk", home / "disk.img", home / "copy.img"

    def __enter__(self):
        self.folder.mkdir()
        with open(self._image, "wb") as image:
            image.truncate(IMAGE_BYTES)
        # Left to itself, ext4 would go on writing to the image while that is being copied.
        _system("mkfs.ext4", "-q", "-b", "4096", "-E", "lazy_itable_init=0,lazy_journal_init=0", self._image)
        self._mount()
        return self

    def __exit__(self, *error):
        if self.folder.is_mount():
            # Lazily, since an interrupted job may still have files open. The loop device goes with the mount.
            _system("umount", "--lazy", self.folder)

    def _mount(self):
        # Without noauto_da_alloc, ext4 would make up for a missing fsync before a rename.
        _system("mount", "-o", "loop,commit=300,noauto_da_alloc", self._image, self.folder)

    def cut_power(self):
        _system("cp", "--sparse=always", self._image, self._copy)
        _system("umount", self.folder)
        self._copy.replace(self._image)
        self._mount()


def _system(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise OSError(f"{command[0]} failed: {done.stderr.strip()}")


def check_the_disk():
    """A cut must lose what was not synced and keep what was, or it proves nothing."""
    with tempfile.TemporaryDirectory() as temporary, Disk(Path(temporary)) as disk:
        with open(disk.folder / "probe", "wb", buffering=0) as file:
            file.write(b"synced")
            os.fsync(file.fileno())
            file.write(b", and not synced")
        disk.cut_power()
        left = (disk.folder / "probe").read_bytes()
    if left != b"synced":
        raise OSError(f"a trial cut should have left b'synced' in a file, and left {left!r}")


def rejects(folder):
    return read_ndjson(folder / "rejects.ndjson")


def torture(sink, name, seed, most):
    """Cuts the power under a job up to `most` times, and once more when it has ended. Gives the cuts under it."""
    rng, note = random.Random(seed), f"{name} into {sink}, seed {seed}"
    with tempfile.TemporaryDirectory() as temporary, Disk(home := Path(temporary)) as disk:
        source = append(home / "e.ndjson", events(ROWS, rng))
        args = ["--from", source, QUERIES[name], "--checkpoint", "job.duckdb", "--to", SINKS[sink]]
        args += ["--flush", "--watermark-delay", "2s", "--on-error", "skip", "--rejects", "rejects.ndjson"]
        (whole := home / "whole").mkdir()
        run(args, whole)
        expected, cuts = contents(whole, sink), 0
        assert expected and rejects(whole)
        while cuts < most:
            plan = {"after": rng.uniform(0, 0.4)} if rng.random() < 0.3 else {"step": rng.randrange(1, 40)}
            if not run([*args, "--batch-rows", str(rng.randrange(10, 60))], disk.folder, **plan):
                break
            # After a kill alone, what is not synced stays in the page cache, and the next run may rely on it.
            if rng.random() < 0.2:
                continue
            disk.cut_power()
            cuts += 1
            seen = contents(disk.folder, sink)
            assert_close(seen, expected[: len(seen)], f"a row was shown and is not final: {note}")
        else:
            run(args, disk.folder)
        disk.cut_power()
        assert_close(contents(disk.folder, sink), expected, f"a job that had ended lost results: {note}")
        assert rejects(disk.folder) == rejects(whole), f"a job that had ended lost rejects: {note}"
        run(args, disk.folder)
        assert_close(contents(disk.folder, sink), expected, f"a job that had ended repeated results: {note}")
        assert rejects(disk.folder) == rejects(whole), f"a job that had ended repeated rejects: {note}"
        return cuts


def main():
    parser = argparse.ArgumentParser("python -m crash.power", description=__doc__)
    parser.add_argument("--cuts", type=int, default=200, help="how many fall under a running job")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sinks", nargs="+", choices=SINKS, default=list(SINKS))
    args = parser.parse_args()
    if sys.platform != "linux" or os.geteuid() or not shutil.which("mkfs.ext4"):
        sys.exit(f"{NEEDS}. Nothing was tested.")
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)  # so that the image is unmounted
    try:
        check_the_disk()
    except OSError as error:
        sys.exit(f"{NEEDS}: {error}. Nothing was tested.")

    rng, began, cuts, jobs = random.Random(args.seed), time.monotonic(), 0, 0
    for name, sink in itertools.cycle(itertools.product(QUERIES, args.sinks)):
        if cuts >= args.cuts:
            break
        cuts += torture(sink, name, rng.getrandbits(32), min(MOST_CUTS_PER_JOB, args.cuts - cuts))
        jobs += 1
        print(f"{name} into {sink}: {cuts} cuts so far", flush=True)
    for name, sink in itertools.product(provisional.QUERIES, args.sinks):
        plans = [{"step": rng.randrange(1, 30)} for _ in range(MOST_CUTS_PER_JOB)]
        with tempfile.TemporaryDirectory() as temporary, Disk(Path(temporary)) as disk:
            cuts += provisional.torture(sink, name, rng.getrandbits(32), plans, disk.folder, disk.cut_power)
        jobs += 1
        print(f"provisional {name} into {sink}: {cuts} cuts so far", flush=True)
    seconds = time.monotonic() - began
    print(f"{cuts} power cuts under {jobs} jobs, and one after each, lost and repeated nothing ({seconds:.0f} s)")


if __name__ == "__main__":
    main()
