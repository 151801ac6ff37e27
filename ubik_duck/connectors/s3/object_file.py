"""An object, read in ranges as if it were a file."""

from __future__ import annotations

import collections
import hashlib
import io
import itertools
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO, cast

from ...formats.compression import Seekable
from .client import Archived, Client, ObjectVersion

_LEAST_RANGE = 2**19
_MOST_AHEAD = 2**23
_OPENED_AHEAD = 8


class ObjectBytes(Seekable):
    """One version of an object. Once that is deleted or replaced, a read raises `Superseded`."""

    def __init__(self, client: Client, path: str) -> None:
        self._client, self._start = client, 0
        self._held, self.version = client.read(path, 0, _LEAST_RANGE)
        self._hash, self._hashed = hashlib.md5(self._held, usedforsecurity=False), len(self._held)
        self.extent = len(self._held)  # where the furthest range that was read ends

    def size(self) -> int:
        return self.version.size

    def as_file(self) -> BinaryIO:
        return cast(BinaryIO, _File(self))

    def peek(self, offset: int, size: int) -> bytes:
        end, held_end = min(offset + size, self.size()), self._start + len(self._held)
        if offset >= end:
            return b""
        if not self._start <= offset <= held_end:
            self._start, self._held = offset, self._fetch(offset, max(size, _LEAST_RANGE))
        elif end > held_end:  # a reader that goes straight on gets longer and longer ranges
            ahead = min(max(2 * len(self._held), _LEAST_RANGE), _MOST_AHEAD)
            more = self._fetch(held_end, max(end - held_end, ahead))
            self._start, self._held = offset, self._held[offset - self._start :] + more
        return self._held[offset - self._start : end - self._start]

    def digest(self, length: int) -> str:
        """Return the MD5 of the first bytes, spelled as an ETag. What was read in order is not fetched again."""
        length = min(length, self.size())
        if length < self._hashed:
            self._hash, self._hashed = hashlib.md5(usedforsecurity=False), 0
        while self._hashed < length:
            self._fetch(self._hashed, min(length - self._hashed, _MOST_AHEAD))
        return f'"{self._hash.hexdigest()}"'

    def _fetch(self, offset: int, size: int) -> bytes:
        try:
            data, version = self._client.read(self.version.path, offset, min(size, self.size() - offset))
        except FileNotFoundError:
            raise Superseded from None
        if version != self.version:
            raise Superseded
        if offset <= self._hashed < offset + len(data):
            self._hash.update(data[self._hashed - offset :])
            self._hashed = offset + len(data)
        self.extent = max(self.extent, offset + len(data))
        return data


class Superseded(Exception):
    """An object was deleted or replaced during a read. The next listing tells what became of it."""


class _File(io.RawIOBase):
    def __init__(self, raw: ObjectBytes) -> None:
        self._raw, self._at = raw, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._at, os.SEEK_END: self._raw.size()}[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        data = self._raw.peek(self._at, self._raw.size() if size < 0 else size)
        self._at += len(data)
        return data


def opened_ahead(
    client: Client, objects: Iterable[ObjectVersion]
) -> Iterator[tuple[ObjectVersion, ObjectBytes | None]]:
    """Yield the objects that are still there, in order, with None for the bytes of one that is archived.

    The next few are begun meanwhile, as each request waits for a round trip.
    """

    def begin(listed: ObjectVersion) -> ObjectBytes | None:
        try:
            return ObjectBytes(client, listed.path)
        except Archived:
            return None

    with ThreadPoolExecutor(_OPENED_AHEAD, "ubik-s3") as pool:
        begun = ((listed, pool.submit(begin, listed)) for listed in objects)
        ahead = collections.deque(itertools.islice(begun, _OPENED_AHEAD))
        while ahead:
            listed, future = ahead.popleft()
            ahead.extend(itertools.islice(begun, 1))
            if not isinstance(future.exception(), FileNotFoundError):
                yield listed, future.result()
