"""Asks DuckDB's binder for names and types, over empty views that stand for the steps planned so far."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Sequence

from sqlglot import exp

from ..duck import datatypes
from ..duck.datatypes import Type
from ..duck.engine import Connection, run, scratch
from ..duck.quoting import commas, ident, unique
from ..errors import UbikError, translate
from ..operators.columns import PREFIX
from ..udaf import factory
from ..udaf import oneoff as oneoff_functions
from ..udaf.interface import Aggregate
from ..udaf.python import Functions
from . import clickhouse, oneoff, tree

Columns = list[tuple[str, Type]]


class Describer:
    def __init__(self, con: Connection, ctes: Sequence[exp.CTE]) -> None:
        self._con, self.ctes = con, ctes
        self._views: dict[str, str] = {}
        self.has_one_offs = False  # whether some SQL evaluates a chain in one pass
        self.functions: dict[str, Functions] = {}  # of the aggregates that are written in Python

    def install(self, aggregate: Aggregate) -> None:
        if aggregate.functions:
            self.functions[aggregate.functions.token] = aggregate.functions
            aggregate.install(scratch())

    def text(self, select: exp.Select) -> str:
        """Return a SELECT as DuckDB can run it."""
        if self.ctes and any(table.name.startswith("__ubik_cte_") for table in select.find_all(exp.Table)):
            select = select.copy()
            is_recursive = any(cte.meta_get("is_recursive") for cte in self.ctes)
            select.set("with_", exp.With(expressions=[cte.copy() for cte in self.ctes], recursive=is_recursive))
        text = tree.sql(oneoff.lowered(select) if select.find(tree.Call, exp.Subquery, exp.With) else select)
        if oneoff.needs_functions(text) and not self.has_one_offs:
            self.has_one_offs = True
            oneoff_functions.install(scratch())
        return text

    def columns(self, query: exp.Select | str) -> Columns:
        relation = self._con.sql(query if isinstance(query, str) else self.text(query))
        return list(zip(relation.columns, relation.types, strict=True))

    def declare(self, name: str, columns: Columns) -> None:
        """Make a view with these columns."""
        named = zip(unique(column for column, _ in columns), columns, strict=True)
        typed = commas(f"{datatypes.null(kind)} AS {ident(column)}" for column, (_, kind) in named)
        run(self._con, f"CREATE OR REPLACE TEMP VIEW {name} AS SELECT {typed}")

    def view(self, columns: Columns) -> str:
        """Return the name of a view with these columns. It has a hidden one too, so that a star never means none."""
        if (key := str(columns)) not in self._views:
            self._views[key] = f"{PREFIX}view_{len(self._views)}"
            self.declare(self._views[key], [*columns, (f"{PREFIX}none", datatypes.parse("BIGINT"))])
        return self._views[key]


def bind_error(error: Exception, hint: str = "", columns: Collection[str] = ()) -> UbikError:
    """Return our error for DuckDB's in binding a query, without our own columns and without far-fetched guesses."""
    text = re.sub(r',? ?"(\w+\.)?__(ubik_\w+|[kv]\d+|set|start|end)"(?=,|\n|$)', "", str(error))
    if columns and (unknown := re.search(r'(?:Referenced column|column named) "([^"]+)"', text)):
        # DuckDB has been shown only those of the streams' columns that the query names.
        text, _, bindings = text.partition("Candidate bindings:")
        known = {
            name.lower(): name for name in (*re.findall(r'"(?:[^"]*\.)?([^".]+)"', bindings.split("\n")[0]), *columns)
        }
        near = difflib.get_close_matches(unknown[1].lower(), known.keys() - {unknown[1].lower()}, 1)
        hint = f"Did you mean {known[near[0]]}? {hint}" if near else hint
    if missing := re.search(r'with name "?([^\s"]+)"? does not exist', text):
        if "Function with name" in text and (spelling := clickhouse.hint(missing[1])):
            return UbikError("BIND_ERROR", f"There is no function named {missing[1]}.", spelling)
        if "Function with name" in text and (ours := factory.unknown(missing[1])):
            return ours
        if "Function with name" in text:
            hint = f"A Python function needs ubik_duck.register_function. {hint}".strip()
        guess = re.search(r'\s*Did you mean "([^"]+)"\?', text)
        if guess and not difflib.get_close_matches(missing[1].lower(), [guess[1].lower().split(".")[-1]], cutoff=0.75):
            text = text.replace(guess[0], "")
    return translate(type(error)(text), "BIND_ERROR", hint)
