"""Any chain as an expression in an ordinary query.

DuckDB's Python client cannot define aggregates. So a call becomes list(arguments), handed to a function
that runs the aggregate's own SQL on a private connection. That function returns text, which is cast to
the type that a second function works out while the query is bound.
"""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from ..duck import datatypes
from ..duck.engine import Connection, fetch, integers, register, run, scratch
from ..duck.quoting import commas
from ..errors import UbikError, reported_as
from . import factory, registry
from .factory import Argument, Chain
from .interface import Aggregate, Feed, Scope, Steps

_ROWS = "__ubik_rows"


def expression(spec: str, rows: str) -> str:
    """Return SQL for an aggregate's result over a list of its rows.

    `rows` is SQL for a list of (true, argument, ...), and `spec` for the JSON that `_bind` reads.
    """
    sent = _typed(rows, f"__ubik_portable(typeof({rows}))")
    return typed_result(f"__ubik_evaluate({spec}, typeof({rows}), {sent})", spec, rows)


def typed_result(value: str, spec: str, rows: str) -> str:
    return _typed(value, f"__ubik_result_type({spec}, typeof({rows}))")


def _typed(value: str, type_name: str) -> str:
    # json_transform is the one function whose result type is given by a computed string.
    return f"cast_to_type({value}, json_transform('null', to_json({type_name})::VARCHAR))"


def filters_only(chain: Chain) -> bool:
    """Return whether a chain is DuckDB's own aggregate under a FILTER, which needs no list."""
    base = chain.base
    breaks_ties = base.uses_order and not base.order_dependent  # as mode does, which DuckDB's does in its own way
    return chain.suffixes == ("If",) and base.duckdb_equal and not base.refusal and not breaks_ties


def _bind(spec: str, rows_type: str) -> tuple[Aggregate, list[int]]:
    chain = factory.resolve(json.loads(spec)["name"])
    assert chain
    return _bind_version(spec, rows_type, id(chain.base) if registry.find(chain.base.name) else 0)


@functools.lru_cache(maxsize=256)
def _bind_version(spec: str, rows_type: str, registration: int) -> tuple[Aggregate, list[int]]:
    """Return the aggregate for a call, and the arguments that it is fed.

    `registration` is only for the cache's key: a user may register another aggregate under the same name.
    """
    call = json.loads(spec, parse_float=Decimal)
    chain = factory.resolve(call["name"])
    assert chain
    if {"State", "Merge"} & set(chain.suffixes):
        chain.require_durable()
    constants = call.get("constants", {})
    types = [kind for _, kind in datatypes.fields(datatypes.element(datatypes.parse(rows_type)))[1:]]
    if call.get("ambiguous") and types[0].id == "map":
        message = f"In plain SQL, {chain.name}(a map, a second argument) can be read in two ways."
        raise UbikError("NOT_SUPPORTED", message, "Run it through ubik_query('...').")
    arguments = [Argument(kind, (constants[str(i)],) if str(i) in constants else None) for i, kind in enumerate(types)]
    return factory.bind(chain, arguments, call.get("front"))


def _result_type(spec: str, rows_type: str) -> str:
    with reported_as("BIND_ERROR"):
        return str(_bind(spec, rows_type)[0].result_type)


def _portable(rows_type: str) -> str:
    return datatypes.portable(datatypes.parse(rows_type))


def _evaluate(specs, rows_types, groups):  # type: ignore[no-untyped-def]  # DuckDB would read annotations as SQL types
    rows_type = rows_types[0].as_py()
    aggregate, fed = _bind(specs[0].as_py(), rows_type)
    types = datatypes.fields(datatypes.element(datatypes.parse(rows_type)))
    con = scratch()
    aggregate.install(con)
    register(con, _ROWS, pa.Table.from_arrays([integers(np.arange(len(groups))), groups], ["__g", "items"]))
    args = [f"CAST(struct_extract_at(item, {i + 2}) AS {types[i + 1][1]}) AS __a{i}" for i in fed]
    steps = Steps()
    items = f"SELECT __g, generate_subscripts(items, 1) AS __p, unnest(items) AS item FROM {_ROWS}"
    rows = steps.add(f"SELECT {commas(['__g', '__p'], args)} FROM ({items})")
    scope = Scope(steps, steps.add(f"SELECT __g FROM {_ROWS}"), ("__g",))
    result = aggregate.over(scope, rows, Feed(tuple(f"__a{i}" for i in fed), "__p"))
    try:
        with reported_as("RUNTIME_ERROR"):
            return fetch(con, steps.query(f"SELECT __v::VARCHAR FROM {result} ORDER BY __g")).column(0).combine_chunks()
    finally:
        con.unregister(_ROWS)


FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "__ubik_result_type": (_result_type, ["VARCHAR", "VARCHAR"]),
    "__ubik_portable": (_portable, ["VARCHAR"]),
    "__ubik_evaluate": (_evaluate, None),
}


def install(con: Connection, functions: Mapping[str, tuple[Any, ...]] = FUNCTIONS) -> None:
    """Create those of the functions that the database lacks.

    Each gives text; one with no parameter types takes any, as Arrow.
    """
    present = run(con, "SELECT function_name FROM duckdb_functions() WHERE starts_with(function_name, '__ubik_')")
    for name, (function, parameters) in functions.items():
        if (name,) in present:
            continue
        # The Python client remembers a function even if the transaction that created it was rolled back.
        with contextlib.suppress(duckdb.InvalidInputException):
            con.remove_function(name)
        settings: Any = {"type": "arrow", "null_handling": "special"} if parameters is None else {}
        con.create_function(name, function, parameters, "VARCHAR", **settings)
