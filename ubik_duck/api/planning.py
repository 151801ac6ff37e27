"""From a call's arguments to a planned job."""

from __future__ import annotations

import contextlib
import os
import threading
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from ..checkpoint import migrate
from ..checkpoint.store import Store
from ..duck.quoting import unique
from ..duck.typed_table import TypedTable, as_table
from ..errors import UbikError, reported_as
from ..job.inputs import given_streams
from ..job.opening import open_job
from ..job.plan import JobPlan
from ..job.refreshing import TableWatch
from ..job.spec import JobSpec
from ..options import Options
from ..runtime.delivery import Reader
from ..runtime.run import Run
from ..stream_driver import drive
from .background import holder

COLLECTOR = Reader(waits_for_end=True, acknowledges=True)  # takes all results at once
_SOURCE_HINT = "Check the source and its permissions."


def plan_job(sql: str, source: Any, streams: Any, options: Options, *, relation: bool = False) -> JobPlan:
    given = given_streams(source, streams)
    watch = None if options.table_refresh is None else TableWatch(options.tables or {}, options.table_refresh, _table)
    tables = {name: _table(name, data) for name, data in (options.tables or {}).items()}
    with reported_as("SOURCE_ERROR", _SOURCE_HINT):
        return _planned(JobSpec.open(sql, given, options, tables, relation=relation, table_watch=watch))


def _planned(spec: JobSpec) -> JobPlan:
    try:
        with stored(spec.options) as store:
            return open_job(spec, store)
    except BaseException:
        spec.close()
        raise


@contextlib.contextmanager
def stored(options: Options) -> Iterator[Store | None]:
    """Yield a job's checkpoint, open for reading, if there is one.

    One that another job has does not count if this job is to take it over, as it is planned again then.
    """
    if not (options.checkpoint and os.path.lexists(options.checkpoint)) or holder(options.checkpoint):
        yield None
        return
    with contextlib.closing(Store(options.checkpoint, options)) as store:
        try:
            migrate.read(store)
        except UbikError as error:
            if not (options.standby and error.code == "STATE_LOCKED"):
                raise
            yield None
        else:
            yield store


def stored_sql(options: Options) -> str | None:
    """Return the text of the job that a checkpoint has."""
    if running := holder(options.checkpoint):
        return running.job.record.sql
    with stored(options) as store:
        return store.job.sql if store else None


def with_settled_types(job: JobPlan) -> JobPlan:
    """Return a job for a reader that is told the result's types before the first row."""
    with reported_as("SOURCE_ERROR"):
        return job if job.migration else open_job(job.spec, settles_types=True)


def _table(name: str, data: Any) -> TypedTable:
    """Return one of a job's tables. One that is given by its path is read as a stream would be."""
    if table := as_table(pa.table(data) if isinstance(data, Mapping) else data):
        return table
    try:
        job = plan_job("SELECT * FROM t", data, None, Options())
        run = Run(job, COLLECTOR, threading.Event(), warnings.warn)
        with contextlib.closing(job.spec), contextlib.closing(run):
            run.open()
            for _ in drive(run):
                pass
            rows = run.delivery.all_given()
    except UbikError as error:
        raise UbikError(error.code, f"In tables, {name}: {error.message}", error.hint) from error
    names = unique(rows.names)
    return TypedTable(rows.table.rename_columns(names), dict(zip(names, rows.types, strict=True)))
