"""A folder of files for a sink or a Delta source, on this machine or on S3."""

from __future__ import annotations

import contextlib
import os
import uuid
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import BinaryIO, NamedTuple, Protocol

from .. import disk
from .address import s3_path
from .s3.client import Client
from .s3.object_file import ObjectBytes

_LONGEST_KEY = 1024
_LONGEST_PATH = os.pathconf("/", "PC_PATH_MAX") - 1


class Stamp(NamedTuple):
    """What tells a file from another that takes its name."""

    size: int
    version: object


class Storage(Protocol):
    """A folder. Paths are relative to it, and reading a file that is not there raises FileNotFoundError."""

    url: str
    longest_path: int  # in bytes

    def locked(self, *, to_write: bool) -> contextlib.AbstractContextManager[object]:
        """Return a context that keeps other jobs out, where that can be done."""

    def names(self, folder: str = "") -> list[str]:
        """Return the names of the files and folders that are directly within a folder."""

    def files(self) -> Iterator[tuple[str, int]]:
        """Yield the path and size of each file, also in Hive folders, but for those that readers pass over."""

    def stamp(self, path: str) -> Stamp | None:
        """Return a file's stamp, or None if it is not there. On a disk, a folder has one too."""

    def read(self, path: str) -> bytes: ...

    def open(self, path: str) -> BinaryIO:
        """Return a file that can seek, for reading only some of it."""

    def write(self, path: str, data: bytes) -> None:
        """Add a file, whole or not at all, under `locked`. Its name is durable once its folder is synced."""

    def write_new(self, path: str, data: bytes) -> None:
        """Add a file as `write` does, or raise FileExistsError if any other writer has taken its name."""

    def remove(self, path: str) -> None: ...

    def prune(self, paths: Iterable[str]) -> None:
        """Remove files in this order, and the folders within the storage that this empties."""

    def sync(self, paths: Iterable[str]) -> None:
        """Make those of these files and folders durable that are there."""


def open_storage(url: str) -> Storage:
    """Return the storage at an absolute path or an s3:// address."""
    return S3Storage(url) if url.startswith("s3://") else LocalStorage(url)


def is_hidden(name: str) -> bool:
    """Return whether readers of a folder of Parquet files pass over this name."""
    return name.startswith((".", "_"))


class LocalStorage:
    def __init__(self, path: str) -> None:
        self.url, self.longest_path = path, _LONGEST_PATH - len(os.fsencode(f"{path}/"))

    def _at(self, path: str) -> str:
        return os.path.join(self.url, path)

    def locked(self, *, to_write: bool) -> contextlib.AbstractContextManager[object]:
        if to_write:
            disk.make_folder(self.url)
        return disk.exclusive(self.url, os.O_RDONLY) if os.path.exists(self.url) else contextlib.nullcontext()

    def names(self, folder: str = "") -> list[str]:
        try:
            return os.listdir(self._at(folder))
        except FileNotFoundError:
            return []

    def files(self, within: str = "") -> Iterator[tuple[str, int]]:
        for path in (within + name for name in self.names(within) if not is_hidden(name)):
            if "=" in os.path.basename(path) and os.path.isdir(self._at(path)):
                yield from self.files(f"{path}/")
            else:
                yield path, os.path.getsize(self._at(path))

    def stamp(self, path: str) -> Stamp | None:
        try:
            status = os.stat(self._at(path))
        except FileNotFoundError:
            return None
        return Stamp(status.st_size, (status.st_ino, status.st_mtime_ns))

    def read(self, path: str) -> bytes:
        with self.open(path) as file:
            return file.read()

    def open(self, path: str) -> BinaryIO:
        return open(self._at(path), "rb")

    def write(self, path: str, data: bytes) -> None:
        """Add a file, or raise FileExistsError if its name is taken, as on a disk that ignores case.

        An empty file is replaced, as only a power cut leaves one.
        """
        if (stamp := self.stamp(path)) and stamp.size:
            raise FileExistsError(self._at(path))
        disk.make_folder(os.path.dirname(self._at(path)))
        os.replace(self._draft(".unfinished", data), self._at(path))

    def write_new(self, path: str, data: bytes) -> None:
        draft = self._draft(f".{uuid.uuid4()}.tmp", data)
        try:
            os.link(draft, self._at(path))
        finally:
            disk.remove(draft)

    def _draft(self, name: str, data: bytes) -> str:
        with open(draft := self._at(name), "wb") as file:
            file.write(data)
        disk.sync(draft)
        return draft

    def remove(self, path: str) -> None:
        disk.remove(self._at(path))

    def prune(self, paths: Iterable[str]) -> None:
        for path in paths:
            self.remove(path)
            with contextlib.suppress(OSError):
                for folder in PurePath(path).parents[:-1]:
                    os.rmdir(self._at(str(folder)))

    def sync(self, paths: Iterable[str]) -> None:
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                disk.sync(self._at(path))


class S3Storage:
    """A prefix of a bucket. It has no lock, so only `write_new` keeps two writers apart."""

    def __init__(self, url: str) -> None:
        self.url, self._prefix, self._client = url, s3_path(url), Client("SINK_ERROR")
        self.longest_path = _LONGEST_KEY - len(self._at("").partition("/")[2].encode())

    def _at(self, path: str) -> str:
        return f"{self._prefix}/{path}"

    def locked(self, *, to_write: bool) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def names(self, folder: str = "") -> list[str]:
        return self._client.names_in(self._at(folder).removesuffix("/"))

    def files(self) -> Iterator[tuple[str, int]]:
        for listed in self._client.objects_under(self._prefix):
            path = listed.path.removeprefix(self._at(""))
            if listed.size and not any(map(is_hidden, path.split("/"))):  # an empty object is a placeholder
                yield path, listed.size

    def stamp(self, path: str) -> Stamp | None:
        found = self._client.find(self._at(path)) if path else None
        return Stamp(found.size, found.etag) if found else None

    def read(self, path: str) -> bytes:
        return self._client.get(self._at(path))

    def open(self, path: str) -> BinaryIO:
        return ObjectBytes(self._client, self._at(path)).as_file()

    def write(self, path: str, data: bytes) -> None:
        self._client.put(self._at(path), data)

    def write_new(self, path: str, data: bytes) -> None:
        self._client.put_new(self._at(path), data)

    def remove(self, path: str) -> None:
        self._client.delete(self._at(path))

    def prune(self, paths: Iterable[str]) -> None:
        for path in paths:
            self.remove(path)

    def sync(self, paths: Iterable[str]) -> None:
        pass
