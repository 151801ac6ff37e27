"""What a rule lowers a node to: operators, and the columns that the last of them gives."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from ..duck.datatypes import Type
from ..duck.quoting import unique
from ..operators.base import Operator
from ..operators.columns import key_names
from ..operators.timeliness import Timeliness
from ..syntax import tree
from ..syntax.describe import Columns, Describer
from ..syntax.tree import Expr
from .lineage import Lineage
from .names import Names


@dataclass(frozen=True)
class Lowering:
    """What a rule knows of the rest of the plan."""

    describer: Describer
    names: Names
    incomplete: Mapping[str, Collection[str]]  # by aggregate, the calls that some groups have no state for
    lateness: Timeliness | None = None  # which of the node's rows come too late for the nodes after it
    needs_time: bool = False  # a window follows, so a row with no time is a reject
    is_blocked: bool = False  # all that is made of its rows needs the whole result
    place: str = ""  # of the node's statement

    def flow(self, operator: Operator, columns: Columns, *inputs: Flow) -> Flow:
        """Return the flow that ends in an operator. `columns` are all that it gives, hidden ones too."""
        self.describer.declare(operator.name, columns)
        before = {each.name: each for flow in inputs for each in flow.operators}
        on_workers = bool(inputs) and all(flow.on_workers for flow in inputs) and bool(operator.partial().rows)
        return Flow((*before.values(), replace(operator, place=self.place)), columns, on_workers)


@dataclass(frozen=True)
class Flow:
    operators: tuple[Operator, ...]  # each after its inputs
    columns: Columns
    on_workers: bool  # whether the last one's rows are there, and not in the driver
    key: Mapping[str, Lineage] = field(default_factory=dict)  # the columns that have the upsert key
    is_in_order: bool = True  # nothing since the last scan, join or union can have disturbed the order of arrival

    @property
    def name(self) -> str:
        return self.operators[-1].name

    @property
    def types(self) -> dict[str, Type]:
        return dict(zip(unique(name for name, _ in self.columns), (kind for _, kind in self.columns), strict=True))

    @property
    def key_items(self) -> list[Expr]:
        """What a SELECT must add to its own columns to pass the upsert key on."""
        return list(map(tree.named, map(tree.column, self.key), key_names(len(self.key))))

    def keyed(self, key: Collection[Lineage]) -> Flow:
        """Return the same, for rows that have an upsert key under its usual names."""
        return replace(self, key=dict(zip(key_names(len(key)), key, strict=True)))
