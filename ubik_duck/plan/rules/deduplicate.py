"""Keeps the first arrival of each key: DISTINCT, DISTINCT ON, or a row_number() with no order that is held to 1."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...checkpoint.manifest import StateColumn
from ...duck import datatypes
from ...errors import NoRule
from ...operators import deduplicate
from ...operators.base import Retention
from ...operators.columns import PREFIX, TIME
from ...syntax import tree, windows
from ...syntax.clauses import has_collation, refuse_collation
from ...syntax.tree import Expr
from ..flow import Flow, Lowering
from ..lineage import Lineage
from ..names import fingerprint
from ..node import Block, Context, Node
from ..projection import project
from ..reader import Reader
from .over import FirstArrivals
from .select import SelectRows, carried, passed_on


@dataclass(frozen=True, eq=False, kw_only=True)
class Deduplicate(Node):
    keys: tuple[Expr, ...]

    @staticmethod
    def of(block: Block, reader: Reader, context: Context) -> Node | None:
        """Return the node for a block over arrivals, if all that it does across rows is to deduplicate them."""
        arrivals = block.given.arrivals
        assert arrivals
        is_in_source_order = arrivals.stream is not None and arrivals.on_workers and not arrivals.is_deduplicated
        if not is_in_source_order or not (keys := _keys(block, reader)):
            return None
        block = _as_if_first(block)
        refuse_collation(block.reads_collated or has_collation(*keys))
        if context.ttl is not None and context.ttl_frees_keys and not arrivals.windowing:
            return SelectRows.of(FirstArrivals.of_keys(block, keys, context.ttl))
        own = passed_on(block)
        assert own.arrivals
        properties = replace(
            own,
            rows=Lineage.of("deduplicate", own.rows, *map(block.lineage, keys)),
            retention=Retention.UNBOUNDED,
            arrivals=replace(own.arrivals, is_deduplicated=True),
        )
        return Deduplicate(reads=(block,), properties=properties, keys=tuple(keys))

    def lower(self, inputs: Sequence[Flow], lowering: Lowering) -> Flow:
        (block,), names = self.reads, [f"{PREFIX}key_{number}" for number in range(len(self.keys))]
        assert self.properties.arrivals
        flow = project(
            inputs[0], lowering, block, [*carried(self.properties.arrivals), *map(tree.named, self.keys, names)]
        )
        keys = (
            StateColumn(name, datatypes.storable(flow.types[name]), block.lineage(key).digest, block.readable(key))
            for name, key in zip(names, self.keys, strict=True)
        )
        identity = fingerprint([block.rows], Lineage.of("deduplicate", *map(block.lineage, self.keys)))
        operator = deduplicate.Deduplicate(
            name=lowering.names.new("deduplicate", identity),
            inputs=(flow.name,),
            fingerprint=identity,
            retention=self.properties.retention,
            keys=tuple(keys),
            is_timely=f"({lowering.lateness.is_timely} OR {TIME} IS NULL)" if lowering.lateness else "true",
        )
        return replace(lowering.flow(operator, flow.columns, flow), is_in_order=flow.is_in_order)


def _keys(block: Block, reader: Reader) -> list[Expr] | None:
    analytics = {over.meta["site"]: over for over in block.analytics}
    if block.groups or block.is_sorted_or_cut or len(analytics) + (block.distinct_keys is not None) != 1:
        return None
    if block.distinct_keys is not None:
        # A DISTINCT that nothing builds on is a GROUP BY, whose results come in key order.
        keys = block.distinct_keys if block.is_distinct_on or reader.keeps_state else None
    else:
        (over,) = analytics.values()
        is_by_arrival = over.this.this == "row_number" and not tree.orders(over) and not tree.orders(over.this)
        has_other_tests = len(tree.conjuncts(block.select.args.get("qualify"))) > 1
        keeps_first = is_by_arrival and not has_other_tests and 1 in reader.limits_on(block, over)
        keys = over.args["partition_by"] if keeps_first else None
    is_per_window = any(block.bound_of(key) or any(map(windows.bound_of, key.walk())) for key in keys or ())
    return None if is_per_window else keys


def _as_if_first(block: Block) -> Block:
    """Return the block's rows before they are deduplicated, each numbered as if it were the first."""
    if block.analytics and any(map(tree.is_unnest, block.own())):
        hint = "Deduplicate in a subquery, and unnest its result."
        raise NoRule("One SELECT both deduplicates and unnests.", hint)
    return block.selecting(
        [
            tree.rewrite(item, lambda node: tree.scalar("1::BIGINT") if node in block.analytics else None)
            for item in block.items
        ]
    )
