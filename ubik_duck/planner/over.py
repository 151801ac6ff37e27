"""The rules that lower OVERs which are ordered by event time.

Each adds a projection and an operator for each kind of OVER, and gives what is left of the block: a SELECT over rows that
have their results. A block with any other OVER is given back as it is.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from sqlglot import exp

from ..checkpoint.manifest import StateColumn
from ..duck import datatypes
from ..duck.quoting import commas
from ..operators.aggregate import GroupAggregate
from ..operators.columns import NEVER_LATE, ORDER, POSITION, TIME, WATERMARK
from ..operators.first_arrivals import FirstArrivals
from ..operators.frames import RangeFrames, RowsFrames
from ..operators.over import PART, Over
from ..operators.running import Carry, Running
from ..operators.timeliness import BY_ROW
from . import carries, event_time, frames, ordering, tree, windows
from .bind import Block, Time
from .builder import Builder, visible
from .collations import has_collation, refuse_collations
from .describe import Columns
from .frames import Step, Unit
from .ordering import Reach
from .split import ROWS, Split, can_split
from .tree import Node

_KINDS: dict[Unit, type[Over]] = {Unit.CARRIED: Running, Unit.ROWS: RowsFrames, Unit.RANGE: RangeFrames}


def lower_on_rows(graph: Builder, block: Block) -> Block:
    """For a block over the chain's first rows."""
    if not graph.rules.over_rows or block.groups or _is_windowed(graph, block):
        return block
    if has_collation(*graph.row_items):  # stored rows would lose it
        return block
    if (time := _time_of(block)) is None or not (steps := frames.steps(block)):
        return block
    if _is_drained_early(graph, steps) or not event_time.goes_by((graph, Time(block, time))):
        return block
    graph.reject_unless(BY_ROW)
    graph.orders_rows, graph.labelled = True, None
    arrival = _feed_rows(graph, split := Split(block), windows.as_event_time(time))
    for step in steps:
        _add_step(graph, split, step, arrival)
    return split.rest(graph.last)


def lower_on_results(graph: Builder, block: Block) -> Block:
    """For a block over an aggregate's results. The event time of a window's is either of its bounds."""
    partitions = (over.args["partition_by"] for over in block.analytics)
    is_per_window = all(any(ordering.identifies_window(block, key) for key in keys) for keys in partitions)
    is_final = block.input.shape.window and graph.scope is None and not graph.waits
    if not graph.rules.over_results or not is_final or is_per_window:
        return block
    if (time := _time_of(block)) is None or not (steps := frames.steps(block)):
        return block
    if block.role(time) not in windows.BOUNDS.values():
        return block
    comes_in_rounds = graph.orders_rows or graph.of_kind(FirstArrivals) or len(graph.of_kind(GroupAggregate)) > 1
    if _is_drained_early(graph, steps, comes_in_rounds=bool(comes_in_rounds)):
        return block
    hidden = [windows.as_event_time(time), tree.column(ORDER), tree.scalar(NEVER_LATE)]
    (split := Split(block)).feed(graph, hidden, Reach("OVER"))
    keeps_windows = True  # each window's rows still come together
    for step in steps:
        is_sorted = keeps_windows and _comes_in_order(block, time, step.overs[0].args["partition_by"])
        keeps_windows = is_sorted and not step.extent.ahead
        _add_step(graph, split, step, ORDER, is_sorted=is_sorted, keeps_windows=keeps_windows)
    return split.rest(graph.last)


def lower_first_arrivals(graph: Builder, block: Block, keys: Sequence[Node]) -> Block:
    """Under state_ttl, for a block whose rows are to be deduplicated. It goes by the time that a later step gives the job."""
    refuse_collations(*graph.row_items)
    graph.reject_unless(BY_ROW)
    split = Split(block)
    names = tuple(dict.fromkeys(split.input(key).name for key in keys))
    arrival = _feed_rows(graph, split, tree.column(TIME))
    text = f"deduplication by {commas(map(block.readable, keys))}"
    _add(graph, split, FirstArrivals, [], keys=names, order=f"{TIME}, {arrival}", arrival=arrival, text=text)
    return split.rest(graph.last)


def _is_windowed(graph: Builder, block: Block) -> bool:
    """The windows of a join's rows matter only to an OVER that goes window by window."""
    keys = (key for over in block.analytics for key in over.args["partition_by"])
    is_labelled = graph.labelled and (graph.labelled.block.select.args.get("labels") or any(map(block.role, keys)))
    return bool(is_labelled or block.select.args.get("labels") or any(map(windows.bound_of, block.own())))


def _is_drained_early(graph: Builder, steps: Sequence[Step], *, comes_in_rounds: bool = False) -> bool:
    """A flush ends every wait for later rows in one step, so all of those must have come by then."""
    before = (operator for below in graph.upstream for operator in below.all_operators())
    is_held_up = comes_in_rounds or any(isinstance(each, Over) and each.looks_ahead for each in before)
    return is_held_up and any(step.extent.ahead for step in steps)


def _time_of(block: Block) -> Node | None:
    """The timestamp that all its OVERs ascend by, if there is one."""
    firsts = [next(iter(tree.orders(over)), None) for over in block.analytics]
    times = {term.this if term and not term.args.get("desc") else None for term in firsts}
    if len(times) != 1 or (time := times.pop()) is None or not time.find(exp.Column) or not can_split(block):
        return None
    return time if block.types([time])[0].id in datatypes.TIMESTAMPS | {"date"} else None


def _comes_in_order(block: Block, time: Node, keys: Sequence[Node]) -> bool:
    """Windows close in the order of their ends. The sessions of one key also start in that order."""
    shape = block.input.shape
    assert shape.window
    has_session_keys = shape.window.is_session and shape.keys is not None and shape.keys <= set(map(block.role, keys))
    return ordering.identifies_window(block, time) or has_session_keys


def _feed_rows(graph: Builder, split: Split, time: Node) -> str:
    """Gives the column that has the order of arrival."""
    hidden = [time, tree.column(POSITION), tree.column(WATERMARK)]
    if (arrival := graph.arrival(split.block)) != POSITION:
        hidden.append(tree.scalar(f"{arrival} AS {ORDER}"))
    graph.row_blocks.append(split.feed(graph, hidden))
    return POSITION if arrival == POSITION else ORDER


def _add_step(graph: Builder, split: Split, step: Step, arrival: str, **fields: Any) -> None:
    overs, texts = [split.calls[over] for over in step.overs], list(map(split.block.readable, step.overs))
    graph.describer.declare(ROWS, [*_typed(split.stored(graph)), (PART, graph.types[TIME])])
    calls, kind = _Calls(graph, arrival), _KINDS[step.extent.unit]
    if kind is Running:
        fields["carries"], fields["values"] = calls.carried(overs, texts)
    else:
        reads = frozenset(column.name for over in overs for column in over.find_all(exp.Column))
        fields.update(
            calls=tuple(map(calls.sql, overs)), reads=reads, behind=step.extent.behind, ahead=step.extent.ahead
        )
    results = [(split.results[over], calls.type(split.calls[over])) for over in step.overs]
    keys = tuple(dict.fromkeys(key.name for key in overs[0].args["partition_by"]))
    # DuckDB sorts once for OVERs in the very same order.
    has_peers = kind is Running and not any(
        calls.breaks_ties(call) for over in overs for call, _ in carries.parts(over)[0]
    )
    order = commas(map(tree.sql, tree.orders(overs[0])), [] if has_peers else [arrival])
    _add(graph, split, kind, results, keys=keys, order=order, arrival=arrival, text=commas(texts), **fields)


def _add(
    graph: Builder, split: Split, kind: type[Over], results: Columns, *, keeps_windows: bool = True, **fields: Any
) -> None:
    stored = split.stored(graph)
    columns = [*_typed(stored), *results, (WATERMARK, graph.types[WATERMARK])]
    shape = replace(graph.last.shape, columns=visible(columns), labels=split.labels)
    operator = kind(
        name=graph.name("over"),
        inputs=(graph.last.name,),
        shape=shape if keeps_windows else replace(shape, window=None, keys=None),
        columns=stored,
        results=tuple(name for name, _ in results),
        ttl=graph.rules.ttl,
        orders_fan_out=fields["arrival"] == ORDER and graph.stream is not None and not graph.has_results,
        **fields,
    )
    graph.add(operator, columns)


def _typed(stored: Sequence[StateColumn]) -> Columns:
    return [(column.name, datatypes.parse(column.type)) for column in stored]


@dataclass(frozen=True)
class _Calls:
    """Calls as an operator runs them: within each part of a key, and with ties going to the first arrival."""

    graph: Builder
    arrival: str

    def sql(self, over: exp.Window) -> str:
        over = over.copy()
        over.meta.pop("name", None)  # it would be printed as an alias
        if self.graph.rules.ttl is not None:
            over.append("partition_by", tree.column(PART))
        ordering.break_ties(over, tree.column(self.arrival))
        return self.graph.describer.text(exp.Select(expressions=[over])).removeprefix("SELECT ")

    def breaks_ties(self, over: exp.Window) -> bool:
        ordering.break_ties(broken := over.copy(), tree.column(self.arrival))
        return tree.orders(broken) != tree.orders(over)

    def type(self, over: exp.Window) -> datatypes.Type:
        ((_, kind),) = self.graph.describer.columns(f"SELECT {self.sql(over)} FROM {ROWS}")
        return kind

    def carried(self, overs: Sequence[exp.Window], texts: Sequence[str]) -> tuple[tuple[Carry, ...], tuple[str, ...]]:
        """The carries, and each result as SQL over them."""
        carried: list[Carry] = []
        values = []
        for over, text in zip(overs, texts, strict=True):
            parts, value = carries.parts(over)
            for number, (call, combine) in enumerate(parts):
                kind, means = datatypes.storable(self.type(call)), f"carry {number} of {text}"
                carried.append(Carry(StateColumn(f"__c{len(carried)}", kind, means), self.sql(call), combine))
            names = (carry.column.name for carry in carried[-len(parts) :])
            values.append(f"({value.format(*names)})::{self.type(over)}")
        return tuple(carried), tuple(values)
