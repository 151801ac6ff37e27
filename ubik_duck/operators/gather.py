"""Brings rows from the workers to the driver."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..checkpoint.transaction import Transaction
from ..duck.quoting import commas, ident
from .base import Delta, Operator, Partials, PartialSql, Relation
from .columns import POSITION


@dataclass(frozen=True, kw_only=True)
class Gather(Operator):
    """In arrival order, and without their hidden columns."""

    sorts: bool  # whether a join or a subquery may have disturbed that order

    def partial(self) -> PartialSql:
        order = f" ORDER BY {POSITION}, row_number() OVER ()" if self.sorts else ""
        return PartialSql(
            states={self.name: f"SELECT {commas(map(ident, self.shape.columns))} FROM {self.inputs[0]}{order}"}
        )

    def step(self, tx: Transaction, inputs: Sequence[Delta], partials: Partials) -> Delta:
        return Delta(Relation().then(self.name, f"FROM {partials[self.name]}") if partials else None)
