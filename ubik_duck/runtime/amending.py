"""Gives the results that no watermark has made final, at the end of a run, and amends those of the run before."""

from __future__ import annotations

from ..checkpoint import outbox, provisional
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
    store, mode = run.store, run.job.result.mode
    progress, is_whole = store.progress, mode.pace is Pace.WHOLE
    if mode.amendment is Amendment.NONE and not is_whole:
        progress.provisional_from = None  # a file that has turned from a result to its updates keeps that
        return
    tx, has_final = Transaction(store, sieve=sieve), progress.produced > first
    gives_open = ending is Ending.PROVISIONAL or (is_whole and ending is Ending.FINAL)
    will_give = run.job.options.ending is Ending.PROVISIONAL and not run.job.options.follow
    if gives_open:
        is_due = has_final or tx.cursor(provisional.NAME).get("emitted") != progress.batch
    else:
        is_due = provisional.are_out(progress) and not is_whole and bool(has_final or ending or not will_give)
    if not is_due:
        return
    # A sink that can delete is kept up to date until the run ends, so that it does not lose rows and get them back.
    gives_open |= will_give and not ending and mode.amendment is Amendment.RETRACT
    with row_failures():
        _give(run, tx, first, gives_open=gives_open)
        tx.settle()
    tx.cursor(provisional.NAME)["emitted"] = progress.batch if gives_open else -1
    record(store, tx)


def _give(run: Run, tx: Transaction, first: int, *, gives_open: bool) -> None:
    """Put the open results, or none, in the place of the provisional ones."""
    store, result, progress = run.store, run.job.result, tx.progress
    amendment, current = result.mode.amendment, run.state.current(tx) if gives_open else None
    rows = result.query(current) if current else None
    if amendment is Amendment.ADD and not gives_open:
        provisional.confirm(store, tx, first)
    elif amendment in (Amendment.ADD, Amendment.RETRACT):
        changes = rows and _as_changes(run, tx, rows)
        provisional.exchange(store, tx, first, changes, retracts=amendment is Amendment.RETRACT)
    else:
        if amendment is Amendment.CUT:
            start = run.job.record.sink_from if result.mode.pace is Pace.WHOLE else progress.provisional_from
            provisional.cut(progress, start, first)
            progress.provisional_from = progress.produced if rows else None
        outbox.append(store, rows, None, replaces=amendment is Amendment.REPLACE)


def _as_changes(run: Run, tx: Transaction, rows: str) -> str:
    """Return what the open rows change in the final results, each with whether it is a delete."""
    changelog = next(iter(run.job.plan.operators(Changelog)), None)
    return changelog.changes_to(tx, rows) if changelog else f"(SELECT *, false FROM ({rows}))"
