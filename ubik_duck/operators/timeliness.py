"""Which of a stream's rows come in time for a step, as SQL over their TIME and WATERMARK."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from .columns import FUTURE, POSITION, TIME, WATERMARK, WINDOW
from .windows import Window, usable


@dataclass(frozen=True)
class Timeliness:
    is_timely: str
    deadline: str  # the watermark that makes a row late
    needs_time: bool = True  # a row whose time is NULL or infinite is a reject, as it will have no window

    @staticmethod
    def by_row(*, needs_time: bool) -> Timeliness:
        """Return the rule that a row before its watermark is late. One with no time passes, for it counts up to a window."""
        return Timeliness(f"coalesce({TIME} >= {WATERMARK}, true)", f"{TIME} + 1", needs_time)

    @staticmethod
    def for_window(window: Window, *, is_labelled: bool = False) -> Timeliness:
        """Return the rule that a row counts while it still reaches a window, and is late once it misses its first."""
        if window.is_session:
            return Timeliness(f"coalesce({TIME} >= coalesce({WATERMARK}, {TIME}), false)", f"{TIME} + 1")
        first, last = span(window, is_labelled=is_labelled)
        is_open = f"CASE WHEN {WATERMARK} = {FUTURE} THEN false ELSE {window.first(WATERMARK)} <= {last} END"
        has_window = f"{first} <= {last}" if window.size < window.step else f"{TIME} IS NOT NULL"
        return Timeliness(
            f"coalesce({has_window} AND ({WATERMARK} IS NULL OR {is_open}), false)",
            f"CASE WHEN {first} <= {last} THEN {window.end(first)} END",
        )

    def left_out(self, rows: str) -> str:
        """Return a query for the position and reason of each row that is rejected."""
        lacks_time = f"{usable(TIME)} IS NULL" if self.needs_time else "false"
        return f"""SELECT {POSITION}, min(reason) AS reason, min(deadline) AS deadline, max({WATERMARK}) AS watermark
            FROM (
                SELECT *, {self.deadline} AS deadline, CASE
                    WHEN {lacks_time} THEN 'no_time'
                    WHEN {WATERMARK} = {FUTURE} THEN 'future'
                    WHEN {WATERMARK} >= deadline THEN 'late' END AS reason
                FROM {rows} WHERE {WATERMARK} IS NOT NULL OR {lacks_time})
            WHERE reason IS NOT NULL GROUP BY 1"""


def need_time(rules: Iterable[Timeliness | None]) -> bool:
    return any(rule and rule.needs_time for rule in rules)


def span(window: Window, *, is_labelled: bool) -> tuple[str, str]:
    """Return SQL for a row's first and last window. If it `is_labelled`, FROM has already given a row for each."""
    return (WINDOW, WINDOW) if is_labelled else (window.first(TIME), window.last(TIME))
