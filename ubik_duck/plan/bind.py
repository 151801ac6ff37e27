"""Builds a query's logical plan, one block at a time from the streams up. This is where each rule is tried."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from sqlglot import exp

from ..syntax import sources, tree, windows
from ..syntax.clauses import plain_limit, without_limit
from ..syntax.describe import Describer
from ..syntax.sources import Source
from . import from_clause, ordering, tracing
from .event_time import Timekeeper
from .node import Block, Context, Node, Reconsider
from .reader import Reader
from .rules.aggregate import Aggregate
from .rules.arrange import Arrange
from .rules.deduplicate import Deduplicate
from .rules.over import FirstArrivals, Over
from .rules.result import Gather, Limit
from .rules.scan import Constant, Scan
from .rules.select import SelectResults, SelectRows, labelled
from .rules.union import Union, finishing_selects

Types = Mapping[str, Mapping[str, str]]  # of each stream's columns


def bind(source: Source, types: Types, describer: Describer, context: Context, *, shares: bool) -> tuple[Node, Context]:
    """Return the node for a query's result, and the context with each stream's event time.

    Unless it `shares`, a CTE has nodes of its own for each use.
    """
    binder = _Binder(types, describer, context, shares=shares)
    try:
        result = binder.node(source, Reader(is_caller=True, keeps_state=False))
        binder.check_times(result)
    except Reconsider as other:
        return bind(source, types, describer, other.context, shares=shares)
    return result, binder.times.context


class _Binder:
    def __init__(self, types: Types, describer: Describer, context: Context, *, shares: bool) -> None:
        self.times, self._describer = Timekeeper(context), describer
        self._scan = functools.cache(lambda stream: Scan.of(stream, types[stream]))
        self.node = functools.cache(self._node) if shares else self._node

    def _node(self, source: Source, reader: Reader) -> Node:
        match source:
            case sources.Stream(key=key):
                return self._scan(key)
            case sources.Tables(query=query):
                return Constant.of(query, self._describer)
            case sources.SetOperation(operation=operation):
                union = Union.of(operation, [self.node(side, Reader()) for side in source.inputs], self._describer)
                return self._selects(union, finishing_selects(operation, union.names), reader)
            case sources.Select(inputs=(below,), select=select):
                inner = below.select if isinstance(below, sources.Select) else None
                node = self.node(below, reader.through(select, inner))
                return self._block(Block.bind(select, node, self._describer), reader)
        assert isinstance(source, sources.Select)
        inputs = [self.node(each, Reader()) for each in source.inputs]
        return self._block(from_clause.joined(source.select, inputs, self._describer, self.times), reader)

    def _selects(self, node: Node, selects: Sequence[exp.Select], reader: Reader) -> Node:
        *inner, last = selects
        below = self._selects(node, inner, reader.through(last, None)) if inner else node
        return self._block(Block.bind(last, below, self._describer), reader)

    def _block(self, block: Block, reader: Reader) -> Node:
        """Return a block's node. A rule that takes only a part of it leaves the rest as a block over its own node."""
        times = self.times
        if block.given.arrivals:
            block = times.note(Over.of(block, times.context))
            if node := self._row_wise(block, reader):
                return node
            block = times.note(Aggregate.of_arrivals(block, times.context))
        elif block.select.args.get("labels"):
            block, _, _ = labelled(block)
        elif block.groups:
            block = Aggregate.of_results(block, times.context)
        return self._over_results(Over.of(block, times.context), reader)

    def _row_wise(self, block: Block, reader: Reader) -> Node | None:
        """Return the node for a block that takes arrivals one at a time, if this one does."""
        if cut := plain_limit(block.select) if reader.is_caller else None:
            block = replace(block, select=without_limit(block.select))
        node = Deduplicate.of(block, reader, self.times.context) or (
            SelectRows.of(block) if block.is_row_wise else None
        )
        if node and reader.is_caller:
            node = Gather.of(Block.over(node, "", self._describer))
        return Limit.of(Block.over(node, "", self._describer), cut) if node and cut else node

    def _over_results(self, block: Block, reader: Reader) -> Node:
        """Return the node for a block that does not group. A LIMIT over windows as they close is counted."""
        windows.refuse_calls(*tree.after_grouping(block.select), block.select.args.get("where"))
        uncut = replace(block, select=without_limit(block.select))
        is_final = block.given.window and not (block.given.changes or ordering.reach_of(uncut).blocking)
        cut = plain_limit(block.select) if reader.is_caller and is_final else None
        node = SelectResults.of(Arrange.if_compared(uncut if cut else block, reader), is_last=reader.is_caller)
        return Limit.of(Block.over(node, "", self._describer), cut) if cut else node

    def check_times(self, result: Node) -> None:
        """Raise `Reconsider` if a deduplication goes by an event time that its stream's rows turn out not to have."""
        context = self.times.context
        for node in result.upstream():
            if isinstance(node, FirstArrivals) and node.properties.arrivals:
                claim = context.times.get(node.properties.arrivals.stream or "")
                if claim is None or tracing.fans_out(claim):
                    raise Reconsider(replace(context, ttl_frees_keys=False))
