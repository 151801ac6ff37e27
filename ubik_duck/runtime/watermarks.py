"""Gives each row of a chunk its watermark, and turns the clock from before the chunk into the one after it."""

from __future__ import annotations

import base64
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from ..checkpoint.clock import DAY, NO_TIME, HeldRow, PartitionState, TimeJump, WatermarkState, wall_clock
from ..connectors.source import Chunk, Stretch
from ..duck.engine import integers, numbers, strings
from ..formats.decoder import Decoded
from ..formats.payloads import LINE, chosen
from ..operators.columns import FUTURE, TIME

_ROW_BITS = 48


@dataclass(frozen=True)
class LineOrigins:
    """Where a chunk's lines stand in the source, for messages and rejects. Each field has an entry for each stretch."""

    starts: np.ndarray
    first_lines: np.ndarray
    labels: list[str]

    @staticmethod
    def numbered(
        stretches: Sequence[Stretch], span: int, next_lines: Mapping[str, int]
    ) -> tuple[LineOrigins, dict[str, int]]:
        """Return the origins of a chunk's lines, and each counter's next line after the chunk."""
        starts, first_lines, after = [each.start for each in stretches], [], dict(next_lines)
        for stretch, end in zip(stretches, [*starts[1:], span], strict=True):
            first_lines.append(after.get(stretch.counter, 1) if stretch.first_line is None else stretch.first_line)
            if end > stretch.start:
                after[stretch.counter] = first_lines[-1] + end - stretch.start
        return LineOrigins(np.array(starts), np.array(first_lines), [each.label for each in stretches]), after

    def stretch_of(self, lines: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts[1:], lines, "right")

    def of(self, line: int) -> str:
        (stretch,) = self.stretch_of(np.array([line]))
        return f"{self.labels[stretch]}{line + self.first_lines[stretch] - self.starts[stretch]}"

    def of_each(self, lines: np.ndarray) -> tuple[pa.Array, pa.Array]:
        """Return the label and the line number in the source of each of these lines."""
        stretches = self.stretch_of(lines)
        labels = strings([label.encode(errors="backslashreplace") for label in self.labels])
        return labels.take(integers(stretches)), integers(lines + (self.first_lines - self.starts)[stretches])


@dataclass(frozen=True)
class Task:
    """A chunk for a worker, with the settings by which its rows get their watermarks."""

    stream: str
    chunk: Chunk
    delay: int | None = None  # None where there is no watermark
    max_skew: int | None = None
    active: frozenset[int] = frozenset({0})  # the partitions that hold windows open
    is_last: bool = False  # no row will follow, so none is held


@dataclass
class TimedRows:
    """A chunk's rows with their watermarks. They include the row that was held before, and not the one that is held now."""

    table: pa.Table
    positions: np.ndarray
    watermarks: Callable[[], np.ndarray] | None  # each row's, which most chunks do not need; None if no row can be late
    all_timely: bool  # no row is late, too far ahead or without a time
    base: int  # the position of its first line
    origins: LineOrigins
    released: HeldRow | None
    floor: int | None  # the watermark of rows that only a forced closing makes late
    settled: int = NO_TIME  # the stream's watermark before the chunk, up to which results may be final
    foreign: Sequence[int] = ()  # for each stretch, the watermark that it starts with if another writer set that


def advance(clock: WatermarkState, task: Task, decoded: Decoded) -> tuple[WatermarkState, TimedRows]:
    """Return the clock after a chunk, and the chunk's rows with their watermarks."""
    chunk = task.chunk
    state = clock.partitions.get(chunk.partition, PartitionState())
    origins, next_lines = LineOrigins.numbered(chunk.stretches, decoded.span, clock.next_lines)
    base = (chunk.partition << _ROW_BITS) + state.lines
    timed = TimedRows(decoded.table, numbers(decoded.table[LINE]) + base, None, True, base, origins, state.held, None)
    state = replace(state, lines=state.lines + decoded.span)
    if TIME in decoded.table.column_names:
        state = _assign_watermarks(timed, state, task, clock.closed)
    partitions = clock.partitions | {chunk.partition: state}
    passed = min(
        (partitions.get(number, PartitionState()).passed(task.delay) for number in task.active), default=NO_TIME
    )
    return replace(clock, partitions=partitions, next_lines=next_lines, closed=max(clock.closed, passed)), timed


def _assign_watermarks(timed: TimedRows, state: PartitionState, task: Task, closed: int) -> PartitionState:
    """Fill in the rows' watermarks, and return the partition's state after them."""
    if state.held:
        timed.table = pa.concat_tables([_held_row(state.held, timed.table.schema), timed.table])
        timed.positions = np.concatenate([[state.held.position], timed.positions])
    times, held = numbers(timed.table[TIME]), None
    future: list[int] = []
    if task.max_skew is not None:
        future, waiting = _too_far_ahead(times, state.greatest, task.max_skew)
        if waiting is not None and not task.is_last:
            held = state.held if state.held and not waiting else _hold(timed, waiting, task.chunk)
            timed.table = pa.concat_tables([timed.table.slice(0, waiting), timed.table.slice(waiting + 1)])
            timed.positions, times = np.delete(timed.positions, waiting), np.delete(times, waiting)
        times = times.copy()
        times[future] = NO_TIME
    greatest = np.concatenate([[state.ahead], times])  # before each row, and after the last
    ahead = _drop_strays(greatest, max(state.greatest, closed))
    greatest[0] = max(greatest[0], state.greatest)
    np.maximum.accumulate(greatest, out=greatest)

    def own(rows: int | slice) -> np.ndarray:
        """Return the partition's watermark before these rows."""
        behind = greatest[rows] - task.delay if task.delay is not None else np.full_like(greatest[rows], NO_TIME)
        return np.maximum(behind, state.watermark)

    def watermarks() -> np.ndarray:
        found = np.maximum(own(slice(-1)), closed)
        found[future] = FUTURE
        return found

    first = int(own(0))
    timed.floor, timed.settled = closed if closed > first else None, closed
    timed.all_timely = _are_timely(times, greatest, max(state.watermark, closed), task.delay)
    timed.watermarks = watermarks
    timed.foreign, writer = _foreign_watermarks(timed, task.chunk, state.writer, greatest, own)
    jump = (task.delay is not None and _last_jump(timed, state.greatest, greatest)) or state.jump
    return PartitionState(state.lines, int(greatest[-1]), int(own(-1)), held, ahead, writer, jump)


def _drop_strays(times: np.ndarray, reached: int) -> int:
    """Blank, in place, each time that is over a day ahead of those before it, unless the next one is too.

    Return the last time if only the next can tell. The wall clock stands in for the rows before a partition's first.
    """
    if times.max() <= max(reached + DAY, NO_TIME):
        return NO_TIME
    rows = np.flatnonzero(times > NO_TIME)
    known, nexts = times[rows], np.append(times[rows[1:]], NO_TIME)

    def greatest_before(counted: np.ndarray) -> np.ndarray:
        return np.maximum.accumulate(np.concatenate([[reached], np.where(counted, known, NO_TIME)]))[:-1]

    # A time that the next one reaches always counts, and so does one within a day of such a time. Few are left to try.
    is_doubtful = (known > nexts) & (known > greatest_before(known <= nexts) + DAY)
    doubtful = (each[is_doubtful].tolist() for each in (rows, known, nexts, greatest_before(~is_doubtful)))
    for row, time, following, before in zip(*doubtful, strict=True):
        reached = max(reached, before)
        limit = (reached if reached > NO_TIME else wall_clock()) + DAY
        if time <= limit or following > max(limit, time - DAY - 1):
            reached = max(reached, time)
        else:
            times[row] = NO_TIME
    return int(known[-1]) if times[rows[-1]] == NO_TIME else NO_TIME


def _are_timely(times: np.ndarray, greatest: np.ndarray, floor: int, delay: int | None) -> bool:
    if not len(times):
        return True
    return bool(times.min() >= max(floor, NO_TIME + 1) and (delay is None or (greatest[:-1] - times).max() <= delay))


def _foreign_watermarks(
    timed: TimedRows, chunk: Chunk, writer: str, greatest: np.ndarray, own: Callable[[int], np.ndarray]
) -> tuple[list[int], str]:
    """Return `TimedRows.foreign`, and the writer that has the greatest time after the chunk."""
    firsts = [0, *np.searchsorted(timed.positions, timed.base + timed.origins.starts[1:]), len(timed.positions)]
    foreign = []
    for stretch, first, end in zip(chunk.stretches, firsts, firsts[1:], strict=False):
        foreign.append(NO_TIME if writer in ("", stretch.writer) else int(own(first)))
        if greatest[end] > greatest[first]:
            writer = stretch.writer
    return foreign, writer


def _last_jump(timed: TimedRows, before: int, greatest: np.ndarray) -> TimeJump | None:
    """Return the last row that moved the greatest time on by a day or more.

    `greatest` has the greatest time before each row, and after the last. `before` is that of the chunk before.
    """
    if greatest[-1] - before < DAY:
        return None
    greatest = np.concatenate([[before], greatest[1:]])
    if not len(jumps := np.flatnonzero(np.diff(greatest) >= DAY)):
        return None
    row = int(jumps[-1])
    line = int(timed.positions[row]) - timed.base
    place = timed.released.place if timed.released and line < 0 else timed.origins.of(line)
    return TimeJump(place, int(greatest[row + 1]), int(greatest[row]))


def _too_far_ahead(times: np.ndarray, greatest: int, skew: int) -> tuple[list[int], int | None]:
    """Return the rows to reject, and the last row with a time if only the next can tell."""
    rows = np.flatnonzero(times > NO_TIME)
    known = times[rows]
    if not len(known):
        return [], None
    rejected, checked = list[int](), 0
    above_next = np.flatnonzero(known[:-1] - known[1:] >= max(skew, 1))
    for index in [*above_next, len(known) - 1]:
        greatest = int(known[checked:index].max(initial=greatest))
        checked = index
        if greatest == NO_TIME or known[index] - greatest >= max(skew, 1):
            if index == len(known) - 1:
                return rejected, int(rows[index])
            rejected.append(int(rows[index]))
            checked += 1
    return rejected, None


def _hold(timed: TimedRows, index: int, chunk: Chunk) -> HeldRow:
    row, sink = timed.table.take(integers([index])), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, row.schema) as writer:
        writer.write_table(row)
    position = int(timed.positions[index])
    (raw,) = chosen(chunk.payload.texts(), [position - timed.base])
    place = timed.origins.of(position - timed.base)
    return HeldRow(base64.b64encode(sink.getvalue()).decode(), position, place, raw)


def _held_row(held: HeldRow, schema: pa.Schema) -> pa.Table:
    row = pa.ipc.open_stream(base64.b64decode(held.row)).read_all()
    return row if row.schema == schema else row.cast(schema)
