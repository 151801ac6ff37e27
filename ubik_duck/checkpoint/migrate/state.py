"""Tells the state of format versions 1 and 2 apart, by planning the checkpoint's own query.

Version 2 named operators by counting each kind in the order of planning, and laid a table's columns out as the plan does.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator
from dataclasses import replace

from ...duck.tokens import normalized
from ...errors import UbikError
from ...operators.aggregate import GroupAggregate
from ...operators.arrange import Arrange
from ...operators.base import Operator
from ...operators.columns import ORDER
from ...plan.names import step_of
from ...plan.node import Context
from ...plan.output import Mode, Pace, Plan
from ...plan.planner import Planner
from ...plan.rules.aggregate import Aggregate, is_coarser
from ...schema.fields import types_by_stream
from ...syntax import sources
from .. import provisional
from ..identity import Job, mismatch
from ..manifest import Manifest, StateTable
from ..progress import RESULT
from ..store import Store
from . import version1


def described(store: Store) -> tuple[Job, Manifest]:
    """Return a checkpoint's job with the fingerprints of its steps, and its tables with their ids."""
    job, types = store.job, types_by_stream(store.progress.schemas)
    try:
        planner = Planner.for_stored(job)
        job = replace(job, shares_ctes=not _reuses_cte(planner))  # each use of one has its own state
        plan = replace(planner, shares_ctes=job.shares_ctes, incomplete={}).plan(types)
    except UbikError as error:
        raise mismatch(store.path, f"its own query can no longer be planned ({error.message})") from error
    was_live = any(table.operator == "changes_1" for table in store.manifest)
    named = dict(_stored_names(plan, job, was_live=was_live))
    steps = {name: step_of(operator) for name, operator in named.items()}
    job = replace(
        job, steps=steps, incomplete={name: _call_ids(named[name], calls) for name, calls in job.incomplete.items()}
    )
    with Planner.of(job, planner.query).planning(types) as plan:
        if store.version == 1:
            tables = version1.tables(plan, store.manifest)
        else:
            wanted = {table.name: table for table in (*plan.manifest, *_encoder_tables(plan, was_live=was_live))}
            rows = store.progress.state_rows
            tables = [_with_ids(each, wanted.get(each.name), rows.get(each.name, 0)) for each in store.manifest]
    if None in tables:
        raise mismatch(
            store.path, "the release that wrote it planned this query in another way, so its state is of no use"
        )
    return job, tuple(filter(None, tables))


def _reuses_cte(planner: Planner) -> bool:
    read = (
        each for source in planner.query.sources.all for each in source.inputs if not isinstance(each, sources.Stream)
    )
    return max(collections.Counter(read).values(), default=0) > 1


def _stored_names(plan: Plan, job: Job, *, was_live: bool) -> Iterator[tuple[str, Operator]]:
    """Yield each operator that has state under its name in version 2.

    A result that waited for a flush had a plan of its own there. That arranged only the sides of joins and unions,
    and over results it stored only the aggregates that have a coarser window, and those always.
    """
    operators = sorted(plan.graph.operators, key=lambda operator: int(operator.name.rpartition("_")[2]))
    yield from (
        (each.name, each) for each in operators if each.fingerprint and not isinstance(each, Arrange | GroupAggregate)
    )
    sides = {name for each in operators if len(each.inputs) > 1 for name in each.inputs}
    arranged = (each for each in operators if isinstance(each, Arrange) and (was_live or each.name in sides))
    yield from ((f"keep_{number}", each) for number, each in enumerate(arranged, 1))
    stored, count = (each for each in operators if isinstance(each, GroupAggregate)), 0
    for node in (node for node in plan.result.node.upstream() if isinstance(node, Aggregate)):
        operator = next(stored) if node.is_stored else None
        always = node.grouping.block.given.arrivals or is_coarser(
            node.grouping, Context(results_by_time=job.overs_by_time)
        )
        if operator if was_live else always:
            count += 1
            yield from [(f"aggregate_{count}", operator)] if operator else ()


def _call_ids(aggregate: Operator, texts: list[str]) -> list[str]:
    assert isinstance(aggregate, GroupAggregate)
    return [measure.id for measure in aggregate.groups.measures if normalized(measure.text) in map(normalized, texts)]


def _encoder_tables(plan: Plan, *, was_live: bool) -> list[StateTable]:
    """Return the table of the last result. For open windows it had all of their key, and not only what is selected."""
    if not was_live:
        return [provisional.table(RESULT, plan.result.stored_types)]
    if plan.result.properties.upsert:
        return plan.emitting(Mode(Pace.BATCH, retracts=True)).graph.operators[-1].tables()
    (table,) = plan.emitting(Mode(Pace.EARLY, retracts=True)).graph.operators[-1].tables()
    aggregate = next(node for node in reversed(plan.result.node.upstream()) if isinstance(node, Aggregate))
    count, key = len(plan.result.names), enumerate(aggregate.group_columns.values())
    whole = (replace(table.columns[-1], name=f"__ubik_scope_{number}", id=f"key {each.digest}") for number, each in key)
    return [replace(table, columns=(*table.columns[:count], *whole))]


def _with_ids(stored: StateTable, wanted: StateTable | None, rows: int) -> StateTable | None:
    """Return a stored table with the ids of the planned one, or None if it has rows and the two differ."""

    def names(table: StateTable) -> list[str]:  # a join's key is named for its text
        return [column.name.partition(":")[0] for column in table.columns]

    if wanted and wanted.operator == provisional.name_of(RESULT):  # it had no deletes
        inserts = replace(wanted.columns[-1], name="false", id=wanted.columns[-1].name)
        return replace(wanted, columns=(*stored.columns, inserts))
    if not wanted or names(stored) != names(wanted):
        return None if rows else stored.unused()
    columns = []
    for old, new in zip(stored.columns, wanted.columns, strict=True):
        has_other_order = (new.id or new.name) == ORDER and old.type != new.type  # which only breaks ties
        columns.append(replace(new, name="NULL", id=ORDER) if has_other_order else replace(old, id=new.id))
    return replace(wanted, columns=tuple(columns))
