"""The only way that a user's name or value enters SQL text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from decimal import Decimal
from typing import Any


def ident(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def fold(name: str) -> str:
    """Return a name in lower case as DuckDB compares it: in ASCII letters only."""
    return name.encode().lower().decode()


def literal(value: Any) -> str:
    if value is None:
        return "NULL"
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int):
        return f"({value})" if value < 0 else str(value)
    if isinstance(value, Decimal):
        return f"({value:f})"
    if isinstance(value, float):
        return f"'{value!r}'::DOUBLE"
    if isinstance(value, list | tuple):
        return f"[{commas(map(literal, value))}]"
    text = "'" + str(value).replace("'", "''") + "'"
    return "(" + text.replace("\0", "' || chr(0) || '") + ")" if "\0" in text else text


def commas(*groups: Iterable[str]) -> str:
    return ", ".join(item for group in groups for item in group)


def all_of(conditions: Iterable[str]) -> str:
    return " AND ".join(f"({condition})" for condition in conditions) or "true"


def same_keys(left: str, right: str, keys: Iterable[str]) -> str:
    """Return a join condition under which NULL keys match, as they do in GROUP BY."""
    return all_of(f"{left}.{key} IS NOT DISTINCT FROM {right}.{key}" for key in keys)


def group_by(keys: Iterable[str]) -> str:
    listed = commas(keys)
    return f" GROUP BY {listed}" if listed else ""


def struct(fields: Iterable[tuple[str, str]]) -> str:
    return "struct_pack(" + commas(f"{ident(name)} := {value}" for name, value in fields) + ")"


def places_of(wanted: Iterable[str], names: Iterable[str]) -> tuple[int, ...]:
    """Return the places of those wanted columns that are among a result's."""
    places = {fold(name): place for place, name in enumerate(unique(names))}
    return tuple(places[fold(name)] for name in wanted if fold(name) in places)


def unique(names: Iterable[str]) -> list[str]:
    """Return the names with _1, _2, ... after each that is taken, as DuckDB does for a table."""
    taken: dict[str, str] = {}
    repeats = Counter[str]()
    for base in names:
        name = base
        while fold(name) in taken:
            repeats[base] += 1
            name = f"{base}_{repeats[base]}"
        taken[fold(name)] = name
    return list(taken.values())
