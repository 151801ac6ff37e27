"""Where a run's operators keep their state, if that is the checkpoint itself. `shards/` has the other way."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from ..checkpoint import shard_files
from ..checkpoint.progress import Progress
from ..checkpoint.store import Store
from ..checkpoint.transaction import Transaction
from ..operators.base import Delta, Relation
from ..operators.graph import Graph
from ..options import Options
from ..plan.output import Plan
from .executors import Executor, Threads, WorkerFactory
from .worker import Worker

T = TypeVar("T")


class State:
    """The operators' state, in the checkpoint.

    A run calls `check` before it writes, `adopt` for each plan, and `close`. It steps the operators within `commit`.
    """

    def __init__(self, store: Store, options: Options) -> None:
        self.store, self.options = store, options

    def check(self, plan: Plan) -> None:
        if self.store.exists:
            shard_files.verify(self.store)

    def adopt(self, plan: Plan, convert: Callable[[], None]) -> None:
        """Take up a plan. `convert` brings the checkpoint's tables to its manifest."""
        self.plan = plan
        shard_files.gather(self.store)
        convert()
        shard_files.remove_unused(self.store.shards_folder, None)

    def executor(self, factory: WorkerFactory, sequential: Mapping[str, Worker]) -> Executor:
        if self.options.executor == "local":
            return Threads(factory, self.options.threads, sequential)
        from .on_ray import Cluster

        return Cluster(factory, sequential)

    def commit(self, parcels: Sequence[Sequence[Any]] = ()) -> contextlib.AbstractContextManager[Progress]:
        """Hold one commit of all the state. `parcels` are those that the workers have for the shards."""
        return self.store.commit()

    def step(self, tx: Transaction, arrived: Mapping[str, str]) -> Mapping[str, Delta]:
        return self.plan.graph.step(tx, arrived)

    def current(self, tx: Transaction, graph: Graph) -> Relation | None:
        """Within a commit, return the results that are open after its steps, of the part of the plan for one output."""
        return graph.current(tx)

    def closing_times(self) -> dict[str, int]:
        return self.plan.graph.closing_times(Transaction(self.store))

    def pass_open_windows(self, reason: str) -> bool:
        """Within a commit, move each watermark past all that waits for it. Return whether one had to move."""
        streams = self.store.progress.streams
        behind = {key: time for key, time in self.closing_times().items() if time > streams[key].clock.closed}
        for key, time in behind.items():
            streams[key].clock = streams[key].clock.forced(time, reason)
        return bool(behind)

    def retried(self, action: Callable[[], T]) -> T:
        """Do an action, and again if a shard is lost meanwhile. It may commit, once, as its last act."""
        return action()

    def held_still(self) -> contextlib.AbstractContextManager[object]:
        """Keep the state as it is for a reader, on any thread."""
        return contextlib.nullcontext()

    def show_shards(self, store: Store) -> contextlib.AbstractContextManager[None]:
        """Let a reader's store read the sharded tables."""
        return shard_files.attached(store)

    def close(self) -> None:
        pass
