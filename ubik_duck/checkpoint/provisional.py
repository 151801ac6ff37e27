"""Provisional results: those that a run gives for what is still open at its end, and that a later run amends.

Where they can be retracted or repeated, their rows are stored, so that only the difference goes into the outbox.
Where the sink's end is cut off, the progress has their numbers instead.
"""

from __future__ import annotations

from collections.abc import Iterable

from ..duck.engine import run
from ..duck.quoting import commas, same_keys
from .manifest import StateColumn, StateTable, result_columns
from .outbox import Outbox
from .progress import RESULT
from .transaction import Transaction


def name_of(output: str) -> str:
    """Return the id of an output's provisional results in the stored format."""
    return "recompute_1" if output == RESULT else f"provisional_{output}"


def table(output: str, types: Iterable[str]) -> StateTable:
    """Return the table of what the sink has besides its final results. A delete is a final result that it lacks."""
    name = name_of(output)
    return StateTable(f"{name}_shown", name, ("result",), (*result_columns(types), StateColumn("is_delete", "BOOLEAN")))


class Provisional:
    """One output's provisional results, within a transaction."""

    def __init__(self, outbox: Outbox, tx: Transaction) -> None:
        self._outbox, self._tx, self._name = outbox, tx, name_of(outbox.output)
        self._table = f"{self._name}_shown"

    @property
    def cursor(self) -> dict[str, int]:
        """The cursor, which has the batch as of which the provisional results were `emitted`."""
        return self._tx.cursor(self._name)

    @property
    def stored(self) -> str | None:
        """The table of provisional results, if it has rows."""
        return self._tx.table(self._table) if self._tx.count(self._table) else None

    @property
    def are_out(self) -> bool:
        return bool(self.stored) or self._outbox.progress.provisional_from is not None

    def forget(self) -> None:
        """Forget the provisional results, as when a whole result has replaced them."""
        self._outbox.progress.provisional_from = None
        self.cursor.clear()
        if self.stored:
            self._tx.delete(self._table, "true")

    def exchange(self, first: int, changes: str | None, *, retracts: bool) -> None:
        """Make the rows of `changes` the provisional ones. The results from number `first` on are final, and new.

        The outbox gets those of both kinds that the sink lacks and, if it `retracts`, a delete for each that is void.
        """
        tx, layout = self._tx, self._layout
        given = (
            f"{changes or f'(FROM {tx.table(self._table)} LIMIT 0)'} t({commas(each.name for each in layout.columns)})"
        )
        new, _ = tx.materialize(f"{self._name}_new", layout.typed(given))
        net = self._net(first, f"SELECT *, {self._outbox.progress.produced} + rowid FROM {new}") if self.stored else new
        self._outbox.append(self._rows(net, "NOT is_delete"), self._rows(net, "is_delete") if retracts else None)
        tx.rewrite(self._table, f"FROM {new}")

    def confirm(self, first: int) -> None:
        """Take those results from number `first` on out of the outbox that were given while they were provisional."""
        if first == self._outbox.progress.produced:
            return
        net = self._net(first, None)
        self._outbox.append(self._rows(net, "NOT is_delete"), None)
        self._tx.rewrite(self._table, f"SELECT * REPLACE (false AS is_delete) FROM {net} WHERE is_delete")

    def _net(self, first: int, later: str | None) -> str:
        """Move the outbox's last results, then `later` ones, to a table, net of the stored ones. Their order stays."""
        names = self._names
        undone = f"SELECT {names}, NOT is_delete AS is_delete, -1 - rowid AS place FROM {self._tx.table(self._table)}"
        final = f"SELECT {names}, is_delete, seq FROM {self._outbox.table} WHERE seq >= {first}"
        net, _ = self._tx.materialize(
            f"{self._name}_net",
            f"""SELECT * EXCLUDE (place) FROM ({" UNION ALL ".join(filter(None, (undone, final, later)))})
            QUALIFY row_number() OVER (PARTITION BY {names}, is_delete ORDER BY place) > CASE
                WHEN is_delete THEN count_if(NOT is_delete) OVER (PARTITION BY {names})
                ELSE count_if(is_delete) OVER (PARTITION BY {names}) END
            ORDER BY abs(place)""",
        )
        self._outbox.truncate(first)
        return net

    def withdraw_waiting(self) -> None:
        """Leave only final results in the outbox, for a sink that has had none of the provisional ones."""
        outbox, progress = self._outbox, self._outbox.progress
        is_void = ["is_delete", *(f"seq >= {start} AND seq < {end}" for start, end in progress.provisional)]
        if self.stored:
            is_same = same_keys("o", "p", (column.name for column in self._layout.columns))
            is_void.append(f"EXISTS (FROM {self.stored} p WHERE {is_same})")
        waiting = f"SELECT seq FROM {outbox.table} o WHERE seq >= {progress.delivered} AND ({' OR '.join(is_void)})"
        outbox.withdraw([number for (number,) in run(outbox.store.con, waiting)])

    @property
    def _layout(self) -> StateTable:
        return next(each for each in self._outbox.store.manifest if each.name == self._table)

    @property
    def _names(self) -> str:
        return commas(column.name for column in self._layout.columns[:-1])

    def _rows(self, table: str, condition: str) -> str:
        return f"SELECT {self._names} FROM {table} WHERE {condition}"
