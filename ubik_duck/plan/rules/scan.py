"""The nodes that a plan starts with: a stream, or a query over tables alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from sqlglot import exp

from ...duck import datatypes
from ...duck.quoting import fold
from ...operators import sources
from ...operators.columns import CARRIED, ORDER
from ...syntax import tree
from ...syntax.describe import Describer
from ...syntax.tree import Expr
from .. import lineage
from ..flow import Flow, Lowering
from ..lineage import Lineage
from ..names import fingerprint
from ..node import Arrivals, Node, Properties
from ..properties import Column, EventTime


@dataclass(frozen=True, eq=False, kw_only=True)
class Scan(Node):
    stream: str

    @staticmethod
    def of(stream: str, types: Mapping[str, str]) -> Scan:
        rows = Lineage.of(f"stream {stream}")
        columns = (Column(name, datatypes.parse(kind), Lineage.of(fold(name), rows)) for name, kind in types.items())
        arrivals = Arrivals(stream, on_workers=True)
        properties = Properties(columns=tuple(columns), rows=rows, time=EventTime(None), arrivals=arrivals)
        return Scan(properties=properties, stream=stream)

    def lower(self, inputs: Sequence[Flow], lowering: Lowering) -> Flow:
        columns = [*self.properties.typed, *((name, datatypes.parse("BIGINT")) for name in CARRIED)]
        operator = sources.Scan(name=lowering.names.new("scan"), stream=self.stream)
        return replace(lowering.flow(operator, columns), on_workers=True)


@dataclass(frozen=True, eq=False, kw_only=True)
class Constant(Node):
    """A side of a set operation that reads no stream. It holds no watermark back."""

    query: Expr

    @staticmethod
    def of(query: Expr, describer: Describer) -> Constant:
        rows = lineage.of_expression(query, lambda column: Lineage.of(column.name), describer.ctes)
        described = enumerate(describer.columns(_from(query)))
        columns = tuple(Column(name, kind, Lineage.of(f"column {number}", rows)) for number, (name, kind) in described)
        return Constant(properties=Properties(columns=columns, rows=rows, time=EventTime(None)), query=query)

    def lower(self, inputs: Sequence[Flow], lowering: Lowering) -> Flow:
        sql = lowering.describer.text(_from(self.query, f"row_number() OVER () AS {ORDER}"))
        identity = fingerprint((), self.properties.rows)
        operator = sources.Once(name=lowering.names.new("once", identity), fingerprint=identity, sql=sql)
        return lowering.flow(operator, lowering.describer.columns(sql))


def _from(query: Expr, *more: str) -> exp.Select:
    return tree.select(map(tree.scalar, ["*", *more]), exp.Subquery(this=query.copy()))
