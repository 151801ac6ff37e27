"""One step of a run's operators, and the commit that holds some steps."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from ..checkpoint import outbox, provisional
from ..checkpoint.clock import wall_clock
from ..checkpoint.progress import Progress
from ..checkpoint.transaction import Cause, Transaction
from ..errors import row_failures
from ..options import Ending
from .amending import amend
from .run import Run
from .sieve import Sieve, record


@contextlib.contextmanager
def results_commit(
    run: Run, sieve: Sieve | None, ending: Ending | None = None, parcels: Sequence[Sequence[object]] = ()
) -> Iterator[Progress]:
    """Hold a commit whose steps may give results."""
    with run.state.commit(parcels) as progress:
        first = progress.produced
        if run.job.plan.graph.reads_clock and not ending:
            Transaction(run.store).set_time(wall_clock())
            progress.batch += 1  # new time is new input
        yield progress
        amend(run, sieve, first, ending)


def step(run: Run, sieve: Sieve | None, cause: Cause, partials: Mapping[str, str]) -> None:
    """Step every operator once, and put the results into the outbox."""
    tx = Transaction(run.store, cause, sieve)
    with row_failures():
        delta = run.state.step(tx, partials)
        if delta.rows and not run.job.emission.emits_whole:
            deletes = delta.deletes.query() if delta.deletes else None
            replaces = delta.replaces and not provisional.are_out(tx.progress)  # which are then all that the sink has
            outbox.append(run.store, run.job.result.query(delta.rows), deletes, replaces=replaces)
        tx.settle()
    record(run.store, tx)
    outbox.trim_rejects(run.store, run.job.options)
