"""Results as Python objects."""

from __future__ import annotations

from typing import Any

import duckdb

from . import datatypes
from .datatypes import Type
from .engine import Connection
from .quoting import unique
from .rendering import Results


def as_relation(results: Results, con: Connection) -> duckdb.DuckDBPyRelation:
    return con.from_arrow(results.table).project(results.select_list())


def as_dicts(results: Results) -> list[dict[str, Any]]:
    columns = [
        values.to_pylist()
        if "HUGEINT" not in kind and "MAP" not in kind
        else [_native(value, datatypes.parse(kind)) for value in values.to_pylist()]
        for values, kind in zip(results.arrow().columns, results.types, strict=True)
    ]
    names = unique(results.names)
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def _native(value: Any, kind: Type) -> Any:
    """Arrow gives a HUGEINT as a Decimal, and a map as a list of pairs."""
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
    return int(value) if kind.id in ("hugeint", "uhugeint") else value
