"""The micro-batch loop: take a batch of partial states, step the operators and commit, then deliver."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Mapping
from time import monotonic

from .checkpoint import outbox
from .checkpoint.progress import Progress
from .checkpoint.transaction import Cause, Transaction
from .duck.results import Results
from .errors import RowFailure, UbikError, row_failures
from .runtime.batches import Batch, Batcher
from .runtime.retyping import Replan
from .runtime.run import Run
from .runtime.schedule import Pause
from .runtime.sieve import Sieve, record


def drive(run: Run) -> Generator[Results | None, None, None]:
    """Run a job. It yields results once they are in the sink, and None after each batch, which may be empty."""
    options, delivery = run.job.options, run.delivery
    yield from delivery.start()
    if run.job.emission.restates(run.store.progress):
        run.attempt(lambda sieve: _restate(run, sieve))
        yield from delivery.after_commit()
    with contextlib.closing(Batcher(run)) as batcher:
        while not run.is_over:
            batch = batcher.next_batch()
            try:
                _commit(run, batch)
            except RowFailure as failure:
                batcher.hold(batch, failure)
            if batch.ending is Pause.IDLE:
                run.attempt(lambda sieve: _flush(run, sieve, "idle_timeout"))
            yield from delivery.after_commit(has_read_all=options.follow and batcher.has_read_all(batch))
            yield None
            if isinstance(batch.ending, UbikError):
                raise batch.ending
            if isinstance(batch.ending, Replan):
                run.adopt(batch.ending)
                batcher.restart(batch.ending)
            if batch.ending is Pause.END:
                break
    if options.flush and not run.is_over:
        run.attempt(lambda sieve: _flush(run, sieve, "flush"))
    yield from delivery.finish()
    yield None


def _restate(run: Run, sieve: Sieve | None) -> None:
    """Emit the whole result. For a job that turns to changes, that takes the place of all that it gave before."""
    with run.state.commit() as progress:
        if run.job.emission.turns_to_changes:
            progress.replaces_from = progress.produced
            run.store.record_emit("changes")
        _step(run, sieve, Cause.RESTATE, {})


def _commit(run: Run, batch: Batch) -> None:
    if not batch.parts:
        return
    began = monotonic()
    progress = run.attempt(lambda sieve: _write(run, sieve, batch))
    progress.commit_seconds = monotonic() - began  # the next commit stores it
    for key, share in batch.parts.items():
        run.counters.streams[key].note(progress.streams[key], share.results)
        run.job.inputs[key].source.committed(progress.streams[key].position)


def _write(run: Run, sieve: Sieve | None, batch: Batch) -> Progress:
    """Commit a batch: each stream's position and clock, the state, and the results that they gave."""
    with batch.partials(run.store) as partials, run.state.commit(batch.parcels) as progress:
        for key, share in batch.parts.items():
            stream, source = progress.streams[key], run.job.inputs[key].source
            share.add_to(stream)
            stream.backlog = source.remaining(stream.position) if source.is_remote else None
            if share.rejects:
                outbox.append_rejects(run.store, stream.name, share.rejects.rows)
        if any(share.has_state for share in batch.parts.values()):
            progress.batch += 1
        _step(run, sieve, Cause.BATCH, partials)
    return progress


def _flush(run: Run, sieve: Sieve | None, reason: str) -> None:
    """Move the watermarks past every open window. The results may open coarser ones, so it repeats."""
    with run.state.commit():
        # A join must give all its rows before a later step stops waiting. Without one, a single step keeps their order.
        while run.state.pass_open_windows(reason) and run.job.plan.graph.combines:
            _step(run, sieve, Cause.BATCH, {})
        _step(run, sieve, Cause.DRAIN, {})
        while run.state.pass_open_windows(reason):
            _step(run, sieve, Cause.BATCH, {})
        _step(run, sieve, Cause.FLUSH, {})


def _step(run: Run, sieve: Sieve | None, cause: Cause, partials: Mapping[str, str]) -> None:
    tx = Transaction(run.store, cause, sieve)
    with row_failures():
        delta = run.state.step(tx, partials)
        if delta.rows:
            deletes = delta.deletes.query() if delta.deletes else None
            outbox.append(run.store, run.job.result.query(delta.rows), deletes, replaces=delta.replaces)
        tx.settle()
    record(run.store, tx)
    outbox.trim_rejects(run.store, run.job.options)
