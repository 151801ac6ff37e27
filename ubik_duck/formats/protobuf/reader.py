"""Protobuf messages to Arrow. Google's parser reads a batch in one call, and only the wanted fields are taken from it."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute

from ...duck.engine import strings
from ...duck.quoting import unique
from ...errors import missing_extra
from ...schema.lineage import Shape
from ...schema.resolution import resolved, struct_of
from ..payloads import record_offsets

try:
    from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory
    from google.protobuf.descriptor import FieldDescriptor

    from . import well_known
except ImportError:
    raise missing_extra("protobuf", "Protobuf") from None

_INTEGERS = {
    FieldDescriptor.CPPTYPE_INT32: pa.int32(),
    FieldDescriptor.CPPTYPE_INT64: pa.int64(),
    FieldDescriptor.CPPTYPE_UINT32: pa.uint32(),
    FieldDescriptor.CPPTYPE_UINT64: pa.uint64(),
}
_SCALARS = _INTEGERS | {
    FieldDescriptor.CPPTYPE_FLOAT: pa.float32(),
    FieldDescriptor.CPPTYPE_DOUBLE: pa.float64(),
    FieldDescriptor.CPPTYPE_BOOL: pa.bool_(),
    FieldDescriptor.CPPTYPE_STRING: pa.string(),
}
Enclosing = frozenset[str]  # the names of the messages that a field lies within


class ProtobufReader:
    """Reads the messages of one type. Their fields are the columns."""

    def __init__(self, kind: Any) -> None:
        self._fields, self._enclosing = list(kind.fields), frozenset([kind.full_name])
        self._parse = message_factory.GetMessageClass(_batch_of(kind)).FromString
        self.shape = _record_shape(kind, self._enclosing)

    def read(self, values: pa.Array, columns: Collection[str] | None) -> pa.Table:
        try:
            messages = self._parse(_as_batch(values)).items  # a list of them would keep the garbage collector busy
            return resolved(self.shape, columns, lambda place: _field(messages, self._fields[place], self._enclosing))
        except (message.Error, OverflowError) as error:
            raise ValueError(str(error)) from None


def _batch_of(kind: Any) -> Any:
    """Return a message type with the one field `items`, which repeats this type."""
    file = descriptor_pb2.FileDescriptorProto(name="__ubik_batch.proto", dependency=[kind.file.name])
    items = file.message_type.add(name="__UbikBatch").field.add(name="items", number=1, type_name=f".{kind.full_name}")
    items.label, items.type = items.LABEL_REPEATED, items.TYPE_MESSAGE
    kind.file.pool.Add(file)
    return kind.file.pool.FindMessageTypeByName("__UbikBatch")


def _as_batch(values: pa.Array) -> bytes:
    """Return the values end to end, each after the tag of field 1 and its length, as a varint of five bytes."""
    lengths, leads = compute.binary_length(values).to_numpy(), np.full((len(values), 6), 0x0A, np.uint8)
    leads[:, 1:] = (lengths[:, None] >> np.arange(0, 35, 7)) & 127 | [128, 128, 128, 128, 0]
    fixed = pa.Array.from_buffers(pa.binary(6), len(values), [None, pa.py_buffer(leads.tobytes())])
    (nothing,) = strings([b""]).view(pa.large_binary())
    items = compute.binary_join_element_wise(fixed.cast(pa.large_binary()), values, nothing)
    return bytes(memoryview(items.buffers()[2] or b"")[: record_offsets(items)[-1]])


def _is_map(field: Any) -> bool:
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


def _record_shape(kind: Any, enclosing: Enclosing) -> Shape:
    members = []
    for name, field in zip(unique([field.name for field in kind.fields]), kind.fields, strict=True):
        # A number that comes back with another kind of value is another field.
        holds = 0 if field.cpp_type in _INTEGERS else field.cpp_type
        marks = frozenset([f"{kind.full_name}:{field.number}:{holds}"])
        members.append(replace(_field_shape(field, enclosing), name=name, marks=marks))
    return Shape("record", tuple(members))


def _field_shape(field: Any, enclosing: Enclosing) -> Shape:
    if _is_map(field):
        return Shape("map", (_field_shape(field.message_type.fields_by_name["value"], enclosing),))
    kind, shape = field.message_type, Shape()
    if kind and kind.fields and kind.full_name not in enclosing and kind.full_name not in well_known.COLUMNS:
        shape = Shape() if _is_wrapper(kind) else _record_shape(kind, enclosing | {kind.full_name})
    return Shape("list", (shape,)) if field.is_repeated else shape


def _is_wrapper(kind: Any) -> bool:
    return bool(kind.file.name == "google/protobuf/wrappers.proto")


def _field(messages: Sequence[Any], field: Any, enclosing: Enclosing) -> pa.Array:
    """Return the field's value in each message. One that can be absent is NULL then, unless it declares a default."""
    get = operator.attrgetter(field.name)
    if _is_map(field):
        # Protobuf gives entries no order, and its parser's differs from run to run.
        maps, entry = list(map(get, messages)), field.message_type.fields_by_name
        keys = [sorted(each, key=_key_order) for each in maps]
        items = [each[key] for each, own in zip(maps, keys, strict=True) for key in own]
        flat = _values(list(itertools.chain.from_iterable(keys)), entry["key"], enclosing)
        return pa.MapArray.from_arrays(_offsets(keys), flat, _values(items, entry["value"], enclosing))
    if field.is_repeated:
        lists = list(map(get, messages))
        items = list(itertools.chain.from_iterable(lists))
        return pa.ListArray.from_arrays(_offsets(lists), _values(items, field, enclosing))
    if not field.has_presence or field.has_default_value:
        return _values(list(map(get, messages)), field, enclosing)
    is_set = list(map(operator.methodcaller("HasField", field.name), messages))
    values = _values(list(map(get, itertools.compress(messages, is_set))), field, enclosing)
    if len(values) == len(messages):
        return values
    return values.take(pa.array(np.cumsum(is_set) - 1, mask=np.logical_not(is_set)))


def _key_order(key: int | str | bytes) -> int | bytes:
    return key.encode() if isinstance(key, str) else key  # proto2 gives bytes for text that is not UTF-8


def _offsets(lists: Sequence[Collection[object]]) -> pa.Array:
    return pa.array([0, *itertools.accumulate(map(len, lists))], pa.int32())


def _values(values: list[Any], field: Any, enclosing: Enclosing) -> pa.Array:
    """Return single values of the field's type as an array."""
    if enum := field.enum_type:
        names = {each.number: each.name for each in reversed(enum.values)}
        return pa.array([names.get(number) or str(number) for number in values], pa.string())
    if not (kind := field.message_type):
        return pa.array(values, pa.binary() if field.type == field.TYPE_BYTES else _SCALARS[field.cpp_type])
    if kind.full_name in well_known.COLUMNS:
        return well_known.COLUMNS[kind.full_name](values)
    if kind.full_name in enclosing:  # no type of DuckDB's can hold itself
        return well_known.as_json(values)
    members = [_field(values, member, enclosing | {kind.full_name}) for member in kind.fields]
    if _is_wrapper(kind):
        return members[0]
    return struct_of([member.name for member in kind.fields], members, pa.array(np.zeros(len(values), bool)))


@functools.lru_cache(maxsize=256)
def reader_of(descriptors: bytes, indexes: tuple[int, ...]) -> ProtobufReader:
    """Return the reader of the message type to which the indexes lead, within the last file.

    Raises ValueError if there is none.
    """
    pool, files = descriptor_pool.DescriptorPool(), descriptor_pb2.FileDescriptorSet.FromString(descriptors).file
    name, messages = files[-1].package, files[-1].message_type
    for index in indexes:
        if not 0 <= index < len(messages) or messages[index].options.map_entry:
            raise ValueError(f"it has no message at the indexes {list(indexes)}")
        name, messages = f"{name}.{messages[index].name}", messages[index].nested_type
    try:
        for file in files:
            pool.Add(file)
        return ProtobufReader(pool.FindMessageTypeByName(name.removeprefix(".")))
    except (TypeError, KeyError) as error:
        raise ValueError(str(error)) from None
