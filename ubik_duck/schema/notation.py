"""How times and numbers are written: the formats in the `csv` option, and the unit of an epoch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import duckdb
import pyarrow as pa

from ..duck.engine import registered, run, scratch, strings
from ..duck.quoting import literal
from ..errors import UbikError, describe

_CELLS = "__ubik_cells"
FIRST_SECOND, END_SECOND = -62_135_596_800, 253_402_300_800  # of the years 1 to 9999
_DIGITS = (0, 3, 6, 9)  # seconds, milliseconds, microseconds and nanoseconds
_YEAR = 31_557_600
_USUAL = range(19 * _YEAR, 133 * _YEAR)  # 1989 to 2102


@dataclass(frozen=True)
class Notation:
    """The formats of dates, times and decimals that the user has given."""

    dateformat: str = ""
    timestampformat: str = ""
    decimal_separator: str = ""

    @staticmethod
    def of(settings: Mapping[str, Any]) -> Notation:
        formats = {name: settings[name] for name in ("dateformat", "timestampformat") if name in settings}
        for name, written in formats.items():
            try:
                run(scratch(), f"SELECT try_strptime('', {literal(written)})")
            except duckdb.Error as error:
                message = f"csv: {name} is not a format that strptime takes. {describe(error)}"
                raise UbikError("USAGE", message, "Write it as in '%d/%m/%Y %H:%M:%S'.") from None
        return Notation(**formats, decimal_separator=settings.get("decimal_separator", ""))

    @property
    def formats(self) -> list[str]:
        return [written for written in (self.dateformat, self.timestampformat) if written]

    def type_of(self, written: str) -> str:
        """Return the type of the times in one of the formats."""
        if "%z" in written.lower():
            return "TIMESTAMP WITH TIME ZONE"
        return "TIMESTAMP" if written == self.timestampformat else "DATE"

    def count(self, cells: list[str]) -> Counter[str]:
        """Return how many cells each format reads, with '' for those that none does."""
        cases = " ".join(
            f"WHEN isfinite(try_strptime(cell, {each})) THEN {each}" for each in map(literal, self.formats)
        )
        table = pa.Table.from_arrays([strings([cell.encode() for cell in cells])], ["cell"])
        with registered(scratch(), _CELLS, table) as con:
            return Counter(dict(run(con, f"SELECT CASE {cases} ELSE '' END, count(*) FROM {_CELLS} GROUP BY 1")))


def _is_usual(seconds: float) -> bool:
    """Return whether a time is in the usual years, or on the last day of 9999, which stands for never."""
    return _USUAL.start <= seconds < _USUAL.stop or END_SECOND - 86_400 <= seconds < END_SECOND


def _is_plausible(seconds: float) -> bool:
    """Return whether a time is within two centuries of 1970, but not so near that a larger unit would explain it."""
    return _YEAR <= abs(seconds) < 220 * _YEAR


def epoch_unit(numbers: Sequence[float]) -> int | None:
    """Return the decimal digits of the unit that makes most of these usual times, or None if they do not tell."""
    scores = {}
    for digits in _DIGITS:
        seconds = [number / 10**digits for number in numbers]
        if 2 * sum(FIRST_SECOND <= each < END_SECOND for each in seconds) > len(numbers):
            scores[digits] = 2 * sum(map(_is_usual, seconds)) + sum(map(_is_plausible, seconds))
    best = max(scores, key=scores.__getitem__, default=0)
    return best if scores.get(best) else None


def misread_epochs(digits: int) -> list[range]:
    """Return the microseconds, all early in 1970, that usual times in a coarser unit have when they are read in this one."""
    return [
        range(_USUAL.start * 10**6 // 10**lost, _USUAL.stop * 10**6 // 10**lost) for lost in range(3, digits + 1, 3)
    ]
