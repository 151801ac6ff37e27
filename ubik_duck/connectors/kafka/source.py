"""Kafka topics as one stream. The position has each partition's next offset, the offsets it began at, and the topics' ids."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import time
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from datetime import datetime
from typing import Any

import numpy as np
import pyarrow as pa

from ...duck.engine import numbers
from ...errors import UbikError
from ...formats.payloads import Payload, Unreadable, record_offsets, texts_of
from ...formats.text import CHUNK_BYTES
from ...options import Options
from ..source import POLL_SECONDS, Chunk, Position, ReadContext, Source, Stretch
from .address import TopicAddress
from .client import AT_ONCE, TIMEOUT, Clients, LagGroup, close_all, kafka
from .messages import (
    FRAMED_HINT,
    OFFSET,
    Fetched,
    Messages,
    OffsetRange,
    Parts,
    schema_ids,
    table_of,
)
from .writers import WriterSchemas

_CHUNK_MESSAGES = 65_536
_GATHER_BYTES = 4 * CHUNK_BYTES
_GATHER_SECONDS = 0.25
_REFRESH_SECONDS = 1.0
_OUTAGE_SECONDS = 2.0
_STALL_SECONDS = 2 * TIMEOUT
_SAMPLE = 400
_SURVEY = 100_000


def _are_all_framed(peeked: Iterable[Messages]) -> bool:
    values = texts_of(pa.concat_tables(messages.fetched for messages in peeked))
    framed, filled = sum(map(len, schema_ids(values).values())), np.count_nonzero(np.diff(record_offsets(values)))
    return bool(framed and framed == filled)


class TopicSource(Source):
    is_remote = has_keys = True

    def __init__(self, url: str, options: Options, named: Collection[str]) -> None:
        self._options, self._context = options, ReadContext()
        self._address = TopicAddress.parse(url)
        self._clients = Clients(self._address, options.kafka_config or {}, "SOURCE_ERROR")
        self.name = self._address.url
        self._parts = Parts.of(self._address, options, named)
        self._schemas = WriterSchemas(self._parts, options) if self._parts.is_framed else None
        self._takes_tombstones = options.changelog is not None
        self._rows = min(options.batch_rows or _CHUNK_MESSAGES, _CHUNK_MESSAGES)
        named_group = (options.kafka_config or {}).get("group.id")
        group = named_group or "ubik-" + os.path.basename(options.checkpoint or "duck")
        self._lag = LagGroup(self._clients, group) if options.checkpoint or named_group else None
        self._consumer = self._clients.consumer(group)
        self._admin = self._clients.admin()
        self._caught_up: dict[int, bool] = {}
        self._next: dict[int, int] = {}  # the first offset that is in no chunk yet
        self._ends: dict[int, int] = {}
        self._is_reachable, self._absences = True, 0
        self._is_stalled = False
        try:
            with self._clients.reporting():
                if (partitions := self._clients.partitions(self._consumer)) is None:
                    raise self._clients.missing()
                self._id = self._clients.topic_id(self._admin) if self._clients.has_topic_ids(self._consumer) else None
                self._beginning = {number: self._first_offset(number) for number in partitions}
        except BaseException:
            self.close()
            raise

    def _first_offset(self, partition: int) -> int:
        (low, high), start = self._clients.bounds(self._consumer, partition), self._options.start
        if not isinstance(start, datetime):
            return low if start == "earliest" else high
        (found,) = self._consumer.offsets_for_times(
            [self._clients.at(partition, int(start.timestamp() * 1000))], TIMEOUT
        )
        return int(found.offset) if found.offset >= 0 else high

    def sample(self) -> Iterator[Payload]:
        most, is_running = min(_SAMPLE, 16 * _SAMPLE // len(self._beginning) + 1), bool(self._next)
        oldest = list(self._peek(most, newest=False))
        if self._schemas:
            return self._schemas.samples([*oldest, *self._peek(most, newest=True)], is_running=is_running)
        if not is_running and _are_all_framed(oldest) and _are_all_framed(self._peek(most, newest=True)):
            message = f"The messages of {self.name} are not plain JSON: they have a schema registry's framing."
            raise UbikError("SOURCE_ERROR", message, f"Give {FRAMED_HINT}.")
        return iter(oldest)

    def survey(self) -> Iterator[Payload]:
        """Yield only the newest messages, as a topic may be too long to read twice."""
        newest = self._peek(_SURVEY // len(self._beginning) + 1, newest=True)
        return self._schemas.samples(list(newest), is_running=bool(self._next)) if self._schemas else newest

    def _spans(self, most: int, newest: bool) -> dict[int, range]:
        """Return some offsets of each partition that the job will read or, if there are none yet, those just before."""
        bounds = {number: self._clients.bounds(self._consumer, number) for number in self._beginning}
        spans = {number: range(max(low, self._beginning[number]), high) for number, (low, high) in bounds.items()}
        if not any(spans.values()):
            spans, newest = {number: range(*ends) for number, ends in bounds.items()}, True
        return {number: span[-most:] if newest else span[:most] for number, span in spans.items() if span}

    def _peek(self, most: int, *, newest: bool) -> Iterator[Messages]:
        """Yield some messages of each partition, through a consumer of its own, as the job's may be reading."""
        clients, found, size = self._clients, collections.defaultdict[Any, list[Any]](list), 0
        consumer = clients.consumer("ubik-duck")
        with clients.reporting(), contextlib.ExitStack() as stack:
            stack.callback(close_all, consumer.close)
            waiting = self._spans(most, newest)
            consumer.assign([clients.at(number, span.start) for number, span in waiting.items()])
            deadline = time.monotonic() + TIMEOUT
            while waiting and time.monotonic() < deadline and size < _GATHER_BYTES:
                for message in consumer.consume(AT_ONCE, POLL_SECONDS / 4):
                    number, is_event = clients.number_of(message), message.error()
                    if number not in waiting or (is_event and not clients.is_end(message)):
                        continue
                    if not is_event:
                        found[number].append(message)
                    size += len(message)
                    if is_event or message.offset() + 1 >= waiting[number].stop:
                        del waiting[number]
                        consumer.pause([clients.at(number)])
        for number, messages in (found or {0: []}).items():
            yield Messages(number, 0, 0, table_of(messages, number, self._parts))

    def check(self, position: Position) -> None:
        if replaced := self._replaced(position.get("topic_id")):
            how = f"the topic {replaced} has another id, so it was created again or is on another cluster"
            raise self._clients.changed(how)
        with self._clients.reporting():
            for number, offset in self._address.offsets(position).items():
                low, high = self._clients.bounds(self._consumer, number) if number in self._beginning else (0, -1)
                if offset < low or high < 0:
                    raise self._clients.changed(f"offset {offset:,} of {self._address.describe(number)} is gone")
                self._require_within(number, offset, high)

    def _replaced(self, ids: str | None) -> str | None:
        """Return a topic that has another id among these than it had when the source was opened."""
        if not (ids and self._id):
            return None
        compared = zip(self._address.topics, self._id.split(","), ids.split(","), strict=True)
        return next((topic for topic, own, other in compared if own != other), None)

    def _require_within(self, number: int, offset: int, end: int) -> None:
        if offset > end:
            how = f"{self._address.describe(number)} was read up to offset {offset:,}, and now ends at {end:,}"
            raise self._clients.changed(how)

    def _find_ends(self) -> None:
        self._ends = {number: self._clients.bounds(self._consumer, number)[1] for number in self._next}
        for number, end in self._ends.items():
            self._require_within(number, self._next[number], end)

    def origin(self, position: Position) -> Position:
        return position.get("began", {}) | {key: position[key] for key in ("began", "topic_id") if key in position}

    def read(self, position: Position, context: ReadContext) -> Iterator[Chunk | None]:
        self._context = context
        began = position.get("began") or {self._address.entry(n): offset for n, offset in self._beginning.items()}
        self._next = dict.fromkeys(self._beginning, 0) | self._address.offsets(began) | self._address.offsets(position)
        self._caught_up = dict.fromkeys(self._next, False)
        with self._clients.reporting():
            self._find_ends()
            if "began" not in position:
                yield Chunk(Unreadable(), began | {"began": began, "topic_id": self._id})
                yield None
            workers_fetch = self._options.executor == "ray" and not self._schemas  # only the driver asks the registry
            yield from self._hand_out_ranges() if workers_fetch else self._consume()

    def _is_finished(self, number: int) -> bool:
        return not self._options.follow and self._next[number] >= self._ends[number]

    def _chunk(self, payload: Messages) -> Chunk:
        number, payload = payload.partition, replace(payload, takes_tombstones=self._takes_tombstones)
        self._next[number] = payload.end
        (topic, partition), entry = self._address.locate(number), self._address.entry(number)
        stretch = Stretch(f"{topic}, partition {partition}, offset ", entry, payload.start)
        return Chunk(payload, {entry: payload.end}, (stretch,), number)

    def _consume(self) -> Iterator[Chunk | None]:
        consumer, refreshed = self._consumer, time.monotonic()
        unfinished = [self._clients.at(n, offset) for n, offset in self._next.items() if not self._is_finished(n)]
        consumer.unassign()
        consumer.resume(unfinished)  # a job that starts over has paused those that it had read
        consumer.assign(unfinished)
        silence = 0.0  # only time spent here counts, not that which the job spends on a chunk
        while not all(map(self._is_finished, self._next)):
            asked = time.monotonic()
            gathered, reached = self._gather()
            if time.monotonic() - refreshed > _REFRESH_SECONDS:
                if added := self._refresh():
                    consumer.incremental_assign([self._clients.at(number, 0) for number in added])
                self._check_lag_group()
                refreshed = time.monotonic()
            is_served = gathered or reached or (self._is_reachable and self._has_read_all())
            silence = 0 if is_served else silence + time.monotonic() - asked
            is_down = self._is_stalled or not self._is_reachable
            self._report(stalled=silence > (_OUTAGE_SECONDS if is_down else _STALL_SECONDS))
            if self._options.follow:
                self._ends = self._ends | {number: self._fetched_end(number) for number in gathered}
            for number in sorted(gathered.keys() | reached.keys()):
                yield from self._chunks(number, gathered[number].table(number), reached.get(number, 0))
            if not gathered or all(self._caught_up.values()):
                yield None

    def _fetched_end(self, number: int) -> int:
        """Return a partition's end as the last fetch told it, without asking the broker."""
        return int(self._consumer.get_watermark_offsets(self._clients.at(number), cached=True)[1])

    def _has_read_all(self) -> bool:
        return all(caught_up or self._is_finished(number) for number, caught_up in self._caught_up.items())

    def _report(self, *, stalled: bool) -> None:
        if stalled and not self._is_stalled:
            cause = f"know the topic {self._clients.absent}" if self._absences else "answer"
            self.outage = f"{self._clients.describe(f'the broker does not {cause}')}."
            self._context.warn(f"{self.outage} The job waits for it.")
        elif self._is_stalled and not stalled:
            self._clients.background_error = self.outage = None
        self._is_stalled = stalled

    def _gather(self) -> tuple[dict[int, Fetched], dict[int, int]]:
        """Fetch for a moment, and return the messages by partition and the offset at which each was found to end."""
        gathered: dict[int, Fetched] = collections.defaultdict(lambda: Fetched(self._parts))
        reached: dict[int, int] = {}
        deadline, size = time.monotonic() + _GATHER_SECONDS, 0
        patience = self._context.poll_seconds if self._is_reachable and self._has_read_all() else POLL_SECONDS
        while size < _GATHER_BYTES and time.monotonic() < deadline:
            if not (messages := self._consumer.consume(AT_ONCE, patience)):
                break
            size += self._sort(messages, gathered, reached)
            del messages
            if all(self._caught_up.values()):
                break
        return gathered, reached

    def _sort(self, messages: list[Any], gathered: dict[int, Fetched], reached: dict[int, int]) -> int:
        """Add messages and ends of partitions to what `_gather` returns, and return their size."""
        size, has_events = 0, any(map(kafka.Message.error, messages))
        runs: Iterator[tuple[Any, Iterator[Any]]] = itertools.groupby(messages, self._clients.number_of)
        for number, run in runs:
            parts = itertools.groupby(run, lambda message: bool(message.error())) if has_events else [(False, run)]
            for are_events, part in parts:
                if are_events:
                    for event in filter(self._clients.is_end, part):
                        reached[number], self._caught_up[number] = event.offset(), True
                else:
                    size += gathered[number].add(list(part))
                    self._caught_up[number] = False
        return size

    def _chunks(self, number: int, messages: pa.Table, reached: int) -> Iterator[Chunk | None]:
        """Yield a partition's messages as chunks. These also cover offsets with no message, such as transaction markers."""
        offsets = numbers(messages[OFFSET])
        end = max(reached, int(offsets.max(initial=-1)) + 1)
        if len(offsets) and offsets[0] < self._next[number]:
            raise self._clients.changed(f"{self._address.describe(number)} went back to offset {offsets[0]:,}")
        if not self._options.follow and end >= self._ends[number]:
            end = self._ends[number]
            messages = messages.slice(0, np.searchsorted(offsets, end))
            self._caught_up[number] = True
            self._consumer.pause([self._clients.at(number)])
        if not len(messages) and end <= self._next[number]:
            return
        for first in range(0, len(messages) or 1, self._rows):
            upto = int(offsets[first + self._rows - 1]) + 1 if first + self._rows < len(messages) else end
            payload = Messages(number, self._next[number], upto, messages.slice(first, self._rows))
            if self._schemas:
                payload = yield from self._schemas.awaited(payload, self._context.warn)
            yield self._chunk(payload)

    def _hand_out_ranges(self) -> Iterator[Chunk | None]:
        """Yield chunks that only name offsets, which the workers fetch for themselves."""
        config = tuple((self._options.kafka_config or {}).items())
        while not all(map(self._is_finished, self._next)):
            behind = [number for number in self._next if self._next[number] < self._ends.get(number, 0)]
            self._caught_up = {number: number not in behind for number in self._next}
            for number in behind:
                start, end = self._next[number], min(self._next[number] + self._rows, self._ends[number])
                yield self._chunk(OffsetRange(number, start, end, parts=self._parts, config=config))
            next_look = time.monotonic() + 5 * POLL_SECONDS
            while not behind and time.monotonic() < next_look:
                yield None
                time.sleep(5 * self._context.poll_seconds)
            if self._options.follow and len(behind) < len(self._next):
                self._refresh()
                if self._is_reachable:
                    with contextlib.suppress(kafka.KafkaException):
                        self._find_ends()
                self._report(stalled=not self._is_reachable)

    def _refresh(self) -> list[int]:
        """Check that the topics are still the same, and return their new partitions. A silent broker is waited out."""
        try:
            partitions = self._clients.partitions(self._admin, _REFRESH_SECONDS)
            can_compare = partitions is not None and self._id
            replaced = can_compare and self._replaced(self._clients.topic_id(self._admin, _REFRESH_SECONDS))
        except kafka.KafkaException as error:
            if error.args[0].code() == kafka.KafkaError.TOPIC_AUTHORIZATION_FAILED:
                raise
            self._is_reachable, self._absences = False, 0
            return []
        self._absences = self._absences + 1 if partitions is None else 0
        # A broker that is starting may not know its topics yet.
        if replaced or self._absences > 5:
            raise self._clients.changed(f"the topic {replaced or self._clients.absent} was deleted")
        self._is_reachable = partitions is not None
        added = [number for number in partitions or () if number not in self._next and self._options.follow]
        self._next |= dict.fromkeys(added, 0)
        self._caught_up |= dict.fromkeys(added, False)
        return added

    def partitions(self, quiet: bool) -> dict[int, bool]:
        is_served = self._is_reachable and not (self._schemas and self._schemas.is_waiting)
        return {number: caught_up and is_served for number, caught_up in self._caught_up.items()}

    def remaining(self, position: Position) -> int | None:
        read = self._address.offsets(position)
        return sum(max(0, end - read.get(number, end)) for number, end in self._ends.items()) if self._ends else None

    def committed(self, position: Position) -> None:
        self._check_lag_group()
        if self._lag:
            self._lag.commit(self._address.offsets(position))

    def _check_lag_group(self) -> None:
        if (lag := self._lag) and lag.is_refused():
            self._lag = None
            close_all(lag.close, seconds=0)
            self._context.warn(
                f"{self.name}: the job lacks Read on the group {lag.name}, so lag tools will not show it."
            )

    def close(self) -> None:
        try:
            self._check_lag_group()
        finally:
            clients = [client for client in (self._consumer, self._lag) if client is not None]
            self._consumer = self._admin = self._lag = None
            close_all(*(client.close for client in clients))
            if self._schemas:
                self._schemas.close()
