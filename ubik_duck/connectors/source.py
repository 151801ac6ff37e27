"""What the driver needs of a source."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from ..formats.payloads import Payload

Position = dict[str, Any]  # JSON; a chunk's position holds only the entries that it changes

STAR = "*"  # among the names that a query has, if it takes every column
POLL_SECONDS = 0.02
MOST_PARTITIONS = 2**15  # a row's position is its partition and then 48 bits


@dataclass(frozen=True)
class Stretch:
    """Those of a chunk's lines that come from one place."""

    label: str = ""  # a row's place is this text and then its line's number
    counter: str = ""  # stretches with the same counter number their lines on from one another
    first_line: int | None = None  # the number of its first line, if the source knows it
    writer: str = ""  # tells apart the origins of one partition's rows, such as the files of a folder
    start: int = 0  # how many of the chunk's lines come before it


@dataclass(frozen=True)
class Chunk:
    payload: Payload
    position: Position = field(default_factory=dict)  # where the source stands after it
    stretches: tuple[Stretch, ...] = (Stretch(),)
    partition: int = 0


class Source:
    """It is rebuilt from its position alone, and hands out each record once and in order."""

    name: str  # part of the job's identity; never holds a secret
    replayable = True
    finite = True  # it has an end that a run can wait for
    waits = True  # a run clears it if it has other sources, which a wait in `read` would hold up
    warn: Callable[[str], None] = staticmethod(lambda message: None)  # a run sets it, to tell the user at once
    watermark: Callable[[int], int | None] = staticmethod(lambda partition: None)  # likewise; it lags behind `read`

    @property
    def patience(self) -> float:
        """How many seconds `read` may wait for a record."""
        return POLL_SECONDS if self.waits else 0.0

    def sample(self) -> Iterator[Payload]:
        """Records from across the source, for inferring types. Reading is not affected."""
        raise NotImplementedError

    def check(self, position: Position) -> None:
        """Raises SOURCE_CHANGED if what was read up to the position is no longer there."""

    def read(self, position: Position, columns: Collection[str] | None) -> Iterator[Chunk | None]:
        """Chunks from the position on, with at least these columns, or with all.

        It yields None whenever nothing is ready, and then waits a moment if it `waits`.
        """
        raise NotImplementedError

    def survey(self) -> Iterator[Payload]:
        """All that the source holds now, if it can be read without harm."""
        return iter(())

    def origin(self, position: Position) -> Position | None:
        """The position from which all that was read can be read again, if there is one."""
        return {} if self.replayable else None

    def partitions(self, quiet: bool) -> dict[int, bool]:
        """Each partition, and whether it has been read to its present end. `quiet` says that `read` yielded None."""
        return {0: quiet}

    def remaining(self, position: Position) -> int | None:
        """How many bytes or rows are left, if that is known."""
        return None

    def backlog_to_record(self, position: Position) -> int | None:
        """`remaining`, if a reader of the checkpoint could not find it out. Each commit asks, so it must be quick."""
        return None

    def committed(self, position: Position) -> None:
        """Tells it that the position is durable."""

    def notes(self) -> list[str]:
        """What the user should know at the end of a run."""
        return []

    def close(self) -> None:
        pass
