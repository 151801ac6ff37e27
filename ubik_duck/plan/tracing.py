"""Two more queries that workers run for every source row: its event time, and which expressions fail on it."""

from __future__ import annotations

from collections.abc import Sequence

from sqlglot import exp

from ..duck.quoting import commas
from ..operators.base import Relation
from ..operators.columns import POSITION, TIME, TRAIL
from ..operators.program import TimeQuery, failing_trails
from ..operators.windows import micros
from ..syntax import relations, tree
from ..syntax.clauses import can_try
from ..syntax.scope import is_bound, over_from
from ..syntax.tree import Expr
from .node import Block, Claim


def _tried(item: Expr) -> Expr:
    is_risky = not isinstance(item.this, exp.Column) and can_try(item.this)
    return tree.named(tree.scalar(f"TRY({tree.hole()})", item.this.copy()), item.alias) if is_risky else item


def _chained(path: Sequence[Block], scan: str) -> list[tuple[str, Block]]:
    """Return each block with a name for its rows, reading those of the one before it."""
    names = [f"__ubik_traced_{number}" for number in range(len(path))]
    return [(name, block.reading(source)) for name, source, block in zip(names, [scan, *names], path, strict=False)]


def fans_out(claim: Claim) -> bool:
    """Return whether a source row may have several event times, or none."""
    return time_query(claim, "scan").fans_out


def time_query(claim: Claim, scan: str) -> TimeQuery:
    """Return how a row's event time is found. One that a filter or a join drops has a time too."""
    chain = _chained(claim.path, scan)
    items: list[Expr] = [tree.named(tree.scalar(micros(tree.hole()), claim.expression.copy()), TIME)]
    steps, has_several, column = list[tuple[str, str]](), False, claim.expression
    while True:
        name, block = chain.pop()
        select, needed = _narrowed(block, items)
        has_several |= bool(select.args.get("joins")) or any(map(tree.is_unnest, tree.local(*items)))
        steps.insert(0, (name, block.describer.text(select)))
        if not chain:
            plain = None if has_several else block.input_column(column)
            return TimeQuery(Relation(tuple(steps)), has_several, plain.name if plain else None, claim.lineage.digest)
        below, number = chain[-1][1].items, block.input_number(column)
        is_aligned = len(below) == len(block.columns)  # UNNEST of a struct gives several columns
        column = below[number].this if number is not None and is_aligned else exp.Null()
        items = [
            item if needed is None or i in needed or not is_aligned else tree.named(exp.Null(), item.alias)
            for i, item in enumerate(below)
        ]


def _narrowed(block: Block, items: list[Expr]) -> tuple[exp.Select, set[int] | None]:
    """Return a SELECT of the items with no filter, and the input's columns that it needs, or None for all."""
    selected = [*map(_tried, items), tree.column(POSITION)]
    numbers = {block.input_number(node) for item in items for node in item.walk() if is_bound(node)}
    if None in numbers or any(item.find(exp.Query) for item in items):
        return over_from(block.select, selected), None
    alone = relations.alone(relations.input_of(block.select))
    return tree.select((item.copy() for item in selected), alone), {number for number in numbers if number is not None}


def suspects(path: Sequence[Block], scan: str) -> Relation | None:
    """Return a query for the position and the trail of each row on which an expression fails.

    The trail says which expression, and which filters drop the row. DuckDB need not evaluate an expression for every
    row, but it treats rows with the same trail alike.
    """
    steps, may_fail = [], False
    for number, (name, block) in enumerate(_chained(path, scan)):
        sql, has_marks = trailed(block, str(number), POSITION, TRAIL if number else "''")
        may_fail |= has_marks
        steps.append((name, sql))
    return Relation((*steps, ("__ubik_suspects", failing_trails(steps[-1][0], POSITION)))) if may_fail else None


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
