"""Kafka clients that create no topic, never block for long, and let no secret into a message or a log."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

from ...errors import UbikError, missing_extra
from ..secrets import Secrets
from .address import TopicAddress

try:
    import confluent_kafka as kafka
except ImportError:
    raise missing_extra("kafka", "A kafka:// address") from None

TIMEOUT = 5.0
_CLOSE_SECONDS = 1.0
AT_ONCE = 600  # messages to consume: from 700 new objects on, Python starts a garbage collection
_SILENT = logging.Logger("ubik_duck.kafka")
_SILENT.disabled = True
_TUNING = {"fetch.queue.backoff.ms": 10, "fetch.wait.max.ms": 100}
_EXACT = {
    "isolation.level": "read_committed",
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "enable.partition.eof": True,
    "auto.offset.reset": "error",
}
# With librdkafka 2.16, a producer that has gone back to the bootstrap addresses hangs in send_offsets_to_transaction.
# The sink makes a new producer after any failure, which bootstraps anew.
_NO_REBOOTSTRAP = {"metadata.recovery.strategy": "none"} if kafka.libversion()[1] >= 0x020A0000 else {}
_ADDRESS_HINT = "Check the address, that the broker is up, and kafka_config."


def failure(code: int, text: str) -> Exception:
    return kafka.KafkaException(kafka.KafkaError(code, text))


def _started(call: Callable[[], object]) -> Future[object]:
    """Start a call on a thread of its own. An executor's threads would be waited for at exit."""
    future: Future[object] = Future()

    def work() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, name="ubik-kafka", daemon=True).start()
    return future


def _result(future: Future[Any], seconds: float) -> Any:
    try:
        return future.result(seconds)
    except TimeoutError:
        raise failure(kafka.KafkaError._TIMED_OUT, "the broker does not answer") from None


def within(seconds: float, call: Callable[..., object], *args: object) -> None:
    """Make a producer's call, which may overrun the timeout that is its last argument. One that does is left behind."""
    _result(_started(lambda: call(*args, seconds)), seconds + 0.5)


def close_all(*closers: Callable[[], object], seconds: float = _CLOSE_SECONDS) -> None:
    """Close clients. That waits for a broker that may be down, so after a moment it goes on in the background."""
    deadline = time.monotonic() + seconds
    for future in [_started(close) for close in closers]:
        with contextlib.suppress(kafka.KafkaException):
            _result(future, deadline - time.monotonic())


class Clients:
    """The factory of an address's clients, and their common requests. `code` is that of its errors.

    Partitions go by the address's numbers.
    """

    def __init__(self, address: TopicAddress, config: Mapping[str, Any], code: str) -> None:
        self.address, self._config, self._code = address, dict(config), code
        self.background_error: Any = None  # the last error that belonged to no call; it often tells why one timed out
        self.absent = ""  # the topic that `partitions` last found missing
        self.number_of: Callable[[Any], Any] = self._number_of if address.has_several else kafka.Message.partition

    def _number_of(self, message: Any) -> int | None:
        """Return the number of a message's partition. An error event may have none."""
        topic, partition = message.topic(), message.partition()
        return None if topic is None or partition is None else self.address.number(topic, partition)

    def _settings(self) -> dict[str, Any]:
        return {
            "reconnect.backoff.max.ms": 1000,
            **self._config,
            "bootstrap.servers": self.address.servers,
            "allow.auto.create.topics": False,
            "logger": _SILENT,
            "error_cb": self._on_error,
        }

    def _on_error(self, error: Any) -> None:
        if error.code() not in (kafka.KafkaError._ALL_BROKERS_DOWN, kafka.KafkaError._PARTITION_EOF):
            self.background_error = error

    def poll_errors(self, client: Any) -> None:
        """Collect the errors of a client that is not reading."""
        event = client.poll(0)
        if isinstance(event, kafka.Message) and event.error():
            self._on_error(event.error())

    def _made(self, kind: Callable[[dict[str, Any]], Any], settings: dict[str, Any]) -> Any:
        try:
            return kind(settings)
        except (kafka.KafkaException, TypeError, ValueError) as error:
            cause = error.args[0].str() if isinstance(error, kafka.KafkaException) else str(error)
        raise self.error(cause, "kafka_config takes librdkafka's settings. What may be a secret is shown as ***.")

    def consumer(self, group: str, overrides: Mapping[str, Any] | None = None) -> Any:
        """Return a consumer. The user's settings may name another group, but give way to `overrides`."""
        settings = {"group.id": group, **_TUNING, **self._settings(), **_EXACT, **(overrides or {})}
        return self._made(kafka.Consumer, settings)

    def producer(self, defaults: Mapping[str, Any], overrides: Mapping[str, Any]) -> Any:
        settings = {"linger.ms": 2, **defaults, **self._settings(), **_NO_REBOOTSTRAP, **overrides}
        return self._made(kafka.Producer, settings)

    @property
    def compresses(self) -> bool:
        return any(self._config.get(name, "none") != "none" for name in ("compression.type", "compression.codec"))

    def admin(self) -> Any:
        from confluent_kafka.admin import AdminClient

        return self._made(AdminClient, self._settings())

    def describe(self, cause: str) -> str:
        if self.background_error is not None and self.background_error.str() != cause:
            cause += f" ({self.background_error.str()})"
        return f"{self.address.url}: {Secrets(self._config).redact(cause)}"

    def error(self, cause: str, hint: str = _ADDRESS_HINT) -> UbikError:
        return UbikError(self._code, self.describe(cause), hint)

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        try:
            yield
        except kafka.KafkaException as caught:
            error = caught.args[0]
            hint = "The job needs Read on the topic." if "AUTHORIZATION" in error.name() else _ADDRESS_HINT
            raise self.error(error.str(), hint) from None

    def partitions(self, client: Any, timeout: float = TIMEOUT) -> list[int] | None:
        """Return the topics' partitions, or None if some topic does not exist."""
        numbers = []
        for topic in self.address.topics:
            try:
                found = client.list_topics(topic, timeout).topics[topic]
            except kafka.KafkaException:
                self.poll_errors(client)
                raise
            if found.error and found.error.code() == kafka.KafkaError.UNKNOWN_TOPIC_OR_PART:
                self.absent = topic
                return None
            if found.error:
                raise kafka.KafkaException(found.error)
            numbers += [self.address.number(topic, partition) for partition in sorted(found.partitions)]
        return numbers

    def missing(self) -> UbikError:
        return UbikError(self._code, f"{self.address.url}: the topic {self.absent} does not exist.", "Create it first.")

    def has_topic_ids(self, client: Any) -> bool:
        """Return whether a topic's id can be asked for. That needs the controller, which some stand-ins name but lack."""
        cluster = client.list_topics(self.address.topics[0], TIMEOUT)
        return cluster.controller_id in (-1, *cluster.brokers)

    def topic_id(self, admin: Any, timeout: float = TIMEOUT) -> str:
        """Return the id of each topic, with commas between them."""
        asked = admin.describe_topics(kafka.TopicCollection(list(self.address.topics)), request_timeout=timeout)
        return ",".join(str(_result(asked[topic], timeout + 0.5).topic_id) for topic in self.address.topics)

    def at(self, partition: int, offset: int = kafka.OFFSET_INVALID) -> Any:
        return kafka.TopicPartition(*self.address.locate(partition), offset)

    def bounds(self, consumer: Any, partition: int) -> tuple[int, int]:
        """Return a partition's first offset, and the end of what the consumer may read.

        A new one may lack a leader for a moment.
        """
        deadline = time.monotonic() + TIMEOUT
        while True:
            try:
                return tuple(consumer.get_watermark_offsets(self.at(partition), max(deadline - time.monotonic(), 1)))
            except kafka.KafkaException:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.1)

    def read_range(
        self, consumer: Any, partition: int, start: int, end: int, patience: float = TIMEOUT
    ) -> Iterator[Any]:
        """Yield a partition's messages from offset `start` to before `end`."""
        consumer.assign([self.at(partition, start)])
        deadline = time.monotonic() + patience
        try:
            while start < end:
                messages = consumer.consume(min(end - start, AT_ONCE), 0.05)
                if not messages and time.monotonic() > deadline:
                    raise failure(kafka.KafkaError._TIMED_OUT, "the broker does not answer")
                for message in messages:
                    if message.error() and not self.is_end(message):
                        continue
                    start, deadline = message.offset(), time.monotonic() + patience
                    if start >= end:
                        return
                    if not message.error():
                        start += 1
                        yield message
        finally:
            consumer.unassign()

    def is_end(self, event: Any) -> bool:
        """Return whether an error event only says that a partition has no more for now. Raise those that are final."""
        error, codes = event.error(), kafka.KafkaError
        if error.code() in (codes._AUTO_OFFSET_RESET, codes.OFFSET_OUT_OF_RANGE):
            if self._code == "SINK_ERROR":
                raise kafka.KafkaException(error)  # retention overtook a search, which can begin again
            raise self.changed(f"the next offset of {self.address.describe(self.number_of(event))} is gone")
        final = (codes.TOPIC_AUTHORIZATION_FAILED, codes._BAD_COMPRESSION, codes._BAD_MSG, codes._NOT_IMPLEMENTED)
        if error.fatal() or error.code() in final:
            raise self.error(error.str())
        self._on_error(error)
        return bool(error.code() == codes._PARTITION_EOF)

    def changed(self, how: str) -> UbikError:
        hint = (
            "Rows were lost, or this is another cluster. Check the address, or start a new job with another checkpoint."
        )
        return UbikError("SOURCE_CHANGED", f"{self.address.url} is not as the job left it: {how}.", hint)


class LagGroup:
    """A consumer group that gets a copy of the job's offsets, only so that tools can show its lag.

    It has a consumer of its own, as a consumer begins to read no partition while its commit is unanswered.
    The admin client's way to set offsets can abort the process when the broker restarts (librdkafka 2.16).
    """

    def __init__(self, clients: Clients, name: str) -> None:
        self.name, self._clients = name, clients
        self._is_refused = False
        self._consumer = clients.consumer(name, {"on_commit": self._on_error})

    def _on_error(self, error: Any, partitions: object = None) -> None:
        if error and error.code() == kafka.KafkaError.GROUP_AUTHORIZATION_FAILED:
            self._is_refused = True

    def commit(self, offsets: dict[int, int]) -> None:
        with contextlib.suppress(kafka.KafkaException):
            self._consumer.commit(offsets=[self._clients.at(*pair) for pair in offsets.items()])

    def is_refused(self) -> bool:
        while (event := self._consumer.poll(0)) is not None:
            self._on_error(event.error())
        return self._is_refused

    def close(self) -> None:
        self._consumer.close()
