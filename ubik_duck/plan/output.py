"""A plan and its outputs. A query has one plan, and an output's `Mode` says only when it is drained and how."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import pyarrow as pa

from ..checkpoint import outbox, provisional, rejects
from ..checkpoint.identity import Steps
from ..checkpoint.manifest import Manifest
from ..checkpoint.progress import RESULT
from ..duck import datatypes
from ..duck.quoting import commas
from ..duck.results import Results
from ..operators.aggregate import GroupAggregate, Trigger
from ..operators.arrange import Arrange
from ..operators.base import Operator, Relation, Retention
from ..operators.changelog import Changelog
from ..operators.columns import PREFIX, key_names
from ..operators.current_rows import CurrentRows
from ..operators.graph import Graph
from ..operators.limit import Limit
from ..operators.program import Program
from ..operators.recompute import Recompute
from ..operators.totals import Totals
from ..operators.windows import Window
from .flow import Flow
from .names import step_of
from .node import Node, Properties
from .properties import Column, Key
from .rules.aggregate import Aggregate
from .rules.arrange import key_column

Op = TypeVar("Op", bound=Operator)


class Pace(enum.Enum):
    """When the results that later rows can revise are given."""

    WHOLE = enum.auto()  # at the end of a run, all at once. Until then each step holds what it has.
    FLUSH = enum.auto()  # at the end of a run, the groups that have changed
    BATCH = enum.auto()  # after each batch, whatever has changed. A window counts once it closes.
    EARLY = enum.auto()  # the same for a query that is one GROUP BY, whose open windows count too


class Amendment(enum.Enum):
    """How the results that were open at the end of one run give way to those of the next."""

    NONE = enum.auto()  # none are given, or no run follows
    ADD = enum.auto()  # they stay, and only the rows that differ from them are given
    RETRACT = enum.auto()  # the same, with a delete for each that no longer holds
    CUT = enum.auto()  # they are cut off the sink's end, and all that is open is given again
    REPLACE = enum.auto()  # the whole result takes the place of the last


@dataclass(frozen=True)
class Mode:
    pace: Pace = Pace.FLUSH
    retracts: bool = False  # a `Changelog` gives net deletes and inserts
    amendment: Amendment = Amendment.NONE


_LIVE = Mode(Pace.BATCH, retracts=True)


@dataclass(frozen=True)
class Output:
    """A result that goes to a sink or to the caller."""

    name: str  # its id in the checkpoint
    node: Node
    operator: str  # that gives the node's rows
    names: tuple[str, ...]
    types: tuple[str, ...]
    upsert_key: tuple[Column, ...]  # the hidden columns that follow the result's
    mode: Mode = Mode()

    @staticmethod
    def of(name: str, node: Node, flow: Flow, programs: Iterable[Program]) -> Output:
        columns = [(name, kind) for name, kind in flow.columns if not name.startswith(PREFIX)]
        # A column that has only been NULL will get values, and until then it is text.
        is_pending = any(datatypes.has_unknown(kind) for each in programs for kind in each.columns.values())
        types = tuple(datatypes.storable(kind) if is_pending else str(kind) for _, kind in columns)
        key = tuple(Column(name, flow.types[name], lineage) for name, lineage in flow.key.items())
        return Output(name, node, flow.name, tuple(each for each, _ in columns), types, key)

    @property
    def properties(self) -> Properties:
        return self.node.properties

    @property
    def retracts(self) -> bool:
        return self.mode.retracts

    @property
    def changelog(self) -> str:
        """The name of its `Changelog`, if it has one."""
        return "changes_1" if self.name == RESULT else f"changes_{self.name}"

    @property
    def last(self) -> str:
        """The operator whose rows go into its outbox."""
        return self.changelog if self.retracts else self.operator

    def tables(self) -> Manifest:
        """Return the tables of its results on their way out."""
        types, is_compared = self.stored_types, self.mode.amendment in (Amendment.ADD, Amendment.RETRACT)
        return (*[provisional.table(self.name, types)] * is_compared, outbox.table(self.name, types))

    @functools.cached_property
    def key_columns(self) -> tuple[int, ...] | None:
        """The columns by which a result takes the place of earlier ones, if it selects them all."""
        is_unique = self.retracts or self.mode.pace is Pace.BATCH or self.mode.amendment is Amendment.RETRACT
        return self.places(self.properties.unique_key if is_unique else self.properties.group_key)

    def places(self, key: Key | None) -> tuple[int, ...] | None:
        return key.places(self.properties.columns) if key else None

    @property
    def stored_types(self) -> tuple[str, ...]:
        return tuple(datatypes.storable(datatypes.parse(kind)) for kind in self.types)

    @functools.cached_property
    def schema(self) -> pa.Schema:
        return Results.none(self.names, self.types).arrow().schema

    def query(self, rows: Relation) -> str:
        """Return a query for the result's columns, of the rows that the last operator gives."""
        columns = commas(f"#{number + 1}" for number in range(len(self.names)))
        return rows.query(f"SELECT {columns} FROM {rows.name}" if self.upsert_key else "")


@dataclass(frozen=True)
class KeptTable:
    """A table of a script."""

    operator: str  # that keeps it
    origin: Flow  # which the statements that name it read
    properties: Properties


@dataclass(frozen=True)
class Plan:
    """The operators of a query or a script. Those of a script are all live, whatever the modes of its outputs."""

    graph: Graph
    programs: Mapping[str, Program]  # what the workers run, by stream
    outputs: Mapping[str, Output]
    tables: Mapping[str, KeptTable] = field(default_factory=dict)
    is_script: bool = False

    def only(self, name: str) -> Plan:
        """Return the part of the plan that gives one output."""
        output = self.outputs[name]
        return replace(self, graph=self.graph.up_to(output.last), outputs={name: output}, tables={})

    @property
    def result(self) -> Output:
        """The output of a plan that has only one."""
        (output,) = self.outputs.values()
        return output

    @property
    def any_program(self) -> Program:
        """One stream's program, for the tables, functions and settings that are the same in all."""
        return next(iter(self.programs.values()))

    def operators(self, kind: type[Op]) -> list[Op]:
        return [operator for operator in self.graph.operators if isinstance(operator, kind)]

    @property
    def aggregate(self) -> GroupAggregate | None:
        """The aggregate that takes the rows of the source, or of the last join or union."""
        return next((each for each in self.graph.trunk if isinstance(each, GroupAggregate)), None)

    @property
    def window(self) -> Window | None:
        """The window that a row can be late for."""
        return self.aggregate.windowed_by if self.aggregate else None

    @functools.cached_property
    def idle(self) -> set[str]:
        """The operators that no row reaches, as those before them hold all that they have until it is asked for."""
        silent, idle = set[str](), set[str]()
        for each in self.graph.operators:
            if each.inputs and silent.issuperset(each.inputs):
                idle.add(each.name)
            if each.name in idle or each.holds:
                silent.add(each.name)
        return idle

    @property
    def limit(self) -> int | None:
        """The number of results after which the job ends."""
        return next((each.limit for each in self.operators(Limit)), None)

    @property
    def steps(self) -> Steps:
        return {each.name: step_of(each) for each in self.graph.operators if each.fingerprint}

    @functools.cached_property
    def manifest(self) -> Manifest:
        return (
            *self.graph.tables(),
            *(table for each in self.outputs.values() for table in each.tables()),
            rejects.TABLE,
        )

    def emitting(self, mode: Mode) -> Plan:
        """Return the same operators and state, with the one output drained and encoded in this way."""
        output = replace(self.result, mode=mode)
        paced = [self._paced(operator, _LIVE if self.is_script else mode) for operator in self.graph.operators]
        return replace(self, graph=Graph((*paced, *self._changelog(output))), outputs={output.name: output})

    def with_outputs(self, parts: Sequence[Plan]) -> Plan:
        """Return the plan as it runs, given for each output its `only` part, `emitting`."""
        if not self.is_script:
            return parts[0]
        live = [self._paced(operator, _LIVE) for operator in self.graph.operators]
        graph = Graph((*live, *(each for part in parts for each in part.operators(Changelog))))
        return replace(self, graph=graph, outputs={part.result.name: part.result for part in parts})

    def _paced(self, operator: Operator, mode: Mode) -> Operator:
        if isinstance(operator, Arrange | CurrentRows | Recompute | Totals):
            return replace(operator, is_asked_whole=mode.pace is Pace.WHOLE)
        if not isinstance(operator, GroupAggregate):
            return operator
        if mode.pace is Pace.WHOLE:
            held = Retention.UNBOUNDED if operator.is_final else operator.retention
            return replace(operator, trigger=Trigger.NEVER, retention=held) if operator.can_hold else operator
        if operator.is_final:
            if mode.pace is not Pace.EARLY or operator is not self.aggregate:
                return operator
            return replace(
                operator,
                trigger=Trigger.ON_CHANGE,
                retracts=mode.retracts,
                upsert_key=tuple(self._selected_key()),
            )
        if operator.groups.keeps_rows:
            return replace(operator, trigger=Trigger.AT_ONCE, retention=Retention.NONE)
        trigger = Trigger.ON_CLOSE if mode.pace is Pace.FLUSH else Trigger.ON_CHANGE
        return replace(
            operator, trigger=trigger, retracts=mode.retracts, may_lag=operator is self.aggregate and not self.is_script
        )

    def _selected_key(self) -> dict[str, int]:
        """Return the result's column for each part of the key of its open windows that it selects."""
        aggregate = next(node for node in reversed(self.result.node.upstream()) if isinstance(node, Aggregate))
        places = {column.lineage: number for number, column in enumerate(self.result.properties.columns)}
        return {name: places[lineage] for name, lineage in aggregate.group_columns.items() if lineage in places}

    def _changelog(self, output: Output) -> list[Operator]:
        if not output.retracts:
            return []
        places = () if output.properties.upsert else tuple(self._selected_key().values())
        key = [output.properties.columns[place] for place in places] or output.upsert_key
        stored = tuple(map(key_column, key_names(len(key)), key))
        bound = next((name.name for name, column in zip(stored, key, strict=True) if column.bound), None)
        return [
            Changelog(
                name=output.changelog,
                inputs=(output.operator,),
                types=output.stored_types,
                key=stored,
                key_places=places,
                bound=bound,
            )
        ]
