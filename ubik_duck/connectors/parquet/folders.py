"""Where a Parquet sink's files are kept."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterator
from typing import Protocol

import pyarrow as pa
from pyarrow import parquet

from ... import disk
from ...errors import UbikError
from ..s3.client import Client, path_of
from ..s3.object_file import ObjectBytes

_LONGEST_KEY = 1024
_LONGEST_PATH = os.pathconf("/", "PC_PATH_MAX") - 1


class Folder(Protocol):
    """Files go by their paths within it."""

    name: str
    longest_path: int  # in bytes

    def locked(self) -> contextlib.AbstractContextManager[object]:
        """Against other writers, where that can be done."""

    def files(self) -> Iterator[tuple[str, int]]:
        """With their sizes, but for those that readers pass over."""

    def signature(self, newest: str) -> object:
        """A sign of change that costs the same however many files there are. `newest` was written last."""

    def count_rows(self, file: str) -> int: ...

    def add(self, file: str, data: pa.Buffer) -> None:
        """It appears whole or not at all."""

    def sync(self, files: Collection[str]) -> None:
        """Makes them durable."""


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "_"))


class LocalFolder:
    def __init__(self, path: str) -> None:
        self.name, self.longest_path = path, _LONGEST_PATH - len(os.fsencode(f"{path}/"))

    def locked(self) -> contextlib.AbstractContextManager[object]:
        disk.make_folder(self.name)
        return disk.exclusive(self.name, os.O_RDONLY)

    def files(self, within: str = "") -> Iterator[tuple[str, int]]:
        for entry in list(os.scandir(os.path.join(self.name, within))) if os.path.exists(self.name) else ():
            if _is_hidden(entry.name):
                continue
            if "=" in entry.name and entry.is_dir():
                yield from self.files(f"{within}{entry.name}/")
            else:
                yield within + entry.name, entry.stat().st_size

    def signature(self, newest: str) -> object:
        status = os.stat(self.name)
        return status.st_ino, status.st_mtime_ns, os.path.exists(os.path.join(self.name, newest))

    def count_rows(self, file: str) -> int:
        return int(parquet.read_metadata(os.path.join(self.name, file)).num_rows)

    def add(self, file: str, data: pa.Buffer) -> None:
        draft, path = os.path.join(self.name, ".unfinished"), os.path.join(self.name, file)
        if os.path.exists(path) and os.path.getsize(path):
            message = f"{path} is there already, as when two partitions differ only in case and the disk ignores that."
            raise UbikError("SINK_ERROR", message, "Start over, and partition by the lower() of that column.")
        disk.make_folder(os.path.dirname(path))
        with open(draft, "wb") as written:
            written.write(data)
        disk.sync(draft)
        os.replace(draft, path)

    def sync(self, files: Collection[str]) -> None:
        for folder in {"", *map(os.path.dirname, files)}:
            disk.sync(os.path.join(self.name, folder))


class S3Folder:
    def __init__(self, url: str) -> None:
        self.name, self._path, self._client = url, path_of(url), Client("SINK_ERROR")
        self.longest_path = _LONGEST_KEY - len(f"{self._path}/".partition("/")[2].encode())

    def locked(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def files(self) -> Iterator[tuple[str, int]]:
        for listed in self._client.objects_under(self._path):
            file = listed.path.removeprefix(f"{self._path}/")
            if listed.size and not any(map(_is_hidden, file.split("/"))):  # an empty object is a placeholder
                yield file, listed.size

    def signature(self, newest: str) -> object:
        return self._client.find(f"{self._path}/{newest}") is not None

    def count_rows(self, file: str) -> int:
        return int(parquet.read_metadata(ObjectBytes(self._client, f"{self._path}/{file}").as_file()).num_rows)

    def add(self, file: str, data: pa.Buffer) -> None:
        self._client.put(f"{self._path}/{file}", data.to_pybytes())

    def sync(self, files: Collection[str]) -> None:
        pass
