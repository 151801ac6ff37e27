"""A SELECT that keeps nothing: over arrivals one row at a time, or over results that come together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...duck.quoting import fold
from ...errors import unsupported
from ...operators.columns import CARRIED, ORDER, WINDOW
from ...operators.windows import micros, usable
from ...syntax import tree, windows
from ...syntax.tree import Expr
from .. import ordering, trends
from ..flow import Flow, Lowering
from ..grouping import windowing_of
from ..node import Arrivals, Block, Node, Properties, Windowing
from ..projection import project, run_select
from ..trends import Trend


@dataclass(frozen=True, eq=False, kw_only=True)
class SelectRows(Node):
    """A row-wise block over arrivals."""

    window_number: Expr | None = None  # for FROM HOP(...) and its kin

    @staticmethod
    def of(block: Block) -> SelectRows:
        if not block.select.args.get("labels"):
            return SelectRows(reads=(block,), properties=passed_on(block))
        block, windowing, number = labelled(block)
        own = passed_on(block)
        assert own.arrivals
        columns = tuple(replace(column, bound=windows.BOUNDS.get(column.name)) for column in own.columns)
        properties = replace(own, columns=columns, arrivals=replace(own.arrivals, windowing=windowing))
        return SelectRows(reads=(block,), properties=properties, window_number=number)

    def lower(self, inputs: Sequence[Flow], lowering: Lowering) -> Flow:
        assert self.properties.arrivals
        return project(inputs[0], lowering, self.reads[0], carried(self.properties.arrivals, self.window_number))


def passed_on(block: Block) -> Properties:
    """Return the properties of a row-wise block's rows, if its input's are arrivals."""
    windows.refuse_calls(*block.items, block.select.args.get("where"))
    assert block.given.arrivals
    arrivals = block.given.arrivals.after(block)
    return block.given.derived(
        columns=block.output(), rows=block.rows, arrivals=arrivals, is_collated=block.is_collated
    )


def carried(arrivals: Arrivals, window_number: Expr | None = None) -> list[Expr]:
    """Return the hidden columns that go with arrivals, up to the first aggregate."""
    hidden: list[Expr] = [*map(tree.column, CARRIED if arrivals.stream is not None else (*CARRIED, ORDER))]
    return [*hidden, window_number or tree.column(WINDOW)] if arrivals.windowing else hidden


def labelled(block: Block) -> tuple[Block, Windowing, Expr]:
    """Return FROM HOP(...) or its kin as a block with a row for each window of a row, and that window's number."""
    windowing = replace(windowing_of(block, block.select.args["labels"]), is_labelled=True, is_by_from=True)
    window, time, in_micros = windowing.window, windowing.time.expression, usable(micros(tree.hole()))
    if window.is_session:
        message = "SESSION in FROM needs GROUP BY window_start, window_end in the same SELECT."
        raise unsupported(message, "Write GROUP BY key, SESSION(ts, gap).")
    number = window.last(in_micros)
    if window.kind != "TUMBLE":
        number = f"unnest(coalesce(range({window.first(in_micros)}, {number} + 1), [NULL]))"
    made = {name: windows.bound_for_row(window, time, which, number) for name, which in windows.BOUNDS.items()}
    made[WINDOW] = tree.scalar(number, time.copy())
    for node in made.values() if window.kind != "TUMBLE" else ():
        node.meta.update(function="unnest", list_length=window.overlap)
    *bounds, numbered = (tree.named(node, name) for name, node in made.items())
    return (
        block.selecting([*(each for each in block.items if fold(each.alias) not in windows.BOUNDS), *bounds]),
        windowing,
        numbered,
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class SelectResults(Node):
    """A block that does not group, over results. The rows that it compares come in one step, as a window's do."""

    is_last: bool  # so that it sorts the result
    compares: bool

    @staticmethod
    def of(block: Block, *, is_last: bool) -> SelectResults:
        given, reach = block.given, ordering.reach_of(block)
        properties = given.derived(
            columns=block.output(),
            rows=block.rows,
            is_collated=block.is_collated,
            unique_key=None if block.fans_out else given.unique_key,
            blocking=given.blocking or reach.blocking,
            compares=given.compares or reach.compares,
            drops_groups=given.drops_groups or block.fans_out or bool(block.select.args.get("where")),
            loses_groups=given.loses_groups or trends.may_fall(block.rows, {**given.trends, given.rows: Trend.STEADY}),
        )
        return SelectResults(reads=(block,), properties=properties, is_last=is_last, compares=bool(reach.compares))

    def lower(self, inputs: Sequence[Flow], lowering: Lowering) -> Flow:
        (flow,), block = inputs, self.reads[0].reading(inputs[0].name)
        select = ordering.in_order(block, flow.key_items, is_last=self.is_last)
        return run_select(flow, lowering, block, select, compares=self.compares).keyed(flow.key.values())
