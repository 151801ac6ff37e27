"""A filter whose condition reads the clock."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..checkpoint.transaction import Transaction
from .arrange import Arrange
from .base import Delta, Partials, Relation
from .columns import at_time


@dataclass(frozen=True, kw_only=True)
class Aging(Arrange):
    """Keeps its input by the values that a condition compares, and gives the rows that pass it at the commit's time.

    A key is touched when its rows change, and when the time does what it passes. The cursor has the last `time`.
    """

    condition: str  # over the key
    expiry: str  # likewise whether a row can never pass again; empty if any may
    text: str  # the condition, for people

    @property
    def reads_clock(self) -> bool:
        return True

    def is_moved_by(self, tx: Transaction, time: int) -> bool:
        return bool(tx.value(f"SELECT EXISTS {self._turning(tx, time)}"))

    def _turning(self, tx: Transaction, time: int) -> str:
        """Return the stored keys that pass either at a time or at that of the last step, but not at both."""
        before, now = (at_time(self.condition, each) for each in (tx.cursor(self.name).get("time", time), time))
        return self._keys_of(f"{self._state(tx).rows} WHERE coalesce({before}, false) <> coalesce({now}, false)")

    def step(self, tx: Transaction, inputs: Sequence[Delta], partials: Partials) -> Delta:
        turned, count = tx.materialize(f"{self.name}_turned", f"FROM {self._turning(tx, tx.time)}")
        tx.cursor(self.name)["time"] = tx.time
        touched = super().step(tx, inputs, partials).changed_keys
        if self.expiry:
            tx.later(lambda: self._state(tx).delete(at_time(self.expiry, tx.time)))
        if self.holds or not (touched or count):
            return Delta()
        keys, _ = tx.materialize(
            f"{self.name}_keys", f"FROM {turned}" + (f" UNION ALL FROM {touched}" if touched else "")
        )
        return Delta(self._passing(tx, self.rows_of(tx, keys)), changed_keys=keys)

    def current(self, tx: Transaction, inputs: Sequence[Relation | None], partials: Partials) -> Relation | None:
        rows = super().current(tx, inputs, partials)
        return rows and self._passing(tx, rows)

    def _passing(self, tx: Transaction, rows: Relation) -> Relation:
        return Relation().then(self.name, rows.query(f"FROM {rows.name} WHERE {at_time(self.condition, tx.time)}"))

    def facts(self) -> list[tuple[str, str]]:
        kept = "each row until it can no longer pass" if self.expiry else "every row (unbounded)"
        return [(self.name, f"changing; tests {self.text} again as time passes, and keeps {kept}")]
