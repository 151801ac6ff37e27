"""A chunk of CSV. We find its records and set the bad ones aside, and Arrow splits the rest into cells."""

from __future__ import annotations

import codecs
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from ..duck.engine import fetch, numbers, registered, rows_where, scratch, strings
from .dialect import Dialect
from .grammar import Bytes, Delimited, where
from .inference import Observer
from .payloads import (
    LINE,
    TEXT,
    BadRow,
    Records,
    chosen,
    readable,
    record_offsets,
    sliced,
    split,
    texts_of,
    with_lines,
    without,
)

_Split = tuple[list[pa.ChunkedArray], dict[int, int]]  # some columns, and the number of fields in each row left out
_BLOCK = 2**19  # what Arrow parses at once, which stays in the processor's cache
_UNCLOSED = "a quoted field does not close at a delimiter or the end of the line (the csv option sets quote and escape)"


@dataclass(frozen=True)
class CsvText:
    kind: ClassVar[str] = "csv"
    data: Bytes
    dialect: Dialect
    allows_cp1252: bool = False

    def records(self, columns: Collection[str] = ()) -> Records:
        ends, stray, breaks = self.dialect.grammar.scan(self.data, True)
        texts = sliced(self.data, ends)
        offsets = record_offsets(texts)
        lines = np.arange(len(texts)) if len(ends) == len(breaks) else np.searchsorted(breaks, offsets[:-1])
        bad = [
            BadRow(int(lines[i]), _UNCLOSED, raw=str(self.data[offsets[i] : offsets[i + 1]], errors="backslashreplace"))
            for i in sorted(set(np.searchsorted(offsets, stray, "right") - 1))
        ]
        span = len(breaks) if self.data[-1:] == b"\n" else len(breaks) + 1
        table = without(with_lines(texts, lines), bad)
        return Records(table, span, bad, dialect=self.dialect, allows_cp1252=self.allows_cp1252)

    def texts(self) -> pa.Table:
        return readable(self.records()).table

    def show(self, observer: Observer, lines: Collection[int] | None = None) -> None:
        header, grammar = self.dialect.header, self.dialect.grammar
        observer.see_header(header)
        for row in map(grammar.cells, chosen(self.texts(), lines)):
            if len(row) >= len(header) and row[len(header) :] in ([], [""]):
                observer.see_cells(zip(header, row, strict=False), grammar.delimiter)


def cells(records: Records, columns: Collection[str]) -> Records:
    """Split readable records, and put those of the columns that the header has in place of TEXT."""
    dialect = records.dialect
    assert dialect
    grammar, width, places = dialect.grammar, len(dialect.header), dialect.places(columns)
    table = _filled(records.table, grammar)
    if not len(table):
        return replace(records, table=table.drop_columns([TEXT]))
    texts, lines = texts_of(table), numbers(table[LINE])
    if _starts_any(texts, codecs.BOM_UTF8[:1]):  # as where files were joined; Arrow would drop only the first
        texts = strings([record.removeprefix(codecs.BOM_UTF8) for record in split(texts)])
    if grammar.escape != grammar.quote:
        texts = strings(list(map(grammar.doubled, split(texts))))
    found, uneven = _split(texts, grammar, list(places.values()), width)
    bad = [BadRow(int(lines[row]), f"it has {count} fields, and the header {width}") for row, count in uneven.items()]
    table = without(table.drop_columns([TEXT]), bad)
    arrays = [*table.columns, *(map(_unspaced, found) if dialect.spaced else found)]
    return replace(records, table=pa.Table.from_arrays(arrays, [*table.column_names, *places]), bad=records.bad + bad)


def _split(texts: pa.Array, grammar: Delimited, columns: list[int], width: int) -> _Split:
    """One delimiter too many at the end is forgiven."""
    found, uneven = _parsed(texts, grammar, columns, width)
    if longer := [row for row, count in uneven.items() if count == width + 1]:
        records = split(texts)
        for row in longer:
            records[row] = records[row].rstrip(b"\r\n").removesuffix(grammar.delimiter.encode()) + b"\n"
        return _parsed(strings(records), grammar, columns, width)
    return found, uneven


def _parsed(texts: pa.Array, grammar: Delimited, columns: list[int], width: int) -> _Split:
    from pyarrow import csv

    uneven = {}

    def skip(row: Any) -> str:
        uneven[row.number - 1] = row.actual_columns
        return "skip"

    offsets, names = record_offsets(texts), [str(i) for i in range(width)]
    block_size = max(_BLOCK, int(np.diff(offsets).max()) + 1)  # Arrow refuses a record over three blocks
    table = csv.read_csv(
        pa.BufferReader(texts.buffers()[2][: offsets[-1]]),
        csv.ReadOptions(column_names=names, use_threads=False, block_size=block_size),
        csv.ParseOptions(
            delimiter=grammar.delimiter,
            quote_char=grammar.quote or False,
            newlines_in_values=True,
            invalid_row_handler=skip,
        ),
        csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            include_columns=[names[i] for i in columns] or names[:1],
            null_values=[""],
            strings_can_be_null=True,
            check_utf8=False,
        ),
    )
    return [table[names[i]] for i in columns], uneven


def _filled(table: pa.Table, grammar: Delimited) -> pa.Table:
    """Drop the rows that hold only space and delimiters. A lone carriage return outside quotes becomes space."""
    texts = texts_of(table)
    offsets = record_offsets(texts)
    codes = np.frombuffer(texts.buffers()[2] or b"", np.uint8)[: offsets[-1]]
    returns = where(codes[:-1].data, ord("\r"))
    if len(lone := returns[codes[returns + 1] != ord("\n")]):
        codes = codes.copy()
        codes[grammar.unquoted(codes.data, lone)] = ord(" ")
        table = table.set_column(table.column_names.index(TEXT), TEXT, sliced(codes.data, offsets[1:]))
    blank = f" \t\r\n{grammar.delimiter}".encode()
    if len(codes) and not _starts_any(texts_of(table), blank):
        return table
    return rows_where(table, np.diff(np.searchsorted(np.flatnonzero(~np.isin(codes, list(blank))), offsets)) > 0)


def _starts_any(texts: pa.Array, codes: bytes) -> bool:
    """Whether some record starts with one of these bytes."""
    firsts = np.frombuffer(texts.buffers()[2], np.uint8).take(record_offsets(texts)[:-1], mode="clip")
    return bool(np.isin(firsts, list(codes), kind="table").any())


def _unspaced(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    with registered(scratch(), TEXT, pa.Table.from_arrays([cells], ["cell"])) as con:
        return fetch(con, f"""SELECT nullif(regexp_replace(cell, '^ "(.*)"$|^ ', '\\1'), '') FROM {TEXT}""").column(0)
