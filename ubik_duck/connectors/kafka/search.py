"""Counts a job's results from the headers in a topic, for when the broker has forgotten the group's offset."""

from __future__ import annotations

from typing import Any

from ..sink import Delivery
from .client import Clients, failure, kafka

_HEADER = "ubik-delivery"
_JAVA_KEYS = "ubik-java-keys"  # on a job's first delivery, for a run that finds it there and has no receipt


def headers(delivery: Delivery) -> list[tuple[str, bytes]]:
    count = _HEADER, f"{delivery.job}:{delivery.end}".encode()
    return [count] if delivery.first else [count, (_JAVA_KEYS, delivery.job.encode())]


def began_with_java_keys(clients: Clients, uncommitted: Any, partitions: list[int], job: str) -> bool:
    ranges = (clients.read_range(uncommitted, number, *clients.bounds(uncommitted, number)) for number in partitions)
    return any((_JAVA_KEYS, job.encode()) in (message.headers() or ()) for messages in ranges for message in messages)


def search(clients: Clients, committed: Any, uncommitted: Any, partitions: list[int], delivery: Delivery) -> int:
    """The job's own transactions must have been settled. The consumers differ in their isolation level."""
    prefix, since = f"{delivery.job}:".encode(), delivery.receipt.get("since", {})

    def greatest(consumer: Any, number: int, start: int, end: int) -> int:
        messages = clients.read_range(consumer, number, start, end)
        marks = (mark for message in messages for name, mark in message.headers() or () if name == _HEADER and mark)
        return max((int(mark.removeprefix(prefix)) for mark in marks if mark.startswith(prefix)), default=0)

    count, doubtful, is_whole = 0, 0, not since
    for number in partitions:
        low, stable = clients.bounds(committed, number)
        start, high = max(low, since.get(str(number), 0)), clients.bounds(uncommitted, number)[1]
        count = max(count, greatest(committed, number, start, stable))
        # Past the start of an open transaction, a consumer cannot tell committed messages from aborted ones.
        doubtful = max(doubtful, greatest(uncommitted, number, max(start, stable), high))
        is_whole = is_whole and low == 0
    if not is_whole:
        count = max(count, delivery.first)  # what was delivered before lies further back, or was taken by retention
    if doubtful > count:
        cause = "another producer's open transaction hides whether the job's last results were committed"
        raise failure(kafka.KafkaError._IN_PROGRESS, cause)
    return count
