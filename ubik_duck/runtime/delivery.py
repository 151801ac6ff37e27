"""The one delivery loop: from the checkpoint's outbox to the sink, and on to whoever reads the stream."""

from __future__ import annotations

import contextlib
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from ..checkpoint import outbox
from ..checkpoint.progress import REFUSED, Progress, Span
from ..checkpoint.store import DATABASE, Store
from ..connectors.files.text_sink import TextFile
from ..connectors.retry import SINK_RETRIES, Outage
from ..connectors.sink import Cut, Delivery, Receipt, Refused, Revision, Sink
from ..duck.engine import integers, numbers, rows_where
from ..duck.results import Results
from ..errors import reported_as
from ..job.opening import has_shown
from ..job.plan import JobPlan
from ..plan.output import Amendment
from .rolling import Rolling
from .sieve import as_texts, bad_row

_SINK_HINT = "Fix the sink and run again. With a checkpoint, no result is lost."
_WAITS = "It waits in the checkpoint, so a change to the query helps only the rows after it."


@dataclass(frozen=True)
class Reader:
    """How the caller takes results. By default each counts as delivered when the next is asked for."""

    waits_for_end: bool = False  # so that the job can still start over with wider types
    acknowledges: bool = False  # results stay in the checkpoint until it calls `acknowledge_all`
    knows_types: bool = False  # it was told them before the first row, so they cannot change


class Deliverer:
    def __init__(
        self,
        current: Callable[[], JobPlan],
        store: Store,
        reader: Reader,
        stop: threading.Event,
        warn: Callable[[str], None],
    ) -> None:
        """`current` gives the job's plan, which changes with its types."""
        self._current, job = current, current()
        self._store, self._reader, self._stop, self._warn = store, reader, stop, warn
        self._sink: Sink | None = None
        self._rejects = TextFile(job.options.rejects, "ndjson") if job.options.rejects else None
        self._rejects_name = outbox.rejects_sink(job.options.rejects)
        self._is_endless = job.options.follow or not all(source.finite for source in job.sources)
        wants_rolling = self._is_endless or job.options.roll_rows or job.options.roll_age
        self._rolling = Rolling(job.options) if job.target and job.target.makes_files and wants_rolling else None
        self._delivery_rows = job.options.roll_rows if self._rolling else None
        self._was_retyped = self._has_ended = self._holds_back = self._has_read_all = False
        self._emptied_at: int | None = None

    @property
    def _job(self) -> JobPlan:
        return self._current()

    def open(self, progress: Progress) -> None:
        """Have each sink prove what it holds."""
        job, store = self._job, self._store
        self._is_new = not store.exists
        self.has_shown = has_shown(progress, job.options)
        # A relation gives all its results each time: those that it retains, or else its groups as they stand.
        self._first = self._given = (
            0 if job.emission.retains else progress.produced if job.spec.is_relation else progress.delivered
        )
        if job.target:
            is_inside = bool(job.target.path) and store.path == os.path.realpath(job.target.path)
            self._sink = sink = job.target.open(job.options, (lambda: (store.con, DATABASE)) if is_inside else None)
            self._outage = Outage(SINK_RETRIES, self._warn, math.inf if job.options.follow else sink.patience)
            first = progress.delivered
            delivery = self._cut(progress) or self._delivery(progress, first, self._page(progress, first))
            with reported_as("SINK_ERROR", _SINK_HINT), contextlib.suppress(Refused):  # as its delivery will be
                self._outage.attempt(lambda: sink.verify(delivery), self._stop, wait=True)
        if self._rejects:
            with reported_as("SINK_ERROR", _SINK_HINT):
                self._rejects.verify(self._rejects_delivery(progress))

    def start(self) -> Iterator[Results]:
        """Hand over what an earlier run left, in the same deliveries as then."""
        progress = self._store.progress
        if progress.delivery_rows != self._delivery_rows and progress.delivered == progress.produced:
            with self._store.commit():
                progress.delivery_rows = self._delivery_rows
        return self._hand_over(wait=not self._is_endless)

    def after_commit(self, *, has_read_all: bool = False) -> Iterator[Results]:
        self._has_read_all = has_read_all
        # A reject that has been written rules out starting over with wider types.
        if self.has_shown or self._job.options.follow or not all(source.replayable for source in self._job.sources):
            self._write_rejects()
        if not self._reader.waits_for_end:
            yield from self._hand_over(wait=not self._is_endless, may_hold_back=self._may_hold_back)

    @property
    def _may_hold_back(self) -> bool:
        """Results that do not fill a delivery. A table gets those too with one that is full, to show a whole commit."""
        if not self._rolling or self._rolling.is_due:
            return False
        return not (self._job.emission.into_table and self._fills_delivery)

    @property
    def _fills_delivery(self) -> bool:
        return outbox.delivery_end(self._store.progress, self._given) <= self._store.progress.produced

    def write_held_back(self) -> None:
        """Deliver what waits for a file to fill, when a run is closed or fails before it can `finish`."""
        if self._holds_back:
            for _ in self._hand_over(wait=False):
                pass

    def finish(self) -> Iterator[Results]:
        self._has_read_all = not self._stop.is_set()
        self._write_rejects()
        yield from self._hand_over(wait=True)
        self._has_ended, job, progress = True, self._job, self._store.progress
        may_gain_columns = any(
            not stream.has_rows and job.fitter.samplers[key].has_guessed(job.plan.programs[key].columns)
            for key, stream in progress.streams.items()
        )
        # A result with no rows still makes its file or table.
        if progress.produced == job.record.sink_from and not may_gain_columns and not self._stop.is_set():
            self._deliver_nothing(wait=True)

    def _hand_over(self, *, wait: bool, may_hold_back: bool = False) -> Iterator[Results]:
        self._holds_back = False
        while self._given < (progress := self._store.progress).produced:
            if may_hold_back and not self._fills_delivery:
                self._holds_back = True
                return
            if not self._make_cut(wait=wait):
                return
            page = self._page(progress, self._given)
            self.has_shown = True
            try:
                if self._sink and not self._deliver(self._sink, self._delivery(progress, self._given, page), wait=wait):
                    return
            except Refused as refused:
                if self._withdraw(page, refused):
                    continue
                return
            if self._rolling and self._store.progress.delivered == self._store.progress.produced:
                self._rolling.note_all_written()
            yield self._as_read(page)
            self._given += len(page.results.table)
            if not self._reader.acknowledges and self._given > self._store.progress.delivered:
                self._acknowledge(self._given)
        if not self._make_cut(wait=wait):
            return
        is_replaced_by_nothing = progress.produced and progress.replaces_from == progress.produced
        # A table still has to show what it has staged if the rest was refused, and a file that was cut needs its header.
        is_owed = "offers_again" in progress.sinks.get("to", {})
        is_due = is_owed or (is_replaced_by_nothing and self._emptied_at != progress.produced)
        if is_due and self._deliver_nothing(wait=wait):
            self._emptied_at = progress.produced

    def _cut(self, progress: Progress) -> Delivery | None:
        """Return the cut that the sink is to make before it takes more, if there is one."""
        if not progress.cuts or progress.cuts[0].end != progress.delivered:
            return None
        (start, end), sink_from = progress.cuts[0], self._job.record.sink_from
        cut = Cut(start, progress.final_receipt if start > sink_from else {})
        nothing = self._job.emission.heading
        return Delivery(progress.id, end, nothing, progress.sinks.get("to", {}), cut=cut).counted_from(sink_from)

    def _make_cut(self, *, wait: bool) -> bool:
        """Cut void results off the sink, and return whether none is left at its end."""
        while self._sink and (delivery := self._cut(self._store.progress)):
            if not self._deliver(self._sink, delivery, wait=wait):
                return False
        return True

    def _withdraw(self, page: outbox.Page, refused: Refused) -> bool:
        """Take out the results that the sink has refused, and return whether the rest can be offered again.

        One that a later result replaces is just dropped. Any other is a reject or a BAD_ROW, unless later rows may mend it.
        """
        job, store, places = self._job, self._store, sorted(refused.causes)
        assert self._sink and job.target
        is_mirror = not job.target.only_appends(job.result.key_columns)
        keys = job.emission.sink_key if is_mirror and self._revision is Revision.BY_KEY else None
        numbers, texts = [self._given + place for place in places], None
        withdrawn = outbox.overtaken(store, numbers, keys) if is_mirror else _among(numbers, store.progress.cuts)
        if not withdrawn:
            rows = page.results.with_op(page.deletes) if self._has_deletes else page.results
            texts = as_texts(replace(rows, table=rows.table.take(integers(places))))
            is_revised = is_mirror and (job.emission.changes or job.result.mode.amendment is Amendment.RETRACT)
            may_be_mended = is_revised or _among(numbers, store.progress.provisional)
            if not job.skips and may_be_mended and not self._has_read_all:
                return False
            if not job.skips:
                fix = f"{_WAITS} {refused.hint}".strip() if store.path else refused.hint
                raise bad_row(f"{self._sink.name} cannot take", texts[0].as_py(), refused.causes[places[0]], fix)
            withdrawn = numbers
        if keys is not None:  # the old row stays, with all that refers to it
            withdrawn = sorted({*withdrawn, *outbox.paired_deletes(store, withdrawn, keys)})
        with store.commit() as progress:
            outbox.withdraw(store, withdrawn)
            if texts:
                outbox.reject_results(store, REFUSED, "sink", texts)
                outbox.trim_rejects(store, job.options)
            receipt = progress.sinks.setdefault("to", {})
            receipt.pop("put_off_end", None)  # the sink has none of the delivery, so that may grow
            receipt |= {"has_refused": True, "offers_again": True}
        self._write_rejects()
        return True

    def _deliver_nothing(self, *, wait: bool) -> bool:
        progress = self._store.progress
        delivery = self._delivery(progress, progress.produced, self._page(progress, progress.produced))
        return not self._sink or self._deliver(self._sink, delivery, wait=wait)

    def _page(self, progress: Progress, first: int) -> outbox.Page:
        end = min(outbox.delivery_end(progress, first), progress.produced)
        return outbox.read(self._store, first, end, self._job.result.names, self._job.result.types)

    @property
    def _has_deletes(self) -> bool:
        """Whether the results that wait may have deletes. While they have none, a table is only appended to."""
        result = self._job.result
        has_given_open = self._store.exists if self._job.options.early else not self._is_new
        may_amend = result.mode.amendment is Amendment.RETRACT and has_given_open
        return result.retracts or (may_amend and outbox.has_deletes(self._store))

    @property
    def _revision(self) -> Revision:
        return self._job.emission.revision(has_deletes=self._has_deletes)

    def _delivery(self, progress: Progress, first: int, page: outbox.Page) -> Delivery:
        """Return a page as the sink takes it. A table and a topic with keys apply deletes, and others get what a reader does."""
        job, keys, receipt = self._job, self._job.emission.sink_key, progress.sinks.get("to", {})
        if self._is_new and not receipt:
            receipt = {"new": True}  # which spares a sink the search for earlier deliveries
        has_refused, revision = "has_refused" in receipt, self._revision
        if not job.target or job.target.only_appends(keys):
            appended = Delivery(
                progress.id, first, self._as_read(page), receipt, revision=revision, has_refused=has_refused
            )
            is_provisional = bool(_among([first], progress.provisional))
            return replace(appended, is_provisional=is_provisional).counted_from(job.record.sink_from)
        end = first + len(page.results.table)
        has_tombstones = not job.emission.into_table and first < end and self._has_deletes
        is_by_key = revision is Revision.BY_KEY
        return Delivery(
            progress.id,
            first,
            page.with_bare_deletes(keys or ()) if has_refused and is_by_key else page.results,
            receipt,
            keys,
            revision=revision,
            replaces_from=progress.replaces_from,
            ends_commit=end == progress.produced,
            steps=page.steps,
            deletes=page.deletes,
            has_refused=has_refused,
            superseded=outbox.superseded(self._store, first, end, keys or ()) if has_tombstones else frozenset(),
        ).counted_from(job.record.sink_from)

    def _deliver(self, sink: Sink, delivery: Delivery, *, wait: bool) -> bool:
        """Offer the sink a delivery, and return whether it has that now."""
        types, end = list(delivery.results.types), delivery.end + self._job.record.sink_from

        def deliver() -> None:
            with reported_as("SINK_ERROR", _SINK_HINT):
                receipt = sink.deliver(delivery)
            if delivery.cut:
                return self._acknowledge_cut(receipt)
            self._was_retyped |= bool(delivery.first) and delivery.receipt.get("types", types) != types
            self._acknowledge(end, receipt | {"types": types} | ({"has_refused": True} if delivery.has_refused else {}))

        if self._outage.attempt(deliver, self._stop, wait=wait):
            return True
        if "put_off_end" not in delivery.receipt and delivery.end > delivery.first:
            with self._store.commit() as progress:  # it may be in the sink already, so it must not grow
                progress.sinks.setdefault("to", {})["put_off_end"] = end
        return False

    def _acknowledge_cut(self, receipt: Receipt) -> None:
        with self._store.commit() as progress:
            del progress.cuts[0]
            progress.sinks["to"] = progress.sinks.get("to", {}) | receipt | {"offers_again": True}

    def _acknowledge(self, end: int, receipt: Receipt | None = None) -> None:
        with self._store.commit() as progress:
            if receipt is not None and any(span.start == progress.delivered for span in progress.provisional):
                progress.final_receipt = progress.sinks.get("to", {})
            progress.delivered, progress.delivery_rows = end, self._delivery_rows
            if receipt is not None:
                progress.sinks["to"] = receipt
            is_awaited = receipt is not None and self._reader.acknowledges
            if end == progress.produced and not self._job.emission.retains and not is_awaited:
                outbox.clear(self._store)

    def all_given(self) -> Results:
        """Return all that the run has given to a reader that `acknowledges`."""
        page = outbox.read(self._store, self._first, self._given, self._job.result.names, self._job.result.types)
        return self._as_read(page)

    def _as_read(self, page: outbox.Page) -> Results:
        job, results = self._job, page.results
        if job.emission.has_op:
            return results.with_op(page.deletes)
        if not (job.result.retracts or job.result.mode.amendment is Amendment.RETRACT):
            return results
        if job.spec.is_relation:  # it ends with the whole result
            return job.emission.heading
        return replace(results, table=rows_where(results.table, numbers(page.deletes) == 0))

    def acknowledge_all(self) -> None:
        if self._reader.acknowledges and self._given > self._first:
            self._acknowledge(self._given)

    def _rejects_delivery(self, progress: Progress) -> Delivery:
        receipt = progress.sinks.get(self._rejects_name, {})
        first = outbox.first_kept_reject(self._store, progress, receipt.get("rows", 0))
        rows = outbox.read_rejects(self._store, progress, first, min(first + outbox.DELIVERY_ROWS, progress.rejects))
        return Delivery(progress.id, first, rows, receipt)

    def _write_rejects(self) -> None:
        progress = self._store.progress
        while self._rejects and progress.sinks.get(self._rejects_name, {}).get("rows", 0) < progress.rejects:
            delivery = self._rejects_delivery(progress)
            self.has_shown = True
            with reported_as("SINK_ERROR", _SINK_HINT):
                receipt = self._rejects.deliver(delivery)
            with self._store.commit():
                progress.sinks[self._rejects_name] = receipt | {"rows": delivery.end}
                outbox.trim_rejects(self._store, self._job.options)

    def warnings(self) -> list[str]:
        said, progress, target = [], self._store.progress, self._job.target
        if self._was_retyped and target and target.kind == "parquet" and not self._job.emission.rewrites_all:
            said.append("A result's type has changed, and earlier files keep the old: read them with union_by_name.")
        is_over = self._has_ended or self._stop.is_set()
        if is_over and self._sink and not self._store.path and (lost := progress.produced - progress.delivered):
            said.append(f"{lost:,} result(s) did not reach the sink, and with no checkpoint they are not kept.")
        return said

    def close(self) -> None:
        if self._sink:
            self._sink.close()


def _among(numbers: Iterable[int], spans: Sequence[Span]) -> list[int]:
    return [number for number in numbers if any(start <= number < end for start, end in spans)]
