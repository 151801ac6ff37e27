"""How far a stream has come in event time."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from time import time as now
from typing import Any

NO_TIME = -(2**62)  # stands for NULL among times and watermarks
DAY = 86_400_000_000  # microseconds, as are all times here


def as_datetime(micros: int) -> datetime:
    """Within the years that Python has."""
    return datetime(1970, 1, 1) + timedelta(microseconds=min(max(micros, -62 * 10**15), 253_402_300_799 * 10**6))


@dataclass(frozen=True)
class Held:
    """A row so far ahead that max_skew must see the next before it can judge."""

    row: str  # Arrow IPC, in base64
    position: int
    place: str
    raw: str


@dataclass(frozen=True)
class Leap:
    """A row that moved the watermark on by a day or more."""

    place: str
    time: int
    before: int  # the greatest time until then

    @property
    def is_into_future(self) -> bool:
        """By more than a day, on this machine's clock."""
        return NO_TIME < self.before < now() * 1e6 + DAY < self.time


@dataclass(frozen=True)
class Track:
    """One partition's time."""

    lines: int = 0
    greatest: int = NO_TIME
    watermark: int = NO_TIME
    held: Held | None = None
    writer: str = ""  # of the chunk that had the greatest time
    leap: Leap | None = None  # the last

    def rewound(self, time: int) -> Track:
        if self.watermark <= time:
            return self
        return replace(
            self, greatest=time, watermark=time, leap=self.leap if self.leap and self.leap.time <= time else None
        )

    @staticmethod
    def from_json(stored: dict[str, Any]) -> Track:
        held, leap = stored["held"], stored.get("leap")
        return replace(Track(**stored), held=Held(**held) if held else None, leap=Leap(**leap) if leap else None)

    @staticmethod
    def all_from_json(stored: dict[str, Any]) -> dict[int, Track]:
        return {int(number): Track.from_json(track) for number, track in stored.items()}


@dataclass(frozen=True)
class Clock:
    tracks: dict[int, Track] = field(default_factory=dict)
    next_lines: dict[str, int] = field(default_factory=dict)  # by the chunk's counter
    closed: int = NO_TIME  # every partition has passed it, or it was forced
    forced_by: str = "idle_timeout"  # what last closed windows that a partition had not passed

    @property
    def greatest(self) -> int:
        """Of the times seen."""
        return max((track.greatest for track in self.tracks.values()), default=NO_TIME)

    @property
    def has_strayed(self) -> bool:
        """Whether a row from the future has taken it along."""
        return any(track.leap.is_into_future for track in self.tracks.values() if track.leap)

    @property
    def furthest(self) -> int:
        """The watermark, if no partition held it back."""
        return max([self.closed, *(track.watermark for track in self.tracks.values())])

    @property
    def watermark(self) -> datetime | None:
        """As a user is told it. A forced closing does not take it past the rows."""
        known = [track.watermark for track in self.tracks.values() if track.watermark > NO_TIME]
        if not known:
            return None
        return as_datetime(min(max(known), max(min(known), self.closed)))

    def forced(self, time: int, cause: str) -> Clock:
        return replace(self, closed=time, forced_by=cause) if time > self.closed else self

    def rewound(self, time: int) -> Clock:
        tracks = {number: track.rewound(time) for number, track in self.tracks.items()}
        return replace(self, tracks=tracks, closed=min(self.closed, time), forced_by="rewind")

    @staticmethod
    def from_json(stored: dict[str, Any]) -> Clock:
        return replace(Clock(**stored), tracks=Track.all_from_json(stored["tracks"]))
