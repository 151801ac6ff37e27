"""A DuckDB table's columns and constraints: how they follow a result, and which of its rows they refuse."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import duckdb

from ...duck import datatypes
from ...duck.datatypes import Type, widened
from ...duck.engine import Connection, run, value
from ...duck.quoting import all_of, commas, fold, ident, literal, unique
from ...errors import UbikError
from ..mirror.columns import exactly, lost_column, rounded_value, unknown_column, would_round
from ..mirror.commit import Commit, UniqueKey
from ..sink import Refused

CONSTRAINT_HINT = "Make the table without that constraint, or have the query leave such rows out."


class Constraint(NamedTuple):
    """A row of duckdb_constraints()."""

    kind: str
    text: str
    columns: list[str]
    expression: str | None
    parent: str | None
    parent_columns: list[str]


def column_types(con: Connection, table: str) -> dict[str, Type]:
    """Return a table's types by folded name, or nothing if there is no such table."""
    try:
        relation = con.sql(f"FROM {table}")
    except duckdb.CatalogException:
        return {}
    return dict(zip(map(fold, relation.columns), relation.types, strict=True))


class TableColumns:
    """The columns and constraints of a table, which may not exist yet, as one delivery finds them."""

    def __init__(self, con: Connection, database: str, table: str, title: str, commit: Commit, rows: str) -> None:
        """`database` is quoted, `title` names the table in messages, and `commit.numbered()` is registered as `rows`."""
        self._con, self._title, self._commit, self._rows = con, title, commit, rows
        self._delivery = delivery = commit.delivery
        self._schema, self._bare_name = f"{database}.main", table
        self._table = f"{self._schema}.{ident(table)}"
        self._spelled = unique(delivery.results.names)
        self._names, self._results = list(map(fold, self._spelled)), delivery.results.columns()
        self._held = column_types(con, self._table)
        self._constraints = [
            constraint
            for constraint in self._read_constraints(database)
            if {fold(name) for name in constraint.columns} <= set(self._names)
        ]
        self.types = dict(zip(self._names, delivery.results.types, strict=True))
        self.others = [name for name in self._held if name not in self.types]
        self.dropped = self._dropped()

    def _read_constraints(self, database: str) -> Iterator[Constraint]:
        sql = f"""
            SELECT database_name, table_name, constraint_type, constraint_text, constraint_column_names, expression,
                referenced_table, referenced_column_names
            FROM duckdb_constraints() WHERE schema_name = 'main' AND lower(table_name) = lower({literal(self._bare_name)})"""
        for its_database, table, *constraint in run(self._con, sql):
            if fold(ident(its_database)) == fold(database) and fold(table) == fold(self._bare_name):
                yield Constraint(*constraint)

    def _dropped(self) -> list[str]:
        """Return the table's columns that the job wrote before it evolved, and no longer does."""
        if self._commit.before.types is not None:
            return [name for name in self._commit.dropped_columns() if name in self._held]
        has_other_width = len(self._delivery.receipt.get("types", self.types)) != len(self.types)
        return self.others if has_other_width or self.types.keys() - self._held.keys() else []

    @property
    def unique_keys(self) -> list[UniqueKey]:
        return [
            UniqueKey([self._names.index(fold(name)) for name in each.columns], each.kind == "PRIMARY KEY")
            for each in self._constraints
            if each.kind in ("PRIMARY KEY", "UNIQUE")
        ]

    def fit(self) -> None:
        """Add the columns that the job has gained, and widen those that have the result's former type.

        Where the ledger has no types by name, the receipt's go by position.
        """
        if not self._held:
            return
        delivery, former = self._delivery, self._commit.before.types
        keys = () if self._commit.replaces_all else self._commit.keys
        were = dict(zip(self._names, delivery.receipt.get("types", []), strict=False)) if former is None else former
        for i, (name, (_, kind)) in enumerate(zip(self._names, self._results, strict=True)):
            column = ident(self._spelled[i])
            if name not in self._held:
                if i in keys if former is None else name in former:
                    raise lost_column(self._title, column)
                self._add(column, kind, is_ours=former != {})
                self._held[name] = kind
            elif (held := str(self._held[name])) != str(kind) and (
                were.get(name) == held or (former is None and not were and self._changed_rows(i))
            ):
                with contextlib.suppress(duckdb.BinderException, duckdb.CatalogException):  # an index or a CHECK has it
                    self._retype(column, kind)
                    self._held[name] = kind

    def _add(self, column: str, kind: Type, *, is_ours: bool) -> None:
        if not is_ours:
            add = f"ALTER TABLE {ident(self._bare_name)} ADD {column} {kind}"
            raise unknown_column(self._title, column, f"run this in its file: {add}")
        run(self._con, f"ALTER TABLE {self._table} ADD COLUMN {column} {kind}")

    def _retype(self, column: str, kind: Type) -> None:
        if not self._commit.replaces_all and (stored := rounded_value(self._con, self._table, column, kind)):
            alter = f"ALTER TABLE {ident(self._bare_name)} ALTER {column} TYPE VARCHAR"
            raise would_round(self._title, column, stored, kind, alter)
        has_values = value(self._con, f"SELECT count({column}) FROM {self._table}")
        converted = widened(column, kind) if has_values else "NULL"
        run(self._con, f"ALTER TABLE {self._table} ALTER {column} TYPE {kind} USING {converted}")

    def refuse_misfits(self) -> None:
        """Raise `Refused` for the new rows that a column would change, or that break a constraint by themselves."""
        for i, (name, (_, kind)) in enumerate(zip(self._names, self._results, strict=True)):
            if str(held := self._held.get(name, kind)) != str(kind) and (found := self._changed_rows(i)):
                column = ident(self._spelled[i])
                cause = f"the table has {column} as {held}, which would change"
                alter = f"ALTER TABLE {ident(self._bare_name)} ALTER {column} TYPE {kind}"
                hint = f"Drop any index or CHECK on the column, run this in the table's file, and then the job again: {alter}"
                raise Refused({place: f"{cause} {text!r:.100}" for place, text in found}, hint)
        for constraint in self._constraints:
            if is_broken := self._breach(constraint):
                self._refuse(constraint, f"SELECT __ubik_number FROM {self._as_stored} n WHERE {is_broken}")

    def _changed_rows(self, i: int) -> list[tuple[int, str]]:
        """Return the place and value of each new row that this column of the table would change."""
        sql, kind = self._results[i]
        if datatypes.is_unknown(kind):
            return []
        is_changed = f"{exactly(f'TRY_CAST({sql} AS {self._held[self._names[i]]})', kind)} IS DISTINCT FROM {sql}"
        place = f"number - {self._delivery.first}"
        return run(
            self._con, f"SELECT {place}, ({sql})::VARCHAR FROM {self._rows} WHERE is_delete = 0 AND {is_changed}"
        )

    @property
    def _as_stored(self) -> str:
        values = (
            f"TRY_CAST({sql} AS {self._held[name]}) AS {ident(name)}"
            for name, (sql, _) in zip(self._names, self._results, strict=True)
        )
        return f"(SELECT {commas(values)}, number AS __ubik_number FROM {self._rows} r WHERE r.is_delete = 0)"

    def _breach(self, constraint: Constraint) -> str | None:
        """Return SQL for whether the row `n` breaks the constraint, if that does not depend on the table's other rows."""
        columns = [f"n.{ident(name)}" for name in constraint.columns]
        if constraint.kind == "NOT NULL":
            return f"{columns[0]} IS NULL"
        if constraint.kind == "CHECK":
            return f"TRY(NOT {constraint.expression})"
        if (
            constraint.kind != "FOREIGN KEY"
            or not constraint.parent
            or fold(constraint.parent) == fold(self._bare_name)
        ):
            return None
        same = all_of(f"p.{ident(name)} = {sql}" for name, sql in zip(constraint.parent_columns, columns, strict=True))
        has_no_parent = f"NOT EXISTS (FROM {self._schema}.{ident(constraint.parent)} p WHERE {same})"
        return all_of([*(f"{sql} IS NOT NULL" for sql in columns), has_no_parent])

    def require_defaults(self) -> None:
        """Raise if a column of the user's own needs a value, which is the table's fault and not a row's."""
        for name, _, may_be_null, _, default, _ in run(self._con, f"DESCRIBE {self._table}") if self.others else []:
            if fold(name) in self.others and may_be_null == "NO" and default is None:
                message = f"{self._title} needs a value for {ident(name)}, which the result lacks."
                raise UbikError("SINK_ERROR", message, "Give that column a default, or select it in the query.")

    def refuse_duplicates(self, new_rows: str, kept_rows: str) -> None:
        """Raise `Refused` for the new rows that repeat a unique key of a row that stays, or of an earlier new one."""
        for constraint in self._constraints:
            if constraint.kind not in ("PRIMARY KEY", "UNIQUE"):
                continue
            places = [self._names.index(fold(name)) for name in constraint.columns]
            held = commas(exactly(ident(self._names[i]), self._results[i][1]) for i in places)
            keys = [f"c{i}" for i in places]
            self._refuse(
                constraint,
                f"""SELECT number
                FROM (SELECT {commas(keys)}, number FROM {new_rows} UNION ALL SELECT {held}, -1 FROM {kept_rows})
                WHERE {all_of(f"{key} IS NOT NULL" for key in keys)}
                QUALIFY row_number() OVER (PARTITION BY {commas(keys)} ORDER BY number) > 1""",
            )

    def _refuse(self, constraint: Constraint, numbers: str) -> None:
        """Raise `Refused` for the results that break a constraint, given a query of their numbers.

        Staged ones cannot be refused.
        """
        first = self._delivery.first
        if places := [number - first for (number,) in run(self._con, numbers) if number >= first]:
            on = f" on {ident(constraint.columns[0])}" if constraint.kind == "NOT NULL" else ""
            cause = f"it breaks the table's constraint {constraint.text}{on}"
            raise Refused(dict.fromkeys(places, cause), CONSTRAINT_HINT)
