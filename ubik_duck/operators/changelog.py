"""Encodes an output whose rows change as deletes and inserts. Its state is the result as it was last given."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..checkpoint.manifest import StateColumn, StateTable, result_columns
from ..checkpoint.transaction import Transaction
from ..duck.quoting import commas, same_keys
from .base import Delta, Operator, Partials, Relation, as_rows_of
from .state import KeyedState
from .windows import micros


@dataclass(frozen=True, kw_only=True)
class Changelog(Operator):
    """Turns changed keys and their new rows into net deletes and inserts.

    A delete is the stored row, never one computed again: a sum of doubles or a joined table may give another by then.
    """

    types: tuple[str, ...]  # of the result's columns, which are the input's first
    key: tuple[StateColumn, ...]  # the upsert key, which follows the result's columns in the input
    key_places: tuple[int, ...] = ()  # or else is these of them
    bound: str | None = None  # a column of the key that is a bound of the row's window

    @property
    def is_derived(self) -> bool:
        return True

    @property
    def _result(self) -> str:
        return commas(column.name for column in result_columns(self.types))

    def current(self, tx: Transaction, inputs: Sequence[Relation | None], partials: Partials) -> Relation | None:
        return inputs[0] and inputs[0].then(self.name, f"SELECT {self._result} FROM {self.inputs[0]} t({self._result})")

    def tables(self) -> list[StateTable]:
        columns, key = (*result_columns(self.types), *self.key), tuple(column.name for column in self.key)
        return [StateTable(f"{self.name}_shown", self.name, ("result",), columns, key)]

    def _state(self, tx: Transaction) -> KeyedState:
        (shown,) = self.tables()
        return KeyedState(tx, shown, shown.key, is_looked_up=True)

    def step(self, tx: Transaction, inputs: Sequence[Delta], partials: Partials) -> Delta:
        (given,), state, cursor = inputs, self._state(tx), tx.cursor(self.name)
        delta = (
            self._difference(tx, state, given.rows, given.changed_keys)
            if given.rows and given.changed_keys
            else Delta()
        )
        if self.bound and given.watermark is not None:
            tx.later(lambda: state.delete(f"{micros(f't.{self.bound}')} < {given.watermark}"))
        return delta if "started" in cursor or delta.rows is None else self._first(tx, delta.rows)

    def restated(self, tx: Transaction) -> Delta:
        """After a step, return the whole result in the place of its changes."""
        return self._first(tx, Relation().then(self.name, f"SELECT {self._result} FROM {self._state(tx).rows}"))

    def _first(self, tx: Transaction, rows: Relation) -> Delta:
        tx.cursor(self.name)["started"] = 1
        return Delta(rows, replaces=not self.bound)

    def take_all(self, tx: Transaction) -> str | None:
        """Move the stored result, if it has any rows, to a temporary table, and return that."""
        state = self._state(tx)
        taken, count = tx.materialize(f"{self.name}_given", f"SELECT {self._result} FROM {state.rows}")
        state.delete("true")
        return taken if count else None

    def changes_to(self, tx: Transaction, rows: str) -> str:
        """Return the rows that would take the stored result to those of a query, each with whether it is a delete."""
        shown, result = self._state(tx), self._result
        new, _ = tx.materialize(f"{self.name}_current", f"FROM ({rows}) t({result})")
        old = shown.rows
        if self.key_places:  # some stored rows are of closed windows, which the query does not have
            is_open = same_keys("t", "n", (f"c{place}" for place in self.key_places))
            old = f"{old} t SEMI JOIN {new} n ON {is_open}"
        old = f"SELECT {result} FROM {old}"
        return f"(SELECT *, true FROM ({old} EXCEPT ALL FROM {new}) UNION ALL SELECT *, false FROM (FROM {new} EXCEPT ALL {old}))"

    def _difference(self, tx: Transaction, state: KeyedState, rows: Relation, changed_keys: str) -> Delta:
        result, keyed = self._result, commas(["*"], (f"#{place + 1}" for place in self.key_places))
        new, count = tx.materialize(
            f"{self.name}_new", as_rows_of(state.table, rows.query(f"SELECT {keyed} FROM {rows.name}"))
        )
        before = state.count
        old = state.take_out(changed_keys) if before else ""
        replaces_rows = state.count < before
        if count:
            state.append(f"FROM {new}")
        if not replaces_rows:
            return Delta(Relation().then(self.name, f"SELECT {result} FROM {new}") if count else None)
        net, count = tx.materialize(
            f"{self.name}_net",
            f"""SELECT {result}, sum(weight)::BIGINT AS gain, min(number) AS place
            FROM (
                SELECT {result}, 1 AS weight, rowid AS number FROM {new}
                UNION ALL
                SELECT {result}, -1, NULL FROM {old})
            GROUP BY {result} HAVING gain <> 0 ORDER BY place""",
        )

        def each_copy(copies: str) -> Relation:
            return Relation().then(self.name, f"SELECT {result} FROM (SELECT *, unnest(range({copies})) FROM {net})")

        return Delta(each_copy("gain"), deletes=each_copy("-gain")) if count else Delta()

    def facts(self) -> list[tuple[str, str]]:
        freed = "each row leaves when its window closes" if self.bound else "as large as the result"
        return [(self.name, f"changing; keeps the rows that it has emitted, to retract them ({freed})")]
