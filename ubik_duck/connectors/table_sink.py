"""A DuckDB table. Each write also records, in ubik.deliveries, how many results it has taken and how many rows it has.

Those rows include any that are staged, in a table ubik.staged_NAME that exists only while a commit is incomplete.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import duckdb

from .. import disk
from ..duck.engine import Connection, numbers, registered, run, value, without_progress_bar
from ..duck.quoting import commas, ident, literal, unique
from ..errors import UbikError
from ..options import Options
from .mirroring import Edited, has_other_keys, rounded_value, row_identity, takes_rows_away, would_round
from .sink import Delivery, Holding, OwnFile, Receipt, Revision, Sink, Target, Unavailable
from .table_changes import TableChanges, numbered, replaced_from, table_holding
from .table_columns import TableColumns, column_types
from .table_ledger import Ledger, Record

_ROWS = "__ubik_delivery"
_PAIRS = "temp.__ubik_pairs"
_NO_RECORD = Record(0, 0, {}, None, False)


def connect_shared(path: str) -> Connection:
    """Shares the database, if this process has connected to it."""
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
        raise UbikError(
            "SINK_ERROR", f"A connection in this process has attached {path}.", "DETACH it first."
        ) from None


class DuckTable(Sink):
    """A file other than the checkpoint is open only during a write, so that others can read it in between."""

    def __init__(self, path: str, table: str, checkpoint: OwnFile | None) -> None:
        """`checkpoint` gives that file's connection and database, if the table is in it."""
        self.name = f"The table {table} in {path}"
        self._path, self._checkpoint = path, checkpoint
        self._bare_name, self._stage_name = table, ident(f"staged_{table.lower()}")
        self._opened: tuple[Connection, str] | None = None
        self._staged_rows, self._before = 0, _NO_RECORD  # as the proof found them

    @contextlib.contextmanager
    def claimed(self, *, to_write: bool) -> Iterator[None]:
        self._staged_rows, self._before = 0, _NO_RECORD
        if to_write and not os.path.exists(self._path):
            self._create_file()
        with contextlib.ExitStack() as stack:
            if not os.path.exists(self._path):
                self._opened = None
            elif self._checkpoint:
                self._opened = self._checkpoint()
            else:
                con = stack.enter_context(self._connect())
                self._opened = con, ident(value(con, "SELECT current_database()"))
            yield

    def _create_file(self) -> None:
        """Whole or not at all, and never over a file that another job has just made."""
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
        run(con, "SET SESSION TimeZone = 'UTC'; SET SESSION Calendar = 'gregorian'; SET SESSION default_collation = ''")
        return without_progress_bar(con)

    @property
    def _con(self) -> Connection:
        assert self._opened
        return self._opened[0]

    def _in_file(self, name: str) -> str:
        assert self._opened
        return f"{self._opened[1]}.{name}"

    @property
    def _table(self) -> str:
        return self._in_file(f"main.{ident(self._bare_name)}")

    @property
    def _stage(self) -> str:
        return self._in_file(f"ubik.{self._stage_name}")

    @property
    def _ledger(self) -> Ledger:
        return Ledger(self._con, self._in_file("ubik.deliveries"), self._bare_name.lower())

    def _count(self, table: str) -> int:
        return int(value(self._con, f"SELECT count(*) FROM {table}"))

    def holding(self, delivery: Delivery) -> Holding:
        if not self._opened or not column_types(self._con, self._table):
            return Holding.of(0, delivery)
        self._staged_rows = self._count(self._stage) if column_types(self._con, self._stage) else 0
        rows, record = self._count(self._table) + self._staged_rows, self._ledger.read(delivery.job)
        if not record:
            return table_holding(delivery, rows, None)
        if record.results == delivery.first:
            self._before = record
        return table_holding(delivery, rows, (record.results, rows if record.row_count is None else record.row_count))

    def way_out(self, holding: Holding, delivery: Delivery) -> str:
        return f"{super().way_out(holding, delivery)} {self._accepting}"

    @property
    def _accepting(self) -> str:
        accept = f"UPDATE ubik.deliveries SET row_count = NULL WHERE sink = {literal(self._bare_name.lower())}"
        return f"If you changed its rows on purpose, run this in its file: {accept}"

    def write(self, delivery: Delivery) -> None:
        assert self._opened
        is_replaced = replaced_from(delivery, self._staged_rows) is not None
        with registered(self._con, _ROWS, numbered(delivery)) as con:
            columns = TableColumns(con, self._opened[1], self._bare_name, self.name, delivery, _ROWS)
            changes = TableChanges(delivery, _ROWS, self._table, self._stage)
            self._require_exact_stage(delivery)
            columns.fit(self._before.types, is_replaced=is_replaced)
            columns.refuse_misfits()
            try:
                with self._transaction():
                    self._create(delivery)
                    if delivery.ends_commit:
                        record = self._apply(delivery, changes, columns, is_replaced=is_replaced)
                    else:
                        record = self._add_to_stage(delivery, changes, columns)
                    self._ledger.write(delivery.job, record)
            except Edited as edited:
                raise edited.error(self.name, self._accepting) from None
            except duckdb.ConstraintException:
                columns.refuse_duplicates(changes.new_rows(self._staged_rows), changes.kept_rows(self._staged_rows))
                raise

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

    def _require_exact_stage(self, delivery: Delivery) -> None:
        staged = column_types(self._con, self._stage) if self._staged_rows else {}
        for i, (name, (_, kind)) in enumerate(zip(delivery.results.names, delivery.results.columns(), strict=True)):
            is_wider = str(staged.get(f"c{i}", kind)) != str(kind)
            if is_wider and (stored := rounded_value(self._con, self._stage, f"c{i}", kind)):
                raise would_round(self.name, ident(name), stored, kind, None)

    def _create(self, delivery: Delivery) -> None:
        named = zip(delivery.results.columns(), unique(delivery.results.names), strict=True)
        columns = commas(f"{sql} AS {ident(name)}" for (sql, _), name in named)
        run(self._con, f"CREATE SCHEMA IF NOT EXISTS {self._in_file('ubik')}")
        run(self._con, f"CREATE TABLE IF NOT EXISTS {self._table} AS SELECT {columns} FROM {_ROWS} LIMIT 0")
        if not delivery.first:
            run(self._con, f"DROP TABLE IF EXISTS {self._stage}")  # left by a job whose table was dropped

    def _add_to_stage(self, delivery: Delivery, changes: TableChanges, columns: TableColumns) -> Record:
        staged_types = list(map(str, column_types(self._con, self._stage).values())) if self._staged_rows else []
        run(self._con, "; ".join(changes.stage(staged_types)))
        rows = self._count(self._table) + self._staged_rows + len(delivery.results.table)
        types = dict.fromkeys(self._dropped(delivery, columns), "") | columns.types
        return self._before._replace(results=delivery.end, row_count=rows, types=types)

    def _apply(self, delivery: Delivery, changes: TableChanges, columns: TableColumns, *, is_replaced: bool) -> Record:
        """Apply the delivery with all that is staged, and return what to record of it."""
        con, before, staged_rows = self._con, self._before, self._staged_rows
        if not is_replaced:
            self._require_rows_as_written(delivery, changes)
        elif dropped := self._dropped(delivery, columns):
            run(con, f"UPDATE {self._table} SET {commas(f'{ident(name)} = DEFAULT' for name in dropped)}")
        if takes_rows_away(delivery, is_replaced=is_replaced) and (columns.others or columns.unique_keys):
            if "rowid" in (*columns.others, *columns.types):
                message = f"{self.name} has a column rowid, which hides the one by which its rows are updated."
                raise UbikError("SINK_ERROR", message, "Give it another name.")
            identity = row_identity(delivery, columns.unique_keys)
            run(con, f"CREATE TEMP TABLE {_PAIRS} AS {changes.paired(staged_rows, identity)}")
            run(con, "; ".join([*changes.apply_in_place(staged_rows, identity, _PAIRS), f"DROP TABLE {_PAIRS}"]))
        else:
            run(con, "; ".join(changes.apply(staged_rows)))
        key_sum = self._key_sum(changes) if delivery.revision is Revision.BY_KEY else None
        return Record(delivery.end, self._count(self._table), columns.types, key_sum, before.is_edited)

    def _dropped(self, delivery: Delivery, columns: TableColumns) -> list[str]:
        """Return the columns that the job wrote before it evolved, and no longer does."""
        if self._before.types is not None:
            return [name for name in columns.others if name in self._before.types]
        has_evolved = columns.lacking or len(delivery.receipt.get("types", columns.types)) != len(columns.types)
        return columns.others if has_evolved else []

    def _require_rows_as_written(self, delivery: Delivery, changes: TableChanges) -> None:
        """An insert by key may or may not have a row to update, so only the keys' checksum shows that one is lost."""
        before = self._before
        may_miss = delivery.has_refused or before.is_edited or delivery.revision is Revision.NONE
        has_deletes = self._staged_rows or numbers(delivery.deletes).any()
        if has_deletes and not may_miss and (found := run(self._con, f"{changes.missing(self._staged_rows)} LIMIT 1")):
            raise Edited.lacks(found[0][0])
        if before.key_sum and has_other_keys(before.key_sum, self._key_sum(changes)):
            raise Edited.in_keys()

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


def target(to: str) -> DuckTarget | None:
    place, _, table = to.removeprefix("duckdb://").rpartition("/")
    path = disk.absolute(place)
    if not place or not table or table.endswith((".duckdb", ".db")) or os.path.isdir(path):
        return None
    disk.require_room_for_log(path)
    return DuckTarget(f"duckdb://{path}/{table}", path, table)
