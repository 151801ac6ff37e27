"""Kafka messages as a payload."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from ..engine import integers, numbers, strings
from ..kafka_client import Address, Clients, kafka
from ..reading.inference import Observer
from ..reading.payloads import LINE, Records, chosen, json_records, show_json

METADATA = {"_key": "VARCHAR", "_partition": "BIGINT", "_offset": "BIGINT", "_timestamp": "TIMESTAMP"}


@dataclass(frozen=True)
class Messages:
    """One partition's messages from `start` to before `end`. A line is an offset."""

    kind: ClassVar[str] = "json"
    partition: int
    start: int
    end: int
    fetched: Sequence[Any] = field(default=(), repr=False)

    @property
    def messages(self) -> Sequence[Any]:
        return self.fetched

    def records(self, columns: Collection[str] = ()) -> Records:
        messages = self.messages
        values: list[Any] = list(map(kafka.Message.value, messages))
        if not all(values):
            messages, values = [message for message in messages if message.value()], list(filter(None, values))
        offsets = np.fromiter(map(kafka.Message.offset, messages), np.int64, len(messages))
        records = json_records(strings(values), offsets - self.start, self.end - self.start, western=False)
        records.tombstones = len(self.messages) - len(messages)
        for name in [name for name in METADATA if name in columns]:
            kept = np.searchsorted(offsets - self.start, numbers(records.table[LINE]))
            records.table = records.table.append_column(name, self._metadata(name, [messages[i] for i in kept]))
        return records

    def _metadata(self, name: str, messages: list[Any]) -> pa.Array:
        if name == "_key":
            keys = map(kafka.Message.key, messages)
            return pa.array(
                [None if key is None else key.decode(errors="backslashreplace") for key in keys], pa.string()
            )
        if name == "_timestamp":
            return pa.array(
                [ms * 1000 if kind else None for kind, ms in map(kafka.Message.timestamp, messages)], pa.timestamp("us")
            )
        return integers([message.offset() if name == "_offset" else self.partition for message in messages])

    def texts(self) -> pa.Table:
        return self.records().table

    def show(self, observer: Observer, lines: Collection[int] | None = None) -> None:
        show_json(chosen(self.texts(), lines), observer)
        observer.offer(METADATA)


@dataclass(frozen=True)
class OffsetRange(Messages):
    """Messages that the worker fetches for itself."""

    address: Address = field(kw_only=True)
    config: tuple[tuple[str, Any], ...] = field(kw_only=True, repr=False)

    @functools.cached_property
    def messages(self) -> Sequence[Any]:
        clients, consumer = _reader(self.address, self.config)
        with clients.reporting():
            return list(clients.read_range(consumer, self.partition, self.start, self.end, patience=600))


@functools.lru_cache(maxsize=1)
def _reader(address: Address, config: tuple[tuple[str, Any], ...]) -> tuple[Clients, Any]:
    clients = Clients(address, dict(config), "SOURCE_ERROR")
    return clients, clients.consumer("ubik-duck")
