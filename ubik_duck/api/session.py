"""What the plugin keeps for a connection, and how it answers while DuckDB binds a statement there.

DuckDB's Python client has no table functions. Each of ours is a macro over query(f(...)): while a statement
is bound, f plans the stream and gives SQL that reads a view over it. The statement can see a new view only
in a database that it has not met yet, so each view gets a hidden one in memory, and replaces the last.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
import weakref
from collections.abc import Sequence

import duckdb

from ..duck.engine import Connection, run
from ..errors import UbikError
from ..udaf.factory import Chain
from . import shims
from .calling.questions import Asking
from .lazy_rows import IS_REAL, LazyRows

_numbers = itertools.count()
_by_number: weakref.WeakValueDictionary[int, Session] = weakref.WeakValueDictionary()


class Session:
    """It lives as long as its connection. `root` is an idle cursor of the connection that `load` was given, and closes with that."""

    def __init__(self, root: Connection) -> None:
        self.number, self.root, self.cursor = next(_numbers), root, root.duplicate()
        self.macros: dict[str, Chain] = {}
        self.found_functions: set[str] = set()
        self._waiting: dict[int, Asking[str]] = {}  # for an answer, by the question's number
        self._attached: list[str] = []
        self._lock = threading.Lock()
        _by_number[self.number] = self
        weakref.finalize(self, _detach, root, self._attached).atexit = False

    @staticmethod
    def of(number: int) -> Session:
        if number not in _by_number:
            raise UbikError(
                "USAGE", "The connection that loaded ubik-duck is gone.", "Call ubik_duck.load() on this one."
            )
        return _by_number[number]

    def advance(self, asking: Asking[str], answer: str | None = None) -> str:
        """Return the query that `asking` comes to, or one that brings the answer to its next question back here."""
        try:
            question = asking.send(answer)
        except StopIteration as stop:
            return str(stop.value)
        self._waiting[number := next(_numbers)] = asking
        return f"FROM query(__ubik_answer({self.number}, {number}, {question}))"

    def resume(self, question: int, answer: str) -> str:
        return self.advance(self._waiting.pop(question), answer)

    def publish(self, rows: LazyRows) -> str:
        """Return SQL that reads the rows, once it has evaluated their conditions."""
        name = f"__ubik_{next(_numbers)}"
        with self._lock:
            run(self.cursor, f"ATTACH ':memory:' AS {name} (READ_WRITE, HIDDEN); USE {name}")
            self.cursor.from_arrow(rows).create_view("rows")
            for earlier in self._attached:
                run(self.cursor, f"DETACH {earlier}")
            self._attached[:] = [name]
        # A LIMIT must see each row at once. A filter would hold rows back until it has many, which UNNEST
        # does not; and on several threads each would wait for rows of its own, which row_number() rules out.
        numbered = f"SELECT *, {'row_number() OVER ()' if rows.waits else 0} AS n FROM {name}.rows"
        # IN makes a mark join, whose subquery always runs before the first row is pulled.
        conditions = " AND ".join(each.sql for each in rows.conditions)
        is_real = f"{IS_REAL} IN (SELECT {conditions})" if conditions else IS_REAL
        return f"SELECT {rows.select_list} FROM (SELECT *, unnest(CASE WHEN {is_real} THEN [n] END) FROM ({numbered}))"

    def catalog(self) -> Connection:
        """Return a new cursor. The connection itself is busy whenever the plugin is called."""
        return self.root.duplicate()

    def users_functions(self) -> set[str]:
        """Return the names of the user's functions, with the TEMP ones as `load` found them."""
        with self.catalog() as cursor:
            return self.found_functions | shims.users_functions(cursor)


def _detach(cursor: Connection, attached: Sequence[str]) -> None:
    with contextlib.suppress(duckdb.Error):  # the database is closed
        for name in attached:
            with cursor.duplicate() as other:
                run(other, f"DETACH {name}")
