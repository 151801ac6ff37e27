"""A Parquet file's rows, with the columns that DuckDB would find in it."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from .payloads import CHUNK_ROWS, Payload, TypedRows


def _open(file: BinaryIO) -> Any:
    from pyarrow import parquet

    return parquet.ParquetFile(file, coerce_int96_timestamp_unit="us")  # nanoseconds would wrap in the year 2262


def columns_of(file: BinaryIO) -> Payload:
    reader = _open(file)
    return _completed(pa.Table.from_batches([], reader.schema_arrow), reader)


def batches(
    file: BinaryIO, offset: int, columns: Collection[str] | None, most_rows: int | None
) -> Iterator[tuple[Payload, int]]:
    """Yield payloads from the offset on, each with the number of rows up to its end."""
    reader = _open(file)
    wanted = None if columns is None else {name.lower() for name in columns}
    names = [name for name in reader.schema_arrow.names if wanted is None or name.lower() in wanted]
    end = 0
    for group in range(reader.num_row_groups):
        if end + (rows := reader.metadata.row_group(group).num_rows) <= offset:
            end += rows
            continue
        size = min(most_rows or CHUNK_ROWS, CHUNK_ROWS)
        for batch in reader.iter_batches(size, [group], names or reader.schema_arrow.names[:1], use_threads=False):
            end += len(batch)
            if end > offset:
                table = pa.Table.from_batches([batch.slice(max(0, offset - end + len(batch)))])
                yield _completed(table, reader), end


def _completed(table: pa.Table, reader: Any) -> Payload:
    """Return a payload of the rows, with intervals as such and half-precision numbers as FLOAT."""
    for number, column in enumerate(table.schema):
        is_interval = column.type == pa.binary(12) and any(
            stored.path == column.name and stored.converted_type == "INTERVAL" for stored in reader.schema
        )
        if is_interval:
            table = table.set_column(number, column.name, intervals(table.column(number).combine_chunks()))
        elif (readable := _without_halves(column.type)) != column.type:
            table = table.set_column(number, column.name, table.column(number).cast(readable))
    return TypedRows(table)


def _without_halves(kind: pa.DataType) -> pa.DataType:
    def inner(field: pa.Field) -> pa.Field:
        return field.with_type(_without_halves(field.type))

    if "halffloat" not in str(kind):
        return kind
    if pa.types.is_struct(kind):
        return pa.struct(map(inner, kind))
    if pa.types.is_map(kind):
        return pa.map_(inner(kind.key_field), inner(kind.item_field))
    if kind.num_fields:
        return pa.large_list(inner(kind.value_field))
    return pa.float32() if pa.types.is_float16(kind) else kind


def intervals(packed: pa.Array) -> pa.Array:
    """Return intervals from 12 bytes each of months, days and milliseconds, as Parquet and Avro store them."""
    validity, data = packed.buffers()
    parts = np.frombuffer(data or b"", "<u4", 3 * (packed.offset + len(packed))).reshape(-1, 3)
    wide = np.empty(len(parts), "<i4, <i4, <i8")
    wide["f0"], wide["f1"], wide["f2"] = parts[:, 0], parts[:, 1], parts[:, 2] * np.int64(1_000_000)
    buffers = [validity, pa.py_buffer(wide.tobytes())]
    return pa.Array.from_buffers(pa.month_day_nano_interval(), len(packed), buffers, offset=packed.offset)
