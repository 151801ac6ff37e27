"""A connection's tables and views, as a query's inputs.

A cursor reads each, and so sees only what is committed. What a cursor cannot see, such as a TEMP table, the connection
hands over into a private copy, just before the job reads.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import duckdb

from ...connectors.duckdb.own import OwnTable
from ...duck.engine import Connection, open_threadless, value
from ...duck.quoting import commas, ident, literal
from ...duck.typed_table import collation_refusal
from ...errors import UbikError
from ...syntax.definitions import walk
from . import questions
from .questions import Asking

Connect = Callable[[], Connection]
_conditions: weakref.WeakValueDictionary[int, Condition] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Condition:
    """SQL that the connection must evaluate before a job reads. It runs a query, and fails unless `take` accepts the value."""

    def __init__(self, query: str, take: Callable[[str], bool], failure: str = "false") -> None:
        self.take, _conditions[number := next(_numbers)] = take, self
        self.sql = f"if(__ubik_take({number}, ({query}))::BOOLEAN, true, {failure})"


FUNCTIONS = {"__ubik_take": (lambda number, text: str(_conditions[number].take(text)), ["INTEGER", "VARCHAR"])}


@dataclass
class Tables:
    found: dict[str, OwnTable] = field(default_factory=dict)
    conditions: list[Condition] = field(default_factory=list)
    copied: list[str] = field(default_factory=list)  # the keys of those that are handed over


def existing(names: Mapping[str, str]) -> Asking[dict[str, dict[str, str]]]:
    """Return the column types of those of some tables that the connection has. `names` has the SQL of each, by key."""
    described = yield from questions.columns(f"FROM {name}" for name in names.values())
    return {key: types for key, types in zip(names, described, strict=True) if types}


def reached(names: Mapping[str, str], types: Mapping[str, Mapping[str, str]], connect: Connect) -> Asking[Tables]:
    """Return the tables that have `types`. `connect` gives a cursor that is set up like the connection."""
    tables, homes = Tables(), (yield from questions.homes("TABLE", (names[key] for key in types)))
    for (key, columns), home in zip(types.items(), homes, strict=True):
        name = ".".join(map(ident, home)) or names[key]  # a DataFrame in a Python variable has no home
        is_shared = bool(home) and home[0] != "temp"
        if is_shared and (checksum := _checksum(name, connect)):
            tables.found[key] = OwnTable(key, name, connect)
            tables.conditions.append(_is_as_committed(key, name, checksum, connect))
        elif is_shared and not _is_view(home, connect):
            raise _uncommitted(key)
        elif any(node.get("collation") for node in walk((yield from questions.plans([f"FROM {name}"])))):
            raise collation_refusal(["of text"], key)
        else:
            tables.found[key], filling = _copy(key, name, columns)
            tables.conditions.append(filling)
            tables.copied.append(key)
    return tables


def _copy(key: str, name: str, types: Mapping[str, str]) -> tuple[OwnTable, Condition]:
    """Return an empty table in a private database, and the condition that hands the rows over to it, as text."""
    private = open_threadless()
    typed = commas(f"r[{i}]::{kind} AS {ident(column)}" for i, (column, kind) in enumerate(types.items(), 1))

    def fill(rows: str) -> bool:
        with private.duplicate() as con:
            con.execute(f"CREATE OR REPLACE TABLE t AS SELECT {typed} FROM unnest(?::JSON::VARCHAR[][]) u(r)", [rows])
        return True

    fill("[]")
    cells = commas(f"{ident(column)}::VARCHAR" for column in types)
    rows = f"SELECT coalesce(to_json(list([{cells}]))::VARCHAR, '[]') FROM {name}"
    return OwnTable(key, "t", private.duplicate), Condition(rows, fill)


def _is_view(home: tuple[str, ...], connect: Connect) -> bool:
    is_named = f"[database_name, schema_name, view_name] = {literal(list(home))}"
    with connect() as cursor:
        return bool(value(cursor, f"SELECT count(*) FROM duckdb_views() WHERE {is_named}"))


def _summed(name: str) -> str:
    return f"SELECT concat(count(*), ' ', sum(hash(__ubik_row))) FROM {name} __ubik_row"


def _checksum(name: str, connect: Connect) -> str | None:
    """Return a quick checksum of a table's committed rows, or None if a cursor cannot see it."""
    try:
        with connect() as cursor:
            return str(value(cursor, _summed(name)))
    except (duckdb.CatalogException, duckdb.BinderException):
        return None


def _is_as_committed(key: str, name: str, checksum: str, connect: Connect) -> Condition:
    """Return a condition that the connection sees the committed rows of a table, as nothing tells what it has written.

    While others are changing the table, no two looks agree, and a difference proves nothing.
    """

    def agrees(seen: str) -> bool:
        return seen == checksum or _checksum(name, connect) != checksum

    return Condition(_summed(name), agrees, _uncommitted(key).as_sql())


def _uncommitted(key: str) -> UbikError:
    message = f"This connection sees other rows in {key} than are committed, and a stream takes only those."
    hint = "COMMIT first, and run it again. If it is a view that rests on something TEMP, make the view TEMP too."
    return UbikError("USAGE", message, hint)
