"""Two more queries over the row-wise blocks, for every source row: its event time, and which expressions fail on it."""

from __future__ import annotations

from collections.abc import Sequence

from sqlglot import exp

from ..duck import catalog
from ..duck.quoting import commas, unique
from ..operators.base import Relation
from ..operators.columns import POSITION, TIME, TRAIL
from ..operators.program import EventTime, failing_trails
from ..operators.windows import micros
from . import blocks, tree
from .bind import Block, Time
from .scope import is_bound, over_from
from .tree import Node


def can_try(expression: Node) -> bool:
    """Whether DuckDB lets TRY wrap it."""
    return not any(
        isinstance(node, exp.Query | exp.Window)
        or tree.is_unnest(node)
        or ((name := tree.function_name(node)) and (catalog.lookup(name) or catalog.Function()).is_volatile)
        for node in expression.walk()
    )


def _tried(item: Node) -> Node:
    is_risky = not isinstance(item.this, exp.Column) and can_try(item.this)
    return tree.named(tree.scalar(f"TRY({tree.hole()})", item.this.copy()), item.alias) if is_risky else item


def _depth(chain: Sequence[Block], block: Block) -> int:
    """How many of the chain's blocks come before this one."""
    return next((i for i, each in enumerate(chain) if each.input.name == block.input.name), len(chain))


def event_time(below: Sequence[Block], time: Time) -> EventTime:
    """Rows that a filter or a join drops have a time too, so only what the time needs is kept of each block."""
    chain = [*below[: _depth(below, time.block)], time.block]
    items: list[Node] = [tree.named(tree.scalar(micros(tree.hole()), time.expression.copy()), TIME)]
    steps, fans_out, column = list[tuple[str, str]](), False, time.expression
    for block, lower, upper in reversed(list(zip(chain, [None, *chain], [*chain[1:], None], strict=False))):
        select, needed = _narrowed(block, items)
        fans_out |= bool(select.args.get("joins")) or any(map(tree.is_unnest, tree.local(*items)))
        steps.insert(0, (upper.input.name if upper else "__ubik_times", block.describer.text(select)))
        number = block.input_number(column)
        if lower is None:
            name = None if number is None else list(block.input.shape.columns)[number]
            return EventTime(Relation(tuple(steps)), fans_out, None if fans_out else name)
        is_aligned = len(lower.items) == len(block.columns)  # UNNEST of a struct gives several columns
        column = lower.items[number].this if number is not None and is_aligned else exp.Null()
        items = [
            item if needed is None or i in needed or not is_aligned else tree.named(exp.Null(), item.alias)
            for i, item in enumerate(lower.items)
        ]
    raise AssertionError("the chain has a first block")


def origin(chain: Sequence[Block], time: Time) -> Node:
    """The expression with each column written out, as far down the chain as that goes."""
    block = time.block
    depth = _depth(chain, block)
    below = chain[depth - 1].items if depth else []
    made_by = dict(zip(unique(item.alias for item in below), (item.this for item in below), strict=True))

    def rule(node: Node) -> Node | None:
        if not is_bound(node):
            return None
        number = block.input_number(node)
        name = "" if number is None else list(block.input.shape.columns)[number]
        if name in made_by and not any(map(tree.is_unnest, made_by[name].walk())):
            return origin(chain, Time(chain[depth - 1], made_by[name]))
        return tree.column(name or tree.sql(node), block.input.name)

    return tree.rewrite(time.expression, rule)


def _narrowed(block: Block, items: list[Node]) -> tuple[exp.Select, set[int] | None]:
    """A SELECT of the items with no filter, and the input's columns that it needs, or None for all."""
    selected = [*map(_tried, items), tree.column(POSITION)]
    numbers = {block.input_number(node) for item in items for node in item.walk() if is_bound(node)}
    if None in numbers or any(item.find(exp.Query) for item in items):
        return over_from(block.select, selected), None
    alone = blocks.input_of(block.select).copy()
    alone.set("joins", None)
    return tree.select((item.copy() for item in selected), alone), {number for number in numbers if number is not None}


def suspects(chain: Sequence[Block]) -> Relation | None:
    """The position and trail of each row on which an expression fails. The trail says which, and which filters drop it.

    DuckDB need not evaluate an expression for every row, but it treats rows with the same trail alike.
    """
    steps, may_fail = [], False
    for number, (block, upper) in enumerate(zip(chain, [*chain[1:], None], strict=False)):
        sql, has_marks = trailed(block, str(number), POSITION, TRAIL if number else "''")
        may_fail |= has_marks
        steps.append((upper.input.name if upper else "__ubik_trails", sql))
    return Relation((*steps, ("__ubik_suspects", failing_trails("__ubik_trails", POSITION)))) if may_fail else None


def trailed(block: Block, name: str, number: str, so_far: str) -> tuple[str, bool]:
    """Return a block's SQL under TRY, with the column `number` and a longer trail, and whether anything in it can fail."""
    conditions = map(tree.sql, filter(can_try, tree.conjuncts(block.select.args.get("where"))))
    marks = [
        f"CASE WHEN TRY(row({sql})) IS NULL THEN '!{name}.{i} ' WHEN TRY({sql}) THEN '' ELSE '-{name}.{i} ' END"
        for i, sql in enumerate(conditions)
    ]
    marks += [
        f"CASE WHEN TRY(row({tree.sql(item.this)})) IS NULL THEN '!{name}:{i} ' END"
        for i, item in enumerate(block.items)
        if _tried(item) is not item
    ]
    trail = tree.scalar(f"concat({commas([so_far], marks)}) AS {TRAIL}")
    select = over_from(block.select, [*map(_tried, block.items), tree.column(number), trail])
    return block.describer.text(select), bool(marks)
