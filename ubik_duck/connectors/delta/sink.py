"""A Delta table that mirrors the result.

Each delivery is one Delta commit, which records three numbers as application transaction versions: how many results
the table has taken, how many rows that left it with, and the ticket of the delivery if it was only staged.
A fourth is there once the user has accepted changes of their own to its rows.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import pyarrow as pa
from deltalake.exceptions import DeltaError
from deltalake.transaction import AddAction, RemoveAction
from pyarrow import compute

from ...duck import datatypes
from ...duck.datatypes import Type
from ...duck.engine import Connection, fetch, open_connection, scratch
from ...duck.quoting import commas, fold, unique
from ...duck.results import Results
from ...errors import UbikError
from ...options import Options
from ..mirror.columns import unfit_staged_row
from ..mirror.commit import Commit, LedgerEntry, as_arrow_stream
from ..mirror.sink import Edited, MirrorSink, TableState
from ..parquet.partitions import partition_columns
from ..retry import Unavailable
from ..sink import Delivery, Holding, Receipt, Refused, Revision
from ..storage import Storage, is_hidden
from . import data_files
from .columns import stored_type
from .limits import require_storable
from .log import Log, Overtaken, is_edited
from .rewrite import Rewrite

_STAGING_FOLDER = "_ubik_staged"  # readers and VACUUM pass over it
_ANY = -1  # in place of the number of rows, it accepts whatever the table holds


def _app(delivery: Delivery, number: str) -> str:
    return f"ubik-duck.{delivery.job}.{number}"


def _numbers(delivery: Delivery, *, results: int, rows: int, ticket: int = 0) -> dict[str, int]:
    return {_app(delivery, "results"): results, _app(delivery, "rows"): rows, _app(delivery, "ticket"): ticket}


def _schema(columns: dict[str, Type]) -> pa.Schema:
    nulls = commas(datatypes.null(stored_type(kind)) for kind in columns.values())
    return fetch(scratch(lossless=False), f"SELECT {nulls} LIMIT 0").rename_columns(list(columns)).schema


def _types(schema: pa.Schema) -> dict[str, Type]:
    return dict(zip(schema.names, scratch().from_arrow(pa.Table.from_batches([], schema)).types, strict=True))


class Staging:
    """A job's staged deliveries.

    Each has a random ticket, so that a run that loses the race to commit overwrites nothing.
    """

    def __init__(self, storage: Storage, job: str) -> None:
        self._storage, self._job = storage, job

    def _path(self, ticket: int) -> str:
        return f"{_STAGING_FOLDER}/{self._job}-{ticket}.arrow"

    def put(self, delivery: Delivery) -> int:
        """Stage a delivery and return its ticket, which is never 0."""
        rows = delivery.results.table.append_column("step", delivery.steps).append_column("is_delete", delivery.deletes)
        rows = rows.replace_schema_metadata(
            {"first": str(delivery.first), "types": json.dumps(list(delivery.results.types))}
        )
        ticket = 1 + secrets.randbits(52)
        self._storage.write(self._path(ticket), as_arrow_stream(rows, "lz4"))
        self._storage.sync([_STAGING_FOLDER])
        return ticket

    def has(self, ticket: int) -> bool:
        return self._storage.stamp(self._path(ticket)) is not None

    def get(self, ticket: int, last: Delivery) -> Delivery:
        """Return a staged delivery. `last` is the delivery that ends the commit."""
        rows = pa.ipc.open_stream(self._storage.read(self._path(ticket))).read_all()
        notes, width = rows.schema.metadata, rows.num_columns - 2
        results = Results(rows.select(range(width)), last.results.names, json.loads(notes[b"types"]))
        return replace(last, first=int(notes[b"first"]), results=results, steps=rows[width], deletes=rows[width + 1])

    def remove(self, ticket: int) -> None:
        self._storage.remove(self._path(ticket))

    def remove_all(self) -> None:
        names = self._storage.names(_STAGING_FOLDER)
        self._storage.prune(f"{_STAGING_FOLDER}/{name}" for name in names if name.startswith(self._job))


class DeltaSink(MirrorSink):
    """A Delta table as a sink. Its receipt has the table's version, and the tickets of the deliveries that are staged."""

    patience = 30.0

    def __init__(self, storage: Storage, options: Options) -> None:
        self.name = f"The Delta table {storage.url}"
        self._storage, self._options, self._log = storage, options, Log(storage)
        self._written: int | None = None  # the version of our last commit, whose rows need no counting

    @contextlib.contextmanager
    def claimed(self, *, to_write: bool) -> Iterator[None]:
        is_read = False
        try:
            with self._storage.locked(to_write=to_write):
                self._log.refresh()
                is_read = True
                yield
        except Unavailable:
            self._written = None
            raise
        except (DeltaError, OSError, pa.ArrowException) as error:
            self._written = None
            raise (self._explained(error) if is_read else self._log.explained(error)) from None

    def _explained(self, error: Exception) -> UbikError:
        """Return `Unavailable` if another writer, such as OPTIMIZE, has taken the next version or a file."""
        explained = self._log.explained(error)
        if isinstance(explained, Unavailable):
            return explained
        with contextlib.suppress(DeltaError, OSError, UbikError):
            if isinstance(error, Overtaken) or self._log.is_behind():
                return Unavailable("SINK_ERROR", f"{self.name} is busy with another writer.", "Run again.")
        return explained

    def inspect(self, delivery: Delivery) -> TableState:
        log = self._log
        if not log.exists:  # then any file that readers would take is someone else's
            return TableState(
                0 if delivery.first else sum(not is_hidden(name) for name in self._storage.names()), exists=False
            )
        entry = self._entry(delivery)
        if entry and entry.rows is not None and log.version == self._written:
            return TableState(entry.rows, entry)
        log.require_plain()
        state = TableState(self._count(), entry)
        if entry and state.is_as_recorded and self._is_edited(delivery):
            raise Edited("it has rows that this job did not leave there, as after a RESTORE or an UPDATE")
        if state.is_as_recorded or not state.rows:
            self._require_same_partitions()
        return state

    def _entry(self, delivery: Delivery) -> LedgerEntry | None:
        results, rows, accepted = (self._log.number(_app(delivery, name)) for name in ("results", "rows", "accepted"))
        if results is None or rows is None:
            return None
        return LedgerEntry(results, None if rows == _ANY else rows, is_edited=bool(accepted))

    def holding(self, delivery: Delivery) -> Holding:
        holding, staging = super().holding(delivery), Staging(self._storage, delivery.job)
        is_lost = holding is Holding.ALL_BEFORE and not all(map(staging.has, delivery.receipt.get("staged", ())))
        return Holding.LESS if is_lost else holding

    def _is_edited(self, delivery: Delivery) -> bool:
        columns = list(self._columns(delivery).items())[: len(delivery.results.names)]
        held = _types(self._log.schema())
        compared = {name: held.get(name, stored_type(kind)) for name, kind in columns}
        return is_edited(self._log, self._storage, _app(delivery, "rows"), compared)

    def _count(self) -> int:
        files = self._log.files()
        if not len(files):
            return 0
        uncounted = files.filter(files["num_records"].is_null())
        entries = (data_files.entry(uncounted, file) for file in range(len(uncounted)))
        rows = sum(len(data_files.read(self._storage, entry, self._log.schema())) for entry in entries)
        return rows + int(compute.sum(files["num_records"], min_count=0).as_py())

    def _require_same_partitions(self) -> None:
        held, wanted = self._log.partition_by(), self._options.partition_by or ()
        if list(map(fold, held)) != list(map(fold, wanted)):
            message = (
                f"{self.name} is partitioned by {commas(held) or 'nothing'}, not by {commas(wanted) or 'nothing'}."
            )
            raise UbikError("SINK_ERROR", message, "Give partition_by as the table has it, or choose another place.")

    def inspect_to_remove(self, delivery: Delivery) -> TableState:
        log = self._log
        if not log.exists:
            return TableState(exists=False)
        entry, rows = self._entry(delivery), self._count()
        if entry and rows and is_edited(log, self._storage, _app(delivery, "rows"), _types(log.schema())):
            entry = replace(entry, is_edited=True)
        return TableState(rows, entry)

    def clear(self, delivery: Delivery, *, drops: bool) -> None:
        log, storage = self._log, self._storage
        Staging(storage, delivery.job).remove_all()
        # The table is emptied first, so that what a failure leaves can still be read.
        if log.exists and (self._count() or self._entry(delivery)):
            log.overwrite([], None, _numbers(delivery, results=0, rows=0))
            log.sync(range(log.version + 1, log.version + 2))
            self._written = None
        if drops:
            storage.prune(file for file, _ in list(storage.files()) if data_files.has_own_name(file))
            log.remove()

    def how_to_accept(self, delivery: Delivery) -> str:
        numbers = commas(f"d.Transaction({_app(delivery, number)!r}, {_ANY})" for number in ("rows", "accepted"))
        return (
            "If you changed its rows on purpose, run this in Python: "
            f"import deltalake as d; t = d.DeltaTable({self._storage.url!r}); "
            "t.create_write_transaction([], 'append', t.schema(), t.metadata().partition_columns, "
            f"commit_properties=d.CommitProperties(app_transactions=[{numbers}]))"
        )

    @contextlib.contextmanager
    def _writing(self, delivery: Delivery) -> Iterator[tuple[dict[str, Type], Sequence[int]]]:
        """Refuse the rows that the table cannot take, create it, and give its columns and partitions for one commit."""
        log, columns = self._log, self._columns(delivery)
        partitions = partition_columns(self._options.partition_by or (), list(columns))
        require_storable(delivery, log.schema() if log.exists else pa.schema([]), partitions)
        if not log.exists:  # before any data file, which after a crash would pass for someone else's
            partition_by = [list(columns)[i] for i in partitions]
            log.create(_schema(columns), partition_by, _numbers(delivery, results=0, rows=0))
        yield columns, partitions
        self._written = log.version + 1
        log.refresh()

    def stage(self, commit: Commit) -> None:
        with self._writing(delivery := commit.delivery):
            ticket = Staging(self._storage, delivery.job).put(delivery)
            self._log.change([], _numbers(delivery, results=delivery.end, rows=self._state.rows, ticket=ticket))

    def _columns(self, delivery: Delivery) -> dict[str, Type]:
        """Return the types of the result's columns, spelled as the table has them, and then of the table's others."""
        held = _types(self._log.schema()) if self._log.exists else {}
        spelling = {fold(name): name for name in held}
        columns = {
            spelling.get(fold(name), name): datatypes.parse(datatypes.storable(datatypes.parse(kind)))
            for name, kind in zip(unique(delivery.results.names), delivery.results.types, strict=True)
        }
        return columns | {name: kind for name, kind in held.items() if name not in columns}

    def _fit_columns(self, delivery: Delivery, columns: dict[str, Type]) -> pa.Schema | None:
        """Add the columns that the table lacks. Return its new schema if a type changes, which outdates every file."""
        held = _types(self._log.schema())
        retyped = [name for name, kind in held.items() if str(stored_type(kind)) != str(stored_type(columns[name]))]
        if retyped and self._log.number(_app(delivery, "results")) is None:
            name = retyped[0]
            message = f"{self.name} has {name} as {held[name]}, and results need {stored_type(columns[name])}."
            raise UbikError("SINK_ERROR", message, "Remove the empty table.")
        if gained := {name: kind for name, kind in columns.items() if name not in held}:
            self._log.add_columns(_schema(gained))
        if not retyped:
            return None
        wider = _schema(columns)
        return pa.schema(
            field.with_type(wider.field(field.name).type) if field.name in retyped else field
            for field in self._log.schema()
        )

    def apply(self, commit: Commit) -> None:
        log, delivery = self._log, commit.delivery
        with self._writing(delivery) as (columns, partitions), self._workspace() as con:
            retyped, rewrite = self._fit_columns(delivery, columns), Rewrite(con, commit, columns, partitions)
            for ticket in delivery.receipt.get("staged", ()):
                rewrite.take(self._staged(ticket, delivery, partitions))
            rewrite.take(delivery)
            is_whole = retyped is not None or rewrite.replaces_all
            needs_files = not rewrite.replaces_all and (is_whole or delivery.revision is not Revision.NONE)
            files, held = log.files() if needs_files else pa.table({}), pa.schema(map(log.schema().field, columns))
            for file in range(len(files)) if is_whole else rewrite.candidates(files):
                rewrite.load(file, data_files.read(self._storage, data_files.entry(files, file), held))
            rewrite.apply(for_feed=log.has_change_feed)
            if is_whole:
                numbers = _numbers(delivery, results=delivery.end, rows=rewrite.count())
                log.overwrite(self._write(rewrite.new_files()), retyped, numbers)
            else:
                self._commit_changes(delivery, rewrite, files)

    def _staged(self, ticket: int, last: Delivery, partitions: Sequence[int]) -> Delivery:
        staged = Staging(self._storage, last.job).get(ticket, last)
        try:
            require_storable(staged, self._log.schema(), partitions)
        except Refused as refused:
            raise unfit_staged_row(self.name, next(iter(refused.causes.values())), refused.hint) from None
        return staged

    def _commit_changes(self, delivery: Delivery, rewrite: Rewrite, files: pa.Table) -> None:
        outdated = rewrite.spare_unchanged()
        rows = self._state.rows - rewrite.rows_of(outdated) + rewrite.count()
        numbers = _numbers(delivery, results=delivery.end, rows=rows)
        actions: list[AddAction | RemoveAction] = [data_files.removal(files, file) for file in outdated]
        actions += self._write(rewrite.new_files())
        if outdated and self._log.has_change_feed:  # otherwise the feed would have every row of those files
            self._log.change_with_feed(actions, self._write(rewrite.change_files(outdated), "_change_data/"), numbers)
        else:
            self._log.change(actions, numbers)

    def _write(self, files: Iterable[pa.Table], within: str = "") -> list[AddAction]:
        return [data_files.write(self._storage, rows, self._log.partition_by(), within) for rows in files]

    def _workspace(self) -> Connection:
        """Return a connection that can spill, as a commit may have any size. DuckDB makes the folder only then."""
        spill, limit = os.path.join(tempfile.gettempdir(), f"ubik-delta-{uuid.uuid4()}"), self._options.memory_limit
        return open_connection(arrow_lossless_conversion=False, temp_directory=spill, memory_limit=limit, threads=1)

    def receipt(self, delivery: Delivery) -> Receipt:
        log, staged = self._log, delivery.receipt.get("staged", [])
        unsynced = min(delivery.receipt.get("version", -1) + 1, log.version)
        log.sync(range(unsynced, log.version + 1))
        if ticket := log.number(_app(delivery, "ticket")):
            return {"version": log.version, "staged": [*staged, ticket]}
        for ticket in staged:
            Staging(self._storage, delivery.job).remove(ticket)
        return {"version": log.version}
