"""OVER from a key's first row to the current one, for calls whose results can be carried forward."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..checkpoint.manifest import StateColumn
from ..duck.quoting import commas, same_keys
from .columns import FUTURE, TIME
from .over import PART, Over


@dataclass(frozen=True)
class Carry:
    """A call whose result over all rows follows from that of the key's last row and that over the rows since."""

    column: StateColumn
    call: str  # with its OVER
    combine: str  # SQL over {before} and {since}; the key `{is_new}` if it has no last row


@dataclass(frozen=True, kw_only=True)
class Running(Over):
    """A key's tail is one row, with the time and the carries of its last."""

    carries: tuple[Carry, ...]
    values: tuple[str, ...]  # each result, as SQL over the carries

    def tail_columns(self) -> Sequence[StateColumn]:
        own = (column for column in self.columns if column.name in (*self.keys, TIME))
        return [*own, *(carry.column for carry in self.carries)]

    def evaluate_sql(self, buffer: str, tail: str, watermark: int, *, drains: bool) -> str:
        rows = f"(FROM {buffer} WHERE {self.is_ready(watermark, drains=drains)})"
        names = [carry.column.name for carry in self.carries]
        is_same_key, until = same_keys("r", "t", self.keys), str(FUTURE)
        goes_on = is_same_key
        if self.ttl is not None:
            joined = f"(SELECT r.*, t.{TIME} AS __before FROM {rows} r LEFT JOIN {tail} t ON {is_same_key})"
            rows, goes_on = self.in_parts(joined, "__before"), f"{is_same_key} AND r.{PART} = 0"
            until = f"{TIME} + {self.ttl}"
        calls = (f"{carry.call} AS {carry.column.name}" for carry in self.carries)
        combined = (
            carry.combine.format(before=f"t.{name}", since=f"r.{name}", is_new=f"t.{TIME} IS NULL") + f" AS {name}"
            for carry, name in zip(self.carries, names, strict=True)
        )
        return f"""SELECT *, {commas(map("{} AS {}".format, self.values, self.results))}, true AS __emits, {until} AS __until
            FROM (
                SELECT r.* REPLACE ({commas(combined)})
                FROM (SELECT *, {commas(calls)}, lead({TIME}) OVER {self.window(by_part=False)} IS NULL AS __stays FROM {rows}) r
                LEFT JOIN {tail} t ON {goes_on})"""

    def keeps(self) -> str:
        return f"one running state for each key ({self.freed_by_ttl()})"
