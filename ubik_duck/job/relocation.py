"""Recognises a job's own files and tables under other addresses than the last run had."""

from __future__ import annotations

import contextlib
import itertools
import operator
import os
from dataclasses import replace

from ..checkpoint import rejects
from ..checkpoint.identity import is_same_place
from ..checkpoint.outbox import writer_id
from ..checkpoint.progress import RESULT
from ..checkpoint.store import Store
from ..connectors.files.moving import moved
from ..connectors.mirror.sink import MirrorSink
from ..connectors.sink import Delivery
from ..duck.results import Results
from ..errors import UbikError
from .spec import JobSpec


def follow_folder(store: Store, spec: JobSpec) -> None:
    """If a folder with the checkpoint in it has been moved, have the store know the job's addresses by the new one.

    Each source and sink still has to prove that it has what the job read or wrote.
    """
    job, progress, checkpoint = store.job, store.progress.copy(), str(store.path)
    sources = dict(job.sources)
    for key, old in job.sources.items():
        if _has_moved(old, new := spec.record.sources.get(key, ""), checkpoint):
            stream, is_files = progress.streams[key], old.startswith("file://") and progress.streams[key].position
            position = moved(stream.position, _path(old), _path(new)) if is_files else stream.position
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
    return "/" + address.partition("/")[2].lstrip("/")


def _has_moved(old: str, new: str, checkpoint: str) -> bool:
    """Return whether two addresses on this machine differ only in a folder, and the new one has the checkpoint too."""
    (kind, _, before), (own_kind, _, now) = old.partition("/"), new.partition("/")
    if old == new or kind != own_kind or not (now.startswith("//") or kind == rejects.sink_name("")):
        return False
    before_parts, parts = _path(old).split("/"), _path(new).split("/")
    shared = sum(itertools.takewhile(bool, map(operator.eq, reversed(before_parts), reversed(parts))))
    folder = os.path.realpath("/".join(parts[:-shared]) or "/")
    return bool(before and shared) and os.path.commonpath([folder, checkpoint]) == folder


def tables_to_write_anew(store: Store, spec: JobSpec) -> set[str]:
    """Return the addresses of the job's own tables that `resync` is for, or that it goes back to."""
    tables = {each.target.name for each in spec.outlets if each.target and each.target.is_table}
    known = {each.to for each in store.job.outputs.values() if spec.options.resync}
    return tables & (known | {spec.record.result.to} if _returns_to_own_table(store, spec) else known)


def _returns_to_own_table(store: Store, spec: JobSpec) -> bool:
    """Return whether the job's own result goes back to a table that it had before its present sink."""
    stored, outlet = store.job.result, next((each for each in spec.outlets if each.is_own), None)
    if not (stored.earlier and outlet and outlet.target and outlet.target.is_table):
        return False
    if is_same_place(stored.to, outlet.target.name) or outlet.target.path == store.path:
        return False
    nothing = Delivery(writer_id(store.progress.id, RESULT), 0, Results.none(["_"], ["BIGINT"]))
    with contextlib.closing(outlet.target.open(outlet.options, None)) as sink, contextlib.suppress(UbikError):
        assert isinstance(sink, MirrorSink)
        return any(sink.has_record_of(replace(nothing, first=first).counted_from(first)) for first in stored.earlier)
    return False
