"""Puts a table in the place of each part of a query that a node computes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection

import duckdb
from sqlglot import exp

from ..duck import datatypes
from ..duck.quoting import fold
from ..errors import UbikError
from ..operators.columns import PREFIX
from ..syntax import clock, relations, sources, tree, windows
from ..syntax.clauses import needs_many_rows
from ..syntax.describe import Columns, Describer
from ..syntax.parse import expression
from ..syntax.sources import Derived, Source, Sources
from ..syntax.tree import Expr
from .lineage import Lineage
from .node import Node, Properties
from .properties import Column


class Inputs:
    """The nodes that the input tables of a plan's queries stand for."""

    def __init__(self, found: Sources, describer: Describer, columns: Collection[str]) -> None:
        """`columns` are the names of all the streams' and tables' columns."""
        self._sources, self.describer, self._columns = found, describer, columns
        self._nodes: list[Node] = []

    def node(self, table: Expr) -> Node:
        number: int = table.meta["input"]
        return self._nodes[number]

    def point(self, table: Expr, node: Node) -> None:
        """Make a table stand for a node, in place. It is named for what it has, so that equal SQL means equal rows."""
        given = node.properties
        columns = (
            Lineage.of(name, each.lineage) for name, each in given.by_name.items() if not _is_a_streams(each, given)
        )
        name = f"{PREFIX}input_{Lineage.of('input', given.rows, *columns).digest}"
        self.describer.declare(name, visible_columns(node))
        if not table.alias and not isinstance(table.parent, exp.Anonymous):  # whose text has the alias
            table.set("alias", tree.table_alias(table.name or _unused_name(table)))
        table.set("this", tree.identifier(name))
        table.set("db", None)
        table.set("catalog", None)
        table.meta.update(is_input=True, input=len(self._nodes), source=None)
        self._nodes.append(node)

    def cut(self, query: exp.Query, plan: Callable[[Source], Node | None]) -> exp.Query:
        """Return a query with an input table for each outermost part that can be planned by itself.

        Any other part, such as a correlated subquery, stays as SQL over its own inputs.
        """
        query = query.copy()
        query.set("with_", None)
        self._cut(query, plan)
        clock.pin(query, self._columns)
        return query

    def _cut(self, query: Expr, plan: Callable[[Source], Node | None]) -> None:
        for part in list(sources.parts(query)):
            source = self._sources.of(part)
            node = None if _is_joined(part) or _is_sorted_side(part) else _planned(source, plan)
            if node:
                self.point(part if isinstance(part, exp.Table) else _table_for(part), node)
            else:
                assert isinstance(source, Derived)
                self._cut(_written_out(part, source) if isinstance(part, exp.Table) else part, plan)


def visible_columns(node: Node) -> Columns:
    """Return the columns that a query sees of a node. A table cannot have none."""
    return node.properties.typed or [(f"{PREFIX}none", datatypes.parse("BIGINT"))]


def has_window(query: Expr) -> bool:
    """Return whether a query has TUMBLE or its kin, which DuckDB cannot run."""
    return any(windows.is_call(node) for node in query.walk())


def _is_a_streams(column: Column, given: Properties) -> bool:
    """Return whether a column is a stream's own, which its name tells. A stream that was empty may gain some."""
    return column.lineage == Lineage.of(fold(column.name), given.rows)


def _planned(source: Source, plan: Callable[[Source], Node | None]) -> Node | None:
    """Return a source's node, or None if it lacks a name that an outer SELECT may have."""
    try:
        return plan(source)
    except (duckdb.BinderException, UbikError) as error:
        is_unbound = not isinstance(error, UbikError) or error.code == "BIND_ERROR"
        if is_unbound and isinstance(source, Derived) and source.may_be_correlated and not _groups_by_window(source):
            return None
        raise


def _groups_by_window(source: Derived) -> bool:
    inner = {id(part) for part in sources.parts(source.query)}
    return any(map(windows.is_call, source.query.dfs(prune=lambda node: id(node) in inner)))


def _is_joined(query: Expr) -> bool:
    """Return whether a query is that of an EXISTS or an IN which can be a join, with its WHERE as the ON."""
    select = query.parent_select
    if not (select and isinstance(query, exp.Select)) or query.args.get("labels") or needs_many_rows(query):
        return False
    tests = filter(None, map(relations.Test.of, tree.conjuncts(select.args.get("where"))))
    is_tested = any(test.query is query and test.can_be_join for test in tests)
    return is_tested and all(relations.leaf_for(part, query) or _is_joined(part) for part in sources.parts(query))


def _is_sorted_side(query: Expr) -> bool:
    """Return whether a query is a side of a set operation whose ORDER BY may repeat what it selects."""
    while isinstance(query.parent, exp.Subquery | exp.SetOperation):
        query = query.parent
        if tree.orders(query):
            return True
    return False


def _unused_name(table: Expr) -> str:
    """Return the name that DuckDB gives a subquery which has none."""
    select = table.parent_select
    taken = {leaf.alias for leaf in relations.leaves(select)} if select else set()
    return next(name for n in itertools.count(1) if (name := f"unnamed_subquery{n if n > 1 else ''}") not in taken)


def _table_for(query: Expr) -> exp.Table:
    """Put a table in the place of a subquery, and return it."""
    table, holder = exp.Table(), query.parent
    if isinstance(holder, exp.Subquery) and not isinstance(holder.parent, exp.SetOperation):
        table.set("alias", holder.args.get("alias"))
        table.set("joins", holder.args.get("joins"))
        holder.replace(table)
    else:
        query.replace(tree.select([expression("*")], table))
    return table


def _written_out(table: exp.Table, cte: Derived) -> Expr:
    """Put a CTE's query in the place of a table that names it, and return that."""
    query = cte.query.copy()
    is_named_by_parent = isinstance(table.parent, exp.Anonymous)
    alias = None if is_named_by_parent else tree.table_alias(tree.table_name(table), table.alias_column_names)
    table.replace(exp.Subquery(this=query, alias=alias, joins=table.args.get("joins")))
    return query
