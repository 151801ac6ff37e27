"""A table's Parquet files, and what the log says of each."""

from __future__ import annotations

import json
import os
import re
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote, unquote

import pyarrow as pa
from deltalake.transaction import AddAction, RemoveAction
from pyarrow import compute, parquet

from ..parquet.partitions import NULL_FOLDER
from ..storage import Storage

_FOLDER_LENGTH, _PATH_LENGTH = 200, 600  # readers take a partition's value from the log, so a long name can be cut
_BOUND_LENGTH = 256

Entry = Mapping[str, Any]


def entry(files: pa.Table, number: int) -> Entry:
    """Return the path and partition values in one row of `Log.files`."""
    return {name: files[name][number].as_py() for name in ("path", "partition") if name in files.column_names}


def read(storage: Storage, entry: Entry, schema: pa.Schema) -> pa.Table:
    """Return a data file's rows with the schema's columns. A file lacks those of its partition, and any added since."""
    rows, partition = _parquet(storage.read(unquote(entry["path"]))).read(), entry.get("partition") or {}
    return pa.table([_column(rows, partition, field) for field in schema], schema.names)


def batches(data: bytes, entry: Entry, schema: pa.Schema, size: int) -> Iterator[tuple[int, dict[str, pa.Array]]]:
    """Yield a data file's rows a few at a time: how many, and the schema's columns in the schema's types."""
    file, partition = _parquet(data), entry.get("partition") or {}
    names = [name for name in schema.names if name in file.schema_arrow.names and name not in partition]
    for rows in file.iter_batches(size, columns=names):
        yield len(rows), {field.name: _column(rows, partition, field).cast(field.type) for field in schema}


def _parquet(data: bytes) -> parquet.ParquetFile:
    return parquet.ParquetFile(pa.BufferReader(data), coerce_int96_timestamp_unit="us")


def _column(rows: pa.Table | pa.RecordBatch, partition: Entry, field: pa.Field) -> pa.Array | pa.ChunkedArray:
    if field.name in rows.column_names and field.name not in partition:
        return rows[field.name]
    return pa.repeat(pa.scalar(partition.get(field.name), field.type), len(rows))


def write(storage: Storage, rows: pa.Table, partition_by: Sequence[str], within: str = "") -> AddAction:
    """Write rows that are all of one partition, and return the action that adds their file."""
    partition = {name: _partition_value(rows[name][0]) for name in partition_by}
    longest = min(_FOLDER_LENGTH, _PATH_LENGTH // max(len(partition), 1))
    folders = [
        f"{quote(name, safe='')}={quote(value or NULL_FOLDER, safe='')}"[:longest] for name, value in partition.items()
    ]
    path = within + "/".join([*folders, f"part-{uuid.uuid4()}.parquet"])
    rows, buffer = rows.drop_columns(list(partition_by)), pa.BufferOutputStream()
    parquet.write_table(rows, buffer, compression="zstd", store_schema=False)
    storage.write(path, data := buffer.getvalue().to_pybytes())
    storage.sync([os.path.dirname(path)])
    return AddAction(path, len(data), partition, now(), True, _statistics(rows))


def has_own_name(path: str) -> bool:
    """Return whether `write` has named a file, which a crash may have kept out of the log."""
    return bool(re.fullmatch(r"part-[0-9a-f-]{36}\.parquet", os.path.basename(path)))


def removal(files: pa.Table, number: int) -> RemoveAction:
    """Return the action that removes a row of `Log.files`."""
    values = files["partition"][number].items() if "partition" in files.column_names else ()
    partition = {name: _partition_value(value) for name, value in values}
    path, size = (files[name][number].as_py() for name in ("path", "size_bytes"))
    return RemoveAction(unquote(path), True, now(), size, partition)


def in_log(path: str) -> str:
    """Return a file's path as the log spells it."""
    return quote(path, safe="/=")


def now() -> int:
    return time.time_ns() // 10**6


def _partition_value(value: pa.Scalar) -> str | None:
    if not value.is_valid:
        return None
    if not pa.types.is_timestamp(value.type):
        return str(value.cast(pa.string()).as_py())
    if value.type.tz:  # without its Z, a reader takes it for a time in its own zone
        return f"{_moment(value).isoformat('T', 'microseconds')}Z"
    return str(_moment(value).isoformat(" ", "microseconds"))


def _moment(value: pa.Scalar) -> Any:
    """Return a date, or a time in UTC without its zone. None outside the years that Delta can spell."""
    try:
        return (value if pa.types.is_date(value.type) else value.cast(pa.timestamp("us"))).as_py()
    except (OverflowError, ValueError):
        return None


def _statistics(rows: pa.Table) -> str:
    """Return the JSON of a file's row count and of each column's bounds and NULLs."""
    lows, highs, nulls = {}, {}, {}
    for name, column in zip(rows.column_names, rows.columns, strict=True):
        if pa.types.is_nested(column.type):
            continue
        nulls[name] = column.null_count
        if None not in (bounds := _bounds(column)):
            lows[name], highs[name] = bounds
    return json.dumps({"numRecords": len(rows), "minValues": lows, "maxValues": highs, "nullCount": nulls})


def _bounds(column: pa.ChunkedArray) -> tuple[Any, Any]:
    kind = column.type
    if not (pa.types.is_integer(kind) or pa.types.is_string(kind) or pa.types.is_temporal(kind)):
        return None, None
    low, high = compute.min_max(column).values()
    if pa.types.is_temporal(kind):
        zone = "Z" if getattr(kind, "tz", None) else ""
        first, last = (moment and moment.isoformat() + zone for moment in map(_moment, (low, high)))
        return first, last
    if pa.types.is_string(kind) and max(len(low.as_py() or ""), len(high.as_py() or "")) > _BOUND_LENGTH:
        return None, None
    return low.as_py(), high.as_py()
