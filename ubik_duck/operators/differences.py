"""Turns an input's upserts into the rows that come and the rows that go."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..checkpoint.transaction import Transaction
from ..duck.quoting import commas
from .arrange import Arrange
from .base import Delta, Partials, Relation, ShardKey
from .state import KeyedState


@dataclass(frozen=True, kw_only=True)
class Differences(Arrange):
    """Stores its input, and gives each step's new rows, with those that they replace as `deletes`.

    Its key is the input's upsert key. An input that only appends may have its rows numbered as the key. Until the step
    is settled, `all_rows` has only the rows that the step leaves alone.
    """

    is_final: bool = False  # what is made of its rows never changes, so each row is given at once, and once
    found_by: int = 0  # the column by which a reader looks rows up

    @property
    def holds(self) -> bool:
        return self.is_asked_whole and not self.is_final

    def shard_keys(self) -> dict[str, ShardKey]:
        return {}

    def _state(self, tx: Transaction) -> KeyedState:
        return KeyedState(tx, self._stored, self._key if self.is_derived else [f"c{self.found_by}"], is_looked_up=True)

    def step(self, tx: Transaction, inputs: Sequence[Delta], partials: Partials) -> Delta:
        (given,), state = inputs, self._state(tx)
        if not given.rows:
            return Delta()
        new, count = tx.materialize(f"{self.name}_new", self._as_stored(given.rows))
        if self.key and not self.is_derived:
            new = f"(SELECT * REPLACE ({state.count} + rowid AS {self._key[0]}) FROM {new})"
        old, before = "", state.count
        if given.changed_keys and before:
            old = state.take_out(f"(FROM {given.changed_keys} r({commas(self._key) or 'nothing'}))")
        if count:
            tx.later(lambda: state.append(f"FROM {new}"))
        if self.holds:
            return Delta()
        return Delta(self._given(new) if count else None, deletes=self._given(old) if state.count < before else None)

    def has_rows(self, tx: Transaction) -> bool:
        return bool(self._state(tx).count)

    def current(self, tx: Transaction, inputs: Sequence[Relation | None], partials: Partials) -> Relation | None:
        if self.is_final:
            return inputs[0] and self._given(f"({self._as_stored(inputs[0])})")
        return super().current(tx, inputs, partials)

    def facts(self) -> list[tuple[str, str]]:
        until = ", until that is retracted" if self.is_derived else ""
        results = "final" if self.is_final else "changing"
        return [(self.name, f"{results}; keeps the columns that are used of each row of its input{until} (unbounded)")]
