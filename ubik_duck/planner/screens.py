"""Plans the SQL by which a careful step finds the rows that fail in a SELECT."""

from __future__ import annotations

from dataclasses import replace

from sqlglot import exp

from ..operators.columns import NUMBER, TRAIL
from ..operators.screens import Stage
from . import tracing, tree
from .bind import Block
from .scope import is_bound
from .split import Split, can_split


def stages(name: str, block: Block, select: exp.Select) -> tuple[Stage, ...]:
    """Return the stages of the operator that runs `select`, which is the block with its hidden columns."""
    if not block.analytics:
        return (_stage(name, name, block, select),)
    whole = select.copy()
    own = next(each for query in whole.find_all(exp.Select) if (each := replace(block, select=query)).analytics)
    return _around_overs(name, own, whole) if can_split(own) else ()


def _stage(name: str, step: str, block: Block, select: exp.Select) -> Stage:
    trailed, _ = tracing.trailed(block, name, NUMBER, TRAIL)
    shown = tuple(block.input.shape.shown.items())
    return Stage(name, block.input.name, block.describer.text(select), step, shown, trailed, block.is_row_wise)


def _around_overs(name: str, block: Block, whole: exp.Select) -> tuple[Stage, ...]:
    """Split a SELECT into the operands of its OVERs, the calls, and the rest, so that only the calls compare rows."""
    split, before, after = Split(block), f"{name}_operands", f"{name}_calls"
    if any(column.table for call in split.calls.values() for column in call.find_all(exp.Column)):
        return ()  # a frame that depends on the row
    columns = (node for node in block.own() if isinstance(node, exp.Column) and not is_bound(node))
    hidden = map(tree.column, dict.fromkeys(column.name for column in columns if column.name.startswith("__")))
    operands = split.operands()
    for call in split.calls.values():
        call.meta.pop("name", None)  # it would be printed as an alias
    calls = [tree.named(call, split.results[over]) for over, call in split.calls.items()]
    shape = replace(block.input.shape, columns=dict.fromkeys(split.labels, ""), labels=split.labels)
    rest = split.rest(replace(block.input, name=after, shape=shape))
    if block.select is whole:
        whole = rest.select
    else:
        block.select.replace(rest.select.copy())
    return (
        _stage(before, name, operands, operands.over_rows([*operands.items, *hidden])),
        Stage(after, before, block.describer.text(tree.select([tree.scalar("*"), *calls], tree.table(before)))),
        _stage(name, name, rest, whole),
    )
