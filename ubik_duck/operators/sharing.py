"""The operators that only a script has."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..checkpoint.transaction import Transaction
from .base import Delta, Operator, Partials, PartialSql, Relation, Retention
from .differences import Differences


@dataclass(frozen=True, kw_only=True)
class Share(Operator):
    """Computes its input's rows once, for the several results that are made of them."""

    def partial(self) -> PartialSql:
        return PartialSql(f"FROM {self.inputs[0]}", is_shared=True)

    def step(self, tx: Transaction, inputs: Sequence[Delta], partials: Partials) -> Delta:
        return replace(inputs[0], rows=self.current(tx, [inputs[0].rows], partials))

    def current(self, tx: Transaction, inputs: Sequence[Relation | None], partials: Partials) -> Relation | None:
        return inputs[0] and Relation().then(
            self.name, f"FROM {tx.materialize(f'{self.name}_rows', inputs[0].query())[0]}"
        )


@dataclass(frozen=True, kw_only=True)
class Table(Differences):
    """Keeps a table of a script up to date. Its rows are the final ones, and `current` adds those that are open."""

    retention: Retention = Retention.UNBOUNDED

    @property
    def holds(self) -> bool:
        return True

    def facts(self) -> list[tuple[str, str]]:
        return [
            (self.name, f"{'changing' if self.is_derived else 'final'}; keeps the rows of {self.place} (unbounded)")
        ]


@dataclass(frozen=True, kw_only=True)
class Stored(Operator):
    """Gives a query's rows in each step. It stands in for the steps before a table, to fill new ones from that."""

    sql: str

    def step(self, tx: Transaction, inputs: Sequence[Delta], partials: Partials) -> Delta:
        return Delta(Relation().then(self.name, self.sql))
