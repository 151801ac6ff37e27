"""State that is split among several DuckDB files, which count as one with the checkpoint.

A commit is written to each shard first, under a new epoch, and takes effect when the checkpoint names that epoch. Until
then it is only the end of a shard's log, so it is undone as a crash would undo it: the log is cut where it began.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path

import duckdb

from .. import disk
from ..duck.engine import run, value
from ..duck.quoting import literal
from ..errors import UbikError, describe
from ..options import Options
from .lock import is_held, while_readers_leave
from .progress import Cursors, Layout, Progress
from .records import Upgrade
from .store import DATABASE, SCHEMA, Store

_LOG_BYTES = 4 * 2**20  # the most that a restart replays
_EPOCH = "epoch"  # a shard's cursor: `now`, and while that is not known to count, `before` and the `log` size then
_RESTORE = "Put back the checkpoint and its .shards folder as they were together. Nothing has been changed."


def paths(store: Store) -> list[str]:
    layout = store.progress.shards
    names = (f"{number}.duckdb" for number in range(layout.count)) if layout else ()
    return [os.path.join(store.shards_folder, layout.folder, name) for name in names if layout]


def next_epoch(epoch: int) -> int:
    """Return the next commit's epoch, which is never that of one which was undone."""
    return max(epoch + 1, time.time_ns())


def _refusal(path: str, cause: str) -> UbikError:
    return UbikError("CHECKPOINT_READ_FAILED", f"The shard {path} {cause}.", _RESTORE)


def _log_to_keep(path: str, cursors: Cursors, epoch: int) -> int | None:
    """Return how many bytes of a shard's log bring it to the epoch, or None if it is there."""
    own = cursors[_EPOCH]
    if own["now"] == epoch:
        return None
    if own.get("before") == epoch:
        return own["log"]
    raise _refusal(path, f"is {'older' if own['now'] < epoch else 'newer'} than its checkpoint")


class Fence:
    """A file that names the one set of actors which may write. A node that cannot read it cannot see the storage."""

    def __init__(self, folder: str) -> None:
        self._path, self._token = os.path.join(folder, "fence"), uuid.uuid4().hex
        disk.make_folder(folder)
        Path(self._path).write_text(self._token)
        disk.sync(self._path)

    @property
    def holds(self) -> bool:
        with contextlib.suppress(OSError):
            return Path(self._path).read_text() == self._token
        return False


class ShardFile(Store):
    """One shard, open for writing. DuckDB may fold its log into the file only once the last commit is known to count."""

    def __init__(
        self, path: str, options: Options, epoch: int, upgrade: Upgrade, require_fence: Callable[[], None]
    ) -> None:
        super().__init__(path, options)
        try:
            run(self.con, "SET checkpoint_threshold = '1000TB'; PRAGMA disable_checkpoint_on_shutdown")
            self._open_at(path, epoch, upgrade, require_fence)
        except BaseException:
            self.close()
            raise

    def _open_at(self, path: str, epoch: int, upgrade: Upgrade, require_fence: Callable[[], None]) -> None:
        for _ in while_readers_leave():  # a killed job's actor outlives it for a moment
            if not is_held(path):
                break
        if not self.exists:
            raise _refusal(path, "is missing")
        self._log = disk.log_of(path)
        self.lock()
        require_fence()
        self.read(upgrade)
        if (kept := _log_to_keep(path, self.progress.cursors, epoch)) is not None:
            run(self.con, f"DETACH {DATABASE}")
            os.truncate(self._log, kept)
            self.read(upgrade)
            if self.epoch != epoch:
                raise _refusal(path, "has a commit that cannot be undone")
        self.reopen_for_writing()
        self.fold_log()

    @property
    def epoch(self) -> int:
        return self.progress.cursors[_EPOCH]["now"]

    @property
    def _size(self) -> int:
        return sum(os.path.getsize(file) for file in (self.path, self._log) if file and os.path.exists(file))

    def fold_log(self) -> None:
        """Fold the log into the file, after which the last commit cannot be undone."""
        with self.commit() as progress:
            progress.cursors[_EPOCH] = {"now": self.epoch}
        with self.writing():
            run(self.con, f"CHECKPOINT {DATABASE}")
        self._folded_size = self._size

    @contextlib.contextmanager
    def undoable_commit(self, epoch: int) -> Iterator[None]:
        """Run a commit that cutting the log undoes. The one before it must count by now."""
        if self._size > self._folded_size + _LOG_BYTES:
            self.fold_log()
        log = os.path.getsize(self._log) if os.path.exists(self._log) else 0
        with self.commit() as progress:
            progress.cursors[_EPOCH] = {"now": epoch, "before": self.epoch, "log": log}
            yield

    @property
    def operators_cursors(self) -> Cursors:
        return {name: cursor for name, cursor in self.progress.cursors.items() if name != _EPOCH}


def _attach(store: Store, path: str, name: str) -> int | None:
    """Attach a shard for reading, and return what `_log_to_keep` does."""
    assert store.progress.shards
    if not os.path.exists(path):
        raise _refusal(path, "is missing")
    for _ in while_readers_leave():
        try:
            run(store.con, f"ATTACH {literal(path)} AS {name} (TYPE duckdb, READ_ONLY)")
            progress = json.loads(value(store.con, f"SELECT progress FROM {name}.ubik.job"))
        except duckdb.Error as error:
            if not disk.is_in_use(error):
                raise _refusal(path, f"cannot be read: {describe(error)}") from error
            continue
        if progress["id"] != os.path.basename(path) + store.progress.shards.folder:
            raise _refusal(path, "is a copy of another")
        return _log_to_keep(path, progress["cursors"], store.progress.shards.epoch)
    raise UbikError("STATE_LOCKED", f"The shard {path} is in use by another process.", "Stop that first.")


def verify(store: Store) -> None:
    """Refuse a checkpoint whose shards are not all there, as it left them."""
    for path in paths(store):
        try:
            _attach(store, path, "shard")
        finally:
            run(store.con, "DETACH DATABASE IF EXISTS shard")


@contextlib.contextmanager
def attached(store: Store) -> Iterator[None]:
    """Meanwhile, have the store read each sharded table from the files, none of which is changed."""
    names = {f"shard_{number}": path for number, path in enumerate(paths(store))}
    with contextlib.ExitStack() as stack:
        for name, path in names.items():
            stack.callback(run, store.con, f"DETACH DATABASE IF EXISTS {name}")
            if (kept := _attach(store, path, name)) is not None:
                run(store.con, f"DETACH {name}")
                copy = shutil.copy(path, stack.enter_context(tempfile.TemporaryDirectory()))
                os.truncate(shutil.copy(disk.log_of(path), disk.log_of(copy)), kept)
                _attach(store, copy, name)
        for table in store.sharded_tables:
            store.show_sharded(table, " UNION ALL ".join(f"FROM {name}.ubik.{table}" for name in names))
        yield


def gather(store: Store) -> None:
    """Move all state into the checkpoint, in one commit."""
    if store.progress.shards:
        with attached(store), store.commit() as progress:
            for table in store.sharded_tables:
                run(store.con, f"INSERT INTO {SCHEMA}.{table} FROM {store.stored(table)}")
            progress.shards = None


def scatter(store: Store, layout: Layout, operators: Collection[str]) -> None:
    """Write these operators' state to new shards, and then in one commit drop it from the checkpoint."""
    whole, layout = store.progress, replace(layout, folder=uuid.uuid4().hex, epoch=next_epoch(0))
    manifest = tuple(table for table in store.manifest if table.name in layout.tables)
    cursors = {name: each for name, each in whole.cursors.items() if name in operators or name in layout.tables}
    with store.writing():
        disk.make_folder(folder := os.path.join(store.shards_folder, layout.folder))
        for number in range(layout.count):
            name = f"{number}.duckdb"
            progress = Progress({}, name + layout.folder, cursors=cursors | {_EPOCH: {"now": layout.epoch}})
            rows = {table: f"FROM {SCHEMA}.{table} {shard} = {number}" for table, shard in layout.tables.items()}
            store.write_file(os.path.join(folder, name), progress, manifest, rows)
    with store.commit():
        for table in manifest:
            run(store.con, f"CREATE OR REPLACE TABLE {SCHEMA}.{table.name} ({table.definition})")
        whole.shards = layout


def remove_unused(folder: str, layout: Layout | None) -> None:
    """Remove the shards that were gathered, and those of a scatter that was cut short."""
    if not layout:
        shutil.rmtree(folder, ignore_errors=True)
        return
    for entry in os.scandir(folder):
        if entry.is_dir() and entry.name != layout.folder:
            shutil.rmtree(entry.path, ignore_errors=True)
