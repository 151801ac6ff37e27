"""The logical plan: frozen nodes, their properties, and the bound SELECTs through which they read their inputs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sqlglot import exp

from ..duck.datatypes import Type
from ..duck.quoting import fold, unique
from ..errors import NoRule, UbikError
from ..formats.changes import ChangeFormat
from ..operators.base import Retention
from ..operators.columns import ORDER, POSITION
from ..operators.timeliness import Timeliness
from ..operators.windows import Window
from ..syntax import clock, relations, tree
from ..syntax.bind import bind_in_place, is_own_aggregate
from ..syntax.clauses import has_collated_table, has_collation
from ..syntax.describe import Columns, Describer
from ..syntax.scope import is_bound, over_from
from ..syntax.tree import Expr
from . import lineage
from .flow import Flow, Lowering
from .lineage import Lineage
from .properties import Column, EventTime, Key, Upsert
from .trends import Trend

_numbers = itertools.count()


@dataclass(frozen=True)
class Arrivals:
    """What holds of rows that no aggregate has taken in. Each carries its position, event time and watermark."""

    stream: str | None  # None after a join or a union
    on_workers: bool  # no operator has held them
    fans_out: bool = False  # a source row may have become several
    is_deduplicated: bool = False
    is_sorted: bool = False  # by an OVER, which has so chosen the event time
    windowing: Windowing | None = None  # that has put each in one window

    def after(self, block: Block) -> Arrivals:
        return replace(self, fans_out=self.fans_out or block.fans_out)


@dataclass(frozen=True, kw_only=True)
class Properties:
    """What is known of a node's rows. A rule computes it once, from the properties of the node's inputs."""

    columns: tuple[Column, ...]
    rows: Lineage  # all that decides which rows there are
    upsert: Upsert | None = None  # None if rows are only ever appended
    time: EventTime = field(default_factory=EventTime)
    retention: Retention = Retention.NONE  # of the node's own state
    arrivals: Arrivals | None = None  # None for results, which carry only their order
    window: Window | None = None  # that each row is a result of
    group_key: Key | None = None  # of the group that each row comes of
    unique_key: Key | None = None
    is_collated: bool = False  # a column may have a collation, which no state keeps
    # These look back only as far as the last join or union.
    blocking: str = ""  # in words, the first clause that needs the whole result
    compares: str = ""  # the first that looks at several results at once
    drops_groups: bool = False  # a group may have no row, as under HAVING
    loses_groups: bool = False  # and one that has had a row may lose it
    trends: Mapping[Lineage, Trend] = field(default_factory=dict)  # of the results of the last aggregate's calls
    flush_only: UbikError | None = None  # why the rows cannot be kept up to date batch by batch

    @property
    def changes(self) -> bool:
        """Whether later input can revise the rows."""
        return bool(self.upsert or self.blocking)

    def derived(self, **changes: Any) -> Properties:
        """Return the properties of a node that reads these rows. It has no state unless `changes` say so."""
        return replace(self, **{"retention": Retention.NONE, **changes})

    def without_window(self) -> Properties:
        """Return the same for results that no longer come a window at a time."""
        return replace(self, window=None, group_key=None, unique_key=None, time=replace(self.time, usable=frozenset()))

    @functools.cached_property
    def by_name(self) -> dict[str, Column]:
        """The columns under the names that they have in a subquery."""
        return dict(zip(unique(column.name for column in self.columns), self.columns, strict=True))

    @property
    def typed(self) -> Columns:
        return [(column.name, column.type) for column in self.columns]


@dataclass(frozen=True, eq=False, kw_only=True)
class Node:
    """A step of the logical plan. One that several others read is planned, run and stored once."""

    reads: tuple[Block, ...] = ()  # for each input, the SELECT that is applied to it first
    properties: Properties
    claims: tuple[Claim, ...] = ()  # the event times that it needs its streams to have
    number: int = field(default_factory=_numbers.__next__)  # greater than those of its inputs

    def __post_init__(self) -> None:
        require_own_rows(*(block.select for block in self.reads), inputs=len(self.reads))

    def lateness(self, later: Timeliness | None) -> Sequence[Timeliness | None]:
        """Return for each input which rows come too late, given the same of the node's own rows."""
        return [later] * len(self.reads)

    def lower(self, inputs: Sequence[Flow], lowering: Lowering) -> Flow:
        """Return the operators that compute the node from those that compute its inputs."""
        raise NotImplementedError

    def upstream(self) -> list[Node]:
        return upstream([self])


def upstream(nodes: Sequence[Node]) -> list[Node]:
    """Return some nodes and all that they take rows from, each after its inputs."""
    found, pending = set(nodes), list(nodes)
    while pending:
        new = {block.input for block in pending.pop().reads} - found
        found |= new
        pending += new
    return sorted(found, key=lambda node: node.number)


@dataclass(frozen=True, eq=False)
class Block:
    """A bound SELECT over one node, and perhaps over tables."""

    select: exp.Select
    input: Node
    table: str  # what the SELECT calls its input
    columns: tuple[str, ...]  # and what it calls the input's columns
    describer: Describer

    @staticmethod
    def bind(select: exp.Select, node: Node, describer: Describer) -> Block:
        select = select.copy()
        attach(relations.input_of(select), node, describer)
        bind_in_place(select, describer)
        return Block.of(select, node, describer)

    @staticmethod
    def of(select: exp.Select, node: Node, describer: Describer) -> Block:
        """Return the block of a SELECT that is bound already. Its input table is pointed at the node, in place."""
        attach(table := relations.input_of(select), node, describer)
        renamed = table.alias_column_names
        names = unique([*renamed, *list(node.properties.by_name)[len(renamed) :]])
        return Block(select, node, table.alias, tuple(names), describer)

    @staticmethod
    def over(node: Node, alias: str, describer: Describer, select: exp.Select | None = None) -> Block:
        """Return a block over nothing but a node. `select` has all its clauses but FROM."""
        return Block.of((select or exp.Select()).from_(relations.input_table(alias)), node, describer)

    def reading(self, name: str) -> Block:
        """Return the same over the operator with this name, whose hidden columns it can then use."""
        select = self.select.copy()
        relations.input_of(select).set("this", tree.identifier(name))
        return replace(self, select=select)

    def selecting(self, items: Sequence[Expr]) -> Block:
        """Return a block of other expressions over the rows that pass the WHERE."""
        select = over_from(self.select, list(items))
        if where := self.select.args.get("where"):
            select.set("where", where.copy())
        return replace(self, select=select)

    # Its clauses

    @property
    def given(self) -> Properties:
        return self.input.properties

    @property
    def items(self) -> list[Expr]:
        return list(self.select.expressions)

    def own(self) -> Iterator[Expr]:
        """Yield the nodes of the clauses that follow grouping, less those in subqueries."""
        return tree.local(*tree.after_grouping(self.select))

    @functools.cached_property
    def groups(self) -> bool:
        if self.select.args.get("group") or self.select.args.get("having"):
            return True
        clauses = tree.after_grouping(self.select)
        return any(is_own_aggregate(call) for clause in clauses for call in clause.find_all(tree.Call))

    @functools.cached_property
    def analytics(self) -> list[exp.Window]:
        return [node for node in self.own() if isinstance(node, exp.Window)]

    @property
    def distinct_keys(self) -> list[Expr] | None:
        if (distinct := self.select.args.get("distinct")) is None:
            return None
        return list(on.expressions) if (on := distinct.args.get("on")) else [item.this for item in self.items]

    @property
    def is_distinct_on(self) -> bool:
        return self.distinct_keys is not None and bool(self.select.args["distinct"].args.get("on"))

    @property
    def is_cut(self) -> bool:
        return bool(self.select.args.get("limit") or self.select.args.get("offset"))

    @property
    def is_sorted_or_cut(self) -> bool:
        return self.is_cut or bool(self.select.args.get("order"))

    @property
    def is_row_wise(self) -> bool:
        return not (self.groups or self.analytics or self.distinct_keys is not None or self.is_sorted_or_cut)

    @functools.cached_property
    def fans_out(self) -> bool:
        """Whether one row in can be several out."""
        return bool(self.select.args.get("joins")) or any(map(tree.is_unnest, self.own()))

    @property
    def reads_collated(self) -> bool:
        """Whether a column of its FROM may have a collation."""
        return self.given.is_collated or has_collated_table(self.select, self.describer.ctes)

    @property
    def is_collated(self) -> bool:
        """Whether a column that it gives may have a collation."""
        may_be = self.reads_collated or has_collation(*self.items)
        return may_be and any("VARCHAR" in str(kind) for _, kind in self.describe(self.items))

    @property
    def arrival(self) -> str:
        """SQL for the order of its rows."""
        if not (arrivals := self.given.arrivals):
            return ORDER
        own = ORDER if arrivals.stream is None else POSITION
        return f"struct_pack(p := {own}, n := row_number() OVER ())" if arrivals.fans_out or self.fans_out else own

    # Its expressions

    def input_number(self, node: Expr) -> int | None:
        """Return which of the input's columns an expression is, if it is one."""
        is_input = is_bound(node) and node.text("table") == self.table and node.name in self.columns
        return self.columns.index(node.name) if is_input else None

    def input_column(self, node: Expr) -> Column | None:
        return None if (number := self.input_number(node)) is None else self.given.columns[number]

    def bound_of(self, node: Expr) -> str | None:
        """Return which bound of its row's window an expression is, if it is one."""
        return column.bound if (column := self.input_column(node)) else None

    def describe(self, expressions: Sequence[Expr]) -> Columns:
        """Return the columns that some expressions give. UNNEST of a struct gives several."""
        plain = [column for each in expressions if (column := self.input_column(each.unalias()))]
        if len(plain) == len(expressions):
            return [(each.alias_or_name, column.type) for each, column in zip(expressions, plain, strict=True)]
        return self.describer.columns(over_from(self.select, list(expressions)))

    def types(self, expressions: Sequence[Expr]) -> list[Type]:
        if len(columns := self.describe(expressions)) != len(expressions):
            hint = "Unnest it in a subquery, or write the struct's name and .*"
            raise NoRule("UNNEST of a struct is a key.", hint)
        return [kind for _, kind in columns]

    def readable(self, node: Expr) -> str:
        return tree.readable(node, self.table)

    def label(self, node: Expr) -> str:
        """Return an expression for people, with each column that the planner has named written out."""

        def rule(part: Expr) -> Expr | None:
            return tree.scalar(column.label) if (column := self.input_column(part)) and column.label else None

        return node.name if is_bound(node) and not rule(node) else self.readable(tree.rewrite(node, rule))

    def lineage(self, node: Expr) -> Lineage:
        return lineage.of_expression(node, self._column_lineage, self.describer.ctes)

    def _column_lineage(self, node: Expr) -> Lineage:
        if column := self.input_column(node):
            return column.lineage
        return Lineage.of(f"column {fold(node.name)} of the table {fold(node.text('table'))}")

    @functools.cached_property
    def filtered(self) -> Lineage:
        """The lineage of the rows that FROM and WHERE leave."""
        rows = self.given.rows
        if self.select.args.get("joins"):  # FROM is not bound, so any name in it may be the input's
            joined = over_from(self.reading("input").select, [exp.Null()])
            names = {fold(name.name) for name in joined.find_all(exp.Identifier)}
            is_natural = any(join.method == "NATURAL" for join in joined.find_all(exp.Join))
            named = zip(self.columns, self.given.columns, strict=True)
            used = (Lineage.of(fold(name), each.lineage) for name, each in named if is_natural or fold(name) in names)
            rows = Lineage.of("join tables", rows, self.lineage(joined), *sorted(used, key=lambda each: each.digest))
        terms = tree.conjuncts(self.select.args.get("where"))
        return Lineage.of("filter", rows, *map(self.lineage, terms)) if terms else rows

    @functools.cached_property
    def rows(self) -> Lineage:
        """The lineage of the rows that it gives, if it does not group."""
        args, rows = self.select.args, self.filtered
        deciding = [node for node in self.own() if tree.is_unnest(node)]
        deciding += filter(None, map(args.get, ("qualify", "limit", "offset")))
        if self.distinct_keys is not None:
            rows = Lineage.of("distinct", rows, *map(self.lineage, self.distinct_keys))
        if terms := tree.orders(self.select):
            order = Lineage.of("order", *map(self.lineage, terms))
            decides = self.is_cut or self.is_distinct_on
            rows = Lineage.of("sort", rows, order if decides else Lineage.of(order.digest))
        return Lineage.of("select", rows, *map(self.lineage, deciding)) if deciding else rows

    def output(self) -> tuple[Column, ...]:
        """Return the columns that it gives."""
        described, items = self.describe(self.items), self.items
        made_by = {item.alias: item.this for item in items}
        columns = []
        for number, (name, kind) in enumerate(described):
            item = items[number].this if len(items) == len(described) else made_by.get(name)
            if item is None:
                columns.append(Column(name, kind, Lineage.of(f"unnested {fold(name)}", self.rows)))
            else:
                columns.append(Column(name, kind, self.lineage(item), self.bound_of(item)))
        return tuple(columns)


def require_own_rows(*nodes: Expr, inputs: int = 0) -> None:
    """Raise `NoRule` if some SQL depends on more than the rows of so many inputs: on another stream, or on the clock."""
    if len(relations.inputs_in(*nodes)) > inputs:
        raise NoRule("A subquery of a stream stands in a join's condition, a key or a LIMIT.")
    if any(map(clock.is_read_by, nodes)):
        raise NoRule("A condition on the clock stands in a join, an aggregate or an OVER.")


def attach(table: exp.Table, node: Node, describer: Describer) -> None:
    """Point a SELECT's input table at a view that describes a node."""
    if (named := len(table.alias_column_names)) > (count := len(node.properties.columns)):
        message = f"{table.alias} has {count} columns, and {named} are named."
        raise UbikError("BIND_ERROR", message, "Name no more columns than there are.")
    table.set("this", tree.identifier(describer.view(node.properties.typed)))


@dataclass(frozen=True)
class Time:
    """A timestamp, as an expression over a block's rows."""

    block: Block
    expression: Expr


@dataclass(frozen=True)
class Windowing:
    """A window, and the time by which rows are put in it."""

    window: Window
    time: Time
    is_labelled: bool = False  # each row is in just one already, whose number it carries
    is_by_from: bool = False  # and FROM HOP(...) or its kin put it there, not a window join


@dataclass(frozen=True)
class Claim:
    """A stream's event time."""

    stream: str
    lineage: Lineage  # over the stream's own columns
    path: tuple[Block, ...]  # from the stream's scan to the block of `expression`
    expression: Expr


@dataclass(frozen=True)
class Context:
    """What a rule knows besides its block."""

    times: Mapping[str, Claim] = field(default_factory=dict)  # by stream, those that earlier nodes have claimed
    changes: Mapping[str, ChangeFormat] = field(default_factory=dict)  # by stream
    ttl: int | None = None  # state_ttl
    overs_by_time: bool = True  # whether an OVER may go by the event time of a stream's rows
    results_by_time: bool = True  # whether an OVER, or any window, may go by the bounds of a window's results
    ttl_frees_keys: bool = True  # whether state_ttl applies to a deduplication by arrival
    by_whole_keys: bool = False  # as in a job's record


class Reconsider(Exception):
    """A later block shows that an earlier one cannot go by event time. The query is to be bound in another context."""

    def __init__(self, context: Context) -> None:
        self.context = replace(context, times={})
