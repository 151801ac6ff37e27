"""Installs the shims, such as the macro `sumIf`, on a user's connection.

DuckDB has no place for a macro that both outlasts a USE and gives way to a function that the user creates later. So the
common aggregates' shims are TEMP, which does the first. The others are last on the search path, which does the second.
"""

from __future__ import annotations

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import duckdb

from ..duck.engine import Connection, run, value
from ..duck.quoting import ident, literal
from ..udaf import registry, shims
from ..udaf.factory import Chain

_DATABASE, _FOR_CURSORS = "__ubik_shims", "__ubik_common"
IS_OURS = """starts_with(function_name, '__ubik_')
    OR contains(macro_definition, '__ubik_')
    OR contains(parameters::VARCHAR, '__x0')"""
# DuckDB binds a macro as it is created, which is quick with these, and again at each use, with the real helpers.
_STAND_INS = [
    f"CREATE OR REPLACE TEMP MACRO {name}{body.split(' AS ')[0]} AS error('load() did not finish')"
    for name, body in shims.HELPERS.items()
]


def users_functions(con: Connection) -> set[str]:
    """Return the names of the user's own macros and scalar functions, in lower case."""
    return _functions(con)[0]


def _functions(con: Connection) -> tuple[set[str], set[str]]:
    """Return the names of the user's functions, and those of our TEMP macros."""
    ((users, ours),) = run(
        con,
        f"""SELECT
            list(lower(function_name)) FILTER (function_type IN ('macro', 'scalar') AND ({IS_OURS}) IS NOT TRUE),
            list(lower(function_name)) FILTER (database_name = 'temp' AND ({IS_OURS}))
        FROM duckdb_functions() WHERE NOT internal""",
    )
    return set(users or ()), set(ours or ())


def install(con: Connection, cursor: Connection, installed: dict[str, Chain]) -> set[str]:
    """Install every shim, and return the names of the user's functions.

    `installed` has the TEMP macros that earlier calls made, and is kept up to date.
    """
    common = dict(shims.chains(filter(registry.is_common, registry.names())))
    others = dict(shims.chains(itertools.filterfalse(registry.is_common, registry.names())))
    users, ours = _functions(con)
    with ThreadPoolExecutor(1, "ubik-load") as pool:  # creating macros is most of `load`, and each set is half
        hidden = pool.submit(_install_hidden, cursor, _DATABASE, others)
        _install_temporary(con, common, users, ours, installed)
        hidden.result()
    _put_last_on_path(con, _DATABASE)
    return users


def install_on_cursor(con: Connection, helper: Connection) -> None:
    """Give the shims to a new cursor of a connection that has them. Only a database's first cursor has to create any."""
    common = dict(shims.chains(filter(registry.is_common, registry.names())))
    _install_hidden(helper, _FOR_CURSORS, common)
    _put_last_on_path(con, _FOR_CURSORS)
    _put_last_on_path(con, _DATABASE)


def _install_temporary(
    con: Connection, chains: dict[str, Chain], users: set[str], ours: set[str], installed: dict[str, Chain]
) -> None:
    """Create shims as TEMP macros. DuckDB finds those first, so each gives way to a user's function that exists by now."""
    wanted = {name: chain for name, chain in chains.items() if name.lower() not in users}
    new = {name: chain for name, chain in wanted.items() if name.lower() not in ours or installed.get(name) != chain}
    dropped = [f"DROP MACRO temp.{ident(name)}" for name in users & ours]
    created = [f"CREATE OR REPLACE TEMP MACRO {ident(name)}{shims.definition(chain)}" for name, chain in new.items()]
    helpers = [f"CREATE OR REPLACE TEMP MACRO {name}{body}" for name, body in shims.HELPERS.items()]
    if dropped or created or not ours.issuperset(shims.HELPERS):
        run(con, "; ".join([*dropped, *_STAND_INS, *created, *helpers]))
    installed |= new


def _install_hidden(cursor: Connection, database: str, chains: dict[str, Chain]) -> None:
    """Create shims in a hidden database, which is to be last on the search path."""
    with contextlib.suppress(duckdb.BinderException):  # another connection to the database has made them
        run(cursor, f"ATTACH ':memory:' AS {database} (READ_WRITE, HIDDEN)")
        macros = (f"CREATE MACRO {ident(name)}{shims.definition(chain)}" for name, chain in chains.items())
        helpers = (f"CREATE MACRO {name}{body}" for name, body in shims.HELPERS.items() if database == _FOR_CURSORS)
        with cursor.duplicate() as writer:
            run(writer, "; ".join([*_STAND_INS, f"USE {database}", "BEGIN", *macros, *helpers, "COMMIT"]))


def _put_last_on_path(con: Connection, database: str) -> None:
    path = value(con, "SELECT current_setting('search_path')")
    if database not in path:
        path = path or ".".join(map(ident, run(con, "SELECT current_database(), current_schema()")[0]))
        with contextlib.suppress(duckdb.InvalidInputException):  # its configuration is locked
            run(con, f"SET search_path = {literal(f'{path},{database}.main')}")
