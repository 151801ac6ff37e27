"""A chunk of CSV. We find its records and set the bad ones aside, and Arrow splits the rest into cells."""

from __future__ import annotations

import codecs
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from ..duck.engine import fetch, numbers, registered, rows_where, scratch, strings
from ..schema.inference import Observer
from .compression import UTF_8
from .dialect import Dialect
from .grammar import Bytes, Delimited, where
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
_UNEVEN = "(the csv option sets names, comment and delim)"
_UNCLOSED = "a quoted field does not close at a delimiter or the end of the line (the csv option sets quote and escape)"


@dataclass(frozen=True)
class CsvText:
    """A payload of whole CSV records, without their header."""

    kind: ClassVar[str] = "csv"
    data: Bytes
    dialect: Dialect
    encoding: str = UTF_8

    def records(self, columns: Collection[str] = ()) -> Records:
        ends, stray, breaks = self.dialect.grammar.scan(self.data, True)
        texts = sliced(self.data, ends)
        offsets = record_offsets(texts)
        lines = np.arange(len(texts)) if len(ends) == len(breaks) else np.searchsorted(breaks, offsets[:-1])

        def text(row: int | np.integer) -> str:
            return str(self.data[offsets[row] : offsets[row + 1]], errors="backslashreplace")

        marked = (
            np.flatnonzero(_start_with(texts, mark)) if (mark := self.dialect.comment.encode()) and self.data else ()
        )
        comments = [row for row in marked if self.dialect.is_comment(text(row))]
        unclosed = sorted(set(np.searchsorted(offsets, stray, "right") - 1).difference(comments))
        bad = [BadRow(int(lines[row]), _UNCLOSED, raw=text(row)) for row in unclosed]
        span = len(breaks) if self.data[-1:] == b"\n" else len(breaks) + 1
        is_row = np.ones(len(lines), bool)
        is_row[comments + unclosed] = False
        table = rows_where(with_lines(texts, lines), is_row)
        return Records(table, span, bad, dialect=self.dialect, encoding=self.encoding)

    def texts(self) -> pa.Table:
        return readable(self.records()).table

    def show(self, observer: Observer, lines: Collection[int] | None = None) -> None:
        header, grammar = self.dialect.header, self.dialect.grammar
        observer.see_header(header)
        for row in map(grammar.cells, chosen(self.texts(), lines) if lines != () else []):
            if len(row) >= len(header) and row[len(header) :] in ([], [""]):
                observer.see_cells(zip(header, row, strict=False), grammar.delimiter)


def cells(records: Records, columns: Collection[str]) -> Records:
    """Split readable records, and put those of the columns that the header has in place of TEXT."""
    dialect = records.dialect
    assert dialect
    grammar, width, places = dialect.grammar, len(dialect.header), dialect.places(columns)
    table = _filled(_without_boms(records.table), grammar)
    if not len(table):
        return replace(records, table=table.drop_columns([TEXT]))
    texts, lines = texts_of(table), numbers(table[LINE])
    if not grammar.is_standard and len(where(texts.buffers()[2], ord(grammar.quote))):
        texts = strings(list(map(grammar.standard, split(texts))))
    found, uneven = _split(texts, grammar, list(places.values()), width)
    bad = [
        BadRow(int(lines[row]), f"it has {count} fields, and the header {width} {_UNEVEN}")
        for row, count in uneven.items()
    ]
    table = without(table.drop_columns([TEXT]), bad)
    arrays = [*table.columns, *(map(_unspaced, found) if dialect.spaced else found)]
    return replace(records, table=pa.Table.from_arrays(arrays, [*table.column_names, *places]), bad=records.bad + bad)


def _split(texts: pa.Array, grammar: Delimited, columns: list[int], width: int) -> _Split:
    """Split records into the cells of some columns. One delimiter too many at the end is forgiven."""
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


def _without_boms(table: pa.Table) -> pa.Table:
    """Drop the BOM before any record, as where files were joined. Arrow would drop only the first."""
    if not len(table) or not _start_with(texts := texts_of(table), codecs.BOM_UTF8[:1]).any():
        return table
    bare = strings([record.removeprefix(codecs.BOM_UTF8) for record in split(texts)])
    return table.set_column(table.column_names.index(TEXT), TEXT, bare)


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
    if len(codes) and not _start_with(texts_of(table), blank).any():
        return table
    return rows_where(table, np.diff(np.searchsorted(np.flatnonzero(~np.isin(codes, list(blank))), offsets)) > 0)


def _start_with(texts: pa.Array, codes: bytes) -> np.ndarray:
    """Return whether each record starts with one of these bytes."""
    firsts = np.frombuffer(texts.buffers()[2], np.uint8).take(record_offsets(texts)[:-1], mode="clip")
    return np.isin(firsts, list(codes), kind="table")


def _unspaced(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    with registered(scratch(), TEXT, pa.Table.from_arrays([cells], ["cell"])) as con:
        return fetch(con, f"""SELECT nullif(regexp_replace(cell, '^ ', ''), '') FROM {TEXT}""").column(0)
