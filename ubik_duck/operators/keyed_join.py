"""A join whose result changes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..checkpoint.transaction import Transaction
from .arrange import Arrange
from .base import Delta, Operator, Partials, Relation
from .columns import SIDES
from .screens import Check, Guard


@dataclass(frozen=True, kw_only=True)
class KeyedJoin(Operator):
    """Joins each key again that either side touches. Both are arranged by that key, which is its upsert key."""

    sides: tuple[Arrange, ...]
    sql: str
    text: str  # the join, in words
    advice: str = ""
    reads_tables: bool = False
    guard: Guard | None = None
    guarded_sql: str = ""  # `sql` with the condition of that

    def step(self, tx: Transaction, inputs: Sequence[Delta], partials: Partials) -> Delta:
        touched = [f"FROM {delta.changed_keys}" for delta in inputs if delta.changed_keys]
        if not touched:
            return Delta()
        keys, _ = tx.materialize(f"{self.name}_keys", " UNION ALL ".join(touched))
        return Delta(self.current(tx, [side.rows_of(tx, keys) for side in self.sides], partials), changed_keys=keys)

    def current(self, tx: Transaction, inputs: Sequence[Relation | None], partials: Partials) -> Relation | None:
        both = Relation.merged(filter(None, inputs))
        if not (tx.sieve and self.guard):
            return both.then(self.name, self.sql)

        def failing(check: Check, selected: str) -> list[str]:
            sides = ", ".join(f"{self.inputs[side]} {SIDES[side]}" for side in check.sides)
            return [both.query(f"SELECT {selected} FROM {sides} WHERE {check.fails}")]

        self.guard.screen(tx, self.name, failing, again=True)
        return both.then(self.name, self.guarded_sql)

    def facts(self) -> list[tuple[str, str]]:
        return [(self.name, f"changing; {self.text} needs every row of both sides. {self.advice}".rstrip())]

    def statements(self) -> list[tuple[str, str]]:
        return [(self.name, self.sql)]
