"""Which stream is read next, and how the streams' watermarks bear on one another."""

from __future__ import annotations

import enum
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

from ..checkpoint.clock import NO_TIME, Clock
from .feed import Feed
from .watermarks import Task

_QUIET_SECONDS = 0.05  # between two empty batches, however often quiet sources are polled
_REST_SECONDS = 0.01  # between two polls of a quiet source that does not wait by itself
_RESTING = 4  # or so many times as long as the poll took, as with a broker that is down
_MOST_ROWS_AHEAD = 1_000_000
_TICK_SECONDS = 0.5  # between two steps of event time under on_idle='advance', as each is a commit
_WARNING_SECONDS = 1.0  # a shorter wait for a quiet stream is not worth a warning


class Pause(enum.Enum):
    """Why there is no next chunk."""

    QUIET = enum.auto()
    IDLE = enum.auto()  # every partition of every stream has just passed idle_timeout
    END = enum.auto()


class Schedule:
    """Of the streams with an event time, the one that is furthest behind is read. The others take turns with it."""

    def __init__(
        self, feeds: Sequence[Feed], closing_times: Callable[[], Mapping[str, int]], warn: Callable[[str], None]
    ) -> None:
        self._feeds, self._find_closing_times, self._warn = feeds, closing_times, warn
        self._closing_times: Mapping[str, int] | None = None  # as of the last commit
        self._rests_until = {feed.key: 0.0 for feed in feeds}
        self._pause_due = 0.0
        self._was_idle = False
        self._advances = any(feed.stream.options.on_idle == "advance" for feed in feeds)
        self._ticked = 0.0  # when event time last moved by the clock
        self._held_since: dict[str, float] = {}
        self._has_warned = False

    def committed(self) -> None:
        self._closing_times = None

    def next(self) -> list[Task] | Pause:
        """It may give no task, after a moment's wait."""
        unended = [feed for feed in self._feeds if not feed.has_ended]
        if not unended:
            return Pause.END
        now = time.monotonic()
        readable = self._not_too_far_ahead(unended)
        if awake := [feed for feed in readable if self._rests_until[feed.key] <= now]:
            feed = _whose_turn(awake)
            tasks = self._poll(feed)
            if tasks or feed.has_ended:
                self._pause_due = 0.0
                return tasks
        else:
            time.sleep(min(_REST_SECONDS, *(self._rests_until[feed.key] - now for feed in readable)))
        return self._pause() if all(feed.quiet_since for feed in readable) else []

    def _poll(self, feed: Feed) -> list[Task]:
        began = time.monotonic()
        tasks = feed.poll()
        if feed.quiet_since and len(self._feeds) > 1:
            self._rests_until[feed.key] = feed.polled + max(_REST_SECONDS, _RESTING * (feed.polled - began))
        self._was_idle &= feed.is_idle or feed.has_ended
        return tasks

    def _pause(self) -> list[Task] | Pause:
        """The pause after a chunk is passed on at once. The polls that follow it need not each wake the whole driver."""
        is_idle = all(feed.is_idle or feed.gives_way for feed in self._feeds)
        if is_idle and not self._was_idle and any(feed.is_timed for feed in self._feeds):
            self._was_idle, self._ticked = True, time.monotonic()
            return Pause.QUIET if self._advances else Pause.IDLE
        if (now := time.monotonic()) < self._pause_due:
            return []
        self._pause_due = now + _QUIET_SECONDS
        return Pause.QUIET

    def _not_too_far_ahead(self, unended: list[Feed]) -> list[Feed]:
        """The stream that is furthest behind is always among them."""
        live = (feed for feed in unended if feed.is_timed and not feed.is_idle)
        last = min(live, key=lambda feed: feed.greatest, default=None)
        held = [feed for feed in unended if self._must_wait(feed, last or feed)]
        now = time.monotonic()
        self._held_since = {feed.key: self._held_since.get(feed.key, now) for feed in held}
        for feed in held:
            if last and last.quiet_since and now - self._held_since[feed.key] > _WARNING_SECONDS:
                self._warn_once(feed, last)
        return [feed for feed in unended if feed not in held]

    def _must_wait(self, feed: Feed, last: Feed) -> bool:
        """Whether reading on would only fill the state."""
        if feed.rows_past(last.greatest if feed.is_timed else NO_TIME) < _MOST_ROWS_AHEAD:
            return False
        if not (feed.stream.source.replayable or last.stream.source.replayable):
            return False  # one writer may feed both, and would block on the stream that is not read
        if self._closing_times is None:
            self._closing_times = self._find_closing_times()
        awaited = self._closing_times.get(feed.key, NO_TIME)
        # A window over a union, say, waits for both streams alike, and so only for the one that is behind.
        waits_for_last = awaited == self._closing_times.get(last.key) and feed.clock.closed >= last.greatest
        return awaited <= feed.clock.closed or waits_for_last

    def _warn_once(self, held: Feed, quiet: Feed) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._warn(
                f"The stream {held.stream.name} is far ahead of {quiet.stream.name}, which is quiet, and is not read "
                f"until that catches up. With idle_timeout, a quiet stream stops holding the others back."
            )

    def brought_along(self) -> dict[str, Clock]:
        """The new clock of each stream that gives way, and so keeps up with the least watermark of the others."""
        causes = {feed: feed.gives_way for feed in self._feeds if feed.is_timed}
        if any(feed.clock.has_strayed for feed in causes):  # to go on from there would close what a rewind can save
            return {}
        least = min((feed.clock.closed for feed, cause in causes.items() if not cause), default=None)
        least = self._by_the_clock(causes) if least is None else least
        return {
            feed.key: feed.clock.forced(least, cause)
            for feed, cause in causes.items()
            if cause and feed.clock.closed < least
        }

    def _by_the_clock(self, feeds: Iterable[Feed]) -> int:
        """For streams that are all idle: the greatest of their watermarks, moved on by the time that has passed."""
        elapsed = time.monotonic() - self._ticked
        if not (self._advances and self._was_idle) or elapsed < _TICK_SECONDS:
            return NO_TIME
        self._ticked += elapsed
        reached = max((feed.clock.furthest for feed in feeds), default=NO_TIME)
        return reached if reached == NO_TIME else reached + round(elapsed * 1e6)


def _whose_turn(feeds: list[Feed]) -> Feed:
    """An idle stream is asked first, since its watermark moves with the others for as long as it seems idle."""
    timed = sorted((feed for feed in feeds if feed.is_timed), key=lambda f: (not f.is_idle, f.expected, f.polled))
    return min([*timed[:1], *(feed for feed in feeds if not feed.is_timed)], key=lambda feed: feed.polled)
