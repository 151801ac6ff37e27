"""Reads a job's streams: a reader for each source, and the schedule that says which is read next."""

from __future__ import annotations

import collections
import enum
import time
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import replace

from ..checkpoint.clock import NO_TIME, PartitionState, WatermarkState
from ..checkpoint.progress import StreamProgress
from ..connectors.source import Chunk, Position, ReadContext
from ..errors import reported_as
from ..formats.payloads import Unreadable
from ..job.inputs import Input, about
from ..options import Ending
from .watermarks import Task

_QUIET_SECONDS = 0.05  # between two empty batches, however often quiet sources are polled
_REST_SECONDS = 0.01  # between two polls of a quiet source that does not wait by itself
_RESTING = 4  # or so many times as long as the poll took, as with a broker that is down
_MOST_ROWS_AHEAD = 1_000_000
_TICK_SECONDS = 0.5  # between two steps of event time under on_idle='advance', as each is a commit
_WARNING_SECONDS = 1.0  # a shorter wait for a quiet stream is not worth a warning


class SourceReader:
    """Reads one stream, and turns its chunks into tasks. Each task is reported back to `task_done`, in order."""

    def __init__(self, stream: Input, progress: StreamProgress, context: ReadContext) -> None:
        self.stream, self.key = stream, stream.key
        self.is_timed = False  # whether the plan gives it an event time
        self.clock = progress.clock  # after the last task that was taken
        self.greatest = progress.clock.greatest
        self._pace = 0  # how far the last chunk moved that
        self.pending = 0  # tasks that are not taken yet
        self.has_ended = False
        self.polled = self._began = time.monotonic()
        self.quiet_since: float | None = None  # None while it gives chunks
        self._heard: dict[int, float] = {}  # when each partition last had a chunk
        self._active: frozenset[int] | None = None  # the partitions that hold windows open
        self._chunks_ahead = collections.deque[tuple[int, int]]()  # each chunk's greatest time, and its rows
        self._rows_ahead = 0
        self._chunks = self._read(dict(progress.position), replace(context, watermark=self._watermark))

    def _watermark(self, partition: int) -> int | None:
        watermark = self.clock.partitions.get(partition, PartitionState()).watermark
        return watermark if watermark > NO_TIME else None

    def _read(self, position: Position, context: ReadContext) -> Generator[Chunk | None, None, None]:
        with about(self.stream.label), reported_as("SOURCE_ERROR", "Check the source, and run again to resume."):
            yield from self.stream.source.read(position, context)
        self.has_ended = True

    def poll(self) -> list[Task]:
        """Ask the source for a chunk, and return the tasks that there are now."""
        chunk = next(self._chunks, None)
        self.polled = time.monotonic()
        self.quiet_since = None if chunk else self.quiet_since or self.polled
        if self.has_ended:
            return self._last_tasks()
        if chunk:
            self._heard[chunk.partition] = self.polled
        before, self._active = self._active, self._active_partitions(quiet=chunk is None)
        if chunk:
            return [self._task(replace(chunk, payload=self.stream.unwrapped(chunk.payload)))]
        if self.is_timed and self._active and self._active != before:
            # An empty chunk lets the watermark leave an idle partition behind.
            return [self._task(Chunk(Unreadable(), partition=min(self._active)))]
        return []

    def task_done(self, clock: WatermarkState, rows: int) -> list[Task]:
        """Record that the oldest task is done, and return the tasks that had to wait for it."""
        self._pace = clock.greatest - self.greatest if self.greatest > NO_TIME else 0
        self.clock, self.greatest, self.pending = clock, clock.greatest, self.pending - 1
        self._chunks_ahead.append((self.greatest, rows))
        self._rows_ahead += rows
        return self._last_tasks() if self.has_ended else []

    @property
    def expected_time(self) -> int:
        """An estimate of the greatest event time, once the tasks in flight are done."""
        return self.greatest + self.pending * self._pace

    def _last_tasks(self) -> list[Task]:
        """Return the tasks that accept, before a flush, the rows that max_skew still holds."""
        if self.pending or not (self.stream.options.ending is Ending.FINAL or self.stream.is_history):
            return []
        holding = [number for number, state in self.clock.partitions.items() if state.held]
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
        """Whether every partition has been silent for idle_timeout. The time that it waited for its turn does not count."""
        if self.quiet_since is None:
            return False
        if self.has_ended:
            return self._has_timed_out(self.quiet_since, time.monotonic())
        return not self._active and self._has_timed_out(self.quiet_since, self.polled)

    @property
    def release_cause(self) -> str | None:
        """Why the stream no longer holds the others' watermarks back, or None if it does."""
        if self.pending:
            return None
        if self.has_ended and self.stream.options.ending is Ending.FINAL:
            return "flush"
        if self.has_ended and self.stream.is_history:
            return "follow"
        return "idle_timeout" if self.is_idle else None

    def rows_past(self, event_time: int) -> int:
        """Return about how many rows have been read beyond an event time. Earlier rows are forgotten."""
        while self._chunks_ahead and self._chunks_ahead[0][0] <= event_time:
            self._rows_ahead -= self._chunks_ahead.popleft()[1]
        return self._rows_ahead

    def close(self) -> None:
        self._chunks.close()


class Pause(enum.Enum):
    """Why there is no next chunk."""

    QUIET = enum.auto()
    IDLE = enum.auto()  # every partition of every stream has just passed idle_timeout
    END = enum.auto()


class Schedule:
    """Chooses the stream to read next.

    Of the streams with an event time, the one that is furthest behind is read. The others take turns with it.
    """

    def __init__(
        self,
        readers: Sequence[SourceReader],
        closing_times: Callable[[], Mapping[str, int]],
        warn: Callable[[str], None],
    ) -> None:
        self._readers, self._find_closing_times, self._warn = readers, closing_times, warn
        self._closing_times: Mapping[str, int] | None = None  # as of the last commit
        self._rests_until = {reader.key: 0.0 for reader in readers}
        self._pause_due = 0.0
        self._was_idle = False
        self._advances = any(reader.stream.options.on_idle == "advance" for reader in readers)
        self._ticked = 0.0  # when event time last moved by the clock
        self._held_since: dict[str, float] = {}
        self._has_warned = False
        self._open_group: str | None = None  # whose transaction is under way, so that only its streams are read

    def committed(self) -> None:
        self._closing_times = None

    def next(self) -> list[Task] | Pause:
        """Return the next tasks, or why there are none. After a moment's wait it may return no task."""
        unended = [reader for reader in self._readers if not reader.has_ended]
        if not unended:
            return Pause.END
        now = time.monotonic()
        readable = [each for each in unended if each.stream.source.group == self._open_group]
        readable = readable or self._not_too_far_ahead(unended)
        if awake := [reader for reader in readable if self._rests_until[reader.key] <= now]:
            reader = _next_to_poll(awake)
            tasks = self._poll(reader)
            if tasks or reader.has_ended:
                self._pause_due = 0.0
                return tasks
        else:
            time.sleep(min(_REST_SECONDS, *(self._rests_until[reader.key] - now for reader in readable)))
        return self._pause() if all(reader.quiet_since for reader in readable) else []

    def _poll(self, reader: SourceReader) -> list[Task]:
        began = time.monotonic()
        tasks = reader.poll()
        if tasks:
            self._open_group = reader.stream.source.group if tasks[-1].chunk.is_partial else None
        if reader.quiet_since and len(self._readers) > 1:
            self._rests_until[reader.key] = reader.polled + max(_REST_SECONDS, _RESTING * (reader.polled - began))
        self._was_idle &= reader.is_idle or reader.has_ended
        return tasks

    def _pause(self) -> list[Task] | Pause:
        """Return the pause to report while all streams are quiet, or no task if none is due.

        The pause after a chunk is passed on at once. The polls that follow it need not each wake the whole driver.
        """
        is_idle = all(reader.is_idle or reader.release_cause for reader in self._readers)
        if is_idle and not self._was_idle and any(reader.is_timed for reader in self._readers):
            self._was_idle, self._ticked = True, time.monotonic()
            return Pause.QUIET if self._advances else Pause.IDLE
        if (now := time.monotonic()) < self._pause_due:
            return []
        self._pause_due = now + _QUIET_SECONDS
        return Pause.QUIET

    def _not_too_far_ahead(self, unended: list[SourceReader]) -> list[SourceReader]:
        """Return the readers that may be polled. The stream that is furthest behind is always among them."""
        live = (reader for reader in unended if reader.is_timed and not reader.is_idle)
        last = min(live, key=lambda reader: reader.greatest, default=None)
        held = [reader for reader in unended if self._must_wait(reader, last or reader)]
        now = time.monotonic()
        self._held_since = {reader.key: self._held_since.get(reader.key, now) for reader in held}
        for reader in held:
            if last and last.quiet_since and now - self._held_since[reader.key] > _WARNING_SECONDS:
                self._warn_once(reader, last)
        return [reader for reader in unended if reader not in held]

    def _must_wait(self, reader: SourceReader, last: SourceReader) -> bool:
        """Return whether reading on would only fill the state."""
        if reader.rows_past(last.greatest if reader.is_timed else NO_TIME) < _MOST_ROWS_AHEAD:
            return False
        if not (reader.stream.source.replayable or last.stream.source.replayable):
            return False  # one writer may supply both, and would block on the stream that is not read
        if self._closing_times is None:
            self._closing_times = self._find_closing_times()
        awaited = self._closing_times.get(reader.key, NO_TIME)
        # A window over a union, say, waits for both streams alike, and so only for the one that is behind.
        waits_for_last = awaited == self._closing_times.get(last.key) and reader.clock.closed >= last.greatest
        return awaited <= reader.clock.closed or waits_for_last

    def _warn_once(self, held: SourceReader, quiet: SourceReader) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._warn(
                f"The stream {held.stream.name} is far ahead of {quiet.stream.name}, which is quiet, and is not read "
                f"until that catches up. With idle_timeout, a quiet stream stops holding the others back."
            )

    def forced_clocks(self) -> dict[str, WatermarkState]:
        """Return a new clock for each idle or flushed stream, which keeps up with the least watermark of the others."""
        causes = {reader: reader.release_cause for reader in self._readers if reader.is_timed}
        if any(reader.clock.has_future_jump for reader in causes):
            return {}  # to go on from there would close what a rewind can save
        least = min((reader.clock.closed for reader, cause in causes.items() if not cause), default=None)
        least = self._by_wall_clock(causes) if least is None else least
        return {
            reader.key: reader.clock.forced(least, cause)
            for reader, cause in causes.items()
            if cause and reader.clock.closed < least
        }

    def _by_wall_clock(self, readers: Iterable[SourceReader]) -> int:
        """Return the greatest watermark of streams that are all idle, moved on by the time that has passed."""
        elapsed = time.monotonic() - self._ticked
        if not (self._advances and self._was_idle) or elapsed < _TICK_SECONDS:
            return NO_TIME
        self._ticked += elapsed
        reached = max((reader.clock.furthest for reader in readers), default=NO_TIME)
        return reached if reached == NO_TIME else reached + round(elapsed * 1e6)


def _next_to_poll(readers: list[SourceReader]) -> SourceReader:
    """Return the reader to poll next.

    An idle stream is asked first, since its watermark moves with the others for as long as it seems idle.
    """
    timed = [reader for reader in readers if reader.is_timed]
    timed.sort(key=lambda reader: (not reader.is_idle, reader.expected_time, reader.polled))
    return min([*timed[:1], *(reader for reader in readers if not reader.is_timed)], key=lambda reader: reader.polled)
