"""The short way from records to typed columns. It gives up on a chunk at the first thing that is not plain."""

from __future__ import annotations

import json

import duckdb
import pyarrow as pa

from ..duck.engine import Connection, Slot, fetch
from ..duck.quoting import commas, ident, literal
from ..duck.typed_table import duckdb_types
from .payloads import LINE, TEXT, Records
from .schema import Field, Schema

_NUMBERS = {"BIGINT": pa.int64(), "INTEGER": pa.int32(), "DOUBLE": pa.float64()}
# Unlike DuckDB's, Arrow's casts refuse to round a number or to drop an offset.
ARROW_TYPES = _NUMBERS | {
    "VARCHAR": pa.string(),
    "DATE": pa.date32(),
    "TIMESTAMP": pa.timestamp("us"),
    "TIMESTAMP WITH TIME ZONE": pa.timestamp("us", "UTC"),
}
RECORDS = "__ubik_texts_to_parse"


def applies(schema: Schema) -> bool:
    keys = {(column.key or name).lower() for name, column in schema.items()}
    return len(keys) == len(schema) and all(
        column.type in (*ARROW_TYPES, "BOOLEAN") and column.style in ("", "unpadded") for column in schema.values()
    )


def decode(con: Connection, slot: Slot, schema: Schema, kind: str, records: Records) -> pa.Table | None:
    """LINE and the schema's columns, or None. The slot is named RECORDS."""
    try:
        table = _parse_json(con, slot, schema, records.table) if kind == "json" else records.table
        if table is None or not set(schema) <= set(table.column_names):
            return None
        given = duckdb_types(table) if kind == "typed" else {}
        if given and any(given[name] != column.type for name, column in schema.items()):
            return None
        if kind == "csv" and any(_has_codes(table[name], column) for name, column in schema.items()):
            return None
        columns = [table[name] if given else _cast(table[name], column.type) for name, column in schema.items()]
    except (duckdb.InvalidInputException, duckdb.ConversionException, pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None
    return pa.Table.from_arrays([records.table[LINE], *columns], [LINE, *schema])


def _has_codes(texts: pa.ChunkedArray, column: Field) -> bool:
    """Whether Arrow would read as an integer what the column refuses: 0x1f, or 007 if it is unpadded."""
    from pyarrow import compute

    if not column.style and column.type not in ("BIGINT", "INTEGER"):
        return False
    zeros = texts.filter(compute.starts_with(texts, "0"))
    if (compute.max(compute.binary_length(zeros)).as_py() or 0) <= 1:
        return False
    return bool(column.style or compute.any(compute.starts_with(zeros, "0x", ignore_case=True)).as_py())


def _cast(column: pa.ChunkedArray, kind: str) -> pa.ChunkedArray:
    return column.cast(ARROW_TYPES.get(kind, pa.bool_())) if column.type != ARROW_TYPES.get(kind) else column


def _parse_json(con: Connection, slot: Slot, schema: Schema, records: pa.Table) -> pa.Table | None:
    parsed = {name: column for name, column in schema.items() if name not in records.column_names}
    slot.fill(records.select([TEXT]))
    try:
        table = fetch(con, _json_query(parsed))
    finally:
        slot.empty()
    if table["__plain"].null_count:
        return None
    for name in schema.keys() - parsed.keys():
        table = table.append_column(name, records[name])
    return table


def _json_query(schema: Schema) -> str:
    """The strict transform fails on a missing key or a wrong type, but it reads true as the number 1."""
    structure = {
        column.key or name: "DOUBLE" if column.type in _NUMBERS else "VARCHAR" for name, column in schema.items()
    }
    if not structure:
        return f"SELECT CASE WHEN starts_with({TEXT}, '{{') AND json_valid({TEXT}) THEN 0::TINYINT END AS __plain FROM {RECORDS}"
    doubts, may_be_boolean = [" WHEN __fields IS NULL THEN NULL"], []
    for name, column in schema.items():
        field, kind = f"__fields.{ident(column.key or name)}", column.type
        if kind in _NUMBERS:
            may_be_boolean.append(f"WHEN {field} = 0 OR {field} = 1 THEN true")
        if kind == "BIGINT":
            doubts.append(f" WHEN abs({field}) >= {2**53} THEN NULL")
    if may_be_boolean:
        has_word = f"contains({TEXT}, 'true') OR contains({TEXT}, 'false')"
        doubts.append(f" WHEN CASE WHEN CASE {' '.join(may_be_boolean)} END THEN {has_word} END THEN NULL")
    columns = (f"__fields.{ident(column.key or name)} AS {ident(name)}" for name, column in schema.items())
    fields = (
        f"SELECT {TEXT}, json_transform_strict({TEXT}, {literal(json.dumps(structure))}) AS __fields FROM {RECORDS}"
    )
    return f"SELECT {commas(columns)}, CASE{''.join(doubts)} ELSE 0::TINYINT END AS __plain FROM ({fields})"
