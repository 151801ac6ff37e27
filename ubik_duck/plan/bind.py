"""Builds a query's logical plan, one block at a time from the streams up. This is where each rule is tried."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import duckdb
from sqlglot import exp

from ..errors import NoRule, UbikError
from ..formats.changes import APPENDS
from ..syntax import relations, sources, tree, windows
from ..syntax.bind import bind_in_place
from ..syntax.clauses import plain_limit, without_limit
from ..syntax.describe import Describer
from ..syntax.parse import expression
from ..syntax.query import Query
from ..syntax.script import Kind, Statement
from ..syntax.sources import Derived, Source
from . import from_clause, ordering, tracing
from .event_time import Timekeeper
from .inputs import Inputs, has_window
from .node import Block, Context, Node, Reconsider, upstream
from .reader import Reader
from .rules.aggregate import Aggregate
from .rules.aging import Aging
from .rules.arrange import Arrange
from .rules.current_rows import CurrentRows
from .rules.deduplicate import Deduplicate
from .rules.over import FirstArrivals, Over
from .rules.recompute import Recompute
from .rules.result import Gather, Limit
from .rules.scan import Constant, Scan
from .rules.select import SelectResults, SelectRows, labelled
from .rules.table import Table
from .rules.union import Union, finishing_selects, sides_of

Types = Mapping[str, Mapping[str, str]]  # of each stream's columns


class Bound(NamedTuple):
    results: list[Node]  # for each of the script's
    context: Context  # with each stream's event time
    places: Mapping[Node, str]  # of the statement that each node comes of


def bind(query: Query, types: Types, describer: Describer, context: Context, *, shares: bool) -> Bound:
    """Return the nodes for a query's results. Unless it `shares`, a CTE has nodes of its own for each use.

    An error has its statement's place as its first note.
    """
    binder = _Binder(query, types, describer, context, shares=shares)
    try:
        if query.script.has_named_results:
            results = list(map(binder.result, query.script.results, query.results))
        else:
            results = [binder.node(query.sources.all[-1], Reader(is_caller=True, keeps_state=False))]
        context = binder.times.granted_to(upstream(results))
        _check_times(upstream(results), context)
    except Reconsider as other:
        return bind(query, types, describer, other.context, shares=shares)
    return Bound(results, context, binder.places)


class _Binder:
    def __init__(self, query: Query, types: Types, describer: Describer, context: Context, *, shares: bool) -> None:
        self.times, self._describer, self._sources, self._shares = Timekeeper(context), describer, query.sources, shares
        columns = (*types.values(), *(table.types for table in query.tables.values()))
        self._inputs = Inputs(query.sources, describer, {name.lower() for each in columns for name in each})
        self._types, self._stream = types, functools.cache(self._new_stream)
        self._outcomes: dict[tuple[Source, Reader], Node | Exception] = {}
        self.places: dict[Node, str] = {}

    def result(self, statement: Statement, side: exp.Query) -> Node:
        """Return the node for one of a script's several results. `side` selects all of its rows."""
        with self._placing(statement.place) as made:
            source = self._sources.of(side).inputs[0] if sources.is_source(side) else None
            rows = self.node(source) if source else Constant.of(side, self._describer)
            if statement.kind is Kind.TABLE:
                made.append(Table.of(statement.name, rows, self._describer))
            else:
                everything = tree.select([expression("*")], relations.input_table("__ubik_result"))
                made.append(self._block(Block.bind(everything, rows, self._describer), Reader(is_caller=True)))
        return made[0]

    @contextlib.contextmanager
    def _placing(self, place: str) -> Iterator[list[Node]]:
        """Give a statement's place to an error, or else to the new steps of the nodes that are added to the list."""
        try:
            yield (made := list[Node]())
        except (duckdb.Error, UbikError) as error:
            if place:
                error.add_note(place)
            raise
        for node in upstream(made) if place else ():
            self.places.setdefault(node, place if node.reads or isinstance(node, Constant) else "")

    def node(self, source: Source, reader: Reader = Reader()) -> Node:  # noqa: B008 (it is frozen)
        if isinstance(source, sources.Stream):
            return self._stream(source.key)
        assert isinstance(source, Derived)
        if not (self._shares and (source, reader) in self._outcomes):
            try:
                with self._placing(source.query.meta_get("place", "")) as made:
                    made.append(self._derived(source.query, reader))
                self._outcomes[source, reader] = made[0]
            except (duckdb.Error, UbikError) as error:
                self._outcomes[source, reader] = error
        if isinstance(outcome := self._outcomes[source, reader], Exception):
            raise outcome
        return outcome

    def _new_stream(self, key: str) -> Node:
        scan, changes = Scan.of(key, self._types[key]), self.times.context.changes[key]
        return scan if changes == APPENDS else CurrentRows.of(scan, changes, self._describer)

    def _derived(self, query: exp.Query, reader: Reader) -> Node:
        """Return a query's node. If no rule can even bind it, DuckDB runs all of it, or says what is wrong."""
        try:
            return (
                self._set_operation(query, reader)
                if isinstance(query, exp.SetOperation)
                else self._select(query, reader)
            )
        except (duckdb.Error, UbikError) as error:
            if isinstance(error, UbikError) and not (isinstance(error, NoRule) or error.code == "BIND_ERROR"):
                raise
            whole = self._inputs.cut(query, self._unless_collated)
            if has_window(whole):
                raise
            try:
                return self._block(Recompute.of_query(whole, self._inputs, "the query as it is written"), reader)
            except duckdb.Error:
                if isinstance(error, NoRule | duckdb.Error):
                    raise
                raise error from None

    def _unless_collated(self, source: Source) -> Node | None:
        node = self.node(source)
        return None if node.properties.is_collated else node

    def _set_operation(self, operation: exp.SetOperation, reader: Reader) -> Node:
        sides = [
            self.node(self._sources.of(side))
            if sources.is_source(side)
            else Constant.of(side.parent or side, self._describer)
            for side in sides_of(operation)
        ]
        union = Union.of(operation, sides, self._describer)
        return self._selects(union, finishing_selects(operation, union.names), reader)

    def _selects(self, node: Node, selects: Sequence[exp.Select], reader: Reader) -> Node:
        *inner, last = selects
        if any(sources.parts(last)):
            raise NoRule("ORDER BY or LIMIT of a set operation reads a stream.")
        below = self._selects(node, inner, reader.through(last, relations.input_of(last), None)) if inner else node
        return self._block(Block.bind(last, below, self._describer), reader)

    def _select(self, written: exp.Query, reader: Reader) -> Node:
        if written.args.get("sample") or not written.args.get("from_"):
            raise NoRule("A SELECT has a sample, or no FROM.")
        below = self._reader_below(written, reader)
        select = self._inputs.cut(written, lambda source: self.node(source, below or Reader()))
        assert isinstance(select, exp.Select)
        Aging.under_tables(select, self._inputs)
        if below and (table := next((each for each in relations.leaves(select) if each.meta_get("is_input")), None)):
            return self._block(Block.bind(select, self._inputs.node(table), self._describer), reader)
        bind_in_place(select, self._describer)
        try:
            block = from_clause.joined(select, self._inputs, self.times)
        except NoRule:
            block = Recompute.of_rows(select, self._inputs, "a join that has no incremental rule")
        return self._block(block, reader)

    def _reader_below(self, select: exp.Query, reader: Reader) -> Reader | None:
        """Return the reader of a SELECT's input, if it has just one, and that is joined with tables a row at a time."""
        first, *others = list(sources.parts(select)) or [select]
        if others or not (leaf := relations.leaf_for(first, select)) or not relations.is_row_wise(select, leaf):
            return None
        assert isinstance(select, exp.Select)
        source = self._sources.of(first)
        return reader.through(select, leaf, source.query if isinstance(source, Derived) else None)

    def _block(self, block: Block, reader: Reader) -> Node:
        """Return a block's node. A rule that takes only a part of it leaves the rest as a block over its own node."""
        times, block = self.times, Recompute.under(block, self._inputs)
        if block.given.arrivals:
            try:
                block = times.note(Over.of(block, times.context))
                if node := self._row_wise(block, reader):
                    return node
                block = times.note(Aggregate.of_arrivals(block, times.context))
            except NoRule:  # the rules for results keep rows, and so take more
                return self._block(Recompute.under(block, self._inputs, "a step that has no incremental rule"), reader)
        elif block.select.args.get("labels"):
            block, _, _ = labelled(block)
        elif block.groups:
            block = Aggregate.of_results(block, times.context)
        block = Recompute.under(Aging.under(block, self._inputs), self._inputs)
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


def _check_times(nodes: Sequence[Node], context: Context) -> None:
    """Raise `Reconsider` if a deduplication goes by an event time that its stream's rows turn out not to have."""
    for node in nodes:
        if isinstance(node, FirstArrivals) and node.properties.arrivals:
            claim = context.times.get(node.properties.arrivals.stream or "")
            if claim is None or tracing.fans_out(claim):
                raise Reconsider(replace(context, ttl_frees_keys=False))
