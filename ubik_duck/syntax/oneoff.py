"""Aggregates that DuckDB evaluates in one pass, over rows that are all there, in terms that it knows."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from decimal import Decimal

from sqlglot import exp

from ..duck.quoting import commas, fold, literal
from ..errors import unsupported
from ..udaf import oneoff, registry
from . import calls, tree
from .calls import WrittenCall
from .parse import parse
from .tree import Expr

_ARRIVAL = "__ubik_arrival"


def rewritten(sql: str, users_functions: Callable[[], set[str]]) -> str:
    """Return a one-off query with any chain of suffixes, in terms that DuckDB knows."""
    query = parse(sql, users_functions)
    keep_names(query)
    original = query.copy()
    for select in _innermost_first(query):
        _lower_select(select, _number_rows(select))
    return sql if query == original else tree.sql(query)


def lowered(query: Expr) -> Expr:
    """Return a part of a stream's query in terms that DuckDB knows. Its rows are not numbered."""
    query = query.copy()
    keep_names(query)
    for select in _innermost_first(query):
        _lower_select(select, [])
    return query


def needs_functions(sql: str) -> bool:
    return "__ubik_result_type" in sql


def _innermost_first(query: Expr) -> list[exp.Select]:
    return list(query.find_all(exp.Select, bfs=False))[::-1]


def keep_names(query: Expr) -> None:
    """Give each column an alias, in place. DuckDB names one after its text, which is about to change."""
    for select in _innermost_first(query):
        for item in list(select.expressions):
            has_star = any(map(tree.is_expanding_star, tree.local(item)))
            takes_columns_name = has_star or tree.kind(item) == "POSITIONAL_REFERENCE"
            if (name := item.meta_get("name")) and not takes_columns_name:
                item.replace(tree.named(item, name))


def _lower_select(select: exp.Select, arrival: Sequence[Expr]) -> None:
    """Rewrite a SELECT's calls, in place."""
    for call in reversed([node for node in tree.local(*tree.after_grouping(select)) if calls.chain_of(node)]):
        whole = call if calls.is_aggregate(call) else call.parent
        assert whole is not None
        if (new := _lower(whole, call, arrival if whole is call else ())) is not None:
            whole.replace(new)


def _lower(whole: Expr, call: Expr, arrival: Sequence[Expr]) -> Expr | None:
    """Return what DuckDB must run for a call and its OVER, unless that is the call itself."""
    chain, written = calls.chain_of(call), calls.read(call)
    assert chain
    ties = [tree.ascending(node) for node in arrival] if chain.base.uses_order else []
    is_duckdbs = (
        not chain.suffixes and chain.base.duckdb_equal and (not call.args.get("parameters") or chain.base.refusal)
    )
    if is_duckdbs and registry.is_clickhouses(call.this):
        call.set("this", chain.base.name)
    if is_duckdbs and (not ties or written.front is not None or call.args.get("distinct")):
        return None
    if is_duckdbs:
        ordered = call.copy()
        tree.set_orders(ordered, [*tree.orders(ordered), *ties])
        return ordered
    if call.args.get("export_state"):
        raise unsupported(f"{chain.name} takes no EXPORT_STATE.", "Use the State suffix.")
    orders = [*written.orders, *ties]
    row = tree.scalar(f"row({commas(['true'], map(tree.sql, written.arguments))})")
    spec, rows = _spec(written), _calling(whole, "list", [row], orders)
    if oneoff.filters_only(written.chain) and written.front is None and written.arguments:
        *arguments, condition = written.arguments
        if arguments or chain.base.name == "count":
            return tree.scalar(
                oneoff.typed_result(_calling(whole, chain.base.name, arguments, orders, condition), spec, rows)
            )
    return tree.scalar(oneoff.expression(spec, rows))


def _spec(call: WrittenCall) -> str:
    constants = {i: found[0] for i, argument in enumerate(call.arguments) if (found := calls.constant(argument))}
    described = {"name": call.chain.name, "front": call.front, "constants": constants}
    return literal(json.dumps(described, default=lambda item: float(item) if isinstance(item, Decimal) else str(item)))


def _calling(whole: Expr, name: str, arguments: list[Expr], orders: list[Expr], condition: Expr | None = None) -> str:
    """Return SQL for another aggregate with this call's FILTER and OVER."""
    old = whole.this if isinstance(whole, exp.Window) else whole
    call = tree.Call(this=name, expressions=[argument.copy() for argument in arguments])
    tree.set_orders(call, [order.copy() for order in orders])
    if conditions := [f"({tree.sql(each)})" for each in (condition, old.args.get("filter")) if each is not None]:
        call.set("filter", tree.scalar(" AND ".join(conditions)))
    if not isinstance(whole, exp.Window):
        return tree.sql(call)
    over = whole.copy()
    over.set("this", call)
    return tree.sql(over)


def _number_rows(select: exp.Select) -> list[Expr]:
    """Number a single table's rows where order matters, as on several threads DuckDB promises none."""
    if not select.args.get("from_") or select.args.get("joins"):
        return []
    source = select.args["from_"].this
    clauses = [*tree.after_grouping(select), select.args.get("where"), select.args.get("group")]
    own = [node for clause in clauses if clause is not None for node in clause.walk()]
    matters = any(calls.is_aggregate(node) and calls.read(node).chain.base.uses_order for node in own)
    alias = tree.table_name(source)
    is_hidden = any(isinstance(node, exp.Star) or tree.bare_name(node) in {"rowid", fold(alias)} - {""} for node in own)
    is_qualified = source.args.get("db") and not source.alias
    is_opaque = source.meta_get("opaque") not in (None, "a sample")
    if not matters or is_hidden or is_qualified or is_opaque:
        return []
    numbered = tree.select([tree.scalar("*"), tree.scalar(f"row_number() OVER () AS {_ARRIVAL}")], source.copy())
    source.replace(exp.Subquery(this=numbered, alias=tree.table_alias(alias) if alias else None))
    return [tree.column(_ARRIVAL)]
