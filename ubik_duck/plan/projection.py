"""Lowers a block to a `Project`, which nearly every rule begins with."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from sqlglot import exp

from ..operators.columns import NUMBER, TRAIL
from ..operators.project import Project
from ..operators.screens import Stage
from ..syntax import relations, tree
from ..syntax.scope import is_bound
from ..syntax.tree import Expr
from . import tracing
from .flow import Flow, Lowering
from .node import Block
from .split import ROWS, Split, can_split

_LIST_MAKERS = ("range", "generate_series", "repeat", "list_resize", "array_resize")
_UNKNOWN_LENGTH = 2**16


def project(flow: Flow, lowering: Lowering, block: Block, hidden: Sequence[Expr], *, compares: bool = False) -> Flow:
    """Return the flow of a row-wise block's columns, and of some hidden ones after those."""
    block = block.reading(flow.name)
    return run_select(flow, lowering, block, block.selecting([*block.items, *hidden]).select, compares=compares)


def run_select(flow: Flow, lowering: Lowering, block: Block, select: exp.Select, *, compares: bool) -> Flow:
    """Return the flow of a SELECT that gives a block's columns. Both must be `reading` the flow."""
    name, sql = lowering.names.new("project"), lowering.describer.text(select)
    operator = Project(
        name=name,
        inputs=(flow.name,),
        sql=sql,
        compares=compares,
        reads_tables=sum(isinstance(table.this, exp.Identifier) for table in select.find_all(exp.Table)) > 1,
        is_cheap=not block.fans_out and not any(clause.find(exp.Query) for clause in select.iter_expressions()),
        fans_out=block.fans_out,
        longest_list=_longest_list(block),
        stages=() if flow.on_workers else _stages(name, block, select),
    )
    projected = lowering.flow(operator, lowering.describer.columns(sql), flow)
    return replace(projected, is_in_order=flow.is_in_order and operator.is_cheap)


def _longest_list(block: Block) -> int:
    """Estimate the longest list that a block makes from a number. Any other list was as long in the source."""
    if not block.fans_out:
        return 0
    lengths = [node.meta["list_length"] for node in block.own() if node.meta_get("list_length")]
    for node in block.select.walk():
        if tree.function_name(node) in _LIST_MAKERS:
            numbers = (tree.integer(each) for each in node.expressions)
            lengths += (_UNKNOWN_LENGTH if number is None else number for number in numbers)
    return max(lengths, default=0)


def _stages(name: str, block: Block, select: exp.Select) -> tuple[Stage, ...]:
    """Return the SQL by which a checked step finds the rows that fail in a SELECT."""
    labels = {each: column.label for each, column in block.given.by_name.items() if column.label}
    labels = labels or {each: each for each in block.given.by_name}
    if not block.analytics:
        return (_stage(name, name, block, select, labels),)
    whole = select.copy()
    own = next(each for query in whole.find_all(exp.Select) if (each := replace(block, select=query)).analytics)
    return _around_overs(name, own, whole, labels) if can_split(own) else ()


def _stage(name: str, step: str, block: Block, select: exp.Select, labels: Mapping[str, str]) -> Stage:
    trailed, _ = tracing.trailed(block, name, NUMBER, TRAIL)
    source, sql = relations.input_of(block.select).name, block.describer.text(select)
    return Stage(name, source, sql, step, tuple(labels.items()), trailed, block.is_row_wise)


def _around_overs(name: str, block: Block, whole: exp.Select, labels: Mapping[str, str]) -> tuple[Stage, ...]:
    """Split a SELECT into the operands of its OVERs, the calls, and the rest, so that only the calls compare rows."""
    split, before, after = Split(block), f"{name}_operands", f"{name}_calls"
    if any(column.table for call in split.calls.values() for column in call.find_all(exp.Column)):
        return ()  # a frame that depends on the row
    columns = (node for node in block.own() if isinstance(node, exp.Column) and not is_bound(node))
    hidden = map(tree.column, dict.fromkeys(column.name for column in columns if column.name.startswith("__")))
    operands = split.operands()
    calls = [tree.named(call, split.results[over]) for over, call in split.calls.items()]
    rest = replace(block, select=split.rest.from_(relations.input_table(ROWS, name=after)))
    if block.select is whole:
        whole = rest.select
    else:
        block.select.replace(rest.select.copy())
    return (
        _stage(before, name, operands, operands.selecting([*operands.items, *hidden]).select, labels),
        Stage(after, before, block.describer.text(tree.select([tree.scalar("*"), *calls], tree.table(before)))),
        _stage(name, name, rest, whole, split.labels),
    )
