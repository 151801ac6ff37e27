"""Takes a query apart into the SELECTs that the stream passes through, innermost first."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from sqlglot import exp
from sqlglot.optimizer.scope import traverse_scope

from ..duck.quoting import fold
from ..errors import UbikError, unsupported
from . import pivots, rewrite, tree, windows
from .tree import Node

_GENERATORS = frozenset({"unnest", "range", "generate_series", "json_each", "json_tree", *windows.SIGNATURES})
_INPUT = "__ubik_input"


@dataclass(frozen=True)
class Blocks:
    """In each SELECT, one table stands for the output of the one before: `input_of` finds it."""

    selects: tuple[exp.Select, ...]
    ctes: tuple[exp.CTE, ...]  # those that read only tables, under names that no block shares


def registered_name(table: str) -> str:
    """Of one of the job's `tables`, so that it cannot be mistaken for an operator."""
    return f"__ubik_table_{fold(table)}"


def input_of(select: Node) -> Node:
    return next(leaf for leaf in leaves(select) if leaf.meta_get("is_input"))


def is_nested_join(node: Node) -> bool:
    return (
        isinstance(node, exp.Subquery) and bool(node.this.args.get("joins")) and not isinstance(node.this, exp.Select)
    )


def sides(joined: Node) -> tuple[Node, list[exp.Join]]:
    """The first table of a SELECT or of a join in parentheses, and what is joined to it."""
    if isinstance(joined, exp.Select):
        return joined.args["from_"].this, joined.args.get("joins") or []
    return joined.this, joined.this.args["joins"]


def leaves(joined: Node) -> Iterator[Node]:
    """The tables in a FROM."""
    if isinstance(joined, exp.Select) and not joined.args.get("from_"):
        return
    first, joins = sides(joined)
    yield first
    for join in joins:
        yield from leaves(join.this) if is_nested_join(join.this) else [join.this]


def without_pivots(query: exp.Query, tables: Collection[str]) -> exp.Query:
    """With a SELECT in place of each PIVOT or UNPIVOT of the stream. Those of tables are left to DuckDB."""
    while any(table.meta_get("pivot") for table in query.find_all(exp.Table)):
        if (table := _Splitter(query, {fold(name) for name in tables}).pivot_of_stream()) is None:
            break
        table.replace(pivots.as_subquery(table))
        query = rewrite.simplified(query)
    return query


def split(query: exp.Query, tables: Collection[str]) -> Blocks:
    return _Splitter(query.copy(), {fold(name) for name in tables}).split()


class _Splitter:
    def __init__(self, query: exp.Query, tables: set[str]) -> None:
        self._query, self._tables = query, tables
        self._streams_in_cte: dict[int, list[str]] = {}
        if any(each.args.get("recursive") for each in query.find_all(exp.With)):
            raise unsupported("A recursive CTE cannot run on a stream.", "Compute it first, and pass it in tables.")
        self._uses: list[tuple[exp.Table, Node]] = [
            (table, cte)
            for scope in traverse_scope(query)
            for table in scope.tables
            if (source := scope.cte_sources.get(table.name)) and (cte := source.expression.find_ancestor(exp.CTE))
        ]
        self._ctes = {id(table): cte for table, cte in self._uses}

    def pivot_of_stream(self) -> exp.Table | None:
        return next(
            (each for each in self._query.find_all(exp.Table) if each.meta_get("pivot") and self._streams(each)), None
        )

    def split(self) -> Blocks:
        self._require_one_stream()
        selects: list[exp.Select] = []
        ctes: list[exp.CTE] = []
        query: Node | None = self._query
        while query is not None:
            if not isinstance(query, exp.Select):
                raise unsupported(
                    "UNION, INTERSECT and EXCEPT cannot take a stream.", "Use a join with tables, or FILTER."
                )
            ctes += self._hoisted(query, len(ctes))
            selects.insert(0, query)
            query = self._cut_below(query)
        for table in (table for root in (*selects, *ctes) for table in root.find_all(exp.Table)):
            if table.name in self._tables and id(table) not in self._ctes:
                _rename(table, registered_name(table.name))
        if any(
            node.args.get("labels")
            for root in (*selects, *ctes)
            for node in root.find_all(exp.Select)
            if node is not root
        ):
            raise unsupported("A window in FROM takes the stream, not a table.", "Use time_bucket for a table.")
        return Blocks(tuple(select.copy() for select in selects), tuple(ctes))

    def _streams(self, node: Node) -> list[str]:
        """The name of each stream that it reads, twice if it does so more than once."""
        found: list[str] = []
        for part in node.dfs(prune=lambda each: isinstance(each, exp.With)):
            if not isinstance(part, exp.Table):
                continue
            if (cte := self._ctes.get(id(part))) is not None:
                if id(cte) not in self._streams_in_cte:
                    self._streams_in_cte[id(cte)] = self._streams(cte.this)
                found += self._streams_in_cte[id(cte)]
            elif isinstance(part.this, exp.Identifier):
                found += [] if part.name in self._tables else [part.name]
            elif (function := tree.function_name(part.this)) and function not in _GENERATORS:
                hint = "Name the file as the source, or pass it in tables, and write a plain name in FROM."
                raise unsupported(f"The table function {function} cannot be read in a stream's query.", hint)
        return [name for name in dict.fromkeys(found) for _ in range(min(found.count(name), 2))]

    def _require_one_stream(self) -> None:
        found = self._streams(self._query)
        if not found:
            hint = "Any name in FROM that is not in tables is the source."
            raise UbikError("BIND_ERROR", "The query reads no stream.", hint)
        if len(set(found)) > 1:
            listed = " and ".join(sorted(set(found)))
            message = f"The query reads {listed} as streams. A join or union of two streams is not supported."
            raise unsupported(message, "Pass the one that does not grow in tables (--table NAME=PATH).")
        if len(found) > 1:
            raise unsupported(
                f"The query reads the stream {found[0]} more than once. A self-join or union is not supported.",
                "Compare within a window by QUALIFY or OVER (PARTITION BY window_start), and split rows by FILTER.",
            )

    def _hoisted(self, select: exp.Select, count: int) -> list[exp.CTE]:
        """Takes the WITH off a block. Any block may use a CTE of one around it, so they all get these."""
        kept = [cte for cte in select.ctes if self._streams_in_cte.get(id(cte)) == []]
        select.set("with_", None)
        for number, cte in enumerate(kept, count):
            name = f"__ubik_cte_{number}"
            cte.args["alias"].set("this", tree.identifier(name))
            for table in (table for table, used in self._uses if used is cte):
                _rename(table, name)
        return kept

    def _cut_below(self, select: exp.Select) -> Node | None:
        """Puts a plain table where the stream enters the block, and gives the query that stood there."""
        leaf = self._stream_leaf(select)
        form = "a sample" if select.args.get("sample") else leaf.meta_get("opaque")
        if form == "a sample":
            raise unsupported("A sample of a stream would differ on replay.", "Filter instead: WHERE id % 10 = 0.")
        if form or (isinstance(leaf, exp.Table) and not isinstance(leaf.this, exp.Identifier)):
            hint = "For a list of rows, use UNNEST."
            raise unsupported(f"{form or 'A table function'} cannot take a stream.", hint)
        cte, names = self._ctes.get(id(leaf)), leaf.alias_column_names
        if cte is not None:
            names += cte.alias_column_names[len(names) :]
        table = exp.Table(this=tree.identifier(_INPUT), joins=leaf.args.get("joins"))
        table.set("alias", tree.table_alias(tree.table_name(leaf) or "unnamed_subquery", names))
        table.meta["is_input"] = True
        leaf.replace(table)
        below: Node | None = leaf.this if isinstance(leaf, exp.Subquery) else None if cte is None else cte.this
        return below

    def _stream_leaf(self, joined: Node) -> Node:
        """Only a join in which each result row comes of one stream row can run batch by batch."""
        first, joins = sides(joined) if any(leaves(joined)) else (exp.Null(), [])
        on_right = [join for join in joins if self._streams(join.this)]
        in_first = any(self._streams(part) for part in first.iter_expressions() if part.arg_key != "joins")
        if not on_right and not in_first and not self._is_stream(first):
            message = "The stream is read inside an expression, which would need all of it for every row."
            raise unsupported(message, "Put the stream in FROM, and test the other table with IN, EXISTS or a join.")
        entered = on_right[0].index or 0 if on_right else -1
        for number, join in enumerate(joins):
            if number >= entered:
                _require_row_wise(join, "right" if number == entered else "left")
        leaf: Node = on_right[0].this if on_right else first
        return self._stream_leaf(leaf) if on_right and is_nested_join(leaf) else leaf

    def _is_stream(self, table: Node) -> bool:
        if (cte := self._ctes.get(id(table))) is not None:
            return bool(self._streams_in_cte[id(cte)])
        return (
            isinstance(table, exp.Table) and isinstance(table.this, exp.Identifier) and table.name not in self._tables
        )


def _rename(table: exp.Table, name: str) -> None:
    if not table.alias and not isinstance(table.parent, exp.Anonymous):  # whose text has the alias
        table.set("alias", tree.table_alias(table.name))
    for part, value in (("this", tree.identifier(name)), ("db", None), ("catalog", None)):
        table.set(part, value)


def _require_row_wise(join: exp.Join, side: str) -> None:
    form = "NEAREST" if join.args.get("nearest") else "ASOF" if join.method == "ASOF" else ""
    kind = join.side or join.kind
    allowed = (
        ("INNER", "CROSS", "LEFT", "SEMI", "ANTI") if side == "left" else () if form else ("INNER", "CROSS", "RIGHT")
    )
    if kind not in allowed:
        raise unsupported(
            f"With the stream on the {side}, a {form or kind} JOIN depends on rows that have not come yet.",
            "Put the stream on the left of an inner, LEFT, SEMI, ANTI or ASOF join.",
        )
