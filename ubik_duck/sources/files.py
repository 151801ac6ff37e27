"""Files, folders and globs as one partition. Resuming seeks, except in compressed and UTF-16 text."""

from __future__ import annotations

import dataclasses
import itertools
import os
import time
from collections.abc import Collection, Iterator
from typing import BinaryIO

import pyarrow as pa

from ..errors import UbikError, describe
from ..options import Options
from ..reading.grammar import Delimited, Lines
from ..reading.payloads import FileRange, JsonText, Payload, TypedRows
from . import text, tracking
from .base import CHUNK_BYTES, CHUNK_ROWS, POLL_SECONDS, Chunk, Position, Source
from .streams import Seekable, Sequential, file_stream
from .tracking import Entry, Pattern

_SAMPLED_FILES = 8
_SAMPLES_PER_FILE = 8
_SAMPLE_BYTES = 2**14


class Files(Source):
    def __init__(self, path: str, options: Options, ignored: Collection[str]) -> None:
        self._pattern = Pattern(path, ignored)
        self._options = options
        self._waiting: set[str] = set()
        self.name = "file://" + self._pattern.path
        missing = not self._pattern.files() if self._pattern.is_glob else not os.path.exists(self._pattern.path)
        if missing and not (options.follow and self._pattern.is_glob) and not (options.checkpoint and os.path.exists(options.checkpoint)):
            raise self._not_found()

    def _not_found(self) -> UbikError:
        return UbikError("SOURCE_ERROR", f"No file matches {self._pattern.path}.", "Check the path. To follow a new file, create it empty.")

    def _is_parquet(self, file: BinaryIO, name: str) -> bool:
        declared = self._options.format or text.format_by_name(name)
        return declared == "parquet" or (not self._options.format and os.pread(file.fileno(), 4, 0) == b"PAR1")

    def sample(self) -> Iterator[Payload]:
        files = [path for path in self._pattern.files() if os.path.getsize(path)]
        for path in dict.fromkeys(files[:: -(-len(files) // _SAMPLED_FILES) or 1] + files[-1:]):
            with open(path, "rb") as file:
                try:
                    yield from self._sample(file, path)
                except (pa.ArrowException, OSError) as error:
                    self._unreadable(path, error)

    def _sample(self, file: BinaryIO, path: str) -> Iterator[Payload]:
        if self._is_parquet(file, path):
            from pyarrow import parquet

            yield TypedRows(parquet.ParquetFile(file).schema_arrow.empty_table())
            return
        stream, size = file_stream(file.fileno()), os.fstat(file.fileno()).st_size
        head = stream.peek(0, text.HEAD_BYTES)
        layout = text.sniff(path, head, self._options.format, whole=not self._options.follow)
        if not layout:
            return
        short = len(head) < text.HEAD_BYTES
        ends = layout.grammar.ends(body := head[layout.start :], short)
        if short and self._ending(False) == "take":
            yield layout.payload(body)
        elif len(ends) and not short:
            yield layout.payload(body[: ends[:1000][-1]])
        else:
            yield layout.payload(b"")
            pieces = text.cut(stream, layout, layout.start, None, self._ending(False))
            yield from (payload for payload, _ in itertools.islice(pieces, 2))
        if isinstance(stream, Seekable) and isinstance(layout.grammar, Lines | Delimited) and not short:
            for step in range(1, _SAMPLES_PER_FILE + 1):
                data = stream.peek((size - _SAMPLE_BYTES) * step // _SAMPLES_PER_FILE, _SAMPLE_BYTES)
                yield layout.payload(data[data.find(b"\n") + 1 : data.rfind(b"\n") + 1])

    def survey(self) -> Iterator[Payload]:
        for path in self._pattern.files():
            with open(path, "rb") as file:
                chunks = self._chunks(file, "", Entry(path, 0, name=path), None, "if whole", None)
                yield from (chunk.payload for chunk in chunks)

    def check(self, position: Position) -> None:
        self._refresh({key: Entry(**entry) for key, entry in position.items()}, {}, None)
        if self._pattern.is_one_file and not position and not self._pattern.files():
            raise self._not_found()

    def _refresh(self, entries: dict[str, Entry], seen: dict[str, object], held: tuple[str, BinaryIO] | None) -> list[str]:
        """Follows renames, adds new files, and gives the keys of the files that may have more to read."""
        due, missed = [], []
        for key, entry in entries.items():
            signature = _signature(entry.path)
            if key in seen and seen[key] == signature and not (held and held[0] == key and signature is None):
                continue
            found = tracking.locate(entry)
            is_held = held and held[0] == key and os.fstat(held[1].fileno()).st_ino != tracking.inode_of(entry.path)
            if found and found != entry.path:
                if self._pattern.is_one_file and not entry.rotated:
                    missed = tracking.rotated_since(entry.path, found, [other.inode for other in entries.values()])
                entry.path, entry.rotated = found, True
            elif not found and is_held:
                entry.rotated = True
            elif not found and not entry.rotated and signature:
                raise tracking.changed(entry.path)
            elif not found and not entry.rotated and self._pattern.is_one_file:
                raise self._not_found()
            entry.inode = (found and tracking.inode_of(found)) or entry.inode
            seen[key] = _signature(entry.path) if found or not is_held else signature
            due += [key] * bool(found or is_held)
        known = {(entry.path, entry.inode) for entry in entries.values()}
        earlier = {entry.inode: entry for entry in entries.values() if entry.mark}
        next_key = max(map(int, entries), default=-1)
        for path in [*missed, *self._pattern.files()]:
            signature = _signature(path)
            if signature and (path, signature[0]) not in known and not (signature[0] in earlier and earlier[signature[0]].is_at(path)):
                key = str(next_key := next_key + 1)
                name = self._pattern.path if path in missed else path
                entries[key], seen[key] = Entry(path, signature[0], rotated=path in missed, name=name), signature
                due.append(key)
        return due

    def _ending(self, superseded: bool) -> str:
        if self._options.follow:
            return "if whole" if superseded else "wait"
        return "take" if self._options.flush else "if whole"

    def read(self, position: Position, columns: Collection[str]) -> Iterator[Chunk | None]:
        entries = {key: Entry(**entry) for key, entry in sorted(position.items(), key=lambda item: int(item[0]))}
        seen: dict[str, object] = {}
        held: tuple[str, BinaryIO] | None = None  # stays open, so that a rotated file can be read even if deleted
        newest = None
        try:
            while True:
                began = time.monotonic()
                due = self._refresh(entries, seen, held)
                pause = max(POLL_SECONDS, 20 * (time.monotonic() - began) * (not due))
                last = next(reversed(entries), None)
                for key in [newest] * (newest not in (None, last, *due) and entries[newest].path in self._waiting) + due:
                    entry = entries[key]
                    if not held or held[0] != key or (tracking.inode_of(entry.path) == entry.inode != os.fstat(held[1].fileno()).st_ino):
                        if held:
                            held[1].close()
                        held = key, open(entry.path, "rb")  # noqa: SIM115
                        if os.fstat(held[1].fileno()).st_ino != entry.inode:
                            del seen[key]
                            held = held[1].close()
                            break
                    yield from self._chunks(held[1], key, entry, columns, self._ending(key != last), self._options.batch_rows)
                newest = last
                if not self._options.follow and len(seen) == len(entries):
                    return
                for _ in range(round(pause / POLL_SECONDS)):
                    yield None
                    time.sleep(POLL_SECONDS * (not due))
        finally:
            if held:
                held[1].close()

    def _chunks(
        self, file: BinaryIO, key: str, entry: Entry, columns: Collection[str] | None, ending: str, most_rows: int | None
    ) -> Iterator[Chunk]:
        descriptor = file.fileno()
        size = os.fstat(descriptor).st_size
        try:
            if size and self._is_parquet(file, entry.name):
                pieces, label, first_line, seeks = _parquet(file, entry.offset, columns, most_rows), f"{entry.path}, row ", 1, False
            else:
                stream = file_stream(descriptor)
                layout = text.sniff(entry.name, stream.peek(0, text.HEAD_BYTES), self._options.format, whole=ending != "wait")
                if not layout:
                    return
                label, first_line, seeks = layout.label(entry.path), layout.first_line, isinstance(stream, Seekable)
                pieces = self._text(stream, layout, entry, size, ending, most_rows, lazily=bool(key))
            for payload, offset in pieces:
                if not entry.matches(descriptor):
                    raise tracking.changed(entry.path)
                is_first = not entry.offset
                entry.offset, entry.mark = offset, offset if seeks else size
                entry.checksum = tracking.checksum(descriptor, entry.mark)
                yield Chunk(payload, {key: dataclasses.asdict(entry)}, label, key, first_line if is_first else None)
        except (pa.ArrowException, OSError, UnicodeError) as error:
            self._unreadable(entry.path, error)

    def _text(
        self, stream: Seekable | Sequential, layout: text.Layout, entry: Entry, size: int, ending: str, most_rows: int | None, lazily: bool
    ) -> Iterator[tuple[Payload, int]]:
        offset = max(entry.offset, layout.start)
        if isinstance(layout.grammar, Delimited):
            ending = "take" if ending == "if whole" and (self._options.follow or isinstance(stream, Sequential)) else ending
            # A row that was taken without its line break must not have grown since.
            if entry.offset and (edge := stream.peek(offset - 1, 2))[:1] != b"\n" and edge[1:] not in b"\r\n":
                raise tracking.changed(entry.path)
        if lazily and self._options.executor == "ray" and isinstance(stream, Seekable) and isinstance(layout.grammar, Lines):
            while not most_rows and offset + 2 * CHUNK_BYTES < size and b"\n" in (near := stream.peek(offset + CHUNK_BYTES, 65536)):
                ending_bytes = near[: near.index(b"\n") + 1]
                start, offset = offset, offset + CHUNK_BYTES + len(ending_bytes)
                yield JsonText(FileRange(entry.path, start, offset, ending_bytes), western=layout.western), offset
        for payload, offset in text.cut(stream, layout, offset, most_rows, ending):  # noqa: B020
            yield payload, offset
        self._waiting.discard(entry.path)
        if stream.peek(offset, 4096).strip(b" \t\r\n,]["):
            self._waiting.add(entry.path)

    def _unreadable(self, path: str, error: Exception) -> None:
        """A followed file may be unreadable only because it is still being written."""
        if self._options.follow and not (isinstance(error, OSError) and error.errno):
            self._waiting.add(path)
            return
        raise UbikError("SOURCE_ERROR", f"{path} cannot be read: {describe(error)}", "It may be cut short or in another format.") from error

    def remaining(self, position: Position) -> int | None:
        read = {entry["path"]: entry["mark"] for entry in position.values()}
        return sum(max(0, (_signature(path) or (0, 0))[1] - read.get(path, 0)) for path in self._pattern.files())

    def notes(self) -> list[str]:
        return [f"The end of {path} is unfinished, and waits for a later run." for path in sorted(self._waiting)]


def _signature(path: str) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _parquet(file: BinaryIO, offset: int, columns: Collection[str] | None, most_rows: int | None) -> Iterator[tuple[Payload, int]]:
    from pyarrow import parquet

    reader = parquet.ParquetFile(file)
    wanted = None if columns is None else {name.lower() for name in columns}
    names = [name for name in reader.schema_arrow.names if wanted is None or name.lower() in wanted]
    end = 0
    for group in range(reader.num_row_groups):
        if end + reader.metadata.row_group(group).num_rows <= offset:
            end += reader.metadata.row_group(group).num_rows
            continue
        size = min(most_rows or CHUNK_ROWS, CHUNK_ROWS)
        for batch in reader.iter_batches(size, [group], names or reader.schema_arrow.names[:1], use_threads=False):
            end += len(batch)
            if end > offset:
                yield TypedRows(pa.Table.from_batches([batch.slice(max(0, offset - end + len(batch)))])), end
