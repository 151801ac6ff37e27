"""Removing a stopped job, so that it can start afresh."""

from __future__ import annotations

import contextlib
import os
import shutil
from dataclasses import replace

from .. import disk
from ..checkpoint import channel, migrate, rejects
from ..checkpoint.lock import is_held, locked
from ..checkpoint.outbox import Outbox, delivery_end, writer_id
from ..checkpoint.store import DATABASE, Store
from ..connectors.address import split_scheme
from ..connectors.files.text_sink import TextFile
from ..connectors.schemes import parse_target, release
from ..connectors.sink import Cut, Delivery, NotOurs, Sink
from ..duck.engine import numbers, rows_where, run
from ..duck.results import Results
from ..errors import UbikError, reported_as
from ..options import Options
from ..runtime.deliveries import next_rejects
from ..runtime.views import Views

_HINT = "Fix that, and reset again. The checkpoint is still there."


def reset(checkpoint: str | os.PathLike[str], sinks: bool = False) -> dict[str, list[str]]:
    """Remove a stopped job's files, and what it has on its sources' servers. With `sinks`, also what it has written.

    Return what was `removed` and what is `left`. The checkpoint goes last, so a reset that fails can be run again.
    """
    path = os.path.realpath(os.path.expanduser(checkpoint))
    report: dict[str, list[str]] = {"removed": [], "left": []}
    if is_held(path):
        raise locked(path)
    if not os.path.exists(path):
        return report
    with contextlib.closing(Store(path, Options())) as store:
        store.read(migrate.upgrade)  # before the lock, which would take the place of any other file's .lock
    with contextlib.closing(Store(path, Options())) as store, reported_as("RUNTIME_ERROR", _HINT):
        store.lock()
        store.read(migrate.upgrade)
        _refuse_other_tables(store, sinks=sinks)
        if store.progress.home in (None, path):
            for key, address in store.job.sources.items():
                report["removed"] += release(address, store.progress.id, store.progress.streams[key].position)
            if sinks:
                _remove_outputs(store, report)
        else:
            report["left"].append(
                f"any sink or slot: this is a copy of {store.progress.home}, which may still use them"
            )
        store.con.close()
        report["removed"] += _remove_files(store, path)
    return report


def _table_within(store: Store, to: str | None) -> str | None:
    """Return a sink's table, if that is in the checkpoint's own file."""
    scheme, rest = split_scheme(to or "")
    file, _, table = rest.rpartition("/")
    return table if scheme == "duckdb" and os.path.realpath(file) == store.path else None


def _refuse_other_tables(store: Store, *, sinks: bool) -> None:
    own = {f"main.{_table_within(store, each.to)}".lower() for each in store.job.outputs.values() if sinks}
    others = f"table_catalog = '{DATABASE}' AND table_schema <> 'ubik'"
    listed = f"SELECT table_schema || '.' || table_name FROM information_schema.tables WHERE {others}"
    for (name,) in run(store.con, listed):
        if name.lower() not in own:
            hint = "Copy it elsewhere and drop it there. If it is the job's sink, sinks=True (--sinks) removes it too."
            raise UbikError("USAGE", f"The checkpoint's file {store.path} also has the table {name}.", hint)


def _remove_outputs(store: Store, report: dict[str, list[str]]) -> None:
    for name, output in store.job.outputs.items():
        if (to := output.to) and split_scheme(to)[0] == "kafka":
            report["left"].append(f"{to}: it is a topic, which keeps its messages")
        elif to and _table_within(store, to):
            report["removed"].append(to)
        elif to:
            sink = parse_target(to).open(Options(), None)
            delivery = _next_delivery(Outbox(store, name), with_rows=isinstance(sink, TextFile))
            _remove(sink, delivery.counted_from(output.sink_from), report)
    for name in store.progress.sinks:
        file = TextFile(name.removeprefix(rejects.sink_name("")), "ndjson")
        _remove(file, next_rejects(store, store.progress, name), report)


def _remove(sink: Sink, delivery: Delivery, report: dict[str, list[str]]) -> None:
    """Remove what the job has written to a sink, for which `delivery` would come next."""
    with contextlib.closing(sink), reported_as("SINK_ERROR", _HINT):
        try:
            report["removed"] += sink.remove(delivery)
        except NotOurs as error:
            report["left"].append(f"{sink.name}: {error}")


def _next_delivery(outbox: Outbox, *, with_rows: bool) -> Delivery:
    """Return what a crash may have left in the sink unrecorded. Only a text file needs the rows to tell."""
    store, progress, record = outbox.store, outbox.progress, outbox.store.job.outputs[outbox.output]
    none = Results.none(["_"], ["BIGINT"])
    delivery = Delivery(writer_id(store.progress.id, outbox.output), progress.delivered, none, progress.receipt)
    if progress.cuts and (cut := progress.cuts[0]).end == progress.delivered:
        return replace(delivery, cut=Cut(cut.start, progress.final_receipt if cut.start > record.sink_from else {}))
    if not with_rows or progress.delivered == progress.produced:
        return delivery
    plan, end = (
        Views().plan(store).only(outbox.output),
        min(delivery_end(progress, progress.delivered), progress.produced),
    )
    with store.viewing(store.progress, store.manifest, plan.manifest):
        results, _, deletes = outbox.read(progress.delivered, end, plan.result.names, plan.result.types)
    inserts = replace(results, table=rows_where(results.table, numbers(deletes) == 0))
    return replace(delivery, results=results.with_op(deletes) if record.emit == "changes" else inserts)


def _remove_files(store: Store, path: str) -> list[str]:
    """Remove the checkpoint and its companions. The lock goes when the store is closed."""
    shards, layout = store.shards_folder, store.progress.shards
    folders = [shards, f"{path}.tmp"]
    files = [channel.socket_path(path), disk.log_of(path), path]
    if os.path.islink(shards):  # a folder that is linked in may hold others' files too
        folders += [os.path.join(shards, layout.folder)] if layout and layout.folder else []
    folders = [folder for folder in folders if os.path.isdir(folder) and not os.path.islink(folder)]
    files = list(filter(os.path.lexists, files))
    for folder in folders:
        shutil.rmtree(folder)
    disk.remove(*files)
    disk.sync(os.path.dirname(path))
    return [name for name in (*folders, *files) if name != f"{path}.tmp"]
