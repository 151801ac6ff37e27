"""What a query does with a column. It goes by names alone, so it may report too much but never too little."""

from __future__ import annotations

import re
from collections.abc import Iterable

from sqlglot import exp

from ..duck.quoting import fold
from . import calls, relations, tree
from .tree import Expr

WHOLE = "the whole value"  # as opposed to one of its fields


def operations(query: Expr, column: str) -> frozenset[str]:
    """Return the functions, casts and aggregates that the column's values pass through, up to an aggregate or a test."""
    flow, known = _Flow(query, column), 0
    while known < len(flow.names):
        known = len(flow.names)
        flow.reaches(query)
    return frozenset(flow.operations)


class _Flow:
    def __init__(self, query: Expr, column: str) -> None:
        self.names, self.operations = {column.lower()}, set[str]()
        self._rows = {tree.table_name(node) for node in query.find_all(exp.Table, exp.Subquery)}
        self._is_renamed = any(map(_renames, query.walk()))

    def reaches(self, node: Expr) -> bool:
        """Return whether the node's value is made from the column's."""
        if path := [name.lower() for name in tree.path(node)]:
            is_whole = self._is_renamed or path[-1] in self.names or (len(path) == 1 and path[0] in self._rows)
            if is_whole:
                self.operations.add(WHOLE)
            return is_whole or bool(self.names.intersection(path))
        if isinstance(node, exp.Star):
            replaced = zip(node.meta["details"].replaced, node.expressions, strict=True)
            self.names |= {name.lower() for name, value in replaced if self.reaches(value)}
            return True
        reached = [self.reaches(child) for child in node.iter_expressions()]  # all of them, for what each notes
        if not any(reached):
            return tree.kind(node) == "POSITIONAL_REFERENCE"
        if isinstance(node, exp.Alias):
            self.names.add(node.alias.lower())
        if operation := _operation(node):
            self.operations.add(operation)
        is_test = tree.kind(node).startswith(("COMPARE_", "CONJUNCTION_", "OPERATOR_IS_", "OPERATOR_NOT"))
        return not (is_test or calls.is_aggregate(node))


def _operation(node: Expr) -> str:
    if chain := calls.chain_of(node):
        return chain.base.name if chain.base.version is None else f"your aggregate {chain.base.name}"
    if tree.kind(node) == "OPERATOR_CAST":
        is_to_text = re.search(r"\b(VARCHAR|TEXT|STRING|CHAR|BPCHAR|JSON|BIT|VARIANT)\b", node.name)
        return "a cast to text" if is_to_text else ""
    return tree.function_name(node)


def _renames(node: Expr) -> bool:
    if isinstance(node, exp.Star):
        return bool(node.meta["details"].renames or node.meta["details"].is_columns)
    return isinstance(node, exp.TableAlias) and bool(node.columns)


def deduplicates(query: Expr) -> bool:
    """Return whether the query may keep the keys that it has seen."""
    return any(isinstance(node, exp.Distinct) or tree.function_name(node) == "row_number" for node in query.walk())


def only_ranks(query: Expr) -> bool:
    """Return whether all the query's OVERs are ranks."""
    return all(over.this.this in calls.RANKING for over in query.find_all(exp.Window))


def is_only_selected(query: Expr, column: str) -> bool:
    """Return whether the column goes to the result as it is, and has no say in which rows do."""
    for node in query.walk():
        is_distinct = isinstance(node, exp.Distinct)
        if is_distinct and not (node.args.get("on") and all(map(tree.bare_name, node.args["on"].expressions))):
            return False
        if _renames(node) or _joins_on(node, column):
            return False
    uses = (node for node in query.walk() if tree.is_reference(node) and _is_among(column, tree.path(node)))
    return all(isinstance(node.parent, exp.Select) for node in uses)


def reads(query: Expr, table: str, column: str) -> bool:
    """Return whether the query would take this column from one of its `tables`, if the table had it."""
    return any(
        isinstance(leaf, exp.Table) and leaf.name == fold(table) and _takes(select, leaf, column)
        for select in query.find_all(exp.Select)
        for leaf in relations.leaves(select)
    )


def _takes(select: exp.Select, leaf: Expr, column: str) -> bool:
    own = tree.table_name(leaf)
    others = {tree.table_name(node) for node in relations.leaves(select)} - {own}
    if leaf.alias_column_names or any(_joins_on(join, column) for join in select.find_all(exp.Join)):
        return True
    for node in tree.local(*select.expressions, select.args.get("where")):
        star = node.meta_get("details")
        is_own_star = star and fold(star.table or own) == own
        if is_own_star and not _is_among(column, (name for table, name in star.excluded if not table)):
            return True
    paths = ([name.lower() for name in tree.path(node)] for node in select.walk() if tree.is_reference(node))
    return any(path == [own] or (column.lower() in path and path[0] not in others) for path in paths)


def _joins_on(node: Expr, column: str) -> bool:
    if not isinstance(node, exp.Join):
        return False
    return node.method == "NATURAL" or _is_among(column, (name.name for name in node.args.get("using") or []))


def _is_among(column: str, names: Iterable[str]) -> bool:
    return column.lower() in (name.lower() for name in names)
