"""UNION ALL. Its inputs have the same columns, of the same types."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..checkpoint.clock import NO_TIME
from ..checkpoint.transaction import Transaction
from .base import Delta, Operator, Partials, PartialSql, Relation


@dataclass(frozen=True, kw_only=True)
class Union(Operator):
    """UNION ALL of inputs that only append. If all their rows are on the workers, they stay there for the next step."""

    def partial(self) -> PartialSql:
        return PartialSql(" UNION ALL ".join(f"FROM {name}" for name in self.inputs))

    def step(self, tx: Transaction, inputs: Sequence[Delta], partials: Partials) -> Delta:
        least = min(self.watermarks(tx, inputs))
        return Delta(self.current(tx, [each.rows for each in inputs], partials), None if least == NO_TIME else least)

    def current(self, tx: Transaction, inputs: Sequence[Relation | None], partials: Partials) -> Relation | None:
        return _all_of(self.name, inputs, (f"FROM {name}" for name in self.inputs))

    def rewind(self, tx: Transaction, wanted: int | None) -> Sequence[int | None]:
        return self.set_watermarks(tx, [wanted] * len(self.inputs))


@dataclass(frozen=True, kw_only=True)
class KeyedUnion(Operator):
    """UNION ALL of inputs that have upsert keys. Its own is an input's number, and then the keys of all, side by side."""

    columns: str
    keys: tuple[str, ...]  # for each input, a SELECT list that turns its key into that

    def selects(self) -> dict[str, str]:
        return {
            name: f"SELECT {self.columns}, {key} FROM {name}" for name, key in zip(self.inputs, self.keys, strict=True)
        }

    def step(self, tx: Transaction, inputs: Sequence[Delta], partials: Partials) -> Delta:
        given = zip(self.keys, inputs, strict=True)
        if not (changed := [f"SELECT {key} FROM {delta.changed_keys}" for key, delta in given if delta.changed_keys]):
            return Delta()
        rows = self.current(tx, [each.rows for each in inputs], partials)
        return Delta(rows, changed_keys=f"({' UNION ALL '.join(changed)})")

    def current(self, tx: Transaction, inputs: Sequence[Relation | None], partials: Partials) -> Relation | None:
        return _all_of(self.name, inputs, self.selects().values())


def _all_of(name: str, inputs: Sequence[Relation | None], selects: Iterable[str]) -> Relation | None:
    """Return the union of a SELECT for each input that has rows."""
    sql = " UNION ALL ".join(select for rows, select in zip(inputs, selects, strict=True) if rows)
    return Relation.merged(filter(None, inputs)).then(name, sql) if sql else None
