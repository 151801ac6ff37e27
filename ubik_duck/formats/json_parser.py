"""DuckDB splits JSON records into cells. That is the definition, which the scanner is held to."""

from __future__ import annotations

import json
from dataclasses import replace

import numpy as np
import pyarrow as pa

from ..duck import datatypes
from ..duck.engine import Connection, Slot, numbers, rows_where
from ..duck.prepared import Prepared
from ..duck.quoting import commas, ident, literal
from . import convert
from .payloads import LINE, TEXT, BadRow, Records
from .schema import Field, Schema

NOT_AN_OBJECT = "it is not a JSON object"
_TEXTS = "__ubik_texts_to_parse"
_OBJECT, _BLANK, _BROKEN = range(3)
_PLAINLY_BRACED = f"starts_with({TEXT}, '{{') AND (ends_with({TEXT}, '}}\n') OR ends_with({TEXT}, '}}'))"
_BRACED = f"CASE WHEN {_PLAINLY_BRACED} THEN true ELSE trim({TEXT}, ' \t\r\n') LIKE '{{%}}' END"


class JsonParser:
    def __init__(self, con: Connection, schema: Schema) -> None:
        self._schema, self._prepared, self._texts = schema, Prepared(con), Slot(con, _TEXTS)
        self._queries: dict[tuple[str, ...], str] = {}

    def cells(self, records: Records) -> Records:
        """Add each column that the readable records lack: as JSON if it is nested, and else as text."""
        table = records.table
        if (given := tuple(table.column_names)) not in self._queries:
            self._queries[given] = _query({name: field for name, field in self._schema.items() if name not in given})
        with self._texts.holding(table.select([TEXT])):
            found = self._prepared.carry(self._queries[given])
        status, names = numbers(found.column(0)), [name for name in self._schema if name not in given]
        broken = [BadRow(line, NOT_AN_OBJECT) for line in numbers(table[LINE])[status == _BROKEN].tolist()]
        cells = pa.Table.from_arrays([*table.columns, *found.columns[1:]], [*given, *names]).drop_columns([TEXT])
        return replace(records, table=rows_where(cells, np.equal(status, _OBJECT)), bad=records.bad + broken)


def _query(schema: Schema) -> str:
    """Each record's status, and its cells. An error within TRY is slow, so lines that are cut short are spared it."""
    structure = {name: _parsed_as(field) for name, field in schema.items() if not field.key} or {"_": "BOOLEAN"}
    fields = f"CASE WHEN {_BRACED} THEN TRY(json_transform({TEXT}, {literal(json.dumps(structure))})) END"
    status = f"CASE WHEN __fields IS NOT NULL THEN {_OBJECT} WHEN regexp_matches({TEXT}, '\\S') THEN {_BROKEN} ELSE {_BLANK} END"
    cells = (_cell(name, field) for name, field in schema.items())
    return f"SELECT {commas([f'{status}::BIGINT'], cells)} FROM (SELECT {TEXT}, {fields} AS __fields FROM {_TEXTS})"


def _parsed_as(field: Field) -> str:
    """DuckDB gives a number as JSON sooner than as text, and spells it alike."""
    kind = datatypes.parse(field.type)
    return "JSON" if convert.is_nested(kind) or kind.id in datatypes.NUMBERS else "VARCHAR"


def _cell(name: str, field: Field) -> str:
    is_nested = convert.is_nested(datatypes.parse(field.type))
    unquote = "" if is_nested else " ->> '$'"
    if field.key:  # json_transform cannot tell keys apart by their case
        return (
            f"CASE WHEN __fields IS NOT NULL THEN nullif({convert.exact_member(TEXT, field.key)}, 'null'){unquote} END"
        )
    found = f"__fields.{ident(name)}"
    if not is_nested and _parsed_as(field) == "JSON":
        found = f"""CASE WHEN starts_with({found}, '"') THEN {found}{unquote} ELSE {found}::VARCHAR END"""
    absent = f"__fields IS NOT NULL AND NOT contains({TEXT}, {literal(json.dumps(name) + ':')})"
    return f"coalesce({found}, CASE WHEN {absent} THEN ({convert.other_case(TEXT, name)}){unquote} END)"


def complaint(text: str) -> str:
    """Say where a record that is not an object goes wrong."""
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        return f"it is not valid JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1})"
    except ValueError as error:
        return f"it is not valid JSON ({error})"
    return NOT_AN_OBJECT
