"""Confluent's framing: the id of the writer's schema, for Protobuf the message's indexes, and then the record."""

from __future__ import annotations

import json
import uuid
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from pyarrow import compute

from ...duck.engine import integers, numbers, optional_strings
from ...duck.quoting import fold
from ...errors import describe
from ...formats import binary
from ...formats.changes import CHANGE
from ...formats.payloads import LINE, Records, no_rows, record_offsets, texts_of
from ...schema.inference import Observer
from .messages import ID_BYTES, METADATA, OFFSET, Messages, schema_ids
from .upserts import DELETED, fields_in, named

_MOST_INDEX_BYTES = 200


def header(schema_id: int) -> bytes:
    return b"\0" + schema_id.to_bytes(4)


def id_in(framing: bytes) -> int | str:
    """Return the number or the GUID by which a registry knows the schema."""
    written = framing[1 : ID_BYTES[framing[0]]]
    return str(uuid.UUID(bytes=written)) if framing[0] else int.from_bytes(written)


@dataclass(frozen=True)
class AvroWriter:
    texts: tuple[str, ...]

    def reader(self, value: bytes) -> tuple[binary.Reader, int]:
        """Return the reader of a message, and the length of its framing. Raise ValueError if there is none."""
        from ...formats.avro.reader import reader_of

        return reader_of(self.texts), ID_BYTES[value[0]]


@dataclass(frozen=True)
class ProtobufWriter:
    descriptors: bytes

    def reader(self, value: bytes) -> tuple[binary.Reader, int]:
        from ...formats.protobuf.reader import reader_of

        indexes, lead = list[int](), value[:_MOST_INDEX_BYTES]
        try:
            count, end = binary.read_long(lead, ID_BYTES[value[0]])
            while len(indexes) != count:
                index, end = binary.read_long(lead, end)
                indexes.append(index)
        except IndexError:
            raise ValueError("the message's indexes are cut short") from None
        return reader_of(self.descriptors, tuple(indexes) or (0,)), end


Writer = AvroWriter | ProtobufWriter | str  # a schema that can be sent to a worker, or why there is none


@dataclass(frozen=True)
class FramedMessages(Messages):
    """Avro or Protobuf messages, with the schemas that they were written by."""

    kind: ClassVar[str] = "typed"
    writers: Mapping[bytes, Writer] = field(kw_only=True, repr=False)  # for each id among them
    key_fields: tuple[str, ...] = field(kw_only=True)  # the columns that a tombstone takes from its key

    def _groups(self, values: pa.Array) -> Iterator[tuple[np.ndarray, binary.Reader | str, int]]:
        """Yield the places of messages that are framed alike, their reader or why there is none, and the framing's length."""
        is_unframed = np.diff(record_offsets(values)) > 0
        for schema, places in schema_ids(values).items():
            is_unframed[places] = False
            if isinstance(writer := self.writers[schema], str):
                yield places, writer, 0
                continue
            while len(places):
                first = values[int(places[0])].as_py()
                try:
                    reader, length = writer.reader(first)
                except ValueError as error:
                    yield places[:1], f"its schema {id_in(schema)} cannot be used ({describe(error)})", 0
                    places = places[1:]
                    continue
                is_alike = _start_with(values, places, first[:length])
                yield places[is_alike], reader, length
                places = places[~is_alike]
        yield np.flatnonzero(is_unframed), "it lacks a schema registry's framing", 0

    def records(self, columns: Collection[str] | None = None) -> Records:
        values, lines = texts_of(self.messages).view(pa.large_binary()), numbers(self.messages[OFFSET]) - self.start
        metadata = self._metadata_among(columns or ())
        tables, causes = self._decoded(values, lines, columns and _without(columns, metadata))
        bad = [
            binary.bad_row(line, cause, values[int(np.searchsorted(lines, line))].as_py())
            for line, cause in sorted(causes.items())
        ]
        tombstones = lines[np.diff(record_offsets(values)) == 0]
        if CHANGE in metadata and len(tombstones):
            deletes = list(self._deleted_keys(lines, tombstones, columns or ()))
            tombstones = np.setdiff1d(tombstones, np.concatenate([lines[:0], *(numbers(t[LINE]) for t in deletes)]))
            tables += deletes
        first, *others = [self._with_metadata(table, lines, metadata) for table in tables] or [no_rows()]
        return self._with_tombstones(Records(first, self.end - self.start, bad, others=others), tombstones)

    def _decoded(
        self, values: pa.Array, lines: np.ndarray, fields: Collection[str] | None
    ) -> tuple[list[pa.Table], dict[int, str]]:
        """Return tables of the values that can be decoded, and by their lines why the others cannot."""
        tables, causes = [], dict[int, str]()
        for places, reader, length in self._groups(values):
            if isinstance(reader, str):
                causes |= dict.fromkeys(lines[places].tolist(), reader)
                continue
            group = values if len(places) == len(values) else values.take(integers(places))
            found, failed = binary.salvage(reader, compute.binary_slice(group, length, 2**31), lines[places], fields)
            tables += found
            causes |= failed
        return tables, causes

    def _deleted_keys(self, lines: np.ndarray, tombstones: np.ndarray, columns: Collection[str]) -> Iterator[pa.Table]:
        """Yield tables of `key_fields` for the tombstones whose keys have them, be those framed or text."""
        if not self.key_fields:
            yield binary.numbered(pa.table({}), tombstones)
            return
        spelled = {fold(name): name for name in columns}
        fields = [spelled.get(fold(name), name) for name in self.key_fields]
        keys = keys_of(self.messages).view(pa.large_binary())
        tables, undecoded = self._decoded(keys, lines, None)  # by name, as a key's field numbers are its own
        for table in tables:
            found = {name: table[name] for name in table.column_names if name != LINE}
            is_bare = list(found) == ["value"]  # as an Avro schema that is no record gives
            if taken := named({fields[0]: found["value"]} if is_bare else found, fields):
                yield binary.numbered(pa.table(taken), numbers(table[LINE]))
        texts = {line: keys[int(np.searchsorted(lines, line))].as_py() for line in sorted(undecoded)}
        if records := {line: record for line, text in texts.items() if (record := fields_in(text, fields))}:
            cells = {name: optional_strings([_cell(record[name]) for record in records.values()]) for name in fields}
            yield binary.numbered(pa.table(cells), np.array(list(records)))

    def texts(self) -> pa.Table:
        return binary.as_json(self.records())

    def show(self, observer: Observer, lines: Collection[int] | None = None) -> None:
        for _, reader, _ in self._groups(texts_of(self.messages).view(pa.large_binary())):
            if not isinstance(reader, str):
                binary.show_columns(reader, observer)
        observer.offer(METADATA)


def keys_of(messages: pa.Table) -> pa.Array:
    """Return the keys that are to be decoded, and an empty one for any other message."""
    return messages[DELETED].combine_chunks()


def _cell(value: Any) -> bytes | None:
    return None if value is None else (value if isinstance(value, str) else json.dumps(value)).encode()


def _without(columns: Collection[str], names: Collection[str]) -> Collection[str]:
    """Return the other columns, as a Schema if they came as one."""
    kept = [name for name in columns if name not in names]
    return {name: columns[name] for name in kept} if isinstance(columns, Mapping) else kept


def _start_with(values: pa.Array, places: np.ndarray, framing: bytes) -> np.ndarray:
    """Return whether the values in these places, which are known to have its id, start with the framing."""
    offsets, data = record_offsets(values), np.frombuffer(values.buffers()[2], np.uint8)
    starts = offsets[places]
    is_alike = offsets[places + 1] - starts >= len(framing)
    for at in range(ID_BYTES[framing[0]], len(framing)):
        is_alike &= data.take(starts + at, mode="clip") == framing[at]
    return np.asarray(is_alike)
