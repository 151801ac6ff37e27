"""Runs a query again over arranged inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..checkpoint.transaction import Cause, Transaction
from .arrange import Arrange
from .base import Delta, Operator, Partials, Relation
from .columns import NOW, SIDES, at_time
from .screens import Check, Guard


@dataclass(frozen=True, kw_only=True)
class Recompute(Operator):
    """Any query, such as a join whose result changes, for each key that a step touches. That is its upsert key.

    The inputs that have a key all have the same, but one may add its own row to that, so that a change to a row runs only
    that row again. An input with no key is read whole, and a change to it touches every key.
    """

    sides: tuple[Arrange, ...]
    sql: str
    text: str  # what it runs, in words
    advice: str = ""
    reads_tables: bool = False
    guard: Guard | None = None  # for a join of two
    guarded_sql: str = ""  # `sql` with the condition of that
    is_asked_whole: bool = False

    @property
    def reads_clock(self) -> bool:
        return NOW in self.sql

    def is_moved_by(self, tx: Transaction, time: int) -> bool:
        return self.reads_clock

    def step(self, tx: Transaction, inputs: Sequence[Delta], partials: Partials) -> Delta:
        touched = [
            (side, delta.changed_keys) for side, delta in zip(self.sides, inputs, strict=True) if delta.changed_keys
        ]
        is_full = any(not side.key for side, _ in touched) or self._has_time_moved(tx)
        if self.is_asked_whole or not (touched or is_full):
            return Delta()
        keyed, keys = [side for side in self.sides if side.key], "(SELECT 0)"
        if keyed:
            lead = max(keyed, key=lambda side: len(side.key))
            wanted = [lead.keys_under(tx, keys, len(side.key)) for side, keys in touched if side.key]
            wanted += [side.all_keys(tx) for side in keyed if is_full and len(side.key) == len(lead.key)]
            keys, _ = tx.materialize(f"{self.name}_keys", " UNION ALL ".join(f"FROM {each}" for each in wanted))
        rows = [side.rows_of(tx, keys) if side.key and not is_full else side.all_rows(tx) for side in self.sides]
        return Delta(self.current(tx, rows, partials), changed_keys=keys)

    def _has_time_moved(self, tx: Transaction) -> bool:
        if not self.reads_clock:
            return False
        before, tx.cursor(self.name)["time"] = tx.cursor(self.name).get("time"), tx.time
        return before != tx.time or tx.cause is Cause.RESTATE

    def current(self, tx: Transaction, inputs: Sequence[Relation | None], partials: Partials) -> Relation | None:
        both = Relation.merged(filter(None, inputs))
        if not (tx.sieve and self.guard):
            return both.then(self.name, at_time(self.sql, tx.time))

        def failing(check: Check, selected: str) -> list[str]:
            sides = ", ".join(f"{self.inputs[side]} {SIDES[side]}" for side in check.sides)
            return [both.query(f"SELECT {selected} FROM {sides} WHERE {check.fails}")]

        self.guard.screen(tx, self.name, failing, again=True)
        return both.then(self.name, self.guarded_sql)

    @property
    def full_runs(self) -> str:
        """In words, when it runs over all the rows, if it ever does."""
        if self.reads_clock:
            return "whenever the time moves"
        whole = [side.name for side in self.sides if not side.key]
        return f"whenever {' or '.join(whole)} changes" if whole else ""

    def facts(self) -> list[tuple[str, str]]:
        key = max(self.sides, key=lambda side: len(side.key)).key_text if self.sides else ""
        again = [f"for each {key} that a batch touches"] * bool(key) + [f"in full {self.full_runs}"] * bool(
            self.full_runs
        )
        when = f"runs again {', and '.join(again)}"
        if self.is_asked_whole:
            when = f"runs at the end of the source. Under emit='changes' it {when}"
        return [(self.name, f"changing; {self.text} needs every row of its inputs, and {when}. {self.advice}".rstrip())]

    def statements(self) -> list[tuple[str, str]]:
        return [(self.name, self.sql)]
