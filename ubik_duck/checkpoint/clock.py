"""A stream's watermark state: how far each of its partitions has come in event time."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from time import time as now

from .records import Record

NO_TIME = -(2**62)  # stands for NULL among times and watermarks
DAY = 86_400_000_000  # microseconds, as are all times here


def wall_clock() -> int:
    return int(now() * 1e6)


def as_datetime(micros: int) -> datetime:
    """Return a time as a datetime, clamped to the years that Python has."""
    return datetime(1970, 1, 1) + timedelta(microseconds=min(max(micros, -62 * 10**15), 253_402_300_799 * 10**6))


@dataclass(frozen=True)
class HeldRow:
    """A row so far ahead in event time that max_skew can judge it only when the next row comes."""

    row: str  # Arrow IPC, in base64
    position: int
    place: str
    raw: str

    def to_record(self) -> Record:
        return {"row": self.row, "position": self.position, "place": self.place, "raw": self.raw}

    @staticmethod
    def from_record(record: Record) -> HeldRow:
        return HeldRow(record["row"], record["position"], record["place"], record["raw"])


@dataclass(frozen=True)
class TimeJump:
    """A row that moved the watermark on by a day or more."""

    place: str
    time: int
    before: int  # the greatest time until then

    @property
    def is_into_future(self) -> bool:
        """Whether the row is more than a day ahead of the wall clock, and the rows before it were not."""
        return NO_TIME < self.before < wall_clock() + DAY < self.time

    def to_record(self) -> Record:
        return {"place": self.place, "time": self.time, "before": self.before}

    @staticmethod
    def from_record(record: Record) -> TimeJump:
        return TimeJump(record["place"], record["time"], record["before"])


@dataclass(frozen=True)
class PartitionState:
    """The watermark state of one partition."""

    lines: int = 0
    greatest: int = NO_TIME
    watermark: int = NO_TIME
    held: HeldRow | None = None
    ahead: int = NO_TIME  # the last row's time, if that is so far ahead that it counts only once the next row is too
    writer: str = ""  # of the chunk that had the greatest time
    jump: TimeJump | None = None  # the last

    def passed(self, delay: int | None) -> int:
        """Return its watermark under a delay, which the run that read its last row may not have had."""
        return self.watermark if delay is None else max(self.watermark, self.greatest - delay)

    def rewound(self, time: int) -> PartitionState:
        if self.watermark <= time:
            return self
        return replace(
            self, greatest=time, watermark=time, jump=self.jump if self.jump and self.jump.time <= time else None
        )

    def to_record(self) -> Record:
        return {
            "lines": self.lines,
            "greatest": self.greatest,
            "watermark": self.watermark,
            "held": self.held and self.held.to_record(),
            "ahead": self.ahead,
            "writer": self.writer,
            "leap": self.jump and self.jump.to_record(),
        }

    @staticmethod
    def from_record(record: Record) -> PartitionState:
        return PartitionState(
            lines=record["lines"],
            greatest=record["greatest"],
            watermark=record["watermark"],
            held=record["held"] and HeldRow.from_record(record["held"]),
            ahead=record["ahead"],
            writer=record["writer"],
            jump=record["leap"] and TimeJump.from_record(record["leap"]),
        )

    @staticmethod
    def from_records(records: dict[str, Record]) -> dict[int, PartitionState]:
        """Return each partition's state by its number, which JSON has as text."""
        return {int(number): PartitionState.from_record(record) for number, record in records.items()}


@dataclass(frozen=True)
class WatermarkState:
    """A stream's event-time clock: the watermark state of all its partitions. Each chunk gives a new one."""

    partitions: dict[int, PartitionState] = field(default_factory=dict)
    next_lines: dict[str, int] = field(default_factory=dict)  # by the chunk's counter
    closed: int = NO_TIME  # every partition has passed it, or it was forced
    forced_by: str = "idle_timeout"  # what last closed windows that a partition had not passed

    @property
    def greatest(self) -> int:
        """The greatest event time in any partition."""
        return max((state.greatest for state in self.partitions.values()), default=NO_TIME)

    @property
    def has_future_jump(self) -> bool:
        """Whether a row dated in the future has moved a partition's watermark."""
        return any(state.jump.is_into_future for state in self.partitions.values() if state.jump)

    @property
    def furthest(self) -> int:
        """The greatest watermark of any partition, or the closed time if that is later."""
        return max([self.closed, *(state.watermark for state in self.partitions.values())])

    @property
    def watermark(self) -> datetime | None:
        """The watermark that a user is shown. A forced closing does not take it past the rows."""
        known = [state.watermark for state in self.partitions.values() if state.watermark > NO_TIME]
        if not known:
            return None
        return as_datetime(min(max(known), max(min(known), self.closed)))

    def forced(self, time: int, cause: str) -> WatermarkState:
        """Return the clock with all windows closed up to a time, whether or not the partitions have passed it."""
        return replace(self, closed=time, forced_by=cause) if time > self.closed else self

    def rewound(self, time: int) -> WatermarkState:
        """Return the clock with no watermark later than a time."""
        partitions = {number: state.rewound(time) for number, state in self.partitions.items()}
        return replace(self, partitions=partitions, closed=min(self.closed, time), forced_by="rewind")

    def to_record(self) -> Record:
        return {
            "tracks": {str(number): state.to_record() for number, state in self.partitions.items()},
            "next_lines": self.next_lines,
            "closed": self.closed,
            "forced_by": self.forced_by,
        }

    @staticmethod
    def from_record(record: Record) -> WatermarkState:
        return WatermarkState(
            PartitionState.from_records(record["tracks"]), record["next_lines"], record["closed"], record["forced_by"]
        )
