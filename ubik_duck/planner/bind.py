"""Resolves a block's names, once, by DuckDB's rules.

Afterwards every selected expression has its name, every column its table, and no star, alias or ordinal is left,
so that later steps can compare and move expressions freely. FROM stays as it was written.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import duckdb
from sqlglot import exp

from ..duck.datatypes import Type
from ..duck.quoting import fold, ident
from ..errors import UbikError, unsupported
from ..operators.base import Operator
from . import blocks, calls, tree, windows
from .describe import Describer
from .scope import Scope, beside, bound_column, is_bound, over_from
from .tree import Node

_MAX_NODES = 200_000
# Bare words that call a function. Left bare, each would be taken for the alias that names its own column.
_KEYWORD_CALLS = {
    "current_time": "get_current_time",
    "current_timestamp": "get_current_timestamp",
    "localtime": "current_localtime",
    "localtimestamp": "current_localtimestamp",
    "user": "current_user",
} | {
    name: name
    for name in ("current_date", "current_catalog", "current_schema", "current_role", "current_user", "session_user")
}


@dataclass(frozen=True)
class Block:
    """A bound SELECT over an operator."""

    select: exp.Select
    input: Operator
    table: str  # what the SELECT calls its input
    columns: tuple[str, ...]  # and what it calls the input's columns
    describer: Describer

    @property
    def items(self) -> list[Node]:
        return list(self.select.expressions)

    def own(self) -> Iterator[Node]:
        """The nodes of the clauses that follow grouping, less those in subqueries."""
        return tree.local(*tree.after_grouping(self.select))

    @property
    def groups(self) -> bool:
        if self.select.args.get("group") or self.select.args.get("having"):
            return True
        clauses = tree.after_grouping(self.select)
        return any(is_own_aggregate(call) for clause in clauses for call in clause.find_all(tree.Call))

    @property
    def analytics(self) -> list[exp.Window]:
        return [node for node in self.own() if isinstance(node, exp.Window)]

    @property
    def distinct_keys(self) -> list[Node] | None:
        if (distinct := self.select.args.get("distinct")) is None:
            return None
        return list(on.expressions) if (on := distinct.args.get("on")) else [item.this for item in self.items]

    @property
    def is_distinct_on(self) -> bool:
        return self.distinct_keys is not None and bool(self.select.args["distinct"].args.get("on"))

    @property
    def is_cut(self) -> bool:
        return bool(self.select.args.get("limit") or self.select.args.get("offset"))

    @property
    def is_sorted_or_cut(self) -> bool:
        return self.is_cut or bool(self.select.args.get("order"))

    @property
    def is_row_wise(self) -> bool:
        return not (self.groups or self.analytics or self.distinct_keys is not None or self.is_sorted_or_cut)

    @property
    def fans_out(self) -> bool:
        """Whether one row in can be several out."""
        return bool(self.select.args.get("joins")) or any(map(tree.is_unnest, self.own()))

    def over_rows(self, items: Sequence[Node]) -> exp.Select:
        """Other expressions over the rows that pass the WHERE."""
        select = over_from(self.select, list(items))
        if where := self.select.args.get("where"):
            select.set("where", where.copy())
        return select

    def types(self, expressions: Sequence[Node]) -> list[Type]:
        columns = self.describer.columns(over_from(self.select, list(expressions))) if expressions else []
        if len(columns) != len(expressions):
            hint = "Unnest it in a subquery, or write the struct's name and .*"
            raise unsupported("UNNEST of a struct cannot be a key.", hint)
        return [kind for _, kind in columns]

    def label(self, node: Node) -> str:
        """Return an expression for people, with each column that the planner has named written out."""
        labels = self.input.shape.labels

        def rule(part: Node) -> Node | None:
            return tree.scalar(labels[part.name]) if is_bound(part) and part.name in labels else None

        is_column = is_bound(node) and node.name not in labels
        return node.name if is_column else self.readable(tree.rewrite(node, rule))

    def input_number(self, node: Node) -> int | None:
        """Which of the input's columns it is, if it is one."""
        is_input = is_bound(node) and node.text("table") == self.table and node.name in self.columns
        return self.columns.index(node.name) if is_input else None

    def role(self, node: Node) -> str | None:
        number, shape = self.input_number(node), self.input.shape
        return None if number is None else shape.roles.get(list(shape.columns)[number])

    def readable(self, node: Node) -> str:
        return tree.readable(node, self.table)


def is_own_aggregate(node: Node) -> bool:
    """Whether it aggregates the block's rows, even if it stands in a subquery."""
    return bool(node.meta_get("is_own"))


@dataclass(frozen=True)
class Time:
    """An expression over a block's rows."""

    block: Block
    expression: Node


def bind(select: exp.Select, source: Operator, describer: Describer) -> Block:
    select = select.copy()
    leaf = blocks.input_of(select)
    leaf.set("this", tree.identifier(source.name))
    require_columns(leaf, source)
    scope = bind_in_place(select, describer)
    return Block(select, source, leaf.alias, tuple(name for name, _ in scope.tables[leaf.alias].values()), describer)


def require_columns(table: Node, source: Operator) -> None:
    if len(table.alias_column_names) > len(source.shape.columns):
        message = (
            f"{table.alias} has {len(source.shape.columns)} columns, and {len(table.alias_column_names)} are named."
        )
        raise UbikError("BIND_ERROR", message, "Name no more columns than there are.")


def bind_in_place(select: exp.Select, describer: Describer) -> Scope:
    scope = Scope(select, describer)
    _Binder(select, scope, describer).bind()
    return scope


class Names:
    """Those that a FROM offers to a condition, or to a table that is joined to it."""

    def __init__(self, select: exp.Select, describer: Describer) -> None:
        self.scope = Scope(select, describer)
        self.bound = _Binder(select, self.scope, describer).bound


class _Binder:
    def __init__(self, select: exp.Select, scope: Scope, describer: Describer) -> None:
        self._select, self._scope, self._describer = select, scope, describer
        written = tree.local(*tree.after_grouping(select), select.args.get("group"))
        self._has_window = any(map(windows.is_call, written))
        self._written = [pair for item in select.expressions for pair in self._expanded(item)]
        self._aliases = {fold(name): number for number, (_, name) in enumerate(self._written)}
        self._items: dict[int, Node | None] = {}  # None while it is being bound
        self._size = 0

    def bind(self) -> None:
        select = self._select
        items = [tree.named(self._item(number), name) for number, (_, name) in enumerate(self._written)]
        if where := select.args.get("where"):
            conditions = [self.bound(each, sees_bounds=False) for each, _ in self._expanded(where.this)]
            where.set("this", tree.all_of(conditions))
        if labels := select.args.get("labels"):
            select.set("labels", self.bound(labels))
        for clause in filter(None, map(select.args.get, ("having", "qualify"))):
            clause.set("this", self.bound(clause.this))
        if group := select.args.get("group"):
            group.set("expressions", [self._key(key, prefers_alias=False) for key in group.expressions])
        if (distinct := select.args.get("distinct")) and (on := distinct.args.get("on")):
            on.set("expressions", [self._key(key) for written in on.expressions for key, _ in self._expanded(written)])
        tree.set_orders(select, [term for written in tree.orders(select) for term in self._sort_terms(written)])
        select.set("expressions", items)
        if group and group.args.get("all") and not any(map(_varies, tree.local(*items))):
            select.set("group", None)

    def _expanded(self, item: Node) -> list[tuple[Node, str]]:
        """The expressions that it stands for, and their names."""
        node = item.unalias()
        stars = list(filter(tree.is_expanding_star, tree.local(node)))
        if not stars:
            return [(node, item.alias or self._name(node))]
        if stars[0] is node:
            return self._scope.expand(node, item.alias)
        if not stars[0].meta["details"].is_columns or any(tree.kind(part) == "OPERATOR_UNPACK" for part in node.walk()):
            raise unsupported(f"{tree.sql(node)} cannot be expanded on a stream.", "List the columns.")
        return [
            (tree.rewrite(node, lambda part, column=column: column.copy() if part == stars[0] else None), name)  # type: ignore[misc]
            for column, name in self._scope.expand(stars[0], item.alias)
        ]

    def _name(self, node: Node) -> str:
        if tree.kind(node) == "POSITIONAL_REFERENCE":
            return self._positional(node).name
        if not (path := tree.path(node)):
            return str(node.meta_get("name", ""))
        found = self._scope.resolve(path)
        return found.name if isinstance(found, exp.Column) else path[-1]

    def _item(self, number: int) -> Node:
        if number not in self._items:
            self._items[number] = None
            self._items[number] = self.bound(self._written[number][0])
        item = self._items[number]
        assert item is not None
        self._size += sum(1 for _ in item.walk())
        if self._size > _MAX_NODES:
            message = f"With its aliases written out, a SELECT has more than {_MAX_NODES:,} terms."
            raise UbikError("LIMIT_EXCEEDED", message, "Move some of the chain of aliases into subqueries.")
        return item.copy()

    def _aliased(self, name: str) -> Node | None:
        """In `sum(n) AS n`, the first n can only be a column."""
        number = self._aliases.get(fold(name))
        is_being_bound = number in self._items and self._items[number] is None
        if number is None or is_being_bound:
            return None
        item = self._item(number)
        item.meta["alias"] = fold(name)
        return item

    def _key(self, key: Node, *, prefers_alias: bool = True) -> Node:
        """A key of GROUP BY, DISTINCT ON or ORDER BY. Only in the first does a column win over an alias."""
        ordinal = key.meta_get("index") if prefers_alias and tree.integer(key) is None else tree.integer(key)
        if ordinal is not None and not 1 <= ordinal <= len(self._written):
            message = f"There is no column number {ordinal}: the query selects {len(self._written)}."
            raise UbikError("BIND_ERROR", message, "Columns are counted from 1.")
        if ordinal is not None:
            return self._item(ordinal - 1)
        if prefers_alias and tree.kind(key) == "COLLATE":
            collated = key.copy()
            collated.set("expressions", [self._key(key.expressions[0])])
            return collated
        aliased = self._aliased(key.name) if prefers_alias and tree.bare_name(key) and not is_bound(key) else None
        return self.bound(key) if aliased is None else aliased

    def _sort_terms(self, term: Node) -> list[Node]:
        details = term.this.meta_get("details")
        if details and details.is_all and not (details.table or details.excluded or details.replaced):
            keys = [self._item(number) for number in range(len(self._written))]
        else:
            keys = [self._key(key) for key, _ in self._expanded(term.this)]
        return [exp.Ordered(**term.args | {"this": key}) for key in keys]

    def bound(self, expression: Node, *, sees_bounds: bool = True) -> Node:
        def rule(node: Node) -> Node | None:
            if isinstance(node, exp.Query):
                return self._correlated(node)
            if calls.is_aggregate(node):
                node.meta["is_own"] = True
            if tree.kind(node) == "POSITIONAL_REFERENCE":
                return self._positional(node)
            if not tree.is_reference(node) or is_bound(node):
                return None
            found = self._reference(node, sees_bounds)
            if found is None:
                self._describer.columns(over_from(self._select, [node]))  # DuckDB says what is wrong, if anything is
            return node.copy() if found is None else found

        return tree.rewrite(expression, rule)

    def _positional(self, node: Node) -> exp.Column:
        columns = [(table, name) for table, named in self._scope.tables.items() for name, _ in named.values()]
        if node.meta["index"] > len(columns):
            raise UbikError("BIND_ERROR", f"There is no column #{node.meta['index']}.", "Use its name.")
        return bound_column(*columns[node.meta["index"] - 1])

    def _reference(self, node: Node, sees_bounds: bool) -> Node | None:
        """A window's bound, else a column, else an alias, else a whole row, else a keyword."""
        path, name = tree.path(node), tree.bare_name(node)
        column = self._scope.resolve(path)
        if name in windows.BOUNDS and self._has_window and sees_bounds and (column is None or not _is_per_row(node)):
            return windows.bound(name)
        if column is not None:
            column.meta["is_bare"] = bool(name)
            return column
        if self._scope.is_ambiguous(path[0]):
            return None
        alias = name or (path[1] if len(path) == 2 and fold(path[0]) == "alias" else "")
        if (aliased := self._aliased(alias)) is not None:
            return aliased
        if row := self._scope.tables.get(name):
            members = ", ".join(f"{ident(each)} := {tree.hole(i)}" for i, (each, _) in enumerate(row.values()))
            return tree.scalar(f"struct_pack({members})", *(bound_column(name, each) for each, _ in row.values()))
        return tree.scalar(f"{ident(_KEYWORD_CALLS[name])}()") if name in _KEYWORD_CALLS else None

    def _correlated(self, subquery: Node) -> Node:
        """Binds only the names in it that refer to this block. An aggregate of nothing else is the block's own."""
        subquery = subquery.copy()
        for node in [node for node in subquery.walk() if tree.is_reference(node) and not is_bound(node)]:
            outer = self._reference(node, sees_bounds=True)
            if outer is not None and not self._is_inner(node):
                outer.meta["is_correlated"] = True
                node.replace(outer)
        for call in filter(calls.is_aggregate, subquery.walk()):
            columns = list(call.find_all(exp.Column))
            call.meta["is_own"] = bool(columns) and all(map(is_bound, columns)) and not call.find(exp.Query)
        return subquery

    def _is_inner(self, reference: Node) -> bool:
        """Whether a subquery around it has a table, an alias or a column of that name."""
        path, selects = [fold(name) for name in tree.path(reference)], _enclosing(reference)
        for number, select in enumerate(selects):
            tables = {fold(tree.table_name(leaf)) for leaf in blocks.leaves(select)}
            aliases = {fold(item.alias) for item in select.expressions if not _holds(item, reference)}
            if path[0] in tables | aliases:
                return True
            if not select.args.get("from_") or _holds(select.args["from_"], reference):
                continue
            offered = over_from(select, [tree.scalar("*")])
            for outer in (*selects[number + 1 :], self._select):
                if outer.ctes or not _holds(outer.args.get("from_"), reference):
                    offered = beside(outer, offered)
            with contextlib.suppress(duckdb.Error):  # a name that stays as it is written is left for DuckDB to judge
                if path[0] not in {fold(name) for name, _ in self._describer.columns(offered)}:
                    continue
            return True
        return not selects


def _enclosing(node: Node) -> list[exp.Select]:
    select = node.parent_select
    return [] if select is None else [select, *_enclosing(select)]


def _holds(clause: Node | None, node: Node) -> bool:
    return node is clause or (node.parent is not None and _holds(clause, node.parent))


def _is_per_row(node: Node) -> bool:
    """Whether it is inside an aggregate or a window's call, where a bound's name means the input's column."""
    parent = node.parent
    return parent is not None and (calls.is_aggregate(parent) or windows.is_call(parent) or _is_per_row(parent))


def _varies(node: Node) -> bool:
    """GROUP BY ALL over nothing of this kind is no GROUP BY."""
    return isinstance(node, exp.Column | exp.Query) or tree.is_unnest(node) or windows.is_call(node)
