"""The micro-batch loop: read, aggregate, merge, commit. Its caller delivers results after each commit."""

from __future__ import annotations

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field

from .checkpoint.progress import Progress
from .checkpoint.state import State, create_tables
from .checkpoint.store import Store
from .connectors.source import Chunk, Position
from .duck import datatypes
from .duck.engine import run
from .errors import UbikError, reported_as
from .formats.payloads import Unreadable
from .runtime.clock import Clock, Turn
from .runtime.executors import Executor, Outcome, Threads
from .runtime.fitting import Fit
from .runtime.job import PlannedJob, has_shown
from .runtime.widening import is_widening
from .runtime.worker import Partial, Worker

_COMMIT_SECONDS = 1.0  # while there is a backlog; a source that has caught up is committed at once
_COMMIT_BYTES = 32 * 2**20


@dataclass
class Batch:
    """Chunks that are committed together."""

    position: Position = field(default_factory=dict)
    partials: list[Partial] = field(default_factory=list)
    clock: Clock | None = None
    size: int = 0
    began: float = field(default_factory=time.monotonic)

    def add(self, chunk: Chunk, clock: Clock, partial: Partial) -> None:
        self.position |= chunk.position
        self.partials.append(partial)
        self.clock = clock
        self.size += sum(table.get_total_buffer_size() for table in [*partial.tables, *filter(None, [partial.rejects])])

    @property
    def is_due(self) -> bool:
        return self.size > _COMMIT_BYTES or time.monotonic() - self.began > _COMMIT_SECONDS


class _Replan(Exception):
    def __init__(self, fit: Fit, *, from_start: bool) -> None:
        self.fit, self.from_start = fit, from_start


class Driver:
    state: State

    def __init__(self, job: PlannedJob, stop: threading.Event, *, types_may_change: bool) -> None:
        self.job, self._stop, self._types_may_change = job, stop, types_may_change
        self.store = Store(job.options.checkpoint, job.options)
        self.shown = False  # whether anyone may have seen a result or a reject
        self.needed_delay = self.forced_late = 0
        self.forced_by = ""
        self._unread: collections.deque[Chunk] = collections.deque()  # read, but not in a batch
        self._heard: dict[int, float] = {}
        self._in_order: Worker | None = None

    def open(self, check_sinks: Callable[[Progress], None]) -> None:
        """Everything that can refuse the job does so before the checkpoint is written to."""
        job, store = self.job, self.store
        store.lock()
        if store.exists:
            store.read(verify=True)
            with reported_as("SOURCE_ERROR"):
                job.resume(store)
            check_sinks(store.progress)
            store.reopen_for_writing()
        else:
            check_sinks(progress := Progress(job.schema))
            store.create(job.identity, progress, create_tables(job.plan))
        self.shown = has_shown(store.progress, job.options)
        self._fit_tables(from_start=job.starts_over)

    def commits(self) -> Generator[None, None, None]:
        """Runs the job. It yields after each commit, and now and then while the source is quiet."""
        reader = self._read()
        if self.job.relation and self.job.updates and self.job.options.follow:
            with self.store.commit() as progress:
                progress.emitted_batch = None  # a relation begins with all its groups
                self._emit()
            yield
        while True:
            try:
                with contextlib.closing(self._batches(reader)) as batches:
                    for batch in batches:
                        self._commit(batch)
                        yield
                break
            except _Replan as replan:
                self.job.adopt(replan.fit)
                self._fit_tables(from_start=replan.from_start)
                if replan.from_start:
                    reader.close()
                    reader, self._unread = self._read(), collections.deque()
        if self.job.options.flush and not self._stop.is_set() and not self._is_full:
            with self.store.commit():
                self._flush("flush")
            yield

    def _commit(self, batch: Batch) -> None:
        if batch.clock:
            with self.store.commit() as progress:
                progress.position, progress.clock = progress.position | batch.position, batch.clock
                for partial in batch.partials:
                    self._count(progress, partial)
                self.state.merge(batch.partials)
                if self.job.plan.window or any(partial.rows for partial in batch.partials):
                    self._emit()
                self.state.store()
            self.state.committed()
            self.job.source.committed(progress.position)

    def _count(self, progress: Progress, partial: Partial) -> None:
        for name, count in {"rows_in": partial.rows, "tombstones": partial.tombstones, **partial.counts}.items():
            progress.count(name, count)
        self.needed_delay = max(self.needed_delay, partial.needed_delay)
        if partial.forced_late:
            self.forced_late, self.forced_by = self.forced_late + partial.forced_late, progress.clock.forced_by

    def _emit(self) -> None:
        job = self.job
        if job.updates and (job.options.follow or not job.relation):
            self.state.emit_changed()
        if job.plan.window and not job.emits_whole:
            self.state.close_windows(emit=not job.updates)

    def _flush(self, cause: str) -> None:
        job, progress = self.job, self.store.progress
        if job.plan.window:
            if (end := self.state.end_of_open_windows()) is not None:
                progress.clock = progress.clock.forced(end, cause)
            self._emit()
        if job.emits_whole:
            self.state.emit_whole(replaces=bool(job.target and job.target.kind == "duckdb"))
        elif job.plan.lanes and not job.plan.window:
            self.state.emit_changed()

    @property
    def _is_full(self) -> bool:
        return self.job.plan.limit is not None and self.store.progress.produced >= self.job.plan.limit

    def _read(self) -> Generator[Chunk | None, None, None]:
        with reported_as("SOURCE_ERROR", "Check the source, and run again to resume."):
            columns = None if self.job.fitter.is_blind else self.job.plan.program.columns  # the first rows may add some
            yield from self.job.source.read(dict(self.store.progress.position), columns)

    def _batches(self, reader: Iterator[Chunk | None]) -> Generator[Batch, None, None]:
        """Keeps the executor busy, and groups what it gives back. A batch is empty when the source is quiet."""
        under_way: collections.deque[tuple[Chunk, Callable[[], Outcome]]] = collections.deque()
        again, self._unread = self._unread, collections.deque()
        batch = Batch()
        with contextlib.closing(self._executor()) as executor:
            executor.restart(self.store.progress.clock)
            turns = self._turns(again, reader, executor)
            try:
                while not self._stop.is_set() and not self._is_full:
                    turn, failure = _next_turn(turns)
                    if isinstance(turn, Turn):
                        under_way.append((turn.chunk, executor.submit(turn)))
                    while len(under_way) >= (executor.capacity if isinstance(turn, Turn) else 1) and not self._is_full:
                        batch.add(under_way[0][0], *self._accepted(*under_way[0]))
                        under_way.popleft()
                        if batch.is_due or self.job.options.batch_rows or self.job.plan.limit is not None:
                            done, batch = batch, Batch()
                            yield done
                    if failure:
                        raise failure
                    if not isinstance(turn, Turn):
                        done, batch = batch, Batch()
                        yield done
                    if turn is _END:
                        return
                yield batch
            except (UbikError, _Replan) as stop:
                self._unread = collections.deque([*(chunk for chunk, _ in under_way), *again])
                if not (isinstance(stop, _Replan) and stop.from_start):
                    yield batch
                raise

    def _turns(
        self, again: collections.deque[Chunk], reader: Iterator[Chunk | None], executor: Executor
    ) -> Iterator[Turn | None]:
        """Chunks, and None where all that came before is to be committed."""
        job, active, began = self.job, None, time.monotonic()

        def turn(chunk: Chunk, last: bool = False) -> Turn:
            return Turn(chunk, job.delay, job.options.max_skew, active or frozenset(), last)

        while (chunk := again.popleft() if again else next(reader, _END)) is not _END:
            if isinstance(chunk, Chunk):
                self._heard[chunk.partition] = time.monotonic()
            before, active = active, self._active(began, quiet=chunk is None)
            if isinstance(chunk, Chunk):
                yield turn(chunk)
            elif active and active != before and job.plan.window:
                yield turn(Chunk(Unreadable(), partition=min(active)))
            if chunk is None:
                yield None
            if chunk is None and not active and before != active and job.plan.window:
                with self.store.commit() as progress:
                    self._flush("idle_timeout")
                executor.restart(progress.clock)
        if job.options.flush and job.plan.window:
            yield None
            for number, track in self.store.progress.clock.tracks.items():
                if track.held:
                    yield turn(Chunk(Unreadable(), partition=number), last=True)

    def _active(self, began: float, *, quiet: bool) -> frozenset[int]:
        timeout, now = self.job.options.idle_timeout, time.monotonic()
        return frozenset(
            number
            for number, caught_up in self.job.source.partitions(quiet).items()
            if timeout is None or not caught_up or now - self._heard.get(number, began) < timeout / 1e6
        )

    def _executor(self) -> Executor:
        job = self.job
        program, schema, skips = job.plan.program, job.schema, job.options.on_error == "skip"
        self._in_order = None
        if program.fresh:
            self.state.prepare_deduplication()
            self._in_order = Worker(program, schema, skips=skips, con=self.store.con)
        if job.options.executor == "ray":
            from .runtime.on_ray import Cluster

            return Cluster(program, schema, skips=skips, in_order=self._in_order)
        return Threads(lambda: Worker(program, schema, skips=skips), job.options.threads, self._in_order)

    def _accepted(self, chunk: Chunk, outcome: Callable[[], Outcome]) -> Outcome:
        """A chunk's outcome, unless the chunk stops the job or changes its plan."""
        job = self.job
        with reported_as("RUNTIME_ERROR"):
            clock, partial = outcome()
        if (
            job.fitter.is_blind
            and partial.rows
            and self._types_may_change
            and (fresh := job.fitter.afresh(chunk.payload))
        ):
            raise _Replan(fresh, from_start=False)
        wider = job.fitter.wider(job.schema, chunk.payload, partial.misfits) if partial.misfits else job.schema
        if wider != job.schema and self._types_may_change and (fit := job.fitter.refit(job.schema, wider)):
            changes = [
                (job.schema[name].type, column.type) for name, column in fit[0].items() if column != job.schema[name]
            ]
            if self.can_start_over:
                raise _Replan(fit, from_start=True)
            if not job.harm_of_casting(job.schema, fit[0]) and all(
                datatypes.UNKNOWN in old or (not self.shown and new != "VARCHAR" and is_widening(old, new))
                for old, new in changes
            ):
                raise _Replan(fit, from_start=False)
        if partial.first_bad and job.options.on_error == "fail":
            place, row = partial.first_bad
            narrow = [name for name, lines in partial.misfits.items() if row.line in lines]
            advice = [job.widening_advice(name, wider) for name in narrow if wider[name].type != job.schema[name].type]
            fix = f"{advice[0]}. Or use" if advice and advice[0] else "Fix the row, or use"
            raise UbikError(
                row.code, f"{place}: {row.cause}", f"{fix} on_error='skip' (--on-error skip) to set it aside."
            )
        if self._in_order:
            self._in_order.remember_keys([name for name, _ in job.plan.seen_columns])
        return clock, partial

    @property
    def can_start_over(self) -> bool:
        return not self.shown and self.job.source.origin(self.store.progress.position) is not None

    def _fit_tables(self, *, from_start: bool) -> None:
        job, store = self.job, self.store
        self.state = State(store, job.plan)
        if from_start:
            self.needed_delay = self.forced_late = 0
            with store.commit() as progress:
                run(store.con, create_tables(job.plan))
                vars(progress).update(
                    vars(Progress(job.schema, progress.id, position=job.source.origin(progress.position) or {}))
                )
                store.record_tables(job.identity.tables)
        elif store.progress.schema != job.schema or _in_order(store.job.tables) != _in_order(job.identity.tables):
            with store.commit() as progress:
                self.state.widen()
                progress.schema = job.schema
                store.record_tables(job.identity.tables)

    def close(self) -> None:
        self.store.close()


_END = object()


def _in_order(tables: dict[str, dict[str, str]]) -> dict[str, list[tuple[str, str]]]:
    return {name: list(columns.items()) for name, columns in tables.items()}


def _next_turn(turns: Iterator[Turn | None]) -> tuple[object, UbikError | None]:
    """A source's failure is raised only once the chunks before it are committed."""
    try:
        return next(turns, _END), None
    except UbikError as error:
        return None, error
