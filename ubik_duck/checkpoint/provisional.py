"""Provisional results: those that a run gives for what is still open at its end, and that a later run amends.

Where they can be retracted or repeated, their rows are stored, so that only the difference goes into the outbox.
Where the sink's end is cut off, the progress has their numbers instead.
"""

from __future__ import annotations

from collections.abc import Iterable

from ..duck.engine import run
from ..duck.quoting import commas, same_keys
from . import outbox
from .manifest import StateColumn, StateTable, result_columns
from .progress import Progress
from .store import Store
from .transaction import Transaction

NAME = "recompute_1"  # their id in the stored format. Its cursor has the batch as of which they were `emitted`.
_TABLE = f"{NAME}_shown"


def table(types: Iterable[str]) -> StateTable:
    """Return the table of what the sink has besides its final results. A delete is a final result that it lacks."""
    return StateTable(_TABLE, NAME, ("result",), (*result_columns(types), StateColumn("is_delete", "BOOLEAN")))


def are_out(progress: Progress) -> bool:
    return bool(progress.state_rows.get(_TABLE)) or progress.provisional_from is not None


def forget(tx: Transaction) -> None:
    """Take the provisional results for gone, as when a whole result has replaced all."""
    tx.progress.provisional_from = None
    tx.cursor(NAME).clear()
    if tx.count(_TABLE):
        tx.delete(_TABLE, "true")


def exchange(store: Store, tx: Transaction, first: int, changes: str | None, *, retracts: bool) -> None:
    """Make the rows of `changes` the provisional ones. The results from number `first` on are final, and new.

    The outbox gets those of both kinds that the sink lacks and, if it `retracts`, a delete for each that is void.
    """
    stored = _stored(store)
    given = f"{changes or f'(FROM {tx.table(_TABLE)} LIMIT 0)'} t({commas(column.name for column in stored.columns)})"
    new, _ = tx.materialize(f"{NAME}_new", stored.typed(given))
    net = new
    if tx.count(_TABLE):
        net = _net(store, tx, first, f"SELECT *, {store.progress.produced} + rowid FROM {new}")
    outbox.append(store, _rows(stored, net, "NOT is_delete"), _rows(stored, net, "is_delete") if retracts else None)
    tx.rewrite(_TABLE, f"FROM {new}")


def confirm(store: Store, tx: Transaction, first: int) -> None:
    """Take those results from number `first` on out of the outbox that were given while they were provisional."""
    if first == store.progress.produced:
        return
    stored, net = _stored(store), _net(store, tx, first, None)
    outbox.append(store, _rows(stored, net, "NOT is_delete"), None)
    tx.rewrite(_TABLE, f"SELECT * REPLACE (false AS is_delete) FROM {net} WHERE is_delete")


def _net(store: Store, tx: Transaction, first: int, later: str | None) -> str:
    """Move the outbox's last results, then `later` ones, to a table, net of the stored ones. Their order stays."""
    names = commas(column.name for column in _stored(store).columns[:-1])
    undone = f"SELECT {names}, NOT is_delete AS is_delete, -1 - rowid AS place FROM {tx.table(_TABLE)}"
    final = f"SELECT {names}, is_delete, seq FROM {store.table('outbox')} WHERE seq >= {first}"
    net, _ = tx.materialize(
        f"{NAME}_net",
        f"""SELECT * EXCLUDE (place) FROM ({" UNION ALL ".join(filter(None, (undone, final, later)))})
        QUALIFY row_number() OVER (PARTITION BY {names}, is_delete ORDER BY place) > CASE
            WHEN is_delete THEN count_if(NOT is_delete) OVER (PARTITION BY {names})
            ELSE count_if(is_delete) OVER (PARTITION BY {names}) END
        ORDER BY abs(place)""",
    )
    outbox.truncate(store, first)
    return net


def withdraw_waiting(store: Store) -> None:
    """Leave only final results in the outbox, for a sink that has had none of the provisional ones."""
    progress = store.progress
    is_void = ["is_delete", *(f"seq >= {start} AND seq < {end}" for start, end in progress.provisional)]
    if progress.state_rows.get(_TABLE):
        is_same = same_keys("o", "p", (column.name for column in _stored(store).columns))
        is_void.append(f"EXISTS (FROM {store.table(_TABLE)} p WHERE {is_same})")
    waiting = f"SELECT seq FROM {store.table('outbox')} o WHERE seq >= {progress.delivered}"
    outbox.withdraw(store, [number for (number,) in run(store.con, f"{waiting} AND ({' OR '.join(is_void)})")])


def _stored(store: Store) -> StateTable:
    return next(each for each in store.manifest if each.name == _TABLE)


def _rows(stored: StateTable, table: str, condition: str) -> str:
    return f"SELECT {commas(column.name for column in stored.columns[:-1])} FROM {table} WHERE {condition}"
