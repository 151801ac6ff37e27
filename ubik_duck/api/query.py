"""One-off queries on a user's connection, with any chain of suffixes."""

from __future__ import annotations

import duckdb

from ..duck.engine import Connection
from ..errors import without_our_frames
from ..syntax.describe import bind_error
from ..syntax.oneoff import needs_functions, rewritten
from ..udaf import oneoff
from .shims import users_functions


@without_our_frames
def sql(con: Connection, query: str) -> duckdb.DuckDBPyRelation:
    """Return a relation for `query` over `con`'s tables, in which aggregates may take any chain of suffixes."""
    text = rewritten(query, lambda: users_functions(con))
    try:
        if needs_functions(text):
            oneoff.install(con)
        return con.sql(text)
    except duckdb.Error as error:
        raise bind_error(error) from error
