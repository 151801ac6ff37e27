"""The common base aggregates as states that merge: DuckDB's own, and those written in Python."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..duck import datatypes
from ..duck.datatypes import Type
from ..duck.quoting import commas, literal, struct
from ..errors import UbikError
from .interface import Aggregate, Column, Feed, Part, Recipe, Scope, counted, earliest, kept_rows, order_by, row_count
from .python import Functions

Order = tuple[tuple[Type, str], ...]  # a type and a direction for each sort key


@dataclass(frozen=True)
class Definition:
    """An entry of the registry: a base aggregate's name, what it takes, and how it is built."""

    name: str
    build: Callable[[Call], Base]
    arguments: tuple[int, ...] = (1,)  # how many it may take
    parameters: tuple[int, ...] = (0,)  # constants, none of which changes the state
    aliases: tuple[str, ...] = ()
    duckdb_equal: bool = True  # DuckDB's function of this name gives the same answer
    refusal: str = ""  # why it is not durable
    null_type: str = "INTEGER"  # a state needs a type, even for an argument that has only ever been NULL
    version: int | None = None
    options: dict[str, Any] = field(default_factory=dict)  # attributes of what it builds

    @property
    def uses_order(self) -> bool:
        return bool(getattr(self.build, "uses_order", "direction" in self.options))

    @property
    def order_dependent(self) -> bool:
        return bool(self.options.get("order_dependent", getattr(self.build, "order_dependent", self.uses_order)))


@dataclass(frozen=True)
class Call:
    """A definition with the types and parameters of one call."""

    definition: Definition
    types: tuple[Type, ...]
    parameters: tuple[Any, ...]


def positive_count(name: str, given: Any) -> int:
    if type(given) is not int or given < 1:
        message = f"The parameter of {name} must be a whole number, 1 or more, not {given}."
        raise UbikError("ARGUMENT_OUT_OF_BOUND", message, f"Write {name}(10)(x).")
    return given


class Base(Aggregate):
    """An aggregate with no suffix."""

    function = ""  # DuckDB's that does the work or gives the type, if that has another name

    def __init__(self, call: Call) -> None:
        self.definition = call.definition
        self.name = call.definition.name
        self.types = call.types
        self.parameters = call.parameters
        self.recipe = Recipe(self.name, (), call.parameters, tuple(map(str, call.types)), call.definition.version)
        vars(self).update(call.definition.options)

    def duckdb_call(self, args: Sequence[str], order: str = "") -> str:
        return f"{self.function or self.name}({commas(args, map(literal, self.parameters))}{order_by(order)})"

    @functools.cached_property
    def result_type(self) -> Type:
        return datatypes.type_of(self.duckdb_call([datatypes.null(kind) for kind in self.types]))

    def cast(self, sql: str) -> str:
        return f"CAST({sql} AS {self.result_type})"


class SelfMerging(Base):
    """An aggregate whose result is its state, such as sum. `merger` combines results."""

    merger = ""
    value_is_state = True
    keeps = "the value so far"

    def parts(self, feed: Feed) -> list[Part]:
        update = feed.call(self.name, *feed.args, *map(literal, self.parameters))
        alone = feed.alone(feed.args[0]) if self.name in ("sum", "min", "max") else ""
        merge = f"{self.merger or self.name}({{0}})"
        return [Part(feed, (Column(update, merge, alone=alone, is_sum=self.name == "sum"),))]

    def value(self, columns: list[list[str]]) -> str:
        return columns[0][0]


class Count(Base):
    keeps = "a count"

    def parts(self, feed: Feed) -> list[Part]:
        return [Part(feed, (counted(feed, 0, *feed.args),))]

    def value(self, columns: list[list[str]]) -> str:
        return f"coalesce({columns[0][0]}, 0)"


class Mean(Base):
    keeps = "a sum and a count"

    def parts(self, feed: Feed) -> list[Part]:
        total = Column(feed.call("sum", *feed.args), "sum({0})", alone=feed.alone(*feed.args), is_sum=True)
        return [Part(feed, (total, counted(feed, 1, *feed.args)))]

    def value(self, columns: list[list[str]]) -> str:
        total, count = columns[0]
        return self.cast(f"{total}::DOUBLE / {count}")


class Counted(Base):
    """Keeps each distinct value with its count, and hands them all to DuckDB's function at the end."""

    bounded = False
    keeps = "each distinct value and its count"

    def parts(self, feed: Feed) -> list[Part]:
        return [replace(row_count(feed.without_nulls().keyed(feed.args[0])), finishes_unmerged=True)]

    def finish(self, scope: Scope, states: list[str]) -> str:
        values = f"{scope.listed}, {scope.next_key}"
        # Most values occur once, and those are spared the unnest.
        repeats = f"SELECT {values}, unnest(range(1, __c0)) FROM {states[0]} WHERE __c0 > 1"
        rows = f"(SELECT {values} FROM {states[0]} UNION ALL SELECT {values} FROM ({repeats}))"
        return scope.folded(self.duckdb_call([scope.next_key]), rows)


class Histogram(Counted):
    def duckdb_call(self, args: Sequence[str], order: str = "") -> str:
        cast = f"::{self.types[0]}[]" if self.types[0].id in datatypes.TIMES else ""
        return f"{self.name}({commas(args, (literal(bins) + cast for bins in self.parameters))})"


class Mode(Counted):
    uses_order = True

    def parts(self, feed: Feed) -> list[Part]:
        (counts,) = super().parts(feed)
        return [Part(counts.feed, (*counts.columns, earliest(counts.feed, 1)))]

    def finish(self, scope: Scope, states: list[str]) -> str:
        return scope.folded(f"first({scope.next_key} ORDER BY __c0 DESC, __c1)", states[0])


class Collected(Base):
    """Keeps the rows, and hands them to DuckDB's function in arrival order at the end."""

    order_dependent = uses_order = True
    bounded = False
    keeps = "every row"

    def parts(self, feed: Feed) -> list[Part]:
        return [kept_rows(feed.without_nulls() if self.skips_nulls else feed)]

    def finish(self, scope: Scope, states: list[str]) -> str:
        return scope.folded(self.duckdb_call(self.layout[0].names[1:], "__c0"), states[0])


class FirstValues(Collected):
    """ClickHouse's groupArray: a list of the values, or with a parameter of the first so many."""

    function = "list"

    def duckdb_call(self, args: Sequence[str], order: str = "") -> str:
        cut = f"[:{positive_count(self.name, *self.parameters)}]" if self.parameters else ""
        return f"list({commas(args)}{order_by(order)}){cut}"


class Best(Collected):
    """The n best values, for arg_min(x, key, n) and arg_max(x, key, n)."""

    direction = ""

    def finish(self, scope: Scope, states: list[str]) -> str:
        best = f"list(__c1 ORDER BY __c2 {self.direction}, __c0)[:{literal(self.parameters[0])}]"
        return scope.folded(best, states[0])


class Pick(Base):
    """Keeps the one row that sorts first: by its other arguments, then by arrival."""

    order_dependent = uses_order = True
    keeps = "one value and its position"
    direction = ""  # of arg_min's and arg_max's key
    takes_null_keys = False
    from_end = False
    _order: tuple[str, ...] = ()

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.value_is_state = not self.direction

    def ordered_by(self, order: Order) -> Pick:
        """Return the aggregate with the call's ORDER BY, whose state is still one row."""
        ordered = Pick(Call(self.definition, self.types, self.parameters))
        ordered.result_type = self.result_type
        ordered.types += tuple(kind for kind, _ in order)
        ordered._order = tuple(_reversed(way) if self.from_end else way for _, way in order)
        ordered.order_dependent = False
        return ordered

    def parts(self, feed: Feed) -> list[Part]:
        value, *keys = feed.args
        required = [value] if self.skips_nulls else []
        if self.direction and not self.takes_null_keys:
            required.append(keys[0])
        feed = feed.where(*(f"{arg} IS NOT NULL" for arg in required))
        updates = self._choose(feed, [value, *keys])
        stored = Feed((), "{0}", conditions=("{0} IS NOT NULL",))
        merges = self._choose(stored, [f"{{{i + 1}}}" for i in range(len(feed.args))])
        position, *others = map(Column, updates, merges)
        return [Part(feed, (replace(position, is_position=True), *others))]

    def _choose(self, rows: Feed, values: list[str]) -> list[str]:
        end = "max" if self.from_end else "min"
        if len(values) == 1:
            return [rows.call(end, rows.position), rows.call(f"arg_{end}_null", values[0], rows.position)]
        ways = filter(None, [self.direction, *self._order, "DESC" if self.from_end else "ASC"])
        order = commas(map("{} {}".format, [*values[1:], rows.position], ways))
        chosen = rows.call("first", f"row({commas([rows.position], values)})", order=order)
        return [f"struct_extract_at({chosen}, {i + 1})" for i in range(len(values) + 1)]

    def value(self, columns: list[list[str]]) -> str:
        return columns[0][1]


class InPython(Base):
    """An aggregate whose state is made, merged and finished by Python functions."""

    functions: Functions
    keeps = "its declared state"

    @functools.cached_property
    def result_type(self) -> Type:
        return datatypes.parse(self.functions.result_type)

    def encode(self, arg: str) -> str:
        return arg

    def _reaching(self, feed: Feed) -> Feed:
        return feed.without_nulls() if self.skips_nulls else feed

    def _or_empty(self, state: str, result: str) -> str:
        return self.cast(f"CASE WHEN {state} IS NULL THEN {literal(self.functions.empty)} ELSE {result} END")

    def parts(self, feed: Feed) -> list[Part]:
        feed = self._reaching(feed)
        rows = feed.call("list", struct((f"a{i}", self.encode(arg)) for i, arg in enumerate(feed.args)))
        merge = f"{self.functions.sql_name('merge')}(list({{0}}) FILTER (WHERE {{0}} IS NOT NULL))"
        return [Part(feed, (Column(f"{self.functions.sql_name('update')}({rows})", merge),))]

    def value(self, columns: list[list[str]]) -> str | None:
        state = columns[0][0]
        return self._or_empty(state, f"{self.functions.sql_name('finish')}({state})")


class InPythonOverRows(InPython):
    """An aggregate in Python that keeps its rows.

    Partial states of interleaved partitions or panes have no order to merge in.
    """

    uses_order = True
    bounded = False
    keeps = "every row"

    def parts(self, feed: Feed) -> list[Part]:
        return [kept_rows(self._reaching(feed))]

    def value(self, columns: list[list[str]]) -> None:
        return None

    def finish(self, scope: Scope, states: list[str]) -> str:
        row = struct((name, name) for name in self.layout[0].names[1:])
        result = self._or_empty("t0.__v", f"{self.functions.sql_name('apply')}(t0.__v)")
        return scope.folded(f"list({row} ORDER BY __c0)", states[0], result)


def _reversed(direction: str) -> str:
    opposite = {"ASC": "DESC", "DESC": "ASC", "FIRST": "LAST", "LAST": "FIRST"}
    return " ".join(opposite.get(word, word) for word in direction.split())


def average(call: Call) -> Base:
    """Return avg for the call's type. DuckDB cannot sum times, and rounds their mean in its own way."""
    is_number = call.types[0].id in datatypes.NUMBERS
    return Mean(call) if is_number else Counted(call)


def extreme(call: Call) -> Base:
    return Counted(call) if call.parameters else SelfMerging(call)


def arg_extreme(call: Call) -> Base:
    return Best(call) if call.parameters else Pick(call)
