"""Users' Python functions, which every connection of ours has."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import duckdb


class PythonFunction(NamedTuple):
    """The arguments of DuckDB's `create_function`. Types are text, so that it can be sent to a worker."""

    name: str
    function: Callable[..., Any]
    parameters: list[str] | None
    return_type: str | None
    settings: Mapping[str, Any]


registered: dict[str, PythonFunction] = {}  # by name, in lower case
generation = 0  # counts the registrations, so that connections from before one are not used again


def add(function: PythonFunction) -> None:
    global generation
    registered[function.name.lower()] = function
    generation += 1


def install(con: duckdb.DuckDBPyConnection, functions: Iterable[PythonFunction]) -> None:
    for each in functions:
        with contextlib.suppress(duckdb.InvalidInputException):  # it has none of that name yet
            con.remove_function(each.name)
        con.create_function(each.name, each.function, each.parameters, each.return_type, **each.settings)  # type: ignore[arg-type]
