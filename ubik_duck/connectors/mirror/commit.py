"""A commit on its way into a table: its deliveries, and what the table's ledger says of those before."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ...duck.engine import integers
from ...duck.quoting import fold, unique
from ..sink import Delivery, Revision


@dataclass(frozen=True)
class LedgerEntry:
    """What a job records with each write to a table, in the same transaction. Each sink stores the fields that it uses."""

    results: int = 0  # how many the table has taken
    rows: int | None = 0  # how many that left it with. None if the user has accepted the table as it is
    types: Mapping[str, str] | None = field(default_factory=dict)  # of the columns that the job writes, if recorded
    key_sum: str | None = None  # a checksum of the table's keys, as METHOD:SUM, if rows are replaced by key
    is_edited: bool = False  # whether the user has accepted edits, so that a delete may find no row


class UniqueKey(NamedTuple):
    """A table's unique constraint on columns that the job writes."""

    columns: Sequence[int]  # their places in the result
    is_primary: bool


@dataclass(frozen=True)
class Commit:
    """A delivery, with the rows that earlier deliveries of the same commit have staged."""

    delivery: Delivery
    staged_rows: int = 0
    before: LedgerEntry = LedgerEntry()

    @property
    def keys(self) -> Sequence[int]:
        """The columns by which a change finds the rows that it takes away."""
        if self.delivery.revision is Revision.BY_ROW:
            return range(len(self.delivery.results.names))
        return (self.delivery.keys or ()) if self.delivery.revision is Revision.BY_KEY else ()

    @property
    def replaces_all(self) -> bool:
        """Whether its results from number `delivery.replaces_from` on take the place of all the table's rows."""
        start = self.delivery.replaces_from
        return start is not None and start >= self.delivery.first - self.staged_rows

    @property
    def is_one_step(self) -> bool:
        """Whether no result can be overruled by a later one, so that the inserts are the table's new rows."""
        steps = self.delivery.steps
        return not self.staged_rows and (not steps or steps[0] == steps[-1])

    @property
    def must_find_rows(self) -> bool:
        """Whether a delete that finds no row shows that someone else has changed the table."""
        may_miss = self.delivery.has_refused or self.before.is_edited or self.replaces_all
        return self.delivery.revision is not Revision.NONE and not may_miss

    def numbered(self) -> pa.Table:
        """Return the delivery's rows, followed by the columns `number`, `step` and `is_delete`."""
        delivery = self.delivery
        rows = delivery.results.table.append_column("number", integers(np.arange(delivery.first, delivery.end)))
        return rows.append_column("step", delivery.steps).append_column("is_delete", delivery.deletes)

    def row_identity(self, unique_keys: Iterable[UniqueKey]) -> Sequence[int]:
        """Return the columns in which a new row must equal an old one to update it in place.

        The table's primary key comes first, since that is what other tables refer to.
        """
        keys = self.delivery.keys
        for key in sorted(unique_keys, key=lambda key: not key.is_primary):
            if key.is_primary or set(keys or ()) <= set(key.columns):
                return key.columns
        return range(len(self.delivery.results.names)) if keys is None else keys

    def dropped_columns(self) -> dict[str, str]:
        """Return the types of the columns that the job wrote before it evolved, and no longer does."""
        written = set(map(fold, unique(self.delivery.results.names)))
        return {name: kind for name, kind in (self.before.types or {}).items() if fold(name) not in written}

    def staged_entry(self, types: Mapping[str, str]) -> LedgerEntry:
        """Return the ledger's entry once the delivery is staged too, for a sink that counts staged rows as the table's."""
        rows = None if self.before.rows is None else self.before.rows + len(self.delivery.results.table)
        return replace(self.before, results=self.delivery.end, rows=rows, types=types)


def as_arrow_stream(rows: pa.Table, compression: str) -> bytes:
    """Return rows that are to be staged as Arrow, in which they can still take wider types."""
    buffer = pa.BufferOutputStream()
    with pa.ipc.new_stream(buffer, rows.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(rows)
    return bytes(buffer.getvalue())
