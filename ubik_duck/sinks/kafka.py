"""A Kafka topic. Each delivery is one transaction, which also records how many results have been sent.

That count is a consumer group's offset. Brokers forget those after some days, so messages carry it too.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping
from typing import Any

from ..kafka_client import TIMEOUT, Address, Clients, kafka
from .base import Delivery, Resume, Sink

_PATIENCE_SECONDS = 300
_HEADER = "ubik-delivery"
_FINAL = ("MSG_SIZE_TOO_LARGE", "INVALID_RECORD", "RECORD_LIST_TOO_LARGE", "_AUTHENTICATION", "_INVALID_ARG", "_FENCED")


class TopicSink(Sink):
    def __init__(self, url: str, config: Mapping[str, Any]) -> None:
        self._clients = Clients(Address.parse(url), config, "SINK_ERROR")
        self._consumer: Any = None
        self._producer: Any = None
        self._in_doubt = False  # whether the next delivery may have been made already

    def check(self, job: str, resume: Resume, *, pending: bool) -> None:
        self._consumer = self._clients.consumer(f"ubik-sink-{job}", insist=True)
        self._clients.require_topic(self._consumer)
        self._in_doubt = pending

    def write(self, delivery: Delivery, resume: Resume) -> Resume:
        results = delivery.results
        keys = results.json_objects(delivery.keys) if delivery.keys else "NULL"
        rows = results.query(f"encode({results.json_objects()}) AS v, encode({keys}) AS k").to_pydict()
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while rows["v"]:
            try:
                self._attempt(delivery, rows["v"], rows["k"])
                break
            except kafka.KafkaException as caught:
                error, self._producer, self._in_doubt = caught.args[0], None, True
                if error.name() in _FINAL or "AUTHORIZATION" in error.name() or time.monotonic() > deadline:
                    raise self._clients.error(
                        error.str(), "Fix that and run again. The results wait in the checkpoint."
                    ) from None
                time.sleep(0.5)
        return {}

    def _attempt(self, delivery: Delivery, values: list[bytes], keys: list[bytes | None]) -> None:
        if self._producer is None:
            self._producer = self._clients.producer(f"ubik-{delivery.job}")
            self._producer.init_transactions(2 * TIMEOUT)  # this settles a transaction that a crash left open
        mark = (_HEADER, f"{delivery.job}:{delivery.end}".encode())
        if not (self._in_doubt and self._was_sent(delivery, mark)):
            producer, topic = self._producer, self._clients.address.topic
            producer.begin_transaction()
            for value, key in zip(values, keys, strict=True):
                while not self._queued(topic, value, key, mark):
                    producer.poll(0.05)
            sent = [self._clients.at(0, delivery.end)]
            producer.send_offsets_to_transaction(sent, self._consumer.consumer_group_metadata(), 2 * TIMEOUT)
            producer.commit_transaction(6 * TIMEOUT)
        self._in_doubt = False

    def _queued(self, topic: str, value: bytes, key: bytes | None, mark: tuple[str, bytes]) -> bool:
        with contextlib.suppress(BufferError):
            self._producer.produce(topic, value, key, headers=[mark])
            return True
        return False

    def _was_sent(self, delivery: Delivery, mark: tuple[str, bytes]) -> bool:
        clients, consumer = self._clients, self._consumer
        (recorded,) = consumer.committed([clients.at(0)], 2 * TIMEOUT)
        if recorded.error:
            raise kafka.KafkaException(recorded.error)
        if recorded.offset >= 0:
            return bool(recorded.offset >= delivery.end)
        return any(
            mark in (message.headers() or ())
            for number in clients.partitions(consumer) or ()
            for message in clients.read_range(consumer, number, *clients.bounds(consumer, number))
        )

    def close(self) -> None:
        consumer, self._consumer, self._producer = self._consumer, None, None
        if consumer is not None:
            consumer.close()
