"""Puts the shims on a connection, where they hide as little as DuckDB allows."""

from __future__ import annotations

import contextlib

import duckdb

from ..duck.engine import Connection, run, value
from ..duck.quoting import ident, literal
from ..udaf import factory, shims

_DATABASE = "__ubik_shims"
_IS_OURS = "contains(macro_definition, '__ubik_') OR contains(parameters::VARCHAR, '__x0')"


def users_functions(con: Connection) -> set[str]:
    """In lower case."""
    return _functions(con, f"function_type IN ('macro', 'scalar') AND ({_IS_OURS}) IS NOT TRUE")


def _functions(con: Connection, condition: str) -> set[str]:
    listed = f"SELECT DISTINCT lower(function_name) FROM duckdb_functions() WHERE NOT internal AND ({condition})"
    return {name for (name,) in run(con, listed)}


def install(con: Connection, cursor: Connection, installed: dict[str, str]) -> set[str]:
    """`installed` has the TEMP macros that earlier calls made, and is kept up to date. Gives the user's functions."""
    _install_temporary(con, own := users_functions(con), installed)
    _install_last_on_path(con, cursor)
    return own


def _install_temporary(con: Connection, own: set[str], installed: dict[str, str]) -> None:
    """TEMP macros outlast a USE. But DuckDB finds them first, so each gives way to a user's that exists by now."""
    ours = _functions(con, f"database_name = 'temp' AND ({_IS_OURS})")
    chains = ((name, chain) for name, chain in shims.chains() if not factory.is_added(name.removeprefix("ubik_")))
    wanted = shims.HELPERS | {name: shims.definition(chain) for name, chain in chains if name.lower() not in own}
    new = {name: body for name, body in wanted.items() if name.lower() not in ours or installed.get(name, body) != body}
    statements = [f"DROP MACRO temp.{ident(name)}" for name in own & ours]
    statements += [f"CREATE OR REPLACE TEMP MACRO {ident(name)}{body}" for name, body in new.items()]
    if statements:
        run(con, "; ".join(statements))
    installed |= new


def _install_last_on_path(con: Connection, cursor: Connection) -> None:
    """In a hidden database at the end of the search path, where any function of the user's is found first."""
    with contextlib.suppress(duckdb.BinderException):  # another connection to the database has made them
        run(cursor, f"ATTACH ':memory:' AS {_DATABASE} (READ_WRITE, HIDDEN)")
        added = {name: chain for name, chain in shims.chains() if factory.is_added(name.removeprefix("ubik_"))}
        # DuckDB binds a macro as it is created, and again at each use. By then the real helpers are found.
        stand_ins = [f"CREATE TEMP MACRO {name}{body.split(' AS ')[0]} AS NULL" for name, body in shims.HELPERS.items()]
        macros = (f"CREATE MACRO {ident(name)}{shims.definition(chain)}" for name, chain in added.items())
        with cursor.cursor() as writer:
            run(writer, "; ".join([*stand_ins, f"USE {_DATABASE}", "BEGIN", *macros, "COMMIT"]))
    path = value(con, "SELECT current_setting('search_path')")
    if _DATABASE not in path:
        path = path or ".".join(map(ident, run(con, "SELECT current_database(), current_schema()")[0]))
        with contextlib.suppress(duckdb.InvalidInputException):  # its configuration is locked
            run(con, f"SET search_path = {literal(f'{path},{_DATABASE}.main')}")
