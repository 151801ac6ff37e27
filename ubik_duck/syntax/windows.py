"""TUMBLE, HOP, CUMULATE and SESSION as a query writes them."""

from __future__ import annotations

from collections.abc import Sequence

import duckdb
from sqlglot import exp

from ..checkpoint.clock import DAY
from ..duck import datatypes
from ..duck.datatypes import Type
from ..duck.engine import run, scratch, value
from ..duck.quoting import commas
from ..errors import UbikError, unsupported
from ..operators.columns import TIME
from ..operators.windows import FAR, Ruler, Window, micros, usable
from . import tree
from .tree import Expr

SIGNATURES = {"tumble": ("size",), "hop": ("slide", "size"), "cumulate": ("step", "size"), "session": ("gap",)}
BOUNDS = {"window_start": "start", "window_end": "end"}
MAX_WINDOWS_PER_ROW = 100_000
_OF_WINDOW = "__ubik_window"


def is_call(node: Expr) -> bool:
    return tree.function_name(node) in SIGNATURES


def call(name: str, arguments: Sequence[Expr]) -> Expr:
    made = tree.scalar(f"{name}({commas(map(tree.hole, range(len(arguments))))})", *arguments)
    made.meta["function"] = name
    return made


def bound(name: str) -> Expr:
    """Return window_start or window_end, of the window that its SELECT groups by."""
    return tree.column(name, _OF_WINDOW)


def bound_of(node: Expr) -> str | None:
    """Return which bound of a window a node is: start or end. The call itself gives the start."""
    if isinstance(node, exp.Column) and node.table == _OF_WINDOW:
        return BOUNDS[node.name]
    return "start" if is_call(node) else None


def bound_for_row(window: Window, time: Expr, which: str, number: str = "") -> Expr:
    """Return the start or the end of a row's window. Unless that is a TUMBLE's, `number` is SQL for its number."""
    number = number or window.last(micros(tree.hole()))
    text = window.timestamp(window.start(number) if which == "start" else window.end(number))
    return tree.standing_for(f"{which} of {window.definition}", text, time.copy())


def as_event_time(timestamp: Expr) -> exp.Alias:
    """Return the item that selects an expression as TIME."""
    return tree.named(tree.scalar(usable(micros(tree.hole())), timestamp.copy()), TIME)


def misplaced(node: Expr) -> UbikError:
    name = tree.function_name(node).upper() or "TUMBLE"
    message = f"{name} must be a key of GROUP BY, and written the same wherever the SELECT repeats it."
    return UbikError("BIND_ERROR", message, f"To label rows with their window, write FROM {name}(table, ts, ...).")


def refuse_calls(*clauses: Expr | None) -> None:
    for node in tree.local(*clauses):
        if bound_of(node):
            raise misplaced(node)


def time_of(node: Expr) -> Expr:
    if not node.expressions:
        raise UbikError("BIND_ERROR", "A window takes a time and a length.", "Write TUMBLE(ts, INTERVAL 1 MINUTE).")
    time: Expr = node.expressions[0]
    return time


def read(node: Expr, time_type: Type, time_text: str) -> Window:
    name = tree.function_name(node)
    kind, lengths = name.upper(), SIGNATURES[name]
    given = [tree.sql(argument) for argument in node.expressions[1:]]
    usage = f"Write {kind}(ts, {', '.join(lengths)}) with constant intervals, as in INTERVAL 1 MINUTE."
    if not len(lengths) <= len(given) <= len(lengths) + 2:
        message = f"{kind} takes a time, {' and '.join(lengths)}, and at most an offset and a zone."
        raise UbikError("BIND_ERROR", message, usage)
    if time_type.id not in datatypes.TIMESTAMPS | {"date", "null"}:
        hint = "Convert it: CAST(ts AS TIMESTAMP) for text, epoch_ms(ts) or to_timestamp(ts) for numbers."
        raise UbikError("BIND_ERROR", f"{kind} needs a timestamp, and its first argument is {time_type}.", hint)
    extra = given[len(lengths) :]
    zone = _zone(given.pop(), usage) if len(extra) == 2 or (extra and not is_interval(extra[0])) else None
    measured = [_length(written, zone if name != "session" else None, usage) for written in given[: len(lengths)]]
    (unit, step), (size_unit, size) = measured[0], measured[-1]
    if unit != size_unit or (name == "session" and unit == "months"):
        message = f"{kind} cannot measure {' and '.join(lengths)} in units of differing length."
        raise unsupported(message, "Give every length in months, in days, or in hours and less.")
    if name == "cumulate" and size % step:
        raise UbikError("BIND_ERROR", "CUMULATE's size must be a whole number of steps.", usage)
    if size / step > MAX_WINDOWS_PER_ROW:
        message = f"This {kind} puts each row in {size // step:,} windows; the limit is {MAX_WINDOWS_PER_ROW:,}."
        raise UbikError("LIMIT_EXCEEDED", message, f"Use a longer {lengths[0]} or a shorter size.")
    months, offset = _offset(given[-1], name, unit, usage) if len(given) > len(lengths) else (0, 0)
    whole_days = offset % DAY == 0 and (unit != "micros" or step % DAY == size % DAY == 0)
    is_plain = time_type.id == "null" or (time_type.id == "date" and not whole_days)
    without_zone = "TIMESTAMP" if is_plain else str(time_type)
    bound_type = "TIMESTAMP WITH TIME ZONE" if zone else without_zone
    spelled = [value(scratch(), f"SELECT ({written})::VARCHAR") for written in given]
    text = f"{kind}({commas([time_text], spelled, [zone] if zone else [])})"
    return Window(kind, step, size, Ruler.of(unit, zone, months, offset), bound_type, text)


def is_interval(written: str) -> bool:
    try:
        return bool(value(scratch(), f"SELECT TRY_CAST({written} AS INTERVAL) IS NOT NULL"))
    except duckdb.Error:
        return False


def interval_parts(written: str, usage: str) -> tuple[int, int, int]:
    """Return an interval's months, days and microseconds."""
    months = "datepart('year', i) * 12 + datepart('month', i)"
    parts = f"{months}, datepart('day', i), epoch_us(i - to_months(({months})::INT) - to_days(datepart('day', i)::INT))"
    try:
        ((month_count, days, rest),) = run(scratch(), f"SELECT {parts} FROM (SELECT ({written})::INTERVAL AS i)")
    except duckdb.Error:
        raise UbikError("BIND_ERROR", f"A window's length must be a constant interval, not {written}.", usage) from None
    return month_count or 0, days or 0, rest or 0


def _length(written: str, zone: str | None, usage: str) -> tuple[str, int]:
    months, days, rest = interval_parts(written, usage)
    if months and (days or rest):
        raise UbikError("BIND_ERROR", "A window's length cannot mix months with days or less.", usage)
    unit, count = ("months", months) if months else ("micros", days * DAY + rest)
    if not 0 < count < (120_000 if months else FAR // 8):
        raise UbikError("BIND_ERROR", "A window's length must be positive, and under 9,000 years.", usage)
    return ("days", days) if zone and days and not rest else (unit, count)


def _offset(written: str, name: str, unit: str, usage: str) -> tuple[int, int]:
    """Return a window's offset, in months and microseconds."""
    months, days, rest = interval_parts(written, usage)
    if name == "session":
        raise UbikError("BIND_ERROR", "SESSION takes no offset: its rows decide where it starts.", usage)
    if months and unit != "months":
        raise UbikError("BIND_ERROR", "Only a window of months takes an offset in months.", usage)
    if abs(months) > 120_000 or abs(days * DAY + rest) > FAR // 8:
        raise UbikError("BIND_ERROR", "A window's offset must be under 9,000 years.", usage)
    return months, days * DAY + rest


def _zone(written: str, usage: str) -> str:
    try:
        return str(run(scratch(), f"SELECT {written}, timezone({written}, TIMESTAMP '2000-01-01')::VARCHAR")[0][0])
    except duckdb.Error:
        message = (
            f"The last argument of a window is an offset, or a time zone such as 'Europe/Paris'; {written} is neither."
        )
        raise UbikError("BIND_ERROR", message, usage) from None
