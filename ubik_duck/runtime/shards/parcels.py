"""What travels between workers, shards and the driver."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from ...duck.engine import integers, numbers
from ...duck.results import Results
from .placement import SHARD


@dataclass(frozen=True)
class Parcel:
    """One sender's share of a `Delta`, for one receiver."""

    states: dict[str, pa.Table] = field(default_factory=dict)  # partial ones, which stand for the rows
    source: str = ""  # the operator that gave it; a worker's has only states
    rows: Results | None = None
    changed_keys: Results | None = None  # any shard may hold rows of a key, so each gets them all
    watermark: int | None = None

    def split(self, count: int) -> list[Parcel]:
        """Split rows by shard. Each gets a table, if only an empty one, so that all of them take the same steps."""
        states = {name: _split(table, count) for name, table in self.states.items()}
        parcels = [replace(self, states={name: states[name][n] for name in states}) for n in range(count)]
        if not (rows := self.rows):
            return parcels
        pieces = (Results(table, rows.names[:-1], rows.types[:-1]) for table in _split(rows.table, count))
        return [replace(parcel, rows=piece) for parcel, piece in zip(parcels, pieces, strict=True)]


def is_routed(table: pa.Table) -> bool:
    return SHARD in table.column_names


def _split(table: pa.Table, count: int) -> list[pa.Table]:
    shards = numbers(table.columns[-1]).astype(np.uint16)  # which numpy sorts in linear time
    ends = np.cumsum(np.bincount(shards, minlength=count))
    rows = table.remove_column(table.num_columns - 1)
    return [rows.take(integers(own)) for own in np.split(np.argsort(shards, kind="stable"), ends[:-1])]


def joined_states(all_states: Iterable[Mapping[str, pa.Table]]) -> dict[str, pa.Table]:
    pieces: dict[str, list[pa.Table]] = {}
    for states in all_states:
        for name, table in states.items():
            pieces.setdefault(name, []).append(table)
    return {name: pa.concat_tables(tables) for name, tables in pieces.items()}
