"""From a payload's records to typed rows. No value is rounded or turned into NULL in silence."""

from __future__ import annotations

import json
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from ..duck import datatypes
from ..duck.engine import Connection, Slot, carry, integers, numbers, registered, run
from ..duck.quoting import commas, ident, literal
from ..duck.typed_table import duckdb_types
from . import convert, direct
from .payloads import LINE, TEXT, BadRow, Payload, Records
from .schema import Field, Schema

_RECORDS = "__ubik_records"
_FAULT = "__ubik_fault"  # 0 for a good row, -1 for one that is no JSON object, else the number of a column
_BROKEN = -1
_DIRECT_ROWS = 1000  # for fewer, the short way does not repay its imports
_DETOURS = 8
_MANY_COLUMNS = 32  # with more, planning the long way costs more than running it


@dataclass
class Decoded:
    table: pa.Table  # LINE and the columns of the good rows
    span: int
    bad: list[BadRow]
    tombstones: int
    misfits: dict[str, list[int]] = field(default_factory=dict)  # lines, by the column that was too narrow


class Decoder:
    def __init__(self, con: Connection, schema: Schema) -> None:
        self._con, self._schema = con, schema
        self._types = {name: datatypes.parse(column.type) for name, column in schema.items()}
        self._queries: dict[tuple[object, ...], str] = {}
        self._slot = Slot(con, direct.RECORDS)
        self._dots_group = False
        self._detours = 0  # how many chunks are yet to skip the short way, after it failed

    def decode(self, payload: Payload) -> Decoded:
        records = payload.records(self._schema)
        self._dots_group = records.dots_group
        self._detours -= 1
        is_large = len(records.table) >= _DIRECT_ROWS or len(self._schema) > _MANY_COLUMNS
        if self._detours < 0 and is_large and direct.applies(self._schema):
            if (table := direct.decode(self._con, self._slot, self._schema, payload.kind, records)) is not None:
                return Decoded(table, records.span, records.bad, records.tombstones)
            self._detours = _DETOURS if self._detours == -1 else 0
        with registered(self._con, _RECORDS, records.table):
            table = carry(self._con, self._query(payload.kind, records))
            decoded = Decoded(table.drop_columns([_FAULT]), records.span, records.bad, records.tombstones)
            if (faults := numbers(table[_FAULT])).any():
                self._set_aside(decoded, faults, payload.kind, records)
            return decoded

    def _set_aside(self, decoded: Decoded, faults: np.ndarray, kind: str, records: Records) -> None:
        lines = numbers(decoded.table[LINE])
        decoded.table = decoded.table.take(integers(np.flatnonzero(faults == 0)))
        names = list(self._schema)
        for fault in np.unique(faults[faults != 0]):
            affected = lines[faults == fault].tolist()
            if fault == _BROKEN:
                cause = "it is not a JSON object"
                ((text,),) = run(self._con, f"SELECT {TEXT} FROM {_RECORDS} WHERE {LINE} = {affected[0]}")
                first = _json_complaint(text) or cause
            else:
                name = names[fault - 1]
                decoded.misfits[name] = affected
                cause = f"column {name} is {self._schema[name].type} and cannot take its value"
                written = f"SELECT {LINE}, __t{fault - 1}::VARCHAR AS v FROM ({self._texts(kind, records)})"
                ((text,),) = run(self._con, f"SELECT v FROM ({written}) WHERE {LINE} = {affected[0]}")
                first = f"column {name} is {self._schema[name].type} and cannot take the value {text[:200]!r}"
            decoded.bad += [BadRow(affected[0], first), *(BadRow(line, cause) for line in affected[1:])]

    def _query(self, kind: str, records: Records) -> str:
        key = (kind, records.table.schema, self._dots_group, *records.types.values())
        if key not in self._queries:
            self._queries[key] = self._build(kind, records)
        return self._queries[key]

    def _given(self, records: Records) -> dict[str, str]:
        """The columns that came with a type of their own."""
        types = records.types or duckdb_types(records.table)
        return {name: kind for name, kind in types.items() if name in self._schema}

    def _texts(self, kind: str, records: Records) -> str:
        """LINE, whether the record is whole, and each column as it came, as __t0, __t1, ..."""
        given = self._given(records)
        if kind != "json":
            typed = {name: f"{ident(name)}::{kind}" for name, kind in given.items()}
            found = (f"{typed.get(name, 'NULL::VARCHAR')} AS __t{i}" for i, name in enumerate(self._schema))
            return f"SELECT {commas([LINE, 'true AS __whole'], found)} FROM {_RECORDS}"
        parsed = {name: convert.is_nested(kind) for name, kind in self._types.items() if name not in given}
        structure = {
            name: "JSON" if nested else "VARCHAR" for name, nested in parsed.items() if not self._schema[name].key
        } or {"_": "BOOLEAN"}
        texts = [
            f"{ident(name) if name in given else self._member(name, parsed[name])} AS __t{number}"
            for number, name in enumerate(self._schema)
        ]
        opens = f"starts_with({TEXT}, '{{')"
        is_object = f"CASE WHEN {opens} THEN true ELSE regexp_matches({TEXT}, '^\\s*\\{{') END"
        filled = f" WHERE CASE WHEN {opens} THEN true ELSE regexp_matches({TEXT}, '\\S') END"
        fields = f"SELECT *, TRY(json_transform({TEXT}, {literal(json.dumps(structure))})) AS __fields FROM {_RECORDS}{filled}"
        return f"SELECT {commas([LINE, f'__fields IS NOT NULL AND ({is_object}) AS __whole'], texts)} FROM ({fields})"

    def _member(self, name: str, is_nested: bool) -> str:
        """A column of a JSON record, as JSON or as text."""
        unquote = "" if is_nested else " ->> '$'"
        if key := self._schema[name].key:  # json_transform cannot tell keys apart by their case
            found = f"nullif({convert.exact_member(TEXT, key)}, 'null')"
            return f"CASE WHEN __fields IS NOT NULL THEN {found}{unquote} END"
        absent = f"__fields IS NOT NULL AND NOT contains({TEXT}, {literal(json.dumps(name) + ':')})"
        other = f"CASE WHEN {absent} THEN ({convert.other_case(TEXT, name)}){unquote} END"
        return f"coalesce(__fields.{ident(name)}, {other})"

    def _build(self, kind: str, records: Records) -> str:
        given = self._given(records) if kind != "csv" else {}
        names = list(self._schema)
        places = {number: f"__v{number}" for number in range(len(names))}
        values, checks, faults = [], [f"WHEN NOT __whole THEN {_BROKEN}"], []
        groups = self._large_groups(given)
        for number in sorted(places.keys() - set().union(*groups)):
            value, fault = self._convert(kind, f"__t{number}", places[number], names[number], given.get(names[number]))
            values.append(f"{value} AS {places[number]}")
            checks.append(f"WHEN {fault} THEN {number + 1}")
        for group in groups:
            name, listed = names[group[0]], f"__v{group[0]}"
            texts = f"[{commas(f'__t{number}' for number in group)}]"
            value = self._convert(kind, "__text", "NULL", name, None)[0]
            fault = self._convert(kind, "__pair[1]", "__pair[2]", name, None)[1]
            values.append(f"list_transform({texts}, lambda __text: {value}) AS {listed}")
            first = f"list_position(list_transform(list_zip({texts}, {listed}), lambda __pair: {fault}), true)"
            faults.append(f"{literal([number + 1 for number in group])}[{first}]")
            places |= {number: f"{listed}[{place}]" for place, number in enumerate(group, 1)}
        converted = f"SELECT {commas(['*'], values)} FROM ({self._texts(kind, records)})"
        faults.append(f"CASE {' '.join(checks)} END")
        fault = f"coalesce(least({commas(faults)}), 0)::BIGINT AS {_FAULT}"
        named = (f"{places[number]} AS {ident(name)}" for number, name in enumerate(names))
        return f"SELECT {commas([LINE, fault], named)} FROM ({converted})"

    def _large_groups(self, given: Collection[str]) -> list[list[int]]:
        """The numbers of columns that are read alike. They are converted as one list, which is planned once."""
        alike: dict[Field, list[int]] = {}
        for number, (name, column) in enumerate(self._schema.items()):
            if name not in given and column.type not in ("VARCHAR", datatypes.UNKNOWN):
                alike.setdefault(column, []).append(number)
        return [group for group in alike.values() if len(group) > _MANY_COLUMNS]

    def _convert(self, kind: str, text: str, value: str, name: str, given: str | None) -> tuple[str, str]:
        """SQL for a column's value, and for whether it is at fault."""
        wanted, style = self._types[name], self._schema[name].style
        if given == str(wanted):
            return text, "false"
        if convert.is_nested(wanted):
            if given or kind == "typed":
                return f"TRY_CAST({text} AS {wanted})", f"{text} IS NOT NULL AND TRY({text} = {value}) IS NOT TRUE"
            converted, fault = convert.from_json(f"TRY_CAST({text} AS JSON)" if kind == "csv" else text, wanted)
            return converted, f"{fault} OR ({text} IS NOT NULL AND NOT json_valid({text}))" if kind == "csv" else fault
        text = f"{text}::VARCHAR"
        nulls = convert.CSV_NULLS if kind == "csv" else convert.JSON_NULLS
        style = style if kind == "csv" or style in convert.GUESSED_STYLES else ""
        return convert.from_text(text, wanted, style, dots_group=self._dots_group), convert.misfit(text, value, nulls)


def _json_complaint(text: str) -> str | None:
    try:
        json.loads(text)
    except ValueError as error:
        where = (
            f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
            if isinstance(error, json.JSONDecodeError)
            else error
        )
        return f"it is not valid JSON ({where})"
    return None
