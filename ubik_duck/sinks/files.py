"""Text files and Parquet folders."""

from __future__ import annotations

import os
import zlib

from .. import disk
from ..errors import UbikError
from ..quoting import unique
from .base import Delivery, Resume, Sink, occupied, vanished

_TAIL = 4096


class TextFile(Sink):
    """Only ever appended to. What a crash left of a delivery is compared with it, and then completed."""

    def __init__(self, path: str, kind: str) -> None:
        self._path, self._kind = path, kind

    def check(self, job: str, resume: Resume, *, pending: bool) -> None:
        if os.path.exists(self._path) and not os.path.isfile(self._path):
            raise UbikError("SINK_ERROR", f"{self._path} is not a regular file.", "Give the path of a new file.")
        size, written = os.path.getsize(self._path) if os.path.exists(self._path) else 0, resume.get("size", 0)
        if size < written:
            raise vanished(self._path)
        if size > written and not pending:
            raise occupied(self._path)
        if written:
            with open(self._path, "rb") as file:
                if _tail_checksum(file.fileno(), written) != resume["checksum"]:
                    raise occupied(self._path)

    def write(self, delivery: Delivery, resume: Resume) -> Resume:
        results, start = delivery.results, resume.get("size", 0)
        data = results.ndjson() if self._kind == "ndjson" else results.csv_header() * (not start) + results.csv()
        self.check(delivery.job, resume, pending=True)
        disk.make_folder(os.path.dirname(self._path))
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            # After a power cut, the end of a file can read as zeros.
            found = os.pread(descriptor, len(data) + 1, start).rstrip(b"\0")
            if not data.startswith(found) and not found.startswith(data):
                raise occupied(self._path)
            done = len(found)
            while done < len(data):
                done += os.pwrite(descriptor, memoryview(data)[done:], start + done)
            os.fsync(descriptor)
            if not start:
                disk.sync(os.path.dirname(self._path))
            return {"size": start + len(data), "checksum": _tail_checksum(descriptor, start + len(data))}
        finally:
            os.close(descriptor)


def _tail_checksum(descriptor: int, size: int) -> int:
    return zlib.crc32(os.pread(descriptor, min(size, _TAIL), max(0, size - _TAIL)))


class ParquetFolder(Sink):
    """A file for each delivery, named for its first result. It gets that name only once it is whole."""

    def __init__(self, path: str) -> None:
        self._path = path

    def check(self, job: str, resume: Resume, *, pending: bool) -> None:
        names = os.listdir(self._path) if os.path.exists(self._path) else []
        if any(not name.startswith((".", "_")) and not name.endswith(f"-{job[:12]}.parquet") for name in names):
            raise occupied(self._path)

    def write(self, delivery: Delivery, resume: Resume) -> Resume:
        from pyarrow import parquet

        disk.make_folder(self._path)
        path = os.path.join(self._path, f"part-{delivery.first:015}-{delivery.job[:12]}.parquet")
        if len(delivery.results.table) and not os.path.exists(path):
            draft = os.path.join(self._path, ".unfinished")
            table = delivery.results.arrow().rename_columns(unique(delivery.results.names))
            parquet.write_table(table, draft, compression="zstd")
            disk.publish(draft, path)
        else:
            disk.sync(self._path)
        return {}
