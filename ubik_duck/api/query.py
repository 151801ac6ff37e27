"""One-off queries on a user's connection, with any chain of suffixes."""

from __future__ import annotations

import re

import duckdb

from .. import syntax
from ..duck.engine import Connection
from ..errors import UbikError, translate
from ..syntax import Node
from ..udaf import calls, factory, oneoff

_ARRIVAL = "__ubik_arrival"


def sql(con: Connection, query: str) -> duckdb.DuckDBPyRelation:
    """A relation for `query` over `con`'s tables, in which aggregates may take any chain of suffixes."""
    text = rewritten(query)
    try:
        if "__ubik_result_type" in text:
            oneoff.install(con)
        return con.sql(text)
    except duckdb.Error as error:
        raise bind_error(error) from error


def rewritten(query: str) -> str:
    """The query in DuckDB's own terms."""
    tree = syntax.parse(query)
    for node in reversed([node for node in syntax.walk(tree) if node.get("type") == "SELECT_NODE"]):
        lower_aggregates(node, _number_rows(node))
    return syntax.query_sql(tree)


def bind_error(error: Exception, hint: str = "") -> UbikError:
    """Ours for an error in binding a user's query."""
    error = type(error)(
        re.sub(r',? ?"(\w+\.)?__(ubik_\w+|[kv]\d+|set|start|end)"(?=,|\n|$)', "", str(error))
    )  # our own columns
    _, found, rest = str(error).partition("Function with name ")
    return (factory.unknown(rest.split()[0].strip('"')) if found else None) or translate(error, "BIND_ERROR", hint)


def lower_aggregates(select: Node, arrival: list[Node]) -> None:
    """Rewrites the aggregate calls of one SELECT in place. Its columns keep their names."""

    def rule(node: Node) -> Node | None:
        if not calls.chain_of(node):
            return None
        call = node | {"arguments": syntax.rewrite(node.get("arguments", []), rule)}
        return oneoff.lower(call, arrival)

    for item in select["select_list"]:
        if (lowered := syntax.rewrite(item, rule)) != item:
            syntax.replace(item, syntax.named(lowered, syntax.output_name(item)))
    for clause in ("having", "qualify", "modifiers"):
        if clause in select:
            select[clause] = syntax.rewrite(select[clause], rule)


def _number_rows(select: Node) -> list[Node]:
    """Numbers a single table's rows where order matters, as on several threads DuckDB promises none."""
    source = select["from_table"]
    own = list(syntax.walk([part for key, part in select.items() if key not in ("from_table", "cte_map")]))
    matters = any(calls.is_aggregate(node) and calls.read(node).chain.base.uses_order for node in own)
    hidden = any(syntax.is_a(node, "STAR") or syntax.bare_name(node) == "rowid" for node in own)
    qualified = len(source.get("qualified_name", {}).get("path", [])) > 1 and not source.get("alias")
    if not matters or hidden or source["type"] not in ("BASE_TABLE", "SUBQUERY", "TABLE_FUNCTION") or qualified:
        return []
    numbered = syntax.parse(f"SELECT *, row_number() OVER () AS {_ARRIVAL}") | {"from_table": source}
    select["from_table"] = syntax.subquery(numbered, syntax.table_alias(source))
    return [syntax.column(_ARRIVAL)]
