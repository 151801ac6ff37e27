"""How far a group's rows get through a series of conditions: ClickHouse's retention and windowFunnel."""

from __future__ import annotations

import duckdb

from ..duck import datatypes
from ..duck.datatypes import Type
from ..duck.engine import scratch, value
from ..duck.quoting import commas, literal
from ..errors import UbikError, unsupported
from .bases import Base, Call
from .interface import Column, Feed, Part, Scope


def _require_conditions(name: str, types: tuple[Type, ...]) -> None:
    if other := next((kind for kind in types if kind.id != "boolean"), None):
        raise UbikError(
            "ILLEGAL_TYPE_OF_ARGUMENT", f"{name} takes BOOLEAN conditions, not {other}.", "Write x <> 0 for a number."
        )


def _met(feed: Feed, conditions: list[str]) -> tuple[Column, ...]:
    return tuple(Column(feed.call("bool_or", each), f"bool_or({{{i}}})") for i, each in enumerate(conditions))


class Retention(Base):
    keeps = "whether each condition has been met"

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        _require_conditions(self.name, self.types)
        self.result_type = datatypes.parse("BOOLEAN[]")

    def parts(self, feed: Feed) -> list[Part]:
        feed = feed.without_nulls()
        return [Part(feed, _met(feed, list(feed.args)))]

    def value(self, columns: list[list[str]]) -> str:
        first = columns[0][0]
        return f"CASE WHEN {first} IS NOT NULL THEN [{commas(f'{first} AND {each}' for each in columns[0])}] END"


class WindowFunnel(Base):
    bounded = False
    keeps = "the conditions met at each distinct time"

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        time, (window, *modes) = self.types[0], self.parameters
        _require_conditions(self.name, self.types[1:])
        if time.id not in datatypes.TIMESTAMPS | datatypes.INTEGERS | {"date"}:
            message = f"windowFunnel takes a timestamp, a date or an integer first, not {time}."
            raise UbikError("ILLEGAL_TYPE_OF_ARGUMENT", message, "Write windowFunnel(3600)(ts, condition, ...).")
        if modes not in ([], ["strict_increase"]):
            raise unsupported(f"windowFunnel has no mode {modes[0]!r} here.", "Its one mode is 'strict_increase'.")
        self._is_strict, self._window = bool(modes), self._in_ticks(window)
        self.result_type = datatypes.parse("UTINYINT")

    def _in_ticks(self, window: object) -> int:
        """Return the window's length in the time column's ticks.

        A number counts seconds for a timestamp, and days for a date. Text is an interval.
        """
        kind = self.types[0].id
        is_time = kind not in datatypes.INTEGERS
        unit = 1
        if is_time:
            unit = 86_400_000_000 if kind == "date" else 1_000_000
        if is_time and isinstance(window, str):
            length = f"epoch({literal(window)}::INTERVAL) * 1e6"
        else:
            length = f"{literal(window)} * {unit}::BIGINT"
        try:
            ticks = value(scratch(), f"SELECT ({length})::BIGINT")
        except duckdb.Error:
            ticks = None
        if ticks is None or ticks < 0:
            message = f"The window of windowFunnel must be a number or an interval, zero or more, and is {window}."
            raise UbikError("ARGUMENT_OUT_OF_BOUND", message, "Write windowFunnel(3600)(ts, condition, ...).")
        return int(ticks)

    def parts(self, feed: Feed) -> list[Part]:
        time, *conditions = feed.args
        # Rows that meet no condition share one key, which records that the group had rows.
        feed = feed.without_nulls().keyed(f"CASE WHEN {' OR '.join(conditions)} THEN {time} END")
        return [Part(feed, _met(feed, conditions))]

    def finish(self, scope: Scope, states: list[str]) -> str:
        """Follow the conditions step by step. __sN is when the latest chain began that this time takes to step N."""
        steps, time = range(len(self.types) - 1), scope.next_key
        ticks = f"{time}::HUGEINT" if self.types[0].id in datatypes.INTEGERS else f"epoch_us({time})"
        rows = f"SELECT *, {ticks} AS __t, CASE WHEN __c0 THEN __t END AS __s0 FROM {states[0]}"
        so_far = f"OVER (PARTITION BY {scope.listed} ORDER BY __t)"
        for step in steps[1:]:
            began = f"max(__s{step - 1}) {so_far}"
            is_later = f" AND __s{step - 1} IS NULL" if self._is_strict else ""
            advances = f"__c{step} AND __t - {began} <= {self._window}{is_later}"
            rows = f"SELECT *, CASE WHEN {advances} THEN {began} END AS __s{step} FROM ({rows})"
        reached = " + ".join(f"(count(__s{step}) > 0)::INT" for step in steps)
        return scope.folded(self.cast(reached), f"({rows})")
