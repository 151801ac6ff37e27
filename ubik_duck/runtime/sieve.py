"""Sets aside the rows on which an expression fails after the workers: joined rows, groups and the results of OVERs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import pyarrow as pa

from ..checkpoint import rejects
from ..checkpoint.progress import FAILED
from ..checkpoint.store import Store
from ..checkpoint.transaction import Failed, Transaction
from ..duck.engine import Connection, Slot, integers, open_threadless, run
from ..duck.results import Results
from ..errors import RowFailure, UbikError, within
from ..operators.base import Relation
from ..operators.columns import NUMBER, TRAIL
from ..operators.graph import Graph
from ..operators.program import Program, failing_trails
from ..operators.screens import Stage
from ..plan.output import Plan
from .rejects import SOME_EXPRESSION, Bisection, attempt

T = TypeVar("T")
_PAGE_ROWS = 100_000
_ROWS = "__ubik_sifted"
_TRY = "TRY(...) would give NULL for it."


@dataclass(frozen=True)
class Sieve:
    """Tries a step's rows on a connection of its own, as an error would spoil the step's transaction."""

    graph: Graph
    program: Program  # for its tables and functions
    skips: bool  # if not, the first row that fails raises BAD_ROW

    @staticmethod
    def of(plan: Plan, *, skips: bool) -> Sieve:
        return Sieve(plan.graph, plan.any_program, skips)

    @staticmethod
    def for_stored(plan: Plan, store: Store) -> Sieve | None:
        """Return one that skips, if the checkpoint's job has skipped such a row, which its state may still give."""
        has_skipped = any(FAILED in stream.counts for stream in store.progress.streams.values())
        return Sieve.of(plan, skips=True) if has_skipped else None

    def if_needed(self, action: Callable[[Sieve | None], T]) -> T:
        """Do an action without the sieve, and again with it if a row fails."""
        with contextlib.suppress(RowFailure):
            return action(None)
        return action(self)

    def passing(self, tx: Transaction, stage: str, rows: str, *, again: bool) -> str | None:
        if not (stages := self.graph.screens.get(stage)):
            return None
        table, count = tx.materialize(f"{stage}_sifted", f"SELECT *, row_number() OVER () AS {NUMBER} FROM ({rows})")
        failed = []
        with self._connection() as con:
            for page in _pages(tx, table, count):
                if numbers := self._failing(tx, con, page, stages, again=again):
                    failed.append(pa.Table.from_arrays([integers(numbers)], [NUMBER]))
        if failed:  # stored once more, or DuckDB might evaluate a filter before it leaves those out
            others = f"FROM {table} ANTI JOIN {tx.borrow(pa.concat_tables(failed))} USING ({NUMBER}) ORDER BY {NUMBER}"
            table, _ = tx.materialize(f"{stage}_passing", others)
        return f"SELECT * EXCLUDE ({NUMBER}) FROM {table}"

    def _failing(
        self, tx: Transaction, con: Connection, page: Results, stages: Sequence[Stage], *, again: bool
    ) -> list[int]:
        """Reject the rows of a page that fail in the stages, and return their numbers."""
        slot, first = Slot(con, _ROWS), stages[0]
        given = Relation().then(first.source, f"SELECT {page.select_list()}, '' AS {TRAIL} FROM {_ROWS}")
        plain = Relation((*given.steps, *((stage.name, stage.sql) for stage in stages)))
        trailed = Relation((*given.steps, *((stage.name, str(stage.trailed)) for stage in stages)))

        def evaluate(rows: pa.Table) -> None:
            slot.fill(rows)
            for _ in con.sql(plain.query()).to_arrow_reader(_PAGE_ROWS):
                pass

        def suspects(rows: pa.Table) -> list[list[int]]:
            slot.fill(rows)
            trails = trailed.query(failing_trails(stages[-1].name, NUMBER))
            return [alike for (alike,) in run(con, f"SELECT list({NUMBER}) FROM ({trails}) GROUP BY trail")]

        if not (error := attempt(lambda: evaluate(page.table))):
            return []
        causes = Bisection(NUMBER, evaluate, suspects).failing(page.table, error, finds_all=self.skips)
        numbers, start = sorted(causes), page.table[NUMBER][0].as_py()
        rows = replace(page, table=page.table.take(integers([number - start for number in numbers])))
        self._set_aside(tx, first.step, _shown(rows, dict(first.labels)), causes[numbers[0]], again=again)
        return numbers

    def reject(self, tx: Transaction, step: str, rows: str, cause: str, *, again: bool) -> None:
        table, count = tx.materialize(f"{step}_failing", f"SELECT *, row_number() OVER () AS {NUMBER} FROM ({rows})")
        for page in _pages(tx, table, count):
            shown = _shown(page, {name: name for name in page.names[:-1]})
            self._set_aside(tx, step, shown, "" if self.skips else self._cause(page, step, cause), again=again)

    def refuse(self, tx: Transaction, step: str, rows: str, cause: str, fix: str) -> None:
        self._set_aside(tx, step, tx.export(rows), cause, again=False, fix=fix)

    def _cause(self, rows: Results, name: str, query: str) -> str:
        """Return the error of a query that reads the first of the rows under a name."""
        with self._connection() as con, Slot(con, _ROWS).holding(rows.table.slice(0, 1)):
            given = Relation().then(name, f"SELECT {rows.select_list()} FROM {_ROWS}")
            error = attempt(lambda: run(con, given.query(query)))
        return error.message if isinstance(error, UbikError) else SOME_EXPRESSION

    def _set_aside(
        self, tx: Transaction, step: str, rows: Results, first_cause: str, *, again: bool, fix: str = _TRY
    ) -> None:
        texts = as_texts(rows)
        if not self.skips:
            with within(self.graph.named(step).place):
                raise bad_row(f"The step {step} fails on", texts[0].as_py(), first_cause, fix)
        tx.failed.append(Failed(step, texts, again))

    @contextlib.contextmanager
    def _connection(self) -> Iterator[Connection]:
        with open_threadless() as con:
            self.program.prepare(con)
            yield con


def as_texts(rows: Results) -> pa.ChunkedArray:
    """Return each row as JSON."""
    return rows.query(rows.json_objects()).column(0)


def bad_row(what: str, row: str, cause: str, fix: str) -> RowFailure:
    """Return the error for a row that has no place in a source, and is named by its JSON."""
    shown = row if len(row) <= 1000 else f"{row[:1000]}..."
    hint = f"on_error='skip' (--on-error skip) would set it aside. {fix}"  # a fix may end with a statement to copy
    return RowFailure("BAD_ROW", f"{what} the row {shown}: {cause}", hint.rstrip())


def record(store: Store, tx: Transaction) -> None:
    """Within a commit, add the rows that failed in a step to the rejects."""
    for failed in tx.failed:
        rejects.append_results(store, FAILED, failed.step, failed.texts, again=failed.again)


def _pages(tx: Transaction, table: str, count: int) -> Iterator[Results]:
    for start in range(0, count, _PAGE_ROWS):
        yield tx.export(f"FROM {table} WHERE {NUMBER} > {start} AND {NUMBER} <= {start + _PAGE_ROWS}")


def _shown(rows: Results, labels: Mapping[str, str]) -> Results:
    """Return some of the columns, under other names."""
    places = [place for place, name in enumerate(rows.names) if name in labels]
    types = [rows.types[place] for place in places]
    return Results(rows.table.select(places), [labels[rows.names[place]] for place in places], types)
