"""How a group's values move as it gains rows, and so whether a group that passes a condition always will."""

from __future__ import annotations

import enum
import functools
from collections.abc import Mapping

from .lineage import Lineage


class Trend(enum.Flag):
    """The ways in which a value may move. A condition rises when it becomes true."""

    STEADY = 0
    RISES = enum.auto()
    FALLS = enum.auto()
    ANY = RISES | FALLS

    @staticmethod
    def of_call(name: str) -> Trend:
        return _OF_AGGREGATES.get(name.lower().removesuffix("if"), Trend.ANY)

    @property
    def opposite(self) -> Trend:
        return self if self in (Trend.STEADY, Trend.ANY) else ~self


_OF_AGGREGATES = {
    **dict.fromkeys(("count", "count_", "count_star", "max", "bool_or", "uniqexact"), Trend.RISES),
    "min": Trend.FALLS,
}
_GREATER = ("COMPARE_GREATERTHAN", "COMPARE_GREATERTHANOREQUALTO")
_LESS = ("COMPARE_LESSTHAN", "COMPARE_LESSTHANOREQUALTO")


def may_fall(value: Lineage, of_calls: Mapping[Lineage, Trend]) -> bool:
    """Return whether a condition on a group, or the set of rows that it gives, may lose what it had."""

    @functools.cache
    def trend(each: Lineage) -> Trend:
        if each in of_calls:
            return of_calls[each]
        parts = list(map(trend, each.parts))
        if each.function in _GREATER:
            return parts[0] | parts[1].opposite
        if each.function in _LESS:
            return parts[0].opposite | parts[1]
        moves = functools.reduce(Trend.__or__, parts, Trend.STEADY)
        keeps_direction = each.function.startswith("CONJUNCTION_") or each.operation == "filter"
        return moves if keeps_direction or not moves else Trend.ANY

    return Trend.FALLS in trend(value)
