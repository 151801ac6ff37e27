"""The SQL by which a checked step finds the rows on which the query's expressions fail.

A step is checked if its transaction has a `sieve`. That is so only once the same step has failed without one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..checkpoint.transaction import Transaction
from ..duck.quoting import commas, ident
from .base import Relation
from .columns import SIDES


@dataclass(frozen=True)
class Stage:
    """A SELECT, or a part of one that has been split around its OVERs."""

    name: str
    source: str  # the name under which it reads its rows
    sql: str
    step: str = ""  # the operator that it belongs to
    labels: tuple[tuple[str, str], ...] = ()  # the source's columns that a reject shows, each with a name for people
    trailed: str | None = None  # the same under TRY, with NUMBER and TRAIL; None if no row can fail in it by itself
    is_row_wise: bool = False  # if not, the next stage must be tried on what this one gives for all the rows


@dataclass(frozen=True)
class Check:
    """One way in which a join's condition fails."""

    sides: tuple[int, ...]  # both for a pair of rows, or one for a row whose key cannot be cast
    fails: str  # whether it does
    expression: str  # that raises the error


@dataclass(frozen=True)
class Guard:
    """A join's condition for a checked step."""

    condition: str  # under which rows that it fails on do not match
    checks: tuple[Check, ...]
    columns: tuple[tuple[str, ...], ...]  # of each side

    def screen(self, tx: Transaction, step: str, rows: Callable[[Check, str], Sequence[str]], *, again: bool) -> None:
        """Reject the rows that fail. `rows` gives queries for those of a check, with a SELECT list."""
        assert tx.sieve
        for check in self.checks:
            selected = commas(f"{SIDES[side]}.{ident(name)}" for side in check.sides for name in self.columns[side])
            cause = f"SELECT {check.expression} FROM {commas(f'{step} {SIDES[side]}' for side in check.sides)}"
            for query in rows(check, selected):
                tx.sieve.reject(tx, step, query, cause, again=again or len(check.sides) == 1)


def screened(tx: Transaction, rows: Relation, stages: Sequence[Stage], *, again: bool) -> Relation:
    """Return what the stages give for the rows that do not fail in them."""
    assert tx.sieve
    for stage in stages:
        if passing := tx.sieve.passing(tx, stage.name, rows.query(), again=again):
            rows = Relation().then(stage.source, passing)
        rows = rows.then(stage.name, stage.sql)
    return rows
