"""Comparing and widening a table's columns in DuckDB, and the errors for a table whose columns do not fit the result."""

from __future__ import annotations

from ...duck import datatypes, nesting
from ...duck.datatypes import Type, storable
from ...duck.engine import Connection, run
from ...duck.quoting import fold, ident
from ...duck.results import Results
from ...errors import UbikError
from ..sink import RESULTS_KEPT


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


def rounded_value(con: Connection, table: str, column: str, kind: Type) -> str | None:
    """Return, as text, a value of a column in DuckDB that has an integer which the wider type would round, if any."""
    if not nesting.holds(kind, datatypes.FLOATS):
        return None
    test = _rounding_test(column, con.sql(f"SELECT {column} FROM {table}").types[0], kind)
    found = run(con, f"SELECT {column}::VARCHAR FROM {table} WHERE {test} LIMIT 1")
    return str(found[0][0]) if found else None


def _rounding_test(sql: str, held: Type, kind: Type, depth: int = 0) -> str:
    """Return SQL for whether widening rounds a value.

    A State keeps its widest integers as text, and its one field changes its name with its type.
    """
    if kind.id in datatypes.FLOATS and held.id in (*datatypes.INTEGERS, "bignum", "varchar"):
        is_whole = f"regexp_full_match({sql}::VARCHAR, '-?[0-9]+')"
        return f"CASE WHEN {is_whole} THEN {sql}::{kind}::BIGNUM <> {sql}::BIGNUM END"
    was, now, item, tests = nesting.members(held), nesting.members(kind), f"item{depth}", ["false"]
    by_name = {fold(name): child for name, child in now if name}
    for number, (name, child) in enumerate(was):
        wider = by_name.get(fold(name), now[number][1] if number < len(now) else child)
        if held.id in datatypes.STRUCTS:
            tests.append(_rounding_test(f"struct_extract_at({sql}, {number + 1})", child, wider, depth))
        elif held.id != "union":
            items = f"map_{name}s({sql})" if held.id == "map" else sql
            each = _rounding_test(item, child, wider, depth + 1)
            tests.append(f"list_contains(list_transform({items}, lambda {item}: {each}), true)")
    return f"({' OR '.join(tests)})"


def would_round(table: str, column: str, stored: str, kind: object, alter: str | None) -> UbikError:
    """Return the error for a stored value that a wider type would round. `alter` gives the column a type for both."""
    message = f"{table} has {stored:.100} in {column}. The result's type is now {kind}, which would round it."
    hint = "Declare the column's type with schema, and start over with a new checkpoint and an empty table."
    return UbikError("SINK_ERROR", message, f"{hint} Or run this, and then the job again: {alter}" if alter else hint)


def lost_column(table: str, column: str) -> UbikError:
    message = f"{table} no longer has the column {column}, which this job has written."
    return UbikError("SINK_ERROR", message, f"Give the column its name back, or add it again. {RESULTS_KEPT}")


def unknown_column(table: str, column: str, how_to_add: str) -> UbikError:
    """Return the error for a user's table that the job has not written to yet, and so may not add a column to."""
    hint = f"Rename the result's column with AS, or {how_to_add}"
    return UbikError("SINK_ERROR", f"{table} has no column {column}.", hint)


def unfit_staged_row(table: str, cause: str, hint: str) -> UbikError:
    """Return the error for a row that a table has come to refuse since it was staged, when it can no longer be left out."""
    message = f"{table} cannot take a row that is staged for it: {cause}."
    return UbikError("SINK_ERROR", message, f"{hint} {RESULTS_KEPT}")


def require_exact_stage(con: Connection, stage: str, table: str, results: Results) -> None:
    """Raise an error if the result's types have widened since rows were staged, and would round one of their values."""
    staged = con.sql(f"FROM {stage}")
    for name, (_, kind), column, held in zip(
        results.names, results.columns(), staged.columns, staged.types, strict=False
    ):
        if str(held) != str(kind) and (stored := rounded_value(con, stage, ident(column), kind)):
            raise would_round(table, ident(name), stored, kind, None)
