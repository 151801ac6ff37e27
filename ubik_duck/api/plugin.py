"""ubik_stream(...) and its kin on an ordinary DuckDB connection."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import duckdb

from ..duck.engine import Connection, run, scratch, value
from ..duck.quoting import commas, ident, literal, struct
from ..errors import UbikError, reported_as, without_our_frames
from ..job.plan import JobPlan
from ..options import DECLARED, parse_options
from ..runtime import cautions
from ..syntax.oneoff import rewritten
from ..udaf import oneoff, registry
from . import shims
from .calling import prelude, tables
from .calling.questions import Asking
from .calling.request import Request, completed, unwrapped
from .lazy_rows import Deliveries, LazyRows
from .planning import plan_job, with_settled_types
from .reading import read_view
from .session import Session
from .stream import Stream

C = TypeVar("C")
_sessions: weakref.WeakKeyDictionary[Connection, Session] = weakref.WeakKeyDictionary()
_checkpoint_lock = threading.Lock()  # one statement may read a checkpoint twice, on two threads


def _plan_stream(number: int, arguments: str) -> str:
    session, given = Session.of(number), json.loads(arguments)
    text, kind = given.pop("params")
    params = value(scratch(), f"SELECT {literal(text)}::{kind}") if text else None
    sql = prelude.before_query(given.pop("sql"), params)
    request = Request(sql, given.pop("source"), given.pop("streams"), parse_options(given))
    return session.advance(_streaming(session, request))


def _streaming(session: Session, asked: Request) -> Asking[str]:
    """Return the query that reads a stream."""
    request, own = yield from completed(asked, session.catalog(), _checkpoint_lock)
    options = request.options

    def plan() -> JobPlan:
        return with_settled_types(plan_job(request.sql, request.source, request.streams, options, relation=True))

    def read() -> Deliveries:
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
    return session.publish(LazyRows(job.heading, read, waits=options.follow, conditions=own.conditions))


def _answer(number: int, question: int, answer: str) -> str:
    return Session.of(number).resume(question, answer)


def _plan_checkpoint(number: int, view: str, checkpoint: str) -> str:
    results = read_view(checkpoint, view)
    return Session.of(number).publish(LazyRows.of(results, lambda: results))


def _rewrite(number: int, sql: str) -> str:
    return rewritten(sql, Session.of(number).users_functions)


def _list_aggregates() -> str:
    rows = (
        commas(map(literal, [entry.name, registry.aliases(entry), entry.order_dependent, entry.version]))
        for entry in registry.definitions()
        if not entry.refusal
    )
    return f"""SELECT name, aliases::VARCHAR[] AS aliases, order_dependent, version::INTEGER AS version
        FROM (VALUES {commas(f"({row})" for row in rows)}) t(name, aliases, order_dependent, version)"""


def _failing_in_sql(function: Callable[..., str]) -> Callable[..., str]:
    """Have a function give a query that fails with its error, so that DuckDB puts no Python around the message."""

    @functools.wraps(function)
    def call(*arguments: Any) -> str:
        try:
            return function(*arguments)
        except UbikError as error:
            return f"FROM query({error.as_sql()})"

    return call


_FUNCTIONS = {
    **oneoff.FUNCTIONS,
    **tables.FUNCTIONS,
    "__ubik_plan_stream": (_failing_in_sql(_plan_stream), ["INTEGER", "VARCHAR"]),
    "__ubik_answer": (_failing_in_sql(_answer), ["INTEGER", "BIGINT", "VARCHAR"]),
    "__ubik_plan_checkpoint": (_failing_in_sql(_plan_checkpoint), ["INTEGER", "VARCHAR", "VARCHAR"]),
    "__ubik_rewrite": (_failing_in_sql(_rewrite), ["INTEGER", "VARCHAR"]),
    "__ubik_list_aggregates": (_list_aggregates, []),
}


def _table_macros(number: int) -> str:
    """Return the statements that create a session's table functions."""
    optional = ("source", *DECLARED, "streams")
    options = commas(f"{ident(name)} := NULL" for name in (*optional, "params"))
    typed_params = "params", "[params::VARCHAR, typeof(params)]"  # JSON would lose their types
    arguments = struct([*((name, ident(name)) for name in ("sql", *optional)), typed_params])
    view = "coalesce(to_json(name::VARCHAR)::VARCHAR, 'view')"
    calls = {
        f"ubik_stream(sql, {options})": f"__ubik_plan_stream({number}, to_json({arguments})::VARCHAR)",
        "ubik_query(sql)": f"__ubik_rewrite({number}, sql)",
        "ubik_state(path)": f"__ubik_plan_checkpoint({number}, 'state', path)",
        "ubik_rejects(path)": f"__ubik_plan_checkpoint({number}, 'rejects', path)",
        "ubik_results(path)": f"__ubik_plan_checkpoint({number}, 'results', path)",
        "ubik_view(path, name := NULL)": f"__ubik_plan_checkpoint({number}, {view}, path)",
        "ubik_aggregates()": "__ubik_list_aggregates()",
    }
    return "; ".join(f"CREATE OR REPLACE TEMP MACRO {head} AS TABLE FROM query({call})" for head, call in calls.items())


@without_our_frames
def load(con: C) -> C:
    """Load the plugin into a connection of DuckDB's or SQLAlchemy's and into its later cursors, and return it.

    Call it again after `register_aggregate`.
    """
    own = unwrapped(con)
    with reported_as("USAGE", "load() needs an open connection."):
        session = _sessions.get(own) or _sessions.setdefault(own, Session(own.duplicate()))
        oneoff.install(own, _FUNCTIONS)
        session.found_functions = shims.install(own, session.cursor, session.macros)
        run(own, _table_macros(session.number))
    _extend_cursors()
    return con


@functools.cache
def _extend_cursors() -> None:
    """Have `cursor()` give the plugin to the cursors of a connection that has it. Other connections are not affected.

    A cursor shares no TEMP macro with its connection, and any other would be written into the user's database.
    """
    plain = Connection.cursor

    @functools.wraps(plain)
    def cursor(con: Connection) -> Connection:
        made = plain(con)
        if parent := _sessions.get(con):
            session = _sessions[made] = Session(parent.root)
            shims.install_on_cursor(made, session.cursor)
            run(made, _table_macros(session.number))
        return made

    Connection.cursor = cursor  # type: ignore[method-assign, assignment]


def connect(database: str | os.PathLike[str] = ":memory:", *args: Any, **kwargs: Any) -> Connection:
    """Open a connection as `duckdb.connect` does, with the plugin loaded."""
    return load(duckdb.connect(os.fspath(database), *args, **kwargs))
