"""A folder with a Parquet file for each delivery and partition, named for the delivery's first result."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from ...duck import datatypes
from ...duck.datatypes import Type
from ...duck.engine import integers
from ...duck.quoting import commas, fold, unique
from ...duck.results import Results
from ...errors import UbikError, unsupported
from ...options import Options
from ..address import folder_location
from ..sink import PROVISIONAL_FILE, Delivery, Holding, OwnFile, Receipt, Refused, Sink, Target
from ..storage import Storage, open_storage
from . import limits, partitions
from .partitions import partition_columns

_STORED_AS = dict.fromkeys(("interval", "uhugeint", "bignum", "bit", "time with time zone"), "VARCHAR")
_STORED_AS["timestamp_s"] = "TIMESTAMP_MS"  # Parquet has no seconds, and Arrow's own cast fails on infinity
_UNSTORABLE = frozenset({"union", "variant"})


def _can_store(kind: Type) -> bool:
    if kind.id not in datatypes.NESTED:
        return kind.id not in _UNSTORABLE
    members = datatypes.fields(kind)
    return bool(members) and all(_can_store(member) for _, member in members)


def _stored_type(kind: Type) -> str:
    """Return a type that Parquet does not change, and whose values cast back to the same."""
    stored = datatypes.map_leaves(kind, lambda leaf: _STORED_AS.get(leaf.id, str(leaf)))
    return str(kind) if stored == datatypes.map_leaves(kind, str) else stored


def _file_name(delivery: Delivery) -> str:
    return f"part-{delivery.first:015}-{delivery.job[:12]}{PROVISIONAL_FILE if delivery.is_provisional else '.parquet'}"


def _own_file(job: str, file: str) -> re.Match[str] | None:
    """Match the path of one of a job's files. The first group is its delivery's first result."""
    return re.fullmatch(rf"(?:[^/]+=[^/]*/)*part-(\d+)-{job[:12]}(\.provisional)?\.parquet", file)


def _measured(deliveries: Iterable[dict[str, int]]) -> dict[str, int]:
    sizes = [size for files in deliveries for size in files.values()]
    return {"files": len(sizes), "bytes": sum(sizes)}


class ParquetFiles(Sink):
    """A folder of Parquet files as a sink.

    Its receipt is how many there are, and their size. A torn delivery is mended by adding the files that it lacks.
    """

    def __init__(self, storage: Storage, partition_by: Sequence[str]) -> None:
        self.name, self._storage, self._partition_by = storage.url, storage, partition_by
        self._before = {"files": 0, "bytes": 0}  # of the files before the delivery in hand
        self._sizes: dict[str, int] = {}  # of those of its own files that are there
        self._void: list[str] = []  # the files that it cuts
        self._left_as: tuple[str, object] | None = None  # the newest file and the signature, after a whole delivery

    def claimed(self, *, to_write: bool) -> contextlib.AbstractContextManager[object]:
        return self._storage.locked(to_write=True) if to_write else contextlib.nullcontext()

    def holding(self, delivery: Delivery) -> Holding:
        left_as, self._left_as, self._sizes, self._void = self._left_as, None, {}, []
        if not delivery.cut and left_as and left_as[1] == self._signature(left_as[0]):
            return Holding.ALL_BEFORE  # a long run would spend its time listing the folder
        found = self._list(delivery.job)
        if found is None:
            return Holding.FOREIGN
        start, receipt = delivery.cut or (delivery.first, delivery.receipt)
        self._before = _measured(sizes for first, sizes in found.items() if first < start)
        is_intact = all(receipt.get(name) in (None, count) for name, count in self._before.items())
        if not is_intact or (start and receipt.get("files") is None and 0 not in found):
            return Holding.LESS
        if delivery.cut:
            return self._holding_for_cut(delivery, start, found)
        if any(first > delivery.first for first in found):
            return Holding.MORE
        self._sizes = found.get(delivery.first, {})
        if not self._sizes:
            return Holding.ALL_BEFORE
        due = self._files(delivery)
        if any(file not in due or self._count_rows(file) != len(due[file]) for file in self._sizes):
            return Holding.MORE
        return Holding.THIS_TOO if len(self._sizes) == len(due) else Holding.ALL_BEFORE

    def _holding_for_cut(self, delivery: Delivery, start: int, found: dict[int, dict[str, int]]) -> Holding:
        """Note the files that are to go. A crash may have come after only some had."""
        self._void = [file for first, sizes in found.items() if first >= start for file in sizes]
        held = _measured(found.values())
        files, size = (delivery.receipt.get(name) or count for name, count in held.items())  # if they were counted
        is_own = held["files"] < files or (held["files"], held["bytes"]) == (files, size)
        return Holding.ALL_BEFORE if is_own and all(first < delivery.first for first in found) else Holding.MORE

    def _signature(self, newest: str) -> object:
        """Return a sign of change that costs the same however many files there are. `newest` was written last."""
        return self._storage.stamp(""), self._storage.stamp(newest)

    def _count_rows(self, file: str) -> int:
        with self._storage.open(file) as opened:
            return int(parquet.read_metadata(opened).num_rows)

    def _list(self, job: str) -> dict[int, dict[str, int]] | None:
        """Return the sizes of the job's files, by their deliveries' first results, or None if the folder has other data."""
        found: dict[int, dict[str, int]] = {}
        for file, size in self._storage.files():
            if not (own := _own_file(job, file)):
                return None
            self._require_layout(partitions.columns_of(file))
            found.setdefault(int(own[1]), {})[file] = size
        return found

    def _require_layout(self, columns: Sequence[str]) -> None:
        if list(map(fold, columns)) != list(map(fold, self._partition_by)):
            was, now = (repr(commas(names)) if names else "not set" for names in (columns, self._partition_by))
            message = f"partition_by was {was} when {self.name} was written, and is now {now}."
            hint = "Run the job as it was, or give it a new sink with evolve=True (--evolve)."
            raise UbikError("CHECKPOINT_JOB_MISMATCH", message, hint)

    def _files(self, delivery: Delivery) -> dict[str, pa.Array]:
        """Return the places in the delivery of each file's rows."""
        results, name = delivery.results, _file_name(delivery)
        if not len(results.table):
            return {}
        if not (columns := partition_columns(self._partition_by, results.names)):
            return {name: integers(np.arange(len(results.table)))}
        return {folder + name: rows for folder, rows in partitions.split(results, columns)}

    def _require_storable(self, results: Results, files: dict[str, pa.Array]) -> None:
        limits.enforce(limits.long_numbers(results), results)
        causes = {file: partitions.why_too_long(file, self._storage.longest_path) for file in files}
        if refused := {row: cause for file, cause in causes.items() if cause for row in files[file].to_pylist()}:
            raise Refused(refused, "Partition by something short, such as the left() of that text.")

    def remedy(self, holding: Holding, delivery: Delivery) -> str:
        if holding is Holding.LESS:
            return super().remedy(holding, delivery)
        where = " in every partition" if self._partition_by else ""
        return f"delete the files from {_file_name(delivery)} on{where}, and the job goes on from there."

    def write(self, delivery: Delivery) -> None:
        for file in self._void:
            self._storage.remove(file)
        results, files = delivery.results, self._files(delivery)
        if not files:
            return
        if not self._sizes:
            self._require_storable(results, files)
        stored = commas(f"{sql}::{_stored_type(kind)}" for sql, kind in results.columns())
        table = results.query(stored, lossless=False).rename_columns(unique(results.names))
        if columns := partition_columns(self._partition_by, results.names):
            table = table.drop_columns([table.column_names[column] for column in columns]).combine_chunks()
        for file, places in files.items():
            if file not in self._sizes:
                rows = table.take(places) if len(files) > 1 else table
                parquet.write_table(rows, stream := pa.BufferOutputStream(), compression="zstd")
                self._add(file, stream.getvalue().to_pybytes())

    def _add(self, file: str, data: bytes) -> None:
        try:
            self._storage.write(file, data)
        except FileExistsError as path:
            message = f"{path} is there already, as when two partitions differ only in case and the disk ignores that."
            raise UbikError("SINK_ERROR", message, "Start over, and partition by the lower() of that column.") from None
        self._sizes[file] = len(data)

    def receipt(self, delivery: Delivery) -> Receipt:
        self._storage.sync({"", *map(os.path.dirname, [*self._sizes, *self._void])})
        if sizes := self._sizes:
            files, size = self._before["files"] + len(sizes), self._before["bytes"] + sum(sizes.values())
            self._before, newest = {"files": files, "bytes": size}, next(reversed(sizes))
            self._left_as = newest, self._signature(newest)
        return self._before

    def remove(self, delivery: Delivery) -> list[str]:
        with self._storage.locked(to_write=False):
            files = [file for file, _ in self._storage.files() if _own_file(delivery.job, file)]
            self._storage.prune(files)
        return [f"{len(files):,} of the files in {self.name}"] if files else []


class _ParquetTarget(Target):
    kind = "parquet"
    can_cut = makes_files = True

    def check(self, names: Sequence[str], types: Sequence[str], options: Options) -> None:
        for name, kind in zip(names, types, strict=True):
            if not _can_store(datatypes.parse(kind)):
                raise unsupported(f"Parquet cannot hold {name}, which is {kind}.", f"Select to_json({name}) instead.")
        if options.partition_by:
            partitions.check(options.partition_by, names, types)

    def can_retype(self, columns: set[int], keys: Sequence[int]) -> bool:
        return not columns  # readers take the first file's type, and would round the later values

    def open(self, options: Options, own: OwnFile | None) -> Sink:
        return ParquetFiles(open_storage(self.name.removeprefix("parquet://")), options.partition_by or ())


def target(place: str) -> Target | None:
    location, path = folder_location("parquet", place)
    return _ParquetTarget(f"parquet://{location}", path) if place else None
