"""`register_function`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import duckdb

from ..duck import catalog, functions
from ..errors import UbikError, describe, without_our_frames
from ..udaf import factory


@without_our_frames
def register_function(
    name: str,
    function: Callable[..., Any],
    parameters: Sequence[Any] | None = None,
    return_type: Any = None,
    **settings: Any,
) -> None:
    """Make a Python function available to every stream. The arguments are those of DuckDB's `create_function`.

    Registering a name again replaces its function for the streams that are planned afterwards.
    """
    if name.lower() in catalog.functions() or factory.resolve(name):
        raise UbikError("USAGE", f"{name} is a built-in function.", "Give yours another name.")
    try:
        types = None if parameters is None else [_spelled(each) for each in parameters]
        defined = functions.PythonFunction(name, function, types, return_type and _spelled(return_type), settings)
        with duckdb.connect() as trial:
            functions.install(trial, [defined])
    except (duckdb.Error, TypeError, ValueError) as error:
        hint = "It takes the arguments of DuckDB's create_function."
        raise UbikError("USAGE", f"The function {name} cannot be registered: {describe(error)}", hint) from None
    functions.add(defined)


def _spelled(kind: Any) -> str:
    return str(duckdb.sqltypes.DuckDBPyType(kind))
