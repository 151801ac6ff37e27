"""The calls whose result up to a key's current row can be carried forward, and how."""

from __future__ import annotations

from sqlglot import exp

from ..duck import datatypes
from ..syntax import calls, tree
from ..syntax.tree import Expr
from .node import Block

_SUM = "coalesce({before} + {since}, {before}, {since})"
_FIRST, _LAST = "CASE WHEN {is_new} THEN {since} ELSE {before} END", "{since}"
_FIRST_KNOWN, _LAST_KNOWN = "coalesce({before}, {since})", "coalesce({since}, {before})"
_COMBINE = {
    **dict.fromkeys(("sum", "count", "count_if", "row_number", "dense_rank", "rank_dense"), _SUM),
    **dict.fromkeys(("min", "bool_and"), "least({before}, {since})"),
    **dict.fromkeys(("max", "bool_or"), "greatest({before}, {since})"),
    **dict.fromkeys(("first", "first_value"), _FIRST),
    **dict.fromkeys(("last", "last_value"), _LAST),
    "any_value": _FIRST_KNOWN,
    "product": "coalesce({before} * {since}, {before}, {since})",
    "bit_and": "coalesce({before} & {since}, {before}, {since})",
    "bit_or": "coalesce({before} | {since}, {before}, {since})",
    "bit_xor": "coalesce(xor({before}, {since}), {before}, {since})",
}


def _name(call: Expr) -> str:
    chain = calls.chain_of(call)
    return chain.name if chain else str(call.this)


def can_carry(block: Block, call: Expr) -> bool:
    if tree.orders(call) or call.args.get("distinct") or call.args.get("parameters") or len(call.expressions) > 1:
        return False
    if _name(call) == "avg":
        return any(kind.id in datatypes.NUMBERS for kind in block.types(call.expressions))
    return _name(call) in _COMBINE


def parts(over: exp.Window) -> tuple[list[tuple[exp.Window, str]], str]:
    """Return the calls to carry for an OVER, with how each combines, and its result as SQL over {0}, {1}, ..."""

    def calling(name: str) -> exp.Window:
        other = over.copy()
        other.this.set("this", name)
        return other

    name = _name(over.this)
    if name == "avg":
        return [(calling("sum"), _SUM), (calling("count"), _SUM)], "{0}::DOUBLE / {1}"
    if name == "rank":  # the rows before these, and the rank among these
        number = calling("row_number")
        return [(number, _SUM), (number, _LAST), (over, _LAST)], "{0} - {1} + {2}"
    if over.this.args.get("ignore_nulls"):
        return [(over, _FIRST_KNOWN if _COMBINE[name] == _FIRST else _LAST_KNOWN)], "{0}"
    return [(over, _COMBINE[name])], "{0}"
