"""Reading and sampling a file's records, whether it is on disk or on S3."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import BinaryIO, NamedTuple, TypeVar

from ...errors import UbikError, describe
from ...formats import parquet, text
from ...formats.compression import ByteStream, Seekable, file_stream
from ...formats.payloads import Payload
from ...options import Options
from ..source import STAR

_SAMPLED_FILES = 8
_GLANCED_FILES = 200  # for their column names only
_File = TypeVar("_File", bound=Hashable)


class Request(NamedTuple):
    """What to read of a file. The default is all of it."""

    offset: int = 0  # in decoded bytes, or in rows for Parquet and Avro
    columns: Collection[str] | None = None
    most_rows: int | None = None  # in one chunk


def to_sample(files: Sequence[_File]) -> dict[_File, bool]:
    """Return the files to infer types from, and for each whether to read rows as well as column names."""
    sampled = [*files[:: math.ceil(len(files) / _SAMPLED_FILES) or 1], *files[-1:]]
    return dict.fromkeys(files[:_GLANCED_FILES], False) | dict.fromkeys(sampled, True)


def unreadable(path: str, error: Exception) -> UbikError:
    message = f"{path} cannot be read: {describe(error)}"
    return UbikError("SOURCE_ERROR", message, "It may be cut short or in another format.")


class FileReader:
    """Opens the files of one source, whose headers must agree. `named` are the names in the query."""

    def __init__(self, options: Options, named: Collection[str]) -> None:
        self._options, self._named = options, named
        self._names: set[str] = set()  # in the headers so far

    def samples(
        self, file: BinaryIO, raw: Seekable, name: str, ending: text.Ending, *, rows: bool
    ) -> Iterator[Payload]:
        """Yield a file's columns and, with `rows`, some of its records if it is text."""
        match text.binary_format(name, raw.peek(0, 4), self._options.format):
            case "parquet":
                yield parquet.columns_of(file)
            case "avro":
                from ...formats.avro import container

                yield container.columns_of(raw, name)
            case _:
                stream = file_stream(raw, self._options.encoding)
                if layout := text.sniff(name, stream, self._options, whole=ending != "wait", known=self._named):
                    yield from text.samples(stream, layout, ending) if rows else [layout.payload(b"")]

    def typed_rows(
        self, file: BinaryIO, raw: Seekable, name: str, request: Request, *, is_complete: bool
    ) -> Iterator[tuple[Payload, int]] | None:
        """Return the batches of a Parquet or Avro file, each with the number of rows up to its end, or None for text."""
        offset, columns, most_rows = request
        match text.binary_format(name, raw.peek(0, 4), self._options.format):
            case "parquet":  # under a star, a column that is new must not go unseen
                return parquet.batches(file, offset, None if STAR in self._named else columns, most_rows)
            case "avro":
                from ...formats.avro import container

                return container.batches(raw, name, offset, most_rows, is_complete=is_complete)
        return None

    def layout(
        self, name: str, stream: ByteStream, columns: Collection[str] | None, *, whole: bool
    ) -> text.Layout | None:
        """Return a file's layout.

        One that shares no column with the files before it most likely has no header, and is refused.
        """
        known = {*self._named, *self._names, *(columns or ())}
        layout = text.sniff(name, stream, self._options, whole=whole, known=known)
        names = {column.lower() for column in layout.header} if layout else set()
        if layout and names and self._names and not names & self._names:
            message = (
                f"The header of {name} ({', '.join(layout.header[:10])}) shares no column with the files before it."
            )
            raise UbikError("SOURCE_ERROR", message, "Give it a header, or move it out of the source.")
        self._names |= names
        return layout
