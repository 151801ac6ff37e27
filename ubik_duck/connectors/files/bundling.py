"""Joins the chunks of small files, as each chunk costs a few milliseconds whatever its size."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import pyarrow as pa

from ...errors import UbikError
from ...formats import text
from ...formats.csv_text import CsvText
from ...formats.grammar import Lines
from ...formats.payloads import FileRange, JsonText, Payload, PlainLines, TypedRows
from ..source import Chunk, Position, Stretch

_MOST_CHUNKS = 2000  # so that workers begin while more files are being opened


@dataclass(frozen=True)
class _Piece:
    """A payload taken apart. Those of one `kind` can be put together."""

    kind: JsonText | PlainLines | CsvText | pa.Schema  # for text, the payload without its data
    content: bytes | pa.Table
    lines: int
    size: int


def _piece(payload: Payload) -> _Piece | None:
    if isinstance(payload, TypedRows):
        table = payload.table
        size = table.get_total_buffer_size()
        return _Piece(table.schema, table, len(table), size) if size < text.CHUNK_BYTES // 8 else None
    if not isinstance(payload, JsonText | PlainLines | CsvText) or isinstance(payload.data, FileRange):
        return None
    if len(payload.data) >= text.CHUNK_BYTES // 8 or (isinstance(payload, JsonText) and payload.grammar != Lines()):
        return None
    data = bytes(payload.data).removesuffix(b"\n") + b"\n"
    if isinstance(payload, CsvText) and payload.dialect.grammar.has_stray_quote(data):  # the next file might close it
        return None
    return _Piece(replace(payload, data=b""), data, data.count(b"\n"), len(data))


@dataclass
class _Bundle:
    """Pieces of one kind that will become one chunk."""

    pieces: list[_Piece] = field(default_factory=list)
    position: Position = field(default_factory=dict)
    stretches: list[Stretch] = field(default_factory=list)
    lines: int = 0
    size: int = 0

    def takes(self, piece: _Piece) -> bool:
        is_full = self.size + piece.size > text.CHUNK_BYTES or len(self.pieces) == _MOST_CHUNKS
        return not is_full and type(piece.kind) is type(kind := self.pieces[0].kind) and piece.kind == kind

    def add(self, chunk: Chunk, piece: _Piece) -> None:
        self.pieces.append(piece)
        self.position |= chunk.position
        self.stretches += [replace(stretch, start=self.lines + stretch.start) for stretch in chunk.stretches]
        self.lines += piece.lines
        self.size += piece.size

    def chunk(self) -> Chunk:
        kind, contents = self.pieces[0].kind, [piece.content for piece in self.pieces]
        if isinstance(kind, JsonText | PlainLines | CsvText):
            return Chunk(replace(kind, data=b"".join(contents)), self.position, tuple(self.stretches))
        return Chunk(TypedRows(pa.concat_tables(contents).combine_chunks()), self.position, tuple(self.stretches))


def bundled(chunks: Iterable[Chunk | None]) -> Iterator[Chunk | None]:
    """Yield the same rows in fewer chunks, for a source with one partition. Nothing is held over a pause or an error."""
    bundle, failure = _Bundle(), None
    try:
        for chunk in chunks:
            piece = _piece(chunk.payload) if chunk else None
            if bundle.pieces and not (piece and bundle.takes(piece)):
                yield bundle.chunk()
                bundle = _Bundle()
            if chunk and piece:
                bundle.add(chunk, piece)
            else:
                yield chunk
    except UbikError as error:
        failure = error
    if bundle.pieces:
        yield bundle.chunk()
    if failure:
        raise failure
