"""Which columns a Delta table can hold, and in which types."""

from __future__ import annotations

from collections.abc import Sequence

from ...duck import datatypes, nesting
from ...duck.datatypes import Type
from ...duck.quoting import unique
from ...errors import unsupported
from ..parquet.partitions import partition_columns

SIGNED = frozenset({"tinyint", "smallint", "integer", "bigint"})
TIMES = frozenset({"date", "timestamp", datatypes.ZONED})
# Delta's readers agree on how these are spelled and ordered, in partition values and in statistics.
ORDERED = SIGNED | TIMES | {"varchar"}

_AS_THEY_ARE = SIGNED | TIMES | datatypes.FLOATS | {"boolean", "decimal", "blob"}
_AS_TEXT = frozenset(
    {"varchar", "null", "enum", "uuid", "uhugeint", "bignum", "bit", "interval"}
    | {"time", "time_ns", "time with time zone", "timestamp_ns"}
)
_WIDER = {
    "utinyint": "SMALLINT",
    "usmallint": "INTEGER",
    "uinteger": "BIGINT",
    "ubigint": "DECIMAL(20,0)",
    "hugeint": "DECIMAL(38,0)",  # every sum of integers is one, so it has to stay a number
    "timestamp_s": "TIMESTAMP",
    "timestamp_ms": "TIMESTAMP",
}


def stored_type(kind: Type) -> Type:
    """Return a type that Delta has, and whose values cast back to the same."""

    def stored(leaf: Type) -> str:
        return "VARCHAR" if leaf.id in _AS_TEXT else _WIDER.get(leaf.id, str(leaf))

    return datatypes.parse(datatypes.map_leaves(kind, stored))


def _can_store(kind: Type) -> bool:
    if kind.id not in datatypes.NESTED:
        return kind.id in _AS_THEY_ARE | _AS_TEXT or kind.id in _WIDER
    members = nesting.members(kind)
    return bool(members) and not _twin([name for name, _ in members]) and all(_can_store(each) for _, each in members)


def _twin(names: Sequence[str]) -> str | None:
    """Return a name that differs from another only by case.

    Delta ignores that of every letter, and DuckDB only of ASCII.
    """
    lowered = [name.lower() for name in names]
    return next((name for name in names if name and lowered.count(name.lower()) > 1), None)


def check(names: Sequence[str], types: Sequence[str], partition_by: Sequence[str]) -> None:
    """Raise an error for a result whose columns or partitions Delta Lake cannot hold."""
    names, kinds = unique(names), list(map(datatypes.parse, types))
    if twin := _twin(names):
        raise unsupported(
            f"Delta Lake cannot tell {twin} from a column that differs only by case.", "Rename it with AS."
        )
    for name, kind in zip(names, kinds, strict=True):
        if not _can_store(kind):
            raise unsupported(f"Delta Lake cannot hold {name}, which is {kind}.", f"Select to_json({name}) instead.")
    for i in partition_columns(partition_by, names):
        if stored_type(kinds[i]).id not in ORDERED | {"boolean"}:
            message = f"A Delta table cannot be partitioned by {names[i]}, which is {kinds[i]}."
            raise unsupported(message, "Cast it to text, BIGINT, BOOLEAN, DATE or TIMESTAMP.")
