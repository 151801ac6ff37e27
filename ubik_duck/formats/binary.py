"""Binary records that carry no schema, and are read in batches by their writer's schema."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Protocol

import numpy as np
import pyarrow as pa

from ..duck.engine import integers, strings
from ..duck.typed_table import duckdb_types
from ..errors import describe
from ..schema.inference import Observer
from ..schema.lineage import Shape
from .payloads import LINE, TEXT, BadRow, Records, TypedRows, with_lines

CONNECT_NAME = "connect.name"  # in the metadata of a struct's member: the logical type that Kafka Connect gave it
_PIECES = 16  # into which a batch that fails is split
_RAW_BYTES = 1000


class Reader(Protocol):
    """Decodes the records of one writer's schema."""

    shape: Shape

    def read(self, values: pa.Array, columns: Collection[str] | None) -> pa.Table:
        """Return a row for each value, with these columns or all. Raises ValueError if any value is not a whole record."""


def show_columns(reader: Reader, observer: Observer) -> None:
    observer.see_types(types := duckdb_types(reader.read(strings([]).view(pa.large_binary()), None)))
    observer.lineage.see(reader.shape, types)


def numbered(table: pa.Table, lines: np.ndarray) -> pa.Table:
    return pa.Table.from_arrays([*table.columns, integers(lines)], [*table.column_names, LINE])


def bad_row(line: int, cause: str, value: bytes) -> BadRow:
    """Return a bad row whose raw text is the value, spelled as a BLOB."""
    spelled = (chr(code) if 32 <= code < 127 and code != 92 else f"\\x{code:02X}" for code in value[:_RAW_BYTES])
    return BadRow(int(line), cause, raw="".join(spelled))


def salvage(
    reader: Reader, values: pa.Array, lines: np.ndarray, columns: Collection[str] | None
) -> tuple[list[pa.Table], dict[int, str]]:
    """Return the rows that can be read, with LINE, and by line why each other cannot.

    A library fails a batch as a whole, so one that fails is split. There is one table, unless the values decide a
    column's type.
    """
    tables, causes = [numbered(reader.read(values[:0], columns), lines[:0])], {}
    waiting = [(0, len(values))]
    while waiting:
        start, end = waiting.pop()
        try:
            tables.append(numbered(reader.read(values[start:end], columns), lines[start:end]))
        except ValueError as error:
            if end - start == 1:
                causes[int(lines[start])] = f"it does not fit its schema ({describe(error)})"
            else:
                step = math.ceil((end - start) / _PIECES)
                waiting += [(at, min(at + step, end)) for at in reversed(range(start, end, step))]
    schemas = dict.fromkeys(table.schema for table in tables)
    return [pa.concat_tables(t for t in tables if t.schema == each).combine_chunks() for each in schemas], causes


def as_json(records: Records) -> pa.Table:
    """Return typed records as JSON, in the columns LINE and TEXT."""
    parts = [with_lines(strings([]), np.empty(0, np.int64))]
    for table in (records.table, *records.others):
        if table.num_columns > 1:
            texts = TypedRows(table.drop_columns([LINE])).texts()[TEXT].cast(pa.large_string())
            parts.append(pa.Table.from_arrays([table[LINE], texts], [LINE, TEXT]))
    return pa.concat_tables(parts)


def read_long(data: bytes, at: int) -> tuple[int, int]:
    """Return a zigzag varint, and where it ends. Raises IndexError if the data end first."""
    number = 0
    for shift in range(0, 70, 7):
        byte, at = data[at], at + 1
        number |= (byte & 127) << shift
        if byte < 128:
            break
    return (number >> 1) ^ -(number & 1), at
