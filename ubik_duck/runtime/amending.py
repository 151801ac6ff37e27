"""Gives the results that no watermark has made final, at the end of a run or `early`, and amends earlier ones."""

from __future__ import annotations

from ..checkpoint import outbox, provisional
from ..checkpoint.progress import Span
from ..checkpoint.transaction import Transaction
from ..errors import row_failures
from ..operators.changelog import Changelog
from ..options import Ending
from ..plan.output import Amendment, Pace
from .run import Run
from .sieve import Sieve, record


def amend(run: Run, sieve: Sieve | None, first: int, ending: Ending | None = None) -> None:
    """End a commit, whose results from number `first` on are final. An `ending` says that the sources have ended.

    Provisional results give way no later than final ones come, so a sink never has a row in both forms.
    """
    mode, tx = run.job.result.mode, Transaction(run.store, sieve=sieve)
    progress, is_whole, has_final = tx.progress, mode.pace is Pace.WHOLE, tx.progress.produced > first
    if mode.amendment is Amendment.NONE and not is_whole:
        progress.provisional_from = None  # a file that turns from a result to its updates keeps that
    elif ending is Ending.PROVISIONAL or (ending and is_whole):
        if has_final or tx.cursor(provisional.NAME).get("emitted") != progress.batch:
            _replace(run, tx, first, gives_open=True)
    elif run.job.options.early and not (ending or is_whole):  # a row that fails may yet be mended, or be skipped
        if has_final or tx.cursor(provisional.NAME).get("emitted") != progress.batch:
            _replace(run, tx, first, gives_open=not sieve)
    elif provisional.are_out(progress) and not is_whole:
        if ending or not run.job.spec.ends_provisionally:
            _replace(run, tx, first, gives_open=False)
        elif has_final:
            # A sink that can delete is kept up to date, so that it does not lose rows and get them back. But not
            # once a row has failed, as one of a window that is only partly read may.
            _replace(run, tx, first, gives_open=mode.amendment is Amendment.RETRACT and not sieve)


def _replace(run: Run, tx: Transaction, first: int, *, gives_open: bool) -> None:
    """Put the open results, or none, in the place of the provisional ones."""
    with row_failures():
        current = run.state.current(tx) if gives_open else None
        if run.job.result.mode.amendment is Amendment.ADD and not gives_open:
            provisional.confirm(run.store, tx, first)
        else:
            _give(run, tx, first, run.job.result.query(current) if current else None)
        tx.settle()
    tx.cursor(provisional.NAME)["emitted"] = tx.progress.batch if gives_open else -1
    record(run.store, tx)


def _give(run: Run, tx: Transaction, first: int, rows: str | None) -> None:
    mode, progress = run.job.result.mode, tx.progress
    if mode.amendment in (Amendment.ADD, Amendment.RETRACT):
        changes = rows and _as_changes(run, tx, rows)
        provisional.exchange(run.store, tx, first, changes, retracts=mode.amendment is Amendment.RETRACT)
        return
    final_end = progress.produced
    outbox.append(run.store, rows, None, replaces=mode.amendment is Amendment.REPLACE)
    if mode.amendment is Amendment.CUT:
        start = run.job.record.sink_from if mode.pace is Pace.WHOLE else progress.provisional_from
        if start is not None and start < first:
            progress.cuts.append(Span(start, first))
        progress.provisional_from = final_end if progress.produced > final_end else None


def _as_changes(run: Run, tx: Transaction, rows: str) -> str:
    """Return what the open rows change in the final results, each with whether it is a delete."""
    changelog = next(iter(run.job.plan.operators(Changelog)), None)
    return changelog.changes_to(tx, rows) if changelog else f"(SELECT *, false FROM ({rows}))"
