"""What a checkpoint shows to a reader: its state, its rejects and its results. The job may be running or stopped."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable

import duckdb

from .. import disk
from ..checkpoint import migrate, outbox
from ..checkpoint.store import DATABASE, Store
from ..connectors.address import split_scheme
from ..connectors.duckdb import sink as table_sink
from ..connectors.duckdb.sink import connect_shared
from ..duck.engine import Connection, without_progress_bar
from ..duck.quoting import ident, unique
from ..duck.results import Results
from ..duck.typed_table import as_table
from ..errors import UbikError, reported_as, unsupported
from ..job.emission import Emission
from ..operators.project import Project
from ..operators.recompute import Recompute
from ..options import Options
from ..plan.output import Plan
from ..plan.planner import Planner
from ..schema.fields import types_by_stream
from .snapshot import current_results
from .state import State


class Views:
    """Reads a checkpoint as of one commit. Its query is planned again only if it or its types change."""

    def __init__(self, running: State | None = None) -> None:
        """`running` is given within the job."""
        self._running = running
        # A job shares its sink's file with its own deliveries, which would otherwise wait. Others share it with readers.
        self._ways_to_sink = (connect_shared, _read_only) if running else (_read_only, connect_shared)
        self._planned: tuple[object, Emission] | None = None

    def by_name(self) -> dict[str, Callable[[Store], Results]]:
        return {"state": self.state, "rejects": self.rejects, "results": self.results}

    def state(self, store: Store) -> Results:
        plan = self.plan(store)
        in_driver = (each for each in plan.graph.operators if each.name not in plan.graph.on_workers)
        if any(isinstance(each, Project | Recompute) and each.reads_tables for each in in_driver):
            message = "This job joins its groups with tables, which a checkpoint does not hold."
            raise unsupported(message, "Call snapshot() on the stream, with the same tables.")
        with store.viewing(store.progress, store.manifest, plan.manifest):
            return current_results(store, plan, self._running)

    def rejects(self, store: Store) -> Results:
        return outbox.read_rejects(store, store.progress, 0, store.progress.rejects)

    def results(self, store: Store) -> Results:
        scheme, rest = split_scheme(store.job.to or "")
        if scheme == "duckdb" and (target := table_sink.target(rest)):
            with reported_as("SINK_ERROR", "Check the sink's file and its permissions."):
                return self._sink_table(store, target) or self._no_results_yet(store)
        if not (store.job.relation and self._emission(store).retains):
            message = f"The job of the checkpoint {store.path} has no DuckDB sink, and retains no results."
            raise UbikError("USAGE", message, "ubik_state gives its open groups, or all of a changing result.")
        plan = self.plan(store)
        with store.viewing(store.progress, store.manifest, plan.manifest):
            return outbox.read(store, 0, store.progress.produced, plan.result.names, plan.result.types).results

    def _sink_table(self, store: Store, target: table_sink.DuckTarget) -> Results | None:
        """Return the sink's table, or None if there is none."""
        if os.path.realpath(target.path) == store.path:
            return _table(store.con, f"{DATABASE}.main.{ident(target.table)}")
        if not os.path.exists(target.path):
            return None
        with _connect(target.path, self._ways_to_sink) as con:
            return _table(con, f"main.{ident(target.table)}")

    def _no_results_yet(self, store: Store) -> Results:
        if store.progress.delivered:
            message = f"{store.job.to} no longer has the results that this job delivered to it."
            raise UbikError("SINK_ERROR", message, "Restore it.")
        plan = self.plan(store)
        return Results.none(unique(plan.result.names), plan.result.types)

    def plan(self, store: Store) -> Plan:
        return self._emission(store).planned

    def _emission(self, store: Store) -> Emission:
        migrate.describe(store)
        job, columns = store.job, types_by_stream(store.progress.schemas)
        if not (planned := self._planned) or planned[0] != (job, columns):
            emission = Emission(Planner.for_stored(job).plan(columns), Options(), job.relation, None, job.emit, False)
            planned = self._planned = (job, columns), emission
        return planned[1]


def _read_only(path: str) -> Connection:
    return duckdb.connect(f"duckdb:{path}", read_only=True)


def _connect(path: str, ways: Iterable[Callable[[str], Connection]]) -> Connection:
    """Connect in the first way that another connection to the file allows."""
    for connect in ways:
        try:
            return without_progress_bar(connect(path))
        except duckdb.Error as error:
            if not disk.is_in_use(error):
                raise
    raise UbikError("STATE_LOCKED", f"{path} is locked by another connection.", "Close that first.")


def _table(con: Connection, name: str) -> Results | None:
    try:
        rows = as_table(con.sql(f"FROM {name}"))
    except duckdb.CatalogException:
        return None
    assert rows
    return Results(rows.table, list(rows.types), list(rows.types.values()))
