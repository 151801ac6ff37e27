"""DuckDB's own syntax tree, as JSON: parsing, printing, walking and building.

DuckDB parses and prints, so what it runs means what the user wrote.
"""

from __future__ import annotations

import copy
import functools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import duckdb

from .duck.engine import scratch, value
from .duck.quoting import literal
from .errors import UbikError, unsupported

Node = dict[str, Any]

# Marks the parameters of f(0.5)(x), which DuckDB's grammar lacks, as a first argument.
PARAMETERS = "__ubik_parameters"
_COSMETIC = ("query_location", "query_location_length", "alias", "qualified_name")
_WORD = re.compile(rb"[\w$\x80-\xff]+")


def _tokens(sql: str) -> list[tuple[int, bytes]]:
    """Each token's offset in the UTF-8 text, and its text. Comments are left out."""
    data = sql.encode()
    found = duckdb.tokenize(sql)
    ends = [start for start, _ in found[1:]] + [len(data)]
    return [
        (start, data[start:end].strip())
        for (start, kind), end in zip(found, ends, strict=False)
        if kind != duckdb.token_type.comment
    ]


def _mark_parameters(sql: str) -> str:
    if not re.search(r"\)\s*(/\*|--|\()", sql):
        return sql
    tokens, data = _tokens(sql), sql.encode()
    opened: list[int] = []
    edits: list[tuple[int, bytes]] = []
    for i, (_, text) in enumerate(tokens):
        if text == b"(":
            opened.append(i)
        elif text == b")" and opened:
            start = opened.pop()
            name = tokens[start - 1][1].lower() if start else b""
            follows = [token for _, token in tokens[i + 1 : i + 3]]
            if follows[:1] == [b"("] and _WORD.fullmatch(name) and name not in _keywords():
                edits.append((tokens[start][0], f"({PARAMETERS}(".encode()))
                edits.append((tokens[i + 1][0], b"" if follows[1:] == [b")"] else b","))
    for offset, text in sorted(edits, reverse=True):
        data = data[:offset] + text + data[offset + 1 :]
    return data.decode()


@functools.cache
def _keywords() -> frozenset[bytes]:
    words = value(scratch(), "SELECT list(keyword_name) FROM duckdb_keywords()")
    return frozenset(word.encode() for word in words) - {b"first", b"last"}


def normalized(sql: str) -> str:
    """The query without its spacing, comments and letter case outside literals."""
    words = [text.decode() for _, text in _tokens(sql)]
    kept = (word if "'" in word or word.startswith("$") else word.lower() for word in words)
    return " ".join(kept).rstrip("; ")


def parse(sql: str) -> Node:
    """The tree of one SELECT statement."""
    options = "skip_null := true, skip_empty := true, skip_default := true"
    tree = json.loads(value(scratch(), f"SELECT json_serialize_sql({literal(_mark_parameters(sql))}, {options})"))
    if tree["error"] and tree.get("error_type") != "parser":
        raise unsupported("Only a SELECT statement can run here.", "Write the query as SELECT ... FROM ...")
    if tree["error"]:
        raise UbikError("PARSE_ERROR", tree["error_message"], "The query is in DuckDB's SQL dialect.")
    statements = tree.get("statements", [])
    if len(statements) != 1:
        raise UbikError("PARSE_ERROR", f"Expected one query, found {len(statements)}.", "Give one SELECT.")
    node: Node = statements[0]["node"]
    return node


def query_sql(node: Node) -> str:
    document = json.dumps({"error": False, "statements": [{"node": node}]})
    return str(value(scratch(), f"SELECT json_deserialize_sql({literal(document)})"))


def select(items: list[Node], source: Node | None = None) -> Node:
    return {
        "type": "SELECT_NODE",
        "cte_map": {},
        "select_list": items,
        "from_table": source or {"type": "EMPTY"},
        "aggregate_handling": "STANDARD_HANDLING",
    }


def expression_sql(node: Node) -> str:
    return query_sql(select([named(node, "")])).removeprefix("SELECT ")


def table_sql(node: Node) -> str:
    return query_sql(select([column("x")], node)).removeprefix("SELECT x FROM ")


def expression(sql: str) -> Node:
    node: Node = parse(f"SELECT {sql}")["select_list"][0]
    return node


def table(sql: str) -> Node:
    node: Node = parse(f"FROM {sql}")["from_table"]
    return node


def subquery(query: Node, alias: str = "") -> Node:
    return {"type": "SUBQUERY", "alias": alias, "subquery": {"node": query}}


def column(*names: str) -> Node:
    return {"class": "COLUMN_REF", "type": "COLUMN_REF", "column_names": list(names)}


def named(node: Node, alias: str) -> Node:
    return {**node, "alias": alias}


def ascending(node: Node) -> Node:
    return {"type": "ORDER_DEFAULT", "null_order": "ORDER_DEFAULT", "expression": node}


def direction(order: Node) -> str:
    nulls = "FIRST" if "FIRST" in order.get("null_order", "") else "LAST"
    return f"{'DESC' if order.get('type') == 'DESCENDING' else 'ASC'} NULLS {nulls}"


def replace(node: Node, new: Node) -> None:
    """Changes a node in place."""
    new = dict(new)
    node.clear()
    node.update(new)


def is_a(node: Node, *classes: str) -> bool:
    return node.get("class") in classes


def function_name(node: Node) -> str:
    return str(node["function_name"]).lower() if is_a(node, "FUNCTION") else ""


def arguments(call: Node) -> list[Node]:
    return [argument["expression"] for argument in call.get("arguments", [])]


def bare_name(node: Node) -> str:
    """The lower-case name of an unqualified column, or else ''."""
    return node["column_names"][0].lower() if is_a(node, "COLUMN_REF") and len(node["column_names"]) == 1 else ""


def integer(node: Node) -> int | None:
    if is_a(node, "CONSTANT") and node["literal"].get("kind") == "INTEGER":
        return int(node["literal"]["text"])
    return None


def modifier(query: Node, kind: str) -> Node | None:
    return next((item for item in query.get("modifiers", []) if item["type"] == f"{kind}_MODIFIER"), None)


def walk(tree: Any, *, subqueries: bool = True) -> Iterator[Node]:
    """Every node, parents first."""
    if isinstance(tree, dict):
        yield tree
        for key, child in list(tree.items()):
            if subqueries or key != "subquery":
                yield from walk(child, subqueries=subqueries)
    elif isinstance(tree, list):
        for child in tree:
            yield from walk(child, subqueries=subqueries)


def rewrite(tree: Any, rule: Callable[[Node], Node | None], bound: frozenset[str] = frozenset()) -> Any:
    """A copy in which each outermost expression that the rule answers for is replaced.

    Subqueries, and expressions over a lambda's parameters, are other scopes, which the rule never sees.
    """
    if isinstance(tree, list):
        return [rewrite(child, rule, bound) for child in tree]
    if not isinstance(tree, dict):
        return tree
    is_bound = bound and any(
        is_a(node, "COLUMN_REF") and node["column_names"][0].lower() in bound for node in walk(tree)
    )
    if "class" in tree and not is_bound and (new := rule(tree)) is not None:
        return named(new, tree.get("alias", ""))
    if is_a(tree, "LAMBDA") and "ARROW" not in tree.get("syntax_type", "ARROW"):
        bound |= {bare_name(node) for node in walk(tree["lhs"])}
    return {
        key: copy.deepcopy(child) if key == "subquery" else rewrite(child, rule, bound) for key, child in tree.items()
    }


def free_names(tree: Any) -> set[str]:
    """The bare names in an expression, less those of its subqueries and lambdas."""
    names: set[str] = set()
    rewrite(tree, lambda node: names.add(bare_name(node)))
    return names


def fingerprint(tree: Any) -> str:
    """Equal for expressions that differ only in layout, alias and the letter case of names."""

    def strip(item: Any) -> Any:
        if isinstance(item, list):
            return [strip(child) for child in item]
        if not isinstance(item, dict):
            return item
        if is_a(item, "COLUMN_REF"):
            return [name.lower() for name in item["column_names"]]
        return {key: strip(child) for key, child in item.items() if key not in _COSMETIC}

    return json.dumps(strip(tree), sort_keys=True)


def output_name(item: Node) -> str:
    """The name that DuckDB gives a selected expression."""
    if item.get("alias") or is_a(item, "COLUMN_REF"):
        return str(item.get("alias") or item["column_names"][-1])
    return re.sub(rf"\({PARAMETERS}\(([^()]*)\)(?:, )?", r"(\1)(", expression_sql(item))


def table_alias(source: Node) -> str:
    """The name that qualifies a table's columns."""
    return str(source.get("alias") or source.get("table_name") or source.get("function", {}).get("function_name", ""))
