"""The objects under a prefix, each read once, as the file with those bytes would be."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Collection, Generator, Iterable, Iterator
from typing import NamedTuple

import pyarrow as pa

from ...errors import UbikError
from ...formats import text
from ...formats.compression import file_stream
from ...formats.payloads import BadRow, Payload, Unreadable
from ...options import Options
from ..files import contents, path_columns
from ..files.bundling import bundled
from ..retry import Outage, RetryPolicy, Unavailable
from ..source import Chunk, Position, ReadContext, Stretch
from .client import Client, Listed
from .ledger import Ledger
from .listing import Prefix
from .object_file import ObjectBytes, Superseded, opened_ahead

_SECONDS_A_REQUEST = 1.0  # listings are paid for by the request
_LONGEST_QUIET_REST = 10.0
_RETRY_SECONDS = 1.0
_PATIENCE_SECONDS = 10.0  # for an outage, if the source is not followed
_ARCHIVED = Unreadable((BadRow(0, "the object is archived, as in GLACIER, and cannot be read until it is restored"),))


_Piece = tuple[Payload, int]  # with the offset after it


class _Opened(NamedTuple):
    label: str
    first_line: int
    pieces: Iterator[_Piece]


class Objects(path_columns.NamedFiles):
    is_remote = True

    def __init__(self, url: str, options: Options, ignored: Collection[str], named: Collection[str]) -> None:
        super().__init__(named)
        self._client = Client("SOURCE_ERROR")
        self._prefix = Prefix(url, self._client, ignored)
        self._options = options
        self._layouts = contents.Layouts(options, named)
        self._listed: list[Listed] = []  # at the last look
        self._extent: int | None = None  # the bytes that will have been read once all of those are
        self._outage: Outage | None = None  # once it is read
        self.name = f"s3://{self._prefix.path}"
        if not (options.checkpoint and os.path.exists(options.checkpoint)):
            self.check({})

    def check(self, position: Position) -> None:
        if position:
            self._gives_path = position["gives_path"]
        with self._unless_followed_through_outage():
            self._look(Ledger(position))
        if not (self._listed or position or self._options.follow):
            hint = "Check the address. It names a folder or one object, and the start of a name needs a * after it."
            raise UbikError("SOURCE_ERROR", f"No object matches {self.name}.", hint)

    def _unless_followed_through_outage(self) -> contextlib.AbstractContextManager[object]:
        """For what can be left to `read`, which waits."""
        return contextlib.suppress(Unavailable) if self._options.follow else contextlib.nullcontext()

    def _look(self, ledger: Ledger) -> list[Listed]:
        """What there is to read, in order. Objects that were begun must be as they were."""
        self._listed = self._prefix.objects()
        retagged = [listed for listed in self._listed if not ledger.has_version(listed)]
        for listed, raw in opened_ahead(self._client, retagged):
            with contextlib.suppress(Superseded):
                _require_same_bytes(ledger, listed, raw)
        unfinished, new = dict[int, Listed](), list[Listed]()
        for listed in self._listed:
            if (number := ledger.number_of(listed)) is None:
                new.append(listed)
            elif number >= ledger.finished:
                unfinished[number] = listed
        if len(unfinished) < len(ledger) - ledger.finished:
            lost = ledger.last["path"] if ledger.offset else f"An object of {self.name}"
            hint = "Put it back, or start a new job with another checkpoint."
            raise UbikError("SOURCE_CHANGED", f"{lost} was deleted before it was read to its end.", hint)
        due = [unfinished[number] for number in sorted(unfinished)] + new
        self._extent = ledger.bytes + sum(listed.size for listed in due)
        return due

    def _samples(self) -> Iterator[tuple[Payload, str]]:
        chosen = contents.to_sample(self._listed)
        with self._unless_followed_through_outage():
            for listed, raw in self._readable(chosen):
                with contextlib.suppress(Superseded), _decoding(listed):
                    payloads = contents.samples(
                        raw.as_file(), raw, listed.url, self._options, "take", rows=chosen[listed], named=self._names
                    )
                    yield from ((payload, listed.url) for payload in payloads)

    def survey(self) -> Iterator[Payload]:
        with self._unless_followed_through_outage():
            for listed, raw in self._readable(self._listed):
                with contextlib.suppress(Superseded), _decoding(listed):
                    pieces = self._open(listed.url, raw, 0, None, None).pieces
                    yield from (self._named(Chunk(payload), [listed.url]).payload for payload, _ in pieces)

    def _readable(self, objects: Iterable[Listed]) -> Iterator[tuple[Listed, ObjectBytes]]:
        return ((listed, raw) for listed, raw in opened_ahead(self._client, objects) if raw)

    def origin(self, position: Position) -> Position | None:
        start = position and Ledger.rewound(position)
        try:
            self._look(Ledger(start))
        except UbikError:
            return None
        return start

    def read(self, position: Position, context: ReadContext) -> Iterator[Chunk | None]:
        with contextlib.closing(self._follow(Ledger(position), context)) as chunks:
            for chunk in chunks if self._options.batch_rows else bundled(chunks):
                yield chunk and self._named(chunk, (stretch.writer for stretch in chunk.stretches))

    def _follow(self, ledger: Ledger, context: ReadContext) -> Generator[Chunk | None, None, None]:
        warn, patience = (context.warn, math.inf) if self._options.follow else (lambda _: None, _PATIENCE_SECONDS)
        self._outage = outage = Outage(RetryPolicy(_RETRY_SECONDS, "Reading goes on when it is back."), warn, patience)
        rest = 0.0
        while True:
            try:
                due = self._look(ledger)
                for chunk in self._read_due(ledger, due, context.columns):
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

    def _read_due(self, ledger: Ledger, due: list[Listed], columns: Collection[str] | None) -> Iterator[Chunk]:
        if ledger.has_changes:  # new ETags, whose bytes need not be compared again
            yield Chunk(Unreadable(), ledger.take_changes())
        for listed, raw in opened_ahead(self._client, due):
            if ledger.finished < len(ledger) and ledger.number_of(listed) != ledger.finished:
                break
            if not raw:
                stretch = Stretch(f"{listed.url}, row ", str(ledger.finished), None if ledger.offset else 1, listed.url)
                ledger.advance(listed, None, 0, is_last=True)
                yield Chunk(_ARCHIVED, ledger.take_changes() | {"gives_path": self._gives_path}, (stretch,))
                continue
            _require_same_bytes(ledger, listed, raw)
            with _decoding(listed):
                opened = self._open(listed.url, raw, ledger.offset, columns, self._options.batch_rows)
                for (payload, offset), is_last in _with_last(opened.pieces):
                    first_line = None if ledger.offset else opened.first_line
                    stretch = Stretch(opened.label, str(ledger.finished), first_line, listed.url)
                    ledger.advance(listed, raw, offset, is_last=is_last)
                    yield Chunk(payload, ledger.take_changes() | {"gives_path": self._gives_path}, (stretch,))
        if ledger.finished < len(ledger):  # one that was begun has gone since the listing
            raise Superseded

    def _open(
        self,
        url: str,
        raw: ObjectBytes,
        offset: int,
        columns: Collection[str] | None,
        most_rows: int | None,
    ) -> _Opened:
        """An object never grows, so its last line needs no line break."""
        if typed := contents.typed_rows(
            raw.as_file(), raw, url, self._options, offset, self._of_typed(columns), most_rows, is_complete=True
        ):
            return _Opened(f"{url}, row ", 1, typed)
        stream = file_stream(raw, self._options.encoding)
        if not (layout := self._layouts.of(url, stream, columns, whole=True)):
            return _Opened("", 1, iter(()))
        pieces = text.cut(stream, layout, max(offset, layout.start), most_rows, "take")
        return _Opened(layout.label(url), layout.first_line, pieces)

    def partitions(self, quiet: bool) -> dict[int, bool]:
        is_down = self._outage and self._outage.is_under_way  # that is no silence, and must close no window
        return {0: quiet and not is_down}

    def remaining(self, position: Position) -> int | None:
        """As of the last listing, and with the whole of an unfinished object."""
        return None if self._extent is None else max(0, self._extent - position.get("bytes", 0))


def _require_same_bytes(ledger: Ledger, listed: Listed, raw: ObjectBytes | None) -> None:
    if not (raw and ledger.accept_version(raw)):
        hint = "Restore it, or move it to a new key to have it read as a new object. Or start a new job."
        raise UbikError("SOURCE_CHANGED", f"{listed.url} was replaced since it was read.", hint)


@contextlib.contextmanager
def _decoding(listed: Listed) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise contents.unreadable(listed.url, error) from error


def _with_last(pieces: Iterator[_Piece]) -> Iterator[tuple[_Piece, bool]]:
    """Each with whether it is the last, so that an object is finished by the commit of its last row."""
    held = next(pieces, (Unreadable(), 0))  # an object with no rows must be finished too
    try:
        for piece in pieces:
            yield held, False
            held = piece
    except Exception:
        yield held, False
        raise
    yield held, True
