"""Keeps a block's input by key, so that DuckDB can run it again for each key that changes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from sqlglot import exp

from ...checkpoint.manifest import StateColumn
from ...duck import datatypes
from ...operators import arrange
from ...operators.base import Retention
from ...operators.columns import ORDER, ROW, key_names
from ...operators.differences import Differences
from ...syntax import calls, tree
from ...syntax.clauses import can_try, has_collation, plain_limit, refuse_collation
from ...syntax.scope import is_bound
from ...syntax.tree import Expr
from .. import ordering
from ..flow import Flow, Lowering
from ..lineage import Lineage
from ..names import fingerprint
from ..node import Block, Node
from ..properties import Column, Key, Upsert
from ..reader import Reader


@dataclass(frozen=True)
class Pruning:
    """The rows that a rank, a DISTINCT or a LIMIT may still give. If its input only appends, no other can come back."""

    block: Block  # which selects the ROW of each
    keeps: str  # in words
    lineage: Lineage
    leaves_one: bool = False  # of each key

    def lower(self, flow: Flow) -> arrange.Pruning:
        return arrange.Pruning(self.block.describer.text(self.block.reading(flow.name).select), self.keeps)


@dataclass(frozen=True)
class Arrangement:
    """How rows are kept: their columns, and the key by which they are given again."""

    rows: Lineage
    columns: Mapping[str, Column]
    alias: str  # for the rows, in the keys
    keys: tuple[tuple[Expr, Column], ...]
    is_derived: bool  # the rows have an upsert key, so the operators before have them all as well
    pruning: Pruning | None = None
    split_by: int | None = None  # as in the operator
    ages_out: bool = False  # time frees its rows

    @property
    def upsert(self) -> Upsert:
        return Upsert(tuple(column.lineage for _, column in self.keys))

    @property
    def retention(self) -> Retention:
        return Retention.BOUNDED if self.ages_out or (self.pruning and not self.keys) else Retention.UNBOUNDED

    def lower(self, flow: Flow, lowering: Lowering, kind: Callable[..., arrange.Arrange] = arrange.Arrange) -> Flow:
        types, pruning = flow.types, self.pruning
        own = fingerprint([self.rows], Lineage.of("arrange", *self.upsert.key, *([pruning.lineage] if pruning else [])))
        columns = [
            StateColumn(name, datatypes.as_kept(types[name]), column.lineage.digest, column.label or name)
            for name, column in self.columns.items()
        ]
        columns.append(StateColumn(ORDER, datatypes.as_kept(types[ORDER])))
        keys = [  # one may fail on a row that the next SELECT drops
            (tree.sql(key) if is_bound(key) else f"TRY({tree.sql(key)})", key_column(name, column))
            for name, (key, column) in zip(key_names(len(self.keys)), self.keys, strict=True)
        ]
        input_key = [
            (name, StateColumn(f"input_{stored}", datatypes.storable(types[name]), f"input key {lineage.digest}"))
            for stored, (name, lineage) in zip(key_names(len(flow.key)), flow.key.items(), strict=True)
        ]
        operator = kind(
            name=lowering.names.new("arrange", own),
            inputs=(flow.name,),
            fingerprint=own,
            retention=self.retention,
            columns=tuple(columns),
            key=tuple(keys),
            alias=self.alias,
            input_key=tuple(input_key) if self.is_derived else None,
            pruning=pruning.lower(flow) if pruning else None,
            split_by=self.split_by,
        )
        typed = [(each.name, datatypes.parse(each.type)) for each in (*columns, *(column for _, column in keys))]
        return lowering.flow(operator, typed, flow).keyed(self.upsert.key)


def differences(
    flow: Flow,
    lowering: Lowering,
    block: Block,
    columns: Sequence[Column],
    kind: Callable[..., Differences] = Differences,
    *,
    role: str = "differences",
    is_numbered: bool = True,
) -> Flow:
    """Return the flow of the rows that come and go among those that a block has fed, under their `identity`.

    Rows that are only appended have none unless each `is_numbered`.
    """
    parts: list[tuple[Expr, datatypes.Type]] = [(tree.column(name), flow.types[name]) for name in flow.key]
    parts = parts if block.given.upsert else [(tree.scalar("0"), datatypes.parse("BIGINT"))]
    keys = [(key, Column("", own, lineage)) for (key, own), lineage in zip(parts, identity(block), strict=True)]
    arrangement = Arrangement(
        Lineage.of(role, block.filtered),
        {column.name: column for column in columns},
        "__ubik_differing",
        tuple(keys) if block.given.upsert or is_numbered else (),
        bool(block.given.upsert),
    )
    return arrangement.lower(replace(flow, key={}), lowering, kind)


def identity(block: Block) -> tuple[Lineage, ...]:
    """Return what tells a block's rows apart among its `differences`: their upsert key, or else their numbers."""
    return block.given.upsert.key if block.given.upsert else (Lineage.of("number"),)


def by_row() -> tuple[Expr, Column]:
    """Return a part of a key that few rows share."""
    return tree.scalar(f"hash({ORDER})"), Column("", datatypes.parse("UBIGINT"), Lineage.of("row"), label="row")


def key_column(name: str, column: Column) -> StateColumn:
    """Return the stored column for a part of an upsert key."""
    return StateColumn(name, datatypes.storable(column.type), f"key {column.lineage.digest}", column.label)


@dataclass(frozen=True, eq=False, kw_only=True)
class Arrange(Node):
    """Its input's rows, which it gives a key at a time: all the rows of each key that a batch touches."""

    arrangement: Arrangement

    @staticmethod
    def under(block: Block, ways: Sequence[Sequence[Expr]], pruning: Pruning | None = None) -> tuple[Block, list[Expr]]:
        """Return a block over an arrangement of its input, and the keys. It divides its rows in each of these `ways`."""
        refuse_collation(block.reads_collated)
        keys = [key for key in dict.fromkeys(ways[0]) if all(key in way for way in ways) and _can_store(block, key)]
        given, typed = block.given, zip(keys, block.types(keys), strict=True)
        described = (
            (_over_input(block, key), Column("", kind, block.lineage(key), label=block.readable(key)))
            for key, kind in typed
        )
        arrangement = Arrangement(given.rows, given.by_name, block.table, tuple(described), bool(given.upsert), pruning)
        has_one_row = (
            pruning and pruning.leaves_one and keys == list(dict.fromkeys(ways[0])) and all(map(is_bound, keys))
        )
        properties = given.derived(
            columns=tuple(replace(each, type=datatypes.parse(datatypes.as_kept(each.type))) for each in given.columns),
            upsert=arrangement.upsert,
            retention=arrangement.retention,
            unique_key=Key(frozenset(arrangement.upsert.key)) if has_one_row else given.unique_key,
        )
        whole = Block.over(block.input, block.table, block.describer)
        node = Arrange(reads=(whole,), properties=properties, arrangement=arrangement)
        return Block.of(block.select.copy(), node, block.describer), keys

    @staticmethod
    def if_compared(block: Block, reader: Reader) -> Block:
        """Return a block that does not group, over an arrangement if it compares rows which need not come together."""
        given, ways = block.given, [over.args["partition_by"] for over in block.analytics]
        if block.distinct_keys is not None:
            block.types(list(filter(tree.is_unnest, block.distinct_keys)))  # no rule takes the fields of a struct
            ways.append(block.distinct_keys)
        if block.is_cut or (tree.orders(block.select) and not reader.is_caller and not block.is_distinct_on):
            ways.append([])
        brings_all_rows = given.upsert and not given.upsert.key
        if not ways or brings_all_rows or not (given.changes or ordering.reach_of(block).blocking):
            return block
        return Arrange.under(block, ways, None if given.upsert else _pruning(block, reader))[0]

    def lower(self, inputs: Sequence[Flow], lowering: Lowering) -> Flow:
        return self.arrangement.lower(inputs[0], lowering)


def _can_store(block: Block, key: Expr) -> bool:
    """Return whether a key is a plain function of the input's row. Leaving one out only runs more rows again."""
    columns = list(key.find_all(exp.Column))
    is_of_input = bool(columns) and all(map(block.input_column, columns))
    return is_of_input and can_try(key) and not key.find(tree.Call) and not has_collation(key)


def _over_input(block: Block, key: Expr) -> Expr:
    """Return a key under the input's own names."""
    key, names = key.copy(), list(block.given.by_name)
    for column in key.find_all(exp.Column):
        column.set("this", tree.identifier(names[block.input_number(column) or 0]))
    return key


def _pruning(block: Block, reader: Reader) -> Pruning | None:
    analytics, cut = list(dict.fromkeys(block.analytics)), plain_limit(block.select)
    if block.fans_out or len(analytics) + (block.distinct_keys is not None) + block.is_cut != 1:
        return None
    numbers = block.selecting([tree.column(ROW)])

    def pruning(keeps: str, *deciding: Expr, leaves_one: bool = False) -> Pruning:
        lineage = Lineage.of(f"pruned to {most}", block.filtered, *map(block.lineage, deciding))
        return Pruning(numbers, keeps, lineage, leaves_one)

    if analytics:
        (over,), most = analytics, min(reader.limits_on(block, analytics[0]), default=None)
        if over.this.this not in calls.RANKING or tree.orders(over.this) or most is None:
            return None
        ordering.break_ties(rank := over.copy(), tree.column(ORDER))
        numbers.select.set("qualify", exp.Qualify(this=tree.scalar(f"{tree.hole()} <= {most}", rank)))
        return pruning(f"the rows up to rank {most:,}", over, leaves_one=most == 1 and over.this.this == "row_number")
    # A constant decides nothing, and a number would be read as a column's.
    terms = [term.copy() for term in tree.orders(block.select) if term.find(exp.Column)]
    tree.set_orders(numbers.select, [*terms, tree.ascending(tree.column(ORDER))])
    most = cut[0] + cut[1] if cut and cut[0] is not None else None
    if most is not None:
        numbers.select.set("limit", exp.Limit(expression=exp.Literal.number(most)))
        return pruning(f"the first {most:,} rows", *terms)
    if keys := [key.copy() for key in block.distinct_keys or () if key.find(exp.Column)]:
        numbers.select.set("distinct", exp.Distinct(on=exp.Tuple(expressions=keys)))
        return pruning("one row", *keys, *terms, leaves_one=True)
    return None
