"""A job's state, as its operators see it."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from ..duck.engine import register, run, value, with_text_for
from ..duck.quoting import commas, ident, unique
from ..duck.results import Results
from ..duck.spool import LONG_LIST, Rows, spooled
from .store import Store

_MANY_ROWS = 10_000
_CLOCK = "clock"  # the cursor's name
_numbers = itertools.count()


class Cause(enum.Enum):
    """Why the operators are stepped."""

    BATCH = enum.auto()  # there are new rows, or a watermark has moved
    BACKLOG = enum.auto()  # the same, and another batch follows at once, so a result that changes may wait for that
    DRAIN = enum.auto()  # a flush has begun, so no row is to wait for later ones
    FLUSH = enum.auto()  # the run ends: a flush has passed all that was open, or that stays provisional
    RESTATE = enum.auto()  # a new reader wants every group as it stands, and not only the changes


class Failed(NamedTuple):
    """Rows on which an operator's expressions have failed."""

    step: str
    texts: pa.ChunkedArray  # each as JSON
    again: bool  # whether earlier steps may have had the very same rows, as in a changing result


class Sieve(Protocol):
    """Adds rows to a transaction's `failed`, or else raises BAD_ROW for the first."""

    @property
    def skips(self) -> bool: ...

    def passing(self, tx: Transaction, stage: str, rows: str, *, again: bool) -> str | None:
        """Return a query for those of a stage's rows that do not fail, or None if they need no trial there."""

    def reject(self, tx: Transaction, step: str, rows: str, cause: str, *, again: bool) -> None:
        """Reject a query's rows. `cause` is a query that fails on any one of them, which it reads as `step`."""

    def refuse(self, tx: Transaction, step: str, rows: str, cause: str, fix: str) -> None:
        """Reject a query's rows, for a cause that is known."""


class Transaction:
    """One step's access to the state, with tables by their names in the manifest. Outside a commit it only reads."""

    def __init__(self, store: Store, cause: Cause = Cause.BATCH, sieve: Sieve | None = None) -> None:
        """With a sieve, the step is checked: operators leave out the rows on which the query's expressions fail."""
        self._store, self.progress, self.cause = store, store.progress, cause
        self.sieve, self.failed = sieve, list[Failed]()
        self._writes: list[Callable[[], None]] = []
        self._large: set[str] = set()  # temporary tables
        self._borrowed: list[str] = []

    def table(self, name: str) -> str:
        return self._store.table(name)

    def cursor(self, operator: str) -> dict[str, int]:
        """Return a few numbers that the operator keeps besides its tables."""
        return self.progress.cursors.setdefault(operator, {})

    def watermark(self, stream: str) -> int:
        return self.progress.streams[stream].clock.closed

    @property
    def time(self) -> int:
        """The time of the commit, in microseconds. Only a job that compares rows with now() keeps it."""
        return self.progress.cursors.get(_CLOCK, {}).get("time", 0)

    def set_time(self, time: int) -> None:
        self.cursor(_CLOCK)["time"] = max(time, self.time)

    def count(self, table: str) -> int:
        return self.progress.state_rows.get(table, 0)

    def value(self, sql: str) -> Any:
        return value(self._store.con, sql)

    def materialize(self, name: str, sql: str) -> tuple[str, int]:
        """Run a query now, and return a temporary table of its rows, and their number."""
        count: int = self.value(f"CREATE OR REPLACE TEMP TABLE {name} AS {sql}")
        if count > _MANY_ROWS:
            self._large.add(name)
        return f"temp.{name}", count

    def export(self, sql: str) -> Results:
        """Return a query's rows, for another process."""
        rows = self._store.con.sql(sql)
        names, types = unique(rows.columns), list(map(str, rows.types))
        return Results(with_text_for(rows, ["interval"]).to_arrow_table().rename_columns(names), names, types)

    def borrow(self, rows: Rows) -> str:
        """Return a name under which another process's rows can be read, until all is settled."""
        register(self._store.con, name := f"__ubik_borrowed_{next(_numbers)}", rows)
        self._borrowed.append(name)
        return name

    def for_lists(self, sql: str, longest: int) -> str | None:
        """Return a query for the same rows a few at a time, if a list for each could break the memory limit."""
        # A collation would not survive Arrow.
        if not self._store.resources.is_limited or longest <= LONG_LIST or "COLLATE" in sql.upper():
            return None
        rows = self._store.con.sql(sql)
        columns = zip(map(ident, rows.columns), rows.types, strict=True)
        typed = commas(f"{name}::{kind} AS {name}" for name, kind in columns)
        return f"SELECT {typed} FROM {self.borrow(spooled(rows, longest))}"

    def insert(self, table: str, sql: str) -> int:
        """Append a query's rows to a table, and return their number."""
        added: int = self.value(f"INSERT INTO {self.table(table)} {sql}")
        self.progress.state_rows[table] = self.count(table) + added
        return added

    def delete(self, table: str, condition: str) -> None:
        """Delete the rows that meet a condition, which knows the table as `t`."""
        self.progress.state_rows[table] = self.count(table) - self.value(
            f"DELETE FROM {self.table(table)} t WHERE {condition}"
        )

    def update(self, table: str, assignment: str, condition: str) -> None:
        self.value(f"UPDATE {self.table(table)} SET {assignment} WHERE {condition}")

    def rewrite(self, table: str, sql: str) -> None:
        if self.count(table) > _MANY_ROWS:
            self._store.resources.use_threads(several=True)
        self.progress.state_rows[table] = self.value(f"CREATE OR REPLACE TABLE {self.table(table)} AS {sql}")

    def later(self, write: Callable[[], None]) -> None:
        """Put a write off until the results of this step have been read from the state as it was."""
        self._writes.append(write)

    def settle(self) -> None:
        while self._writes:
            self._writes.pop()()
        while self._large:  # a commit would copy them, and they would last until their successors are whole
            run(self._store.con, f"DROP TABLE temp.{self._large.pop()}")
        while self._borrowed:
            self._store.con.unregister(self._borrowed.pop())
