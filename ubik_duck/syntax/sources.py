"""Finds the tables, SELECTs and set operations of a query that its streams' rows pass through."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from sqlglot import exp
from sqlglot.optimizer.scope import traverse_scope

from ..checkpoint.progress import SOURCE
from ..duck.quoting import fold
from ..errors import UbikError, unsupported, within
from . import clock, desugar, pivots, relations, tree, windows
from .parse import expression
from .script import place_of
from .tree import Expr

_GENERATORS = frozenset(
    {"unnest", "range", "generate_series", "repeat", "repeat_row", "json_each", "json_tree", *windows.SIGNATURES}
)
# What a query can read besides streams: the time, and the rows so far of a recursive CTE, whose number follows.
_CLOCK, _RECURSION = "\0clock", "\0recursion "


@dataclass(frozen=True, eq=False)
class Source:
    """Something that gives rows. A stream or a CTE is one source, however often the query reads it."""

    inputs: tuple[Source, ...]


@dataclass(frozen=True, eq=False)
class Stream(Source):
    key: str


@dataclass(frozen=True, eq=False)
class Derived(Source):
    """A SELECT or a set operation. `parts` finds its inputs in it."""

    query: exp.Query
    may_be_correlated: bool  # it stands where the names of an outer SELECT are visible


@dataclass(frozen=True)
class Sources:
    all: tuple[Source, ...]  # each after its inputs, and the query's own last
    ctes: tuple[exp.CTE, ...]  # those that read only tables, under names that no SELECT shares
    streams: dict[str, str]  # the name of each in the query, by key
    root: exp.Query

    def of(self, part: Expr) -> Source:
        """Return the source that one of a query's `parts` stands for."""
        number: int = part.meta["source"]
        return self.all[number]


def is_source(node: Expr) -> bool:
    return node.meta_get("source") is not None


def parts(query: Expr) -> Iterator[Expr]:
    """Yield the outermost tables and queries in a query that stand for sources."""
    nodes = query.dfs(prune=lambda node: node is not query and is_source(node) and not isinstance(node, exp.Table))
    return (node for node in nodes if node is not query and is_source(node))


def without_pivots(query: exp.Query, tables: Collection[str]) -> exp.Query:
    """Return the query with a SELECT for each PIVOT or UNPIVOT of a stream that has one. Others are left to DuckDB."""
    while any(map(pivots.has_select, query.find_all(exp.Table))):
        if (table := _Finder(query, tables).pivot_of_stream()) is None:
            break
        table.replace(pivots.as_subquery(table))
        query = desugar.simplified(query)
    return query


def find(query: exp.Query, tables: Collection[str], named: Collection[str]) -> Sources:
    """Return a query's sources. Any name that is neither among the `tables` nor a `named` stream is the source."""
    return _Finder(query.copy(), tables, named).sources()


def named_tables(query: exp.Query) -> list[exp.Table]:
    """Return the tables of a query that have a name which is no CTE's. It leaves marks in the query."""
    _Finder(query, ())
    tables = query.find_all(exp.Table, bfs=False)
    return [each for each in tables if isinstance(each.this, exp.Identifier) and each.meta["cte"] is None]


class _Finder:
    def __init__(self, query: exp.Query, tables: Collection[str], named: Collection[str] = ()) -> None:
        self._query, self._tables, self._named = query, set(map(fold, tables)), named
        self._made: list[Source] = []
        self._shared: dict[int | str, int] = {}  # a source's number, by a CTE's number or a stream's key
        self._ctes = list(query.find_all(exp.CTE))
        self._streams_in_cte: dict[int, set[str]] = {}
        for number, each in enumerate(self._ctes):
            each.meta["number"] = number
        for table in query.find_all(exp.Table):
            table.meta["cte"] = None
        for scope in traverse_scope(query):
            for table in scope.tables:
                if (source := scope.cte_sources.get(table.name)) and (cte := source.expression.find_ancestor(exp.CTE)):
                    is_recursion = table.meta["is_recursion"] = tree.holds(cte, table)
                    table.meta["cte"] = cte.meta["number"]
                    cte.meta["is_recursive"] = is_recursion or cte.meta_get("is_recursive")

    def pivot_of_stream(self) -> exp.Table | None:
        tables = self._query.find_all(exp.Table)
        return next((each for each in tables if pivots.has_select(each) and self._streams(each)), None)

    def sources(self) -> Sources:
        streams, ctes = self._keys(), self._hoisted()
        for table in self._query.find_all(exp.Table):
            if table.name in self._tables and table.meta_get("cte") is None:
                _rename(table, relations.registered_name(table.name))
                table.meta["is_table"] = True
        for select in self._query.find_all(exp.Select):
            if select.args.get("labels") and not self._streams(select):
                raise unsupported("A window in FROM takes a stream, not a table.", "Use time_bucket for a table.")
        self._query.meta["source"] = self._derived(self._query)
        for number in (number for number, read in self._streams_in_cte.items() if _stands_alone(read)):
            _drop(self._ctes[number])  # its readers have it as a source
        return Sources(tuple(self._made), tuple(ctes), streams, self._query)

    def _streams(self, node: Expr) -> set[str]:
        """Return the name of each stream that a node reads."""
        found: set[str] = set()
        for part in node.dfs(prune=lambda each: isinstance(each, exp.With)):
            if isinstance(part, exp.Table):
                found |= self._streams_named_by(part)
            elif clock.is_in_condition(part):
                found.add(_CLOCK)
        return found

    def _streams_of_cte(self, number: int) -> set[str]:
        if number not in self._streams_in_cte:
            self._streams_in_cte[number] = self._streams(self._ctes[number].this) - {f"{_RECURSION}{number}"}
        return self._streams_in_cte[number]

    def _streams_named_by(self, table: exp.Table) -> set[str]:
        if (number := table.meta_get("cte")) is not None:
            return {f"{_RECURSION}{number}"} if table.meta_get("is_recursion") else self._streams_of_cte(number)
        if isinstance(table.this, exp.Identifier):
            return set() if table.name in self._tables or table.meta_get("is_table") else {_stream_name(table)}
        if (function := tree.function_name(table.this)) and function not in _GENERATORS:
            hint = "Write the path itself in FROM, or compute its rows first and pass them in tables."
            with within(place_of(table)):
                raise unsupported(f"The table function {function} cannot be read in a stream's query.", hint)
        return set()

    def _keys(self) -> dict[str, str]:
        names = sorted(self._streams(self._query) - {_CLOCK})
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
        hoisted, readers = list[exp.CTE](), collections.defaultdict[int | None, list[exp.Table]](list)
        for table in self._query.find_all(exp.Table):
            readers[table.meta_get("cte")].append(table)
        for number, cte in enumerate(self._ctes):
            owner = cte.parent and cte.parent.parent
            if self._streams_in_cte.get(number) == set() and owner is not None and self._streams(owner):
                _rename_cte(cte, readers[number], f"__ubik_cte_{len(hoisted)}")
                hoisted.append(cte)
            elif self._streams_in_cte.get(number):  # where it stays, it must not hide an operator's rows
                _rename_cte(cte, readers[number], f"__ubik_local_{number}")
        return hoisted

    def _derived(self, query: exp.Query, place: Expr | None = None) -> int:
        """Add a query's source after those in it, and return its number. It stands at `place`, if that is elsewhere."""
        self._mark(query)
        inputs = tuple(self._made[part.meta["source"]] for part in parts(query))
        return self._add(Derived(inputs, query, bool((place or query).find_ancestor(exp.Join, exp.Anonymous))))

    def _mark(self, node: Expr) -> None:
        """Give each table and query within a node that reads a stream the number of its source."""
        for part in node.iter_expressions():
            if isinstance(part, exp.CTE) and not _repeats(self._streams_in_cte.get(part.meta["number"], ())):
                continue
            if isinstance(part, exp.Select | exp.SetOperation) and _stands_alone(self._streams(part)):
                part.meta["source"] = self._derived(part)
                continue
            if isinstance(part, exp.Table) and _stands_alone(self._streams_named_by(part)):
                part.meta["source"] = self._named_by(part)
            self._mark(part)

    def _named_by(self, table: exp.Table) -> int:
        if (number := table.meta["cte"]) is None:
            key = _stream_name(table) if _stream_name(table) in self._named else SOURCE
            if key not in self._shared:
                self._shared[key] = self._add(Stream((), key))
            return self._shared[key]
        cte, names = self._ctes[number], table.alias_column_names
        if (more := cte.alias_column_names[len(names) :]) and not isinstance(table.parent, exp.Anonymous):
            table.set("alias", tree.table_alias(tree.table_name(table), [*names, *more]))
        if number not in self._shared:
            if is_recursive := cte.meta_get("is_recursive"):
                self._mark(cte)
            self._shared[number] = self._derived(_recursion(cte) if is_recursive else cte.this, cte)
        return self._shared[number]

    def _add(self, source: Source) -> int:
        self._made.append(source)
        return len(self._made) - 1


def _stands_alone(read: Collection[str]) -> bool:
    """Return whether a query that reads these is a source. The repeated part of a recursive CTE is none."""
    return bool(read) and not _repeats(read)


def _repeats(read: Collection[str]) -> bool:
    return any(name.startswith(_RECURSION) for name in read)


def _recursion(cte: exp.CTE) -> exp.Select:
    """Return a SELECT of a recursive CTE's rows, with the CTE in a subquery."""
    inner = tree.select([expression("*")], tree.table(cte.alias))
    inner.args["from_"].this.meta["is_table"] = True
    inner.set("with_", exp.With(expressions=[cte.copy()], recursive=True))
    return tree.select([expression("*")], exp.Subquery(this=inner))


def _stream_name(table: exp.Table) -> str:
    return str(table.meta_get("address", table.name))


def _drop(cte: exp.CTE) -> None:
    clause = cte.parent
    assert clause
    (cte if len(clause.expressions) > 1 else clause).pop()


def _rename_cte(cte: exp.CTE, readers: Iterable[exp.Table], name: str) -> None:
    cte.args["alias"].set("this", tree.identifier(name))
    for table in readers:
        _rename(table, name)


def _rename(table: exp.Table, name: str) -> None:
    if not table.alias and not isinstance(table.parent, exp.Anonymous):  # whose text has the alias
        table.set("alias", tree.table_alias(table.name))
    table.set("this", tree.identifier(name))
    table.set("catalog", None)
    if fold(table.db) != "recurring":  # which names all that a recursive CTE has given so far
        table.set("db", None)
