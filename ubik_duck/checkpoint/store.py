"""The checkpoint file: opening it without harm, and committing to it."""

from __future__ import annotations

import contextlib
import copy
import json
import os
import tempfile
import time
import uuid
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import duckdb

from .. import disk
from ..duck.engine import Connection, Slot, open_connection, run, value, without_progress_bar
from ..duck.quoting import literal
from ..errors import UbikError, describe, reported_as, translate
from ..options import Options
from . import access
from . import manifest as manifests
from .identity import Job
from .journal import Journal
from .lock import Lock, is_held, locked, while_readers_leave
from .manifest import Manifest, StateTable
from .progress import Progress
from .records import FORMAT_VERSION, FileTables, Records, Upgrade, absent, require_known, unreadable
from .resources import Resources

DATABASE = "checkpoint_file"
SCHEMA = f"{DATABASE}.ubik"
DRAFT = "memory.draft"
ROW_GROUPS = "ROW_GROUP_SIZE 32768"  # a commit writes each table's last one again, so they are a quarter of the usual
_VERIFIED_BYTES = 64 * 2**20
_WRITE_HINT = "Free some disk space or fix the folder's permissions, and run again. Nothing committed is lost."


def _attach(con: Connection, path: str, *settings: str) -> None:
    try:
        run(con, f"ATTACH {literal(path)} AS {DATABASE} ({', '.join(['TYPE duckdb', ROW_GROUPS, *settings])})")
    except duckdb.Error as error:
        if disk.is_in_use(error):
            raise locked(path, error) from error
        raise


def _attach_after_readers(con: Connection, path: str) -> None:
    for _ in while_readers_leave():
        with contextlib.suppress(UbikError):
            return _attach(con, path)
    raise locked(path)


def _journal_table(schema: str) -> str:
    return f"CREATE TABLE IF NOT EXISTS {schema}.positions (page BIGINT, entries VARCHAR)"


class Store:
    """A checkpoint's file, or without a path the same tables in memory."""

    job: Job
    progress: Progress
    manifest: Manifest  # of the tables as they are stored

    def __init__(self, path: str | None, options: Options) -> None:
        self.path = path and os.path.realpath(path)
        self.version = FORMAT_VERSION
        self._journal, self._is_relocated = Journal(), False
        self._lock: Lock | None = None
        self._cleanup = contextlib.ExitStack()
        self._views: dict[str, str] = {}
        self._slots: dict[str, Slot] = {}
        spill = f"{self.path}.tmp" if self.path else os.path.join(tempfile.gettempdir(), f"ubik-{uuid.uuid4().hex}")
        self.shards_folder = f"{self.path or spill}.shards"
        with reported_as("USAGE", "Check memory_limit and threads."):
            self.con = open_connection(memory_limit=options.memory_limit, threads=options.threads, temp_directory=spill)
        self.resources = Resources(self.con, is_limited=bool(options.memory_limit))
        # State is written often and read seldom, and choosing among these would cost more than they save.
        run(self.con, "SET disabled_compression_methods = 'alp,alprd,bitpacking,chimp,patas,zstd,fsst,dict_fsst'")
        run(self.con, "SET checkpoint_threshold = '4MB'")  # the most log that a restart replays

    @property
    def exists(self) -> bool:
        return bool(self.path and os.path.lexists(self.path))

    def lock(self) -> None:
        if self.path:
            with reported_as("USAGE", "The checkpoint needs a folder that can be written to."):
                disk.make_folder(os.path.dirname(self.path))
                self._lock = Lock(self.path)
            self._cleanup.callback(self._lock.release)
            self._cleanup.enter_context(access.spill_folder(self.path))

    def read(self, upgrade: Upgrade, *, verify: bool = False) -> None:
        """Open the file read-only, which leaves every byte of it and of its log alone."""
        assert self.path
        if not self._lock and is_held(self.path):
            raise locked(self.path)
        if not self.exists:
            raise absent(self.path)
        if not self._lock:  # the spill folder beside the checkpoint is its writer's
            with contextlib.suppress(OSError):
                private = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ubik-"))
                run(self.con, f"SET temp_directory = {literal(private)}")
        try:
            # Only DuckDB may open it: closing any other descriptor would drop this process's locks on the file.
            _attach(self.con, self.path, "READ_ONLY")
            if "job" not in (tables := self._file_tables()):
                raise unreadable(self.path, "it is a DuckDB file, but holds no job.")
            records = self._stored_records(has_journal="positions" in tables)
            self._load(records if self.version == FORMAT_VERSION else upgrade(self.version, records, tables))
            expected = [table.name for table in self.manifest]
            if lost := [name for name in expected if name not in tables]:
                raise unreadable(self.path, f"its table {lost[0]} is gone.")
            for name in expected if verify and os.path.getsize(self.path) < _VERIFIED_BYTES else ():
                run(self.con, f"SELECT max(hash(t)) FROM (FROM {SCHEMA}.{name}) t")
        except (duckdb.Error, OSError, ValueError, TypeError, KeyError, IndexError, AttributeError) as error:
            raise unreadable(self.path, describe(error)) from error
        self._publish_whole()  # a job may take long to start, as when it evolves

    def _stored_records(self, *, has_journal: bool) -> Records:
        assert self.path
        ((self.version, job, progress, *manifest),) = run(self.con, f"FROM {SCHEMA}.job")
        require_known(self.path, self.version)
        pages = run(self.con, f"SELECT entries FROM {SCHEMA}.positions ORDER BY page") if has_journal else ()
        self._journal = Journal.of(page for (page,) in pages)
        return Records(json.loads(job), json.loads(progress), json.loads(manifest[0]) if manifest else [])

    def _load(self, records: Records) -> None:
        self.job, self.manifest = Job.from_record(records.job), tuple(map(StateTable.from_record, records.manifest))
        self.progress = self._journal.completed(Progress.from_record(records.progress))

    def redescribe(self, job: Job, manifest: Manifest) -> None:
        """Take other records for the same state. Those of another version are stored by the next commit."""
        self.job, self.manifest = job, manifest

    def relocate(self, job: Job, progress: Progress) -> None:
        """Take records with other addresses, which the next commit stores."""
        self.job, self.progress, self._is_relocated = job, progress, True

    def leave_error(self, error: UbikError) -> None:
        """Keep the error that has stopped the job, for whoever inspects it."""
        if self._lock:
            self._lock.leave(error)

    def _file_tables(self) -> FileTables:
        own = f"database_name = '{DATABASE}' AND schema_name = 'ubik'"
        listed = (
            f"SELECT table_name, list([column_name, data_type] ORDER BY column_index) FROM duckdb_columns() WHERE {own}"
        )
        return {table: dict(columns) for table, columns in run(self.con, f"{listed} GROUP BY 1")}

    def table(self, name: str) -> str:
        return self._views.get(name) or self.stored(name)

    def stored(self, name: str) -> str:
        """Return where a stored table is read. One that is split among shards can be only after `show_sharded`."""
        return f"temp.sharded_{name}" if name in self.sharded_tables else f"{SCHEMA}.{name}"

    @property
    def sharded_tables(self) -> Collection[str]:
        return self.progress.shards.tables if self.progress.shards else ()

    def show_sharded(self, name: str, rows: str) -> None:
        run(self.con, f"CREATE OR REPLACE TEMP VIEW sharded_{name} AS {rows}")

    def beside(self) -> Store:
        """Return the committed tables through a connection of their own, which the caller closes."""
        other = copy.copy(self)
        other.con = without_progress_bar(self.con.cursor())
        return other

    @contextlib.contextmanager
    def last_commit(self) -> Iterator[Store]:
        """Yield the checkpoint as it stands, whatever is committed meanwhile. Any thread may call this."""
        other = self.beside()
        with other.con, self.resources.reading():
            run(other.con, "BEGIN")
            other._views = {}
            other._load(other._stored_records(has_journal=True))
            yield other

    def draft(self, manifest: Manifest, progress: Progress) -> Store:
        """Return a store of empty tables outside the file, which can be written without a commit."""
        other = copy.copy(self)
        other.manifest, other.progress = manifest, progress
        other._views = {table.name: f"{DRAFT}.{table.name}" for table in manifest}
        tables = (f"CREATE TABLE {DRAFT}.{table.name} ({table.definition})" for table in manifest)
        self.drop_draft()
        run(self.con, "; ".join([f"CREATE SCHEMA {DRAFT}", *tables]))
        return other

    def drop_draft(self) -> None:
        run(self.con, f"DROP SCHEMA IF EXISTS {DRAFT} CASCADE")

    def slot(self, name: str) -> Slot:
        """Return a place for rows that commit after commit reads. Fill it outside the transaction, as a rollback would drop it."""
        return self._slots.setdefault(name, Slot(self.con, name))

    @contextlib.contextmanager
    def viewing(self, progress: Progress, stored: Manifest, wanted: Manifest) -> Iterator[None]:
        """Meanwhile, read the checkpoint as it would be after `reshape`."""
        before = self.progress, self.manifest
        self.progress, self.manifest = progress, stored
        changed = (table for table in wanted if table not in stored)
        self._views = {table.name: f"({manifests.select_from(stored, table, self.stored)})" for table in changed}
        try:
            yield
        finally:
            (self.progress, self.manifest), self._views = before, {}

    def reopen_for_writing(self) -> None:
        assert self.path
        with self.writing():
            run(self.con, f"DETACH {DATABASE}")
            _attach_after_readers(self.con, self.path)
        self._cleanup.enter_context(access.log(self.path))
        self._publish_whole()

    def create(self, job: Job, progress: Progress, manifest: Manifest) -> None:
        """Create the file, which appears whole or not at all."""
        self.job, self.progress, self.manifest = job, progress, manifest
        with self.writing():
            if self.path:
                self.write_file(self.path, progress, manifest, {})
                _attach(self.con, self.path)
                self._cleanup.enter_context(access.log(self.path))
            else:
                _attach(self.con, ":memory:")
                run(self.con, "; ".join([f"CREATE SCHEMA {SCHEMA}", *self._fresh_tables(progress, manifest)]))
        self._publish_whole()

    def write_file(self, path: str, progress: Progress, manifest: Manifest, rows: Mapping[str, str]) -> None:
        """Write a new file of this job's, with the `rows` of some queries in its tables."""
        draft, schema = f"{path}.new", "new_file.ubik"
        disk.remove(draft, disk.log_of(draft), disk.log_of(path))
        run(self.con, f"ATTACH {literal(draft)} AS new_file (TYPE duckdb, {ROW_GROUPS})")
        run(self.con, "; ".join(["BEGIN", f"CREATE SCHEMA {schema}", *self._fresh_tables(progress, manifest, schema)]))
        for name, query in rows.items():
            progress.state_rows[name] = value(self.con, f"INSERT INTO {schema}.{name} {query}")
        counted = f"UPDATE {schema}.job SET progress = {literal(progress.dumps())}"
        run(self.con, f"{counted}; COMMIT; CHECKPOINT new_file; DETACH new_file")
        disk.publish(draft, path)

    def _fresh_tables(self, progress: Progress, manifest: Manifest, schema: str = SCHEMA) -> list[str]:
        tables = (f"CREATE TABLE {schema}.{table.name} ({table.definition})" for table in manifest)
        return [*tables, _journal_table(schema), self._job_table(progress, manifest, schema)]

    def _job_table(self, progress: Progress, manifest: Manifest, schema: str = SCHEMA) -> str:
        texts = map(
            literal,
            (json.dumps(self.job.to_record()), progress.dumps(), json.dumps([table.to_record() for table in manifest])),
        )
        row = "{} AS job, {} AS progress, {} AS manifest".format(*texts)
        return f"CREATE OR REPLACE TABLE {schema}.job AS SELECT {FORMAT_VERSION} AS format_version, {row}"

    def record_emit(self, output: str, emit: str) -> None:
        """Within a commit, record that an output has another `emit` from now on."""
        self.job = self.job.with_output(output, emit=emit)
        run(self.con, self._job_table(self.progress, self.manifest))

    def _drop_tables(self, kept: Manifest = ()) -> None:
        for name in {table.name for table in self.manifest} - {table.name for table in kept}:
            run(self.con, f"DROP TABLE {SCHEMA}.{name}")

    def start_over(self, job: Job, progress: Progress, manifest: Manifest) -> None:
        """Drop all state, in one commit."""
        with self.commit():
            self._drop_tables()
            self.job, self.progress, self.manifest = job, progress, manifest
            run(self.con, "; ".join(self._fresh_tables(progress, manifest)))

    def convert(self, job: Job, progress: Progress, manifest: Manifest) -> None:
        """Bring the same job's checkpoint to another plan of it, in one commit, unless it is there."""
        has_same_job = json.dumps(self.job.to_record()) == json.dumps(job.to_record())  # with columns in the same order
        if self._is_relocated or not (
            has_same_job and (self.version, self.manifest, self.progress) == (FORMAT_VERSION, manifest, progress)
        ):
            with self.commit():
                self.reshape(job, progress, self.manifest, manifest)

    def reshape(self, job: Job, progress: Progress, stored: Manifest, wanted: Manifest) -> None:
        """Within a commit, make the checkpoint a job's. Each table is filled from the `stored` one that has its ids."""
        gone = {*self.job.steps, *(table.operator for table in self.manifest)} - {
            *job.steps,
            *(table.operator for table in wanted),
        }
        self.manifest, kept = stored, tuple(table for table in wanted if table in stored)
        counts = {table.name: self._copy(table) for table in wanted if table not in kept}
        self._drop_tables(kept)
        for name in counts:
            run(self.con, f"ALTER TABLE {SCHEMA}.new_{name} RENAME TO {name}")
        counts = progress.state_rows | counts
        rows = {table.name: counts.get(table.name, 0) for table in wanted if table.operator != "outbox"}
        self.job, self.progress, self.manifest = job, replace(progress.without(gone), state_rows=rows), wanted
        run(self.con, self._job_table(self.progress, self.manifest))

    def _copy(self, table: StateTable) -> int:
        """Fill a table's successor, and return its number of rows. An empty table's types need not cast."""
        run(self.con, f"CREATE TABLE {SCHEMA}.new_{table.name} ({table.definition})")
        source = manifests.source_of(table, self.manifest)
        if not source or not run(self.con, f"SELECT 1 FROM {SCHEMA}.{source.name} LIMIT 1"):
            return 0
        rows = manifests.select_from(self.manifest, table, self.stored)
        return int(value(self.con, f"INSERT INTO {SCHEMA}.new_{table.name} {rows}"))

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except duckdb.InterruptException:
            raise
        except (duckdb.Error, OSError) as error:
            if self.path and ("checksum" in str(error) or "Corrupt" in str(error)):
                raise unreadable(self.path, describe(error)) from error
            on_disk = isinstance(
                error, OSError | duckdb.IOException | duckdb.FatalException | duckdb.TransactionException
            )
            if on_disk and "allocate" not in str(error):
                message = f"The checkpoint {self.path or '(in memory)'} cannot be written: {describe(error)}"
                raise UbikError("RUNTIME_ERROR", message, _WRITE_HINT) from error
            hint = "It failed on rows that were aggregated or joined. TRY(...) gives NULL instead."
            raise translate(error, "RUNTIME_ERROR", hint) from error

    @contextlib.contextmanager
    def commit(self) -> Iterator[Progress]:
        """Run one transaction, for the tables and for the progress that the block changes."""
        before = self.job, self.progress.copy(), self.manifest
        self._prepare_log()
        try:
            with self.writing():
                run(self.con, "BEGIN")
                yield self.progress
                self.progress.committed_at, self.progress.home = time.time(), self.path
                journal, after = self._journal.record(self.progress)
                run(self.con, "; ".join([*self._recording(journal, after), "COMMIT"]))
        except BaseException:
            self.job, self.progress, self.manifest = before
            with contextlib.suppress(duckdb.Error):
                run(self.con, "ROLLBACK")
            raise
        self.version, self._journal, self._is_relocated = FORMAT_VERSION, journal, False
        self._prepare_log()  # a sink's table may be in this file, and is written to between commits
        self._publish(journal, after)

    def _prepare_log(self) -> None:
        if self.path:
            access.prepare_log(self.path)

    def _recording(self, journal: Journal, progress: str) -> Iterator[str]:
        """Yield the statements that end a commit. The first in a file of another version stores all its records anew."""
        if self.version != FORMAT_VERSION or self._is_relocated:
            yield from (_journal_table(SCHEMA), self._job_table(self.progress, self.manifest))
        if journal is not self._journal:
            last = len(journal.pages) - 1
            yield f"DELETE FROM {SCHEMA}.positions WHERE page >= {last}"
            yield f"INSERT INTO {SCHEMA}.positions VALUES ({last}, {literal(journal.pages[last])})"
        yield f"UPDATE {SCHEMA}.job SET progress = {literal(progress)}"

    def _publish_whole(self) -> None:
        if self._lock:
            self._publish(Journal(), self.progress.dumps())

    def _publish(self, journal: Journal, progress: str) -> None:
        if self._lock and self.path:
            access.follow(self.path)
            self._sync_log_name()
            job = json.dumps(self.job.to_record())
            status = f'{{"pid":{os.getpid()},"version":{self.version},"records":{FORMAT_VERSION},"job":{job},"progress":{progress}}}'
            self._lock.publish(journal.pages, status)

    def _sync_log_name(self) -> None:
        """Sync the log's folder. DuckDB does not, though it creates that log anew from time to time."""
        assert self.path
        disk.sync(os.path.dirname(self.path))

    def close(self) -> None:
        with self._cleanup, contextlib.suppress(duckdb.Error):
            self._lock = None
            self.con.close()
