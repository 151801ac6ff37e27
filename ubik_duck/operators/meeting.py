"""Which rows of a join's two sides are compared in one step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..checkpoint.transaction import Transaction
from ..duck.quoting import literal
from .columns import LEFT, RIGHT, SIDES, TIME, UNTIL
from .windows import FAR

_MANY_PAIRS = 25_000_000
_BANDS_IN_BUCKET = 4  # a row whose band crosses into the next is in both


@dataclass(frozen=True)
class Rows:
    """One side's rows in one step. Each has a number, __row, which is below zero if it is new."""

    stored: str | None
    new: str | None
    count: int  # of the new ones

    @property
    def all(self) -> str | None:
        both = f"(FROM {self.stored} UNION ALL FROM {self.new})"
        return both if self.stored and self.new else self.stored or self.new

    def with_bucket(self, bucket: str) -> Rows:
        stored, new = (rows and f"(SELECT *, {bucket} AS __bucket FROM {rows})" for rows in (self.stored, self.new))
        return Rows(stored, new, self.count)


@dataclass(frozen=True)
class Meeting:
    """The two sides, as they are compared in one step."""

    sides: Sequence[Rows]
    condition: str

    def clauses(self, side: int, kind: str) -> list[str]:
        """Return FROM clauses that cover each pair with a new row in it, once."""
        own, other = self.sides[side], self.sides[1 - side]
        return [
            f"FROM {rows} {SIDES[side]} {kind} JOIN {others} {SIDES[1 - side]} ON {self.condition}"
            for rows, others in ((own.new, other.all), (own.stored, other.new))
            if rows and others
        ]

    def in_buckets(self, tx: Transaction) -> Meeting:
        """Return the same with a key's rows meeting only those near in time, if the batch spans many bands."""
        left, right = self.sides
        if left.count * right.count < _MANY_PAIRS:
            return self
        reaches = [tx.value(f"SELECT coalesce(max({UNTIL} - {TIME}), 0) FROM {rows.all}") for rows in self.sides]
        size = _BANDS_IN_BUCKET * max(sum(reaches), 1)
        if min(reaches) < -FAR or (tx.value(f"SELECT max({TIME}) - min({TIME}) FROM {left.new}") or 0) < 2 * size:
            return self
        smaller = LEFT if left.count < right.count else RIGHT
        reached = f"unnest(range(({TIME} - {literal(reaches[1 - smaller])}) // {size}, {UNTIL} // {size} + 1))"
        sides = [
            rows.with_bucket(reached if side == smaller else f"{TIME} // {size}")
            for side, rows in enumerate(self.sides)
        ]
        return Meeting(sides, f"{self.condition} AND {SIDES[LEFT]}.__bucket = {SIDES[RIGHT]}.__bucket")
