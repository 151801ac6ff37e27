"""The layers after the aggregate, which DuckDB runs over finished groups.

They run on some groups at a time if that gives the same rows as running on all. Otherwise they wait
for the end of the source.
"""

from __future__ import annotations

from dataclasses import dataclass

from .. import syntax, windows
from ..api.query import lower_aggregates
from ..duck.quoting import commas, ident
from ..errors import unsupported
from ..syntax import Node
from ..udaf import calls
from . import before
from .layers import BOUNDS, Layer, Marks, misplaced_window, read_window, window_call
from .names import NUMBER, ORDER

_BY_ROW = ("row_number", "ntile", "lag", "lead")


@dataclass
class After:
    window: windows.Window | None  # the one that results now belong to
    marks: Marks
    coarser: tuple[windows.Window, ...] = ()  # each is released only when it is complete
    compares: str = ""  # a clause that looks at several groups at once
    waits: str = ""  # a clause that needs the whole result
    limit: tuple[int | None, int] = (None, 0)  # and offset, left for the driver to count

    def add(self, layer: Layer, is_top: bool) -> None:
        """Rewrites one layer in place. Its input has ORDER, and unless it is the top so does its output."""
        if "table_window" in layer.node:
            before.open_table_window(layer, 0)
            layer.items.pop()
            self.marks = {name: mark for name, mark in self.marks.items() if name not in BOUNDS}
        layer.name_items()
        arrival = order = syntax.column(ORDER)
        renamed: Marks = {}
        if layer.groups:
            order, renamed = self._grouped(layer)
        for node in layer.own():
            if windows.is_call(node):
                raise misplaced_window(node)
        for node in layer.analytics:
            self._within(layer, node.get("partitions", []), "QUALIFY" if "qualify" in layer.node else "OVER")
            by_row = node["function_name"] in _BY_ROW or "ROWS" in node.get("start", "") + node.get("end", "")
            if by_row and "RANGE" not in node.get("start", "").replace("CURRENT_ROW_RANGE", ""):
                node["orders"] = [*node.get("orders", []), syntax.ascending(order)]
        if distinct := syntax.modifier(layer.node, "DISTINCT"):
            keys = layer.distinct_keys(distinct)
            self._within(layer, keys, "DISTINCT")
            if not distinct.get("distinct_on_targets"):
                order = self._sort_key(layer, keys)
        self._sort_and_limit(layer, order, is_top)
        self.marks = layer.carried(self.marks) | renamed
        lower_aggregates(layer.node, [arrival])
        if not is_top:
            self._pass_order(layer, order)

    def _identifies(self, layer: Layer, key: Node) -> bool:
        bounds = self.window.identified_by if self.window else ()
        return layer.mark(layer.inline_aliases(key), self.marks) in bounds or bool(key.get("new_bound"))

    def _within(self, layer: Layer, keys: list[Node], clause: str) -> None:
        self.compares = self.compares or clause
        if not any(self._identifies(layer, key) for key in keys):
            self.waits = self.waits or clause

    def _sort_key(self, layer: Layer, keys: list[Node]) -> Node:
        in_order = sorted(keys, key=lambda key: not self._identifies(layer, key))
        return syntax.expression(f"row({commas(map(syntax.expression_sql, in_order)) or 0})")

    def _grouped(self, layer: Layer) -> tuple[Node, Marks]:
        keys, sets = layer.group_keys()
        call = layer.node.pop("folded_window", None) or window_call(layer, keys)
        renamed: Marks = {}
        if call:
            keys, sets, renamed = self._windowed(layer, call, keys, sets)
        for members in sets:
            self._within(layer, [keys[i] for i in members], "a second GROUP BY")
        layer.node |= {
            "group_expressions": keys,
            "group_sets": sets if keys else [],
            "aggregate_handling": "STANDARD_HANDLING",
        }
        return self._sort_key(layer, keys), renamed

    def _windowed(
        self, layer: Layer, call: Node, keys: list[Node], sets: list[list[int]]
    ) -> tuple[list[Node], list[list[int]], Marks]:
        """A window over results, as plain GROUP BY keys."""
        window, time = read_window(layer, call), syntax.arguments(call)[0]
        if window.is_session:
            raise unsupported("SESSION must be the first aggregation of a query.", "Run it as a second stream.")
        micros = windows.micros(syntax.expression_sql(time))
        number = window.last(micros)
        if window.kind != "TUMBLE":
            numbers = f"unnest(range({window.first(micros)}, {number} + 1)) AS __ubik_windows({NUMBER})"
            layer.node["from_table"] = syntax.table(f"t, {numbers}") | {"left": layer.node["from_table"]}
            number = NUMBER
        follows = window.kind == "TUMBLE" and layer.mark(time, self.marks) == "start" and self.window
        if follows and self.window and "start" in self.window.identified_by:
            self.coarser += (window,)
        else:
            self.waits = self.waits or f"{window.kind} over results, other than TUMBLE(window_start, ...),"
        bounds = {
            name: syntax.expression(window.timestamp(bound(number))) | {"new_bound": name}
            for name, bound in (("start", window.start), ("end", window.end))
        }
        written = layer.fingerprint(call)

        def rule(node: Node) -> Node | None:
            if calls.is_aggregate(node):
                return node
            is_call = windows.is_call(node) and layer.fingerprint(node) == written
            return bounds.get("start" if is_call else BOUNDS.get(syntax.bare_name(node), ""))

        for clause in ("select_list", "having", "qualify", "modifiers"):
            if clause in layer.node:
                layer.node[clause] = syntax.rewrite(layer.node[clause], rule)
        self.window, self.marks = window, {}
        renamed = {item["alias"].lower(): item["new_bound"] for item in layer.items if "new_bound" in item}
        extra = [len(keys), len(keys) + 1]
        return (
            [*syntax.rewrite(keys, rule), bounds["end"], bounds["start"]],
            [members + extra for members in sets],
            renamed,
        )

    def _sort_and_limit(self, layer: Layer, order: Node, is_top: bool) -> None:
        modifiers = layer.node.setdefault("modifiers", [])
        sort = syntax.modifier(layer.node, "ORDER")
        if sort:
            first = sort["orders"][0]
            key = first["expression"]
            selected = next(
                (item for item in layer.items if item.get("alias", "").lower() == syntax.bare_name(key) != ""), None
            )
            leading = layer.items[0] if syntax.is_a(key, "STAR") else selected or layer.resolve(key)
            self._within(layer, [leading] * (first["type"] != "DESCENDING"), "ORDER BY")
            if not syntax.is_a(key, "STAR"):
                sort["orders"].append(syntax.ascending(order))
        elif is_top or modifiers:
            after_distinct = int(bool(syntax.modifier(layer.node, "DISTINCT")))
            modifiers.insert(after_distinct, {"type": "ORDER_MODIFIER", "orders": [syntax.ascending(order)]})
        for cut in [modifier for modifier in modifiers if modifier["type"].startswith("LIMIT")]:
            counted = counted_limit(cut) if is_top and self.window and not self.waits else None
            if counted:
                self.limit = counted
                modifiers.remove(cut)
            else:
                self.compares, self.waits = self.compares or "LIMIT", self.waits or "LIMIT"

    def _pass_order(self, layer: Layer, order: Node) -> None:
        if not syntax.modifier(layer.node, "ORDER"):
            layer.items.append(syntax.named(order, ORDER))
            return
        names = [ident(name) for name in layer.con.sql(f"FROM ({syntax.query_sql(layer.node)})").columns]
        numbered = syntax.parse(f"SELECT {commas(names)}, row_number() OVER () AS {ORDER}")
        syntax.replace(layer.node, numbered | {"from_table": syntax.subquery(dict(layer.node))})


def counted_limit(cut: Node) -> tuple[int | None, int] | None:
    """A LIMIT and OFFSET of plain numbers."""
    given = [calls.constant(cut[part]) if part in cut else (None,) for part in ("limit", "offset")]
    if cut["type"] != "LIMIT_MODIFIER" or "PERCENT" in cut.get("limit_type", "") or not (given[0] and given[1]):
        return None
    limit, offset = given[0][0], given[1][0] or 0
    plain = all(number is None or (isinstance(number, int) and number >= 0) for number in (limit, offset))
    return (limit, offset) if plain else None
