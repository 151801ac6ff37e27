"""What is known of one file, and how it is recognised once it has been renamed or compressed."""

from __future__ import annotations

import os
import re
import zlib
from dataclasses import dataclass
from operator import itemgetter

from ...errors import UbikError
from ...formats.compression import COMPRESSED, ByteStream, Seekable, file_stream
from .pattern import log_of, oldest_first, signature

_SPAN = 65536
_TELLING_BYTES = 256  # two files may begin with as many in common by chance


class TruncatedError(Exception):
    """A file lost bytes while it was being read. The next scan tells whether it was rotated."""


def checksum(stream: ByteStream, mark: int) -> int:
    """Return a checksum of a file's first bytes and of those just before the mark, so that resuming need not reread it."""
    start = max(0, mark - _SPAN)
    head = zlib.crc32(stream.peek(0, min(_SPAN, start)))
    return zlib.crc32(stream.peek(start, mark - start), head)


def first_line_checksum(stream: ByteStream) -> int:
    return zlib.crc32(stream.peek(0, 1024).partition(b"\n")[0])


@dataclass
class Entry:
    """One file's part of the position."""

    path: str
    inode: int
    offset: int = 0  # in decoded bytes, or in rows for Parquet and Avro
    mark: int = 0  # how many bytes on disk the checksum stands for
    checksum: int = 0
    rotated: bool = False
    name: str = ""  # what it was called before any rotation, which tells its format
    modified: int = 0  # the file's time of change when it was last read, in nanoseconds
    first_line: int = 0  # the checksum of that line
    gone: bool = False  # it was looked for and not found, so its name is free
    partition: int | None = None  # None where all files share a watermark
    gives_path: bool = False  # whether `_file` is its path, and not a column of the data
    folder: int = 0  # the inode of its folder, if that is known
    copied: bool = False  # its folder was copied, so the times of change there may not tell the order of its rotations

    def matches(self, raw: Seekable) -> bool:
        return raw.size() >= self.mark and checksum(raw, self.mark) == self.checksum

    def require(self, raw: Seekable) -> None:
        """Raise `TruncatedError` unless the file still has the bytes that were read."""
        if not self.matches(raw):
            raise TruncatedError

    def advance(self, raw: Seekable, offset: int, mark: int, opened: Entry) -> None:
        """Record a new offset.

        `opened` has the file as it was before the read, and is checked last to vouch for the rest.
        """
        sums, modified = (checksum(raw, mark), first_line_checksum(raw)), raw.modified()
        opened.require(raw)
        self.offset, self.mark, self.modified = offset, mark, modified
        self.checksum, self.first_line = sums

    @property
    def is_known_by_bytes(self) -> bool:
        return self.mark > _TELLING_BYTES

    @property
    def has_its_inode(self) -> bool:
        """Whether its path still has the same file, whatever the bytes. In another folder, the same inode is chance."""
        return inode_of(self.path) == self.inode and self.folder in (0, folder_of(self.path))

    def is_named_like(self, path: str) -> bool:
        return _words(os.path.basename(self.name).partition(".")[0]) in _words(os.path.basename(path))

    def is_told_by_bytes_at(self, path: str) -> bool:
        """Return whether matching bytes are enough to take that path for this file. A few bytes need a like name too."""
        return self.is_known_by_bytes or self.is_named_like(path)

    def was_moved_to(self, path: str) -> bool:
        """Return whether the file was renamed to a path that has its inode.

        Inodes are reused, so that alone proves nothing.
        """
        is_untouched = (signature(path) or (0, 0, None))[2] == self.modified
        return (is_untouched or (not self.gone and self.is_told_by_bytes_at(path))) and self.is_at(path)

    def was_compressed_to(self, raw: Seekable) -> bool:
        stream = file_stream(raw)
        was_plain = self.mark and self.offset in (0, self.mark)
        return bool(was_plain and not isinstance(stream, Seekable) and checksum(stream, self.mark) == self.checksum)

    def continue_in(self, path: str) -> None:
        """Point the entry at another file, and know it from now on by that one's bytes, which may be compressed."""
        with open(path, "rb") as file:
            status, raw = os.fstat(file.fileno()), Seekable(file.fileno())
            self.path, self.inode, self.modified = path, status.st_ino, status.st_mtime_ns
            self.rotated = path != self.name
            self.mark, self.checksum = status.st_size, checksum(raw, status.st_size)
            self.first_line = first_line_checksum(raw)

    def is_at(self, path: str) -> bool:
        try:
            with open(path, "rb") as file:
                return self.matches(Seekable(file.fileno()))
        except (FileNotFoundError, IsADirectoryError):
            return False


def _words(name: str) -> str:
    """Return the runs of letters and of digits, each between spaces, so that `1` is no part of `11`."""
    return " ".join(["", *re.findall(r"\d+|[^\W\d_]+", name), ""])


def changed(path: str) -> UbikError:
    """Return the error for a file that no longer has the bytes that were read."""
    return UbikError(
        "SOURCE_CHANGED",
        f"{path} was truncated, rewritten or replaced since it was read.",
        "Restore it, or start a new job with another checkpoint. Rotate a file by renaming it, "
        "or by copying it to a name that the source's folder or glob takes in.",
    )


def inode_of(path: str) -> int | None:
    return found[0] if (found := signature(path)) else None


def folder_of(path: str) -> int:
    return inode_of(os.path.dirname(path)) or 0


def beside(path: str) -> list[os.DirEntry[str]]:
    """Return the entries of the folder that a path is in."""
    return list(os.scandir(folder)) if os.path.isdir(folder := os.path.dirname(path)) else []


def rotated_since(entry: Entry) -> list[str]:
    """Return the files that took a rotated file's first name and gave it up again, oldest first."""
    now, stem = signature(entry.path), os.path.commonprefix([entry.name, entry.path])  # noqa: RUF071
    is_there = now and now[0] == entry.inode
    since = now[2] if now and is_there else entry.modified
    any_compressed = not is_there or COMPRESSED.search(entry.path)  # files are compressed oldest first

    def shape(path: str) -> str:
        return re.sub(r"\d+", "0", (COMPRESSED.sub("", path) if any_compressed else path).removeprefix(stem))

    found = [
        (item.stat().st_mtime_ns, oldest_first(item.path), item.path)
        for item in beside(entry.name)
        if item.path != entry.name and item.path.startswith(stem) and shape(item.path) == shape(entry.path)
    ]
    if entry.copied and is_there and log_of(entry.path) == entry.name:
        paths = [path for _, place, path in sorted(found, key=itemgetter(1)) if place > oldest_first(entry.path)]
    else:
        paths = [path for modified, _, path in sorted(found) if modified >= since]
    half_compressed = {entry.path, *paths}
    return [path for path in paths if not COMPRESSED.search(path) or COMPRESSED.sub("", path) not in half_compressed]
