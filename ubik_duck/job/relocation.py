"""Follows a job whose folder has been moved."""

from __future__ import annotations

import itertools
import os
import re
from dataclasses import replace

from ..checkpoint import rejects
from ..checkpoint.store import Store
from ..connectors.files.moving import moved
from .spec import JobSpec


def follow_folder(store: Store, spec: JobSpec) -> None:
    """If a folder with the checkpoint in it has been moved, have the store know the job's addresses by the new one.

    Each source and sink still has to prove that it has what the job read or wrote.
    """
    job, progress, checkpoint = store.job, store.progress.copy(), str(store.path)
    sources = dict(job.sources)
    for key, old in job.sources.items():
        if _has_moved(old, new := spec.record.sources.get(key, ""), checkpoint):
            stream = progress.streams[key]
            has_read_files = old.startswith("file://") and bool(stream.position)
            position = moved(stream.position, _path(old), _path(new)) if has_read_files else stream.position
            if position is not None:
                sources[key], stream.position = new, position
    job = replace(job, sources=sources)
    sinks = [each.target for each in spec.outlets if each.target and os.path.lexists(each.target.path)]
    for (name, output), sink in itertools.product(job.outputs.items(), sinks):
        if _has_moved(output.to or "", sink.name, checkpoint) and sink.name not in (
            each.to for each in job.outputs.values()
        ):
            job = job.with_output(name, to=sink.name)
    if job != store.job:
        now = rejects.sink_name(spec.options.rejects)
        progress.sinks = {
            now if _has_moved(name, now, checkpoint) else name: each for name, each in progress.sinks.items()
        }
        store.relocate(job, progress)


def _path(address: str) -> str:
    """Return the path of an address on this machine, or of a rejects file's name. Any other has none."""
    found = re.fullmatch(r"(?:\w+://|rejects )(/.*)", address, re.DOTALL)
    return found[1] if found else ""


def _has_moved(old: str, new: str, checkpoint: str) -> bool:
    """Return whether two addresses differ only in a folder, and the new one has the checkpoint too."""
    before, now = _path(old), _path(new)
    if not (before and now) or before == now or old.removesuffix(before) != new.removesuffix(now):
        return False
    if os.path.basename(before) != os.path.basename(now):
        return False
    while os.path.basename(before) == os.path.basename(now):
        before, now = os.path.dirname(before), os.path.dirname(now)
    return os.path.commonpath([folder := os.path.realpath(now), checkpoint]) == folder
