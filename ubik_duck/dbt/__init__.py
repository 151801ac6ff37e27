"""A plugin for dbt-duckdb. Models can call `ubik_stream`, and a source can be a stream."""

from __future__ import annotations

from typing import Any

import duckdb
from dbt.adapters.duckdb.plugins import BasePlugin

from ..api.plugin import connect, load
from ..duck.quoting import commas, ident
from ..errors import UbikError
from ..options import DECLARED

_ARGUMENTS = ("source", "streams", "params", *DECLARED)


class Plugin(BasePlugin):
    def configure_connection(self, conn: duckdb.DuckDBPyConnection) -> None:
        load(conn)

    def load(self, source_config: Any) -> Any:
        """Return all of a source's results so far. Its `meta` has the arguments of `ubik_stream`."""
        meta = source_config.meta
        given = {name: meta[name] for name in _ARGUMENTS if name in meta}
        if not (given or "query" in meta):
            message = f"The source {source_config.identifier} has no source and no query in its meta."
            raise UbikError("USAGE", message, "Add source: with a path or an address.")
        arguments = commas(["?", *(f"{ident(name)} := ?" for name in given)])
        with connect() as con:
            values = [meta.get("query", "FROM source"), *given.values()]
            return con.sql(f"FROM ubik_stream({arguments})", params=values).to_arrow_table()
