"""One stream while it is read: how far it has come, and whether it has anything to say."""

from __future__ import annotations

import collections
import time
from collections.abc import Generator
from dataclasses import replace

from ..checkpoint.clock import NO_TIME, Clock, Track
from ..checkpoint.progress import StreamProgress
from ..connectors.source import Chunk, Position, ReadContext
from ..errors import reported_as
from ..formats.payloads import Unreadable
from .inputs import Input, about
from .watermarks import Task


class Feed:
    """It turns the source's chunks into tasks, each of which is reported back to `took`, in order."""

    def __init__(self, stream: Input, progress: StreamProgress, context: ReadContext) -> None:
        self.stream, self.key = stream, stream.key
        self.is_timed = False  # whether the plan gives it an event time
        self.clock = progress.clock  # after the last task that was taken
        self.greatest = progress.clock.greatest
        self._pace = 0  # how far the last chunk took that
        self.pending = 0  # tasks that are not taken yet
        self.has_ended = False
        self.polled = self._began = time.monotonic()
        self.quiet_since: float | None = None  # None while it gives chunks
        self._heard: dict[int, float] = {}  # when each partition last had a chunk
        self._active: frozenset[int] | None = None  # the partitions that hold windows open
        self._lead: collections.deque[tuple[int, int]] = collections.deque()  # each chunk's greatest time, and its rows
        self._lead_rows = 0
        self._chunks = self._read(dict(progress.position), replace(context, watermark=self._watermark))

    def _watermark(self, partition: int) -> int | None:
        watermark = self.clock.tracks.get(partition, Track()).watermark
        return watermark if watermark > NO_TIME else None

    def _read(self, position: Position, context: ReadContext) -> Generator[Chunk | None, None, None]:
        with about(self.stream.label), reported_as("SOURCE_ERROR", "Check the source, and run again to resume."):
            yield from self.stream.source.read(position, context)
        self.has_ended = True

    def poll(self) -> list[Task]:
        """What there is to do now."""
        chunk = next(self._chunks, None)
        self.polled = time.monotonic()
        self.quiet_since = None if chunk else self.quiet_since or self.polled
        if self.has_ended:
            return self._last_tasks()
        if chunk:
            self._heard[chunk.partition] = self.polled
        before, self._active = self._active, self._active_partitions(quiet=chunk is None)
        if chunk:
            return [self._task(chunk)]
        if self.is_timed and self._active and self._active != before:
            # An empty chunk lets the watermark leave an idle partition behind.
            return [self._task(Chunk(Unreadable(), partition=min(self._active)))]
        return []

    def took(self, clock: Clock, rows: int) -> list[Task]:
        """Gives the tasks that had to wait for this one."""
        self._pace = clock.greatest - self.greatest if self.greatest > NO_TIME else 0
        self.clock, self.greatest, self.pending = clock, clock.greatest, self.pending - 1
        self._lead.append((self.greatest, rows))
        self._lead_rows += rows
        return self._last_tasks() if self.has_ended else []

    @property
    def expected(self) -> int:
        """About the greatest time, once the tasks that are under way have been taken."""
        return self.greatest + self.pending * self._pace

    def _last_tasks(self) -> list[Task]:
        """Before a flush, the rows that max_skew still holds are accepted."""
        if self.pending or not self.stream.options.flush:
            return []
        holding = [number for number, track in self.clock.tracks.items() if track.held]
        return [self._task(Chunk(Unreadable(), partition=number), is_last=True) for number in holding]

    def _task(self, chunk: Chunk, *, is_last: bool = False) -> Task:
        self.pending += 1
        stream = self.stream
        return Task(self.key, chunk, stream.delay, stream.options.max_skew, self._active or frozenset(), is_last)

    def _active_partitions(self, *, quiet: bool) -> frozenset[int]:
        return frozenset(
            number
            for number, caught_up in self.stream.source.partitions(quiet).items()
            if not (caught_up and self._has_timed_out(self._heard.get(number, self._began), self.polled))
        )

    def _has_timed_out(self, since: float, now: float) -> bool:
        timeout = self.stream.options.idle_timeout
        return timeout is not None and now - since >= timeout / 1e6

    @property
    def is_idle(self) -> bool:
        """Whether all of it has been silent for idle_timeout. The time that it waited for its turn does not count."""
        if self.quiet_since is None:
            return False
        if self.has_ended:
            return self._has_timed_out(self.quiet_since, time.monotonic())
        return not self._active and self._has_timed_out(self.quiet_since, self.polled)

    @property
    def gives_way(self) -> str | None:
        """Why it no longer holds the other streams back, if it does not."""
        if self.pending:
            return None
        if self.has_ended and self.stream.options.flush:
            return "flush"
        return "idle_timeout" if self.is_idle else None

    def rows_past(self, event_time: int) -> int:
        """About how many of its rows have been read beyond a time. Earlier rows are forgotten."""
        while self._lead and self._lead[0][0] <= event_time:
            self._lead_rows -= self._lead.popleft()[1]
        return self._lead_rows

    def close(self) -> None:
        self._chunks.close()
