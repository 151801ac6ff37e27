"""A Kafka topic. The position has each partition's next offset, the offsets it began at, and the topic's id."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import time
from collections.abc import Collection, Iterator
from datetime import datetime
from typing import Any

import numpy as np
import pyarrow as pa

from ..engine import numbers
from ..kafka_client import FEW, TIMEOUT, Address, Clients, kafka
from ..options import Options
from ..reading.payloads import Payload, Unreadable
from .base import CHUNK_BYTES, POLL_SECONDS, Chunk, Position, Source
from .messages import METADATA, OFFSET, Fetched, Messages, OffsetRange, table_of

_CHUNK_MESSAGES = 65_536
_GATHER_BYTES = 3 * CHUNK_BYTES
_GATHER_SECONDS = 0.25
_REFRESH_SECONDS = 1.0
_SAMPLE = 400
_SURVEY = 100_000


def _offsets(position: Position) -> dict[int, int]:
    return {int(key): offset for key, offset in position.items() if key.isdigit()}


class Topic(Source):
    def __init__(self, url: str, options: Options, named: Collection[str]) -> None:
        self._options = options
        self._metadata = tuple(name for name in METADATA if name in named)
        self._clients = Clients(Address.parse(url), options.kafka_config or {}, "SOURCE_ERROR")
        self.name = self._clients.address.url
        self._rows = min(options.batch_rows or _CHUNK_MESSAGES, _CHUNK_MESSAGES)
        self._consumer = self._clients.consumer("ubik-" + os.path.basename(options.checkpoint or "duck"))
        self._admin = self._clients.admin()
        self._caught_up: dict[int, bool] = {}
        self._next: dict[int, int] = {}  # the first offset that is in no chunk yet
        self._ends: dict[int, int] = {}
        self._is_reachable, self._absences = True, 0
        try:
            partitions = self._clients.require_topic(self._consumer)
            with self._clients.reporting():
                cluster = self._consumer.list_topics(self._clients.address.topic, TIMEOUT)
                # The id is asked of the controller, which some stand-ins for Kafka name but do not have.
                has_ids = cluster.controller_id in (-1, *cluster.brokers)
                self._id = self._topic_id(TIMEOUT) if has_ids else None
                self._beginning = {number: self._first_offset(number) for number in partitions}
        except BaseException:
            self.close()
            raise

    def _topic_id(self, timeout: float) -> str:
        topic = self._clients.address.topic
        return str(
            self._admin.describe_topics(kafka.TopicCollection([topic]), request_timeout=timeout)[topic]
            .result()
            .topic_id
        )

    def _first_offset(self, partition: int) -> int:
        (low, high), start = self._clients.bounds(self._consumer, partition), self._options.start
        if not isinstance(start, datetime):
            return low if start == "earliest" else high
        (found,) = self._consumer.offsets_for_times(
            [self._clients.at(partition, int(start.timestamp() * 1000))], TIMEOUT
        )
        return int(found.offset) if found.offset >= 0 else high

    def sample(self) -> Iterator[Payload]:
        return self._peek(min(_SAMPLE, 16 * _SAMPLE // len(self._beginning) + 1), newest=False)

    def survey(self) -> Iterator[Payload]:
        """Only the newest messages: a topic may be too long to read twice."""
        return self._peek(_SURVEY // len(self._beginning) + 1, newest=True)

    def _spans(self, most: int, newest: bool) -> dict[int, range]:
        """Offsets of each partition that the job will read or, if there are none yet, those just before."""
        bounds = {number: self._clients.bounds(self._consumer, number) for number in self._beginning}
        spans = {number: range(max(low, self._beginning[number]), high) for number, (low, high) in bounds.items()}
        if not any(spans.values()):
            spans, newest = {number: range(*ends) for number, ends in bounds.items()}, True
        return {number: span[-most:] if newest else span[:most] for number, span in spans.items() if span}

    def _peek(self, most: int, *, newest: bool) -> Iterator[Payload]:
        """Some messages of each partition, through a consumer of its own, as the job's may be reading."""
        clients, found, size = self._clients, collections.defaultdict[Any, list[Any]](list), 0
        with clients.reporting(), contextlib.closing(clients.consumer("ubik-duck")) as consumer:
            waiting = self._spans(most, newest)
            consumer.assign([clients.at(number, span.start) for number, span in waiting.items()])
            deadline = time.monotonic() + TIMEOUT
            while waiting and time.monotonic() < deadline and size < _GATHER_BYTES:
                for message in consumer.consume(FEW, POLL_SECONDS / 4):
                    if (number := message.partition()) not in waiting or (
                        message.error() and not clients.is_end(message)
                    ):
                        continue
                    found[number] += [message] * (not message.error())
                    size += len(message)
                    if message.error() or (found[number] and message.offset() + 1 >= waiting[number].stop):
                        del waiting[number]
                        consumer.pause([clients.at(number)])
        for number, messages in (found or {0: []}).items():
            yield Messages(number, 0, 0, table_of(messages, number, self._metadata))

    def check(self, position: Position) -> None:
        if self._id and position.get("topic_id") not in (None, self._id):
            raise self._clients.changed("the topic was deleted and created again")
        with self._clients.reporting():
            for number, offset in _offsets(position).items():
                low, high = self._clients.bounds(self._consumer, number) if number in self._beginning else (0, -1)
                if offset < low or high < 0:
                    raise self._clients.changed(f"offset {offset:,} of partition {number} is gone")

    def origin(self, position: Position) -> Position:
        return position.get("began", {}) | {key: position[key] for key in ("began", "topic_id") if key in position}

    def read(self, position: Position, columns: Collection[str] | None) -> Iterator[Chunk | None]:
        began = position.get("began") or {str(number): offset for number, offset in self._beginning.items()}
        self._next = dict.fromkeys(self._beginning, 0) | _offsets(began) | _offsets(position)
        self._caught_up = dict.fromkeys(self._next, False)
        with self._clients.reporting():
            self._ends = {number: self._clients.bounds(self._consumer, number)[1] for number in self._next}
            if "began" not in position:
                yield Chunk(Unreadable(), began | {"began": began, "topic_id": self._id})
                yield None
            yield from self._hand_out_ranges() if self._options.executor == "ray" else self._consume()

    def _is_finished(self, number: int) -> bool:
        return not self._options.follow and self._next[number] >= self._ends[number]

    def _chunk(self, payload: Messages) -> Chunk:
        number = payload.partition
        self._next[number] = payload.end
        label = f"{self._clients.address.topic}, partition {number}, offset "
        return Chunk(payload, {str(number): payload.end}, label, str(number), payload.start, number)

    def _consume(self) -> Iterator[Chunk | None]:
        consumer, refreshed = self._consumer, time.monotonic()
        unfinished = [self._clients.at(n, offset) for n, offset in self._next.items() if not self._is_finished(n)]
        consumer.unassign()
        consumer.resume(unfinished)  # a job that starts over has paused those that it had read
        consumer.assign(unfinished)
        while not all(map(self._is_finished, self._next)):
            gathered, reached = self._gather()
            if time.monotonic() - refreshed > _REFRESH_SECONDS:
                if added := self._refresh():
                    consumer.incremental_assign([self._clients.at(number, 0) for number in added])
                refreshed = time.monotonic()
            for number in sorted(gathered.keys() | reached.keys()):
                yield from self._chunks(number, gathered[number].table(number), reached.get(number, 0))
            if not gathered or all(self._caught_up.values()):
                yield None

    def _gather(self) -> tuple[dict[int, Fetched], dict[int, int]]:
        """Messages by partition, and the offset at which each partition was found to end."""
        gathered: dict[int, Fetched] = collections.defaultdict(lambda: Fetched(self._metadata))
        reached: dict[int, int] = {}
        deadline, size = time.monotonic() + _GATHER_SECONDS, 0
        while size < _GATHER_BYTES and time.monotonic() < deadline:
            if not (messages := self._consumer.consume(FEW, POLL_SECONDS)):
                break
            size += self._sort(messages, gathered, reached)
            del messages
            if all(self._caught_up.values()):
                break
        return gathered, reached

    def _sort(self, messages: list[Any], gathered: dict[int, Fetched], reached: dict[int, int]) -> int:
        size, has_events = 0, any(map(kafka.Message.error, messages))
        runs: Iterator[tuple[Any, Iterator[Any]]] = itertools.groupby(messages, kafka.Message.partition)
        for number, run in runs:
            for failed, part in (
                itertools.groupby(run, lambda message: bool(message.error())) if has_events else [(False, run)]
            ):
                if not failed:
                    size += gathered[number].add(list(part))
                    self._caught_up[number] = False
                for event in filter(self._clients.is_end, part if failed else ()):
                    reached[number], self._caught_up[number] = event.offset(), True
        return size

    def _chunks(self, number: int, messages: pa.Table, reached: int) -> Iterator[Chunk]:
        """Offsets that hold no message, such as transaction markers, are passed too."""
        offsets = numbers(messages[OFFSET])
        end = max(reached, int(offsets.max(initial=-1)) + 1)
        if len(offsets) and offsets[0] < self._next[number]:
            raise self._clients.changed(f"partition {number} went back to offset {offsets[0]:,}")
        if not self._options.follow and end >= self._ends[number]:
            end = self._ends[number]
            messages = messages.slice(0, np.searchsorted(offsets, end))
            self._caught_up[number] = True
            self._consumer.pause([self._clients.at(number)])
        for first in range(0, len(messages) or int(end > self._next[number]), self._rows):
            upto = int(offsets[first + self._rows - 1]) + 1 if first + self._rows < len(messages) else end
            yield self._chunk(Messages(number, self._next[number], upto, messages.slice(first, self._rows)))

    def _hand_out_ranges(self) -> Iterator[Chunk | None]:
        address, config = self._clients.address, tuple((self._options.kafka_config or {}).items())
        while not all(map(self._is_finished, self._next)):
            behind = [number for number in self._next if self._next[number] < self._ends.get(number, 0)]
            self._caught_up = {number: number not in behind for number in self._next}
            for number in behind:
                start, end = self._next[number], min(self._next[number] + self._rows, self._ends[number])
                yield self._chunk(
                    OffsetRange(number, start, end, metadata=self._metadata, address=address, config=config)
                )
            if not behind:
                yield None
                time.sleep(5 * POLL_SECONDS)
            if self._options.follow and len(behind) < len(self._next):
                self._refresh()
                with contextlib.suppress(kafka.KafkaException):
                    self._ends = {number: self._clients.bounds(self._consumer, number)[1] for number in self._next}

    def _refresh(self) -> list[int]:
        """Makes sure that it is the same topic, and gives the partitions that are new. A silent broker is waited out."""
        try:
            partitions = self._clients.partitions(self._admin, _REFRESH_SECONDS)
            replaced = partitions is not None and self._id and self._topic_id(_REFRESH_SECONDS) != self._id
        except kafka.KafkaException:
            self._is_reachable = False
            return []
        self._absences = self._absences + 1 if partitions is None else 0
        # A broker that is starting may not know its topics yet.
        if replaced or self._absences > 5:
            raise self._clients.changed("the topic was deleted")
        self._is_reachable = partitions is not None
        added = [number for number in partitions or () if number not in self._next and self._options.follow]
        self._next |= dict.fromkeys(added, 0)
        self._caught_up |= dict.fromkeys(added, False)
        return added

    def partitions(self, quiet: bool) -> dict[int, bool]:
        return {number: caught_up and self._is_reachable for number, caught_up in self._caught_up.items()}

    def remaining(self, position: Position) -> int | None:
        read = _offsets(position)
        return sum(max(0, end - read.get(number, end)) for number, end in self._ends.items()) if self._ends else None

    def committed(self, position: Position) -> None:
        """Only so that tools can show the lag: these offsets are never read back."""
        if self._options.checkpoint or "group.id" in (self._options.kafka_config or {}):
            with contextlib.suppress(kafka.KafkaException):
                self._consumer.commit(offsets=[self._clients.at(*pair) for pair in _offsets(position).items()])

    def close(self) -> None:
        consumer, self._consumer, self._admin = self._consumer, None, None
        if consumer is not None:
            consumer.close()
