"""The stored format's version, and the JSON records that a checkpoint has besides its tables."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..errors import UbikError

FORMAT_VERSION = 3
Record = dict[str, Any]  # JSON, as a checkpoint stores it
FileTables = Mapping[str, Mapping[str, str]]  # a file's tables, with the types of their columns


class Records(NamedTuple):
    job: Record
    progress: Record
    manifest: list[Record]


Upgrade = Callable[[int, Records, FileTables], Records]  # from the records of an older version to the present ones


def record_of(value: object, keys: tuple[str, ...]) -> Record:
    """Return the attributes that a record stores. An attribute that is renamed or added so cannot change the format."""
    return {key: getattr(value, key) for key in keys}


def fields_of(record: Record, keys: tuple[str, ...]) -> Record:
    return {key: record[key] for key in keys}


def absent(path: str) -> UbikError:
    return UbikError("CHECKPOINT_READ_FAILED", f"There is no checkpoint at {path}.", "Check the path.")


def unreadable(path: str, cause: str) -> UbikError:
    hint = "Restore it, and its sink, from a copy, or give another path to start over. It has not been changed."
    if "WAL does not match" in cause:
        hint = f"If you have put a backup there, the log is the old checkpoint's: move {path}.wal away."
    return UbikError("CHECKPOINT_READ_FAILED", f"The checkpoint {path} cannot be read: {cause}", hint)


def require_known(path: str, version: int) -> None:
    if version > FORMAT_VERSION:
        cause = f"its format is version {version}, and this release reads up to {FORMAT_VERSION}. Upgrade ubik-duck."
        raise unreadable(path, cause)
