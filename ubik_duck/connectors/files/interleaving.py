"""Reads partitions side by side, so that their watermarks stay close and few windows are open."""

from __future__ import annotations

import collections
from collections.abc import Callable, Generator, Iterable, Iterator

from ..source import Chunk

_MOST_OPEN = 64  # each keeps a descriptor and a buffer


def interleave(
    partitions: Iterable[int],
    read: Callable[[int], Generator[Chunk, None, None]],
    watermark: Callable[[int], int | None],
) -> Iterator[Chunk]:
    """Yield each chunk from the partition whose watermark is furthest behind.

    `read` goes on from where a partition's last reader was closed. Without watermarks, partitions come in order.
    """
    readers: dict[int, Generator[Chunk, None, None]] = {}
    waiting = collections.deque(partitions)

    def lead(number: int) -> tuple[bool, int]:
        return (found := watermark(number)) is not None, found or 0

    try:
        while waiting:
            number = waiting[0] if watermark(waiting[0]) is None else min(waiting, key=lead)
            if number not in readers:
                if len(readers) == _MOST_OPEN:
                    readers.pop(max(readers, key=lead)).close()
                readers[number] = read(number)
            if chunk := next(readers[number], None):
                yield chunk
            else:
                del readers[number]
                waiting.remove(number)
    finally:
        for reader in readers.values():
            reader.close()
