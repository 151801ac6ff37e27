"""A delivery as changes to a table: their numbers and keys, and the SQL that applies them in DuckDB."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from ..duck import nesting
from ..duck.datatypes import Type, storable, widened
from ..duck.engine import integers
from ..duck.quoting import all_of, commas, ident, same_keys, unique
from .sink import Delivery, Holding, Revision


def numbered(delivery: Delivery) -> pa.Table:
    """The delivery's rows, as `TableChanges` reads them."""
    rows = delivery.results.table.append_column("number", integers(np.arange(delivery.first, delivery.end)))
    return rows.append_column("step", delivery.steps).append_column("is_delete", delivery.deletes)


def identifying(delivery: Delivery) -> Sequence[int]:
    """The columns by which a change finds the rows that it takes away."""
    if delivery.revision is Revision.BY_ROW:
        return range(len(delivery.results.names))
    return (delivery.keys or ()) if delivery.revision is Revision.BY_KEY else ()


def replaced_from(delivery: Delivery, staged_rows: int) -> int | None:
    """The number of the first result to keep, if the delivery and what is staged take the place of the table's rows."""
    start = delivery.replaces_from
    return start if start is not None and start >= delivery.first - staged_rows else None


def table_holding(delivery: Delivery, rows: int, recorded: tuple[int, int] | None) -> Holding:
    """For a table with so many rows. `recorded` are the results and rows that the job's last write left, if any."""
    if not recorded:
        return Holding.FOREIGN if rows else Holding.of(0, delivery)
    results, rows_left = recorded
    if rows == rows_left:
        return Holding.of(results, delivery)
    if not rows:
        return Holding.of(0, delivery)
    return Holding.LESS if rows < rows_left else Holding.MORE


def exactly(sql: str, kind: Type) -> str:
    """Return SQL for a table's value that compares as the query's does, whatever the column's type and collation.

    It is in the result's type, because a wider one may spell one value in two ways, as '1' and '1.0'.
    """
    plain = storable(kind)
    value = f"TRY_CAST({sql} AS {plain})"
    if plain == "VARCHAR":
        return f'{value} COLLATE "binary"'
    if not nesting.members(kind) or not nesting.holds(kind, ["varchar"]):
        return value
    # COLLATE takes no nested value, and a cast that changes nothing else keeps the collations within one.
    return f"({{'value': {value}, 'other': 0}}::STRUCT(value {plain}, other BIGINT)).value"


class TableChanges:
    """The SQL that applies a delivery to a DuckDB table.

    A delivery that may end within a commit is staged. The next that ends one is applied, with all that is staged.
    """

    def __init__(self, delivery: Delivery, rows: str, table: str, stage: str) -> None:
        """`rows` is the name under which `numbered` is registered."""
        self._delivery, self._table, self._stage = delivery, table, stage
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
        self._keys = commas(f"c{i}" for i in identifying(delivery)) or "NULL"

    def stage(self, staged_types: list[str]) -> Iterator[str]:
        """`staged_types` are those of the stage's columns, if it exists."""
        if not staged_types:
            yield f"CREATE TABLE {self._stage} AS {self._delivered}"
        elif staged_types[: len(self._types)] == list(self._types.values()):
            yield f"INSERT INTO {self._stage} {self._delivered}"
        else:
            yield f"CREATE OR REPLACE TABLE {self._stage} AS {self._staged} UNION ALL {self._delivered}"

    def apply(self, staged_rows: int) -> Iterator[str]:
        """Delete the old rows and insert the new, for a table in which that is as good as an update."""
        if replaced_from(self._delivery, staged_rows) is not None:
            yield f"DELETE FROM {self._table}"
        elif self._delivery.revision is Revision.BY_KEY:
            yield f"DELETE FROM {self._table} t USING {self._pending(staged_rows)} n WHERE {self._matches}"
        elif self._delivery.revision is Revision.BY_ROW:
            yield f"DELETE FROM {self._table} WHERE rowid IN (SELECT t.rowid {self._old_rows(staged_rows)})"
        yield self._insert(self.new_rows(staged_rows))
        if staged_rows:
            yield f"DROP TABLE {self._stage}"

    def paired(self, staged_rows: int, identity: Sequence[int]) -> str:
        """Return a query of the new rows with their `number`, and the `place` of the old row that each one updates.

        A row with no place is to be inserted, and a place with no number is to be deleted.
        """
        columns = [f"c{i}" for i in identity]
        held = commas(["t.rowid AS place"], (f"{self._held[i]} AS c{i}" for i in identity))
        copy = f"row_number() OVER (PARTITION BY {commas(columns) or 'NULL'} ORDER BY {{}}) AS copy"
        return f"""
            SELECT {commas(f"n.{name}" for name in self._types)}, n.number, o.place
            FROM (SELECT *, {copy.format("number")} FROM {self.new_rows(staged_rows)}) n
            FULL JOIN (SELECT *, {copy.format("place")} FROM (SELECT {held} {self._old_rows(staged_rows)})) o
                ON {same_keys("n", "o", [*columns, "copy"])}"""

    def apply_in_place(self, staged_rows: int, identity: Sequence[int], pairs: str) -> Iterator[str]:
        """Update each old row that has a successor. `pairs` is a table of what `paired` gives."""
        yield f"DELETE FROM {self._table} WHERE rowid IN (SELECT place FROM {pairs} WHERE number IS NULL)"
        if values := commas(f"{name} = n.c{i}" for i, name in enumerate(self._names) if i not in identity):
            yield f"UPDATE {self._table} t SET {values} FROM {pairs} n WHERE t.rowid = n.place AND n.number IS NOT NULL"
        yield self._insert(f"{pairs} WHERE place IS NULL ORDER BY number")
        if staged_rows:
            yield f"DROP TABLE {self._stage}"

    def missing(self, staged_rows: int) -> str:
        """Return a query of the rows, as text, that the delivery deletes and the table lacks."""
        row = f"concat('(', concat_ws(', ', {self._keys}), ')')"
        if self._delivery.revision is Revision.BY_KEY:
            is_first = f"number = min(number) OVER (PARTITION BY {self._keys})"
            sought = f"(FROM {self._pending(staged_rows)} QUALIFY is_delete AND {is_first})"
            return f"SELECT {row} FROM {sought} n ANTI JOIN {self._table} t ON {self._matches}"
        return f"""
            WITH sought AS (FROM {self._net(staged_rows)} WHERE gain < 0)
            SELECT {row} FROM sought
            LEFT JOIN (SELECT n.place, count(*) AS copies FROM {self._table} t JOIN sought n ON {self._matches} GROUP BY 1)
                USING (place)
            WHERE coalesce(copies, 0) < -gain"""

    @property
    def key_sum(self) -> str:
        """SQL for a checksum of the keys of the table's rows `t`, in any order."""
        keys = commas(self._held[i] for i in identifying(self._delivery)) or "NULL"
        return f"coalesce(sum(hash({keys})), 0)"

    def _pending(self, staged_rows: int) -> str:
        pending = f"({self._staged} UNION ALL {self._delivered})" if staged_rows else f"({self._delivered})"
        start = replaced_from(self._delivery, staged_rows)
        return pending if start is None else f"(FROM {pending} WHERE number >= {start})"

    def _net(self, staged_rows: int) -> str:
        """Equal rows cannot be told apart, so the table gains or loses a number of copies of each."""
        return f"""(
            SELECT {self._keys}, sum(CASE WHEN is_delete THEN -1 ELSE 1 END)::BIGINT AS gain, min(number) AS place,
                max(CASE WHEN NOT is_delete THEN number END) AS last_insert
            FROM {self._pending(staged_rows)} GROUP BY {self._keys})"""

    def new_rows(self, staged_rows: int) -> str:
        """Return the rows that the table gains. A key is left with those that the last step to touch it inserted."""
        rows = self._pending(staged_rows)
        if self._delivery.revision is Revision.BY_ROW:
            return (
                f"(SELECT *, last_insert AS number, unnest(range(gain)) FROM {self._net(staged_rows)} ORDER BY place)"
            )
        if self._delivery.revision is Revision.BY_KEY and (staged_rows or not self._delivery.is_one_step):
            rows = f"(FROM {rows} QUALIFY step = max(step) OVER (PARTITION BY {self._keys}) ORDER BY number)"
        return f"(FROM {rows} WHERE NOT is_delete)"

    def kept_rows(self, staged_rows: int) -> str:
        """Return the table's rows that are neither updated nor deleted."""
        return f"(FROM {self._table} WHERE rowid NOT IN (SELECT t.rowid {self._old_rows(staged_rows)}))"

    def _old_rows(self, staged_rows: int) -> str:
        """Return the clauses, from FROM on, that leave the table's rows `t` that are taken away."""
        if replaced_from(self._delivery, staged_rows) is not None:
            return f"FROM {self._table} t"
        if self._delivery.revision is Revision.BY_KEY:
            return f"FROM {self._table} t SEMI JOIN {self._pending(staged_rows)} n ON {self._matches}"
        if self._delivery.revision is Revision.NONE:
            return f"FROM {self._table} t WHERE false"
        return f"""FROM {self._table} t JOIN {self._net(staged_rows)} n ON {self._matches}
            WHERE n.gain < 0 QUALIFY row_number() OVER (PARTITION BY n.place) <= -n.gain"""

    @property
    def _matches(self) -> str:
        return all_of(f"{self._held[i]} IS NOT DISTINCT FROM n.c{i}" for i in identifying(self._delivery))

    def _insert(self, rows: str) -> str:
        return f"INSERT INTO {self._table} ({commas(self._names)}) SELECT {commas(self._types)} FROM {rows}"
