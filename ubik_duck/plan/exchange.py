"""Lowers one input of a join or a union: its columns, its order, and its way from the workers to the driver."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..duck import datatypes
from ..operators.columns import CARRIED, NEVER_LATE, ORDER, POSITION, TIME
from ..operators.exchange import Exchange
from ..operators.timeliness import Timeliness
from ..operators.windows import Window
from ..syntax import tree
from ..syntax.tree import Expr
from .flow import Flow, Lowering
from .node import Block, Node
from .projection import project

# CARRIED, for rows that come from no single row of a source.
UNTIMED = (f"NULL::BIGINT AS {POSITION}", f"0::BIGINT AS {TIME}", NEVER_LATE)
_MOST_ORDER_FIELDS = 128


def order_of(flow: Flow, block: Block) -> str:
    """Return SQL for the order of a block's rows. Each join or union of a CTE with itself would double its fields."""
    is_too_wide = str(flow.types.get(ORDER)).count(",") >= _MOST_ORDER_FIELDS
    return f"hash({block.arrival})" if is_too_wide else block.arrival


def feed(flow: Flow, lowering: Lowering, block: Block, order: str, hidden: Sequence[Expr] = ()) -> Flow:
    """Return the flow of a block's columns, with `order` as ORDER. `hidden` may have a TIME of its own."""
    carried = map(tree.column, CARRIED) if block.given.arrivals else map(tree.scalar, UNTIMED)
    kept = [node for name, node in zip(CARRIED, carried, strict=True) if name not in {each.alias for each in hidden}]
    fed = project(flow, lowering, block, [*kept, tree.scalar(f"{order} AS {ORDER}"), *hidden, *flow.key_items])
    return fed.keyed(flow.key.values())


def untimed(node: Node, inputs: Sequence[Flow], lowering: Lowering) -> list[Flow]:
    """Return the flow of each of a node's inputs in the driver, if it goes by no time."""
    paired = zip(inputs, node.reads, strict=True)
    return [to_driver(feed(flow, lowering, block, order_of(flow, block)), lowering) for flow, block in paired]


def to_driver(
    flow: Flow, lowering: Lowering, timeliness: Timeliness | None = None, window: Window | None = None
) -> Flow:
    """Return the same rows in the driver, less those that are late. `window` is one that FROM has put them in."""
    if not (flow.on_workers or window):
        return flow
    columns = {name: datatypes.as_kept(kind) for name, kind in flow.types.items()}
    name = lowering.names.new("exchange")
    operator = Exchange(name=name, inputs=(flow.name,), columns=columns, timeliness=timeliness, window=window)
    return replace(lowering.flow(operator, flow.columns, flow), key=flow.key)
