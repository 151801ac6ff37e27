"""Looking into a checkpoint without changing it."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

from .checkpoint.lock import running_status
from .checkpoint.progress import Job, Progress
from .checkpoint.store import FORMAT_VERSION, Store
from .options import Options
from .reading.schema import types_of


@contextlib.contextmanager
def stopped(path: str) -> Iterator[Store]:
    with contextlib.closing(Store(os.path.expanduser(path), Options())) as store:
        store.read()
        yield store


def describe_job(path: str) -> dict[str, Any]:
    if status := running_status(os.path.realpath(path)):
        job, progress = Job(**status["job"]), Progress.loads(json.dumps(status["progress"]))
    else:
        with stopped(path) as store:
            job, progress = store.job, store.progress
    places = progress.position.values()
    files = {place["path"]: place["offset"] for place in places if isinstance(place, dict) and "path" in place}
    return {
        "format_version": FORMAT_VERSION,
        "running": bool(status),
        "query": job.sql,
        "source": job.source,
        "to": job.to,
        "emit": job.emit,
        "schema": types_of(progress.schema),
        "position": files or progress.position,
        **progress.stats,
        "undelivered": progress.produced - progress.delivered,
        "state_rows": sum(progress.state_rows),
    }
