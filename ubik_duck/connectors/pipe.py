"""Standard input or a named pipe. It cannot be replayed."""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Iterator

from ..errors import UbikError
from ..formats import text
from ..formats.compression import Sequential, decoded_blocks
from ..formats.payloads import Payload
from ..options import Options
from .prefetch import Prefetcher
from .source import Chunk, Position, ReadContext, Source, Stretch


class Pipe(Source):
    replayable = finite = False

    def __init__(self, name: str, options: Options, named: Collection[str] = ()) -> None:
        self.name = "stdin" if name == "-" else name
        self._options, self._named = options, named
        self._context = ReadContext()  # until it is read
        self._layout: text.Layout | None = None
        self._prefetcher = Prefetcher(self._raw_blocks(name), 64)
        self._stream = Sequential(self._blocks())

    def _raw_blocks(self, name: str) -> Iterator[bytes]:
        with open(0 if name == "-" else name, "rb", buffering=0, closefd=name != "-") as file:
            yield from decoded_blocks(lambda size: os.read(file.fileno(), size), self._options.encoding)

    def _blocks(self) -> Iterator[bytes]:
        while not self._prefetcher.ended:
            yield b"".join(self._prefetcher.take(16, self._context.poll_seconds / 4))

    def _sniff(self) -> bytes:
        head = self._stream.peek(0, text.HEAD_BYTES)
        if binary := text.binary_format(self.name, head, self._options.format):
            message = f"{binary.title()} cannot be read from a pipe."
            raise UbikError("SOURCE_ERROR", message, "Give the file's path as the source.")
        if self._stream.ended or len(head) == text.HEAD_BYTES or b"\n" in head.lstrip():
            self._layout = text.sniff(
                self.name, self._stream, self._options, whole=self._stream.ended, known=self._named
            )
        return head

    def sample(self) -> Iterator[Payload]:
        """Yield what has come within a moment. If nothing has, the first rows to come decide the types."""
        deadline = time.monotonic() + 0.1
        while len(self._sniff()) < text.HEAD_BYTES and not self._stream.ended and time.monotonic() < deadline:
            pass
        if self._layout:
            body = self._stream.peek(self._layout.start, text.HEAD_BYTES)
            is_whole = self._stream.ended and len(body) < text.HEAD_BYTES
            yield self._layout.payload(body if is_whole else self._layout.whole_records(body))

    def read(self, position: Position, context: ReadContext) -> Iterator[Chunk | None]:
        self._context = context
        while not self._layout and not self._stream.ended:
            yield None
            self._sniff()
        if not (layout := self._layout):
            return
        offset, first_line = layout.start, layout.first_line
        while True:
            ending: text.Ending = "take" if self._stream.ended else "wait"
            for payload, end in text.cut(self._stream, layout, offset, self._options.batch_rows, ending):
                stretch = Stretch(layout.label(self.name), first_line=first_line if offset == layout.start else None)
                yield Chunk(payload, {}, (stretch,))
                offset = end
            if ending == "take":
                return
            yield None

    def close(self) -> None:
        self._prefetcher.stop()
