"""How a text is laid out, and cutting it into chunks of whole records."""

from __future__ import annotations

import itertools
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

from ..errors import UbikError
from ..schema.fields import MAX_COLUMNS
from . import dialect
from .compression import AVRO_MAGIC, COMPRESSED, UTF_8, ByteStream, Seekable, encoding_of
from .csv_text import CsvText
from .dialect import Dialect
from .grammar import MAX_RECORD_BYTES, Bytes, Delimited, Grammar, Lines, Objects
from .payloads import BadRow, FileRange, JsonText, Payload, PlainLines, Unreadable

CHUNK_BYTES = 8 * 2**20
HEAD_BYTES = 2**18
_SAMPLES = 8
_SAMPLE_BYTES = 2**14
_FORMATS = {name: name for name in ("ndjson", "json", "csv", "parquet", "avro")} | {"jsonl": "ndjson", "tsv": "csv"}
_CONTROL = re.compile(rb"[\x01-\x08\x0e-\x1a\x1c-\x1f]")  # neither space nor the escape that colours a log
_MOST_DELIMITERS = 4  # such characters may delimit fields and their items, as in Hive's text
_FORMATS_HINT = "Save it as NDJSON, CSV, Parquet or Avro. Text may be compressed with gzip or zstd."
_OTHER_FILES = {
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"BZh9": "bzip2",
    b"\xfd7zXZ": "xz",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"\x04\x22\x4d\x18": "lz4",
    b"ARROW1\0": "an Arrow file",
    b"SQLite format 3\0": "a SQLite database",
    b"%PDF-": "a PDF document",
    b"PAR1\x15": "a Parquet file, which is read only as it was written and with no other format",
    AVRO_MAGIC: "an Avro file, which is read only as it was written and with no other format",
}

# What becomes of a last record that has no line break. 'if whole' takes it if it is a JSON object.
Ending = Literal["take", "if whole", "wait"]


def format_by_name(name: str) -> str | None:
    return _FORMATS.get(COMPRESSED.sub("", name.lower()).rpartition(".")[2])


class Settings(Protocol):
    """The options that say how text is read."""

    @property
    def format(self) -> str | None: ...
    @property
    def csv(self) -> Mapping[str, Any] | None: ...
    @property
    def encoding(self) -> str | None: ...
    @property
    def on_error(self) -> str: ...


@dataclass(frozen=True)
class Layout:
    """How a text is divided into records, and where the first begins."""

    grammar: Grammar
    start: int  # the offset of the first record
    first_line: int
    encoding: str  # of the records that are not UTF-8
    skips_bad_rows: bool
    dialect: Dialect | None = None
    is_plain: bool = False  # lines of text
    is_array: bool = False

    @property
    def header(self) -> tuple[str, ...]:
        return self.dialect.header if self.dialect else ()

    def label(self, name: str) -> str:
        return f"{name}, record " if isinstance(self.grammar, Objects) else f"{name}, line "

    def whole_records(self, data: bytes, most: int | None = None) -> bytes:
        """Return the whole records at the start of a text that may go on."""
        ends = self.grammar.ends(data, False)[:most]
        return data[: ends[-1]] if len(ends) else b""

    def payload(self, data: Bytes | FileRange) -> Payload:
        if not isinstance(self.grammar, Delimited):
            return PlainLines(data, self.encoding) if self.is_plain else JsonText(data, self.grammar, self.encoding)
        assert self.dialect and not isinstance(data, FileRange)
        return CsvText(data, self.dialect, self.encoding)


def sniff(
    name: str, stream: ByteStream, options: Settings, *, whole: bool, known: Collection[str] = ()
) -> Layout | None:
    """Return a text's layout, or None while there is too little to tell. `whole` says that the last line needs no line break.

    `known` are names that the source's columns may have, which tell a header from a row.
    """
    lead, head = _head(name, stream, keeps_blank_lines="skip" in (options.csv or {}))
    for magic, what in _OTHER_FILES.items():
        if head.startswith(magic):
            raise UbikError("SOURCE_ERROR", f"{name} is {what}.", _FORMATS_HINT)
    if options.format != "lines" and _is_binary(head):
        raise _not_text(name)
    text = head.decode(errors="surrogateescape")
    start = text.lstrip()
    is_enough = whole or "\n" in start or len(head) >= HEAD_BYTES or start.startswith(("[", "{"))
    if not start or not is_enough:
        return None
    encoding = UTF_8 if options.encoding else encoding_of(lead[:3] + head)
    layout = Layout(Lines(), len(lead), 1 + lead.count(b"\n"), encoding, options.on_error == "skip")
    looks_like_json = re.match(r"\s*(\{|\[\s*(\{|\]|$))", text) or re.search(r'^\{\s*"', text[:4096], re.MULTILINE)
    declared = options.format or format_by_name(name)
    kind = declared or ("json" if looks_like_json else "csv")
    if kind == "lines":
        return replace(layout, is_plain=True)
    if kind != "csv":
        if options.format == "ndjson" or _one_a_line(text):
            return layout
        return replace(layout, grammar=Objects(), first_line=1, is_array=start.startswith("["))
    if text.count("\0", 0, 1024) > 20:
        raise _not_text(name)
    found = dialect.sniff(head, encoding, whole and len(head) < HEAD_BYTES, options.csv or {}, known)
    _check_header(name, found, is_csv=bool(declared or options.csv))
    below = b"".join(head.split(b"\n", found.lines_above)[found.lines_above :])
    above = len(head) - len(below)
    if above == HEAD_BYTES:
        message = f"The header of {name} does not end within the limit of {HEAD_BYTES // 1024} KB."
        raise UbikError("LIMIT_EXCEEDED", message, "Check the format.")
    first_line = layout.first_line + head.count(b"\n", 0, above)
    return replace(layout, grammar=found.grammar, start=layout.start + above, first_line=first_line, dialect=found)


def _is_binary(head: bytes) -> bool:
    """Return whether a file's first bytes are binary. Text with some garbage in it is still text, with some bad rows."""
    if not _CONTROL.search(head, 0, 256) or re.search(rb'(?m)^\s*\[?\{\s*"[ -~]*":', head[:4096]):
        return False
    found = _CONTROL.findall(head)
    is_varied = len(set(found)) > _MOST_DELIMITERS or b"\0" in head[:256]
    return is_varied and len(found) > len(head) / 50


def _not_text(name: str) -> UbikError:
    return UbikError("SOURCE_ERROR", f"{name} is not text, nor a binary format that can be read.", _FORMATS_HINT)


def binary_format(name: str, head: bytes, declared: str | None) -> str | None:
    """Return 'parquet' or 'avro', if the option, the first four bytes or the name says so."""
    if declared == "protobuf":
        hint = "Leave format out for this source. Each stream can have its own."
        raise UbikError("USAGE", f"format='protobuf' is for Kafka topics, and {name} is none.", hint)
    found = declared or {b"PAR1": "parquet", AVRO_MAGIC: "avro"}.get(head[:4]) or format_by_name(name)
    return found if found in ("parquet", "avro") else None


def _head(name: str, stream: ByteStream, *, keeps_blank_lines: bool) -> tuple[bytes, bytes]:
    """Return what stands before the first line with any text, and the start of the rest."""
    size, blank = HEAD_BYTES, rb"" if keeps_blank_lines else rb"(?:[\s\0]*[\n\0])?"
    while True:
        data = stream.peek(0, size)
        lead = re.match(rb"(?:\xef\xbb\xbf)?" + blank, data).end()  # type: ignore[union-attr]
        if len(data) < size or size - lead >= HEAD_BYTES:
            return data[:lead], data[lead : lead + HEAD_BYTES]
        if lead > MAX_RECORD_BYTES:
            message = f"{name} starts with more than the limit of {MAX_RECORD_BYTES // 2**20} MB of blank."
            raise UbikError("LIMIT_EXCEEDED", message, "Take that out of the file.")
        size = 2 * lead + HEAD_BYTES


def _check_header(name: str, found: Dialect, *, is_csv: bool) -> None:
    header = found.header
    if len(header) > MAX_COLUMNS:
        message = f"{name} has {len(header):,} columns, and the limit is {MAX_COLUMNS:,}."
        raise UbikError("LIMIT_EXCEEDED", message, "Check its delimiter, or leave columns out of the file.")
    is_sentence = len(header) == 1 and len(found.first_cell.split()) > (1 if ".log" in os.path.basename(name) else 4)
    if not is_csv and (is_sentence or re.search(r"\d:\d\d:\d\d", found.first_cell)):
        hint = (
            "To read it as one column, line, use format='lines' (--format lines). "
            """For CSV, use format='csv'."""
        )
        raise UbikError("SOURCE_ERROR", f"{name} is neither JSON nor a table with a header.", hint)


def _one_a_line(text: str) -> bool:
    """Return whether it is NDJSON, perhaps with a broken first line."""
    lines = [line.rstrip() for line in text.lstrip().split("\n", 20)[:20] if line.strip()]
    if lines[0].startswith("["):
        return not re.match(r"\s*\[\s*(\{|\]|$)", text)
    if re.search(r"\}\s*,?\s*\{", lines[0]) and not any(map(_is_json, lines)):
        return False
    is_mostly_flat = 2 * sum(line.startswith("{") and line.endswith("}") for line in lines) >= len(lines)
    may_go_on = lines[0] == "{" or (lines[0].startswith("{") and len(lines) > 1)
    return is_mostly_flat or not may_go_on or _is_json(lines[0])


def _is_json(text: str | bytes) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False


def samples(stream: ByteStream, layout: Layout, ending: Ending) -> Iterator[Payload]:
    """Yield the first records and, if the stream can seek, some from across the rest."""
    body = stream.peek(layout.start, HEAD_BYTES)
    short = len(body) < HEAD_BYTES
    if short and ending == "take":
        yield layout.payload(body)
    elif not short and (first := layout.whole_records(body, 1000)):
        yield layout.payload(first)
    else:
        yield layout.payload(b"")
        yield from (payload for payload, _ in itertools.islice(cut(stream, layout, layout.start, None, ending), 2))
    if isinstance(stream, Seekable) and not isinstance(layout.grammar, Objects) and not short:
        for step in range(1, _SAMPLES + 1):
            data = stream.peek((stream.size() - _SAMPLE_BYTES) * step // _SAMPLES, _SAMPLE_BYTES)
            yield layout.payload(data[data.find(b"\n") + 1 : data.rfind(b"\n") + 1])


def ranges(stream: Seekable, path: str, layout: Layout, offset: int, chunks: int) -> Iterator[tuple[Payload, int]]:
    """Yield ranges of whole lines for workers to read, each with the offset after it.

    Each is about `chunks` chunks long. The end of the file is left to `cut`.
    """
    file, step = None, chunks * CHUNK_BYTES
    while b"\n" in (near := stream.peek(offset + step, 65536)):
        file = file or stream.duplicate()
        ending = near[: near.index(b"\n") + 1]
        start, offset = offset, offset + step + len(ending)
        yield layout.payload(FileRange(path, start, offset, ending, file)), offset


def cut(
    stream: ByteStream, layout: Layout, offset: int, most_rows: int | None, ending: Ending
) -> Iterator[tuple[Payload, int]]:
    """Yield payloads from the offset on, each with the offset after it, until no whole record is left."""
    grammar, wanted = layout.grammar, CHUNK_BYTES
    while data := stream.peek(offset, wanted):
        at_end = len(data) < wanted
        if not most_rows and grammar.ends_at_each_line(data):
            ends = [data.rfind(b"\n") + 1] if b"\n" in data else []
        else:
            every = grammar.ends(data, (at_end and ending == "take") or len(data) > MAX_RECORD_BYTES)
            ends = (every[most_rows - 1 : -1 : most_rows].tolist() if most_rows else []) + every[-1:].tolist()
        if not ends and len(data) > MAX_RECORD_BYTES:
            cause = f"it is longer than the limit of {MAX_RECORD_BYTES // 2**20} MB"
            too_long = Unreadable((BadRow(0, cause, "LIMIT_EXCEEDED", data[:1000].decode(errors="replace")),))
            if not layout.skips_bad_rows and not isinstance(grammar, Objects):
                yield too_long, offset  # which stops the job, so its end is not looked for
                return
            skipped = _skip_line(stream, offset + len(data), ending) if not isinstance(grammar, Objects) else None
            if skipped is None:
                message = f"The record at byte {offset:,} cannot be read: {cause}."
                raise UbikError("LIMIT_EXCEEDED", message, "Check the format.")
            offset, wanted = skipped, CHUNK_BYTES
            yield too_long, offset
            continue
        if not ends and at_end:
            if not _takes_rest(layout, data, ending):
                return
            ends = [len(data)]
        for begin, end in itertools.pairwise([0, *ends]):
            yield layout.payload(memoryview(data)[begin:end]), offset + end
        if ends:
            offset, wanted = offset + ends[-1], CHUNK_BYTES
        else:
            wanted = min(4 * wanted, MAX_RECORD_BYTES) + 1


def _takes_rest(layout: Layout, rest: bytes, ending: Ending) -> bool:
    if isinstance(layout.grammar, Objects):
        return ending == "take" and bool(rest.strip(b" \t\r\n,[]"))
    return ending == "take" or (ending == "if whole" and not (layout.dialect or layout.is_plain) and _is_json(rest))


def _skip_line(stream: ByteStream, offset: int, ending: Ending) -> int | None:
    while data := stream.peek(offset, CHUNK_BYTES):
        if b"\n" in data:
            return offset + data.index(b"\n") + 1
        offset += len(data)
    return offset if ending == "take" else None
