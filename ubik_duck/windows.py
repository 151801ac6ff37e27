"""Windows as SQL over microseconds since 1970, UTC.

Windows are numbered in the order that they end. A row lies in windows first(t) to last(t), and a
watermark has closed those before first(watermark).
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import duckdb

from . import syntax
from .duck import datatypes
from .duck.datatypes import Type
from .duck.engine import run, scratch, value
from .duck.quoting import literal
from .errors import UbikError, unsupported
from .syntax import Node

SIGNATURES = {"tumble": ("size",), "hop": ("slide", "size"), "cumulate": ("step", "size"), "session": ("gap",)}
MAX_WINDOWS_PER_ROW = 100_000
_DAY = 86_400_000_000
_MONDAY = 946_857_600_000_000  # 2000-01-03, where time_bucket starts counting
FAR = 2**61  # some 73,000 years: times beyond it count as none, so that no sum here overflows


def micros(timestamp: str) -> str:
    return f"epoch_us({timestamp})"


def usable(time: str) -> str:
    return f"CASE WHEN abs({time}) < {FAR} THEN {time} END"


def _floor(dividend: str, divisor: int) -> str:
    """DuckDB's // rounds toward zero, so the dividend is first made positive."""
    shift = 2 * FAR // divisor
    return f"(({dividend} + {shift * divisor}) // {divisor} - {shift})"


@dataclass(frozen=True)
class _Ruler:
    """Counts time in microseconds, or in a zone's days or months."""

    unit: str
    zone: str | None
    origin: int = _MONDAY

    def tick(self, time: str) -> str:
        local = f"timezone({literal(self.zone)}, make_timestamptz({time}))" if self.zone else f"make_timestamp({time})"
        if self.unit == "months":
            return f"((year({local}) - 2000) * 12 + month({local}) - 1)"
        return f"({local}::DATE - DATE '2000-01-03')" if self.unit == "days" else f"({time} - {self.origin})"

    def time(self, tick: str) -> str:
        if self.unit == "micros":
            return f"({tick} + {self.origin})"
        origin = "2000-01-01" if self.unit == "months" else "2000-01-03"
        local = f"TIMESTAMP '{origin}' + to_{self.unit}(({tick})::INTEGER)"
        return micros(f"timezone({literal(self.zone)}, {local})" if self.zone else local)


@dataclass(frozen=True)
class Window:
    kind: str  # TUMBLE, HOP, CUMULATE or SESSION
    text: str  # as the user wrote it
    step: int
    size: int
    ruler: _Ruler
    bound_type: str

    @property
    def is_session(self) -> bool:
        return self.kind == "SESSION"

    @property
    def identified_by(self) -> set[str]:
        """The bounds that results share only if they close together."""
        return {"end"} if self.kind in ("CUMULATE", "SESSION") else {"start", "end"}

    def first(self, time: str) -> str:
        """For SESSION, a stretch of time so short that a key's rows in it share a session."""
        if self.kind == "HOP":
            return _floor(f"{self.ruler.tick(time)} + {literal(self.step - self.size)}", self.step)
        return _floor(self.ruler.tick(time), self.step)

    def last(self, time: str) -> str:
        if self.kind == "CUMULATE":
            return f"(({_floor(self.ruler.tick(time), self.size)} + 1) * {self.size // self.step} - 1)"
        return _floor(self.ruler.tick(time), self.step)

    def start(self, number: str) -> str:
        if self.kind == "CUMULATE":
            return self.ruler.time(f"{_floor(number, self.size // self.step)} * {self.size}")
        return self.ruler.time(f"{number} * {self.step}")

    def end(self, number: str) -> str:
        return self.ruler.time(f"{number} * {self.step} + {self.step if self.kind == 'CUMULATE' else self.size}")

    def timestamp(self, time: str) -> str:
        if self.bound_type == "TIMESTAMP WITH TIME ZONE":
            return f"make_timestamptz({time})"
        return f"make_timestamp({time})::{self.bound_type}"


def _at(function: Callable[[str], str], number: int) -> int:
    return int(value(scratch(), f"SELECT {function(f'({number})::BIGINT')}"))


def first_held(windows: Sequence[Window], watermark: int) -> int:
    """The first of the finest windows that is open, or starts in a coarser one that still lacks a part."""
    number = _at(windows[0].first, watermark)
    for finer, coarser in itertools.pairwise(windows):
        number = _at(coarser.last, _at(finer.start, number))
    for finer, coarser in reversed(list(itertools.pairwise(windows))):
        number = _at(finer.last, _at(coarser.start, number) - 1) + 1
    return number


def closing_time(windows: Sequence[Window], number: int) -> int:
    """The watermark that releases one of the finest windows, along with the coarser ones that it starts in."""
    for finer, coarser in itertools.pairwise(windows):
        number = _at(coarser.last, _at(finer.start, number))
    for finer, coarser in reversed(list(itertools.pairwise(windows))):
        number = _at(finer.last, _at(coarser.end, number) - 1)
    return _at(windows[0].end, number)


def is_call(node: Node) -> bool:
    return syntax.function_name(node) in SIGNATURES


def from_call(call: Node, time_type: Type) -> Window:
    name = syntax.function_name(call)
    kind, lengths = name.upper(), SIGNATURES[name]
    _, *given = syntax.arguments(call)
    usage = f"Write {kind}(ts, {', '.join(lengths)}) with constant intervals, as in INTERVAL 1 MINUTE."
    if len(given) not in (len(lengths), len(lengths) + 1):
        raise UbikError("BIND_ERROR", f"{kind} takes a time, {' and '.join(lengths)}, and at most a zone.", usage)
    if time_type.id not in datatypes.TIMESTAMPS | {"date", "null"}:
        hint = "Convert it: CAST(ts AS TIMESTAMP) for text, epoch_ms(ts) or to_timestamp(ts) for numbers."
        raise UbikError("BIND_ERROR", f"{kind} needs a timestamp, and its first argument is {time_type}.", hint)
    zone = _zone(given.pop(), usage) if len(given) > len(lengths) else None
    measured = [_length(node, zone if name != "session" else None, usage) for node in given]
    (unit, step), (size_unit, size) = measured[0], measured[-1]
    if unit != size_unit or (name == "session" and unit == "months"):
        message = f"{kind} cannot measure {' and '.join(lengths)} in units of differing length."
        raise unsupported(message, "Give every length in months, in days, or in hours and less.")
    if name == "cumulate" and size % step:
        raise UbikError("BIND_ERROR", "CUMULATE's size must be a whole number of steps.", usage)
    if size / step > MAX_WINDOWS_PER_ROW:
        message = f"This {kind} puts each row in {size // step:,} windows; the limit is {MAX_WINDOWS_PER_ROW:,}."
        raise UbikError("LIMIT_EXCEEDED", message, f"Use a longer {lengths[0]} or a shorter size.")
    origin = _MONDAY
    if zone:
        origin = value(scratch(), "SELECT " + _Ruler("days", zone).time("0"))
    whole_days = unit != "micros" or step % _DAY == size % _DAY == 0
    plain = time_type.id == "null" or (time_type.id == "date" and not whole_days)
    bound_type = "TIMESTAMP WITH TIME ZONE" if zone else "TIMESTAMP" if plain else str(time_type)
    spelled = [*(value(scratch(), f"SELECT ({syntax.expression_sql(n)})::VARCHAR") for n in given), zone]
    text = f"{kind}({', '.join(filter(None, [syntax.expression_sql(syntax.arguments(call)[0]), *spelled]))})"
    return Window(kind, text, step, size, _Ruler(unit, zone, origin), bound_type)


def _length(node: Node, zone: str | None, usage: str) -> tuple[str, int]:
    written = syntax.expression_sql(node)
    months = "datepart('year', i) * 12 + datepart('month', i)"
    parts = f"{months}, datepart('day', i), epoch_us(i - to_months(({months})::INT) - to_days(datepart('day', i)::INT))"
    try:
        ((month_count, days, rest),) = run(scratch(), f"SELECT {parts} FROM (SELECT ({written})::INTERVAL AS i)")
    except duckdb.Error:
        raise UbikError("BIND_ERROR", f"A window's length must be a constant interval, not {written}.", usage) from None
    if month_count and (days or rest):
        raise UbikError("BIND_ERROR", "A window's length cannot mix months with days or less.", usage)
    unit, count = ("months", month_count) if month_count else ("micros", (days or 0) * _DAY + (rest or 0))
    if not 0 < count < (120_000 if month_count else FAR // 8):
        raise UbikError("BIND_ERROR", "A window's length must be positive, and under 9,000 years.", usage)
    return ("days", days) if zone and days and not rest else (unit, count)


def _zone(node: Node, usage: str) -> str:
    written = syntax.expression_sql(node)
    try:
        return str(run(scratch(), f"SELECT {written}, timezone({written}, TIMESTAMP '2000-01-01')::VARCHAR")[0][0])
    except duckdb.Error:
        message = f"The last argument of a window names a time zone such as 'Europe/Paris', and {written} is none."
        raise UbikError("BIND_ERROR", message, usage) from None
