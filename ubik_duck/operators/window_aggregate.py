"""GROUP BY with TUMBLE, HOP or CUMULATE."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..checkpoint.clock import NO_TIME
from ..checkpoint.transaction import Transaction
from ..duck.spool import LONG_LIST
from . import settled
from .aggregate import GroupAggregate, Trigger
from .base import Delta, Partials, PartialSql, Relation, latest
from .columns import FUTURE, WATERMARK
from .timeliness import Timeliness, span
from .windows import Window


@dataclass(frozen=True, kw_only=True)
class WindowAggregate(GroupAggregate):
    """A GROUP BY with a window. Its cursor has the first that is not `released`. The event time of its results is their window's start."""

    window: Window
    is_labelled: bool = False  # FROM has already given a row for each window, whose number is in WINDOW
    rejects: bool = True  # false over another aggregate's results, which are never late

    @property
    def windowed_by(self) -> Window | None:
        return self.window

    @property
    def waits(self) -> bool:
        return self.is_final and self.trigger is Trigger.ON_CLOSE

    def _in_panes(self) -> str:
        first, last = span(self.window, is_labelled=self.is_labelled)
        counts = self._timeliness.is_timely if self.rejects or first != last else "true"
        if first != last:
            first = f"greatest({first}, {self.window.first(WATERMARK)})"
        return f"(SELECT *, ({first})::BIGINT AS __w0, ({last})::BIGINT AS __w1 FROM {self.inputs[0]} WHERE {counts})"

    @property
    def _timeliness(self) -> Timeliness:
        return Timeliness.for_window(self.window, is_labelled=self.is_labelled)

    def partial(self) -> PartialSql:
        return replace(super().partial(), left_out=self._timeliness.left_out(self.inputs[0]) if self.rejects else None)

    def _merge_and_emit(self, tx: Transaction, given: Delta, partials: Partials) -> Delta:
        self._count_batch(tx, given)
        tables, cursor = self._state(tx, partials), tx.cursor(self.name)
        rows = self._changed(tx, tables) if self.trigger is Trigger.ON_CHANGE else None
        until = self._closes_before(tx, given.watermark)
        if until is None:
            tx.later(lambda: self._store(tx, partials))
            return Delta(rows)
        if self.trigger is Trigger.ON_CLOSE and self._may_emit(tx, tables[0], until):
            rows = Relation().then(self.name, self.finish_sql(self._each_window(tables, cursor.get("released"), until)))
        last_closed = f"SELECT max(least(__w1, {until - 1})) AS number FROM {tables[0]} WHERE __w0 < {until}"
        self._release(tx, until, needed=f"SELECT {self.window.end('number')} FROM ({last_closed})")
        tx.later(lambda: self._store(tx, partials, expired=f"__w1 < {until}"))
        return Delta(rows, self.window.start_of(until))

    def _release(self, tx: Transaction, until: int, needed: str) -> None:
        """Move `released` to `until`, and note for a rewind how much of that move closed windows that had rows.

        `needed` is a query for the watermark that closes the last of those. A move of one step is not worth it.
        """
        one_step = self.window.step if self.window.ruler.unit == "micros" else 0  # days and months vary in length
        settled.note(tx, self.name, self._released_watermark(tx), self._watermark_for(until), needed, near=one_step)
        tx.cursor(self.name)["released"] = until

    def _released_watermark(self, tx: Transaction) -> int:
        released = tx.cursor(self.name).get("released")
        return NO_TIME if released is None else self._watermark_for(released)

    def _watermark_for(self, first_open: int) -> int:
        """Return the least watermark that closes all the windows before this one: the inverse of `_first_open`."""
        return self.window.end_of(first_open - 1)

    def _may_emit(self, tx: Transaction, panes: str, until: int) -> bool:
        """Return whether a window may close. With stored panes one nearly always does, and asking would cost too much."""
        return bool(tx.count(self.tables()[0].name) or tx.value(f"SELECT EXISTS (FROM {panes} WHERE __w0 < {until})"))

    def _closes_before(self, tx: Transaction, watermark: int | None) -> int | None:
        """Return the new `released`, if the watermark has moved that."""
        if watermark is None or not self.is_final or self.trigger is Trigger.NEVER:
            return None
        until = self._first_open(watermark)
        return until if until > tx.cursor(self.name).get("released", -FUTURE) else None

    def _first_open(self, watermark: int) -> int:
        return self.window.first_of(watermark)

    def closing_time(self, tx: Transaction, wanted: int | None) -> int | None:
        if not self.is_final:
            return None
        last = tx.value(f"SELECT max(__w1) FROM {tx.table(self.tables()[0].name)}")
        return latest(None if last is None else self.window.end_of(last), self._input_watermark(wanted))

    def _input_watermark(self, wanted: int | None) -> int | None:
        """Return the input's watermark that takes its own watermark to `wanted`."""
        return None if wanted is None else self.window.closing(wanted)

    def rewind(self, tx: Transaction, wanted: int | None) -> Sequence[int | None]:
        time = latest(settled.recall(tx, self.name, self._released_watermark(tx)), self._input_watermark(wanted))
        if tx.cursor(self.name).pop("released", None) is not None and time is not None and time > NO_TIME:
            tx.cursor(self.name)["released"] = self._first_open(time)
        return [time]

    def _life(self) -> str:
        return super()._life() if self.is_final else "changing; no watermark closes these windows (unbounded)"

    def _each_window(self, tables: Sequence[str], since: int | None = None, until: int | None = None) -> list[str]:
        lowest, highest = -FUTURE if since is None else since, FUTURE if until is None else until
        wanted = "" if since is None and until is None else f" WHERE __w1 >= {lowest} AND __w0 < {highest}"
        if self.window.kind == "TUMBLE" or self.is_labelled:
            return [f"(FROM {table}{wanted})" for table in tables]
        numbered = (self._numbered(f"{table}{wanted}", lowest, highest) for table in tables)
        return [f"(SELECT * EXCLUDE (__n) REPLACE (__n AS __w0, __n AS __w1) FROM {rows})" for rows in numbered]

    def _numbered(self, rows: str, lowest: int, highest: int) -> str:
        """Return the rows once for each of their windows in a range, with its number as __n.

        DuckDB makes the lists of 2,048 rows at once, outside its memory limit, so a long range is walked in strides.
        """
        end, stride = f"least(__w1 + 1, {highest})", 1
        while stride * LONG_LIST < self.window.overlap:
            stride *= LONG_LIST
        rows = f"(SELECT *, unnest(range(greatest(__w0, {lowest}), {end}, {stride})) AS __n FROM {rows})"
        while stride > 1:
            within = f"range(__n, least(__n + {stride}, {end}), {stride // LONG_LIST})"
            rows, stride = f"(SELECT * REPLACE (unnest({within}) AS __n) FROM {rows})", stride // LONG_LIST
        return rows

    def finish_sql(self, tables: Sequence[str], changed_after: int | None = None) -> str:
        start, end = self.window.start("g.__w0"), self.window.end("g.__w0")
        return self.groups.finish_sql(tables, self._bounds(start, end), ["g.__w1"], changed_after=changed_after)

    def _bounds(self, start: str, end: str) -> list[str]:
        return [f"{self.window.timestamp(start)} AS __start", f"{self.window.timestamp(end)} AS __end"]
