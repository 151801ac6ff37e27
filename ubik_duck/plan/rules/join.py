"""A join of two streams: final if time bounds it or it only ever adds pairs, and otherwise by key."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import duckdb
from sqlglot import exp

from ...checkpoint.manifest import StateColumn
from ...duck import datatypes
from ...duck.quoting import commas, ident
from ...errors import NoRule
from ...operators import arrange, asof_join, join, recompute
from ...operators.asof_join import Versions
from ...operators.base import Retention
from ...operators.columns import LEFT, ORDER, RIGHT, SIDES, TIME, UNTIL, key_names
from ...operators.timeliness import Timeliness, need_time
from ...operators.windows import FAR
from ...syntax import tree
from ...syntax.clauses import has_collation, refuse_collation
from ...syntax.tree import Expr
from .. import event_time, exchange
from ..bounds import Bound
from ..flow import Flow, Lowering
from ..guards import guard
from ..join_sides import Fed, Sides
from ..join_times import OutputTimes, SideTime
from ..lineage import Lineage
from ..names import fingerprint
from ..node import Arrivals, Claim, Context, Node, Properties
from ..properties import Column
from .arrange import Arrangement, by_row


def join_of(sides: Sides, context: Context) -> Node:
    """Return the node for a join. Its columns are the fed ones of the sides that it shows."""
    refuse_collation(any(block.reads_collated for block in sides.blocks))
    for times in _as_of_times(sides) if sides.is_asof else _bounding_times(sides):
        if (claims := event_time.claim(context, *(time.claimed for time in times))) is not None:
            return FinalJoin.of(sides, times, claims)
    if not sides.condition.equalities():
        raise NoRule(f"{sides.text} has no equality and no time bound.")
    only_adds_pairs = (
        sides.kind == "INNER" and not sides.is_asof and not any(block.given.changes for block in sides.blocks)
    )
    return FinalJoin.of(sides, (), ()) if only_adds_pairs else KeyedJoin.of(sides, context)


@dataclass(frozen=True, eq=False, kw_only=True)
class FinalJoin(Node):
    """An interval, window or ASOF join by each side's time, or with no `times` an inner join that keeps every row."""

    sides: Sides
    times: Sequence[SideTime]

    @staticmethod
    def of(sides: Sides, times: Sequence[SideTime], claims: tuple[Claim, ...]) -> FinalJoin:
        output = OutputTimes(sides, times)
        is_freed = times and not (sides.is_asof and sides.condition.equalities())
        properties = replace(
            joined_properties(sides, output.sides_in_window),
            time=output.event_time,
            retention=Retention.WATERMARK if is_freed else Retention.UNBOUNDED,
            arrivals=Arrivals(None, on_workers=False, windowing=output.windowing),
        )
        reads = tuple(map(sides.feeding, (LEFT, RIGHT)))
        return FinalJoin(reads=reads, properties=properties, claims=claims, sides=sides, times=times)

    def lateness(self, later: Timeliness | None) -> Sequence[Timeliness | None]:
        needs_time = need_time([later])
        return [time.timeliness(needs_time=needs_time and self._shows(time)) for time in self.times] or [None, None]

    def _shows(self, time: SideTime) -> bool:
        """Return whether a later node can go by a side's time."""
        return time in OutputTimes(self.sides, self.times).times

    def _feed(self, time: SideTime, inputs: Sequence[Flow], lowering: Lowering, *hidden: Expr) -> Flow:
        timeliness = time.timeliness(needs_time=lowering.needs_time and self._shows(time), is_labelled=True)
        return time.feed(inputs[time.side], lowering, self.reads[time.side], timeliness, hidden)

    def lower(self, inputs: Sequence[Flow], lowering: Lowering) -> Flow:
        sides, times = self.sides, self.times
        if not times:
            return self._operator(
                exchange.untimed(self, inputs, lowering), lowering, join.Join, [], is_bounded=False, guard=guard(sides)
            )
        if found := _versions(sides):
            flows = [self._feed(time, inputs, lowering) for time in times]
            same_keys = sides.sql(*sides.condition.equalities())
            return self._operator(flows, lowering, asof_join.AsOfJoin, [TIME], versions=found[2], same_keys=same_keys)
        flows = [
            self._feed(time, inputs, lowering, _until(sides, other))
            for time, other in zip(times, reversed(times), strict=True)
        ]
        return self._operator(flows, lowering, join.Join, [TIME, UNTIL], is_bounded=True, guard=guard(sides))

    def _operator(
        self, flows: Sequence[Flow], lowering: Lowering, kind: type[join.StoredJoin], hidden: list[str], **fields: Any
    ) -> Flow:
        def stored(side: int) -> tuple[StateColumn, ...]:
            types = {name: datatypes.storable(kind) for name, kind in flows[side].types.items()}
            fed = (
                StateColumn(ident(each.name), types[each.name], each.lineage.digest, each.name)
                for each in sides.fed[side].values()
            )
            return (*fed, *(StateColumn(ident(name), types[name], name) for name in (ORDER, *hidden)))

        sides = self.sides
        definition = Lineage.of("by", sides.definition, *(sides.lineage(time.expression) for time in self.times))
        identity = fingerprint([block.filtered for block in sides.blocks], definition)
        operator = kind(
            name=lowering.names.new("join", identity),
            inputs=tuple(flow.name for flow in flows),
            fingerprint=identity,
            retention=self.properties.retention,
            kind=sides.kind,
            condition=sides.sql(*sides.condition.terms),
            selected=commas(sides.selected(), exchange.UNTIMED, OutputTimes(sides, self.times).selected()),
            columns=(stored(LEFT), stored(RIGHT)),
            text=sides.text,
            equalities=tuple(
                (f"TRY({sides.sql(left)})", f"TRY({sides.sql(right)})") for left, right, _ in _keys(sides)
            ),
            times=" and ".join(tree.readable(sides.after(time.expression, "")).replace('"', "") for time in self.times),
            **fields,
        )
        columns = lowering.describer.columns(sides.joined(operator.selected, *map(operator.nulls, (LEFT, RIGHT))))
        return lowering.flow(operator, columns, *flows)


@dataclass(frozen=True, eq=False, kw_only=True)
class KeyedJoin(Node):
    """A join whose result changes.

    It arranges both inputs by the join's key, and joins each key again that either one touches.
    If every result has a row of one side, the `lead`, a change to that side joins only its own rows again.
    """

    sides: Sides
    arrangements: tuple[Arrangement, ...]
    lead: int | None

    @staticmethod
    def of(sides: Sides, context: Context) -> KeyedJoin:
        def arrangement(side: int) -> Arrangement:
            block, columns = sides.blocks[side], {column.name: column for column in sides.fed[side].values()}
            own = ((pair[side], kind) for *pair, kind in keys)
            described = (
                (sides.after(key, SIDES[side]), Column("", kind, sides.lineage(key), label=tree.readable(key)))
                for key, kind in own
            )
            key = (*described, by_row()) if side == lead else tuple(described)
            return Arrangement(block.filtered, columns, SIDES[side], key, bool(block.given.upsert), split_by=len(keys))

        keys, leads = _keys(sides), sides.shown[:1] if sides.is_asof else sides.shown
        lead = None if context.by_whole_keys else next(filter(sides.is_always_there, leads), None)
        arrangements = arrangement(LEFT), arrangement(RIGHT)
        properties = replace(
            joined_properties(sides, set()),
            upsert=arrangements[lead or LEFT].upsert,
            retention=Retention.UNBOUNDED,
            blocking=sides.text,
        )
        reads = tuple(map(sides.feeding, (LEFT, RIGHT)))
        return KeyedJoin(reads=reads, properties=properties, sides=sides, arrangements=arrangements, lead=lead)

    def lateness(self, later: Timeliness | None) -> Sequence[Timeliness | None]:
        return [None, None]

    def lower(self, inputs: Sequence[Flow], lowering: Lowering) -> Flow:
        sides, key = self.sides, self.arrangements[self.lead or LEFT].upsert.key
        flows = [
            each.lower(flow, lowering)
            for each, flow in zip(self.arrangements, exchange.untimed(self, inputs, lowering), strict=True)
        ]
        left, right = (flow.name for flow in flows)
        if found := _versions(sides):
            right = found[2].first_arrivals(f"{right} {SIDES[RIGHT]}")
        owners = sides.shown if self.lead is None else [self.lead]
        keyed = (
            f"coalesce({commas(f'{SIDES[side]}.{name}' for side in owners)}) AS {name}" for name in key_names(len(key))
        )
        selected, checked = commas(sides.selected(), keyed), guard(sides)
        could_be_final = not sides.is_asof and not any(block.given.changes for block in sides.blocks)
        operator = recompute.Recompute(
            name=lowering.names.new("join"),
            inputs=tuple(flow.name for flow in flows),
            sides=tuple(each for flow in flows if isinstance(each := flow.operators[-1], arrange.Arrange)),
            sql=sides.joined(selected, left, right),
            text=sides.text,
            reads_tables=any(term.find(exp.Table) for term in sides.condition.terms),
            advice=join.HOW_TO_BOUND if could_be_final else "",
            guard=checked,
            guarded_sql=sides.joined(selected, left, right, checked.condition) if checked else "",
        )
        return lowering.flow(operator, lowering.describer.columns(operator.sql), *flows).keyed(key)


def joined_properties(sides: Fed, sides_in_window: set[int]) -> Properties:
    """Return the properties that every kind of join has."""
    columns = (
        replace(
            each,
            type=datatypes.parse(datatypes.storable(each.type)),
            bound=each.bound if side in sides_in_window else None,
        )
        for side in sides.shown
        for each in sides.fed[side].values()
    )
    rows = Lineage.of("join", sides.definition, *(block.filtered for block in sides.blocks))
    refusals = (block.given.flush_only for block in sides.blocks)
    return Properties(columns=tuple(columns), rows=rows, flush_only=next(filter(None, refusals), None))


def _bounds(sides: Sides) -> list[Bound]:
    return sides.condition.bounds([each.window for each in sides.inputs])


def _bounding_times(sides: Sides) -> list[tuple[SideTime, ...]]:
    """Return each pair of times that the condition bounds by each other, the best first."""
    bounded = dict.fromkeys((bound.side, bound.time) for bound in _bounds(sides))
    offered = sorted((SideTime.of(sides, *each) for each in bounded), key=lambda time: time.rank)
    return list(itertools.product(*([time for time in offered if time.side == side] for side in (LEFT, RIGHT))))


def _until(sides: Sides, other: SideTime) -> Expr:
    """Return the item that selects a row's UNTIL: the last time on the other side that can match it."""
    lasts = [
        bound.last_time() for bound in _bounds(sides) if (bound.side, bound.time) == (other.side, other.expression)
    ]
    until = f"coalesce(least({commas(map(tree.hole, range(len(lasts))))}) - {other.lead}, {-FAR})"
    return tree.named(tree.scalar(until, *lasts), UNTIL)


def _as_of_times(sides: Sides) -> list[tuple[SideTime, ...]]:
    """Return an ASOF join's pair of times, if it looks back in time."""
    if not (found := _versions(sides)):
        return []
    earlier, later, _ = found
    if sides.condition.side_of(earlier) != RIGHT or not all(map(sides.condition.is_time, (earlier, later))):
        return []
    times = SideTime.of(sides, LEFT, later), SideTime.of(sides, RIGHT, earlier)
    return [times] if times[LEFT].lead == times[RIGHT].lead else []


def _versions(sides: Sides) -> tuple[Expr, Expr, Versions] | None:
    """Return the lesser and the greater side of an ASOF join's inequality, and how its right rows follow one another.

    There are none if it gives unmatched right rows, or its condition has more than keys and that inequality.
    """
    condition, keys = sides.condition, sides.condition.equalities()
    compared = [pair[:2] for pair in condition.inequalities() if {*map(condition.side_of, pair[:2])} == {LEFT, RIGHT}]
    has_one_inequality = len(compared) == len({*condition.terms} - {*keys}) == 1
    if not sides.is_asof or sides.kind in ("RIGHT", "FULL") or not has_one_inequality:
        return None
    time = next(each for each in compared[0] if condition.side_of(each) == RIGHT)
    return *compared[0], Versions(tuple(sides.sql(right) for _, right in keys.values()), sides.sql(time))


def _keys(sides: Sides) -> list[tuple[Expr, Expr, datatypes.Type]]:
    """Return each pair of keys in the type that it is compared in. Leaving one out only joins more rows again."""
    keys = []
    for pair in sides.condition.equalities().values():
        if (common := common_type(sides, pair)) and not has_collation(*pair):
            left, right = (
                key if str(sides.condition.type_of(key)) == common else tree.cast(key, common) for key in pair
            )
            keys.append((left, right, datatypes.parse(common)))
    return keys


def common_type(sides: Fed, pair: tuple[Expr, Expr]) -> str | None:
    """Return the type that two keys are compared in, unless one is text that must be read as another type."""
    kinds = [sides.condition.type_of(key) for key in pair]
    try:
        return datatypes.storable(datatypes.common(kinds))
    except duckdb.BinderException:
        return None
