"""Reading a checkpoint's state through a plan."""

from __future__ import annotations

from collections.abc import Callable

from ..checkpoint import shard_files
from ..checkpoint.store import Store
from ..checkpoint.transaction import Transaction
from ..duck.engine import carry
from ..duck.results import Results
from ..errors import row_failures
from ..plan.output import Plan
from .sieve import Sieve
from .state import State


def prepare(store: Store, plan: Plan) -> None:
    """Give the store the plan's tables and functions, which are the same in each stream's program."""
    next(iter(plan.programs.values())).prepare(store.con)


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
    prepare(store, plan)
    tx, output = Transaction(store, sieve=sieve or Sieve.for_stored(plan, store)), plan.result
    with store.writing(), state.show_shards(store) if state else shard_files.attached(store), row_failures():
        if (rows := plan.graph.current(tx)) is None:
            return Results.none(output.names, output.types)
        results = Results(carry(store.con, output.query(rows)), output.names, output.types)
        tx.settle()
    if tx.failed and warn:
        count, first = sum(len(each.texts) for each in tx.failed), tx.failed[0].texts[0]
        warn(f"An expression fails on {count:,} row(s) as they stand, such as {first}. They are left out.")
    return results
