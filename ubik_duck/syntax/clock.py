"""now() and its kin in a condition, where they mean the time of the commit."""

from __future__ import annotations

from collections.abc import Collection

from sqlglot import exp

from ..operators.columns import NOW
from . import tree, windows
from .tree import Expr

_PINNED = "the commit's time"
_KEYWORDS = {
    "current_timestamp": "TIMESTAMPTZ",
    "localtimestamp": "TIMESTAMP",
    "current_date": "DATE",
    "current_time": "TIMETZ",
    "localtime": "TIME",
}
_FUNCTIONS = {
    **dict.fromkeys(("now", "get_current_timestamp", "transaction_timestamp"), "TIMESTAMPTZ"),
    **dict.fromkeys(("today", "current_date"), "DATE"),
    "current_localtimestamp": "TIMESTAMP",
    "get_current_time": "TIMETZ",
    "current_localtime": "TIME",
}
NAMES = _KEYWORDS.keys() | _FUNCTIONS.keys()


def _type_of(node: Expr) -> str | None:
    """Return the type in which a node reads the clock, if it does."""
    if tree.bare_name(node) and tree.is_reference(node):
        return _KEYWORDS.get(tree.bare_name(node))
    return _FUNCTIONS.get(tree.function_name(node))


def is_in_condition(node: Expr) -> bool:
    """Return whether a node reads the clock in a WHERE, a HAVING, a QUALIFY, an ON or a FILTER."""
    if not _type_of(node):
        return False
    while node.parent and not isinstance(node.parent, exp.Query | exp.Join):
        if node.arg_key == "filter" and not _has_window(node.parent_select):
            return True
        node = node.parent
    return node.arg_key in ("where", "having", "qualify", "on")


def _has_window(select: exp.Select | None) -> bool:
    """Return whether a SELECT has windows. Their rows are not kept, so a FILTER cannot be asked of them again."""
    return bool(
        select and (select.args.get("labels") or any(map(windows.is_call, tree.local(*select.iter_expressions()))))
    )


def pin(query: Expr, columns: Collection[str]) -> None:
    """Put the commit's time into a query's conditions, in place. `columns` are names that mean no keyword."""
    for node in [node for node in query.walk() if is_in_condition(node) and tree.bare_name(node) not in columns]:
        time: Expr = tree.standing_for(_PINNED, NOW)
        for kind in {"TIMESTAMPTZ": (), "TIME": ("TIMESTAMP", "TIME")}.get(wanted := str(_type_of(node)), (wanted,)):
            time = tree.written_cast(time, kind)
        node.replace(time)


def is_now(node: Expr) -> bool:
    return tree.operation(node) == _PINNED


def is_read_by(node: Expr) -> bool:
    """Return whether the commit's time is anywhere in a node."""
    return any(map(is_now, node.walk()))
