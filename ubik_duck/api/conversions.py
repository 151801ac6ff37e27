"""Results as Python objects."""

from __future__ import annotations

import datetime
import re
from collections.abc import Callable
from typing import Any

import duckdb

from ..duck import datatypes
from ..duck.datatypes import Type
from ..duck.engine import Connection
from ..duck.quoting import commas, unique
from ..duck.results import Results

_AS_TEXT: dict[str, Callable[[Any], Any]] = {
    "bignum": int,
    "bit": str,
    "time with time zone": datetime.time.fromisoformat,
}
_FROM_ARROW = _AS_TEXT | {"hugeint": int, "uhugeint": int}
_CONVERTED = re.compile("HUGEINT|MAP|BIGNUM|TIME WITH")


def as_relation(results: Results, con: Connection) -> duckdb.DuckDBPyRelation:
    return con.from_arrow(results.table).project(results.select_list())


def as_dicts(results: Results) -> list[dict[str, Any]]:
    typed = results.columns()
    table = results.query(commas(f"({sql})::{_carrier(kind)}" for sql, kind in typed), lossless=False)
    columns = [
        [_native(value, kind) for value in values.to_pylist()] if _CONVERTED.search(str(kind)) else values.to_pylist()
        for values, (_, kind) in zip(table.columns, typed, strict=True)
    ]
    names = unique(results.names)
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def _carrier(kind: Type) -> str:
    """Return the type, with text for what Arrow would hand over as raw bytes or without its offset."""
    if not re.search("BIGNUM|BIT|TIME WITH", str(kind)):
        return str(kind)
    return datatypes.map_leaves(kind, lambda leaf: "VARCHAR" if leaf.id in _AS_TEXT else str(leaf))


def _native(value: Any, kind: Type) -> Any:
    """Return a value from Arrow as DuckDB's Python client would give it.

    Arrow gives a HUGEINT as a Decimal, and a map as a list of pairs.
    """
    if value is None:
        return None
    if kind.id in datatypes.LISTS:
        return [_native(item, datatypes.element(kind)) for item in value]
    if kind.id in datatypes.STRUCTS:
        return {
            name: _native(item, child)
            for (name, item), (_, child) in zip(value.items(), datatypes.fields(kind), strict=True)
        }
    if kind.id == "map":
        (_, keys), (_, values) = datatypes.fields(kind)
        pairs = [(_native(key, keys), _native(item, values)) for key, item in value]
        return pairs if keys.id in datatypes.LISTS | datatypes.STRUCTS else dict(pairs)
    return _FROM_ARROW[kind.id](value) if kind.id in _FROM_ARROW else value
