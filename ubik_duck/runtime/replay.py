"""Builds state again from the source, beside the checkpoint, and proves that it is of the same rows."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from ..checkpoint import rejects
from ..checkpoint.clock import NO_TIME, WatermarkState
from ..checkpoint.progress import Progress, StreamProgress
from ..checkpoint.store import Store
from ..checkpoint.transaction import Transaction
from ..connectors.files.moving import has_rotated
from ..connectors.source import Chunk, ReadContext
from ..duck.engine import integers, numbers, rows_where
from ..errors import UbikError, reported_as
from ..formats.decoder import Decoded
from ..formats.payloads import LINE, Unreadable
from ..job.aggregate_change import AggregateChange, aggregate_named
from ..job.inputs import Input, about
from ..job.plan import JobPlan
from ..operators.aggregate import GroupAggregate
from ..operators.columns import ORDER
from ..operators.graph import Graph
from ..operators.project import Project
from ..operators.sources import Scan
from ..operators.union import Union
from .executors import WorkerFactory
from .results import store_results
from .sieve import Sieve
from .snapshot import prepare
from .watermarks import LineOrigins, Task, advance
from .worker import ChunkResult

_FLOATS = ("FLOAT", "DOUBLE")


def can_go_by_rejects(job: JobPlan, progress: Progress) -> bool:
    """Return whether there are late rows, and a replay can leave them out by the checkpoint's rejects.

    Each must still be at its recorded position, and must have been late for every window that it is in.
    """
    windows = (each.windowed_by for each in job.plan.operators(GroupAggregate))
    return (
        any(stream.counts.get("late") for stream in progress.streams.values())
        and not any(has_rotated(stream.position) for stream in progress.streams.values())
        and all(not window or window.kind in ("TUMBLE", "SESSION") for window in windows)
        and not any(program.time and program.time.fans_out for program in job.plan.programs.values())
    )


class Replay:
    """Reads the sources again into a draft of the state. It only reads the checkpoint, so a stop leaves no trace."""

    def __init__(
        self,
        job: JobPlan,
        store: Store,
        graph: Graph,
        warn: Callable[[str], None],
        *,
        goes_by_rejects: bool = False,
        outputs: Collection[str] = (),
    ) -> None:
        """It runs a part of the plan, and keeps the results of some `outputs`.

        If it `goes_by_rejects`, the late rows are those that the checkpoint lists, and no watermark frees any state.
        """
        self._goes_by_rejects = goes_by_rejects
        self._job, self._stored, self._warn = job, store, warn
        self._graph, self._emissions = graph, [job.emissions[name] for name in outputs]
        read = (each.stream for each in graph.operators if isinstance(each, Scan))
        self._streams = [key for key in read if store.progress.streams[key].has_rows]
        self.store = store.draft(job.plan.manifest, job.new_progress())
        prepare(store, job.plan)

    def run(self, stop: threading.Event) -> None:
        streams = self.store.progress.streams
        with self._stored.writing():
            for key in self._streams:
                with about((stream := self._job.inputs[key]).label), reported_as("SOURCE_ERROR"):
                    for result in self._results(stream, stop):
                        for name, count in {"rows_in": result.rows, **result.counts}.items():
                            streams[key].count(name, count)
                        self._step(result.partials)
            for key, progress in streams.items():  # a flush or idle_timeout may have taken it further than its rows did
                progress.clock = self._stored.progress.streams[key].clock
            self._step({})

    def _step(self, partials: dict[str, pa.Table]) -> None:
        with contextlib.ExitStack() as stack:
            relations = {name: f"__ubik_new_{name}" for name in partials}
            for name, relation in relations.items():
                stack.enter_context(self.store.slot(relation).holding(partials[name]))
            self.store.progress.batch += 1
            tx = Transaction(self.store, sieve=Sieve.for_stored(self._job.plan, self._stored))
            deltas = self._graph.step(tx, relations)
            for emission in self._emissions:
                store_results(self.store, tx, emission, deltas[emission.output.last])
            tx.settle()

    def _results(self, stream: Input, stop: threading.Event) -> Iterator[ChunkResult]:
        """Yield the result of each chunk, as far as the checkpoint had read."""
        job, key = self._job, stream.key
        stored, progress = self._stored.progress.streams[key], self.store.progress.streams[key]
        program, names = job.plan.programs[key], {each.name for each in self._graph.operators}
        program = replace(program, steps={name: step for name, step in program.steps.items() if name in names})
        skips = stream.options.on_error == "skip" or "bad_row" in stored.counts
        factory = WorkerFactory({key: program}, job.wanted, frozenset([key] if skips else []))
        worker = factory.worker(key, self.store.beside() if program.is_sequential else None)
        partitions = frozenset(stored.clock.partitions)
        delay = None if self._goes_by_rejects else _delay(stored.clock)
        late = rejects.late_rows(self._stored, stored.name) if self._goes_by_rejects else {}
        with contextlib.closing(worker):
            for chunk, is_last in _chunks(stream, ReadContext(program.columns, self._warn), progress, stored, stop):
                decoded = _read_before(worker.decode(chunk), chunk, progress.clock, stored.clock)
                decoded, dropped = _without_late(decoded, chunk, progress.clock, late)
                for name in ("rows_in", "late"):
                    progress.count(name, dropped)
                task = Task(key, chunk, delay, stream.options.max_skew, partitions, is_last)
                progress.clock, timed = advance(progress.clock, task, decoded)
                result = worker.compute(chunk, decoded, timed)
                if result.first_bad and not skips:
                    place, row = result.first_bad
                    hint = "The new query must take the rows that were read before. Use TRY(...), a schema or on_error."
                    raise UbikError(row.code, f"{place}: {row.cause}", hint)
                yield result

    @property
    def has_read_the_same(self) -> bool:
        return self._has_same("rows_in")

    def is_proved(self, change: AggregateChange) -> bool:
        """Return whether the open groups have had the very rows that the checkpoint's have."""
        return self.has_read_the_same and self._counts_vouch(change) and self._agrees(change)

    def _counts_vouch(self, change: AggregateChange) -> bool:
        """Return whether a count vouches for the rows. Equal results alone do not: most rows leave a minimum as it is."""
        names = [each.name for each in self._graph.operators]
        before = self._graph.operators[: names.index(change.name)]
        is_direct = all(isinstance(each, Scan | Project | Union) for each in before)
        known = {each.text for each in change.new.groups.measures if each.id not in change.incomplete}
        if is_direct and "count_star()" in known:
            return True
        if any(each.reads_tables for each in before if isinstance(each, Project)):  # they may have changed since
            return False
        # Under one watermark, a row that was late is in no window that is still open. It may be in a session.
        window = change.new.windowed_by
        watermarks = sum(len(stream.clock.partitions) for stream in self._stored.progress.streams.values())
        has_fixed_windows = window is not None and not window.is_session
        ignores_late_rows = is_direct and has_fixed_windows and watermarks == 1 and not self._goes_by_rejects
        return self._has_same("bad_row", "no_time", "future") and (ignores_late_rows or self._has_same("late"))

    def _has_same(self, *counts: str) -> bool:
        return all(
            self._stored.progress.streams[key].counts.get(name, 0)
            == self.store.progress.streams[key].counts.get(name, 0)
            for key in self._streams
            for name in counts
        )

    def _agrees(self, change: AggregateChange) -> bool:
        """Return whether both have the same open groups, with the same results for the calls that both have."""
        aggregate, tx, groups = aggregate_named(self._job.plan, change.name), Transaction(self.store), []
        unknown = {f"__v{i}" for i, each in enumerate(aggregate.groups.measures) if each.id in change.incomplete}
        with self._stored.writing():
            for name, store in (("stored", self._stored), ("replayed", self.store)):
                rows = aggregate.current(Transaction(store), [], {})
                assert rows
                groups.append(tx.materialize(f"{name}_groups", rows.query()))
            (stored, count), (replayed, replayed_count) = groups
            described = self.store.con.sql(f"SELECT * EXCLUDE ({ORDER}) FROM {stored}")
            compared = (
                each
                for each in zip(described.columns, map(str, described.types), strict=True)
                if each[0] not in unknown
            )
            same = " AND ".join(_is_same(name, kind) for name, kind in compared)
            differs = tx.value(f"SELECT EXISTS (FROM {stored} a ANTI JOIN {replayed} b ON {same})")
            tx.settle()
        return count == replayed_count and not differs


def _is_same(name: str, kind: str) -> str:
    """Return SQL for whether two states agree. A sum of doubles depends on how its rows were split."""
    same = f"a.{name} IS NOT DISTINCT FROM b.{name}"
    if kind not in _FLOATS or not name.startswith("__v"):
        return same
    return f"({same} OR abs(a.{name} - b.{name}) <= 1e-9 * greatest(abs(a.{name}), 1))"


def _chunks(
    stream: Input, context: ReadContext, progress: StreamProgress, stored: StreamProgress, stop: threading.Event
) -> Iterator[tuple[Chunk, bool]]:
    """Yield chunks until `progress` reaches `stored`, each with whether it only frees a row that max_skew holds."""
    source = stream.source
    for chunk in source.read(source.origin(stored.position) or {}, context):
        if chunk:
            yield chunk, False
        has_no_more = not chunk and all(source.partitions(True).values())
        if has_no_more or stop.is_set() or _has_reached(progress.clock, stored.clock):
            break
    for number, track in progress.clock.partitions.items():
        if track.held and not stored.clock.partitions.get(number, track).held:
            yield Chunk(Unreadable(), partition=number), True


def _delay(clock: WatermarkState) -> int | None:
    """Return the delay that the rows were read with, which need not be this run's."""
    lags = [track.greatest - track.watermark for track in clock.partitions.values() if track.watermark > NO_TIME]
    return max(lags, default=None)


def _has_reached(clock: WatermarkState, end: WatermarkState) -> bool:
    return all(clock.next_lines.get(counter, 0) >= line for counter, line in end.next_lines.items())


def _read_before(decoded: Decoded, chunk: Chunk, clock: WatermarkState, end: WatermarkState) -> Decoded:
    """Leave out the rows that came after the checkpoint's last commit, which any of its files may have."""
    places, _ = LineOrigins.numbered(chunk.stretches, decoded.span, clock.next_lines)
    ends = np.array([end.next_lines.get(each.counter, 0) for each in chunk.stretches])
    limits = ends - places.first_lines + places.starts

    def is_read(lines: np.ndarray) -> np.ndarray:
        return np.asarray(lines < limits[places.stretch_of(lines)])

    rows = np.flatnonzero(is_read(numbers(decoded.table[LINE])))
    bad = [row for row in decoded.bad if is_read(np.array([row.line]))[0]]
    return replace(decoded, table=decoded.table.take(integers(rows)), bad=bad)


def _without_late(
    decoded: Decoded, chunk: Chunk, clock: WatermarkState, late: dict[str, list[int]]
) -> tuple[Decoded, int]:
    """Leave out the rows that were late, and also return their number."""
    places, _ = LineOrigins.numbered(chunk.stretches, decoded.span, clock.next_lines)
    lines = numbers(decoded.table[LINE])
    stretches, is_late = places.stretch_of(lines), np.zeros(len(lines), bool)
    numbered = lines + (places.first_lines - places.starts)[stretches]
    for number, label in enumerate(places.labels):
        is_late |= (stretches == number) & np.isin(numbered, late.get(label, []))
    return replace(decoded, table=rows_where(decoded.table, ~is_late)), int(is_late.sum())
