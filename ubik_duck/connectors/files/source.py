"""Files, folders and globs as one partition. Resuming seeks, except in compressed and UTF-16 text."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import time
from collections.abc import Collection, Iterator
from typing import BinaryIO

import pyarrow as pa

from ...errors import UbikError, describe
from ...formats import parquet, text
from ...formats.compression import Seekable, Sequential, file_stream
from ...formats.grammar import Delimited, Lines, Objects
from ...formats.payloads import Payload, Unreadable
from ...options import Options
from ..source import POLL_SECONDS, Chunk, Position, Source
from . import tracking
from .pattern import Pattern
from .tracking import Entry, Tracker

_REST = 50  # a large folder is listed so seldom that listing takes a fiftieth of the time
_SAMPLED_FILES = 8
_GLANCED_FILES = 200  # for their column names only


class Files(Source):
    def __init__(self, path: str, options: Options, ignored: Collection[str]) -> None:
        self._pattern = Pattern(path, ignored)
        self._options = options
        self._waiting: set[str] = set()
        self._header_names: set[str] = set()
        self.name = "file://" + self._pattern.path
        missing = not self._pattern.files() if self._pattern.is_glob else not os.path.exists(self._pattern.path)
        if (
            missing
            and not (options.follow and self._pattern.is_glob)
            and not (options.checkpoint and os.path.exists(options.checkpoint))
        ):
            raise self._pattern.not_found()

    def _is_parquet(self, file: BinaryIO, name: str) -> bool:
        declared = self._options.format or text.format_by_name(name)
        return declared == "parquet" or (not self._options.format and os.pread(file.fileno(), 4, 0) == b"PAR1")

    def sample(self) -> Iterator[Payload]:
        files = [path for path in self._pattern.files() if os.path.getsize(path)]
        sampled = set(files[:: -(-len(files) // _SAMPLED_FILES) or 1] + files[-1:])
        for path in dict.fromkeys(files[:_GLANCED_FILES] + sorted(sampled)):
            with open(path, "rb") as file:
                try:
                    yield from self._sample(file, path, path in sampled)
                except (pa.ArrowException, OSError) as error:
                    self._unreadable(path, error)

    def _sample(self, file: BinaryIO, path: str, rows: bool) -> Iterator[Payload]:
        if self._is_parquet(file, path):
            yield parquet.columns_of(file, path)
            return
        stream = file_stream(file.fileno(), self._options.encoding)
        if layout := text.sniff(path, stream, self._options, whole=not self._options.follow):
            yield from text.samples(stream, layout, self._ending(False)) if rows else [layout.payload(b"")]

    def survey(self) -> Iterator[Payload]:
        for path in self._pattern.files():
            with open(path, "rb") as file:
                chunks = self._chunks(file, "", Entry(path, 0, name=path), None, "if whole", None)
                yield from (chunk.payload for chunk in chunks)

    def check(self, position: Position) -> None:
        Tracker(self._pattern, position).refresh()
        if self._pattern.is_one_file and not position and not self._pattern.files():
            raise self._pattern.not_found()

    def origin(self, position: Position) -> Position | None:
        if not all(tracking.locate(Entry(**entry)) for entry in position.values()):
            return None
        return {key: entry | {"offset": 0} for key, entry in position.items()}

    def _ending(self, superseded: bool) -> str:
        if self._options.follow:
            return "if whole" if superseded else "wait"
        return "take" if self._options.flush else "if whole"

    def read(self, position: Position, columns: Collection[str] | None) -> Iterator[Chunk | None]:
        with contextlib.closing(Tracker(self._pattern, position)) as tracker:
            newest = None
            while True:
                began = time.monotonic()
                due = tracker.refresh()
                polls = 1 if due else max(1, round(_REST * (time.monotonic() - began) / POLL_SECONDS))
                last = next(reversed(tracker.entries), None)
                if newest and newest not in (last, *due) and tracker.entries[newest].path in self._waiting:
                    due.insert(0, newest)  # now that another file follows it, its last line needs no line break
                newest = last
                if tracker.moved:
                    yield Chunk(Unreadable(), {key: dataclasses.asdict(tracker.entries[key]) for key in tracker.moved})
                for key in due:
                    if not (file := tracker.open(key)):
                        break
                    ending = self._ending(key != last)
                    yield from self._chunks(file, key, tracker.entries[key], columns, ending, tracker)
                else:
                    if not self._options.follow:
                        return
                for _ in range(polls):
                    yield None
                    time.sleep(0 if due else POLL_SECONDS)

    def _chunks(
        self,
        file: BinaryIO,
        key: str,
        entry: Entry,
        columns: Collection[str] | None,
        ending: str,
        tracker: Tracker | None,
    ) -> Iterator[Chunk]:
        most_rows = self._options.batch_rows if tracker else None
        descriptor = file.fileno()
        size = (status := os.fstat(descriptor)).st_size
        try:
            if size and self._is_parquet(file, entry.name):
                pieces, label, first_line, seeks = (
                    parquet.batches(file, entry.name, entry.offset, columns, most_rows),
                    f"{entry.path}, row ",
                    1,
                    False,
                )
            else:
                stream = file_stream(descriptor, self._options.encoding)
                layout = text.sniff(entry.name, stream, self._options, whole=ending != "wait")
                if not layout:
                    return
                self._check_header(entry.path, layout.header)
                label, first_line, seeks = layout.label(entry.path), layout.first_line, isinstance(stream, Seekable)
                if tracker and not seeks and not entry.offset:
                    entry.offset = tracker.already_read(entry, descriptor)
                pieces = self._text(stream, layout, entry, ending, most_rows)
            for payload, offset in pieces:
                if not entry.matches(descriptor):
                    raise tracking.changed(entry.path)
                is_first = not entry.offset
                entry.offset, entry.mark = offset, offset if seeks else size
                entry.checksum, entry.modified = tracking.checksum(descriptor, entry.mark), status.st_mtime_ns
                yield Chunk(payload, {key: dataclasses.asdict(entry)}, label, key, first_line if is_first else None)
        except (pa.ArrowException, OSError, UnicodeError) as error:
            self._unreadable(entry.path, error)

    def _check_header(self, path: str, header: tuple[str, ...]) -> None:
        """Most likely, a file that shares no column with the others has no header, and its first row would be lost."""
        names = {name.lower() for name in header}
        if names and self._header_names and not names & self._header_names:
            message = f"The header of {path} ({', '.join(header[:10])}) shares no column with the files before it."
            raise UbikError("SOURCE_ERROR", message, "Give it a header, or move it out of the source.")
        self._header_names |= names

    def _text(
        self,
        stream: Seekable | Sequential,
        layout: text.Layout,
        entry: Entry,
        ending: str,
        most_rows: int | None,
    ) -> Iterator[tuple[Payload, int]]:
        offset = max(entry.offset, layout.start)
        if isinstance(layout.grammar, Delimited):
            ending = (
                "take" if ending == "if whole" and (self._options.follow or isinstance(stream, Sequential)) else ending
            )
        if entry.offset and (edge := stream.peek(offset - 1, 3))[:1] != b"\n":
            # The last row was taken without its line break. That must come next, and is no line of its own.
            if isinstance(layout.grammar, Delimited) and edge[1:2] not in b"\r\n":
                raise tracking.changed(entry.path)
            if not isinstance(layout.grammar, Objects) and (line_break := re.match(rb"\r?\n", edge[1:])):
                offset += line_break.end()
        if isinstance(stream, Seekable) and isinstance(layout.grammar, Lines) and not most_rows:
            for payload, offset in text.ranges(stream, entry.path, layout, offset):  # noqa: B020
                yield payload, offset
        for payload, offset in text.cut(stream, layout, offset, most_rows, ending):  # noqa: B020
            yield payload, offset
        self._waiting.discard(entry.path)
        rest = stream.peek(offset, 4096)
        if rest.strip(b" \t\r\n,][") or (layout.is_array and b"]" not in rest):
            self._waiting.add(entry.path)

    def _unreadable(self, path: str, error: Exception) -> None:
        """A followed file may be unreadable only because it is still being written."""
        if self._options.follow and not (isinstance(error, OSError) and error.errno):
            self._waiting.add(path)
            return
        raise UbikError(
            "SOURCE_ERROR", f"{path} cannot be read: {describe(error)}", "It may be cut short or in another format."
        ) from error

    def remaining(self, position: Position) -> int | None:
        read = {entry["path"]: entry["mark"] for entry in position.values()}
        return sum(
            max(0, (tracking.signature(path) or (0, 0))[1] - read.get(path, 0)) for path in self._pattern.files()
        )

    def notes(self) -> list[str]:
        return [f"The end of {path} is unfinished. A later run reads on from there." for path in sorted(self._waiting)]
