"""Kafka clients that never let a secret into a message or a log."""

from __future__ import annotations

import contextlib
import logging
import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from .errors import UbikError, missing_extra

try:
    import confluent_kafka as kafka
except ImportError:
    raise missing_extra("kafka", "A kafka:// address") from None

TIMEOUT = 5.0
FEW = 600  # messages to consume at once: from 700 new objects on, Python starts a garbage collection
_SILENT = logging.Logger("ubik_duck.kafka")
_SILENT.disabled = True
_TUNING = {"fetch.queue.backoff.ms": 10, "fetch.wait.max.ms": 100, "reconnect.backoff.max.ms": 1000}
_EXACT = {
    "isolation.level": "read_committed",
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "enable.partition.eof": True,
    "auto.offset.reset": "error",
    "allow.auto.create.topics": False,
}


@dataclass(frozen=True)
class Address:
    servers: str
    topic: str

    @staticmethod
    def parse(url: str) -> Address:
        match = re.fullmatch(r"kafka://([\w.:,\[\]-]+)/([\w.-]+)", url)
        if not match:
            hint = "Credentials and other settings go in kafka_config."
            raise UbikError("USAGE", "A Kafka address has the form kafka://HOST:PORT/TOPIC.", hint)
        return Address(match[1], match[2])

    @property
    def url(self) -> str:
        return f"kafka://{self.servers}/{self.topic}"


class Clients:
    """Makes clients for one topic. `code` is that of its errors."""

    def __init__(self, address: Address, config: Mapping[str, Any], code: str) -> None:
        self.address, self._config, self._code = address, dict(config), code
        self._complaint = ""

    def _settings(self) -> dict[str, Any]:
        return self._config | {"bootstrap.servers": self.address.servers, "logger": _SILENT, "error_cb": self._hear}

    def _hear(self, error: Any) -> None:
        if error.code() != kafka.KafkaError._ALL_BROKERS_DOWN:
            self._complaint = error.str()

    def consumer(self, group: str, *, insist: bool = False) -> Any:
        """With `insist`, in that group even if the user names another."""
        with self.reporting():
            settings = (
                {"group.id": group} | _TUNING | self._settings() | _EXACT | ({"group.id": group} if insist else {})
            )
            return kafka.Consumer(settings)

    def producer(self, transaction: str) -> Any:
        with self.reporting():
            return kafka.Producer(
                {"linger.ms": 2, "reconnect.backoff.max.ms": 1000}
                | self._settings()
                | {"transactional.id": transaction}
            )

    def admin(self) -> Any:
        from confluent_kafka.admin import AdminClient

        with self.reporting():
            return AdminClient({"reconnect.backoff.max.ms": 1000} | self._settings())

    def error(
        self, cause: object, hint: str = "Check the address, that the broker is up, and kafka_config."
    ) -> UbikError:
        text = f"{cause}" + (f" ({self._complaint})" if self._complaint else "")
        for name, setting in self._config.items():
            if re.search("password|secret|key|token|jaas|username|oauthbearer.config|pem", name) and str(setting):
                text = text.replace(str(setting), "***")
        return UbikError(self._code, f"{self.address.url}: {text}", hint)

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        try:
            yield
        except kafka.KafkaException as error:
            raise self.error(error.args[0].str()) from None

    def partitions(self, client: Any, timeout: float = TIMEOUT) -> list[int] | None:
        """The topic's partitions, or None if there is no such topic."""
        try:
            found = client.list_topics(self.address.topic, timeout).topics[self.address.topic]
        except kafka.KafkaException:
            client.poll(0)  # delivers the reason to `_hear`
            raise
        if found.error and found.error.code() == kafka.KafkaError.UNKNOWN_TOPIC_OR_PART:
            return None
        if found.error:
            raise kafka.KafkaException(found.error)
        return sorted(found.partitions)

    def require_topic(self, client: Any) -> list[int]:
        with self.reporting():
            partitions = self.partitions(client)
        if partitions is None:
            raise self.error("the topic does not exist.", "Create it first.")
        return partitions

    def at(self, partition: int, offset: int = kafka.OFFSET_INVALID) -> Any:
        return kafka.TopicPartition(self.address.topic, partition, offset)

    def bounds(self, consumer: Any, partition: int) -> tuple[int, int]:
        """The first offset, and the end of what is committed. A new partition may take a moment to have a leader."""
        deadline = time.monotonic() + TIMEOUT
        while True:
            try:
                return tuple(consumer.get_watermark_offsets(self.at(partition), TIMEOUT))
            except kafka.KafkaException:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.1)

    def read_range(self, consumer: Any, partition: int, start: int, end: int, patience: float = 30) -> Iterator[Any]:
        """The committed messages from `start` to before `end`."""
        consumer.assign([self.at(partition, start)])
        deadline = time.monotonic() + patience
        try:
            while start < end:
                messages = consumer.consume(min(end - start, FEW), 0.05)
                if not messages and time.monotonic() > deadline:
                    raise self.error("the broker does not answer.")
                for message in messages:
                    if not message.error() or self.is_end(message):
                        if message.offset() >= end:
                            return
                        start, deadline = message.offset() + (not message.error()), time.monotonic() + patience
                    if not message.error():
                        yield message
        finally:
            consumer.unassign()

    def is_end(self, event: Any) -> bool:
        """Whether an error event only says that a partition has no more for now. It raises those that are final."""
        error, codes = event.error(), kafka.KafkaError
        if error.code() in (codes._AUTO_OFFSET_RESET, codes.OFFSET_OUT_OF_RANGE):
            raise self.changed(f"the next offset of partition {event.partition()} is gone")
        if error.fatal() or error.code() in (
            codes.TOPIC_AUTHORIZATION_FAILED,
            codes._BAD_COMPRESSION,
            codes._BAD_MSG,
            codes._NOT_IMPLEMENTED,
        ):
            raise self.error(error.str())
        return bool(error.code() == codes._PARTITION_EOF)

    def changed(self, how: str) -> UbikError:
        hint = "Rows were lost to retention or deletion. Start a new job with another checkpoint."
        return UbikError("SOURCE_CHANGED", f"{self.address.url} is not as the job left it: {how}.", hint)
