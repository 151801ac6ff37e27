"""A join of two inputs that only append."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..checkpoint.clock import NO_TIME
from ..checkpoint.manifest import StateColumn, StateTable
from ..checkpoint.transaction import Transaction
from ..duck.quoting import commas
from . import settled
from .base import Delta, Operator, Partials, Relation, ShardKey, latest
from .columns import LEFT, RIGHT, SIDES, TIME, UNTIL
from .meeting import Meeting, Rows
from .screens import Check, Guard
from .state import KeyedState

HOW_TO_BOUND = "To free rows, bound each side's time by the other's: b.ts BETWEEN a.ts AND a.ts + INTERVAL 1 HOUR"
_MATCHED = StateColumn("__matched", "BOOLEAN")
_TRACKED = {"INNER": (), "RIGHT": (RIGHT,), "FULL": (LEFT, RIGHT)}  # LEFT, SEMI and ANTI track the left side


@dataclass(frozen=True, kw_only=True)
class StoredJoin(Operator):
    """A join that has a table for each side. Its SQL knows the sides as `SIDES`."""

    kind: str  # INNER, LEFT, RIGHT, FULL, SEMI or ANTI
    condition: str
    selected: str
    columns: tuple[tuple[StateColumn, ...], tuple[StateColumn, ...]]  # of each input
    text: str  # the join, in words
    times: str = ""  # and what each side goes by
    equalities: tuple[tuple[str, str], ...] = ()  # the left and the right of each, in one type

    @property
    def _keyword(self) -> str:
        return f"{self.kind} JOIN"

    def tables(self) -> list[StateTable]:
        return self._tables

    @functools.cached_property
    def _tables(self) -> list[StateTable]:
        return [
            StateTable(f"{self.name}_{word}", self.name, (word,), self._stored(side))
            for side, word in enumerate(("left", "right"))
        ]

    def _stored(self, side: int) -> tuple[StateColumn, ...]:
        return self.columns[side]

    def shard_keys(self) -> dict[str, ShardKey]:
        if not self.equalities:
            return {}
        keys: dict[str, ShardKey] = {}
        for side in (LEFT, RIGHT):
            key = ShardKey(tuple(pair[side] for pair in self.equalities), SIDES[side])
            keys |= {self.inputs[side]: key, self._tables[side].name: key}
        return keys

    def nulls(self, side: int) -> str:
        """Return the row that stands in for a missing one."""
        return f"(SELECT {commas(f'NULL::{column.type} AS {column.name}' for column in self.columns[side])})"

    def _arrived(self, tx: Transaction, side: int, rows: Relation | None) -> tuple[str | None, int]:
        """Return a temporary table of a side's new rows, if it has any, and their number."""
        if rows is None:
            return None, 0
        typed = commas(f"{column.name}::{column.type} AS {column.name}" for column in self.columns[side])
        name = f"{self._tables[side].name}_new"
        table, count = tx.materialize(name, rows.query(f"SELECT {typed} FROM {self.inputs[side]}"))
        return table if count else None, count

    def rewind(self, tx: Transaction, wanted: int | None) -> Sequence[int | None]:
        # Each side's settled watermark is noted in the cursor of that side's table.
        noted = zip(self._tables, self.watermarks(tx), strict=True)
        return self.set_watermarks(tx, [latest(settled.recall(tx, table.name, time), wanted) for table, time in noted])

    def statements(self) -> list[tuple[str, str]]:
        left, right = (f"{table.name} {alias}" for table, alias in zip(self._tables, SIDES, strict=True))
        return [(self.name, f"SELECT {self.selected} FROM {left} {self._keyword} {right} ON {self.condition}")]


@dataclass(frozen=True, kw_only=True)
class Join(StoredJoin):
    """Gives a pair as soon as both its rows have come. With no time bound it is inner, and keeps every row.

    With one, a row has its TIME, and UNTIL, the last time on the other side that can match it. Once that side's watermark
    has passed this, the row is freed, and given alone if the kind asks for that.
    """

    is_bounded: bool
    guard: Guard | None = None

    @property
    def waits(self) -> bool:
        return self.kind not in ("INNER", "SEMI")

    @property
    def _tracked(self) -> tuple[int, ...]:
        """The sides of which it must know whether a row has a match."""
        return _TRACKED.get(self.kind, (LEFT,))

    @property
    def _gives_pairs(self) -> bool:
        """Whether it gives pairs. If not, a left row is done with at its first match."""
        return self.kind not in ("SEMI", "ANTI")

    def _has_flag(self, side: int) -> bool:
        return self._gives_pairs and side in self._tracked

    def _stored(self, side: int) -> tuple[StateColumn, ...]:
        return (*self.columns[side], _MATCHED) if self._has_flag(side) else self.columns[side]

    def step(self, tx: Transaction, inputs: Sequence[Delta], partials: Partials) -> Delta:
        before, watermarks = self.watermarks(tx), self.watermarks(tx, inputs)
        if not any(delta.rows for delta in inputs) and (watermarks == before or not self.is_bounded):
            return Delta()
        sides = [self._rows(tx, side, delta.rows, tx.table) for side, delta in enumerate(inputs)]
        is_over = [f"{UNTIL} < {watermark}" if self.is_bounded else "false" for watermark in reversed(watermarks)]
        meeting = self._meeting(tx, sides, again=False)
        meeting = meeting.in_buckets(tx) if self.is_bounded else meeting
        matched = {side: self._matched(tx, side, meeting) for side in self._tracked}
        for side, rows in enumerate(sides):
            if self.is_bounded:
                needed = f"SELECT max({UNTIL}) + 1 FROM {rows.all} WHERE {is_over[side]}" if rows.all else "SELECT NULL"
                settled.note(tx, self._tables[1 - side].name, before[1 - side], watermarks[1 - side], needed)
            tx.later(functools.partial(self._store, tx, side, rows, is_over[side], matched.get(side)))
        given = self._given(sides, meeting, is_over, matched)
        return Delta(given, self._own_watermark(tx, sides, is_over, watermarks))

    def current(self, tx: Transaction, inputs: Sequence[Relation | None], partials: Partials) -> Relation | None:
        def copied(table: str) -> str:  # a reader may have a view in its place, which has no rowid
            return tx.materialize(f"{table}_copy", f"FROM {tx.table(table)}")[0]

        sides = [self._rows(tx, side, rows, copied) for side, rows in enumerate(inputs)]
        meeting = self._meeting(tx, sides, again=True)
        matched = {side: self._matched(tx, side, meeting) for side in self._tracked}
        return self._given(sides, meeting, ["true", "true"], matched)

    def _meeting(self, tx: Transaction, sides: Sequence[Rows], *, again: bool) -> Meeting:
        if not (tx.sieve and self.guard):
            return Meeting(sides, self.condition)

        def failing(check: Check, selected: str) -> list[str]:
            if len(check.sides) > 1:
                return [f"SELECT {selected} {pairs}" for pairs in Meeting(sides, check.fails).clauses(LEFT, "INNER")]
            # A key is first cast when the other side has a row, which may be long after its own has been stored.
            rows = sides[check.sides[0]].all
            return [f"SELECT {selected} FROM {rows} {SIDES[check.sides[0]]} WHERE {check.fails}"] if rows else []

        self.guard.screen(tx, self.name, failing, again=again)
        return Meeting(sides, self.guard.condition)

    def _rows(self, tx: Transaction, side: int, given: Relation | None, place: Callable[[str], str]) -> Rows:
        table, (new, count) = self._tables[side].name, self._arrived(tx, side, given)
        names = commas(column.name for column in self.columns[side])
        had_match = _MATCHED.name if self._has_flag(side) else "false"
        stored = f"(SELECT {names}, {had_match} AS __matched, rowid AS __row FROM {place(table)})"
        return Rows(
            stored if tx.count(table) else None,
            new and f"(SELECT {names}, false AS __matched, -1 - rowid AS __row FROM {new})",
            count,
        )

    def _matched(self, tx: Transaction, side: int, meeting: Meeting) -> str:
        """Return SQL for whether a row of that side finds a match in this step."""
        found = [f"SELECT {SIDES[side]}.__row {clause}" for clause in meeting.clauses(side, "SEMI")]
        if not found:
            return "false"
        table, count = tx.materialize(f"{self._tables[side].name}_matched", " UNION ALL ".join(found))
        return f"__row IN (FROM {table})" if count else "false"

    def _given(
        self, sides: Sequence[Rows], meeting: Meeting, is_over: Sequence[str], matched: dict[int, str]
    ) -> Relation | None:
        given = meeting.clauses(LEFT, "INNER") if self._gives_pairs else []
        for side, is_matched in matched.items():
            is_given = is_matched if self.kind == "SEMI" else f"{is_over[side]} AND NOT __matched AND NOT {is_matched}"
            if rows := sides[side].all:
                given.append(
                    f"FROM (FROM {rows} WHERE {is_given}) {SIDES[side]}, {self.nulls(1 - side)} {SIDES[1 - side]}"
                )
        sql = " UNION ALL ".join(f"SELECT {self.selected} {rows}" for rows in given)
        return Relation().then(self.name, sql) if sql else None

    def _own_watermark(
        self, tx: Transaction, sides: Sequence[Rows], is_over: Sequence[str], watermarks: Sequence[int]
    ) -> int | None:
        """Return the least time of a later result, which is made of rows that are kept or have yet to come."""
        shown = (LEFT, RIGHT) if self._gives_pairs else (LEFT,)
        least = min(watermarks[side] for side in shown)
        if not self.is_bounded or least == NO_TIME:
            return None
        kept = (
            f"(SELECT min({TIME}) FROM {sides[side].all} WHERE NOT {is_over[side]})"
            for side in shown
            if sides[side].all
        )
        return int(tx.value(f"SELECT least({commas([str(least)], kept)})"))

    def _store(self, tx: Transaction, side: int, rows: Rows, is_over: str, is_matched: str | None) -> None:
        state, is_done, flag = KeyedState(tx, self._tables[side]), is_over, []
        if self._has_flag(side):
            flag = [str(is_matched)]
            if rows.stored and is_matched != "false":
                found = f"SELECT __row FROM {rows.stored} WHERE {is_matched} AND NOT __matched AND NOT {is_over}"
                tx.update(state.table.name, "__matched = true", f"rowid IN ({found})")
        elif is_matched:
            is_done = f"({is_over} OR {is_matched})"
        if rows.stored and self.is_bounded:
            state.delete(f"rowid IN (SELECT __row FROM {rows.stored} WHERE {is_done})")
        if rows.new:
            names = commas((column.name for column in self.columns[side]), flag)
            state.append(f"SELECT {names} FROM {rows.new} WHERE NOT {is_done}")

    def closing_times(self, tx: Transaction, wanted: int | None) -> Sequence[int | None]:
        if not self.is_bounded:
            return None, None
        lasts = (f"SELECT max({UNTIL}) + 1 FROM {tx.table(table.name)}" for table in reversed(self._tables))
        return [latest(tx.value(last), wanted) for last in lasts]

    def facts(self) -> list[tuple[str, str]]:
        bounded = f", by {self.times}, keeps each row until the other side's watermark passes its bound"
        unbounded = f" keeps every row of both sides (unbounded). {HOW_TO_BOUND}"
        return [(self.name, f"final; {self.text}{bounded if self.is_bounded else unbounded}")]
