"""Finding the rows of a delivery that PostgreSQL will not take. The server is the judge of each."""

from __future__ import annotations

from collections.abc import Callable

import pyarrow as pa

from ...duck.engine import numbers
from ...errors import UbikError
from ..sink import RESULTS_KEPT, Delivery, Refused
from .session import Rejection, Session

_MOST_AT_ONCE = 1000  # each costs some statements, and a job that stops at the first needs no more


class Refusals:
    """Collects causes by the results' numbers. A delete is never refused: the table cannot have its row."""

    def __init__(self, session: Session, title: str, delivery: Delivery) -> None:
        self._session, self._title, self._first = session, title, delivery.first
        self._start: int | None = None
        self._is_delete = bytearray()  # for each result from number `_start` on
        self._causes: dict[int, str] = {}
        self._hint = ""
        self.deletes: dict[int, str] = {}  # of rows that the table cannot hold, with the cause

    def expect(self, piece: pa.Table) -> range:
        """Take note of the next `numbered` rows, and return their numbers."""
        start = piece["number"][0].as_py()
        self._start = start if self._start is None else self._start
        self._is_delete += numbers(piece["is_delete"]).astype("uint8").tobytes()
        return range(start, start + len(piece))

    @property
    def expected(self) -> range:
        return range(self._start or 0, (self._start or 0) + len(self._is_delete))

    def add(self, number: int, cause: str, hint: str) -> None:
        if self._is_delete[number - self.expected.start]:
            self.deletes[number] = cause
        elif number < self._first:
            message = f"{self._title} cannot take a row that is staged for it: {cause}."
            raise UbikError("SINK_ERROR", message, f"{hint} {RESULTS_KEPT}")
        else:
            self._causes.setdefault(number - self._first, cause)
            self._hint = self._hint or hint

    def sift(
        self,
        write: Callable[[range], object],
        rows: range,
        is_row_at_fault: Callable[[Rejection], bool] = lambda _: True,
        before_splitting: str = "",
    ) -> None:
        """Call `write` with the rows' numbers, and again with each half of those that the server rejects, in order."""
        pending = [rows] if rows else []
        while pending and len(self._causes) < _MOST_AT_ONCE:
            part = pending.pop()
            if not (rejection := self._session.attempt(lambda: write(part), is_row_at_fault)):  # noqa: B023
                continue
            if part is rows:
                write(part[:0])  # an error that comes with no row at all is no row's fault
                if before_splitting:
                    self._session.run(before_splitting)
            if len(part) > 1:
                pending += [part[len(part) // 2 :], part[: len(part) // 2]]
            else:
                self.add(part.start, f"PostgreSQL reports: {rejection.cause}", rejection.hint)

    def raise_any(self) -> None:
        if self._causes:
            raise Refused(self._causes, self._hint)
