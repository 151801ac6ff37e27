"""The SELECTs that the stream passes through, innermost first, and what their names mean."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import duckdb

from .. import syntax, windows
from ..duck.datatypes import Type
from ..duck.engine import Connection
from ..duck.quoting import ident, struct
from ..errors import UbikError, unsupported
from ..syntax import Node
from ..udaf import calls
from .names import PREFIX

BOUNDS = {"window_start": "start", "window_end": "end"}
Marks = dict[str, str]  # what some columns are, by lower-case name: a window's bound or a group key


class Layer:
    """One SELECT. `leaf` is the table in its FROM through which the stream enters."""

    def __init__(self, node: Node, leaf: Node, con: Connection) -> None:
        self.node = node
        self.leaf = leaf
        self.con = con
        leaf["alias"] = syntax.table_alias(leaf) or f"{PREFIX}rows"

    @property
    def items(self) -> list[Node]:
        items: list[Node] = self.node["select_list"]
        return items

    @property
    def after_grouping(self) -> list[Node | None]:
        return [*self.items, self.node.get("having"), self.node.get("qualify"), *self.node.get("modifiers", [])]

    def own(self) -> Iterator[Node]:
        return syntax.walk(self.after_grouping, subqueries=False)

    @property
    def groups(self) -> bool:
        grouped = self.node.get("group_sets") or self.node.get("aggregate_handling") == "FORCE_AGGREGATES"
        return bool(grouped or self.node.get("having") or any(map(calls.is_aggregate, self.own())))

    @property
    def analytics(self) -> list[Node]:
        return [node for node in self.own() if syntax.is_a(node, "WINDOW")]

    @property
    def is_stateful(self) -> bool:
        return self.groups or bool(self.analytics or self.node.get("modifiers"))

    @property
    def expands(self) -> bool:
        """Whether one row in can be several out."""
        return self.node["from_table"] is not self.leaf or any(map(is_unnest, self.own()))

    def select(self, items: Sequence[Node], *, where: bool = True) -> Node:
        """Other expressions over this layer's rows."""
        node = syntax.select(list(items), self.node["from_table"])
        if where and self.node.get("where_clause"):
            node["where_clause"] = self.inline_aliases(self.node["where_clause"])
        return node

    def types(self, items: Sequence[Node]) -> list[Type]:
        types = list(self.con.sql(syntax.query_sql(self.select(items, where=False))).types) if items else []
        if len(types) != len(items):
            raise unsupported(
                "UNNEST of a struct cannot be a key.", "Unnest it in a subquery, or write the struct's name and .*"
            )
        return types

    def _names(self, item: Node) -> list[str]:
        names = self.con.sql(syntax.query_sql(self.select([item], where=False))).columns
        return [name for name in names if not name.startswith(PREFIX)]

    @functools.cached_property
    def tables(self) -> dict[str, list[str]]:
        """The columns of each named table in FROM, by lower-case name."""
        leaves = _leaves(self.node["from_table"])
        return {alias.lower(): self._columns_of(leaf, alias) for leaf in leaves if (alias := syntax.table_alias(leaf))}

    def _columns_of(self, leaf: Node, alias: str) -> list[str]:
        try:
            return self._names(syntax.expression(f"{ident(alias)}.*"))
        except duckdb.BinderException:
            if not leaf.get("with_ordinality"):  # for those, DuckDB can find the alias ambiguous
                raise
            return list(self.con.sql(f"FROM {syntax.table_sql(leaf)}").columns)

    @property
    def stream_columns(self) -> list[str]:
        return self.tables[self.leaf["alias"].lower()]

    @functools.cached_property
    def inputs(self) -> list[str]:
        joined = self.node["from_table"] is not self.leaf
        return [name.lower() for name in (self._names(syntax.expression("*")) if joined else self.stream_columns)]

    def path(self, reference: Node) -> list[str]:
        """A column reference in lower case, less a table name that is not needed."""
        names = [name.lower() for name in reference["column_names"]]
        owners = [table for table, columns in self.tables.items() if names[1:2] and names[1] in map(str.lower, columns)]
        return names[1:] if owners == names[:1] else names

    def is_input(self, reference: Node) -> bool:
        root, *rest = self.path(reference)
        return root in self.inputs or (bool(rest) and root in self.tables)

    def stream_path(self, reference: Node) -> list[str] | None:
        """The path of a reference to one of the stream's columns, without a table name."""
        names, columns = list(reference["column_names"]), [name.lower() for name in self.stream_columns]
        if len(names) > 1 and names[0].lower() == self.leaf["alias"].lower() and names[1].lower() in columns:
            return names[1:]
        return names if names[0].lower() in columns else None

    def mark(self, node: Node, marks: Marks) -> str | None:
        path = self.stream_path(node) if syntax.is_a(node, "COLUMN_REF") else None
        return marks.get(path[0].lower()) if path and len(path) == 1 else None

    def carried(self, marks: Marks) -> Marks:
        """The marks of this layer's output, from those of its input."""
        found = ((item, self.mark(self.inline_aliases(item), marks)) for item in self.items)
        return {syntax.output_name(item).lower(): mark for item, mark in found if mark}

    def renamed(self, marks: Marks) -> Marks:
        """The marks of this layer's input, from those of the output of the layer below."""
        below = self.leaf.get("subquery", {}).get("node", {}).get("select_list", [])
        names = dict(
            zip(
                (syntax.output_name(item).lower() for item in below),
                self.leaf.get("column_name_alias", []),
                strict=False,
            )
        )
        return {names.get(name, name).lower(): mark for name, mark in marks.items()}

    def fingerprint(self, node: Node) -> str:
        def plain(part: Node) -> Node | None:
            return syntax.column(*self.path(part)) if syntax.is_a(part, "COLUMN_REF") else None

        return syntax.fingerprint(syntax.rewrite(node, plain))

    def aliased(self, node: Node) -> Node | None:
        """The selected expression that a bare name stands for, unless it names a column."""
        name = syntax.bare_name(node)
        if not name or name in self.inputs:
            return None
        item = next((item for item in self.items if item.get("alias", "").lower() == name), None)
        # In sum(n) AS n, the first n can only be a column, if one that no row has had yet.
        return None if name not in BOUNDS and name in syntax.free_names(item) else item

    def inline_aliases(self, tree: Node, inside: frozenset[str] = frozenset()) -> Node:
        def rule(node: Node) -> Node | None:
            item, name = self.aliased(node), syntax.bare_name(node)
            return self.inline_aliases(item, inside | {name}) if item and name not in inside else None

        return dict(syntax.rewrite(tree, rule))

    def resolve(self, key: Node) -> Node:
        """A key of GROUP BY or ORDER BY, which may be an ordinal or an alias."""
        ordinal = syntax.integer(key)
        if ordinal is not None and not 1 <= ordinal <= len(self.items):
            message = f"There is no column number {ordinal}: the query selects {len(self.items)}."
            raise UbikError("BIND_ERROR", message, "Columns are counted from 1.")
        return syntax.named(self.inline_aliases(key if ordinal is None else self.items[ordinal - 1]), "")

    def distinct_keys(self, distinct: Node) -> list[Node]:
        """In DISTINCT ON, unlike in GROUP BY, an alias wins over a column of its name."""
        targets = distinct.get("distinct_on_targets", [])
        numbers = {item["alias"].lower(): n for n, item in enumerate(self.items, 1) if item.get("alias")}
        found = [numbers.get(syntax.bare_name(key), key) for key in targets] or range(1, len(self.items) + 1)
        return [self.resolve(syntax.expression(str(key)) if isinstance(key, int) else key) for key in found]

    def group_keys(self) -> tuple[list[Node], list[list[int]]]:
        """The expressions of GROUP BY, and its grouping sets."""
        if self.node.get("aggregate_handling") != "FORCE_AGGREGATES":
            keys = [self.resolve(key) for key in self.node.get("group_expressions", [])]
            return keys, self.node.get("group_sets") or [[]]
        keys = []
        for item in map(self.inline_aliases, self.items):
            parts = list(syntax.walk(item, subqueries=False))
            computed = any(calls.is_aggregate(part) or syntax.is_a(part, "WINDOW") for part in parts)
            if not computed and any(syntax.is_a(part, "COLUMN_REF") for part in parts):
                keys.append(syntax.named(item, ""))
        return keys, [list(range(len(keys)))]

    def name_items(self) -> None:
        """Fixes the output's names, so that the expressions can be rewritten."""
        named = {item["alias"].lower() for item in self.items if item.get("alias")}
        for item in self.items:
            path = self.stream_path(item) if syntax.is_a(item, "COLUMN_REF") else None
            if not item.get("alias") and path and len(path) == 1:
                item["alias"] = next(name for name in self.stream_columns if name.lower() == path[0].lower())
            elif syntax.bare_name(item) not in named:
                item["alias"] = syntax.output_name(item)

    def expand_stars(self) -> None:
        """Spells out * and COLUMNS(...), which would otherwise take in our own columns too."""
        self.node["select_list"] = [column for item in self.items for column in self._expanded(item)]
        whole_row = syntax.expression(struct((name, ident(name)) for name in self.stream_columns or ["_"]))
        for node in self.own():
            if syntax.is_a(node, "POSITIONAL_REFERENCE"):
                raise unsupported("A column cannot be given as #n on a stream.", "Use its name.")
        for item in self.items:
            for node in syntax.walk(item, subqueries=False):
                if (
                    syntax.bare_name(node) == self.leaf["alias"].lower()
                    and not self.is_input(node)
                    and not self.aliased(node)
                ):
                    item["alias"] = syntax.output_name(item)
                    syntax.replace(node, syntax.named(whole_row, node.get("alias", "")))

    def _expanded(self, item: Node) -> list[Node]:
        stars = stars_in(item)
        if not stars:
            return [item]
        if stars[0] is item:
            return self._star_columns(item)
        if not stars[0].get("columns") or any(node.get("type") == "OPERATOR_UNPACK" for node in syntax.walk(item)):
            raise unsupported(f"{syntax.expression_sql(item)} cannot be expanded on a stream.", "List the columns.")
        return [
            syntax.named(
                syntax.rewrite(item, lambda node, column=column: column if node in stars else None),  # type: ignore[misc]
                (item.get("alias") or "\\0").replace("\\0", syntax.output_name(column)),
            )
            for column in self._star_columns(stars[0])
        ]

    def _star_columns(self, star: Node) -> list[Node]:
        detail = star["expr"] if syntax.is_a(star.get("expr", {}), "STAR") else star
        replaced = {entry["key"].lower(): entry["value"] for entry in detail.get("replace_list", [])}
        shown = self._names(star)
        plain = copy.deepcopy(syntax.named(star, ""))
        for node in syntax.walk(plain):
            node.pop("rename_list", None)
        names = self._names(plain)
        columns = []
        for number, (name, alias) in enumerate(zip(names, shown, strict=True)):
            owners = [table for table, known in self.tables.items() if name.lower() in map(str.lower, known)]
            earlier = sum(other.lower() == name.lower() for other in names[:number])
            ambiguous = self.inputs.count(name.lower()) > 1
            owner = detail.get("relation_name") or (owners[earlier] if ambiguous else None)
            column = replaced.get(name.lower()) or syntax.column(*filter(None, [owner]), name)
            columns.append(syntax.named(column, alias))
        return columns


def stars_in(item: Node) -> list[Node]:
    """The stars of a selected expression, less the one in countIf(*, c)."""
    parts = list(syntax.walk(item, subqueries=False))
    counted = [argument for part in parts if calls.chain_of(part) for argument in syntax.arguments(part)]
    return [part for part in parts if syntax.is_a(part, "STAR") and (part.get("columns") or part not in counted)]


def is_unnest(node: Node) -> bool:
    return syntax.function_name(node) in ("unnest", "unlist", "generate_subscripts", "regexp_split_to_table")


def _leaves(source: Node) -> list[Node]:
    if source["type"] != "JOIN":
        return [source]
    return _leaves(source["left"]) + _leaves(source["right"]) * (source.get("join_type") not in ("SEMI", "ANTI"))


def _holds(tree: Node, source: Node) -> bool:
    return any(node is source for node in syntax.walk(tree))


def spine(query: Node, source: Node, con: Connection) -> list[Layer]:
    if query.get("type") != "SELECT_NODE":
        raise unsupported("UNION, INTERSECT and EXCEPT cannot take a stream.", "Use a join with tables, or FILTER.")
    leaf = query["from_table"]
    if not _holds(leaf, source):
        message = "The stream is read inside an expression, which would need all of it for every row."
        raise unsupported(message, "Put the stream in FROM, and test the other table with IN, EXISTS or a join.")
    while leaf["type"] == "JOIN":
        leaf = _stream_side(leaf, source)
    if query.get("sample") or leaf.get("sample"):
        raise unsupported("A sample of a stream would differ on replay.", "Filter instead: WHERE id % 10 = 0.")
    if leaf is not source and leaf["type"] != "SUBQUERY":
        hint = "For PIVOT write sum(x) FILTER (WHERE ...); for a list of rows, UNNEST."
        raise unsupported(f"{leaf['type']} cannot take a stream.", hint)
    below = [] if leaf is source else spine(leaf["subquery"]["node"], source, con)
    return [*below, Layer(query, leaf, con)]


def _stream_side(join: Node, source: Node) -> Node:
    """Only a join in which each result row comes of one stream row can run batch by batch."""
    side = "left" if _holds(join["left"], source) else "right"
    kind, form = join.get("join_type", "INNER"), join.get("ref_type", "REGULAR")
    allowed = ("INNER", "LEFT", "SEMI", "ANTI") if side == "left" else ("INNER", "RIGHT") * (form != "ASOF")
    if kind not in allowed or form == "POSITIONAL" or not _holds(join[side], source):
        name = form if form in ("ASOF", "POSITIONAL") else kind
        raise unsupported(
            f"With the stream on the {side}, a {name} JOIN depends on rows that have not come yet.",
            "Put the stream on the left of an inner, LEFT, SEMI, ANTI or ASOF join.",
        )
    node: Node = join[side]
    return node


def window_call(layer: Layer, candidates: Sequence[Node]) -> Node | None:
    """The one window among a layer's keys."""
    found = {layer.fingerprint(node): node for node in candidates if windows.is_call(node)}
    if len(found) > 1:
        raise unsupported("A SELECT can have only one window.", "For a coarser one, group its result again.")
    return next(iter(found.values()), None)


def read_window(layer: Layer, call: Node) -> windows.Window:
    if not syntax.arguments(call):
        raise UbikError("BIND_ERROR", "A window takes a time and a length.", "Write TUMBLE(ts, INTERVAL 1 MINUTE).")
    return windows.from_call(call, layer.types(syntax.arguments(call)[:1])[0])


def misplaced_window(call: Node) -> UbikError:
    name = syntax.function_name(call).upper()
    message = f"{name} must be a key of GROUP BY, and written the same wherever the SELECT repeats it."
    return UbikError("BIND_ERROR", message, f"To label rows with their window, write FROM {name}(table, ts, ...).")


def refuse_collations(expressions: Any) -> None:
    """A stored key or state would lose its collation. One that only decides a comparison is harmless."""

    def rule(node: Node) -> Node | None:
        if syntax.is_a(node, "COLLATE"):
            raise unsupported("COLLATE cannot apply to a key or an aggregate.", "Use lower() or strip_accents().")
        return node if syntax.is_a(node, "COMPARISON") else None

    syntax.rewrite(expressions, rule)
