"""Which of a job's tables are emptied and written anew. Only one that has a record of the job can be."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ..checkpoint.identity import copy_id
from ..checkpoint.outbox import writer_id
from ..checkpoint.progress import RESULT
from ..checkpoint.store import Store
from ..connectors.mirror.sink import MirrorSink, TableState
from ..connectors.sink import SINK_HINT, Delivery
from ..duck.results import Results
from ..errors import UbikError, reported_as
from .spec import JobSpec, Outlet

NEW_SINK = "Give the job a new sink, with evolve. It gets the results from here on."


def tables_to_write_anew(store: Store, spec: JobSpec) -> set[str]:
    """Return the addresses of the tables that `resync` is for, and of an earlier one that the job goes back to."""
    chosen, resyncs, known = set(), spec.options.resync, {each.to for each in store.job.outputs.values()}
    for outlet in spec.outlets:
        if not (target := outlet.target) or not target.is_table:
            continue
        is_known = target.name in known
        if is_known and resyncs:
            if target.path != store.path and (state := _state(store, outlet)).rows and not state.entry:
                message = f"{target.name} has rows and no record of this job, so resync will not empty it."
                raise UbikError("SINK_ERROR", message, "If they can go, delete them yourself, and run again.")
            chosen.add(target.name)
        elif not is_known and outlet.is_own and store.job.result.earlier and target.path != store.path:
            state = _state(store, outlet)
            if state.entry and (resyncs or (state.is_as_recorded and not state.entry.is_edited)):
                chosen.add(target.name)
    if chosen and spec.options.from_now:
        raise UbikError(
            "USAGE", "A table that is written anew cannot start from now.", f"Leave from_now out. {NEW_SINK}"
        )
    return chosen


def _state(store: Store, outlet: Outlet) -> TableState:
    """Return a table as it is, with its ledger's entry if that is the job's."""
    assert outlet.target
    with contextlib.closing(outlet.target.open(outlet.options, None)) as sink, reported_as("SINK_ERROR", SINK_HINT):
        assert isinstance(sink, MirrorSink)
        return sink.found_by_any(_writers(store))


def _writers(store: Store) -> Iterator[Delivery]:
    """Yield an empty delivery under each id that the job has written by, or would have after a resync from here."""
    starts = {
        name: {output.sink_from, *output.earlier, (own := store.progress.outputs[name]).delivered, own.produced, 0}
        for name, output in store.job.outputs.items()
    }
    copies = len(starts.keys() - {RESULT})
    starts = {copy_id(number): {0} for number in range(1, 2 * copies + 1)} | starts
    for name, firsts in starts.items():
        for first in firsts:
            yield Delivery(writer_id(store.progress.id, name), first, Results.none(["_"], ["BIGINT"])).counted_from(
                first
            )
