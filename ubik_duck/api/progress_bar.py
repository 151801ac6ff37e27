"""A progress line for long runs: in a notebook, or on a terminal's stderr, and never in a pipe."""

from __future__ import annotations

import sys
import time
from typing import Any

from ..checkpoint.progress import Progress
from ..runtime.job import PlannedJob

_QUIET_SECONDS = 1.5
_REDRAW_SECONDS = 0.25


def in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


class ProgressBar:
    def __init__(self, job: PlannedJob) -> None:
        self._job = job
        self._notebook = in_notebook()
        self._enabled = self._notebook or bool(sys.stderr and sys.stderr.isatty())
        self._began = self._drawn = time.monotonic()
        self._start: tuple[int, int | None] | None = None  # rows read and work left
        self._display: Any = None
        self._visible = False

    def update(self, progress: Progress) -> None:
        now = time.monotonic()
        due = now - self._began > _QUIET_SECONDS and now - self._drawn > _REDRAW_SECONDS
        if not self._enabled or (self._start and not due):
            return
        stats, left = progress.stats, self._job.source.remaining(progress.position)
        if not self._start:
            self._start = stats.rows_in, left
            return
        (rows_before, total), elapsed = self._start, now - self._began
        parts = [f"{stats.rows_in:,} rows", f"{(stats.rows_in - rows_before) / elapsed:,.0f} rows/s"]
        if stats.watermark:
            parts.append(f"watermark {stats.watermark:%Y-%m-%d %H:%M:%S}")
        if total and left and left < total:
            done = 1 - left / total
            parts = [f"[{'#' * int(done * 10):<10}] {done:.0%}", *parts, f"{elapsed * (1 - done) / done:,.0f} s left"]
        self._drawn, self._visible = now, True
        self._draw("  ".join(parts))

    def _draw(self, line: str) -> None:
        if not self._notebook:
            # With wrapping off, a narrow terminal cuts the line and does not scroll.
            sys.stderr.write(f"\r\x1b[K\x1b[?7l{line}\x1b[?7h\r")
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
