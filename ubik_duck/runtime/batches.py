"""Reads the streams, keeps the workers busy with their chunks, and gathers what they give back into batches."""

from __future__ import annotations

import collections
import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..checkpoint.clock import Clock
from ..checkpoint.progress import StreamProgress
from ..checkpoint.store import Store
from ..connectors.source import Position, ReadContext, Source
from ..duck.spool import Rows, Spool
from ..errors import RowFailure, UbikError, reported_as
from .executors import Outcome, WorkerFactory
from .feed import Feed
from .inputs import about
from .retyping import Replan
from .run import Run
from .schedule import Pause, Schedule
from .watermarks import Task
from .worker import ChunkResult, Worker

_COMMIT_SECONDS = 1.0  # while there is a backlog; sources that have caught up are committed at once
_COMMIT_BYTES = 32 * 2**20
_COSTLY = 4  # so many times both, where a commit retracts by key or has to go round the shards


@dataclass
class Share:
    """One stream's part of a batch."""

    clock: Clock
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
        return any(self.partials.values()) or any(result.shipped.rows for result in self.results)

    @property
    def has_rows(self) -> bool:
        return self.has_state or any(result.rows for result in self.results)


@dataclass
class Batch:
    """Chunks that are committed together, and what is to be done once they are."""

    shares: dict[str, Share] = field(default_factory=dict)  # of the streams that have moved, by key
    ending: Pause | Replan | UbikError | None = None
    size: int = 0
    rows: int = 0
    failed_at: int | None = None  # its rows when it last failed to commit
    has_waited: bool = False  # since then, for a source that was quiet
    began: float = field(default_factory=time.monotonic)

    def move(self, stream: str, clock: Clock) -> Share:
        share = self.shares.setdefault(stream, Share(clock))
        share.clock = clock
        return share

    def add(self, task: Task, clock: Clock, result: ChunkResult) -> None:
        share = self.move(task.stream, clock)
        share.position |= task.chunk.position
        share.add(result)
        self.rows += result.rows
        self.size += result.shipped.bytes_each + sum(
            table.get_total_buffer_size() for table in (*result.partials.values(), result.rejects) if table
        )
        if self.failed_at is not None:
            for spool in (*share.partials.values(), share.rejects):
                spool.spill()

    def is_due(self, scale: int) -> bool:
        """With a scale of 0, a batch is one chunk. One that has failed doubles, so that all trials cost as much as two."""
        if self.failed_at is not None:
            return self.rows > 2 * self.failed_at
        return not scale or self.size > scale * _COMMIT_BYTES or time.monotonic() - self.began > scale * _COMMIT_SECONDS

    @property
    def _with_rows(self) -> list[Share]:
        """A stream of which no row was read has no partial states."""
        return [share for share in self.shares.values() if share.has_rows]

    @property
    def parcels(self) -> list[Sequence[object]]:
        return [each.shipped.parcels for share in self._with_rows for each in share.results if each.shipped.parcels]

    @contextlib.contextmanager
    def partials(self, store: Store) -> Iterator[Mapping[str, str]]:
        """Each partial state as a relation in the store."""
        parts = collections.defaultdict[str, list[Rows]](list)
        for share in self._with_rows:
            for name, spool in share.partials.items():
                parts[name].append(spool)
        relations = {name: f"__ubik_new_{name}" for name in parts}
        with contextlib.ExitStack() as stack:
            for name, relation in relations.items():
                stack.enter_context(store.slot(relation).holding(Spool(parts[name]).rows))
            yield relations


class Batcher:
    """The caller commits each batch, or has it held, before it asks for the next."""

    def __init__(self, run: Run) -> None:
        self._run, self._job = run, run.job
        self._under_way: collections.deque[tuple[Task, Callable[[], Outcome]]] = collections.deque()
        self._held: Batch | None = None
        self._open_feeds()
        self._start_workers()

    def _open_feeds(self) -> None:
        job, store = self._job, self._run.store
        self._feeds = {}
        for key, stream in job.inputs.items():
            may_gain_columns = job.fitter.samplers[key].has_no_sample
            columns = None if may_gain_columns else job.plan.programs[key].columns
            context = ReadContext(columns, self._run.warn, may_wait=len(job.inputs) == 1)
            self._feeds[key] = Feed(stream, store.progress.streams[key], context)
        self._schedule = Schedule(list(self._feeds.values()), self._run.state.closing_times, self._run.warn)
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
        for key, feed in self._feeds.items():
            feed.is_timed = programs[key].time is not None
            self._executor.restart(key, feed.clock)

    def restart(self, replan: Replan) -> None:
        """Goes on under the job's new plan."""
        self._stop_workers()
        unfinished = [task for task, _ in self._under_way]
        self._under_way.clear()
        reads_again, self._held = replan.from_start or bool(self._held), None
        if reads_again:
            self._close_feeds()
            self._open_feeds()
        self._start_workers()
        self._submit([] if reads_again else unfinished)

    def hold(self, batch: Batch, failure: RowFailure) -> None:
        """Keep a batch that has failed, to be offered again with more rows. Raise the failure if none can mend it."""
        is_dropped = isinstance(batch.ending, Replan) or self._run.stop.is_set()
        is_lost = is_dropped and not all(source.replayable for source in self._job.sources)
        if not self._job.emission.revises or is_lost or self._has_read_all(batch):
            raise failure
        if isinstance(batch.ending, Pause):
            if not batch.has_waited:
                self._run.warn(f"Results wait until later rows mend this. {failure.message}")
            batch.ending, batch.has_waited = None, True
        self._held, batch.failed_at = batch, batch.rows

    def _has_read_all(self, batch: Batch) -> bool:
        """Whether a batch ends where the sources do. A followed one counts if a later run can go on from there."""
        return batch.ending is Pause.END or (
            isinstance(batch.ending, Pause)
            and self._job.options.follow
            and all(feed.has_ended or _is_caught_up(feed.stream.source) for feed in self._feeds.values())
        )

    def next_batch(self) -> Batch:
        if batch := self._held:
            for key, share in batch.shares.items():  # no clock is forced until that is committed
                share.clock = self._feeds[key].clock
        elif replan := self._for_changed_tables():
            return Batch(ending=replan)
        else:
            batch = Batch()
            self._take_up_commit()
        self._fill(batch)
        if isinstance(batch.ending, Replan) and batch.ending.from_start:
            return Batch(ending=batch.ending)
        if batch.rows == batch.failed_at and isinstance(batch.ending, Pause) and not self._has_read_all(batch):
            batch.ending = None
            return Batch()
        self._held = None
        for key, clock in self._schedule.brought_along().items():
            batch.move(key, clock)
        return batch

    def _fill(self, batch: Batch) -> None:
        scale = self._scale
        while not self._run.stop.is_set():
            if self._under_way and (self._pause or len(self._under_way) >= self._executor.capacity):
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
        is_costly = job.plan.retracts or self._run.store.sharded_tables
        return _COSTLY if is_costly and not job.options.memory_limit else 1

    def _for_changed_tables(self) -> Replan | None:
        job = self._job
        changed = job.table_watch and job.table_watch.changed(job.query, self._run.warn)
        return Replan(job.with_tables({**job.query.tables, **changed}), from_start=False) if changed else None

    def _take_up_commit(self) -> None:
        """It may have forced the clock of a stream that has no chunk under way."""
        for key, feed in self._feeds.items():
            if not feed.pending:
                feed.clock = self._run.store.progress.streams[key].clock
                self._executor.restart(key, feed.clock)
        for worker in self._sequential.values():
            worker.forget_uncommitted()
        self._schedule.committed()

    def _take_oldest(self, batch: Batch) -> Replan | UbikError | None:
        """Adds a chunk to the batch, unless it stops the job or changes its plan."""
        task, outcome = self._under_way[0]
        feed = self._feeds[task.stream]
        try:
            with about(feed.stream.label), reported_as("RUNTIME_ERROR"):
                clock, result = outcome()
            objection = self._run.objection(feed.stream, task.chunk, result)
        except UbikError as error:
            return error
        if not objection:
            self._under_way.popleft()
            batch.add(task, clock, result)
            self._remember(result)
            self._submit(feed.took(clock, result.rows))
        return objection

    def _remember(self, result: ChunkResult) -> None:
        """For each worker that reads the state which the result adds to."""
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
        self._under_way.extend((task, self._executor.submit(task)) for task in tasks)

    def _stop_workers(self) -> None:
        self._executor.close()
        for worker in self._sequential.values():
            worker.close()

    def _close_feeds(self) -> None:
        for feed in self._feeds.values():
            feed.close()

    def close(self) -> None:
        self._stop_workers()
        self._close_feeds()


def _is_caught_up(source: Source) -> bool:
    return source.replayable and all(source.partitions(True).values())
