"""Gives each stream its event time. A step that wants to go by an expression asks, and the first to ask is given it."""

from __future__ import annotations

from collections.abc import Sequence

from . import tracing, tree, windows
from .bind import Block, Time
from .builder import Builder, Claim
from .tree import Node

_PICKING = ("OPERATOR_COALESCE", "greatest", "least")


def goes_by(*wanted: tuple[Builder, Time]) -> bool:
    """Whether a watermark can follow each of these times. If so, one does from now on."""
    found = [_claims(graph, (), time) for graph, time in wanted]
    if None in found:
        return False
    times = wanted[0][0].planning.times
    granted = dict(times)
    for claim in (claim for claims in found for claim in claims or ()):
        if granted.setdefault(claim.stream, claim).origin != claim.origin:
            return False
    times.update(granted)
    return True


def _claims(graph: Builder, above: Sequence[Block], time: Time) -> list[Claim] | None:
    """What it asks of the streams. `above` are the blocks that lead from the graph's last operator to the time's."""
    if graph.changes:
        return None
    if graph.has_results:
        results = (*above, time.block)[0].input
        bounds = (name for name, role in results.shape.roles.items() if role in windows.BOUNDS.values())
        is_bound = tracing.origin(above, time) in [tree.column(name, results.name) for name in bounds]
        return [] if results.shape.window and is_bound else None
    blocks = (*graph.row_blocks, *above)
    if graph.stream is not None:
        return [Claim(graph.stream, blocks, time, tracing.origin(blocks, time))]
    if not graph.branches:
        return [] if _is_join_time(graph, tracing.origin(blocks, time)) else None
    found = [_claims(branch, (block, *blocks), time) for branch, block in graph.branches]
    claims = [claim for each in found for claim in each or ()]
    # Rows that leave the workers before the step were admitted by one time for each source row.
    traced = (tracing.event_time(each.blocks, each.time) for each in claims)
    has_several = not graph.is_on_workers and any(each.fans_out for each in traced)
    return None if None in found or has_several else claims


def _is_join_time(graph: Builder, origin: Node) -> bool:
    """One that is never NULL: a side's if each row has that side, or else a choice between both."""
    picks = origin not in graph.join_times and (tree.function_name(origin) or tree.kind(origin)) in _PICKING
    parts = origin.expressions if picks else [origin]
    if not all(part in graph.join_times for part in parts):
        return False
    times = [graph.join_times[part] for part in parts]
    return len({time.side for time in times}) > 1 or any(time.is_always_there for time in times)
