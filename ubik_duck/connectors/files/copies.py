"""Rotation that copies a log and then truncates it. The copy takes the log's place, and the log starts anew."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator

import pyarrow as pa

from ...formats.compression import COMPRESSED, Seekable, file_stream
from .entry import Entry, checksum, first_line_checksum

_COPY_SECONDS = 60  # how long a truncation is awaited, for a copy that was there before its log was first read


def names_copied_to(path: str) -> Iterator[str]:
    """Return the names that a log might have, if this file were its copy."""
    name = os.path.basename(path)
    return (name[: found.start()] for found in re.finditer(r"[.-]", name))


def awaits_truncation(copy: str, log: str, entry: Entry | None) -> bool:
    """Return whether the copy's rows are still the log's, so that to read it as a file of its own would repeat them."""
    with open(copy, "rb") as copied, open(log, "rb") as original:
        status = os.fstat(copied.fileno())
        if not (entry and entry.offset) and time.time() - status.st_mtime > _COPY_SECONDS:
            return False
        of_copy, of_log = (checksum(Seekable(file.fileno()), status.st_size) for file in (copied, original))
        # If the log has been truncated just now, the next scan will follow it to the copy.
        return of_copy == of_log or bool(entry and not entry.matches(Seekable(original.fileno())))


def follow(entry: Entry, unread: Iterable[str]) -> str | None:
    """Move a truncated log's entry to its copy and return the copy's path, if that is among these files."""
    paths = [path for path in unread if path != entry.path and entry.is_told_by_bytes_at(path)]
    path = _first(paths, entry, _has_all) or _first(filter(entry.is_named_like, paths), entry, _was_overtaken)
    if path and entry.is_at(path):
        entry.path, entry.inode, entry.rotated = path, os.stat(path).st_ino, True
    elif path:
        entry.continue_in(path)
        if not COMPRESSED.search(path):
            entry.offset = min(entry.offset, entry.mark)
    return path


def _first(paths: Iterable[str], entry: Entry, test: Callable[[Entry, Seekable], bool]) -> str | None:
    for path in paths:
        with contextlib.suppress(OSError, pa.ArrowException), open(path, "rb") as file:
            if test(entry, Seekable(file.fileno())):
                return path
    return None


def _has_all(entry: Entry, raw: Seekable) -> bool:
    return entry.matches(raw) or entry.was_compressed_to(raw)


def _was_overtaken(entry: Entry, raw: Seekable) -> bool:
    """Return whether a file is the log's copy, made before the last lines that were read. Those are in neither file."""
    if entry.offset not in (0, entry.mark) or raw.modified() > entry.modified:
        return False
    stream = file_stream(raw)
    begins_alike = not stream.peek(0, 1) or first_line_checksum(stream) == entry.first_line
    return begins_alike and not stream.peek(entry.mark - 1, 1)
