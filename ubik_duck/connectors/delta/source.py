"""A Delta table as a source. A version deletes the rows of the files that it loses, and inserts those that it gains.

That holds whoever wrote it, so the change data feed is not needed. The job nets the rows that were only copied.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import NamedTuple, TypeVar
from urllib.parse import unquote

import pyarrow as pa
from deltalake.exceptions import DeltaError

from ...duck.typed_table import duckdb_types
from ...errors import UbikError
from ...formats.changes import DELETE, INSERT
from ...options import Options
from ..polling import Chunks, PolledTable, fingerprint
from ..retry import Unavailable
from ..source import Chunk, Position
from ..storage import LocalStorage, Storage
from . import data_files
from .data_files import Entry
from .log import Log

T = TypeVar("T")
_HINT = "Fix the table and run again. Nothing committed is lost."


class _Version(NamedTuple):
    """The table as of one commit."""

    table: str  # its id
    number: int
    schema: pa.Schema
    types: dict[str, str]
    files: dict[str, Entry]  # by path
    obstacle: str | None  # a feature that keeps its files from being read as they are

    @staticmethod
    def of(log: Log) -> _Version:
        obstacle, schema = log.reader_obstacle(), log.schema()
        listed = pa.table({}) if obstacle else log.files()
        entries = listed.select([name for name in ("path", "partition") if name in listed.column_names]).to_pylist()
        types = duckdb_types(pa.Table.from_batches([], schema))
        return _Version(log.table_id, log.version, schema, types, {each["path"]: each for each in entries}, obstacle)

    def lacking_in(self, other: _Version) -> list[Entry]:
        return [entry for path, entry in reversed(self.files.items()) if path not in other.files]


class DeltaSource(PolledTable):
    """A Delta table as a source.

    Its position has the table's id, a version, and a digest of that version's files and of the columns read.
    """

    patience = 30.0

    def __init__(self, name: str, storage: Storage, options: Options) -> None:
        super().__init__(name, "delta", options)
        self._storage, self._head, self._cursor = storage, Log(storage, mends=False), Log(storage, mends=False)
        self.interval = self.interval if isinstance(storage, LocalStorage) else 1.0
        self._reached: tuple[Position, _Version] | None = None

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        """Report as a source's the errors that the log and the storage give as a sink's. A missing file passes."""
        try:
            yield
        except FileNotFoundError:
            raise
        except (DeltaError, OSError, pa.ArrowException, UbikError) as caught:
            error = caught if isinstance(caught, UbikError) else self._head.explained(caught, _HINT)
            raise type(error)(error.code.replace("SINK", "SOURCE"), error.message, error.hint) from None

    def _fetched(self, action: Callable[[], T]) -> Generator[None, None, T]:
        return self._retrying(self._reporting()(action))

    def _refresh(self, position: Position) -> None:
        head = self._head
        head.refresh()
        if position and not (head.exists and head.table_id == position["table"]):
            message = f"The table that the job has read from {self.name} has been removed or replaced."
            raise UbikError("SOURCE_CHANGED", message, "Put it back, or start over: ubik reset CHECKPOINT --sinks.")
        if not head.exists:
            raise UbikError("SOURCE_ERROR", f"There is no Delta table in {self._storage.url}.", "Check the path.")

    def _latest(self) -> _Version:
        if (version := _Version.of(self._head)).obstacle:
            message = f"{self.name} has {version.obstacle}, which this source cannot read."
            raise UbikError("NOT_SUPPORTED", message, "Drop that feature from the table, or read a copy that lacks it.")
        return version

    def types(self) -> dict[str, str]:
        with self._reporting():
            self._refresh({})
            return self._latest().types

    def check(self, position: Position) -> None:
        self._awaited(self._reporting()(lambda: self._refresh(position)))

    def _position(self, version: _Version) -> Position:
        read = sorted(self._context.columns or ()), self._wanted(version.types), sorted(version.files)
        return {"table": version.table, "version": version.number, "digest": fingerprint(read)}

    def _version(self, number: int) -> _Version:
        """Return a version of the table. Raise FileNotFoundError if the log no longer has it."""
        try:
            with self._reporting():
                self._cursor.load(number)
                return _Version.of(self._cursor)
        except Unavailable:
            raise
        except UbikError as error:
            raise FileNotFoundError(error.message) from None

    def catch_up(self, position: Position) -> Chunks:
        yield from self._fetched(lambda: self._refresh(position))
        try:
            if position and (yield from self._step_by_step(position)):
                return
        except FileNotFoundError:
            self._context.warn(
                f"{self.name} no longer has all the versions after {position['version']}, as after a VACUUM. "
                "The job compares its latest version with the rows that it has, so the result is right."
            )
        latest = yield from self._fetched(self._latest)
        self._require_columns(latest.types)
        yield from [self._truncate(latest.types)] if position else ()
        yield from self._rows(INSERT, reversed(latest.files.values()), latest)
        yield from self._reach(latest)

    def _step_by_step(self, position: Position) -> Generator[Chunk | None, None, bool]:
        """Yield each version's changes. Return false where one cannot be told as a change of the one before."""
        if self._head.version < position["version"]:
            return False
        if self._reached and self._reached[0] == position:
            before = self._reached[1]
        else:
            before = yield from self._retrying(lambda: self._version(position["version"]))
            if self._position(before) != position:
                return False
            self._reached = dict(position), before
        for number in range(before.number + 1, self._head.version + 1):
            after = yield from self._retrying(functools.partial(self._version, number))
            if after.obstacle or self._wanted(after.types) != self._wanted(before.types):
                return False
            if (yield from self._fetched(functools.partial(self._cursor.changes_data, number))):
                yield from self._rows(DELETE, before.lacking_in(after), before)
                yield from self._rows(INSERT, after.lacking_in(before), after)
            yield from self._reach(before := after)
        return True

    def _reach(self, version: _Version) -> Chunks:
        self._reached = self._position(version), version
        yield self._end(self._reached[0])

    def _rows(self, change: int, files: Iterable[Entry], version: _Version) -> Chunks:
        schema = pa.schema(map(version.schema.field, self._wanted(version.types)))
        for entry in files:
            data = yield from self._fetched(functools.partial(self._storage.read, unquote(entry["path"])))
            with self._reporting():
                for count, columns in data_files.batches(data, entry, schema, self._chunk_rows):
                    yield self._chunk(change, count, columns, version.types)
