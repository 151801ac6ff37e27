"""The table that a stream of changes describes."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..checkpoint.manifest import StateColumn, StateTable
from ..checkpoint.transaction import Cause, Transaction
from ..duck import datatypes
from ..duck.quoting import commas, ident, literal, same_keys
from ..errors import RowFailure
from ..formats.changes import CHANGE, DELETE, INSERT, KEY, STRICT_DELETE, TRUNCATE, UNCHANGED
from .base import Delta, Operator, Partials, Relation
from .columns import ORDER, POSITION, ROW, key_names
from .state import KeyedState

_NEVER_SEEN = "it deletes a row that the input does not have"


def _what_equality_ignores(column: StateColumn) -> str | None:
    """Return SQL that tells -0 from 0, and a month from 30 days, if the column may have them."""
    if column.type in ("DOUBLE", "FLOAT"):
        return f"signbit({column.name})"
    return f"{column.name}::VARCHAR" if re.search("DOUBLE|FLOAT|INTERVAL", column.type) else None


@dataclass(frozen=True, kw_only=True)
class CurrentRows(Operator):
    """Applies inserts and deletes, and gives the rows that differ. A row's upsert key is its `id`: where it arrived.

    A row that comes again as it was keeps its id. So a source can tell of any change by a TRUNCATE and all its rows.
    """

    columns: tuple[StateColumn, ...]  # the input's, which has CHANGE and POSITION too
    key: tuple[int, ...]  # their places; with none, a delete takes one copy of its row
    keeps_unchanged: bool  # the input has UNCHANGED
    is_reloaded: bool  # its source gives all rows again when other columns are read
    fix: str  # for a delete that finds no row
    is_asked_whole: bool = False

    @property
    def holds(self) -> bool:
        return self.is_asked_whole

    def tables(self) -> list[StateTable]:
        return [self._stored]

    @functools.cached_property
    def _stored(self) -> StateTable:
        own = (
            replace(each, name=name, type=datatypes.storable(datatypes.parse(each.type)))
            for name, each in zip(self._values, self.columns, strict=True)
        )
        found_by = tuple(self._values[place] for place in self.key) or tuple(self._values)
        return StateTable(f"{self.name}_rows", self.name, ("rows",), (*own, StateColumn("id", "BIGINT")), found_by)

    @property
    def _values(self) -> list[str]:
        return [f"c{place}" for place in range(len(self.columns))]

    @property
    def _row(self) -> str:
        return commas(self._values, ["id"])

    @property
    def _by_key(self) -> str:
        return f"PARTITION BY {commas(self._stored.key) or 'NULL'}"

    def step(self, tx: Transaction, inputs: Sequence[Delta], partials: Partials) -> Delta:
        state = KeyedState(tx, self._stored, self._stored.key if self.key else (), is_looked_up=True)
        came, gone = self._apply(tx, state, inputs[0].rows) if inputs[0].rows else (None, None)
        came = state.rows if tx.cause is Cause.RESTATE else came
        if self.holds or not (came or gone):
            return Delta()
        ids = " UNION ALL ".join(f"SELECT id AS {key_names(1)[0]} FROM {rows}" for rows in (came, gone) if rows)
        return Delta(self._given(came or f"{state.rows} LIMIT 0"), changed_keys=f"({ids})")

    def _apply(self, tx: Transaction, state: KeyedState, given: Relation) -> tuple[str | None, str | None]:
        """Change the state, and return tables of the rows that have come and of those that have gone, if there are any."""
        stored = zip(self.columns, self._stored.columns, strict=False)
        typed = (f"{ident(column.name)}::{own.type} AS {own.name}" for column, own in stored)
        hidden = [f"{POSITION} AS id", CHANGE, *[UNCHANGED] * self.keeps_unchanged]
        new, _ = tx.materialize(f"{self.name}_new", given.query(f"SELECT {commas(typed, hidden)} FROM {given.name}"))
        codes, cut = tx.value(f"SELECT (list(DISTINCT {CHANGE}), max(id) FILTER ({CHANGE} = {TRUNCATE})) FROM {new}")
        if cut is None:
            old, found = state.look_up(new if self.key else f"(FROM {new} WHERE {CHANGE} <> {INSERT})")
        else:
            old, found = tx.materialize(f"{self.name}_all", f"SELECT *, rowid AS {ROW} FROM {state.rows}")
            new = f"(FROM {new} WHERE id > {cut})"
        before = old if cut is None else f"(FROM {old} LIMIT 0)"
        if STRICT_DELETE in (codes or ()) or (DELETE in (codes or ()) and not self.key):
            new = self._without_unfounded(tx, before, new)
        changes = self._latest(tx, before, new) if self.key else f"SELECT {self._row}, {CHANGE} FROM {new}"
        gone = None
        if found or (not self.key and codes != [INSERT]):
            changes, gone = self._net(tx, state, old, changes, replaces=bool(self.key) or cut is not None)
        came, count = tx.materialize(f"{self.name}_came", f"SELECT {self._row} FROM ({changes})")
        state.append(f"FROM {came}")
        return came if count else None, gone

    def _history(self, old: str, new: str) -> str:
        """Return the old rows as inserts, and the new ones. `place` is their order."""
        return f"""(
            SELECT {self._row}, {INSERT} AS {CHANGE}, (false, id, true) AS place FROM {old}
            UNION ALL BY NAME SELECT *, (true, id, {CHANGE} = {INSERT}) AS place FROM {new})"""

    def _without_unfounded(self, tx: Transaction, old: str, new: str) -> str:
        """Return the new rows, less each delete that must find a row and finds none. That is a bad row."""
        in_order = f"({self._by_key} ORDER BY place ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)"
        if self.key:
            rows = self._history(old, new)
            finds_none = f"{CHANGE} = {STRICT_DELETE} AND last({CHANGE}) OVER {in_order} IS DISTINCT FROM {INSERT}"
        else:  # the count of copies falls to a new low
            copies = f"sum(CASE {CHANGE} WHEN {INSERT} THEN 1 ELSE -1 END) OVER ({self._by_key} ORDER BY place)"
            rows = f"(SELECT *, {copies} AS copies FROM {self._history(old, new)})"
            finds_none = f"copies < least(0, min(copies) OVER {in_order})"
        unfounded, count = tx.materialize(
            f"{self.name}_unfounded", f"SELECT {self._row} FROM {rows} QUALIFY {finds_none}"
        )
        if not count:
            return new
        if not tx.sieve:
            raise RowFailure.of_several(_NEVER_SEEN)
        shown = commas(f"{own} AS {ident(each.label)}" for own, each in zip(self._values, self.columns, strict=True))
        tx.sieve.refuse(
            tx, self.name, f"SELECT {shown or 'NULL AS row'} FROM {unfounded} ORDER BY id", _NEVER_SEEN, self.fix
        )
        return f"(FROM {new} WHERE {CHANGE} = {INSERT} OR id NOT IN (SELECT id FROM {unfounded}))"

    def _latest(self, tx: Transaction, old: str, new: str) -> str:
        """Return a query for the last row of each key that a batch touches, unless that is deleted."""
        is_last = f"row_number() OVER ({self._by_key} ORDER BY id DESC, {CHANGE}) = 1 AND {CHANGE} = {INSERT}"
        latest = f"FROM {new} QUALIFY {is_last}"
        if self.keeps_unchanged and tx.value(f"SELECT count({UNCHANGED}) FROM {new}"):
            latest = self._with_unchanged(tx, latest, self._history(old, new))
        return f"SELECT {self._row}, {CHANGE} FROM ({latest})"

    def _with_unchanged(self, tx: Transaction, latest: str, history: str) -> str:
        """Return a query that fills in the values that rows have kept, going back one version after another."""
        earlier = f"SELECT id, {CHANGE}, lag(t) OVER ({self._by_key} ORDER BY place) AS was FROM {history} t"
        deleted, _ = tx.materialize(
            f"{self.name}_deleted", f"SELECT id, was FROM ({earlier}) WHERE {CHANGE} <> {INSERT}"
        )
        filled = commas(
            f"CASE WHEN {literal(each.name)} IN r.{UNCHANGED} THEN was.{own} ELSE r.{own} END"
            for own, each in zip(self._values, self.columns, strict=True)
        )
        return f"""WITH RECURSIVE r AS (
                SELECT {self._row}, {CHANGE}, coalesce({UNCHANGED}, []) AS {UNCHANGED}, id AS version FROM ({latest})
                UNION ALL
                SELECT {filled}, r.id, r.{CHANGE}, list_intersect(r.{UNCHANGED}, coalesce(was.{UNCHANGED}, [])), was.id
                FROM r JOIN {deleted} d ON d.id = r.version WHERE r.{UNCHANGED} <> [])
            FROM r WHERE {UNCHANGED} = []"""

    def _net(
        self, tx: Transaction, state: KeyedState, old: str, changes: str, *, replaces: bool
    ) -> tuple[str, str | None]:
        """Delete the old rows that go. Return a query for the inserts that no delete cancels, and a table of the former.

        The old rows all go if the changes `replace` them, and else only those that a delete takes.
        """
        marks = [mark for own in self._stored.columns if replaces and (mark := _what_equality_ignores(own))]
        alike = [*self._values, *(f"m{n}" for n in range(len(marks)))]
        marked = commas(["*"], (f"{mark} AS m{n}" for n, mark in enumerate(marks)))
        rows = f"""SELECT {self._row}, {ROW}, {-replaces:d} AS weight FROM {old}
            UNION ALL SELECT {self._row}, NULL, CASE {CHANGE} WHEN {INSERT} THEN 1 ELSE -1 END FROM ({changes})"""
        net, _ = tx.materialize(
            f"{self.name}_net",
            f"""WITH t AS (SELECT {marked} FROM ({rows})),
                g AS (SELECT {commas(alike) or "NULL"}, sum(weight) AS gain FROM t GROUP BY ALL HAVING gain <> 0)
            SELECT t.* FROM t JOIN g ON {same_keys("t", "g", alike)}
            WHERE CASE WHEN gain > 0 THEN weight > 0 ELSE {ROW} IS NOT NULL END
            QUALIFY row_number() OVER (PARTITION BY {commas(f"t.{name}" for name in alike) or "NULL"} ORDER BY id) <= abs(gain)""",
        )
        gone, count = tx.materialize(f"{self.name}_gone", f"SELECT id, {ROW} FROM {net} WHERE {ROW} IS NOT NULL")
        if count:
            state.delete(f"rowid IN (SELECT {ROW} FROM {gone})")
        return f"FROM {net} WHERE {ROW} IS NULL", gone if count else None

    def _given(self, rows: str) -> Relation:
        named = (
            f"{'NULL' if each.type == datatypes.UNKNOWN else own} AS {ident(each.name)}"
            for own, each in zip(self._values, self.columns, strict=True)
            if each.name != KEY
        )
        hidden = (f"id AS {name}" for name in (ORDER, *key_names(1)))
        return Relation().then(self.name, f"SELECT {commas(named, hidden)} FROM {rows}")

    def current(self, tx: Transaction, inputs: Sequence[Relation | None], partials: Partials) -> Relation | None:
        return self._given(tx.table(self._stored.name))

    def facts(self) -> list[tuple[str, str]]:
        key = commas(self.columns[place].label for place in self.key)
        kept = f"the present row of each {key}" if key else "each present row"
        return [(self.name, f"changing; keeps {kept} of an input that changes, until that is deleted (unbounded)")]
