"""How the new steps and copies of a changed script get the rows so far: from a kept table, or from the sources again."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from ..checkpoint.transaction import Transaction
from ..duck.quoting import commas, ident
from ..operators.aggregate import GroupAggregate, Trigger
from ..operators.arrange import Arrange
from ..operators.base import Operator
from ..operators.columns import NEVER_LATE, ORDER, POSITION, TIME
from ..operators.deduplicate import Deduplicate
from ..operators.exchange import Exchange
from ..operators.graph import Graph
from ..operators.over import Over
from ..operators.sharing import Stored
from ..operators.sources import Scan
from ..operators.window_aggregate import WindowAggregate
from ..plan.output import KeptTable, Plan


@dataclass(frozen=True)
class Fill:
    """Which steps get the rows so far, by name, and from where.

    A step that changes with its input needs no filling, as all such rows are given again.
    """

    emptied: frozenset[str] = frozenset()  # the steps that have no stored state to go on from
    filled: frozenset[str] = frozenset()  # those of them that get the rows so far, and the last steps of such outputs
    tables: tuple[str, ...] = ()  # the kept ones that they get those from. With none it is the sources.

    def graph(self, plan: Plan, tx: Transaction | None = None) -> Graph:
        """Return the operators that fill them. Those that read a kept table can run only if given its transaction."""
        stand_ins = {
            table.origin.name: _stand_in(plan, table, tx) for table in map(plan.tables.__getitem__, self.tables)
        }
        return Graph(tuple(stand_ins.get(each.name) or _holding(each) for each in plan.graph.operators)).up_to(
            *self.filled
        )

    def streams(self, plan: Plan) -> list[str]:
        """Return the keys of the streams that must be read again."""
        return [each.stream for each in self.graph(plan).operators if isinstance(each, Scan)]

    def is_possible_from_tables(self, plan: Plan) -> bool:
        graph = self.graph(plan)
        names = {each.name for each in graph.operators}
        used = (table for table in map(plan.tables.__getitem__, self.tables) if table.origin.name in names)
        are_arrivals = any(table.properties.arrivals for table in used)
        return not self.streams(plan) and not (are_arrivals and any(map(_needs_stream, graph.operators)))

    def unfilled(self, plan: Plan) -> list[Operator]:
        """Return the steps that start from now."""
        return [
            each for each in plan.graph.operators if each.name in self.emptied - self.filled and not each.is_derived
        ]

    def describe(self, plan: Plan) -> Iterator[str]:
        origin = "from the tables that are kept" if self.tables else "by reading the source again"
        for operator in plan.graph.operators:
            if operator.name in self.filled:
                yield f"{operator.name}, of {operator.place}, is filled {origin}"
        yield from (f"{each.name}, of {each.place}, starts from now" for each in self.unfilled(plan))


def readable_tables(plan: Plan, emptied: Collection[str]) -> tuple[str, ...]:
    """Return the tables whose stored rows can stand in for all that their steps have given."""

    def can_stand_in(table: KeptTable) -> bool:
        arrivals = table.properties.arrivals
        has_lost_detail = table.properties.is_collated or (arrivals and (arrivals.fans_out or arrivals.windowing))
        return not (table.properties.upsert or has_lost_detail or table.operator in emptied)

    return tuple(name for name, table in plan.tables.items() if can_stand_in(table))


def _stand_in(plan: Plan, table: KeptTable, tx: Transaction | None) -> Stored:
    keeper, arrivals = plan.graph.named(table.operator), table.properties.arrivals
    assert isinstance(keeper, Arrange)
    position = ORDER if arrivals and arrivals.stream is not None else "NULL::BIGINT"
    hidden = [f"{position} AS {POSITION}", f"0::BIGINT AS {TIME}", NEVER_LATE] if arrivals else []
    selected = commas(map(ident, table.properties.by_name), hidden, [ORDER] * (ORDER in table.origin.types))
    sql = keeper.all_rows(tx).query(f"SELECT {selected} FROM {keeper.name} ORDER BY {ORDER}") if tx else ""
    return Stored(name=table.origin.name, sql=sql)


def _holding(operator: Operator) -> Operator:
    """Return an operator that only stores, if it gives changes. No step that is filled reads those."""
    if isinstance(operator, GroupAggregate) and operator.trigger is Trigger.ON_CHANGE:
        return replace(operator, trigger=Trigger.NEVER)
    return replace(operator, is_asked_whole=True) if isinstance(operator, Arrange) else operator


def _needs_stream(operator: Operator) -> bool:
    """Return whether an operator goes by what only a stream's own rows carry: their event time, or their worker."""
    if isinstance(operator, WindowAggregate):
        return operator.is_labelled
    return isinstance(operator, Over | Deduplicate) or (isinstance(operator, Exchange) and bool(operator.window))


def way_out(resynced: Collection[str]) -> str:
    """Return the hint for a script whose sources cannot give the rows so far."""
    if resynced:
        return "Give the copy a new table, with evolve and from_now in place of resync. The old one keeps its rows."
    return "With from_now=True (--from-now), a new or changed statement starts empty, and takes the rows from here on."
