"""An Avro container file: a header with the schema, then compressed blocks of records. It may still be growing."""

from __future__ import annotations

import bz2
import io
import lzma
import zlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import pyarrow as pa

from ...duck.engine import strings
from ...errors import UbikError, describe
from ...schema.inference import Observer
from .. import binary
from ..compression import AVRO_MAGIC, COMPRESSED, Seekable
from ..payloads import CHUNK_ROWS, BadRow, Payload, Records, Unfinished, Unreadable, on_lines
from ..text import CHUNK_BYTES
from .reader import fastavro, reader_of

_SYNC_BYTES = 16
_MOST_BLOCK_ROWS = 2**27
_HEADER = {"type": "map", "values": "bytes"}


def _snappy(block: bytes) -> bytes:
    zigzag, _ = binary.read_long(block, 0)
    size = (zigzag << 1) ^ (zigzag >> 63)  # Snappy's varint has no sign
    data = bytes(pa.decompress(block[:-4], size, "snappy"))
    if zlib.crc32(data) != int.from_bytes(block[-4:]):
        raise ValueError("the checksum is wrong")
    return data


_CODECS: dict[str, Callable[[bytes], bytes]] = {
    "null": bytes,
    "deflate": lambda block: zlib.decompress(block, -zlib.MAX_WBITS),
    "snappy": _snappy,
    "zstandard": lambda block: pa.CompressedInputStream(pa.BufferReader(block), "zstd").read(),
    "bzip2": bz2.decompress,
    "xz": lzma.decompress,
}
_DAMAGE = (ValueError, OSError, IndexError, EOFError, MemoryError, OverflowError, zlib.error, lzma.LZMAError)


class _Header(NamedTuple):
    schema: str
    codec: str
    sync: bytes
    end: int


class _Block(NamedTuple):
    rows: int
    data: bytes


@dataclass(frozen=True)
class Blocks:
    """A payload of compressed Avro blocks: their records from `start` to before `end`."""

    kind: ClassVar[str] = "typed"
    header: _Header
    blocks: tuple[_Block, ...] = ()
    start: int = 0
    end: int = 0

    def records(self, columns: Collection[str] | None) -> Records:
        reader, decompress = reader_of((self.header.schema,)), _CODECS[self.header.codec]
        lines, span = np.arange(sum(block.rows for block in self.blocks)) - self.start, self.end - self.start
        try:
            data = b"".join(decompress(block.data) for block in self.blocks)
            table, bad = binary.numbered(reader.read_block(data, len(lines), columns), lines), list[BadRow]()
        except _DAMAGE:
            table, bad = self._salvage(lines, columns)
        if span < len(lines):
            table, bad = on_lines(table, np.arange(span)), [row for row in bad if 0 <= row.line < span]
        return Records(table, span, bad)

    def _salvage(self, lines: np.ndarray, columns: Collection[str] | None) -> tuple[pa.Table, list[BadRow]]:
        """Return the rows that can be read of damaged blocks, and the bad rows.

        A block that is not made of whole records gives none, as nothing tells where it went wrong.
        """
        reader = reader_of((self.header.schema,))
        values, kept, bad = list[bytes](), list[int](), list[BadRow]()
        for block, own in zip(self.blocks, np.split(lines, np.cumsum([b.rows for b in self.blocks])), strict=False):
            try:
                found = list(reader.split(data := _CODECS[self.header.codec](block.data), block.rows))
                if len(found) < block.rows or sum(map(len, found)) != len(data):
                    raise ValueError("its records do not fit the schema")
            except _DAMAGE as error:
                bad += [BadRow(line, f"its block is damaged ({describe(error)})") for line in own.tolist()]
            else:
                values += found
                kept += own.tolist()
        (table,), causes = binary.salvage(
            reader, strings(values).view(pa.large_binary()), np.array(kept, np.int64), columns
        )
        pairs = zip(kept, values, strict=True)
        return table, bad + [binary.bad_row(line, causes[line], value) for line, value in pairs if line in causes]

    def texts(self) -> pa.Table:
        return binary.as_json(self.records(None))

    def show(self, observer: Observer, lines: Collection[int] | None = None) -> None:
        binary.show_columns(reader_of((self.header.schema,)), observer)


def _damaged(path: str, cause: str) -> UbikError:
    return UbikError("SOURCE_ERROR", f"{path} cannot be read: {cause}.", "Restore it, or move it out of the source.")


def _header(raw: Seekable, path: str) -> _Header:
    if not AVRO_MAGIC.startswith(raw.peek(0, len(AVRO_MAGIC))):
        hint = "format is the source's, so leave it out if that is not Avro. A Kafka sink needs only schema_registry."
        if COMPRESSED.search(path.lower()):
            hint = "Decompress it. An Avro file is read only as it was written, and has a codec of its own."
        raise UbikError("SOURCE_ERROR", f"{path} is not an Avro container file.", hint)
    for size in (2**14, CHUNK_BYTES):
        stream = io.BytesIO(raw.peek(len(AVRO_MAGIC), size))
        try:
            entries: dict[str, bytes] = fastavro.schemaless_reader(stream, _HEADER, None)  # type: ignore[assignment]
            if len(sync := stream.read(_SYNC_BYTES)) < _SYNC_BYTES:
                continue
            reader_of((schema := entries["avro.schema"].decode(),))
        except (EOFError, IndexError):
            continue
        except (KeyError, *_DAMAGE) as error:
            raise _damaged(path, f"its header has no valid schema ({describe(error)})") from None
        if (codec := entries.get("avro.codec", b"null").decode(errors="replace")) not in _CODECS:
            raise _damaged(path, f"its codec is {codec}, and not one of {', '.join(_CODECS)}")
        return _Header(schema, codec, sync, len(AVRO_MAGIC) + stream.tell())
    raise Unfinished


def _blocks(raw: Seekable, path: str, header: _Header, offset: int) -> Iterator[tuple[_Block, int]]:
    """Yield the blocks that have records from the offset on, each with the number of records before it.

    The last may be cut short.
    """
    at, before, size = header.end, 0, raw.size()
    while at < size:
        try:
            rows, used = binary.read_long(lead := raw.peek(at, 20), 0)
            length, used = binary.read_long(lead, used)
        except IndexError:
            raise Unfinished(before) from None
        is_possible, end = 0 <= rows < _MOST_BLOCK_ROWS and length >= 0, at + used + length
        if is_possible and end + _SYNC_BYTES > size and header.sync not in raw.peek(at, min(size - at, CHUNK_BYTES)):
            raise Unfinished(before)
        if not is_possible or end > size or raw.peek(end, _SYNC_BYTES) != header.sync:
            raise _damaged(path, f"the block at byte {at:,} is damaged")
        if rows and before + rows > offset:
            yield _Block(rows, raw.peek(at + used, length)), before
        at, before = end + _SYNC_BYTES, before + rows


def columns_of(raw: Seekable, path: str) -> Payload:
    try:
        return Blocks(_header(raw, path))
    except Unfinished:
        return Unreadable()


def batches(
    raw: Seekable, path: str, offset: int, most_rows: int | None, *, is_complete: bool
) -> Iterator[tuple[Payload, int]]:
    """Yield payloads from the offset on, each with the number of records up to its end.

    If the file `is_complete`, an end that is cut short is one bad row. Otherwise that raises Unfinished.
    """
    try:
        yield from _batches(raw, path, _header(raw, path), offset, most_rows)
    except Unfinished as cut:
        (whole,) = cut.args or (0,)
        if not is_complete or offset > whole:
            raise
        yield Unreadable((BadRow(0, "the file is cut short here"),)), whole + 1


def _batches(
    raw: Seekable, path: str, header: _Header, offset: int, most_rows: int | None
) -> Iterator[tuple[Payload, int]]:
    for blocks, before in _grouped(_blocks(raw, path, header, offset), min(most_rows or CHUNK_ROWS, CHUNK_ROWS)):
        rows = sum(block.rows for block in blocks)
        for start in range(max(0, offset - before), rows, most_rows or rows):
            end = min(start + (most_rows or rows), rows)
            yield Blocks(header, blocks, start, end), before + end


def _grouped(blocks: Iterator[tuple[_Block, int]], most_rows: int) -> Iterator[tuple[tuple[_Block, ...], int]]:
    """Yield runs of blocks, each with the number of records before it. What precedes an error is given first."""
    run, first, size, failure = list[_Block](), 0, 0, None
    try:
        for block, before in blocks:
            if run and (before + block.rows - first > most_rows or size > CHUNK_BYTES // 2):
                yield tuple(run), first
                run = []
            if not run:
                first, size = before, 0
            run.append(block)
            size += len(block.data)
    except (Unfinished, UbikError) as error:
        failure = error
    if run:
        yield tuple(run), first
    if failure:
        raise failure
