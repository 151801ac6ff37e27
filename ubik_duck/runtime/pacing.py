"""How much a commit does, and with how many threads."""

from __future__ import annotations

from time import monotonic

from ..checkpoint.progress import Progress
from ..checkpoint.transaction import Cause
from ..operators.graph import Graph

_RESTING = 8  # so many times as long as it took to bring a result up to date, before a backlog does so again
_FEW_ROWS = 2048
_FEW_WAITING_ROWS = 100_000
_QUICK_SECONDS = 0.15


class Pacer:
    """Lets a changing result lag within a backlog, so that computing it takes a bounded share of the time."""

    def __init__(self) -> None:
        self.may_be_behind = False  # after the last commit
        self._rests_until = 0.0

    def cause(self, *, more_follows: bool) -> Cause:
        return Cause.BACKLOG if more_follows and monotonic() < self._rests_until else Cause.BATCH

    def committed(self, cause: Cause, seconds: float) -> None:
        self.may_be_behind = cause is Cause.BACKLOG
        if not self.may_be_behind:
            self._rests_until = monotonic() + _RESTING * seconds


def is_light(rows: int, graph: Graph, progress: Progress) -> bool:
    """Return whether a batch is likely to be little work: it is small, the last was quick, and it can release little."""
    waiting = (
        progress.state_rows.get(table.name, 0) for each in graph.operators if each.waits for table in each.tables()
    )
    return rows < _FEW_ROWS and (progress.commit_seconds or 0) < _QUICK_SECONDS and sum(waiting) < _FEW_WAITING_ROWS
