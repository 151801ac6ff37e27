"""The operators that have no input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..checkpoint.clock import NO_TIME
from ..checkpoint.transaction import Transaction
from .base import Delta, Operator, Partials, Relation
from .columns import FUTURE


@dataclass(frozen=True, kw_only=True)
class Scan(Operator):
    """A stream. Workers have its rows, with POSITION, TIME and WATERMARK, and the driver gets only its watermark."""

    stream: str

    def step(self, tx: Transaction, inputs: Sequence[Delta], partials: Partials) -> Delta:
        closed = tx.watermark(self.stream)
        return Delta(watermark=None if closed == NO_TIME else closed)


@dataclass(frozen=True, kw_only=True)
class Once(Operator):
    """A query over tables alone. It gives all its rows in the first step, and so holds no watermark back."""

    sql: str

    def step(self, tx: Transaction, inputs: Sequence[Delta], partials: Partials) -> Delta:
        rows = self.current(tx, [], partials)
        tx.cursor(self.name)["given"] = 1
        return Delta(rows, FUTURE)

    def current(self, tx: Transaction, inputs: Sequence[Relation | None], partials: Partials) -> Relation | None:
        return None if tx.cursor(self.name).get("given") else Relation().then(self.name, self.sql)

    def statements(self) -> list[tuple[str, str]]:
        return [(self.name, self.sql)]
