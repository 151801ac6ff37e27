"""DuckDB's syntax tree as JSON: how it is got, which of its nodes and fields we know, and how to make a few."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Callable
from typing import Any

from ..duck.engine import scratch, value
from ..duck.quoting import literal
from ..errors import UbikError, unsupported
from .parameters import mark_parameters

Json = dict[str, Any]

MAX_DEPTH = 500  # DuckDB allows 1,000 levels, and the SQL that we build around a query needs some
HOLE = "__ubik_hole_"
_EVERYWHERE = {"class", "type", "alias", "query_location", "query_location_length"}
_CALL = "function_name schema catalog qualified_name arguments distinct"
_TABLE = "sample column_name_alias"
_QUERY = "modifiers cte_map"
_EXPRESSIONS = {
    "BETWEEN": "input lower upper",
    "CASE": "case_checks else_expr",
    "CAST": "child type_expr try_cast",
    "COLLATE": "child collation",
    "COLUMN_REF": "column_names",
    "COMPARISON": "left right",
    "CONJUNCTION": "children",
    "CONSTANT": "literal",
    "FUNCTION": f"{_CALL} filter order_bys is_operator export_state",
    "LAMBDA": "lhs expr syntax_type",
    "OPERATOR": "children",
    "PARAMETER": "identifier",
    "POSITIONAL_REFERENCE": "index",
    "STAR": "relation_name exclude_list qualified_exclude_list replace_list rename_list columns expr",
    "SUBQUERY": "subquery subquery_type child comparison_type",
    "WINDOW": f"{_CALL} partitions orders start end start_expr end_expr exclude_clause filter_expr arg_orders "
    "ignore_nulls has_ignore_nulls",
}
_STRUCTURES = {
    "SELECT_NODE": f"{_QUERY} select_list from_table where_clause group_expressions group_sets aggregate_handling "
    "having qualify sample",
    "SET_OPERATION_NODE": f"{_QUERY} setop_type setop_all children",
    "RECURSIVE_CTE_NODE": f"{_QUERY} cte_name union_all left right aliases key_targets",
    "CTE": "aliases materialized key_targets query_node",
    "DISTINCT_MODIFIER": "distinct_on_targets",
    "ORDER_MODIFIER": "orders",
    "LIMIT_MODIFIER": "limit offset limit_type",
    "ORDER": "null_order expression",
    "BASE_TABLE": f"{_TABLE} table_name schema_name catalog_name qualified_name at_clause",
    "SUBQUERY": f"{_TABLE} subquery",
    "TABLE_FUNCTION": f"{_TABLE} function with_ordinality",
    "JOIN": "sample left right condition join_type ref_type using_columns is_implicit "
    "ranking_expression nearest_approx nearest_count nearest_order_type",
    "EXPRESSION_LIST": f"{_TABLE} values expected_names expected_types",
    "PIVOT": f"{_TABLE} source aggregates unpivot_names pivots groups include_nulls",
    "SHOW_REF": f"{_TABLE} query show_type table_name schema_name catalog_name qualified_name",
}


def query_json(sql: str) -> Json:
    """Return the tree of one SELECT statement."""
    options = "skip_null := true, skip_empty := true, skip_default := true"
    text = value(scratch(), f"SELECT json_serialize_sql({literal(marked := mark_parameters(sql))}, {options})")
    if text.count("{") > 200:
        sys.setrecursionlimit(max(sys.getrecursionlimit(), 20 * MAX_DEPTH))
    try:
        return dict(_only_statement(json.loads(text), marked)["node"])
    except RecursionError:
        raise too_deep() from None


def expression_json(sql: str) -> Json:
    query = query_json(f"SELECT ({sql}\n)")
    return dict(query["select_list"][0])


def _only_statement(document: Json, sql: str) -> Json:
    if document["error"] and "depth" in document["error_message"].lower():
        raise too_deep()
    if document["error"] and document.get("error_type") != "parser":
        hint = "Write the query as SELECT ... FROM ... A PIVOT must list its values: ON k IN ('a', 'b')."
        raise unsupported("Only a SELECT statement can run here.", hint)
    if document["error"]:
        line = sql.encode().count(b"\n", 0, int(document.get("position", len(sql.encode())))) + 1
        raise UbikError(
            "PARSE_ERROR", f"{document['error_message']} (line {line})", "The query is in DuckDB's SQL dialect."
        )
    if len(statements := document.get("statements", [])) != 1:
        raise UbikError("PARSE_ERROR", f"Expected one query, found {len(statements)}.", "Give one SELECT.")
    return dict(statements[0])


def too_deep() -> UbikError:
    hint = "Split a long chain with parentheses, or over several subqueries."
    return UbikError("LIMIT_EXCEEDED", f"The query nests deeper than the limit of {MAX_DEPTH} levels.", hint)


def checked(node: Json, kind: str = "") -> str:
    """Return the node's kind, if we know it and all of its fields."""
    kind = kind or node.get("class") or node["type"]
    known = (_EXPRESSIONS if "class" in node else _STRUCTURES).get(kind)
    unknown = [kind] if known is None else sorted(node.keys() - _EVERYWHERE - set(known.split()))
    if unknown:
        raise unsupported(f"The query uses {unknown[0].upper()}, which the planner does not know.", "Write it without.")
    return str(kind)


def column_ref(text: str) -> Json:
    return {"class": "COLUMN_REF", "type": "COLUMN_REF", "column_names": [text]}


def base_table(name: str) -> Json:
    return {"type": "BASE_TABLE", "table_name": name, "qualified_name": {"path": [name]}}


def selecting(item: Json, source: Json | None = None) -> Json:
    clauses = {"select_list": [item], "from_table": source or {"type": "EMPTY"}}
    return {"type": "SELECT_NODE", "cte_map": {}, "aggregate_handling": "STANDARD_HANDLING"} | clauses


def is_query(part: Json) -> bool:
    return str(part.get("type")).endswith("_NODE")


def hole_for(part: Json, number: int) -> Json:
    if is_query(part):
        return selecting(column_ref(f"{HOLE}query{number}"))
    return column_ref(f"{HOLE}{number}") | {"alias": part.get("alias", "")}


def filled(text: str, filling: Callable[[int], str]) -> str:
    return re.sub(rf"(?:SELECT {HOLE}query|{HOLE})(\d+)", lambda match: filling(int(match[1])), text)


def stripped(part: Any, *fields: str) -> Any:
    if isinstance(part, dict):
        return {key: stripped(child, *fields) for key, child in part.items() if key not in fields}
    return [stripped(child, *fields) for child in part] if isinstance(part, list) else part


def in_upper_case(kind: Json) -> Json:
    """Put types' names in upper case, so that ::double and ::DOUBLE are one expression."""
    if kind.get("class") != "TYPE":
        return kind
    if "children" in kind:
        return kind | {"children": [in_upper_case(child) for child in kind["children"]]}
    *schema, name = kind["qualified_name"]["path"]
    return kind | {"type_name": name.upper(), "qualified_name": {"path": [*schema, name.upper()]}}
