"""Gives the results that no watermark has made final, at the end of a run or `early`, and amends earlier ones."""

from __future__ import annotations

from ..checkpoint.outbox import Outbox
from ..checkpoint.progress import Span
from ..checkpoint.provisional import Provisional
from ..checkpoint.transaction import Transaction
from ..errors import row_failures, within
from ..job.emission import Emission
from ..options import Ending
from ..plan.output import Amendment, Pace
from .run import Run
from .sieve import Sieve, record


class Amender:
    """Ends a commit for one output, whose results from number `first` on are final.

    Provisional results give way no later than final ones come, so a sink never has a row in both forms.
    """

    def __init__(self, run: Run, emission: Emission, sieve: Sieve | None, first: int) -> None:
        self._run, self._emission, self._mode, self._first = run, emission, emission.output.mode, first
        self._tx, self._outbox = Transaction(run.store, sieve=sieve), Outbox(run.store, emission.name)
        self._provisional = Provisional(self._outbox, self._tx)

    def amend(self, ending: Ending | None) -> None:
        """Give, replace or withdraw the provisional results. An `ending` says that the sources have ended."""
        job, mode, tx, progress = self._run.job, self._mode, self._tx, self._outbox.progress
        is_whole, has_final = mode.pace is Pace.WHOLE, progress.produced > self._first
        if mode.amendment is Amendment.NONE and not is_whole:
            progress.provisional_from = None  # a file that turns from a result to its updates keeps that
        elif ending is Ending.PROVISIONAL or (ending and is_whole):
            if has_final or self._are_stale:
                self._replace(gives_open=True)
        elif job.options.early and not (ending or is_whole):  # a row that fails may yet be mended, or be skipped
            if has_final or self._are_stale:
                self._replace(gives_open=not tx.sieve)
        elif self._provisional.are_out and not is_whole:
            if ending or not job.spec.ends_provisionally:
                self._replace(gives_open=False)
            elif has_final:
                # A sink that can delete is kept up to date, so that it does not lose rows and get them back. But not
                # once a row has failed, as one of a window that is only partly read may.
                self._replace(gives_open=mode.amendment is Amendment.RETRACT and not tx.sieve)

    @property
    def _are_stale(self) -> bool:
        return self._provisional.cursor.get("emitted") != self._tx.progress.batch

    def _replace(self, *, gives_open: bool) -> None:
        """Put the open results, or none, in the place of the provisional ones."""
        tx, emission = self._tx, self._emission
        with within(emission.place), row_failures():
            current = self._run.state.current(tx, emission.plan.graph) if gives_open else None
            if self._mode.amendment is Amendment.ADD and not gives_open:
                self._provisional.confirm(self._first)
            else:
                self._give(emission.output.query(current) if current else None)
            tx.settle()
        self._provisional.cursor["emitted"] = tx.progress.batch if gives_open else -1
        record(self._run.store, tx)

    def _give(self, rows: str | None) -> None:
        mode, progress = self._mode, self._outbox.progress
        if mode.amendment in (Amendment.ADD, Amendment.RETRACT):
            changes = rows and self._as_changes(rows)
            self._provisional.exchange(self._first, changes, retracts=mode.amendment is Amendment.RETRACT)
            return
        final_end = progress.produced
        self._outbox.append(rows, None, replaces=mode.amendment is Amendment.REPLACE)
        if mode.amendment is Amendment.CUT:
            sink_from = self._run.job.record.outputs[self._emission.name].sink_from
            start = sink_from if mode.pace is Pace.WHOLE else progress.provisional_from
            if start is not None and start < self._first:
                progress.cuts.append(Span(start, self._first))
            progress.provisional_from = final_end if progress.produced > final_end else None

    def _as_changes(self, rows: str) -> str:
        """Return what the open rows change in the final results, each with whether it is a delete."""
        changelog = self._emission.changelog
        return changelog.changes_to(self._tx, rows) if changelog else f"(SELECT *, false FROM ({rows}))"
