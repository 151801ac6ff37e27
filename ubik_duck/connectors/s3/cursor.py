"""A source's position: the objects that it has begun, in that order, and how far it has come through them.

A new key may sort anywhere, so every object is remembered. Each commit stores them all, so they are kept as digests.
"""

from __future__ import annotations

import base64
import hashlib
import re
from typing import NamedTuple

from ..sink import PROVISIONAL_FILE
from ..source import Position
from .client import ObjectVersion
from .object_file import ObjectBytes

_PAGE = 128  # entries under one key of the position, so that a chunk carries few of them
_ENTRY = re.compile(r"(.{12})(.{6})(.{6})")
_UNREAD = "======"  # for the content of an object that was left out, which no digest can equal


def _digest(text: str, length: int) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()[:length]


class _Entry(NamedTuple):
    key: str
    content: str  # of all its bytes; for an unfinished object, of those that were fetched
    etag: str


class Cursor:
    """A position, decoded so that objects can be looked up and advanced through."""

    def __init__(self, position: Position) -> None:
        pages = (position[page] for page in sorted(filter(str.isdecimal, position), key=int))
        self._entries = [_Entry(*fields) for page in pages for fields in _ENTRY.findall(page)]
        self._numbers = {entry.key: number for number, entry in enumerate(self._entries)}
        self._changed_pages: set[int] = set()
        self.finished: int = position.get("finished", 0)  # how many objects
        self.bytes: int = position.get("bytes", 0)  # in those
        self.last: Position = position.get("last", {})  # the path of the object that was read last, and the offset
        self.offset: int = position.get("offset", 0)  # in the first unfinished one, in decoded bytes or in rows
        self.provisional: list[str] = position.get("provisional", [])  # the objects read that another job may replace
        self._extent: int = position.get("extent", 0)  # how many bytes of that one its `content` covers

    def __len__(self) -> int:
        return len(self._entries)

    @staticmethod
    def rewound(position: Position) -> Position:
        """Return the position for reading the same objects again, in the same order."""
        return position | {"finished": 0, "bytes": 0, "offset": 0, "extent": 0, "provisional": []}

    def number_of(self, listed: ObjectVersion) -> int | None:
        return self._numbers.get(_digest(listed.path, 12))

    def has_version(self, listed: ObjectVersion) -> bool:
        """Return whether nothing was read of the object under another ETag."""
        if (number := self.number_of(listed)) is None:
            return True
        entry = self._entries[number]
        return entry.etag == _digest(listed.etag, 6) or entry.content == _UNREAD

    def accept_version(self, raw: ObjectBytes) -> bool:
        """Take note of an object's new ETag, if its bytes are those that were read. Return whether they are."""
        if (number := self.number_of(raw.version)) is None or self.has_version(raw.version):
            return True
        entry, is_partial = self._entries[number], number == self.finished and self._extent
        # The ETag of an object that was put in one piece is the digest of its content too.
        if _digest(raw.digest(self._extent if is_partial else raw.size()), 6) not in (entry.content, entry.etag):
            return False
        self._store(number, entry._replace(etag=_digest(raw.version.etag, 6)))
        return True

    def advance(self, listed: ObjectVersion, raw: ObjectBytes | None, offset: int, *, is_last: bool) -> None:
        """Move on through the first unfinished object. `raw` is None if it cannot be read."""
        if raw:
            extent = raw.size() if is_last else raw.extent
            content, self._extent = _digest(raw.digest(extent), 6), extent
        else:
            content = self._entries[self.finished].content if self.offset else _UNREAD
        etag = raw.version.etag if raw else listed.etag
        self._store(self.finished, _Entry(_digest(listed.path, 12), content, _digest(etag, 6)))
        self.last, self.offset = {"path": listed.url, "offset": offset}, offset
        if is_last and listed.url.endswith(PROVISIONAL_FILE):
            self.provisional = [*self.provisional, listed.url]
        if is_last:
            self.finished, self.bytes, self.offset, self._extent = self.finished + 1, self.bytes + listed.size, 0, 0

    @property
    def has_changes(self) -> bool:
        return bool(self._changed_pages)

    def take_changes(self) -> Position:
        """Return the entries of the position that have changed since the last call."""
        pages = {str(page): self._page(page) for page in self._changed_pages}
        self._changed_pages.clear()
        counts = {"finished": self.finished, "bytes": self.bytes, "offset": self.offset, "extent": self._extent}
        return pages | counts | {"last": self.last, "provisional": self.provisional}

    def _store(self, number: int, entry: _Entry) -> None:
        self._entries[number : number + 1] = [entry]
        self._numbers[entry.key] = number
        self._changed_pages.add(number // _PAGE)

    def _page(self, page: int) -> str:
        return "".join(map("".join, self._entries[page * _PAGE : (page + 1) * _PAGE]))
