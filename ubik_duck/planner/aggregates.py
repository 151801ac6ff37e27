"""The rules that lower a GROUP BY, or any other block that needs many rows at once.

Each adds a projection and an aggregate, and gives what is left of the block: a SELECT over finished groups.
"""

from __future__ import annotations

from dataclasses import replace

from ..duck import datatypes
from ..errors import unsupported
from ..operators.aggregate import GroupAggregate, Trigger
from ..operators.base import Operator, Shape
from ..operators.columns import NEVER_LATE, ORDER, POSITION, TIME, WATERMARK, WINDOW
from ..operators.project import Project
from ..operators.session_aggregate import SessionAggregate
from ..operators.timeliness import Timeliness
from ..operators.window_aggregate import WindowAggregate
from . import changing, event_time, ordering, rowwise, tree, windows
from .bind import Block, Time
from .builder import Builder, Liveness, Reconsider, Scope, visible
from .collations import has_collation, refuse_collations
from .describe import Columns
from .grouping import GROUPS, Grouping
from .ordering import Reach


def lower_first(graph: Builder, block: Block) -> Block:
    """The one that takes the chain's first rows."""
    arrival = graph.arrival(block)
    grouping = Grouping(block, graph.labelled, POSITION if arrival == POSITION else "__p")
    refuse_collations(*grouping.inputs, *graph.row_items)
    timing = grouping.timing
    is_timed = not timing or event_time.goes_by((graph, Time(timing.block, timing.time)))
    if not is_timed and graph.orders_rows:
        raise Reconsider(replace(graph.rules, over_rows=False))  # a stream has one event time, and the window's wins
    if timing and is_timed:
        graph.reject_unless(Timeliness.for_window(timing.window))
    hidden = [POSITION, WATERMARK if is_timed else NEVER_LATE]
    if timing and timing.is_labelled:
        hidden += [TIME, WINDOW]
    if grouping.keeps_rows or (arrival != POSITION and grouping.measures.uses_order):
        hidden.append(f"{arrival} AS __p")
    graph.row_blocks.append(_feed(graph, grouping, hidden, is_stored=True))
    aggregate = _operator(graph, grouping)
    if isinstance(aggregate, WindowAggregate) and not is_timed:
        aggregate = _never_closing(graph, aggregate)
    return _finish(graph, grouping, aggregate, is_stored=True)


def _never_closing(graph: Builder, aggregate: WindowAggregate) -> WindowAggregate:
    """Windows by a time that no watermark follows are a changing result."""
    what = f"{aggregate.window.kind} by a time that no watermark follows"
    if aggregate.window.is_session and graph.liveness is Liveness.ALL:
        raise unsupported(f"{what} needs the whole result.", "Go by a time that bounds the join before it.")
    return replace(aggregate, rejects=False, closes=False, waits=what)


def lower_later(graph: Builder, block: Block) -> Block:
    """Over results, only a coarser window needs state. Any other gets each group's rows together, or waits for all."""
    if block.select.args.get("labels"):
        return rowwise.labelled(block)[0]
    if not block.groups:
        return block
    grouping, reach = Grouping(block, None, "__p"), Reach("a second GROUP BY")
    timing, is_stored = grouping.timing, _is_coarser(graph, grouping) and graph.scope is None
    bounds = [number for number, key in enumerate(grouping.keys) if ordering.identifies_window(block, key)]
    if timing and timing.window.is_session and (not is_stored or graph.waits):
        message = "SESSION over results must go by the window_start or window_end of a TUMBLE or a HOP."
        raise unsupported(message, "Run it as a second stream.")
    if timing and not is_stored:
        reach.waits = f"{timing.window.kind} over results, other than by the bounds of a TUMBLE or a HOP,"
    elif not timing and not all(set(bounds) & set(members) for members in grouping.sets):
        reach.waits = reach.compares
    scope = None
    if graph.liveness is Liveness.ALL and (reach.waits or graph.scope is not None):
        is_stored = graph.scope is None and _merges_in_any_order(grouping)
        if not is_stored:
            grouping, scope = _over_kept_rows(graph, grouping)
    # Results that share a time come in one delta, so their number in that completes their order.
    time = TIME if is_stored and timing else "0"
    position = f"struct_pack(t := {time}, n := row_number() OVER (ORDER BY {ORDER})) AS __p"
    _feed(graph, grouping, [NEVER_LATE, position], reach, is_stored=is_stored)
    aggregate = _operator(graph, grouping)
    if isinstance(aggregate, WindowAggregate):
        aggregate = replace(aggregate, rejects=False)
    elif not reach.waits:
        shape = replace(aggregate.shape, window=block.input.shape.window)
        aggregate = replace(aggregate, shape=shape, sorted_by=tuple(bounds))
    graph.scope = scope
    return _finish(graph, grouping, aggregate, is_stored=is_stored)


def _merges_in_any_order(grouping: Grouping) -> bool:
    return not (grouping.timing or grouping.measures.uses_order or has_collation(*grouping.inputs))


def _over_kept_rows(graph: Builder, grouping: Grouping) -> tuple[Grouping, Scope]:
    """The same over a `Keep`, and the scope of its finished groups."""
    for measure in grouping.measures.bound:
        is_by_key = measure.name.startswith(("arg", "min_by", "max_by"))  # arrival only breaks its ties
        if graph.scope is not None and measure.aggregate.order_dependent and not is_by_key:
            message = f"{measure.name} goes by arrival order, and the rows of a changing result have none."
            raise unsupported(message, "Give the call its own order, as in first(x ORDER BY ts).")
    if graph.scope == {}:
        return grouping, {}
    ways = [[grouping.keys[number] for number in members] for members in grouping.sets]
    block, keys = changing.keep(graph, grouping.block, ways)
    scope = {f"__k{grouping.keys.index(key)}": f"the key {block.readable(key)}" for key in keys}
    return Grouping(block, None, "__p"), scope


def _is_coarser(graph: Builder, grouping: Grouping) -> bool:
    """Whether it is a window by the event time of the windows before it."""
    timing, finer = grouping.timing, grouping.block.input.shape.window
    if not timing or not finer or "start" not in finer.identified_by:
        return False
    bound = grouping.block.role(timing.time)
    if not graph.rules.over_results and (timing.window.kind, bound) != ("TUMBLE", "start"):
        return False
    return bound in windows.BOUNDS.values() and not has_collation(*grouping.inputs)


def _feed(
    graph: Builder, grouping: Grouping, hidden: list[str], reach: Reach | None = None, *, is_stored: bool
) -> Block:
    """Projects all that the state is made from."""
    block, timing, items = grouping.block, grouping.timing, []
    for number, (key, kind) in enumerate(zip(grouping.keys, block.types(grouping.keys), strict=True)):
        items.append(tree.named(tree.cast(key, datatypes.storable(kind)) if is_stored else key, f"__k{number}"))
    items += [tree.named(argument, f"__a{number}") for number, argument in enumerate(grouping.measures.arguments)]
    if timing and not timing.is_labelled:
        items.append(windows.as_event_time(timing.time))
    fed = replace(block, select=block.over_rows(items))
    graph.project(fed, block.over_rows([*items, *map(tree.scalar, hidden)]), reach)
    graph.groupings.append(grouping)
    graph.has_results = True
    return fed


def _operator(graph: Builder, grouping: Grouping) -> GroupAggregate:
    """It has no columns yet, as those follow from its SQL."""
    timing, name, inputs = grouping.timing, graph.name("aggregate"), (graph.last.name,)
    groups = grouping.groups(graph.planning.incomplete.get(name, ()))
    # A key that is a bound stays one, as long as the groups stay in that window.
    keeps_window = timing.is_labelled if timing else len(graph.groupings) > 1
    roles = {}
    for number, key in enumerate(grouping.keys):
        role = grouping.block.role(key)
        roles[f"__k{number}"] = role if role and keeps_window and role in windows.BOUNDS.values() else f"key {number}"
    keys = None if grouping.keeps_rows else frozenset(roles.values()) - {*windows.BOUNDS.values()}
    if not timing:
        return GroupAggregate(name=name, inputs=inputs, shape=Shape({}, None, roles, keys), groups=groups)
    shape = Shape({}, timing.window, roles | {"__start": "start", "__end": "end"}, keys)
    kind = SessionAggregate if timing.window.is_session else WindowAggregate
    return kind(
        name=name, inputs=inputs, shape=shape, groups=groups, window=timing.window, is_labelled=timing.is_labelled
    )


def _finish(graph: Builder, grouping: Grouping, aggregate: GroupAggregate, *, is_stored: bool) -> Block:
    describer = graph.describer
    for measure in aggregate.groups.measures:
        describer.install(measure.aggregate)
    columns = describer.columns(sql := aggregate.one_pass_sql())
    shape = replace(aggregate.shape, columns=visible(columns), labels=_labels(grouping))
    if graph.liveness is not Liveness.NONE and len(grouping.sets) > 1:  # a subtotal's NULL is like a key's
        shape = replace(shape, keys=None)
    operator: Operator = Project(name=graph.name("project"), inputs=aggregate.inputs, shape=shape, sql=sql)
    if is_stored:
        states = map(describer.columns, aggregate.partial().states.values())
        types = tuple({name: datatypes.storable(kind) for name, kind in state} for state in states)
        operator = replace(aggregate, shape=shape, types=types)
    if isinstance(operator, GroupAggregate) and graph.liveness is not Liveness.NONE:
        _add_live(graph, operator, columns)
    else:
        graph.add(operator, columns)
    select = grouping.output.from_(tree.table(graph.last.name, GROUPS))
    return Block(select, graph.last, GROUPS, tuple(shape.columns), describer)


def _labels(grouping: Grouping) -> dict[str, str]:
    bounds = {"__start": "window_start", "__end": "window_end"}
    keys = {f"__k{number}": grouping.block.label(key) for number, key in enumerate(grouping.keys)}
    return bounds | keys | {f"__v{number}": each.text for number, each in enumerate(grouping.measures.bound)}


def _add_live(graph: Builder, aggregate: GroupAggregate, columns: Columns) -> None:
    if isinstance(aggregate, WindowAggregate) and aggregate.closes and graph.liveness is Liveness.ALL:
        graph.add(aggregate, columns)
    elif aggregate.groups.keeps_rows:
        graph.add(replace(aggregate, trigger=Trigger.AT_ONCE), columns)
    else:
        graph.add(aggregate := replace(aggregate, trigger=Trigger.ON_CHANGE), columns)
        changing.revise(graph, aggregate)
