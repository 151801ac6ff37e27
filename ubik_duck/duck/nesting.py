"""SQL and types for the plain values inside a value of any depth."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from duckdb.sqltypes import DuckDBPyType as Type

from .quoting import commas, ident, literal


def members(kind: Type) -> list[tuple[str, Type]]:
    """Return a struct's fields, a union's alternatives, a map's key and value, or a list's element."""
    if kind.id not in ("list", "array", "struct", "tuple", "map", "union"):
        return []
    children: list[Any] = kind.children
    found = [(name, child) for name, child in children if isinstance(child, Type)]
    return found[1:] if kind.id == "union" else found  # a union's first child is its tag


def holds(kind: Type, leaves: Collection[str]) -> bool:
    return kind.id in leaves or any(holds(child, leaves) for _, child in members(kind))


def spelled(kind: Type, inner: list[str]) -> str:
    """Return a nested type, with other types for its members."""
    if kind.id in ("list", "array"):
        return f"{inner[0]}[{dict(kind.children).get('size', '')}]"
    if kind.id in ("struct", "union"):
        inner = [f"{ident(name)} {child}" for (name, _), child in zip(members(kind), inner, strict=True)]
    return f"{kind.id.upper()}({commas(inner)})"


def with_text_for(kind: Type, leaves: Collection[str]) -> str:
    if kind.id in leaves:
        return "VARCHAR"
    if not holds(kind, leaves):
        return str(kind)
    return spelled(kind, [with_text_for(child, leaves) for _, child in members(kind)])


def any_leaf(sql: str, kind: Type, leaf: str, test: Callable[[str], str], depth: int = 0) -> str:
    """Return SQL for whether the test holds for any value of the type `leaf`. An empty or NULL list counts as one NULL."""
    if kind.id == leaf:
        return test(sql)
    if not holds(kind, [leaf]):
        return "false"
    item, tests = f"item{depth}", []
    for number, (name, child) in enumerate(members(kind), 1):
        if kind.id == "union":
            tests.append(any_leaf(f"union_extract({sql}, {literal(name)})", child, leaf, test, depth))
        elif kind.id in ("struct", "tuple"):
            tests.append(any_leaf(f"struct_extract_at({sql}, {number})", child, leaf, test, depth))
        else:
            items = f"map_{name}s({sql})" if kind.id == "map" else sql
            each = any_leaf(item, child, leaf, test, depth + 1)
            tests.append(any_leaf(f"({items})[1]", child, leaf, test, depth + 1))
            tests.append(f"list_contains(list_transform({items}, lambda {item}: {each}), true)")
    return f"({' OR '.join(tests)})"
