"""One step of a run's operators, and the commit that holds some steps."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence

from ..checkpoint import rejects
from ..checkpoint.clock import wall_clock
from ..checkpoint.outbox import Outbox
from ..checkpoint.progress import Progress
from ..checkpoint.provisional import Provisional
from ..checkpoint.transaction import Cause, Transaction
from ..errors import row_failures, within
from ..job.emission import Emission
from ..options import Ending
from .amending import Amender
from .results import store_results
from .run import Run
from .sieve import Sieve, record


@contextlib.contextmanager
def results_commit(
    run: Run, sieve: Sieve | None, ending: Ending | None = None, parcels: Sequence[Sequence[object]] = ()
) -> Iterator[Progress]:
    """Hold a commit whose steps may give results."""
    with run.state.commit(parcels) as progress:
        firsts = {name: output.produced for name, output in progress.outputs.items()}
        if run.job.plan.graph.reads_clock and not ending:
            Transaction(run.store).set_time(wall_clock())
            progress.batch += 1  # new time is new input
        yield progress
        for name, emission in run.job.emissions.items():
            Amender(run, emission, sieve, firsts[name]).amend(ending)


def step(
    run: Run, sieve: Sieve | None, cause: Cause, partials: Mapping[str, str], restated: Collection[str] = ()
) -> None:
    """Step every operator once, and put the results into the outboxes. The `restated` outputs get all their rows."""
    tx = Transaction(run.store, cause, sieve)
    with row_failures():
        deltas = run.state.step(tx, partials)
        for name, emission in run.job.emissions.items():
            with within(emission.place), row_failures():
                store_results(run.store, tx, emission, deltas[emission.output.last], restates=name in restated)
        tx.settle()
    record(run.store, tx)
    rejects.trim(run.store, run.job.options)


def restate(run: Run, sieve: Sieve | None, emissions: Sequence[Emission]) -> None:
    """Emit some outputs whole. For one that turns to changes, that takes the place of all that it gave before."""
    # The open results of these stay until the next commit.
    turning = [each.name for each in emissions if each.turns_to_changes]
    with results_commit(run, sieve, Ending.PROVISIONAL if turning else None) as progress:
        for name in turning:
            progress.outputs[name].replaces_from = progress.outputs[name].produced
            Provisional(Outbox(run.store, name), Transaction(run.store)).forget()
            run.store.record_emit(name, "changes")
        step(run, sieve, Cause.RESTATE, {}, [each.name for each in emissions])
