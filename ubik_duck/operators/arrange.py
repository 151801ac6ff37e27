"""Lets any SELECT run over rows that change, or that come over time."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..checkpoint.manifest import StateColumn, StateTable
from ..checkpoint.transaction import Cause, Transaction
from ..duck import datatypes
from ..duck.quoting import commas, ident
from .base import Delta, Operator, Partials, Relation, Retention, ShardKey, as_rows_of
from .columns import ROW
from .state import KeyedState, with_keys


@dataclass(frozen=True)
class Pruning:
    """Which rows are worth keeping. If the input only appends, a row that has left the result never comes back."""

    sql: str  # the ROW of each that may still be in it, of those under the input's name
    keeps: str  # in words


@dataclass(frozen=True, kw_only=True)
class Arrange(Operator):
    """Stores its input by a key, and gives all the rows of each key that a step touches. That is their upsert key."""

    columns: tuple[StateColumn, ...]  # the input's that it passes on, with ORDER
    key: tuple[tuple[str, StateColumn], ...]  # each part as SQL over the input, which it knows as `alias`
    alias: str
    input_key: tuple[tuple[str, StateColumn], ...] | None  # likewise the input's upsert key; None if it only appends
    pruning: Pruning | None = None
    split_by: int | None = None  # how many parts of the key decide a row's shard, if not all
    is_asked_whole: bool = False

    @property
    def holds(self) -> bool:
        return self.is_asked_whole

    @property
    def is_derived(self) -> bool:
        return self.input_key is not None

    def tables(self) -> list[StateTable]:
        return [self._stored]

    @functools.cached_property
    def _stored(self) -> StateTable:
        own = (
            replace(each, name=f"c{i}", type=datatypes.storable(datatypes.parse(each.type)))
            for i, each in enumerate(self.columns)
        )
        hidden = (column for _, column in (*self.key, *(self.input_key or ())))
        return StateTable(f"{self.name}_rows", self.name, ("rows",), (*own, *hidden), self._key)

    @property
    def _key(self) -> tuple[str, ...]:
        return tuple(column.name for _, column in self.key)

    @property
    def _input_key(self) -> list[str]:
        return [column.name for _, column in self.input_key or ()]

    def _state(self, tx: Transaction) -> KeyedState:
        return KeyedState(tx, self._stored, self._input_key or self._key, is_looked_up=True)

    def shard_keys(self) -> dict[str, ShardKey]:
        key = self.key[: self.split_by]
        given = ShardKey(tuple(f"({sql})::{column.type}" for sql, column in key), ident(self.alias))
        return ShardKey.of_tables(self.tables(), self._key[: len(key)]) | {self.inputs[0]: given} if key else {}

    def step(self, tx: Transaction, inputs: Sequence[Delta], partials: Partials) -> Delta:
        (given,), state, cursor = inputs, self._state(tx), tx.cursor(self.name)
        touched = self._store(tx, state, given) if given.rows else None
        if self.holds:
            return Delta()
        # An aggregate with no keys has its row even for no input.
        is_first, cursor["started"] = "started" not in cursor and not self.key, 1
        if is_first or tx.cause is Cause.RESTATE:
            return Delta(self.all_rows(tx), changed_keys=self.all_keys(tx))
        return touched or Delta()

    def _store(self, tx: Transaction, state: KeyedState, given: Delta) -> Delta | None:
        """Take the input's rows in, and return the rows of the keys that they touch."""
        assert given.rows
        new, count = tx.materialize(f"{self.name}_new", self._as_stored(given.rows))
        if not (count or given.changed_keys):
            return None
        if self.pruning:
            return self._pruned(tx, state, self.pruning, new)
        touched = self._keys_of(new)
        if given.changed_keys:
            old = state.take_out(
                f"(FROM {given.changed_keys} r({commas(self._input_key) or 'nothing'}))", self._input_key
            )
            touched = f"(FROM {touched} UNION ALL FROM {self._keys_of(old)})"
        state.append(f"FROM {new}")
        return Delta(self.rows_of(tx, touched), changed_keys=touched)

    def _pruned(self, tx: Transaction, state: KeyedState, pruning: Pruning, new: str) -> Delta:
        """Rank only the rows' numbers, and leave a key alone that no new row enters."""
        old, _ = state.look_up(self._keys_of(new))
        both = f"(FROM {old} UNION ALL SELECT *, -1 - rowid FROM {new})"
        ranked = Relation().then(self.inputs[0], self._as_given(both, ROW)).query(pruning.sql)
        best, _ = tx.materialize(f"{self.name}_best", ranked)
        entered, _ = tx.materialize(f"{self.name}_entered", f"FROM {new} WHERE -1 - rowid IN (FROM {best})")
        state.delete(f"rowid IN (SELECT {ROW} FROM {old} ANTI JOIN {best} USING ({ROW}))")
        state.append(f"FROM {entered}")
        stayed, touched = (
            f"(SELECT * EXCLUDE ({ROW}) FROM {old} SEMI JOIN {best} USING ({ROW}))",
            self._keys_of(entered),
        )
        rows = self._given(f"(FROM {entered} UNION ALL FROM {with_keys(stayed, self._key, touched)})")
        return Delta(rows, changed_keys=touched)

    def rows_of(self, tx: Transaction, keys: str) -> Relation:
        """Return the stored rows of some keys."""
        return self._given(self._state(tx).matching(keys))

    def keys_under(self, tx: Transaction, keys: str, parts: int) -> str:
        """Return the stored keys that begin with some of these, which have only so many parts."""
        return keys if parts == len(self.key) else self._keys_of(self._state(tx).matching(keys, self._key[:parts]))

    def all_rows(self, tx: Transaction) -> Relation:
        return self._given(self._state(tx).rows)

    def all_keys(self, tx: Transaction) -> str:
        return self._keys_of(self._state(tx).rows)

    def _keys_of(self, rows: str) -> str:
        return f"(SELECT {commas(self._key)} FROM {rows})" if self.key else "(SELECT 0)"

    def _from_input(self, hidden: Sequence[str]) -> str:
        own = (f"{ident(self.alias)}.{ident(column.name)}" for column in self.columns)
        return f"SELECT {commas(own, hidden)} FROM {self.inputs[0]} AS {ident(self.alias)}"

    def _as_stored(self, rows: Relation) -> str:
        return as_rows_of(
            self._stored, rows.query(self._from_input([sql for sql, _ in (*self.key, *(self.input_key or ()))]))
        )

    def _as_given(self, stored: str, *more: str) -> str:
        named = (
            f"{'NULL' if each.type == datatypes.UNKNOWN else f'c{i}'} AS {ident(each.name)}"
            for i, each in enumerate(self.columns)
        )
        return f"SELECT {commas(named, self._key, more)} FROM {stored}"

    def _given(self, stored: str) -> Relation:
        return Relation().then(self.name, self._as_given(stored))

    def current(self, tx: Transaction, inputs: Sequence[Relation | None], partials: Partials) -> Relation | None:
        """Return all the rows. An input with an upsert key has them all, and any other those that it has yet to give."""
        state, (given,) = self._state(tx), inputs
        if not given:
            return self._given(state.rows)
        rows = self._from_input([f"({sql})::{column.type} AS {column.name}" for sql, column in self.key])
        return given.then(
            self.name, rows if self.is_derived or not state.count else f"{self._as_given(state.rows)} UNION ALL {rows}"
        )

    @property
    def key_text(self) -> str:
        return commas(column.label for _, column in self.key)

    def facts(self) -> list[tuple[str, str]]:
        keys = self.key_text
        if self.pruning:
            kept = f"{self.pruning.keeps} for each {keys}" if keys else self.pruning.keeps
        else:
            kept = "every row of its input" + (", until that is retracted" if self.is_derived else "")
        bound = " (unbounded)" if self.retention is Retention.UNBOUNDED else ""
        again = f"each {keys} that a batch touches" if keys else "all of them after each batch"
        return [
            (
                self.name,
                f"changing; keeps {kept}{bound}"
                + (f", and runs the next step again on {again}" if not self.holds else ""),
            )
        ]

    def statements(self) -> list[tuple[str, str]]:
        return [(f"{self.name}, pruned to", self.pruning.sql)] if self.pruning else []
