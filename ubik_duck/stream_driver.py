"""The micro-batch loop: take a batch of partial states, step the operators and commit, then deliver."""

from __future__ import annotations

import contextlib
from collections.abc import Generator
from time import monotonic

from .checkpoint import rejects
from .checkpoint.progress import Progress
from .checkpoint.transaction import Cause
from .duck.results import Results
from .errors import RowFailure, UbikError
from .options import Ending
from .runtime.batches import Batch, Batcher
from .runtime.pacing import Pacer, is_light
from .runtime.retyping import Replan
from .runtime.run import Run
from .runtime.schedule import Pause
from .runtime.sieve import Sieve
from .runtime.stepping import restate, results_commit, step


def drive(run: Run) -> Generator[Results | None, None, None]:
    """Run a job. It yields results once they are in the sink, and None after each batch, which may be empty."""
    options, delivery = run.job.options, run.delivery
    yield from delivery.start()
    if restated := [each for each in run.job.emissions.values() if each.restates(run.store.progress)]:
        run.attempt(lambda sieve: restate(run, sieve, restated))
        yield from delivery.after_commit()
    pacer = Pacer()
    with contextlib.closing(Batcher(run)) as batcher:
        while not run.is_over:
            batch = batcher.next_batch()
            try:
                if batcher.needs_commit(batch) or pacer.may_be_behind:
                    cause = pacer.cause(more_follows=batcher.has_more_after(batch))
                    pacer.committed(cause, _commit(run, batch, cause))
            except RowFailure as failure:
                batcher.hold(batch, failure)
            if batch.ending is Pause.IDLE:
                run.attempt(lambda sieve: _flush(run, sieve, "idle_timeout"))
            has_read_all = options.follow and batcher.has_read_all(batch)
            yield from delivery.after_commit(has_read_all=has_read_all)
            run.idle_rounds += has_read_all and not pacer.may_be_behind
            yield None
            if isinstance(batch.ending, UbikError):
                raise batch.ending
            if isinstance(batch.ending, Replan):
                run.adopt(batch.ending)
                batcher.restart(batch.ending)
            if batch.ending is Pause.END:
                break
    if pacer.may_be_behind:  # it was stopped within a backlog
        _commit(run, Batch(), Cause.BATCH)
    run.store.resources.use_threads(several=True)
    if options.ending is Ending.FINAL and not run.is_over:
        run.attempt(lambda sieve: _flush(run, sieve, "flush"))
    elif options.ending is Ending.PROVISIONAL and not run.is_over:
        run.attempt(lambda sieve: _give_open(run, sieve))
    yield from delivery.finish()
    yield None


def _commit(run: Run, batch: Batch, cause: Cause) -> float:
    """Commit a batch, tell the sources, and return the seconds that it took."""
    began = monotonic()
    run.store.resources.use_threads(several=not is_light(batch.rows, run.job.plan.graph, run.store.progress))
    progress = run.attempt(lambda sieve: _write(run, sieve, batch, cause))
    progress.commit_seconds = monotonic() - began  # the next commit stores it
    if batch.ending is None and batch.is_large and run.store.path:
        run.store.resources.trim_cache()
    for key, share in batch.parts.items():
        run.counters.streams[key].note(progress.streams[key], share.results)
        run.job.inputs[key].source.committed(progress.streams[key].position)
    return progress.commit_seconds


def _write(run: Run, sieve: Sieve | None, batch: Batch, cause: Cause) -> Progress:
    """Commit a batch: each stream's position and clock, the state, and the results that they gave."""
    with batch.partials(run.store) as partials, results_commit(run, sieve, parcels=batch.parcels) as progress:
        for key, share in batch.parts.items():
            stream, source = progress.streams[key], run.job.inputs[key].source
            share.add_to(stream)
            stream.backlog = source.remaining(stream.position) if source.is_remote else None
            if share.rejects:
                rejects.append(run.store, stream.name, share.rejects.rows)
        if any(share.has_state for share in batch.parts.values()):
            progress.batch += 1
        step(run, sieve, cause, partials)
    return progress


def _flush(run: Run, sieve: Sieve | None, reason: str) -> None:
    """Move the watermarks past every open window. The results may open coarser ones, so it repeats."""
    with results_commit(run, sieve, Ending.FINAL):
        # A join must give all its rows before a later step stops waiting. Without one, a single step keeps their order.
        while run.state.pass_open_windows(reason) and run.job.plan.graph.combines:
            step(run, sieve, Cause.BATCH, {})
        step(run, sieve, Cause.DRAIN, {})
        while run.state.pass_open_windows(reason):
            step(run, sieve, Cause.BATCH, {})
        step(run, sieve, Cause.FLUSH, {})


def _give_open(run: Run, sieve: Sieve | None) -> None:
    """Give what a flush would, but close nothing."""
    with results_commit(run, sieve, Ending.PROVISIONAL):
        step(run, sieve, Cause.FLUSH, {})
