"""Small rules from tree to tree, which leave a query in the few forms that the planner handles."""

from __future__ import annotations

from sqlglot import exp

from ..duck import catalog
from ..duck.quoting import fold
from ..errors import UbikError
from ..udaf import registry
from . import calls, tree, windows
from .clauses import plain_limit
from .parse import expression
from .tree import Expr
from .windows import BOUNDS


def simplified(query: exp.Query) -> exp.Query:
    query = query.copy()
    for rule in (_open_table_window, _fold_table_names, _expand_aggregate_macro, _fold_table_window, _unlimit_exists):
        for node in reversed(list(query.dfs())):
            if (new := rule(node)) is not None:
                node.replace(new)
    return query


def _fold_table_names(node: Expr) -> Expr | None:
    """Put tables' names in one letter case, as sqlglot's scopes tell the cases apart."""
    is_name = isinstance(node, exp.Identifier) and node.arg_key == "this"
    return tree.identifier(fold(node.name)) if is_name and isinstance(node.parent, exp.Table | exp.TableAlias) else None


def _unlimit_exists(node: Expr) -> None:
    """Drop a LIMIT under EXISTS, in place. One row is as good as any number."""
    if isinstance(node, exp.Select) and node.parent and node.parent.name.startswith("EXISTS"):
        limit, offset = plain_limit(node) or (None, None)
        if limit and not offset:
            node.set("limit", None)


def _open_table_window(node: Expr) -> Expr | None:
    """FROM TUMBLE(events, ts, ...) becomes SELECT * FROM events, with TUMBLE(ts, ...) as its `labels`."""
    if not isinstance(node, exp.Table) or not windows.is_call(node.this):
        return None
    source, *arguments = node.this.expressions or [exp.Null()]
    is_query = tree.kind(source) == "SUBQUERY"
    if not arguments or not (is_query or tree.path(source)):
        message = "In FROM, a window takes a table and then a time."
        raise UbikError("BIND_ERROR", message, "Write FROM TUMBLE(events, ts, INTERVAL 1 MINUTE).")
    if tree.function_name(arguments[0]) == "descriptor" and len(arguments[0].expressions) == 1:
        arguments[0] = arguments[0].expressions[0]
    rows = exp.Subquery(this=source.expressions[0]) if is_query else tree.table(tree.path(source)[-1])
    labelled = tree.select([expression("*")], rows)
    labelled.set("labels", windows.call(tree.function_name(node.this), arguments))
    alias = node.args.get("alias") or (None if is_query else tree.table_alias(rows.name))
    return exp.Subquery(this=labelled, alias=alias, joins=node.args.get("joins"))


def _fold_table_window(select: Expr) -> None:
    """FROM HOP(t, ...) GROUP BY window_start becomes GROUP BY HOP(...), which aggregates once for each pane."""
    if not isinstance(select, exp.Select) or not select.args.get("from_") or select.args.get("joins"):
        return
    source, group = select.args["from_"].this, select.args.get("group")
    call = source.this.args.get("labels") if isinstance(source, exp.Subquery) else None
    if call is None or group is None or source.alias_column_names or len(group.meta_get("sets", ())) > 1:
        return
    aggregates = filter(calls.is_aggregate, tree.local(*tree.after_grouping(select)))
    inputs = [
        node for clause in (select.args.get("where"), *aggregates) if clause is not None for node in clause.walk()
    ]
    needed = {"end"} if tree.function_name(call) == "cumulate" else {"start", "end"}
    if any(map(_bound, inputs)) or not needed & {_bound(key) for key in _written_keys(select, group)}:
        return
    for node in list(tree.local(*tree.after_grouping(select), group)):
        if _bound(node) and isinstance(node, exp.Dot):
            node.replace(tree.column(tree.path(node)[-1]))
    inner = tree.table_name(source.this.args["from_"].this)
    time = tree.rewrite(call, lambda node: _without_table(node, inner))
    source.this.set("labels", None)
    group.append("expressions", time)


def _without_table(node: Expr, table: str) -> Expr | None:
    is_qualified = isinstance(node, exp.Dot) and tree.bare_name(node.this) == table != ""
    return tree.column(node.expression.name) if is_qualified else None


def _bound(node: Expr) -> str | None:
    return BOUNDS.get(fold(tree.path(node)[-1])) if tree.path(node) else None


def _written_keys(select: exp.Select, group: Expr) -> list[Expr]:
    items = select.expressions
    aliases = {fold(item.alias): item for item in items if item.alias}
    keys = [
        items[n - 1] if 0 < (n := tree.integer(key) or 0) <= len(items) else key for key in group.expressions or items
    ]
    return [aliases.get(tree.bare_name(key), key).unalias() for key in keys]


def _expand_aggregate_macro(call: Expr) -> Expr | None:
    """Open DuckDB's macros that hide an aggregate, such as geomean."""
    name = tree.function_name(call)
    function = catalog.lookup(name) if name and not isinstance(call, tree.Call) and not registry.find(name) else None
    for parameters, text in function.macros if function else ():
        if len(parameters) != len(call.expressions) or " FILTER (" in call.name or "(DISTINCT " in call.name:
            continue
        body = exp.Paren(this=expression(text))
        for node in reversed(list(tree.local(body))):
            if tree.function_name(node) != name and (inner := _expand_aggregate_macro(node)) is not None:
                node.replace(inner)
        if any(map(calls.is_aggregate, tree.local(body))):
            given = dict(zip(map(fold, parameters), call.expressions, strict=True))
            opened = tree.rewrite(body, lambda node, given=given: _argument(node, given)).this  # type: ignore[misc]
            opened.meta["name"] = call.meta_get("name")
            return opened
    return None


def _argument(node: Expr, given: dict[str, Expr]) -> Expr | None:
    return given[name].copy() if (name := tree.bare_name(node)) in given else None
