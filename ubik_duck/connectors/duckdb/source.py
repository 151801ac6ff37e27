"""duckdb://FILE/TABLE as a source. It gives appended rows alone. After any other change it gives all, and the job compares."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

import duckdb
import pyarrow as pa

from ... import disk
from ...duck import datatypes, nesting
from ...duck.engine import Connection, run, value
from ...duck.quoting import commas, fold, ident, literal
from ...duck.typed_table import as_reader, collated_columns, collation_refusal, relation_types
from ...errors import UbikError, describe, unsupported
from ...formats.changes import INSERT
from ...options import Options
from ..polling import Chunks, PolledTable, fingerprint
from ..source import Position, ReadContext
from .reading import opened
from .sink import target

_SETTLED_SECONDS = 2.0  # a file's time is coarse, and a commit is in the log before a reader sees it
_RESTING = 9  # so that the file is open for at most a tenth of the time


class ComparedTable(PolledTable):
    """A table or view in DuckDB, whose changes are found by a digest of its rows.

    Its position has that digest, the `end` of its row ids, the `types` that were read, and the `stamp` that it had before it was read.
    """

    def __init__(self, name: str, options: Options) -> None:
        super().__init__(name, "duckdb", options)
        self._seen: str | None = None

    def _opened(self) -> contextlib.AbstractContextManager[tuple[Connection, str]]:
        """Return a context with a connection that sees one version of the table, and its name there."""
        raise NotImplementedError

    def _stamp(self) -> str | None:
        """Return a text that changes whenever the table does, or None if only its rows can tell."""
        return None

    def types(self) -> dict[str, str]:
        with self._opened() as (con, table):
            return relation_types(con.sql(f"FROM {table}"))

    def read(self, position: Position, context: ReadContext) -> Chunks:
        self._seen = None  # what an earlier reading saw may not have been committed
        return super().read(position, context)

    def catch_up(self, position: Position) -> Chunks:
        stamp = (own := self._stamp()) and fingerprint([own, sorted(self._context.columns or ())])
        if stamp and stamp in (self._seen, position.get("stamp")):
            self.interval = PolledTable.interval
            return
        with tempfile.TemporaryFile() as copy:
            reached, types, is_appended = yield from self._retrying(lambda: self._look(position, stamp, copy))
            self._seen = stamp
            if copy.tell():
                copy.seek(0)
                yield from [self._truncate(types)] if position and not is_appended else ()
                for batch in pa.ipc.open_stream(copy):
                    columns = dict(zip(self._wanted(types), batch.columns, strict=False))
                    yield self._chunk(INSERT, len(batch), columns, types)
        if reached != position:
            yield self._end(reached)

    def _look(self, position: Position, stamp: str | None, copy: IO[bytes]) -> tuple[Position, dict[str, str], bool]:
        """Copy the rows that the job needs. Return the new position, the table's types, and whether they only add to it."""
        began = time.monotonic()
        with self._opened() as (con, table):
            self._require_columns(types := relation_types(con.sql(f"FROM {table}")))
            self._require_same_types(position.get("types", {}), self._wanted(types))
            selection = f"SELECT {commas(map(ident, self._wanted(types))) or 'true'}"
            self._require_portable(rows := con.sql(f"{selection} FROM {table}"))
            row_id = "rowid" if _has_row_ids(con, table, types) else "NULL::BIGINT"
            is_old = f"{row_id} < {position.get('end') or 0}"
            digest, of_old, end = "", "", None
            if self.changes:
                *sums, end = _checksums(con, table, self._wanted(types), row_id, is_old)
                digest, of_old = (fingerprint([each, rows.columns, types]) for each in sums)
            is_appended = end is not None and of_old == position.get("digest")
            if digest != position.get("digest"):
                wanted = con.sql(f"{selection} FROM {table} WHERE NOT {is_old}") if is_appended else rows
                reader, _ = as_reader(wanted, self._chunk_rows)
                with pa.ipc.new_stream(copy, reader.schema) as writer:
                    for batch in reader:
                        writer.write_batch(batch)
        self.interval = max(PolledTable.interval, _RESTING * (time.monotonic() - began))
        stamp = stamp if row_id == "rowid" else None  # a view may read other files, so every run looks at it
        return {"digest": digest, "stamp": stamp, "end": end, "types": self._wanted(types)}, types, is_appended

    def _require_same_types(self, before: Mapping[str, str], now: Mapping[str, str]) -> None:
        """Refuse a column whose values would compare or compute otherwise than those in the state."""
        for name in (name for name in before if now.get(name, before[name]) != before[name]):
            if not {datatypes.parse(each[name]).id for each in (before, now)} <= datatypes.INTEGERS:
                message = f"The column {name} of {self.name} was {before[name]}, and is now {now[name]}."
                raise UbikError("SOURCE_CHANGED", message, "Change it back, or start the job over with `ubik reset`.")

    def _require_portable(self, rows: duckdb.DuckDBPyRelation) -> None:
        """Refuse the columns that would not mean the same once they have passed through Arrow."""
        if collated := collated_columns(rows):
            raise collation_refusal(collated, self.name)
        for name, kind in zip(rows.columns, rows.types, strict=True):
            if nesting.holds(kind, ["variant"]):
                message = f"The column {name} of {self.name} is {kind}, which a stream cannot keep."
                raise unsupported(message, "Read a view that casts it to JSON.")


class DuckSource(ComparedTable):
    """A table or view in a file."""

    def __init__(self, name: str, path: str, table: str, options: Options) -> None:
        super().__init__(name, options)
        self._path, self._table = os.path.realpath(path), table

    def _stamp(self) -> str:
        """Return a text that changes with the file and its log, and once more when they have been quiet for a while."""
        found = []
        for file in (self._path, disk.log_of(self._path)):
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(file)
                is_settled = abs(time.time() - status.st_mtime) > _SETTLED_SECONDS
                found.append((status.st_ino, status.st_size, status.st_mtime_ns, is_settled))
        return str(found)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[Connection, str]]:
        limit, threads = self._options.memory_limit, self._options.threads
        with (
            tempfile.TemporaryDirectory(prefix="ubik-") as spill,
            opened(self._path, memory_limit=limit, threads=threads, temp_directory=spill) as con,
        ):
            try:
                table = ".".join(map(ident, self._place(con)))
                con.sql(f"FROM {table}")
            except (duckdb.CatalogException, duckdb.BinderException) as error:
                raise UbikError("SOURCE_ERROR", f"{self.name} cannot be read: {describe(error)}") from None
            yield con, table

    def _place(self, con: Connection) -> tuple[str, ...]:
        """Return the database, schema and name of TABLE, which may be SCHEMA.TABLE."""
        own = "FROM information_schema.tables WHERE table_catalog = current_database()"
        spelled = "if(table_schema = 'main', table_name, table_schema || '.' || table_name)"
        is_named = f"lower({literal(self._table)}) IN (lower({spelled}), lower(table_schema || '.' || table_name))"
        if found := run(con, f"SELECT table_catalog, table_schema, table_name {own} AND {is_named}"):
            return found[0]
        names = commas(name for (name,) in run(con, f"SELECT {spelled} {own} ORDER BY 1 LIMIT 20"))
        raise UbikError("SOURCE_ERROR", f"{self._path} has no table {self._table}.", f"It has: {names or 'none'}.")


def _has_row_ids(con: Connection, table: str, columns: Iterable[str]) -> bool:
    bound = value(con, f"SELECT json_serialize_plan({literal(f'SELECT rowid FROM {table}')})")
    return not json.loads(bound)["error"] and "rowid" not in map(fold, columns)


def _checksums(con: Connection, table: str, columns: Iterable[str], row_id: str, is_old: str) -> tuple[Any, ...]:
    """Return checksums of all rows and of the old ones, in any order, and the end of the row ids.

    hash() would not do, as it takes some different values for one.
    """
    cells = commas(f"{ident(name)}::VARCHAR" for name in columns)
    rows = f"SELECT md5_number_lower([{cells}]::VARCHAR) AS md5, {row_id} AS id, {is_old} AS is_old FROM {table}"
    sums = (f"concat(count(*) FILTER ({each}), ' ', sum(md5) FILTER ({each}))" for each in ("true", "is_old"))
    return run(con, f"SELECT {commas(sums)}, max(id) + 1 FROM ({rows})")[0]


def open_table(rest: str, options: Options, shared: dict[str, Any]) -> DuckSource:
    if not (place := target(rest)):
        raise UbikError("USAGE", f"duckdb://{rest} names no table.", "Write duckdb://FILE/TABLE.")
    if options.checkpoint and os.path.realpath(options.checkpoint) == os.path.realpath(place.path):
        message = f"{place.path} is the job's source, and so cannot be its checkpoint."
        raise UbikError("USAGE", message, "Give the checkpoint a file of its own. The sink may be in either.")
    return DuckSource(place.name, place.path, place.table, options)
