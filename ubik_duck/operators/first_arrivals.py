"""Deduplication by arrival, under state_ttl."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..checkpoint.manifest import StateColumn
from ..duck.quoting import commas, same_keys
from .columns import TIME
from .over import PART, Over

_IS_DONE = StateColumn("__is_done", "BOOLEAN", "whether its part has given a row")


@dataclass(frozen=True, kw_only=True)
class FirstArrivals(Over):
    """Gives the first arrival of each part of a key. Only the watermark tells where a part begins, so rows wait for it.

    The first arrival may be later in time than its duplicates, so those are compared with the rows still in the buffer.
    """

    def tail_columns(self) -> Sequence[StateColumn]:
        return [*(column for column in self.columns if column.name in (*self.keys, TIME)), _IS_DONE]

    def evaluate_sql(self, buffer: str, tail: str, watermark: int, *, drains: bool) -> str:
        is_ready, part = self.is_ready(watermark, drains=drains), f"(PARTITION BY {commas(self.keys, [PART])})"
        rows = f"""(
            SELECT *, false AS __is_done FROM {buffer} b
            SEMI JOIN (FROM {buffer} WHERE {is_ready}) r ON {same_keys("b", "r", self.keys)}
            UNION ALL BY NAME
            SELECT {commas(column.name for column in self.tail_columns())} FROM {tail})"""
        return f"""SELECT * REPLACE (bool_or(__is_done OR __emits) OVER {part} AS __is_done),
                lead({TIME}) OVER {self.window(by_part=False)} IS NULL AS __stays, {TIME} + {self.ttl} AS __until
            FROM (
                SELECT *, NOT bool_or(__is_done) OVER {part}
                    AND coalesce({self.arrival} = min({self.arrival}) OVER {part}, false) AS __emits
                FROM {self.in_parts(rows)})
            WHERE {is_ready}"""

    def keeps(self) -> str:
        return f"the time of each key's last row ({self.freed_by_ttl()})"
