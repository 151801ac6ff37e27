"""Counts the rows that a run leaves out, and says why."""

from __future__ import annotations

import math
from collections.abc import Iterable

from ..checkpoint.clock import DAY, TimeJump, WatermarkState, as_datetime
from ..checkpoint.progress import FAILED, REFUSED, Progress, StreamProgress
from ..errors import UbikError
from ..job.inputs import Input, labelled
from ..job.plan import JobPlan
from ..operators.windows import FAR
from .worker import ChunkResult

_REASONS = {
    "no_time": "had no event time (no_time)",
    "future": "were further ahead than max_skew (future)",
    "bad_row": "were bad and skipped (bad_row)",
    FAILED: "that the query made failed in a later step, and were skipped (bad_row)",
    REFUSED: "could not be taken by the sink, and were skipped (bad_row)",
}
_FORCED_BY = {
    "rewind": "results that were emitted before the rewind",
    "flush": "a flush, as by --flush or at the end of any run of an earlier release",
    "follow": "the end of this stream in an earlier run, as it does not follow",
    "idle_timeout": "idle_timeout; a longer one would have kept them",
}
_PER_FILE = "If each file is in order by itself, use watermark_per='file' (--watermark-per file)."


def late_row_error(stream: Input, clock: WatermarkState, result: ChunkResult) -> UbikError | None:
    """Return the error for a chunk that has a late row, unless an option says that such a row may be left out."""
    options, lateness = stream.options, result.lateness
    was_closed_by_user = clock.forced_by != "follow" and (
        clock.forced_by != "idle_timeout" or options.idle_timeout is not None
    )
    late = result.counts.get("late", 0) - (lateness.forced if was_closed_by_user else 0)
    if options.watermark_delay is not None or not late:
        return None
    assert result.rejects
    place = result.rejects["position"][result.rejects["reason"].to_pylist().index("late")].as_py()
    hints = [f"The rows so far need {_keeping(stream, lateness.needed_delay)}."] if lateness.needed_delay else []
    if lateness.foreign and options.watermark_per != "file":
        hints.append(_PER_FILE)
    if lateness.settled and options.checkpoint:
        hints.append("Results that it belongs in are final, so to count it, start over with a new checkpoint and sink.")
    hints.append("With watermark_delay='0s' (--watermark-delay 0s), the job goes on and leaves late rows out.")
    message = f"{place}: the row is out of order, and would be left out as late."
    return UbikError("LATE_ROW", labelled(stream.label, message), " ".join(hints))


def _keeping(stream: Input, more_delay: int) -> str:
    """Return what keeps rows that lack so much delay."""
    if more_delay > FAR // 2:
        return "a run with no watermark (-infinity and NULLS FIRST come before every time)"
    return f"watermark_delay='{math.ceil(((stream.delay or 0) + more_delay) / 1e6)} seconds'"


class RejectCounters:
    """Counts the rows that one run leaves out of each stream, for the warnings at its end."""

    def __init__(self, progress: Progress) -> None:
        self.streams = {key: StreamCounters(stream) for key, stream in progress.streams.items()}

    def warnings(self, job: JobPlan, progress: Progress) -> list[str]:
        missed = "a window" if job.plan.window else "a stretch of event time"
        said = [
            labelled(stream.label, " ".join(sentences))
            for key, stream in job.inputs.items()
            if (sentences := self.streams[key].warnings(stream, progress.streams[key], missed))
        ]
        path = job.options.rejects
        if any(counters.has_left_out(progress.streams[key]) for key, counters in self.streams.items()):
            said.append(f"They are in {path}." if path else "The rejects option writes them to a file.")
        return said


class StreamCounters:
    """What one run has left out of one stream."""

    def __init__(self, progress: StreamProgress) -> None:
        self._before = dict(progress.counts)
        self._needed_delay = 0  # how much more would have kept every row that was late by its own watermark
        self._forced_late, self._forced_by = 0, ""
        self._foreign_late = 0

    def _new(self, progress: StreamProgress) -> dict[str, int]:
        return {name: count - self._before.get(name, 0) for name, count in progress.counts.items()}

    def has_left_out(self, progress: StreamProgress) -> bool:
        return any(map(self._new(progress).get, ("late", *_REASONS)))

    def note(self, progress: StreamProgress, results: Iterable[ChunkResult]) -> None:
        for result in results:
            self._needed_delay = max(self._needed_delay, result.lateness.needed_delay)
            self._foreign_late += result.lateness.foreign
            if forced := result.lateness.forced:
                self._forced_late, self._forced_by = self._forced_late + forced, progress.clock.forced_by

    def warnings(self, stream: Input, progress: StreamProgress, missed: str) -> list[str]:
        new, said = self._new(progress), []
        late = new.get("late", 0) - self._forced_late
        if jump := self._outlier(progress.clock):
            said.append(
                f"The row at {jump.place} is dated {as_datetime(jump.time)}, far ahead of the others, and makes every "
                f"row before that late. {_remedy(stream)}"
            )
        if late:
            advice = "" if jump else f"; {_keeping(stream, self._needed_delay)} would have kept them"
            said.append(f"{late:,} late row(s) missed {missed}{advice}.")
        if self._foreign_late and stream.options.watermark_per != "file":
            said.append(f"{self._foreign_late:,} of them came from another file than the watermark did. {_PER_FILE}")
        if self._forced_late:
            said.append(
                f"{self._forced_late:,} late row(s) missed {missed} that was closed by {self._closed_by(stream)}."
            )
        said += [f"{new[reason]:,} row(s) {words}." for reason, words in _REASONS.items() if new.get(reason)]
        return said

    def _outlier(self, clock: WatermarkState) -> TimeJump | None:
        """Return the row that took the watermark far ahead, if it is in the future or accounts for how late the others are."""
        for state, jump in ((state, state.jump) for state in clock.partitions.values() if state.jump):
            size = jump.time - jump.before
            is_cause = max(DAY, 10 * (state.greatest - jump.time)) <= self._needed_delay <= 1.1 * size
            if jump.is_into_future or is_cause:
                return jump
        return None

    def _closed_by(self, stream: Input) -> str:
        if stream.options.watermark_per != "file" or self._forced_by != "idle_timeout":
            return _FORCED_BY[self._forced_by]
        others = "the other files before theirs was found"
        return others if stream.options.idle_timeout is None else f"{others}, or by {_FORCED_BY[self._forced_by]}"


def _remedy(stream: Input) -> str:
    guard = "max_skew='1 day' (--max-skew 1d), which rejects such a row"
    if not (checkpoint := stream.options.checkpoint):
        return f"Run it again with {guard}. With a checkpoint, `ubik rewind` would set the watermark back."
    return f"Stop the job, run `ubik rewind {checkpoint}`, and go on with {guard}."
