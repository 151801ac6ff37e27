"""A call's query and inputs, completed with what they take from the connection."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import duckdb

from ...duck.engine import Connection, run, scratch, without_progress_bar
from ...duck.quoting import commas, fold, ident, literal
from ...duck.typed_table import as_table
from ...errors import UbikError, describe, reported_as, unsupported
from ...job.inputs import given_streams
from ...options import Options
from ...syntax.query import free_names
from ...syntax.words import Words
from ...udaf import oneoff
from ..planning import stored_sql
from . import prelude, questions, tables
from .questions import Asking


@dataclass(frozen=True)
class Request:
    sql: str
    source: Any
    streams: Mapping[str, Any] | None
    options: Options


def completed(
    request: Request, catalog: Connection, lock: contextlib.AbstractContextManager[Any]
) -> Asking[tuple[Request, tables.Tables]]:
    """Return a request that stands alone, and its tables. `catalog` is the connection, or a cursor while that is busy.

    The checkpoint is read under the `lock`.
    """
    chosen, options = (yield from prelude.settings()), request.options
    defined = yield from prelude.for_definitions(request.sql, catalog)
    variables = yield from prelude.for_variables([request.sql, *defined])
    with lock:
        settings = prelude.for_settings(_kept(prelude.unusual(chosen), options))
    sql = prelude.before(request.sql, [*defined, *variables, *settings])
    names, is_source_named = free_names(
        sql, [*given_streams(None, request.streams), *(options.tables or ())], request.source
    )
    types = yield from _of_the_connection(names, None if is_source_named else request.source)
    if (
        request.source is None
        and (missing := [names[key] for key in names if key not in types])
        and not request.streams
    ):
        (plan,) = yield from questions.plans([f"FROM {missing[0]}"])
        hint = "Name a table of the connection, write a path in FROM, or give a source."
        raise UbikError("BIND_ERROR", describe(Exception(plan.get("error_message"))), hint)
    if not (types or options.tables):
        return replace(request, sql=sql), tables.Tables()
    connect = yield from _cursors(catalog, chosen)
    own = yield from tables.reached(names, types, connect)
    static = yield from _static_tables(options.tables or {}, connect)
    streams = {**(request.streams or {}), **own.found}
    return Request(sql, request.source, streams, replace(options, tables=static or None)), own


def unwrapped(con: Any) -> Connection:
    """Return DuckDB's own connection. SQLAlchemy's and dbt's wrappers pass its methods through."""
    own = getattr(getattr(getattr(con, "connection", con), "duplicate", None), "__self__", None)
    if not isinstance(own, Connection):
        hint = "Give it duckdb.connect(), or for SQLAlchemy engine.connect()."
        raise UbikError("USAGE", f"A {type(con).__name__} is not a DuckDB connection.", hint)
    return own


def in_connection(request: Request, con: Connection) -> Request:
    """Return a request that stands alone, for a connection that is free to run statements."""
    with reported_as("USAGE", "con must be an open DuckDB connection."):
        request, own = questions.answered(completed(request, con, contextlib.nullcontext()), con)
        if own.copied and request.options.follow:
            message = f"Only its own connection sees {own.copied[0]}, so it cannot be followed."
            raise unsupported(message, "Create it without TEMP, or give it in tables if it does not change.")
        if own.conditions:
            oneoff.install(con, tables.FUNCTIONS)
            run(con, f"SELECT {commas(each.sql for each in own.conditions)}")
    return request


def _of_the_connection(names: Mapping[str, str], source: Any) -> Asking[dict[str, dict[str, str]]]:
    """Return the column types of those names that are the connection's tables, and not the `source`."""
    types = yield from tables.existing(names)
    if source is None or not names:
        return types
    stem = fold(os.path.basename(source).partition(".")[0]) if isinstance(source, str | os.PathLike) else ""
    own = next((key for key in names if key not in types), stem if stem in names else next(iter(names)))
    bare = {key: Words.of(name).path()[-1] for key, name in names.items()}  # the source may be named with any schema
    return {key: each for key, each in types.items() if bare[key] != bare[own]}


def _kept(chosen: dict[str, str], options: Options) -> dict[str, str]:
    """Return the settings that a job is to have: its checkpoint's, if it has one."""
    if (sql := stored_sql(options)) is None:
        if "default_collation" in chosen:
            raise unsupported(
                "A stream cannot follow the connection's default_collation.", "RESET default_collation first."
            )
        return chosen
    kept = prelude.settings_in(sql)
    if changed := [name for name in prelude.SETTINGS if kept.get(name) != chosen.get(name)]:
        usual = questions.answered(prelude.settings(), scratch())
        listed = commas(f"{name} {kept.get(name, usual[name])}" for name in changed)
        message = f"The checkpoint keeps its own {listed}, and not the connection's."
        warnings.warn(f"{message} To use the connection's, start over with a new checkpoint.", stacklevel=2)
    return kept


def _cursors(catalog: Connection, chosen: dict[str, str]) -> Asking[Callable[[], Connection]]:
    """Return a maker of cursors on which names and views mean what they do on the connection."""
    texts = run(
        catalog,
        """SELECT sql FROM duckdb_views() WHERE NOT internal
           UNION ALL SELECT macro_definition FROM duckdb_functions() WHERE NOT internal AND macro_definition NOT NULL""",
    )
    variables = yield from prelude.for_variables(text or "" for (text,) in texts)
    path, database = yield from questions.values(["current_setting('search_path')", "current_database()"])
    lineage = catalog, catalog.duplicate()  # a cursor is closed with its connection only while those between live
    with catalog.duplicate() as plain:
        usual = questions.answered(prelude.settings(), plain)
    settings = [f"SET SESSION {name} = {literal(each)}" for name, each in chosen.items() if each != usual[name]]

    def connect() -> Connection:
        cursor = without_progress_bar(lineage[-1].duplicate())
        run(cursor, "; ".join([*variables, *settings, "SELECT 1"]))
        if path:
            run(cursor, f"USE {ident(database)}; SET search_path = {literal(path)}")
        return cursor

    return connect


def _static_tables(given: Mapping[str, Any], connect: Callable[[], Connection]) -> Asking[dict[str, Any]]:
    """Return the `tables` option, with the rows of each that names a table of the connection and no file."""
    tables_now = dict(given)
    for key, place in given.items():
        if not isinstance(place, str) or os.path.exists(place):
            continue
        name = ".".join(ident(fold(part)) for part in place.split("."))
        if (yield from questions.columns([f"FROM temp.{name}"]))[0]:
            raise unsupported(f"tables cannot take the TEMP table {place}.", "Leave it out, and name it in FROM.")
        with (
            connect() as cursor,
            contextlib.suppress(duckdb.CatalogException, duckdb.IOException, duckdb.ParserException),
        ):
            tables_now[key] = as_table(cursor.sql(f"FROM {name}"))
    return tables_now
