"""The nodes that end a plan: arrivals in their order, and a LIMIT that is counted."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ...duck.quoting import commas, ident
from ...errors import UbikError
from ...operators import exchange, limit
from ...operators.columns import POSITION
from ...operators.project import Project
from ...syntax.clauses import Cut
from ..flow import Flow, Lowering
from ..lineage import Lineage
from ..names import fingerprint
from ..node import Block, Node


def no_columns_yet() -> UbikError:
    return UbikError("BIND_ERROR", "The source has no columns to select yet.", "Name them with the schema option.")


@dataclass(frozen=True, eq=False, kw_only=True)
class Gather(Node):
    """Makes results of arrivals: in the driver, in their order, and without their hidden columns."""

    @staticmethod
    def of(block: Block) -> Gather:
        if not block.given.columns:
            raise no_columns_yet()
        return Gather(reads=(block,), properties=block.given.derived(arrivals=None))

    def lower(self, inputs: Sequence[Flow], lowering: Lowering) -> Flow:
        (flow,), given = inputs, self.reads[0].given
        rows = f"SELECT {commas(map(ident, given.by_name))} FROM {flow.name}"
        order = f" ORDER BY {POSITION}{'' if flow.is_in_order else ', row_number() OVER ()'}"
        columns = flow.columns[: len(given.columns)]
        if flow.on_workers:
            sql = rows if flow.is_in_order else rows + order
            return lowering.flow(
                exchange.Gather(name=lowering.names.new("gather"), inputs=(flow.name,), sql=sql), columns, flow
            )
        sql = rows + order if given.arrivals and given.arrivals.stream is not None else rows
        return lowering.flow(Project(name=lowering.names.new("project"), inputs=(flow.name,), sql=sql), columns, flow)


@dataclass(frozen=True, eq=False, kw_only=True)
class Limit(Node):
    """LIMIT and OFFSET over results that are final as they come. Reaching it ends the job."""

    cut: Cut

    @staticmethod
    def of(block: Block, cut: Cut) -> Limit:
        return Limit(reads=(block,), properties=block.given.derived(), cut=cut)

    def lower(self, inputs: Sequence[Flow], lowering: Lowering) -> Flow:
        (flow,), (most, offset) = inputs, self.cut
        identity = fingerprint((), Lineage.of(f"limit {most} {offset}"))  # its count holds for any input
        name = lowering.names.new("limit", identity)
        operator = limit.Limit(name=name, inputs=(flow.name,), fingerprint=identity, limit=most, offset=offset)
        return lowering.flow(operator, flow.columns, flow)
