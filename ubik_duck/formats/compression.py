"""A file or pipe as UTF-8 bytes, whatever its compression and encoding."""

from __future__ import annotations

import codecs
import functools
import io
import itertools
import math
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, Protocol

import pyarrow as pa

from ..errors import UbikError

UTF_8, WINDOWS = "utf_8", "cp1252"  # their lines are found without decoding, so a file in either can be sought
MARK_ERRORS = "ubik_duck.mark"  # what cannot be decoded becomes a surrogate whose bytes neither of those takes
codecs.register_error(MARK_ERRORS, lambda error: ("\udc81", error.end))

_UNMARKED_WIDE = re.compile(rb"([^\0]\0){2}|(\0[^\0]){2}")
_BEYOND_ASCII = re.compile(rb"[\x80-\xff]")
COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd)$")  # the ending of a file's name
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_COMPRESSIONS |= {bytes([first]) + b"\x2a\x4d\x18": "zstd" for first in range(0x50, 0x60)}  # a skippable frame
AVRO_MAGIC = b"Obj\x01"
_BLOCK = 2**20
_SMALL = 2**17


def encoding_of(head: bytes) -> str:
    """Return the encoding of a text's first line that is not ASCII, so that the answer stays as the text grows.

    ASCII counts as Windows-1252, which holds it.
    """
    if _UNMARKED_WIDE.match(head):
        return _best(head[: min(len(head), 256) // 2 * 2], ("utf_16_le", "utf_16_be"))
    if head.isascii() or not (found := _BEYOND_ASCII.search(head)):
        return WINDOWS
    line = head[head.rfind(b"\n", 0, found.start()) + 1 :].partition(b"\n")[0]
    if b"\0" in line:  # in UTF-16, its line break was cut in two
        line = line.rstrip(b"\0")
        line += b"\0" * (-len(line) % 4)
    return _best(line, (UTF_8, WINDOWS, "utf_16", "utf_32"))


@functools.lru_cache(maxsize=16)  # a followed file is looked at whenever it grows
def _best(sample: bytes, candidates: tuple[str, ...]) -> str:
    from charset_normalizer import from_bytes

    matches = from_bytes(sample, cp_isolation=list(candidates), threshold=math.inf, preemptive_behaviour=False)
    found = [encoding for match in matches for encoding in match.could_be_from_charset]  # the likeliest first
    return UTF_8 if UTF_8 in found or not found else found[0]  # a short line may look likelier in another


class ByteStream(Protocol):
    """Bytes that are read by offset, and may still be growing."""

    def peek(self, offset: int, size: int) -> bytes:
        """Return `size` bytes from an offset, or fewer if no more are there yet. Offsets never go back."""


class _Duplicate(io.FileIO):
    def __del__(self) -> None:
        self.close()


class Seekable:
    """A file's bytes on disk. A small file is read just once, and so is seen as it was at that moment."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._status = descriptor, os.fstat(descriptor)
        self._whole = os.pread(descriptor, self._status.st_size, 0) if self._status.st_size <= _SMALL else None

    def duplicate(self) -> BinaryIO:
        """Return the same file, open for as long as anything refers to it."""
        return _Duplicate(os.dup(self._descriptor))

    def size(self) -> int:
        return os.fstat(self._descriptor).st_size if self._whole is None else len(self._whole)

    def modified(self) -> int:
        """Return the time of the last change, in nanoseconds."""
        return (os.fstat(self._descriptor) if self._whole is None else self._status).st_mtime_ns

    def peek(self, offset: int, size: int) -> bytes:
        if self._whole is not None:
            return self._whole[offset : offset + size]
        return os.pread(self._descriptor, min(size, max(0, self.size() - offset)), offset)


class Sequential:
    """A byte stream over an iterator of blocks. An empty block means that the next has not come yet."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self._start = 0
        self._buffer = bytearray()
        self.ended = False

    def peek(self, offset: int, size: int) -> bytes:
        while True:
            passed = min(offset - self._start, len(self._buffer))
            del self._buffer[:passed]
            self._start += passed
            if self._start == offset and len(self._buffer) >= size:
                break
            block = next(self._blocks, None)
            self.ended = block is None
            if not block:
                break
            self._buffer += block
        return bytes(memoryview(self._buffer)[:size])


class _Reader(io.RawIOBase):
    """A file that gives the bytes that were read ahead, and then the rest."""

    def __init__(self, first: bytes, read: Callable[[int], bytes]) -> None:
        self._first, self._read = first, read

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        if not self._first:
            return self._read(size if size > 0 else _BLOCK)
        data, self._first = (self._first[:size], self._first[size:]) if size > 0 else (self._first, b"")
        return data


def _compression(head: bytes) -> str | None:
    return _COMPRESSIONS.get(head[:2]) or _COMPRESSIONS.get(head[:4])


def _wide_encoding(head: bytes) -> str | None:
    return None if (encoding := encoding_of(head)) in (UTF_8, WINDOWS) else encoding


def _ends_lines_with_return(head: bytes) -> bool:
    return b"\r" in head[:-1] and b"\n" not in head and not head.startswith(AVRO_MAGIC)


def _is_plain(head: bytes) -> bool:
    """Return whether the bytes on disk are the text itself, so that offsets can be sought."""
    return not (_compression(head) or _wide_encoding(head) or _ends_lines_with_return(head))


def decoded_blocks(read: Callable[[int], bytes], encoding: str | None = None) -> Iterator[bytes]:
    """Yield a source's bytes decompressed, in UTF-8, and with LF for a lone CR. `read` gives no bytes only at the end."""
    reader: Any = _Reader(first := read(_BLOCK), read)
    if compression := _compression(first):
        reader = pa.CompressedInputStream(pa.PythonFile(reader, mode="r"), compression)
    blocks: Iterator[bytes] = iter(lambda: reader.read(_BLOCK), b"")
    if not (first := next(blocks, b"")):
        return
    blocks = itertools.chain([first], blocks)
    has_returns = None
    for block in _transcoded(blocks, encoding) if (encoding := encoding or _wide_encoding(first)) else blocks:
        if has_returns is None:
            has_returns = _ends_lines_with_return(block[:65536])
        if block:
            yield block.replace(b"\r", b"\n") if has_returns else block


def _transcoded(blocks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    """Yield the blocks in UTF-8. What cannot be decoded is marked, and so makes one bad row."""
    try:
        yield from (text.encode(errors="surrogatepass") for text in codecs.iterdecode(blocks, encoding, MARK_ERRORS))
    except UnicodeError as error:  # some codecs call no handler
        hint = "Name the encoding that it is in, such as 'utf-16-le' where there is no byte order mark."
        raise UbikError("SOURCE_ERROR", f"The source is not in the encoding {encoding}: {error}.", hint) from None


def file_stream(raw: Seekable, encoding: str | None = None) -> Seekable | Sequential:
    if not encoding and _is_plain(raw.peek(0, 65536)):
        return raw
    at = 0

    def read(size: int) -> bytes:
        nonlocal at
        data = raw.peek(at, size)
        at += len(data)
        return data

    return Sequential(decoded_blocks(read, encoding))
