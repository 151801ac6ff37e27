"""A job's SQL: one query, or a script of definitions, views, tables and copies. All of it becomes one tree."""

from __future__ import annotations

import enum
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from sqlglot import exp

from ..duck.functions import PythonFunction, registered
from ..duck.quoting import fold, ident
from ..errors import UbikError, unsupported, within
from . import declarations, desugar, tree
from .definitions import Definitions
from .parse import expression, parse
from .words import Words

_QUERY_STARTS = ("(", "select", "from", "with", "values", "table", "pivot", "unpivot")
_STATEMENTS = (
    "A script has CREATE VIEW, TABLE, MACRO and TYPE, SET, COPY ... TO, and one SELECT at its end. "
    "A PIVOT must list its values: ON k IN ('a', 'b')."
)


class Kind(enum.Enum):
    VIEW = "view"
    TABLE = "table"
    COPY = "copy"
    SELECT = "SELECT"


@dataclass(frozen=True)
class Statement:
    kind: Kind
    name: str  # of a copy, its sink's address
    place: str  # for messages; empty for a query that stands alone
    query: exp.Query
    options: Mapping[str, Any] = field(default_factory=dict)  # a copy's


@dataclass(frozen=True)
class Script:
    statements: tuple[Statement, ...]
    settings: Mapping[str, str]  # that each connection must have

    @staticmethod
    @functools.lru_cache(8)
    def of(sql: str) -> Script:
        parts = list(filter(None, Words.of(sql).split(";")))
        if len(parts) < 2 and not (parts and fold(parts[0].next) in ("create", "copy", "set")):
            return Script((Statement(Kind.SELECT, "", "", parse(sql)),), {})
        reader = _Reader()
        for words in parts:
            reader.read(words)
        script = Script(tuple(reader.statements), reader.settings)
        if not script.results:
            raise UbikError(
                "PARSE_ERROR", "The script has no result.", "End it with a SELECT, a COPY or a CREATE TABLE."
            )
        _refuse_circles(script.statements)
        return script

    @property
    def results(self) -> list[Statement]:
        return [each for each in self.statements if each.kind is not Kind.VIEW]

    @property
    def has_named_results(self) -> bool:
        """Whether it has tables or copies. If not, it is planned as the one query that it amounts to."""
        return any(each.kind is not Kind.SELECT for each in self.results)

    @property
    def python_functions(self) -> tuple[PythonFunction, ...]:
        nodes = (node for each in self.statements for node in each.query.walk()) if registered else ()
        return tuple(registered[name] for name in sorted(registered.keys() & map(tree.function_name, nodes)))

    def of_kind(self, *kinds: Kind) -> list[Statement]:
        return [each for each in self.statements if each.kind in kinds]

    def tree(self) -> exp.Query:
        """Return one query, with a CTE for each view and table. Named results are the sides of a union that is not run.

        Each statement's query has its `place`, and each side the number of its `result`.
        """
        ctes = [
            exp.CTE(this=_placed(each.query.copy(), each), alias=tree.table_alias(fold(each.name)))
            for each in self.of_kind(Kind.VIEW, Kind.TABLE)
        ]
        if self.has_named_results:
            sides = [_side(each, number) for number, each in enumerate(self.results)]
            root = functools.reduce(_union, sides)
        else:
            root = _placed(self.results[0].query.copy(), self.results[0])
            own = root.args.get("with_")
            if own and {cte.alias for cte in own.expressions} & {cte.alias for cte in ctes}:
                root = _all_of(exp.Subquery(this=root))
        if ctes:
            own = root.args.get("with_") or exp.With()
            root.set("with_", exp.With(expressions=[*ctes, *own.expressions], recursive=own.args.get("recursive")))
        return root


def place_of(node: tree.Expr | None) -> str:
    """Return the place of the statement that a node of a script's tree is in."""
    return "" if node is None else str(node.meta_get("place") or place_of(node.parent))


def _placed(query: exp.Query, statement: Statement) -> exp.Query:
    query.meta["place"] = statement.place
    return query


def _all_of(table: tree.Expr) -> exp.Query:
    return tree.select([expression("*")], table)


def _side(statement: Statement, number: int) -> exp.Query:
    is_table = statement.kind is Kind.TABLE
    rows = (
        tree.table(fold(statement.name)) if is_table else exp.Subquery(this=_placed(statement.query.copy(), statement))
    )
    side = _placed(_all_of(rows), statement)
    side.meta["result"] = number
    return side


def _union(first: exp.Query, second: exp.Query) -> exp.Query:
    left = first if isinstance(first, exp.Union) else exp.Subquery(this=first)
    return exp.Union(this=left, expression=exp.Subquery(this=second), distinct=False)


class _Reader:
    def __init__(self) -> None:
        self.statements: list[Statement] = []
        self.settings: dict[str, str] = {}
        self._definitions = Definitions()

    def read(self, words: Words) -> None:
        line = words.line
        with within(f"line {line}"):
            if any(each.kind is Kind.SELECT for each in self.statements):
                hint = "Make each earlier one a CREATE TABLE, or a COPY to a sink."
                raise UbikError("PARSE_ERROR", "A script can have one SELECT, as its last statement.", hint)
            if words.take("set"):
                if self.statements and fold(words.next) != "variable":
                    raise unsupported("A SET is in force for the whole job.", "Move it above the first view or result.")
                declarations.setting(words, self._definitions, self.settings)
            elif words.take("copy"):
                self._copy(words, line)
            elif words.take("create or replace", "create"):
                self._create(words, line)
            elif fold(words.next) in _QUERY_STARTS:
                place = f"the SELECT at line {line}" if self.statements else ""
                self.statements.append(Statement(Kind.SELECT, "", place, self._query(words.in_place)))
            else:
                raise unsupported(f"{words.next.upper():.40} cannot be part of a stream.", _STATEMENTS)

    def _query(self, sql: str) -> exp.Query:
        return parse(sql, definitions=self._definitions)

    def _create(self, words: Words, line: int) -> None:
        words.take("temp", "temporary")
        if not (what := words.take("view", "table", "materialized view", "macro", "function", "type")):
            raise unsupported(f"CREATE {words.next.upper():.40} cannot be part of a stream.", _STATEMENTS)
        keeps_earlier, path = words.take("if not exists"), words.path()
        if (
            keeps_earlier
            and declarations.is_defined(tuple(map(fold, path)), self._definitions)
            and what in ("macro", "function")
        ):
            return None
        if what == "type":
            return declarations.type_alias(tuple(map(fold, path)), words, self._definitions)
        if what in ("macro", "function"):
            if self.statements and declarations.is_defined(tuple(map(fold, path)), self._definitions):
                raise unsupported(f"The macro {path[-1]} is in force for the whole job.", "Give this one another name.")
            return declarations.macro(tuple(map(fold, path)), words, self._definitions)
        if len(path) > 1:
            raise unsupported(f"A script has no schema {path[-2]}.", f"Name it just {path[-1]}.")
        if any(fold(each.name) == fold(path[0]) for each in self.statements):
            raise UbikError("BIND_ERROR", f"The script has a {path[0]} already.", "Give this one another name.")
        columns, kind = words.enclosed(), Kind.VIEW if what == "view" else Kind.TABLE
        if not words.take("as"):
            raise unsupported(
                f"The {kind.value} {path[0]} has no query.", "Write CREATE TABLE ... AS SELECT, or AS VALUES."
            )
        query = self._query(f"FROM ({words.sql}\n) t({columns.sql})" if columns else words.in_place)
        self.statements.append(Statement(kind, path[0], f"the {kind.value} {path[0]} at line {line}", query))

    def _copy(self, words: Words, line: int) -> None:
        if inner := words.enclosed():
            sql = inner.in_place
        else:
            table, columns = ".".join(map(ident, words.path())), words.enclosed()
            sql = f"SELECT {columns.sql if columns else '*'} FROM {table}"
        if words.take("from"):
            raise unsupported(
                "COPY ... FROM cannot be part of a stream.", "Write the path in FROM, as in FROM 'a.csv'."
            )
        words.require("to")
        address, options = declarations.destination(words)
        self.statements.append(Statement(Kind.COPY, address, f"the copy at line {line}", self._query(sql), options))


def _refuse_circles(statements: tuple[Statement, ...]) -> None:
    """Refuse a statement that reads itself or a later one, which would else be taken for the source."""
    for number, statement in enumerate(statements):
        later = {fold(each.name): each for each in statements[number:] if each.kind in (Kind.VIEW, Kind.TABLE)}
        query = desugar.simplified(statement.query)
        own = {cte.alias for cte in query.find_all(exp.CTE)}
        for name in (table.name for table in query.find_all(exp.Table) if table.name in later.keys() - own):
            with within(statement.place):
                what = "itself" if later[name] is statement else f"{later[name].place}, which comes later"
                hint = "A statement reads streams, tables and earlier statements, so that there is no circle. Rename or move one."
                raise UbikError("BIND_ERROR", f"It reads {what}.", hint)
