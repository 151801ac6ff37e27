"""Kafka messages as a payload."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from ...duck.engine import integers, joined, numbers, strings, strings_of
from ...formats.binary import bad_row
from ...formats.inference import Observer
from ...formats.payloads import (
    LINE,
    TEXT,
    Records,
    chosen,
    readable,
    record_offsets,
    show_json,
    texts_of,
    with_lines,
)
from .client import AT_ONCE, Address, Clients, kafka

OFFSET = "__ubik_offset"
METADATA = {"_key": "VARCHAR", "_partition": "BIGINT", "_offset": "BIGINT", "_timestamp": "TIMESTAMP"}
HEADER_BYTES = 5  # of a schema registry's framing: a zero, and a schema's id
FRAMED_HINT = "format='avro' or format='protobuf', and schema_registry"


class Fetched:
    """One partition's messages, taken apart as they come. Kept whole, they would keep the garbage collector busy."""

    def __init__(self, metadata: Collection[str]) -> None:
        self._metadata = metadata
        self._offsets = [np.empty(0, np.int64)]
        self._values: list[bytes] = []
        self._sizes: list[bytes] = []
        self._keys: list[Any] = []
        self._times: list[int | None] = []

    def add(self, messages: list[Any]) -> int:
        """Gives the size of their values. A tombstone's is empty."""
        values, sizes = joined(list(map(kafka.Message.value, messages)))
        self._values.append(values)
        self._sizes.append(sizes)
        offsets = np.arange(messages[0].offset(), messages[0].offset() + len(messages))
        has_gaps = offsets[-1] != messages[-1].offset()
        self._offsets.append(np.fromiter(map(kafka.Message.offset, messages), np.int64) if has_gaps else offsets)
        if "_key" in self._metadata:
            self._keys += map(kafka.Message.key, messages)
        if "_timestamp" in self._metadata:
            self._times += [ms * 1000 if kind else None for kind, ms in map(kafka.Message.timestamp, messages)]
        return len(values) + len(sizes)

    def table(self, partition: int) -> pa.Table:
        """OFFSET, TEXT and the metadata."""
        values = strings_of(b"".join(self._values), b"".join(self._sizes))
        offsets = integers(np.concatenate(self._offsets))
        keys = strings([(key or b"").decode(errors="backslashreplace").encode() for key in self._keys])
        times = integers([time or 0 for time in self._times]).view(pa.timestamp("us"))
        metadata = {
            "_key": _with_nulls(keys, self._keys),
            "_partition": integers(np.full(len(offsets), partition)),
            "_offset": offsets,
            "_timestamp": _with_nulls(times, self._times),
        }
        columns = [offsets, values, *(metadata[name] for name in self._metadata)]
        return pa.Table.from_arrays(columns, [OFFSET, TEXT, *self._metadata])


def _with_nulls(column: pa.Array, values: list[Any]) -> pa.Array:
    present = np.packbits(np.array([value is not None for value in values], bool), bitorder="little")
    return pa.Array.from_buffers(column.type, len(column), [pa.py_buffer(present), *column.buffers()[1:]])


def table_of(messages: Iterable[Any], partition: int, metadata: Collection[str]) -> pa.Table:
    fetched, rest = Fetched(metadata), iter(messages)
    while some := list(itertools.islice(rest, AT_ONCE)):
        fetched.add(some)
    return fetched.table(partition)


def _starts_with_zero(values: pa.Array) -> np.ndarray:
    offsets, data = record_offsets(values), np.frombuffer(values.buffers()[2] or b"\0", np.uint8)
    return np.asarray((np.diff(offsets) > 0) & (data.take(offsets[:-1], mode="clip") == 0))


def schema_ids(values: pa.Array) -> np.ndarray:
    """Negative for a value that is not framed."""
    offsets, data = record_offsets(values), np.frombuffer(values.buffers()[2] or b"\0", np.uint8)
    starts, ids = offsets[:-1], np.full(len(values), -1)
    is_framed = (np.diff(offsets) >= HEADER_BYTES) & _starts_with_zero(values)
    ids[is_framed] = data[starts[is_framed, None] + np.arange(1, HEADER_BYTES)].view(">i4")[:, 0]
    return ids


@dataclass(frozen=True)
class Messages:
    """One partition's messages from `start` to before `end`. A line is an offset."""

    kind: ClassVar[str] = "json"
    partition: int
    start: int
    end: int
    fetched: pa.Table = field(default=None, repr=False)

    @property
    def messages(self) -> pa.Table:
        return self.fetched

    def records(self, columns: Collection[str] = ()) -> Records:
        messages = self.messages
        values, lines = texts_of(messages), numbers(messages[OFFSET]) - self.start
        sizes, is_binary = np.diff(record_offsets(values)), _starts_with_zero(values)
        filled = np.flatnonzero((sizes > 0) & ~is_binary)
        texts = values if len(filled) == len(values) else values.take(integers(filled))
        records = Records(with_lines(texts, lines[filled]), self.end - self.start)
        records.tombstones = len(values) - int(np.count_nonzero(sizes))
        for place in np.flatnonzero(is_binary).tolist():
            cause = f"it is not JSON, but starts like a schema registry's framing, which needs {FRAMED_HINT}"
            records.bad.append(bad_row(lines[place], cause, values.view(pa.large_binary())[place].as_py()))
        records.table = self._with_metadata(records.table, lines, self._metadata_among(columns))
        return records

    def _metadata_among(self, columns: Collection[str]) -> list[str]:
        return [name for name in METADATA if name in columns and name in self.messages.column_names]

    def _with_metadata(self, rows: pa.Table, lines: np.ndarray, names: list[str]) -> pa.Table:
        """`lines` are those of all the messages, and the rows are on some of them."""
        for name in names:
            kept = integers(np.searchsorted(lines, numbers(rows[LINE])))
            rows = rows.append_column(name, self.messages[name].take(kept))
        return rows

    def texts(self) -> pa.Table:
        return readable(self.records()).table

    def show(self, observer: Observer, lines: Collection[int] | None = None) -> None:
        show_json(chosen(self.texts(), lines), observer)
        observer.offer(METADATA)


@dataclass(frozen=True)
class OffsetRange(Messages):
    """Messages that the worker fetches for itself."""

    metadata: Collection[str] = field(kw_only=True)
    address: Address = field(kw_only=True)
    config: tuple[tuple[str, Any], ...] = field(kw_only=True, repr=False)

    @functools.cached_property
    def messages(self) -> pa.Table:
        clients, consumer = _reader(self.address, self.config)
        with clients.reporting():
            messages = clients.read_range(consumer, self.partition, self.start, self.end, patience=600)
            return table_of(messages, self.partition, self.metadata)


@functools.lru_cache(maxsize=1)
def _reader(address: Address, config: tuple[tuple[str, Any], ...]) -> tuple[Clients, Any]:
    clients = Clients(address, dict(config), "SOURCE_ERROR")
    return clients, clients.consumer("ubik-duck")
