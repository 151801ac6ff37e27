"""Reads the source, keeps the workers busy with its chunks, and gathers what they give back into batches."""

from __future__ import annotations

import collections
import contextlib
import enum
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field

import pyarrow as pa

from ..checkpoint.progress import NO_TIME, Clock, Track
from ..checkpoint.store import Store
from ..connectors.source import Chunk, Position
from ..errors import UbikError, reported_as
from ..formats.payloads import Unreadable
from .executors import Executor, Outcome, Threads
from .retyping import Replan
from .run import Run
from .watermarks import Task
from .worker import ChunkResult, Worker

_COMMIT_SECONDS = 1.0  # while there is a backlog; a source that has caught up is committed at once
_COMMIT_BYTES = 32 * 2**20
_RETRACTING = 4  # so many times both, where a commit costs as much for each key that it touches as for many rows
_QUIET_SECONDS = 0.05  # between two empty batches, however often a quiet source polls


class Pause(enum.Enum):
    """Why the source has no next chunk."""

    QUIET = enum.auto()
    IDLE = enum.auto()  # every partition has just passed idle_timeout
    END = enum.auto()


@dataclass
class Batch:
    """Chunks that are committed together, and what is to be done once they are."""

    position: Position = field(default_factory=dict)
    results: list[ChunkResult] = field(default_factory=list)
    clock: Clock | None = None  # None if it has no chunk
    ending: Pause | Replan | UbikError | None = None
    size: int = 0
    began: float = field(default_factory=time.monotonic)

    def add(self, chunk: Chunk, clock: Clock, result: ChunkResult) -> None:
        self.position |= chunk.position
        self.results.append(result)
        self.clock = clock
        self.size += sum(
            table.get_total_buffer_size() for table in (*result.partials.values(), result.rejects) if table
        )

    def is_due(self, scale: int) -> bool:
        return self.size > scale * _COMMIT_BYTES or time.monotonic() - self.began > scale * _COMMIT_SECONDS

    @property
    def has_state(self) -> bool:
        return any(len(table) for result in self.results for table in result.partials.values())

    def rejects(self) -> pa.Table | None:
        found = [result.rejects for result in self.results if result.rejects]
        return pa.concat_tables(found) if found else None

    @contextlib.contextmanager
    def partials(self, store: Store) -> Iterator[Mapping[str, str]]:
        """Each partial state as a relation in the store. There are none if no row was read."""
        has_rows = self.has_state or any(result.rows for result in self.results)
        relations = {name: f"__ubik_new_{name}" for name in self.results[0].partials if has_rows}
        with contextlib.ExitStack() as stack:
            for name, relation in relations.items():
                rows = pa.concat_tables(each.partials[name] for each in self.results)
                stack.enter_context(store.slot(relation).holding(rows))
            yield relations


def _with_fewer_pauses(chunks: Iterator[Chunk | None]) -> Iterator[Chunk | None]:
    """The pause after a chunk is passed on at once. The polls that follow it need not each wake the whole driver."""
    due = 0.0
    with contextlib.closing(chunks):  # type: ignore[type-var]
        for chunk in chunks:
            if chunk or time.monotonic() >= due:
                due = 0.0 if chunk else time.monotonic() + _QUIET_SECONDS
                yield chunk


class Batcher:
    """The caller commits each batch before it asks for the next."""

    def __init__(self, run: Run) -> None:
        self._run, self._job = run, run.job
        self._reader = self._read()
        self._put_back: collections.deque[Chunk | UbikError] = collections.deque()  # read, but under an older plan
        self._under_way: collections.deque[tuple[Chunk, Callable[[], Outcome]]] = collections.deque()
        self._heard: dict[int, float] = {}  # when each partition last had a chunk
        self._job.source.watermark = self._watermark
        self._start()

    def _watermark(self, partition: int) -> int | None:
        watermark = self._clock.tracks.get(partition, Track()).watermark
        return watermark if watermark > NO_TIME else None

    def _start(self) -> None:
        job, store = self._job, self._run.store
        program, schema, skips = job.plan.program, job.schema, job.options.on_error == "skip"
        self._began = time.monotonic()
        self._clock = store.progress.clock  # after the last chunk that was taken
        self._active: frozenset[int] | None = None  # the partitions that hold windows open
        self._pause: Pause | UbikError | None = None  # comes after the chunks that are under way
        self._sequential = Worker(program, schema, skips=skips, store=store) if program.is_sequential else None
        self._executor: Executor
        if job.options.executor == "ray":
            from .on_ray import Cluster

            self._executor = Cluster(program, schema, skips=skips, sequential=self._sequential)
        else:
            self._executor = Threads(
                lambda: Worker(program, schema, skips=skips), job.options.threads, self._sequential
            )

    def restart(self, replan: Replan) -> None:
        """Goes on under the job's new plan."""
        self._executor.close()
        if isinstance(self._pause, UbikError):
            self._put_back.appendleft(self._pause)
        while self._under_way:
            self._put_back.appendleft(self._under_way.pop()[0])
        if replan.from_start:
            self._reader.close()
            self._reader, self._put_back = self._read(), collections.deque()
        self._start()

    def next_batch(self) -> Batch:
        batch, clock = Batch(), self._run.store.progress.clock
        if not self._under_way:
            self._executor.restart(clock)
        if self._sequential:
            self._sequential.forget_uncommitted()
        is_one_chunk = self._job.options.batch_rows or self._job.plan.limit is not None
        scale = _RETRACTING if self._job.plan.retracts and not self._job.options.memory_limit else 1
        while not self._run.stop.is_set():
            if self._under_way and (self._pause or len(self._under_way) >= self._executor.capacity):
                batch.ending = self._take_oldest(batch)
                if batch.ending or batch.is_due(scale) or is_one_chunk:
                    break
            elif not self._pause:
                self._submit_next()
            elif self._pause is not Pause.END or not self._release_held_rows(batch.clock or clock):
                batch.ending, self._pause = self._pause, None
                break
        starts_over = isinstance(batch.ending, Replan) and batch.ending.from_start
        return Batch(ending=batch.ending) if starts_over else batch

    def _take_oldest(self, batch: Batch) -> Replan | UbikError | None:
        """Adds a chunk to the batch, unless it stops the job or changes its plan."""
        chunk, outcome = self._under_way[0]
        try:
            with reported_as("RUNTIME_ERROR"):
                clock, result = outcome()
            objection = self._run.objection(chunk, result)
        except UbikError as error:
            return error
        if not objection:
            batch.add(self._under_way.popleft()[0], clock, result)
            self._clock = clock
            if self._sequential:
                self._sequential.remember(result)
        return objection

    def _read(self) -> Generator[Chunk | None, None, None]:
        job = self._job
        with reported_as("SOURCE_ERROR", "Check the source, and run again to resume."):
            columns = None if job.fitter.has_no_sample else job.plan.program.columns  # the first rows may add some
            yield from _with_fewer_pauses(job.source.read(dict(self._run.store.progress.position), columns))

    def _submit_next(self) -> None:
        try:
            item = self._put_back.popleft() if self._put_back else next(self._reader, Pause.END)
        except UbikError as error:
            item = error
        if isinstance(item, Pause | UbikError):
            self._pause = item
            return
        if item:
            self._heard[item.partition] = time.monotonic()
        before, self._active = self._active, self._active_partitions(quiet=item is None)
        if item:
            self._submit(item)
            return
        has_changed = self._job.plan.program.time and self._active != before
        if has_changed and self._active:  # an empty chunk lets the watermark leave an idle partition behind
            self._submit(Chunk(Unreadable(), partition=min(self._active)))
        self._pause = Pause.IDLE if has_changed and not self._active else Pause.QUIET

    def _submit(self, chunk: Chunk, *, is_last: bool = False) -> None:
        task = Task(chunk, self._job.delay, self._job.options.max_skew, self._active or frozenset(), is_last)
        self._under_way.append((chunk, self._executor.submit(task)))

    def _release_held_rows(self, clock: Clock) -> bool:
        """Before a flush, the rows that max_skew still holds are accepted. Gives whether there are any."""
        for number, track in clock.tracks.items():
            if track.held and self._job.options.flush:
                self._submit(Chunk(Unreadable(), partition=number), is_last=True)
        return bool(self._under_way)

    def _active_partitions(self, *, quiet: bool) -> frozenset[int]:
        timeout, now = self._job.options.idle_timeout, time.monotonic()
        return frozenset(
            number
            for number, caught_up in self._job.source.partitions(quiet).items()
            if timeout is None or not caught_up or now - self._heard.get(number, self._began) < timeout / 1e6
        )

    def close(self) -> None:
        self._executor.close()
        self._reader.close()
