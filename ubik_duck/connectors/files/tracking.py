"""Whether each of a source's files is still the file that was read, and where it has gone."""

from __future__ import annotations

import contextlib
import copy
import itertools
import os
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, BinaryIO

import pyarrow as pa

from ...errors import UbikError
from ...formats.compression import COMPRESSED, Seekable, file_stream
from .pattern import Pattern

_SPAN = 65536
_LOOKS = 10
Signature = tuple[int, int, int]  # a file's inode, size and time of change


def _checksum(peek: Callable[[int, int], bytes], mark: int) -> int:
    start = max(0, mark - _SPAN)
    head = zlib.crc32(peek(0, min(_SPAN, start)))
    return zlib.crc32(peek(start, mark - start), head)


def checksum(descriptor: int, mark: int) -> int:
    """Of the first bytes and of those just before the mark, so that resuming need not reread the file."""
    return _checksum(Seekable(descriptor).peek, mark)


@dataclass
class Entry:
    """One file's part of the position."""

    path: str
    inode: int
    offset: int = 0  # in decoded bytes, or in rows for Parquet
    mark: int = 0  # in bytes on disk
    checksum: int = 0
    rotated: bool = False
    name: str = ""  # what it was called when first read, which tells its format
    modified: int = 0  # when last read, in nanoseconds

    def matches(self, descriptor: int) -> bool:
        return os.fstat(descriptor).st_size >= self.mark and checksum(descriptor, self.mark) == self.checksum

    def is_named_like(self, path: str) -> bool:
        return os.path.basename(self.name).partition(".")[0] in os.path.basename(path)

    def was_moved_to(self, path: str) -> bool:
        """The path has its inode. Those are reused, so a few bytes in common need a like name or the same time too."""
        is_untouched = (signature(path) or (0, 0, None))[2] == self.modified
        return (self.mark > 256 or is_untouched or self.is_named_like(path)) and self.is_at(path)

    def was_compressed_to(self, descriptor: int) -> bool:
        stream = file_stream(descriptor)
        was_plain = self.mark and self.offset in (0, self.mark)
        return bool(
            was_plain and not isinstance(stream, Seekable) and _checksum(stream.peek, self.mark) == self.checksum
        )

    def continue_in(self, path: str) -> None:
        """Takes the file's bytes on disk, which may be compressed, as those to know it by."""
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            self.path, self.inode, self.modified = path, status.st_ino, status.st_mtime_ns
            self.rotated = path != self.name
            self.mark, self.checksum = status.st_size, checksum(file.fileno(), status.st_size)

    def is_at(self, path: str) -> bool:
        try:
            with open(path, "rb") as file:
                return self.matches(file.fileno())
        except (FileNotFoundError, IsADirectoryError):
            return False


def changed(path: str) -> UbikError:
    return UbikError(
        "SOURCE_CHANGED",
        f"{path} was truncated, rewritten or replaced since it was read.",
        "Restore it, or start a new job with another checkpoint. Rotate a file by renaming it.",
    )


def signature(path: str) -> Signature | None:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _inode_of(path: str) -> int | None:
    return found[0] if (found := signature(path)) else None


def _beside(path: str) -> list[os.DirEntry[str]]:
    return list(os.scandir(folder)) if os.path.isdir(folder := os.path.dirname(path)) else []


def locate(entry: Entry) -> str | None:
    """Where the file is now: where it was, or beside that under another name."""
    if _inode_of(entry.path) == entry.inode and entry.is_at(entry.path):
        return entry.path
    siblings = [item.path for item in _beside(entry.path) if item.inode() == entry.inode]
    # A copy with the same bytes is the same file, as after a move to another disk.
    is_copy = entry.mark and not entry.rotated and entry.is_at(entry.path)
    return next(filter(entry.was_moved_to, siblings), entry.path if is_copy else None)


def _compressed_copy(entry: Entry) -> str | None:
    for item in _beside(entry.path) if entry.offset in (0, entry.mark) else ():
        if COMPRESSED.search(item.name) and entry.is_named_like(item.name):
            with contextlib.suppress(OSError, pa.ArrowException), open(item.path, "rb") as file:
                if entry.was_compressed_to(file.fileno()):
                    return item.path
    return None


def _rotated_since(entry: Entry) -> list[str]:
    """Files that took a rotated file's first name and gave it up again, oldest first."""
    now, stem = signature(entry.path), os.path.commonprefix([entry.name, entry.path])  # noqa: RUF071
    is_there = now and now[0] == entry.inode
    since = now[2] if now and is_there else entry.modified
    any_compressed = not is_there or COMPRESSED.search(entry.path)  # files are compressed oldest first

    def shape(path: str) -> str:
        return re.sub(r"\d+", "0", (COMPRESSED.sub("", path) if any_compressed else path).removeprefix(stem))

    found = [
        (item.stat().st_mtime_ns, item.path)
        for item in _beside(entry.name)
        if item.path != entry.name and item.path.startswith(stem) and shape(item.path) == shape(entry.path)
    ]
    paths = [path for modified, path in sorted(found) if modified >= since]
    half_compressed = {entry.path, *paths}
    return [path for path in paths if not COMPRESSED.search(path) or COMPRESSED.sub("", path) not in half_compressed]


class Tracker:
    """A source's files in the order that they were found, each under a key that never changes."""

    def __init__(self, pattern: Pattern, position: dict[str, Any]) -> None:
        self._pattern = pattern
        self.entries = {key: Entry(**position[key]) for key in sorted(position, key=int)}
        self._signatures: dict[str, Signature | None] = {}
        self._held: dict[str, BinaryIO] = {}  # the file last read stays open, in case it is deleted with rows unread
        self._gone: set[str] = set()
        self.moved: list[str] = []  # the entries that the last look found rotated, which the position must record

    def refresh(self) -> list[str]:
        """Follows renames, adds new files, and gives the keys of those that may have more to read."""
        self.moved = []
        listed = {path: signature(path) for path in self._pattern.files()}
        now = {key: listed.get(entry.path) or signature(entry.path) for key, entry in self.entries.items()}
        due = [key for key in now if self._signatures.get(key, "unseen") != now[key]]
        has_only_grown = all(self._is_as_before(key, now[key]) for key in due)
        names = {entry.name for entry in self.entries.values()}
        there = {(path, found[0]) for path, found in listed.items() if found and (found[1] or path not in names)}
        if has_only_grown and there <= self._known():
            self._signatures |= now
            return [key for key in due if key not in self._gone or key in self._held]
        return self._look_at_rest()

    def _is_as_before(self, key: str, now: Signature | None) -> bool:
        entry, before = self.entries[key], self._signatures.get(key)
        return bool(before and now and before[0] == now[0] and (key in self._gone or entry.is_at(entry.path)))

    def _known(self) -> set[tuple[str, int]]:
        return {(entry.path, entry.inode) for key, entry in self.entries.items() if key not in self._gone}

    def _layout(self) -> set[tuple[str, int]]:
        paths = [self._pattern.path, *(entry.path for entry in self.entries.values())]
        in_each_folder = {os.path.dirname(path): path for path in paths[not self._pattern.is_one_file :]}.values()
        return {(item.path, item.inode()) for path in in_each_folder for item in _beside(path)}

    def _look_at_rest(self) -> list[str]:
        """A look during which a file was renamed may have seen it twice or not at all, and so is made again."""
        for _ in range(_LOOKS):
            entries = {key: copy.copy(entry) for key, entry in self.entries.items()}
            before, saved = self._layout(), (entries, dict(self._signatures), set(self._gone))
            try:
                due = self._look()
                if before <= self._layout():
                    return due
            except (UbikError, FileNotFoundError):
                if before <= self._layout():
                    raise
            self.entries, self._signatures, self._gone = saved
        return self._look()

    def _look(self) -> list[str]:
        self.moved = []
        listed = {path: found for path in self._pattern.files() if (found := signature(path))}
        by_inode = {found[0]: path for path, found in listed.items()}
        due = [key for key, entry in self.entries.items() if self._may_have_grown(key, entry, by_inode)]
        latest = {entry.name: entry for entry in self.entries.values()}
        missed = {
            path: entry.name
            for entry in latest.values()
            if entry.rotated and (entry.name in listed or self._pattern.is_one_file)
            for path in _rotated_since(entry)
        }
        known, keys = self._known(), itertools.count(max(map(int, self.entries), default=-1) + 1)
        for path in dict.fromkeys([*missed, *listed]):
            found, name = listed.get(path) or signature(path), missed.get(path, path)
            if found and (path, found[0]) not in known and (found[1] or name not in latest):
                due.append(key := str(next(keys)))
                self.entries[key], self._signatures[key] = Entry(path, found[0], name=name), found
                if name in latest:  # among rotated files inodes are reused, so it is known by its bytes from the start
                    self.entries[key].continue_in(path)
                    self.moved.append(key)
        return due

    def _may_have_grown(self, key: str, entry: Entry, by_inode: dict[int, str]) -> bool:
        now, before = signature(entry.path), (entry.path, entry.rotated)
        if self._signatures.get(key, "unseen") == now or (key in self._gone and not entry.mark):
            return False
        path = locate(entry) or next(filter(entry.was_moved_to, filter(None, [by_inode.get(entry.inode)])), None)
        held = os.fstat(self._held[key].fileno()) if key in self._held else None
        # Moved out of sight, or deleted. One that is deleted by putting another in its place was rewritten.
        is_replaced = now and not entry.rotated and entry.mark
        is_orphan = held and held.st_ino != (now and now[0]) and (held.st_nlink or not is_replaced)
        compressed = None if path or key in self._gone else _compressed_copy(entry)
        if path and path != entry.path and not entry.mark:
            entry.continue_in(path)
        elif path:
            entry.path, entry.rotated = path, entry.rotated or path != entry.path
            entry.inode = os.stat(path).st_ino
        elif compressed and _inode_of(compressed) not in {inode for _, inode in self._known()}:
            entry.continue_in(path := compressed)
        elif compressed or is_orphan or not entry.mark:
            entry.rotated = True
        elif is_replaced:
            raise changed(entry.path)
        elif not entry.rotated and not os.path.exists(self._pattern.path) and not self._pattern.is_glob:
            raise self._pattern.not_found()
        self._signatures[key] = signature(entry.path) if path != before[0] else now
        (self._gone.discard if path else self._gone.add)(key)
        self.moved += [key] * (before != (entry.path, entry.rotated) and entry.mark > 0)
        return bool(path or is_orphan)

    def open(self, key: str) -> BinaryIO | None:
        """The file, or None if it has moved since `refresh`."""
        entry = self.entries[key]
        if key not in self._held or os.fstat(self._held[key].fileno()).st_ino != entry.inode:
            self.close()
            with contextlib.suppress(FileNotFoundError):
                self._held[key] = open(entry.path, "rb")  # noqa: SIM115
            file = self._held.get(key)
            if not file or os.fstat(file.fileno()).st_ino != entry.inode or not entry.matches(file.fileno()):
                self.close()
                self._signatures.clear()
        return self._held.get(key)

    def close(self) -> None:
        while self._held:
            self._held.popitem()[1].close()

    def already_read(self, entry: Entry, descriptor: int) -> int:
        """How much of a compressed file was read before it was compressed, as when a rotated log is."""
        for other in reversed(self.entries.values()):
            is_kin = entry.name == other.name or entry.path.startswith((other.name, other.path))
            if is_kin and other.offset and other.was_compressed_to(descriptor):
                return other.offset
        return 0
