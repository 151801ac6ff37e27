"""The way into the planner: a query, which can be planned for any types of its streams' columns."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

import duckdb

from ..checkpoint.identity import Job, Steps
from ..checkpoint.progress import RESULT, SOURCE
from ..duck.engine import scratch
from ..duck.quoting import commas
from ..duck.results import OP
from ..duck.typed_table import TypedTable
from ..formats.changes import APPENDS, HIDDEN, ChangeFormat
from ..operators.graph import Graph
from ..operators.program import Program
from ..operators.timeliness import Timeliness, need_time
from ..syntax import relations
from ..syntax.describe import Describer, bind_error
from ..syntax.query import Query
from . import names, tracing
from .bind import Types, bind
from .flow import Flow, Lowering
from .node import Block, Context, Node
from .output import Output, Plan
from .rules.scan import Scan


@dataclass(frozen=True)
class Planner:
    """A query, with all else that decides its plan. No option that says how results are emitted is among that."""

    query: Query
    ttl: int | None = None  # state_ttl
    overs_by_time: bool = True  # whether an OVER that ascends in time is final
    shares_ctes: bool = True
    by_whole_keys: bool = False
    steps: Steps = field(default_factory=dict)  # a checkpoint's
    incomplete: Mapping[str, Collection[str]] = field(default_factory=dict)  # by aggregate, calls that some groups lack
    changes: Mapping[str, ChangeFormat] = field(default_factory=dict)  # of the streams for which that is said

    @staticmethod
    def of(job: Job, query: Query) -> Planner:
        """Return the planner that goes by a job's record."""
        rules = job.state_ttl, job.overs_by_time, job.shares_ctes, job.by_whole_keys
        return Planner(query, *rules, job.steps, job.incomplete, job.changes)

    @staticmethod
    def for_stored(job: Job) -> Planner:
        """Return the planner of a checkpoint's own query, with empty stand-ins for its tables."""
        tables = {name: TypedTable.empty(columns) for name, columns in job.tables.items()}
        return Planner.of(job, Query(job.sql, tables, job.sources.keys() - {SOURCE}))

    def plan(self, types: Types) -> Plan:
        with self.planning(types) as plan:
            return plan

    def planning(self, types: Types) -> contextlib.AbstractContextManager[Plan]:
        """Return a context with the plan, whose blocks can meanwhile still ask DuckDB for types."""
        steps = names.by_number(self.steps)
        if names.has_twins(steps):
            with self._planning(types, steps) as trial:
                steps = names.rematched(steps, trial.steps)
        return self._planning(types, steps)

    @contextlib.contextmanager
    def _planning(self, types: Types, steps: Steps) -> Iterator[Plan]:
        changes = {key: self._changes_of(key, types[key]) for key in self.query.streams}
        read = {key: self._read(key, types[key], changes[key]) for key in self.query.streams}
        context = Context(
            changes=changes,
            ttl=self.ttl,
            overs_by_time=self.overs_by_time,
            results_by_time=self.overs_by_time,
            by_whole_keys=self.by_whole_keys,
        )
        with scratch().cursor() as con:
            describer = Describer(con, self.query.sources.ctes)
            try:
                for name, table in self.query.tables.items():
                    table.register(con, relations.registered_name(name))
                result, context = bind(self.query, read, describer, context, shares=self.shares_ctes)
                yield self._lower(result, context, describer, names.Names(steps))
            except duckdb.Error as error:
                listed = " ".join(self._listing(key, types[key]) for key in self.query.streams)
                raise bind_error(error, f"{listed} The schema option sets types.") from error

    def _lower(self, result: Node, context: Context, describer: Describer, ids: names.Names) -> Plan:
        nodes, flows = result.upstream(), dict[Node, Flow]()
        demands = _demands(nodes)
        for node in nodes:
            lateness = {each for later in demands[node].lateness for each in node.lateness(later)[:1]}
            agreed = lateness.pop() if len(lateness) == 1 else None
            lowering = Lowering(
                describer, ids, self.incomplete, agreed, need_time(demands[node].lateness), demands[node].is_blocked
            )
            flows[node] = node.lower([flows[block.input] for block in node.reads], lowering)
        graph, programs = Graph(flows[result].operators), {}
        for scan in (node for node in nodes if isinstance(node, Scan)):
            name, claim, rules = flows[scan].name, context.times.get(scan.stream), demands[scan].lateness
            programs[scan.stream] = Program(
                scan=name,
                columns={column.name: str(column.type) for column in scan.properties.columns},
                steps=graph.shares(name),
                time=tracing.time_query(claim, name) if claim else None,
                suspects=tracing.suspects(_first_path(scan, nodes), name),
                tables=tuple((relations.registered_name(name), table) for name, table in self.query.tables.items()),
                functions=tuple(describer.functions.values()),
                has_one_offs=describer.has_one_offs,
                gate=Timeliness.by_row(needs_time=need_time(rules)) if claim and len(rules) > 1 else None,
            )
        programs = {key: programs[key] for key in self.query.streams}
        return Plan(graph, programs, {RESULT: Output.of(result, flows[result], programs.values())})

    def _changes_of(self, stream: str, columns: Mapping[str, str]) -> ChangeFormat:
        """Return how a stream's records are read. Unless that is said, they are changes if they look like our own."""
        are_ours = next(iter(columns), None) == OP and OP not in self.query.names
        return self.changes.get(stream, ChangeFormat("op") if are_ours else APPENDS)

    def _read(self, stream: str, columns: Mapping[str, str], changes: ChangeFormat) -> dict[str, str]:
        if (mentioned := self.query.mentioned(stream)) is None:
            return dict(columns)
        return {
            name: kind for name, kind in columns.items() if name.lower() in mentioned or name.lower() in changes.columns
        }

    def _listing(self, stream: str, columns: Mapping[str, str]) -> str:
        streams, listed = (
            self.query.streams,
            commas(f"{name} {kind}" for name, kind in list(columns.items())[:50] if name not in HIDDEN),
        )
        whose = "The source's columns" if list(streams) == [SOURCE] else f"The columns of {streams[stream]}"
        return f"{whose} are: {listed or 'none yet'}."


@dataclass
class _Demand:
    """What the readers of a node ask of it."""

    lateness: set[Timeliness | None] = field(default_factory=set)
    is_blocked: bool = True


def _demands(nodes: list[Node]) -> Mapping[Node, _Demand]:
    demands = collections.defaultdict(_Demand, {nodes[-1]: _Demand({None}, is_blocked=False)})
    for node in reversed(nodes):
        is_blocked = len(node.reads) == 1 and (node.properties.changes or demands[node].is_blocked)
        for later in demands[node].lateness:
            for block, lateness in zip(node.reads, node.lateness(later), strict=True):
                demands[block.input].lateness.add(lateness)
                demands[block.input].is_blocked &= is_blocked
    return demands


def _first_path(scan: Node, nodes: list[Node]) -> list[Block]:
    """Return the blocks that a worker runs on a stream's rows, for the first node that reads it."""
    path, last = [], scan
    for node in nodes:
        if block := next((block for block in node.reads if block.input is last), None):
            path.append(block)
            arrivals, last = node.properties.arrivals, node
            if len(node.reads) > 1 or not (arrivals and arrivals.on_workers):
                break
    return [block for block in path if block.items]
