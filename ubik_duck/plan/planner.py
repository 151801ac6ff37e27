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
from ..errors import UbikError, within
from ..formats.changes import APPENDS, HIDDEN, ChangeFormat
from ..operators.graph import Graph
from ..operators.program import Program
from ..operators.timeliness import Timeliness, need_time
from ..syntax import relations
from ..syntax.describe import Describer, bind_error
from ..syntax.query import Query
from ..syntax.script import Kind
from . import names, tracing
from .bind import Bound, Types, bind
from .flow import Flow, Lowering
from .node import Block, Context, Node, upstream
from .output import KeptTable, Output, Plan
from .rules.scan import Scan
from .rules.table import shared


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
    outputs: tuple[str, ...] = (RESULT,)  # the ids of the copies and the last SELECT, in the script's order

    @staticmethod
    def of(job: Job, query: Query) -> Planner:
        """Return the planner that goes by a job's record."""
        rules = job.state_ttl, job.overs_by_time, job.shares_ctes, job.by_whole_keys
        return Planner(query, *rules, job.steps, job.incomplete, job.changes, tuple(job.outputs))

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
                yield self._lower(bind(self.query, read, describer, context, shares=self.shares_ctes), describer, steps)
            except (duckdb.Error, UbikError) as error:
                with within(next(iter(getattr(error, "__notes__", ())), "")):
                    if isinstance(error, UbikError):
                        raise
                    listed = " ".join(self._listing(key, types[key]) for key in self.query.streams)
                    columns = [name for key in self.query.streams for name in types[key] if name not in HIDDEN]
                    raise bind_error(error, f"{listed} The schema option sets types.", columns) from error

    def _lower(self, bound: Bound, describer: Describer, steps: Steps) -> Plan:
        nodes, flows, ids = upstream(bound.results), dict[Node, Flow](), names.Names(steps)
        demands, script = _demands(nodes, bound.results), self.query.script
        for node in nodes:
            demand = demands[node]
            lateness = {each for later in demand.lateness for each in node.lateness(later)[:1]}
            agreed = lateness.pop() if len(lateness) == 1 else None
            needs_time, place = need_time(demand.lateness), bound.places.get(node, "")
            lowering = Lowering(describer, ids, self.incomplete, agreed, needs_time, demand.is_blocked, place)
            flows[node] = node.lower([flows[block.input] for block in node.reads], lowering)
            if script.has_named_results and demand.readers > 1:
                flows[node] = shared(node, flows[node], lowering)
        graph = Graph(tuple({each.name: each for node in bound.results for each in flows[node].operators}.values()))
        programs = {}
        for scan in (node for node in nodes if isinstance(node, Scan)):
            name, claim, rules = flows[scan].name, bound.context.times.get(scan.stream), demands[scan].lateness
            programs[scan.stream] = Program(
                scan=name,
                columns={column.name: str(column.type) for column in scan.properties.columns},
                steps=graph.shares(name),
                time=tracing.time_query(claim, name) if claim else None,
                suspects=tracing.suspects(_first_path(scan, nodes), name),
                tables=tuple((relations.registered_name(name), table) for name, table in self.query.tables.items()),
                functions=tuple(describer.functions.values()),
                python_functions=script.python_functions,
                has_one_offs=describer.has_one_offs,
                settings=script.settings,
                gate=Timeliness.by_row(needs_time=need_time(rules)) if claim and len(rules) > 1 else None,
            )
        programs = {key: programs[key] for key in self.query.streams}
        outputs, tables, output_ids = {}, {}, iter(self.outputs)
        for statement, node in zip(script.results, bound.results, strict=True):
            if statement.kind is Kind.TABLE:
                tables[statement.name] = KeptTable(flows[node].name, flows[node.reads[0].input], node.properties)
            else:
                name = next(output_ids)
                outputs[name] = Output.of(name, node, flows[node], programs.values())
        return Plan(graph, programs, outputs, tables, is_script=script.has_named_results)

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
    readers: int = 0


def _demands(nodes: list[Node], results: list[Node]) -> Mapping[Node, _Demand]:
    demands = collections.defaultdict(_Demand, {node: _Demand({None}, is_blocked=False) for node in results})
    for node in reversed(nodes):
        is_blocked = len(node.reads) == 1 and (node.properties.changes or demands[node].is_blocked)
        for block in node.reads:
            demands[block.input].readers += 1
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
