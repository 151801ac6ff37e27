"""A Delta table that mirrors the result.

Each delivery is one Delta commit, which records three numbers as application transaction versions: how many results
the table has taken, how many rows that left it with, and the ticket of the delivery if it was only staged.
A fourth is there once the user has accepted changes of their own to its rows.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
from deltalake.exceptions import DeltaError
from deltalake.transaction import AddAction, RemoveAction
from pyarrow import compute

from ...duck import datatypes
from ...duck.datatypes import Type
from ...duck.engine import Connection, fetch, open_connection, scratch
from ...duck.quoting import commas, fold, unique
from ...errors import UbikError
from ...options import Options
from ..partitioning import partition_columns
from ..sink import RESULTS_KEPT, Delivery, Holding, Receipt, Refused, Revision, Sink, Unavailable
from . import data_files
from .columns import stored_type
from .edits import is_edited
from .limits import require_storable
from .log import Log, Overtaken
from .places import Place
from .rewrite import Rewrite
from .staging import Staging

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


class DeltaSink(Sink):
    """Its receipt has the table's version, and the tickets of the deliveries that are staged."""

    patience = 30.0

    def __init__(self, place: Place, options: Options) -> None:
        self.name = f"The Delta table {place.uri}"
        self._place, self._options, self._log = place, options, Log(place)
        self._rows = 0  # as the proof found them
        self._written: int | None = None  # the version of our last commit, whose rows need no counting

    @contextlib.contextmanager
    def claimed(self, *, to_write: bool) -> Iterator[None]:
        is_read = False
        try:
            with self._place.claimed(to_write=to_write):
                self._log.refresh()
                is_read = True
                yield
        except (DeltaError, OSError, pa.ArrowException) as error:
            self._written = None
            raise (self._explained(error) if is_read else self._place.explained(error)) from None

    def _explained(self, error: Exception) -> UbikError:
        """Another writer, such as OPTIMIZE, may take the next version or a file. Then the proof starts over."""
        explained = self._place.explained(error)
        if isinstance(explained, Unavailable):
            return explained
        with contextlib.suppress(DeltaError, OSError):
            if isinstance(error, Overtaken) or self._log.is_behind():
                return Unavailable("SINK_ERROR", f"{self.name} is busy with another writer.", "Run again.")
        return explained

    def holding(self, delivery: Delivery) -> Holding:
        log = self._log
        if not log.exists:
            has_data = any(not name.startswith((".", "_")) for name in self._place.names())
            return Holding.FOREIGN if has_data and not delivery.first else Holding.of(0, delivery)
        results, rows_left = log.number(_app(delivery, "results")), log.number(_app(delivery, "rows"))
        if log.version == self._written and rows_left is not None:
            self._rows = rows_left
        else:
            log.require_plain()
            self._rows = self._count()
        if results is None or rows_left is None:
            if self._rows:
                return Holding.FOREIGN
            results = 0
        elif rows_left not in (self._rows, _ANY):
            return Holding.LESS if self._rows < rows_left else Holding.MORE
        elif log.version != self._written and self._is_edited(delivery):
            raise self._edited(delivery, "has rows that this job did not leave there, as after a RESTORE or an UPDATE")
        self._require_same_partitions()
        holding, staging = Holding.of(results, delivery), Staging(self._place, delivery.job)
        if holding is Holding.ALL_BEFORE and not all(map(staging.has, delivery.receipt.get("staged", ()))):
            return Holding.LESS
        return holding

    def _is_edited(self, delivery: Delivery) -> bool:
        columns = list(self._columns(delivery).items())[: len(delivery.results.names)]
        held = _types(self._log.schema())
        compared = {name: held.get(name, stored_type(kind)) for name, kind in columns}
        return is_edited(self._log, self._place, _app(delivery, "rows"), compared)

    def _edited(self, delivery: Delivery, clause: str) -> UbikError:
        hint = f"Put its rows back, as with RESTORE, or start over with a new checkpoint and table. {RESULTS_KEPT}"
        return UbikError("SINK_ERROR", f"{self.name} {clause}.", f"{hint} {self._how_to_accept(delivery)}")

    def _count(self) -> int:
        files = self._log.files()
        if not len(files):
            return 0
        uncounted = files.filter(files["num_records"].is_null())
        entries = (data_files.entry(uncounted, file) for file in range(len(uncounted)))
        rows = sum(len(data_files.read(self._place, entry, self._log.schema())) for entry in entries)
        return rows + int(compute.sum(files["num_records"], min_count=0).as_py())

    def _require_same_partitions(self) -> None:
        held, wanted = self._log.partition_by(), self._options.partition_by or ()
        if list(map(fold, held)) != list(map(fold, wanted)):
            message = (
                f"{self.name} is partitioned by {commas(held) or 'nothing'}, not by {commas(wanted) or 'nothing'}."
            )
            raise UbikError("SINK_ERROR", message, "Give partition_by as the table has it, or choose another place.")

    def way_out(self, holding: Holding, delivery: Delivery) -> str:
        start_over = super().way_out(holding, delivery)
        if self._log.number(_app(delivery, "rows")) in (None, self._rows, _ANY):
            return start_over
        return f"{start_over} {self._how_to_accept(delivery)}"

    def _how_to_accept(self, delivery: Delivery) -> str:
        numbers = commas(f"d.Transaction({_app(delivery, number)!r}, {_ANY})" for number in ("rows", "accepted"))
        return (
            "If you changed its rows on purpose, run this in Python: "
            f"import deltalake as d; t = d.DeltaTable({self._place.uri!r}); "
            "t.create_write_transaction([], 'append', t.schema(), t.metadata().partition_columns, "
            f"commit_properties=d.CommitProperties(app_transactions=[{numbers}]))"
        )

    def write(self, delivery: Delivery) -> None:
        log, columns = self._log, self._columns(delivery)
        partitions = partition_columns(self._options.partition_by or (), list(columns))
        require_storable(delivery, log.schema() if log.exists else pa.schema([]), partitions)
        if not log.exists:  # before any data file, which after a crash would pass for someone else's
            partition_by = [list(columns)[i] for i in partitions]
            log.create(_schema(columns), partition_by, _numbers(delivery, results=0, rows=0))
            self._rows = 0
        if delivery.ends_commit:
            self._apply(delivery, columns, partitions)
        else:
            ticket = Staging(self._place, delivery.job).put(delivery)
            log.change([], _numbers(delivery, results=delivery.end, rows=self._rows, ticket=ticket))
        self._written = log.version + 1
        log.refresh()

    def _columns(self, delivery: Delivery) -> dict[str, Type]:
        """The result's, spelled as the table has them, and then those that only the table has."""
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

    def _apply(self, delivery: Delivery, columns: dict[str, Type], partitions: Sequence[int]) -> None:
        log, retyped = self._log, self._fit_columns(delivery, columns)
        with self._workspace() as con:
            rewrite = Rewrite(con, delivery, columns, partitions)
            for ticket in delivery.receipt.get("staged", ()):
                rewrite.take(self._staged(ticket, delivery, partitions))
            rewrite.take(delivery)
            is_whole = retyped is not None or rewrite.replaces_all
            needs_files = not rewrite.replaces_all and (is_whole or delivery.revision is not Revision.NONE)
            files, held = log.files() if needs_files else pa.table({}), pa.schema(map(log.schema().field, columns))
            for file in range(len(files)) if is_whole else rewrite.candidates(files):
                rewrite.load(file, data_files.read(self._place, data_files.entry(files, file), held))
            if not (delivery.has_refused or log.number(_app(delivery, "accepted"))) and rewrite.misses_a_row():
                raise self._edited(delivery, "lacks a row that the job has to change or delete")
            rewrite.apply(for_feed=log.has_change_feed)
            if is_whole:
                numbers = _numbers(delivery, results=delivery.end, rows=rewrite.count())
                log.overwrite(self._write(rewrite.new_files()), retyped, numbers)
            else:
                self._commit_changes(delivery, rewrite, files)

    def _staged(self, ticket: int, last: Delivery, partitions: Sequence[int]) -> Delivery:
        staged = Staging(self._place, last.job).get(ticket, last)
        try:
            require_storable(staged, self._log.schema(), partitions)
        except Refused as refused:  # the table has changed since, and the row can no longer be left out
            message = f"{self.name} cannot take a row that is staged for it: {next(iter(refused.causes.values()))}."
            raise UbikError("SINK_ERROR", message, refused.hint) from None
        return staged

    def _commit_changes(self, delivery: Delivery, rewrite: Rewrite, files: pa.Table) -> None:
        outdated = rewrite.spare_unchanged()
        rows = self._rows - rewrite.rows_of(outdated) + rewrite.count()
        numbers = _numbers(delivery, results=delivery.end, rows=rows)
        actions: list[AddAction | RemoveAction] = [data_files.removal(files, file) for file in outdated]
        actions += self._write(rewrite.new_files())
        if outdated and self._log.has_change_feed:  # otherwise the feed would have every row of those files
            self._log.change_with_feed(actions, self._write(rewrite.change_files(outdated), "_change_data/"), numbers)
        else:
            self._log.change(actions, numbers)

    def _write(self, files: Iterable[pa.Table], within: str = "") -> list[AddAction]:
        return [data_files.write(self._place, rows, self._log.partition_by(), within) for rows in files]

    def _workspace(self) -> Connection:
        """A commit may have any size. DuckDB makes the folder only if it spills."""
        spill, limit = os.path.join(tempfile.gettempdir(), f"ubik-delta-{uuid.uuid4()}"), self._options.memory_limit
        return open_connection(arrow_lossless_conversion=False, temp_directory=spill, memory_limit=limit, threads=1)

    def receipt(self, delivery: Delivery) -> Receipt:
        log, staged = self._log, delivery.receipt.get("staged", [])
        unsynced = min(delivery.receipt.get("version", -1) + 1, log.version)
        self._place.sync_log(range(unsynced, log.version + 1))
        if ticket := log.number(_app(delivery, "ticket")):
            return {"version": log.version, "staged": [*staged, ticket]}
        for ticket in staged:
            Staging(self._place, delivery.job).remove(ticket)
        return {"version": log.version}
