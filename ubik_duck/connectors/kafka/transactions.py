"""A job's transactional producer. After any failure it is given up, and the next one settles what it left open."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from typing import Any

from ..sink import Delivery
from .client import TIMEOUT, Clients, failure, kafka, within
from .encoding import Message

_SECONDS = 1.6 * TIMEOUT  # a cluster's first transaction also waits for its internal topics to be made
_HEADER = "ubik-delivery"
ANY_PARTITION = -1
TOO_LARGE = ("MSG_SIZE_TOO_LARGE", "RECORD_LIST_TOO_LARGE")


class TooLarge(Exception):
    """The producer has refused a message that is over its own limit."""

    def __init__(self, message: Message) -> None:
        self.message = message


class Transactions:
    def __init__(self, clients: Clients, job: str, partitioner: str, settings: Mapping[str, Any]) -> None:
        self._clients = clients
        refusals: list[Any] = []  # the callback must not hold `self`, or the producer would outlive it
        self._refusals, self._is_open = refusals, False
        reports = {"delivery.report.only.error": True, "on_delivery": lambda _, message: refusals.append(message)}
        overrides = {"transactional.id": f"ubik-{job}", **reports, **settings}
        self._producer = clients.producer({"partitioner": partitioner}, overrides)

    def fence(self) -> None:
        """End what an earlier producer of the job left open, and keep it from writing again."""
        within(_SECONDS, self._producer.init_transactions)

    def commit(
        self,
        messages: Iterable[Message],
        headers: list[tuple[str, bytes]],
        group: Any,
        count: int,
        partition: int = ANY_PARTITION,
    ) -> None:
        """Commit the messages, and `count` as the offset of the consumer `group`, or neither."""
        producer, topic = self._producer, self._clients.address.topics[0]
        within(_SECONDS, lambda _: producer.begin_transaction())
        self._is_open = True
        for value, key in messages:
            try:
                producer.produce(topic, value, key, partition, headers=headers)
            except BufferError:
                self._flush()
                producer.produce(topic, value, key, partition, headers=headers)
            except kafka.KafkaException as caught:
                raise TooLarge((value, key)) if caught.args[0].name() in TOO_LARGE else caught from None
        self._flush()
        offsets = [self._clients.at(0, count)]
        within(_SECONDS, producer.send_offsets_to_transaction, offsets, group.consumer_group_metadata())
        within(_SECONDS, producer.commit_transaction)
        self._is_open = False

    def _flush(self) -> None:
        """Wait until the broker has every message. A slow one may take as long as it needs, but a silent one may not."""
        least, deadline = len(self._producer), time.monotonic() + _SECONDS
        while (waiting := self._producer.flush(0.1)) and not self._refusals:
            if waiting < least:
                least, deadline = waiting, time.monotonic() + _SECONDS
            if time.monotonic() > deadline:
                raise failure(kafka.KafkaError._TIMED_OUT, "the broker does not take the results")
        if self._refusals:
            raise kafka.KafkaException(self._refusals[0].error())

    def causes(self) -> list[Any]:
        """Return why the transaction failed. The call that finds it out may report only a consequence."""
        try:
            self._producer.poll(0)
            if self._is_open:  # this is refused, with the error that spoiled the open one
                within(0.5, lambda _: self._producer.begin_transaction())
        except kafka.KafkaException as caught:
            return [*map(kafka.Message.error, self._refusals), caught.args[0]]
        return list(map(kafka.Message.error, self._refusals))

    def too_large(self) -> set[Message]:
        """Return the messages that were refused for their size, or for that of their batch."""
        self._producer.poll(0)
        return {(each.value(), each.key()) for each in self._refusals if each.error().name() in TOO_LARGE}

    def close(self) -> None:
        """Abort an open transaction, which would hold up the topic's readers until it timed out."""
        producer, self._producer = self._producer, None
        if self._is_open:
            producer.abort_transaction(TIMEOUT)


def headers(delivery: Delivery) -> list[tuple[str, bytes]]:
    """Return the headers of a delivery's messages, which say how many results the job has sent with it."""
    return [(_HEADER, f"{delivery.job}:{delivery.end}".encode())]


def count_in_headers(
    clients: Clients, committed: Any, uncommitted: Any, partitions: list[int], delivery: Delivery
) -> int:
    """Return how many of the job's results a topic has, for when the broker has forgotten the group's offset.

    The job's own transactions must have been settled. The two consumers differ in their isolation level.
    """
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
