"""One run of a job: the driver's commits, and the handing over of what each one produced."""

from __future__ import annotations

import contextlib
import math
import os
import threading
from collections.abc import Callable, Generator, Iterator

from ..checkpoint.progress import Progress
from ..checkpoint.state import OUTBOX, numbered, read_rejects
from ..checkpoint.store import DATABASE
from ..connectors.files.text_sink import TextFile
from ..connectors.sink import Delivery, Receipt, Sink
from ..duck.engine import run
from ..duck.results import Results
from ..errors import reported_as
from ..stream_driver import Driver
from .job import PlannedJob
from .outage import Outage

# Part of the checkpoint's format: a delivery that is made again must have the same rows.
_DELIVERY_ROWS = 100_000
_SINK_HINT = "Fix the sink and run again. The results wait in the checkpoint."


class Run:
    def __init__(
        self, job: PlannedJob, stop: threading.Event, warn: Callable[[str], None], *, types_may_change: bool
    ) -> None:
        self.job, self._stop, self._warn = job, stop, warn
        self.driver = Driver(job, stop, types_may_change=types_may_change)
        self.store = self.driver.store
        self.is_open = self._was_retyped = False
        self._sink: Sink | None = None
        self._rejects = TextFile(job.options.rejects, "ndjson") if job.options.rejects else None
        self._rejects_name = f"rejects {job.options.rejects}"
        job.source.warn = warn

    def open(self) -> None:
        if target := self.job.target:
            shares_file = self.store.path == os.path.realpath(target.path)
            self._sink = target.open(
                self.job.options.kafka_config or {}, (lambda: (self.store.con, DATABASE)) if shares_file else None
            )
            self._outage = Outage(self._stop, self._warn, math.inf if self.job.options.follow else self._sink.patience)
        self._is_new = not self.store.exists
        self.driver.open(self._verify_sinks)
        progress = self.store.progress
        self._counts_before = dict(progress.counts)
        # A relation gives all its results each time: those that it retains, or else its groups as they stand.
        self.first = progress.delivered if not self.job.relation else 0 if self.job.retains else progress.produced
        self._given = self.first
        self.is_open = True

    def _verify_sinks(self, progress: Progress) -> None:
        with reported_as("SINK_ERROR", _SINK_HINT):
            if sink := self._sink:
                delivery = self._delivery(progress, progress.delivered)
                self._outage.attempt(lambda: sink.verify(delivery), wait=True)
            if self._rejects:
                self._rejects.verify(self._rejects_delivery(progress))

    def deliveries(self, *, eager: bool, tentative: bool) -> Generator[Results | None, None, None]:
        """Runs the job, and gives its results once they are in the sink, with None after each commit.

        Unless `eager`, results wait for the end, so that the job can still start over with wider types.
        If `tentative`, they stay in the checkpoint until `acknowledge_all`; else until the next are asked for.
        """
        self._keeps = tentative
        is_endless = self.job.options.follow or not self.job.source.finite
        yield from self._hand_over(wait=not is_endless)
        with contextlib.closing(self.driver.commits()) as commits:
            for _ in commits:
                # A reject that has been written rules out starting over with wider types.
                if self.driver.shown or self.job.options.follow or not self.job.source.replayable:
                    self._write_rejects()
                if eager:
                    yield from self._hand_over(wait=not is_endless)
                yield None
        self._write_rejects()
        yield from self._hand_over(wait=True)
        if not self._stop.is_set():
            self._finish_sink()

    def _hand_over(self, *, wait: bool) -> Iterator[Results]:
        while self._given < self.store.progress.produced:
            delivery = self._delivery(self.store.progress, self._given)
            self.driver.shown = True
            if self._sink and not self._deliver(self._sink, delivery, wait=wait):
                return
            yield delivery.results
            self._given = delivery.end
            if not self._keeps:
                self._acknowledge(delivery.end)

    def _delivery(self, progress: Progress, first: int) -> Delivery:
        plan, receipt = self.job.plan, progress.sinks.get("to", {})
        end = min(receipt.get("put_off_end", first + _DELIVERY_ROWS), progress.produced)
        replaces = "all" if progress.replaces_from == first else "" if self.job.replacement_keys is None else "group"
        if self._is_new and not receipt:
            receipt = {"new": True}  # which spares a sink the search for earlier deliveries
        return Delivery(progress.id, first, self.results(first, end), receipt, plan.key_columns, replaces)

    def _deliver(self, sink: Sink, delivery: Delivery, *, wait: bool) -> bool:
        """Whether the sink has it now."""
        types = list(delivery.results.types)

        def deliver() -> None:
            with reported_as("SINK_ERROR", _SINK_HINT):
                receipt = sink.deliver(delivery)
            self._was_retyped |= bool(delivery.first) and delivery.receipt.get("types", types) != types
            self._acknowledge(delivery.end, receipt | {"types": types})

        if self._outage.attempt(deliver, wait=wait):
            return True
        if "put_off_end" not in delivery.receipt:
            with self.store.commit() as progress:  # it may be in the sink already, so it must not grow
                progress.sinks.setdefault("to", {})["put_off_end"] = delivery.end
        return False

    def _acknowledge(self, end: int, receipt: Receipt | None = None) -> None:
        if end <= self.store.progress.delivered and receipt is None:
            return
        with self.store.commit() as progress:
            progress.delivered = end
            if receipt is not None:
                progress.sinks["to"] = receipt
            if end == progress.produced and not self.job.retains and not self._keeps:
                run(self.store.con, f"DELETE FROM {OUTBOX}")

    def acknowledge_all(self) -> None:
        if self._given > self.first or (self.job.relation and self._given > self.store.progress.delivered):
            with self.store.commit() as progress:
                progress.delivered = self._given
                if self._given == progress.produced and not self.job.retains:
                    run(self.store.con, f"DELETE FROM {OUTBOX}")

    def results(self, start: int, end: int) -> Results:
        plan = self.job.plan
        if start >= end:
            return Results.none(plan.names, plan.types)
        return Results(numbered(self.store, OUTBOX, start, end), plan.names, plan.types)

    def given(self) -> Results:
        return self.results(self.first, self._given)

    def open_groups(self) -> Results:
        return Results(self.driver.state.open_groups(), self.job.plan.names, self.job.plan.types)

    def _finish_sink(self) -> None:
        """A result with no rows still makes its file or table, or empties the table that it replaces."""
        progress, job = self.store.progress, self.job
        if not progress.counts.get("rows_in") and job.fitter.has_guessed(job.plan.program.columns):
            return  # the first rows may bring other columns
        if self._sink and (not progress.produced or progress.replaces_from == progress.produced):
            self._deliver(self._sink, self._delivery(progress, progress.produced), wait=True)

    def _rejects_delivery(self, progress: Progress) -> Delivery:
        receipt = progress.sinks.get(self._rejects_name, {})
        first = receipt.get("rows", 0)
        rows = read_rejects(self.store, first, min(first + _DELIVERY_ROWS, progress.rejects))
        return Delivery(progress.id, first, rows, receipt)

    def _write_rejects(self) -> None:
        progress = self.store.progress
        while self._rejects and progress.sinks.get(self._rejects_name, {}).get("rows", 0) < progress.rejects:
            delivery = self._rejects_delivery(progress)
            self.driver.shown = True
            with reported_as("SINK_ERROR", _SINK_HINT):
                receipt = self._rejects.deliver(delivery)
            with self.store.commit():
                progress.sinks[self._rejects_name] = receipt | {"rows": delivery.end}

    def warnings(self, *, at_end: bool = False) -> list[str]:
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
        if at_end and self._sink and not self.store.path and (lost := progress.produced - progress.delivered):
            said.append(f"{lost:,} result(s) did not reach the sink, and with no checkpoint they are not kept.")
        return said

    def close(self) -> None:
        try:
            if self._sink:
                self._sink.close()
        finally:
            self.driver.close()
