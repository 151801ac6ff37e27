"""Runs chunks side by side and hands back their outcomes in source order."""

from __future__ import annotations

import os
import queue
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

from ..checkpoint.progress import Clock
from ..formats.decoder import Decoded
from .watermarks import Task, Timed, advance
from .worker import ChunkResult, Worker

Outcome = tuple[Clock, ChunkResult]
_MOST_THREADS = 8  # the driver can feed no more, and each costs memory


class Executor(Protocol):
    capacity: int  # how many chunks may be under way

    def restart(self, clock: Clock) -> None:
        """Sets the clock for the next chunk. None may be under way."""

    def submit(self, task: Task) -> Callable[[], Outcome]:
        """Starts on a chunk, and gives the function that waits for it."""

    def close(self) -> None: ...


class Threads:
    """With `sequential`, that worker aggregates each chunk only when its outcome is asked for."""

    def __init__(
        self, make_worker: Callable[[], Worker], threads: int | None, sequential: Worker | None = None
    ) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        count = threads or min(cores, _MOST_THREADS)
        self.capacity = count + 2
        self._pool = ThreadPoolExecutor(count, "ubik-worker")
        self._make_worker, self._sequential = make_worker, sequential
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        self._clock: Future[Clock] = Future()

    def restart(self, clock: Clock) -> None:
        self._clock = Future()
        self._clock.set_result(clock)

    def submit(self, task: Task) -> Callable[[], Outcome]:
        before, self._clock = self._clock, Future()
        future = self._pool.submit(self._work, task, before, self._clock)

        def outcome() -> Outcome:
            clock, done = future.result()
            if isinstance(done, ChunkResult):
                return clock, done
            assert self._sequential
            return clock, self._sequential.compute(task.chunk, *done)

        return outcome

    def _work(
        self, task: Task, before: Future[Clock], after: Future[Clock]
    ) -> tuple[Clock, ChunkResult | tuple[Decoded, Timed]]:
        worker = None
        try:
            try:
                worker = self._idle.get_nowait()
            except queue.Empty:
                worker = self._make_worker()
            decoded = worker.decode(task.chunk)
            clock, timed = advance(before.result(), task, decoded)
            after.set_result(clock)
            return clock, (decoded, timed) if self._sequential else worker.compute(task.chunk, decoded, timed)
        finally:
            after.cancel()
            if worker:
                self._idle.put(worker)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        while not self._idle.empty():
            self._idle.get().close()
