"""Runs chunks side by side and hands back their outcomes in source order."""

from __future__ import annotations

import os
import queue
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

from ..formats.decoder import Decoded
from .clock import Clock, Timed, Turn, advance
from .worker import Partial, Worker

Outcome = tuple[Clock, Partial]
_MOST_THREADS = 8  # the driver can feed no more, and each costs memory


class Executor(Protocol):
    capacity: int  # how many chunks may be under way

    def restart(self, clock: Clock) -> None:
        """Sets the clock for the next chunk. None may be under way."""

    def submit(self, turn: Turn) -> Callable[[], Outcome]:
        """Starts on a chunk, and gives the function that waits for it."""

    def close(self) -> None: ...


class Threads:
    """With `in_order`, that worker aggregates each chunk only when its outcome is asked for."""

    def __init__(self, make_worker: Callable[[], Worker], threads: int | None, in_order: Worker | None = None) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        count = threads or min(cores, _MOST_THREADS)
        self.capacity = count + 2
        self._pool = ThreadPoolExecutor(count, "ubik-worker")
        self._make_worker, self._in_order = make_worker, in_order
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        self._clock: Future[Clock] = Future()

    def restart(self, clock: Clock) -> None:
        self._clock = Future()
        self._clock.set_result(clock)

    def submit(self, turn: Turn) -> Callable[[], Outcome]:
        before, self._clock = self._clock, Future()
        task = self._pool.submit(self._work, turn, before, self._clock)

        def outcome() -> Outcome:
            clock, done = task.result()
            if isinstance(done, Partial):
                return clock, done
            assert self._in_order
            return clock, self._in_order.aggregate(turn.chunk, *done)

        return outcome

    def _work(
        self, turn: Turn, before: Future[Clock], after: Future[Clock]
    ) -> tuple[Clock, Partial | tuple[Decoded, Timed]]:
        worker = None
        try:
            try:
                worker = self._idle.get_nowait()
            except queue.Empty:
                worker = self._make_worker()
            decoded = worker.decode(turn.chunk)
            clock, timed = advance(before.result(), turn, decoded)
            after.set_result(clock)
            return clock, (decoded, timed) if self._in_order else worker.aggregate(turn.chunk, decoded, timed)
        finally:
            after.cancel()
            if worker:
                self._idle.put(worker)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        while not self._idle.empty():
            self._idle.get().close()
