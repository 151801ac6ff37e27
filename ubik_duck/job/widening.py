"""Whether state that was built from a column of one type is still right once it is cast for another."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Set
from contextlib import AbstractContextManager, nullcontext

import duckdb

from ..checkpoint import manifest
from ..checkpoint.manifest import Manifest
from ..checkpoint.store import Store
from ..duck import datatypes, nesting
from ..duck.datatypes import Type
from ..duck.engine import run
from ..syntax.usage import WHOLE
from ..udaf import registry

# These give the same values for a number or a time, whichever of the types that hold it they are given.
_NEUTRAL = frozenset(
    """
    + - * / % ** ^ abs ceil ceiling floor round trunc sign sqrt cbrt exp ln log log2 log10 pow power
    sin cos tan asin acos atan atan2 degrees radians isnan isinf isfinite greatest least if ifnull nullif
    tumble hop cumulate session date_trunc datetrunc date_part datepart date_diff datediff time_bucket strftime
    year quarter month week day dayofweek dayofmonth dayofyear isodow hour minute second dayname monthname
    epoch epoch_ms epoch_us to_timestamp to_seconds to_milliseconds to_minutes to_hours to_days
    unnest len length array_length list_value list_extract list_contains struct_extract struct_pack row
    row_number rank dense_rank lag lead first_value last_value
    """.split()  # noqa: SIM905
)
# These tell an object with a NULL field from one without that field.
_SEES_FIELDS = frozenset(
    [
        "a cast to text",
        "to_json",
        "row_to_json",
        "hash",
        "typeof",
        "concat",
        "concat_ws",
        "||",
        "format",
        "printf",
        "approx_count_distinct",
        "string_agg",
    ]
)
_IS_LONG = f"{{}} NOT BETWEEN -{2**53} AND {2**53}"
_TIMES = ("date", "timestamp_s", "timestamp_ms", "timestamp", datatypes.ZONED)  # each holds all before it


def is_widening(old: str, new: str) -> bool:
    """Return whether `new` can take every value that `old` can, if only as text."""
    if old in (new, datatypes.UNKNOWN) or new in ("VARCHAR", "JSON"):
        return True
    if datatypes.parse(old).id in datatypes.INTEGERS and datatypes.parse(new).id == "decimal":
        return True
    return common_type(old, new) == new


def common_type(old: str, new: str) -> str | None:
    was, now = datatypes.parse(old), datatypes.parse(new)
    if was.id == now.id == "enum":
        return new if _keeps_order(was, now) else old if _keeps_order(now, was) else None
    try:
        return str(datatypes.common([old, new]))
    except duckdb.Error:
        return None


def harm(old: str, new: str, operations: Set[str] | None, *, was_closed: bool = False) -> str | None:
    """Return why casting the state would not give what the rows give when read as `new`, or None if it would.

    `operations` are those that lead from the column to stored state, or None if no state rests on it.
    If it `was_closed`, no row so far has had a field that `old` lacks.
    """
    if operations is None:
        return None
    for was, now in changes(datatypes.parse(old), datatypes.parse(new)):
        if was is None:
            is_seen = (
                operations & _SEES_FIELDS if was_closed else WHOLE in operations and not datatypes.has_unknown(old)
            )
            if is_seen:
                return "the stored values lack the new fields"
        elif not _keeps_values(was, now):
            return f"values stored as {was} do not compare or read as they would in {now}"
        elif changed := sorted(name for name in operations if not _is_neutral(name, was, now)):
            return f"{changed[0]} may give other values for {now} than it gave for {was}"
    return None


def would_round(
    store: Store, stored: Manifest, wanted: Manifest, with_shards: Callable[[Store], AbstractContextManager[None]]
) -> bool:
    """Return whether the state holds an integer past 2^53 in a column that is to become DOUBLE."""
    queries = []
    for table, source in ((table, manifest.source_of(table, stored)) for table in wanted):
        found = source.by_id() if source else {}
        tests = [
            nesting.any_leaf(old.name, datatypes.parse(old.type), leaf, _IS_LONG.format)
            for own, column in table.by_id().items()
            if (old := found.get(own)) and column.type.count("DOUBLE") > old.type.count("DOUBLE")
            for leaf in ("bigint", "ubigint", "hugeint", "uhugeint", "bignum")
        ]
        if source and tests:
            queries.append(f"SELECT 1 FROM {store.stored(source.name)} WHERE {' OR '.join(tests)} LIMIT 1")
    with with_shards(store) if queries else nullcontext():
        return any(run(store.con, query) for query in queries)


def changes(old: Type, new: Type) -> Iterator[tuple[Type | None, Type]]:
    """Yield each plain type that differs, with None for a new field. What was only ever NULL is NULL in any type."""
    if str(old) == str(new) or datatypes.is_unknown(old):
        return
    was, now = dict(nesting.members(old)), dict(nesting.members(new))
    if old.id != new.id or old.id == "tuple" or not was or was.keys() - now.keys():
        yield old, new
        return
    for name, kind in now.items():
        if name in was:
            yield from changes(was[name], kind)
        else:
            yield None, kind


def _keeps_values(old: Type, new: Type) -> bool:
    if old.id == new.id == "enum":
        return _keeps_order(old, new)
    if old.id in _TIMES and new.id in _TIMES:
        return _TIMES.index(old.id) < _TIMES.index(new.id)
    is_exact = old.id in datatypes.INTEGERS | {"bignum", "decimal"}  # a FLOAT has already lost digits
    is_roomy = new.id in datatypes.INTEGERS | {"bignum", "decimal", "double"}
    return is_exact and is_roomy and is_widening(str(old), str(new))


def _keeps_order(old: Type, new: Type) -> bool:
    later = iter(_labels(new))
    return all(label in later for label in _labels(old))


def _labels(enum: Type) -> list[str]:
    labels: object = enum.children[0][1]
    assert isinstance(labels, list)
    return labels


def _is_neutral(operation: str, old: Type, new: Type) -> bool:
    if old.id == "enum":
        return not operation.startswith("enum_") and operation != "hash"  # all else sees its text
    if old.id in datatypes.INTEGERS and new.id in datatypes.INTEGERS:
        return operation not in ("hash", "typeof", "~", "bit_count", "bin", "hex", "to_hex", "to_binary")
    if operation == "approx_count_distinct":
        return old.id in datatypes.INTEGERS  # it hashes the text of all but whole numbers
    if operation == "-" and old.id == "date":
        return False  # two dates differ by a number, and two timestamps by an interval
    is_aggregate = operation != "string_agg" and registry.find(operation) is not None
    return is_aggregate or operation in _NEUTRAL or operation == WHOLE
