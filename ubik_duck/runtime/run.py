"""One run of a job: its open checkpoint, its sinks, and its plan as the streams' types become known."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from ..checkpoint import manifest
from ..checkpoint.progress import REFUSED
from ..checkpoint.store import Store
from ..connectors.source import Chunk
from ..duck.results import Results
from ..errors import UbikError, reported_as
from ..options import Options
from . import cautions, drift, retyping, widening
from .counters import RejectCounters
from .delivery import Deliverer, Reader
from .evolve.commit import evolve
from .inputs import Input
from .job import PlannedJob
from .resuming import resume
from .retyping import Replan
from .serving import Server
from .sieve import Sieve
from .snapshot import current_results, prepare
from .state import State
from .worker import ChunkResult

T = TypeVar("T")


class Run:
    counters: RejectCounters

    def __init__(self, job: PlannedJob, reader: Reader, stop: threading.Event, warn: Callable[[str], None]) -> None:
        self.job, self._reader, self.stop, self.warn = job, reader, stop, warn
        self.store = Store(job.options.checkpoint, job.options)
        self.delivery = Deliverer(job, self.store, reader, stop, warn)
        self.state = _state(self.store, job.options)
        self._server = Server(self.state)
        self.is_open = False

    def open(self) -> None:
        """Everything that can refuse the job does so before the checkpoint is written to."""
        job, store, said = self.job, self.store, []
        store.lock()
        if store.exists:
            store.read(verify=True)
            with reported_as("SOURCE_ERROR"):
                resume(job, store)
            self.delivery.open(store.progress)
            self.state.check(job.plan)
            if job.evolution and not job.starts_over:
                said = evolve(job, job.evolution, store, self.stop, self.warn)
            else:
                store.reopen_for_writing()
        else:
            self.delivery.open(progress := job.new_progress())
            self.state.check(job.plan)
            store.create(job.identity, progress, job.plan.manifest)
        self.counters = RejectCounters(store.progress)
        self._fit_checkpoint(from_start=job.starts_over)
        self.is_open = True
        self._server.start(self.warn)
        for message in [*said, *cautions.about_options(job)]:
            self.warn(message)

    @property
    def is_over(self) -> bool:
        limit = self.job.plan.limit
        refused = sum(stream.counts.get(REFUSED, 0) for stream in self.store.progress.streams.values())
        return self.stop.is_set() or (limit is not None and self.store.progress.produced + refused >= limit)

    def attempt(self, action: Callable[[Sieve | None], T]) -> T:
        """Do it again if a shard is lost, and with a sieve if a row fails. It may commit, once, as its last act."""
        sieve = Sieve.of(self.job.plan, skips=self.job.skips)
        return sieve.if_needed(lambda used: self.state.retried(lambda: action(used)))

    def objection(self, stream: Input, chunk: Chunk, result: ChunkResult) -> Replan | UbikError | None:
        """Why a chunk's result cannot be committed as it is, if it cannot."""
        job, may_retype = self.job, not self._reader.knows_types
        if may_retype and (replan := retyping.first_types(job, stream, chunk, result)):
            return replan
        sampler, schema = job.fitter.samplers[stream.key], job.schemas[stream.key]
        wider = schema
        if result.misfits:
            drift.observe(sampler, schema, result.excerpt or chunk.payload, result.misfits)
            if replan := retyping.first_epochs(job, stream):
                return replan
            wider = drift.wider(sampler, schema, result.misfits)
        if names := [name for name in wider if name not in schema] or drift.new_columns(sampler, schema, chunk.payload):
            return retyping.new_columns(job, stream, chunk, names, can_start_over=may_retype and self._can_start_over)
        if may_retype and wider != schema:
            replan = retyping.wider_types(
                job, stream, chunk, wider, has_shown=self.delivery.has_shown, can_start_over=self._can_start_over
            )
            if replan:
                return replan
        fails = result.first_bad and stream.options.on_error == "fail"
        return retyping.bad_row_error(job, stream, result, wider) if fails else None

    @property
    def _can_start_over(self) -> bool:
        return not self.delivery.has_shown and self.job.can_read_again(self.store.progress)

    def adopt(self, replan: Replan) -> None:
        if replan.to_double and self._would_round(replan):
            for stream, name in replan.to_double:  # the chunk comes again, and its fraction is then a bad row
                self.job.fitter.samplers[stream].observer.columns.member(name).add_long_integer()
            return
        self.job.adopt(replan.fit)
        if replan.first_rows_of:
            self._check_state_fits(replan.first_rows_of)
        self.store.job = replace(self.store.job, emit=self.job.identity.emit)  # a type decides whether an OVER is final
        self._fit_checkpoint(from_start=replan.from_start)
        if replan.warning:
            self.warn(replan.warning)

    def _would_round(self, replan: Replan) -> bool:
        return widening.would_round(self.store, self.job.emission_of(replan.fit).plan.manifest, self.state.show_shards)

    def _check_state_fits(self, stream: Input) -> None:
        """The other streams' rows were stored under a plan that guessed at this one's types."""
        progress = self.store.progress
        cause = manifest.missing_for_rows(self.store.manifest, self.job.plan.manifest, progress.state_rows)
        if cause and progress.has_rows:
            message = f"The first rows of the stream {stream.name} need a plan that the state does not fit: {cause}."
            raise UbikError("SOURCE_CHANGED", message, "Give that stream a schema, and start over.")

    def _fit_checkpoint(self, *, from_start: bool) -> None:
        self.state.adopt(self.job.plan, lambda: self._convert(from_start=from_start))

    def _convert(self, *, from_start: bool) -> None:
        job, store = self.job, self.store
        prepare(store, job.plan)
        if from_start:
            progress = replace(job.new_progress(), id=store.progress.id)
            for key, stream in job.inputs.items():
                progress.streams[key].position = stream.source.origin(store.progress.streams[key].position) or {}
            store.start_over(job.identity, progress, job.plan.manifest)
            self.counters = RejectCounters(store.progress)
        else:
            caution = cautions.about_retyped_deletes(job, store)
            store.convert(job.identity.tables, job.streams_after(store.progress), job.plan.manifest)
            if caution:
                self.warn(caution)

    def current_results(self) -> Results:
        sieve = Sieve.of(self.job.plan, skips=self.job.skips)
        return sieve.if_needed(lambda used: current_results(self.store, self.job.plan, self.state, used, self.warn))

    def warnings(self) -> list[str]:
        return [*self.counters.warnings(self.job, self.store.progress), *self.delivery.warnings()]

    def close(self) -> None:
        try:
            self._server.close()
            self.state.close()
            self.delivery.close()
        finally:
            self.store.close()


def _state(store: Store, options: Options) -> State:
    if not options.shard_count:
        return State(store, options)
    from .shards.sharded_state import ShardedState

    return ShardedState(store, options)
