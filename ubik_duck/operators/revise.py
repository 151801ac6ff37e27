"""Where a result begins to change."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..checkpoint.transaction import Transaction
from ..duck.quoting import commas
from .base import Delta, Operator, Partials, Relation
from .columns import scope_names


@dataclass(frozen=True, kw_only=True)
class Revise(Operator):
    """Makes each group that an aggregate gives again a scope, whose earlier rows are retracted."""

    keys: tuple[str, ...]  # the input's columns that tell groups apart

    def step(self, tx: Transaction, inputs: Sequence[Delta], partials: Partials) -> Delta:
        if inputs[0].rows is None:
            return Delta(watermark=inputs[0].watermark)
        groups, count = tx.materialize(f"{self.name}_groups", inputs[0].rows.query())
        if not count:
            return Delta(watermark=inputs[0].watermark)
        scopes = commas(map("{} AS {}".format, self.keys, scope_names(len(self.keys))))
        rows = Relation().then(self.name, f"FROM {groups}")
        return Delta(rows, inputs[0].watermark, retracts=f"(SELECT {scopes or 0} FROM {groups})")

    def current(self, tx: Transaction, inputs: Sequence[Relation | None], partials: Partials) -> Relation | None:
        return inputs[0] and inputs[0].then(self.name, f"FROM {self.inputs[0]}")
