"""Compares a changed job with its checkpoint's, step by step, and describes the stored state in the new plan's terms."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from ..checkpoint import manifest, rejects
from ..checkpoint.identity import Job, Refusal, is_same_place
from ..checkpoint.manifest import Manifest, StateTable
from ..checkpoint.progress import RESULT, Progress, StreamProgress
from ..checkpoint.store import Store
from ..connectors.files.moving import moved
from ..duck import datatypes
from ..errors import UbikError, placed, within
from ..operators.aggregate import GroupAggregate, Trigger
from ..operators.base import Operator
from ..operators.current_rows import CurrentRows
from ..operators.union import Union
from ..options import Options
from ..plan.output import Plan
from ..plan.planner import Planner
from ..schema.fields import paths, types_by_stream
from .aggregate_change import AggregateChange
from .emission import Emission
from .filling import Fill
from .plan import Evolution, JobPlan, Migration
from .result_change import ResultChange


def with_moved_sources(store: Store, job: Job) -> Progress:
    """Return the store's progress for a job's streams, with its positions where their sources are now."""
    progress = store.progress.copy()
    progress.streams = {key: progress.streams.get(key, StreamProgress("", {})) for key in job.sources}
    for key, stream in progress.streams.items():
        old, new = store.job.sources.get(key, ""), job.sources[key]
        if is_same_place(old, new) or not stream.position:
            continue
        are_files = old.startswith("file://") and new.startswith("file://")
        position = (
            moved(stream.position, old.removeprefix("file://"), new.removeprefix("file://")) if are_files else None
        )
        if not position:
            raise Refusal(store.path, f"{new} does not have what was read from {old}")
        stream.position = position
    return progress


def stored_plan(store: Store, options: Options) -> Plan:
    """Return the plan that the checkpoint's own job ran."""
    job = store.job
    try:
        planned = Planner.for_stored(job).plan(types_by_stream(store.progress.schemas))
        return planned.with_outputs([Emission.of_stored(planned, job, name, options).plan for name in job.outputs])
    except UbikError as error:
        raise Refusal(store.path, f"its own query can no longer be planned ({error.message})") from error


def evolved(job: JobPlan, store: Store, progress: Progress, old: Plan) -> tuple[JobPlan, Migration]:
    """Return a job, and its migration from the checkpoint of the plan `old`."""
    new, kept = job.plan, stateful(job.plan)
    if cause := _difference(stateful(old), kept) or unread_values(job, store, progress, old):
        raise Refusal(store.path, cause)
    others = {name for name, step in kept.items() if not isinstance(step, GroupAggregate)}
    for name in (name for name, step in kept.items() if not (isinstance(step, CurrentRows) and step.is_reloaded)):
        plan = new if name in others else old  # only an aggregate can make up for state that it lacks
        stored, wanted = tables_of(name, store.manifest), tables_of(name, plan.manifest)
        if cause := manifest.missing_for_rows(stored, wanted, progress.state_rows):
            raise Refusal(store.path, f"the step {name} keeps rows, and {cause}")
    can_read_again = job.can_read_again(progress)
    aggregates = tuple(
        AggregateChange.of(store, old, new, name, can_read_again=can_read_again) for name in kept if name not in others
    )
    for aggregate in aggregates:
        if not aggregate.can_replay:
            aggregate.refuse_partial_numbers(new, store.path)
    job, progress, results = with_results(job, store, progress, old, [RESULT])
    job = job.with_incomplete({each.name: each.incomplete for each in aggregates if each.incomplete})
    carried = [
        *(table for table in store.manifest if table.operator in others),
        *(table for each in aggregates for table in each.carried(job.plan, store.manifest)),
    ]
    return job, migration(store, progress, carried, Evolution(store.job, aggregates, results))


def with_results(
    job: JobPlan, store: Store, progress: Progress, old: Plan, names: Iterable[str]
) -> tuple[JobPlan, Progress, tuple[ResultChange, ...]]:
    """Return a job and its progress once some of its outputs have changed, and how each has."""
    progress, results = progress.copy(), []
    for name in names:
        stored = store.job.outputs[name]
        has_new_sink = name in job.resynced or not is_same_place(job.record.outputs[name].to, stored.to)
        results.append(change := ResultChange(old.only(name), job.emissions[name], has_new_sink))
        with within(change.emission.place):
            change.carry(store, progress.outputs[name])
        if has_new_sink:
            first, earlier = progress.outputs[name].delivered, tuple({*stored.earlier, stored.sink_from})
            job = replace(job, record=job.record.with_output(name, sink_from=first, earlier=earlier))
    return job, progress, tuple(results)


def migration(store: Store, progress: Progress, carried: Iterable[StateTable], evolution: Evolution) -> Migration:
    """Return the migration that keeps the rejects, the results and some tables of state, and drops the rest."""
    kept = [
        *carried,
        *(table for each in evolution.results for table in each.carried_tables(store.manifest)),
        *(table for table in store.manifest if table.name == rejects.TABLE.name),
    ]
    dropped = (table.unused() for table in store.manifest if table.name not in {each.name for each in kept})
    return Migration(progress, (*kept, *dropped), evolution=evolution)


def dropping_all(job: JobPlan, store: Store, planned: Migration) -> Migration:
    """Return the migration for a checkpoint whose state is empty, or is to be built again."""
    progress = replace(planned.progress.copy(), cursors={})
    if RESULT in progress.outputs and not is_same_place(job.record.result.to, store.job.result.to):
        progress.outputs[RESULT].receipt = {}
    return Migration(
        progress, tuple(table.unused() for table in store.manifest), planned.starts_over, Evolution(store.job)
    )


def describe(job: JobPlan, evolution: Evolution) -> list[str]:
    """Return what an evolution does, for `explain`."""
    before = evolution.stored.sources
    moves = [
        f"{name} goes on where {before[key]} stood"
        for key, name in job.record.sources.items()
        if not is_same_place(name, before.get(key, name))
    ]
    fill = evolution.fill or Fill()
    kept = [f"{name} keeps its state" for name in stateful(job.plan) if name not in fill.emptied]
    calls = [line for aggregate in evolution.aggregates for line in aggregate.describe()]
    changes = (each for each in evolution.results if each.emission.name not in job.resynced)
    results = [placed(each.emission.place, line) for each in changes for line in each.describe()]
    emptied = [f"{job.record.outputs[name].to} is emptied, and written anew" for name in sorted(job.resynced)]
    if job.migration and job.migration.starts_over:
        return [*emptied, "the state is built again from the source"]
    return [*emptied, *moves, *kept, *calls, *fill.describe(job.plan), *results]


def stateful(plan: Plan) -> dict[str, Operator]:
    """Return the steps that remember what no other does, by name."""
    working = (each for each in plan.graph.operators if each.name not in plan.idle)
    return {
        each.name: each for each in working if each.fingerprint and not (each.is_derived or isinstance(each, Union))
    }


def _difference(before: dict[str, Operator], now: dict[str, Operator]) -> str | None:
    """Return why some steps' state does not serve others. A step has kept its name if it has kept its fingerprint."""
    gone = [step for name, step in before.items() if name not in now]
    added = [step for name, step in now.items() if name not in before]
    if gone and added and isinstance(added[0], GroupAggregate) == isinstance(gone[0], GroupAggregate):
        has_same_input = gone[0].fingerprint.partition(".")[0] == added[0].fingerprint.partition(".")[0]
        what = "keys or the window" if isinstance(gone[0], GroupAggregate) else "definition"
        return f"the {what if has_same_input else 'input'} of the step {gone[0].name} changed"
    if added or gone:
        return (
            f"the step {added[0].name} is new, and has missed the rows so far"
            if added
            else f"the step {gone[0].name} is gone"
        )
    for name, step in now.items():
        if _forgets(before[name]) != _forgets(step):
            return f"the step {name} must keep every window for one query, and frees them for the other"
    return None


def _forgets(step: Operator) -> bool:
    return isinstance(step, GroupAggregate) and step.is_final and step.trigger is not Trigger.NEVER


def tables_of(operator: str, tables: Manifest) -> Manifest:
    return tuple(table for table in tables if table.operator == operator)


def unread_values(job: JobPlan, store: Store, progress: Progress, old: Plan) -> str | None:
    """Return why rows that the checkpoint has lack something that the new query reads, if they do."""
    return _held_row_conflict(progress, old, job.plan) or _unread_fields(job, store, old)


def _unread_fields(job: JobPlan, store: Store, old: Plan) -> str | None:
    """Return a field that the new query reads, and that stored objects have NULL for, as it was not read."""
    query, progress = Planner.for_stored(store.job).query, store.progress
    kept = {column.type for table in store.manifest if progress.state_rows.get(table.name) for column in table.columns}
    for key, program in ((key, each) for key, each in old.programs.items() if key in job.inputs):
        kinds = {name: datatypes.parse(kind) for name, kind in program.columns.items()}
        for name, kind in ((name, kind) for name, kind in kinds.items() if str(kind) in kept):
            before, now = (
                dict(paths(datatypes.parse(each.use(key).narrowed(name, kind)))) for each in (query, job.query)
            )
            if new := now.keys() - before.keys():
                return f"the rows that it keeps lack {name}{min(new).replace('/', '.')}, which was not read"
    return None


def _held_row_conflict(progress: Progress, old: Plan, new: Plan) -> str | None:
    """Return why a row that max_skew holds is of no use. It is stored with just the columns that were read."""
    for key, stream in progress.streams.items():
        is_holding = any(track.held for track in stream.clock.partitions.values())
        if is_holding and old.programs[key].columns != new.programs[key].columns:
            return "max_skew holds a row back until the next one comes, and the new query reads other columns"
    return None
