"""Arrow rows that may be too many for memory."""

from __future__ import annotations

import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

import duckdb
import pyarrow as pa

from ..errors import reported_as
from .engine import with_text_for

LONG_LIST = 512  # the lists of a whole vector of rows are of no concern up to this length
_STREAMED_ROWS = 16_384
_HELD_BYTES = 16 * 2**20


class _File:
    """A temporary file with no name, so that not even a killed process leaves it behind."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def write(self, table: pa.Table) -> _Spilled:
        start = self._file.tell()
        with pa.ipc.new_stream(self._file, table.schema) as writer:
            writer.write_table(table)
        self._file.flush()
        return _Spilled(self, start, self._file.tell() - start)

    def read(self, start: int, size: int) -> pa.Table:
        return pa.ipc.open_stream(os.pread(self._file.fileno(), size, start)).read_all()


class _Spilled(NamedTuple):
    file: _File
    start: int
    size: int


class Spool:
    """Tables of one schema, end to end, in memory or on disk. DuckDB can scan it as often as it could a table."""

    def __init__(self, parts: Iterable[Rows] = ()) -> None:
        self.schema: pa.Schema = None
        self._pieces: list[pa.Table | _Spilled] = []
        self._file: _File | None = None
        self._rows = self._bytes = self._held_bytes = 0
        for part in parts:
            self.add(part)

    def add(self, rows: Rows) -> None:
        size = rows.get_total_buffer_size()
        self.schema, self._rows, self._bytes = rows.schema, self._rows + len(rows), self._bytes + size
        self._pieces += rows._pieces if isinstance(rows, Spool) else [rows]
        self._held_bytes += rows._held_bytes if isinstance(rows, Spool) else size

    def spill(self) -> None:
        """Move the rows that are in memory to disk, unless they are few."""
        if self._held_bytes < _HELD_BYTES:
            return
        with reported_as("RUNTIME_ERROR", "Rows that do not fit in memory go to TMPDIR. Free some space there."):
            file = self._file = self._file or _File()
            self._pieces = [each if isinstance(each, _Spilled) else file.write(each) for each in self._pieces]
        self._held_bytes = 0

    @property
    def rows(self) -> Rows:
        """The rows to scan: one table if all are in memory, which DuckDB scans without calling Python, and else the spool."""
        return self if any(isinstance(each, _Spilled) for each in self._pieces) else pa.concat_tables(self._pieces)

    def __len__(self) -> int:
        return self._rows

    def get_total_buffer_size(self) -> int:
        return self._bytes

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return pa.RecordBatchReader.from_batches(self.schema, self._batches()).__arrow_c_stream__(requested_schema)

    def _batches(self) -> Iterator[pa.RecordBatch]:
        for piece in self._pieces:
            yield from (piece.file.read(piece.start, piece.size) if isinstance(piece, _Spilled) else piece).to_batches()


Rows: TypeAlias = pa.Table | Spool


def spooled(relation: duckdb.DuckDBPyRelation, longest_list: int = 0) -> Rows:
    """Return a result as `carry` does, but on disk if it is large, and ready `for_lists` of that length."""
    with with_text_for(relation, ["interval"]).to_arrow_reader(_STREAMED_ROWS) as reader:
        spool = Spool([pa.Table.from_batches([], reader.schema)])
        for batch in reader:
            spool.add(for_lists(pa.Table.from_batches([batch]), longest_list))
            spool.spill()
    return spool.rows


def for_lists(rows: pa.Table, longest: int) -> pa.Table:
    """Return the rows in batches so small that a query can make a list of that length for each.

    DuckDB makes the lists of up to 2,048 rows of a batch at once, outside its memory limit.
    """
    if longest <= LONG_LIST:
        return rows
    return pa.Table.from_batches(rows.to_batches(max(1, 2048 * LONG_LIST // longest)), rows.schema)
