"""The SQL that nets a commit's changes and applies them to a table in DuckDB: a sink's, or a copy of Delta's rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...duck.datatypes import storable, widened
from ...duck.engine import Connection, numbers, run
from ...duck.quoting import all_of, commas, ident, same_keys, unique
from ..sink import Revision
from .columns import exactly
from .commit import Commit
from .sink import Edited


class TableChanges:
    """The statements for one commit. In them the result's columns are c0, c1, ..., and the table's rows are `t`."""

    def __init__(self, commit: Commit, rows: str, table: str, stage: str) -> None:
        """`rows` is the name under which `commit.numbered()` is registered."""
        delivery = commit.delivery
        self._commit, self._revision, self._table, self._stage = commit, delivery.revision, table, stage
        self._names = list(map(ident, unique(delivery.results.names)))
        columns = delivery.results.columns()
        self._types = {f"c{i}": storable(kind) for i, (_, kind) in enumerate(columns)}
        self._held = [exactly(f"t.{name}", kind) for name, (_, kind) in zip(self._names, columns, strict=True)]
        values = (
            f"{sql}::{kind} AS {name}" for (sql, _), (name, kind) in zip(columns, self._types.items(), strict=True)
        )
        self._delivered = f"SELECT {commas(values)}, number, step, is_delete::BOOLEAN AS is_delete FROM {rows}"
        converted = (f"{widened(name, kind)} AS {name}" for name, kind in self._types.items())
        self._staged = f"SELECT {commas(converted)}, number, step, is_delete FROM {stage}"
        self._keys = commas(f"c{i}" for i in commit.keys) or "NULL"

    def stage(self, staged_types: list[str]) -> Iterator[str]:
        """Yield the statements that stage the delivery. `staged_types` are those of the stage's columns, if it exists."""
        if not staged_types:
            yield f"CREATE TABLE {self._stage} AS {self._delivered}"
        elif staged_types[: len(self._types)] == list(self._types.values()):
            yield f"INSERT INTO {self._stage} {self._delivered}"
        else:
            yield f"CREATE OR REPLACE TABLE {self._stage} AS {self._staged} UNION ALL {self._delivered}"

    def apply(self) -> Iterator[str]:
        """Yield the statements that delete the old rows and insert the new, where that is as good as an update."""
        if self._commit.replaces_all:
            yield f"DELETE FROM {self._table}"
        elif self._revision is Revision.BY_KEY:
            yield f"DELETE FROM {self._table} t USING {self._pending()} n WHERE {self._matches}"
        elif self._revision is Revision.BY_ROW:
            yield f"DELETE FROM {self._table} WHERE rowid IN (SELECT t.rowid {self._old_rows()})"
        yield self._insert(self.new_rows())
        if self._commit.staged_rows:
            yield f"DROP TABLE {self._stage}"

    def paired(self, identity: Sequence[int]) -> str:
        """Return a query of the new rows with their `number`, and the `place` of the old row that each one updates.

        A row with no place is to be inserted, and a place with no number is to be deleted.
        """
        columns = [f"c{i}" for i in identity]
        held = commas(["t.rowid AS place"], (f"{self._held[i]} AS c{i}" for i in identity))
        copy = f"row_number() OVER (PARTITION BY {commas(columns) or 'NULL'} ORDER BY {{}}) AS copy"
        return f"""
            SELECT {commas(f"n.{name}" for name in self._types)}, n.number, o.place
            FROM (SELECT *, {copy.format("number")} FROM {self.new_rows()}) n
            FULL JOIN (SELECT *, {copy.format("place")} FROM (SELECT {held} {self._old_rows()})) o
                ON {same_keys("n", "o", [*columns, "copy"])}"""

    def apply_in_place(self, identity: Sequence[int], pairs: str) -> Iterator[str]:
        """Yield the statements that update each old row that has a successor. `pairs` is a table of `paired`."""
        yield f"DELETE FROM {self._table} WHERE rowid IN (SELECT place FROM {pairs} WHERE number IS NULL)"
        if values := commas(f"{name} = n.c{i}" for i, name in enumerate(self._names) if i not in identity):
            yield f"UPDATE {self._table} t SET {values} FROM {pairs} n WHERE t.rowid = n.place AND n.number IS NOT NULL"
        yield self._insert(f"{pairs} WHERE place IS NULL ORDER BY number")
        if self._commit.staged_rows:
            yield f"DROP TABLE {self._stage}"

    def require_rows_to_delete(self, con: Connection) -> None:
        """Raise `Edited` if the table lacks a row that the commit deletes and must find."""
        commit = self._commit
        is_due = commit.must_find_rows and (commit.staged_rows or numbers(commit.delivery.deletes).any())
        if is_due and (found := run(con, f"{self._missing()} LIMIT 1")):
            raise Edited.lacks(found[0][0])

    def _missing(self) -> str:
        """Return a query of the rows, as text, that the delivery deletes and the table lacks."""
        row = f"concat('(', concat_ws(', ', {self._keys}), ')')"
        if self._revision is Revision.BY_KEY:
            is_first = f"number = min(number) OVER (PARTITION BY {self._keys})"
            sought = f"(FROM {self._pending()} QUALIFY is_delete AND {is_first})"
            return f"SELECT {row} FROM {sought} n ANTI JOIN {self._table} t ON {self._matches}"
        return f"""
            WITH sought AS (FROM {self._net()} WHERE gain < 0)
            SELECT {row} FROM sought
            LEFT JOIN (SELECT n.place, count(*) AS copies FROM {self._table} t JOIN sought n ON {self._matches} GROUP BY 1)
                USING (place)
            WHERE coalesce(copies, 0) < -gain"""

    @property
    def key_sum(self) -> str:
        """SQL for a checksum of the keys of the table's rows `t`, in any order."""
        keys = commas(self._held[i] for i in self._commit.keys) or "NULL"
        return f"coalesce(sum(hash({keys})), 0)"

    def _pending(self) -> str:
        pending = (
            f"({self._staged} UNION ALL {self._delivered})" if self._commit.staged_rows else f"({self._delivered})"
        )
        start = self._commit.delivery.replaces_from
        return f"(FROM {pending} WHERE number >= {start})" if self._commit.replaces_all else pending

    def _net(self) -> str:
        """Return a query of how many copies of each row the table gains or loses, as equal rows cannot be told apart."""
        return f"""(
            SELECT {self._keys}, sum(CASE WHEN is_delete THEN -1 ELSE 1 END)::BIGINT AS gain, min(number) AS place,
                max(CASE WHEN NOT is_delete THEN number END) AS last_insert
            FROM {self._pending()} GROUP BY {self._keys})"""

    def new_rows(self) -> str:
        """Return the rows that the table gains. A key is left with those that the last step to touch it inserted."""
        rows = self._pending()
        if self._revision is Revision.BY_ROW:
            return f"(SELECT *, last_insert AS number, unnest(range(gain)) FROM {self._net()} ORDER BY place)"
        if self._revision is Revision.BY_KEY and not self._commit.is_one_step:
            rows = f"(FROM {rows} QUALIFY step = max(step) OVER (PARTITION BY {self._keys}) ORDER BY number)"
        return f"(FROM {rows} WHERE NOT is_delete)"

    def trial(self, end: int) -> Iterator[str]:
        """Yield statements that fail if the table cannot take the new rows before a number. They are to be undone."""
        yield f"DELETE FROM {self._table} WHERE rowid IN (SELECT t.rowid {self._old_rows()})"
        yield self._insert(f"{self.new_rows()} WHERE number < {end}")

    def kept_rows(self) -> str:
        """Return the table's rows that are neither updated nor deleted."""
        return f"(FROM {self._table} WHERE rowid NOT IN (SELECT t.rowid {self._old_rows()}))"

    def _old_rows(self) -> str:
        """Return the clauses, from FROM on, that leave the table's rows `t` that are taken away."""
        if self._commit.replaces_all:
            return f"FROM {self._table} t"
        if self._revision is Revision.BY_KEY:
            return f"FROM {self._table} t SEMI JOIN {self._pending()} n ON {self._matches}"
        if self._revision is Revision.NONE:
            return f"FROM {self._table} t WHERE false"
        return f"""FROM {self._table} t JOIN {self._net()} n ON {self._matches}
            WHERE n.gain < 0 QUALIFY row_number() OVER (PARTITION BY n.place) <= -n.gain"""

    @property
    def _matches(self) -> str:
        return all_of(f"{self._held[i]} IS NOT DISTINCT FROM n.c{i}" for i in self._commit.keys)

    def _insert(self, rows: str) -> str:
        return f"INSERT INTO {self._table} ({commas(self._names)}) SELECT {commas(self._types)} FROM {rows}"
