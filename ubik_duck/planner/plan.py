"""A frozen plan: all the SQL that a job runs."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import pyarrow as pa

from ..duck import datatypes
from ..duck.engine import Connection, fetch, scratch
from ..duck.quoting import commas
from ..duck.typed_table import TypedTable
from ..udaf import oneoff
from ..udaf.python import Functions
from ..windows import Window
from .lanes import Lanes


@dataclass(frozen=True)
class BatchProgram:
    """What turns a chunk into partial state. It is plain data, so it can travel to another machine."""

    columns: dict[str, str]  # the source's columns that the query reads, and their types
    rows: str  # ROWS, from SOURCE; for a query with no aggregate, the result
    updates: tuple[str, ...] = ()  # each lane, from ROWS
    left_out: str | None = None  # from ROWS
    time: str | None = None  # an expression over the source's columns
    time_query: str | None = None  # in its place, if a join or UNNEST gives the time
    failing: str | None = None
    fresh: str | None = None  # FRESH, from SOURCE and SEEN
    tables: tuple[tuple[str, TypedTable], ...] = ()
    functions: tuple[Functions, ...] = ()
    one_off: bool = False  # whether some SQL of the plan evaluates a chain in one pass

    def prepare(self, con: Connection) -> None:
        for name, table in self.tables:
            table.register(con, name)
        for functions in self.functions:
            functions.install(con)
        if self.one_off:
            oneoff.install(con)


@dataclass(frozen=True)
class Plan:
    program: BatchProgram
    names: tuple[str, ...]
    types: tuple[str, ...]
    lanes: Lanes | None = None  # None for a query with no aggregate
    lane_columns: tuple[tuple[tuple[str, str], ...], ...] = ()
    seen_columns: tuple[tuple[str, str], ...] = ()
    result: str = ""  # from GROUPS
    coarser: tuple[Window, ...] = ()
    compares: str = ""
    waits: str = ""
    key_columns: tuple[int, ...] | None = None  # the results' columns that tell groups apart, if all are selected
    limit: int | None = None
    offset: int = 0

    @property
    def window(self) -> Window | None:
        return self.lanes.window if self.lanes else None

    @property
    def stored_columns(self) -> list[tuple[str, str]]:
        """The result's columns under plain names, as two of them may share one."""
        return [(f"c{i}", kind) for i, kind in enumerate(self.types)]

    @functools.cached_property
    def schema(self) -> pa.Schema:
        nulls = commas(f"{datatypes.null(kind)} AS {name}" for name, kind in self.stored_columns)
        return fetch(scratch(lossless=False), f"SELECT {nulls} LIMIT 0").rename_columns(list(self.names)).schema
