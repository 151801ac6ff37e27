"""A connection's tables and views, as a query's inputs.

A cursor reads each, and so sees only what is committed. What a cursor cannot see, such as a TEMP table, the connection
hands over into a private copy, just before the job reads.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import duckdb

from ...connectors.duckdb.own import OwnTable
from ...connectors.duckdb.source import digest_of
from ...duck.engine import Connection, open_threadless, run, value
from ...duck.quoting import commas, ident, literal
from ...duck.typed_table import collation_refusal
from ...errors import UbikError
from ...syntax.definitions import walk
from . import questions
from .questions import Asking

_copies: weakref.WeakValueDictionary[int, _Copy] = weakref.WeakValueDictionary()
_numbers = itertools.count()


@dataclass
class Tables:
    """The tables that a query names, and conditions that the connection must evaluate before they are read."""

    found: dict[str, OwnTable] = field(default_factory=dict)
    conditions: list[str] = field(default_factory=list)
    copied: list[str] = field(default_factory=list)  # the names of those that are handed over


class _Copy:
    def __init__(self, types: Mapping[str, str]) -> None:
        self.number, self._types, self._con = next(_numbers), types, open_threadless()
        _copies[self.number] = self
        self.fill(None)

    def connect(self) -> Connection:
        return self._con.duplicate()

    def filling(self, name: str) -> str:
        """Return a condition that hands a table's rows over, as text."""
        cells = commas(f"{ident(column)}::VARCHAR" for column in self._types)
        rows = f"(SELECT coalesce(to_json(list([{cells}]))::VARCHAR, '[]') FROM {name})"
        return f"__ubik_hand_over({self.number}, {rows}) = ''"

    def fill(self, rows: str | None) -> None:
        typed = commas(f"r[{i}]::{kind} AS {ident(name)}" for i, (name, kind) in enumerate(self._types.items(), 1))
        with self.connect() as con:
            con.execute(f"CREATE OR REPLACE TABLE t AS SELECT {typed} FROM unnest(?::JSON::VARCHAR[][]) u(r)", [rows])


def _hand_over(number: int, rows: str) -> str:
    _copies[number].fill(rows)
    return ""


FUNCTIONS = {"__ubik_hand_over": (_hand_over, ["INTEGER", "VARCHAR"])}


def existing(names: Mapping[str, str]) -> Asking[dict[str, dict[str, str]]]:
    """Return the column types of those of some tables that the connection has. `names` has the SQL of each, by key."""
    described = yield from questions.columns(f"FROM {name}" for name in names.values())
    return {key: types for key, types in zip(names, described, strict=True) if types}


def temporary(names: Sequence[str]) -> Asking[list[bool]]:
    described = yield from questions.columns(f"FROM temp.{name}" for name in names)
    return [bool(types) or name.startswith('"temp".') for name, types in zip(names, described, strict=True)]


def reached(
    names: Mapping[str, str], types: Mapping[str, Mapping[str, str]], connect: Callable[[], Connection]
) -> Asking[Tables]:
    """Return the tables that have `types`. `connect` gives a cursor that is set up like the connection."""
    tables, are_temporary = Tables(), (yield from temporary([names[key] for key in types]))
    (is_in_transaction,) = yield from questions.values(["current_transaction_id() <> current_query_id()"])
    for (key, columns), is_temporary in zip(types.items(), are_temporary, strict=True):
        name = names[key]
        with connect() as cursor:
            is_seen = not is_temporary and _binds(cursor, name)
            if is_in_transaction == "true" and not is_temporary:
                tables.conditions.append(_is_as_committed(cursor, name, list(columns), is_seen=is_seen))
        if is_seen:
            tables.found[key] = OwnTable(key, name, connect)
            continue
        (plan,) = yield from questions.plans([f"FROM {name}"])
        if any(node.get("collation") for node in walk(plan)):
            raise collation_refusal(["of text"], name)
        tables.found[key] = OwnTable(key, "t", (copy := _Copy(columns)).connect)
        tables.conditions.append(copy.filling(name))
        tables.copied.append(name)
    return tables


def _binds(cursor: Connection, name: str) -> bool:
    try:
        run(cursor, f"DESCRIBE FROM {name}")
    except (duckdb.CatalogException, duckdb.BinderException, duckdb.InvalidInputException):
        return False
    return True


def _is_as_committed(cursor: Connection, name: str, columns: Sequence[str], *, is_seen: bool) -> str:
    """Return a condition that fails unless a transaction sees the same rows in a table as a cursor does."""
    message = f"This transaction sees other rows in {name} than are committed, and a stream takes only those."
    error = UbikError("USAGE", message, "COMMIT first.")
    if not (is_seen and cursor.sql(f"FROM {name}").columns == columns):
        raise error
    digest = f"(SELECT {digest_of(columns)} FROM {name})"
    return f"if({digest} = {literal(value(cursor, f'SELECT {digest}'))}, true, {error.as_sql()})"
