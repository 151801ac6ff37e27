"""A parsed query, and what it takes of each stream as far as its names tell."""

from __future__ import annotations

import collections
import itertools
import os
from collections.abc import Collection, Iterator, Mapping

from sqlglot import exp

from ..duck.quoting import fold, ident
from ..duck.typed_table import TypedTable
from ..schema.fields import ColumnUsage
from . import addresses, calls, desugar, relations, sources, tree, windows
from .clauses import needs_many_rows
from .script import Script
from .sources import Source

_ORDERING = (
    "COMPARE_BETWEEN",
    *(f"COMPARE_{way}THAN{equal}" for way in ("LESS", "GREATER") for equal in ("", "OREQUALTO")),
)


class Query:
    def __init__(self, sql: str, tables: Mapping[str, TypedTable], named: Collection[str] = ()) -> None:
        """`named` are the keys of the streams that have a name."""
        self.tables = tables
        self.script = Script.of(sql)
        addresses.name_streams(parsed := self.script.tree(), named)
        self.tree = sources.without_pivots(desugar.simplified(parsed), tables)
        self.paths = [tree.path(node) for node in self.tree.walk() if tree.is_reference(node)]
        self.names = {word.lower() for path in (*self.paths, self._listed()) for word in path}
        self.sources = sources.find(self.tree, tables, named)
        self.streams = self.sources.streams  # what the query calls each stream that it reads, by key
        self.aliases: dict[str, set[str]] = {key: set() for key in self.streams}  # under which each is read
        self._later_aliases: dict[str, set[str]] = {key: set() for key in self.streams}  # with those of subqueries
        self._taken_whole = self._trace_streams()
        self.times = {path[-1].lower() for path in map(tree.path, self._times()) if path}

    @property
    def results(self) -> list[exp.Query]:
        """The SELECT of each result, if the script has named ones."""
        sides = (each for each in self.sources.root.find_all(exp.Select) if each.meta_get("result") is not None)
        return sorted(sides, key=lambda side: side.meta["result"])

    def _trace_streams(self) -> set[str]:
        """Note the aliases of each stream, and return the streams of which the query may take every column."""
        carried: dict[Source, set[str]] = {}  # the streams whose rows a source has, since the last set operation
        starred: dict[Source, set[str]] = {}  # those of them whose columns it has by stars alone
        whole: set[str] = set()
        for source in self.sources.all:
            own = {source.key} if isinstance(source, sources.Stream) else set()
            carried[source], starred[source] = own, set(own)
            if not isinstance(source, sources.Derived):
                continue
            for part in sources.parts(source.query):
                below, leaf = self.sources.of(part), relations.leaf_for(part, source.query)
                if leaf is None:
                    whole |= starred[below]
                    continue
                alias = tree.table_name(leaf) or "unnamed_subquery"
                if isinstance(below, sources.Stream):
                    self.aliases[below.key].add(alias)
                for key in carried[below]:
                    self._later_aliases[key].add(alias)
                carried[source] |= carried[below]
                if _takes_unnamed_columns(leaf, alias):
                    whole |= starred[below]
                elif _stars(leaf):
                    starred[source] |= starred[below]
        return whole | starred[self.sources.all[-1]]

    def _times(self) -> Iterator[tree.Expr]:
        """Yield each expression that may be an event time."""
        combines = any(len(source.inputs) > 1 for source in self.sources.all)
        for node in self.tree.walk():
            if windows.is_call(node):
                yield from node.expressions[:1]
            elif isinstance(node, exp.Window):
                yield from (term.this for term in tree.orders(node)[:1] if not term.args.get("desc"))
            elif tree.kind(node) in _ORDERING and combines:
                columns = [each for each in tree.local(node) if tree.is_reference(each)]
                if len({tree.path(each)[0] for each in columns}) > 1:
                    yield from columns
            elif isinstance(node, exp.Join) and node.method == "ASOF":
                yield from (tree.column(name.name) for name in (node.args.get("using") or [])[-1:])

    def _listed(self) -> Iterator[str]:
        """Yield the names that are in no expression."""
        yield from (name.name for join in self.tree.find_all(exp.Join) for name in join.args.get("using") or [])
        for star in self.tree.find_all(exp.Star):
            details = star.meta["details"]
            yield from (details.table, *details.replaced, *(name for _, name in details.excluded))

    @property
    def versions(self) -> dict[str, int]:
        """The version of each user's aggregate that it calls."""
        bases = [chain.base for node in self.tree.find_all(tree.Call) if (chain := calls.chain_of(node))]
        return {base.name: base.version for base in bases if base.version is not None}

    def mentioned(self, stream: str) -> set[str] | None:
        """Return every name that may be a stream's column, in lower case, or None if the query may take them all."""
        if stream in self._taken_whole:
            return None
        return self.names if len(self.streams) == 1 else self._names_for(stream)

    def columns_of(self, stream: str) -> Iterator[str]:
        """Yield the names that the query takes from a stream, where those could be mistaken for an outer SELECT's."""
        for source in self.sources.all:
            if isinstance(source, sources.Derived) and source.may_be_correlated:
                for part in sources.parts(source.query):
                    below, leaf = self.sources.of(part), relations.leaf_for(part, source.query)
                    if (
                        leaf
                        and isinstance(below, sources.Stream)
                        and below.key == stream
                        and not leaf.alias_column_names
                    ):
                        yield from _names_in(leaf)

    def use(self, stream: str) -> ColumnUsage:
        """Return what the query takes of a stream's records."""
        whole = {path[-1].lower() for path in self.paths} | {name.lower() for name in self._listed() if name}
        fields = collections.defaultdict[str, dict[str, str]](dict)
        for outer, inner in (pair for path in self.paths for pair in itertools.pairwise(path)):
            fields[outer.lower()].setdefault(inner.lower(), inner)
        picked = {name: tuple(inner.values()) for name, inner in fields.items()}
        return ColumnUsage(frozenset(self.names), frozenset(whole), self.mentioned(stream) is None, picked)

    def _names_for(self, stream: str) -> set[str]:
        """Return the query's names, less those that only ever follow the name of another stream."""
        others = {alias for key, aliases in self.aliases.items() if key != stream for alias in aliases}
        others -= self._later_aliases[stream] | {
            fold(each.alias) for each in self.tree.find_all(exp.Subquery, exp.Alias)
        }
        foreign = {word.lower() for path in self.paths if fold(path[0]) in others for word in path[1:]}
        shared = {word.lower() for path in self.paths if fold(path[0]) not in others for word in path}
        return self.names - (foreign - shared - {word.lower() for word in self._listed()})


def free_names(sql: str, taken: Collection[str], source: object) -> tuple[dict[str, str], bool]:
    """Return as SQL, by key, the names in FROM that are no path and not `taken`; and whether a path names the source."""
    parsed, given = Script.of(sql).tree(), set(map(fold, taken))
    paths = addresses.in_query(parsed, taken)
    whole = [key for table, key in addresses.qualified(parsed) if fold(table.name) not in given]
    addresses.name_streams(parsed, [*whole, *(each.key for each in paths)])
    names = {}
    for table in sources.named_tables(sources.without_pivots(desugar.simplified(parsed), taken)):
        if (key := table.meta_get("address")) in whole:
            names[key] = key
        elif not key and fold(table.name) not in given:
            names[fold(table.name)] = ident(fold(table.name))
    return names, isinstance(source, str | os.PathLike) and any(each.path == os.fspath(source) for each in paths)


def _names_in(table: tree.Expr) -> Iterator[str]:
    """Yield the names that follow a table's. If it is alone, add those that are selected, or compared with their like."""
    select, alias = table.parent_select, tree.table_name(table)
    assert select
    is_alone, aliases = not select.args.get("joins"), {fold(item.alias) for item in select.expressions}
    for node in filter(tree.is_reference, tree.local(*select.iter_expressions())):
        first, *rest = tree.path(node)
        beside = [tree.path(each) for each in node.parent.expressions] if node.parent else []
        is_compared = any(path[1:] == [first] for path in beside)
        is_selected = any(tree.holds(item, node) for item in select.expressions) and fold(first) not in aliases
        if rest and fold(first) == alias:
            yield rest[0]
        elif is_alone and not rest and fold(first) not in (alias, *windows.BOUNDS) and (is_selected or is_compared):
            yield first


def _own_nodes(table: tree.Expr) -> list[tree.Expr]:
    """Return the nodes that can take columns from a table, in the SELECT that reads it."""
    select = table.parent_select
    assert select
    is_only_tested = select.parent and select.parent.name.startswith("EXISTS") and not needs_many_rows(select)
    clauses = [] if is_only_tested else tree.after_grouping(select)
    return list(tree.local(*clauses, select.args.get("where"), select.args.get("group")))


def _stars(table: tree.Expr) -> list[tree.StarDetails]:
    return [node.meta["details"] for node in _own_nodes(table) if tree.is_expanding_star(node)]


def _takes_unnamed_columns(table: tree.Expr, alias: str) -> bool:
    """Return whether the SELECT that reads a table depends on columns that it does not name, and does not just pass on."""
    select, own, stars = table.parent_select, _own_nodes(table), _stars(table)
    assert select
    is_by_place = table.alias_column_names or any(tree.kind(node) == "POSITIONAL_REFERENCE" for node in own)
    is_whole_row = any(
        (tree.bare_name(node) == alias and tree.is_reference(node))
        or (
            isinstance(node, exp.Star)
            and fold(node.meta["details"].table) == alias
            and node.parent_select is not select
        )
        for node in select.walk()
    )
    is_natural = any(join.method == "NATURAL" for join in select.find_all(exp.Join))
    is_by_star = any(star.is_columns or star.renames for star in stars) or (stars and needs_many_rows(select))
    return bool(is_by_place or is_whole_row or is_natural or is_by_star)
