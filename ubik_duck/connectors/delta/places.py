"""Where a table lies: a folder, whose files have to be synced, or a bucket, whose server may be away."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import uuid
from collections.abc import Iterator

import pyarrow as pa
from deltalake.fs import DeltaStorageHandler
from pyarrow import fs

from ... import disk
from ...errors import UbikError
from ..s3.client import Client, other_endpoint
from ..sink import RESULTS_KEPT, Unavailable

LOG = "_delta_log"
_BLOCK_BYTES = 2**24  # each request has to end within the timeout


def commit_file(version: int) -> str:
    return f"{LOG}/{version:020}.json"


def _one_line(error: Exception) -> str:
    """deltalake lays an error's causes out as a coloured tree."""
    return " ".join(re.sub(r"\x1b\[\d+m", "", str(error)).replace("↳", ":").split()).replace(" :", ":")[:1000]


class Place:
    """Paths are relative to the table."""

    def __init__(self, uri: str, settings: dict[str, str] | None = None) -> None:
        self.uri, self.settings = uri, settings

    def claimed(self, *, to_write: bool) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def names(self) -> list[str]:
        """Of all at the top level."""
        raise NotImplementedError

    def stamp(self, path: str) -> object:
        """What tells a file from another that takes its name. None if there is no such file."""
        raise NotImplementedError

    def read(self, path: str) -> bytes:
        raise NotImplementedError

    def write(self, path: str, data: bytes) -> None:
        """Durably. It need not be atomic, as no file counts before a commit names it."""
        raise NotImplementedError

    def write_new(self, path: str, data: bytes) -> None:
        """Write a file whole or not at all, or raise FileExistsError if its name is taken."""
        raise NotImplementedError

    def remove(self, path: str) -> None:
        raise NotImplementedError

    def sync_log(self, versions: range) -> None:
        """Makes these commits durable."""

    def mend_log(self) -> None:
        """Clears away what a power cut has left of a commit that was not yet durable."""

    def explained(self, error: Exception) -> UbikError:
        hint = f"Fix the table and run again. {RESULTS_KEPT}"
        return UbikError("SINK_ERROR", f"The Delta table {self.uri} cannot be used: {_one_line(error)}", hint)


class Folder(Place):
    def _at(self, path: str) -> str:
        return os.path.join(self.uri, path)

    @contextlib.contextmanager
    def claimed(self, *, to_write: bool) -> Iterator[None]:
        if to_write:
            disk.make_folder(self.uri)
        with disk.exclusive(self.uri, os.O_RDONLY) if os.path.exists(self.uri) else contextlib.nullcontext():
            yield

    def names(self) -> list[str]:
        return os.listdir(self.uri) if os.path.exists(self.uri) else []

    def stamp(self, path: str) -> object:
        try:
            status = os.stat(self._at(path))
        except FileNotFoundError:
            return None
        return status.st_size, status.st_mtime_ns

    def read(self, path: str) -> bytes:
        with open(self._at(path), "rb") as file:
            return file.read()

    def write(self, path: str, data: bytes) -> None:
        disk.make_folder(folder := os.path.dirname(path := self._at(path)))
        with open(path, "wb") as file:
            file.write(data)
        disk.sync(path)
        disk.sync(folder)

    def write_new(self, path: str, data: bytes) -> None:
        self.write(draft := f"{LOG}/.{uuid.uuid4()}.tmp", data)
        try:
            os.link(self._at(draft), self._at(path))
        finally:
            self.remove(draft)

    def remove(self, path: str) -> None:
        disk.remove(self._at(path))

    def sync_log(self, versions: range) -> None:
        """deltalake syncs nothing."""
        written = [f"{LOG}/{version:020}.{kind}" for version in versions for kind in ("json", "checkpoint.parquet")]
        for path in (*written, f"{LOG}/_last_checkpoint", LOG, ""):
            with contextlib.suppress(FileNotFoundError):
                disk.sync(self._at(path))

    def mend_log(self) -> None:
        """A file of the log gets its name once it is whole, so only a power cut leaves one empty."""
        names = os.listdir(self._at(LOG)) if os.path.isdir(self._at(LOG)) else []
        newest = max((name[:20] for name in names if re.fullmatch(r"\d{20}\.json", name)), default=None)
        if newest is None:
            return
        paths = [
            self._at(f"{LOG}/{name}") for name in ("_last_checkpoint", f"{newest}.checkpoint.parquet", f"{newest}.json")
        ]
        torn = [i for i, path in enumerate(paths) if os.path.exists(path) and not os.path.getsize(path)]
        if torn:
            disk.remove(*paths[: torn[-1] + 1])  # each refers to the next


class Bucket(Place):
    """It needs no lock: a commit is a put that fails if its version exists.

    Data files go through deltalake's client, as the log must, so that both find the same credentials.
    """

    def __init__(self, uri: str) -> None:
        # The job tries again by itself, and goes on with its work in between.
        settings = {"conditional_put": "etag", "max_retries": "1", "retry_timeout": "2s"}
        settings |= {"connect_timeout": "3s", "timeout": "15s"}
        if endpoint := other_endpoint():
            settings |= {"AWS_ENDPOINT_URL": endpoint, "allow_http": str(endpoint.startswith("http://")).lower()}
        super().__init__(uri, settings)
        self._client = Client("SINK_ERROR")  # deltalake's own has no conditional put that Python can call

    @functools.cached_property
    def _files(self) -> DeltaStorageHandler:
        return DeltaStorageHandler(self.uri, self.settings)

    def names(self) -> list[str]:
        return [entry.base_name for entry in self._files.get_file_info_selector(fs.FileSelector(""))]

    def stamp(self, path: str) -> object:
        (entry,) = self._files.get_file_info([path])
        return (entry.size, entry.mtime_ns) if entry.is_file else None

    def read(self, path: str) -> bytes:
        with self._files.open_input_file(path) as file:
            size = file.size()
            return b"".join(file.read(min(_BLOCK_BYTES, size - start)) for start in range(0, size, _BLOCK_BYTES))

    def write(self, path: str, data: bytes) -> None:
        # deltalake's stream takes bytes, and Arrow hands it those only from a buffer of its own.
        with pa.BufferedOutputStream(self._files.open_output_stream(path), len(data) + 1) as file:
            file.write(data)

    def write_new(self, path: str, data: bytes) -> None:
        self._client.put_new(f"{self.uri.removeprefix('s3://')}/{path}", data)

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._files.delete_file(path)

    def explained(self, error: Exception) -> UbikError:
        """The server's own words are left out, as they may repeat a request's session token."""
        text = _one_line(error)
        code = match[1] if (match := re.search(r"<Code>(\w+)</Code>", text)) else ""
        status = match[1] if (match := re.search(r"status code: (\d{3})", text)) else ""
        answer = f"{status} {code}".strip()
        if code == "NoSuchBucket":
            message = f"The bucket of {self.uri} does not exist."
            return UbikError("SINK_ERROR", message, "Create it, or check its name and AWS_ENDPOINT_URL.")
        if status in ("401", "403") or re.search("necessary privileges|valid authentication", text):
            hint = "Check AWS's keys. They need s3:ListBucket, s3:GetObject, s3:PutObject and s3:DeleteObject there."
            return UbikError("SINK_ERROR", f"S3 denies access to {self.uri} ({answer or 403}).", hint)
        is_busy = status in ("408", "429", "500", "502", "503", "504") or code in ("RequestTimeout", "NoSuchUpload")
        if is_busy or (not status and re.search("HTTP error|error sending request|timed out|body error", text)):
            message = f"S3 is not available for {self.uri} ({answer or 'no answer'})."
            return Unavailable("SINK_ERROR", message, f"Check the server. {RESULTS_KEPT}")
        if status:
            hint = "Check AWS_REGION and AWS_ENDPOINT_URL. The server has to support conditional puts."
            return UbikError("SINK_ERROR", f"S3 refuses a request for {self.uri} ({answer}).", hint)
        return super().explained(error)
