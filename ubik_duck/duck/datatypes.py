"""Questions about DuckDB's types."""

from __future__ import annotations

import copyreg
import functools
from collections.abc import Callable, Iterable
from typing import Any

from duckdb.sqltypes import DuckDBPyType as Type

from . import nesting
from .engine import scratch
from .quoting import commas, ident, literal

__all__ = ["Type"]

INTEGERS = frozenset(
    f"{sign}{size}" for sign in ("", "u") for size in ("tinyint", "smallint", "integer", "bigint", "hugeint")
)
FLOATS = frozenset({"float", "double"})
NUMBERS = INTEGERS | FLOATS | {"decimal"}
ZONED = "timestamp with time zone"
TIMESTAMPS = frozenset({"timestamp", "timestamp_s", "timestamp_ms", "timestamp_ns", ZONED})
TIMES = TIMESTAMPS | {"date", "time", "interval"}
LISTS = frozenset({"list", "array"})
STRUCTS = frozenset({"struct", "tuple"})
NESTED = LISTS | STRUCTS | {"map"}
UNKNOWN = '"NULL"'

# What both Arrow and Parquet hand back as it was given.
_PORTABLE = (NUMBERS - {"hugeint", "uhugeint"}) | {"boolean", "blob", "date", "timestamp", ZONED}


@functools.lru_cache(maxsize=4096)
def parse(text: str) -> Type:
    return scratch().sqltype(text)


copyreg.pickle(Type, lambda kind: (parse, (str(kind),)))  # operators travel to their shards


@functools.lru_cache(maxsize=4096)
def type_of(expression: str) -> Type:
    return scratch().sql(f"SELECT {expression}").types[0]


def null(kind: Type | str) -> str:
    return "NULL" if str(kind) == UNKNOWN else f"CAST(NULL AS {kind})"


def common(kinds: Iterable[Type | str]) -> Type:
    """Return the type that takes values of all these types. DuckDB raises an error if there is none."""
    return type_of(f"coalesce({commas(map(null, kinds))})")


def is_unknown(kind: Type) -> bool:
    return str(kind) == UNKNOWN


def has_fields(kind: Type) -> bool:
    """Return whether a dot can take a value's members."""
    return kind.id in {*STRUCTS, "map", "union", "variant"} or str(kind) == "JSON"


def fields(kind: Type) -> list[tuple[str, Type]]:
    """Return a struct's fields, a map's key and value, or a list's element."""
    return nesting.members(kind)


def element(kind: Type) -> Type:
    return fields(kind)[0][1]


def struct_type(members: list[tuple[str, Any]]) -> str:
    return "STRUCT(" + commas(f"{ident(name)} {kind}" for name, kind in members) + ")"


def map_leaves(kind: Type, leaf: Callable[[Type], str]) -> str:
    """Return a type of the same shape, with each plain type in it replaced."""
    if kind.id in LISTS:
        return map_leaves(element(kind), leaf) + "[]"
    if kind.id in STRUCTS:
        named = enumerate(fields(kind))
        return struct_type([(name or f"f{i}", map_leaves(child, leaf)) for i, (name, child) in named])
    if kind.id == "map":
        return "MAP(" + commas(map_leaves(child, leaf) for _, child in fields(kind)) + ")"
    return leaf(kind)


def portable(kind: Type) -> str:
    """Return a type that holds the same values and survives Arrow and Parquet: text, where nothing else does."""
    return map_leaves(kind, lambda leaf: str(leaf) if leaf.id in _PORTABLE else "VARCHAR")


def zero(kind: Type) -> str | None:
    """Return SQL for the type's zero, if it has one."""
    if kind.id in STRUCTS:
        value = "row(" + commas(zero(child) or "NULL" for _, child in fields(kind)) + ")"
    elif kind.id in NUMBERS or kind.id in ("boolean", "bignum"):
        value = "0"
    elif kind.id in TIMESTAMPS or kind.id == "date":
        value = literal("1970-01-01 00:00:00+00")
    else:
        texts = {"varchar": "", "blob": "", "list": "[]", "map": "{}", "interval": "0 seconds"}
        texts |= {"time": "00:00:00", "uuid": "00000000-0000-0000-0000-000000000000"}
        if kind.id not in texts or str(kind) == "JSON":
            return None
        value = literal(texts[kind.id])
    return f"CAST({value} AS {kind})"


def names_of_structs(kind: Type) -> set[str]:
    """Return the lower-case names of the fields, at any depth, that hold a struct; '' stands for the value itself."""
    if kind.id in LISTS:
        return names_of_structs(element(kind))
    if kind.id not in STRUCTS:
        return set()
    return {""} | {inner or name.lower() for name, child in fields(kind) for inner in names_of_structs(child)}


def widened(sql: str, kind: Type | str) -> str:
    """Return SQL for a cast that also takes a State value, whose one field is named for its arguments' types."""
    if not str(kind).startswith('STRUCT("[""ubik"'):
        return f"{sql}::{kind}"
    return f"CASE WHEN {sql} IS NOT NULL THEN row(struct_extract_at({sql}, 1))::{kind} END"


def has_unknown(kind: Type | str) -> bool:
    """Return whether any part of a type has only ever been NULL."""
    return UNKNOWN in str(kind) and nesting.holds(parse(str(kind)), ["null"])


def as_kept(kind: Type) -> str:
    """Return the `storable` type, except that a bare NULL keeps its type, which any other may take."""
    return UNKNOWN if is_unknown(kind) else storable(kind)


def storable(kind: Type) -> str:
    """Return the type, with text for whatever has only ever been NULL."""
    return nesting.with_text_for(kind, ["null"]) if UNKNOWN in str(kind) else str(kind)
