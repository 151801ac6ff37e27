"""An aggregate call, as the tree has it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import duckdb
from sqlglot import exp

from ..duck import datatypes
from ..duck.engine import scratch, value
from ..errors import UbikError
from ..udaf import factory
from ..udaf.factory import Chain
from . import tree
from .tree import Expr

RANKING = ("row_number", "rank", "dense_rank", "rank_dense")
FRAME_VALUES = ("first_value", "last_value", "nth_value")
_ANALYTIC = frozenset({*RANKING, *FRAME_VALUES, "percent_rank", "cume_dist", "ntile", "lag", "lead", "fill"})
_WITHIN_GROUP = {"quantile": 1, "quantile_cont": 1, "mode": 0}  # how many arguments that spelling has
_REVERSIBLE = ("quantile_disc", "quantile_cont")  # DuckDB counts these from the top under ORDER BY ... DESC


@dataclass(frozen=True)
class WrittenCall:
    chain: Chain
    arguments: list[Expr]
    front: list[Any] | None  # parameters written in front
    orders: list[Expr]


def chain_of(node: Expr) -> Chain | None:
    """Return the aggregate that a call names, with or without OVER."""
    return factory.resolve(node.this) if isinstance(node, tree.Call) and not is_analytic(node) else None


def is_analytic(call: Expr) -> bool:
    """Return whether a call is of a function such as rank or lag, which exists only with OVER."""
    return call.this in _ANALYTIC and _has_over(call)


def _has_over(call: Expr) -> bool:
    return isinstance(call.parent, exp.Window) and call.arg_key == "this"


def is_aggregate(node: Expr) -> bool:
    return isinstance(node, tree.Call) and not _has_over(node)


def constant(node: Expr) -> tuple[Any] | None:
    """Return a node's value, if it has one before any row is read. Times and intervals are text, which a recipe can store."""
    if node.find(exp.Column, exp.Star, exp.Table):
        return None
    try:
        kind = datatypes.type_of(text := tree.sql(node))
        element = datatypes.element(kind) if kind.id == "list" else kind
        cast = "" if element.id not in datatypes.TIMES else "::VARCHAR[]" if kind.id == "list" else "::VARCHAR"
        return (value(scratch(), f"SELECT ({text}){cast}"),)
    except (duckdb.Error, ImportError):
        return None


def read(call: Expr) -> WrittenCall:
    chain = chain_of(call)
    assert chain
    arguments = [argument for argument in call.expressions if not _is_plain_star(argument)]
    orders, front = tree.orders(call), None
    is_descending = len(orders) == 1 and orders[0].args.get("desc")
    if (parameters := call.args.get("parameters")) is not None:
        front = [_parameter(chain, parameter) for parameter in parameters.expressions]
    elif not chain.suffixes and len(orders) == 1 and _WITHIN_GROUP.get(chain.name) == len(arguments):
        front = [_parameter(chain, level) for level in arguments]
        front = list(map(_from_the_top, front)) if is_descending else front
        arguments, orders = [orders[0].this], []
    elif call.this in _REVERSIBLE and is_descending and len(arguments) == 2 and not _has_over(call):
        front, arguments, orders = [_from_the_top(_parameter(chain, arguments[1]))], arguments[:1], []
    return WrittenCall(factory.distinct(chain) if call.args.get("distinct") else chain, arguments, front, orders)


def _is_plain_star(argument: Expr) -> bool:
    return isinstance(argument, exp.Star) and not tree.is_expanding_star(argument)


def _from_the_top(level: Any) -> Any:
    """DuckDB counts negative levels from the greatest value, and 0 too if it is in a list with one of those."""
    if not isinstance(level, list):
        return -level if level else 1
    return [each and -each for each in level] if any(level) else [1] * len(level)


def _parameter(chain: Chain, node: Expr) -> Any:
    found = constant(node)
    if found is None:
        message = f"The parameter {tree.readable(node)} of {chain.name} is not a constant."
        raise UbikError("ILLEGAL_TYPE_OF_ARGUMENT", message, "Parameters come first: quantile(0.9)(x).")
    return found[0]
