"""Reading a checkpoint's state through a plan."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from ..checkpoint import shard_files, version1
from ..checkpoint.identity import Job, mismatch
from ..checkpoint.progress import SOURCE
from ..checkpoint.store import Store
from ..checkpoint.transaction import Transaction
from ..duck.engine import carry
from ..duck.results import Results
from ..duck.typed_table import TypedTable
from ..errors import row_failures
from ..planner.builder import EventTimeRules
from ..planner.plan import Plan
from ..planner.query import Query
from ..schema.fields import types_of
from .sieve import Sieve
from .state import State


def stored_query(store: Store) -> Query:
    """The checkpoint's own query, with empty stand-ins for its tables."""
    return query_of(store.job, {name: TypedTable.empty(columns) for name, columns in store.job.tables.items()})


def query_of(job: Job, tables: Mapping[str, TypedTable]) -> Query:
    return Query(job.sql, tables, rules_of(job), job.sources.keys() - {SOURCE}, job.incomplete)


def rules_of(job: Job) -> EventTimeRules:
    return EventTimeRules(job.has_final_over, job.has_final_over, job.state_ttl)


def read_as(store: Store, plan: Plan) -> None:
    """Lets the plan's operators find their state in a checkpoint that is open for reading."""
    describe(store, plan)
    store.read_as(plan.manifest)


def describe(store: Store, plan: Plan) -> None:
    """Gives a checkpoint of format version 1 the manifest that it lacks."""
    if store.version == 1:
        old = stored_query(store).plan_as_version_1(types_of(store.progress.schemas[SOURCE]))
        if any(table.operator.startswith("recompute") for table in plan.manifest):
            old = old.recomputed(replaces=False, remembers=True)
        if not (described := version1.manifest(old.manifest, store.columns())):
            raise mismatch(
                store.path, "the release that wrote it planned this query wrongly, so its state is of no use"
            )
        store.manifest = described


def prepare(store: Store, plan: Plan) -> None:
    """Gives the store the plan's tables and functions, which are the same in each stream's program."""
    next(iter(plan.programs.values())).prepare(store.con)


def current_results(
    store: Store,
    plan: Plan,
    state: State | None = None,
    sieve: Sieve | None = None,
    warn: Callable[[str], None] | None = None,
) -> Results:
    """The results of the groups that are still open, as they stand. `state` is that of a job which runs.

    It writes nothing, so rows that fail are not listed among the rejects.
    """
    prepare(store, plan)
    tx = Transaction(store, sieve=sieve or Sieve.for_stored(plan, store))
    with store.writing(), state.show_shards(store) if state else shard_files.attached(store), row_failures():
        rows = plan.graph.current(tx)
        if rows is None:
            return Results.none(plan.names, plan.types)
        results = Results(carry(store.con, rows.query()), plan.names, plan.types)
        tx.settle()
    if tx.failed and warn:
        count = sum(len(each.texts) for each in tx.failed)
        warn(
            f"An expression fails on {count:,} row(s) as they stand, such as {tx.failed[0].texts[0]}. They are left out."
        )
    return results
