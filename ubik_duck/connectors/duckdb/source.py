"""duckdb://FILE/TABLE as a source. Whenever its rows differ it gives them all, and the job keeps what has changed."""

from __future__ import annotations

import contextlib
import os
import tempfile
import time
from collections.abc import Iterator
from typing import IO, Any

import duckdb
import pyarrow as pa

from ... import disk
from ...duck import nesting
from ...duck.engine import Connection, run, value
from ...duck.quoting import commas, ident, literal
from ...duck.typed_table import as_reader, collated_columns, collation_refusal
from ...errors import UbikError, describe, unsupported
from ...formats.changes import INSERT
from ...options import Options
from ..polling import Chunks, PolledTable, fingerprint
from ..source import Position, ReadContext
from .reading import opened
from .sink import target

_SETTLED_SECONDS = 2.0  # a file's time is coarse, and a commit is in the log before a reader sees it
_RESTING = 9  # so that the file is open for at most a tenth of the time


def _stamp(path: str) -> str:
    """Return a text that changes with the file and its log, and once more when they have been quiet for a while."""
    found = []
    for file in (path, disk.log_of(path)):
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(file)
            is_settled = abs(time.time() - status.st_mtime) > _SETTLED_SECONDS
            found.append((status.st_ino, status.st_size, status.st_mtime_ns, is_settled))
    return str(found)


class DuckSource(PolledTable):
    """A table or view. Its position has a digest of the rows, and the stamp that the file had before they were read."""

    def __init__(self, name: str, path: str, table: str, options: Options) -> None:
        super().__init__(name, "duckdb", options)
        self._path, self._table = os.path.realpath(path), table
        self._seen = ""

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[Connection, duckdb.DuckDBPyRelation]]:
        limit, threads = self._options.memory_limit, self._options.threads
        with (
            tempfile.TemporaryDirectory(prefix="ubik-") as spill,
            opened(self._path, memory_limit=limit, threads=threads, temp_directory=spill) as con,
        ):
            try:
                database = ident(value(con, "SELECT current_database()"))
                rows = con.sql(f"FROM {database}.{'.'.join(map(ident, self._place(con)[:2]))}")
            except (duckdb.CatalogException, duckdb.BinderException) as error:
                raise UbikError("SOURCE_ERROR", f"{self.name} cannot be read: {describe(error)}") from None
            yield con, rows

    def _place(self, con: Connection) -> tuple[str, ...]:
        """Return the schema, name and kind of TABLE, which may be SCHEMA.TABLE."""
        own = "FROM information_schema.tables WHERE table_catalog = current_database()"
        spelled = "if(table_schema = 'main', table_name, table_schema || '.' || table_name)"
        is_named = f"lower({literal(self._table)}) IN (lower({spelled}), lower(table_schema || '.' || table_name))"
        if found := run(con, f"SELECT table_schema, table_name, table_type {own} AND {is_named}"):
            return found[0]
        names = commas(name for (name,) in run(con, f"SELECT {spelled} {own} ORDER BY 1 LIMIT 20"))
        raise UbikError("SOURCE_ERROR", f"{self._path} has no table {self._table}.", f"It has: {names or 'none'}.")

    def types(self) -> dict[str, str]:
        with self._opened() as (_, rows):
            return _types(rows)

    def read(self, position: Position, context: ReadContext) -> Chunks:
        self._seen = ""  # what an earlier reading saw may not have been committed
        return super().read(position, context)

    def catch_up(self, position: Position) -> Chunks:
        stamp = fingerprint([_stamp(self._path), sorted(self._context.columns or ())])
        if stamp in (self._seen, position.get("stamp")):
            self.interval = PolledTable.interval
            return
        with tempfile.TemporaryFile() as copy:
            reached, types = yield from self._retrying(lambda: self._look(position, stamp, copy))
            self._seen = stamp
            if copy.tell():
                copy.seek(0)
                yield from [self._truncate(types)] if position else ()
                for batch in pa.ipc.open_stream(copy):
                    columns = dict(zip(self._wanted(types), batch.columns, strict=False))
                    yield self._chunk(INSERT, len(batch), columns, types)
        if reached != position:
            yield self._end(reached)

    def _look(self, position: Position, stamp: str, copy: IO[bytes]) -> tuple[Position, dict[str, str]]:
        """Copy the rows unless they are those of the position. Return the new position and the table's types."""
        began = time.monotonic()
        with self._opened() as (con, table):
            self._require_columns(types := _types(table))
            rows = table.project(commas(map(ident, self._wanted(types))) or "true")
            self._require_portable(rows)
            digest = fingerprint([_digest(rows), rows.columns, types]) if self.changes else ""
            if digest != position.get("digest"):
                reader, _ = as_reader(rows, self._chunk_rows)
                with pa.ipc.new_stream(copy, reader.schema) as writer:
                    for batch in reader:
                        writer.write_batch(batch)
            is_view = self._place(con)[2] == "VIEW"  # it may read other files, so every run looks at it
        self.interval = max(PolledTable.interval, _RESTING * (time.monotonic() - began))
        return {"digest": digest, "stamp": None if is_view else stamp}, types

    def _require_portable(self, rows: duckdb.DuckDBPyRelation) -> None:
        """Refuse the columns that would not mean the same once they have passed through Arrow."""
        if collated := collated_columns(rows):
            raise collation_refusal(collated, self.name)
        for name, kind in zip(rows.columns, rows.types, strict=True):
            if nesting.holds(kind, ["variant"]):
                message = f"The column {name} of {self.name} is {kind}, which a stream cannot keep."
                raise unsupported(message, "Read a view that casts it to JSON.")


def _types(rows: duckdb.DuckDBPyRelation) -> dict[str, str]:
    return dict(zip(rows.columns, map(str, rows.types), strict=True))


def _digest(rows: duckdb.DuckDBPyRelation) -> str:
    """Return a checksum of the rows, in any order. hash() would not do, as it takes some different values for one."""
    cells = commas(f"{ident(name)}::VARCHAR" for name in rows.columns)
    ((count, total),) = rows.aggregate(f"count(*), sum(md5_number_lower([{cells}]::VARCHAR))").fetchall()
    return f"{count} {total}"


def open_table(rest: str, options: Options, shared: dict[str, Any]) -> DuckSource:
    if not (place := target(rest)):
        raise UbikError("USAGE", f"duckdb://{rest} names no table.", "Write duckdb://FILE/TABLE.")
    if options.checkpoint and os.path.realpath(options.checkpoint) == os.path.realpath(place.path):
        message = f"{place.path} is the job's source, and so cannot be its checkpoint."
        raise UbikError("USAGE", message, "Give the checkpoint a file of its own. The sink may be in either.")
    return DuckSource(place.name, place.path, place.table, options)
