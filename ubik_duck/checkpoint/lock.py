"""One writer at a time. The lock file also says how far the writer has come, as DuckDB lets no one else in.

That is a line for each page of the journal, which is a JSON list, and then a line with a JSON object for the rest.
"""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import json
import os
import re
import time
from collections.abc import Iterator
from typing import Any

from ..errors import UbikError
from . import access

_ATTEMPTS_AGAINST_WRITER = 10
_READER_SECONDS = 30.0


def while_readers_leave() -> Iterator[int]:
    """Pace and number a starting job's attempts. No new reader opens the file once the job has the lock."""
    deadline = time.monotonic() + _READER_SECONDS
    for attempt in itertools.count(1):
        yield attempt
        if time.monotonic() > deadline:
            return
        time.sleep(0.01)


def locked(path: str, cause: Exception | None = None) -> UbikError:
    """Return the error for a checkpoint in use. DuckDB's error, or else the lock file, names the process."""
    named = re.search(r"PID (\d+)", str(cause))
    process = named[1] if named else is_held(path) and _status(path)[1].get("pid")
    message = (
        f"The checkpoint {path} is in use by another job or connection{f', in process {process}' if process else ''}."
    )
    hint = (
        "Stop that first, or wait for it with standby=True (--standby). `ubik inspect` shows a running job's progress."
    )
    return UbikError("STATE_LOCKED", message, hint)


class Lock:
    def __init__(self, checkpoint: str) -> None:
        self._path = checkpoint + ".lock"
        self._pages: tuple[str, ...] = ()  # those in the file
        self._pages_end, self._has_error = 0, False
        # A reader shares the lock for an instant to see whether a writer has it.
        for attempt in while_readers_leave():
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, access.file_mode(checkpoint))
            with contextlib.suppress(BlockingIOError, FileNotFoundError):
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.stat(self._path).st_ino == os.fstat(self._descriptor).st_ino:
                    os.ftruncate(self._descriptor, 0)
                    return
            os.close(self._descriptor)
            if attempt >= _ATTEMPTS_AGAINST_WRITER and is_held(checkpoint):
                break
        raise locked(checkpoint)

    def publish(self, pages: tuple[str, ...], status: str) -> None:
        if pages[: len(self._pages)] != self._pages:
            self._pages, self._pages_end = (), 0
        lines = "".join(f"{page}\n" for page in pages[len(self._pages) :]).encode()
        with contextlib.suppress(OSError):
            if os.pwrite(self._descriptor, lines + status.encode() + b"\n", self._pages_end) > len(lines):
                self._pages, self._pages_end = pages, self._pages_end + len(lines)

    def leave(self, error: UbikError) -> None:
        """Add the error that has stopped the job to the status. The file then stays until the next job takes it."""
        pages, status = _status(self._path.removesuffix(".lock"))
        described = {"code": error.code, "message": error.message, "hint": error.hint}
        self.publish(tuple(pages), json.dumps(status | {"error": described}))
        self._has_error = True

    def release(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if not self._has_error:
                os.unlink(self._path)
        os.close(self._descriptor)


def is_held(checkpoint: str) -> bool:
    try:
        with open(checkpoint + ".lock", "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return False
    return False


def running_status(checkpoint: str) -> tuple[list[str], dict[str, Any]] | None:
    """Return the pages and the status that the writer last published, or None if there is no writer."""
    for _ in range(500):
        if not is_held(checkpoint):
            return None
        if (published := _status(checkpoint))[1]:
            return published
        time.sleep(0.01)
    raise locked(checkpoint)


def last_error(checkpoint: str) -> dict[str, str] | None:
    """Return the error that ended a stopped job's last run, if one did."""
    return _status(checkpoint)[1].get("error")


def _status(checkpoint: str) -> tuple[list[str], dict[str, Any]]:
    with contextlib.suppress(OSError, ValueError), open(checkpoint + ".lock", "rb") as file:
        lines = file.read().split(b"\n")
        for number, line in enumerate(lines):
            if isinstance(status := json.loads(line), dict):
                return [page.decode() for page in lines[:number]], status
    return [], {}
