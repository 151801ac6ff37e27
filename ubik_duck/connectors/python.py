"""Python objects as sources: tables, which can be replayed, and iterables, which cannot."""

from __future__ import annotations

import datetime
import decimal
import itertools
import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pyarrow as pa

from ..duck.engine import registered, run, scratch
from ..duck.quoting import commas, ident
from ..duck.typed_table import TypedTable, as_table, collation_refusal
from ..errors import UbikError
from ..formats.payloads import CHUNK_ROWS, TEXT, JsonText, Payload, TypedRows, Unreadable
from ..options import Options
from .prefetch import Prefetcher
from .source import Chunk, Position, ReadContext, Source, Stretch

_QUEUED = 8192  # items that are drawn ahead
_ROWS = "__ubik_checked"


def _position(rows: int, columns: dict[str, int]) -> Position:
    """Return a table's position. One whose `ends` is set has that checksum in place of those of its columns."""
    return {"rows": rows, "columns": columns, "ends": None}


class TableSource(Source):
    """A table in memory as a source.

    A later run may give one that starts with the same rows, as its position has a checksum of each column read.
    """

    name = "a table in memory"
    can_grow = False

    def __init__(self, rows: TypedTable, options: Options) -> None:
        self._table, self._types = rows.table, rows.types
        self._rows = min(options.batch_rows or CHUNK_ROWS, CHUNK_ROWS)
        self._checked = bool(options.checkpoint)
        self._verified: Position = {}

    def sample(self) -> Iterator[Payload]:
        yield TypedRows(self._table.slice(0, 0), self._types)

    def _summed(self, sums: dict[str, int], start: int, end: int) -> dict[str, int]:
        """Return these columns' checksums with some more rows. They go by DuckDB's text, whatever library holds the rows."""
        if not sums:
            return sums
        own = {name.lower(): ident(name) for name in self._types}
        texts = (f"coalesce({own.get(name, 'NULL')}::VARCHAR || chr(31), chr(30))" for name in sums)
        joined = commas(f"encode(string_agg({text}, ''))" for text in texts)
        for first in range(start, end, CHUNK_ROWS):
            rows = TypedTable(self._table.slice(first, min(CHUNK_ROWS, end - first)), self._types)
            with registered(scratch(), _ROWS, rows.table) as con:
                (columns,) = run(con, f"SELECT {joined} FROM ({rows.select(_ROWS)})")
            sums = {name: zlib.crc32(column, sums[name]) for name, column in zip(sums, columns, strict=True)}
        return sums

    def _checksum_of_ends(self, rows: int) -> int:
        """Return a checksum of the first and the last 64 of the first so many rows."""
        some = min(rows, 64)
        ends = pa.concat_tables([self._table.slice(0, some), self._table.slice(rows - some, some)])
        return zlib.crc32("".join(TypedRows(ends, self._types).texts()[TEXT].to_pylist()).encode())

    def _starts_as(self, position: Position) -> bool:
        if (rows := position["rows"]) > len(self._table):
            return False
        if position["ends"] is not None:
            return bool(position["ends"] == self._checksum_of_ends(rows))
        return bool(position["columns"] == self._summed(dict.fromkeys(position["columns"], 0), 0, rows))

    def check(self, position: Position) -> None:
        if position and position != self._verified and not self._starts_as(position):
            rows = position["rows"]
            message = f"The table does not start with the {rows:,} rows that the job has read."
            raise UbikError(
                "SOURCE_CHANGED", message, "Give the same rows and then new ones, or use another checkpoint."
            )
        self._verified = dict(position)

    def read(self, position: Position, context: ReadContext) -> Iterator[Chunk | None]:
        first, sums = position.get("rows", 0), position.get("columns", {})
        wanted = self._types if context.columns is None else context.columns
        names = [name.lower() for name in wanted] if self._checked else []
        new = {name: 0 for name in names if name not in sums}
        sums = sums | self._summed(new, 0, first)
        if first and new:
            yield Chunk(Unreadable(), _position(first, sums))
        for start in range(first, len(self._table), self._rows):
            rows = self._table.slice(start, self._rows)
            end = start + len(rows)
            sums = self._summed(sums, start, end)
            yield Chunk(TypedRows(rows, self._types), _position(end, sums), (Stretch("row ", first_line=start + 1),))

    def remaining(self, position: Position) -> int:
        return len(self._table) - int(position.get("rows", 0))


class IterableSource(Source):
    """An Arrow reader, or an iterable of batches, DataFrames or dicts."""

    name = "an iterable"
    replayable = False

    def __init__(self, items: Iterable[Any], options: Options, types: dict[str, str] | None = None) -> None:
        """`types` are those of a reader's columns, where Arrow does not tell them."""
        self._types = types
        self._schema = items.schema if isinstance(items, pa.RecordBatchReader) else None
        self.finite = self._schema is not None
        self._items = items
        self._rows = min(options.batch_rows or CHUNK_ROWS, CHUNK_ROWS)
        self._prefetcher: Prefetcher | None = None
        self._taken: list[Payload] = []

    def _take(self, wait: float) -> list[Payload]:
        if not self._prefetcher:
            self._prefetcher = Prefetcher(self._weighed(iter(self._items)), _QUEUED)
        taken = [item for item in self._prefetcher.take(_QUEUED, wait) if item is not None]
        payloads: list[Payload] = []
        for is_line, items in itertools.groupby(taken, key=lambda item: isinstance(item, str)):
            if is_line:
                lines = list(items)
                payloads += [
                    JsonText("".join(lines[i : i + self._rows]).encode()) for i in range(0, len(lines), self._rows)
                ]
            else:
                payloads += [
                    TypedRows(table.slice(i, self._rows), types)
                    for table, types in items
                    for i in range(0, len(table) or 1, self._rows)
                ]
        return payloads

    def _typed(self, item: Any) -> tuple[pa.Table, dict[str, str] | None] | None:
        if isinstance(item, pa.RecordBatch):
            table = pa.Table.from_batches([item])
            return table.rename_columns(list(self._types)) if self._types else table, self._types
        if (rows := as_table(item)) and rows.collated:
            raise collation_refusal(rows.collated, "a relation in the source")
        return (rows.table, rows.types) if rows else None

    def _weighed(self, items: Iterator[Any]) -> Iterator[Any]:
        """Yield the items as JSON lines and tables.

        A table is followed by placeholders, so that few tables fill the queue.
        """
        for item in items:
            if not isinstance(item, dict) and (typed := self._typed(item)):
                yield typed
                yield from itertools.repeat(None, min(len(typed[0]) // 32, _QUEUED // 4))
                continue
            for row in item if isinstance(item, list) else [item]:
                if not isinstance(row, Mapping):
                    raise TypeError(
                        f"an iterable must give dicts, Arrow batches or DataFrames, not {type(row).__name__}"
                    )
                yield json.dumps(dict(row), default=_plain) + "\n"

    def sample(self) -> Iterator[Payload]:
        if self._schema is not None:
            return iter([TypedRows(pa.Table.from_batches([], self._schema), self._types)])
        self._taken = self._taken or self._take(1.0)
        return iter(self._taken)

    def read(self, position: Position, context: ReadContext) -> Iterator[Chunk | None]:
        while self._taken or not (self._prefetcher and self._prefetcher.ended):
            payloads, self._taken = self._taken or self._take(context.poll_seconds), []
            yield from (Chunk(payload, {}, (Stretch("row "),)) for payload in payloads)
            if not payloads:
                yield None

    def close(self) -> None:
        if self._prefetcher:
            self._prefetcher.stop()


def _plain(item: Any) -> Any:
    if isinstance(item, datetime.date | datetime.time):
        return item.isoformat()
    if isinstance(item, decimal.Decimal):
        if item.is_finite() and item == item.to_integral():
            return int(item)
        return float(item) if not item.is_finite() or decimal.Decimal(repr(float(item))) == item else f"{item:f}"
    if isinstance(item, datetime.timedelta):
        return f"{item.days} days {item.seconds} seconds {item.microseconds} microseconds"
    if isinstance(item, bytes | bytearray):  # as DuckDB spells a BLOB
        return "".join(chr(code) if 32 < code < 127 and code not in b"\\'\"" else f"\\x{code:02X}" for code in item)
    return item.tolist() if hasattr(item, "tolist") else str(item)
