"""All that leaves a run: each output, and the rejects."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

from ..checkpoint import outbox, rejects
from ..checkpoint.outbox import Outbox
from ..checkpoint.progress import RESULT, Progress
from ..checkpoint.store import Store
from ..connectors.files.text_sink import TextFile
from ..connectors.sink import SINK_HINT, Delivery
from ..duck.results import Results
from ..errors import placed, reported_as, within
from ..job.opening import has_shown
from ..job.plan import JobPlan
from .delivery import Deliverer, Reader


class Deliveries:
    """Delivers every output and the rejects, and yields the job's own results.

    A script waits for a sink that is away only once the others have all their results.
    """

    def __init__(
        self,
        current: Callable[[], JobPlan],
        store: Store,
        reader: Reader,
        stop: threading.Event,
        warn: Callable[[str], None],
    ) -> None:
        """`current` gives the job's plan, which changes with its types."""
        self._current, self._store, job = current, store, current()
        self._reader, self._stop, self._warn = reader, stop, warn
        self._each: dict[str, Deliverer] = {}
        self._is_alone, self._is_endless = not job.plan.is_script, job.spec.is_endless
        self._rejects = TextFile(job.options.rejects, "ndjson") if job.options.rejects else None
        self._has_shown = False

    @property
    def has_shown(self) -> bool:
        """Whether anyone may have seen a result or a reject."""
        return self._has_shown or any(each.has_shown for each in self._each.values())

    def open(self, progress: Progress) -> None:
        """Have each sink prove what it holds."""
        self._has_shown = has_shown(progress, self._current().options)
        for name in self._current().emissions:
            reader = self._reader if name == RESULT else Reader()
            each = self._each[name] = Deliverer(
                self._current, Outbox(self._store, name), reader, self._stop, self._warn
            )
            with within(each.emission.place):
                each.open(progress, wait=self._is_alone)
        if self._rejects:
            with reported_as("SINK_ERROR", SINK_HINT):
                self._rejects.verify(next_rejects(self._store, progress, self._rejects_name))

    def start(self) -> Iterator[Results]:
        return self._in_turn(lambda each: each.start(wait=self._is_alone and not self._is_endless))

    def after_commit(self, *, has_read_all: bool = False) -> Iterator[Results]:
        job, wait = self._current(), self._is_alone and not self._is_endless
        # A reject that has been written rules out starting over with wider types.
        if self.has_shown or job.options.follow or not all(source.replayable for source in job.sources):
            self._write_rejects()
        return self._in_turn(lambda each: each.after_commit(has_read_all=has_read_all, wait=wait))

    def finish(self) -> Iterator[Results]:
        self._write_rejects()
        if not self._is_alone:
            yield from self._in_turn(lambda each: each.finish(wait=False))
        yield from self._in_turn(lambda each: each.finish(wait=True))

    def _in_turn(self, deliver: Callable[[Deliverer], Iterator[Results]]) -> Iterator[Results]:
        listed = self._store.progress.rejects
        for name, each in self._each.items():
            with within(each.emission.place):
                yield from (results for results in deliver(each) if name == RESULT)
        if self._store.progress.rejects > listed:  # which a sink has refused
            self._write_rejects()

    def write_held_back(self) -> None:
        for each in self._each.values():
            each.write_held_back()

    def all_given(self) -> Results:
        return self._each[RESULT].all_given() if RESULT in self._each else self._current().heading

    def acknowledge_all(self) -> None:
        if RESULT in self._each:
            self._each[RESULT].acknowledge_all()

    @property
    def _rejects_name(self) -> str:
        return rejects.sink_name(self._current().options.rejects)

    def _write_rejects(self) -> None:
        progress, name = self._store.progress, self._rejects_name
        while self._rejects and progress.sinks.get(name, {}).get("rows", 0) < progress.rejects:
            delivery, self._has_shown = next_rejects(self._store, progress, name), True
            with reported_as("SINK_ERROR", SINK_HINT):
                receipt = self._rejects.deliver(delivery)
            with self._store.commit():
                progress.sinks[name] = receipt | {"rows": delivery.end}
                rejects.trim(self._store, self._current().options)

    def warnings(self) -> list[str]:
        return [placed(each.emission.place, said) for each in self._each.values() for said in each.warnings()]

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for each in self._each.values():
                stack.callback(each.close)


def next_rejects(store: Store, progress: Progress, sink: str) -> Delivery:
    """Return the delivery that comes next for a file of rejects."""
    receipt = progress.sinks.get(sink, {})
    first = rejects.first_kept(store, progress, receipt.get("rows", 0))
    rows = rejects.read(store, progress, first, min(first + outbox.DELIVERY_ROWS, progress.rejects))
    return Delivery(progress.id, first, rows, receipt)
