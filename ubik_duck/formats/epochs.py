"""The unit in which a column counts time since 1970. It belongs to the column, as one value cannot tell it."""

from __future__ import annotations

from collections.abc import Sequence

FIRST_SECOND, END_SECOND = -62_135_596_800, 253_402_300_800  # of the years 1 to 9999
_DIGITS = (0, 3, 6, 9)  # seconds, milliseconds, microseconds and nanoseconds
_YEAR = 31_557_600


def _is_usual(seconds: float) -> bool:
    """Whether it is from 1989 to 2102, or on the last day of 9999, which stands for never."""
    return 19 * _YEAR <= seconds < 133 * _YEAR or END_SECOND - 86_400 <= seconds < END_SECOND


def _is_plausible(seconds: float) -> bool:
    """Whether it is within two centuries of 1970, but not so near that a larger unit would explain it."""
    return _YEAR <= abs(seconds) < 220 * _YEAR


def unit_of(numbers: Sequence[float]) -> int | None:
    """Return the decimal digits of the unit that makes most of these usual times, or None if they do not tell.

    They do not if a tenth of them are usual times in another unit.
    """
    scores, usual = {}, {}
    for digits in _DIGITS:
        seconds = [number / 10**digits for number in numbers]
        usual[digits] = sum(map(_is_usual, seconds))
        if 2 * sum(FIRST_SECOND <= each < END_SECOND for each in seconds) > len(numbers):
            scores[digits] = 2 * usual[digits] + sum(map(_is_plausible, seconds))
    best = max(scores, key=scores.__getitem__, default=0)
    is_mixed = any(10 * count > len(numbers) for digits, count in usual.items() if digits != best)
    return best if scores.get(best) and not is_mixed else None
