"""A DuckDB table. Each write also records, in ubik.deliveries, how many results it has taken and how many rows it has.

Those rows include any that are staged, in a table ubik.staged_NAME that exists only while a commit is incomplete.
"""

from __future__ import annotations

import bisect
import contextlib
import fcntl
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import duckdb

from ... import disk
from ...duck.engine import Connection, registered, run, value, without_progress_bar
from ...duck.quoting import commas, ident, literal, unique
from ...errors import UbikError, describe
from ...options import Options
from ..mirror.changes import TableChanges
from ..mirror.columns import require_exact_stage
from ..mirror.commit import Commit, LedgerEntry
from ..mirror.sink import MirrorSink, TableState, require_same_keys
from ..retry import Unavailable
from ..sink import Delivery, OwnFile, Receipt, Refused, Revision, Sink, Target
from .columns import CONSTRAINT_HINT, TableColumns, column_types
from .ledger import Ledger

SESSION = "SET SESSION TimeZone = 'UTC'; SET SESSION Calendar = 'gregorian'; SET SESSION default_collation = ''"
_ROWS = "__ubik_delivery"
_PAIRS = "temp.__ubik_pairs"
_ROW_ERRORS = (duckdb.IntegrityError, duckdb.DataError, duckdb.InvalidInputException)


def connect_shared(path: str, error_code: str = "SINK_ERROR") -> Connection:
    """Connect to a DuckDB file, sharing the database if this process has it open."""
    try:
        return duckdb.connect(f"duckdb:{path}")
    except duckdb.Error as error:
        if "handle conflict" not in str(error):
            raise
    try:
        return duckdb.connect(path)
    except duckdb.Error as error:
        if "handle conflict" not in str(error):
            raise
        # Without the prefix, DuckDB has opened and closed the file to learn its kind, and so dropped the lock of
        # the connection that has attached it. This one lasts until that connection closes the file.
        with contextlib.suppress(OSError):
            fcntl.lockf(os.open(path, os.O_RDONLY), fcntl.LOCK_SH | fcntl.LOCK_NB)
        raise UbikError(error_code, f"A connection in this process has attached {path}.", "DETACH it first.") from None


class DuckTable(MirrorSink):
    """A DuckDB table as a sink.

    A file other than the checkpoint is open only during a write, so that others can read it.
    """

    def __init__(self, path: str, table: str, checkpoint: OwnFile | None) -> None:
        """`checkpoint` gives that file's connection and database, if the table is in it."""
        self.name = f"The table {table} in {path}"
        self._path, self._checkpoint = path, checkpoint
        self._bare_name, self._is_open = table, False

    @contextlib.contextmanager
    def claimed(self, *, to_write: bool) -> Iterator[None]:
        if to_write and not os.path.exists(self._path):
            self._create_file()
        with contextlib.ExitStack() as stack:
            self._is_open = os.path.exists(self._path)
            if self._is_open and self._checkpoint:
                self._use(*self._checkpoint())
            elif self._is_open:
                con = stack.enter_context(self._connect())
                self._use(con, ident(value(con, "SELECT current_database()")))
            yield

    def _use(self, con: Connection, database: str) -> None:
        self._con, self._database, sink = con, database, self._bare_name.lower()
        self._table = f"{database}.main.{ident(self._bare_name)}"
        self._stage = f"{database}.ubik.{ident(f'staged_{sink}')}"
        self._ledger = Ledger(con, f"{database}.ubik.deliveries", sink)

    def _create_file(self) -> None:
        """Create the database whole or not at all, and never over one that another job has just made."""
        disk.make_folder(folder := os.path.dirname(self._path))
        with disk.exclusive(folder, os.O_RDONLY):
            if not os.path.exists(self._path):
                draft = self._path + ".new"
                disk.remove(draft, disk.log_of(self._path))
                duckdb.connect(draft).close()
                disk.publish(draft, self._path)

    def _connect(self) -> Connection:
        try:
            con = connect_shared(self._path)
        except duckdb.Error as error:
            if not disk.is_in_use(error):
                raise
            hint = "Close that connection, or keep it open only while it reads."
            raise Unavailable("SINK_ERROR", f"{self._path} is locked by another connection.", hint) from error
        run(con, SESSION)
        return without_progress_bar(con)

    def _count(self, table: str) -> int:
        return int(value(self._con, f"SELECT count(*) FROM {table}"))

    def inspect(self, delivery: Delivery) -> TableState:
        if not self._is_open or not column_types(self._con, self._table):
            return TableState(exists=False)
        staged_rows = self._count(self._stage) if column_types(self._con, self._stage) else 0
        return TableState(self._count(self._table) + staged_rows, self._ledger.read(delivery.job), staged_rows)

    def clear(self, delivery: Delivery, *, drops: bool) -> None:
        if not self._is_open:
            return
        with self._transaction():
            if column_types(self._con, self._table):
                run(self._con, f"{'DROP TABLE' if drops else 'DELETE FROM'} {self._table}")
            run(self._con, f"DROP TABLE IF EXISTS {self._stage}")
            self._ledger.remove(delivery.job)
        with contextlib.suppress(duckdb.DependencyException):  # other jobs have their ledger there
            run(self._con, f"DROP SCHEMA IF EXISTS {self._database}.ubik")

    def how_to_accept(self, delivery: Delivery) -> str:
        accept = f"UPDATE ubik.deliveries SET row_count = NULL WHERE sink = {literal(self._bare_name.lower())}"
        return f"If you changed its rows on purpose, run this in its file: {accept}"

    def stage(self, commit: Commit) -> None:
        with self._writing(commit) as (columns, changes):
            staged_types = list(map(str, column_types(self._con, self._stage).values())) if commit.staged_rows else []
            run(self._con, "; ".join(changes.stage(staged_types)))
            entry = commit.staged_entry(dict.fromkeys(columns.dropped, "") | columns.types)
            rows = self._count(self._table) + self._count(self._stage)
            self._ledger.write(commit.delivery.job, replace(entry, rows=rows))

    def apply(self, commit: Commit) -> None:
        delivery, before = commit.delivery, commit.before
        with self._writing(commit) as (columns, changes):
            changes.require_rows_to_delete(self._con)
            if before.key_sum and not commit.replaces_all:
                require_same_keys(before.key_sum, self._key_sum(changes))
            if commit.replaces_all and (defaults := commas(f"{ident(name)} = DEFAULT" for name in columns.dropped)):
                run(self._con, f"UPDATE {self._table} SET {defaults}")
            takes_rows_away = commit.replaces_all or delivery.revision is not Revision.NONE
            if takes_rows_away and (columns.others or columns.unique_keys):
                self._update_in_place(commit, columns, changes)
            else:
                run(self._con, "; ".join(changes.apply()))
            key_sum = self._key_sum(changes) if delivery.revision is Revision.BY_KEY else None
            entry = LedgerEntry(delivery.end, self._count(self._table), columns.types, key_sum, before.is_edited)
            self._ledger.write(delivery.job, entry)

    def _update_in_place(self, commit: Commit, columns: TableColumns, changes: TableChanges) -> None:
        if "rowid" in (*columns.others, *columns.types):
            message = f"{self.name} has a column rowid, which hides the one by which its rows are updated."
            raise UbikError("SINK_ERROR", message, "Give it another name.")
        identity = commit.row_identity(columns.unique_keys)
        run(self._con, f"CREATE TEMP TABLE {_PAIRS} AS {changes.paired(identity)}")
        run(self._con, "; ".join([*changes.apply_in_place(identity, _PAIRS), f"DROP TABLE {_PAIRS}"]))

    @contextlib.contextmanager
    def _writing(self, commit: Commit) -> Iterator[tuple[TableColumns, TableChanges]]:
        """Fit the table to the result, refuse the rows that it cannot take, and hold a transaction for the others."""
        with registered(self._con, _ROWS, commit.numbered()) as con:
            columns = TableColumns(con, self._database, self._bare_name, self.name, commit, _ROWS)
            changes = TableChanges(commit, _ROWS, self._table, self._stage)
            if commit.staged_rows:
                require_exact_stage(con, self._stage, self.name, commit.delivery.results)
            columns.fit()
            columns.refuse_misfits()
            try:
                with self._transaction():
                    if not (commit.delivery.first and self._state.entry):
                        self._create(commit.delivery)
                    yield columns, changes
            except _ROW_ERRORS:
                columns.require_defaults()
                columns.refuse_duplicates(changes.new_rows(), changes.kept_rows())
                self._refuse_by_trial(commit.delivery, changes)
                raise

    def _refuse_by_trial(self, delivery: Delivery, changes: TableChanges) -> None:
        """Raise `Refused` for the first row that fails in any other way, as on a unique index or a generated column."""

        def error_before(end: int) -> duckdb.Error | None:
            try:
                run(self._con, "; ".join(["BEGIN", *changes.trial(end)]))
            except _ROW_ERRORS as error:
                return error
            finally:
                run(self._con, "ROLLBACK")
            return None

        ends = range(delivery.first, delivery.end + 1)
        count = bisect.bisect(ends, False, key=lambda end: error_before(end) is not None)
        if 0 < count < len(ends) and (error := error_before(ends[count])):
            raise Refused({count - 1: f"DuckDB reports: {describe(error)}"}, CONSTRAINT_HINT)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        try:
            run(self._con, "BEGIN")
            yield
            run(self._con, "COMMIT")
        except BaseException:
            with contextlib.suppress(duckdb.Error):
                run(self._con, "ROLLBACK")
            raise

    def _create(self, delivery: Delivery) -> None:
        named = zip(delivery.results.columns(), unique(delivery.results.names), strict=True)
        columns = commas(f"{sql} AS {ident(name)}" for (sql, _), name in named)
        run(self._con, f"CREATE SCHEMA IF NOT EXISTS {self._database}.ubik")
        run(self._con, f"CREATE TABLE IF NOT EXISTS {self._table} AS SELECT {columns} FROM {_ROWS} LIMIT 0")
        if not delivery.first:
            run(self._con, f"DROP TABLE IF EXISTS {self._stage}")  # left by a job whose table was dropped

    def _key_sum(self, changes: TableChanges) -> str:
        """Return the keys' checksum. Its method depends on their names and types, and on the version of hash()."""
        method = zlib.crc32(f"{duckdb.__version__} {changes.key_sum}".encode())
        return f"{method}:{value(self._con, f'SELECT {changes.key_sum} FROM {self._table} t')}"

    def receipt(self, delivery: Delivery) -> Receipt:
        disk.sync(os.path.dirname(self._path))  # DuckDB may just have created its log there
        return {}


@dataclass(frozen=True)
class DuckTarget(Target):
    kind = "duckdb"
    is_table = True

    table: str = ""

    def open(self, options: Options, own: OwnFile | None) -> Sink:
        return DuckTable(self.path, self.table, own)


def target(rest: str) -> DuckTarget | None:
    place, _, table = rest.rpartition("/")
    path = disk.absolute(place)
    if not place or not table or table.endswith((".duckdb", ".db")) or os.path.isdir(path):
        return None
    disk.require_room_for_log(path)
    return DuckTarget(f"duckdb://{path}/{table}", path, table)
