"""One run of a job: the driver's commits, and the handing over of what each one produced."""

from __future__ import annotations

import contextlib
import math
import os
import threading
from collections.abc import Generator, Iterator

from .checkpoint.progress import Progress
from .checkpoint.state import OUTBOX, read_rejects
from .checkpoint.store import DATABASE
from .engine import run
from .errors import reported_as
from .job import PlannedJob
from .rendering import Results
from .sinks.base import Delivery, Sink
from .sinks.files import TextFile
from .stream_driver import Driver

# Part of the checkpoint's format: a delivery that is made again must have the same rows.
_DELIVERY_ROWS = 100_000
_SINK_HINT = "Fix the sink and run again. The results wait in the checkpoint."


class Run:
    def __init__(self, job: PlannedJob, stop: threading.Event, *, types_may_change: bool) -> None:
        self.job = job
        self.driver = Driver(job, stop, types_may_change=types_may_change)
        self.store = self.driver.store
        self.is_open = self._was_retyped = False
        self._sink: Sink | None = None
        self._rejects_path = job.options.rejects
        self._rejects = TextFile(self._rejects_path, "ndjson") if self._rejects_path else None

    def open(self) -> None:
        if target := self.job.target:
            shares_file = self.store.path == os.path.realpath(target.path)
            self._sink = target.open(
                self.job.options.kafka_config or {}, (lambda: (self.store.con, DATABASE)) if shares_file else None
            )
        self.driver.open(self._check_sinks)
        self._counts_before = dict(self.store.progress.counts)
        self.is_open = True

    def _rejects_resume(self, progress: Progress) -> dict[str, int]:
        return progress.sinks.get(f"rejects {self._rejects_path}", {})

    def _check_sinks(self, progress: Progress) -> None:
        with reported_as("SINK_ERROR", _SINK_HINT):
            if self._sink:
                resume = progress.sinks.get("to", {})
                self._sink.check(
                    progress.id, resume, pending=progress.delivered < progress.produced or "begun" in resume
                )
            if self._rejects:
                resume = self._rejects_resume(progress)
                self._rejects.check(progress.id, resume, pending=resume.get("rows", 0) < progress.rejects)

    def steps(self) -> Generator[None, None, None]:
        """Yields whenever there may be results: first for those that an earlier run left."""
        yield
        with contextlib.closing(self.driver.commits()) as commits:
            for _ in commits:
                # A reject that has been written rules out starting over with wider types.
                if self.driver.shown or self.job.options.follow or not self.job.source.replayable:
                    self._write_rejects()
                yield
        self._write_rejects()

    def results(self, start: int, end: int) -> Results:
        return Results(self.driver.state.outbox(start, end), self.job.plan.names, self.job.plan.types)

    def open_groups(self) -> Results:
        return Results(self.driver.state.open_groups(), self.job.plan.names, self.job.plan.types)

    @property
    def first_unread(self) -> int:
        """A relation gives all its results each time: those that it retains, or else its groups as they stand."""
        progress = self.store.progress
        return progress.delivered if not self.job.relation else 0 if self.job.retains else progress.produced

    def undelivered(self, start: int | None = None) -> Iterator[tuple[int, Results]]:
        """The results that wait, a delivery at a time, each with the number of its first."""
        progress = self.store.progress
        for first in range(progress.delivered if start is None else start, progress.produced, _DELIVERY_ROWS):
            self.driver.shown = True
            yield first, self.results(first, first + _DELIVERY_ROWS)

    def acknowledge(self, end: int, resume: dict[str, object] | None = None) -> None:
        if end == self.store.progress.delivered and resume is None:
            return
        with self.store.commit() as progress:
            progress.delivered = end
            if resume is not None:
                progress.sinks["to"] = resume
            if end == progress.produced and not self.job.retains:
                run(self.store.con, f"DELETE FROM {OUTBOX}")

    def deliver(self, first: int, results: Results) -> None:
        """Into the sink, if there is one."""
        progress, resume = self.store.progress, None
        if self._sink:
            replaces = (
                "all" if progress.replaces_from == first else "group" if self.job.replacement_keys is not None else ""
            )
            delivery = Delivery(progress.id, first, results, self.job.plan.key_columns, replaces)
            before, types = progress.sinks.get("to", {}), list(results.types)
            with reported_as("SINK_ERROR", _SINK_HINT):
                resume = self._sink.write(delivery, before) | {"types": types}
            self._was_retyped |= bool(first) and before.get("types", types) != types
        self.acknowledge(first + len(results.table), resume)

    def finish_sink(self) -> None:
        """A result with no rows still makes its file or table, or empties the table that it replaces."""
        progress, job = self.store.progress, self.job
        if not progress.counts.get("rows_in") and job.fitter.has_guessed(job.plan.program.columns):
            return  # the first rows may bring other columns
        if self._sink and (not progress.produced or progress.replaces_from == progress.produced):
            with self.store.commit():
                progress.sinks.setdefault("to", {})["begun"] = True
            self.deliver(progress.produced, self.results(0, 0))

    def _write_rejects(self) -> None:
        while (
            self._rejects
            and (resume := self._rejects_resume(progress := self.store.progress)).get("rows", 0) < progress.rejects
        ):
            first = resume.get("rows", 0)
            rows = read_rejects(self.store, first, first + _DELIVERY_ROWS)
            self.driver.shown = True
            with reported_as("SINK_ERROR", _SINK_HINT):
                written = self._rejects.write(Delivery(progress.id, first, rows), resume)
            with self.store.commit():
                progress.sinks[f"rejects {self._rejects_path}"] = written | {"rows": first + len(rows.table)}

    def warnings(self) -> list[str]:
        """What this run has left out."""
        progress, driver, options = self.store.progress, self.driver, self.job.options
        new = {name: count - self._counts_before.get(name, 0) for name, count in progress.counts.items()}
        said = []
        if late := new.get("late", 0) - driver.forced_late:
            seconds = math.ceil(((self.job.delay or 0) + driver.needed_delay) / 1e6)
            said.append(
                f"{late:,} late row(s) missed a window; watermark_delay='{seconds} seconds' would have kept them."
            )
        if driver.forced_late:
            cause = (
                "a flush; run with --no-flush (flush=False) while more rows are to come"
                if driver.forced_by == "flush"
                else "idle_timeout; a longer one would have kept them"
            )
            said.append(f"{driver.forced_late:,} late row(s) missed a window that was closed by {cause}.")
        reasons = {
            "no_time": "had no event time",
            "future": "were further ahead than max_skew",
            "bad_row": "were bad and skipped",
        }
        said += [f"{new[reason]:,} row(s) {words} ({reason})." for reason, words in reasons.items() if new.get(reason)]
        if said:
            said.append(
                f"They are in {options.rejects}." if options.rejects else "The rejects option writes them to a file."
            )
        if self._was_retyped and self.job.target and self.job.target.kind == "parquet":
            said.append("A result's type has changed, and earlier files keep the old: read them with union_by_name.")
        return said

    def close(self) -> None:
        try:
            if self._sink:
                self._sink.close()
        finally:
            self.driver.close()
