"""OVERs that ascend in event time, so that each row's results become final."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from sqlglot import exp

from ...checkpoint.manifest import StateColumn
from ...duck import datatypes
from ...duck.quoting import commas
from ...operators import over as operators
from ...operators.base import Retention
from ...operators.columns import NEVER_LATE, ORDER, POSITION, TIME, WATERMARK
from ...operators.over import PART
from ...operators.tails import Carry, FirstOfKey, RangeFrames, RowsFrames, Running
from ...operators.timeliness import Timeliness, need_time
from ...operators.windows import FAR, placed
from ...syntax import tree, windows
from ...syntax.clauses import refuse_collation
from ...syntax.describe import Describer
from ...syntax.tree import Expr
from .. import carries, event_time, frames, ordering
from ..flow import Flow, Lowering
from ..frames import Step, Unit
from ..lineage import Lineage
from ..names import fingerprint
from ..node import Block, Context, Node, Properties, Time
from ..projection import project
from ..properties import Column
from ..split import ROWS, Split, can_split

_KINDS: dict[Unit, type[operators.Over]] = {Unit.CARRIED: Running, Unit.ROWS: RowsFrames, Unit.RANGE: RangeFrames}


@dataclass(frozen=True, eq=False, kw_only=True)
class _Buffering(Node):
    """A node that holds each row until the watermark has passed it. Its columns are those of its `Split`."""

    split: Split
    time: Expr  # that selects TIME
    ttl: int | None

    def lateness(self, later: Timeliness | None) -> Sequence[Timeliness | None]:
        return [Timeliness.by_row(needs_time=need_time([later]))]

    def _feed(self, flow: Flow, lowering: Lowering) -> tuple[Flow, str]:
        """Return the flow of the operands, and its column for the order of arrival."""
        block, arrival = self.reads[0], self.split.block.arrival
        if not block.given.arrivals:
            hidden, arrival = [ORDER, NEVER_LATE], ORDER
        elif arrival == POSITION:
            hidden = [POSITION, WATERMARK]
        else:
            hidden, arrival = [POSITION, WATERMARK, f"{arrival} AS {ORDER}"], ORDER
        items = [self.time, *map(tree.scalar, hidden)]
        return project(flow, lowering, block, items, compares=not block.given.arrivals), arrival

    def _add(
        self,
        flow: Flow,
        lowering: Lowering,
        kind: type[operators.Over],
        definition: Lineage,
        results: Sequence[str],
        **fields: Any,
    ) -> Flow:
        stored, arrivals, columns = self._stored(flow), self.properties.arrivals, self.properties.by_name
        identity = fingerprint([self.reads[0].rows], definition)
        operator = kind(
            name=lowering.names.new("over", identity),
            inputs=(flow.name,),
            fingerprint=identity,
            columns=stored,
            results=tuple(results),
            ttl=self.ttl,
            timeliness=Timeliness.by_row(needs_time=lowering.needs_time),
            takes_arrivals=arrivals is not None,
            orders_fan_out=fields["arrival"] == ORDER and arrivals is not None and arrivals.stream is not None,
            **fields,
        )
        typed = [*_typed(stored), *((name, columns[name].type) for name in results), (WATERMARK, flow.types[WATERMARK])]
        return replace(lowering.flow(operator, typed, flow), is_in_order=flow.is_in_order)

    def _stored(self, flow: Flow) -> tuple[StateColumn, ...]:
        own = self.properties.by_name
        return tuple(
            StateColumn(
                name, datatypes.storable(kind), *([own[name].lineage.digest, own[name].label] if name in own else [])
            )
            for name, kind in flow.types.items()
            if name != WATERMARK
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Over(_Buffering):
    steps: tuple[tuple[Step, bool], ...]  # each with whether its input brings a key's rows in order

    @staticmethod
    def of(block: Block, context: Context) -> Block:
        """Return what is left of a block, over a node that evaluates its OVERs. If none can, return it as it is."""
        given, is_allowed = block.given, _suits_arrivals if block.given.arrivals else _suits_results
        if not is_allowed(block, context) or (time := _time_of(block)) is None or not (steps := frames.steps(block)):
            return block
        # A flush ends every wait for later rows in one step, so all of those must have come by then.
        looks_ahead = any(step.extent.ahead for step in steps)
        if looks_ahead and (given.time.follows_look_ahead or (not given.arrivals and given.time.stages > 1)):
            return block
        if (claims := event_time.claim(context, Time(block, time))) is None:
            return block
        split, in_order, keeps_windows = Split(block), [], not given.arrivals  # each window's rows still come together
        for step in steps:
            in_order.append(keeps_windows and _comes_in_order(block, time, step.overs[0].args["partition_by"]))
            keeps_windows = in_order[-1] and not step.extent.ahead
        own = _buffered(split, _retention(steps, context.ttl), looks_ahead=looks_ahead)
        if own.arrivals:
            own = replace(own, arrivals=replace(own.arrivals, is_sorted=True, windowing=None))
        else:
            own = replace(own if keeps_windows else own.without_window(), compares=given.compares or "OVER")
        node = Over(
            reads=(split.operands(),),
            properties=own,
            claims=claims,
            split=split,
            time=_place_in_order(block, time),
            ttl=context.ttl,
            steps=tuple(zip(steps, in_order, strict=True)),
        )
        return Block.over(node, ROWS, block.describer, split.rest)

    def lower(self, inputs: Sequence[Flow], lowering: Lowering) -> Flow:
        flow, arrival = self._feed(inputs[0], lowering)
        for step, is_sorted in self.steps:
            flow = self._add_step(flow, lowering, step, arrival, is_sorted=is_sorted)
        return flow

    def _add_step(self, flow: Flow, lowering: Lowering, step: Step, arrival: str, **fields: Any) -> Flow:
        block, kind = self.split.block, _KINDS[step.extent.unit]
        overs, lineages = [self.split.calls[over] for over in step.overs], list(map(block.lineage, step.overs))
        view = lowering.describer.view([*_typed(self._stored(flow)), (PART, flow.types[TIME])])
        calls = _Calls(lowering.describer, view, arrival, has_parts=self.ttl is not None)
        if kind is Running:
            fields["carries"], fields["values"] = calls.carried(overs, lineages)
        else:
            fields["reads"] = frozenset(column.name for over in overs for column in over.find_all(exp.Column))
            fields.update(calls=tuple(map(calls.sql, overs)), behind=step.extent.behind, ahead=step.extent.ahead)
        # DuckDB sorts once for OVERs in the very same order.
        has_peers = kind is Running and not any(
            calls.breaks_ties(call) for over in overs for call, _ in carries.parts(over)[0]
        )
        return self._add(
            flow,
            lowering,
            kind,
            Lineage.of("over", *lineages),
            [self.split.results[over] for over in step.overs],
            retention=_retention([step], self.ttl),
            keys=tuple(dict.fromkeys(key.name for key in overs[0].args["partition_by"])),
            order=commas(map(tree.sql, tree.orders(overs[0])), [] if has_peers else [arrival]),
            arrival=arrival,
            text=commas(map(block.readable, step.overs)),
            **fields,
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class FirstArrivals(_Buffering):
    """Deduplication under state_ttl. It goes by the event time that a later node gives its stream."""

    keys: tuple[Expr, ...]

    @staticmethod
    def of_keys(block: Block, keys: Sequence[Expr], ttl: int) -> Block:
        """Return what is left of a row-wise block, over a node that deduplicates its rows."""
        refuse_collation(block.reads_collated)
        split = Split(block)
        for key in keys:
            split.input(key)
        own = _buffered(split, Retention.WATERMARK, looks_ahead=False)
        own = replace(own, rows=Lineage.of("deduplicate", own.rows, *map(block.lineage, keys)))
        time = tree.scalar(f"coalesce({TIME}, {FAR}) AS {TIME}")
        node = FirstArrivals(
            reads=(split.operands(),), properties=own, split=split, time=time, ttl=ttl, keys=tuple(keys)
        )
        return Block.over(node, ROWS, block.describer, split.rest)

    def lower(self, inputs: Sequence[Flow], lowering: Lowering) -> Flow:
        (flow, arrival), block = self._feed(inputs[0], lowering), self.split.block
        return self._add(
            flow,
            lowering,
            FirstOfKey,
            Lineage.of("first arrivals", *map(block.lineage, self.keys)),
            [],
            retention=self.properties.retention,
            keys=tuple(dict.fromkeys(self.split.input(key).name for key in self.keys)),
            order=f"{TIME}, {arrival}",
            arrival=arrival,
            text=f"deduplication by {commas(map(block.readable, self.keys))}",
        )


def _buffered(split: Split, retention: Retention, *, looks_ahead: bool) -> Properties:
    """Return the properties of a split's operands and results, once they have been stored."""
    block, fed, labels = split.block, split.operands(), split.labels
    columns = [replace(each, type=datatypes.parse(datatypes.storable(each.type))) for each in fed.output()]
    if split.calls:
        view = tree.table(block.describer.view([(each.name, each.type) for each in columns]))
        typed = block.describer.columns(tree.select((call.copy() for call in split.calls.values()), view))
        for (over, name), (_, kind) in zip(split.results.items(), typed, strict=True):
            columns.append(Column(name, kind, Lineage.of("over", fed.rows, block.lineage(over))))
    time, arrivals = block.given.time, block.given.arrivals
    return block.given.derived(
        columns=tuple(replace(each, label=labels.get(each.name, "")) for each in columns),
        rows=fed.rows,
        retention=retention,
        time=replace(time, stages=time.stages + bool(arrivals), looks_ahead=time.looks_ahead or looks_ahead),
        arrivals=arrivals and replace(arrivals.after(fed), on_workers=False),
        unique_key=None if fed.fans_out else block.given.unique_key,
    )


def _retention(steps: Sequence[Step], ttl: int | None) -> Retention:
    def of(step: Step) -> Retention:
        unit, behind = step.extent.unit, step.extent.behind
        if ttl is not None or (unit is Unit.RANGE and behind is not None):
            return Retention.WATERMARK
        grows = step.overs[0].args["partition_by"] or (unit is not Unit.CARRIED and behind is None)
        return Retention.UNBOUNDED if grows else Retention.BOUNDED

    return max(map(of, steps))


def _suits_arrivals(block: Block, context: Context) -> bool:
    """Return whether a block's OVERs go across its windows, if it has any, and its rows can be stored as they are."""
    arrivals, keys = block.given.arrivals, (key for over in block.analytics for key in over.args["partition_by"])
    assert arrivals
    is_labelled = arrivals.windowing and (arrivals.windowing.is_by_from or any(map(block.bound_of, keys)))
    is_windowed = is_labelled or block.select.args.get("labels") or any(map(windows.bound_of, block.own()))
    return context.overs_by_time and not (block.groups or is_windowed or block.reads_collated)


def _suits_results(block: Block, context: Context) -> bool:
    """Return whether a block's OVERs go across the windows whose results it reads."""
    partitions = (over.args["partition_by"] for over in block.analytics)
    is_per_window = all(any(ordering.identifies_window(block, key) for key in keys) for keys in partitions)
    return context.results_by_time and bool(block.given.window) and not is_per_window


def _time_of(block: Block) -> Expr | None:
    """Return the timestamp that all of a block's OVERs ascend by, if there is one."""
    firsts = [next(iter(tree.orders(over)), None) for over in block.analytics]
    times = {term.this if term and not term.args.get("desc") else None for term in firsts}
    if len(times) != 1 or (time := times.pop()) is None or not time.find(exp.Column) or not can_split(block):
        return None
    return time if block.types([time])[0].id in datatypes.TIMESTAMPS | {"date"} else None


def _place_in_order(block: Block, time: Expr) -> Expr:
    """Return the item that selects TIME. A NULL comes before all times or after them, as the ORDER BY has it."""
    is_first = any(tree.orders(over)[0].args.get("nulls_first") for over in block.analytics)
    return tree.named(tree.scalar(placed(tree.hole(), -FAR if is_first else FAR), time.copy()), TIME)


def _comes_in_order(block: Block, time: Expr, keys: Sequence[Expr]) -> bool:
    """Return whether each key's results come in the order of a bound. Windows close in the order of their ends."""
    window, group = block.given.window, block.given.group_key
    is_session_of_key = window and window.is_session and group and group.values <= set(map(block.lineage, keys))
    return ordering.identifies_window(block, time) or bool(is_session_of_key)


def _typed(stored: Sequence[StateColumn]) -> list[tuple[str, datatypes.Type]]:
    return [(column.name, datatypes.parse(column.type)) for column in stored]


@dataclass(frozen=True)
class _Calls:
    """Writes calls as an operator runs them: within each part of a key, and with ties going to the first arrival."""

    describer: Describer
    view: str  # of the operator's rows
    arrival: str
    has_parts: bool

    def sql(self, over: exp.Window) -> str:
        over = over.copy()
        if self.has_parts:
            over.append("partition_by", tree.column(PART))
        ordering.break_ties(over, tree.column(self.arrival))
        return self.describer.text(exp.Select(expressions=[over])).removeprefix("SELECT ")

    def breaks_ties(self, over: exp.Window) -> bool:
        ordering.break_ties(broken := over.copy(), tree.column(self.arrival))
        return tree.orders(broken) != tree.orders(over)

    def type(self, over: exp.Window) -> datatypes.Type:
        ((_, kind),) = self.describer.columns(f"SELECT {self.sql(over)} FROM {self.view}")
        return kind

    def carried(
        self, overs: Sequence[exp.Window], lineages: Sequence[Lineage]
    ) -> tuple[tuple[Carry, ...], tuple[str, ...]]:
        """Return the carries, and each result as SQL over them."""
        carried: list[Carry] = []
        values = []
        for over, lineage in zip(overs, lineages, strict=True):
            parts, value = carries.parts(over)
            for number, (call, combine) in enumerate(parts):
                column = StateColumn(
                    f"__c{len(carried)}", datatypes.storable(self.type(call)), f"{lineage.digest}/{number}"
                )
                carried.append(Carry(column, self.sql(call), combine))
            names = (carry.column.name for carry in carried[-len(parts) :])
            values.append(f"({value.format(*names)})::{self.type(over)}")
        return tuple(carried), tuple(values)
