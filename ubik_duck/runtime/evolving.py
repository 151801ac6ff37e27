"""Carries an evolution out. All that it writes is one transaction, so a crash leaves the old job or the new."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import replace

from ..checkpoint import manifest, outbox, provisional, shard_files
from ..checkpoint.store import DRAFT, Store
from ..checkpoint.transaction import Cause, Transaction
from ..duck.quoting import commas
from ..errors import UbikError
from ..job.aggregate_change import AggregateChange
from ..job.plan import JobPlan
from ..operators.aggregate import GroupAggregate, Trigger
from ..operators.changelog import Changelog
from .replay import Replay, can_go_by_rejects
from .sieve import Sieve, record
from .snapshot import prepare


def evolve(job: JobPlan, store: Store, stop: threading.Event, warn: Callable[[str], None]) -> tuple[JobPlan, list[str]]:
    """Commit a changed job's migration. Return the job as it then is, and the warnings for its user.

    The store is open for reading, and is left open for writing.
    """
    migration, drafts = job.migration, job.plan.manifest
    assert migration and migration.evolution
    changes, results = migration.evolution.aggregates, migration.evolution.results
    with store.viewing(migration.progress, migration.tables, drafts), shard_files.attached(store):
        replayed = _replayed(job, store, [each for each in changes if each.can_replay], stop, warn)
    lacking = [each for each in changes if each.lacking and each.name not in replayed]
    for change in lacking:
        change.refuse_partial_numbers(job.plan, store.path)
    job = job.with_incomplete({name: calls for name, calls in job.record.incomplete.items() if name not in replayed})
    prepare(store, job.plan)
    store.reopen_for_writing()
    shard_files.gather(store)
    with store.commit():
        progress = job.taking_up(replace(migration.progress.copy(), shards=None))
        if results and results.has_new_sink and store.job.provisional and not job.emission.changes:
            provisional.withdraw_waiting(store)
            progress.produced = store.progress.produced
        store.reshape(job.record, progress, migration.tables, job.plan.manifest)
        for table in job.plan.manifest:
            if table.operator in replayed:
                rows = manifest.select_from(drafts, table, lambda name: f"{DRAFT}.{name}")
                Transaction(store).rewrite(table.name, f"SELECT * REPLACE (0::BIGINT AS __batch) FROM ({rows})")
        if results:
            _renew_results(job, store)
    store.drop_draft()
    return job, list(map(_warning, lacking))


def _replayed(
    job: JobPlan, store: Store, due: list[AggregateChange], stop: threading.Event, warn: Callable[[str], None]
) -> set[str]:
    """Read the sources again, and return the aggregates whose whole state is now in the store's draft."""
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
    later = "Later windows" if change.new.windowed_by else "New groups"
    return f"{commas(change.texts(change.lacking))} is NULL for the groups that are open now, as the source {cause}. {later} have it."


def _renew_results(job: JobPlan, store: Store) -> None:
    """Have a result that changes given again: at once if it is live or in a table, and else at the next flush."""
    plan, emission, progress = job.plan, job.emission, store.progress
    tx = Transaction(store, Cause.RESTATE, Sieve.of(plan, skips=True) if job.skips else None)
    is_live = any(each.trigger is Trigger.ON_CHANGE for each in plan.operators(GroupAggregate))
    is_mirrored = emission.into_table and emission.changes
    tx.cursor(provisional.NAME).clear()
    is_shown = is_mirrored and progress.produced > job.record.sink_from
    if not emission.emits_whole and (is_live or job.result.retracts or is_shown):
        if job.target and progress.produced > progress.delivered:
            # The sink may already have the delivery that waits, so the new results must not join that one.
            end = min(progress.produced, outbox.delivery_end(progress, progress.delivered))
            progress.sinks.setdefault("to", {}).setdefault("put_off_end", end)
        _restate(job, store, tx, replaces=is_mirrored)
    elif plan.aggregate:
        tx.cursor(plan.aggregate.name).pop("emitted", None)


def _restate(job: JobPlan, store: Store, tx: Transaction, *, replaces: bool) -> None:
    """Emit the whole result, or only the difference if the rows emitted so far are known."""
    given = None
    for operator in job.plan.operators(Changelog):
        given = operator.take_all(tx)
    rows = job.plan.graph.step(tx, {}).rows
    if rows and not job.spec.is_relation:  # a relation gives its whole result in any case
        whole = job.result.query(rows)
        if replaces:
            provisional.forget(tx)
        if replaces or not given:
            outbox.append(store, whole, None, replaces=replaces)
        else:
            inserts, deletes = f"({whole}) EXCEPT ALL FROM {given}", f"FROM {given} EXCEPT ALL ({whole})"
            outbox.append(store, inserts, deletes, replaces=False)
    tx.settle()
    record(store, tx)
