"""What a file holds, wherever it is kept."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import BinaryIO, TypeVar

from ...errors import UbikError, describe
from ...formats import parquet, text
from ...formats.compression import ByteStream, Seekable, file_stream
from ...formats.payloads import Payload
from ...options import Options

_SAMPLED_FILES = 8
_GLANCED_FILES = 200  # for their column names only
_File = TypeVar("_File", bound=Hashable)


def typed_rows(
    file: BinaryIO,
    raw: Seekable,
    name: str,
    options: Options,
    offset: int,
    columns: Collection[str] | None,
    most_rows: int | None,
    *,
    is_complete: bool,
) -> Iterator[tuple[Payload, int]] | None:
    """Those of a Parquet or Avro file, each batch with the number of rows up to its end. None for text."""
    match text.binary_format(name, raw.peek(0, 4), options.format):
        case "parquet":
            return parquet.batches(file, offset, columns, most_rows)
        case "avro":
            from ...formats.avro import container

            return container.batches(raw, name, offset, most_rows, is_complete=is_complete)
    return None


def to_sample(files: Sequence[_File]) -> dict[_File, bool]:
    """Those to look at, and whether at their rows too."""
    sampled = [*files[:: math.ceil(len(files) / _SAMPLED_FILES) or 1], *files[-1:]]
    return dict.fromkeys(files[:_GLANCED_FILES], False) | dict.fromkeys(sampled, True)


def samples(
    file: BinaryIO,
    raw: Seekable,
    name: str,
    options: Options,
    ending: text.Ending,
    *,
    rows: bool,
    named: Collection[str],
) -> Iterator[Payload]:
    match text.binary_format(name, raw.peek(0, 4), options.format):
        case "parquet":
            yield parquet.columns_of(file)
        case "avro":
            from ...formats.avro import container

            yield container.columns_of(raw, name)
        case _:
            stream = file_stream(raw, options.encoding)
            if layout := text.sniff(name, stream, options, whole=ending != "wait", known=named):
                yield from text.samples(stream, layout, ending) if rows else [layout.payload(b"")]


def unreadable(path: str, error: Exception) -> UbikError:
    message = f"{path} cannot be read: {describe(error)}"
    return UbikError("SOURCE_ERROR", message, "It may be cut short or in another format.")


class Layouts:
    """Tells how each of a source's text files is laid out."""

    def __init__(self, options: Options, named: Collection[str]) -> None:
        self._options, self._named = options, named
        self._names: set[str] = set()  # in the headers so far

    def of(self, name: str, stream: ByteStream, columns: Collection[str] | None, *, whole: bool) -> text.Layout | None:
        """Most likely, a file that shares no column with the others has no header, and its columns would be NULL."""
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
