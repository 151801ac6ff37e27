"""A GROUP BY over rows that change, whose calls are all made of sums."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...checkpoint.manifest import StateColumn
from ...duck import datatypes
from ...duck.quoting import commas
from ...operators import totals
from ...operators.differences import Differences
from ...operators.groups import Measure
from .. import exchange
from ..flow import Flow, Lowering
from ..grouping import Grouping
from ..lineage import Lineage
from ..names import fingerprint
from ..node import Node
from .arrange import differences

_EXACT = datatypes.INTEGERS | {"decimal"}


def can_total(grouping: Grouping) -> bool:
    """Return whether its calls are sums. That must not depend on the kind of number, which can widen as the job runs."""
    is_plain = not (grouping.windowing or grouping.keeps_rows) and grouping.sets == [[*range(len(grouping.keys))]]
    return is_plain and all(map(_is_sum, grouping.measures.bound))


def _is_sum(measure: Measure) -> bool:
    aggregate = measure.aggregate
    is_sum = all(part.is_flat and all(column.is_sum for column in part.columns) for part in aggregate.layout)
    if not (is_sum and aggregate.value([part.names for part in aggregate.layout])):
        return False
    return all(kind.id != "interval" for part in aggregate.layout for kind in aggregate.state_types(part))


@dataclass(frozen=True, eq=False, kw_only=True)
class Totals(Node):
    """A `Grouping`'s finished groups, as `Aggregate` gives them."""

    grouping: Grouping

    def lower(self, inputs: Sequence[Flow], lowering: Lowering) -> Flow:
        (block,), own = self.reads, self.properties
        fed = exchange.feed(inputs[0], lowering, block, "false")  # no sum goes by the order of rows
        flow = differences(fed, lowering, block, block.output())
        source = flow.operators[-1]
        assert isinstance(source, Differences)
        sums, results = {"count(*)": Lineage.of("rows")}, []
        for measure in self.grouping.measures.bound:
            states = []
            for part in measure.aggregate.parts(measure.feed):
                states.append([_state(sums, column.alone, measure.id) for column in part.columns])
            results.append(f"({measure.aggregate.value(states)})::{measure.aggregate.result_type}")
        types = lowering.describer.columns(f"SELECT {commas(sums)} FROM {flow.name}")
        keys = own.columns[: len(self.grouping.keys)]
        identity = fingerprint([block.filtered], Lineage.of("totals", own.rows, *sums.values()))
        operator = totals.Totals(
            name=lowering.names.new("totals", identity),
            inputs=(flow.name,),
            fingerprint=identity,
            retention=own.retention,
            source=source,
            keys=tuple(StateColumn(key.name, str(key.type), key.lineage.digest, key.label) for key in keys),
            totals=tuple(
                (sql, StateColumn(f"__t{number}", str(kind)))
                for number, (sql, (_, kind)) in enumerate(zip(sums, types, strict=True))
            ),
            results=tuple(results),
            is_exact=all(kind.id in _EXACT for _, kind in types),
            text=commas(measure.text for measure in self.grouping.measures.bound) or "count",
        )
        given = lowering.flow(operator, lowering.describer.columns(operator.whole_sql), flow)
        return replace(given, key={key.name: key.lineage for key in keys})


def _state(sums: dict[str, Lineage], summand: str, call: str) -> str:
    """Add the sum and the count of a summand to the `sums`. Return SQL for that sum, which is NULL without any."""
    names = []
    for sql in (f"sum({summand})", f"count({summand})"):
        sums.setdefault(sql, Lineage.of(f"{call} {len(sums)}"))
        names.append(f"__t{list(sums).index(sql)}")
    return "(CASE WHEN {1} > 0 THEN {0} END)".format(*names)
