"""Which rows a call with OVER needs, around the one that it gives a result for."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from sqlglot import exp

from ..checkpoint.clock import DAY
from ..operators.windows import FAR
from ..syntax import calls, tree, windows
from ..syntax.tree import Expr
from . import carries
from .node import Block


class Unit(enum.Enum):
    CARRIED = enum.auto()  # all rows up to this one, of which a running state is enough
    ROWS = enum.auto()
    RANGE = enum.auto()  # microseconds


@dataclass(frozen=True)
class Extent:
    unit: Unit
    behind: int | None = None  # None if it reaches the key's first row
    ahead: int = 0


@dataclass(frozen=True)
class Step:
    """Calls that one operator evaluates."""

    overs: tuple[exp.Window, ...]
    extent: Extent


def steps(block: Block) -> list[Step]:
    """Return the steps for a block whose OVERs ascend in time, or none if a result may depend on any later row.

    Calls share a step if they sort their rows alike and measure in one unit. Those that look ahead come last.
    """
    alike: dict[object, dict[exp.Window, Extent]] = {}
    for over in block.analytics:
        if not (extent := _extent(block, over)):
            return []
        alike.setdefault((frozenset(over.args["partition_by"]), *tree.orders(over), extent.unit), {})[over] = extent
    found = (Step(tuple(extents), _union(list(extents.values()))) for extents in alike.values())
    return sorted(found, key=lambda step: step.extent.ahead > 0)


def _union(extents: list[Extent]) -> Extent:
    behind = [each.behind for each in extents]
    farthest = None if None in behind else max(each or 0 for each in behind)
    return Extent(extents[0].unit, farthest, max(each.ahead for each in extents))


def _extent(block: Block, over: exp.Window) -> Extent | None:
    call, frame = over.this, over.meta["frame"]
    is_running = frame.start == "UNBOUNDED_PRECEDING" and frame.end.startswith("CURRENT_ROW") and not _excludes(frame)
    if calls.chain_of(call) or call.this in calls.FRAME_VALUES:
        return Extent(Unit.CARRIED) if is_running and carries.can_carry(block, call) else _of_frame(over)
    if tree.orders(call):
        return None
    if call.this in calls.RANKING:
        return Extent(Unit.CARRIED)
    return _of_shift(call) if call.this in ("lag", "lead") else None


def _excludes(frame: tree.Frame) -> bool:
    return frame.excluded in ("CURRENT_ROW", "GROUP", "TIES")


def _of_shift(call: Expr) -> Extent | None:
    offset = _rows(call.expressions[1]) if len(call.expressions) > 1 else 1
    if offset is None or abs(offset) > FAR:
        return None
    behind = offset if call.this == "lag" else -offset
    if call.args.get("ignore_nulls"):
        return Extent(Unit.ROWS) if behind >= 0 else None
    return Extent(Unit.ROWS, max(behind, 0), max(-behind, 0))


def _of_frame(over: exp.Window) -> Extent | None:
    frame, offsets = over.meta["frame"], list(over.args["spec"].expressions)
    edges = frame.start, frame.end
    counts_rows = any(edge.endswith("ROWS") for edge in edges)
    if frame.end == "UNBOUNDED_FOLLOWING" or any(edge.endswith("GROUPS") for edge in edges):
        return None
    if counts_rows and frame.excluded in ("GROUP", "TIES"):
        return None
    behind = ahead = 0
    for edge in (edge for edge in edges if edge.startswith("EXPR")):
        length = _rows(offsets.pop(0)) if counts_rows else _micros(offsets.pop(0))
        if length is None or not 0 <= length < FAR // 8:
            return None
        if "PRECEDING" in edge:
            behind = max(behind, length)
        else:
            ahead = max(ahead, length)
    return Extent(Unit.ROWS if counts_rows else Unit.RANGE, None if "UNBOUNDED" in frame.start else behind, ahead)


def _rows(offset: Expr) -> int | None:
    (number,) = calls.constant(offset) or (None,)
    return number if type(number) is int else None


def _micros(offset: Expr) -> int | None:
    """Return the most microseconds that an offset can be, as months differ."""
    if not calls.constant(offset) or not windows.is_interval(written := tree.sql(offset)):
        return None
    months, days, rest = windows.interval_parts(written, "")
    return None if min(months, days, rest) < 0 else (31 * months + days) * DAY + rest
