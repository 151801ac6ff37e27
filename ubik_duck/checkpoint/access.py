"""The files beside a checkpoint hold its data too, so they are open to those who may open the checkpoint."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator

from .. import disk

_OWNER = stat.S_IRUSR | stat.S_IWUSR


def file_mode(checkpoint: str) -> int:
    """Return the mode to create a file with. Without a checkpoint it is left to the umask, as the checkpoint's will be."""
    try:
        return os.stat(checkpoint).st_mode & 0o666 | _OWNER
    except OSError:
        return 0o666


def prepare_log(checkpoint: str) -> None:
    """Create the log if DuckDB has removed it, since DuckDB would create it with the default mode."""
    with contextlib.suppress(OSError):
        os.close(os.open(disk.log_of(checkpoint), os.O_CREAT | os.O_EXCL, file_mode(checkpoint) & ~0o070))


@contextlib.contextmanager
def log(checkpoint: str) -> Iterator[None]:
    """Prepare the log of a file that DuckDB has opened for writing, and remove it at the end if it was not used."""
    prepare_log(checkpoint)
    yield
    with contextlib.suppress(OSError):
        if not os.path.getsize(disk.log_of(checkpoint)):
            os.unlink(disk.log_of(checkpoint))


@contextlib.contextmanager
def spill_folder(checkpoint: str) -> Iterator[None]:
    """Create the folder before DuckDB would, which then empties it but leaves it there."""
    with contextlib.suppress(OSError):
        os.mkdir(f"{checkpoint}.tmp", 0o700)
    yield
    with contextlib.suppress(OSError):
        os.rmdir(f"{checkpoint}.tmp")


def follow(checkpoint: str) -> None:
    """Give the checkpoint's owner, group and mode to its log, its lock, its spill and its shards."""
    with contextlib.suppress(FileNotFoundError):
        model = os.stat(checkpoint)
        for path in _companions(checkpoint):
            with contextlib.suppress(OSError):  # it has gone, or is another user's
                _follow(path, model)


def adopt_owner(path: str, model: os.stat_result) -> int:
    """Give a file the checkpoint's group, and its owner if this is root. Return the mode that then lets in no others."""
    try:
        os.chown(path, model.st_uid if os.geteuid() == 0 else -1, model.st_gid)
    except PermissionError:  # the file cannot tell the checkpoint's group from others
        common = model.st_mode & model.st_mode >> 3 & 0o006
        return model.st_mode & _OWNER | common << 3 | common
    return model.st_mode & 0o666


def _companions(checkpoint: str) -> Iterator[str]:
    yield from (disk.log_of(checkpoint), f"{checkpoint}.lock")
    for top in (f"{checkpoint}.tmp", f"{checkpoint}.shards"):
        if not os.path.islink(top):  # a folder that is linked in may hold others' files too
            for folder, _, names in os.walk(top):
                yield from (folder, *(os.path.join(folder, name) for name in names))


def _follow(path: str, model: os.stat_result) -> None:
    status = os.lstat(path)
    if stat.S_ISLNK(status.st_mode):
        return
    has_owner = (status.st_uid, status.st_gid) == (model.st_uid, model.st_gid)
    mode = (model.st_mode & 0o666 if has_owner else adopt_owner(path, model)) | _OWNER
    if stat.S_ISDIR(status.st_mode):
        mode |= (mode & 0o444) >> 2 | status.st_mode & stat.S_ISGID
    if mode != stat.S_IMODE(status.st_mode):
        os.chmod(path, mode)
