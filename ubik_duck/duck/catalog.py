"""What DuckDB's built-in functions are. Asking takes 25 ms, so the commonest are listed here."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from .engine import run, scratch
from .functions import registered

_PLAIN = frozenset(
    {"to_seconds", "to_minutes", "to_hours", "to_days", "trunc", "round", "list_value", "lower", "upper"}
    | {"tumble", "hop", "cumulate", "session"}
)
_AGGREGATES = frozenset(
    {"count", "count_star", "sum", "avg", "min", "max", "first", "last", "arg_min", "arg_max"}
    | {"median", "quantile", "approx_quantile", "approx_count_distinct"}
)


@dataclass(frozen=True)
class Function:
    """What the planner needs to know of a built-in function."""

    is_aggregate: bool = False
    is_volatile: bool = False
    macros: tuple[tuple[list[str], str], ...] = ()  # each overload's parameters and body


@functools.cache
def functions() -> dict[str, Function]:
    rows = run(
        scratch(),
        """SELECT lower(function_name), bool_or(function_type = 'aggregate'), bool_or(stability = 'VOLATILE'),
               list(row(parameters, macro_definition)) FILTER (WHERE function_type = 'macro')
           FROM duckdb_functions() WHERE internal GROUP BY 1""",
    )
    return {
        name: Function(aggregate, bool(volatile), tuple(macros or ()))
        for name, aggregate, volatile, macros in rows
        if name not in registered
    }


def lookup(name: str) -> Function | None:
    if users := registered.get(name):
        return Function(is_volatile=bool(users.settings.get("side_effects")))
    if name in _PLAIN or not name[:1].isalpha():
        return Function()
    return Function(is_aggregate=True) if name in _AGGREGATES else functions().get(name)
