"""The base aggregates by name: ours, and those that users add."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import duckdb

from ..duck import catalog, datatypes
from ..errors import UbikError, describe
from . import bases, counted, funnels, moments
from .bases import Collected, Count, Counted, Definition, Histogram, Mode, Pick, SelfMerging
from .python import Functions
from .sketches import DDSketch, HyperLogLog

_KEEPS_NULLS = {"skips_nulls": False}
_LEAST, _GREATEST = {"direction": "ASC"}, {"direction": "DESC"}
_OPTIONAL = (0, 1)
_SEVERAL = tuple(range(1, 33))
_NULLS_LAST = {"takes_null_keys": True, **_KEEPS_NULLS}
_MOMENT_ALIASES = {"var_samp": ("variance",), "stddev_samp": ("stddev",)}

_COMMON = (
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
    Definition("approx_count_distinct", HyperLogLog, _SEVERAL, duckdb_equal=False),
    Definition("approx_quantile", DDSketch, parameters=(1,), duckdb_equal=False),
    Definition("mode", Mode),
    Definition("histogram", Histogram, parameters=_OPTIONAL),
    Definition("count_if", SelfMerging, null_type="BOOLEAN", options={"merger": "sum", "value_is_state": False}),
    *(Definition(name, SelfMerging, null_type="BOOLEAN") for name in ("bool_and", "bool_or")),
    *(Definition(name, SelfMerging) for name in ("product", "bit_and", "bit_or", "bit_xor")),
    *(Definition(name, moments.Moments, aliases=_MOMENT_ALIASES.get(name, ())) for name in moments.OF_ONE),
    *(Definition(name, moments.Moments, (2,)) for name in moments.OF_TWO),
)

_UNCOMMON = (
    *(Definition(name, moments.HigherMoments) for name in ("skewness", "kurtosis", "kurtosis_pop")),
    Definition("fsum", moments.CompensatedSum, aliases=("kahan_sum", "sumkahan")),
    Definition("favg", moments.CompensatedSum, options={"is_mean": True}),
    Definition("sum_no_overflow", SelfMerging, options={"merger": "sum"}),
    Definition("decimal_average", Counted),
    Definition("mad", Counted),
    Definition("entropy", counted.Entropy),
    Definition("histogram_exact", Histogram, parameters=(1,)),
    Definition("approx_top_k", counted.TopK, parameters=(1,), duckdb_equal=False),
    Definition("bitstring_agg", SelfMerging, parameters=(2,), options={"merger": "bit_or"}),
    Definition("arg_min_nulls_last", bases.arg_extreme, (2,), _OPTIONAL, options=_LEAST | _NULLS_LAST),
    Definition("arg_max_nulls_last", bases.arg_extreme, (2,), _OPTIONAL, options=_GREATEST | _NULLS_LAST),
    Definition("lttb", Collected, (2,), (1,)),
    Definition("variant_group_object", Collected, (2,), options=_KEEPS_NULLS),
)
_OF_CLICKHOUSE = tuple(
    replace(entry, duckdb_equal=False)
    for entry in (
        Definition("uniqExact", counted.UniqExact, _SEVERAL),
        Definition("topK", counted.TopK, parameters=_OPTIONAL),
        Definition("groupArray", bases.FirstValues, parameters=_OPTIONAL),
        Definition("groupUniqArray", counted.UniqArray, parameters=_OPTIONAL),
        Definition("anyLast", Pick, options={"from_end": True, "function": "last"}),
        Definition("quantiles", counted.Quantiles, parameters=_SEVERAL),
        Definition("quantileExact", counted.QuantileExact, parameters=_OPTIONAL),
        Definition("quantilesExact", counted.QuantileExact, parameters=_SEVERAL, options={"is_list": True}),
        Definition("avgWeighted", moments.WeightedMean, (2,)),
        *(Definition(name, moments.HigherMoments) for name in ("skewPop", "skewSamp", "kurtPop", "kurtSamp")),
        Definition("windowFunnel", funnels.WindowFunnel, tuple(n + 1 for n in _SEVERAL), (1, 2)),
        Definition("retention", funnels.Retention, _SEVERAL),
    )
)
_CLICKHOUSE_ALIASES = {
    **dict.fromkeys(("uniq", "uniqCombined", "uniqHLL12"), "approx_count_distinct"),
    **{f"{name}{kind.title()}": f"{name}_{kind}" for name in ("var", "stddev", "covar") for kind in ("pop", "samp")},
    **{f"groupBit{operation.title()}": f"bit_{operation}" for operation in ("and", "or", "xor")},
}
NOT_DURABLE = {
    "reservoir_quantile": "it samples at random, so a replay would give another answer",
    "combine_aggr": "it works on DuckDB's own states, which a later DuckDB may not read",
}

_spellings = {name: entry for entry in (*_COMMON, *_UNCOMMON, *_OF_CLICKHOUSE) for name in (entry.name, *entry.aliases)}
_spellings |= {alias: _spellings[name] for alias, name in _CLICKHOUSE_ALIASES.items()}
_by_name = {name.lower(): (name, entry) for name, entry in _spellings.items()}
_CLICKHOUSE_NAMES = {name.lower() for name in (*_CLICKHOUSE_ALIASES, *(entry.name for entry in _OF_CLICKHOUSE))}


def find(name: str) -> Definition | None:
    found = _by_name.get(name.lower())
    return found[1] if found else None


def names() -> list[str]:
    """Return every name and alias."""
    return [name for name, _ in _by_name.values()]


def definitions() -> list[Definition]:
    return [entry for name, entry in _by_name.values() if name == entry.name]


def aliases(entry: Definition) -> list[str]:
    return [name for name, other in _by_name.values() if other is entry and name != entry.name]


def is_clickhouses(name: str) -> bool:
    """Return whether it is a name of ClickHouse's that DuckDB lacks and we supply.

    Anything of the user's own by that name comes first.
    """
    return name.lower() in _CLICKHOUSE_NAMES and _by_name[name.lower()][1].version is None


def is_common(name: str) -> bool:
    """Return whether the name is that of an everyday aggregate of DuckDB's, or of one that the user has registered."""
    return not is_clickhouses(name) and find(name) not in _UNCOMMON


def foreign(name: str) -> Definition:
    """Return a definition for an aggregate of DuckDB's that is not registered.

    Keeping all its rows serves a one-off query.
    """
    reason = NOT_DURABLE.get(name, "it has no state of ours that merges to the same answer after a restart")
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
    """Add an aggregate, which then takes every suffix and window.

    `update(*arrays)` turns some of a group's rows, one Arrow array for each argument, into a state.
    `merge(a, b)` combines two states, and `finish(state)` gives the result; `empty` is the result of no
    rows. `state_type` and `result_type` are DuckDB types. Raise `version` when a state's meaning changes.
    Without `merge` and `state_type` it runs in one-off queries only.
    """
    name = name.lower()
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise UbikError("USAGE", f"{name!r} cannot name an aggregate.", "Use letters, digits and underscores.")
    if name in catalog.functions():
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
    _by_name[name] = (
        name,
        Definition(
            name,
            bases.InPython if state and not order_dependent else bases.InPythonOverRows,
            (arguments,),
            duckdb_equal=False,
            refusal="" if state else "it declares no state_type and merge, so its state cannot be stored",
            version=int(version),
            options={"functions": functions, "order_dependent": order_dependent, "skips_nulls": skip_nulls},
        ),
    )


def _unchanged(state: Any) -> Any:
    return state
