"""Runs chunks as Ray tasks that decode, advance the clock and aggregate. They keep nothing, so Ray can run one again."""

from __future__ import annotations

import dataclasses
import logging
import signal
import threading
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..checkpoint.clock import WatermarkState
from ..errors import UbikError, describe, missing_extra
from ..formats.decoder import Decoded
from .executors import Outcome, WorkerFactory
from .watermarks import Task, advance
from .worker import ChunkResult, Worker

try:
    import ray
except ImportError:
    raise missing_extra("ray", "executor='ray'") from None

RETRIES = 20
_workers: dict[str, dict[str, Worker]] = {}  # by setup and stream


@dataclass(frozen=True)
class Setup:
    """A worker factory, with the token under which a Ray process caches the workers that it has made."""

    factory: WorkerFactory
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def worker(self, stream: str) -> Worker:
        if self.token not in _workers and len(_workers) > 3:
            for worker in _workers.pop(next(iter(_workers))).values():
                worker.close()
        own = _workers.setdefault(self.token, {})
        if stream not in own:
            own[stream] = self.factory.worker(stream)
        return own[stream]


def _decode(setup: Setup, task: Task) -> Decoded:
    return setup.worker(task.stream).decode(task.chunk)


def _advance(clock: WatermarkState, task: Task, decoded: Decoded) -> WatermarkState:
    return advance(clock, task, decoded)[0]


def _aggregate(setup: Setup, clock: WatermarkState, task: Task, decoded: Decoded) -> ChunkResult:
    return setup.worker(task.stream).compute(task.chunk, decoded, advance(clock, task, decoded)[1])


def connect() -> None:
    """Connect to the cluster that Ray finds, or else to a local one that it starts."""
    if ray.is_initialized():
        return
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(log_to_driver=False, logging_level=logging.ERROR, include_dashboard=False)
    except Exception as error:
        raise UbikError("RUNTIME_ERROR", f"Ray cannot start: {describe(error)}", "Check RAY_ADDRESS.") from error
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


class Steps(NamedTuple):
    """References to a task, the clock before it, its rows, and the clock after."""

    task: Any
    before: Any
    decoded: Any
    after: Any


class Cluster:
    """The executor that runs workers on Ray."""

    def __init__(self, factory: WorkerFactory, sequential: Mapping[str, Worker]) -> None:
        connect()
        self.capacity = 2 * max(1, int(ray.cluster_resources().get("CPU", 1))) + 2
        self._setup: Any = ray.put(Setup(factory))
        self._sequential = sequential
        remote: Any = ray.remote(max_retries=RETRIES)
        self._decode, self._advance, self._aggregate = (remote(step).remote for step in (_decode, _advance, _aggregate))
        self._clocks: dict[str, Any] = {}

    def restart(self, stream: str, clock: WatermarkState) -> None:
        self._clocks[stream] = ray.put(clock)

    def submit(self, task: Task) -> Callable[[], Outcome]:
        payload: Any = task.chunk.payload
        if isinstance(getattr(payload, "data", None), memoryview):
            payload = dataclasses.replace(payload, data=bytes(payload.data))
        sent = ray.put(dataclasses.replace(task, chunk=dataclasses.replace(task.chunk, payload=payload)))
        before, decoded = self._clocks[task.stream], self._decode(self._setup, sent)
        after = self._clocks[task.stream] = self._advance(before, sent, decoded)
        return self._compute(task, Steps(sent, before, decoded, after))

    def _compute(self, task: Task, steps: Steps) -> Callable[[], Outcome]:
        sent, before, decoded, after = steps
        if sequential := self._sequential.get(task.stream):

            def outcome() -> Outcome:
                clock, rows = get([before, decoded])
                clock, timed = advance(clock, task, rows)
                return clock, sequential.compute(task.chunk, rows, timed)

            return outcome
        partial = self._aggregate(self._setup, before, sent, decoded)
        return lambda: get([after, partial])

    def close(self) -> None:
        self._clocks, self._setup = {}, None


def get(references: list[Any]) -> Any:
    try:
        return tuple(ray.get(references))
    except ray.exceptions.RayError as error:
        raise failure(cause_of(error)) from error


def cause_of(error: BaseException) -> BaseException:
    while isinstance(error, ray.exceptions.RayTaskError):
        error = error.cause
    return error


def failure(cause: BaseException) -> UbikError:
    if isinstance(cause, UbikError):
        return cause
    hint = "Every node needs this release of ubik-duck. Run again to resume."
    return UbikError("RUNTIME_ERROR", f"A Ray task failed: {describe(cause)}", hint)
