"""Event time at a join: what each side goes by, and what later steps can go by."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..operators.columns import TIME, WINDOW
from ..operators.timeliness import BY_ROW, Timeliness
from ..operators.windows import Window, micros, usable
from . import event_time, inputs, tracing, tree, windows
from .bind import Time
from .builder import Builder, JoinTime
from .grouping import Timing
from .join_sides import Sides
from .tree import Node


@dataclass(frozen=True)
class SideTime:
    side: int
    expression: Node
    window: Window | None = None  # if the expression is one of its bounds
    role: str | None = None  # and which
    labelled: Timing | None = None  # if FROM has put the side's rows in that window, by another time

    @staticmethod
    def of(sides: Sides, side: int, expression: Node) -> SideTime:
        given = sides.inputs[side]
        role, labelled = given.block.role(expression), given.graph.labelled
        if not given.window or role not in windows.BOUNDS.values():
            return SideTime(side, expression)
        is_by_from = labelled and not given.graph.has_results and labelled.block.select.args.get("labels")
        return SideTime(side, expression, given.window, role, labelled if is_by_from else None)

    @property
    def lead(self) -> int:
        """The watermark of windows is a start, and an end is at least this far after its own."""
        if self.role != "end" or not self.window:
            return 0
        is_fixed = self.window.kind in ("TUMBLE", "HOP") and self.window.ruler.unit == "micros"
        return self.window.size if is_fixed else 1

    @property
    def identifies_window(self) -> bool:
        return bool(self.window and not self.window.is_session and self.role in self.window.identified_by)

    @property
    def rank(self) -> tuple[bool, bool]:
        """Among several, a bound that tells windows apart comes first, and then a start, which no end is before."""
        return not self.identifies_window, self.role != "start"


def goes_by(sides: Sides, times: Sequence[SideTime]) -> bool:
    def claimed(time: SideTime) -> Time:
        if time.labelled:
            return Time(time.labelled.block, time.labelled.time)
        return Time(sides.inputs[time.side].block, time.expression)

    return event_time.goes_by(*((sides.graphs[time.side], claimed(time)) for time in times))


def feed(sides: Sides, time: SideTime, hidden: Sequence[Node] = ()) -> None:
    """With its TIME, and without its late rows."""
    own = tree.named(tree.scalar(f"{usable(micros(tree.hole()))} - {time.lead}", time.expression.copy()), TIME)
    graph, window = sides.graphs[time.side], time.labelled.window if time.labelled else None
    graph.reject_unless(Timeliness.for_window(window) if window else BY_ROW)
    sides.feed(time.side, [own, *hidden, *([tree.column(WINDOW)] if window else [])])
    inputs.admit(graph, Timeliness.for_window(window, is_labelled=True) if window else BY_ROW, window)


class OutputTimes:
    """Those of the sides' times that the join's watermark holds for."""

    def __init__(self, sides: Sides, times: Sequence[SideTime]) -> None:
        self._sides, self._times = sides, times[: 1 if sides.is_asof else len(sides.shown)]
        # The time of a side whose window every row of the result is in.
        self._windowed = next((t for t in self._times if t.identifies_window and sides.is_always_there(t.side)), None)

    def selected(self) -> list[str]:
        """The number of that window."""
        if not (time := self._windowed) or not time.window:
            return []
        bound = micros(self._sides.sql(time.expression))
        return [f"{time.window.last(bound) if time.role == 'start' else time.window.first(f'{bound} - 1')} AS {WINDOW}"]

    def roles(self) -> dict[str, str]:
        """The bounds of that window, also as the other side has them if an inner join makes those equal."""
        if not (own := self._windowed):
            return {}
        sides, pair = self._sides, tuple(time.expression for time in self._times)
        is_shared = sides.kind == "INNER" and pair in sides.condition.equalities().values()
        alike = [time for time in self._times if (time.window, time.role) == (own.window, own.role)]
        return {
            sides.fed[time.side][node]: role
            for time in (alike if is_shared else [own])
            for node, role in sides.roles(time.side).items()
            if role and role in windows.BOUNDS.values()
        }

    def offer_to(self, graph: Builder) -> None:
        """For the chain that starts at the join."""
        sides, block = self._sides, inputs.whole(graph)
        for time in self._times:
            ends = (node for node, role in sides.roles(time.side).items() if time.window and role == "end")
            for expression in (time.expression, *ends):
                origin = tracing.origin((), Time(block, sides.after(expression, block.table)))
                graph.join_times[origin] = JoinTime(time.side, sides.is_always_there(time.side))
        if (own := self._windowed) and own.window:
            graph.labelled = Timing(own.window, block, sides.after(own.expression, block.table), is_labelled=True)
