"""The unit in which a column counts time since 1970. It belongs to the column, as one value cannot tell it."""

from __future__ import annotations

from collections.abc import Sequence

FIRST_SECOND, END_SECOND = -62_135_596_800, 253_402_300_800  # of the years 1 to 9999
_DIGITS = (0, 3, 6, 9)  # seconds, milliseconds, microseconds and nanoseconds
_YEAR = 31_557_600
_USUAL = range(19 * _YEAR, 133 * _YEAR)  # 1989 to 2102


def _is_usual(seconds: float) -> bool:
    """Whether it is in the usual years, or on the last day of 9999, which stands for never."""
    return _USUAL.start <= seconds < _USUAL.stop or END_SECOND - 86_400 <= seconds < END_SECOND


def _is_plausible(seconds: float) -> bool:
    """Whether it is within two centuries of 1970, but not so near that a larger unit would explain it."""
    return _YEAR <= abs(seconds) < 220 * _YEAR


def unit_of(numbers: Sequence[float]) -> int | None:
    """Return the decimal digits of the unit that makes most of these usual times, or None if they do not tell."""
    scores = {}
    for digits in _DIGITS:
        seconds = [number / 10**digits for number in numbers]
        if 2 * sum(FIRST_SECOND <= each < END_SECOND for each in seconds) > len(numbers):
            scores[digits] = 2 * sum(map(_is_usual, seconds)) + sum(map(_is_plausible, seconds))
    best = max(scores, key=scores.__getitem__, default=0)
    return best if scores.get(best) else None


def strays(digits: int) -> list[range]:
    """Return the microseconds, all early in 1970, that usual times in a coarser unit have when they are read in this one."""
    return [
        range(_USUAL.start * 10**6 // 10**lost, _USUAL.stop * 10**6 // 10**lost) for lost in range(3, digits + 1, 3)
    ]
