"""Which files a source has, and whether each is still the file that was read."""

from __future__ import annotations

import contextlib
import glob
import itertools
import os
import re
import zlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, BinaryIO

import pyarrow as pa

from ..errors import UbikError
from .streams import Seekable, file_stream

_SPAN = 65536
_OWN = re.compile(r"(\.(wal|lock|tmp|new))*(/.*)?")
_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd)$")
_ASIDE = re.compile(r"/_|/README[^/]*$|\.(tmp|part|crc|md)$")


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


def signature(path: str) -> tuple[int, int, int] | None:
    """A file's inode, size and time of change."""
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _inode_of(path: str) -> int | None:
    return found[0] if (found := signature(path)) else None


class Pattern:
    """A file, a folder or a glob."""

    def __init__(self, path: str, ignored: Collection[str]) -> None:
        self.path = os.path.abspath(os.path.expanduser(path))
        self.is_glob = not os.path.exists(self.path) and glob.escape(path) != path
        self._glob = os.path.join(glob.escape(os.getcwd()), os.path.expanduser(path))
        self._ignored = tuple(ignored)

    @property
    def is_one_file(self) -> bool:
        return not self.is_glob and not os.path.isdir(self.path)

    def not_found(self) -> UbikError:
        hint = "Check the path. To follow a new file, create it empty."
        return UbikError("SOURCE_ERROR", f"No file matches {self.path}.", hint)

    def files(self) -> list[str]:
        """In name order, each once, and under the name that a link points to."""
        if self.is_one_file:
            return [os.path.realpath(self.path)] * os.path.exists(self.path)
        pattern = self._glob if self.is_glob else os.path.join(glob.escape(self.path), "**")
        found = sorted(filter(self._is_data, map(os.path.abspath, glob.glob(pattern, recursive=True))))
        return list(dict.fromkeys(map(os.path.realpath, found)))

    def _is_data(self, path: str) -> bool:
        """Not the job's own files, nor the markers, notes and unfinished files that writers leave in a folder."""
        if any(path.startswith(own) and _OWN.fullmatch(path, len(own)) for own in self._ignored):
            return False
        return os.path.isfile(path) and (self.is_glob or not _ASIDE.search(path, len(self.path)))


def _beside(path: str) -> list[os.DirEntry[str]]:
    return list(os.scandir(folder)) if os.path.isdir(folder := os.path.dirname(path)) else []


def locate(entry: Entry) -> str | None:
    """Where the file is now: where it was, or beside that under another name."""
    if _inode_of(entry.path) == entry.inode and entry.is_at(entry.path):
        return entry.path
    siblings = [item.path for item in _beside(entry.path) if item.inode() == entry.inode]
    # A copy with the same bytes is the same file, as after a move to another disk.
    is_copy = not entry.rotated and entry.is_at(entry.path)
    return next(filter(entry.was_moved_to, siblings), entry.path if is_copy else None)


def _compressed_copy(entry: Entry) -> str | None:
    for item in _beside(entry.path) if entry.offset in (0, entry.mark) else ():
        if _COMPRESSED.search(item.name) and entry.is_named_like(item.name):
            with contextlib.suppress(OSError, pa.ArrowException), open(item.path, "rb") as file:
                if entry.was_compressed_to(file.fileno()):
                    return item.path
    return None


def _rotated_since(original: str, moved_to: str) -> list[str]:
    """Files that took the name and gave it up again after `moved_to` did, oldest first."""
    shapes = {_without_digits(path) for path in (moved_to, _COMPRESSED.sub("", moved_to))}
    since = os.stat(moved_to).st_mtime_ns
    found = [
        (item.stat().st_mtime_ns, item.path)
        for item in _beside(original)
        if item.path not in (original, moved_to) and _without_digits(item.path) in shapes
    ]
    return [path for modified, path in sorted(found) if modified >= since]


def _without_digits(name: str) -> str:
    return "".join(character for character in name if not character.isdigit())


class Tracker:
    """A source's files in the order that they were found, each under a key that never changes."""

    def __init__(self, pattern: Pattern, position: dict[str, Any]) -> None:
        self._pattern = pattern
        self.entries = {key: Entry(**position[key]) for key in sorted(position, key=int)}
        self._signatures: dict[str, object] = {}
        self._held: dict[str, BinaryIO] = {}  # the file last read stays open, in case it is deleted with rows unread
        self._missed: dict[str, str] = {}  # files rotated between two looks, and the name that each had
        self._gone: set[str] = set()
        self._by_inode: dict[int, str] = {}
        self.moved: list[str] = []  # the entries that the last look found rotated, which the position must record

    def refresh(self) -> list[str]:
        """Follows renames, adds new files, and gives the keys of those that may have more to read."""
        self._missed, self.moved = {}, []
        # Listed first: a file renamed after this is still found by its entry, and so is never taken for a new one.
        listed = {path: signature(path) for path in self._pattern.files()}
        self._by_inode = {found[0]: path for path, found in listed.items() if found}
        due = [key for key, entry in self.entries.items() if self._may_have_grown(key, entry)]
        known = {(entry.path, entry.inode) for key, entry in self.entries.items() if key not in self._gone}
        keys = itertools.count(max(map(int, self.entries), default=-1) + 1)
        for path in dict.fromkeys([*self._missed, *listed]):
            found = listed.get(path) or signature(path)
            if found and (path, found[0]) not in known and found[0] == _inode_of(path):
                due.append(key := str(next(keys)))
                self.entries[key] = Entry(path, found[0], name=self._missed.get(path, path))
                self._signatures[key] = found
                if path in self._missed:
                    self._adopt(key, found[1])
        return due

    def _adopt(self, key: str, size: int) -> None:
        """A rotated file may lie outside the source, where only the position can lead a later run to it."""
        entry = self.entries[key]
        entry.rotated = True
        with contextlib.suppress(FileNotFoundError), open(entry.path, "rb") as file:
            entry.mark, entry.checksum = size, checksum(file.fileno(), size)
            self.moved += [key] * bool(size)

    def _moved_within(self, entry: Entry) -> str | None:
        path = self._by_inode.get(entry.inode)
        return path if path and entry.was_moved_to(path) else None

    def _may_have_grown(self, key: str, entry: Entry) -> bool:
        now = signature(entry.path)
        if self._signatures.get(key, "unseen") == now:
            return False
        path, before = locate(entry) or self._moved_within(entry), (entry.path, entry.rotated)
        copy = None if path or key in self._gone else _compressed_copy(entry)
        held = os.fstat(self._held[key].fileno()) if key in self._held else None
        # Moved out of sight, or deleted. One that is deleted by putting another in its place was rewritten.
        is_orphan = held and held.st_ino != (now and now[0]) and (held.st_nlink or not now or entry.rotated)
        if (moved_to := path or copy) and moved_to != entry.path:
            later = [] if entry.rotated else _rotated_since(entry.path, moved_to)
            self._missed |= dict.fromkeys([*filter(None, [copy]), *later], entry.name)
            entry.path, entry.rotated = path or entry.path, True
            now = signature(entry.path)
        elif not path and is_orphan:
            entry.rotated = True
        elif (
            not path
            and not entry.rotated
            and (now or (not os.path.exists(self._pattern.path) and not self._pattern.is_glob))
        ):
            raise changed(entry.path) if now else self._pattern.not_found()
        if path and now:
            entry.inode = now[0]
        self._signatures[key] = now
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
            if key not in self._held or os.fstat(self._held[key].fileno()).st_ino != entry.inode:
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
