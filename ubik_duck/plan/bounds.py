"""Reads a join's condition: its equal keys, and how far each side's time may be from the other's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sqlglot import exp

from ..checkpoint.clock import DAY
from ..duck import datatypes
from ..operators.columns import LEFT, RIGHT
from ..operators.windows import FAR, Window, micros, placed, usable
from ..syntax import tree, windows
from ..syntax.clauses import can_try
from ..syntax.scope import is_bound
from ..syntax.tree import Expr
from .node import Block

_EQUAL = ("COMPARE_EQUAL", "COMPARE_NOT_DISTINCT_FROM")
_LESS = {"COMPARE_LESSTHAN": True, "COMPARE_LESSTHANOREQUALTO": False}  # whether it is strict
_GREATER = {"COMPARE_GREATERTHAN": True, "COMPARE_GREATERTHANOREQUALTO": False}
_MONTH = (28 * DAY, 31 * DAY)


@dataclass(frozen=True)
class Bound:
    """One side's `time` is at most `slack` microseconds after the other's `limit`."""

    side: int
    time: Expr
    limit: Expr
    slack: int

    def last_time(self) -> Expr:
        """Return the bound for a row of the other side, or NULL if nothing can match it."""
        limit = tree.hole()
        return tree.scalar(f"coalesce({usable(micros(limit))} + {self.slack}, {placed(limit)})", self.limit.copy())


class Condition:
    """A join's condition. Its terms are bound over the FROMs of some blocks, which share no table's name."""

    def __init__(self, terms: Sequence[Expr], sides: Sequence[Block], tables: Sequence[set[str]]) -> None:
        self.terms, self._sides, self._tables = terms, sides, tables

    def side_of(self, node: Expr) -> int | None:
        """Return the side of whose row an expression is a plain function, if there is one."""
        used = {column.text("table") for column in node.walk() if is_bound(column)}
        sides = (side for side, tables in enumerate(self._tables) if used and used <= tables)
        return next(sides, None) if can_try(node) else None

    def _across(self, first: Expr, second: Expr) -> tuple[Expr, Expr] | None:
        """Return two expressions with the earlier side's first, if they are of two sides."""
        one, other = self.side_of(first), self.side_of(second)
        if one is None or other is None or one == other:
            return None
        return (first, second) if one < other else (second, first)

    def equalities(self) -> dict[Expr, tuple[Expr, Expr]]:
        """Return each term that equates a left key with a right one, with the two keys."""
        tests = (term for term in self.terms if tree.kind(term) in _EQUAL)
        return {term: keys for term in tests if (keys := self._across(*term.expressions))}

    def inequalities(self) -> Iterator[tuple[Expr, Expr, bool]]:
        """Yield the lesser and the greater of each comparison, and whether they must differ."""
        for term in self.terms:
            yield from inequalities(term)

    def is_time(self, node: Expr) -> bool:
        side = self.side_of(node)
        return side is not None and self._type(node) in datatypes.TIMESTAMPS | {"date"}

    def type_of(self, node: Expr) -> datatypes.Type:
        return self._sides[self.side_of(node) or LEFT].types([node])[0]

    def _type(self, node: Expr) -> str:
        return str(self.type_of(node).id)

    def bounds(self, side_windows: Sequence[Window | None]) -> list[Bound]:
        """Return the time bounds. Equal times count only as windows' bounds: a key such as a birthday comes in no order."""
        compared = []
        for left, right in self.equalities().values():
            if all(side_windows) and self._sides[LEFT].bound_of(left) and self._sides[RIGHT].bound_of(right):
                compared += [(left, right, False), (right, left, False)]
        return [bound for each in (*compared, *self.inequalities()) if (bound := self._bound(*each))]

    def _has_varying_length(self, time: Expr) -> bool:
        """Return whether a time is like ts + duration, which rows do not come in the order of. A date plus a time of day is not."""
        parts = time.expressions if tree.function_name(time) in ("+", "-") else []
        varying = [part for part in parts if part.find(exp.Column)]
        return len(varying) == 2 and not any(map(self._is_time_of_day, parts))

    def _is_time_of_day(self, node: Expr) -> bool:
        return self._type(node).startswith("time") and not self.is_time(node)

    def _bound(self, lesser: Expr, greater: Expr, is_strict: bool) -> Bound | None:
        least = most = 0
        if _is_difference(lesser) and (length := _length(greater)):
            (lesser, greater), most = lesser.expressions, length[1]
        elif _is_difference(greater) and (length := _length(lesser)):
            (greater, lesser), least = greater.expressions, length[0]
        (time, earliest, _), (limit, _, latest) = _shifted(lesser), _shifted(greater)
        if not (self._across(time, limit) and self.is_time(time) and self.is_time(limit)):
            return None
        if self._has_varying_length(time):
            return None
        slack = most + latest - least - earliest
        if "timestamp_ns" in (self._type(time), self._type(limit)):  # rounded to microseconds
            slack += 1
        elif is_strict:
            slack -= 1
        return Bound(self.side_of(time) or LEFT, time, limit, slack) if abs(slack) < FAR else None


def inequalities(term: Expr) -> list[tuple[Expr, Expr, bool]]:
    """Return the lesser and the greater of each comparison that a term is, and whether they must differ."""
    kind, operands = tree.kind(term), term.expressions
    if kind == "COMPARE_BETWEEN":
        value, lower, upper = operands
        return [(lower, value, False), (value, upper, False)]
    if kind in _LESS:
        return [(operands[0], operands[1], _LESS[kind])]
    return [(operands[1], operands[0], _GREATER[kind])] if kind in _GREATER else []


def _is_difference(node: Expr) -> bool:
    return tree.function_name(node) == "-" and len(node.expressions) == 2


def _length(node: Expr) -> tuple[int, int] | None:
    """Return the fewest and the most microseconds that a constant interval can be."""
    if node.find(exp.Column, exp.Query) or not windows.is_interval(written := tree.sql(node)):
        return None
    months, days, rest = windows.interval_parts(written, "")
    least, most = sorted(months * month + days * DAY + rest for month in _MONTH)
    return least, most


def _shifted(node: Expr) -> tuple[Expr, int, int]:
    """Return a time without the constant intervals that are added to it, and the least and the most that those add."""
    if tree.function_name(node) == "+" and len(node.expressions) == 2:
        for base, added in (node.expressions, reversed(node.expressions)):
            if length := _length(added):
                base, least, most = _shifted(base)
                return base, least + length[0], most + length[1]
    if _is_difference(node) and (length := _length(node.expressions[1])):
        base, least, most = _shifted(node.expressions[0])
        return base, least - length[1], most - length[0]
    return node, 0, 0
