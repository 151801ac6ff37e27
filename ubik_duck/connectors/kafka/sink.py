"""A Kafka topic. Each delivery is one transaction, which also records how many results have been sent.

That count is a consumer group's offset. Brokers forget those after some days, so messages carry it too.
A receipt has the topic's id, the format, the partitioner and, as "since", offsets that every later delivery lies beyond.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...duck.quoting import places_of
from ...duck.results import OP
from ...errors import UbikError, missing_extra
from ...options import Options
from ..retry import Unavailable
from ..sink import RESULTS_KEPT, Delivery, Holding, OwnFile, Receipt, Refused, Revision, Sink, Target
from .address import TopicAddress
from .client import TIMEOUT, Clients, close_all, kafka
from .encoding import AvroEncoding, JsonEncoding, Message, messages
from .transactions import ANY_PARTITION, TOO_LARGE, TooLarge, Transactions, count_in_headers, headers

_SINCE_SECONDS = 60
# Asking for a topic's limit would need one more ACL, so batches shrink when the broker refuses them.
_BATCHING: tuple[dict[str, int], ...] = ({}, {"batch.size": 16_384}, {"batch.num.messages": 1})
_TOO_LARGE_HINT = "Raise max.message.bytes of the topic, and message.max.bytes in kafka_config."
# A key must keep its bytes and its partition. So a job whose receipt names another partitioner goes on with that,
# and with keys as its rows spell them.
_JAVA = "murmur2_random"
_FENCED = "Another run of this job, from a copy of its checkpoint, has taken over. Run only one."
_FINAL = {
    **dict.fromkeys(TOO_LARGE, _TOO_LARGE_HINT),
    **dict.fromkeys(("_FENCED", "PRODUCER_FENCED"), _FENCED),
    "TOPIC_AUTHORIZATION_FAILED": "The job needs Write and Read on the topic.",
    "GROUP_AUTHORIZATION_FAILED": "The job needs Read on the groups that start with ubik-sink-.",
    "TRANSACTIONAL_ID_AUTHORIZATION_FAILED": "The job needs Write on the transactional ids that start with ubik-.",
    "CLUSTER_AUTHORIZATION_FAILED": "The job needs IdempotentWrite on the cluster.",
    "INVALID_RECORD": "A compacted topic needs keys: start over with to_key, or select all the columns that the query groups by.",
    "INVALID_TRANSACTION_TIMEOUT": "Lower transaction.timeout.ms in kafka_config.",
    "_UNSUPPORTED_FEATURE": "The broker must support transactions.",
    "_INVALID_ARG": "Check kafka_config.",
}


class _BatchTooLarge(Exception):
    pass


def _size(message: Message) -> int:
    return sum(len(part or b"") for part in message)


def _revises(delivery: Delivery) -> bool:
    """Return whether a result may replace or delete an earlier one, so that their order matters."""
    return delivery.revision is not Revision.NONE or delivery.results.names[0] == OP


class TopicSink(Sink):
    patience = 300.0

    def __init__(
        self, url: str, config: Mapping[str, Any], registry: Mapping[str, Any] | None = None, to_key: Sequence[str] = ()
    ) -> None:
        self._clients = Clients(TopicAddress.parse(url), config, "SINK_ERROR")
        self.name, self._to_key = self._clients.address.url, to_key
        self._encoding = AvroEncoding(self._clients.address.topics[0], registry) if registry else JsonEncoding()
        self._admin: Any = None
        self._consumers: dict[str, Any] = {}  # by isolation level
        self._transactions: Transactions | None = None
        self._count: int | None = None  # once other producers are fenced, only this one changes it
        self._batching = 0
        self._partitioner = _JAVA
        self._is_new = False
        self._has_ids: bool | None = None  # None until the broker has answered
        self._topic_id: str | None = None
        self._since: dict[str, int] = {}
        self._since_time = -math.inf

    def deliver(self, delivery: Delivery) -> Receipt:
        while True:
            try:
                return super().deliver(delivery)
            except _BatchTooLarge:
                self._batching += 1

    @contextlib.contextmanager
    def claimed(self, *, to_write: bool) -> Iterator[None]:
        try:
            yield
        except kafka.KafkaException as caught:
            error = self._explained(caught.args[0])
            self.close()
            raise error from None
        finally:
            self._clients.background_error = None

    def _explained(self, error: Any) -> Exception:
        clients = self._clients
        for consumer in self._consumers.values():
            clients.poll_errors(consumer)
        causes = [*(self._transactions.causes() if self._transactions else ()), error, clients.background_error]
        for cause in causes:
            if cause is not None and cause.name() in _FINAL:
                if cause.name() in TOO_LARGE and self._batching + 1 < len(_BATCHING):
                    return _BatchTooLarge()
                return clients.error(cause.str(), f"{_FINAL[cause.name()]} {RESULTS_KEPT}")
        # Settings that have never worked are more likely wrong than the broker away.
        is_refused = clients.background_error is not None and clients.background_error.name() in (
            "_AUTHENTICATION",
            "_SSL",
        )
        if self._has_ids is None and (self._is_new or is_refused):
            return clients.error(error.str())
        message = clients.describe(error.str()).removesuffix(".") + "."
        return Unavailable("SINK_ERROR", message, f"Check the broker. {RESULTS_KEPT}")

    def holding(self, delivery: Delivery) -> Holding:
        self._is_new = bool(delivery.receipt.get("new")) and not delivery.first
        self._require_same_format(delivery)
        if (partitioner := delivery.receipt.get("partitioner", _JAVA)) != self._partitioner:
            self._partitioner = partitioner
            self.close()  # a producer keeps the one that it was made with
        before = self._topic_id
        partitions = self._find_topic()
        is_replaced = self._topic_id is not None and delivery.receipt.get("topic_id") not in (None, self._topic_id)
        if delivery.first and (partitions is None or is_replaced):
            return Holding.LESS
        if partitions is None:
            raise self._clients.missing()
        if before not in (None, self._topic_id):
            self.close()  # nothing was delivered to the old topic, but the clients remember it
        if self._count is None:
            # A stale copy of the checkpoint is refused without fencing the run that has the newest.
            if self._recorded(delivery.job, "read_uncommitted") > delivery.end:
                return Holding.MORE
            self._count = self._settled_count(delivery, partitions)
        if time.monotonic() - self._since_time > _SINCE_SECONDS:
            consumer = self._consumer(delivery.job, "read_uncommitted")
            self._since = {str(number): self._clients.bounds(consumer, number)[1] for number in partitions}
            self._since_time = time.monotonic()
        return Holding.of(self._count, delivery)

    def _require_same_format(self, delivery: Delivery) -> None:
        now = self._encoding.format
        if delivery.first and (was := delivery.receipt.get("format", now)) != now:
            hint = "A topic is written as Avro if the job has schema_registry. Run it as it was, or use another topic."
            raise self._clients.error(f"the job has written {was} to it, and would now write {now}.", hint)

    def _find_topic(self) -> list[int] | None:
        """Return the topic's partitions and note its id.

        Each delivery asks, as fencing does not tell that it was replaced.
        """
        clients = self._clients
        if self._admin is None:
            self._admin = clients.admin()
        if (partitions := clients.partitions(self._admin)) is None:
            time.sleep(1)  # a broker that is starting may not know its topics yet
            partitions = clients.partitions(self._admin)
        if self._has_ids is None:
            self._has_ids = clients.has_topic_ids(self._admin)
        if partitions is not None and self._has_ids:
            self._topic_id = clients.topic_id(self._admin)
        return partitions

    def _consumer(self, job: str, isolation: str = "read_committed") -> Any:
        if isolation not in self._consumers:
            group = f"ubik-sink-{job}"
            self._consumers[isolation] = self._clients.consumer(
                group, {"group.id": group, "isolation.level": isolation}
            )
        return self._consumers[isolation]

    def _recorded(self, job: str, isolation: str) -> int:
        """Return the count in the group's offset, negative if there is none.

        Under read_committed, the broker first lets a transaction that sets it end.
        """
        (recorded,) = self._consumer(job, isolation).committed([self._clients.at(0)], TIMEOUT)
        if recorded.error:
            raise kafka.KafkaException(recorded.error)
        return int(recorded.offset)

    def _settled_count(self, delivery: Delivery, partitions: list[int]) -> int:
        """Fence the job's earlier producers, and return how many of its results the topic has."""
        group = self._consumer(delivery.job)
        self._transactions = Transactions(self._clients, delivery.job, self._partitioner, _BATCHING[self._batching])
        self._transactions.fence()
        if (count := self._recorded(delivery.job, "read_committed")) >= 0:
            return count
        uncommitted = self._consumer(delivery.job, "read_uncommitted")
        count = 0 if self._is_new else count_in_headers(self._clients, group, uncommitted, partitions, delivery)
        if count in (delivery.first, delivery.end):
            self._transactions.commit((), [], group, count)  # so that the next run need not search
        return count

    def remedy(self, holding: Holding, delivery: Delivery) -> str:
        if holding is Holding.MORE:
            return "give the job a new topic, with evolve. A topic cannot take messages back."
        return "check the address, or start over with a new checkpoint and an empty topic."

    def write(self, delivery: Delivery) -> None:
        if delivery.end == delivery.first:
            return
        assert self._transactions is not None
        keys = places_of(self._to_key, delivery.results.names) or delivery.keys
        sent = messages(replace(delivery, keys=keys), self._encoding, normalizes_keys=self._partitioner == _JAVA)
        partition = 0 if not keys and _revises(delivery) else ANY_PARTITION  # no key keeps them in order
        try:
            self._transactions.commit(
                sent.values(), headers(delivery), self._consumer(delivery.job), delivery.end, partition
            )
        except TooLarge as error:
            raise self._refusal(sent, {error.message}, by_size=True) from None
        except kafka.KafkaException:
            if self._batching + 1 < len(_BATCHING) or not (refused := self._transactions.too_large()):
                raise
            raise self._refusal(sent, refused, by_size=not self._clients.compresses) from None
        self._count = delivery.end

    def _refusal(self, sent: Mapping[int, Message], refused: set[Message], *, by_size: bool) -> Refused:
        """Abort the transaction, and name the rows of these messages. `by_size` adds all that are no smaller."""
        self._batching = 0
        self.close()
        least = min(map(_size, refused)) if by_size else math.inf
        sizes = {place: _size(each) for place, each in sent.items() if each in refused or _size(each) >= least}
        causes = {place: f"its message of {size:,} bytes is over Kafka's limit" for place, size in sizes.items()}
        return Refused(causes, _TOO_LARGE_HINT)

    def receipt(self, delivery: Delivery) -> Receipt:
        return {
            "topic_id": self._topic_id,
            "since": self._since,
            "format": self._encoding.format,
            "partitioner": self._partitioner,
        }

    def close(self) -> None:
        clients = [*self._consumers.values(), *filter(None, [self._transactions])]
        self._consumers, self._transactions, self._admin = {}, None, None
        self._count, self._since_time = None, -math.inf
        close_all(*(client.close for client in clients))


class _TopicTarget(Target):
    kind = "kafka"

    def only_appends(self, keys: Sequence[int] | None) -> bool:
        return not keys

    def named_key(self, options: Options) -> tuple[str, ...]:
        return options.to_key or ()

    def check(self, names: Sequence[str], types: Sequence[str], options: Options) -> None:
        if not options.schema_registry:
            return
        try:
            from ...formats.avro.writer import schema_of
        except UbikError:
            raise missing_extra("avro", "With schema_registry a Kafka sink writes Avro, and so") from None
        schema_of("Value", names, types)

    def can_retype(self, columns: set[int], keys: Sequence[int]) -> bool:
        return columns.isdisjoint(keys)  # 10 and 10.0 are different keys

    def open(self, options: Options, own: OwnFile | None) -> Sink:
        return TopicSink(self.name, options.kafka_config or {}, options.schema_registry, self.named_key(options))


def target(rest: str) -> Target:
    address = TopicAddress.parse(f"kafka://{rest}")
    if address.has_several:
        raise UbikError("USAGE", f"A sink is one topic, and {address.url} names several.", "Give to one of them.")
    return _TopicTarget(address.url)
