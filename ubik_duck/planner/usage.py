"""What a query does with a column. It goes by names alone, so it may report too much but never too little."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .. import syntax
from ..syntax import Node
from ..udaf import calls

WHOLE = "the whole value"  # as opposed to one of its fields


def operations(tree: Node, column: str) -> frozenset[str]:
    """The functions, casts and aggregates that the column's values pass through, up to an aggregate or a test."""
    flow = _Flow(tree, column)
    known = 0
    while known < len(flow.names):
        known = len(flow.names)
        for expression in _expressions(tree):
            flow.reaches(expression)
    return frozenset(flow.operations)


class _Flow:
    def __init__(self, tree: Node, column: str) -> None:
        nodes = list(syntax.walk(tree))
        self.names, self.operations = {column.lower()}, set[str]()
        self._rows = {_alias(node) for node in nodes if "class" not in node}
        self._is_renamed = any(map(_renames, nodes))

    def reaches(self, node: Node) -> bool:
        """Whether the expression's value is made from the column's."""
        if syntax.is_a(node, "COLUMN_REF"):
            path = [name.lower() for name in node["column_names"]]
            is_whole = self._is_renamed or path[-1] in self.names or (len(path) == 1 and path[0] in self._rows)
            reached = is_whole or bool(self.names.intersection(path))
            if is_whole:
                self.operations.add(WHOLE)
        elif syntax.is_a(node, "STAR", "POSITIONAL_REFERENCE"):
            for entry in node.get("replace_list", []):
                if self.reaches(entry["value"]):
                    self.names.add(entry["key"].lower())
            reached = True
        elif reached := any([self.reaches(child) for child in _expressions(list(node.values()))]):
            if operation := _operation(node):
                self.operations.add(operation)
            reached = not (calls.is_aggregate(node) or _is_test(node))
        if reached and node.get("alias"):
            self.names.add(node["alias"].lower())
        return reached


def _expressions(tree: Any) -> Iterator[Node]:
    """The outermost ones."""
    if isinstance(tree, dict) and "class" in tree:
        yield tree
    elif isinstance(tree, dict | list):
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from _expressions(child)


def _operation(node: Node) -> str:
    if chain := calls.chain_of(node):
        return chain.base.name if chain.base.version is None else f"your aggregate {chain.base.name}"
    if syntax.is_a(node, "CAST"):
        names = [part["type_name"].upper() for part in syntax.walk(node.get("type_expr")) if "type_name" in part]
        is_text = not names or {"VARCHAR", "TEXT", "STRING", "CHAR", "BPCHAR", "JSON", "BIT", "VARIANT"} & set(names)
        return "a cast to text" if is_text else ""
    return str(node.get("function_name", "")).lower()


def _is_test(node: Node) -> bool:
    return str(node["type"]).startswith(("COMPARE_", "CONJUNCTION_", "OPERATOR_IS_", "OPERATOR_NOT"))


def _renames(node: Node) -> bool:
    return bool(node.get("column_name_alias") or node.get("rename_list") or node.get("columns"))


def _alias(table: Node) -> str:
    return str(table.get("alias") or table.get("table_name", "")).lower()


def deduplicates(tree: Node) -> bool:
    """Whether the query may keep the keys that it has seen."""
    return any(node.get("type") in ("DISTINCT_MODIFIER", "WINDOW_ROW_NUMBER") for node in syntax.walk(tree))


def is_only_selected(tree: Node, column: str) -> bool:
    """Whether the column goes to the result as it is, and has no say in which rows do."""
    nodes = list(syntax.walk(tree))
    for node in nodes:
        is_distinct = node.get("type") == "DISTINCT_MODIFIER"
        if is_distinct and not all(map(syntax.bare_name, node.get("distinct_on_targets", [{}]))):
            return False
        if _renames(node) or node.get("ref_type") == "NATURAL" or _is_among(column, node.get("using_columns", [])):
            return False
    selected = {id(item) for node in nodes for item in node.get("select_list", []) if not item.get("alias")}
    return all(id(node) in selected for node in nodes if _is_among(column, node.get("column_names", [])))


def reads(tree: Node, table: str, column: str) -> bool:
    """Whether the query would take this column from one of its `tables`, if the table had it."""
    for select in syntax.walk(tree):
        joined = list(_joined(select["from_table"])) if "from_table" in select else []
        for leaf in joined:
            if leaf.get("table_name", "").lower() == table.lower() and _takes(select, joined, leaf, column):
                return True
    return False


def _joined(source: Node) -> Iterator[Node]:
    yield source
    if source["type"] == "JOIN":
        yield from _joined(source["left"])
        yield from _joined(source["right"])


def _takes(select: Node, joined: list[Node], leaf: Node, column: str) -> bool:
    own = _alias(leaf)
    others = {_alias(node) for node in joined} - {own}
    if leaf.get("column_name_alias"):
        return True
    if any(node.get("ref_type") == "NATURAL" or _is_among(column, node.get("using_columns", [])) for node in joined):
        return True
    for node in syntax.walk([select["select_list"], select.get("where_clause")], subqueries=False):
        is_own_star = syntax.is_a(node, "STAR") and node.get("relation_name", own).lower() == own
        if is_own_star and not _is_among(column, node.get("exclude_list", [])):
            return True
    paths = ([name.lower() for name in node.get("column_names", [])] for node in syntax.walk(select))
    return any(path == [own] or (column.lower() in path and path[0] not in others) for path in paths)


def _is_among(column: str, names: list[Any]) -> bool:
    return column.lower() in (str(name).lower() for name in names)
