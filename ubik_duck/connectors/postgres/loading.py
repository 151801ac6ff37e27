"""Loads results into PostgreSQL with COPY, and finds the rows that it will not take. The server is the judge of each."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import pyarrow as pa

from ...duck.engine import numbers as as_array
from ...duck.quoting import commas
from ..mirror.columns import unfit_staged_row
from ..sink import Delivery, Refused
from .columns import Column, copy_text
from .session import Rejection, Session, digest

_MOST_AT_ONCE = 1000  # each costs some statements, and a job that stops at the first needs no more


class Refusals:
    """Why the server refuses rows, by the results' numbers. A delete is never refused: the table cannot have its row."""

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
        self._is_delete += as_array(piece["is_delete"]).astype("uint8").tobytes()
        return range(start, start + len(piece))

    @property
    def expected(self) -> range:
        return range(self._start or 0, (self._start or 0) + len(self._is_delete))

    def add(self, number: int, cause: str, hint: str) -> None:
        if self._is_delete[number - self.expected.start]:
            self.deletes[number] = cause
        elif number < self._first:
            raise unfit_staged_row(self._title, cause, hint)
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


class Loader:
    """COPY into the sink's table or a temporary one. That has the result's columns as c0, c1, ..., in the types sent."""

    def __init__(self, session: Session, table: str, columns: Sequence[Column], refusals: Refusals) -> None:
        self._session, self._table, self._columns, self._refusals = session, table, columns, refusals

    def temporary(self, other_columns: str) -> str:
        """Return an empty table. It is reused, as a new one for each delivery would bloat the catalog."""
        layout = commas((f"c{i} {column.sent}" for i, column in enumerate(self._columns)), [other_columns])
        name = f"pg_temp.ubik_{digest(layout)}"
        self._session.run(f"CREATE TEMP TABLE IF NOT EXISTS {name} ({layout}) ON COMMIT DELETE ROWS")
        return name

    def load(self, pieces: Iterable[pa.Table]) -> str:
        """Return a temporary table of the `numbered` rows, less the deletes of rows that the sink's cannot hold."""
        loaded = self.temporary("number bigint, step bigint, is_delete boolean")
        for piece in filter(len, pieces):
            self._copy(loaded, piece, self._refusals.expect(piece), lambda _: True)
        for i, column in enumerate(self._columns):
            if column.held != column.sent:
                self._check_values(loaded, f"c{i}", column)
        self._refusals.raise_any()
        if self._refusals.deletes:
            self._session.run(f"DELETE FROM {loaded} WHERE number = ANY($1)", list(self._refusals.deletes))
        return loaded

    def append(self, pieces: Iterable[pa.Table], is_row_at_fault: Callable[[Rejection], bool]) -> int:
        """Copy the `numbered` rows into the sink's table, and return their count."""
        into = f"{self._table} ({commas(column.name for column in self._columns)})"
        for piece in filter(len, pieces):
            self._copy(into, piece.select(range(len(self._columns))), self._refusals.expect(piece), is_row_at_fault)
        self._refusals.raise_any()
        return len(self._refusals.expected)

    def _copy(self, into: str, rows: pa.Table, numbers: range, is_row_at_fault: Callable[[Rejection], bool]) -> None:
        text = copy_text(rows, self._columns)
        if b"\0" in text:
            text = self._without_nuls(text, numbers)
        lines: list[bytes] = []

        def copy(part: range) -> None:
            if part is not numbers and not lines:
                lines.extend(text.splitlines(keepends=True))
            chosen = (
                text if part is numbers else b"".join(lines[part.start - numbers.start : part.stop - numbers.start])
            )
            self._session.copy(into, chosen.replace(b"\0\n", b""))

        self._refusals.sift(copy, numbers, is_row_at_fault)

    def _without_nuls(self, text: bytes, numbers: range) -> bytes:
        """Refuse each line that has a NUL, and leave only a NUL in its place. The server would not name the column."""
        lines = text.split(b"\n")
        for i, line in enumerate(lines):
            if (nul := line.find(0)) >= 0:
                name = self._columns[line.count(b"\t", 0, nul)].name
                hint = (
                    "Make the column bytea, and run again. If the table does not exist yet, create it with that type. "
                    f"If it does: ALTER TABLE {self._table} ALTER {name} TYPE bytea USING convert_to({name}::text, 'UTF8')"
                )
                cause = f"its column {name} has a NUL character, which PostgreSQL's text cannot hold"
                self._refusals.add(numbers[i], cause, hint)
                lines[i] = b"\0"
        return b"\n".join(lines)

    def _check_values(self, loaded: str, name: str, column: Column) -> None:
        cause = f"the table has {column.name} as {column.held}, which would change"
        alter = f"ALTER TABLE {self._table} ALTER {column.name} TYPE {column.sent} USING {column.returned(column.name)}"
        changed = f"SELECT number, {name}::text FROM {loaded} WHERE {column.is_changed(name)}"

        def check(part: range) -> None:
            for number, text in self._session.rows(f"{changed} AND {among(part)}"):
                self._refusals.add(number, f"{cause} {text!r:.100}", f"Run this, and then the job again: {alter}")

        self._refusals.sift(check, self._refusals.expected, before_splitting=index_on_number(loaded))


def among(numbers: range) -> str:
    return f"number >= {numbers.start} AND number < {numbers.stop}"


def index_on_number(temporary: str) -> str:
    return f"CREATE INDEX IF NOT EXISTS {temporary.removeprefix('pg_temp.')}_number ON {temporary} (number)"
