"""Carries an evolution out. All that it writes is one transaction, so a crash leaves the old job or the new."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from ...checkpoint import manifest, outbox, shard_files
from ...checkpoint.store import DRAFT, Store
from ...checkpoint.transaction import Cause, Transaction
from ...duck.quoting import commas
from ...errors import UbikError
from ...operators.aggregate import GroupAggregate, Trigger
from ...operators.changes import Changes
from ...operators.recompute import Recompute
from ..sieve import Sieve, record
from ..snapshot import prepare
from .aggregates import AggregateChange
from .change import Evolution
from .replay import Replay, can_go_by_rejects
from .results import ResultChange

if TYPE_CHECKING:
    from ..job import PlannedJob


def evolve(
    job: PlannedJob, evolution: Evolution, store: Store, stop: threading.Event, warn: Callable[[str], None]
) -> list[str]:
    """The store is open for reading, and is left open for writing. Gives the warnings."""
    due = [each for each in evolution.aggregates if each.can_replay]
    drafts = job.plan.manifest
    with shard_files.attached(store):
        replayed = _replayed(job, store, due, stop, warn)
    lacking = [each for each in evolution.aggregates if each.lacking and each.name not in replayed]
    for change in due:
        if change.name not in replayed:
            change.refuse_partial_numbers(job.plan, store)
    job.plan_with(incomplete={name: calls for name, calls in job.identity.incomplete.items() if name not in replayed})
    prepare(store, job.plan)
    store.reopen_for_writing()
    shard_files.gather(store)
    with store.commit():
        store.reshape(job.identity, job.streams_after(store.progress), job.plan.manifest)
        for table in job.plan.manifest:
            if table.operator in replayed:
                rows = manifest.select_from(drafts, table, lambda name: f"{DRAFT}.{name}")
                Transaction(store).rewrite(table.name, f"SELECT * REPLACE (0::BIGINT AS __batch) FROM ({rows})")
        if evolution.results:
            _renew_results(job, store, evolution.results)
    store.drop_draft()
    return list(map(_warning, lacking))


def _replayed(
    job: PlannedJob, store: Store, due: list[AggregateChange], stop: threading.Event, warn: Callable[[str], None]
) -> set[str]:
    """The aggregates whose whole state is now in the store's draft."""
    if not due:
        return set()
    proved = _proved(Replay(job, store, due[-1].name, warn, goes_by_rejects=False), due, stop)
    # A flush, idle_timeout or a rewind moves the watermark in ways that the rows do not tell.
    if len(proved) < len(due) and can_go_by_rejects(job, store.progress):
        proved = _proved(Replay(job, store, due[-1].name, warn, goes_by_rejects=True), due, stop)
    return proved


def _proved(replay: Replay, due: list[AggregateChange], stop: threading.Event) -> set[str]:
    try:
        replay.run(stop)
    except UbikError as error:
        if error.code != "SOURCE_CHANGED":
            raise
        return set()
    if stop.is_set():
        message = "The job was stopped while it read its source again."
        raise UbikError("RUNTIME_ERROR", message, "The checkpoint is as it was. Run it again with evolve.")
    return {change.name for change in due if replay.is_proved(change)}


def _warning(change: AggregateChange) -> str:
    cause = "did not provably give the same rows again" if change.can_replay else "cannot be read again for it"
    later = "Later windows" if change.new.shape.window else "New groups"
    return f"{commas(change.lacking)} is NULL for the groups that are open now, as the source {cause}. {later} have it."


def _renew_results(job: PlannedJob, store: Store, change: ResultChange) -> None:
    """A result that changes is given again: at once if it is live or in a table, and else at the next flush."""
    plan, emission, progress = job.plan, job.emission, store.progress
    tx = Transaction(store, Cause.RESTATE, Sieve.of(plan, skips=True) if job.skips else None)
    is_live = any(each.trigger is Trigger.ON_CHANGE for each in plan.operators(GroupAggregate))
    is_mirrored = emission.into_table and plan.changes
    if emission.emits_whole:
        for operator in plan.operators(Recompute):
            if tx.cursor(operator.name).pop("emitted", None) is not None and not change.starts_anew:
                tx.cursor(operator.name)["emitted"] = -1  # no batch has that number
    elif is_live or plan.retracts or (is_mirrored and progress.produced > job.identity.sink_from):
        if job.target and progress.produced > progress.delivered:
            # The sink may already have the delivery that waits, so the new results must not join that one.
            end = min(progress.produced, outbox.delivery_end(progress, progress.delivered))
            progress.sinks.setdefault("to", {}).setdefault("put_off_end", end)
        _restate(job, store, tx, replaces=is_mirrored)
    elif plan.aggregate:
        tx.cursor(plan.aggregate.name).pop("emitted", None)


def _restate(job: PlannedJob, store: Store, tx: Transaction, *, replaces: bool) -> None:
    """Emits the whole result, or only the difference if the rows emitted so far are known."""
    given = None
    for operator in job.plan.operators(Changes):
        given = operator.take_all(tx)
    rows = job.plan.graph.step(tx, {}).rows
    if rows and not job.relation:  # a relation gives its whole result in any case
        whole = rows.query()
        if replaces or not given:
            outbox.append(store, whole, None, replaces=replaces)
        else:
            inserts, deletes = f"({whole}) EXCEPT ALL FROM {given}", f"FROM {given} EXCEPT ALL ({whole})"
            outbox.append(store, inserts, deletes, replaces=False)
    tx.settle()
    record(store, tx)
