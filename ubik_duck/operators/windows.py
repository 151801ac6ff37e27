"""Windows as SQL over microseconds since 1970, UTC.

Windows are numbered in the order that they end. A row lies in windows first(t) to last(t), and a
watermark has closed those before first(watermark).

A method that ends in `_of` is its namesake for one number. Each commit needs those, so only calendars ask DuckDB.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from ..checkpoint.clock import DAY
from ..duck.engine import scratch, value
from ..duck.quoting import literal

FAR = 2**61  # some 73,000 years: times beyond it count as none, so that no sum here overflows
_MONDAY = 946_857_600_000_000  # 2000-01-03, where time_bucket starts counting


def micros(timestamp: str) -> str:
    return f"epoch_us({timestamp})"


def usable(time: str) -> str:
    return f"CASE WHEN abs({time}) < {FAR} THEN {time} END"


def placed(timestamp: str, null: int | None = None) -> str:
    """Return SQL for a timestamp's place in the order of time. An infinite one is at -FAR or FAR, and NULL at `null`."""
    far = f"CASE WHEN {timestamp} > TIMESTAMP '1970-01-01' THEN {FAR} WHEN {timestamp} IS NOT NULL THEN {-FAR} END"
    return f"coalesce({usable(micros(timestamp))}, {far}, {literal(null)})"


def at(function: Callable[[str], str], number: int) -> int:
    """Evaluate one of a window's functions for one time or window. It costs a statement."""
    return int(value(scratch(), f"SELECT {function(f'({number})::BIGINT')}"))


def _floor(dividend: str, divisor: int) -> str:
    """Return SQL for a division that rounds down, where DuckDB's // rounds toward zero."""
    shift = 2 * FAR // divisor
    return f"(({dividend} + {shift * divisor}) // {divisor} - {shift})"


@dataclass(frozen=True)
class Ruler:
    """Counts time in ticks: microseconds, or a zone's days or months."""

    unit: str
    zone: str | None
    origin: int  # for microseconds, the time of tick 0; else how long after midnight a tick begins
    months: int = 0  # how many after January 2000 tick 0 is

    @staticmethod
    def of(unit: str, zone: str | None, months: int, offset: int) -> Ruler:
        if unit != "micros":
            return Ruler(unit, zone, offset, months)
        return Ruler(unit, zone, offset + (Ruler("days", zone, 0).time_of(0) if zone else _MONDAY))

    def tick(self, time: str) -> str:
        if self.unit == "micros":
            return f"({time} - {literal(self.origin)})"
        local = self._local(time) + (f" - to_microseconds({self.origin})" if self.origin else "")
        tick = f"(({local})::DATE - DATE '2000-01-03')"
        if self.unit == "months":
            tick = f"((year({local}) - 2000) * 12 + month({local}) - {literal(1 + self.months)})"
        if not (self.zone and self.origin):
            return tick
        # A tick may begin in an hour that the clocks skip or repeat, and then the wall clock can be one off.
        return f"({tick} - ({time} < {self.time(tick)})::INT + ({time} >= {self.time(f'{tick} + 1')})::INT)"

    def time(self, tick: str) -> str:
        if self.unit == "micros":
            return f"({tick} + {literal(self.origin)})"
        epoch = "2000-01-01" if self.unit == "months" else "2000-01-03"
        local = f"(TIMESTAMP '{epoch}' + to_{self.unit}(({tick} + {literal(self.months)})::INTEGER) + to_microseconds({self.origin}))"
        if not self.zone:
            return micros(local)
        # Of a time that comes twice DuckDB takes the later. The earlier has the offset of the day before.
        later = micros(f"timezone({literal(self.zone)}, {local})")
        earlier = f"({micros(f'timezone({literal(self.zone)}, {local} - INTERVAL 1 DAY)')} + {DAY})"
        return f"CASE WHEN {self._local(earlier)} = {local} THEN {earlier} ELSE {later} END"

    def tick_of(self, time: int) -> int:
        return time - self.origin if self.unit == "micros" else at(self.tick, time)

    def time_of(self, tick: int) -> int:
        return tick + self.origin if self.unit == "micros" else at(self.time, tick)

    def _local(self, time: str) -> str:
        return f"timezone({literal(self.zone)}, make_timestamptz({time}))" if self.zone else f"make_timestamp({time})"


@dataclass(frozen=True)
class Window:
    kind: str  # TUMBLE, HOP, CUMULATE or SESSION
    step: int
    size: int
    ruler: Ruler
    bound_type: str
    text: str = field(compare=False)

    @property
    def is_session(self) -> bool:
        return self.kind == "SESSION"

    @property
    def definition(self) -> str:
        """All that decides which rows share a window, as text. It is part of the stored format."""
        ruler = self.ruler
        return f"{self.kind} {self.step} {self.size} {ruler.unit} {ruler.zone} {ruler.origin} {ruler.months}"

    @property
    def overlap(self) -> int:
        """The most windows that a row is in."""
        return -(-self.size // self.step)

    @property
    def identified_by(self) -> set[str]:
        """The bounds that results share only if they close together."""
        return {"end"} if self.kind in ("CUMULATE", "SESSION") else {"start", "end"}

    def first(self, time: str) -> str:
        """Return SQL for a time's first window. For SESSION, that is a pane in which a key's rows share a session."""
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

    def first_of(self, time: int) -> int:
        return (self.ruler.tick_of(time) + (self.step - self.size if self.kind == "HOP" else 0)) // self.step

    def start_of(self, number: int) -> int:
        if self.kind == "CUMULATE":
            return self.ruler.time_of(number // (self.size // self.step) * self.size)
        return self.ruler.time_of(number * self.step)

    def end_of(self, number: int) -> int:
        return self.ruler.time_of(number * self.step + (self.step if self.kind == "CUMULATE" else self.size))

    def closing(self, time: int) -> int:
        """Return the watermark that closes every window which starts before a time."""
        return self.end_of(at(self.last, time - 1))

    def timestamp(self, time: str) -> str:
        if self.bound_type == "TIMESTAMP WITH TIME ZONE":
            return f"make_timestamptz({time})"
        return f"make_timestamp({time})::{self.bound_type}"
