"""The same three steps as on threads, as Ray tasks. They keep nothing, so Ray can run one again if its worker dies."""

from __future__ import annotations

import dataclasses
import logging
import signal
import threading
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..checkpoint.progress import Clock
from ..errors import UbikError, describe, missing_extra
from ..formats.decoder import Decoded
from ..formats.schema import Schema
from ..operators.program import Program
from .executors import Outcome
from .watermarks import Task, advance
from .worker import ChunkResult, Worker

try:
    import ray
except ImportError:
    raise missing_extra("ray", "executor='ray'") from None

_RETRIES = 20
_workers: dict[str, Worker] = {}


@dataclass(frozen=True)
class _Setup:
    program: Program
    schema: Schema
    skips: bool
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def worker(self) -> Worker:
        if self.token not in _workers:
            if len(_workers) > 3:
                _workers.pop(next(iter(_workers))).close()
            _workers[self.token] = Worker(self.program, self.schema, skips=self.skips)
        return _workers[self.token]


def _decode(setup: _Setup, task: Task) -> Decoded:
    return setup.worker().decode(task.chunk)


def _advance(clock: Clock, task: Task, decoded: Decoded) -> Clock:
    return advance(clock, task, decoded)[0]


def _aggregate(setup: _Setup, clock: Clock, task: Task, decoded: Decoded) -> ChunkResult:
    return setup.worker().compute(task.chunk, decoded, advance(clock, task, decoded)[1])


def _connect() -> None:
    """To the cluster that Ray finds, or else to a local one that it starts."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(log_to_driver=False, logging_level=logging.ERROR, include_dashboard=False)
    except Exception as error:
        raise UbikError("RUNTIME_ERROR", f"Ray cannot start: {describe(error)}", "Check RAY_ADDRESS.") from error
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


class Cluster:
    def __init__(self, program: Program, schema: Schema, *, skips: bool, sequential: Worker | None) -> None:
        if not ray.is_initialized():
            _connect()
        self.capacity = 2 * max(1, int(ray.cluster_resources().get("CPU", 1))) + 2
        self._setup: Any = ray.put(_Setup(program, schema, skips))
        self._sequential = sequential
        remote: Any = ray.remote(max_retries=_RETRIES)
        self._decode, self._advance, self._aggregate = (remote(step).remote for step in (_decode, _advance, _aggregate))
        self._clock: Any = None

    def restart(self, clock: Clock) -> None:
        self._clock = ray.put(clock)

    def submit(self, task: Task) -> Callable[[], Outcome]:
        payload: Any = task.chunk.payload
        if isinstance(getattr(payload, "data", None), memoryview):
            payload = dataclasses.replace(payload, data=bytes(payload.data))
        sent = ray.put(dataclasses.replace(task, chunk=dataclasses.replace(task.chunk, payload=payload)))
        before, decoded = self._clock, self._decode(self._setup, sent)
        after = self._clock = self._advance(before, sent, decoded)
        if sequential := self._sequential:

            def outcome() -> Outcome:
                clock, rows = _get([before, decoded])
                clock, timed = advance(clock, task, rows)
                return clock, sequential.compute(task.chunk, rows, timed)

            return outcome
        partial = self._aggregate(self._setup, before, sent, decoded)
        return lambda: _get([after, partial])

    def close(self) -> None:
        self._clock = self._setup = None


def _get(references: list[Any]) -> Any:
    try:
        return tuple(ray.get(references))
    except ray.exceptions.RayError as error:
        cause: Any = error
        while isinstance(cause, ray.exceptions.RayTaskError):
            cause = cause.cause
        if isinstance(cause, UbikError):
            raise cause from None
        hint = "Every node needs this release of ubik-duck. Run again to resume."
        raise UbikError("RUNTIME_ERROR", f"A Ray task failed: {describe(cause)}", hint) from error
