"""A block over an aggregate's results: the order of its rows, and which of them it must see together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from sqlglot import exp

from ..duck import datatypes
from ..duck.quoting import commas, literal
from ..operators.columns import ORDER
from ..syntax import calls, tree
from ..syntax.tree import Expr
from .node import Block

_BY_ROW = ("row_number", "ntile", "lag", "lead")


@dataclass(frozen=True)
class Reach:
    """The first clause of a block that looks at several rows at once, and the first that looks across windows."""

    compares: str = ""
    blocking: str = ""


def identifies_window(block: Block, key: Expr) -> bool:
    window = block.given.window
    return bool(window and block.bound_of(key) in window.identified_by)


def reach_of(block: Block) -> Reach:
    word = "QUALIFY" if block.select.args.get("qualify") else "OVER"
    clauses = [(word, over.args["partition_by"]) for over in block.analytics]
    if block.distinct_keys is not None:
        clauses.append(("DISTINCT", block.distinct_keys))
    if terms := tree.orders(block.select):
        clauses.append(("ORDER BY", [] if terms[0].args.get("desc") else [terms[0].this]))
    if block.is_cut:
        clauses.append(("LIMIT", []))
    across = (clause for clause, keys in clauses if not any(identifies_window(block, key) for key in keys))
    return Reach(clauses[0][0] if clauses else "", next(across, ""))


def in_order(block: Block, upsert_key: Sequence[Expr], *, is_last: bool) -> exp.Select:
    """Return a block's SELECT with its ties going to the first row. The last block is sorted, and any other gives ORDER.

    With an `upsert_key` to select too, it sees only some of the rows at a time, and so cannot number them.
    """
    select = block.select.copy()
    order: Expr = tree.column(ORDER)
    for over in [node for node in tree.local(*tree.after_grouping(select)) if isinstance(node, exp.Window)]:
        break_ties(over, order)
    if block.distinct_keys is not None and not block.is_distinct_on:
        keys = sorted((item.this for item in select.expressions), key=lambda key: not identifies_window(block, key))
        order = tree.scalar(f"row({commas(map(tree.hole, range(len(keys))))})", *(key.copy() for key in keys))
    is_sorted = is_last or block.is_sorted_or_cut or block.distinct_keys is not None
    if is_sorted:
        terms = _fields(block, order) if is_last and block.distinct_keys is None else [order]
        tree.set_orders(select, [*tree.orders(select), *map(tree.ascending, terms)])
    _use_ordinals(select)
    select.select(*upsert_key, copy=False)
    if is_last:
        return select
    if not is_sorted or upsert_key:
        return select.select(tree.named(_sort_key(tree.orders(block.select), order), ORDER), copy=False)
    return tree.select([tree.scalar("*"), tree.scalar(f"row_number() OVER () AS {ORDER}")], select.subquery(copy=False))


def _sort_key(terms: Sequence[Expr], order: Expr) -> Expr:
    """Return one value that sorts as the terms do, and then as `order`."""
    terms = [*terms, tree.ascending(order)]
    ways = commas(f"{tree.hole(i)}, {literal(tree.direction(term))}" for i, term in enumerate(terms))
    return tree.scalar(f"create_sort_key({ways})", *(term.this.copy() for term in terms)) if terms[1:] else order


def _fields(block: Block, order: Expr) -> list[Expr]:
    """Return the fields of a struct, by which DuckDB sorts two or three times as fast."""
    (kind,) = block.types([order])
    if kind.id not in datatypes.STRUCTS:
        return [order]
    numbers = range(1, len(datatypes.fields(kind)) + 1)
    return [tree.scalar(f"struct_extract_at({tree.hole(0)}, {number})", order.copy()) for number in numbers]


def break_ties(over: exp.Window, arrival: Expr) -> None:
    """Have an OVER take rows that tie in the order of their arrival, wherever being peers means nothing to it."""
    call, frame = over.this, over.meta["frame"]
    chain, edges = calls.chain_of(call), (frame.start, frame.end)
    has_offset_by_value = any(edge.startswith("EXPR") and edge.endswith("RANGE") for edge in edges)
    has_row_edges = all(edge.endswith("ROWS") or edge.startswith("UNBOUNDED") for edge in edges)
    counts_rows = has_row_edges and frame.excluded not in ("TIES", "GROUP")
    has_frame = bool(chain or call.this in calls.FRAME_VALUES or tree.orders(call))
    is_by_row = counts_rows if has_frame else call.this in _BY_ROW and not has_offset_by_value
    follows_order = call.this in (*_BY_ROW, *calls.FRAME_VALUES) or bool(chain and chain.base.uses_order)
    if follows_order and has_frame and (tree.orders(call) or not is_by_row) and not call.args.get("distinct"):
        inherited = (term.copy() for term in tree.orders(over))
        tree.set_orders(call, [*tree.orders(call), *inherited, tree.ascending(arrival)])
    if is_by_row:
        tree.set_orders(over, [*tree.orders(over), tree.ascending(arrival)])


def _use_ordinals(select: exp.Select) -> None:
    """Sort by a selected expression's number. Written again it may be read as one, or give another value."""
    items = [item.this for item in select.expressions]
    on = select.args["distinct"].args.get("on") if select.args.get("distinct") else None
    for key in [*(term.this for term in tree.orders(select)), *(on.expressions if on else ())]:
        if key in items:
            key.replace(exp.Literal.number(items.index(key) + 1))
