"""Questions to the calling connection.

While DuckDB binds a call of `ubik_stream`, the connection runs no statement of ours. It only evaluates the expressions
that we hand back. So whatever needs its answers is a generator: it yields expressions, and is sent their values as text.
"""

from __future__ import annotations

import json
from collections.abc import Generator, Iterable
from typing import Any, TypeVar

from ...duck.engine import Connection, value
from ...duck.quoting import commas, literal
from ...syntax.definitions import walk
from ...syntax.serialized import Json

T = TypeVar("T")
Asking = Generator[str, Any, T]


def values(expressions: Iterable[str]) -> Asking[list[Any]]:
    """Return the value of each expression, as text or None."""
    listed = commas(f"({each})::VARCHAR" for each in expressions)
    return json.loads((yield f"to_json([{listed}])::VARCHAR")) if listed else []


def plans(statements: Iterable[str]) -> Asking[list[Json]]:
    """Return how the connection binds each statement, or its error. None of them is run."""
    texts = yield from values(f"json_serialize_plan({literal(each)})" for each in statements)
    return [json.loads(text) for text in texts]


def homes(kind: str, names: Iterable[str]) -> Asking[list[tuple[str, ...]]]:
    """Return the database, schema and name that each of a user's macros, types or tables resolves to, or else nothing."""
    found = yield from plans(f"DROP {kind} {name}" for name in names)
    return [() if each["error"] else tuple(each["plans"][0]["info"]["qualified_name"]["path"]) for each in found]


def columns(queries: Iterable[str]) -> Asking[list[dict[str, str]]]:
    """Return the types of each query's columns, by name. A query that does not bind has none."""
    described = []
    for plan in (yield from plans(f"DESCRIBE {each}" for each in queries)):
        names, types, *_ = next((node["collection"]["values"] for node in walk(plan) if "collection" in node), ([], []))
        described.append({name["value"]: kind["value"] for name, kind in zip(names, types, strict=True)})
    return described


def answered(asking: Asking[T], con: Connection) -> T:
    """Return the outcome, from a connection that is free to run statements."""
    answer = None
    while True:
        try:
            question = asking.send(answer)
        except StopIteration as stop:
            outcome: T = stop.value
            return outcome
        answer = value(con, f"SELECT {question}")
