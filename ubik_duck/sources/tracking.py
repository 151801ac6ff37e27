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

from ..errors import UbikError
from .streams import Seekable, file_stream

_SPAN = 65536
_OWN = re.compile(r"(\.(wal|lock|tmp|new))*(/.*)?")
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

    def matches(self, descriptor: int) -> bool:
        return os.fstat(descriptor).st_size >= self.mark and checksum(descriptor, self.mark) == self.checksum

    def may_be_named(self, path: str) -> bool:
        """Inodes are reused, so a few bytes in common show a rename only if the names are alike too."""
        stem = os.path.basename(self.name).partition(".")[0]
        return self.mark > 256 or stem in os.path.basename(path)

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


def locate(entry: Entry) -> str | None:
    """Where the file is now: where it was, or beside that under another name."""
    if _inode_of(entry.path) == entry.inode and entry.is_at(entry.path):
        return entry.path
    folder = os.path.dirname(entry.path)
    siblings = (
        [item.path for item in os.scandir(folder) if item.inode() == entry.inode] if os.path.isdir(folder) else []
    )
    # A copy with the same bytes is the same file, as after a move to another disk.
    return next(filter(entry.is_at, [*filter(entry.may_be_named, siblings), *[entry.path] * (not entry.rotated)]), None)


def _rotated_since(original: str, moved_to: str, known: Collection[int]) -> list[str]:
    """Files that took the name and gave it up again after `moved_to` did, oldest first."""
    folder, name = os.path.split(original)
    shape = _without_digits(os.path.basename(moved_to))
    since = os.stat(moved_to).st_mtime_ns
    found = [
        (item.stat().st_mtime_ns, item.path)
        for item in os.scandir(folder)
        if item.name != name and _without_digits(item.name) == shape and item.inode() not in known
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

    def refresh(self) -> list[str]:
        """Follows renames, adds new files, and gives the keys of those that may have more to read."""
        self._missed = {}
        due = [key for key, entry in self.entries.items() if self._may_have_grown(key, entry)]
        known = {(entry.path, entry.inode) for entry in self.entries.values()}
        keys = itertools.count(max(map(int, self.entries), default=-1) + 1)
        for path, name in (
            self._missed | {path: path for path in self._pattern.files() if path not in self._missed}
        ).items():
            if (found := signature(path)) and (path, found[0]) not in known:
                due.append(key := str(next(keys)))
                self.entries[key] = Entry(path, found[0], rotated=path != name, name=name)
                self._signatures[key] = found
        return due

    def _may_have_grown(self, key: str, entry: Entry) -> bool:
        now = signature(entry.path)
        if self._signatures.get(key, "unseen") == now:
            return False
        path = locate(entry)
        held = os.fstat(self._held[key].fileno()) if key in self._held else None
        # Moved out of sight, or deleted. One that is deleted by putting another in its place was rewritten.
        is_orphan = held and held.st_ino != (now and now[0]) and (held.st_nlink or not now or entry.rotated)
        if path and path != entry.path:
            if not entry.rotated:
                known = [other.inode for other in self.entries.values()]
                self._missed |= dict.fromkeys(_rotated_since(entry.path, path, known), entry.name)
            entry.path, entry.rotated, now = path, True, signature(path)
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
            is_kin = entry.path.startswith(other.name) and other.offset == other.mark > 0
            if is_kin and _checksum(file_stream(descriptor).peek, other.mark) == other.checksum:
                return other.offset
        return 0
