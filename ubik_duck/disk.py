"""Files that a power cut leaves whole or absent, and that one writer has at a time."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import signal
import sys
from collections.abc import Iterator

from .errors import UbikError


def sync(path: str) -> None:
    """Flush a file's bytes, or a folder's names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(temporary: str, path: str) -> None:
    """Give a finished file its name, durably."""
    sync(temporary)
    os.replace(temporary, path)
    sync(os.path.dirname(path))


def make_folder(path: str) -> None:
    if not os.path.isdir(path):
        make_folder(os.path.dirname(path))
        os.makedirs(path, exist_ok=True)
        sync(os.path.dirname(path))


def remove(*paths: str) -> None:
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)


@contextlib.contextmanager
def exclusive(path: str, mode: int) -> Iterator[int]:
    """Open a file or folder once no other job is writing to it. Never a DuckDB file: closing drops DuckDB's lock."""
    descriptor = os.open(path, mode, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        os.close(descriptor)


def log_of(database: str) -> str:
    """Return the path of a DuckDB file's log. DuckDB takes a question mark for the start of a URL's parameters."""
    head, mark, rest = database.partition("?")
    return f"{head}.wal{mark}{rest}"


def require_room_for_log(database: str) -> None:
    if "?" in (folder := os.path.dirname(os.path.realpath(database))):
        message = f"DuckDB cannot write a database in {folder}, because of the question mark in that name."
        raise UbikError("USAGE", message, "Rename the folder, or choose another.")


def is_in_use(error: Exception) -> bool:
    """Return whether DuckDB could not open a file because a connection, in this process or another, has it."""
    signs = ("Could not set lock", "handle conflict", "already attached", "different configuration")
    return any(sign in str(error) for sign in signs)


def absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def is_being_written(file: int) -> bool:
    """Return whether some process has a file open for writing. Only Linux tells, and only the file's owner or root."""
    if sys.platform != "linux":
        return False
    try:
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # which a writer's arrival sends, and which ends no process
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return error.errno == errno.EAGAIN
    fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return False
