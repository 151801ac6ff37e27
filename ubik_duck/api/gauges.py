"""A job's stats, with the gauges that must be measured: its backlog and the size of its state."""

from __future__ import annotations

import contextlib
import glob
import os
import time

import duckdb

from .. import disk
from ..checkpoint.identity import Job
from ..checkpoint.progress import Progress, Stats
from ..checkpoint.store import Store
from ..connectors.files.source import Files
from ..connectors.schemes import parse_target
from ..connectors.source import Position, Source
from ..duck.engine import value
from ..job.plan import JobPlan
from ..options import Options

_MEMORY_SECONDS = 1.0  # how long after a commit the state in memory is measured
_SLOW_LISTING_SECONDS = 0.01
_LISTING_BACKOFF = 20  # so that listing a large folder takes at most a twentieth of the time


class Gauges:
    """Measures a running job's stats.

    The job's thread calls `note` between steps. Any thread may `read`, and it is the reader that measures.
    """

    def __init__(self, job: JobPlan) -> None:
        self._job = job
        progress = job.taking_up(job.migration.progress) if job.migration else job.new_progress()
        self._noted = progress.stats, _positions(progress)
        self._committed_at: float | None = None
        self._backlogs: dict[str, int | None] = {}
        self._list_after = 0.0
        self._memory = 0
        self._measure_after: float | None = None  # None until the state changes

    def note(self, store: Store, *, is_last: bool = False) -> None:
        progress, now = store.progress, time.monotonic()
        if progress.committed_at != self._committed_at:
            self._committed_at, self._noted = progress.committed_at, (progress.stats, _positions(progress))
            self._measure_after = self._measure_after or now + _MEMORY_SECONDS
        if is_last:
            self._list_after = 0.0
        if not store.path and self._measure_after and (is_last or now > self._measure_after):
            self._memory, self._measure_after = _bytes_in_memory(store), None

    def read(self) -> Stats:
        (stats, positions), began = self._noted, time.monotonic()
        if began >= self._list_after:
            inputs = self._job.inputs.items()
            self._backlogs = {stream.name: _backlog(stream.source, positions[key]) for key, stream in inputs}
            if (took := time.monotonic() - began) > _SLOW_LISTING_SECONDS:
                self._list_after = began + _LISTING_BACKOFF * took
        checkpoint = self._job.options.checkpoint
        return stats.measured(self._backlogs, _bytes_on_disk(checkpoint) if checkpoint else self._memory)


def stored_stats(checkpoint: str, job: Job, progress: Progress) -> Stats:
    """Return the stats of a job that is stopped or in another process. Its files are looked at, but no server is asked."""
    checkpoint = os.path.abspath(os.path.expanduser(checkpoint))
    own_files = [checkpoint, *(name.removeprefix("rejects ") for name in progress.sinks)]
    for to in (output.to or "" for output in job.outputs.values()):
        if to.startswith(("file:///", "parquet:///", "duckdb:///", "delta:///")):
            own_files.append(parse_target(to).path)
    backlogs = {stream.name: stream.backlog for stream in progress.streams.values()}
    for key, stream in progress.streams.items():
        if job.sources[key].startswith("file://"):
            files = Files(job.sources[key].removeprefix("file://"), Options(checkpoint=checkpoint), own_files)
            backlogs[stream.name] = _backlog(files, stream.position)
    return progress.stats.measured(backlogs, _bytes_on_disk(checkpoint))


def _positions(progress: Progress) -> dict[str, Position]:
    """Return a copy of each stream's position, since the job changes its own in place."""
    return {key: dict(stream.position) for key, stream in progress.streams.items()}


def _backlog(source: Source, position: Position) -> int | None:
    try:
        return source.remaining(position)
    except OSError:
        return None


def _bytes_on_disk(checkpoint: str) -> int:
    size, path = 0, os.path.realpath(checkpoint)
    for file in (path, disk.log_of(path), *glob.glob(f"{glob.escape(path)}.shards/*/*.duckdb*")):
        with contextlib.suppress(OSError):
            size += os.path.getsize(file)
    return size


def _bytes_in_memory(store: Store) -> int:
    """Return the size of a state that has no checkpoint file, with what has spilled."""
    try:
        return int(value(store.con, "SELECT sum(memory_usage_bytes + temporary_storage_bytes) FROM duckdb_memory()"))
    except duckdb.Error:  # the job has failed, and that error is the one to report
        return 0
