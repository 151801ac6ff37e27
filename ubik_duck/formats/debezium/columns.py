"""The columns that a schema gives a row: each one's DuckDB type, and the SQL that decodes it from JSON."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from ...duck import datatypes
from ...duck.quoting import literal, struct
from ...duck.typed_table import duckdb_types
from ..binary import CONNECT_NAME

_MOST_DIGITS = 38
_PLAIN = {
    "int8": "TINYINT",
    "int16": "SMALLINT",
    "int32": "INTEGER",
    "int64": "BIGINT",
    "float": "FLOAT",
    "double": "DOUBLE",
    "boolean": "BOOLEAN",
    "string": "VARCHAR",
}
# PostgreSQL's infinite timestamps come as numbers near the ends of 64 bits, or a thousandth of those.
_UNLESS_INFINITE = """CASE WHEN abs(?::BIGINT) < 9223372036825200{} THEN {}
    WHEN ?::BIGINT > 0 THEN 'infinity' WHEN ?::BIGINT < 0 THEN '-infinity' END"""
# By the end of a logical type's name: its DuckDB type, and its value where ? is the text that was written.
_LOGICAL = {
    "Date": ("DATE", "DATE '1970-01-01' + ?::INTEGER"),
    "Time": ("TIME", "to_milliseconds(?::BIGINT)::VARCHAR"),
    "MicroTime": ("TIME", "to_microseconds(?::BIGINT)::VARCHAR"),
    "NanoTime": ("TIME_NS", "printf('%s.%09d', to_seconds(?::BIGINT // 1000000000)::VARCHAR, ?::BIGINT % 1000000000)"),
    "Timestamp": ("TIMESTAMP", _UNLESS_INFINITE.format("", "epoch_ms(?::BIGINT)")),
    "MicroTimestamp": ("TIMESTAMP", _UNLESS_INFINITE.format("000", "make_timestamp(?::BIGINT)")),
    "NanoTimestamp": ("TIMESTAMP_NS", _UNLESS_INFINITE.format("000", "make_timestamp_ns(?::BIGINT)")),
    "ZonedTimestamp": ("TIMESTAMPTZ", "?"),
    "ZonedTime": ("TIMETZ", "replace(?, 'Z', '+00')"),
    "MicroDuration": ("INTERVAL", "to_microseconds(?::BIGINT)"),
    "Uuid": ("UUID", "?"),
    "Json": ("JSON", "?"),
}
_VARIABLE_DECIMALS = ({"scale", "value"}, {"scale", "value", "precision"})  # Debezium's, and Confluent's in Protobuf


class Column(NamedTuple):
    """How the values of one field are read."""

    type: str
    # From SQL for a JSON value to SQL for that in the type. A decimal is exact text, which a declared type can take too.
    cell: Callable[[str], str]

    def value(self, member: str) -> str:
        return f"({self.cell(member)})::{self.type}"


Columns = dict[str, Column]


def pointer(name: str) -> str:
    return "/" + name.replace("~", "~0").replace("/", "~1")


@functools.lru_cache(maxsize=256)
def of_connect(envelope: str) -> Columns | None:
    """Return the columns in an envelope's schema, as Connect's JSON converter writes it. None if it describes no row."""
    try:
        row = next(each for each in json.loads(envelope)["fields"] if each["field"] in ("before", "after"))
        return {each["field"]: _of_connect(each) for each in row["fields"]}
    except (StopIteration, LookupError, TypeError, ValueError, AttributeError):
        return None


def _of_connect(schema: Mapping[str, Any]) -> Column:
    kind, name = schema["type"], schema.get("name") or ""
    if name == "org.apache.kafka.connect.data.Decimal":
        given = schema["parameters"]
        return _decimal(int(given.get("connect.decimal.precision", _MOST_DIGITS)), int(given["scale"]))
    if name == "io.debezium.data.VariableScaleDecimal":
        return _variable_decimal("from_base64({})")
    if logical := _logical(name):
        return logical
    if kind == "array":
        return _list(_of_connect(schema["items"]))
    if kind == "struct" and schema["fields"]:
        return _struct({each["field"]: _of_connect(each) for each in schema["fields"]})
    if kind == "bytes":
        return _from_text("BLOB", "from_base64(?)")
    return _from_text(_PLAIN[kind]) if kind in _PLAIN else _from_json("JSON")


def of_arrow(row: pa.StructType) -> Columns:
    """Return the columns of a row that had types before DuckDB wrote it as JSON."""
    return {each.name: _of_arrow(each.type, (each.metadata or {}).get(CONNECT_NAME.encode(), b"")) for each in row}


def _of_arrow(kind: pa.DataType, name: bytes) -> Column:
    if pa.types.is_list(kind):
        return _list(_of_arrow(kind.value_type, name))
    if pa.types.is_struct(kind):
        is_decimal = set(kind.names) in _VARIABLE_DECIMALS and pa.types.is_binary(kind["value"].type)
        return _variable_decimal("{}::BLOB") if is_decimal else _struct(of_arrow(kind))
    if not pa.types.is_temporal(kind) and (logical := _logical(name.decode())):
        return logical
    own = _duckdb_type(kind)
    return _from_json(own) if pa.types.is_nested(kind) else _from_text(own)


@functools.lru_cache(maxsize=256)
def _duckdb_type(kind: pa.DataType) -> str:
    return duckdb_types(pa.Table.from_arrays([pa.nulls(0, kind)], ["value"]))["value"]


def _logical(name: str) -> Column | None:
    package, _, own = name.rpartition(".")
    is_known = package in ("io.debezium.time", "io.debezium.data", "org.apache.kafka.connect.data") and own in _LOGICAL
    return _from_text(*_LOGICAL[own]) if is_known else None


def _from_text(kind: str, template: str = "?") -> Column:
    return Column(str(datatypes.parse(kind)), lambda member: f"({template.replace('?', _text(member))})::{kind}")


def _from_json(kind: str) -> Column:
    return Column(kind, lambda member: f"nullif({member}, 'null')::JSON::{kind}")


def _text(member: str, path: str = "$") -> str:
    return f"json_extract_string({member}, {literal(path)})"


def _list(item: Column) -> Column:
    def cell(member: str) -> str:
        items = f"list_transform(json_extract({member}, '$[*]'), lambda item: {item.value('item')})"
        return f"CASE json_type({member}) WHEN 'ARRAY' THEN {items} END"

    return Column(f"{item.type}[]", cell)


def _struct(members: Columns) -> Column:
    def cell(member: str) -> str:
        values = (
            (name, own.value(f"json_extract({member}, {literal(pointer(name))})")) for name, own in members.items()
        )
        return f"CASE json_type({member}) WHEN 'OBJECT' THEN {struct(values)} END"

    return Column(
        str(datatypes.parse(datatypes.struct_type([(name, own.type) for name, own in members.items()]))), cell
    )


def _decimal(precision: int, scale: int) -> Column:
    """Return Connect's decimal. It is base64, or a number if the converter has decimal.format=numeric."""

    def cell(member: str) -> str:
        decoded = _decimal_text(f"from_base64({_text(member)})", str(scale))
        return f"CASE json_type({member}) WHEN 'VARCHAR' THEN {decoded} ELSE {_text(member)} END"

    digits = max(precision - min(scale, 0), scale)
    return Column(f"DECIMAL({digits},{max(scale, 0)})" if digits <= _MOST_DIGITS else "DOUBLE", cell)


def _variable_decimal(as_blob: str) -> Column:
    def cell(member: str) -> str:
        unscaled = as_blob.format(_text(member, "/value"))
        return _decimal_text(unscaled, f"{_text(member, '/scale')}::INTEGER")

    return Column("DOUBLE", cell)


def _decimal_text(unscaled: str, scale: str) -> str:
    """Return SQL for the text of a decimal, from big-endian two's complement. Past 16 bytes it is rounded to a DOUBLE."""
    number = f"unhex(lpad(hex({unscaled}), 32, CASE WHEN hex({unscaled}) >= '8' THEN 'F' ELSE '0' END))::BIT::HUGEINT"
    digits = f"lpad(abs({number})::VARCHAR, 40 + {scale}, '0')"
    spelled = rf"regexp_replace(left({digits}, 40) || '.' || right({digits}, {scale}), '^0+(\d)', '\1')"
    return f"""CASE
        WHEN octet_length({unscaled}) > 16 THEN ({number} * pow(256, octet_length({unscaled}) - 16) / pow(10, {scale}))::VARCHAR
        WHEN {scale} <= 0 THEN {number}::VARCHAR || repeat('0', -({scale}))
        ELSE CASE WHEN {number} < 0 THEN '-' ELSE '' END || {spelled} END"""
