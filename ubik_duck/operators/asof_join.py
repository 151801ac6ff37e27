"""ASOF JOIN by event time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..checkpoint.clock import NO_TIME
from ..checkpoint.transaction import Cause, Transaction
from ..duck.quoting import commas
from . import settled
from .base import Delta, Partials, Relation, latest
from .columns import LEFT, ORDER, RIGHT, SIDES, TIME
from .join import StoredJoin
from .state import KeyedState

_L, _R = SIDES


@dataclass(frozen=True)
class Versions:
    """How the right side's rows follow one another, as SQL over that side."""

    keys: tuple[str, ...]
    time: str

    def first_arrivals(self, rows: str) -> str:
        """Return the first arrival of the rows that tie, of which DuckDB would take any."""
        ties = f"PARTITION BY {commas(self.keys, [self.time])} ORDER BY {_R}.{ORDER}"
        return f"(SELECT {_R}.* FROM {rows} QUALIFY row_number() OVER ({ties}) = 1)"

    def latest(self, rows: str) -> str:
        by_key = f"PARTITION BY {commas(self.keys)}" if self.keys else ""
        return f"FROM {rows} QUALIFY row_number() OVER ({by_key} ORDER BY {self.time} DESC, {_R}.{ORDER}) = 1"


@dataclass(frozen=True, kw_only=True)
class AsOfJoin(StoredJoin):
    """Joins each left row once the right side's watermark has passed it.

    Of the right rows that no left row can come before any more, only each key's latest is needed.
    """

    versions: Versions
    same_keys: str  # the condition, without its times

    @property
    def waits(self) -> bool:
        return True

    @property
    def _keyword(self) -> str:
        return f"ASOF {self.kind} JOIN"

    def step(self, tx: Transaction, inputs: Sequence[Delta], partials: Partials) -> Delta:
        before, watermarks = self.watermarks(tx), self.watermarks(tx, inputs)
        new = [self._arrived(tx, side, delta.rows)[0] for side, delta in enumerate(inputs)]
        least = min(watermarks)
        if tx.cause is Cause.FLUSH:
            tx.later(lambda: self._prune(tx, least))
        if not any(new) and watermarks == before:
            return Delta()
        is_ready = f"coalesce({TIME} < {watermarks[RIGHT]}, true)"
        tx.later(lambda: self._store(tx, new, is_ready, least))
        ready = self._ready(tx, new, is_ready)
        needed = f"SELECT max({TIME}) + 1 FROM {ready}" if ready else "SELECT NULL"
        settled.note(tx, self._tables[RIGHT].name, before[RIGHT], watermarks[RIGHT], needed)
        return Delta(self._joined(tx, new, ready), None if least == NO_TIME else least)

    def current(self, tx: Transaction, inputs: Sequence[Relation | None], partials: Partials) -> Relation | None:
        new = [self._arrived(tx, side, rows)[0] for side, rows in enumerate(inputs)]
        return self._joined(tx, new, self._ready(tx, new, "true"))

    def _all(self, tx: Transaction, side: int, new: Sequence[str | None]) -> str:
        stored = tx.table(self._tables[side].name)
        return f"(FROM {stored} UNION ALL FROM {new[side]})" if new[side] else stored

    def _ready(self, tx: Transaction, new: Sequence[str | None], is_ready: str) -> str | None:
        """Return a temporary table of the left rows to join, if there are any."""
        ready, count = tx.materialize(f"{self.name}_ready", f"FROM {self._all(tx, LEFT, new)} WHERE {is_ready}")
        return ready if count else None

    def _joined(self, tx: Transaction, new: Sequence[str | None], ready: str | None) -> Relation | None:
        if not ready:
            return None
        right = self._all(tx, RIGHT, new)
        versions = self.versions.first_arrivals(f"{right} {_R} SEMI JOIN {ready} {_L} ON {self.same_keys}")
        sql = f"SELECT {self.selected} FROM {ready} {_L} {self._keyword} {versions} {_R} ON {self.condition}"
        return Relation().then(self.name, sql)

    def _store(self, tx: Transaction, new: Sequence[str | None], is_ready: str, watermark: int) -> None:
        left, right = (KeyedState(tx, table) for table in self._tables)
        left.delete(is_ready)
        if new[LEFT]:
            left.append(f"FROM {new[LEFT]} WHERE NOT {is_ready}")
        if new[RIGHT]:
            right.append(f"FROM {new[RIGHT]}")
        if right.count > 2 * tx.cursor(self.name).get("pruned to", 0):
            self._prune(tx, watermark)

    def _prune(self, tx: Transaction, watermark: int) -> None:
        """Drop the right rows that no left row can match. It reads every key, so it waits for the table to double."""
        right, cursor = KeyedState(tx, self._tables[RIGHT]), tx.cursor(self.name)
        if watermark > cursor.get("pruned at", NO_TIME):
            latest_old = f"SELECT max({TIME}) + 1 FROM {right.rows} WHERE {TIME} < {watermark}"
            settled.note(tx, self._tables[LEFT].name, NO_TIME, watermark, latest_old)
            old = self.versions.latest(f"{right.rows} {_R} WHERE {TIME} < {watermark}")
            right.replace(f"({old}) UNION ALL FROM {right.rows} WHERE {TIME} >= {watermark}")
            cursor["pruned to"], cursor["pruned at"] = right.count, watermark

    def rewind(self, tx: Transaction, wanted: int | None) -> Sequence[int | None]:
        tx.cursor(self.name).pop("pruned at", None)
        tx.cursor(self._tables[LEFT].name).setdefault("settled", NO_TIME)
        return super().rewind(tx, wanted)

    def closing_times(self, tx: Transaction, wanted: int | None) -> Sequence[int | None]:
        last = tx.value(f"SELECT max({TIME}) + 1 FROM {tx.table(self._tables[LEFT].name)}")
        return [latest(last, wanted)] * 2

    def facts(self) -> list[tuple[str, str]]:
        kept = "each row until the other side's watermark passes it, and one old right row"
        if self.versions.keys:
            kept += " for each key (unbounded: it grows with the keys)"
        return [(self.name, f"final; {self.text}, by {self.times}, keeps {kept}")]
