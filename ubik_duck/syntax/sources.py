"""Takes a query apart into the SELECTs and set operations that its streams' rows pass through."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from sqlglot import exp
from sqlglot.optimizer.scope import traverse_scope

from ..checkpoint.progress import SOURCE
from ..duck.quoting import fold
from ..errors import UbikError, unsupported
from . import desugar, pivots, relations, tree, windows
from .clauses import needs_many_rows, plain_limit
from .parse import expression
from .tree import Expr

_GENERATORS = frozenset({"unnest", "range", "generate_series", "json_each", "json_tree", *windows.SIGNATURES})


@dataclass(frozen=True, eq=False)
class Source:
    """Something that gives rows. A stream or a CTE is one source, however often the query reads it."""

    inputs: tuple[Source, ...]


@dataclass(frozen=True, eq=False)
class Stream(Source):
    key: str


@dataclass(frozen=True, eq=False)
class Tables(Source):
    """A side of a set operation that reads no stream. It is left as it was written."""

    query: exp.Query


@dataclass(frozen=True, eq=False)
class Select(Source):
    """A SELECT in which a plain table stands for each input. `relations.inputs_of` finds those."""

    select: exp.Select


@dataclass(frozen=True, eq=False)
class SetOperation(Source):
    operation: exp.SetOperation


@dataclass(frozen=True)
class Sources:
    all: tuple[Source, ...]  # each after its inputs, and the query's own last
    ctes: tuple[exp.CTE, ...]  # those that read only tables, under names that no SELECT shares
    streams: dict[str, str]  # the name of each in the query, by key


def without_pivots(query: exp.Query, tables: Collection[str]) -> exp.Query:
    """Return the query with a SELECT for each PIVOT or UNPIVOT of a stream. Those of tables are left to DuckDB."""
    while any(table.meta_get("pivot") for table in query.find_all(exp.Table)):
        if (table := _Splitter(query, tables).pivot_of_stream()) is None:
            break
        table.replace(pivots.as_subquery(table))
        query = desugar.simplified(query)
    return query


def split(query: exp.Query, tables: Collection[str], named: Collection[str]) -> Sources:
    """Return a query's sources. Any name that is neither among the `tables` nor a `named` stream is the source."""
    return _Splitter(query.copy(), tables, named).split()


class _Splitter:
    def __init__(self, query: exp.Query, tables: Collection[str], named: Collection[str] = ()) -> None:
        self._query, self._tables, self._named = query, set(map(fold, tables)), named
        self._made: list[Source] = []
        self._shared: dict[int | str, Source] = {}  # by a CTE's number or a stream's key
        if any(each.args.get("recursive") for each in query.find_all(exp.With)):
            raise unsupported("A recursive CTE cannot run on a stream.", "Compute it first, and pass it in tables.")
        self._ctes = list(query.find_all(exp.CTE))
        self._streams_in_cte: dict[int, set[str]] = {}
        numbers = {id(cte): number for number, cte in enumerate(self._ctes)}
        for table in query.find_all(exp.Table):
            table.meta["cte"] = None
        for scope in traverse_scope(query):
            for table in scope.tables:
                if (source := scope.cte_sources.get(table.name)) and (cte := source.expression.find_ancestor(exp.CTE)):
                    table.meta["cte"] = numbers[id(cte)]

    def pivot_of_stream(self) -> exp.Table | None:
        tables = self._query.find_all(exp.Table)
        return next((each for each in tables if each.meta_get("pivot") and self._streams(each)), None)

    def split(self) -> Sources:
        streams, ctes = self._keys(), self._hoisted()
        for table in (table for root in (self._query, *ctes) for table in root.find_all(exp.Table)):
            if table.name in self._tables and table.meta_get("cte") is None:
                _rename(table, relations.registered_name(table.name))
                table.meta["is_table"] = True
        for select in (select for root in (self._query, *ctes) for select in root.find_all(exp.Select)):
            if select.args.get("labels") and not self._streams(select):
                raise unsupported("A window in FROM takes a stream, not a table.", "Use time_bucket for a table.")
        self._source(self._query)
        return Sources(tuple(self._made), tuple(ctes), streams)

    def _streams(self, node: Expr, *, less: Collection[int] = ()) -> set[str]:
        """Return the name of each stream that a node reads, other than within the nodes that have these ids."""
        found: set[str] = set()
        for part in node.dfs(prune=lambda each: isinstance(each, exp.With) or id(each) in less):
            if isinstance(part, exp.Table) and id(part) not in less:
                found |= self._streams_named_by(part)
        return found

    def _streams_named_by(self, table: exp.Table) -> set[str]:
        if (number := table.meta_get("cte")) is not None:
            if number not in self._streams_in_cte:
                self._streams_in_cte[number] = self._streams(self._ctes[number].this)
            return self._streams_in_cte[number]
        if isinstance(table.this, exp.Identifier):
            is_known = table.name in self._tables or table.meta_get("is_table") or table.meta_get("is_input")
            return set() if is_known else {table.name}
        if (function := tree.function_name(table.this)) and function not in _GENERATORS:
            hint = "Name the file as the source, or pass it in tables, and write a plain name in FROM."
            raise unsupported(f"The table function {function} cannot be read in a stream's query.", hint)
        return set()

    def _keys(self) -> dict[str, str]:
        names = sorted(self._streams(self._query))
        if not names:
            hint = "Any name in FROM that is not in tables is the source."
            raise UbikError("BIND_ERROR", "The query reads no stream.", hint)
        if len(unknown := [name for name in names if name not in self._named]) > 1:
            listed = f" The streams are: {', '.join(self._named)}." if self._named else ""
            raise UbikError(
                "BIND_ERROR",
                f"The query reads {' and '.join(unknown)}, which name no stream or table, and only one can be the source.",
                f"Name each in streams (--stream NAME=SOURCE), or in tables (--table NAME=PATH) if it does not grow.{listed}",
            )
        return {name if name in self._named else SOURCE: name for name in names}

    def _hoisted(self) -> list[exp.CTE]:
        """Return the CTEs over tables that a stream's SELECT may use, renamed so that any SELECT can be given them."""
        hoisted: list[exp.CTE] = []
        for number, cte in enumerate(self._ctes):
            owner = cte.parent and cte.parent.parent
            if self._streams_in_cte.get(number) == set() and owner is not None and self._streams(owner):
                name = f"__ubik_cte_{len(hoisted)}"
                cte.args["alias"].set("this", tree.identifier(name))
                for table in (each for each in self._query.find_all(exp.Table) if each.meta_get("cte") == number):
                    _rename(table, name)
                hoisted.append(cte)
        return hoisted

    def _source(self, query: Expr) -> Source:
        while isinstance(query, exp.Subquery):
            query = query.this
        if isinstance(query, exp.SetOperation):
            operation = query.copy()
            sides = [
                self._source(side) if self._streams(side) else self._add(Tables((), side)) for side in _sides(operation)
            ]
            return self._add(SetOperation(tuple(sides), operation))
        assert isinstance(query, exp.Select)
        select = query.copy()
        leaves = self._stream_leaves(select)
        if len(leaves) == 1:
            relations.require_row_wise(select, leaves[0])
        else:
            _refuse_correlation(select, leaves)
        return self._add(Select(tuple(self._cut(leaf, number) for number, leaf in enumerate(leaves)), select))

    def _add(self, source: Source) -> Source:
        self._made.append(source)
        return source

    def _stream_leaves(self, select: exp.Select) -> list[Expr]:
        """Return the tables of a SELECT that read a stream, and then those of each EXISTS or IN in its WHERE."""
        select.set("with_", None)
        if select.args.get("sample"):
            raise _sample_refusal()
        leaves = [leaf for leaf in relations.leaves(select) if self._reads_stream(leaf)]
        terms = tree.conjuncts(select.args.get("where")) if leaves else []
        for test in filter(None, map(relations.Test.of, terms)):
            if self._streams(test.query):
                leaves += self._stream_leaves(_plain(test))
        others = (part for leaf in leaves for part in leaf.args.get("joins") or ())
        if any(self._streams(node, less=set(map(id, leaves))) for node in (select, *others)):
            raise unsupported(
                "A stream is read inside an expression, which would need all of it for every row.",
                "Join the stream in FROM, or test it with EXISTS, NOT EXISTS or IN as one of the ANDs of a WHERE.",
            )
        return leaves

    def _reads_stream(self, leaf: Expr) -> bool:
        joins = {id(join) for join in leaf.args.get("joins") or ()}
        return bool(self._streams(leaf, less=joins))

    def _cut(self, leaf: Expr, number: int) -> Source:
        """Put a plain table where a stream enters a SELECT, and return the source that stood there."""
        if (form := leaf.meta_get("opaque")) == "a sample":
            raise _sample_refusal()
        if form or (isinstance(leaf, exp.Table) and not isinstance(leaf.this, exp.Identifier)):
            raise unsupported(f"{form or 'A table function'} cannot take a stream.", "For a list of rows, use UNNEST.")
        cte = None if leaf.meta_get("cte") is None else self._ctes[leaf.meta["cte"]]
        names = leaf.alias_column_names
        names += cte.alias_column_names[len(names) :] if cte else []
        table = relations.input_table(tree.table_name(leaf), names)
        table.set("joins", leaf.args.get("joins"))
        table.meta["input"] = number
        leaf.replace(table)
        if isinstance(leaf, exp.Subquery):
            return self._source(leaf.this)
        key = leaf.name if leaf.name in self._named else SOURCE
        if (shared := leaf.meta["cte"] if cte else key) not in self._shared:
            self._shared[shared] = self._source(cte.this) if cte else self._add(Stream((), key))
        return self._shared[shared]


def _sample_refusal() -> UbikError:
    return unsupported("A sample of a stream would differ on replay.", "Filter instead: WHERE id % 10 = 0.")


def _refuse_correlation(select: exp.Select, leaves: list[Expr]) -> None:
    outer = {fold(tree.table_name(leaf)) for leaf in relations.leaves(select)}
    for query in (leaf.this for leaf in leaves if isinstance(leaf, exp.Subquery)):
        inner = {fold(tree.table_name(table)) for table in query.find_all(exp.Table, exp.Subquery)}
        if used := {fold(tree.path(dot)[0]) for dot in query.find_all(exp.Dot) if tree.path(dot)} & (outer - inner):
            raise unsupported(
                f"A subquery of a stream refers to {min(used)}, outside it. Only a plain EXISTS or IN can, in its WHERE.",
                "Move that condition to the ON of a join, and group or rank the join's rows.",
            )


def _sides(operation: exp.SetOperation) -> list[exp.Query]:
    """Return an operation's sides. The parser gives `a UNION b UNION c` in pairs, and this gives all three."""
    first = operation.this
    is_union = isinstance(first, exp.Union) and isinstance(operation, exp.Union)
    return [*(_sides(first) if is_union else [first]), operation.expression]


def _plain(test: relations.Test) -> exp.Select:
    """Make a test's subquery a SELECT that takes its rows one at a time, so that its WHERE can become a join's ON."""
    query = test.query
    if isinstance(query, exp.Select) and not query.args.get("labels"):
        limit, offset = plain_limit(query) or (None, None)
        if not test.value and limit and not offset:  # one row is as good as any number
            query.set("limit", None)
        if not needs_many_rows(query):
            return query
    whole = tree.select([expression("*")], exp.Subquery(this=query.copy()))
    query.replace(whole)
    return whole


def _rename(table: exp.Table, name: str) -> None:
    if not table.alias and not isinstance(table.parent, exp.Anonymous):  # whose text has the alias
        table.set("alias", tree.table_alias(table.name))
    for part, value in (("this", tree.identifier(name)), ("db", None), ("catalog", None)):
        table.set(part, value)
