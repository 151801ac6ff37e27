"""A graph of operators while it is being planned."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from sqlglot import exp

from ..duck import datatypes
from ..duck.quoting import unique
from ..operators.base import Operator, Shape
from ..operators.columns import POSITION, PREFIX, TIME, WATERMARK, scope_names
from ..operators.deduplicate import Deduplicate
from ..operators.project import Project
from ..operators.scan import Scan
from . import tree
from .bind import Block
from .describe import Columns, Describer
from .grouping import Grouping, Timing
from .ordering import Reach
from .tree import Node

Op = TypeVar("Op", bound=Operator)
CARRIED = (POSITION, TIME, WATERMARK)  # from the scan to the first aggregate


Scope = dict[str, str]  # the columns that say which scope a row is in, and what each means


@dataclass(frozen=True)
class Time:
    """An expression over a block's rows."""

    block: Block
    expression: Node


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


class Builder:
    def __init__(
        self, columns: Mapping[str, str], describer: Describer, liveness: Liveness, rules: EventTimeRules
    ) -> None:
        self.describer, self.liveness, self.rules = describer, liveness, rules
        self.scope: Scope | None = None  # of the last operator; None if that retracts nothing
        self.operators: list[Operator] = []
        self.row_blocks: list[Block] = []  # all that take the source's rows one at a time
        self.time: Time | None = None  # that an OVER on the source's rows has made the job's
        self.groupings: list[Grouping] = []
        self.labelled: Timing | None = None  # a window in a FROM before the first aggregate
        self.result: Columns = []  # of the last SELECT, under the names that DuckDB gives them
        typed = [*columns.items(), *((name, "BIGINT") for name in CARRIED)]
        self.add(Scan(name=self.name("scan"), shape=Shape(dict(columns))), [(n, datatypes.parse(t)) for n, t in typed])

    @property
    def last(self) -> Operator:
        return self.operators[-1]

    @property
    def types(self) -> dict[str, datatypes.Type]:
        """Of all the last operator's columns."""
        return dict(zip(unique(name for name, _ in self._columns), (kind for _, kind in self._columns), strict=True))

    @property
    def event_time(self) -> Time | None:
        """The job's, which the watermark follows."""
        timing = self.groupings[0].timing if self.groupings else None
        return self.time or (Time(timing.block, timing.time) if timing else None)

    @property
    def waits(self) -> bool:
        """Whether a step so far needs the whole result."""
        return any(each.waits for each in self.of_kind(Project))

    def of_kind(self, kind: type[Op]) -> list[Op]:
        return [operator for operator in self.operators if isinstance(operator, kind)]

    def name(self, kind: str) -> str:
        """Part of the checkpoint's format, for an operator that has state."""
        return f"{kind}_{1 + sum(operator.name.startswith(kind) for operator in self.operators)}"

    def add(self, operator: Operator, columns: Columns) -> None:
        """`columns` are all of its output's, hidden ones too."""
        self.operators.append(operator)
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
        shape = replace(block.input.shape, columns=visible(columns), roles=roles)
        project = Project(
            name=self.name("project"),
            inputs=(self.last.name,),
            shape=replace(shape, keys=None) if block.fans_out and self.liveness is not Liveness.NONE else shape,
            sql=sql,
            compares=reach.compares,
            waits=reach.waits,
            reads_tables=sum(isinstance(table.this, exp.Identifier) for table in select.find_all(exp.Table)) > 1,
            filters=block.fans_out or bool(select.args.get("where")),
            is_cheap=not block.fans_out and not any(clause.find(exp.Query) for clause in select.iter_expressions()),
        )
        self.add(project, columns)

    def reject_unless(self, is_timely: str) -> None:
        """For the step that rows can be late for. A row that it rejects is not the first of its key."""
        self.operators = [
            replace(each, is_timely=is_timely) if isinstance(each, Deduplicate) else each for each in self.operators
        ]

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
