"""Counts and exact sums over rows that change."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from ..checkpoint.manifest import StateColumn, StateTable
from ..checkpoint.transaction import Cause, Transaction
from ..duck.quoting import commas, group_by, same_keys
from .base import Delta, Operator, Partials, Relation
from .columns import ORDER, key_names
from .differences import Differences
from .groups import sort_key
from .state import KeyedState

ROWS = "__t0"  # a group's number of rows


@dataclass(frozen=True, kw_only=True)
class Totals(Operator):
    """A GROUP BY that adds the rows that come to their groups, and subtracts those that go. It reads `Differences`.

    Sums that are not exact would drift, so their groups are added up again. A group is dropped with its last row.
    """

    source: Differences
    keys: tuple[StateColumn, ...]  # columns of the input
    totals: tuple[tuple[str, StateColumn], ...]  # each as an aggregate over the input, ROWS first
    results: tuple[str, ...]  # each call's, as SQL over the totals
    is_exact: bool
    text: str  # the calls, in words
    is_asked_whole: bool = False

    @property
    def is_derived(self) -> bool:
        return True

    def tables(self) -> list[StateTable]:
        return [self._stored]

    @functools.cached_property
    def _stored(self) -> StateTable:
        columns = (*self.keys, *(column for _, column in self.totals))
        return StateTable(f"{self.name}_groups", self.name, ("totals",), columns, tuple(key.name for key in self.keys))

    def step(self, tx: Transaction, inputs: Sequence[Delta], partials: Partials) -> Delta:
        (given,), key, cursor = inputs, self._stored.key, tx.cursor(self.name)
        if self.is_asked_whole:
            return Delta()
        state = KeyedState(tx, self._stored, key, is_looked_up=True)
        # With no keys there is a row even for no input.
        gives_all, cursor["started"] = tx.cause is Cause.RESTATE or not (key or "started" in cursor), 1
        signed = [(given.rows, ""), (self.source.all_rows(tx), "") if gives_all else (given.deletes, "-")]
        if not (changes := [f"({rows.query(self._summed(sign))})" for rows, sign in signed if rows]):
            return Delta()
        stored = f"FROM {state.matching('change')}"
        if not (self.is_exact or gives_all):
            changes, stored = self._added_again(tx, given)
        if gives_all:  # the totals start afresh, as the source may be older or newer than they are
            stored = f"SELECT {commas(key, ['0'] * len(self.totals))} FROM {state.rows}"
        sums = (f"coalesce(sum({column.name}), 0) AS {column.name}" for _, column in self.totals)
        after, _ = tx.materialize(
            f"{self.name}_after",
            f"""WITH change AS MATERIALIZED ({" UNION ALL ".join(changes)})
            SELECT {commas(key, sums)} FROM (FROM change UNION ALL {stored}){group_by(key)}""",
        )
        state.delete_keys(after)
        state.append(f"FROM {after} WHERE {ROWS} > 0")
        named = commas(map("{} AS {}".format, key, key_names(len(key))))
        return Delta(
            Relation().then(self.name, self.finished(after)), changed_keys=f"(SELECT {named or 0} FROM {after})"
        )

    def _added_again(self, tx: Transaction, given: Delta) -> tuple[list[str], str]:
        """Return the totals of the rows that come, with none for those that go; and of the rows that stay in their groups."""
        key, rows = self._stored.key, self.source.all_rows(tx)
        none = f"SELECT {commas(key, (f'0 AS {column.name}' for _, column in self.totals))} FROM {self.inputs[0]}"
        changes = [
            f"({each.query(sql)})" for each, sql in ((given.rows, self._summed()), (given.deletes, none)) if each
        ]
        touched = f"SELECT r.* FROM {rows.name} r SEMI JOIN change ON {same_keys('r', 'change', key) or 'true'}"
        return changes, f"({rows.query(self._summed(rows=f'({touched})'))})"

    def current(self, tx: Transaction, inputs: Sequence[Relation | None], partials: Partials) -> Relation | None:
        return inputs[0] and inputs[0].then(self.name, self.whole_sql)

    @property
    def whole_sql(self) -> str:
        return self.finished(f"({self._summed()})")

    def _summed(self, sign: str = "", rows: str = "") -> str:
        totals = (f"{sign}{sql} AS {column.name}" for sql, column in self.totals)
        return f"SELECT {commas(self._stored.key, totals)} FROM {rows or self.inputs[0]}{group_by(self._stored.key)}"

    def finished(self, groups: str) -> str:
        """Return the results of some groups' totals, in the columns that any aggregate gives."""
        key = self._stored.key
        results = (f"{sql} AS __v{number}" for number, sql in enumerate(self.results))
        selected = commas(key, ["0 AS __set", f"{sort_key(key)} AS {ORDER}"], results)
        return f"SELECT {selected} FROM {groups}" + (f" WHERE {ROWS} > 0" if key else "")

    def facts(self) -> list[tuple[str, str]]:
        others = "no other row" if self.is_exact else "the group's other rows, as its sums are not exact"
        return [(self.name, f"changing; adds each change to its group's {self.text}, and reads {others}")]

    def statements(self) -> list[tuple[str, str]]:
        return [(self.name, self.whole_sql)]
