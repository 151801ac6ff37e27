"""One run of a job: its open checkpoint, its sinks, and its plan as the streams' types become known."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from ..checkpoint import manifest, migrate
from ..checkpoint.identity import Job
from ..checkpoint.progress import Progress
from ..checkpoint.store import Store
from ..connectors import retry
from ..connectors.source import Chunk
from ..duck.results import Results
from ..errors import UbikError, placed, reported_as
from ..job import drift, widening
from ..job.inputs import Input
from ..job.opening import open_job
from ..job.plan import JobPlan
from ..operators.limit import Limit
from ..options import Options
from . import cautions, retyping
from .counters import RejectCounters, late_row_error
from .deliveries import Deliveries
from .delivery import Reader
from .evolving import evolve
from .retyping import Replan
from .serving import Server
from .sieve import Sieve
from .snapshot import current_results, own_part, prepare
from .state import State
from .worker import ChunkResult

T = TypeVar("T")
_STANDBY_SECONDS = 0.2


class Run:
    counters: RejectCounters

    def __init__(self, job: JobPlan, reader: Reader, stop: threading.Event, warn: Callable[[str], None]) -> None:
        self.job, self._reader, self.stop, self.warn = job, reader, stop, warn
        self.store = Store(job.options.checkpoint, job.options)
        self.delivery = Deliveries(lambda: self.job, self.store, reader, stop, warn)
        self.state = _state(self.store, job.options)
        self._server = Server(self.state)
        self.is_open = False
        self.idle_rounds = 0  # how often it has found its followed sources read to their ends

    def lock(self) -> bool:
        """Take the checkpoint's lock. A standby waits for it, and returns False if it is stopped first."""
        has_said = False
        while True:
            try:
                self.store.lock()
                return True
            except UbikError as error:
                if not (self.job.options.standby and error.code == "STATE_LOCKED"):
                    raise
                if not has_said:
                    self.warn(f"{error.message} This job stands by to take over.")
            if self.stop.wait(_STANDBY_SECONDS):
                return False
            has_said = True

    def open(self) -> None:
        """Bring the locked checkpoint to the job's plan. Whatever can refuse the job does so before a write."""
        store, said = self.store, list[str]()
        if store.exists:
            migrate.read(store, verify=True)
            with reported_as("SOURCE_ERROR"):
                self.job = open_job(self.job.spec, store)
            said = self._migrate()
        else:
            self._check_sinks(progress := self.job.new_progress())
            store.create(self.job.record, progress, self.job.plan.manifest)
            self._convert(store.job)
        self.counters = RejectCounters(store.progress)
        self.is_open = True
        self._server.start(self.warn)
        for message in [*said, *cautions.about_options(self.job)]:
            self.warn(message)

    def _check_sinks(self, progress: Progress) -> None:
        self.delivery.open(progress)
        self.state.check(self.job.plan)

    def _migrate(self) -> list[str]:
        """Carry out the job's migration, and return the warnings."""
        store, migration, said = self.store, self.job.migration, list[str]()
        assert migration
        with store.viewing(migration.progress, migration.tables, self.job.plan.manifest):
            self._check_sinks(migration.progress)
        if migration.evolution and not migration.starts_over:
            self.job, said = evolve(self.job, store, self.stop, self.warn)
        else:
            store.reopen_for_writing()
        if migration.starts_over:
            self._start_over(migration.progress)
        else:
            self._convert(store.job)
        return said

    @property
    def is_over(self) -> bool:
        limits = self.job.plan.operators(Limit)
        return self.stop.is_set() or any(each.is_reached(self.store.progress.cursors) for each in limits)

    def attempt(self, action: Callable[[Sieve | None], T]) -> T:
        """Do an action, again if a shard is lost, and with a sieve if a row fails. It may commit, once, as its last act."""
        sieve = Sieve.of(self.job.plan, skips=self.job.skips)
        return sieve.if_needed(lambda used: self.state.retried(lambda: action(used)))

    def objection(self, stream: Input, chunk: Chunk, result: ChunkResult) -> Replan | UbikError | None:
        """Return why a chunk's result cannot be committed as it is, if it cannot."""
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
        if result.first_bad and stream.options.on_error == "fail":
            return retyping.bad_row_error(job, stream, result, wider)
        return late_row_error(stream, self.store.progress.streams[stream.key].clock, result)

    @property
    def _can_start_over(self) -> bool:
        return not self.delivery.has_shown and self.job.can_read_again(self.store.progress)

    def adopt(self, replan: Replan) -> None:
        if replan.to_double and self._would_round(replan):
            for stream, name in replan.to_double:  # the chunk comes again, and its fraction is then a bad row
                self.job.fitter.samplers[stream].observer.columns.member(name).add_long_integer()
            return
        self.job = self.job.with_tables(replan.tables) if replan.tables else self.job.adopting(replan.fit)
        if replan.from_start:
            self._start_over(self.store.progress)
            self.counters = RejectCounters(self.store.progress)
        else:
            self._check_state_fits(replan.first_rows_of)
            self._convert(self.store.job.emitting_as(self.job.record))  # a type decides whether an OVER is final
        if replan.warning:
            self.warn(replan.warning)

    def _would_round(self, replan: Replan) -> bool:
        wanted = replace(self.job, planned=replan.fit[1]).plan.manifest
        return widening.would_round(self.store, self.store.manifest, wanted, self.state.show_shards)

    def _check_state_fits(self, first_rows_of: Input | None) -> None:
        """Refuse a plan that would lose stored rows, as when those were stored under a guess at another stream's types."""
        stored, wanted, progress = self.store.manifest, self.job.plan.manifest, self.store.progress
        if (
            first_rows_of
            and progress.has_rows
            and (cause := manifest.missing_for_rows(stored, wanted, progress.state_rows))
        ):
            message = (
                f"The first rows of the stream {first_rows_of.name} need a plan that the state does not fit: {cause}."
            )
            raise UbikError("SOURCE_CHANGED", message, "Give that stream a schema, and start over.")
        if progress.has_rows and (
            cause := manifest.lost(tuple(each for each in stored if progress.state_rows.get(each.name)), wanted)
        ):
            message = f"The source's new types need a plan that the state does not fit: {cause}."
            raise UbikError("SOURCE_CHANGED", message, "Give the source a schema, and start over.")

    def _convert(self, record: Job) -> None:
        """Bring the checkpoint to the job's plan. Its `record` takes on that plan's tables and steps."""
        job, store = self.job, self.store

        def convert() -> None:
            said = [(each.place, cautions.about_retyped_deletes(job, each, store)) for each in job.emissions.values()]
            store.convert(
                replace(record, tables=job.record.tables, provisional=job.record.provisional, steps=job.record.steps),
                job.taking_up(store.progress),
                job.plan.manifest,
            )
            for place, caution in said:
                if caution:
                    self.warn(placed(place, caution))

        prepare(store, job.plan)
        self.state.adopt(job.plan, convert)

    def _start_over(self, reached: Progress) -> None:
        """Drop all state, to read the sources again from where they began."""
        job, store, progress = self.job, self.store, replace(self.job.new_progress(), id=reached.id)
        for key, stream in job.inputs.items():
            progress.streams[key].position = stream.source.origin(reached.streams[key].position) or {}
        prepare(store, job.plan)
        self.state.adopt(job.plan, lambda: store.start_over(job.record, progress, job.plan.manifest))

    def current_results(self) -> Results:
        sieve, plan = Sieve.of(self.job.plan, skips=self.job.skips), own_part(self.job.plan)
        return sieve.if_needed(lambda used: current_results(self.store, plan, self.state, used, self.warn))

    def outages(self) -> list[str]:
        """Return why each source or sink that the job waits for is away. Any thread may call it."""
        return [*retry.reported_to(self.warn), *filter(None, (source.outage for source in self.job.sources))]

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
