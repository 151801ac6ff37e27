"""The protocol of sinks: a delivery, and the proof that each sink makes before it writes one."""

from __future__ import annotations

import contextlib
import enum
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa

from ..duck.engine import Connection
from ..duck.results import Results
from ..errors import UbikError
from ..options import Options

Receipt = dict[str, Any]  # JSON that a sink gives for a delivery, and that the checkpoint keeps for it
OwnFile = Callable[[], tuple[Connection, str]]  # gives the checkpoint's connection and database
PROVISIONAL_FILE = ".provisional.parquet"  # how the name of a file ends that a later run may replace
SINK_HINT = "Fix the sink and run again. With a checkpoint, no result is lost."
RESULTS_KEPT = "With a checkpoint, no result is lost."  # for the end of a hint


class Revision(enum.Enum):
    """What a result does to those before it."""

    NONE = enum.auto()
    BY_KEY = enum.auto()  # a step's inserts take the place of all that their key had, and a delete alone leaves none
    BY_ROW = enum.auto()  # a delete takes away one copy of its row


class Cut(NamedTuple):
    """The sink is to lose its last results."""

    start: int  # the number of the first
    receipt: Receipt  # for those that stay


@dataclass(frozen=True)
class Delivery:
    """A job's results from number `first` on. Until it is acknowledged it is offered again, the same, in any run."""

    job: str
    first: int
    results: Results
    receipt: Receipt = field(default_factory=dict)  # for the delivery before
    keys: tuple[int, ...] | None = None  # the columns that tell groups apart
    revision: Revision = Revision.NONE
    replaces_from: int | None = None  # the result with this number and those after it take the place of all before
    ends_commit: bool = True  # if not, another delivery follows, which may have more of the same commit
    steps: pa.ChunkedArray | None = None  # for each row, a number that is greater if it was emitted later
    deletes: pa.ChunkedArray | None = None  # for each row, 1 if it retracts an earlier one and else 0
    has_refused: bool = False  # whether an earlier result was `Refused`, so that a change may find no row to change
    superseded: frozenset[int] = frozenset()  # for a topic: the numbers of deletes whose key gets a row in their step
    is_provisional: bool = False  # a later cut may take its results away
    cut: Cut | None = None  # only in a delivery with no results

    @property
    def end(self) -> int:
        return self.first + len(self.results.table)

    def counted_from(self, start: int) -> Delivery:
        """Return the delivery for a sink that came in at result `start`, and takes the rest for a job of its own."""
        if not start:
            return self
        replaces_from = self.replaces_from
        return replace(
            self,
            job=uuid.uuid5(uuid.NAMESPACE_OID, f"{self.job} {start}").hex,
            first=self.first - start,
            replaces_from=None if replaces_from is None or replaces_from < start else replaces_from - start,
            cut=self.cut and Cut(self.cut.start - start, self.cut.receipt),
            superseded=frozenset(number - start for number in self.superseded),
        )


class Holding(enum.Enum):
    """What a sink holds, against the delivery that comes next."""

    ALL_BEFORE = enum.auto()  # and at most a torn piece of this one, which a write will mend
    THIS_TOO = enum.auto()  # it was written, but a crash came before it was acknowledged
    LESS = enum.auto()
    MORE = enum.auto()
    FOREIGN = enum.auto()

    @staticmethod
    def of(count: int, delivery: Delivery) -> Holding:
        """Return the holding of a sink that has `count` of the job's results."""
        if count == delivery.first:
            return Holding.ALL_BEFORE
        if count == delivery.end:
            return Holding.THIS_TOO
        return Holding.LESS if count < delivery.first else Holding.MORE


class Refused(Exception):
    """The sink can never take some rows of a delivery, for their values. It holds nothing of that delivery.

    `causes` has a clause for each, such as "its column name has a NUL character", by its place in `results`.
    It need not have them all: the delivery is offered again without these.
    """

    def __init__(self, causes: Mapping[int, str], hint: str = "") -> None:
        super().__init__(causes, hint)
        self.causes, self.hint = causes, hint  # the hint says how the sink or the query could take such a row


class NotOurs(Exception):
    """A sink holds data that the job did not write, and is not removed. The argument is a clause that says so."""


class Sink:
    """Where results go. Before it writes, a sink proves that it holds exactly what the checkpoint says it was given.

    A run calls `verify` before it reads a row, `deliver` after each commit that has results, and `close`. A kind of
    sink supplies the other methods. Any of them may raise `Unavailable`, and none blocks for long.
    """

    name: str  # for messages
    patience = 10.0  # how many seconds a job that is not followed waits for it

    def verify(self, delivery: Delivery) -> None:
        """Prove what the sink holds, and change no result. `delivery` comes next, and is empty if no result waits."""
        with self.claimed(to_write=False):
            self._prove(delivery)

    def deliver(self, delivery: Delivery) -> Receipt:
        """Write the delivery unless the sink has it already, and return its receipt."""
        with self.claimed(to_write=True):
            if self._prove(delivery) is Holding.ALL_BEFORE:
                self.write(delivery)
            return self.receipt(delivery)

    def _prove(self, delivery: Delivery) -> Holding:
        holding = self.holding(delivery)
        if holding is Holding.LESS:
            message = f"{self.name} no longer has the results that this job delivered to it."
            raise UbikError("SINK_ERROR", message, f"Restore it. Or {self.remedy(holding, delivery)}")
        if holding is Holding.MORE:
            message = (
                f"{self.name} holds more than the {delivery.first:,} results that the checkpoint says were delivered. "
                "The checkpoint is an older copy or has lost its .wal file, or something else has written there."
            )
            hint = f"Put back the newest checkpoint, with its .wal. Or {self.remedy(holding, delivery)}"
            raise UbikError("SINK_ERROR", message, hint)
        if holding is Holding.FOREIGN:
            message = f"{self.name} holds data that this job did not write, and will not be overwritten."
            hint = (
                "Give the job a new sink, with evolve." if delivery.first else "Move it away, or choose another place."
            )
            raise UbikError("SINK_ERROR", message, hint)
        return holding

    def claimed(self, *, to_write: bool) -> contextlib.AbstractContextManager[object]:
        """Return a context that keeps other writers out from the proof to the end of the write."""
        return contextlib.nullcontext()

    def holding(self, delivery: Delivery) -> Holding:
        """Return what the sink holds, against the delivery that comes next."""
        raise NotImplementedError

    def remedy(self, holding: Holding, delivery: Delivery) -> str:
        """Return a clause that says what else the user can do about LESS or MORE."""
        return "give the job a new sink with evolve, or start over with a new checkpoint and an empty sink."

    def write(self, delivery: Delivery) -> None:
        """Add the delivery, or make its cut. An empty one still creates the file or table."""
        raise NotImplementedError

    def receipt(self, delivery: Delivery) -> Receipt:
        """Make sure that the delivery is durable, and return what the next proof needs."""
        return {}

    def remove(self, delivery: Delivery) -> list[str]:
        """Remove all that the job has written, and return its names, or raise `NotOurs`. `delivery` would come next."""
        raise NotImplementedError

    def close(self) -> None:
        pass


@dataclass(frozen=True)
class Target:
    """A sink as the user names it. Making and checking one opens nothing."""

    kind: ClassVar[str]
    is_table: ClassVar[bool] = False  # it mirrors the result, and shows whole commits only
    can_cut: ClassVar[bool] = False  # its sink takes a delivery's `cut`
    makes_files: ClassVar[bool] = False  # each delivery adds files, so it rolls and can be partitioned

    name: str  # part of the job's identity; never holds a secret
    path: str = ""  # its file or folder, if that is on this machine

    def only_appends(self, keys: Sequence[int] | None) -> bool:
        """Return whether the sink has no way to let a row take the place of another, given a result's key columns."""
        return not self.is_table

    def named_key(self, options: Options) -> tuple[str, ...]:
        """Return the columns that the user has chosen for its records' keys, if it has such keys."""
        return ()

    def check(self, names: Sequence[str], types: Sequence[str], options: Options) -> None:
        """Raise an error for a result that the sink cannot hold."""

    def can_retype(self, columns: set[int], keys: Sequence[int]) -> bool:
        """Return whether later results may have wider types in these columns than those that the sink holds."""
        return True

    def open(self, options: Options, own: OwnFile | None) -> Sink:
        """Return the sink. `own` is given if it is in the checkpoint's file."""
        raise NotImplementedError


def replaced_provisional(path: str) -> UbikError:
    """Return the error for a job that has read a provisional file of another's, which is now gone."""
    message = f"{path} had provisional results, and the job that wrote it has replaced them since they were read."
    hint = "Run that job with flush=False (--no-flush) or follow, so that it writes only final ones. Then start this one over."
    return UbikError("SOURCE_CHANGED", message, hint)
