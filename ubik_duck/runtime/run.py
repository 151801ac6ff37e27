"""One run of a job: its open checkpoint, its sinks, and its plan as the source's types become known."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import replace

from ..checkpoint.progress import Progress
from ..checkpoint.store import Store
from ..connectors.source import Chunk
from ..duck.results import Results
from ..errors import UbikError, reported_as
from . import cautions, retyping
from .delivery import Deliverer, Reader
from .job import PlannedJob
from .retyping import Replan
from .snapshot import current_results
from .tally import Tally
from .worker import ChunkResult


class Run:
    tally: Tally

    def __init__(self, job: PlannedJob, reader: Reader, stop: threading.Event, warn: Callable[[str], None]) -> None:
        self.job, self._reader, self.stop, self._warn = job, reader, stop, warn
        self.store = Store(job.options.checkpoint, job.options)
        self.delivery = Deliverer(job, self.store, reader, stop, warn)
        self.is_open = False
        job.source.warn = warn

    def open(self) -> None:
        """Everything that can refuse the job does so before the checkpoint is written to."""
        job, store = self.job, self.store
        store.lock()
        if store.exists:
            store.read(verify=True)
            with reported_as("SOURCE_ERROR"):
                job.resume(store)
            self.delivery.open(store.progress)
            store.reopen_for_writing()
        else:
            self.delivery.open(progress := Progress(job.schema))
            store.create(job.identity, progress, job.plan.manifest)
        self.tally = Tally(store.progress)
        self._fit_checkpoint(from_start=job.starts_over)
        self.is_open = True
        for message in job.warnings():
            self._warn(message)

    @property
    def is_over(self) -> bool:
        limit = self.job.plan.limit
        return self.stop.is_set() or (limit is not None and self.store.progress.produced >= limit)

    def objection(self, chunk: Chunk, result: ChunkResult) -> Replan | UbikError | None:
        """Why a chunk's result cannot be committed as it is, if it cannot."""
        job, may_retype = self.job, not self._reader.knows_types
        if may_retype and (replan := retyping.first_types(job, chunk, result)):
            return replan
        wider = (
            job.fitter.wider(job.schema, result.excerpt or chunk.payload, result.misfits)
            if result.misfits
            else job.schema
        )
        if may_retype and wider != job.schema:
            has_shown = self.delivery.has_shown
            can_start_over = not has_shown and job.source.origin(self.store.progress.position) is not None
            if replan := retyping.wider_types(job, chunk, wider, has_shown=has_shown, can_start_over=can_start_over):
                return replan
        return (
            retyping.bad_row_error(job, result, wider) if result.first_bad and job.options.on_error == "fail" else None
        )

    def adopt(self, replan: Replan) -> None:
        self.job.adopt(replan.fit)
        self.store.job = replace(self.store.job, emit=self.job.identity.emit)  # a type decides whether an OVER is final
        self._fit_checkpoint(from_start=replan.from_start)
        if replan.warning:
            self._warn(replan.warning)

    def _fit_checkpoint(self, *, from_start: bool) -> None:
        job, store = self.job, self.store
        job.plan.program.prepare(store.con)
        if from_start:
            position = job.source.origin(store.progress.position) or {}
            store.start_over(job.identity.tables, Progress(job.schema, store.progress.id, position), job.plan.manifest)
            self.tally = Tally(store.progress)
        else:
            caution = cautions.about_retyped_deletes(job, store)
            store.convert(job.identity.tables, job.schema, job.plan.manifest)
            if caution:
                self._warn(caution)

    def current_results(self) -> Results:
        return current_results(self.store, self.job.plan)

    def warnings(self) -> list[str]:
        return [*self.tally.warnings(self.job, self.store.progress), *self.delivery.warnings()]

    def close(self) -> None:
        try:
            self.delivery.close()
        finally:
            self.store.close()
