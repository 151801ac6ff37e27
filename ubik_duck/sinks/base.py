"""What delivery needs of a sink."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..errors import UbikError
from ..rendering import Results

Resume = dict[str, Any]  # JSON that the checkpoint keeps for the sink


@dataclass(frozen=True)
class Delivery:
    """Results from number `first` on. After a crash, the one delivery in hand is made again, the same."""

    job: str
    first: int
    results: Results
    keys: tuple[int, ...] | None = None  # the columns that tell groups apart
    replaces: str = ""  # 'group' if a row takes the place of its group's last, 'all' if these start the result anew

    @property
    def end(self) -> int:
        return self.first + len(self.results.table)


class Sink:
    def check(self, job: str, resume: Resume, *, pending: bool) -> None:
        """Refuses a sink that holds anything but this job's results. With `pending`, a delivery may be half made."""

    def write(self, delivery: Delivery, resume: Resume) -> Resume:
        """Makes the delivery durable, without repeating any part of it that already is."""
        raise NotImplementedError

    def close(self) -> None:
        pass


def occupied(name: str) -> UbikError:
    message = f"{name} holds data that this job did not write, and will not be overwritten."
    return UbikError("SINK_ERROR", message, "Move it away, or choose another place.")


def vanished(name: str) -> UbikError:
    message = f"{name} no longer has the results that this job delivered to it."
    return UbikError("SINK_ERROR", message, "Restore it, or start over with a new checkpoint.")
