"""PostgreSQL's values, from the text that COPY and pgoutput both give."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pyarrow as pa

from ....duck import datatypes
from ....duck.engine import carry, integers, numbers, registered, scratch
from ....duck.quoting import commas, ident, literal
from ....formats.changes import CHANGE, HIDDEN, UNCHANGED
from ....formats.payloads import LINE, TEXT, BadRow, Records, TypedRows, with_lines, without
from ....schema.inference import Observer

SEPARATOR = "\x1f"  # between the names in UNCHANGED
_CELLS, _BAD = "__ubik_cells_of_postgres", "__ubik_bad"
_ELEMENT = r'(?s)"(?:[^"\\]|\\.)*"|[^,{}]+'  # of an array
_STAYS_IN_LOG = "The change stays in the log, so fix the row and start over: ubik reset CHECKPOINT --sinks"
_TYPES = {
    **{name: name for name in ("boolean", "smallint", "integer", "bigint", "uuid", "date", "interval", "json")},
    "oid": "UINTEGER",
    "real": "FLOAT",
    "double precision": "DOUBLE",
    "numeric": "DOUBLE",
    "bytea": "BLOB",
    "jsonb": "JSON",
    "time without time zone": "TIME",
    "time with time zone": "TIMETZ",
    "timestamp without time zone": "TIMESTAMP",
    "timestamp with time zone": "TIMESTAMPTZ",
}


def duckdb_type(base: str, *, is_array: bool) -> str:
    """Return the type for one that format_type() has spelled. Any that DuckDB lacks is text."""
    kind = _TYPES.get("interval" if base.startswith("interval ") else re.sub(r"\([-\d,]+\)", "", base), "VARCHAR")
    if (decimal := re.fullmatch(r"numeric\((\d+),(\d+)\)", base)) and int(decimal[2]) <= int(decimal[1]) <= 38:
        kind = f"DECIMAL({decimal[1]},{decimal[2]})"
    return str(datatypes.parse(kind + "[]" * (is_array and base != "box")))  # whose arrays have another separator


def _parsed(text: str, kind: datatypes.Type) -> str:
    """Return SQL for the value of some text. It fails if the type cannot hold that."""
    if kind.id == "list":
        elements = f"regexp_extract_all({text}, {literal(_ELEMENT)})"
        unquoted = (
            r"""CASE WHEN e[1] = '"' THEN regexp_replace(e[2:-2], '\\(.)', '\1', 'gs') WHEN e <> 'NULL' THEN e END"""
        )
        listed = f"list_transform(list_transform({elements}, lambda e: {unquoted}), lambda e: {_parsed('e', datatypes.element(kind))})"
        return f"CASE WHEN {text}[1] = '{{' AND {text}[2] <> '{{' THEN {listed} END"  # of one dimension, from 1
    if kind.id == "blob":
        return f"unhex({text}[3:])"
    if kind.id == "interval":
        text = f"replace({text}, '+', '')"
    elif kind.id == "date" or kind.id in datatypes.TIMESTAMPS:
        text = rf"CASE WHEN ends_with({text}, ' BC') THEN regexp_replace({text}, '^(\S+)(.*) BC', '\1 (BC)\2') ELSE {text} END"
    elif kind.id == "double":  # two long whole numbers, such as keys, must not become one
        is_long, fits = (
            rf"regexp_full_match({text}, '-?\d{{16,}}')",
            f"{text}::DOUBLE::VARCHAR::HUGEINT = {text}::HUGEINT",
        )
        text = (
            f"CASE WHEN length({text}) < 16 OR NOT {is_long} THEN {text} WHEN NOT {fits} THEN 'rounded' ELSE {text} END"
        )
    return f"({text})::{kind}"


@dataclass(frozen=True)
class PostgresRows:
    """A payload of some of a table's columns as text, with LINE and CHANGE, and perhaps UNCHANGED."""

    kind: ClassVar[str] = "typed"
    cells: pa.Table
    span: int
    types: dict[str, str]  # of all the table's columns

    def records(self, columns: Collection[str]) -> Records:
        """Return the rows. A number is read straight as the type that the job gives it, which may hold more digits."""
        types = {name: self.types[name] for name in columns if name in self.types and name in self.cells.column_names}
        if isinstance(columns, Mapping):
            types |= {
                name: columns[name].type
                for name in types
                if types[name] == "DOUBLE" and "DECIMAL" in columns[name].type
            }
        parsed = {name: f"TRY({_parsed(ident(name), datatypes.parse(kind))})" for name, kind in types.items()}
        fails = [
            f"WHEN {ident(name)} IS NOT NULL AND {sql} IS NULL THEN {n}" for n, (name, sql) in enumerate(parsed.items())
        ]
        hidden = {CHANGE: CHANGE, UNCHANGED: f"string_split({UNCHANGED}, {literal(SEPARATOR)})"}
        parsed |= {name: sql for name, sql in hidden.items() if name in self.cells.column_names}
        selected = commas((f"{sql} AS {ident(name)}" for name, sql in parsed.items()), [LINE])
        with registered(scratch(), _CELLS, self.cells) as con:
            rows = carry(
                con,
                f"SELECT {selected}, CASE WHEN false THEN 0 {' '.join(fails)} ELSE -1 END::BIGINT AS {_BAD} FROM {_CELLS}",
            )
        failing, names = numbers(rows[_BAD]), list(types)
        bad = [self._bad_row(row, names[failing[row]], types) for row in np.flatnonzero(failing >= 0).tolist()]
        types |= {name: HIDDEN[name] for name in hidden if name in parsed}
        return Records(without(rows.drop_columns([_BAD]), bad), self.span, bad, types=types)

    def _bad_row(self, row: int, name: str, types: Mapping[str, str]) -> BadRow:
        cause = f"column {name} is {types[name]} and cannot take the value {self.cells[name][row].as_py()[:200]!r}"
        is_change = UNCHANGED in self.cells.column_names
        return BadRow(self.cells[LINE][row].as_py(), cause, fix=_STAYS_IN_LOG if is_change else "")

    def texts(self) -> pa.Table:
        own = self.cells.select([name for name in self.cells.column_names if name in self.types] or [CHANGE])
        return with_lines(TypedRows(own).texts()[TEXT], numbers(self.cells[LINE]))

    def show(self, observer: Observer, lines: Collection[int] | None = None) -> None:
        observer.see_types(self.types)


def of_csv(text: bytes, names: list[str], types: dict[str, str]) -> PostgresRows:
    """Return the rows of a COPY of CHANGE and these columns."""
    from pyarrow import csv

    cells = csv.read_csv(
        pa.BufferReader(text),
        csv.ReadOptions(column_names=[CHANGE, *names], use_threads=False, block_size=len(text) + 1),
        csv.ParseOptions(newlines_in_values=True),
        csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()) | {CHANGE: pa.int64()},
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        ),
    )
    return PostgresRows(cells.append_column(LINE, integers(np.arange(len(cells)))), len(cells), types)
