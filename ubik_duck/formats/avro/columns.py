"""Converts arrays that were decoded by a plain Avro schema to the types that the writer's schema means."""

from __future__ import annotations

import decimal
from dataclasses import replace

import numpy as np
import pyarrow as pa
from pyarrow import compute

from ...duck.quoting import unique
from ...schema.lineage import Shape
from ...schema.resolution import struct_of, with_items
from ..binary import CONNECT_NAME
from ..parquet import intervals
from .schema import RECURSION, Node

_PLAIN = {
    "null": pa.null(),
    "boolean": pa.bool_(),
    "int": pa.int32(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "string": pa.string(),
    "enum": pa.string(),
    "bytes": pa.binary(),
    "fixed": pa.binary(),
}
# What the number counts, and the type that DuckDB is given.
_TIMES = {
    ("int", "date"): (pa.date32(), pa.date32()),
    ("int", "time-millis"): (pa.time32("ms"), pa.time64("us")),
    ("long", "time-micros"): (pa.time64("us"), pa.time64("us")),
    ("long", "timestamp-millis"): (pa.timestamp("ms", "UTC"), pa.timestamp("us", "UTC")),
    ("long", "timestamp-micros"): (pa.timestamp("us", "UTC"), pa.timestamp("us", "UTC")),
    ("long", "timestamp-nanos"): (pa.timestamp("ns"), pa.timestamp("ns")),
    ("long", "local-timestamp-millis"): (pa.timestamp("ms"), pa.timestamp("us")),
    ("long", "local-timestamp-micros"): (pa.timestamp("us"), pa.timestamp("us")),
    ("long", "local-timestamp-nanos"): (pa.timestamp("ns"), pa.timestamp("ns")),
}
_MOST_DIGITS, _DECIMAL_BYTES = 38, 16


def plain_type(node: Node) -> pa.DataType:
    """Return the Arrow type for the Python values that a node's plain schema decodes to."""
    match node.kind:
        case "record":
            return pa.struct((name, plain_type(member)) for name, member in node.members)
        case "union" if len(node.branches) > 1:
            return pa.struct((name, plain_type(branch)) for name, branch in node.branches)
        case "union":
            return plain_type(node.branches[0][1]) if node.branches else pa.null()
        case "array":
            return pa.list_(plain_type(node.item))
        case "map":
            return pa.map_(pa.string(), plain_type(node.item))
    return _PLAIN[node.kind]


def record_shape(record: Node) -> Shape:
    """Return the shape of a record's columns. One that holds a recursive type is JSON text."""
    members = []
    for name, (own, node) in zip(unique([name for name, _ in record.members]), record.members, strict=True):
        marks = frozenset([name.lower(), *record.aliases.get(own, ())])
        members.append(replace(Shape() if node.holds(RECURSION) else _shape(node), name=name, marks=marks))
    return Shape("record", tuple(members), label=record.label)


def _shape(node: Node) -> Shape:
    match node.kind:
        case "record" if node.members:
            return record_shape(node)
        case "union" if len(node.branches) > 1:
            return Shape("union", tuple(replace(_shape(branch), name=name) for name, branch in node.branches))
        case "union" if node.branches:
            return _shape(node.branches[0][1])
        case "array" | "map":
            return Shape("list" if node.kind == "array" else "map", (_shape(node.item),), label=node.label)
    return Shape(label=node.label)


def typed(array: pa.Array, node: Node) -> pa.Array:
    """Return a decoded array with its logical types applied. Raises ValueError if a value is beyond its type."""
    match node.kind:
        case "record":
            return _struct(list(node.members), _fields(array), array.is_null())
        case "union":
            return _union(array, node)
        case "array" | "map":
            return with_items(array, lambda items: typed(items, node.item))
    array, logical = array.cast(_PLAIN[node.kind]), str(node.attributes.get("logicalType"))
    if times := _TIMES.get((node.kind, logical)):
        return array.view(times[0]).cast(times[1])
    if logical == "decimal" and node.kind in ("bytes", "fixed"):
        return _decimals(array, node.attributes.get("precision"), node.attributes.get("scale", 0))
    if logical == "duration" and node.attributes.get("size") == 12:
        return intervals(array.cast(pa.binary(12)))
    return array


def _fields(struct: pa.Array) -> list[pa.Array]:
    """Return its members as they are. `flatten` aborts the process if it has to put a NULL into a union."""
    return [struct.field(place) for place in range(struct.type.num_fields)]


def _struct(members: list[tuple[str, Node]], arrays: list[pa.Array], nulls: pa.Array) -> pa.Array:
    converted = [typed(array, member) for array, (_, member) in zip(arrays, members, strict=True)]
    struct = struct_of([name for name, _ in members], converted, nulls)
    if not any(names := [_connect_name(member) for _, member in members]):
        return struct
    fields = [field.with_metadata({CONNECT_NAME: name}) for field, name in zip(struct.type, names, strict=True)]
    return pa.StructArray.from_arrays(converted, fields=fields, mask=nulls)


def _connect_name(node: Node) -> str:
    """Return the logical type that Kafka Connect has given a value, or the items of an array."""
    if node.kind in ("union", "array") and len(node.branches) == 1:
        return _connect_name(node.branches[0][1])
    return "" if node.kind == RECURSION else str(node.attributes.get(CONNECT_NAME, ""))


def _union(array: pa.Array, node: Node) -> pa.Array:
    """Return a union's one branch, or for several a struct in which one member is set."""
    if not pa.types.is_union(array.type):
        if len(node.branches) > 1:
            return _struct(node.branches, _fields(array), array.is_null())
        return typed(array, node.branches[0][1]) if node.branches else array
    if len(node.members) == 1:
        return typed(array.field(0), node.item)
    codes, rows = array.type_codes.to_numpy(), np.arange(len(array))
    places = [place for place, (_, branch) in enumerate(node.members) if branch.kind != "null"]
    arrays = [array.field(place).field(0).take(pa.array(rows, mask=codes != place)) for place in places]
    return _struct(node.branches, arrays, pa.array(~np.isin(codes, places)))


def _decimals(array: pa.Array, precision: object, scale: object) -> pa.Array:
    """Return decimals from big-endian two's complement of any length. As Avro has it, an invalid logical type is ignored."""
    if not isinstance(precision, int) or not isinstance(scale, int) or not 0 <= scale <= precision or not precision:
        return array
    lengths = compute.binary_length(array).fill_null(0).to_numpy()
    if precision > _MOST_DIGITS or lengths.max(initial=0) > _DECIMAL_BYTES:
        return _long_decimals(array, precision, scale)
    ends = np.frombuffer(array.buffers()[1], np.int32, len(array), 4 * array.offset + 4)
    data = np.append(np.frombuffer(array.buffers()[2] or b"", np.uint8), np.uint8(0))
    signs = np.where((lengths > 0) & (data[ends - lengths] > 127), 255, 0).astype(np.uint8)
    wide = np.repeat(signs[:, None], _DECIMAL_BYTES, axis=1)
    for place in range(lengths.max(initial=0)):
        wide[:, place] = np.where(place < lengths, data[ends - 1 - place], signs)
    buffers = [array.is_valid().buffers()[1], pa.py_buffer(wide)]
    return pa.Array.from_buffers(pa.decimal128(precision, scale), len(array), buffers)


def _long_decimals(array: pa.Array, precision: int, scale: int) -> pa.Array:
    """Return decimals that were decoded one by one, as text if DuckDB has no type for so many digits."""
    texts = [
        None if value is None else format(decimal.Decimal(f"{int.from_bytes(value, signed=True)}e-{scale}"), "f")
        for value in array.to_pylist()
    ]
    return pa.array(texts, pa.string()).cast(
        pa.string() if precision > _MOST_DIGITS else pa.decimal128(precision, scale)
    )
