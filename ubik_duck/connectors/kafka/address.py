"""A kafka:// address, and one numbering for the partitions of all its topics."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ...errors import UbikError
from ..source import MOST_PARTITIONS


@dataclass(frozen=True)
class TopicAddress:
    """Brokers and topics. Each topic has an equal range of partition numbers, so the first one's are its own."""

    servers: str
    topics: tuple[str, ...]  # sorted, so that their order in the address does not matter

    @staticmethod
    def parse(url: str) -> TopicAddress:
        match = re.fullmatch(r"kafka://([\w.:,\[\]-]+)/([\w.-]+(?:,[\w.-]+)*)", url)
        if not match:
            hint = "Separate a source's topics with commas. Credentials and other settings go in kafka_config."
            raise UbikError("USAGE", "A Kafka address has the form kafka://HOST:PORT/TOPIC.", hint)
        return TopicAddress(match[1], tuple(sorted(set(match[2].split(",")))))

    @property
    def url(self) -> str:
        return f"kafka://{self.servers}/{','.join(self.topics)}"

    @property
    def has_several(self) -> bool:
        return len(self.topics) > 1

    @property
    def _stride(self) -> int:
        return MOST_PARTITIONS // len(self.topics)

    def number(self, topic: str, partition: int) -> int:
        """Return the stream's number for a topic's partition."""
        if partition >= self._stride:
            message = f"{self.url}: {topic} has more than the limit of {self._stride:,} partitions."
            raise UbikError("LIMIT_EXCEEDED", message, "Read fewer topics in one stream, and UNION ALL the streams.")
        return self.topics.index(topic) * self._stride + partition

    def locate(self, number: int) -> tuple[str, int]:
        """Return the topic and the partition that have this number."""
        place, partition = divmod(number, self._stride)
        return self.topics[place], partition

    def describe(self, number: int) -> str:
        topic, partition = self.locate(number)
        return f"partition {partition} of {topic}" if self.has_several else f"partition {partition}"

    def entry(self, number: int) -> str:
        """Return a partition's name in a position."""
        topic, partition = self.locate(number)
        return f"{topic}/{partition}" if self.has_several else str(partition)

    def offsets(self, position: dict[str, int]) -> dict[int, int]:
        """Return the offsets in a position, by partition number."""
        entries = ((*entry.rpartition("/"), offset) for entry, offset in position.items())
        return {
            self.number(topic or self.topics[0], int(partition)): offset
            for topic, _, partition, offset in entries
            if partition.isdigit()
        }
