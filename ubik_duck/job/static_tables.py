"""Reads a job's `tables` so that they fit the checkpoint of an earlier run."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from ..duck import datatypes
from ..duck.engine import fetch, scratch
from ..duck.typed_table import TypedTable, duckdb_types
from ..errors import UbikError
from ..syntax import usage
from ..syntax.tree import Expr
from . import widening

Harm = Callable[[str, str, str], str | None]  # from a column's name, old type and new type, what a cast would spoil


def conform(name: str, table: TypedTable, stored: Mapping[str, str], tree: Expr, harm: Harm) -> TypedTable:
    """Return the table with its columns in the stored order, and in types that hold both the old values and the new."""
    present = {column.lower(): column for column in table.types}
    known = {column.lower() for column in stored}
    added = [column for column in table.types if column.lower() not in known]
    dropped = [column for column in stored if column.lower() not in present]
    for columns, change in ((added, "has a new column"), (dropped, "no longer has the column")):
        for column in columns:
            if usage.reads(tree, name, column):
                raise _mismatch(f"The table {name} {change} {column}, which the query takes.")
    types = {}
    for spelling, old in stored.items():
        if spelling in dropped:
            continue
        column = present[spelling.lower()]
        new = table.types[column]
        types[column] = new
        if new != old and usage.reads(tree, name, column):
            types[column] = _type_for_both(table, column, old)
            if types[column] != old and (cause := harm(column, old, types[column])):
                raise _mismatch(f"The column {column} of the table {name} was {old} and is now {new}: {cause}.")
    types |= {column: table.types[column] for column in added}
    return table if list(types.items()) == list(table.types.items()) else table.cast(types)


def _type_for_both(table: TypedTable, column: str, old: str) -> str:
    new = table.types[column]
    if table.table[column].null_count == len(table.table):
        return old
    # An older checkpoint has the types that Arrow gave the table, such as VARCHAR for an ENUM.
    if old == _through_arrow(new) and table.survives(column, old):
        return old
    common = widening.common_type(old, new)
    holds_both = common and not any(widening.harm(kind, common, frozenset()) for kind in {old, new} - {"FLOAT"})
    return common if common and holds_both and table.survives(column, common) else new


def _through_arrow(kind: str) -> str:
    return duckdb_types(fetch(scratch(lossless=False), f"SELECT {datatypes.null(kind)} AS value"))["value"]


def _mismatch(message: str) -> UbikError:
    hint = "Give the table its earlier columns and types, or start over with a new checkpoint."
    return UbikError("CHECKPOINT_JOB_MISMATCH", message, hint)
