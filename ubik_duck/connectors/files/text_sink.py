"""An NDJSON or CSV file, which is appended to or cut back. A receipt has its size and a checksum of its end."""

from __future__ import annotations

import contextlib
import os
import shlex
import zlib
from collections.abc import Iterator

import numpy as np

from ... import disk
from ...duck.results import FORMULAS
from ...errors import UbikError
from ...options import Options
from ..sink import Delivery, Holding, NotOurs, OwnFile, Receipt, Sink, Target

_CHECKED_BYTES = 4096


class TextFile(Sink):
    def __init__(self, path: str, kind: str, *, escape_formulas: bool | None = None) -> None:
        self.name, self._kind, self._escapes = path, kind, escape_formulas
        self._file: int | None = None  # a descriptor, while it is claimed

    @contextlib.contextmanager
    def claimed(self, *, to_write: bool) -> Iterator[None]:
        exists = os.path.exists(self.name)
        if exists and not os.path.isfile(self.name):
            raise UbikError("SINK_ERROR", f"{self.name} is not a regular file.", "Give the path of a new file.")
        if to_write:
            disk.make_folder(os.path.dirname(self.name))
        mode = os.O_RDWR | os.O_CREAT if to_write else os.O_RDONLY
        with disk.exclusive(self.name, mode) if exists or to_write else contextlib.nullcontext() as self._file:
            yield

    def holding(self, delivery: Delivery) -> Holding:
        size = 0 if self._file is None else os.fstat(self._file).st_size
        start = delivery.receipt.get("size", 0)
        if delivery.cut and self._is_being_cut(delivery.cut.receipt, start, size):
            return Holding.ALL_BEFORE
        if size < start:
            return Holding.LESS
        if not self._begins_as(delivery.receipt) or (delivery.cut and not self._begins_as(delivery.cut.receipt)):
            return Holding.FOREIGN
        if size == start or (not delivery.cut and self._text(delivery) is not None):
            return Holding.ALL_BEFORE
        return Holding.MORE if start else Holding.FOREIGN

    def _begins_as(self, receipt: Receipt) -> bool:
        return not receipt.get("size") or self._checksum(receipt["size"]) == receipt["checksum"]

    def _is_being_cut(self, kept: Receipt, whole: int, size: int) -> bool:
        """Return whether a cut was made before a crash. After a power cut, the file may have zeros there instead."""
        end = kept.get("size", 0)
        has_zeros = end < size == whole and self._read(end, end + 1) == b"\0"
        return (size == end or has_zeros) and self._begins_as(kept)

    def _is_torn(self, text: bytes, start: int, size: int) -> bool:
        """Return whether the file ends in some or all of the text. After a power cut, any page of it can read as zeros."""
        if size - start > len(text):
            return False
        found = np.frombuffer(self._read(start, size), np.uint8)
        return bool(((found == 0) | (found == np.frombuffer(text, np.uint8, len(found)))).all())

    def remedy(self, holding: Holding, delivery: Delivery) -> str:
        if holding is Holding.LESS:
            return super().remedy(holding, delivery)
        command = f"truncate -s {delivery.receipt['size']} {shlex.quote(self.name)}"
        return f"cut the file back, and the job goes on from there: {command}"

    def write(self, delivery: Delivery) -> None:
        assert self._file is not None
        if delivery.cut:
            os.ftruncate(self._file, delivery.cut.receipt.get("size", 0))
            return
        text, start, done = memoryview(self._text(delivery) or b""), delivery.receipt.get("size", 0), 0
        while done < len(text):
            done += os.pwrite(self._file, text[done:], start + done)

    def receipt(self, delivery: Delivery) -> Receipt:
        assert self._file is not None
        os.fsync(self._file)
        if not delivery.receipt.get("size"):
            disk.sync(os.path.dirname(self.name))
        size = os.fstat(self._file).st_size
        return {"size": size, "checksum": self._checksum(size)}

    def remove(self, delivery: Delivery) -> list[str]:
        with self.claimed(to_write=False):
            if self._file is None:
                return []
            if self.holding(delivery) is not Holding.ALL_BEFORE:
                raise NotOurs("it is not as the job left it")
            disk.remove(self.name)
        return [self.name]

    def _text(self, delivery: Delivery) -> bytes | None:
        """Return the bytes to write, or None if the file ends in something else.

        A run with another setting of escape_formulas may have begun the delivery, which is then finished that way.
        """
        assert self._file is not None
        start, size = delivery.receipt.get("size", 0), os.fstat(self._file).st_size
        texts = (self._rendered(delivery, escapes) for escapes in dict.fromkeys((self._escapes, *FORMULAS)))
        return next((text for text in texts if self._is_torn(text, start, size)), None)

    def _rendered(self, delivery: Delivery, escapes: bool | None) -> bytes:
        results = delivery.results
        if self._kind == "ndjson":
            return results.ndjson()
        header = b"" if delivery.receipt.get("size") else results.csv_header(escape_formulas=escapes)
        return header + results.csv(escape_formulas=escapes)

    def _checksum(self, size: int) -> int:
        return zlib.crc32(self._read(max(0, size - _CHECKED_BYTES), size))

    def _read(self, start: int, end: int) -> bytes:
        assert self._file is not None
        return os.pread(self._file, end - start, start)


class _NdjsonTarget(Target):
    kind = "ndjson"
    can_cut = True

    def open(self, options: Options, own: OwnFile | None) -> Sink:
        return TextFile(self.path, self.kind, escape_formulas=options.escape_formulas)


class _CsvTarget(_NdjsonTarget):
    kind = "csv"


def target(place: str) -> Target | None:
    path = disk.absolute(place)
    ending = os.path.splitext(path)[1].lower()
    if not place or ending not in (".ndjson", ".jsonl", ".json", ".csv"):
        return None
    return (_CsvTarget if ending == ".csv" else _NdjsonTarget)(f"file://{path}", path)
