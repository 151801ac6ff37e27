"""What a changed job does to its checkpoint, or why it cannot have it. Nothing here writes to the file."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ...checkpoint import manifest
from ...checkpoint.identity import Job, is_same_place, refusal
from ...checkpoint.manifest import Manifest, StateTable
from ...checkpoint.store import Store
from ...connectors.files.moving import moved
from ...connectors.schemes import parse_target
from ...duck import datatypes
from ...errors import UbikError
from ...operators.aggregate import GroupAggregate
from ...planner import steps
from ...planner.plan import Plan
from ...schema.fields import paths, types_by_stream
from .. import snapshot
from ..emission import Emission
from .aggregates import AggregateChange
from .results import ResultChange

if TYPE_CHECKING:
    from ..job import PlannedJob


@dataclass(frozen=True)
class Evolution:
    stored: Job
    aggregates: tuple[AggregateChange, ...] = ()
    results: ResultChange | None = None  # None if there are none yet, or only a source has moved

    def describe(self, job: PlannedJob) -> list[str]:
        """For `explain`."""
        moves = [
            f"{name} goes on where {self.stored.sources[key]} stood"
            for key, name in job.identity.sources.items()
            if not is_same_place(name, self.stored.sources[key])
        ]
        kept = [f"{name} keeps its state" for name in steps.stateful(job.plan)]
        calls = [line for aggregate in self.aggregates for line in aggregate.describe()]
        return [*moves, *kept, *calls, *(self.results.describe() if self.results else ())]


def move_sources(job: PlannedJob, store: Store) -> None:
    """Brings the positions to where the sources are now."""
    for key, stream in store.progress.streams.items():
        old, new = store.job.sources[key], job.identity.sources[key]
        if is_same_place(old, new) or not stream.position:
            continue
        are_files = old.startswith("file://") and new.startswith("file://")
        position = (
            moved(stream.position, old.removeprefix("file://"), new.removeprefix("file://")) if are_files else None
        )
        if not position:
            raise refusal(store.path, f"{new} does not have what was read from {old}")
        stream.position = position


def stored_plan(job: PlannedJob, store: Store) -> Plan:
    """The one that the checkpoint's own job ran."""
    stored = store.job
    try:
        planned = functools.partial(snapshot.stored_query(store).plan, types_by_stream(store.progress.schemas))
        options = replace(job.options, emit=stored.emit, follow=False)
        into_table = bool(stored.to and parse_target(stored.to).is_table)
        return Emission(planned(), planned, options, stored.relation, into_table, stored.emit).plan
    except UbikError as error:
        raise refusal(store.path, f"its own query can no longer be planned ({error.message})") from error


def plan_evolution(job: PlannedJob, store: Store, old: Plan) -> Evolution:
    """It leaves the store describing its tables in the terms of the new plan, which finds its state by meaning."""
    snapshot.describe(store, old)
    progress, new = store.progress, job.plan
    if cause := steps.difference(old, new) or _held_row_conflict(store, old, new) or _unread_fields(job, store, old):
        raise refusal(store.path, cause)
    kept = steps.stateful(new)
    others = {name for name, step in kept.items() if not isinstance(step, GroupAggregate)}
    for name in kept:
        plan = new if name in others else old  # only an aggregate can make up for state that it lacks
        stored, wanted = _tables_of(name, store.manifest), _tables_of(name, plan.manifest)
        if cause := manifest.missing_for_rows(stored, wanted, progress.state_rows):
            raise refusal(store.path, f"the step {name} keeps rows, and {cause}")
    aggregates = tuple(AggregateChange.of(job, store, old, name) for name in kept if name not in others)
    for aggregate in aggregates:
        if not aggregate.can_replay:
            aggregate.refuse_partial_numbers(new, store)
    results = ResultChange.of(job, store, old)
    job.plan_with(incomplete={each.name: each.incomplete for each in aggregates if each.incomplete})
    carried = [
        *(table for table in store.manifest if table.operator in others),
        *(table for each in aggregates for table in each.carried(job.plan, store.manifest)),
        *results.carried(store.manifest),
    ]
    store.manifest = (*carried, *_dropped(store.manifest, carried))
    store.read_as(job.plan.manifest)
    return Evolution(store.job, aggregates, results)


def drop_all(job: PlannedJob, store: Store) -> Evolution:
    """For a checkpoint that has had no row."""
    store.manifest, store.progress.cursors = _dropped(store.manifest, []), {}
    store.read_as(job.plan.manifest)
    if not is_same_place(job.identity.to, store.job.to):
        store.progress.sinks.pop("to", None)
    return Evolution(store.job)


def _tables_of(operator: str, tables: Manifest) -> Manifest:
    return tuple(table for table in tables if table.operator == operator)


def _dropped(stored: Manifest, carried: list[StateTable]) -> Manifest:
    names = {table.name for table in carried}
    return tuple(replace(table, holds=(manifest.UNUSED,)) for table in stored if table.name not in names)


def _unread_fields(job: PlannedJob, store: Store, old: Plan) -> str | None:
    """An object is stored with NULL for the fields that were not read."""
    query, progress = snapshot.stored_query(store), store.progress
    kept = {column.type for table in store.manifest if progress.state_rows.get(table.name) for column in table.columns}
    for key, program in old.programs.items():
        kinds = {name: datatypes.parse(kind) for name, kind in program.columns.items()}
        for name, kind in ((name, kind) for name, kind in kinds.items() if str(kind) in kept):
            before, now = (
                dict(paths(datatypes.parse(each.use(key).narrowed(name, kind)))) for each in (query, job.query)
            )
            if new := now.keys() - before.keys():
                return f"the rows that it keeps lack {name}{min(new).replace('/', '.')}, which was not read"
    return None


def _held_row_conflict(store: Store, old: Plan, new: Plan) -> str | None:
    """A row that max_skew holds is stored with just the columns that were read."""
    for key, stream in store.progress.streams.items():
        is_holding = any(track.held for track in stream.clock.partitions.values())
        if is_holding and old.programs[key].columns != new.programs[key].columns:
            return "max_skew holds a row back until the next one comes, and the new query reads other columns"
    return None
