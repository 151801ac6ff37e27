"""Files, folders and globs. Resuming seeks, except in compressed and UTF-16 text."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import time
from collections import defaultdict, deque
from collections.abc import Collection, Generator, Iterator
from typing import Any, BinaryIO

import pyarrow as pa

from ... import disk
from ...errors import UbikError
from ...formats import text
from ...formats.compression import Seekable, Sequential, file_stream
from ...formats.grammar import Delimited, Lines, Objects
from ...formats.payloads import Payload, Unfinished, Unreadable
from ...options import Ending, Options
from ..source import Chunk, Position, ReadContext, Stretch
from . import contents, path_columns
from .bundling import bundled
from .entry import Entry, TruncatedError, changed, checksum
from .finding import Search
from .interleaving import interleave
from .pattern import Pattern, log_of, signature
from .tracking import Tracker
from .watching import Watcher

_PAUSE_FACTOR = 50  # a pause is so many times as long as the listing before it, which matters in a large folder
_RANGES = (3,)  # how many chunks long the stretches are that workers read for themselves
_RANGES_FOR_SHARDS = (12, 3, 1)  # longer first, as each costs the driver some messages
_SETTLING_SECONDS = 60  # after which a last line that has not grown counts as whole
_FRESH_SECONDS = 1.0  # for so long after a scan, a file that had nothing new counts as read to its end


class Files(path_columns.NamedFiles):
    """A file, a folder or a glob as a source. Its position has an `Entry` for each file."""

    def __init__(self, path: str, options: Options, ignored: Collection[str], named: Collection[str] = ()) -> None:
        super().__init__(options, named)
        self._pattern = Pattern(path, ignored)
        self._per_file = options.watermark_per == "file"
        self._partitions: set[int] = set()
        self._unread: dict[int, deque[str]] = {}  # by partition, the files that were due at the last scan
        self._scanned_at = 0.0
        self._copies: dict[str, str] = {}
        self._waiting: set[str] = set()
        self.name = "file://" + self._pattern.path
        missing = not self._pattern.has_files() if self._pattern.is_glob else not os.path.exists(self._pattern.path)
        may_come = options.follow and self._pattern.is_glob
        is_resuming = options.checkpoint and os.path.exists(options.checkpoint)
        if missing and not may_come and not is_resuming:
            raise self._pattern.not_found()

    def _samples(self) -> Iterator[tuple[Payload, str]]:
        files = [path for path, (_, size, _) in self._pattern.files().items() if size]
        for path, rows in contents.to_sample(files).items():
            with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
                try:
                    raw, ending = Seekable(file.fileno()), self._ending(False)
                    if ending == "if whole" and not self._may_go_on(file, raw, Entry(path, 0)):
                        ending = "take"
                    payloads = self._reader.samples(file, raw, log_of(path), ending, rows=rows)
                    yield from ((payload, path) for payload in payloads)
                except (pa.ArrowException, OSError) as error:
                    self._unreadable(path, error)

    def survey(self) -> Iterator[Payload]:
        for path in self._pattern.files():
            with contextlib.suppress(FileNotFoundError, TruncatedError), open(path, "rb") as file:
                chunks = self._chunks(file, "", Entry(path, 0, name=log_of(path)), None, "if whole", None)
                yield from (self._with_path_columns(chunk, [path]).payload for chunk in chunks)

    def check(self, position: Position) -> None:
        tracker = Tracker(self._pattern, position)
        if any((entry.partition is not None) != self._per_file for entry in tracker.entries.values()):
            raise UbikError(
                "CHECKPOINT_JOB_MISMATCH",
                f"The checkpoint {self._options.checkpoint} belongs to another job: watermark_per was "
                f"{'source' if self._per_file else 'file'!r} and is now {self._options.watermark_per!r}.",
                "Run the job as it was, or give this one its own checkpoint.",
            )
        if position:
            self._gives_path = any(entry.gives_path for entry in tracker.entries.values())
        tracker.refresh()
        if self._pattern.is_one_file and not position and not self._pattern.files():
            raise self._pattern.not_found()

    def origin(self, position: Position) -> Position | None:
        entries = {key: Entry(**entry) for key, entry in position.items()}
        if len(Search(self._pattern.files()).locate(entries)) < len(entries):
            return None
        return {key: entry | {"offset": 0} for key, entry in position.items()}

    def _ending(self, superseded: bool) -> text.Ending:
        """Return what to do with a last line that has no line break."""
        if self._options.follow:
            return "if whole" if superseded else "wait"
        return "take" if self._options.ending is Ending.FINAL else "if whole"

    def read(self, position: Position, context: ReadContext) -> Iterator[Chunk | None]:
        with (
            contextlib.closing(Tracker(self._pattern, position, per_file=self._per_file)) as tracker,
            contextlib.closing(Watcher()) as watcher,
            contextlib.closing(self._follow(tracker, watcher, context)) as chunks,
        ):
            for chunk in chunks if self._per_file or self._options.batch_rows else bundled(chunks):
                keys = (stretch.counter for stretch in chunk.stretches) if chunk else ()
                yield chunk and self._with_path_columns(chunk, (key and tracker.entries[key].path for key in keys))

    def _follow(self, tracker: Tracker, watcher: Watcher, context: ReadContext) -> Generator[Chunk | None, None, None]:
        newest: dict[int, str] = {}  # each partition's last file
        while True:
            began = time.monotonic()
            due = tracker.refresh()
            self._scanned_at, self._copies = time.monotonic(), tracker.copies
            before, newest = newest, tracker.newest()
            for number, key in before.items():
                if key != newest.get(number, key) and key not in due and tracker.entries[key].path in self._waiting:
                    due.insert(0, key)  # now that another file follows it, its last line needs no line break
            is_whole = yield from self._read_due(tracker, due, set(newest.values()), context)
            if not is_whole:
                tracker.invalidate()
            elif not self._options.follow:
                return
            yield None
            if is_whole and not watcher.watch(*tracker.likely_to_change()):
                next_scan = self._scanned_at + max(watcher.interval, _PAUSE_FACTOR * (self._scanned_at - began))
                while not watcher.wait(watcher.interval if context.may_wait else 0) and time.monotonic() < next_scan:
                    yield None

    def _read_due(
        self, tracker: Tracker, due: list[str], newest: Collection[str], context: ReadContext
    ) -> Generator[Chunk, None, bool]:
        """Yield the chunks of the due files.

        Return whether all were read to their ends, as they are unless one is rotated.
        """
        self._unread = queues = defaultdict[int, deque[str]](deque)
        for key in due:
            queues[tracker.entries[key].partition or 0].append(key)
        self._partitions = tracker.partitions() if self._per_file else set()

        def read_partition(number: int) -> Generator[Chunk, None, None]:
            queue = queues[number]
            with contextlib.suppress(TruncatedError):
                while queue and (file := tracker.open(key := queue[0])):
                    with file:
                        ending = self._ending(key not in newest)
                        yield from self._chunks(file, key, tracker.entries[key], context.columns, ending, tracker)
                    queue.popleft()
            if not queue:
                del queues[number]

        if tracker.moved:
            yield Chunk(Unreadable(), {key: self._stored(tracker.entries[key]) for key in tracker.moved})
        yield from interleave(sorted(queues), read_partition, context.watermark)
        return not queues

    def partitions(self, quiet: bool) -> dict[int, bool]:
        if not self._per_file:
            return {0: quiet}
        options, is_fresh = self._options, time.monotonic() - self._scanned_at < _FRESH_SECONDS
        # Where a flush is to follow, a file that has been read has no more to say, unless max_skew holds its last row.
        is_last_scan = options.ending is Ending.FINAL and not options.follow and options.max_skew is None
        numbers = self._unread.keys() | (set() if is_last_scan else self._partitions)
        return {number: is_fresh and number not in self._unread for number in numbers} or {0: quiet}

    def _stored(self, entry: Entry) -> dict[str, Any]:
        return vars(entry) | {"gives_path": self._gives_path}

    def _chunks(
        self,
        file: BinaryIO,
        key: str,
        entry: Entry,
        columns: Collection[str] | None,
        ending: text.Ending,
        tracker: Tracker | None,
    ) -> Iterator[Chunk]:
        most_rows = self._options.batch_rows if tracker else None
        raw = Seekable(file.fileno())
        size = raw.size()
        opened = dataclasses.replace(entry, mark=size, checksum=checksum(raw, size))
        try:
            entry.require(raw)
            if not size:
                return
            label, first_line, seeks = f"{entry.path}, row ", 1, False
            request = contents.Request(entry.offset, columns, most_rows)
            if pieces := self._reader.typed_rows(file, raw, entry.name, request, is_complete=ending == "take"):
                self._waiting.discard(entry.path)
            else:
                stream = file_stream(raw, self._options.encoding)
                layout = self._reader.layout(entry.name, stream, columns, whole=ending != "wait")
                if not layout:
                    return
                label, first_line, seeks = layout.label(entry.path), layout.first_line, isinstance(stream, Seekable)
                if tracker and not seeks and not entry.offset:
                    entry.offset = tracker.already_read(entry, raw)
                # Only JSON shows whether a line is whole.
                if (
                    ending == "if whole"
                    and (layout.dialect or layout.is_plain)
                    and not self._may_go_on(file, stream, entry)
                ):
                    ending = "take"
                pieces = self._text(stream, layout, entry, ending, most_rows)
            for payload, offset in pieces:
                is_first = not entry.offset
                entry.advance(raw, offset, offset if seeks else size, opened)
                stretch = Stretch(label, key, first_line if is_first else None, entry.name)
                yield Chunk(payload, {key: self._stored(entry)}, (stretch,), entry.partition or 0)
            opened.require(raw)
        except Unfinished:
            self._waiting.add(entry.path)
        except (pa.ArrowException, OSError, UnicodeError) as error:
            self._unreadable(entry.path, error)

    def _may_go_on(self, file: BinaryIO, stream: Seekable | Sequential, entry: Entry) -> bool:
        """Return whether a last line with no line break may be half written. A superseded or compressed file is finished."""
        if self._options.follow or isinstance(stream, Sequential):
            return False
        if self._options.ending is Ending.HELD:
            return True
        if stream.peek(stream.size() - 1, 1) == b"\n":
            return False
        has_just_grown = entry.offset and time.time() - stream.modified() / 1e9 < _SETTLING_SECONDS
        return bool(has_just_grown and stream.peek(entry.offset - 1, 1) == b"\n") or disk.is_being_written(
            file.fileno()
        )

    def _text(
        self,
        stream: Seekable | Sequential,
        layout: text.Layout,
        entry: Entry,
        ending: text.Ending,
        most_rows: int | None,
    ) -> Iterator[tuple[Payload, int]]:
        offset = max(entry.offset, layout.start)
        if entry.offset and (edge := stream.peek(offset - 1, 3))[:1] != b"\n":
            # The last row was taken without its line break. That must come next, and is no line of its own.
            if isinstance(layout.grammar, Delimited) and edge[1:2] not in b"\r\n":
                raise changed(entry.path)
            if not isinstance(layout.grammar, Objects) and (line_break := re.match(rb"\r?\n", edge[1:])):
                offset += line_break.end()
        # Workers read a range later, and by then a followed log may have been copied and truncated.
        may_be_truncated = self._options.follow and not entry.rotated and not self._pattern.is_one_file
        if isinstance(stream, Seekable) and isinstance(layout.grammar, Lines) and not (most_rows or may_be_truncated):
            for chunks in _RANGES_FOR_SHARDS if self._options.shard_count else _RANGES:
                for payload, offset in text.ranges(stream, entry.path, layout, offset, chunks):  # noqa: B020
                    yield payload, offset
        for payload, offset in text.cut(stream, layout, offset, most_rows, ending):  # noqa: B020
            yield payload, offset
        self._waiting.discard(entry.path)
        rest = stream.peek(offset, 4096)
        if rest.strip(b" \t\r\n,][") or (layout.is_array and b"]" not in rest):
            self._waiting.add(entry.path)

    def _unreadable(self, path: str, error: Exception) -> None:
        """Raise the error for a file that cannot be read, unless it is followed and may still be being written."""
        if self._options.follow and not (isinstance(error, OSError) and error.errno):
            self._waiting.add(path)
            return
        raise contents.unreadable(path, error) from error

    def remaining(self, position: Position) -> int | None:
        read = {entry["path"]: entry["mark"] for entry in position.values() if entry["offset"]}
        return sum(max(0, size - read.get(path, 0)) for path, (_, size, _) in self._pattern.files().items())

    def notes(self) -> list[str]:
        return [
            *(f"The end of {path} is unfinished. A later run reads on from there." for path in sorted(self._waiting)),
            *(
                f"{path} was not read: it repeats the start of {log}, as a copy does until its log is truncated."
                for path, log in self._copies.items()
                if _size(path)
            ),
        ]


def _size(path: str) -> int:
    return found[1] if (found := signature(path)) else 0
