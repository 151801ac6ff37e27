"""A batch of results, and how it is written as Arrow, JSON, CSV or a table of text. DuckDB spells every value."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from . import datatypes
from .datatypes import Type
from .engine import Connection, Prepared, Slot, fetch, scratch, strings
from .quoting import commas, ident, literal, unique

OP = "_op"  # the column that says whether a row is an insert or a delete
# How the text starts that gets a quote, by `escape_formulas`: what a spreadsheet would run, or all that it might.
FORMULAS = {None: r"^([=@]|[-+][\s\S]*[(!|=])", True: r"^( *[-=+@]|[\t\r\n])", False: ""}
_ESCAPED = r"'\1"
_NEVER_FORMULAS = datatypes.NUMBERS | datatypes.TIMES | {"bignum"}

# The commonest types that DuckDB exports alike, whether or not it is to lose nothing.
_PLAIN_ARROW = {
    "INTEGER": pa.int32(),
    "BIGINT": pa.int64(),
    "UBIGINT": pa.uint64(),
    "FLOAT": pa.float32(),
    "DOUBLE": pa.float64(),
    "VARCHAR": pa.string(),
    "DATE": pa.date32(),
    "TIMESTAMP": pa.timestamp("us"),
    "TIMESTAMP WITH TIME ZONE": pa.timestamp("us", "UTC"),
}


@dataclass(frozen=True)
class Results:
    """Rows in Arrow types that lose nothing, with the names and DuckDB types that they are meant to have."""

    table: pa.Table
    names: Sequence[str]
    types: Sequence[str]

    @staticmethod
    def none(names: Sequence[str], types: Sequence[str]) -> Results:
        nulls = commas(f"{datatypes.null(kind)} AS c{i}" for i, kind in enumerate(types))
        return Results(fetch(scratch(), f"SELECT {nulls} LIMIT 0"), names, types)

    def with_op(self, deletes: pa.Array | pa.ChunkedArray) -> Results:
        """Return the results with the column `_op` in front. `deletes` has 1 for each row that is a delete, and else 0."""
        ops = strings([b"insert", b"delete"]).cast(pa.string()).take(deletes)
        return Results(self.table.add_column(0, OP, ops), [OP, *self.names], ["VARCHAR", *self.types])

    def columns(self) -> list[tuple[str, Type]]:
        """Return SQL for each column of the table, and its type."""
        pairs = zip(self.table.column_names, self.types, strict=True)
        return [(f"{ident(stored)}::{kind}", datatypes.parse(kind)) for stored, kind in pairs]

    def select_list(self) -> str:
        return commas(f"{sql} AS {ident(name)}" for (sql, _), name in zip(self.columns(), self.names, strict=True))

    def query(self, select_list: str, *, lossless: bool = True) -> pa.Table:
        slot, prepared = _rendering(scratch(lossless=lossless))
        with slot.holding(self.table):
            return prepared.fetch(f"SELECT {select_list} FROM __ubik_results")

    def arrow(self) -> pa.Table:
        """Return the rows in the Arrow types that DuckDB gives by default."""
        is_plain = self.table.schema.types == [_PLAIN_ARROW.get(kind) for kind in self.types]
        table = self.table if is_plain else self.query(commas(sql for sql, _ in self.columns()), lossless=False)
        return table.rename_columns(list(self.names))

    def json_objects(self) -> str:
        """Return SQL for a row as a JSON object."""
        columns, names = self.columns(), unique(self.names)
        return _object([(names[i], as_json(*columns[i])) for i in range(len(names))])

    def ndjson(self) -> bytes:
        return self.lines(self.json_objects())

    def csv(self, *, escape_formulas: bool | None) -> bytes:
        cells = []
        for sql, kind in self.columns():
            text = f"({sql})::VARCHAR"
            if FORMULAS[escape_formulas] and kind.id not in _NEVER_FORMULAS:
                text = f"regexp_replace({text}, {literal(FORMULAS[escape_formulas])}, {literal(_ESCAPED)})"
            cells.append(_cell(text))
        return self.lines(" || ',' || ".join(cells))

    def csv_header(self, *, escape_formulas: bool | None) -> bytes:
        formula = FORMULAS[escape_formulas]
        names = (re.sub(formula, _ESCAPED, name) if formula else name for name in self.names)
        quoted = (ident(name) if set(name) & set(',"\r\n') else name for name in names)
        return (",".join(quoted) + "\n").encode()

    def box(self) -> bytes:
        texts = self.query(
            commas(f"coalesce(({sql})::VARCHAR, 'NULL') AS c{i}" for i, (sql, _) in enumerate(self.columns()))
        )
        columns = []
        for name, (_, kind), values in zip(self.names, self.columns(), texts.columns, strict=True):
            cells = [cell if cell.isprintable() else repr(cell)[1:-1] for cell in (name, *values.to_pylist())]
            width = max(map(len, cells))
            padded = [cell.rjust(width) if kind.id in datatypes.NUMBERS else cell.ljust(width) for cell in cells]
            columns.append([padded[0], "-" * width, *padded[1:]])
        return "".join("  ".join(row).rstrip() + "\n" for row in zip(*columns, strict=True)).encode()

    def lines(self, line: str) -> bytes:
        """Return a line for each row. `line` is SQL for its text."""
        pieces = []
        for texts in self.query(f"{line} || chr(10)").column(0).chunks:
            offsets = np.frombuffer(texts.buffers()[1], np.int32, len(texts) + 1, texts.offset * 4)
            pieces.append(texts.buffers()[2][offsets[0] : offsets[-1]] if len(texts) else b"")
        return b"".join(pieces)


@functools.cache
def _rendering(con: Connection) -> tuple[Slot, Prepared]:
    return Slot(con, "__ubik_results"), Prepared(con)


def _cell(text: str) -> str:
    quoted = f"""'"' || replace({text}, '"', '""') || '"'"""
    return f"""CASE WHEN {text} IS NULL THEN '' WHEN {text} = '' OR regexp_matches({text}, '[,"\\r\\n]') THEN {quoted} ELSE {text} END"""


def _object(members: list[tuple[str, str]]) -> str:
    pieces: list[str] = []
    for name, value in members:
        key = json.dumps(name, ensure_ascii=False)
        pieces += [literal(f",{key}:" if pieces else f"{key}:"), value]
    return f"concat({commas([literal('{')], pieces, [literal('}')])})"


def as_json(sql: str, kind: Type, depth: int = 0) -> str:
    """Return SQL for a value as JSON text.

    to_json would round wide integers and decimals, and write NaN, which is not JSON.
    """
    item = f"item{depth}"
    if kind.id in datatypes.INTEGERS | {"bignum", "boolean"}:
        text = f"({sql})::VARCHAR"
    elif kind.id == "decimal":  # DuckDB may leave out the zero of 0.5
        text = f"regexp_replace(({sql})::VARCHAR, '^(-?)\\.', '\\10.')"
    elif kind.id in datatypes.FLOATS:
        special = f"""CASE WHEN isnan({sql}) THEN '"NaN"' WHEN {sql} > 0 THEN '"Infinity"' WHEN {sql} < 0 THEN '"-Infinity"' END"""
        text = f"CASE WHEN isfinite({sql}) THEN ({sql})::VARCHAR ELSE {special} END"
    elif kind.id in datatypes.LISTS:
        items = f"list_transform({sql}, lambda {item}: {as_json(item, datatypes.element(kind), depth + 1)})"
        text = f"'[' || array_to_string({items}, ',') || ']'"
    elif kind.id == "map":
        entry = f"to_json({item}.key::VARCHAR) || ':' || {as_json(f'{item}.value', datatypes.fields(kind)[1][1], depth + 1)}"
        text = f"'{{' || array_to_string(list_transform(map_entries({sql}), lambda {item}: {entry}), ',') || '}}'"
    elif kind.id in datatypes.STRUCTS:
        fields = enumerate(datatypes.fields(kind), 1)
        members = [(name, as_json(f"struct_extract_at({sql}, {i})", child, depth + 1)) for i, (name, child) in fields]
        listed = "'[' || " + " || ',' || ".join(value for _, value in members) + " || ']'"
        text = f"CASE WHEN {sql} IS NOT NULL THEN {_object(members) if kind.id == 'struct' else listed} END"
    else:
        text = f"json({sql})::VARCHAR" if str(kind) == "JSON" else f"to_json({sql})::VARCHAR"
    return f"coalesce({text}, 'null')"
