"""How a text is laid out, and cutting it into chunks of whole records."""

from __future__ import annotations

import codecs
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from ..duck.quoting import unique
from ..errors import UbikError
from ..options import Options
from .compression import COMPRESSED, ByteStream, Seekable
from .grammar import MAX_RECORD_BYTES, Bytes, Delimited, Grammar, Lines, Objects
from .payloads import BadRow, CsvText, FileRange, JsonText, Payload, Unreadable, cells_of

CHUNK_BYTES = 8 * 2**20
HEAD_BYTES = 2**18
_SAMPLES = 8
_SAMPLE_BYTES = 2**14
_FORMATS = {"ndjson": "ndjson", "jsonl": "ndjson", "json": "json", "csv": "csv", "tsv": "csv", "parquet": "parquet"}
_OTHER_FILES = {
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"BZh9": "bzip2",
    b"\xfd7zXZ": "xz",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
}


def format_by_name(name: str) -> str | None:
    return _FORMATS.get(COMPRESSED.sub("", name.lower()).rpartition(".")[2])


@dataclass(frozen=True)
class Layout:
    grammar: Grammar
    start: int = 0  # the offset of the first record
    first_line: int = 1
    header: tuple[str, ...] = ()
    western: bool = False
    spaced: bool = False  # a space follows each delimiter
    is_array: bool = False

    def label(self, name: str) -> str:
        return f"{name}, record " if isinstance(self.grammar, Objects) else f"{name}, line "

    def payload(self, data: Bytes) -> Payload:
        if isinstance(self.grammar, Delimited):
            return CsvText(data, self.grammar, self.header, self.western, self.spaced)
        return JsonText(data, self.grammar, self.western)


def sniff(name: str, stream: ByteStream, options: Options, *, whole: bool) -> Layout | None:
    """None while there is too little to tell. `whole` says that the last line needs no line break."""
    head, declared = stream.peek(0, HEAD_BYTES), options.format
    for magic, what in _OTHER_FILES.items():
        if head.startswith(magic):
            raise UbikError(
                "SOURCE_ERROR", f"{name} is {what}.", "Save it as NDJSON, CSV or Parquet; gzip and zstd are read."
            )
    start = len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
    text = head[start:].decode(errors="surrogateescape")
    if not text.strip() or not (whole or "\n" in text.lstrip() or len(head) >= HEAD_BYTES or text.lstrip()[0] in "[{"):
        return None
    western = not start and not re.search("[\x80-\udc7f\udd00-\U0010ffff]", text)
    looks_like_json = re.match(r"\s*(\{|\[\s*(\{|\]|$))", text) or re.search(r'^\{\s*"', text[:4096], re.MULTILINE)
    kind = declared or format_by_name(name) or ("json" if looks_like_json else "csv")
    if kind != "csv":
        if declared == "ndjson" or _one_a_line(text):
            return Layout(Lines(), start, western=western)
        return Layout(Objects(), start, western=western, is_array=text.lstrip().startswith("["))
    if text.count("\0", 0, 1024) > 20:
        raise UbikError("SOURCE_ERROR", f"{name} is not text.", "The formats are NDJSON, JSON, CSV and Parquet.")
    return _csv_layout(head, start, western, whole and len(head) < HEAD_BYTES)


def _one_a_line(text: str) -> bool:
    """Whether it is NDJSON, perhaps with a broken first line."""
    lines = [line.rstrip() for line in text.lstrip().split("\n", 20)[:20] if line.strip()]
    if lines[0].startswith("["):
        return not re.match(r"\s*\[\s*(\{|\]|$)", text)
    if re.search(r"\}\s*,?\s*\{", lines[0]) and not any(map(is_json, lines)):
        return False
    flat = sum(line.startswith("{") and line.endswith("}") for line in lines)
    return (
        is_json(lines[0])
        or 2 * flat >= len(lines)
        or (len(lines) == 1 and lines[0] != "{")
        or not lines[0].startswith("{")
    )


def is_json(text: str | bytes) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False


Row = tuple[int, list[str]]  # where it ends, and its cells


def _csv_layout(head: bytes, start: int, western: bool, whole: bool) -> Layout:
    """The delimiter is the one that splits the most rows as it splits their header."""
    body = head[start:]
    named = re.match(rb"sep=(.)\r?\n", body)
    found = []
    for delimiter in named[1].decode("latin-1") if named else ",\t;|":
        ends = Delimited(delimiter).ends(body, whole)[:100].tolist()
        ends += [len(body)] * (len(ends) < 100 and (whole or not ends) and ends[-1:] != [len(body)])
        rows = [
            (end, cells_of(_decode(body[begin:end]), delimiter)) for begin, end in zip([0, *ends], ends, strict=False)
        ]
        rows = [row for row in rows[bool(named) :] if _filled(row[1])] or [(len(body), [""])]
        (end, cells), alike = _header(rows)
        found.append(((alike, len(cells)), delimiter, end, cells, rows))
    (alike, _), delimiter, end, cells, _ = max(found, key=lambda each: each[0])
    if not alike:  # a single column, in which a comma among digits is a decimal mark
        _, delimiter, _, _, rows = found[0]
        delimiter = ";" if any(re.fullmatch(r"-?\d+,\d+", ",".join(cells)) for _, cells in rows) else delimiter
        end, cells = rows[0]
    spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
    names = tuple(unique([cell.strip() or f"column{i}" for i, cell in enumerate(cells)]))
    return Layout(Delimited(delimiter), start + end, body.count(b"\n", 0, end) + 1, names, western, spaced)


def _filled(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+\d.,\s]+", cell))


def _header(rows: list[Row]) -> tuple[Row, int]:
    """The first row that is no title, and how many rows are as wide. Taking a header for a title would lose a row."""
    widths = Counter(len(cells) for _, cells in rows[1:] or rows)
    width, most = max(widths, key=lambda n: (widths[n], n)), min(len(rows) - 1, 10)
    index = next((i for i in range(most) if not _is_title(rows[i][1], rows[i + 1][1], width)), most)
    (end, cells), below = rows[index], [cells for _, cells in rows[index + 1 :]]
    if len(cells) > width > 1 and not _filled(cells[width:]):
        cells = cells[:width]
    if len(cells) == width - 1 > 1 and not any(_filled(row[-1:]) for row in below if len(row) == width):
        cells = [*cells, ""]
    if len(cells) < 2 or (index and all(map(_is_number, _filled(cells)))):
        return (end, cells), 0
    return (end, cells), 1 + sum(len(row) == len(cells) for row in below)


def _is_title(cells: list[str], following: list[str], width: int) -> bool:
    filled = _filled(cells)
    if width < 2 or filled == cells[:1] or (cells[0].startswith("#") and len(cells) != width):
        return width > 1
    spaced, also_spaced = (all(cell.startswith(" ") for cell in row[1:]) for row in (filled, following))
    is_caption = 2 * len(filled) <= width == len(_filled(following)) and not any(map(_is_number, following))
    is_prose = spaced and not also_spaced and (len(cells) != width or not any(map(_is_number, following)))
    return bool(cells[0]) and (is_prose or is_caption)


def _decode(record: bytes) -> str:
    try:
        return record.decode()
    except UnicodeDecodeError:
        return record.decode("cp1252", "replace")


def samples(stream: ByteStream, layout: Layout, ending: str) -> Iterator[Payload]:
    """The first records and, if the stream can seek, some from across the rest."""
    body = stream.peek(layout.start, HEAD_BYTES)
    short = len(body) < HEAD_BYTES
    ends = layout.grammar.ends(body, short)
    if short and ending == "take":
        yield layout.payload(body)
    elif len(ends) and not short:
        yield layout.payload(body[: ends[:1000][-1]])
    else:
        yield layout.payload(b"")
        yield from (payload for payload, _ in itertools.islice(cut(stream, layout, layout.start, None, ending), 2))
    if isinstance(stream, Seekable) and not isinstance(layout.grammar, Objects) and not short:
        for step in range(1, _SAMPLES + 1):
            data = stream.peek((stream.size() - _SAMPLE_BYTES) * step // _SAMPLES, _SAMPLE_BYTES)
            yield layout.payload(data[data.find(b"\n") + 1 : data.rfind(b"\n") + 1])


def ranges(stream: Seekable, path: str, layout: Layout, offset: int) -> Iterator[tuple[Payload, int]]:
    """Stretches of lines for workers to read, each with the offset after it. The file's end is left to `cut`."""
    file, step = stream.duplicate(), 2 * CHUNK_BYTES
    while b"\n" in (near := stream.peek(offset + step, 65536)):
        ending = near[: near.index(b"\n") + 1]
        start, offset = offset, offset + step + len(ending)
        yield JsonText(FileRange(path, start, offset, ending, file), western=layout.western), offset


def cut(
    stream: ByteStream, layout: Layout, offset: int, most_rows: int | None, ending: str
) -> Iterator[tuple[Payload, int]]:
    """Payloads from the offset on, each with the offset after it, until no whole record is left.

    `ending` says what becomes of a last record with no line break: 'take', 'if whole' or 'wait'.
    """
    grammar, wanted = layout.grammar, CHUNK_BYTES
    while data := stream.peek(offset, wanted):
        at_end = len(data) < wanted
        if isinstance(grammar, Lines) and not most_rows:
            ends = [data.rfind(b"\n") + 1] * (b"\n" in data)
        else:
            every = grammar.ends(data, (at_end and ending == "take") or len(data) > MAX_RECORD_BYTES).tolist()
            ends = every[(most_rows or len(every) + 1) - 1 : -1 : most_rows] + every[-1:]
        if not ends and len(data) > MAX_RECORD_BYTES:
            skipped = _skip_line(stream, offset + len(data), ending) if not isinstance(grammar, Objects) else None
            cause = f"it is longer than the limit of {MAX_RECORD_BYTES // 2**20} MB"
            if skipped is None:
                raise UbikError(
                    "LIMIT_EXCEEDED", f"The record at byte {offset:,} cannot be read: {cause}.", "Check the format."
                )
            offset, wanted = skipped, CHUNK_BYTES
            yield Unreadable((BadRow(0, cause, "LIMIT_EXCEEDED", data[:1000].decode(errors="replace")),)), offset
            continue
        if not ends and at_end and _takes_rest(grammar, data, ending):
            ends = [len(data)]
        if not ends and at_end:
            return
        for begin, end in zip([0, *ends], ends, strict=False):
            yield layout.payload(memoryview(data)[begin:end]), offset + end
        offset, wanted = (offset + ends[-1], CHUNK_BYTES) if ends else (offset, min(4 * wanted, MAX_RECORD_BYTES) + 1)


def _takes_rest(grammar: Grammar, rest: bytes, ending: str) -> bool:
    if isinstance(grammar, Objects):
        return ending == "take" and bool(rest.strip(b" \t\r\n,[]"))
    return ending == "take" or (ending == "if whole" and isinstance(grammar, Lines) and is_json(rest))


def _skip_line(stream: ByteStream, offset: int, ending: str) -> int | None:
    while data := stream.peek(offset, CHUNK_BYTES):
        if b"\n" in data:
            return offset + data.index(b"\n") + 1
        offset += len(data)
    return offset if ending == "take" else None
