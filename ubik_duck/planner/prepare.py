"""Small rewrites that leave a query in the few forms that the planner handles."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection

from .. import syntax, windows
from ..duck import catalog
from ..errors import UbikError, unsupported
from ..syntax import Node
from ..udaf import calls, registry

_GENERATORS = frozenset({"unnest", "range", "generate_series", "json_each", "json_tree", *windows.SIGNATURES})


def open_table_windows(query: Node) -> None:
    """TUMBLE(events, ts, ...) becomes a subquery over events, marked with the call TUMBLE(ts, ...)."""
    for node in reversed(list(syntax.walk(query))):
        if node.get("type") != "TABLE_FUNCTION" or not windows.is_call(node["function"]):
            continue
        given = syntax.arguments(node["function"])
        table, time, *rest = given + [{}] * (2 - len(given))
        if syntax.function_name(time) == "descriptor":
            (time,) = syntax.arguments(time)
        if not time or not syntax.is_a(table, "COLUMN_REF", "SUBQUERY"):
            message = "In FROM, a window takes a table and then a time."
            raise UbikError("BIND_ERROR", message, "Write FROM TUMBLE(events, ts, INTERVAL 1 MINUTE).")
        is_query = syntax.is_a(table, "SUBQUERY")
        source = syntax.subquery(table["subquery"]["node"]) if is_query else syntax.table(syntax.expression_sql(table))
        call = node["function"] | {"arguments": [{"expression": argument} for argument in (time, *rest)]}
        layer = syntax.select([syntax.expression("*")], source) | {"table_window": call}
        syntax.replace(node, syntax.subquery(layer, node.get("alias") or syntax.table_alias(source)))


def inline_ctes(query: Node) -> None:
    for node in reversed(list(syntax.walk(query))):
        if node.get("type") == "RECURSIVE_CTE_NODE":
            raise unsupported("A recursive CTE cannot run on a stream.", "Compute it first, and pass it in tables.")
        entries = node.get("cte_map", {}).pop("map", [])
        for number, entry in enumerate(entries):
            later = [other["value"] for other in entries[number + 1 :]]
            for use in [use for use in syntax.walk([later, node]) if _table_name(use) == entry["key"].lower()]:
                body = syntax.subquery(copy.deepcopy(entry["value"]["query_node"]), syntax.table_alias(use))
                own, declared = use.get("column_name_alias", []), entry["value"].get("aliases", [])
                kept = {key: use[key] for key in ("sample",) if key in use}
                syntax.replace(use, body | kept | {"column_name_alias": own + declared[len(own) :]})


def _table_name(node: Node) -> str | None:
    return str(node["table_name"]).lower() if node.get("type") == "BASE_TABLE" else None


def open_method_calls(query: Node) -> None:
    """k.upper() becomes upper(k), in which k is a column like any other."""

    def plain(call: Node) -> Node | None:
        *path, name = (
            call["qualified_name"]["path"] if syntax.is_a(call, "FUNCTION") and "qualified_name" in call else [""]
        )
        if not path or path[-1] in ("main", "system", "pg_catalog"):
            return None
        arguments = [{"expression": syntax.column(*path)}, *call.get("arguments", [])]
        return call | {"qualified_name": {"path": [name]}, "schema": "", "catalog": "", "arguments": arguments}

    _replace_all(query, plain)


def expand_aggregate_macros(query: Node) -> None:
    """Opens DuckDB's macros that hide an aggregate, such as geomean."""
    _replace_all(query, _macro_body)


def _replace_all(query: Node, rule: Callable[[Node], Node | None]) -> None:
    """Innermost first, and in place. Selected expressions keep their names."""
    for item in [item for node in syntax.walk(query) for item in node.get("select_list", [])]:
        if any(map(rule, syntax.walk(item))):
            item["alias"] = syntax.output_name(item)
    for node in reversed(list(syntax.walk(query))):
        if new := rule(node):
            syntax.replace(node, syntax.named(new, node.get("alias", "")))


def _macro_body(call: Node) -> Node | None:
    name = syntax.function_name(call)
    function = catalog.lookup(name) if name and not registry.find(name) and not windows.is_call(call) else None
    if not function or call.get("filter") or call.get("distinct") or call["order_bys"].get("orders"):
        return None
    for parameters, text in function.macros:
        if len(parameters) == len(syntax.arguments(call)):
            given = dict(zip(map(str.lower, parameters), syntax.arguments(call), strict=True))
            body = syntax.expression(text)
            for node in reversed(list(syntax.walk(body, subqueries=False))):
                if syntax.function_name(node) != name and (inner := _macro_body(node)):
                    syntax.replace(node, inner)
            if any(map(calls.is_aggregate, syntax.walk(body, subqueries=False))):
                return dict(syntax.rewrite(body, lambda node, given=given: given.get(syntax.bare_name(node))))  # type: ignore[misc]
    return None


def find_source(query: Node, tables: Collection[str]) -> Node:
    known = {name.lower() for name in tables}
    for node in syntax.walk(query):
        if node.get("type") == "TABLE_FUNCTION" and (name := syntax.function_name(node["function"])) not in _GENERATORS:
            hint = "Name the file as the source, or pass it in tables, and write a plain name in FROM."
            raise unsupported(f"The table function {name} cannot be read in a stream's query.", hint)
    found = [node for node in syntax.walk(query) if _table_name(node) not in (None, *known)]
    if not found:
        raise UbikError(
            "BIND_ERROR", "The query reads no stream.", "Any name in FROM that is not in tables is the source."
        )
    if len({_table_name(node) for node in found}) > 1:
        listed = " and ".join(sorted({node["table_name"] for node in found}))
        message = f"The query reads {listed} as streams. A join or union of two streams is not supported."
        raise unsupported(message, "Pass the one that does not grow in tables (--table NAME=PATH).")
    if len(found) > 1:
        raise unsupported(
            f"The query reads the stream {found[0]['table_name']} more than once. A self-join or union is not supported.",
            "Compare within a window by QUALIFY or OVER (PARTITION BY window_start), and split rows by FILTER.",
        )
    return found[0]
