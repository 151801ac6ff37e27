"""LIMIT and OFFSET over results as they come."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..checkpoint.progress import Cursors
from ..checkpoint.transaction import Transaction
from .base import Delta, Operator, Partials, Relation


@dataclass(frozen=True, kw_only=True)
class Limit(Operator):
    """Passes on the rows within LIMIT and OFFSET. Its cursor counts those that have reached it."""

    limit: int | None
    offset: int

    def is_reached(self, cursors: Cursors) -> bool:
        return self.limit is not None and max(0, cursors.get(self.name, {}).get("seen", 0) - self.offset) >= self.limit

    def step(self, tx: Transaction, inputs: Sequence[Delta], partials: Partials) -> Delta:
        if inputs[0].rows is None:
            return Delta()
        table, count = tx.materialize(f"{self.name}_input", inputs[0].rows.query())
        rows = self.current(tx, [Relation().then(self.inputs[0], f"FROM {table}")], partials)
        cursor = tx.cursor(self.name)
        cursor["seen"] = cursor.get("seen", 0) + count
        return Delta(rows)

    def current(self, tx: Transaction, inputs: Sequence[Relation | None], partials: Partials) -> Relation | None:
        seen = tx.cursor(self.name).get("seen", 0)
        left = "ALL" if self.limit is None else max(0, self.limit - max(0, seen - self.offset))
        return inputs[0] and inputs[0].then(
            self.name, f"FROM {self.inputs[0]} LIMIT {left} OFFSET {max(0, self.offset - seen)}"
        )
