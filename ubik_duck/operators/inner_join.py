"""An inner join of any number of inputs, which joins only what changes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..checkpoint.transaction import Cause, Transaction
from ..duck.quoting import commas
from .base import Delta, Operator, Partials, Relation
from .columns import key_names
from .differences import Differences
from .join import HOW_TO_BOUND


def alias_of(side: int) -> str:
    return f"__ubik_side_{side}"


@dataclass(frozen=True, kw_only=True)
class InnerJoin(Operator):
    """Joins the rows that come to each input, and those that go, with the rows of the others. No partial result is kept.

    DuckDB chooses the order of each statement's joins, so a few rows are looked up, and a backlog is one large join.
    If an input changes, the upsert key is the keys of all inputs, side by side.
    """

    sides: tuple[Differences, ...]
    selected: str  # over each side's `alias_of`, as are these:
    condition: str
    key: tuple[str, ...] | None  # None if the result is final
    text: str  # the join, in words

    def step(self, tx: Transaction, inputs: Sequence[Delta], partials: Partials) -> Delta:
        new = [delta.rows for delta in inputs]
        came = self._with_any_of(tx, new, self._selected)
        if self.key is None:
            return Delta(Relation().then(self.name, came) if came else None)
        gone = self._with_any_of(tx, [delta.deletes for delta in inputs], self._key_items)
        if tx.cause is Cause.RESTATE:
            came = self.sql([_both(self._stored(tx, side), rows) for side, rows in enumerate(new)])
        if not (came or gone):
            return Delta()
        none = f"{self.sql([self._stored(tx, side) for side in range(len(new))])} LIMIT 0"
        rows, count = tx.materialize(f"{self.name}_came", came or none)
        keys = f"(SELECT {commas(key_names(len(self.key))) or 0} FROM {rows})"
        if gone:
            keys, count = tx.materialize(f"{self.name}_keys", f"FROM {keys} UNION ALL {gone}")
        return Delta(Relation().then(self.name, f"FROM {rows}"), changed_keys=keys) if count else Delta()

    def current(self, tx: Transaction, inputs: Sequence[Relation | None], partials: Partials) -> Relation | None:
        if self.key is None:
            rows = self._with_any_of(tx, inputs, self._selected)
            return Relation().then(self.name, rows) if rows else None
        return Relation.merged(filter(None, inputs)).then(self.name, self.sql(self.inputs))

    def _with_any_of(self, tx: Transaction, more: Sequence[Relation | None], selected: str) -> str:
        """Return a query for the results that have some of `more` rows, each once, or nothing if there can be none.

        Each is found at the last of its sides that has such a row.
        """
        stored = [self._stored(tx, side) if each.has_rows(tx) else "" for side, each in enumerate(self.sides)]
        terms = (
            [*map(_both, stored[:side], more), _both("", rows), *stored[side + 1 :]] for side, rows in enumerate(more)
        )
        return " UNION ALL ".join(self.sql(tables, selected) for tables in terms if all(tables))

    def _stored(self, tx: Transaction, side: int) -> str:
        return f"({self.sides[side].all_rows(tx).query()})"

    def sql(self, tables: Sequence[str], selected: str = "") -> str:
        named = commas(f"{table} {alias_of(side)}" for side, table in enumerate(tables))
        return f"SELECT {selected or self._selected} FROM {named} WHERE {self.condition}"

    @property
    def _selected(self) -> str:
        return f"{self.selected}, {self._key_items}" if self.key else self.selected

    @property
    def _key_items(self) -> str:
        key = self.key or ()
        return commas(map("{} AS {}".format, key, key_names(len(key)))) or "0"

    def facts(self) -> list[tuple[str, str]]:
        joins = f"{self.text} joins each input's changes with the rows of the others"
        return [(self.name, f"final; {joins}. {HOW_TO_BOUND}" if self.key is None else f"changing; {joins}")]

    def statements(self) -> list[tuple[str, str]]:
        return [(self.name, self.sql(self.inputs))]


def _both(stored: str, more: Relation | None) -> str:
    """Return the union of some stored rows and more, or nothing if there are neither."""
    parts = [f"FROM {each}" for each in (stored, more and f"({more.query()})") if each]
    return f"({' UNION ALL '.join(parts)})" if parts else ""
