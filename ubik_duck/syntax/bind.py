"""Resolves a SELECT's names, once, by DuckDB's rules.

Afterwards every selected expression has its name, every column its table, and no star, alias or ordinal is left,
so that later steps can compare and move expressions freely. FROM stays as it was written.
"""

from __future__ import annotations

import contextlib

import duckdb
from sqlglot import exp

from ..duck import datatypes
from ..duck.quoting import fold, ident
from ..errors import NoRule, UbikError
from . import calls, relations, tree, windows
from .describe import Describer
from .scope import Scope, beside, bound_column, is_bound, over_from
from .tree import Expr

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


def is_own_aggregate(node: Expr) -> bool:
    """Return whether a call aggregates the bound SELECT's rows, even if it stands in a subquery."""
    return bool(node.meta_get("is_own"))


def bind_in_place(select: exp.Select, describer: Describer) -> None:
    _Binder(select, Scope(select, describer), describer).bind()


class Names:
    """The names that a FROM offers to a condition, or to a table that is joined to it."""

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
        self._items: dict[int, Expr | None] = {}  # None while it is being bound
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

    def _expanded(self, item: Expr) -> list[tuple[Expr, str]]:
        """Return the expressions that a selected item stands for, and their names."""
        node = item.unalias()
        stars = list(filter(tree.is_expanding_star, tree.local(node)))
        if not stars:
            return [(node, item.alias or self._name(node))]
        if stars[0] is node:
            return self._scope.expand(node, item.alias)
        if not stars[0].meta["details"].is_columns or any(tree.kind(part) == "OPERATOR_UNPACK" for part in node.walk()):
            raise NoRule(f"{tree.sql(node)} is expanded by DuckDB alone.", "List the columns.")
        return [
            (tree.rewrite(node, lambda part, column=column: column.copy() if part == stars[0] else None), name)  # type: ignore[misc]
            for column, name in self._scope.expand(stars[0], item.alias)
        ]

    def _name(self, node: Expr) -> str:
        if tree.kind(node) == "POSITIONAL_REFERENCE":
            return self._positional(node).name
        if not (path := tree.path(node)):
            return str(node.meta_get("name", ""))
        found = self._scope.resolve(path)
        return found.name if isinstance(found, exp.Column) else path[-1]

    def _item(self, number: int) -> Expr:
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

    def _aliased(self, name: str) -> Expr | None:
        """Return the expression that an alias stands for. In `sum(n) AS n`, the first n can only be a column."""
        number = self._aliases.get(fold(name))
        is_being_bound = number in self._items and self._items[number] is None
        if number is None or is_being_bound:
            return None
        item = self._item(number)
        item.meta["alias"] = fold(name)
        return item

    def _key(self, key: Expr, *, prefers_alias: bool = True) -> Expr:
        """Bind a key of GROUP BY, DISTINCT ON or ORDER BY. Only in the first does a column win over an alias."""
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

    def _sort_terms(self, term: Expr) -> list[Expr]:
        details = term.this.meta_get("details")
        if details and details.is_all and not (details.table or details.excluded or details.replaced):
            keys = [self._item(number) for number in range(len(self._written))]
        else:
            keys = [self._key(key) for key, _ in self._expanded(term.this)]
        return [exp.Ordered(**term.args | {"this": key}) for key in keys]

    def bound(self, expression: Expr, *, sees_bounds: bool = True) -> Expr:
        def rule(node: Expr) -> Expr | None:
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

    def _positional(self, node: Expr) -> exp.Column:
        columns = [(table, name) for table, named in self._scope.tables.items() for name, _ in named.values()]
        if node.meta["index"] > len(columns):
            raise UbikError("BIND_ERROR", f"There is no column #{node.meta['index']}.", "Use its name.")
        return bound_column(*columns[node.meta["index"] - 1])

    def _reference(self, node: Expr, sees_bounds: bool) -> Expr | None:
        """Bind a name as a window's bound, else a column, else an alias, else a whole row, else a keyword."""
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

    def _correlated(self, subquery: Expr) -> Expr:
        """Bind only the names in a subquery that refer to this block. An aggregate of nothing else is the block's own."""
        subquery = subquery.copy()
        for node in [node for node in subquery.walk() if tree.is_reference(node) and not is_bound(node)]:
            outer = self._reference(node, sees_bounds=True)
            if outer is not None and not self._is_inner(node):
                node.replace(outer)
        for call in filter(calls.is_aggregate, subquery.walk()):
            columns = list(call.find_all(exp.Column))
            call.meta["is_own"] = bool(columns) and all(map(is_bound, columns)) and not call.find(exp.Query)
        return subquery

    def _is_inner(self, reference: Expr) -> bool:
        """Return whether a subquery around a name has a table, an alias or a column of that name."""
        path, selects = [fold(name) for name in tree.path(reference)], tree.enclosing(reference)
        for number, select in enumerate(selects):
            tables = {fold(tree.table_name(leaf)) for leaf in relations.leaves(select)}
            aliases = {fold(item.alias) for item in select.expressions if not tree.holds(item, reference)}
            if path[0] in tables | aliases:
                return True
            if not select.args.get("from_") or tree.holds(select.args["from_"], reference):
                continue
            offered = over_from(select, [tree.scalar("*")])
            for outer in (*selects[number + 1 :], self._select):
                if outer.ctes or not tree.holds(outer.args.get("from_"), reference):
                    offered = beside(outer, offered)
            with contextlib.suppress(duckdb.Error):  # a name that stays as it is written is left for DuckDB to judge
                kinds = [kind for name, kind in self._describer.columns(offered) if fold(name) == path[0]]
                if not any(len(path) == 1 or datatypes.has_fields(kind) for kind in kinds):
                    continue
            return True
        return not selects


def _is_per_row(node: Expr) -> bool:
    """Return whether a node is inside an aggregate or a window's call, where a bound's name means the input's column."""
    parent = node.parent
    return parent is not None and (calls.is_aggregate(parent) or windows.is_call(parent) or _is_per_row(parent))


def _varies(node: Expr) -> bool:
    """Return whether a node can differ from row to row. GROUP BY ALL over no such node is no GROUP BY."""
    return isinstance(node, exp.Column | exp.Query) or tree.is_unnest(node) or windows.is_call(node)
