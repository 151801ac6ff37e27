"""Bases that keep each distinct value, and compute their result from the counts themselves."""

from __future__ import annotations

import functools
from decimal import Decimal
from typing import Any

from ..duck import datatypes
from ..duck.datatypes import Type
from ..duck.quoting import commas, literal
from ..errors import UbikError
from .bases import Call, Counted, Mode, positive_count
from .interface import Feed, Part, Scope, row_count


class Exact(Counted):
    """Keeps each distinct row of arguments with its count, and finishes from the merged counts."""

    def parts(self, feed: Feed) -> list[Part]:
        feed = feed.without_nulls()
        for arg in feed.args:
            feed = feed.keyed(arg)
        return [row_count(feed)]


class UniqExact(Exact):
    @functools.cached_property
    def result_type(self) -> Type:
        return datatypes.parse("BIGINT")

    def finish(self, scope: Scope, states: list[str]) -> str:
        return scope.folded("count(*)", states[0], "coalesce(t0.__v, 0)")


class Entropy(Exact):
    def finish(self, scope: Scope, states: list[str]) -> str:
        shares = f"(SELECT *, __c0 / sum(__c0) OVER (PARTITION BY {scope.listed}) AS __share FROM {states[0]})"
        return scope.folded("sum(__share * log2(1 / __share))", shares, "coalesce(t0.__v, 0)")


class UniqArray(Exact):
    """ClickHouse's groupUniqArray: the distinct values in order. With a parameter, the least so many."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._cut = f"[:{positive_count(self.name, *self.parameters)}]" if self.parameters else ""
        self.result_type = datatypes.parse(f"{self.types[0]}[]")

    def finish(self, scope: Scope, states: list[str]) -> str:
        return scope.folded(f"list({scope.next_key} ORDER BY {scope.next_key}){self._cut}", states[0])


class TopK(Mode):
    """The k most frequent values.

    It counts exactly, since no bounded summary gives the same answer however the rows are split.
    """

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._k = positive_count(self.name, *self.parameters or [10])
        self.result_type = datatypes.parse(f"{self.types[0]}[]")

    def finish(self, scope: Scope, states: list[str]) -> str:
        return scope.folded(f"list({scope.next_key} ORDER BY __c0 DESC, __c1)[:{self._k}]", states[0])


def _levels(name: str, given: tuple[Any, ...]) -> list[Any]:
    levels = list(given[0]) if len(given) == 1 and isinstance(given[0], list) else list(given)
    if not all(isinstance(level, int | float | Decimal) and 0 <= level <= 1 for level in levels):
        message = f"The levels of {name} must be between 0 and 1, not {commas(map(str, levels))}."
        raise UbikError("ARGUMENT_OUT_OF_BOUND", message, "Write 0.99 for the 99th percentile.")
    return levels


class Quantiles(Counted):
    """DuckDB's `quantile`, with its levels as parameters of their own."""

    function = "quantile"

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.parameters = (_levels(self.name, call.parameters),)


class QuantileExact(Exact):
    """The value at index floor(level * count), counted from 0. DuckDB's `quantile` may take the one before."""

    is_list = False

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._levels = _levels(self.name, call.parameters or (0.5,))
        self.is_list |= bool(call.parameters) and isinstance(call.parameters[0], list)
        self.result_type = datatypes.parse(f"{self.types[0]}[]") if self.is_list else self.types[0]

    def finish(self, scope: Scope, states: list[str]) -> str:
        value, group = scope.next_key, f"PARTITION BY {scope.listed}"
        ranked = f"(SELECT *, sum(__c0) OVER ({group} ORDER BY {value}) AS __upto, sum(__c0) OVER ({group}) AS __n FROM {states[0]})"
        picks = [
            f"min({value}) FILTER (WHERE __upto > least(floor({literal(float(level))} * __n), __n - 1))"
            for level in self._levels
        ]
        return scope.folded(f"[{commas(picks)}]" if self.is_list else picks[0], ranked)
