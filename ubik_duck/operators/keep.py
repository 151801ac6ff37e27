"""Lets any SELECT run over rows that change, or that come over time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..checkpoint.manifest import StateColumn, StateTable
from ..checkpoint.transaction import Transaction
from ..duck import datatypes
from ..duck.quoting import commas, ident, same_keys
from .base import Delta, Operator, Partials, Relation
from .columns import scope_names


@dataclass(frozen=True)
class Pruning:
    """For an input that retracts nothing: a row that has dropped out of the result can never come back."""

    sql: str  # the rows that may still be in it, of those under the operator's name
    keeps: str  # in words


@dataclass(frozen=True, kw_only=True)
class Keep(Operator):
    """Stores its input, and gives all the rows of each partition that a step touches. Each partition is a scope.

    The SELECT after it so runs again on whole partitions, and its rows take the place of those that they gave before.
    """

    columns: dict[str, str]  # the input's that it passes on, with ORDER, and their types
    partition: tuple[tuple[str, StateColumn], ...]  # SQL over the input, which it knows as `table`, for each key
    table: str
    input_scope: tuple[tuple[str, StateColumn], ...] | None  # likewise; None if the input retracts nothing
    pruning: Pruning | None = None

    def tables(self) -> list[StateTable]:
        own = (
            StateColumn(f"c{i}", datatypes.storable(datatypes.parse(kind)), f"the column {name}")
            for i, (name, kind) in enumerate(self.columns.items())
        )
        hidden = (column for _, column in (*self.partition, *(self.input_scope or ())))
        return [StateTable(self._rows, self.name, "", ("the rows",), (*own, *hidden), tuple(self._keys))]

    @property
    def _rows(self) -> str:
        return f"{self.name}_rows"

    @property
    def _keys(self) -> list[str]:
        return scope_names(len(self.partition))

    def step(self, tx: Transaction, inputs: Sequence[Delta], partials: Partials) -> Delta:
        (given,), cursor = inputs, tx.cursor(self.name)
        is_first, cursor["started"] = "started" not in cursor, 1
        if given.rows is None:  # an aggregate with no keys has its row even for no input
            return self._given(tx.table(self._rows), "(SELECT 0)") if is_first and not self.partition else Delta()
        new, count = tx.materialize(f"{self.name}_new", self._as_stored(given.rows))
        if not (count or given.retracts or is_first):
            return Delta()
        touched = self._touched(tx, new, given.retracts)
        in_touched = f"EXISTS (FROM {touched} k WHERE {same_keys('t', 'k', self._keys)})"
        rows = f"(FROM {tx.table(self._rows)} t WHERE {in_touched})"
        if self.pruning:
            both = Relation().then(self.name, self._as_given(f"(FROM {rows} UNION ALL FROM {new})"))
            rows = new = tx.materialize(f"{self.name}_best", self._renamed(both.query(self.pruning.sql)))[0]
            tx.delete(self._rows, in_touched)
        elif given.retracts:
            tx.delete(self._rows, self._is_retracted(given.retracts))
        tx.insert(self._rows, f"FROM {new}")
        return self._given(rows, touched)

    def _touched(self, tx: Transaction, new: str, retracts: str | None) -> str:
        """The partitions that gain or lose a row."""
        if not self.partition:
            return "(SELECT 0)"
        keys = commas(self._keys)
        touched = f"SELECT DISTINCT {keys} FROM {new}"
        if retracts:
            touched += f" UNION SELECT {keys} FROM {tx.table(self._rows)} t WHERE {self._is_retracted(retracts)}"
        return tx.materialize(f"{self.name}_touched", touched)[0]

    def _is_retracted(self, retracts: str) -> str:
        names = [column.name for _, column in self.input_scope or ()]
        scopes = f"{retracts} r({commas(names)})" if names else retracts
        return f"EXISTS (FROM {scopes} WHERE {same_keys('t', 'r', names)})"

    def _as_stored(self, rows: Relation) -> str:
        hidden = (sql for sql, _ in (*self.partition, *(self.input_scope or ())))
        selected = commas((f"{ident(self.table)}.{ident(name)}" for name in self.columns), hidden)
        return self._renamed(rows.query(f"SELECT {selected} FROM {self.inputs[0]} AS {ident(self.table)}"))

    def _renamed(self, query: str) -> str:
        (table,) = self.tables()
        return table.typed(f"({query}) t({commas(column.name for column in table.columns)})")

    def _as_given(self, stored: str) -> str:
        named = (
            f"{'NULL' if kind == datatypes.UNKNOWN else f'c{i}'} AS {ident(name)}"
            for i, (name, kind) in enumerate(self.columns.items())
        )
        return f"SELECT {commas(named, self._keys)} FROM {stored}"

    def _given(self, stored: str, touched: str) -> Delta:
        return Delta(Relation().then(self.name, self._as_given(stored)), retracts=touched)

    def current(self, tx: Transaction, inputs: Sequence[Relation | None], partials: Partials) -> Relation | None:
        return Relation().then(self.name, self._as_given(tx.table(self._rows)))

    def facts(self) -> list[tuple[str, str]]:
        keys = commas(column.means.removeprefix("the key ") for _, column in self.partition)
        rows = "every row of its input" + (", until that is retracted" if self.input_scope is not None else "")
        kept = (self.pruning.keeps + (f" for each {keys}" if keys else "")) if self.pruning else rows
        bound = "bounded" if self.pruning and not keys else "unbounded"
        again = f"each {keys} that a batch touches" if keys else "all of them after each batch"
        return [(self.name, f"changing; keeps {kept} ({bound}), and runs the next step again on {again}")]

    def statements(self) -> list[tuple[str, str]]:
        return [(f"{self.name}, pruned to", self.pruning.sql)] if self.pruning else []
