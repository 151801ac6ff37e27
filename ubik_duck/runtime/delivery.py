"""The one delivery loop: from an output's outbox to its sink, and on to whoever reads the stream."""

from __future__ import annotations

import contextlib
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from ..checkpoint import rejects
from ..checkpoint.outbox import Outbox, Page, delivery_end, writer_id
from ..checkpoint.progress import REFUSED, OutputProgress, Progress, Span
from ..checkpoint.store import DATABASE
from ..connectors.mirror.sink import MirrorSink
from ..connectors.retry import SINK_RETRIES, Outage
from ..connectors.sink import SINK_HINT, Cut, Delivery, Receipt, Refused, Revision, Sink
from ..duck.engine import integers, numbers, rows_where
from ..duck.results import Results
from ..errors import reported_as
from ..job.emission import Emission
from ..job.plan import JobPlan
from ..plan.output import Amendment
from .rolling import Rolling
from .sieve import as_texts, bad_row

_WAITS = "It waits in the checkpoint, so a change to the query helps only the rows after it."


@dataclass(frozen=True)
class Reader:
    """How the caller takes results. By default each counts as delivered when the next is asked for."""

    waits_for_end: bool = False  # so that the job can still start over with wider types
    acknowledges: bool = False  # results stay in the checkpoint until it calls `acknowledge_all`
    knows_types: bool = False  # it was told them before the first row, so they cannot change


class Deliverer:
    """Delivers one output. With `wait`, a method waits out an outage of the sink, and else leaves results for later."""

    def __init__(
        self,
        current: Callable[[], JobPlan],
        outbox: Outbox,
        reader: Reader,
        stop: threading.Event,
        warn: Callable[[str], None],
    ) -> None:
        """`current` gives the job's plan, which changes with its types."""
        self._current, self._outbox, self._store = current, outbox, outbox.store
        self._reader, self._stop, self._warn = reader, stop, warn
        self._sink: Sink | None = None
        options, target = self.emission.options, self.emission.target
        wants_rolling = current().spec.is_endless or options.roll_rows or options.roll_age
        self._rolling = Rolling(options) if target and target.makes_files and wants_rolling else None
        self._delivery_rows = options.roll_rows if self._rolling else None
        self.has_shown = self._was_retyped = self._has_ended = self._holds_back = self._has_read_all = False
        self._emptied_at: int | None = None
        self._resyncs = False

    @property
    def emission(self) -> Emission:
        return self._current().emissions[self._outbox.output]

    @property
    def _sink_from(self) -> int:
        return self._current().record.outputs[self._outbox.output].sink_from

    def open(self, whole: Progress, *, wait: bool) -> None:
        """Have the sink prove what it holds. One that is away does so with its next delivery."""
        emission, store, progress = self.emission, self._store, whole.outputs[self._outbox.output]
        self._is_new, self._id = not store.exists, writer_id(whole.id, self._outbox.output)
        # A relation gives all its results each time: those that it retains, or else its groups as they stand.
        self._first = self._given = (
            0 if emission.retains else progress.produced if emission.is_relation else progress.delivered
        )
        if target := emission.target:
            is_inside = bool(target.path) and store.path == os.path.realpath(target.path)
            self._sink = sink = target.open(emission.options, (lambda: (store.con, DATABASE)) if is_inside else None)
            self._outage = Outage(SINK_RETRIES, self._warn, math.inf if emission.options.follow else sink.patience)
            if self._outbox.output in self._current().resynced:
                assert isinstance(sink, MirrorSink)
                sink.is_to_be_emptied = self._resyncs = True
                return
            first = progress.delivered
            delivery = self._cut(progress) or self._delivery(progress, first, self._page(progress, first))
            with reported_as("SINK_ERROR", SINK_HINT), contextlib.suppress(Refused):  # as its delivery will be
                self._outage.attempt(lambda: sink.verify(delivery), self._stop, wait=wait)

    def start(self, *, wait: bool) -> Iterator[Results]:
        """Hand over what an earlier run left, in the same deliveries as then."""
        progress = self._outbox.progress
        if progress.delivery_rows != self._delivery_rows and progress.delivered == progress.produced:
            with self._store.commit():
                progress.delivery_rows = self._delivery_rows
        return self._hand_over(wait=wait)

    def after_commit(self, *, has_read_all: bool, wait: bool) -> Iterator[Results]:
        self._has_read_all = has_read_all
        if not self._reader.waits_for_end:
            yield from self._hand_over(wait=wait, may_hold_back=self._may_hold_back)

    @property
    def _may_hold_back(self) -> bool:
        """Results that do not fill a delivery. A table gets those too with one that is full, to show a whole commit."""
        if not self._rolling or self._rolling.is_due:
            return False
        return not (self.emission.into_table and self._fills_delivery)

    @property
    def _fills_delivery(self) -> bool:
        return delivery_end(self._outbox.progress, self._given) <= self._outbox.progress.produced

    def write_held_back(self) -> None:
        """Deliver what waits for a file to fill, when a run is closed or fails before it can `finish`."""
        if self._holds_back:
            for _ in self._hand_over(wait=False):
                pass

    def finish(self, *, wait: bool) -> Iterator[Results]:
        self._has_read_all = not self._stop.is_set()
        yield from self._hand_over(wait=wait)
        self._has_ended, job = True, self._current()
        may_gain_columns = any(
            not stream.has_rows and job.fitter.samplers[key].has_guessed(job.plan.programs[key].columns)
            for key, stream in self._store.progress.streams.items()
        )
        # A result with no rows still makes its file or table.
        if wait and self._outbox.progress.produced == self._sink_from and not (may_gain_columns or self._stop.is_set()):
            self._deliver_nothing(wait=True)

    def _hand_over(self, *, wait: bool, may_hold_back: bool = False) -> Iterator[Results]:
        self._holds_back = False
        while self._given < (progress := self._outbox.progress).produced:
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
            if self._rolling and not self._outbox.progress.stats["undelivered"]:
                self._rolling.note_all_written()
            yield self._as_read(page)
            self._given += len(page.results.table)
            if not self._reader.acknowledges and self._given > self._outbox.progress.delivered:
                self._acknowledge(self._given)
        if not self._make_cut(wait=wait):
            return
        is_replaced_by_nothing = progress.produced and progress.replaces_from == progress.produced
        is_resynced_to_nothing = self._resyncs and self._has_read_all and progress.produced == self._sink_from
        awaits_nothing = (is_replaced_by_nothing or is_resynced_to_nothing) and self._emptied_at != progress.produced
        # A table still has to show what it has staged if the rest was refused, and a file that was cut needs its header.
        if ("offers_again" in progress.receipt or awaits_nothing) and self._deliver_nothing(wait=wait):
            self._emptied_at = progress.produced

    def _cut(self, progress: OutputProgress) -> Delivery | None:
        """Return the cut that the sink is to make before it takes more, if there is one."""
        if not progress.cuts or progress.cuts[0].end != progress.delivered:
            return None
        start, end = progress.cuts[0]
        cut = Cut(start, progress.final_receipt if start > self._sink_from else {})
        return Delivery(self._id, end, self.emission.heading, progress.receipt, cut=cut).counted_from(self._sink_from)

    def _make_cut(self, *, wait: bool) -> bool:
        """Cut void results off the sink, and return whether none is left at its end."""
        while self._sink and (delivery := self._cut(self._outbox.progress)):
            if not self._deliver(self._sink, delivery, wait=wait):
                return False
        return True

    def _withdraw(self, page: Page, refused: Refused) -> bool:
        """Take out the results that the sink has refused, and return whether the rest can be offered again.

        One that a later result replaces is just dropped. Any other is a reject or a BAD_ROW, unless later rows may mend it.
        """
        job, emission, outbox, places = self._current(), self.emission, self._outbox, sorted(refused.causes)
        assert self._sink and emission.target
        is_mirror = not emission.target.only_appends(emission.output.key_columns)
        keys = emission.sink_key if is_mirror and self._revision is Revision.BY_KEY else None
        numbers, texts = [self._given + place for place in places], None
        withdrawn = outbox.overtaken(numbers, keys) if is_mirror else _among(numbers, outbox.progress.cuts)
        if not withdrawn:
            rows = page.results.with_op(page.deletes) if self._has_deletes else page.results
            texts = as_texts(replace(rows, table=rows.table.take(integers(places))))
            is_revised = is_mirror and (emission.changes or emission.output.mode.amendment is Amendment.RETRACT)
            may_be_mended = is_revised or _among(numbers, outbox.progress.provisional)
            if not job.skips and may_be_mended and not self._has_read_all:
                return False
            if not job.skips:
                fix = f"{_WAITS} {refused.hint}".strip() if self._store.path else refused.hint
                raise bad_row(f"{self._sink.name} cannot take", texts[0].as_py(), refused.causes[places[0]], fix)
            withdrawn = numbers
        if keys is not None:  # the old row stays, with all that refers to it
            withdrawn = sorted({*withdrawn, *outbox.paired_deletes(withdrawn, keys)})
        with self._store.commit():
            outbox.withdraw(withdrawn)
            if texts:
                rejects.append_results(self._store, REFUSED, f"sink {outbox.progress.name}".rstrip(), texts)
                rejects.trim(self._store, job.options)
            outbox.progress.receipt.pop("put_off_end", None)  # the sink has none of the delivery, so that may grow
            outbox.progress.receipt |= {"has_refused": True, "offers_again": True}
        return True

    def _deliver_nothing(self, *, wait: bool) -> bool:
        progress = self._outbox.progress
        delivery = self._delivery(progress, progress.produced, self._page(progress, progress.produced))
        return not self._sink or self._deliver(self._sink, delivery, wait=wait)

    def _page(self, progress: OutputProgress, first: int) -> Page:
        end, output = min(delivery_end(progress, first), progress.produced), self.emission.output
        return self._outbox.read(first, end, output.names, output.types)

    @property
    def _has_deletes(self) -> bool:
        """Whether the results that wait may have deletes. While they have none, a table is only appended to."""
        output = self.emission.output
        has_given_open = self._store.exists if self.emission.options.early else not self._is_new
        may_amend = output.mode.amendment is Amendment.RETRACT and has_given_open
        return output.retracts or (may_amend and self._outbox.has_deletes())

    @property
    def _revision(self) -> Revision:
        return self.emission.revision(has_deletes=self._has_deletes)

    def _delivery(self, progress: OutputProgress, first: int, page: Page) -> Delivery:
        """Return a page as the sink takes it. A table and a topic with keys apply deletes, and others get what a reader does."""
        emission, keys, receipt = self.emission, self.emission.sink_key, progress.receipt
        if self._is_new and not receipt:
            receipt = {"new": True}  # which spares a sink the search for earlier deliveries
        has_refused, revision = "has_refused" in receipt, self._revision
        if not emission.target or emission.target.only_appends(keys):
            appended = Delivery(
                self._id, first, self._as_read(page), receipt, revision=revision, has_refused=has_refused
            )
            is_provisional = bool(_among([first], progress.provisional))
            return replace(appended, is_provisional=is_provisional).counted_from(self._sink_from)
        end = first + len(page.results.table)
        has_tombstones = not emission.into_table and first < end and self._has_deletes
        is_by_key = revision is Revision.BY_KEY
        return Delivery(
            self._id,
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
            superseded=self._outbox.superseded(first, end, keys or ()) if has_tombstones else frozenset(),
        ).counted_from(self._sink_from)

    def _deliver(self, sink: Sink, delivery: Delivery, *, wait: bool) -> bool:
        """Offer the sink a delivery, and return whether it has that now."""
        types, end = list(delivery.results.types), delivery.end + self._sink_from

        def deliver() -> None:
            with reported_as("SINK_ERROR", SINK_HINT):
                receipt = sink.deliver(delivery)
            if delivery.cut:
                return self._acknowledge_cut(receipt)
            self._was_retyped |= bool(delivery.first) and delivery.receipt.get("types", types) != types
            self._acknowledge(end, receipt | {"types": types} | ({"has_refused": True} if delivery.has_refused else {}))

        if self._outage.attempt(deliver, self._stop, wait=wait):
            return True
        if "put_off_end" not in delivery.receipt and delivery.end > delivery.first:
            with self._store.commit():  # it may be in the sink already, so it must not grow
                self._outbox.progress.receipt["put_off_end"] = end
        return False

    def _acknowledge_cut(self, receipt: Receipt) -> None:
        with self._store.commit():
            del self._outbox.progress.cuts[0]
            self._outbox.progress.receipt = self._outbox.progress.receipt | receipt | {"offers_again": True}

    def _acknowledge(self, end: int, receipt: Receipt | None = None) -> None:
        with self._store.commit():
            progress = self._outbox.progress
            if receipt is not None and any(span.start == progress.delivered for span in progress.provisional):
                progress.final_receipt = progress.receipt
            progress.delivered, progress.delivery_rows = end, self._delivery_rows
            if receipt is not None:
                progress.receipt = receipt
            is_awaited = receipt is not None and self._reader.acknowledges
            if end == progress.produced and not self.emission.retains and not is_awaited:
                self._outbox.clear()

    def all_given(self) -> Results:
        """Return all that the run has given to a reader that `acknowledges`."""
        output = self.emission.output
        return self._as_read(self._outbox.read(self._first, self._given, output.names, output.types))

    def _as_read(self, page: Page) -> Results:
        emission, results = self.emission, page.results
        if emission.has_op:
            return results.with_op(page.deletes)
        if not (emission.output.retracts or emission.output.mode.amendment is Amendment.RETRACT):
            return results
        if emission.is_relation:  # it ends with the whole result
            return emission.heading
        return replace(results, table=rows_where(results.table, numbers(page.deletes) == 0))

    def acknowledge_all(self) -> None:
        if self._reader.acknowledges and self._given > self._first:
            self._acknowledge(self._given)

    def warnings(self) -> list[str]:
        said, target = [], self.emission.target
        if self._was_retyped and target and target.kind == "parquet" and not self.emission.rewrites_all:
            said.append("A result's type has changed, and earlier files keep the old: read them with union_by_name.")
        is_over = self._has_ended or self._stop.is_set()
        if is_over and self._sink and not self._store.path and (lost := self._outbox.progress.stats["undelivered"]):
            said.append(f"{lost:,} result(s) did not reach the sink, and with no checkpoint they are not kept.")
        return said

    def close(self) -> None:
        if self._sink:
            self._sink.close()


def _among(numbers: Iterable[int], spans: Sequence[Span]) -> list[int]:
    return [number for number in numbers if any(start <= number < end for start, end in spans)]
