"""Compares a changed script with its checkpoint's. Each step keeps its state if that still serves, and else gets new."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from ..checkpoint import manifest
from ..checkpoint.identity import Refusal
from ..checkpoint.progress import Progress
from ..checkpoint.store import Store
from ..duck.quoting import commas
from ..operators.base import Operator
from ..operators.current_rows import CurrentRows
from ..plan.output import Output, Plan
from . import evolution
from .filling import Fill, readable_tables, way_out
from .plan import Evolution, JobPlan, Migration


def evolved(job: JobPlan, store: Store, progress: Progress, old: Plan) -> tuple[JobPlan, Migration]:
    """Return a job, and its migration from the checkpoint of the plan `old`."""
    new = job.plan
    if cause := _conflict(old, new, progress) or evolution.unread_values(job, store, progress, old):
        raise Refusal(store.path, cause)
    emptied = _emptied(new, store)
    known = [name for name in new.outputs if name in old.outputs]
    same = [name for name in known if _is_same(old.outputs[name], new.outputs[name], job, store)]
    job, progress, results = evolution.with_results(
        job, store, progress, old, [each for each in known if each not in same]
    )
    untouched = {table.name for name in same for table in job.emissions[name].own_tables}
    kept = {each.name for each in new.graph.operators if each.fingerprint} - emptied
    carried = (table for table in store.manifest if table.operator in kept or table.name in untouched)
    change = Evolution(store.job, results=results, fill=_fill(job, store, progress, emptied, known))
    return job, evolution.migration(store, job.taking_up(progress.without(emptied)), carried, change)


def _conflict(old: Plan, new: Plan, progress: Progress) -> str | None:
    """Return why none of the state can be trusted to mean the same."""
    if old.is_script != new.is_script:
        return "a single query and a script with tables or copies keep their state in different ways"
    for key in old.programs.keys() & new.programs.keys():
        before, now = old.programs[key], new.programs[key]
        if before.time and now.time and before.time.id != now.time.id:
            return f"the stream {progress.streams[key].name} would go by another event time, which is the first that is named"
    return None


def _emptied(plan: Plan, store: Store) -> frozenset[str]:
    """Return the steps that the checkpoint has no state for, and the derived ones after those."""
    emptied, after = set[str](), set[str]()
    for operator in plan.graph.operators:
        follows = not after.isdisjoint(operator.inputs)
        if operator.fingerprint and (not _has_state(operator, store) or (follows and operator.is_derived)):
            emptied.add(operator.name)
        if follows or operator.name in emptied:
            after.add(operator.name)
    return frozenset(emptied)


def _has_state(operator: Operator, store: Store) -> bool:
    stored, wanted = evolution.tables_of(operator.name, store.manifest), tuple(operator.tables())
    if operator.name not in store.job.steps:
        return False
    is_reloaded = isinstance(operator, CurrentRows) and operator.is_reloaded
    return is_reloaded or not manifest.missing_for_rows(stored, wanted, store.progress.state_rows)


def _is_same(old: Output, new: Output, job: JobPlan, store: Store) -> bool:
    def described(output: Output) -> object:
        own = output.properties
        return own.rows, [each.lineage for each in own.columns], output.names, output.types, output.retracts

    return (
        new.name not in job.resynced
        and described(old) == described(new)
        and job.record.outputs[new.name].to == store.job.outputs[new.name].to
    )


def _fill(job: JobPlan, store: Store, progress: Progress, emptied: frozenset[str], known: list[str]) -> Fill:
    """Return how the steps with no state get theirs, and the new copies the results that are final already."""
    plan = job.plan
    wanted = {name for name in evolution.stateful(plan) if name in emptied}
    wanted |= {each.operator for name, each in plan.outputs.items() if not (name in known or each.properties.changes)}
    tables = Fill(emptied, tables=readable_tables(plan, emptied))
    possible = frozenset(
        name for name in wanted if replace(tables, filled=frozenset([name])).is_possible_from_tables(plan)
    )
    if possible == wanted or job.options.from_now:
        return replace(tables, filled=possible)
    if possible and not job.resynced:  # read again, the sources need not give a kept table's rows
        cause = f"{_places(plan, possible)} is filled from a kept table, and {_places(plan, wanted - possible)} from the sources"
        raise Refusal(store.path, cause, "Make one of these changes and run the job, and then the other.")
    fill = Fill(emptied, frozenset(wanted))
    read = [key for key in fill.streams(plan) if progress.streams[key].has_rows]
    if lost := [
        job.inputs[key] for key in read if job.inputs[key].source.origin(progress.streams[key].position) is None
    ]:
        cause = f"{_places(plan, wanted)} needs the rows so far, and {lost[0].source.name} cannot give them all again"
        raise Refusal(store.path, cause, way_out(job.resynced))
    return fill


def _places(plan: Plan, steps: Collection[str]) -> str:
    return commas(dict.fromkeys(each.place for each in plan.graph.operators if each.name in steps))
