"""Changing a stopped job's checkpoint."""

from __future__ import annotations

import contextlib
import os
from datetime import datetime
from time import time_ns
from typing import Any

from ..checkpoint import migrate, shard_files
from ..checkpoint.clock import NO_TIME, as_datetime
from ..checkpoint.progress import Progress
from ..checkpoint.store import Store
from ..checkpoint.transaction import Transaction
from ..errors import UbikError
from ..options import Options
from ..runtime.views import Views


def rewind(path: str) -> dict[str, Any]:
    """Set each stream's watermark back as far as it can go without reopening a result that has been emitted."""
    with contextlib.closing(Store(os.path.expanduser(path), Options())) as store:
        if not store.exists:
            raise UbikError("CHECKPOINT_READ_FAILED", f"There is no checkpoint {path}.", "Check the path.")
        store.lock()
        migrate.read(store)
        graph, before = Views().plan(store).graph, _watermarks(store.progress)
        store.reopen_for_writing()
        shard_files.gather(store)  # each shard has its own cursors
        with store.commit() as progress:
            times = graph.rewind(Transaction(store))
            for key, stream in progress.streams.items():
                stream.clock = stream.clock.rewound(times.get(key, NO_TIME))
        return _report(progress, before)


def _watermarks(progress: Progress) -> dict[str, datetime | None]:
    times = {stream.name: stream.clock.furthest for stream in progress.streams.values()}
    return {name: as_datetime(time) if time > NO_TIME else None for name, time in times.items()}


def _report(progress: Progress, before: dict[str, datetime | None]) -> dict[str, Any]:
    streams = {name: {"watermark_was": before[name], "watermark": time} for name, time in _watermarks(progress).items()}
    report: dict[str, Any] = {"streams": streams} if len(streams) > 1 else next(iter(streams.values()))
    times = (stream.clock.furthest for stream in progress.streams.values())
    if max(times) > time_ns() // 1000:
        report["warning"] = (
            "The watermark is still in the future, because a result for that time has been emitted. "
            "Start over with a new checkpoint, and with max_skew."
        )
    return report
