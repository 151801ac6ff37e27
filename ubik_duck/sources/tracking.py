"""Which files a source has, and whether each is still the file that was read."""

from __future__ import annotations

import glob
import os
import zlib
from collections.abc import Collection
from dataclasses import dataclass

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


def inode_of(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except (FileNotFoundError, NotADirectoryError):
        return None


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


def locate(entry: Entry) -> str | None:
    """Where the file is now: where it was, or beside that under another name."""
    if inode_of(entry.path) == entry.inode and entry.is_at(entry.path):
        return entry.path
    folder = os.path.dirname(entry.path)
    siblings = [item.path for item in os.scandir(folder) if item.inode() == entry.inode] if os.path.isdir(folder) else []
    # A copy with the same bytes is the same file, as after a move to another disk.
    return next((path for path in [*siblings, *[entry.path] * (not entry.rotated)] if entry.is_at(path)), None)


def rotated_since(original: str, moved_to: str, known: Collection[int]) -> list[str]:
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
