"""One shard. It runs what the driver tells it to, on its own file, and knows nothing of Ray."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import duckdb
import pyarrow as pa

from ...checkpoint import migrate
from ...checkpoint.progress import Cursors
from ...checkpoint.shard_files import Fence, ShardFile
from ...checkpoint.transaction import Cause, Failed, Transaction
from ...duck.quoting import same_keys
from ...duck.results import Results
from ...errors import UbikError, row_failures
from ...operators.program import Program
from ...options import Options
from ..sieve import Sieve
from .parcels import Parcel, joined_states
from .passes import Pass
from .placement import Placement


class ShardLostError(Exception):
    """An actor has died, or has been restarted and so has forgotten its work."""


def require_engine(engine: str) -> None:
    """Refuse a version of DuckDB other than the driver's, which might hash a key to another shard."""
    if duckdb.__version__ != engine:
        message = f"The Ray node {socket.gethostname()} has DuckDB {duckdb.__version__}, and the driver {engine}."
        raise UbikError("RUNTIME_ERROR", message, "Install the same on every node.")


@dataclass(frozen=True)
class Assignment:
    placement: Placement
    program: Program  # for its tables and functions
    options: Options  # with only the memory_limit and the threads
    fence: Fence
    epoch: int


class Shard:
    """After `open`, each commit is `begin`, some passes and `commit`. A pass is `start`, `run` and `send`, and `settle`."""

    def __init__(self) -> None:
        self._file: ShardFile | None = None
        self._commit = contextlib.ExitStack()
        self._passes: list[Pass] = []  # one may look at the state in the middle of another
        self._failed: list[Failed] = []  # since the driver last asked

    def check(self, fence: Fence, folder: str, engine: str) -> None:
        require_engine(engine)
        if not fence.holds:
            hint = "Give a checkpoint on storage that every node mounts at the same path. Nothing has been written."
            raise UbikError("USAGE", f"The Ray node {socket.gethostname()} cannot see {folder}.", hint)

    def open(self, assignment: Assignment, path: str) -> None:
        self.close(None)
        self._assignment = assignment
        self._file = ShardFile(path, assignment.options, assignment.epoch, migrate.upgrade, self._require_fence)
        assignment.program.prepare(self._file.con)

    def _require_fence(self) -> None:
        if not self._assignment.fence.holds:
            message = "Another run has taken this job's shards over, or their storage is gone."
            raise UbikError("STATE_LOCKED", message, "Run only one job on a checkpoint.")

    @contextlib.contextmanager
    def _working(self) -> Iterator[ShardFile]:
        if not self._file:
            raise ShardLostError
        with self._file.writing(), row_failures():
            yield self._file

    def begin(self, epoch: int) -> None:
        with self._working() as file:
            self._require_fence()
            self._commit.enter_context(file.undoable_commit(epoch))

    def start(self, cause: Cause | None, batch: int, skips: bool | None, *from_workers: Parcel) -> None:
        """Start a pass. With no `cause` it only reads the state, and unless `skips` is None it has a sieve."""
        with self._working() as file:
            file.progress.batch = batch
            placement = self._assignment.placement
            sieve = None if skips is None else Sieve(placement.graph, self._assignment.program, skips)
            tx = Transaction(file, cause or Cause.BATCH, sieve)
            self._passes.append(Pass(placement, tx, {}, only_looks=not cause))
            self._passes[-1].take_states(from_workers)

    def run(self, operator: str, *parcels: Parcel) -> None:
        with self._working():
            self._passes[-1].run(operator, parcels)

    def send(self, source: str, receiver: str) -> Parcel:
        """Return an operator's rows for the driver."""
        with self._working():
            return self._passes[-1].pack(source, receiver)

    def send_to_each(self, source: str, receiver: str) -> Parcel | list[Parcel]:
        """Return an operator's rows as a parcel for each shard. A single one is bare, as Ray then unpacks no list."""
        parcels = self.send(source, receiver).split(self._assignment.placement.count)
        return parcels if len(parcels) > 1 else parcels[0]

    def settle(self) -> None:
        with self._working():
            (tx := self._passes.pop().tx).settle()
            self._failed += tx.failed

    def take_failed(self) -> list[Failed]:
        with self._working():
            failed, self._failed = self._failed, []
            return failed

    def commit(self) -> tuple[Cursors, dict[str, int]]:
        """Commit, and return the cursors and the number of rows in each table."""
        with self._working() as file:
            self._require_fence()
            self._commit.close()
            return file.operators_cursors, file.progress.state_rows

    def closing_times(self, operator: str, wanted: int | None) -> Sequence[int | None]:
        with self._working() as file:
            return self._assignment.placement.operators[operator].closing_times(Transaction(file), wanted)

    def seen(self, asked: Parcel, *uncommitted: Parcel) -> dict[str, pa.Table]:
        """Return for each deduplication those of a chunk's keys that an earlier chunk had."""
        with self._working() as file:
            tx, more, found = Transaction(file), joined_states(each.states for each in uncommitted), {}
            for table in (table for table in file.manifest if table.name in asked.states):
                known = f"FROM {file.table(table.name)}"
                if table.name in more:
                    known += f" UNION ALL {table.typed(tx.borrow(more[table.name]))}"
                keys = table.typed(tx.borrow(asked.states[table.name]))
                query = f"FROM ({keys}) k SEMI JOIN ({known}) s ON {same_keys('k', 's', table.key)}"
                found[table.name] = tx.export(query).table
            tx.settle()
            return found

    def tables(self) -> dict[str, Results]:
        with self._working() as file:
            return {table.name: Transaction(file).export(f"FROM {file.table(table.name)}") for table in file.manifest}

    def close(self, epoch: int | None) -> None:
        """Close the shard's file. `epoch` is the one that the checkpoint names, if that is known."""
        file, self._file, self._passes, self._failed = self._file, None, [], []
        if not file:
            return
        with contextlib.closing(file):
            with contextlib.suppress(ShardLostError), self._commit:
                raise ShardLostError  # which rolls back a commit that is under way
            if file.epoch == epoch and self._assignment.fence.holds:
                file.fold_log()
