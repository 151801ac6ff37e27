"""Accounts for the rows that a chunk leaves out: where each stood, what it said, and why it was left out."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ..checkpoint.clock import NO_TIME
from ..duck.engine import Connection, Slot, integers, numbers, strings
from ..duck.prepared import Prepared
from ..formats.payloads import LINE, TEXT, BadRow, with_lines
from ..operators.columns import POSITION
from .watermarks import Timed

_DESCRIBED = f"""
    SELECT reason,
        CASE WHEN {LINE} < 0 THEN place ELSE label || number END AS position,
        regexp_replace(coalesce(nullif(raw, ''), {TEXT}), '\\r?\\n$', '') AS raw
    FROM __ubik_rejected LEFT JOIN __ubik_known USING ({LINE}) LEFT JOIN __ubik_texts USING ({LINE})
    ORDER BY {LINE}"""
_COUNTED = """
    SELECT reason, count(*) AS rows,
        coalesce(max(watermark - deadline + 1) FILTER (watermark <> forced_to), 0) AS needed_delay,
        count(*) FILTER (watermark = forced_to) AS forced,
        count(*) FILTER (watermark <> forced_to AND watermark = others_set) AS "foreign"
    FROM __ubik_left_out GROUP BY reason"""


@dataclass
class Lateness:
    needed_delay: int = 0  # how much more delay would have kept every late row
    forced: int = 0  # rows that only a forced closing made late
    foreign: int = 0  # rows late by a watermark that another writer set


class Rejects:
    """`left_out` is what an operator's SQL of that name gives."""

    def __init__(self, con: Connection) -> None:
        self._prepared = Prepared(con)
        self._slots = {name: Slot(con, f"__ubik_{name}") for name in ("rejected", "known", "texts", "left_out")}

    def _query(self, sql: str, **tables: pa.Table) -> pa.Table:
        for name, table in tables.items():
            self._slots[name].fill(table)
        return self._prepared.carry(sql)

    def describe(
        self, texts_on: Callable[[np.ndarray], pa.Table], timed: Timed, bad: list[BadRow], left_out: pa.Table | None
    ) -> pa.Table:
        """The reason, position and raw text of each. `texts_on` gives the records on some lines."""
        lines, reasons = np.array([row.line for row in bad], np.int64), [strings([b"bad_row"] * len(bad))]
        if left_out:
            lines = np.concatenate([lines, numbers(left_out[POSITION]) - timed.base])
            reasons += left_out["reason"].cast(pa.large_string()).chunks
        columns = [integers(lines), pa.concat_arrays(reasons), *timed.places.of_each(lines)]
        rejected = pa.Table.from_arrays(columns, [LINE, "reason", "label", "number"])
        # `texts` lack those of some bad rows, and of a row that was held from an earlier chunk.
        own = {row.line: (row.raw or "", "") for row in bad}
        if held := timed.released:
            own[held.position - timed.base] = held.raw, held.place
        raws, places = (strings([pair[i].encode() for pair in own.values()]) for i in (0, 1))
        known = with_lines(raws, np.array(list(own), np.int64)).rename_columns([LINE, "raw"])
        texts = texts_on(lines)
        return self._query(_DESCRIBED, rejected=rejected, known=known.append_column("place", places), texts=texts)

    def count(self, timed: Timed, left_out: pa.Table) -> tuple[dict[str, int], Lateness]:
        """The counts are by reason."""
        stretches = timed.places.stretch_of(numbers(left_out[POSITION]) - timed.base)
        floor = np.full(len(left_out), NO_TIME if timed.floor is None else timed.floor)
        rows = left_out.append_column("forced_to", integers(floor))
        rows = rows.append_column("others_set", integers(np.array(timed.foreign)[stretches]))
        found = {row.pop("reason"): row for row in self._query(_COUNTED, left_out=rows).to_pylist()}
        return {reason: row.pop("rows") for reason, row in found.items()}, Lateness(**found.get("late", {}))
