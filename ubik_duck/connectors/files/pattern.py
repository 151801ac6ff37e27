"""Which files a source has, and in what order."""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import re
import stat
from collections.abc import Collection, Iterator

from ... import disk
from ...errors import UbikError
from ...formats.compression import COMPRESSED

_OWN = re.compile(r"(\.(wal|lock|tmp|new|shards))*(/.*)?")
ASIDE = re.compile(r"/_(?![^/]*=[^/]*/)|/README[^/]*$|\.(tmp|part|crc|md)$")
DELTA_LOG = "_delta_log"
_ROTATION = re.compile(r"(?P<log>.*[^/])(\.(?P<age>0|[1-9]\d{0,2})|[.-]\d{4}-?\d\d-?\d\d[-_\d]*)")
Signature = tuple[int, int, int]  # a file's inode, size and time of change


def signature(path: str) -> Signature | None:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _rotation(path: str) -> re.Match[str] | None:
    """Match a number or a date after the name of a log, or of a file that is there. `part.1` alone is no rotation."""
    plain = COMPRESSED.sub("", path)
    found = _ROTATION.fullmatch(plain) if plain[-1:] in "0123456789-_" else None
    return found if found and (found["log"].endswith("log") or os.path.isfile(found["log"])) else None


def log_of(path: str) -> str:
    """Return the name that a file had before it was rotated."""
    return found["log"] if (found := _rotation(path)) else path


def oldest_first(path: str) -> tuple[str, int, str]:
    """Return a key for name order, in which a log comes after its rotations."""
    found = _rotation(path)
    return (found["log"], -int(found["age"] or 0), path) if found else (path, 1, path)


def refused_as_delta(folder: str) -> UbikError:
    message = f"{folder} is a Delta table, whose files also have rows that it no longer holds."
    return UbikError("SOURCE_ERROR", message, f"Read it as delta://{folder}.")


class Pattern:
    """A file, a folder or a glob."""

    def __init__(self, path: str, ignored: Collection[str]) -> None:
        self.path = disk.absolute(path)
        self.is_glob = not os.path.exists(self.path) and glob.escape(path) != path
        self._glob = os.path.join(glob.escape(os.getcwd()), os.path.expanduser(path))
        self._ignored = tuple(ignored)
        if os.path.isdir(os.path.join(self.path, DELTA_LOG)):
            raise refused_as_delta(self.path)

    @property
    def is_one_file(self) -> bool:
        return not self.is_glob and not os.path.isdir(self.path)

    @property
    def is_missing(self) -> bool:
        return not self.is_glob and not os.path.exists(self.path)

    def not_found(self) -> UbikError:
        hint = "Check the path. To follow a new file, create it empty."
        return UbikError("SOURCE_ERROR", f"No file matches {self.path}.", hint)

    def files(self) -> dict[str, Signature]:
        """Return the signature of each file, in order, once, and under the name that a link points to."""
        if self.is_one_file:
            return {os.path.realpath(self.path): found} if (found := signature(self.path)) else {}
        files: dict[str, Signature] = {}
        real_folder = functools.cache(lambda folder: os.path.realpath(folder or "/").rstrip("/"))
        for path in sorted(self._candidates(), key=oldest_first):
            with contextlib.suppress(OSError):  # it is gone, or is a broken link
                folder, _, name = path.rpartition("/")
                real, status = f"{real_folder(folder)}/{name}", os.lstat(path)
                if stat.S_ISLNK(status.st_mode):
                    real, status = os.path.realpath(path), os.stat(path)
                if stat.S_ISREG(status.st_mode):
                    files.setdefault(real, (status.st_ino, status.st_size, status.st_mtime_ns))
        return files

    def has_files(self) -> bool:
        return any(map(os.path.isfile, self._candidates()))

    def _candidates(self) -> Iterator[str]:
        pattern = self._glob if self.is_glob else os.path.join(glob.escape(self.path), "**")
        return filter(self._is_data, map(os.path.normpath, glob.iglob(pattern, recursive=True)))

    def _is_data(self, path: str) -> bool:
        """Return whether a file is input: not the job's own, nor a marker, a note or an unfinished file."""
        may_be_own = path.startswith(self._ignored)
        if may_be_own and any(path.startswith(own) and _OWN.fullmatch(path, len(own)) for own in self._ignored):
            return False
        return not path.endswith("._COPYING_") and (self.is_glob or not ASIDE.search(path, len(self.path)))
