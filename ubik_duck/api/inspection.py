"""Looking into a checkpoint without changing it."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

from .. import syntax
from ..checkpoint.lock import running_status
from ..checkpoint.progress import Job, Progress
from ..checkpoint.state import State, read_rejects
from ..checkpoint.store import FORMAT_VERSION, Store
from ..duck.results import Results
from ..duck.typed_table import TypedTable
from ..errors import unsupported
from ..formats.schema import types_of
from ..options import Options
from ..planner import Query
from ..planner.names import GROUPS


@contextlib.contextmanager
def stopped(path: str) -> Iterator[Store]:
    with contextlib.closing(Store(os.path.expanduser(path), Options())) as store:
        store.read()
        yield store


def describe_job(path: str) -> dict[str, Any]:
    if status := running_status(os.path.realpath(path)):
        job, progress = Job(**status["job"]), Progress.loads(json.dumps(status["progress"]))
    else:
        with stopped(path) as store:
            job, progress = store.job, store.progress
    places = progress.position.values()
    files = {place["path"]: place["offset"] for place in places if isinstance(place, dict) and "path" in place}
    return {
        "format_version": FORMAT_VERSION,
        "running": bool(status),
        "query": job.sql,
        "source": job.source,
        "to": job.to,
        "emit": job.emit,
        "schema": types_of(progress.schema),
        "position": files or progress.position,
        **progress.stats,
        "undelivered": progress.produced - progress.delivered,
        "state_rows": sum(progress.state_rows),
    }


def open_groups(path: str) -> Results:
    with stopped(path) as store:
        stand_ins = {name: TypedTable.empty(columns) for name, columns in store.job.tables.items()}
        plan = Query(store.job.sql, stand_ins).plan(types_of(store.progress.schema))
        joined = {
            node["table_name"]
            for node in syntax.walk(plan.result and syntax.parse(plan.result))
            if "table_name" in node
        }
        if joined - {GROUPS}:
            message = "This job joins its groups with tables, which a checkpoint does not hold."
            raise unsupported(message, "Call snapshot() on the stream, with the same tables.")
        return Results(State(store, plan).open_groups(), plan.names, plan.types)


def rejects(path: str) -> Results:
    with stopped(path) as store:
        return read_rejects(store, 0, store.progress.rejects)
