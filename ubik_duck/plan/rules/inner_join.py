"""Inner joins by equal keys with no time bound, as one node for any number of inputs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

from ...duck.quoting import commas, ident
from ...errors import NoRule
from ...operators import inner_join
from ...operators.columns import ORDER
from ...operators.differences import Differences
from ...operators.timeliness import Timeliness
from ...syntax.clauses import has_collation, refuse_collation
from ...syntax.tree import Expr
from .. import exchange
from ..flow import Flow, Lowering
from ..join_sides import Fed
from ..lineage import Lineage
from ..node import Arrivals, Node
from ..properties import EventTime, Upsert
from .arrange import differences, identity
from .join import common_type, joined_properties


@dataclass(frozen=True, eq=False, kw_only=True)
class InnerJoin(Node):
    """An inner join that keeps each input once. Its result is final unless one of them changes."""

    sides: Fed

    @staticmethod
    def of(sides: Fed) -> InnerJoin:
        """Return the node for a condition that has only `keys_among` its terms."""
        refuse_collation(any(block.reads_collated for block in sides.blocks))
        pairs = [{*map(sides.condition.side_of, pair)} for pair in sides.condition.equalities().values()]
        tied: set[int | None] = {0}
        for _ in sides.blocks:
            tied = tied.union(*(pair for pair in pairs if pair & tied))
        if len(tied) < len(sides.blocks):
            raise NoRule(f"{sides.text} has an input with no equality.")
        properties = joined_properties(sides, set())
        if any(block.given.changes for block in sides.blocks):
            parts = ((side, part) for side, block in enumerate(sides.blocks) for part in identity(block))
            key = tuple(Lineage.of(f"of side {side}", part) for side, part in parts)
            properties = replace(properties, upsert=Upsert(key), blocking=sides.text)
        else:
            time = EventTime.merged((block.given.time for block in sides.blocks), frozenset())
            properties = replace(properties, time=time, arrivals=Arrivals(None, on_workers=False))
        return InnerJoin(reads=tuple(map(sides.feeding, sides.shown)), properties=properties, sides=sides)

    def lateness(self, later: Timeliness | None) -> Sequence[Timeliness | None]:
        return [None] * len(self.reads)

    def lower(self, inputs: Sequence[Flow], lowering: Lowering) -> Flow:
        sides, upsert = self.sides, self.properties.upsert
        keys, flows = [key for pair in sides.condition.equalities().values() for key in pair], []
        role = "differences" if upsert else f"joined by {sides.definition.digest}"  # final results cannot be made again
        for flow, block, fed in zip(exchange.untimed(self, inputs, lowering), sides.blocks, sides.fed, strict=True):
            found_by = next((list(fed).index(key) for key in keys if key in fed), 0)
            kind = functools.partial(Differences, is_final=not upsert, found_by=found_by)
            flows.append(differences(flow, lowering, block, [*fed.values()], kind, role=role, is_numbered=bool(upsert)))
        aliases = list(map(inner_join.alias_of, sides.shown))
        columns = (f"{aliases[side]}.{ident(name)}" for side in sides.shown for name in sides.names(side))
        order = commas(f"o{side} := {alias}.{ORDER}" for side, alias in enumerate(aliases))
        key = tuple(f"{alias}.{name}" for alias, flow in zip(aliases, flows, strict=True) for name in flow.key)
        operator = inner_join.InnerJoin(
            name=lowering.names.new("join"),
            inputs=tuple(flow.name for flow in flows),
            sides=tuple(cast(Differences, flow.operators[-1]) for flow in flows),
            selected=commas(columns, [f"struct_pack({order}) AS {ORDER}"], () if upsert else exchange.UNTIMED),
            condition=sides.sql(*sides.condition.terms, aliases=aliases),
            key=key if upsert else None,
            text=sides.text,
        )
        flow = lowering.flow(operator, lowering.describer.columns(operator.sql(operator.inputs)), *flows)
        return flow.keyed(upsert.key) if upsert else flow


def keys_among(sides: Fed) -> list[Expr]:
    """Return the terms of a condition that equate keys of two inputs, and cannot fail."""
    equalities = sides.condition.equalities().items()
    return [term for term, pair in equalities if not has_collation(*pair) and common_type(sides, pair)]
