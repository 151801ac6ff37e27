"""The base aggregates by name: ours, and those that users add."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import duckdb

from ..duck import catalog, datatypes
from ..errors import UbikError, describe
from . import bases, moments
from .bases import Collected, Count, Counted, Definition, Mode, Pick, SelfMerging
from .python import Functions, InPython, InPythonOverRows
from .sketches import DDSketch, HyperLogLog

_KEEPS_NULLS = {"skips_nulls": False}
_LEAST, _GREATEST = {"direction": "ASC"}, {"direction": "DESC"}
_OPTIONAL = (0, 1)
_MOMENT_ALIASES = {"var_samp": ("variance",), "stddev_samp": ("stddev",)}

_BUILT_IN = (
    Definition("count", Count, arguments=(1, 0), aliases=("count_star",)),
    Definition("sum", SelfMerging),
    Definition("avg", bases.average, aliases=("mean",)),
    Definition("min", bases.extreme, parameters=_OPTIONAL),
    Definition("max", bases.extreme, parameters=_OPTIONAL),
    Definition("first", Pick, aliases=("arbitrary",), options=_KEEPS_NULLS),
    Definition("last", Pick, options={"from_end": True, **_KEEPS_NULLS}),
    Definition("any_value", Pick),
    Definition("arg_min", bases.arg_extreme, (2,), _OPTIONAL, ("argmin", "min_by"), options=_LEAST),
    Definition("arg_max", bases.arg_extreme, (2,), _OPTIONAL, ("argmax", "max_by"), options=_GREATEST),
    Definition("arg_min_null", Pick, (2,), options=_LEAST | _KEEPS_NULLS),
    Definition("arg_max_null", Pick, (2,), options=_GREATEST | _KEEPS_NULLS),
    Definition("string_agg", Collected, parameters=_OPTIONAL, aliases=("group_concat", "listagg")),
    Definition("list", Collected, aliases=("array_agg",), options=_KEEPS_NULLS),
    Definition("quantile", Counted, parameters=(1,), aliases=("quantile_disc",)),
    Definition("quantile_cont", Counted, parameters=(1,)),
    Definition("median", Counted),
    Definition("approx_count_distinct", HyperLogLog, duckdb_equal=False),
    Definition("approx_quantile", DDSketch, parameters=(1,), duckdb_equal=False),
    Definition("mode", Mode),
    Definition("histogram", Counted, parameters=_OPTIONAL),
    Definition("count_if", SelfMerging, options={"merger": "sum", "value_is_state": False}),
    *(Definition(name, SelfMerging) for name in ("product", "bool_and", "bool_or", "bit_and", "bit_or", "bit_xor")),
    *(Definition(name, moments.Moments, aliases=_MOMENT_ALIASES.get(name, ())) for name in moments.OF_ONE),
    *(Definition(name, moments.Moments, (2,)) for name in moments.OF_TWO),
)

_by_name = {name: entry for entry in _BUILT_IN for name in (entry.name, *entry.aliases)}


def find(name: str) -> Definition | None:
    return _by_name.get(name.lower())


def names() -> list[str]:
    """Every name and alias."""
    return list(_by_name)


def definitions() -> list[Definition]:
    return [entry for name, entry in _by_name.items() if name == entry.name]


def foreign(name: str) -> Definition:
    """One of DuckDB's other aggregates. Keeping all its rows serves a one-off query."""
    reason = "it has no state of ours that merges to the same answer after a restart"
    if "reservoir" in name:
        reason = "it samples at random, so a replay would give another answer"
    return Definition(name, Collected, (1, 2), (0, 1, 2), refusal=reason, options=_KEEPS_NULLS)


def register_aggregate(
    name: str,
    *,
    update: Callable[..., Any],
    result_type: str,
    merge: Callable[[Any, Any], Any] | None = None,
    finish: Callable[[Any], Any] | None = None,
    state_type: str | None = None,
    version: int = 1,
    arguments: int = 1,
    empty: Any = None,
    order_dependent: bool = False,
    skip_nulls: bool = True,
) -> None:
    """Adds an aggregate, which then takes every suffix and window.

    `update(*arrays)` turns some of a group's rows, one Arrow array for each argument, into a state.
    `merge(a, b)` combines two states, and `finish(state)` gives the result; `empty` is the result of no
    rows. `state_type` and `result_type` are DuckDB types. Raise `version` when a state's meaning changes.
    Without `merge` and `state_type` it runs in one-off queries only.
    """
    name = name.lower()
    known = find(name)
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise UbikError("USAGE", f"{name!r} cannot name an aggregate.", "Use letters, digits and underscores.")
    if (known and known.version is None) or name in catalog.functions():
        raise UbikError("USAGE", f"A function named {name} is built in.", "Choose another name.")
    if not all(map(callable, [update, merge or update, finish or update])) or arguments < 1:
        message = f"{name} needs functions for update, merge and finish, and at least one argument."
        raise UbikError("USAGE", message, "See help(ubik_duck.register_aggregate).")
    try:
        result = str(datatypes.parse(str(result_type)))
        state = str(datatypes.parse(str(state_type))) if state_type and merge else None
    except duckdb.Error as error:
        message = f"{name} declares a type that DuckDB does not know: {describe(error)}"
        raise UbikError("USAGE", message, "Write it as in SQL: 'STRUCT(total DOUBLE, n BIGINT)'.") from None
    functions = Functions(
        name, update, merge and functools.partial(functools.reduce, merge), finish or _unchanged, state, result, empty
    )
    _by_name[name] = Definition(
        name,
        InPython if state and not order_dependent else InPythonOverRows,
        (arguments,),
        duckdb_equal=False,
        refusal="" if state else "it declares no state_type and merge, so its state cannot be stored",
        version=int(version),
        options={"functions": functions, "order_dependent": order_dependent, "skips_nulls": skip_nulls},
    )


def _unchanged(state: Any) -> Any:
    return state
