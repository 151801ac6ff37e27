"""The shards as Ray actors. Ray places them, restarts them and moves their data."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from ..on_ray import RETRIES, cause_of, connect, failure, ray
from .shard import Shard, ShardLostError

_LOSSES = (ShardLostError, ray.exceptions.RayActorError, ray.exceptions.ObjectLostError)
Each = Sequence[Sequence[Any]]  # for each further argument of a call, every shard's own


class ShardActor:
    def __init__(self) -> None:
        self.shard = Shard()

    def perform(self, calls: Sequence[tuple[str, int]], *args: Any) -> Any:
        """Call methods in turn. Each takes so many of the arguments, which are in one list because Ray fetches only those."""
        remaining = iter(args)
        return [getattr(self.shard, method)(*itertools.islice(remaining, count)) for method, count in calls][-1]


class Actors:
    """The driver's handle on all the shards.

    A message costs the driver as much as thousands of rows, so calls that have no answer wait for one that has.
    """

    def __init__(self, count: int) -> None:
        connect()
        # They hold no processor, which would starve the workers that they wait for. They ask for a byte of memory,
        # because Ray places an actor that asks for nothing at random, whatever its strategy.
        placement: dict[str, Any] = {"num_cpus": 0, "memory": 1, "scheduling_strategy": "SPREAD"}
        remote: Any = ray.remote(max_restarts=-1, max_task_retries=RETRIES, **placement)
        kind = remote(ShardActor)
        self._actors = [kind.remote() for _ in range(count)]
        self._told: list[tuple[str, Sequence[Any], Each]] = []
        self.cores_each = max(1, int(ray.cluster_resources().get("CPU", 1)) // count)

    def tell(self, method: str, *args: Any, each: Each = ()) -> None:
        self._told.append((method, args, each))

    def drop_unsent(self) -> None:
        self._told = []

    def _send(self, returns: int = 1) -> list[Any]:
        """Send calls to the shards, and return references to the last one's answers."""
        told, self._told = self._told, []
        calls = [(method, len(args) + len(each)) for method, args, each in told]
        return [
            (actor.perform.options(num_returns=returns) if returns > 1 else actor.perform).remote(
                calls, *(arg for _, args, each in told for arg in (*args, *(own[number] for own in each)))
            )
            for number, actor in enumerate(self._actors)
        ]

    def ask(self, method: str, *args: Any, each: Each = ()) -> list[Any]:
        self.tell(method, *args, each=each)
        try:
            return list(ray.get(self._send()))
        except ray.exceptions.RayError as error:
            cause = cause_of(error)
            raise (ShardLostError(cause) if isinstance(cause, _LOSSES) else failure(cause)) from error

    def exchange(self, source: str, receiver: str) -> list[list[Any]]:
        """Return each shard's parcels for each shard, as references."""
        self.tell("send_to_each", source, receiver)
        count = len(self._actors)
        return [sent if count > 1 else [sent] for sent in self._send(returns=count)]

    def close(self) -> None:
        for actor in self._actors if ray.is_initialized() else ():
            ray.kill(actor)
