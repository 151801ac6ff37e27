"""Which files a source has, and whether each is still the file that was read."""

from __future__ import annotations

import contextlib
import glob
import itertools
import os
import zlib
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, BinaryIO

from ..errors import UbikError

_SPAN = 65536


def checksum(descriptor: int, mark: int) -> int:
    """Of the first bytes and of those just before the mark, so that resuming need not reread the file."""
    start = max(0, mark - _SPAN)
    return zlib.crc32(os.pread(descriptor, mark - start, start), zlib.crc32(os.pread(descriptor, min(_SPAN, start), 0)))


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
        if self.is_one_file:
            return [self.path] * os.path.exists(self.path)
        pattern = self._glob if self.is_glob else os.path.join(glob.escape(self.path), "**")
        return sorted(filter(self._is_data, map(os.path.abspath, glob.glob(pattern, recursive=True))))

    def _is_data(self, path: str) -> bool:
        """Not the job's own files, nor the markers and unfinished files that writers leave in a folder."""
        own = any(path == other or path.startswith((other + os.sep, other + ".")) for other in self._ignored)
        name = os.path.basename(path)
        unfinished = not self.is_glob and (name.startswith("_") or name.endswith((".tmp", ".part", ".crc")))
        return not own and not unfinished and os.path.isfile(path)


def _locate(entry: Entry) -> str | None:
    """Where the file is now: where it was, or beside that under another name."""
    if _inode_of(entry.path) == entry.inode and entry.is_at(entry.path):
        return entry.path
    folder = os.path.dirname(entry.path)
    siblings = (
        [item.path for item in os.scandir(folder) if item.inode() == entry.inode] if os.path.isdir(folder) else []
    )
    # A copy with the same bytes is the same file, as after a move to another disk.
    return next((path for path in [*siblings, *[entry.path] * (not entry.rotated)] if entry.is_at(path)), None)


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
        self._missed: list[str] = []

    def refresh(self) -> list[str]:
        """Follows renames, adds new files, and gives the keys of those that may have more to read."""
        self._missed = []
        due = [key for key, entry in self.entries.items() if self._may_have_grown(key, entry)]
        known = {(entry.path, entry.inode) for entry in self.entries.values()}
        begun = {entry.inode: entry for entry in self.entries.values() if entry.mark}
        keys = itertools.count(max(map(int, self.entries), default=-1) + 1)
        for path in [*self._missed, *self._pattern.files()]:
            found = signature(path)
            if found and (path, found[0]) not in known and not (found[0] in begun and begun[found[0]].is_at(path)):
                missed = path in self._missed
                due.append(key := str(next(keys)))
                self.entries[key] = Entry(path, found[0], rotated=missed, name=self._pattern.path if missed else path)
                self._signatures[key] = found
        return due

    def _may_have_grown(self, key: str, entry: Entry) -> bool:
        now = signature(entry.path)
        if self._signatures.get(key, "unseen") == now:
            return False
        path = _locate(entry)
        is_orphan = key in self._held and os.fstat(self._held[key].fileno()).st_ino != (now and now[0])
        if path and path != entry.path:
            if self._pattern.is_one_file and not entry.rotated:
                self._missed = _rotated_since(entry.path, path, [other.inode for other in self.entries.values()])
            entry.path, entry.rotated, now = path, True, signature(path)
        elif not path and is_orphan:
            entry.rotated = True
        elif not path and not entry.rotated and (now or self._pattern.is_one_file):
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
