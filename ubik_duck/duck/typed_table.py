"""Rows from DuckDB, pandas, polars or Arrow, with the DuckDB types that Arrow alone would lose."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import duckdb
import pyarrow as pa

from ..errors import UbikError, unsupported
from . import datatypes, nesting
from .datatypes import Type
from .engine import Connection, carry, register, registered, run, scratch, with_text_for
from .quoting import commas, ident, literal, unique

_ROWS = "__ubik_typed"
# A user's connection may export these lossily, and its settings are not ours to change.
_LOSSY = ("hugeint", "uhugeint", "bignum", "bit", "time with time zone", "interval")


@dataclass(frozen=True)
class TypedTable:
    """An Arrow table whose columns give their exact values when cast to `types`."""

    table: pa.Table
    types: dict[str, str]  # by name, in the columns' order
    collated: tuple[str, ...] = ()  # the columns that had a collation, which is not kept

    @staticmethod
    def of_arrow(table: pa.Table) -> TypedTable:
        types = duckdb_types(table)
        return TypedTable(table.rename_columns(list(types)), types)

    @staticmethod
    def empty(types: Mapping[str, str]) -> TypedTable:
        nulls = commas(f"{datatypes.null(kind)} AS {ident(name)}" for name, kind in types.items())
        return TypedTable(carry(scratch(), f"SELECT {nulls} LIMIT 0"), dict(types))

    def select(self, source: str) -> str:
        """Return SQL for the rows in their own types, from the Arrow table under the name `source`."""
        columns = (f"{ident(name)}::{kind} AS {ident(name)}" for name, kind in self.types.items())
        return f"SELECT {commas(columns)} FROM {ident(source)}"

    def register(self, con: Connection, name: str) -> None:
        hidden = f"{_ROWS}_{name}"
        register(con, hidden, self.table)
        run(con, f"CREATE OR REPLACE TEMP VIEW {ident(name)} AS {self.select(hidden)}")

    def cast(self, types: Mapping[str, str]) -> TypedTable:
        """Return these columns, in this order and in these types."""
        columns = commas(f"{ident(name)}::{kind} AS {ident(name)}" for name, kind in types.items())
        with registered(scratch(), _ROWS, self.table) as con:
            return TypedTable(carry(con, f"SELECT {columns} FROM ({self.select(_ROWS)})"), dict(types), self.collated)

    def survives(self, name: str, kind: str) -> bool:
        """Return whether each value of a column comes back the same from a cast to `kind`."""
        back = f"TRY_CAST(TRY_CAST({ident(name)} AS {kind}) AS {self.types[name]})"
        with registered(scratch(), _ROWS, self.table) as con:
            return not run(con, f"FROM ({self.select(_ROWS)}) WHERE {ident(name)} IS DISTINCT FROM {back} LIMIT 1")


def duckdb_types(table: pa.Table) -> dict[str, str]:
    with registered(scratch(), _ROWS, table) as con:
        return relation_types(con.sql(f"FROM {_ROWS}"))


def relation_types(relation: duckdb.DuckDBPyRelation) -> dict[str, str]:
    return dict(zip(unique(relation.columns), map(str, relation.types), strict=True))


def as_table(data: Any) -> TypedTable | None:
    """Return the rows of an Arrow table or batch, a relation or a DataFrame. None for anything else."""
    if isinstance(data, TypedTable):
        return data
    if isinstance(data, pa.RecordBatch):
        return TypedTable.of_arrow(pa.Table.from_batches([data]))
    if isinstance(data, pa.Table):
        return TypedTable.of_arrow(data)
    if isinstance(data, duckdb.DuckDBPyRelation):
        collated, types = collated_columns(data), relation_types(data)
        return TypedTable(with_text_for(data, _LOSSY).to_arrow_table().rename_columns(list(types)), types, collated)
    if type(data).__module__.startswith("pandas") and hasattr(data, "columns"):
        return _of_pandas(data)
    if type(data).__module__.startswith("polars") and hasattr(data, "lazy"):
        return _of_polars(data.lazy().collect())
    return None


def as_reader(relation: duckdb.DuckDBPyRelation, rows: int = 1_000_000) -> tuple[pa.RecordBatchReader, dict[str, str]]:
    """Return a relation's rows, a batch at a time, and their types."""
    return with_text_for(relation, _LOSSY).to_arrow_reader(rows), relation_types(relation)


def _of_pandas(frame: Any) -> TypedTable:
    con = scratch()
    con.register(_ROWS, frame)
    try:
        table, types = carry(con, f"FROM {_ROWS}"), relation_types(con.sql(f"FROM {_ROWS}"))
    finally:
        con.unregister(_ROWS)
    for name, dtype in zip(types, frame.dtypes, strict=True):
        # Categories without an order differ from frame to frame, and only text takes them all.
        if types[name].startswith("ENUM") and not getattr(dtype, "ordered", False):
            types[name] = "VARCHAR"
    return TypedTable(table, types)


def _of_polars(frame: Any) -> TypedTable:
    rows = TypedTable.of_arrow(frame.to_arrow())
    columns = zip(rows.types.items(), frame.dtypes, strict=True)
    return TypedTable(rows.table, {name: _with_enums(datatypes.parse(kind), dtype) for (name, kind), dtype in columns})


def _with_enums(kind: Type, dtype: Any) -> str:
    if type(dtype).__name__ == "Enum" and len(dtype.categories):
        return str(datatypes.parse(f"ENUM({commas(map(literal, dtype.categories))})"))
    if "Enum" not in repr(dtype) or not (members := nesting.members(kind)):
        return str(kind)
    inner = [member.dtype for member in dtype.fields] if kind.id == "struct" else [dtype.inner]
    children = [_with_enums(child, each) for (_, child), each in zip(members, inner, strict=True)]
    return str(datatypes.parse(nesting.spelled(kind, children)))


def collated_columns(relation: duckdb.DuckDBPyRelation) -> tuple[str, ...]:
    """Return the columns of a relation that have a collation.

    A type does not show its collation, but a comparison does. No row is read.
    """

    def is_collated(text: str) -> str:
        return f"coalesce({text}, 'a') < 'B' OR coalesce({text}, 'e' || chr(769)) >= 'f' OR coalesce({text}, 'é') < 'f'"

    tests = {
        name: nesting.any_leaf(f"first(#{number})", kind, "varchar", is_collated)
        for number, (name, kind) in enumerate(zip(unique(relation.columns), relation.types, strict=True), 1)
        if nesting.holds(kind, ["varchar"]) and "JSON" not in str(kind)
    }
    if not tests:
        return ()
    (found,) = relation.limit(0).aggregate(commas(tests.values())).fetchall()
    return tuple(name for name, is_so in zip(tests, found, strict=True) if is_so)


def collation_refusal(columns: Iterable[str], owner: str) -> UbikError:
    name = next(iter(columns))
    return unsupported(
        f"The column {name} of {owner} has a collation, which a stream cannot keep.",
        f'Select it as {ident(name)} COLLATE "binary" AS {ident(name)}, and use lower() or strip_accents() in the query.',
    )
