"""The objects under a prefix, each read once, as the file with those bytes would be."""

from __future__ import annotations

import contextlib
import fnmatch
import glob
import itertools
import math
import os
import time
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from ...errors import UbikError
from ...formats import text
from ...formats.compression import file_stream
from ...formats.payloads import BadRow, Payload, Unreadable
from ...options import Options
from ..address import s3_path
from ..files import contents, path_columns
from ..files.bundling import bundled
from ..files.contents import Request
from ..files.pattern import ASIDE, DELTA_LOG, refused_as_delta
from ..retry import Outage, RetryPolicy, Unavailable
from ..sink import replaced_provisional
from ..source import Chunk, Position, ReadContext, Stretch
from .client import Client, ObjectVersion
from .cursor import Cursor
from .object_file import ObjectBytes, Superseded, opened_ahead

_SECONDS_A_REQUEST = 1.0  # listings are paid for by the request
_PAGE = 1000  # keys in the answer to one request
_LONGEST_QUIET_REST = 10.0
_RETRY_SECONDS = 1.0
_PATIENCE_SECONDS = 10.0  # for an outage, if the source is not followed
_ARCHIVED = Unreadable((BadRow(0, "the object is archived, as in GLACIER, and cannot be read until it is restored"),))


_Piece = tuple[Payload, int]  # with the offset after it


class Prefix:
    """A folder, one object or a glob."""

    def __init__(self, url: str, client: Client, ignored: Collection[str]) -> None:
        self.path, self._client = s3_path(url), client
        levels = self.path.split("/")
        plain = list(itertools.takewhile(lambda level: glob.escape(level) == level, levels))
        self._folder, self._glob = "/".join(plain), levels[len(plain) :]
        self._ignored = tuple(f"{s3_path(own)}/" for own in ignored if own.startswith("s3://"))
        self.requests = 1  # about how many the last listing took

    def objects(self) -> list[ObjectVersion]:
        """Return the objects in the order of their keys. An empty one is a placeholder, and is left out."""
        return sorted(listed for listed in self._candidates() if listed.size)

    def _candidates(self) -> list[ObjectVersion]:
        is_deep = len(self._glob) != 1 or self._glob == ["**"]
        found = self._client.objects_under(self._folder, recursive=is_deep)
        self.requests = 1 + len(found) // _PAGE
        if not found and not self._glob and (only := self._client.find(self.path)):
            return [only]
        if not self._glob and any(listed.path.startswith(f"{self.path}/{DELTA_LOG}/") for listed in found):
            raise refused_as_delta(f"s3://{self.path}")
        return [listed for listed in found if self._is_data(listed.path)]

    def _is_data(self, path: str) -> bool:
        """Return whether an object is input, by the rules for a folder on disk."""
        within = path.removeprefix(self._folder)
        if path.startswith(self._ignored) or path.endswith("._COPYING_"):
            return False
        if self._glob:
            return path == self.path or _matches(within.split("/")[1:], self._glob)
        return "/." not in within and not ASIDE.search(within)


def _matches(levels: Sequence[str], patterns: Sequence[str]) -> bool:
    if not levels or not patterns:
        return not levels and not patterns
    level, pattern, is_hidden = levels[0], patterns[0], levels[0].startswith(".")
    if pattern == "**":
        rests = (patterns, patterns[1:])
        return _matches(levels, patterns[1:]) or (not is_hidden and any(_matches(levels[1:], rest) for rest in rests))
    is_match = fnmatch.fnmatchcase(level, pattern) and (not is_hidden or pattern.startswith("."))
    return is_match and _matches(levels[1:], patterns[1:])


class _Opened(NamedTuple):
    label: str
    first_line: int
    pieces: Iterator[_Piece]


class S3Source(path_columns.NamedFiles):
    is_remote = True

    def __init__(self, url: str, options: Options, ignored: Collection[str], named: Collection[str]) -> None:
        super().__init__(options, named)
        self._client = Client("SOURCE_ERROR")
        self._prefix = Prefix(url, self._client, ignored)
        self._listed: list[ObjectVersion] = []  # at the last look
        self._extent: int | None = None  # the bytes that will have been read once all of those are
        self._outage: Outage | None = None  # once it is read
        self.name = f"s3://{self._prefix.path}"
        if not (options.checkpoint and os.path.exists(options.checkpoint)):
            self.check({})

    def check(self, position: Position) -> None:
        if position:
            self._gives_path = position["gives_path"]
        with self._deferring_outage():
            self._list_due(Cursor(position))
        if not (self._listed or position or self._options.follow):
            hint = "Check the address. It names a folder or one object, and the start of a name needs a * after it."
            raise UbikError("SOURCE_ERROR", f"No object matches {self.name}.", hint)

    def _deferring_outage(self) -> contextlib.AbstractContextManager[object]:
        """Return a context that ignores an outage if the source is followed, since `read` will wait it out."""
        return contextlib.suppress(Unavailable) if self._options.follow else contextlib.nullcontext()

    def _list_due(self, cursor: Cursor) -> list[ObjectVersion]:
        """List the objects, and return those to read, in order. Objects that were begun must be as they were."""
        self._listed = self._prefix.objects()
        if cursor.provisional and (gone := set(cursor.provisional) - {listed.url for listed in self._listed}):
            raise replaced_provisional(min(gone))
        retagged = [listed for listed in self._listed if not cursor.has_version(listed)]
        for listed, raw in opened_ahead(self._client, retagged):
            with contextlib.suppress(Superseded):
                _require_same_bytes(cursor, listed, raw)
        unfinished, new = dict[int, ObjectVersion](), list[ObjectVersion]()
        for listed in self._listed:
            if (number := cursor.number_of(listed)) is None:
                new.append(listed)
            elif number >= cursor.finished:
                unfinished[number] = listed
        if len(unfinished) < len(cursor) - cursor.finished:
            lost = cursor.last["path"] if cursor.offset else f"An object of {self.name}"
            hint = "Put it back, or start a new job with another checkpoint."
            raise UbikError("SOURCE_CHANGED", f"{lost} was deleted before it was read to its end.", hint)
        due = [unfinished[number] for number in sorted(unfinished)] + new
        self._extent = cursor.bytes + sum(listed.size for listed in due)
        return due

    def _samples(self) -> Iterator[tuple[Payload, str]]:
        chosen = contents.to_sample(self._listed)
        with self._deferring_outage():
            for listed, raw in self._readable(chosen):
                with contextlib.suppress(Superseded), _decoding(listed):
                    payloads = self._reader.samples(raw.as_file(), raw, listed.url, "take", rows=chosen[listed])
                    yield from ((payload, listed.url) for payload in payloads)

    def survey(self) -> Iterator[Payload]:
        with self._deferring_outage():
            for listed, raw in self._readable(self._listed):
                with contextlib.suppress(Superseded), _decoding(listed):
                    pieces = self._open(raw, Request()).pieces
                    yield from (self._with_path_columns(Chunk(payload), [listed.url]).payload for payload, _ in pieces)

    def _readable(self, objects: Iterable[ObjectVersion]) -> Iterator[tuple[ObjectVersion, ObjectBytes]]:
        return ((listed, raw) for listed, raw in opened_ahead(self._client, objects) if raw)

    def origin(self, position: Position) -> Position | None:
        start = position and Cursor.rewound(position)
        try:
            self._list_due(Cursor(start))
        except UbikError:
            return None
        return start

    def read(self, position: Position, context: ReadContext) -> Iterator[Chunk | None]:
        with contextlib.closing(self._follow(Cursor(position), context)) as chunks:
            for chunk in chunks if self._options.batch_rows else bundled(chunks):
                yield chunk and self._with_path_columns(chunk, (stretch.writer for stretch in chunk.stretches))

    def _follow(self, cursor: Cursor, context: ReadContext) -> Generator[Chunk | None, None, None]:
        warn, patience = (context.warn, math.inf) if self._options.follow else (lambda _: None, _PATIENCE_SECONDS)
        self._outage = outage = Outage(RetryPolicy(_RETRY_SECONDS, "Reading goes on when it is back."), warn, patience)
        rest = 0.0
        while True:
            try:
                due = self._list_due(cursor)
                for chunk in self._read_due(cursor, due, context.columns):
                    outage.end()
                    yield chunk
            except Superseded:
                rest = _RETRY_SECONDS
            except Unavailable as error:
                outage.failed(error)
                rest = _RETRY_SECONDS
            else:
                outage.end()
                if not self._options.follow:
                    return
                backed_off = 0.0 if due else min(2 * rest, _LONGEST_QUIET_REST)
                rest = max(backed_off, _SECONDS_A_REQUEST * self._prefix.requests)
            next_look = time.monotonic() + rest
            while time.monotonic() < next_look:
                yield None
                time.sleep(context.poll_seconds)

    def _read_due(self, cursor: Cursor, due: list[ObjectVersion], columns: Collection[str] | None) -> Iterator[Chunk]:
        if cursor.has_changes:  # new ETags, whose bytes need not be compared again
            yield Chunk(Unreadable(), cursor.take_changes())
        for listed, raw in opened_ahead(self._client, due):
            if cursor.finished < len(cursor) and cursor.number_of(listed) != cursor.finished:
                break
            if not raw:
                stretch = Stretch(f"{listed.url}, row ", str(cursor.finished), None if cursor.offset else 1, listed.url)
                cursor.advance(listed, None, 0, is_last=True)
                yield Chunk(_ARCHIVED, cursor.take_changes() | {"gives_path": self._gives_path}, (stretch,))
                continue
            _require_same_bytes(cursor, listed, raw)
            with _decoding(listed):
                opened = self._open(raw, Request(cursor.offset, columns, self._options.batch_rows))
                for (payload, offset), is_last in _with_last(opened.pieces):
                    first_line = None if cursor.offset else opened.first_line
                    stretch = Stretch(opened.label, str(cursor.finished), first_line, listed.url)
                    cursor.advance(listed, raw, offset, is_last=is_last)
                    yield Chunk(payload, cursor.take_changes() | {"gives_path": self._gives_path}, (stretch,))
        if cursor.finished < len(cursor):  # one that was begun has gone since the listing
            raise Superseded

    def _open(self, raw: ObjectBytes, request: Request) -> _Opened:
        """Return an object's records from an offset on. It never grows, so its last line needs no line break."""
        url, (offset, columns, most_rows) = raw.version.url, request
        if typed := self._reader.typed_rows(raw.as_file(), raw, url, request, is_complete=True):
            return _Opened(f"{url}, row ", 1, typed)
        stream = file_stream(raw, self._options.encoding)
        if not (layout := self._reader.layout(url, stream, columns, whole=True)):
            return _Opened("", 1, iter(()))
        pieces = text.cut(stream, layout, max(offset, layout.start), most_rows, "take")
        return _Opened(layout.label(url), layout.first_line, pieces)

    def partitions(self, quiet: bool) -> dict[int, bool]:
        is_down = self._outage and self._outage.is_under_way  # that is no silence, and must close no window
        return {0: quiet and not is_down}

    def remaining(self, position: Position) -> int | None:
        """Return the bytes left as of the last listing, with the whole of an unfinished object."""
        return None if self._extent is None else max(0, self._extent - position.get("bytes", 0))


def _require_same_bytes(cursor: Cursor, listed: ObjectVersion, raw: ObjectBytes | None) -> None:
    if not (raw and cursor.accept_version(raw)):
        hint = "Restore it, or move it to a new key to have it read as a new object. Or start a new job."
        raise UbikError("SOURCE_CHANGED", f"{listed.url} was replaced since it was read.", hint)


@contextlib.contextmanager
def _decoding(listed: ObjectVersion) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise contents.unreadable(listed.url, error) from error


def _with_last(pieces: Iterator[_Piece]) -> Iterator[tuple[_Piece, bool]]:
    """Yield each piece with whether it is the last, so that an object is finished by the commit of its last row."""
    held = next(pieces, (Unreadable(), 0))  # an object with no rows must be finished too
    try:
        for piece in pieces:
            yield held, False
            held = piece
    except Exception:
        yield held, False
        raise
    yield held, True
