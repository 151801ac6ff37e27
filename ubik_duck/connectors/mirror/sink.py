"""The proof and the write that all table sinks share."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...errors import UbikError
from ..sink import RESULTS_KEPT, Delivery, Holding, NotOurs, Receipt, Sink
from .commit import Commit, LedgerEntry

_RESYNC = "run once with resync=True (--resync), which writes the table anew"


class TableState(NamedTuple):
    """A table as a proof finds it."""

    rows: int = 0  # counted as the ledger counts them
    entry: LedgerEntry | None = None  # the job's, if it has written there
    staged_rows: int = 0
    exists: bool = True

    @property
    def is_as_recorded(self) -> bool:
        """Whether it has as many rows as the job left there."""
        return self.entry.rows in (None, self.rows) if self.entry else not self.rows

    def holding(self, delivery: Delivery) -> Holding:
        if self.entry and self.is_as_recorded:
            return Holding.of(self.entry.results, delivery)
        if not self.rows:
            return Holding.of(0, delivery)
        if not self.entry:
            return Holding.FOREIGN
        return Holding.LESS if self.rows < (self.entry.rows or 0) else Holding.MORE


class Edited(Exception):
    """Someone else has changed the rows that the job wrote. The argument is a clause that says how it shows."""

    @staticmethod
    def lacks(row: str) -> Edited:
        return Edited(f"it lacks the row {row:.200}, which the job is to update or delete")


def require_same_keys(recorded: str | None, found: str) -> None:
    """Raise `Edited` if two checksums of a table's keys differ. Those of different methods prove nothing.

    An insert by key may or may not have a row to update, so only this shows that one is lost.
    """
    if recorded and recorded != found and recorded.split(":")[0] == found.split(":")[0]:
        raise Edited("its keys are not those that the job wrote")


class MirrorSink(Sink):
    """A table that equals the result as of some whole commit.

    A delivery that may end within a commit is staged, out of readers' sight. The next one that ends a commit is applied
    with all that is staged. Either write records a `LedgerEntry` with its rows, which the next proof compares with the table.
    A kind of table supplies `inspect`, `stage`, `apply`, `clear` and `how_to_accept`. The first three may raise `Edited`.
    """

    is_to_be_emptied = False  # before the next delivery, whatever it holds
    _state = TableState()  # as the last proof found it
    _has_created = False  # the receipts say so from then on, as a table that the user made is never dropped

    def inspect(self, delivery: Delivery) -> TableState:
        raise NotImplementedError

    def stage(self, commit: Commit) -> None:
        raise NotImplementedError

    def apply(self, commit: Commit) -> None:
        raise NotImplementedError

    def clear(self, delivery: Delivery, *, drops: bool) -> None:
        """Take out the job's rows and its ledger entry, and the table too if it `drops` that."""
        raise NotImplementedError

    def how_to_accept(self, delivery: Delivery) -> str:
        """Return a sentence that tells the user how to go on with the table as it is."""
        raise NotImplementedError

    def holding(self, delivery: Delivery) -> Holding:
        with self._reporting_edits(delivery):
            self._state = self.inspect(delivery)
        return self._state.holding(delivery)

    def remedy(self, holding: Holding, delivery: Delivery) -> str:
        start_over = super().remedy(holding, delivery)
        ways = f"{_RESYNC}. Or {start_over}"
        return ways if self._state.is_as_recorded else f"{ways} {self.how_to_accept(delivery)}"

    def found_by_any(self, deliveries: Iterable[Delivery]) -> TableState:
        """Return the table as it is, with the ledger's entry for the first of some deliveries' jobs that has one."""
        with self.claimed(to_write=False):
            for delivery in deliveries:
                if (state := self.inspect_to_remove(delivery)).entry:
                    break
        return state

    def write(self, delivery: Delivery) -> None:
        state = self._state
        before = state.entry if state.entry and state.is_as_recorded else LedgerEntry()
        with self._reporting_edits(delivery):
            (self.apply if delivery.ends_commit else self.stage)(Commit(delivery, state.staged_rows, before))
        self._has_created |= not state.exists

    def deliver(self, delivery: Delivery) -> Receipt:
        if self.is_to_be_emptied:
            with self.claimed(to_write=True):
                self.inspect_to_remove(delivery)
                self.clear(delivery, drops=False)
            self.is_to_be_emptied = False
        receipt = super().deliver(delivery)
        return receipt | {"created": True} if self._has_created or "created" in delivery.receipt else receipt

    def remove(self, delivery: Delivery) -> list[str]:
        with self.claimed(to_write=False):
            state = self.inspect_to_remove(delivery)
            entry = state.entry
            if state.rows and not (entry and entry.rows == state.rows and not entry.is_edited):
                raise NotOurs("its rows are not those that the job left there")
            drops = bool(entry and entry.rows == state.rows) and "created" in delivery.receipt  # else it may be new
            if entry or not state.exists:
                self.clear(delivery, drops=drops)
        what = self.name[0].lower() + self.name[1:]
        return [what if drops else f"the rows of {what}"] if drops or state.rows else []

    def inspect_to_remove(self, delivery: Delivery) -> TableState:
        """Return what `inspect` does, for a delivery that lacks the result's columns."""
        return self.inspect(delivery)

    @contextlib.contextmanager
    def _reporting_edits(self, delivery: Delivery) -> Iterator[None]:
        try:
            yield
        except Edited as edited:
            hint = f"Put the rows back as they were, or {_RESYNC}. {RESULTS_KEPT} {self.how_to_accept(delivery)}"
            raise UbikError("SINK_ERROR", f"{self.name} has been edited: {edited}.", hint) from None
