"""Queries that run again and again."""

from __future__ import annotations

import functools

import pyarrow as pa

from .engine import Connection, exported, with_text_for

_KEPT = 64


class Prepared:
    """A connection's queries, each parsed once. On a small chunk, parsing costs more than running.

    Tables are looked up anew each time, but a query's types must stay the same.
    """

    def __init__(self, con: Connection) -> None:
        self._relation = functools.lru_cache(_KEPT)(con.sql)

    def fetch(self, sql: str) -> pa.Table:
        return exported(self._relation(sql))

    def carry(self, sql: str) -> pa.Table:
        return with_text_for(self._relation(sql), ["interval"]).to_arrow_table()
