"""Kafka messages as a payload."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from ...duck.engine import integers, joined, numbers, optional_strings, rows_where, strings, strings_of, with_nulls
from ...duck.quoting import fold
from ...formats.binary import bad_row
from ...formats.changes import CHANGE, DELETE, KEY
from ...formats.payloads import (
    LINE,
    TEXT,
    BadRow,
    Records,
    chosen,
    readable,
    record_offsets,
    show_json,
    texts_of,
    with_lines,
)
from ...options import Options
from ...schema.inference import Observer
from .address import TopicAddress
from .client import AT_ONCE, Clients, kafka
from .upserts import as_upserts, identities, keyless_delete

OFFSET = "__ubik_offset"
METADATA = {
    "_key": "VARCHAR",
    "_topic": "VARCHAR",
    "_partition": "BIGINT",
    "_offset": "BIGINT",
    "_timestamp": "TIMESTAMP",
    "_headers": "MAP(VARCHAR, VARCHAR)",
}
# A schema registry's framing starts with a schema's id: a zero and a number, or a one and a GUID.
ID_BYTES = {0: 5, 1: 17}
FRAMED_HINT = "schema_registry, and format='avro' or format='protobuf' unless they are JSON"
_TOMBSTONE_FIX = (
    "Give changelog='upsert', so that each message replaces the row of its key and a tombstone deletes that, "
    "or changelog='none', so that each is one more row and tombstones are ignored"
)
_ID_HEADER, _KEY_ID_HEADER = "__value_schema_id", "__key_schema_id"
_BEFORE_JSON = re.compile(rb"(\x00.{4}|\x01.{16})(?=\s*\{)", re.DOTALL)


def with_framing(message: Any) -> bytes | None:
    """Return a message's value, after its framing if that came in a header."""
    value: bytes | None = message.value()
    for name, framing in reversed(message.headers() or ()):
        if name == _ID_HEADER and framing and value is not None:
            return bytes(framing + value)
    return value


def without_framing(message: Any) -> bytes | None:
    """Return a message's value, less any framing before a JSON object, which needs no schema to be read."""
    return _unframed_json(message.value())


def _unframed_json(value: bytes | None) -> bytes | None:
    framing = value and value[0] in ID_BYTES and _BEFORE_JSON.match(value)
    return value[framing.end() :] if value and framing else value


def _bare_key(message: Any) -> bytes | None:
    """Return a key of Debezium's without its schema's id, which may change while the row stays."""
    key: bytes | None = message.key()
    return key[ID_BYTES.get(key[0], 0) :] if key and _KEY_ID_HEADER not in dict(message.headers() or ()) else key


@dataclass(frozen=True)
class Parts:
    """What a job takes of each message."""

    address: TopicAddress
    metadata: Collection[str]
    value: Callable[[Any], bytes | None] | None  # unless it is taken as it is
    changelog: str | None
    key: tuple[str, ...]  # the columns that the user has named for one

    @staticmethod
    def of(address: TopicAddress, options: Options, named: Collection[str]) -> Parts:
        key, is_framed = options.key or (), options.format in ("avro", "protobuf")
        metadata = tuple(name for name in METADATA if name in named or name in map(fold, key))
        value = with_framing if is_framed else without_framing if options.schema_registry else None
        return Parts(address, metadata, value, options.changelog, key)

    @property
    def is_framed(self) -> bool:
        return self.value is with_framing

    @property
    def is_keyed(self) -> bool:
        return self.changelog in ("upsert", "debezium")

    @property
    def key_fields(self) -> tuple[str, ...]:
        """The columns of `key` that a tombstone has only in its message's key."""
        return tuple(name for name in self.key if fold(name) not in METADATA)


class Fetched:
    """One partition's messages, taken apart as they come. Kept whole, they would keep the garbage collector busy."""

    def __init__(self, parts: Parts) -> None:
        self._metadata, self._value, self._parts = parts.metadata, parts.value or kafka.Message.value, parts
        self._offsets = [np.empty(0, np.int64)]
        self._values: list[bytes] = []
        self._sizes: list[bytes] = []
        self._keys: list[Any] = []
        self._bare_keys: list[bytes | None] = []
        self._times: list[int | None] = []
        self._headers: list[dict[str, Any]] = []

    def add(self, messages: list[Any]) -> int:
        """Take these messages apart, and return the size of their values. A tombstone's is empty."""
        values, sizes = joined(list(map(self._value, messages)))
        self._values.append(values)
        self._sizes.append(sizes)
        offsets = np.arange(messages[0].offset(), messages[0].offset() + len(messages))
        has_gaps = offsets[-1] != messages[-1].offset()
        self._offsets.append(np.fromiter(map(kafka.Message.offset, messages), np.int64) if has_gaps else offsets)
        if "_key" in self._metadata or self._parts.is_keyed:
            self._keys += map(kafka.Message.key, messages)
        if self._parts.changelog == "debezium":
            self._bare_keys += map(_bare_key, messages)
        if "_timestamp" in self._metadata:
            self._times += [ms * 1000 if kind else None for kind, ms in map(kafka.Message.timestamp, messages)]
        if "_headers" in self._metadata:
            self._headers += [dict(message.headers() or ()) for message in messages]  # the last of a name counts
        return len(values) + len(sizes)

    def table(self, number: int) -> pa.Table:
        """Return the messages as the columns OFFSET, TEXT, the metadata, and those of a changelog."""
        parts, (topic, partition) = self._parts, self._parts.address.locate(number)
        values = strings_of(b"".join(self._values), b"".join(self._sizes))
        offsets = integers(np.concatenate(self._offsets))
        metadata: dict[str, Callable[[], pa.Array]] = {
            "_key": lambda: _as_texts(self._keys),
            "_topic": lambda: strings([topic.encode()] * len(offsets)),
            "_partition": lambda: integers(np.full(len(offsets), partition)),
            "_offset": lambda: offsets,
            "_timestamp": lambda: _as_times(self._times),
            "_headers": lambda: _as_maps(self._headers),
        }
        columns = [offsets, values, *(metadata[name]() for name in self._metadata)]
        table = pa.Table.from_arrays(columns, [OFFSET, TEXT, *self._metadata])
        if parts.is_keyed:
            scope = topic if parts.address.has_several else None
            own = self._bare_keys if parts.changelog == "debezium" else self._keys
            table = table.append_column(KEY, _as_texts(own if parts.key else identities(own, scope)))
        if parts.changelog != "upsert":
            return table
        keys = list(map(_unframed_json, self._keys)) if parts.value is without_framing else self._keys
        return as_upserts(table, keys, parts.key_fields, is_json=not parts.is_framed)


def _as_texts(values: Iterable[bytes | None]) -> pa.Array:
    return optional_strings([value and value.decode(errors="backslashreplace").encode() for value in values])


def _as_times(micros: list[int | None]) -> pa.Array:
    return with_nulls(integers([time or 0 for time in micros]).view(pa.timestamp("us")), micros)


def _as_maps(headers: list[dict[str, Any]]) -> pa.Array:
    offsets = integers(np.cumsum([0, *map(len, headers)])).cast(pa.int32())
    names = strings([name.encode() for each in headers for name in each])
    return pa.MapArray.from_arrays(offsets, names, _as_texts(value for each in headers for value in each.values()))


def table_of(messages: Iterable[Any], partition: int, parts: Parts) -> pa.Table:
    fetched, rest = Fetched(parts), iter(messages)
    while some := list(itertools.islice(rest, AT_ONCE)):
        fetched.add(some)
    return fetched.table(partition)


def _first_bytes(values: pa.Array) -> np.ndarray:
    """Return each value's first byte, or 255 if it is empty."""
    offsets, data = record_offsets(values), np.frombuffer(values.buffers()[2] or b"\0", np.uint8)
    return np.where(np.diff(offsets) > 0, data.take(offsets[:-1], mode="clip"), 255)


def schema_ids(values: pa.Array) -> dict[bytes, np.ndarray]:
    """Return the places of the values that are framed, by their schema's id."""
    offsets, data = record_offsets(values), np.frombuffer(values.buffers()[2] or b"\0", np.uint8)
    found, first_bytes = {}, _first_bytes(values)
    for first, length in ID_BYTES.items():
        places = np.flatnonzero((first_bytes == first) & (np.diff(offsets) >= length))
        ids = data[offsets[places, None] + np.arange(length)].view(f"V{length}")[:, 0]
        while len(places):
            is_same = ids == ids[0]
            found[ids[0].tobytes()], places, ids = places[is_same], places[~is_same], ids[~is_same]
    return found


@dataclass(frozen=True)
class Messages:
    """One partition's messages from `start` to before `end`. A line is an offset."""

    kind: ClassVar[str] = "json"
    partition: int
    start: int
    end: int
    fetched: pa.Table = field(default=None, repr=False)
    takes_tombstones: bool = field(default=True, kw_only=True)  # or else each is a bad row

    @property
    def messages(self) -> pa.Table:
        return self.fetched

    def records(self, columns: Collection[str] = ()) -> Records:
        messages = self.messages
        values, lines = texts_of(messages), numbers(messages[OFFSET]) - self.start
        sizes, is_binary = np.diff(record_offsets(values)), _first_bytes(values) < len(ID_BYTES)
        filled = np.flatnonzero((sizes > 0) & ~is_binary)
        texts = values if len(filled) == len(values) else values.take(integers(filled))
        records = Records(with_lines(texts, lines[filled]), self.end - self.start)
        for place in np.flatnonzero(is_binary).tolist():
            cause = f"it is not JSON, but starts like a schema registry's framing, and such messages need {FRAMED_HINT}"
            records.bad.append(bad_row(lines[place], cause, values.view(pa.large_binary())[place].as_py()))
        records.table = self._with_metadata(records.table, lines, self._metadata_among(columns))
        return self._with_tombstones(records, lines[sizes == 0])

    def _with_tombstones(self, records: Records, lines: np.ndarray) -> Records:
        """Return the records with the tombstones on these lines, which have given no row."""
        if not self.takes_tombstones:
            bad = [BadRow(line, "it is a tombstone", raw="", fix=_TOMBSTONE_FIX) for line in lines.tolist()]
        elif CHANGE in self.messages.column_names:
            bad = list(map(keyless_delete, lines.tolist()))
        else:
            return replace(records, tombstones=len(lines))
        deleted = np.setdiff1d(self._deletes, lines)
        return replace(records, bad=[*records.bad, *bad], tombstones=len(deleted))

    @property
    def _deletes(self) -> np.ndarray:
        """The lines of the upserts that delete a row."""
        if CHANGE not in self.messages.column_names:
            return np.empty(0, np.int64)
        return np.asarray(numbers(self.messages[OFFSET])[numbers(self.messages[CHANGE]) == DELETE] - self.start)

    def _metadata_among(self, columns: Collection[str]) -> list[str]:
        return [name for name in (*METADATA, KEY, CHANGE) if name in columns and name in self.messages.column_names]

    def _with_metadata(self, rows: pa.Table, lines: np.ndarray, names: list[str]) -> pa.Table:
        """Return the rows with these metadata columns.

        `lines` are those of all the messages, of which the rows are some.
        """
        for name in names:
            kept = integers(np.searchsorted(lines, numbers(rows[LINE])))
            rows = rows.append_column(name, self.messages[name].take(kept))
        return rows

    def texts(self) -> pa.Table:
        """Return the values. A delete's is made of its key, which says nothing of the columns' types."""
        texts = readable(self.records()).table
        return rows_where(texts, ~np.isin(numbers(texts[LINE]), self._deletes))

    def show(self, observer: Observer, lines: Collection[int] | None = None) -> None:
        show_json(chosen(self.texts(), lines), observer)
        observer.offer(METADATA)


@dataclass(frozen=True)
class OffsetRange(Messages):
    """Messages that the worker fetches for itself."""

    parts: Parts = field(kw_only=True)
    config: tuple[tuple[str, Any], ...] = field(kw_only=True, repr=False)

    @functools.cached_property
    def messages(self) -> pa.Table:
        clients, consumer = _reader(self.parts.address, self.config)
        with clients.reporting():
            messages = clients.read_range(consumer, self.partition, self.start, self.end, patience=600)
            return table_of(messages, self.partition, self.parts)


@functools.lru_cache(maxsize=1)
def _reader(address: TopicAddress, config: tuple[tuple[str, Any], ...]) -> tuple[Clients, Any]:
    clients = Clients(address, dict(config), "SOURCE_ERROR")
    return clients, clients.consumer("ubik-duck")
