"""A progress line for long runs: in a notebook, or on a terminal's stderr, and never in a pipe."""

from __future__ import annotations

import collections
import sys
import time
from typing import Any

from .gauges import Gauges

CLEAR_LINE = "\r\x1b[K"
_QUIET_SECONDS = 1.5
_REDRAW_SECONDS = 0.25
_RECENT_SECONDS = 3.0


def _in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


class ProgressBar:
    """Draws a job's rows, rate, watermark and time left, once it has run for a while."""

    def __init__(self, gauges: Gauges) -> None:
        self._gauges = gauges
        self._notebook = _in_notebook()
        self._enabled = self._notebook or bool(sys.stderr and sys.stderr.isatty())
        self._began = self._drawn = time.monotonic()
        self._totals: list[int | None] = []  # each stream's backlog at first
        self._recent: collections.deque[tuple[float, int]] = collections.deque()  # times, and the rows read by then
        self._display: Any = None
        self._visible = False

    def update(self) -> None:
        now = time.monotonic()
        due = now - self._began > _QUIET_SECONDS and now - self._drawn > _REDRAW_SECONDS
        if not self._enabled or (self._totals and not due):
            return
        stats, elapsed = self._gauges.read(), now - self._began
        left = [share["backlog"] for share in stats.streams.values()]
        self._recent.append((now, stats.rows_in))
        if not self._totals:
            self._totals = left
            return
        parts = [f"{stats.rows_in:,} rows", f"{self._recent_rate():,.0f} rows/s"]
        if stats.watermark:
            slowest = next(name for name, share in stats.streams.items() if share["watermark"] == stats.watermark)
            whose = f" ({slowest})" if len(stats.streams) > 1 else ""
            parts.append(f"watermark {stats.watermark:%Y-%m-%d %H:%M:%S}{whose}")
        shares = [1 - (rest or 0) / total for rest, total in zip(left, self._totals, strict=True) if total]
        if shares and 0 < (done := sum(shares) / len(shares)) < 1:
            parts = [f"[{'#' * int(done * 10):<10}] {done:.0%}", *parts, f"{elapsed * (1 - done) / done:,.0f} s left"]
        self._drawn, self._visible = now, True
        self._draw("  ".join(parts))

    def _recent_rate(self) -> float:
        now, rows = self._recent[-1]
        while now - self._recent[1][0] >= _RECENT_SECONDS:
            self._recent.popleft()
        then, rows_then = self._recent[0]
        return max(0, rows - rows_then) / (now - then) if now > then else 0

    def _draw(self, line: str) -> None:
        if not self._notebook:
            # With wrapping off, a narrow terminal cuts the line and does not scroll.
            sys.stderr.write(f"{CLEAR_LINE}\x1b[?7l{line}\x1b[?7h\r")
            sys.stderr.flush()
        elif self._display:
            self._display.update({"text/plain": line}, raw=True)
        else:
            from IPython.display import display

            self._display = display({"text/plain": line}, raw=True, display_id=True)

    def finish(self) -> None:
        if self._visible:
            self._draw("")
            self._visible = False
