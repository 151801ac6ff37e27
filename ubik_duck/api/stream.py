"""`Stream`: a planned job, and the ways to take its results."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
import threading
import warnings
from collections.abc import AsyncIterator, Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar, Unpack

import duckdb
import pyarrow as pa

from ..checkpoint.progress import Stats
from ..connectors.secrets import Secrets
from ..duck.engine import Connection, scratch
from ..duck.quoting import unique
from ..duck.results import Results
from ..errors import UbikError, missing_extra, translate, without_our_frames
from ..job.opening import open_job
from ..job.plan import JobPlan
from ..options import DECLARED, parse_options
from ..runtime import cautions
from ..runtime.delivery import Reader
from ..runtime.run import Run
from ..runtime.snapshot import current_results, own_part
from ..runtime.views import Views
from ..stream_driver import drive
from . import explain, job_file
from .arrow_stream import without_traceback
from .background import Background
from .calling import prelude
from .calling.request import Request, in_connection, unwrapped
from .conversions import as_dicts, as_relation
from .gauges import Gauges
from .keywords import Keywords, listing_options
from .lazy_rows import IS_REAL, LazyRows
from .planning import COLLECTOR, plan_job, stored, with_settled_types
from .progress_bar import ProgressBar
from .reading import read_view

T = TypeVar("T")
_NUMBER = re.compile(r"\d[\d,.]*")


@listing_options
@without_our_frames
def stream(
    sql: str,
    source: Any = None,
    *,
    streams: Mapping[str, Any] | None = None,
    con: Connection | None = None,
    params: Sequence[Any] | Mapping[str, Any] | None = None,
    **options: Unpack[Keywords],
) -> Stream:
    """Plan a query or a script over `source` and the named `streams`. Nothing runs until the stream is read.

    With `con`, it can use that connection's tables, macros, types, variables and settings. `params` binds ? or $name.
    """
    request = Request(prelude.before_query(sql, params), source, streams, parse_options(options))
    if con is not None:
        request = in_connection(request, con := unwrapped(con))
    job = plan_job(request.sql, request.source, request.streams, request.options)
    for caution in cautions.about_plan(job):
        warnings.warn(caution, stacklevel=3)
    return Stream(job, con)


@without_our_frames
def validate(sql: str, source: Any = None, **arguments: Any) -> pa.Schema:
    """Return the result's schema, or raise the error that `stream` would. It runs nothing and writes nothing."""
    with stream(sql, source, **arguments) as planned:
        return planned.schema


@without_our_frames
def from_job(path: str | os.PathLike[str], **options: Unpack[Keywords]) -> Stream:
    """Plan the job that a TOML file describes. The `options` overrule the file's."""
    given = {name: each for name, each in options.items() if name != "tables" or each}
    parse_options(given)
    settings = job_file.read_job(os.fspath(path), given, Secrets())
    chosen: Any = {name: settings.get(name) for name in DECLARED}
    return stream(job_file.query_of(settings), settings.get("source"), streams=settings["streams"], **chosen)


class Stream:
    """Iterates `pyarrow.RecordBatch`es. It can be read once; make it with `ubik_duck.stream`."""

    def __init__(self, job: JobPlan, con: Connection | None = None) -> None:
        self._planned, self._con = job, con
        self.error: UbikError | None = None
        self._outcome = "running"
        self._background: Background | None = None
        self._stop = threading.Event()
        self._run: Run | None = None
        self._iterator: Generator[pa.RecordBatch, None, None] | None = None  # only for next(stream)
        self._gauges = Gauges(job)
        self._servers = contextlib.ExitStack()
        self._started = self._has_run = self._closed = False
        self._busy = threading.RLock()  # held while the job works, so that another thread can look between steps
        self._turnstile = threading.RLock()  # locks are not fair: the job would take `_busy` straight back
        self._warn: Callable[[str], None] = lambda message: warnings.warn(message, stacklevel=2)
        self._on_open: Callable[[JobPlan, Stats], None] = lambda job, stats: None
        self._shows_progress = True

    @property
    def _job(self) -> JobPlan:
        return self._run.job if self._run else self._planned

    @property
    def schema(self) -> pa.Schema:
        return self._job.heading.arrow().schema

    @property
    def stats(self) -> Stats:
        """As of the last commit. Read it by attribute or by key."""
        return self._gauges.read()

    @property
    def status(self) -> str:
        """One of planned, running, finished, stopped and failed."""
        if self._background and self._background.is_alive:
            return "running"
        if self._closed and self._outcome == "running":
            return "stopped"
        return self._outcome if self._started else "planned"

    def explain(self) -> str:
        return explain.explain(self._job)

    def _claim(self, *, whole: bool = False) -> None:
        if self._started or self._closed:
            raise UbikError("USAGE", "This stream has already been read or closed.", "Call stream() again.")
        if whole and self._job.options.follow and self._job.plan.limit is None:
            raise UbikError(
                "USAGE", "A followed stream never ends, so it cannot be collected.", "Iterate it, or add a LIMIT."
            )
        self._started = True

    @contextlib.contextmanager
    def _fairly_locked(self) -> Iterator[None]:
        with self._turnstile:
            self._busy.acquire()
        try:
            yield
        finally:
            self._busy.release()

    def _deliveries(self, reader: Reader) -> Generator[Results | None, None, None]:
        """Drive the job, with the lock held only while it works. The caller releases the run."""
        self._run = run = Run(self._job, reader, self._stop, self._warn)
        bar, rejects = ProgressBar(self._gauges), _RejectsWarning(run)
        try:
            with self._busy:
                if self._closed or not run.lock():
                    return
                self._serve_metrics(run)
                run.open()
                self._on_open(run.job, run.store.progress.stats)
            self._has_run = True
            with contextlib.closing(drive(run)) as deliveries:
                while True:
                    with self._fairly_locked():
                        if self._closed:
                            break
                        try:
                            results = next(deliveries)
                        except StopIteration:
                            self._outcome = "stopped" if self._stop.is_set() else "finished"
                            break
                        self._gauges.note(run.store)
                    if self._shows_progress:
                        bar.update()
                    if self._job.options.follow:
                        rejects.warn_of_new_causes()
                    yield results
        except Exception as error:
            self.error = translate(error, "RUNTIME_ERROR")
            self._outcome = "failed"
            if run.is_open:
                run.store.leave_error(self.error)
            raise
        finally:
            self._outcome = "stopped" if self._outcome == "running" else self._outcome
            bar.finish()
            if run.is_open:
                rejects.warn_of_any_change()
                for source in self._job.sources:
                    for note in source.notes():
                        self._warn(note)

    def _serve_metrics(self, run: Run) -> None:
        if address := self._job.options.metrics:
            from .metrics import serving

            self._servers.enter_context(serving(address, self._gauges.read, run.outages))

    def _release(self, *, keep: bool) -> None:
        """Let go of ports, files and locks. State that is only in memory can be kept for `snapshot`."""
        with self._busy:
            try:
                if self._run and self._run.is_open:
                    self._run.delivery.write_held_back()
                    self._gauges.note(self._run.store, is_last=True)
            finally:
                self._servers.close()
                self._planned = self._job
                self._job.spec.close()
                if self._run and keep and not self._job.options.checkpoint:
                    self._run.state.close()
                elif self._run:
                    self._run.close()
                    self._run = None

    def _live(self, reader: Reader | None = None) -> Generator[Results | None, None, None]:
        """Results, each counted as delivered when the next is asked for, and None while the source is quiet."""
        try:
            yield from self._deliveries(reader or Reader())
        finally:
            self._release(keep=True)

    def __iter__(self) -> Generator[pa.RecordBatch, None, None]:
        if self._iterator:
            return self._iterator
        self._claim()
        return self._batches()

    def __next__(self) -> pa.RecordBatch:
        self._iterator = self.__iter__()
        return next(self._iterator)

    async def __aiter__(self) -> AsyncIterator[pa.RecordBatch]:
        import asyncio

        batches, loop = iter(self), asyncio.get_running_loop()
        with ThreadPoolExecutor(1, "ubik-async") as thread:
            try:
                while (batch := await loop.run_in_executor(thread, next, batches, None)) is not None:
                    yield batch
            finally:
                if self.status == "running":
                    self.close()
                thread.submit(batches.close)

    @without_our_frames
    def start(self) -> Self:
        """Run the job on a thread. Any job that this process has started on the same checkpoint is stopped first."""
        self._claim()
        own = self._job.own
        keeps_results = bool(own and not own.target and not own.changes)  # all of a changing result is in the state
        self._shows_progress = False
        self._background = Background(
            self._job, self._live(Reader(acknowledges=keeps_results)), self.close, lambda: self._has_run
        )
        self._background.start()
        if self.error and not self._has_run:
            raise self.error
        return self

    @without_our_frames
    def wait(self, timeout: float | None = None) -> bool:
        """Wait until a started job has ended or, if it follows, has caught up. Return whether it has, or raise its error."""
        if not self._background:
            raise UbikError("USAGE", "This stream is not running in the background.", "Call start() first.")
        is_there = self._background.wait(self._run, timeout)
        if self.error:
            raise self.error
        return is_there

    def _batches(self) -> Generator[pa.RecordBatch, None, None]:
        with contextlib.closing(self._live()) as deliveries:
            for results in filter(None, deliveries):
                yield from results.arrow().combine_chunks().to_batches()

    @without_our_frames
    def run(self) -> Stats:
        """Drive the job into its sink, to the end of the source or until `close`."""
        is_unread = self._job.own and not self._job.own.target
        if is_unread and self._job.options.flush is not False and self._job.options.checkpoint:
            raise UbikError("USAGE", "run() has no sink, so the results would be lost.", "Give to=, or use arrow().")
        self._claim()
        try:
            for _ in self._deliveries(COLLECTOR if is_unread else Reader()):
                pass
        finally:
            self._release(keep=True)
        return self.stats

    def _collect(self, convert: Callable[[Results], T]) -> T:
        """Return all results at once. They count as delivered only once all are converted."""
        self._claim(whole=True)
        try:
            for _ in self._deliveries(COLLECTOR):
                pass
            with self._busy:
                if not self._run:
                    raise UbikError("USAGE", "The stream was closed while it was being read.", "Nothing was delivered.")
                converted = convert(self._run.delivery.all_given())
                self._run.delivery.acknowledge_all()
                return converted
        finally:
            self._release(keep=True)

    @without_our_frames
    def arrow(self) -> pa.Table:
        return self._collect(Results.arrow)

    @without_our_frames
    def rows(self) -> list[dict[str, Any]]:
        return self._collect(as_dicts)

    @without_our_frames
    def df(self) -> Any:
        _require("pandas")
        return self._collect(lambda results: as_relation(results, scratch()).df())

    @without_our_frames
    def pl(self) -> Any:
        polars = _require("polars")
        return self._collect(lambda results: polars.from_arrow(results.arrow().rename_columns(unique(results.names))))

    @without_our_frames
    def relation(self, con: Connection | None = None) -> duckdb.DuckDBPyRelation:
        """Return all results as a relation on `con`, or on DuckDB's default connection.

        Of a started job, it gives the whole current result each time that it is run.
        """
        home = con or self._con or duckdb.default_connection()
        if not self._background:
            return self._collect(lambda results: as_relation(results, home))
        rows = LazyRows.of(self._whole_result(), self._whole_result)
        return home.from_arrow(rows).filter(IS_REAL).project(rows.select_list)

    def _current_results(self) -> Results:
        assert self._run
        with self._fairly_locked():
            return self._run.current_results()

    def _whole_result(self) -> Results:
        with self._fairly_locked():
            if (run := self._run) and run.is_open:
                if self._outcome == "finished" and (own := run.job.own) and not (own.target or own.changes):
                    return run.delivery.all_given()
                return Views(run.state).read(run.store, "view")
        if not self._job.options.checkpoint:
            raise self.error or UbikError(
                "USAGE", "The job is closed, and its result is gone.", "Give it a checkpoint."
            )
        return read_view(self._job.options.checkpoint, "view")

    def _settle_types(self) -> None:
        if not self._started:
            self._planned = with_settled_types(self._planned)

    def __arrow_c_schema__(self) -> object:
        self._settle_types()
        return self.schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        self._settle_types()
        batches = (batch for results in self._pulled() if results for batch in results.arrow().to_batches())
        return pa.RecordBatchReader.from_batches(self.schema, without_traceback(batches)).__arrow_c_stream__(
            requested_schema
        )

    def _pulled(self) -> Generator[Results | None, None, None]:
        """Yield results to a reader that was told their types. They count as delivered only once all have been read."""
        self._claim()
        job = self._job
        acknowledges = bool(job.options.checkpoint) and not job.spec.is_relation and not job.options.to
        try:
            yield from self._deliveries(Reader(acknowledges=acknowledges, knows_types=True))
            if self._run and not self._stop.is_set():
                if job.own and job.own.is_relation and not job.own.has_op:
                    yield self._run.current_results()
                self._run.delivery.acknowledge_all()
        finally:
            self._release(keep=True)

    @without_our_frames
    def snapshot(self) -> pa.Table:
        """Return the open groups, or all of a changing result, as of the last commit. It consumes nothing."""
        with self._fairly_locked():
            if self._run and self._run.is_open:
                return self._run.current_results().arrow()
            with stored(self._job.options) as store:
                if not store or not (migration := (job := open_job(self._job.spec, store)).migration):
                    return own_part(self._job.plan).result.schema.empty_table()
                with store.viewing(migration.progress, migration.tables, job.plan.manifest):
                    return current_results(store, own_part(job.plan)).arrow()

    def show(self, rows: int = 20) -> None:
        """Read the stream, and keep a table of its latest results up to date in a notebook."""
        from .notebook import show_live

        self._claim()
        with contextlib.closing(self._live()) as deliveries:
            show_live(self, deliveries, rows)

    def _repr_html_(self) -> str:
        from .notebook import summary_html

        return summary_html(self)

    def __repr__(self) -> str:
        sources = " and ".join(source.name for source in self._job.sources)
        return f"<ubik_duck.Stream of {sources}: {', '.join(self._job.heading.names)}>"

    def close(self) -> None:
        """Stop the job, from any thread, without flushing. The batch in hand is not counted as delivered."""
        self._stop.set()
        with self._busy:
            self._closed = True
            with contextlib.suppress(ValueError):  # another thread is in it, and will find it closed
                if self._iterator:
                    self._iterator.close()
            self._release(keep=False)
        if self._background:
            self._background.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class _RejectsWarning:
    """The warning about the rows that a run has left out."""

    def __init__(self, run: Run) -> None:
        self._run, self._said = run, ""

    def warn_of_new_causes(self) -> None:
        """Give the run's warnings again, unless only their counts have changed."""
        text = " ".join(self._run.warnings())
        if _NUMBER.sub("", text) != _NUMBER.sub("", self._said):
            self.warn_of_any_change()

    def warn_of_any_change(self) -> None:
        if (text := " ".join(self._run.warnings())) and text != self._said:
            self._said = text
            self._run.warn(text)


def _require(extra: str) -> Any:
    try:
        return importlib.import_module(extra)
    except ImportError:
        raise missing_extra(extra, f"A {extra} DataFrame") from None
