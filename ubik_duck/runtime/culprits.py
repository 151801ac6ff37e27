"""Finds the rows on which a query fails, by running it on fewer and fewer of them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import duckdb
import numpy as np
import pyarrow as pa

from ..duck.engine import numbers, rows_where
from ..errors import RowFailure, UbikError, translate

T = TypeVar("T")
SOME_EXPRESSION = "an expression of the query fails on it"


def attempt(action: Callable[[], T]) -> T | UbikError:
    """Return what the action gives, or else the error that some row causes."""
    try:
        return action()
    except (duckdb.InterruptException, duckdb.FatalException):
        raise
    except duckdb.Error as error:
        failure = translate(error, "BAD_ROW")
        if failure.code != "BAD_ROW":
            raise failure from error
        return failure


@dataclass(frozen=True)
class Search:
    """The search among rows that are numbered in a column. It must not run within a transaction, which an error spoils."""

    column: str
    run: Callable[[pa.Table], object]  # the query, on some rows
    suspects: Callable[[pa.Table], Iterable[Sequence[int]]]  # numbers of rows that may fail, grouped by their trail

    def failing(self, rows: pa.Table, error: UbikError, *, finds_all: bool) -> dict[int, str]:
        """Return the number of each row that fails by itself, or of the first, with the cause."""
        if self._error(rows.slice(0, 0)):
            raise UbikError("RUNTIME_ERROR", error.message, "The query fails whatever the rows are.")
        failed = self._failing_alike(rows) if finds_all else {}
        halves = [self.without(rows, failed)]
        while halves and (finds_all or not failed):
            if not (cause := self._error(some := halves.pop())):
                continue
            if len(some) == 1:
                failed[some[self.column][0].as_py()] = cause.message
            else:
                halves += [some.slice(len(some) // 2), some.slice(0, len(some) // 2)]
        if not failed:
            raise RowFailure.of_several(error.message)
        return failed

    def without(self, rows: pa.Table, failed: Iterable[int]) -> pa.Table:
        return rows_where(rows, ~np.isin(numbers(rows[self.column]), list(failed)))

    def _error(self, rows: pa.Table) -> UbikError | None:
        outcome = attempt(lambda: self.run(rows))
        return outcome if isinstance(outcome, UbikError) else None

    def _failing_alike(self, rows: pa.Table) -> dict[int, str]:
        """Spare the search for each row: of the suspects that share a trail, one is tried for all."""
        failed, kinds = dict[int, str](), list[Sequence[int]]()
        with contextlib.suppress(duckdb.Error):  # from an expression that TRY cannot wrap
            kinds = list(self.suspects(rows))
        for alike in kinds:
            if self._error(rows_where(rows, numbers(rows[self.column]) == min(alike))):
                failed |= dict.fromkeys(alike, SOME_EXPRESSION)
        return failed
