"""Finds the results whose values a Parquet file, and so a Delta table, cannot hold."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pyarrow import compute

from ...duck import nesting
from ...duck.quoting import commas, unique
from ...duck.results import Results
from ..sink import Refused

_GREATEST_DECIMAL = 10**38 - 1


class Limit(NamedTuple):
    """Something that a sink cannot hold."""

    is_passed: str  # SQL for whether a row has it, over `Results.columns`
    cause: str
    hint: str


def long_numbers(results: Results) -> Iterator[Limit]:
    """Yield a limit for each column with a HUGEINT in it, as that is stored as a decimal of 38 digits."""

    def is_long(leaf: str) -> str:
        return f"{leaf} NOT BETWEEN -{_GREATEST_DECIMAL} AND {_GREATEST_DECIMAL}"

    for name, (sql, kind) in zip(unique(results.names), results.columns(), strict=True):
        if nesting.holds(kind, ["hugeint"]):
            cause = f"its column {name} has a number of 39 digits, and a decimal holds 38"
            yield Limit(nesting.any_leaf(sql, kind, "hugeint", is_long), cause, "Select it as text (::VARCHAR).")


def enforce(limits: Iterable[Limit], results: Results, exempt: Iterable[int] = ()) -> None:
    """Raise `Refused` for the rows that pass a limit, but for those in the `exempt` places."""
    if not (limits := list(limits)) or not len(results.table):
        return
    flags = results.query(commas(limit.is_passed for limit in limits), lossless=False)
    passed = {
        row: limit
        for limit, column in zip(limits, flags.columns, strict=True)
        for row in compute.indices_nonzero(column).to_pylist()
    }
    if rows := sorted(passed.keys() - set(exempt) if passed else ()):
        raise Refused({row: passed[row].cause for row in rows}, passed[rows[0]].hint)
