"""Looking into a checkpoint without changing it."""

from __future__ import annotations

import contextlib
import importlib.util
import os
from dataclasses import replace
from typing import Any

from ..checkpoint import migrate
from ..checkpoint.identity import Job
from ..checkpoint.lock import is_held, last_error, running_status
from ..checkpoint.progress import SOURCE, Progress, StreamProgress
from ..checkpoint.records import require_known
from ..checkpoint.store import Store
from ..connectors.address import split_scheme
from ..errors import UbikError
from ..formats.changes import HIDDEN
from ..options import Options
from ..schema.fields import types_of
from .gauges import stored_stats


def _as_committed(path: str) -> tuple[int, Job, Progress, bool]:
    """Return the format's version, the job and its progress, and whether it is running."""
    if published := running_status(path):
        pages, status = published
        require_known(path, version := status.get("version", 1))
        return version, *migrate.published(status, pages), True
    try:
        with contextlib.closing(Store(path, Options())) as store:
            store.read(migrate.upgrade)
            return store.version, store.job, store.progress, False
    except UbikError as error:
        if error.code == "STATE_LOCKED" and is_held(path):  # it has started meanwhile
            return _as_committed(path)
        raise


def describe_job(path: str) -> dict[str, Any]:
    version, job, progress, is_running = _as_committed(os.path.realpath(os.path.expanduser(path)))
    stats = stored_stats(path, job, progress)
    if (held := _slot_bytes(job, progress)) is not None:
        stats = replace(stats, slot_bytes=held)
    described: dict[str, Any] = {
        "format_version": version,
        "running": is_running,
        "query": job.sql,
        "source": job.sources.get(SOURCE),
        "to": job.result.to,
        "emit": job.result.emit,
    }
    if not is_running and (error := last_error(os.path.realpath(os.path.expanduser(path)))):
        described["error"] = error
    if progress.shards:
        described["shards"] = progress.shards.count
    if not progress.has_named_streams:
        return {**described, **_describe_stream(progress.streams[SOURCE]), **stats}
    streams = {
        stream.name: {"source": job.sources[key], **_describe_stream(stream), **stats.streams[stream.name]}
        for key, stream in progress.streams.items()
    }
    return {**described, **stats, "streams": streams}


def _slot_bytes(job: Job, progress: Progress) -> int | None:
    """Return how much log the job's slots hold now, if their servers tell. It grows while the job is stopped."""
    slots = {
        each.position["slot"]: job.sources[key] for key, each in progress.streams.items() if "slot" in each.position
    }
    if not (slots and importlib.util.find_spec("psycopg")):
        return None
    from ..connectors.postgres.source import slot_bytes

    held = [slot_bytes(split_scheme(address)[1], progress.id) for address in slots.values()]
    return None if None in held else sum(filter(None, held))


def _describe_stream(stream: StreamProgress) -> dict[str, Any]:
    places = stream.position.values()
    files = {place["path"]: place["offset"] for place in places if isinstance(place, dict) and "path" in place}
    schema = {name: kind for name, kind in types_of(stream.schema).items() if name not in HIDDEN}
    return {"schema": schema, "position": files or stream.position}
