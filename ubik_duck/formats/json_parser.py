"""DuckDB splits JSON records into cells. That is the definition, which the scanner is held to."""

from __future__ import annotations

import contextlib
import functools
import json
from dataclasses import replace

import duckdb
import numpy as np
import pyarrow as pa

from ..duck import datatypes
from ..duck.engine import Connection, Prepared, Slot, numbers, rows_where
from ..duck.quoting import commas, ident, literal
from ..schema import convert
from ..schema.fields import RECORD, Field, ReadSchema
from .payloads import LINE, TEXT, BadRow, Records

NOT_AN_OBJECT = "it is not a JSON object"
_TEXTS = "__ubik_texts_to_parse"
_OBJECT, _BLANK, _BROKEN = range(3)
_OPENS = f"CASE WHEN starts_with({TEXT}, '{{') THEN true ELSE regexp_matches({TEXT}, '^\\s*\\{{') END"
_CLOSES = f"CASE WHEN ends_with({TEXT}, '}}' || chr(10)) THEN true ELSE regexp_matches({TEXT}, '\\}}\\s*$') END"
_EXTREME = r"^-?(0\.0000|\d{16,}\.|[\d.]+e-?\d+$)"
_CHECKED_CHUNKS = 8  # for so many after one with broken JSON, more is expected


class JsonParser:
    """Splits JSON records into a cell for each column of a schema."""

    def __init__(self, con: Connection, wanted: ReadSchema) -> None:
        self._is_closed = RECORD in wanted.closed
        self._schema, self._prepared, self._texts = wanted.schema, Prepared(con), Slot(con, _TEXTS)
        self._query = functools.cache(self._new_query)
        self._checked_chunks = 0

    def cells(self, records: Records) -> Records:
        """Add each column that the readable records lack: as JSON if it is nested, and else as text.

        Where records are closed, the column RECORD has each one's first unknown key.
        """
        table, given = records.table, set(records.table.column_names)
        names = tuple(name for name in self._schema if name not in given)
        with self._texts.holding(table.select([TEXT])):
            marks, *found = self._parsed(names).columns
        status = numbers(marks)
        broken = [BadRow(line, NOT_AN_OBJECT) for line in numbers(table[LINE])[status == _BROKEN].tolist()]
        cells = pa.Table.from_arrays(
            [*table.columns, *found], [*table.column_names, *names, *[RECORD] * self._is_closed]
        ).drop_columns([TEXT])
        return replace(records, table=rows_where(cells, np.equal(status, _OBJECT)), bad=records.bad + broken)

    def _parsed(self, names: tuple[str, ...]) -> pa.Table:
        """Return each record's status and cells. The checked query, which takes broken JSON, costs a sixth more."""
        if not self._checked_chunks:
            with contextlib.suppress(duckdb.InvalidInputException):
                return self._prepared.carry(self._query(names, is_checked=False))
            self._checked_chunks = _CHECKED_CHUNKS
        self._checked_chunks -= 1
        return self._prepared.carry(self._query(names, is_checked=True))

    def _new_query(self, names: tuple[str, ...], *, is_checked: bool) -> str:
        """Return SQL for each record's status, and its cells."""
        fields = [self._schema[name] for name in names]
        has_nested = any(convert.is_nested(datatypes.parse(field.type)) for field in fields)
        keys = [field.key or name for name, field in zip(names, fields, strict=True)] or [""]
        pointers = literal(["/" + key.replace("~", "~0").replace("/", "~1") for key in keys])
        members = f"json_extract{'' if has_nested else '_string'}({TEXT}, {pointers})"
        if is_checked:  # an error within TRY is slow, so lines that are cut short are spared it
            members = f"CASE WHEN {_CLOSES} THEN TRY({members}) END"
        status = f"""CASE WHEN __members IS NOT NULL AND {_OPENS} THEN {_OBJECT}
            WHEN regexp_matches({TEXT}, '\\S') THEN {_BROKEN} ELSE {_BLANK} END::BIGINT"""
        cells = [_cell(f"__members[{i}]", name, self._schema[name], has_nested) for i, name in enumerate(names, 1)]
        if self._is_closed:
            unknown = convert.unknown_keys(TEXT, [field.key or name for name, field in self._schema.items()])
            cells.append(f"CASE WHEN __members IS NOT NULL THEN {unknown}[1] END")
        return f"SELECT {commas([status], cells)} FROM (SELECT {TEXT}, {members} AS __members FROM {_TEXTS})"


def _cell(member: str, name: str, field: Field, is_json: bool) -> str:
    """Return SQL for a column's cell. A column that has no key of its own is found in any letter case."""
    is_nested = convert.is_nested(datatypes.parse(field.type))
    unquote = "" if is_nested else " ->> '$'"
    found = f"(nullif({member}, 'null'){unquote})" if is_json else member
    if field.key:
        return found
    if field.type == "VARCHAR":  # a very large or small fraction is spelled as DuckDB spells a DOUBLE
        respelled = f"json_transform({TEXT}, {literal(json.dumps({name: 'VARCHAR'}))}).{ident(name)}"
        is_extreme = f"CASE WHEN {found} < ':' THEN regexp_matches({found}, {literal(_EXTREME)}) END"
        found = f"CASE WHEN {is_extreme} THEN {respelled} ELSE {found} END"
    absent = f"__members IS NOT NULL AND NOT contains({TEXT}, {literal(json.dumps(name) + ':')})"
    return f"coalesce({found}, CASE WHEN {absent} THEN ({convert.other_case(TEXT, name)}){unquote} END)"


def syntax_error(text: str) -> str:
    """Return why a record is not a JSON object, and where it goes wrong."""
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        return f"it is not valid JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1})"
    except ValueError as error:
        return f"it is not valid JSON ({error})"
    return NOT_AN_OBJECT
