"""A table of a script, and the step that several of its statements share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sqlglot import exp

from ...duck import datatypes
from ...duck.quoting import fold
from ...operators import sharing
from ...syntax import tree
from ...syntax.describe import Describer
from ...syntax.scope import bound_column
from .. import exchange
from ..flow import Flow, Lowering
from ..node import Block, Node
from .arrange import differences
from .result import no_columns_yet

_ROWS = "__ubik_table"


@dataclass(frozen=True, eq=False, kw_only=True)
class Table(Node):
    """Keeps its input's rows for readers of the checkpoint. The statements that name the table read that input."""

    name: str

    @staticmethod
    def of(name: str, node: Node, describer: Describer) -> Table:
        if not node.properties.columns:
            raise no_columns_yet()
        items = [tree.named(bound_column(_ROWS, column), column) for column in node.properties.by_name]
        block = Block.over(node, _ROWS, describer, exp.Select(expressions=items))
        return Table(reads=(block,), properties=node.properties.derived(columns=block.output()), name=name)

    def lower(self, inputs: Sequence[Flow], lowering: Lowering) -> Flow:
        (flow,), (block,), role = exchange.untimed(self, inputs, lowering), self.reads, f"table {fold(self.name)}"
        return differences(flow, lowering, block, self.properties.columns, sharing.Table, role=role, is_numbered=False)


def shared(node: Node, flow: Flow, lowering: Lowering) -> Flow:
    """Return the flow for a node's several readers. Rows that a temporary table would change are computed for each."""
    is_storable = not (node.properties.is_collated or any(datatypes.has_unknown(kind) for _, kind in flow.columns))
    if not (is_storable and node.reads):
        return flow
    operator = sharing.Share(name=lowering.names.new("share"), inputs=(flow.name,))
    return replace(flow, operators=lowering.flow(operator, flow.columns, flow).operators)
