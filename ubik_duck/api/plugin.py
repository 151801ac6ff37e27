"""ubik_stream(...) and its kin on an ordinary DuckDB connection.

DuckDB's Python client has no table functions. Each of ours is a macro over query(f(...)): while a statement
is bound, f plans the stream and gives SQL that reads a view over it. The statement can see a new view only
in a database that it has not met yet, so each view gets a hidden one in memory, and replaces the last.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any

import duckdb
import pyarrow as pa

from ..duck import datatypes, nesting
from ..duck.engine import Connection, fetch, run, scratch, value
from ..duck.quoting import commas, ident, literal, struct, unique
from ..duck.results import Results
from ..duck.typed_table import as_table
from ..errors import UbikError, reported_as
from ..job.plan import JobPlan
from ..options import DECLARED, parse_options
from ..runtime import cautions
from ..syntax.oneoff import rewritten
from ..udaf import oneoff, registry
from ..udaf.factory import Chain
from . import shims
from .arrow_stream import passing_on_interrupt, without_traceback
from .planning import plan_job, with_settled_types
from .reading import read_view
from .stream import Stream

_Deliveries = Generator[Results | None, None, None]
_IS_IN_MEMORY = "SELECT path IS NULL AND NOT readonly FROM duckdb_databases() WHERE database_name = current_database()"
_numbers = itertools.count()
_checkpoint_lock = threading.Lock()  # one statement may read a checkpoint twice, on two threads


class _Session:
    """What `load` keeps for a connection, for as long as that lives."""

    def __init__(self, con: Connection) -> None:
        self.number = next(_numbers)
        self.macros: dict[str, Chain] = {}
        self.found_functions: set[str] = set()
        self.cursor = con.cursor()
        self._attached: str | None = None
        self._lock = threading.Lock()

    def publish(self, rows: _Rows) -> str:
        """Return SQL that reads the rows."""
        name = f"__ubik_{next(_numbers)}"
        with self._lock:
            run(self.cursor, f"ATTACH ':memory:' AS {name} (READ_WRITE, HIDDEN); USE {name}")
            self.cursor.from_arrow(rows).create_view("rows")
            if self._attached:
                run(self.cursor, f"DETACH {self._attached}")
            self._attached = name
        # A LIMIT must see each row at once. A filter would hold rows back until it has many, which UNNEST
        # does not; and on several threads each would wait for rows of its own, which row_number() rules out.
        numbered = f"SELECT *, {'row_number() OVER ()' if rows.waits else 0} AS n FROM {name}.rows"
        source = f"(SELECT *, unnest(CASE WHEN is_real THEN [n] END) FROM ({numbered}))"
        columns = zip(unique(rows.names), rows.types, strict=True)
        typed = commas(f"c{i}::{kind} AS {ident(column)}" for i, (column, kind) in enumerate(columns))
        return f"SELECT {typed} FROM {source}"

    def users_functions(self) -> set[str]:
        """Return the names of the user's functions.

        A statement is under way on the connection, so its TEMP macros are as `load` found them.
        """
        with self._lock, self.cursor.cursor() as cursor:
            return self.found_functions | shims.users_functions(cursor)

    def table(self, given: Any) -> Any:
        """Return the rows of the database's table, if `given` names one. Anything else, such as a path, stays as it is."""
        if not isinstance(given, str) or os.path.exists(given):
            return given
        no_such_table = (duckdb.CatalogException, duckdb.IOException, duckdb.ParserException)
        with self._lock, self.cursor.cursor() as cursor, contextlib.suppress(*no_such_table):
            return as_table(cursor.sql(f"FROM {'.'.join(map(ident, given.split('.')))}"))
        return given


_by_connection: weakref.WeakKeyDictionary[Connection, _Session] = weakref.WeakKeyDictionary()
_by_number: weakref.WeakValueDictionary[int, _Session] = weakref.WeakValueDictionary()


class _Rows:
    """An Arrow stream that starts only when it is pulled.

    `read` gives None while it has nothing. If the stream `waits`, each None becomes a heartbeat: a row that is not real.
    """

    def __init__(self, empty: Results, read: Callable[[], _Deliveries], *, waits: bool = False) -> None:
        self.names, self.types, self.waits = empty.names, empty.types, waits
        self._read = read
        self._carried = [nesting.with_text_for(datatypes.parse(kind), ["interval"]) for kind in self.types]
        nulls = commas(f"{datatypes.null(kind)} AS c{i}" for i, kind in enumerate(self._carried))
        self._heartbeat = fetch(scratch(), f"SELECT {nulls}, false AS is_real")

    def __arrow_c_schema__(self) -> object:
        return self._heartbeat.schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        batches = passing_on_interrupt(without_traceback(self._batches()), *self._heartbeat.to_batches())
        return pa.RecordBatchReader.from_batches(self._heartbeat.schema, batches).__arrow_c_stream__()

    def _batches(self) -> Iterator[pa.RecordBatch]:
        with contextlib.closing(self._read()) as deliveries:
            for results in deliveries:
                if results:
                    yield from self._table(results).to_batches()
                elif self.waits:
                    yield from self._heartbeat.to_batches()  # DuckDB looks for an interrupt only between rows

    def _table(self, results: Results) -> pa.Table:
        if tuple(results.types) != tuple(self.types):
            message = "The result's types changed after the statement was bound."
            raise UbikError("SOURCE_CHANGED", message, "Run it again.")
        columns = zip(results.columns(), self._carried, strict=True)
        return results.query(commas((f"{sql}::{kind}" for (sql, _), kind in columns), ["true"]))


def _session(number: int) -> _Session:
    if number not in _by_number:
        raise UbikError("USAGE", "The connection that loaded ubik-duck is gone.", "Call ubik_duck.load() on this one.")
    return _by_number[number]


def _plan_stream(number: int, arguments: str) -> str:
    session, given = _session(number), json.loads(arguments)
    sql, source, streams = given.pop("sql"), given.pop("source"), given.pop("streams")
    if isinstance(given["tables"], dict):
        given["tables"] = {name: session.table(place) for name, place in given["tables"].items()}
    options = parse_options(given)

    def plan() -> JobPlan:
        return with_settled_types(plan_job(sql, source, streams, options, relation=True))

    def read() -> _Deliveries:
        """Yield the job's results.

        A prepared statement reads more than once, and only its first read has a job planned already.
        """
        with _checkpoint_lock if options.checkpoint else contextlib.nullcontext():
            results = Stream(unread.pop() if unread else plan())._pulled()
            finished = list(results) if options.checkpoint and not options.follow else None
        yield from results if finished is None else finished

    with _checkpoint_lock:
        unread = [job := plan()]
    weakref.finalize(read, job.spec.close)
    for caution in cautions.about_plan(job):
        warnings.warn(caution, stacklevel=2)
    return session.publish(_Rows(job.heading, read, waits=options.follow))


def _plan_checkpoint(number: int, view: str, checkpoint: str) -> str:
    results = read_view(checkpoint, view)

    def read() -> _Deliveries:
        yield results

    return _session(number).publish(_Rows(results, read))


def _rewrite(number: int, sql: str) -> str:
    session = _by_number.get(number)
    return rewritten(sql, session.users_functions if session else set)


def _list_aggregates() -> str:
    rows = (
        commas(map(literal, [entry.name, registry.aliases(entry), entry.order_dependent, entry.version]))
        for entry in registry.definitions()
        if not entry.refusal
    )
    return f"""SELECT name, aliases::VARCHAR[] AS aliases, order_dependent, version::INTEGER AS version
        FROM (VALUES {commas(f"({row})" for row in rows)}) t(name, aliases, order_dependent, version)"""


def _table_macros(number: int) -> dict[str, tuple[str, str]]:
    """Return each one's parameters, and the call that gives its query."""
    optional = ("source", *DECLARED, "streams")
    options = commas(f"{ident(name)} := NULL" for name in optional)
    arguments = struct((name, ident(name)) for name in ("sql", *optional))
    return {
        "ubik_stream": (f"sql, {options}", f"__ubik_plan_stream({number}, to_json({arguments})::VARCHAR)"),
        "ubik_query": ("sql", f"__ubik_rewrite({number}, sql)"),
        "ubik_state": ("path", f"__ubik_plan_checkpoint({number}, 'state', path)"),
        "ubik_rejects": ("path", f"__ubik_plan_checkpoint({number}, 'rejects', path)"),
        "ubik_results": ("path", f"__ubik_plan_checkpoint({number}, 'results', path)"),
        "ubik_view": (
            "path, name := NULL",
            f"__ubik_plan_checkpoint({number}, coalesce(to_json(name::VARCHAR)::VARCHAR, 'view'), path)",
        ),
        "ubik_aggregates": ("", "__ubik_list_aggregates()"),
    }


def _for_cursors(name: str, parameters: str, call: str) -> str:
    """Return the statement for a macro in the user's database, which EXPORT DATABASE takes along.

    DuckDB stops binding a new macro where it needs a parameter's value, so an import does not miss our functions.
    """
    parameters = commas(filter(None, [parameters, "__unset := ''"]))
    return (
        f"CREATE MACRO IF NOT EXISTS {name}({parameters}) AS TABLE FROM query(coalesce(getvariable(__unset), {call}))"
    )


_FUNCTIONS = oneoff.FUNCTIONS | {
    "__ubik_plan_stream": (_plan_stream, ["INTEGER", "VARCHAR"]),
    "__ubik_plan_checkpoint": (_plan_checkpoint, ["INTEGER", "VARCHAR", "VARCHAR"]),
    "__ubik_rewrite": (_rewrite, ["INTEGER", "VARCHAR"]),
    "__ubik_list_aggregates": (_list_aggregates, []),
}


def load(con: Connection) -> Connection:
    """Load the plugin into a connection, and return that. Call it again after `register_aggregate`."""
    with reported_as("USAGE", "load() needs an open connection."):
        if con not in _by_connection:
            session = _by_connection[con] = _Session(con)
            _by_number[session.number] = session
        session = _by_connection[con]
        oneoff.install(con, _FUNCTIONS)
        session.found_functions = shims.install(con, session.cursor, session.macros)
        tables = _table_macros(session.number)
        statements = [
            f"CREATE OR REPLACE TEMP MACRO {name}({parameters}) AS TABLE FROM query({call})"
            for name, (parameters, call) in tables.items()
        ]
        # A cursor cannot see its connection's TEMP macros. A database with no file can hold these for all.
        if value(con, _IS_IN_MEMORY):
            statements += [_for_cursors(name, *macro) for name, macro in tables.items()]
        run(con, "; ".join(statements))
    return con


def connect(database: str | os.PathLike[str] = ":memory:", *args: Any, **kwargs: Any) -> Connection:
    """Open a connection as `duckdb.connect` does, with the plugin loaded."""
    return load(duckdb.connect(os.fspath(database), *args, **kwargs))
