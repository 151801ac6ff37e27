"""Turns a payload's records into typed rows, and sets the bad ones aside."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from ..duck.engine import Connection, integers, numbers, rows_where
from ..duck.typed_table import duckdb_types
from ..schema.converter import Conversion, Converter
from ..schema.fields import RECORD, ReadSchema
from . import csv_text, json_parser
from .dialect import Dialect
from .json_parser import JsonParser
from .payloads import LINE, TEXT, BadRow, JsonExcerpt, Payload, Records, chosen, on_lines, readable, texts_of, without
from .scanner import Scanner, Unscannable

_UNION_BY_NAME = """(csv={"union_by_name": true} reads it as NULL)"""


@dataclass
class Decoded:
    """The typed rows of a payload, and the records that gave none."""

    table: pa.Table  # LINE and the columns of the good rows
    span: int
    bad: list[BadRow]
    tombstones: int
    misfits: dict[str, list[int]] = field(default_factory=dict)  # lines, by the column that is too narrow, or RECORD
    excerpt: Payload | None = None  # has those lines, and spares reading the whole payload again


class Decoder:
    """Decodes payloads to one schema.

    On the fast path the scanner reads the text that it is certain of. On the checked path the other records are split
    into cells, and converted.
    """

    def __init__(self, con: Connection, wanted: ReadSchema, *, explains: bool = False) -> None:
        """If it `explains`, the cause of a chunk's first bad row of each kind quotes what is wrong with it."""
        self._wanted, self._schema, self._explains = wanted, wanted.schema, explains
        self._parser, self._converter = JsonParser(con, wanted), Converter(con, wanted)
        self._scanner = functools.lru_cache(16)(self._new_scanner)
        self._types: dict[pa.Schema, dict[str, str]] = {}
        self._last: tuple[Payload, Records] | None = None

    def texts(self, payload: Payload, lines: np.ndarray) -> pa.Table:
        """Return some of `payload.texts()`, without reading text again that it has just decoded on this thread."""
        if not self._last or self._last[0] is not payload or payload.kind == "typed":
            return on_lines(payload.texts(), lines)
        records = self._last[1]
        return readable(replace(records, table=on_lines(records.table.select([LINE, TEXT]), lines))).table

    def decode(self, payload: Payload) -> Decoded:
        records = payload.records(self._schema)
        self._last = payload, records
        parts = [self._typed(*each) for each in self._cells(payload.kind, records)]
        rows = _in_line_order([part.table for part in parts])
        decoded = Decoded(rows, records.span, [*records.bad], records.tombstones)
        for part in parts:
            decoded.bad += part.bad
            for name, lines in part.misfits.items():
                decoded.misfits.setdefault(name, []).extend(lines)
        # A line may have two rows, a delete and an insert. They are bad together, and count once.
        decoded.bad = list({row.line: row for row in reversed(decoded.bad)}.values())[::-1]
        decoded.table = without(rows, decoded.bad)
        if payload.kind == "json" and decoded.misfits:
            decoded.excerpt = JsonExcerpt(self.texts(payload, np.concatenate(list(decoded.misfits.values()))))
        return decoded

    def _cells(self, kind: str, records: Records) -> Iterator[tuple[Records, dict[str, Conversion]]]:
        """Yield the records in parts that have a column for each field, with the conversions that those still need."""
        records = replace(records, bad=[])
        if kind == "typed":
            for part in (replace(records, table=table) for table in (records.table, *records.others)):
                yield part, self._conversions(kind, part)
            return
        conversions = self._conversions(kind, records)
        records = self._with_whole_header(records)
        given = records.table.drop_columns([TEXT])
        if scanner := self._scanner(tuple(given.column_names), records.dialect):
            columns, is_certain = scanner.scan(texts_of(records.table))
            given = rows_where(given, is_certain)
            scanned = pa.Table.from_arrays([*given.columns, *columns.values()], [*given.column_names, *columns])
            unconverted = {name: conversions[name] for name in conversions if name not in columns}
            yield replace(records, table=scanned), unconverted
            if is_certain.all():
                return
            records = replace(records, table=rows_where(records.table, ~is_certain), bad=[])
        yield self._split(readable(records)), conversions

    def _conversions(self, kind: str, records: Records) -> dict[str, Conversion]:
        given = records.types or self._own_types(kind, records.table)
        return self._converter.conversions(kind, given, dots_group=records.dots_group)

    def _own_types(self, kind: str, table: pa.Table) -> dict[str, str]:
        if kind == "csv" or {LINE, TEXT}.issuperset(table.column_names):
            return {}
        if table.schema not in self._types:
            self._types[table.schema] = duckdb_types(table)
        return self._types[table.schema]

    def _with_whole_header(self, records: Records) -> Records:
        """Return the records, or make each a bad row if their header lacks a required column.

        A column that was renamed or dropped would otherwise be NULL in silence.
        """
        if not (dialect := records.dialect) or dialect.union_by_name:
            return records
        present = {*dialect.places(self._schema), *records.table.column_names}
        lacking = [name for name, column in self._schema.items() if name not in present and column.is_required]
        if not lacking:
            return records
        cause = f"the header ({', '.join(dialect.header[:10])}) lacks the column {lacking[0]} {_UNION_BY_NAME}"
        table = records.table
        return replace(records, table=table[:0], bad=[BadRow(line, cause) for line in numbers(table[LINE]).tolist()])

    def _new_scanner(self, given: tuple[str, ...], dialect: Dialect | None) -> Scanner | None:
        try:
            schema = {name: column for name, column in self._schema.items() if name not in given}
            return Scanner(replace(self._wanted, schema=schema), dialect)
        except Unscannable:
            return None

    def _split(self, records: Records) -> Records:
        if records.dialect:
            return csv_text.cells(records, self._schema)
        cells = self._parser.cells(records)
        if self._explains and len(cells.bad) > (first := len(records.bad)):
            (text,) = chosen(records.table, [cells.bad[first].line])
            cells.bad[first] = cells.bad[first]._replace(cause=json_parser.syntax_error(text))
        return cells

    def _typed(self, records: Records, conversions: dict[str, Conversion]) -> Decoded:
        """Convert the cells. A row is bad for the first column that cannot take its value."""
        cells, bad, misfit_lines = records.table, list(records.bad), {}
        converted = {each.name: each for each in self._converter.convert(cells, conversions)}
        columns = [converted[name].values if name in converted else cells[name] for name in self._schema]
        is_good = np.ones(len(cells), bool)
        for name, _, misfits in (converted[name] for name in conversions):
            if misfits is None or not len(rows := np.flatnonzero(misfits & is_good)):
                continue
            is_good[rows] = False
            misfit_lines[name] = lines = numbers(cells[LINE])[rows].tolist()
            values = ["its value"] * len(lines)
            if self._explains:
                first = self._converter.spelled(cells[name].slice(rows[0], 1), conversions[name])
                values[0] = f"the value {first[:200]!r}"
            cause = f"column {name} is {self._schema[name].type} and cannot take"
            bad += [BadRow(line, f"{cause} {value}") for line, value in zip(lines, values, strict=True)]
        if RECORD in cells.column_names and cells[RECORD].null_count < len(cells):
            keys = cells[RECORD].to_pylist()
            rows = np.array([row for row in np.flatnonzero(is_good) if keys[row] is not None], np.int64)
            is_good[rows], misfit_lines[RECORD] = False, numbers(cells[LINE])[rows].tolist()
            bad += [
                BadRow(line, f"it has a new field, {keys[row]!r}")
                for row, line in zip(rows, misfit_lines[RECORD], strict=True)
            ]
        table = pa.Table.from_arrays([cells[LINE], *columns], [LINE, *self._schema])
        return Decoded(rows_where(table, is_good), records.span, bad, records.tombstones, misfit_lines)


def _in_line_order(tables: list[pa.Table]) -> pa.Table:
    first, *others = [table for table in tables if len(table)] or tables[:1]
    if not others:
        return first
    rows = pa.concat_tables(
        [first, *(each if each.schema == first.schema else each.cast(first.schema) for each in others)]
    )
    return rows.take(integers(np.argsort(numbers(rows[LINE]), kind="stable")))
