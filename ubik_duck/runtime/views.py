"""What a checkpoint shows to a reader: its state, rejects, results and tables. The job may be running or stopped."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import duckdb
import pyarrow as pa

from .. import disk
from ..checkpoint import migrate, rejects
from ..checkpoint.outbox import Outbox
from ..checkpoint.store import DATABASE, Store
from ..connectors.address import split_scheme
from ..connectors.duckdb import sink as table_sink
from ..connectors.duckdb.sink import connect_shared
from ..duck.engine import Connection, run, value, without_progress_bar
from ..duck.quoting import commas, fold, ident, unique
from ..duck.results import Results
from ..duck.typed_table import as_table
from ..errors import UbikError, reported_as, unsupported
from ..job.emission import Emission
from ..operators.graph import Graph
from ..operators.project import Project
from ..operators.recompute import Recompute
from ..options import Options
from ..plan.output import Plan
from ..plan.planner import Planner
from ..schema.fields import types_by_stream
from .snapshot import current_results, own_part, table_rows
from .state import State
from .whole_result import with_open_results

_SINK_HINT = "Check the sink's file and its permissions."


class Views:
    """Reads a checkpoint as of one commit. Its query is planned again only if it or its types change."""

    def __init__(self, running: State | None = None) -> None:
        """`running` is given within the job."""
        self._running = running
        # A job shares its sink's file with its own deliveries, which would otherwise wait. Others share it with readers.
        self._ways_to_sink = (connect_shared, _read_only) if running else (_read_only, connect_shared)
        self._planned: tuple[object, Plan] | None = None

    def read(self, store: Store, view: str) -> Results:
        """Return the `state`, the `rejects`, the `results` or the `view`. A table's is its name as JSON."""
        if view.startswith('"'):
            return self._table(store, json.loads(view))
        if view not in (
            ways := {"state": self._state, "rejects": _rejects, "results": self._results, "view": self._whole}
        ):
            raise UbikError("USAGE", f"The job has no view {view!r}.")
        return ways[view](store)

    def _state(self, store: Store) -> Results:
        plan = own_part(self._running.plan if self._running else self.plan(store))
        if not self._running:
            _refuse_tables(plan.graph)
        with store.viewing(store.progress, store.manifest, plan.manifest):
            return current_results(store, plan, self._running)

    def _table(self, store: Store, name: str) -> Results:
        plan = self._running.plan if self._running else self.plan(store)
        if not (table := next((each for own, each in plan.tables.items() if fold(own) == fold(name)), None)):
            hint = (
                f"Its tables are: {commas(plan.tables)}." if plan.tables else "Leave the name out for its own result."
            )
            raise UbikError("USAGE", f"The job of the checkpoint {store.path} has no table {name}.", hint)
        if (graph := plan.graph.up_to(table.operator)).waits and not self._running:
            _refuse_tables(graph)
        with store.viewing(store.progress, store.manifest, plan.manifest):
            return table_rows(store, plan, table, self._running)

    def _whole(self, store: Store) -> Results:
        """Return the final results and the open ones together."""
        emission = self._emission(store)
        if emission.changes and not emission.retains:
            return self._state(store)
        if emission.retains:
            return _combined(self._results(store), self._state(store))
        if not (store.job.result.to or Outbox(store).progress.delivered):  # all of it waits for a reader
            return with_open_results(store, emission.output, self._state(store), None)
        if not (target := _duckdb_sink(store)):
            message = "The job has no DuckDB sink, and keeps no final result that it has delivered."
            raise UbikError("USAGE", message, "Make it a CREATE TABLE of a script. ubik_state gives the open windows.")
        with reported_as("SINK_ERROR", _SINK_HINT), self._sink_file(store, target) as place:
            return with_open_results(store, emission.output, self._state(store), place and (*place, target.table))

    def _results(self, store: Store) -> Results:
        if target := _duckdb_sink(store):
            with reported_as("SINK_ERROR", _SINK_HINT), self._sink_file(store, target) as place:
                rows = place and _table(place[0], f"{place[1]}.main.{ident(target.table)}")
            return rows or self._no_results_yet(store)
        if not (store.job.relation and self._emission(store).retains):
            message = f"The job of the checkpoint {store.path} has no DuckDB sink, and retains no results."
            raise UbikError("USAGE", message, "ubik_state gives its open groups, or all of a changing result.")
        plan, outbox = own_part(self.plan(store)), Outbox(store)
        with store.viewing(store.progress, store.manifest, plan.manifest):
            return outbox.read(0, outbox.progress.produced, plan.result.names, plan.result.types).results

    @contextlib.contextmanager
    def _sink_file(self, store: Store, target: table_sink.DuckTarget) -> Iterator[tuple[Connection, str] | None]:
        """Yield a connection that sees the sink's file as of one moment, and its database. None if there is no file."""
        if os.path.realpath(target.path) == store.path:
            yield store.con, DATABASE
        elif not os.path.exists(target.path):
            yield None
        else:
            with _connect(target.path, self._ways_to_sink) as con:
                run(con, "BEGIN")
                yield con, ident(value(con, "SELECT current_database()"))

    def _no_results_yet(self, store: Store) -> Results:
        if Outbox(store).progress.delivered:
            message = f"{store.job.result.to} no longer has the results that this job delivered to it."
            raise UbikError("SINK_ERROR", message, "Restore it.")
        output = own_part(self.plan(store)).result
        return Results.none(unique(output.names), output.types)

    def plan(self, store: Store) -> Plan:
        migrate.describe(store)
        job, columns = store.job, types_by_stream(store.progress.schemas)
        if not (planned := self._planned) or planned[0] != (job, columns):
            planned = self._planned = (job, columns), Planner.for_stored(job).plan(columns)
        return planned[1]

    def _emission(self, store: Store) -> Emission:
        return Emission(own_part(self.plan(store)), Options(), store.job.relation, None, store.job.result.emit, False)


def _rejects(store: Store) -> Results:
    return rejects.read(store, store.progress, 0, store.progress.rejects)


def _duckdb_sink(store: Store) -> table_sink.DuckTarget | None:
    scheme, rest = split_scheme(store.job.result.to or "")
    return table_sink.target(rest) if scheme == "duckdb" else None


def _refuse_tables(graph: Graph) -> None:
    in_driver = (each for each in graph.operators if each.name not in graph.on_workers)
    if any(isinstance(each, Project | Recompute) and each.reads_tables for each in in_driver):
        message = "This job joins its groups with tables, which a checkpoint does not hold."
        raise unsupported(message, "Call snapshot() on the stream, with the same tables.")


def _combined(first: Results, second: Results) -> Results:
    tables = (each.query(commas(sql for sql, _ in each.columns())) for each in (first, second))
    numbered = [table.rename_columns([f"c{i}" for i in range(table.num_columns)]) for table in tables]
    return replace(first, table=pa.concat_tables(numbered))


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
