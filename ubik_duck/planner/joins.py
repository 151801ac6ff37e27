"""The rules that choose the operator for a join of two streams. Each gives the chain that starts at it, if it applies."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import duckdb
from sqlglot import exp

from ..checkpoint.manifest import StateColumn
from ..duck import datatypes
from ..duck.quoting import commas, ident
from ..errors import UbikError, unsupported
from ..operators.asof_join import AsOfJoin, Versions
from ..operators.base import Shape
from ..operators.columns import FUTURE, LEFT, ORDER, RIGHT, SIDES, TIME, UNTIL, scope_names
from ..operators.join import HOW_TO_BOUND, Join, StoredJoin
from ..operators.keep import Keep
from ..operators.rejoin import Rejoin
from . import changing, inputs, join_times, tree
from .bounds import Bound
from .builder import Builder, Liveness, visible
from .collations import has_collation, refuse_collations
from .guards import guard
from .join_sides import Sides
from .join_times import OutputTimes, SideTime
from .tree import Node

_MEANINGS = {ORDER: "the order", TIME: "the time", UNTIL: "the last time that can match"}


def lower(sides: Sides) -> Builder:
    refuse_collations(*(item for graph in sides.graphs for item in graph.row_items))
    if graph := _as_of(sides) if sides.is_asof else _bounded(sides):
        return graph
    if not sides.condition.equalities():
        raise _refusal(sides)
    for side in (LEFT, RIGHT):
        inputs.admit(sides.feed(side))
    if sides.kind == "INNER" and not sides.is_asof and not any(graph.changes for graph in sides.graphs):
        return _stored(sides, Join, (), [], is_bounded=False, guard=guard(sides))
    return _changing(sides)


def _refusal(sides: Sides) -> UbikError:
    key, bound = "Add a key, as in a.id = b.id", "b.ts BETWEEN a.ts AND a.ts + INTERVAL 1 HOUR"
    what, hint = "no time bound", f"{key}, or a bound on timestamps: {bound}. epoch_ms(n) makes one of a number."
    if sides.is_asof:
        what, hint = "does not look back in event time", f"{key}, or compare timestamps: a.ts >= b.ts."
    elif len({each.side for each in _bounds(sides)}) > 1:
        what = "no watermark follows the times that bound it"
        hint = f"{key}. Or use each stream's one event time, from a side that an earlier outer join always has."
    message = f"{sides.text.replace('the', 'The', 1)} has no equality and {what}, so each row would meet all others."
    return unsupported(message, hint)


def _bounds(sides: Sides) -> list[Bound]:
    return sides.condition.bounds([each.window for each in sides.inputs])


def _bounded(sides: Sides) -> Builder | None:
    """An interval or a window join."""
    bounds = _bounds(sides)
    offered = sorted(
        (SideTime.of(sides, *each) for each in dict.fromkeys((bound.side, bound.time) for bound in bounds)),
        key=lambda time: time.rank,
    )
    pairs = itertools.product(*([time for time in offered if time.side == side] for side in (LEFT, RIGHT)))
    if not (times := next((pair for pair in pairs if join_times.goes_by(sides, pair)), None)):
        return None
    for time, other in zip(times, reversed(times), strict=True):
        lasts = [bound.last_time() for bound in bounds if (bound.side, bound.time) == (other.side, other.expression)]
        until = f"coalesce(least({commas(map(tree.hole, range(len(lasts))))}) - {other.lead}, {-FUTURE})"
        join_times.feed(sides, time, [tree.named(tree.scalar(until, *lasts), UNTIL)])
    return _stored(sides, Join, times, [TIME, UNTIL], is_bounded=True, guard=guard(sides))


def _as_of(sides: Sides) -> Builder | None:
    """One that looks back in event time."""
    if not (found := _versions(sides)):
        return None
    earlier, later, versions = found
    if sides.condition.side_of(earlier) != RIGHT or not all(map(sides.condition.is_time, (earlier, later))):
        return None
    times = SideTime.of(sides, LEFT, later), SideTime.of(sides, RIGHT, earlier)
    if times[LEFT].lead != times[RIGHT].lead or not join_times.goes_by(sides, times):
        return None
    for time in times:
        join_times.feed(sides, time)
    return _stored(
        sides, AsOfJoin, times, [TIME], versions=versions, same_keys=sides.sql(*sides.condition.equalities())
    )


def _versions(sides: Sides) -> tuple[Node, Node, Versions] | None:
    """The lesser and the greater side of an ASOF join's inequality, and how its right rows follow one another.

    None if it gives unmatched right rows, or its condition has more than keys and that inequality.
    """
    condition, keys = sides.condition, sides.condition.equalities()
    compared = [pair[:2] for pair in condition.inequalities() if {*map(condition.side_of, pair[:2])} == {LEFT, RIGHT}]
    has_one_inequality = len(compared) == len({*condition.terms} - {*keys}) == 1
    if not sides.is_asof or sides.kind in ("RIGHT", "FULL") or not has_one_inequality:
        return None
    time = next(each for each in compared[0] if condition.side_of(each) == RIGHT)
    return *compared[0], Versions(tuple(sides.sql(right) for _, right in keys.values()), sides.sql(time))


def _stored(
    sides: Sides, kind: type[StoredJoin], times: Sequence[SideTime], hidden: list[str], **fields: Any
) -> Builder:
    def stored(side: int) -> tuple[StateColumn, ...]:
        types = sides.graphs[side].types
        return tuple(
            StateColumn(ident(name), datatypes.storable(types[name]), _MEANINGS.get(name, f"the column {name}"))
            for name in (*sides.fed[side].values(), ORDER, *hidden)
        )

    graph, output_times = Builder.after(sides.graphs), OutputTimes(sides, times)
    operator = kind(
        name=graph.name("join"),
        inputs=tuple(each.last.name for each in sides.graphs),
        shape=Shape({}),
        kind=sides.kind,
        condition=sides.sql(*sides.condition.terms),
        selected=commas(sides.selected(), inputs.UNTIMED, output_times.selected()),
        columns=(stored(LEFT), stored(RIGHT)),
        text=sides.text,
        equalities=tuple((f"TRY({sides.sql(left)})", f"TRY({sides.sql(right)})") for left, right in _keys(sides)),
        times=" and ".join(tree.readable(sides.after(time.expression, "")).replace('"', "") for time in times),
        **fields,
    )
    columns = sides.describer.columns(sides.joined(operator.selected, *map(operator.nulls, (LEFT, RIGHT))))
    graph.add(replace(operator, shape=Shape(visible(columns), roles=output_times.roles())), columns)
    output_times.offer_to(graph)
    return graph


def _changing(sides: Sides) -> Builder:
    """Any other, over a `Keep` of each side."""
    keys, only_appends = _keys(sides), not any(graph.changes for graph in sides.graphs)
    for side, below in enumerate(sides.graphs):
        block = inputs.whole(below)
        changing.keep_by(below, block, [sides.after(key[side], block.table) for key in keys])
    keeps = tuple(below.of_kind(Keep)[-1] for below in sides.graphs)
    graph = Builder.after(sides.graphs, has_results=True)
    scope = dict(zip(scope_names(len(keys)), (column.means for _, column in keeps[LEFT].partition), strict=True))
    scoped = (f"coalesce({commas(f'{SIDES[side]}.{name}' for side in sides.shown)}) AS {name}" for name in scope)
    left, right = (keep.name for keep in keeps)
    if found := _versions(sides):
        right = found[2].first_arrivals(f"{right} {SIDES[RIGHT]}")
    selected, careful = commas(sides.selected(), scoped), guard(sides)
    sql = sides.joined(selected, left, right)
    columns, is_live = sides.describer.columns(sql), graph.liveness is Liveness.ALL
    operator = Rejoin(
        name=graph.name("join"),
        inputs=tuple(keep.name for keep in keeps),
        shape=Shape(visible(columns)),
        waits="" if is_live else sides.text,
        keeps=keeps,
        sql=sql,
        text=sides.text,
        reads_tables=any(term.find(exp.Table) for term in sides.condition.terms),
        advice=HOW_TO_BOUND if only_appends and not sides.is_asof else "",
        guard=careful,
        guarded_sql=sides.joined(selected, left, right, careful.condition) if careful else "",
    )
    graph.add(operator, columns)
    graph.scope = scope if is_live else None
    return graph


def _keys(sides: Sides) -> list[list[Node]]:
    """Each pair in the type that it is compared in. Leaving one out only makes the scopes larger."""
    keys = []
    for pair in sides.condition.equalities().values():
        types = [each.block.types([key])[0] for each, key in zip(sides.inputs, pair, strict=True)]
        try:
            common = datatypes.storable(datatypes.type_of(f"coalesce({commas(map(datatypes.null, types))})"))
        except duckdb.BinderException:
            continue
        if not has_collation(*pair):
            keys.append([inputs.cast(key, kind, common) for key, kind in zip(pair, types, strict=True)])
    return keys
