"""`backup`."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from typing import Any

from .. import disk
from ..checkpoint import access, channel, migrate, shard_files
from ..checkpoint.copying import write_copy
from ..checkpoint.records import absent
from ..checkpoint.store import Store
from ..duck.engine import run
from ..errors import UbikError, reported_as, without_our_frames
from ..options import Options
from .reading import from_file_or_job


@without_our_frames
def backup(checkpoint: str | os.PathLike[str], copy: str | os.PathLike[str]) -> dict[str, Any]:
    """Write a checkpoint as of one commit to a new file, whether or not its job is running. Return its path and size."""
    target = disk.absolute(os.fspath(copy))
    if not os.path.exists(path := os.path.realpath(os.path.expanduser(checkpoint))):
        raise absent(path)
    if re.fullmatch(rf"{re.escape(path)}\.(wal|lock|sock|new|tmp|shards)(/.*)?", os.path.realpath(target)):
        raise UbikError("USAGE", f"{target} belongs to the checkpoint.", "Give the copy another name.")
    for taken in filter(os.path.lexists, (target, disk.log_of(target))):
        raise UbikError("USAGE", f"{taken} exists, and will not be overwritten.", "Give the copy a new name.")
    with reported_as("RUNTIME_ERROR", "Check the copy's folder and the free space. The checkpoint is unharmed."):
        disk.make_folder(folder := os.path.dirname(target))
        with tempfile.TemporaryDirectory(prefix=".ubik-", dir=folder) as private:
            draft = os.path.join(private, "copy.duckdb")
            from_file_or_job(
                checkpoint, lambda path: _from_file(path, draft), lambda path: channel.fetch_copy(path, draft)
            )
            os.chmod(draft, access.adopt_owner(draft, os.stat(path)))
            disk.publish(draft, target)
    return {"copy": target, "bytes": os.path.getsize(target)}


def _from_file(path: str, draft: str) -> bool:
    """Write the copy, and return True, as `fetch_copy` does."""
    disk.remove(draft)  # which a job that has stopped meanwhile may have begun
    with contextlib.closing(Store(path, Options())) as store:
        store.read(migrate.upgrade)
        with shard_files.attached(store):
            run(store.con, "BEGIN")
            write_copy(store, draft, contextlib.nullcontext())
    return True
