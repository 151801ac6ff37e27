"""The layers before the aggregate, which take rows one at a time."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass

from .. import syntax, windows
from ..duck import catalog, datatypes
from ..duck.quoting import commas, ident, same_keys
from ..errors import unsupported
from ..syntax import Node
from ..udaf import calls
from .layers import BOUNDS, Layer, is_unnest, misplaced_window, read_window
from .names import FRESH, NUMBER, POSITION, SEEN, SOURCE, TIME, WATERMARK

HIDDEN = (POSITION, TIME, WATERMARK)


@dataclass(frozen=True)
class Timing:
    """A window, and the expression of one layer that gives each row's time."""

    window: windows.Window
    depth: int
    time: Node
    numbered: bool = False  # a table function has already put each row in one window


def fold_table_window(layer: Layer, above: Layer) -> bool:
    """Turns FROM HOP(t, ...) GROUP BY window_start into GROUP BY HOP(...), which aggregates once a pane."""
    call = layer.node["table_window"]
    if above.node["from_table"] is not above.leaf or not above.groups:
        return False
    inputs = [above.node.get("where_clause"), *filter(calls.is_aggregate, above.own())]
    keys = above.node.get("group_expressions") or above.items
    keys = [above.items[n - 1] if 0 < (n := syntax.integer(key) or 0) <= len(above.items) else key for key in keys]
    aliases = {item["alias"].lower(): item for item in above.items if item.get("alias")}
    grouped = {_bound(aliases.get(syntax.bare_name(key), key)) for key in keys}
    needed = {"end"} if syntax.function_name(call) == "cumulate" else {"start", "end"}
    if any(map(_bound, syntax.walk(inputs))) or not grouped & needed or len(above.node.get("group_sets", [])) > 1:
        return False
    for node in syntax.walk([above.after_grouping, above.node.get("group_expressions")], subqueries=False):
        if _bound(node):
            node["column_names"] = node["column_names"][-1:]
    above.node["folded_window"] = layer.node.pop("table_window")
    return True


def _bound(node: Node) -> str | None:
    return BOUNDS.get(node["column_names"][-1].lower()) if syntax.is_a(node, "COLUMN_REF") else None


def open_table_window(layer: Layer, depth: int) -> Timing:
    """Gives a row for each window that a row is in, with window_start and window_end."""
    call = layer.node.pop("table_window")
    window = read_window(layer, call)
    if window.is_session:
        message = "SESSION in FROM needs GROUP BY window_start, window_end in the same SELECT."
        raise unsupported(message, "Write GROUP BY key, SESSION(ts, gap).")
    time = syntax.arguments(call)[0]
    micros = windows.usable(windows.micros(syntax.expression_sql(time)))
    numbers = f"coalesce(range({window.first(micros)}, {window.last(micros)} + 1), [NULL])"
    number = window.last(micros) if window.kind == "TUMBLE" else f"unnest({numbers})"
    layer.node["select_list"] = [item for item in layer.items if item["alias"].lower() not in BOUNDS]
    for name, bound in (("window_start", window.start), ("window_end", window.end)):
        layer.items.append(syntax.expression(f"{window.timestamp(bound(number))} AS {name}"))
    layer.items.append(syntax.expression(f"{number} AS {NUMBER}"))
    return Timing(window, depth, time, numbered=True)


def pass_on(layer: Layer, hidden: Sequence[str]) -> None:
    for node in syntax.walk([layer.items, layer.node.get("where_clause")], subqueries=False):
        if windows.is_call(node):
            raise misplaced_window(node)
    layer.items.extend(map(syntax.column, hidden))


def source_time(layers: Sequence[Layer], timing: Timing) -> str | None:
    """The time in terms of the source's columns, so that rows which a filter or join drops have one too."""
    time = timing.time
    for depth in range(timing.depth, -1, -1):
        traced = _in_terms_of(time, layers[depth], layers[depth - 1] if depth else None)
        if traced is None:
            return None
        time = traced
    if syntax.bare_name(time):
        return windows.micros(ident(time["column_names"][0]))
    sql = windows.micros(syntax.expression_sql(time))
    return f"TRY({sql})" if can_try(time) else sql


def _in_terms_of(time: Node, layer: Layer, below: Layer | None) -> Node | None:
    columns = [name.lower() for name in layer.stream_columns]
    if below:
        made = [below.inline_aliases(item) for item in below.node.get("gated_items", below.items)]
    else:
        made = [syntax.column(name) for name in layer.con.sql(f"FROM {SOURCE}").columns]
    foreign = any(map(is_unnest, made)) and len(made) < len(columns) + len(HIDDEN)

    def rule(node: Node) -> Node | None:
        nonlocal foreign
        path = layer.stream_path(node) if syntax.is_a(node, "COLUMN_REF") else None
        if not path or foreign:
            foreign |= syntax.is_a(node, "COLUMN_REF", "SUBQUERY") or is_unnest(node)
            return None
        fields = "".join(f".{ident(name)}" for name in path[1:])
        return syntax.expression(f"({syntax.expression_sql(made[columns.index(path[0].lower())])}){fields}")

    traced: Node = syntax.rewrite(time, rule)
    return None if foreign else traced


def pipeline_time(layers: Sequence[Layer], timing: Timing) -> str:
    """A query for each source row's greatest time, where a join or UNNEST gives the time."""
    layer = layers[timing.depth]
    time = syntax.expression(f"{windows.micros(syntax.expression_sql(timing.time))} AS {TIME}")
    query = copy.deepcopy(layer.select([syntax.column(POSITION), time]))
    if any(node.get("table_name") == FRESH for node in syntax.walk(query)):
        message = "After deduplication, a window's time must come from the stream's own columns."
        raise unsupported(message, "Deduplicate within the window: PARTITION BY key, window_start.")
    for select in [node for node in syntax.walk(query) if "select_list" in node]:
        if any(syntax.bare_name(item) == POSITION for item in select["select_list"]):
            select.pop("where_clause", None)
            for item in filter(can_try, select["select_list"]):
                tried = syntax.expression(f"TRY({syntax.expression_sql(item)})")
                syntax.replace(item, syntax.named(tried, syntax.output_name(item)))
    return f"SELECT {POSITION}, max({TIME}) AS {TIME} FROM ({syntax.query_sql(query)}) GROUP BY 1"


def can_try(tree: Node | list[Node]) -> bool:
    """Whether DuckDB lets TRY wrap it."""
    return not any(
        syntax.is_a(node, "SUBQUERY")
        or is_unnest(node)
        or ((name := syntax.function_name(node)) and (catalog.lookup(name) or catalog.Function()).is_volatile)
        for node in syntax.walk(tree)
    )


def failing_rows(select: Node) -> str | None:
    """A query for all the rows on which a lone SELECT fails, which spares searching for each."""
    where = select.get("where_clause") or syntax.expression("true")
    if select["from_table"].get("table_name") != SOURCE or not can_try([where, *select["select_list"]]):
        return None
    condition, values = syntax.expression_sql(where), commas(map(syntax.expression_sql, select["select_list"]))
    fails = (
        f"CASE WHEN TRY(row({condition})) IS NULL THEN true WHEN TRY({condition}) THEN TRY(row({values})) IS NULL END"
    )
    return f"SELECT {POSITION} FROM {syntax.table_sql(select['from_table'])} WHERE {fails}"


@dataclass(frozen=True)
class Gate:
    """Keep-first deduplication. The driver runs it, in source order, against the keys seen."""

    rows: str
    keys: tuple[tuple[str, str], ...]  # names and types

    def fresh_sql(self, counts: str) -> str:
        """Rows for which `counts` is false are about to be rejected, so they shadow no later row."""
        names = [name for name, _ in self.keys]
        return f"""SELECT * FROM (SELECT *, {counts} AS __counts FROM ({self.rows})) r
            WHERE NOT __counts OR NOT EXISTS (FROM {SEEN} s WHERE {same_keys("r", "s", names)})
            QUALIFY NOT __counts OR row_number() OVER (PARTITION BY __counts, {commas(names)} ORDER BY {POSITION}) = 1
            ORDER BY {POSITION}"""


def keep_first_keys(layer: Layer, above: Sequence[Layer]) -> list[Node] | None:
    """The keys, if all that the layer does across rows is to keep the first arrival of each."""
    modifiers, analytics = layer.node.get("modifiers", []), layer.analytics
    if layer.groups or len(modifiers) + len(analytics) != 1:
        return None
    if distinct := syntax.modifier(layer.node, "DISTINCT"):
        # A DISTINCT that nothing builds on is a GROUP BY, whose results come in key order.
        keeps_first = distinct.get("distinct_on_targets") or any(other.is_stateful for other in above)
        return layer.distinct_keys(distinct) if keeps_first else None
    if modifiers or analytics[0]["function_name"] != "row_number" or analytics[0].get("orders"):
        return None
    numbering = analytics[0]
    tests = [layer.node["qualify"]] if "qualify" in layer.node else _conjuncts(above[0].node) if above else []
    if not any(_is_one(test, numbering) for test in tests):
        return None
    return [layer.inline_aliases(key) for key in numbering.get("partitions", [])] or None


def _conjuncts(select: Node) -> list[Node]:
    where = select.get("where_clause", {})
    return list(where["children"]) if where.get("type") == "CONJUNCTION_AND" else [where]


def _is_one(test: Node, numbering: Node) -> bool:
    limit = {"COMPARE_EQUAL": 1, "COMPARE_LESSTHANOREQUALTO": 1, "COMPARE_LESSTHAN": 2}.get(test.get("type", ""))
    if not limit or syntax.integer(test["right"]) != limit:
        return False
    left = test["left"]
    return left is numbering or left.get("column_names", [""])[-1].lower() == numbering.get("alias", "?").lower()


def make_gate(layer: Layer, keys: list[Node], hidden: Sequence[str]) -> Gate:
    """Splits the layer: its rows go through the gate, and it reads those that pass."""
    if layer.analytics and any(map(is_unnest, layer.own())):
        raise unsupported(
            "One SELECT cannot both deduplicate and UNNEST.", "Deduplicate in a subquery, and unnest its result."
        )
    layer.name_items()
    layer.types([syntax.named(layer.inline_aliases(item), "") for item in layer.items])
    for numbering in layer.analytics:
        syntax.replace(numbering, syntax.named(syntax.expression("1::BIGINT"), numbering.get("alias", "")))
    items = [syntax.named(layer.inline_aliases(item), f"__i{i}") for i, item in enumerate(layer.items)]
    named_keys = [syntax.named(key, f"__g{i}") for i, key in enumerate(keys)]
    rows = syntax.query_sql(layer.select([*items, *named_keys, *map(syntax.column, hidden)]))
    types = [datatypes.storable(kind) for kind in layer.types(keys)]
    layer.con.execute(f"CREATE TEMP VIEW {FRESH} AS {rows}").fetchall()
    kept = [syntax.named(syntax.column(f"__i{i}"), syntax.output_name(item)) for i, item in enumerate(layer.items)]
    passed = syntax.select([*kept, *map(syntax.column, hidden)], syntax.table(FRESH))
    syntax.replace(layer.node, passed | {"gated_items": items})
    return Gate(rows, tuple((f"__g{i}", kind) for i, kind in enumerate(types)))
