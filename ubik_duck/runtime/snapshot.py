"""Reading a checkpoint's state through a plan."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from ..checkpoint import shard_files
from ..checkpoint.progress import RESULT
from ..checkpoint.store import Store
from ..checkpoint.transaction import Transaction
from ..duck import datatypes
from ..duck.engine import carry
from ..duck.quoting import commas, ident
from ..duck.results import Results
from ..errors import UbikError, row_failures
from ..operators.columns import ORDER
from ..operators.sharing import Table
from ..plan.output import KeptTable, Plan
from .sieve import Sieve
from .state import State


def prepare(store: Store, plan: Plan) -> None:
    """Give the store the plan's tables and functions."""
    plan.any_program.prepare(store.con)


def own_part(plan: Plan) -> Plan:
    """Return the part of a plan that gives the job's own result."""
    if RESULT not in plan.outputs:
        hint = f"Name one of its tables in ubik_view: {commas(plan.tables) or 'it has none'}."
        raise UbikError("USAGE", "The script has no SELECT at its end, and so no result of its own.", hint)
    return plan.only(RESULT)


def current_results(
    store: Store,
    plan: Plan,
    state: State | None = None,
    sieve: Sieve | None = None,
    warn: Callable[[str], None] | None = None,
) -> Results:
    """Return the results of the groups that are still open, as they stand. `state` is that of a job which runs.

    It writes nothing, so rows that fail are not listed among the rejects.
    """
    output = plan.result
    with _looking(store, plan, state, sieve) as tx:
        if (rows := plan.graph.current(tx)) is None:
            return Results.none(output.names, output.types)
        results = Results(carry(store.con, output.query(rows)), output.names, output.types)
    if tx.failed and warn:
        count, first = sum(len(each.texts) for each in tx.failed), tx.failed[0].texts[0]
        warn(f"An expression fails on {count:,} row(s) as they stand, such as {first}. They are left out.")
    return results


def table_rows(store: Store, plan: Plan, table: KeptTable, state: State | None) -> Results:
    """Return a table of a script: the rows that it keeps, with those of open windows if there can be any."""
    graph, columns = plan.graph.up_to(table.operator), table.properties.by_name
    keeper = graph.operators[-1]
    assert isinstance(keeper, Table)
    with _looking(store, plan, state, None, needs_shards=graph.waits) as tx:
        rows = (graph.waits and graph.current(tx)) or keeper.all_rows(tx)
        found = carry(store.con, rows.query(f"SELECT {commas(map(ident, columns))} FROM {rows.name} ORDER BY {ORDER}"))
    return Results(found, list(columns), [datatypes.storable(column.type) for column in columns.values()])


@contextlib.contextmanager
def _looking(
    store: Store, plan: Plan, state: State | None, sieve: Sieve | None, *, needs_shards: bool = True
) -> Iterator[Transaction]:
    prepare(store, plan)
    shards = state.show_shards(store) if state else shard_files.attached(store)
    with store.writing(), shards if needs_shards else contextlib.nullcontext(), row_failures():
        yield (tx := Transaction(store, sieve=sieve or Sieve.for_stored(plan, store)))
        tx.settle()
