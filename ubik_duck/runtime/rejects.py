"""The rows that a chunk leaves out: finding those on which the query fails, and counting and describing them all."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import duckdb
import numpy as np
import pyarrow as pa

from ..checkpoint.clock import NO_TIME
from ..duck.engine import Connection, Prepared, Slot, integers, numbers, rows_where, strings
from ..errors import RowFailure, UbikError, translate
from ..formats.payloads import LINE, TEXT, BadRow, with_lines
from ..operators.columns import POSITION
from .watermarks import TimedRows

_DESCRIBED = f"""
    SELECT reason,
        CASE WHEN {LINE} < 0 THEN place ELSE label || number END AS position,
        regexp_replace(coalesce(nullif(raw, ''), {TEXT}), '\\r?\\n$', '') AS raw
    FROM __ubik_rejected LEFT JOIN __ubik_known USING ({LINE})
        LEFT JOIN (SELECT {LINE}, last({TEXT}) AS {TEXT} FROM __ubik_texts GROUP BY 1) USING ({LINE})
    ORDER BY {LINE}"""
_COUNTED = """
    SELECT reason, count(*) AS rows,
        coalesce(max(watermark - deadline + 1) FILTER (watermark <> forced_to), 0) AS needed_delay,
        count(*) FILTER (watermark = forced_to) AS forced,
        count(*) FILTER (watermark <> forced_to AND watermark = others_set) AS "foreign",
        count(*) FILTER (deadline <= settled) AS settled
    FROM __ubik_left_out GROUP BY reason"""
T = TypeVar("T")
SOME_EXPRESSION = "an expression of the query fails on it"


@dataclass
class Lateness:
    """Why a chunk's late rows were late."""

    needed_delay: int = 0  # how much more delay would have kept every late row
    forced: int = 0  # rows that only a forced closing made late
    foreign: int = 0  # rows late by a watermark that another writer set
    settled: int = 0  # rows that were late before the chunk began, so that no delay could keep them now


class Rejects:
    """Counts and describes a chunk's rejected rows. `left_out` is what an operator's SQL of that name gives."""

    def __init__(self, con: Connection) -> None:
        self._prepared = Prepared(con)
        self._slots = {name: Slot(con, f"__ubik_{name}") for name in ("rejected", "known", "texts", "left_out")}

    def _query(self, sql: str, **tables: pa.Table) -> pa.Table:
        for name, table in tables.items():
            self._slots[name].fill(table)
        return self._prepared.carry(sql)

    def describe(
        self, texts_on: Callable[[np.ndarray], pa.Table], timed: TimedRows, bad: list[BadRow], left_out: pa.Table | None
    ) -> pa.Table:
        """Return the reason, position and raw text of each rejected row. `texts_on` gives the records on some lines."""
        lines, reasons = np.array([row.line for row in bad], np.int64), [strings([b"bad_row"] * len(bad))]
        if left_out:
            lines = np.concatenate([lines, numbers(left_out[POSITION]) - timed.base])
            reasons += left_out["reason"].cast(pa.large_string()).chunks
        columns = [integers(lines), pa.concat_arrays(reasons), *timed.origins.of_each(lines)]
        rejected = pa.Table.from_arrays(columns, [LINE, "reason", "label", "number"])
        # `texts` lack those of some bad rows, and of a row that was held from an earlier chunk.
        own = {row.line: (row.raw or "", "") for row in bad}
        if held := timed.released:
            own[held.position - timed.base] = held.raw, held.place
        raws, places = (strings([pair[i].encode() for pair in own.values()]) for i in (0, 1))
        known = with_lines(raws, np.array(list(own), np.int64)).rename_columns([LINE, "raw"])
        texts = texts_on(lines)
        return self._query(_DESCRIBED, rejected=rejected, known=known.append_column("place", places), texts=texts)

    def count(self, timed: TimedRows, left_out: pa.Table) -> tuple[dict[str, int], Lateness]:
        """Return how many rows were left out for each reason, and why the late ones were late."""
        stretches = timed.origins.stretch_of(numbers(left_out[POSITION]) - timed.base)
        floor = np.full(len(left_out), NO_TIME if timed.floor is None else timed.floor)
        rows = left_out.append_column("forced_to", integers(floor))
        rows = rows.append_column("settled", integers(np.full(len(left_out), timed.settled)))
        rows = rows.append_column("others_set", integers(np.array(timed.foreign)[stretches]))
        found = {row.pop("reason"): row for row in self._query(_COUNTED, left_out=rows).to_pylist()}
        return {reason: row.pop("rows") for reason, row in found.items()}, Lateness(**found.get("late", {}))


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
class Bisection:
    """Finds the rows on which a query fails, by running it on fewer and fewer of them.

    The rows are numbered in a column. It must not run within a transaction, which an error spoils.
    """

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
        """Return the suspects that fail, trying one row for all that have the same trail."""
        failed, kinds = dict[int, str](), list[Sequence[int]]()
        with contextlib.suppress(duckdb.Error):  # from an expression that TRY cannot wrap
            kinds = list(self.suspects(rows))
        for alike in kinds:
            if self._error(rows_where(rows, numbers(rows[self.column]) == min(alike))):
                failed |= dict.fromkeys(alike, SOME_EXPRESSION)
        return failed
