"""Avro records to Arrow: a batch in one call of pyruhvro, or one by one with fastavro where that lacks a type."""

from __future__ import annotations

import contextlib
import functools
import io
import json
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute

from ...duck.engine import strings
from ...errors import missing_extra
from ...schema.resolution import resolved
from ..payloads import record_offsets
from . import schema
from .columns import plain_type, record_shape, typed
from .schema import RECURSION, Node

try:
    import fastavro
    import pyruhvro
except ImportError:
    raise missing_extra("avro", "Avro") from None

# pyruhvro lets an int overflow unseen. It has no bytes, but does not look into a string.
_STAND_INS = {"int": "long", "bytes": "string"}
# It does not tell where a record ended either. So each is followed by this, which must be found there.
_SEAL = 0x5EA1_0B1C_D0C5_A7E1
_CUT_OR_GARBLED = (EOFError, IndexError, OverflowError, MemoryError, RecursionError, TypeError, StopIteration)


def _long(number: int) -> bytes:
    fastavro.schemaless_writer(out := io.BytesIO(), "long", number)
    return out.getvalue()


_SEAL_BYTES = _long(_SEAL)


def _record(**fields: Node) -> Node:
    return Node("record", members=tuple(fields.items()))


def _batch_schema(item: Node) -> str:
    """Return the schema that reads consecutive records as one array, so that no Python object is made for each."""
    batch = _record(items=Node("array", members=(("item", item),)), seal=Node("long"))
    return json.dumps(schema.plain(batch, _STAND_INS))


def _suits_pyruhvro(node: Node) -> bool:
    is_empty = node.kind in ("record", "union") and not node.members
    return node.kind not in ("fixed", RECURSION) and not is_empty and all(_suits_pyruhvro(m) for _, m in node.members)


class AvroReader:
    """Reads the values of one Avro schema. A record's fields are the columns. Any other type is the one column `value`."""

    def __init__(self, texts: tuple[str, ...]) -> None:
        root = schema.parse(texts)
        self._root = root if root.kind == "record" and root.members else _record(value=root)
        self.shape = record_shape(self._root)
        self._sealed = _batch_schema(_record(record=self._root, seal=Node("long")))
        self._unsealed = _batch_schema(self._root)
        self._is_batched = False
        if _suits_pyruhvro(self._root):
            with contextlib.suppress(ValueError):  # it is stricter about names than some writers are
                self._is_batched = pyruhvro.avro_to_arrow_schema(self._sealed) is not None
        try:
            self._parsed = fastavro.parse_schema(schema.plain(self._root, {}))
        except (fastavro.schema.SchemaParseException, TypeError) as error:
            raise ValueError(str(error)) from None

    def read(self, values: pa.Array, columns: Collection[str] | None) -> pa.Table:
        if not self._is_batched:
            return self._of_objects([self._objects(value, 1)[0] for value in values.to_pylist()], columns)
        seal, nothing = strings([_SEAL_BYTES, b""]).view(pa.large_binary())
        sealed = compute.binary_join_element_wise(values, seal, nothing)
        data = memoryview(sealed.buffers()[2] or b"")[: record_offsets(sealed)[-1]]
        records, seals = self._batch(self._sealed, data, len(values)).flatten()
        if (np.frombuffer(seals.buffers()[1] or b"", np.int64, len(seals)) != _SEAL).any():
            raise _wrong_length()
        return self._of_arrays(records, columns)

    def read_block(self, data: bytes, count: int, columns: Collection[str] | None) -> pa.Table:
        """Return a row for each of `count` consecutive records."""
        if self._is_batched:
            return self._of_arrays(self._batch(self._unsealed, data, count), columns)
        return self._of_objects(self._objects(data, count), columns)

    def split(self, data: bytes, count: int) -> Iterator[bytes]:
        """Yield the records of a block, as far as they can be told apart."""
        stream = io.BytesIO(data)
        with contextlib.suppress(ValueError, *_CUT_OR_GARBLED):
            for _ in range(count):
                start = stream.tell()
                fastavro.schemaless_reader(stream, self._parsed, None, handle_unicode_errors="replace")
                yield data[start : stream.tell()]

    def _batch(self, batch_schema: str, data: bytes | memoryview, count: int) -> pa.Array:
        array = [_long(count), data] if count else []
        items, seal = pyruhvro.deserialize_array([b"".join([*array, b"\0", _SEAL_BYTES])], batch_schema).columns
        if seal[0].as_py() != _SEAL or len(items.values) != count:
            raise _wrong_length()
        return items.values

    def _objects(self, data: bytes, count: int) -> list[Any]:
        stream = io.BytesIO(data)
        try:
            records = [fastavro.schemaless_reader(stream, self._parsed, None) for _ in range(count)]
        except _CUT_OR_GARBLED:
            raise _wrong_length() from None
        if stream.tell() != len(data):
            raise _wrong_length()
        return records

    def _of_arrays(self, records: pa.Array, columns: Collection[str] | None) -> pa.Table:
        return resolved(self.shape, columns, lambda place: typed(records.field(place), self._root.members[place][1]))

    def _of_objects(self, records: list[Any], columns: Collection[str] | None) -> pa.Table:
        def values_of(place: int) -> pa.Array:
            key, node = self._root.members[place]
            return _column([record[key] for record in records], node)

        return resolved(self.shape, columns, values_of)


def _column(values: list[Any], node: Node) -> pa.Array:
    """Return a field's Python values as an array. A recursive type, which DuckDB cannot hold, is JSON text."""
    if node.holds(RECURSION):
        spell = functools.partial(json.dumps, ensure_ascii=False, default=lambda blob: blob.decode("latin-1"))
        return pa.array([None if value is None else spell(value) for value in values], pa.string())
    try:
        return typed(pa.array(values, plain_type(node)), node)
    except OverflowError as error:
        raise ValueError(str(error)) from None


def _wrong_length() -> ValueError:
    return ValueError("it is cut short, or has bytes left over")


@functools.lru_cache(maxsize=256)
def reader_of(texts: tuple[str, ...]) -> AvroReader:
    """Return the reader of the last schema, whose references come before it. Raises ValueError if one is not valid."""
    return AvroReader(texts)
