"""Event time at a join: what each side goes by, and what later nodes can go by."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..operators.columns import TIME, WINDOW
from ..operators.timeliness import Timeliness
from ..operators.windows import Window, micros, placed
from ..syntax import tree
from ..syntax.tree import Expr
from . import exchange
from .flow import Flow, Lowering
from .join_sides import Sides
from .lineage import Lineage
from .node import Block, Time, Windowing
from .properties import EventTime


@dataclass(frozen=True)
class SideTime:
    """The timestamp by which one side of a join is bounded."""

    side: int
    expression: Expr
    claimed: Time  # what its streams' watermark must follow
    window: Window | None = None  # if the expression is one of its bounds
    bound: str | None = None  # and which
    is_by_from: bool = False  # FROM has put the side's rows in that window, by the `claimed` time

    @staticmethod
    def of(sides: Sides, side: int, expression: Expr) -> SideTime:
        block, window = sides.blocks[side], sides.inputs[side].window
        if not window or not (bound := block.bound_of(expression)):
            return SideTime(side, expression, Time(block, expression))
        if (windowing := block.given.arrivals and block.given.arrivals.windowing) and windowing.is_by_from:
            return SideTime(side, expression, windowing.time, window, bound, is_by_from=True)
        return SideTime(side, expression, Time(block, expression), window, bound)

    @property
    def lead(self) -> int:
        """How far at least it is after the watermark, which for windows is a start."""
        if self.bound != "end" or not self.window:
            return 0
        is_fixed = self.window.kind in ("TUMBLE", "HOP") and self.window.ruler.unit == "micros"
        return self.window.size if is_fixed else 1

    @property
    def identifies_window(self) -> bool:
        return bool(self.window and not self.window.is_session and self.bound in self.window.identified_by)

    @property
    def rank(self) -> tuple[bool, bool]:
        """Its place among several: first a bound that tells windows apart, and then a start, which no end is before."""
        return not self.identifies_window, self.bound != "start"

    def timeliness(self, *, needs_time: bool, is_labelled: bool = False) -> Timeliness:
        if self.window and self.is_by_from:
            return Timeliness.for_window(self.window, is_labelled=is_labelled)
        return Timeliness.by_row(needs_time=needs_time)

    def feed(
        self, flow: Flow, lowering: Lowering, block: Block, timeliness: Timeliness, hidden: Sequence[Expr]
    ) -> Flow:
        """Return the side's flow in the driver, with its TIME and without its late rows."""
        own = tree.named(tree.scalar(f"{placed(tree.hole())} - {self.lead}", self.expression.copy()), TIME)
        number = [tree.column(WINDOW)] if self.is_by_from else []
        flow = exchange.feed(flow, lowering, block, exchange.order_of(flow, block), [own, *hidden, *number])
        return exchange.to_driver(flow, lowering, timeliness, self.window if self.is_by_from else None)


class OutputTimes:
    """Those of the sides' times that the join's watermark holds for."""

    def __init__(self, sides: Sides, times: Sequence[SideTime]) -> None:
        self._sides, self.times = sides, times[: 1 if sides.is_asof else len(sides.shown)]
        # The time of a side whose window every row of the result is in.
        self._windowed = next((t for t in self.times if t.identifies_window and sides.is_always_there(t.side)), None)

    def selected(self) -> list[str]:
        """Return the hidden column for the number of that window, if there is one."""
        if not (time := self._windowed) or not time.window:
            return []
        bound = micros(self._sides.sql(time.expression))
        return [
            f"{time.window.last(bound) if time.bound == 'start' else time.window.first(f'{bound} - 1')} AS {WINDOW}"
        ]

    @property
    def windowing(self) -> Windowing | None:
        time = self._windowed
        return Windowing(time.window, time.claimed, is_labelled=True) if time and time.window else None

    @property
    def sides_in_window(self) -> set[int]:
        """The sides whose bounds are those of that window: its own, and the other if an inner join makes them equal."""
        if not (own := self._windowed):
            return set()
        pair = tuple(time.expression for time in self.times)
        is_shared = self._sides.kind == "INNER" and pair in self._sides.condition.equalities().values()
        return {own.side} | {t.side for t in self.times if is_shared and (t.window, t.bound) == (own.window, own.bound)}

    @property
    def event_time(self) -> EventTime:
        sides, owners = self._sides, dict[Lineage, int]()
        for time in self.times:
            ends = (node for node, column in sides.fed[time.side].items() if time.window and column.bound == "end")
            owners |= dict.fromkeys(map(sides.lineage, (time.expression, *ends)), time.side)
        never_null = frozenset(time for time, side in owners.items() if sides.is_always_there(side))
        return replace(EventTime.merged((block.given.time for block in sides.blocks), never_null), sides=owners)
