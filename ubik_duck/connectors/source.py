"""The protocol of sources: chunks of records, and positions to resume from."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from ..formats.changes import ChangeFormat
from ..formats.payloads import Payload

Position = dict[str, Any]  # JSON; a chunk's position holds only the entries that it changes

STAR = "*"  # among the names that a query has, if it takes every column
POLL_SECONDS = 0.02
MOST_PARTITIONS = 2**15  # a row's position is its partition and then 48 bits


@dataclass(frozen=True)
class Stretch:
    """The lines of a chunk that come from one place, such as one file."""

    label: str = ""  # a row's place is this text and then its line's number
    counter: str = ""  # stretches with the same counter number their lines on from one another
    first_line: int | None = None  # the number of its first line, if the source knows it
    writer: str = ""  # tells apart the origins of one partition's rows, such as the files of a folder
    start: int = 0  # how many of the chunk's lines come before it


@dataclass(frozen=True)
class Chunk:
    """Whole records of one partition, which one worker decodes."""

    payload: Payload
    position: Position = field(default_factory=dict)  # where the source stands after it
    stretches: tuple[Stretch, ...] = (Stretch(),)
    partition: int = 0
    is_partial: bool = False  # no commit may end with it, as a transaction goes on in its source's `group`


@dataclass(frozen=True)
class ReadContext:
    """What a run gives a source to read with."""

    columns: Collection[str] | None = None  # those that a chunk must have, or None for all
    warn: Callable[[str], None] = lambda message: None  # tells the user at once
    watermark: Callable[[int], int | None] = lambda partition: None  # it lags behind what has been read
    job: str = ""  # an id that stays with the job from before its first row
    may_wait: bool = True  # false if the run has other sources, which a wait would hold up

    @property
    def poll_seconds(self) -> float:
        """How long the source may wait for a record before it yields None."""
        return POLL_SECONDS if self.may_wait else 0.0


class Source:
    """A stream of records, each handed out once and in order. It resumes from its position alone.

    A kind of source supplies `sample` and `read`. One that stores a position also supplies `check`.
    """

    name: str  # part of the job's identity; never holds a secret
    replayable = True
    can_grow = True  # while it is read, so that `follow` waits for more
    finite = True  # it has an end that a run can wait for
    is_remote = False  # only the job can ask it, so each commit records `remaining`, which must then be quick
    has_keys = False  # its records have keys besides their columns
    changes: ChangeFormat | None = None  # if its rows are a table's changes, whatever the options say
    outage: str | None = None  # why it is away, if it waits for that without an `Outage`
    group = ""  # the name of the sources whose transactions span one another, if its chunks can be partial

    def sample(self) -> Iterator[Payload]:
        """Yield records from across the source, for inferring types. Reading is not affected."""
        raise NotImplementedError

    def read(self, position: Position, context: ReadContext) -> Iterator[Chunk | None]:
        """Yield the chunks from the position on, and None whenever nothing is ready."""
        raise NotImplementedError

    def check(self, position: Position) -> None:
        """Raise SOURCE_CHANGED if what was read up to the position is no longer there."""

    def survey(self) -> Iterator[Payload]:
        """Yield all that the source holds now, if it can be read without harm."""
        return iter(())

    def origin(self, position: Position) -> Position | None:
        """Return the position from which all that was read can be read again, if there is one."""
        return {} if self.replayable else None

    def partitions(self, quiet: bool) -> dict[int, bool]:
        """Return whether each partition has been read to its present end. `quiet` says that `read` yielded None."""
        return {0: quiet}

    def look_again(self) -> None:
        """Count as behind until the source has next been asked. Any thread may call it."""

    def remaining(self, position: Position) -> int | None:
        """Return how many bytes or rows are left, if that is known."""
        return None

    def committed(self, position: Position) -> None:
        """Take note that the position is durable."""

    def notes(self) -> list[str]:
        """Return what the user should know at the end of a run."""
        return []

    def close(self) -> None:
        pass
