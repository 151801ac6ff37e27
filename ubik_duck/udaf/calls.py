"""An aggregate call as the syntax tree has it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import duckdb

from .. import syntax
from ..duck.engine import scratch, value
from ..errors import UbikError
from ..syntax import Node
from . import factory
from .factory import Chain

_WITHIN_GROUP = {"quantile": 1, "quantile_cont": 1, "mode": 0}


@dataclass(frozen=True)
class WrittenCall:
    chain: Chain
    arguments: list[Node]
    front: list[Any] | None  # parameters written in front
    orders: list[Node]


def chain_of(node: Node) -> Chain | None:
    """The aggregate that a call names, with or without OVER. `x.sum()` is a call too."""
    if not syntax.is_a(node, "FUNCTION", "WINDOW") or node["type"] not in ("FUNCTION", "WINDOW_AGGREGATE"):
        return None
    return factory.resolve(node["function_name"])


def is_aggregate(node: Node) -> bool:
    return syntax.is_a(node, "FUNCTION") and chain_of(node) is not None


def constant(node: Node) -> tuple[Any] | None:
    if any(syntax.is_a(part, "COLUMN_REF", "STAR", "SUBQUERY") for part in syntax.walk(node)):
        return None
    try:
        return (value(scratch(), f"SELECT {syntax.expression_sql(node)}"),)
    except (duckdb.Error, ImportError):
        return None


def read(node: Node) -> WrittenCall:
    chain = chain_of(node)
    assert chain
    arguments = [argument for argument in syntax.arguments(node) if not syntax.is_a(argument, "STAR")]
    if (path := node.get("qualified_name", {}).get("path", [])[:-1]) and path[-1] not in ("main", "system"):
        arguments.insert(0, syntax.column(*path))
    orders = node.get("order_bys", {}).get("orders", []) or node.get("arg_orders", [])
    front = None
    if arguments and syntax.function_name(arguments[0]) == syntax.PARAMETERS:
        front = [_parameter(chain, parameter) for parameter in syntax.arguments(arguments.pop(0))]
    elif not chain.suffixes and len(orders) == 1 and _WITHIN_GROUP.get(chain.name) == len(arguments):
        front = [_parameter(chain, level) for level in arguments]
        if front and orders[0]["type"] == "DESCENDING":
            front = [_from_the_top(front[0])]
        arguments, orders = [orders[0]["expression"]], []
    return WrittenCall(factory.distinct(chain) if node.get("distinct") else chain, arguments, front, orders)


def _from_the_top(level: Any) -> Any:
    """DuckDB counts a negative level from the greatest value."""
    if isinstance(level, list):
        return [_from_the_top(item) for item in level]
    return -level if level else 1


def _parameter(chain: Chain, node: Node) -> Any:
    found = constant(node)
    if found is None:
        message = f"The parameter {syntax.expression_sql(node)} of {chain.name} is not a constant."
        raise UbikError("ILLEGAL_TYPE_OF_ARGUMENT", message, "Parameters come first: quantile(0.9)(x).")
    return found[0]
