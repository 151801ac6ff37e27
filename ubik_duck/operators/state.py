"""`KeyedState`: a table of an operator's state, with the one set of ways to look rows up, change them and free them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..checkpoint.manifest import StateTable
from ..checkpoint.transaction import Transaction
from ..duck.quoting import commas, same_keys
from .columns import ROW

_FEW_ROWS = 1000
_DEAD_ROWS = 100_000
_UNMERGED_ROWS = 1_000_000
_UNSORTED_ROWS = 250_000  # so many are scanned in a few milliseconds


def with_keys(rows: str, key: Sequence[str], wanted: str) -> str:
    """Return what follows FROM, for the rows whose key is in `wanted` under the same names. A table keeps its rowid."""
    return f"{rows} t WHERE EXISTS (FROM {wanted} w WHERE {same_keys('t', 'w', key)})"


@dataclass(frozen=True)
class KeyedState:
    """One table within one step. It compacts itself once the step's results have been read.

    The table is written anew when its deleted rows outnumber the others, when it has grown enough to be worth merging,
    and when batches have become so small that lookups would gain from its being sorted.
    """

    tx: Transaction
    table: StateTable
    order: Sequence[str] = ()  # the columns by which it is sorted when it is written anew
    is_looked_up: bool = False  # by those, in each step
    merged: Callable[[str], str] | None = None  # gives a query with one row for each key of a table
    growth: int = 3  # how many times as large it may become before it is merged

    @property
    def rows(self) -> str:
        """What follows FROM, for all its rows."""
        return self.tx.table(self.table.name)

    @property
    def count(self) -> int:
        return self.tx.count(self.table.name)

    def matching(self, wanted: str, key: Sequence[str] | None = None) -> str:
        """Return what follows FROM, for the rows whose key is in `wanted`. By default that is the table's own."""
        return with_keys(self.rows, self.table.key if key is None else key, wanted)

    def look_up(self, wanted: str, key: Sequence[str] | None = None) -> tuple[str, int]:
        """Copy the `matching` rows to a temporary table, each with its rowid as ROW. Return that, and their number."""
        return self.tx.materialize(
            f"{self.table.name}_found", f"SELECT *, rowid AS {ROW} FROM {self.matching(wanted, key)}"
        )

    def take_out(self, wanted: str, key: Sequence[str] | None = None) -> str:
        """Delete the `matching` rows, and return a copy of them."""
        found, count = self.look_up(wanted, key)
        if count:
            self.delete(f"rowid IN (SELECT {ROW} FROM {found})")
        return f"(SELECT * EXCLUDE ({ROW}) FROM {found})"

    def append(self, query: str) -> None:
        added, cursor = self.tx.insert(self.table.name, query), self._cursor
        if self.is_looked_up:
            cursor["unsorted"] = cursor.get("unsorted", 0) + added
        # In a sorted table a lookup reads one row group for each key, which pays only once batches are small.
        wants_sorting = 0 < added < _FEW_ROWS and cursor.get("unsorted", 0) > _UNSORTED_ROWS + self.count // 32
        has_grown = self.merged and self.count > self.growth * cursor.get("merged", 0) + _UNMERGED_ROWS
        if has_grown or (wants_sorting and self.order):
            self.tx.later(self._compact)

    def delete(self, condition: str) -> None:
        """Delete the rows `t` that meet a condition."""
        if not (before := self.count):
            return
        self.tx.delete(self.table.name, condition)
        cursor = self._cursor
        cursor["deleted"] = cursor.get("deleted", 0) + before - self.count
        if "merged" in cursor:
            cursor["merged"] = min(cursor["merged"], self.count)
        if cursor["deleted"] > self.count + _DEAD_ROWS:
            self.tx.later(self._compact)

    def delete_keys(self, unwanted: str) -> None:
        """Delete the rows whose key is in a table."""
        self.delete(f"EXISTS (FROM {unwanted} w WHERE {same_keys('t', 'w', self.table.key)})")

    def replace(self, query: str) -> None:
        """Make a query's rows the only ones."""
        self.tx.rewrite(self.table.name, query)
        self._cursor.update(deleted=0, unsorted=0)

    def _compact(self) -> None:
        rows = self.merged(self.rows) if self.merged else f"FROM {self.rows}"
        self.replace(f"{rows} ORDER BY {commas(self.order)}" if self.order else rows)
        if self.merged:
            self._cursor["merged"] = self.count

    @property
    def _cursor(self) -> dict[str, int]:
        return self.tx.cursor(self.table.name)
