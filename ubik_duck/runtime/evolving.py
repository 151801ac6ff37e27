"""Carries an evolution out. All that it writes is one transaction, so a crash leaves the old job or the new."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

from ..checkpoint import manifest, shard_files
from ..checkpoint.identity import Job, Refusal
from ..checkpoint.manifest import Manifest
from ..checkpoint.outbox import Outbox
from ..checkpoint.provisional import Provisional
from ..checkpoint.store import DRAFT, Store
from ..checkpoint.transaction import Transaction
from ..duck.quoting import commas
from ..errors import UbikError, placed
from ..job.aggregate_change import AggregateChange
from ..job.filling import Fill, way_out
from ..job.plan import JobPlan
from ..operators.aggregate import GroupAggregate
from .renewing import renew_results
from .replay import Replay, can_go_by_rejects
from .snapshot import prepare


def evolve(job: JobPlan, store: Store, stop: threading.Event, warn: Callable[[str], None]) -> tuple[JobPlan, list[str]]:
    """Commit a changed job's migration. Return the job as it then is, and the warnings for its user.

    The store is open for reading, and is left open for writing.
    """
    migration, drafts = job.migration, job.plan.manifest
    assert migration and migration.evolution
    evolution, changes = migration.evolution, migration.evolution.aggregates
    with store.viewing(migration.progress, migration.tables, drafts), shard_files.attached(store):
        replayed = _replayed(job, store, [each for each in changes if each.can_replay], stop, warn)
        filled = evolution.fill and _filled(job, store, evolution.fill, evolution.stored, stop, warn)
    lacking = [each for each in changes if each.lacking and each.name not in replayed]
    for change in lacking:
        change.refuse_partial_numbers(job.plan, store.path)
    job = job.with_incomplete({name: calls for name, calls in job.record.incomplete.items() if name not in replayed})
    said = [*map(_warning, lacking), *_about_dropped(job, store)]
    if evolution.fill and job.options.from_now:
        places = dict.fromkeys(each.place for each in evolution.fill.unfilled(job.plan))
        said += [placed(place, "It starts from now, without the rows so far.") for place in places]
    prepare(store, job.plan)
    store.reopen_for_writing()
    shard_files.gather(store)
    with store.commit():
        progress = job.taking_up(replace(migration.progress.copy(), shards=None))
        for moved in (each.emission for each in evolution.results if each.has_new_sink):
            if store.job.provisional and not moved.changes:
                Provisional(outbox := Outbox(store, moved.name), Transaction(store)).withdraw_waiting()
                progress.outputs[moved.name].produced = outbox.progress.produced
        store.reshape(job.record, progress, migration.tables, job.plan.manifest)
        _take_drafts(job, store, drafts, replayed)
        if evolution.fill and filled:
            _take_filled(job, store, evolution.fill, filled)
        if evolution.results or evolution.fill:
            renewed = {each.emission.name for each in evolution.results} | (
                job.emissions.keys() - evolution.stored.outputs
            )
            renew_results(job, store, renewed)
    store.drop_draft()
    return job, said


def _take_drafts(job: JobPlan, store: Store, drafts: Manifest, operators: Collection[str]) -> None:
    """Give some operators the state that a replay has built. All of it is older than any batch."""
    for table in (table for table in job.plan.manifest if table.operator in operators):
        rows = manifest.select_from(drafts, table, lambda name: f"{DRAFT}.{name}")
        has_batches = any(column.name == "__batch" for column in table.columns)
        Transaction(store).rewrite(
            table.name, f"SELECT * REPLACE (0::BIGINT AS __batch) FROM ({rows})" if has_batches else rows
        )


def _filled(
    job: JobPlan, store: Store, fill: Fill, stored: Job, stop: threading.Event, warn: Callable[[str], None]
) -> Store | None:
    """Return the draft in which a script's new steps and copies have had the rows so far."""
    if not fill.filled:
        return None
    outputs = [
        name for name, each in job.plan.outputs.items() if each.last in fill.filled and name not in stored.outputs
    ]
    replay = Replay(job, store, fill.graph(job.plan, Transaction(store)), warn, outputs=outputs)
    replay.run(stop)
    _refuse_stop(stop)
    if not replay.has_read_the_same:
        raise Refusal(
            store.path,
            "what is new needs the rows so far, and the source no longer has the same",
            way_out(job.resynced),
        )
    return replay.store


def _take_filled(job: JobPlan, store: Store, fill: Fill, draft: Store) -> None:
    steps = fill.filled & fill.emptied
    _take_drafts(job, store, job.plan.manifest, steps)
    for name, cursor in draft.progress.cursors_of(steps).items():
        store.progress.cursors[name] = {
            key: each for key, each in cursor.items() if key not in GroupAggregate.BATCH_NUMBERS
        }
    for name, output in draft.progress.outputs.items():
        if output.produced:
            rows = f"SELECT * EXCLUDE (seq, step, is_delete) FROM {Outbox(draft, name).table}"
            Outbox(store, name).append(rows, None)


def _about_dropped(job: JobPlan, store: Store) -> Iterator[str]:
    for name, output in store.progress.outputs.items():
        is_kept = store.job.outputs[name].to in (each.to for each in job.record.outputs.values())
        if not (name in job.emissions or is_kept) and (waiting := output.stats["undelivered"]):
            yield f"{output.name} is no longer in the script, and {waiting:,} result(s) that waited for it are dropped."


def _replayed(
    job: JobPlan, store: Store, due: list[AggregateChange], stop: threading.Event, warn: Callable[[str], None]
) -> set[str]:
    """Read the sources again, and return the aggregates whose whole state is now in the store's draft."""
    if not due:
        return set()
    graph = job.plan.graph.up_to(*(each.name for each in due))
    proved = _proved(Replay(job, store, graph, warn), due, stop)
    # A flush, idle_timeout or a rewind moves the watermark in ways that the rows do not tell.
    if len(proved) < len(due) and can_go_by_rejects(job, store.progress):
        proved = _proved(Replay(job, store, graph, warn, goes_by_rejects=True), due, stop)
    return proved


def _proved(replay: Replay, due: list[AggregateChange], stop: threading.Event) -> set[str]:
    try:
        replay.run(stop)
    except UbikError as error:
        if error.code != "SOURCE_CHANGED":
            raise
        return set()
    _refuse_stop(stop)
    return {change.name for change in due if replay.is_proved(change)}


def _refuse_stop(stop: threading.Event) -> None:
    if stop.is_set():
        message = "The job was stopped while it read its source again."
        raise UbikError("RUNTIME_ERROR", message, "The checkpoint is as it was. Run it again with evolve.")


def _warning(change: AggregateChange) -> str:
    cause = "did not provably give the same rows again" if change.can_replay else "cannot be read again for it"
    later = "Later windows" if change.new.windowed_by else "New groups"
    return f"{commas(change.texts(change.lacking))} is NULL for the groups that are open now, as the source {cause}. {later} have it."
