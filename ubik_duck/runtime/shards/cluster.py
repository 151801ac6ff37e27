"""Workers on Ray that split their partial states by key. The driver passes only references on to the shards."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Protocol, TypeVar

import duckdb
import pyarrow as pa

from ...checkpoint.clock import WatermarkState
from ...formats.decoder import Decoded
from ...operators.base import PartialSql
from ...operators.program import Program
from ..executors import Outcome, WorkerFactory
from ..on_ray import RETRIES, Cluster, Setup, Steps, get, ray
from ..watermarks import Task, advance
from ..worker import ExchangeOutput
from .actors import Actors
from .parcels import Parcel, is_routed
from .placement import Placement
from .shard import require_engine

T = TypeVar("T")


class Shards(Protocol):
    """What the workers need of a job's shards."""

    placement: Placement

    @property
    def actors(self) -> Actors: ...

    @property
    def epoch(self) -> int: ...

    def retried(self, action: Callable[[], T]) -> T: ...


def _ship(
    setup: Setup,
    count: int,
    engine: str,
    clock: WatermarkState,
    task: Task,
    decoded: Decoded,
    *seen: Mapping[str, pa.Table],
) -> list[Any]:
    """Return the chunk's result, and a parcel for each shard."""
    require_engine(engine)
    worker = setup.worker(task.stream)
    worker.forget_uncommitted()
    for keys in seen:
        worker.remember(keys)
    result = worker.compute(task.chunk, decoded, advance(clock, task, decoded)[1])
    routed = {name: result.partials.pop(name) for name, table in list(result.partials.items()) if is_routed(table)}
    size = sum(table.get_total_buffer_size() for table in routed.values())
    result.exchanged = ExchangeOutput(sum(map(len, routed.values())), size // count)
    return [result, *Parcel(routed).split(count)]


def _only_keys(program: Program) -> Program:
    """Return a program that gives the keys of each deduplication, and nothing else."""
    needed = {name for name, step in program.steps.items() if step.reads}
    for name, step in reversed(program.steps.items()):
        needed.update(step.inputs if name in needed else ())
    steps: dict[str, PartialSql] = {name: step for name, step in program.steps.items() if name in needed}
    return replace(program, steps=steps)


class ShardedCluster(Cluster):
    """Workers that send to shards. A chunk to be deduplicated waits until those have said which keys they have seen."""

    def __init__(self, factory: WorkerFactory, state: Shards) -> None:
        self._state, self._count = state, state.placement.count
        self._programs = {key: state.placement.routing(program) for key, program in factory.programs.items()}
        super().__init__(replace(factory, programs=self._programs), {})
        keys_only = {key: _only_keys(program) for key, program in self._programs.items() if program.is_sequential}
        self._keys_setup = ray.put(Setup(replace(factory, programs=keys_only))) if keys_only else None
        remote: Any = ray.remote(max_retries=RETRIES, num_returns=1 + self._count)
        self._remote_ship = remote(_ship).remote
        self._uncommitted: list[list[Any]] = []  # the parcels of each chunk since `_epoch`
        self._epoch = state.epoch

    def _ship(self, setup: Any, steps: Steps, *seen: Any) -> list[Any]:
        return list(
            self._remote_ship(setup, self._count, duckdb.__version__, steps.before, steps.task, steps.decoded, *seen)
        )

    def _compute(self, task: Task, steps: Steps) -> Callable[[], Outcome]:
        if not self._programs[task.stream].is_sequential:
            shipped = self._ship(self._setup, steps)
            return lambda: _outcome(steps, shipped)
        _, *keys = self._ship(self._keys_setup, steps)
        return lambda: self._deduplicated(steps, keys)

    def _deduplicated(self, steps: Steps, keys: list[Any]) -> Outcome:
        state = self._state
        if self._epoch != state.epoch:
            self._epoch, self._uncommitted = state.epoch, []
        seen = state.retried(lambda: state.actors.ask("seen", each=[keys, *self._uncommitted]))
        shipped = self._ship(self._setup, steps, *seen)
        self._uncommitted.append(shipped[1:])
        return _outcome(steps, shipped)


def _outcome(steps: Steps, shipped: list[Any]) -> Outcome:
    clock, result = get([steps.after, shipped[0]])
    result.exchanged.parcels = shipped[1:]
    return clock, result
