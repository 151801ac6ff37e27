"""The way into the planner: a parsed query, which can be planned against any schema."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

import duckdb
from sqlglot import exp

from ..checkpoint.progress import SOURCE
from ..duck import datatypes
from ..duck.engine import scratch
from ..duck.quoting import commas, fold
from ..duck.typed_table import TypedTable
from ..operators.graph import Graph
from ..operators.program import Program
from ..schema.fields import ColumnUsage
from . import blocks, calls, chains, rewrite, tracing, tree, version1, windows
from .builder import Builder, EventTimeRules, Liveness, Planning, Reconsider
from .describe import Describer, bind_error
from .lower import lower
from .parse import parse
from .plan import Plan
from .rowwise import needs_many_rows

_ORDERING = (
    "COMPARE_BETWEEN",
    *(f"COMPARE_{way}THAN{equal}" for way in ("LESS", "GREATER") for equal in ("", "OREQUALTO")),
)


class Query:
    def __init__(
        self,
        sql: str,
        tables: Mapping[str, TypedTable],
        rules: EventTimeRules,
        named: Collection[str] = (),
        incomplete: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        """`named` are the keys of the streams that have a name. `incomplete` is as in `Planning`."""
        self.tables, self.rules, self.incomplete = tables, rules, incomplete or {}
        self.tree = chains.without_pivots(rewrite.simplified(parse(sql)), tables)
        self._registered = tuple((blocks.registered_name(name), table) for name, table in tables.items())
        self.paths = [tree.path(node) for node in self.tree.walk() if tree.is_reference(node)]
        self.names = {word.lower() for path in (*self.paths, self._listed()) for word in path}
        self._chains = chains.split(self.tree, tables, named)
        self.streams = self._chains.streams  # what the query calls each stream that it reads, by key
        self._uses = list(chains.paths(self._chains.last))
        self.times = {path[-1].lower() for path in map(tree.path, self._times()) if path}

    @property
    def aliases(self) -> dict[str, set[str]]:
        """The names under which each stream is read."""
        return {key: {tables[0].alias for each, tables in self._uses if each == key} for key in self.streams}

    def _times(self) -> Iterator[tree.Node]:
        """Each expression that may be an event time."""
        for node in self.tree.walk():
            if windows.is_call(node):
                yield from node.expressions[:1]
            elif isinstance(node, exp.Window):
                yield from (term.this for term in tree.orders(node)[:1] if not term.args.get("desc"))
            elif tree.kind(node) in _ORDERING and len(self._uses) > 1:
                columns = [each for each in node.walk() if tree.is_reference(each)]
                if len({tree.path(each)[0] for each in columns}) > 1:
                    yield from columns
            elif isinstance(node, exp.Join) and node.method == "ASOF":
                yield from (tree.column(name.name) for name in (node.args.get("using") or [])[-1:])

    def _listed(self) -> Iterator[str]:
        """The names that are in no expression."""
        yield from (name.name for join in self.tree.find_all(exp.Join) for name in join.args.get("using") or [])
        for star in self.tree.find_all(exp.Star):
            details = star.meta["details"]
            yield from (details.table, *details.replaced, *(name for _, name in details.excluded))

    @property
    def versions(self) -> dict[str, int]:
        """Of each user's aggregate that it calls."""
        bases = [chain.base for node in self.tree.find_all(tree.Call) if (chain := calls.chain_of(node))]
        return {base.name: base.version for base in bases if base.version is not None}

    def mentioned(self, stream: str) -> set[str] | None:
        """Every name that may be a source column, in lower case, or None if the query may take them all."""
        names = self.names if len(self.streams) == 1 else self._names_for(stream)
        return names if all(_names_its_columns(tables) for key, tables in self._uses if key == stream) else None

    def use(self, stream: str) -> ColumnUsage:
        """Return what the query takes of a stream's records."""
        whole = {path[-1].lower() for path in self.paths} | {name.lower() for name in self._listed() if name}
        fields = collections.defaultdict[str, dict[str, str]](dict)
        for outer, inner in (pair for path in self.paths for pair in itertools.pairwise(path)):
            fields[outer.lower()].setdefault(inner.lower(), inner)
        picked = {name: tuple(inner.values()) for name, inner in fields.items()}
        return ColumnUsage(frozenset(self.names), frozenset(whole), self.mentioned(stream) is None, picked)

    def _names_for(self, stream: str) -> set[str]:
        """Less those that only ever follow the name of another stream."""
        own = {table.alias for key, tables in self._uses if key == stream for table in tables}
        others = {tables[0].alias for key, tables in self._uses if key != stream} - own
        others -= {fold(each.alias) for each in self.tree.find_all(exp.Subquery, exp.Alias)}
        foreign = {word.lower() for path in self.paths if fold(path[0]) in others for word in path[1:]}
        shared = {word.lower() for path in self.paths if fold(path[0]) not in others for word in path}
        return self.names - (foreign - shared - {word.lower() for word in self._listed()})

    def plan(self, columns: Mapping[str, Mapping[str, str]], liveness: Liveness = Liveness.NONE) -> Plan:
        """`columns` are each stream's, with their types."""
        with self._lowered(columns, liveness) as built:
            return self._plan(built)

    def plan_as_version_1(self, columns: Mapping[str, str]) -> Plan:
        """With the state tables that format version 1 has for the query. It serves only to describe those."""
        with self._lowered({SOURCE: columns}, Liveness.NONE) as built:
            built.operators = version1.renumbered(built)
            return self._plan(built)

    @contextlib.contextmanager
    def _lowered(self, columns: Mapping[str, Mapping[str, str]], liveness: Liveness) -> Iterator[Builder]:
        read = {key: self._read(key, columns[key]) for key in self.streams}
        with scratch().cursor() as con:
            try:
                for name, table in self._registered:
                    table.register(con, name)
                yield self._built(
                    Planning(read, Describer(con, self._chains.ctes), self.rules, self.incomplete), liveness
                )
            except duckdb.Error as error:
                listed = " ".join(self._listing(key, columns[key]) for key in self.streams)
                raise bind_error(error, f"{listed} The schema option sets types.") from error

    def _read(self, stream: str, columns: Mapping[str, str]) -> dict[str, str]:
        mentioned = self.mentioned(stream)
        return {name: kind for name, kind in columns.items() if mentioned is None or name.lower() in mentioned}

    def _listing(self, stream: str, columns: Mapping[str, str]) -> str:
        listed = commas(f"{name} {kind}" for name, kind in list(columns.items())[:50]) or "none yet"
        whose = "The source's columns" if list(self.streams) == [SOURCE] else f"The columns of {self.streams[stream]}"
        return f"{whose} are: {listed}."

    def _built(self, planning: Planning, liveness: Liveness) -> Builder:
        try:
            return lower(planning, liveness, self._chains.last)
        except Reconsider as other:
            return self._built(Planning(planning.columns, planning.describer, other.rules, self.incomplete), liveness)

    def _plan(self, built: Builder) -> Plan:
        graph = Graph(tuple(built.all_operators()))
        programs = {key: self._program(built.planning, graph, key) for key in self.streams}
        # A column that has only been NULL will get values, and until then it is text.
        is_pending = any(datatypes.has_unknown(kind) for each in programs.values() for kind in each.columns.values())
        types = (datatypes.storable(kind) if is_pending else str(kind) for _, kind in built.result)
        return Plan(graph, programs, tuple(name for name, _ in built.result), tuple(types))

    def _program(self, planning: Planning, graph: Graph, stream: str) -> Program:
        uses, claim = [use for use in planning.uses if use.stream == stream], planning.times.get(stream)
        scan = uses[0].operators[0]
        return Program(
            scan.name,
            scan.shape.columns,
            graph.shares(scan.name),
            tracing.event_time(claim.blocks, claim.time) if claim else None,
            tracing.suspects([block for block in uses[0].row_blocks if block.input.name in graph.rows_on_workers]),
            self._registered,
            tuple(planning.describer.functions.values()),
            planning.describer.has_one_offs,
            # A row is late for the whole query or for none of it.
            rejects_at_once=bool(claim) and len({use.timeliness for use in uses}) > 1,
        )


def _names_its_columns(tables: Sequence[exp.Table]) -> bool:
    """Whether the SELECTs that a stream's rows enter as these tables take only the columns that they name."""
    for source in tables:
        select = source.parent_select
        assert select
        is_only_tested = select.parent is not None and select.parent.name.startswith("EXISTS")
        clauses = [] if is_only_tested else tree.after_grouping(select)
        own = list(tree.local(*clauses, select.args.get("where"), select.args.get("group")))
        stars = [node.meta["details"] for node in own if tree.is_expanding_star(node)]
        is_by_place = source.alias_column_names or any(tree.kind(node) == "POSITIONAL_REFERENCE" for node in own)
        is_whole_row = any(tree.bare_name(node) == source.alias and tree.is_reference(node) for node in own)
        is_natural = any(join.method == "NATURAL" for join in select.find_all(exp.Join))
        if is_by_place or is_whole_row or is_natural or any(star.is_columns or star.renames for star in stars):
            return False
        if not stars:
            return True
        if needs_many_rows(select):
            return False
    return False
