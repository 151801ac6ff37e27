"""Results as Avro records."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ...duck import datatypes, nesting
from ...duck.datatypes import Type
from ...duck.engine import numbers
from ...duck.quoting import commas, ident
from ...duck.results import Results
from ...errors import unsupported
from ...schema.resolution import struct_of, with_items
from .reader import fastavro

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_LOCAL_MICROS = {"type": "long", "logicalType": "local-timestamp-micros"}
_TYPES: dict[str, Any] = {
    "null": "null",
    "boolean": "boolean",
    **dict.fromkeys(("tinyint", "smallint", "integer", "utinyint", "usmallint"), "int"),
    **dict.fromkeys(("bigint", "uinteger"), "long"),
    "float": "float",
    "double": "double",
    "varchar": "string",
    "enum": "string",
    "blob": "bytes",
    "uuid": {"type": "string", "logicalType": "uuid"},
    "date": {"type": "int", "logicalType": "date"},
    "time": {"type": "long", "logicalType": "time-micros"},
    **dict.fromkeys(("timestamp", "timestamp_s", "timestamp_ms"), _LOCAL_MICROS),
    "timestamp_ns": {"type": "long", "logicalType": "local-timestamp-nanos"},
    datatypes.ZONED: {"type": "long", "logicalType": "timestamp-micros"},
}
# What a type is cast to first.
_CASTS = {
    "ubigint": "DECIMAL(20, 0)",
    "hugeint": "DECIMAL(38, 0)",
    **dict.fromkeys(("varchar", "enum", "uuid", "null"), "VARCHAR"),
    **dict.fromkeys(("timestamp_s", "timestamp_ms"), "TIMESTAMP"),
}
# By type, the values that Avro has no place for, and SQL that finds them.
_BEYOND = {
    "hugeint": ("a number of more than 38 digits", "{0} IS NOT NULL AND TRY_CAST({0} AS DECIMAL(38, 0)) IS NULL"),
    "time": ("the time 24:00:00", "{0} >= TIME '24:00:00'"),
    **dict.fromkeys(("date", *sorted(datatypes.TIMESTAMPS)), ("an infinite time", "isinf({0})")),
}


def schema_of(name: str, columns: Sequence[str], types: Sequence[str]) -> dict[str, Any]:
    """Return the Avro schema of a result.

    Every field may be null, and is by default, so that a column can be added or dropped compatibly.
    """
    members = [(column, datatypes.parse(kind)) for column, kind in zip(columns, types, strict=True)]
    return _record(f"ubik.{name}", members, "")


def _record(name: str, members: list[tuple[str, Type]], within: str) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for member, kind in members:
        if member in fields or not _NAME.fullmatch(member):
            hint = "Use AS to give it a name of its own, made of ASCII letters, digits and _."
            raise unsupported(f"An Avro field cannot have the name of the column {within}{ident(member)}.", hint)
        written = _optional(kind, f"{name}.{member}_record", f"{within}{member}")
        fields[member] = {"name": member, "type": written, "default": None}
    return {"type": "record", "name": name, "fields": list(fields.values())}


def _optional(kind: Type, name: str, column: str) -> Any:
    written = _type(kind, name, column)
    return written if written == "null" else ["null", written]


def _type(kind: Type, name: str, column: str) -> Any:
    """Return the Avro type for one of DuckDB's. A struct becomes a record called `name`."""
    if kind.id in _TYPES:
        return _TYPES[kind.id]
    if kind.id in ("decimal", "ubigint", "hugeint"):
        digits = dict(datatypes.parse(_cast(kind)).children)
        return {"type": "bytes", "logicalType": "decimal", "precision": digits["precision"], "scale": digits["scale"]}
    if kind.id in datatypes.LISTS:
        return {"type": "array", "items": _optional(datatypes.element(kind), name, column)}
    if kind.id == "struct":
        return _record(name, datatypes.fields(kind), f"{column}.")
    if kind.id == "map" and datatypes.element(kind).id in ("varchar", "enum"):
        return {"type": "map", "values": _optional(datatypes.fields(kind)[1][1], name, column)}
    hint = "Cast it in the query, to VARCHAR if nothing else fits. The keys of a MAP must be text."
    raise unsupported(f"Avro cannot hold the {kind} in the column {column}.", hint)


def _cast(leaf: Type) -> str:
    return _CASTS.get(leaf.id, str(leaf))


def _with_numbers_for_times(array: pa.Array) -> pa.Array:
    """Return an array with integers for its times, as Python's times have fewer years and digits than DuckDB's."""
    if pa.types.is_struct(array.type):
        members = [_with_numbers_for_times(member) for member in array.flatten()]
        return struct_of([field.name for field in array.type], members, array.is_null())
    if pa.types.is_nested(array.type):
        return with_items(array, _with_numbers_for_times)
    if pa.types.is_temporal(array.type):
        return array.view(pa.int32() if array.type.bit_width == 32 else pa.int64())
    return array


def refusals(results: Results) -> dict[int, str]:
    """Return why Avro cannot hold some rows, by their places."""
    tests = [
        (f"its column {name} has {what}, which Avro cannot hold", nesting.any_leaf(f"({sql})", kind, leaf, test.format))
        for name, (sql, kind) in zip(results.names, results.columns(), strict=True)
        for leaf, (what, test) in _BEYOND.items()
        if nesting.holds(kind, [leaf])
    ]
    if not tests:
        return {}
    cases = " ".join(f"WHEN {test} THEN {number}" for number, (_, test) in enumerate(tests))
    failed = numbers(results.query(f"(CASE {cases} ELSE -1 END)::BIGINT").column(0))
    return {place: tests[failed[place]][0] for place in np.flatnonzero(failed >= 0).tolist()}


def encoded(results: Results, schema: dict[str, Any], header: bytes) -> Iterator[bytes]:
    """Yield each row as the header and then an Avro record, whose fields are the columns."""
    parsed = fastavro.parse_schema(schema)
    casts = (f"({sql})::{datatypes.map_leaves(kind, _cast)}" for sql, kind in results.columns())
    names = [field["name"] for field in schema["fields"]]
    for batch in results.query(commas(casts), lossless=False).to_batches():
        arrays = [_with_numbers_for_times(column) for column in batch.columns]
        for row in pa.RecordBatch.from_arrays(arrays, names).to_pylist(maps_as_pydicts="strict"):
            fastavro.schemaless_writer(out := io.BytesIO(), parsed, row)
            yield header + out.getvalue()
