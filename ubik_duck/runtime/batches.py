"""Reads the streams, keeps the workers busy with their chunks, and gathers what they give back into batches."""

from __future__ import annotations

import collections
import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..checkpoint.clock import WatermarkState, wall_clock
from ..checkpoint.progress import StreamProgress
from ..checkpoint.store import Store
from ..checkpoint.transaction import Transaction
from ..connectors.source import Position, ReadContext, Source
from ..duck.spool import Rows, Spool
from ..errors import RowFailure, UbikError, reported_as, row_failures
from ..job.inputs import about
from ..job.plan import JobPlan
from .executors import Outcome, WorkerFactory
from .retyping import Replan
from .run import Run
from .schedule import Pause, Schedule, SourceReader
from .watermarks import Task
from .worker import ChunkResult, Worker

_COMMIT_SECONDS = 1.0  # while there is a backlog; sources that have caught up are committed at once
_COMMIT_BYTES = 32 * 2**20
_TICK_SECONDS = 0.5  # between two looks at whether rows have aged
_RETRACTING, _SHARDED = 2, 4  # so many times both, where a commit retracts by key, or has to go round the shards


@dataclass
class BatchPart:
    """One stream's part of a batch."""

    clock: WatermarkState
    position: Position = field(default_factory=dict)
    results: list[ChunkResult] = field(default_factory=list)  # without their tables, which are here:
    partials: dict[str, Spool] = field(default_factory=lambda: collections.defaultdict(Spool))
    rejects: Spool = field(default_factory=Spool)

    def add(self, result: ChunkResult) -> None:
        self.results.append(replace(result, partials={}, rejects=None))
        for name, rows in result.partials.items():
            self.partials[name].add(rows)
        if result.rejects:
            self.rejects.add(result.rejects)

    def add_to(self, stream: StreamProgress) -> None:
        stream.position |= self.position
        stream.clock = self.clock
        for result in self.results:
            for name, count in {"rows_in": result.rows, "tombstones": result.tombstones, **result.counts}.items():
                stream.count(name, count)

    @property
    def has_state(self) -> bool:
        return any(self.partials.values()) or any(result.exchanged.rows for result in self.results)

    @property
    def has_rows(self) -> bool:
        return self.has_state or any(result.rows for result in self.results)


@dataclass
class Batch:
    """Chunks that are committed together, and what is to be done once they are."""

    parts: dict[str, BatchPart] = field(default_factory=dict)  # of the streams that have moved, by key
    ending: Pause | Replan | UbikError | None = None
    size: int = 0
    rows: int = 0
    failed_at: int | None = None  # its rows when it last failed to commit
    is_partial: bool = False  # it ends within a source's transaction
    has_waited: bool = False  # since then, for a source that was quiet
    began: float = field(default_factory=time.monotonic)

    def move(self, stream: str, clock: WatermarkState) -> BatchPart:
        part = self.parts.setdefault(stream, BatchPart(clock))
        part.clock = clock
        return part

    def add(self, task: Task, clock: WatermarkState, result: ChunkResult) -> None:
        part = self.move(task.stream, clock)
        part.position |= task.chunk.position
        part.add(result)
        self.rows += result.rows
        self.size += result.exchanged.bytes_each + sum(
            table.get_total_buffer_size() for table in (*result.partials.values(), result.rejects) if table
        )
        self.is_partial = task.chunk.is_partial
        if self.failed_at is not None or self.is_partial:
            for spool in (*part.partials.values(), part.rejects):
                spool.spill()

    def is_due(self, scale: int) -> bool:
        """Return whether the batch is large or old enough to commit.

        With a scale of 0, a batch is one chunk. One that has failed doubles, so that all trials cost as much as two.
        """
        if self.failed_at is not None:
            return self.rows > 2 * self.failed_at
        return not scale or self.size > scale * _COMMIT_BYTES or time.monotonic() - self.began > scale * _COMMIT_SECONDS

    @property
    def is_large(self) -> bool:
        return self.size > _COMMIT_BYTES // 4

    @property
    def _with_rows(self) -> list[BatchPart]:
        """The parts in which a row was read. The others have no partial states."""
        return [part for part in self.parts.values() if part.has_rows]

    @property
    def parcels(self) -> list[Sequence[object]]:
        return [each.exchanged.parcels for part in self._with_rows for each in part.results if each.exchanged.parcels]

    @contextlib.contextmanager
    def partials(self, store: Store) -> Iterator[Mapping[str, str]]:
        """Lend the store each partial state as a relation, and yield their names."""
        spools = collections.defaultdict[str, list[Rows]](list)
        for part in self._with_rows:
            for name, spool in part.partials.items():
                spools[name].append(spool)
        relations = {name: f"__ubik_new_{name}" for name in spools}
        with contextlib.ExitStack() as stack:
            for name, relation in relations.items():
                stack.enter_context(store.slot(relation).holding(Spool(spools[name]).rows))
            yield relations


class Batcher:
    """Gathers the workers' results into batches, in source order.

    The caller commits each batch, or has it held, before it asks for the next.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._in_flight: collections.deque[tuple[Task, Callable[[], Outcome]]] = collections.deque()
        self._held: Batch | None = None
        self._next_tick = 0.0
        self._open_readers()
        self._start_workers()

    @property
    def _job(self) -> JobPlan:
        return self._run.job

    def _open_readers(self) -> None:
        job, store = self._job, self._run.store
        self._readers = {}
        for key, stream in job.inputs.items():
            may_gain_columns = job.fitter.samplers[key].has_no_sample
            columns = None if may_gain_columns else job.plan.programs[key].columns
            context = ReadContext(columns, self._run.warn, job=store.progress.id, may_wait=len(job.inputs) == 1)
            self._readers[key] = SourceReader(stream, store.progress.streams[key], context)
        self._schedule = Schedule(list(self._readers.values()), self._run.state.closing_times, self._run.warn)
        self._pause: Pause | UbikError | None = None  # comes after the chunks that are under way

    def _start_workers(self) -> None:
        job, programs = self._job, self._job.plan.programs
        skipping = frozenset(key for key, stream in job.inputs.items() if stream.options.on_error == "skip")
        factory = WorkerFactory(programs, job.wanted, skipping)
        store = self._run.store
        self._sequential: dict[str, Worker] = {
            key: factory.worker(key, store.beside())
            for key, program in programs.items()
            # In the store's database, a chunk that fans out comes under its memory limit.
            if (program.is_sequential or (program.fans_out and job.options.memory_limit)) and not store.sharded_tables
        }
        self._executor = self._run.state.executor(factory, self._sequential)
        for key, reader in self._readers.items():
            reader.is_timed = programs[key].time is not None
            self._executor.restart(key, reader.clock)

    def restart(self, replan: Replan) -> None:
        """Go on under the job's new plan."""
        self._stop_workers()
        unfinished = [task for task, _ in self._in_flight]
        self._in_flight.clear()
        reads_again, self._held = replan.from_start or bool(self._held), None
        if reads_again:
            self._close_readers()
            self._open_readers()
        self._start_workers()
        self._submit([] if reads_again else unfinished)

    def hold(self, batch: Batch, failure: RowFailure) -> None:
        """Keep a batch that has failed, to be offered again with more rows. Raise the failure if none can mend it."""
        is_dropped = isinstance(batch.ending, Replan) or self._run.stop.is_set()
        is_lost = is_dropped and not all(source.replayable for source in self._job.sources)
        if not self._job.revises or is_lost or self.has_read_all(batch):
            raise failure
        if isinstance(batch.ending, Pause):
            if not batch.has_waited:
                self._run.warn(f"Results wait until later rows mend this. {failure.message}")
            batch.ending, batch.has_waited = None, True
        self._held, batch.failed_at = batch, batch.rows

    def has_read_all(self, batch: Batch) -> bool:
        """Return whether a batch ends where the sources do. A followed one counts if a later run can go on from there."""
        return batch.ending is Pause.END or (
            isinstance(batch.ending, Pause)
            and self._job.options.follow
            and all(reader.has_ended or _is_caught_up(reader.stream.source) for reader in self._readers.values())
        )

    def has_more_after(self, batch: Batch) -> bool:
        """Return whether a batch was cut for its size, and the next is under way."""
        return bool(self._scale and self._in_flight) and batch.ending is None and not self._run.stop.is_set()

    def needs_commit(self, batch: Batch) -> bool:
        """Return whether a batch is to be committed: it has moved a stream, or the time has moved the result."""
        graph, now = self._job.plan.graph, time.monotonic()
        if batch.parts or self._held or not graph.reads_clock:
            return bool(batch.parts)
        if now < self._next_tick or batch.ending is Pause.END:
            return batch.ending is Pause.END
        self._next_tick, tx = now + _TICK_SECONDS, Transaction(self._run.store)
        if self._job.options.early or not tx.time:  # no operator has the rows of open windows
            return True
        # If a row fails, a commit is needed to report it.
        with self._run.store.writing(), contextlib.suppress(RowFailure), row_failures():
            return any(each.is_moved_by(tx, max(wall_clock(), tx.time)) for each in graph.operators)
        return True

    def next_batch(self) -> Batch:
        if batch := self._held:
            for key, part in batch.parts.items():  # no clock is forced until that is committed
                part.clock = self._readers[key].clock
        elif replan := self._replan_for_tables():
            return Batch(ending=replan)
        else:
            batch = Batch()
            self._after_commit()
        self._fill(batch)
        if isinstance(batch.ending, Replan) and batch.ending.from_start:
            return Batch(ending=batch.ending)
        if batch.is_partial:  # it is kept until it is whole, and a new plan reads it again
            ending, batch.ending, self._held = batch.ending, None, batch
            return Batch(ending=None if isinstance(ending, Pause) else ending)
        if batch.rows == batch.failed_at and isinstance(batch.ending, Pause) and not self.has_read_all(batch):
            batch.ending = None
            return Batch()
        self._held = None
        for key, clock in self._schedule.forced_clocks().items():
            batch.move(key, clock)
        return batch

    def _fill(self, batch: Batch) -> None:
        scale = self._scale
        while not self._run.stop.is_set():
            if self._in_flight and (self._pause or len(self._in_flight) >= self._executor.capacity):
                batch.ending = self._take_oldest(batch)
                if batch.ending or batch.is_due(scale):
                    break
            elif self._pause:
                batch.ending, self._pause = self._pause, None
                break
            else:
                self._submit_next()

    @property
    def _scale(self) -> int:
        job = self._job
        if job.plan.limit is not None or any(stream.options.batch_rows for stream in job.inputs.values()):
            return 0
        if job.options.memory_limit:
            return 1
        return _SHARDED if self._run.store.sharded_tables else _RETRACTING if job.retracts else 1

    def _replan_for_tables(self) -> Replan | None:
        job = self._job
        if not (changed := job.spec.table_watch and job.spec.table_watch.changed(job.query, self._run.warn)):
            return None
        return Replan((job.schemas, job.planned), from_start=False, tables={**job.query.tables, **changed})

    def _after_commit(self) -> None:
        """Catch up with the last commit, which may have forced the clock of a stream that has no chunk in flight."""
        for key, reader in self._readers.items():
            if not reader.pending:
                reader.clock = self._run.store.progress.streams[key].clock
                self._executor.restart(key, reader.clock)
        for worker in self._sequential.values():
            worker.forget_uncommitted()
        self._schedule.committed()

    def _take_oldest(self, batch: Batch) -> Replan | UbikError | None:
        """Add the oldest chunk in flight to the batch, or return the error or the new plan that it calls for."""
        task, outcome = self._in_flight[0]
        reader = self._readers[task.stream]
        try:
            with about(reader.stream.label), reported_as("RUNTIME_ERROR"):
                clock, result = outcome()
            objection = self._run.objection(reader.stream, task.chunk, result)
        except UbikError as error:
            return error
        if not objection:
            self._in_flight.popleft()
            batch.add(task, clock, result)
            self._remember(result)
            self._submit(reader.task_done(clock, result.rows))
        return objection

    def _remember(self, result: ChunkResult) -> None:
        """Hand a chunk's partial states to each sequential worker that reads them."""
        for key, worker in self._sequential.items():
            steps = self._job.plan.programs[key].steps.values()
            if all(step.reads.name in result.partials for step in steps if step.reads):
                worker.remember(result.partials)

    def _submit_next(self) -> None:
        try:
            tasks = self._schedule.next()
        except UbikError as error:
            self._pause = error
            return
        if isinstance(tasks, Pause):
            self._pause = tasks
        else:
            self._submit(tasks)

    def _submit(self, tasks: list[Task]) -> None:
        self._in_flight.extend((task, self._executor.submit(task)) for task in tasks)

    def _stop_workers(self) -> None:
        self._executor.close()
        for worker in self._sequential.values():
            worker.close()

    def _close_readers(self) -> None:
        for reader in self._readers.values():
            reader.close()

    def close(self) -> None:
        self._stop_workers()
        self._close_readers()


def _is_caught_up(source: Source) -> bool:
    return source.replayable and all(source.partitions(True).values())
