"""Queries that run again and again."""

from __future__ import annotations

import duckdb
import pyarrow as pa

from .engine import Connection, with_text_for


class Prepared:
    """A connection's queries, each parsed once. On a small chunk, parsing costs more than running."""

    def __init__(self, con: Connection) -> None:
        self._con = con
        self._relations: dict[str, duckdb.DuckDBPyRelation] = {}

    def carry(self, sql: str) -> pa.Table:
        """As `engine.carry`. Tables are looked up anew each time, but the result's types must stay the same."""
        if sql not in self._relations:
            self._relations[sql] = with_text_for(self._con.sql(sql), ["interval"])
        return self._relations[sql].to_arrow_table()
