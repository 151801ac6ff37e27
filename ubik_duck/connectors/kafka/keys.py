"""One spelling for each group's key. DuckDB takes 0.0 and -0.0 for the same, and Kafka compares bytes."""

from __future__ import annotations

from collections.abc import Sequence

from ...duck import datatypes, nesting
from ...duck.datatypes import Type
from ...duck.quoting import commas
from ...duck.results import Results

_SPELLED_SEVERAL_WAYS = (*datatypes.FLOATS, "interval")


def key_columns(results: Results, places: Sequence[int]) -> Results:
    return Results(results.table.select(places), [results.names[i] for i in places], [results.types[i] for i in places])


def normalized(keys: Results) -> Results:
    columns = keys.columns()
    if not any(nesting.holds(kind, _SPELLED_SEVERAL_WAYS) for _, kind in columns):
        return keys
    table = keys.query(commas(f"{_normal(sql, kind)} AS c{i}" for i, (sql, kind) in enumerate(columns)))
    return Results(table, keys.names, keys.types)


def _normal(sql: str, kind: Type, depth: int = 0) -> str:
    if not nesting.holds(kind, _SPELLED_SEVERAL_WAYS):
        return sql
    item, members = f"item{depth}", [member for _, member in nesting.members(kind)]
    if kind.id in datatypes.FLOATS:
        normal = f"CASE WHEN {sql} = 0 THEN 0 WHEN isnan({sql}) THEN 'nan'::{kind} ELSE {sql} END"
    elif kind.id == "interval":
        normal = f"normalized_interval({sql})"
    elif kind.id in datatypes.LISTS:
        normal = f"list_transform({sql}, lambda {item}: {_normal(item, members[0], depth + 1)})"
    elif kind.id == "map":
        entry = commas(
            _normal(f"{item}.{part}", each, depth + 1) for part, each in zip(("key", "value"), members, strict=True)
        )
        normal = f"map_from_entries(list_transform(map_entries({sql}), lambda {item}: row({entry})))"
    elif kind.id in datatypes.STRUCTS:
        fields = commas(_normal(f"struct_extract_at({sql}, {i})", each, depth) for i, each in enumerate(members, 1))
        normal = f"CASE WHEN {sql} IS NOT NULL THEN row({fields}) END"
    else:
        return sql
    return f"({normal})::{kind}"
