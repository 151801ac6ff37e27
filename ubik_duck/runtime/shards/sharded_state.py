"""The driver's side of a sharded job: it steps the graph across the shards, and makes each commit one."""

from __future__ import annotations

import contextlib
import shutil
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import duckdb
import pyarrow as pa

from ...checkpoint import shard_files
from ...checkpoint.progress import Cursors, Progress
from ...checkpoint.store import Store
from ...checkpoint.transaction import Transaction
from ...duck.engine import registered
from ...errors import UbikError, describe, reported_as
from ...operators.base import Delta, Operator, Relation, latest
from ...operators.graph import Graph
from ...options import Options
from ...plan.output import Plan
from ..executors import Executor, WorkerFactory
from ..state import State
from ..worker import Worker
from .actors import Actors
from .cluster import ShardedCluster
from .passes import Pass
from .placement import Placement
from .shard import Assignment, ShardLostError

T = TypeVar("T")
_ATTEMPTS = 10


class ShardedState(State):
    def __init__(self, store: Store, options: Options) -> None:
        super().__init__(store, options)
        self._count = options.shard_count
        self._actors: Actors | None = None
        self._is_open = self._is_committing = False
        self._lock = threading.RLock()
        self._from_workers: Sequence[Sequence[Any]] = ()
        if not store.path:
            weakref.finalize(store, shutil.rmtree, store.shards_folder, ignore_errors=True)

    @property
    def actors(self) -> Actors:
        self._actors = self._actors or Actors(self._count)
        return self._actors

    def _new_fence(self) -> shard_files.Fence:
        """Shut earlier actors out, and prove that the present ones see the storage."""
        with reported_as("USAGE", "The checkpoint needs a folder that can be written to."):
            fence = shard_files.Fence(self.store.shards_folder)
        self.actors.ask("check", fence, self.store.shards_folder, duckdb.__version__)
        return fence

    def check(self, plan: Plan) -> None:
        super().check(plan)
        if Placement(plan.graph, self._count).layout:
            try:
                self._new_fence()
            finally:
                store = self.store
                shard_files.remove_unused(store.shards_folder, store.progress.shards if store.exists else None)

    def adopt(self, plan: Plan, convert: Callable[[], None]) -> None:
        """Take up a plan. State passes through the checkpoint if its columns or the way that it is split change."""
        with self._lock:
            self._close_files()
            store, self.plan, self.placement = self.store, plan, Placement(plan.graph, self._count)
            layout = self.placement.layout
            is_kept = all(table in store.manifest for table in plan.manifest if table.name in store.sharded_tables)
            if store.progress.shards != layout or not is_kept:
                shard_files.gather(store)
            convert()
            if layout and not store.progress.shards:
                shard_files.scatter(store, layout, self.placement.sharded)
            shard_files.remove_unused(store.shards_folder, store.progress.shards)
            if layout:
                self.retried(lambda: None)

    def _open_files(self) -> None:
        options = Options(
            memory_limit=self.options.memory_limit, threads=self.options.threads or self.actors.cores_each
        )
        assignment = Assignment(self.placement, self.plan.any_program, options, self._new_fence(), self.epoch)
        self.actors.ask("open", assignment, each=[shard_files.paths(self.store)])
        self._is_open = True

    @property
    def epoch(self) -> int:
        assert self.store.progress.shards
        return self.store.progress.shards.epoch

    def executor(self, factory: WorkerFactory, sequential: Mapping[str, Worker]) -> Executor:
        return ShardedCluster(factory, self) if self.store.sharded_tables else super().executor(factory, sequential)

    def retried(self, action: Callable[[], T]) -> T:
        """Do an action, and again if a shard is lost.

        Every shard goes back to the last commit first, for the lost one's work has reached the others.
        """
        if self._is_committing or not self.store.progress.shards:
            return action()
        for _ in range(_ATTEMPTS):
            try:
                with self._lock:
                    if not self._is_open:
                        self._open_files()
                return action()
            except ShardLostError as error:
                self._is_open, loss = False, error
        hint = "If it runs out of memory, set memory_limit or more shards. Run again to resume."
        raise UbikError("RUNTIME_ERROR", f"A shard was lost {_ATTEMPTS} times in a row: {describe(loss)}", hint)

    @contextlib.contextmanager
    def commit(self, parcels: Sequence[Sequence[Any]] = ()) -> Iterator[Progress]:
        with self._lock, self.store.commit() as progress:
            if not (layout := progress.shards):
                yield progress
                return
            epoch, self._from_workers = shard_files.next_epoch(layout.epoch), parcels
            self._is_open, self._is_committing = False, True
            try:
                self.actors.tell("begin", epoch)
                yield progress
                cursors, counts = zip(*self.actors.ask("commit"), strict=True)
            finally:
                self._is_committing, self._from_workers = False, ()
                self.actors.drop_unsent()
            layout.epoch = epoch
            progress.cursors |= _greatest(cursors)
            progress.state_rows |= {name: sum(each.get(name, 0) for each in counts) for name in layout.tables}
        self._is_open = True

    def step(self, tx: Transaction, arrived: Mapping[str, str]) -> Mapping[str, Delta]:
        if not tx.progress.shards:
            return super().step(tx, arrived)
        self.actors.tell("start", tx.cause, tx.progress.batch, _skips(tx), each=self._from_workers)
        tx.later(lambda: self._settle(tx))
        return self._walk(Pass(self.placement, tx, arrived, only_looks=False), self.plan.graph)

    def _settle(self, tx: Transaction) -> None:
        self.actors.tell("settle")
        if tx.sieve:
            tx.failed += (failed for own in self.actors.ask("take_failed") for failed in own)

    def current(self, tx: Transaction, graph: Graph) -> Relation | None:
        if not tx.progress.shards:
            return super().current(tx, graph)
        self.actors.tell("start", None, tx.progress.batch, _skips(tx))
        tx.later(lambda: self._settle(tx))
        return self._walk(Pass(self.placement, tx, {}, only_looks=True), graph)[graph.operators[-1].name].rows

    def _walk(self, here: Pass, graph: Graph) -> Mapping[str, Delta]:
        """Run each operator where it is placed, and return what those in the driver give. Each result's last is there."""
        sharded = self.placement.sharded
        for operator in graph.operators:
            sources = [source for source in operator.inputs if self.placement.travels(source, operator)]
            if operator.name in sharded:
                sent = [own for source in sources for own in self._for_shards(here, source, operator.name)]
                self.actors.tell("run", operator.name, each=sent)
            else:
                parcels = [own for source in sources for own in self.actors.ask("send", source, operator.name)]
                here.run(operator.name, parcels)
        return here.deltas

    def _for_shards(self, here: Pass, source: str, receiver: str) -> list[list[Any]]:
        if source in self.placement.sharded:
            return self.actors.exchange(source, receiver)
        return [here.pack(source, receiver).split(self._count)]

    def closing_times(self) -> dict[str, int]:
        def ask(operator: Operator, wanted: int | None) -> Sequence[int | None]:
            if operator.name not in self.placement.sharded:
                return operator.closing_times(Transaction(self.store), wanted)
            answers = self.actors.ask("closing_times", operator.name, wanted)
            return [latest(*times) for times in zip(*answers, strict=True)]

        return self.retried(lambda: self.plan.graph.asked_of_streams(ask))

    def held_still(self) -> contextlib.AbstractContextManager[object]:
        return self._lock

    @contextlib.contextmanager
    def show_shards(self, store: Store) -> Iterator[None]:
        if not self._actors:
            with super().show_shards(store):
                yield
            return
        with self._lock, contextlib.ExitStack() as stack:
            shards = self.retried(lambda: self.actors.ask("tables")) if store.sharded_tables else []
            for name in store.sharded_tables:
                rows = pa.concat_tables(tables[name].table for tables in shards)
                stack.enter_context(registered(store.con, f"__ubik_{name}", rows))
                store.show_sharded(name, f"SELECT {shards[0][name].select_list()} FROM __ubik_{name}")
            yield

    def _close_files(self) -> None:
        if self._actors:
            with contextlib.suppress(ShardLostError):
                self._actors.ask("close", self.epoch if self._is_open else None)
        self._is_open = False

    def close(self) -> None:
        with self._lock, contextlib.ExitStack() as stack:
            if self._actors:
                stack.callback(setattr, self, "_actors", None)
                stack.callback(self._actors.close)
                with contextlib.suppress(UbikError):
                    self._close_files()


def _skips(tx: Transaction) -> bool | None:
    return tx.sieve.skips if tx.sieve else None


def _greatest(of_shards: Sequence[Cursors]) -> Cursors:
    """Merge the shards' cursors. They agree on watermarks and batches, and of any other number the greatest is safe."""
    merged: Cursors = {}
    for cursors in of_shards:
        for name, cursor in cursors.items():
            own = merged.setdefault(name, {})
            own |= {key: max(number, own.get(key, number)) for key, number in cursor.items()}
    return merged
