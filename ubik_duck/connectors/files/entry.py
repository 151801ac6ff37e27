"""What is known of one file, and how it is recognised once it has been renamed or compressed."""

from __future__ import annotations

import contextlib
import os
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import pyarrow as pa

from ...errors import UbikError
from ...formats.compression import COMPRESSED, ByteStream, Seekable, file_stream
from .pattern import oldest_first

_SPAN = 65536
Signature = tuple[int, int, int]  # a file's inode, size and time of change


class TruncatedError(Exception):
    """A file lost bytes while it was being read. The next look tells whether it was rotated."""


def _checksum(peek: Callable[[int, int], bytes], mark: int) -> int:
    start = max(0, mark - _SPAN)
    head = zlib.crc32(peek(0, min(_SPAN, start)))
    return zlib.crc32(peek(start, mark - start), head)


def checksum(descriptor: int, mark: int) -> int:
    """Of the first bytes and of those just before the mark, so that resuming need not reread the file."""
    return _checksum(Seekable(descriptor).peek, mark)


def first_line_checksum(stream: ByteStream) -> int:
    return zlib.crc32(stream.peek(0, 1024).partition(b"\n")[0])


@dataclass
class Entry:
    """One file's part of the position."""

    path: str
    inode: int
    offset: int = 0  # in decoded bytes, or in rows for Parquet
    mark: int = 0  # in bytes on disk
    checksum: int = 0
    rotated: bool = False
    name: str = ""  # what it was called before any rotation, which tells its format
    modified: int = 0  # when last read, in nanoseconds
    first_line: int = 0  # its checksum
    gone: bool = False  # it was looked for and not found, so its name is free
    partition: int | None = None  # None where all files share a watermark
    gives_path: bool = False  # whether `_file` is its path, and not a column of the data

    def matches(self, descriptor: int) -> bool:
        return os.fstat(descriptor).st_size >= self.mark and checksum(descriptor, self.mark) == self.checksum

    def require(self, descriptor: int) -> None:
        if not self.matches(descriptor):
            raise TruncatedError

    def advance(self, descriptor: int, offset: int, mark: int, opened: Entry) -> None:
        """`opened` has the file as it was before it was read. It is checked last, so that it vouches for the rest."""
        sums = checksum(descriptor, mark), first_line_checksum(Seekable(descriptor))
        modified = os.fstat(descriptor).st_mtime_ns
        opened.require(descriptor)
        self.offset, self.mark, self.modified = offset, mark, modified
        self.checksum, self.first_line = sums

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
            self.first_line = first_line_checksum(Seekable(file.fileno()))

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
        "Restore it, or start a new job with another checkpoint. Rotate a file by renaming it, "
        "or by copying it to a name that the source's folder or glob takes in.",
    )


def signature(path: str) -> Signature | None:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def inode_of(path: str) -> int | None:
    return found[0] if (found := signature(path)) else None


def beside(path: str) -> list[os.DirEntry[str]]:
    return list(os.scandir(folder)) if os.path.isdir(folder := os.path.dirname(path)) else []


def locate(entry: Entry) -> str | None:
    """Where the file is now: where it was, or beside that under another name."""
    if inode_of(entry.path) == entry.inode and entry.is_at(entry.path):
        return entry.path
    siblings = [item.path for item in beside(entry.path) if item.inode() == entry.inode]
    # A copy with the same bytes is the same file, as after a move to another disk.
    is_copy = entry.mark and not entry.rotated and entry.is_at(entry.path)
    return next(filter(entry.was_moved_to, siblings), entry.path if is_copy else None)


def compressed_copy(entry: Entry) -> str | None:
    for item in beside(entry.path) if entry.offset in (0, entry.mark) else ():
        if COMPRESSED.search(item.name) and entry.is_named_like(item.name):
            with contextlib.suppress(OSError, pa.ArrowException), open(item.path, "rb") as file:
                if entry.was_compressed_to(file.fileno()):
                    return item.path
    return None


def rotated_since(entry: Entry) -> list[str]:
    """Files that took a rotated file's first name and gave it up again, oldest first."""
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
    paths = [path for modified, _, path in sorted(found) if modified >= since]
    half_compressed = {entry.path, *paths}
    return [path for path in paths if not COMPRESSED.search(path) or COMPRESSED.sub("", path) not in half_compressed]
