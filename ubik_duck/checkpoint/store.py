"""The checkpoint file: opening it without harm, and committing to it."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import asdict, replace

import duckdb

from .. import disk
from ..duck.engine import Connection, open_connection, run, value
from ..duck.quoting import literal
from ..errors import UbikError, describe, reported_as, translate
from ..options import Options
from .lock import Lock, is_held, locked
from .progress import Job, Progress

FORMAT_VERSION = 1
DATABASE = "checkpoint_file"
SCHEMA = f"{DATABASE}.ubik"
_VERIFIED_BYTES = 64 * 2**20
_WRITE_HINT = "Free some disk space or fix the folder's permissions, and run again. Nothing committed is lost."


def _unreadable(path: str, cause: str) -> UbikError:
    hint = "Restore it, and its sink, from a copy, or give another path to start over. It has not been changed."
    return UbikError("CHECKPOINT_READ_FAILED", f"The checkpoint {path} cannot be read: {cause}", hint)


def _attach(con: Connection, path: str, *settings: str) -> None:
    try:
        run(con, f"ATTACH {literal(path)} AS {DATABASE} ({', '.join(['TYPE duckdb', *settings])})")
    except duckdb.Error as error:
        if disk.is_in_use(error):
            raise locked(path) from error
        raise


class Store:
    """Without a path, the same tables in memory."""

    job: Job
    progress: Progress

    def __init__(self, path: str | None, options: Options) -> None:
        self.path = path and os.path.realpath(path)
        self._lock: Lock | None = None
        spill = f"{self.path}.tmp" if self.path else os.path.join(tempfile.gettempdir(), f"ubik-{uuid.uuid4().hex}")
        with reported_as("USAGE", "Check memory_limit and threads."):
            self.con = open_connection(memory_limit=options.memory_limit, threads=options.threads, temp_directory=spill)

        # State is written often and read seldom, and choosing among these would cost more than they save.
        run(self.con, "SET disabled_compression_methods = 'alp,alprd,chimp,patas,zstd,fsst,dict_fsst'")
        run(self.con, "SET checkpoint_threshold = '4MB'")  # the most log that a restart replays

    @property
    def exists(self) -> bool:
        return bool(self.path and os.path.lexists(self.path))

    def lock(self) -> None:
        if self.path:
            with reported_as("USAGE", "The checkpoint needs a folder that can be written to."):
                disk.make_folder(os.path.dirname(self.path))
                self._lock = Lock(self.path)

    def read(self, *, verify: bool = False) -> None:
        """Opens the file read-only, which leaves every byte of it and of its log alone."""
        assert self.path
        if not self._lock and is_held(self.path):
            raise locked(self.path)
        try:
            # Only DuckDB may open it: closing any other descriptor would drop this process's locks on the file.
            _attach(self.con, self.path, "READ_ONLY")
            tables = run(
                self.con,
                f"SELECT table_name FROM duckdb_tables() WHERE database_name = '{DATABASE}' AND schema_name = 'ubik'",
            )
            if ("job",) not in tables:
                raise _unreadable(self.path, "it is a DuckDB file, but holds no job.")
            if (version := value(self.con, f"SELECT format_version FROM {SCHEMA}.job")) != FORMAT_VERSION:
                raise _unreadable(
                    self.path,
                    f"its format is version {version}, and this release reads {FORMAT_VERSION}. Upgrade ubik-duck.",
                )
            ((job, progress),) = run(self.con, f"SELECT job, progress FROM {SCHEMA}.job")
            self.job, self.progress = Job(**json.loads(job)), Progress.loads(progress)
            for name in ("outbox", "rejects", *(f"state_{i}" for i in range(len(self.progress.state_rows)))):
                whole = verify and os.path.getsize(self.path) < _VERIFIED_BYTES
                run(self.con, f"SELECT max(hash(t)) FROM (FROM {SCHEMA}.{name}{'' if whole else ' LIMIT 0'}) t")
        except (duckdb.Error, OSError, ValueError, TypeError, KeyError, IndexError, AttributeError) as error:
            raise _unreadable(self.path, describe(error)) from error

    def reopen_for_writing(self) -> None:
        assert self.path
        with self.writing():
            run(self.con, f"DETACH {DATABASE}")
            _attach(self.con, self.path)
        self._publish()

    def create(self, job: Job, progress: Progress, tables: str) -> None:
        """The file appears whole or not at all. `tables` are the statements that create the job's own."""
        self.job, self.progress = job, progress
        draft = self.path and self.path + ".new"
        with self.writing():
            if self.path and draft:
                disk.remove(draft, disk.log_of(draft), disk.log_of(self.path))
            _attach(self.con, draft or ":memory:")
            row = f"{FORMAT_VERSION} AS format_version, {literal(json.dumps(asdict(job)))} AS job, {literal(progress.dumps())} AS progress"
            run(self.con, f"BEGIN; CREATE SCHEMA {SCHEMA}; CREATE TABLE {SCHEMA}.job AS SELECT {row}; {tables}; COMMIT")
            if self.path and draft:
                run(self.con, f"CHECKPOINT {DATABASE}; DETACH {DATABASE}")
                disk.publish(draft, self.path)
                _attach(self.con, self.path)
        self._publish()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except duckdb.InterruptException:
            raise
        except (duckdb.Error, OSError) as error:
            if self.path and ("checksum" in str(error) or "Corrupt" in str(error)):
                raise _unreadable(self.path, describe(error)) from error
            on_disk = isinstance(
                error, OSError | duckdb.IOException | duckdb.FatalException | duckdb.TransactionException
            )
            if on_disk and "allocate" not in str(error):
                message = f"The checkpoint {self.path or '(in memory)'} cannot be written: {describe(error)}"
                raise UbikError("RUNTIME_ERROR", message, _WRITE_HINT) from error
            raise translate(error, "RUNTIME_ERROR", "The query failed on its aggregated groups.") from error

    @contextlib.contextmanager
    def commit(self) -> Iterator[Progress]:
        """One transaction, for the tables and for the progress that the block changes."""
        before = self.progress.dumps()
        try:
            with self.writing():
                run(self.con, "BEGIN")
                yield self.progress
                run(self.con, f"UPDATE {SCHEMA}.job SET progress = {literal(self.progress.dumps())}; COMMIT")
        except BaseException:
            self.progress = Progress.loads(before)
            with contextlib.suppress(duckdb.Error):
                run(self.con, "ROLLBACK")
            raise
        self._publish()

    def record_tables(self, tables: dict[str, dict[str, str]]) -> None:
        """Within a commit, stores the columns that the job's `tables` are now read with."""
        self.job = replace(self.job, tables=tables)
        run(self.con, f"UPDATE {SCHEMA}.job SET job = {literal(json.dumps(asdict(self.job)))}")

    def _publish(self) -> None:
        if self._lock and self.path:
            self._sync_log_name()
            self._lock.publish(f'{{"job":{json.dumps(asdict(self.job))},"progress":{self.progress.dumps()}}}')

    def _sync_log_name(self) -> None:
        """DuckDB syncs its log but not the folder, in which it creates that log anew from time to time."""
        assert self.path
        disk.sync(os.path.dirname(self.path))

    def close(self) -> None:
        try:
            with contextlib.suppress(duckdb.Error):
                self.con.close()
        finally:
            if self._lock:
                self._lock.release()
                self._lock = None
