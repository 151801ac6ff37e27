"""A graph of operators while it is being planned."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from sqlglot import exp

from ..duck import datatypes
from ..duck.quoting import unique
from ..operators.admit import Admit
from ..operators.aggregate import GroupAggregate
from ..operators.base import Operator, Shape
from ..operators.columns import ORDER, POSITION, PREFIX, TIME, WATERMARK, scope_names
from ..operators.deduplicate import Deduplicate
from ..operators.graph import Graph
from ..operators.project import Project
from ..operators.scan import Scan
from ..operators.timeliness import BY_ROW, Timeliness
from . import screens, tree
from .bind import Block, Time
from .describe import Columns, Describer
from .grouping import Grouping, Timing
from .ordering import Reach
from .tree import Node

Op = TypeVar("Op", bound=Operator)
CARRIED = (POSITION, TIME, WATERMARK)  # from the scan to the first aggregate
_LIST_MAKERS = ("range", "generate_series", "repeat", "list_resize", "array_resize")
_UNKNOWN_LENGTH = 2**16


Scope = dict[str, str]  # the columns that say which scope a row is in, and what each means


class Liveness(enum.Enum):
    """How a result that later rows can revise is kept up to date."""

    NONE = enum.auto()  # it waits for a flush, or its groups are given again and nothing is retracted
    GROUPS = enum.auto()  # each group that is given again, of a window too, retracts its earlier rows
    ALL = enum.auto()  # every step that would wait for a flush retracts; windows are given as they close


@dataclass(frozen=True)
class EventTimeRules:
    """Where event time makes a step final, besides the first window and a coarser TUMBLE."""

    over_rows: bool = True  # an OVER on the source's rows
    over_results: bool = True  # an OVER, or any window, on a window's results
    ttl: int | None = None  # state_ttl
    splits_arrivals: bool = True  # that applies to a deduplication by arrival too


class Reconsider(Exception):
    """A later block shows that an earlier one cannot go by event time. The query is to be lowered by other rules."""

    def __init__(self, rules: EventTimeRules) -> None:
        self.rules = rules


@dataclass(frozen=True)
class Claim:
    """A stream's event time."""

    stream: str
    blocks: tuple[Block, ...]  # that lead from its scan to the time's
    time: Time
    origin: Node  # the expression over the stream's own columns


@dataclass(frozen=True)
class JoinTime:
    """An expression over a join's rows that its watermark holds for."""

    side: int
    is_always_there: bool  # else it is NULL in a row that lacks the side


@dataclass
class Planning:
    """What the chains of one query share."""

    columns: Mapping[str, Mapping[str, str]]  # of each stream
    describer: Describer
    rules: EventTimeRules
    incomplete: Mapping[str, Sequence[str]]  # by aggregate, the calls that some groups have no state for
    names: set[str] = field(default_factory=set)  # of the operators so far
    uses: list[Builder] = field(default_factory=list)  # the chains that start at a scan
    times: dict[str, Claim] = field(default_factory=dict)


class Builder:
    """One chain of operators. It starts at a scan, or at a join or a union of the chains `upstream`."""

    def __init__(
        self, planning: Planning, liveness: Liveness, upstream: Sequence[Builder] = (), *, has_results: bool = False
    ) -> None:
        self.planning, self.describer, self.rules = planning, planning.describer, planning.rules
        self.liveness, self.upstream = liveness, upstream
        self.operators: list[Operator] = []
        self.has_results = has_results  # whether the rows are an aggregate's or may change, and have ORDER alone
        self.scope: Scope | None = None  # of the last operator; None if that retracts nothing
        self.row_blocks: list[Block] = []  # all that take the chain's first rows one at a time
        self.groupings: list[Grouping] = []
        self.labelled: Timing | None = None  # a window that the rows are in before the first aggregate
        self.result: Columns = []  # of the last SELECT, under the names that DuckDB gives them
        self.timeliness: Timeliness | None = None  # of the step that rejects late rows
        self.orders_rows = False  # whether that is an OVER
        # Where event time comes from: one of these three.
        self.stream: str | None = None
        self.branches: list[tuple[Builder, Block]] = []  # of a union, each with the block that feeds it
        self.join_times: dict[Node, JoinTime] = {}

    @staticmethod
    def at_scan(planning: Planning, liveness: Liveness, stream: str) -> Builder:
        graph, columns = Builder(planning, liveness), planning.columns[stream]
        scans = (use.operators[0] for use in planning.uses if use.stream == stream)
        scan = next(scans, None) or Scan(name=graph.name("scan"), shape=Shape(dict(columns)), stream=stream)
        typed = [*columns.items(), *((name, "BIGINT") for name in CARRIED)]
        graph.add(scan, [(name, datatypes.parse(kind)) for name, kind in typed])
        graph.stream = stream
        planning.uses.append(graph)
        return graph

    @staticmethod
    def after(upstream: Sequence[Builder], *, has_results: bool = False) -> Builder:
        return Builder(upstream[0].planning, upstream[0].liveness, upstream, has_results=has_results)

    def all_operators(self) -> list[Operator]:
        """With those upstream, each after its inputs."""
        below = (operator for graph in self.upstream for operator in graph.all_operators())
        return list({operator.name: operator for operator in (*below, *self.operators)}.values())

    @property
    def last(self) -> Operator:
        return self.operators[-1]

    @property
    def types(self) -> dict[str, datatypes.Type]:
        """Of all the last operator's columns."""
        return dict(zip(unique(name for name, _ in self._columns), (kind for _, kind in self._columns), strict=True))

    @property
    def waits(self) -> bool:
        """Whether a step so far needs the whole result."""
        return any(each.waits for each in self.operators)

    @property
    def changes(self) -> bool:
        """Whether later rows can revise the rows so far."""
        if self.liveness is Liveness.ALL:
            return self.scope is not None
        return self.waits or any(not each.shape.window for each in self.of_kind(GroupAggregate)[:1])

    @property
    def is_on_workers(self) -> bool:
        return self.last.name in Graph(tuple(self.all_operators())).rows_on_workers

    @property
    def row_items(self) -> list[Node]:
        """All that `row_blocks` select."""
        return [item for block in self.row_blocks for item in block.items]

    @property
    def carried(self) -> tuple[str, ...]:
        """The hidden columns that go from the chain's start to its first aggregate."""
        return CARRIED if self.stream is not None else (*CARRIED, ORDER)

    def arrival(self, block: Block) -> str:
        """SQL for the order of a block's rows."""
        if self.has_results:
            return ORDER
        own = POSITION if self.stream is not None else ORDER
        fans_out = any(each.fans_out for each in (*self.row_blocks, block))
        return f"struct_pack(p := {own}, n := row_number() OVER ())" if fans_out else own

    def of_kind(self, kind: type[Op]) -> list[Op]:
        return [operator for operator in self.operators if isinstance(operator, kind)]

    def name(self, kind: str) -> str:
        """Part of the checkpoint's format, for an operator that has state."""
        return f"{kind}_{1 + sum(name.startswith(kind) for name in self.planning.names)}"

    def add(self, operator: Operator, columns: Columns) -> None:
        """`columns` are all of its output's, hidden ones too."""
        self.operators.append(operator)
        self.planning.names.add(operator.name)
        self._columns = columns
        self.describer.declare(operator.name, columns)

    def append(self, kind: type[Operator], name: str, **fields: Any) -> None:
        """Adds an operator that passes on some of the last one's rows, as they are."""
        self.add(kind(name=self.name(name), inputs=(self.last.name,), shape=self.last.shape, **fields), self._columns)

    def project(
        self, block: Block, select: exp.Select, reach: Reach | None = None, roles: dict[str, str] | None = None
    ) -> None:
        """`select` gives the block's columns, and perhaps hidden ones after those."""
        sql, reach = self.describer.text(select), reach or Reach()
        columns = self.describer.columns(sql)
        self.result = [(name, kind) for name, kind in columns if not name.startswith(PREFIX)]
        if roles is None:
            names = unique(item.alias for item in block.items)
            roles = {
                name: role for name, item in zip(names, block.items, strict=True) if (role := block.role(item.this))
            }
        shape = replace(block.input.shape, columns=visible(columns), roles=roles, labels={})
        name = self.name("project")
        project = Project(
            name=name,
            inputs=(self.last.name,),
            shape=replace(shape, keys=None) if block.fans_out and self.liveness is not Liveness.NONE else shape,
            sql=sql,
            compares=reach.compares,
            waits=reach.waits,
            reads_tables=sum(isinstance(table.this, exp.Identifier) for table in select.find_all(exp.Table)) > 1,
            filters=block.fans_out or bool(select.args.get("where")),
            is_cheap=not block.fans_out and not any(clause.find(exp.Query) for clause in select.iter_expressions()),
            fans_out=block.fans_out,
            longest_list=self._longest_list(block),
            stages=() if self.is_on_workers else screens.stages(name, block, select),
        )
        self.add(project, columns)

    def _longest_list(self, block: Block) -> int:
        """Estimate the longest list that a block makes from a number. Any other list was as long in the source."""
        lengths = [self.labelled.window.overlap] if self.labelled and block.fans_out else []
        for node in block.select.walk() if block.fans_out else ():
            if tree.function_name(node) in _LIST_MAKERS:
                numbers = (tree.integer(each) for each in node.expressions)
                lengths += (_UNKNOWN_LENGTH if number is None else number for number in numbers)
        return max(lengths, default=0)

    def reject_unless(self, timeliness: Timeliness) -> None:
        """For the first step that rows can be late for. A row that it rejects is not the first of its key."""
        if self.timeliness or self.has_results:
            return
        self.timeliness = timeliness = BY_ROW if self.of_kind(Admit) else timeliness
        self.revise(Deduplicate, is_timely=timeliness.is_timely)
        self.revise(Admit, timeliness=timeliness)
        for branch, _ in self.branches:
            branch.reject_unless(timeliness)

    def revise(self, kind: type[Operator], **fields: Any) -> None:
        self.operators = [replace(each, **fields) if isinstance(each, kind) else each for each in self.operators]

    def shown(self) -> str:
        """The name of a view like the last operator, but without hidden columns that a NATURAL JOIN would match."""
        columns = [(name, kind) for name, kind in self._columns if not name.startswith(PREFIX)]
        self.describer.declare(name := f"{self.last.name}_shown", columns or self._columns)
        return name

    def carry_scope(self) -> list[Node]:
        """What a SELECT over the last operator must add to its own columns. The scope is in those from then on."""
        if self.scope is None:
            return []
        carried = dict(zip(scope_names(len(self.scope)), self.scope.items(), strict=True))
        self.scope = {name: means for name, (_, means) in carried.items()}
        return [tree.named(tree.column(column), name) for name, (column, _) in carried.items()]

    def stand_in(self, select: exp.Select) -> Operator:
        """For a SELECT that is not lowered yet, so that the one above it can be bound."""
        self.describer.declare(name := f"{PREFIX}stand_in", columns := self.describer.columns(select))
        return Scan(name=name, shape=Shape(visible(columns)))


def visible(columns: Columns) -> dict[str, str]:
    """Under the names that they have in a subquery."""
    named = zip(unique(name for name, _ in columns), columns, strict=True)
    return {name: str(kind) for name, (_, kind) in named if not name.startswith(PREFIX)}
