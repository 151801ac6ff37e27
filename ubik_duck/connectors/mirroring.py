"""The rules by which any table mirrors a result, and the errors for one that no longer does."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..duck import datatypes, nesting
from ..duck.datatypes import Type
from ..duck.engine import Connection, run
from ..duck.quoting import fold
from ..errors import UbikError
from .sink import RESULTS_KEPT, Delivery, Revision


class UniqueKey(NamedTuple):
    """A table's unique constraint on columns that the job writes."""

    columns: Sequence[int]  # their places in the result
    is_primary: bool


def row_identity(delivery: Delivery, unique_keys: Iterable[UniqueKey]) -> Sequence[int]:
    """Return the columns in which a new row must equal an old one to update it in place.

    The table's primary key comes first, since that is what other tables refer to.
    """
    for key in sorted(unique_keys, key=lambda key: not key.is_primary):
        if key.is_primary or set(delivery.keys or ()) <= set(key.columns):
            return key.columns
    return range(len(delivery.results.names)) if delivery.keys is None else delivery.keys


def takes_rows_away(delivery: Delivery, *, is_replaced: bool) -> bool:
    """Whether the delivery may update or delete rows."""
    return is_replaced or delivery.revision is not Revision.NONE


def has_other_keys(recorded: str | None, found: str) -> bool:
    """Compare two checksums of a table's keys, each as `METHOD:SUM`. Those of different methods prove nothing."""
    return bool(recorded and recorded != found and recorded.split(":")[0] == found.split(":")[0])


def rounded_value(con: Connection, table: str, column: str, kind: Type) -> str | None:
    """Return, as text, a value of a column in DuckDB that has an integer which the wider type would round, if any."""
    if not nesting.holds(kind, datatypes.FLOATS):
        return None
    test = _rounding_test(column, con.sql(f"SELECT {column} FROM {table}").types[0], kind)
    found = run(con, f"SELECT {column}::VARCHAR FROM {table} WHERE {test} LIMIT 1")
    return str(found[0][0]) if found else None


def _rounding_test(sql: str, held: Type, kind: Type, depth: int = 0) -> str:
    """A State keeps its widest integers as text, and its one field changes its name with its type."""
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
    """`alter` is the statement that gives the column a type for both the old values and the new, if there is one."""
    message = f"{table} has {stored:.100} in {column}. The result's type is now {kind}, which would round it."
    hint = "Declare the column's type with schema, and start over with a new checkpoint and an empty table."
    return UbikError("SINK_ERROR", message, f"{hint} Or run this, and then the job again: {alter}" if alter else hint)


def lost_column(table: str, column: str) -> UbikError:
    message = f"{table} no longer has the column {column}, which this job has written."
    return UbikError("SINK_ERROR", message, f"Give the column its name back, or add it again. {RESULTS_KEPT}")


class Edited(Exception):
    """Someone else has changed the rows that the job wrote. The argument is a clause that says how it shows."""

    @staticmethod
    def lacks(row: str) -> Edited:
        return Edited(f"it lacks the row {row:.200}, which the job is to update or delete")

    @staticmethod
    def in_keys() -> Edited:
        return Edited("its keys are not those that the job wrote")

    def error(self, table: str, accepting: str) -> UbikError:
        """`accepting` is a sentence that says how to go on with the table as it is."""
        hint = f"Put the rows back as they were, and run again. {RESULTS_KEPT} {accepting}"
        return UbikError("SINK_ERROR", f"{table} has been edited: {self}.", hint)
