"""What a chunk of a source holds, and how it becomes a table of records."""

from __future__ import annotations

import contextlib
import json
import os
import threading
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import BinaryIO, ClassVar, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from ..duck.engine import fetch, integers, numbers, registered, rows_where, scratch, strings
from ..duck.quoting import ident
from ..duck.typed_table import TypedTable, duckdb_types
from ..errors import UbikError
from ..schema.inference import Observer
from .compression import UTF_8
from .dialect import Dialect
from .grammar import MAX_NESTING, SEPARATES, Bytes, Lines, Objects, nesting, where

LINE = "__ubik_line"  # counted from the chunk's first
TEXT = "__ubik_text"
CHUNK_ROWS = 131_072
_RANGE_HINT = "A source may only grow. On Ray, every worker needs the same file at the same path."
_thread = threading.local()


class Unfinished(Exception):
    """A binary file ends within its header or a block, and may still be growing."""


class BadRow(NamedTuple):
    """A record that gives no row, and why."""

    line: int
    cause: str
    code: str = "BAD_ROW"
    raw: str | None = None  # given only where `texts` lacks it
    fix: str = ""  # for the hint, if the job is to be changed and not the record


@dataclass
class Records:
    """A payload's records before conversion: LINE, and a column for each field.

    A record of JSON or CSV is in TEXT, as it came: see `readable`.
    """

    table: pa.Table
    span: int  # how many lines or offsets the chunk covers
    bad: list[BadRow] = field(default_factory=list)
    tombstones: int = 0
    types: dict[str, str] = field(default_factory=dict)  # what to cast columns to, where Arrow does not tell
    dialect: Dialect | None = None  # of CSV
    encoding: str = UTF_8  # of the records that are not UTF-8
    others: list[pa.Table] = field(default_factory=list)  # more typed rows, whose writers had other schemas

    @property
    def dots_group(self) -> bool:
        """Whether 1.234 may be a whole number, as it may where commas delimit nothing."""
        return bool(self.dialect and self.dialect.grammar.delimiter != ",")


class Payload(Protocol):
    """The data of one chunk, in whatever format its source has."""

    kind: ClassVar[str]  # json, csv or typed

    def records(self, columns: Collection[str]) -> Records: ...

    def texts(self) -> pa.Table:
        """Return each record as it was written, in the columns LINE and TEXT."""

    def show(self, observer: Observer, lines: Collection[int] | None = None) -> None:
        """Give some or all of its records to the observer, which infers their types."""


@dataclass(frozen=True)
class FileRange:
    """A range of a file's bytes, which the worker reads for itself."""

    path: str
    start: int
    end: int
    ending: bytes
    file: BinaryIO | None = None  # within one process, the file itself, which may have been renamed since

    def __reduce__(self) -> tuple[type[FileRange], tuple[object, ...]]:
        return FileRange, (self.path, self.start, self.end, self.ending)

    def read(self) -> memoryview:
        """Read the bytes into this thread's buffer, which its next read fills again.

        Fresh pages would cost more than the reading.
        """
        if len(getattr(_thread, "buffer", ())) < self.end - self.start:
            _thread.buffer = np.empty(self.end - self.start + 2**16, np.uint8)
        data: memoryview = _thread.buffer[: self.end - self.start].data
        try:
            with contextlib.nullcontext(self.file) if self.file else open(self.path, "rb") as file:
                size = os.preadv(file.fileno(), [data], self.start)
        except OSError as error:
            raise UbikError(
                "SOURCE_ERROR", f"A worker cannot read {self.path}: {error.strerror}.", _RANGE_HINT
            ) from None
        if size != len(data) or data[-len(self.ending) :] != self.ending:
            raise UbikError("SOURCE_CHANGED", f"{self.path} changed while it was being read.", _RANGE_HINT)
        return data


def sliced(data: Bytes, ends: np.ndarray) -> pa.Array:
    """Return the records as Arrow strings, without a copy."""
    has_rest = not len(ends) or ends[-1] < len(data)
    offsets = np.empty(1 + len(ends) + has_rest, np.int64)
    offsets[0], offsets[-1], offsets[1 : 1 + len(ends)] = 0, len(data), ends
    return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(data)])


def record_offsets(texts: pa.Array) -> np.ndarray:
    return np.frombuffer(texts.buffers()[1], np.int64, len(texts) + 1)


def texts_of(table: pa.Table) -> pa.Array:
    """Return TEXT as one array whose buffers hold nothing else, without a copy if it is one."""
    for texts in table[TEXT].chunks[:1]:
        if (
            len(texts) == len(table)
            and not texts.offset
            and record_offsets(texts)[-1] == len(texts.buffers()[2] or b"")
        ):
            return texts
    return table[TEXT].combine_chunks()


def split(texts: pa.Array) -> list[bytes]:
    return list(texts.view(pa.large_binary()).to_pylist())


def as_utf8(texts: pa.Array, lines: np.ndarray, encoding: str, errors: str = "strict") -> tuple[pa.Array, list[BadRow]]:
    """Decode the records that are not UTF-8 already. Those that cannot be are bad rows, and are left blank."""
    try:
        texts.validate(full=True)
        return texts, []
    except pa.ArrowInvalid:
        records, bad = split(texts), []
    for index, record in enumerate(records):
        if record.isascii() or record.decode(errors="ignore").encode() == record:
            continue
        try:
            records[index] = record.decode(encoding, errors).encode()
        except UnicodeError:
            cause = "it is not valid UTF-8, or not in the file's encoding, which the csv option can name"
            bad.append(BadRow(int(lines[index]), cause, raw=record.decode(errors="backslashreplace")))
            records[index] = b""
    return strings(records), bad


def without(table: pa.Table, bad: list[BadRow]) -> pa.Table:
    return rows_where(table, ~np.isin(numbers(table[LINE]), [row.line for row in bad])) if bad else table


def no_rows() -> pa.Table:
    return pa.Table.from_arrays([integers([])], [LINE])


def with_lines(texts: pa.Array, lines: np.ndarray) -> pa.Table:
    return pa.Table.from_arrays([integers(lines), texts], [LINE, TEXT])


def readable(records: Records) -> Records:
    """Return records of text as DuckDB and Arrow can take them: in valid UTF-8, and not nested too deep."""
    table, lines = records.table, numbers(records.table[LINE])
    texts, bad = texts_of(table), list[BadRow]()
    if np.frombuffer(texts.buffers()[2] or b"", np.int8).min(initial=1) <= 0:  # a zero, or a byte beyond ASCII
        texts, bad = as_utf8(texts if records.dialect else _without_zeros(texts), lines, records.encoding)
    bad += [] if records.dialect else _too_deep(texts, lines)
    table = table.set_column(table.column_names.index(TEXT), TEXT, texts)
    return replace(records, table=without(table, bad), bad=records.bad + bad)


def _too_deep(texts: pa.Array, lines: np.ndarray) -> Iterator[BadRow]:
    offsets, data = record_offsets(texts), memoryview(texts.buffers()[2] or b"")
    for index in np.flatnonzero(np.diff(offsets) > 2 * MAX_NESTING):
        record = bytes(data[offsets[index] : offsets[index + 1]])
        has_many_brackets = record.count(b"[") + record.count(b"{") > MAX_NESTING
        if has_many_brackets and nesting(record, b"[{", b"]}")[1].max(initial=0) > MAX_NESTING:
            cause = f"it nests deeper than the limit of {MAX_NESTING} levels"
            yield BadRow(int(lines[index]), cause, "LIMIT_EXCEEDED", record.decode())


def _without_zeros(texts: pa.Array) -> pa.Array:
    """Drop the zero bytes before a record, which truncating a log can leave."""
    if np.frombuffer(texts.buffers()[2], np.uint8).min():
        return texts
    return strings([record.lstrip(b"\0") for record in split(texts)])


def _without_separators(data: Bytes, ends: np.ndarray) -> Bytes:
    """Return the text with space for the commas and brackets that stand between objects."""
    spaced = np.frombuffer(data, np.uint8).copy()
    solid = np.append(np.flatnonzero(~SEPARATES[spaced]), len(spaced))
    starts, separators = np.concatenate([[0], ends]), where(data, *b",[]")
    openings = solid[np.searchsorted(solid, starts)]  # where each record's own text begins
    is_between = separators < openings[np.searchsorted(starts, separators, "right") - 1]
    spaced[separators[is_between]] = ord(" ")
    return spaced.data


def on_lines(table: pa.Table, lines: np.ndarray) -> pa.Table:
    """Return a copy, as the table may be in a buffer that the next read fills again."""
    return table.take(integers(np.flatnonzero(np.isin(numbers(table[LINE]), lines))))


def chosen(table: pa.Table, lines: Collection[int] | None) -> list[str]:
    """Return the texts of some lines."""
    return list((table if lines is None else on_lines(table, np.fromiter(lines, np.int64)))[TEXT].to_pylist())


def show_json(texts: list[str], observer: Observer) -> None:
    for text in texts:
        try:
            record = json.loads(text)
        except (ValueError, RecursionError):
            continue
        if isinstance(record, dict):
            observer.see_object(record)


@dataclass(frozen=True)
class JsonText:
    """A payload of whole JSON records."""

    kind: ClassVar[str] = "json"
    data: Bytes | FileRange
    grammar: Lines | Objects = field(default_factory=Lines)
    encoding: str = UTF_8

    def __reduce__(self) -> tuple[type[JsonText], tuple[object, ...]]:
        return JsonText, (
            self.data if isinstance(self.data, FileRange) else bytes(self.data),
            self.grammar,
            self.encoding,
        )

    def records(self, columns: Collection[str] = ()) -> Records:
        data = self.data.read() if isinstance(self.data, FileRange) else self.data
        ends = self.grammar.ends(data, True)
        texts = sliced(data if isinstance(self.grammar, Lines) else _without_separators(data, ends), ends)
        # Objects may share a line, so it is records that are numbered.
        return Records(with_lines(texts, np.arange(len(texts))), len(texts), encoding=self.encoding)

    def texts(self) -> pa.Table:
        return readable(self.records()).table

    def show(self, observer: Observer, lines: Collection[int] | None = None) -> None:
        show_json(chosen(self.texts(), lines), observer)


@dataclass(frozen=True)
class JsonExcerpt:
    """A payload of some JSON records of another, under the lines that they have there."""

    kind: ClassVar[str] = "json"
    table: pa.Table

    def records(self, columns: Collection[str] = ()) -> Records:
        return Records(self.table, len(self.table))

    def texts(self) -> pa.Table:
        return self.table

    def show(self, observer: Observer, lines: Collection[int] | None = None) -> None:
        show_json(chosen(self.table, lines), observer)


@dataclass(frozen=True)
class PlainLines:
    """A payload of text in which each line that is not blank is a row, with the one column `line`.

    A broken character becomes U+FFFD.
    """

    kind: ClassVar[str] = "typed"
    data: Bytes | FileRange
    encoding: str = UTF_8

    def records(self, columns: Collection[str] = ()) -> Records:
        from pyarrow import compute

        data = self.data.read() if isinstance(self.data, FileRange) else self.data
        texts = sliced(data, Lines().ends(data, True))
        lines = np.arange(len(texts))
        texts, _ = as_utf8(texts, lines, self.encoding, "replace")
        texts = compute.ascii_ltrim(compute.ascii_rtrim(texts, "\r\n"), "\0")
        is_filled = compute.not_equal(compute.ascii_ltrim_whitespace(texts), "")
        table = pa.Table.from_arrays([integers(lines), texts], [LINE, "line"]).filter(is_filled)
        return Records(table, len(lines))

    def texts(self) -> pa.Table:
        return self.records().table.rename_columns([LINE, TEXT])

    def show(self, observer: Observer, lines: Collection[int] | None = None) -> None:
        observer.see_types({"line": "VARCHAR"})


@dataclass(frozen=True)
class TypedRows:
    """A payload of rows that have types already."""

    kind: ClassVar[str] = "typed"
    table: pa.Table
    types: dict[str, str] | None = None  # as in a TypedTable; None for those that DuckDB gives the Arrow types

    def records(self, columns: Collection[str]) -> Records:
        place = {name.lower(): i for i, name in reversed(list(enumerate(self.table.column_names)))}
        found = {name: place[name.lower()] for name in columns if name.lower() in place}
        table = self.table.select(list(found.values())).rename_columns(list(found))
        lines = integers(np.arange(len(self.table)))
        kinds = list((self.types or {}).values())
        return Records(
            table.append_column(LINE, lines) if found else pa.Table.from_arrays([lines], [LINE]),
            len(self.table),
            types={name: kinds[i] for name, i in found.items() if kinds},
        )

    def texts(self) -> pa.Table:
        rows = f"({TypedTable(self.table, self.types).select(TEXT)})" if self.types else TEXT
        with registered(scratch(), TEXT, self.table) as con:
            texts = fetch(con, f"SELECT to_json({ident(LINE)})::VARCHAR FROM {rows} AS {ident(LINE)}").column(0)
        return with_lines(texts, np.arange(len(texts)))

    def show(self, observer: Observer, lines: Collection[int] | None = None) -> None:
        observer.see_types(self.types or duckdb_types(self.table))


@dataclass(frozen=True)
class Unreadable:
    """A payload of rows that the source could not hand over. With none, it is an empty chunk."""

    kind: ClassVar[str] = "typed"
    bad: tuple[BadRow, ...] = ()

    def records(self, columns: Collection[str]) -> Records:
        return Records(no_rows(), len(self.bad), list(self.bad))

    def texts(self) -> pa.Table:
        return with_lines(strings([]), np.empty(0, np.int64))

    def show(self, observer: Observer, lines: Collection[int] | None = None) -> None:
        pass
