"""Runs chunks side by side and hands back their outcomes in the order in which they were read."""

from __future__ import annotations

import os
import queue
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Protocol

from ..checkpoint.clock import WatermarkState
from ..checkpoint.store import Store
from ..formats.decoder import Decoded
from ..operators.program import Program
from ..schema.fields import ReadSchema
from .watermarks import Task, TimedRows, advance
from .worker import ChunkResult, Worker

Outcome = tuple[WatermarkState, ChunkResult]
_MOST_THREADS = 8  # the driver can feed no more, and each costs memory


@dataclass(frozen=True)
class WorkerFactory:
    """All that it takes to make a worker for any stream, here or on another machine."""

    programs: Mapping[str, Program]
    wanted: Mapping[str, ReadSchema]
    skipping: frozenset[str]  # the streams whose bad rows are set aside

    def worker(self, stream: str, store: Store | None = None) -> Worker:
        program = self.programs[stream]
        if store:  # its database has the functions already
            program = replace(program, functions=())
        return Worker(program, self.wanted[stream], skips=stream in self.skipping, store=store)


class Executor(Protocol):
    """Runs the workers on chunks, several at a time."""

    capacity: int  # how many chunks may be under way

    def restart(self, stream: str, clock: WatermarkState) -> None:
        """Set the clock for a stream's next chunk. None of its chunks may be under way."""

    def submit(self, task: Task) -> Callable[[], Outcome]:
        """Start on a chunk, and return the function that waits for it."""

    def close(self) -> None: ...


class Threads:
    """The executor that runs workers on a pool of threads.

    A stream's worker in `sequential` aggregates each chunk only when its outcome is asked for.
    """

    def __init__(self, factory: WorkerFactory, threads: int | None, sequential: Mapping[str, Worker]) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        count = threads or min(cores, _MOST_THREADS)
        self.capacity = count + 2
        self._pool = ThreadPoolExecutor(count, "ubik-worker")
        self._factory, self._sequential = factory, sequential
        self._idle = {stream: queue.SimpleQueue[Worker]() for stream in factory.programs}
        self._clocks: dict[str, Future[WatermarkState]] = {}

    def restart(self, stream: str, clock: WatermarkState) -> None:
        self._clocks[stream] = Future()
        self._clocks[stream].set_result(clock)

    def submit(self, task: Task) -> Callable[[], Outcome]:
        before, self._clocks[task.stream] = self._clocks[task.stream], Future()
        future = self._pool.submit(self._work, task, before, self._clocks[task.stream])

        def outcome() -> Outcome:
            clock, done = future.result()
            if isinstance(done, ChunkResult):
                return clock, done
            return clock, self._sequential[task.stream].compute(task.chunk, *done)

        return outcome

    def _work(
        self, task: Task, before: Future[WatermarkState], after: Future[WatermarkState]
    ) -> tuple[WatermarkState, ChunkResult | tuple[Decoded, TimedRows]]:
        worker, idle = None, self._idle[task.stream]
        try:
            try:
                worker = idle.get_nowait()
            except queue.Empty:
                worker = self._factory.worker(task.stream)
            decoded = worker.decode(task.chunk)
            clock, timed = advance(before.result(), task, decoded)
            after.set_result(clock)
            if task.stream in self._sequential:
                return clock, (decoded, timed)
            return clock, worker.compute(task.chunk, decoded, timed)
        finally:
            after.cancel()
            if worker:
                idle.put(worker)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        for idle in self._idle.values():
            while not idle.empty():
                idle.get().close()
