"""PIVOT as a GROUP BY with filters, and UNPIVOT as an UNNEST, with the names that DuckDB gives their columns."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import duckdb
from sqlglot import exp

from ..duck.engine import scratch, value
from ..duck.quoting import all_of, commas, fold, ident, literal
from ..errors import UbikError
from . import calls, desugar, tree
from .parse import expression
from .tree import Expr


def has_select(table: exp.Table) -> bool:
    """Return whether a table is a PIVOT, or an UNPIVOT of plain columns with one for each value."""
    pivot: tree.Pivot | None = table.meta_get("pivot")
    if not (pivot and pivot.values):
        return bool(pivot)
    rows = (_parts(entry) for column in pivot.columns for entry in column.entries)
    return all(len(row) == len(pivot.values) and all(map(tree.path, row)) for row in rows)


def as_subquery(table: exp.Table) -> exp.Subquery:
    pivot: tree.Pivot = table.meta["pivot"]
    select = _unpivoted(pivot) if pivot.values else _pivoted(pivot)
    alias = tree.table_alias(table.meta["alias"] or "unnamed_pivot", pivot.column_names)
    return exp.Subquery(this=select, alias=alias, joins=table.args.get("joins"))


def _over_source(pivot: tree.Pivot, items: list[Expr]) -> exp.Select:
    select = tree.select(items, pivot.source.copy())
    select.set("joins", [join.copy() for join in pivot.joins])
    return select


def _all_but(names: Iterable[str]) -> Expr:
    excluded = commas(map(ident, {fold(name): name for name in names}.values()))
    return expression(f"* EXCLUDE ({excluded})" if excluded else "*")


def _parts(entry: Expr) -> list[Expr]:
    node = entry.unalias()
    return list(node.expressions) if tree.function_name(node) == "row" else [node]


def _pivoted(pivot: tree.Pivot) -> exp.Select:
    keys = [key for column in pivot.columns for key in column.keys]
    used = (
        tree.path(node)[-1] for root in (*keys, *pivot.aggregates) for node in root.walk() if tree.is_reference(node)
    )
    items: list[Expr] = [*map(tree.column, pivot.groups)] or [_all_but(used)]
    for entries in itertools.product(*(column.entries for column in pivot.columns)):
        texts = [[_text(part) for part in _parts(entry)] for entry in entries]
        name = "_".join(
            entry.alias or "_".join("NULL" if text is None else text for text in listed)
            for entry, listed in zip(entries, texts, strict=True)
        )
        condition = _matches(keys, list(itertools.chain(*texts)))
        for aggregate in pivot.aggregates:
            is_named = bool(aggregate.alias) or len(pivot.aggregates) > 1
            suffix = f"_{aggregate.alias or aggregate.meta['name']}" if is_named else ""
            items.append(tree.named(_filtered(aggregate.unalias(), condition), name + suffix))
    select = _over_source(pivot, items)
    select.set("group", exp.Group(all=True))
    return select


def _text(listed: Expr) -> str | None:
    """Return a pivot's value, where a bare name stands for its own text."""
    if tree.path(listed):
        return tree.path(listed)[-1]
    try:
        text: str | None = value(scratch(), f"SELECT ({tree.sql(listed)})::VARCHAR")
    except duckdb.Error:
        raise UbikError("BIND_ERROR", f"{tree.sql(listed)} is no constant.", "A PIVOT lists constants.") from None
    return text


def _matches(keys: Sequence[Expr], texts: Sequence[str | None]) -> Expr:
    """Return the condition that a pivot's keys have these values. DuckDB compares them as text."""
    if len(keys) != len(texts):
        raise UbikError("BIND_ERROR", "A value of the PIVOT has the wrong number of parts.", "Give one for each key.")
    tests = (f"({tree.hole(i)})::VARCHAR IS NOT DISTINCT FROM {tree.hole(i + len(keys))}" for i in range(len(keys)))
    return tree.scalar(all_of(tests), *(key.copy() for key in keys), *(expression(literal(text)) for text in texts))


def _filtered(aggregate: Expr, condition: Expr) -> Expr:
    """Add a filter to each aggregate of an expression, also to those that a macro hides."""
    (opened,) = desugar.simplified(exp.Select(expressions=[aggregate.copy()])).expressions
    for call in [node for node in opened.walk() if calls.is_aggregate(node)]:
        tests = [each.copy() for each in (condition, call.args.get("filter")) if each is not None]
        call.set("filter", tree.scalar(all_of(map(tree.hole, range(len(tests)))), *tests))
    return opened


def _unpivoted(pivot: tree.Pivot) -> exp.Select:
    (column,) = pivot.columns
    rows = [_parts(entry) for entry in column.entries]
    names = [[tree.path(part)[-1] for part in row] for row in rows]
    labels = [entry.alias or "_".join(row) for entry, row in zip(column.entries, names, strict=True)]
    lists = [literal(labels), *(f"[{commas(map(ident, each))}]" for each in zip(*names, strict=True))]
    unnested = (expression(f"unnest({listed})") for listed in lists)
    items = [_all_but(itertools.chain(*names)), *map(tree.named, unnested, [*column.names, *pivot.values])]
    select = tree.select([expression("*")], exp.Subquery(this=_over_source(pivot, items)))
    if not pivot.keeps_nulls:
        select.set("where", exp.Where(this=expression(all_of(f"{ident(name)} IS NOT NULL" for name in pivot.values))))
    return select
