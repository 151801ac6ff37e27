"""Private DuckDB connections, set up alike, and the ways that rows enter and leave them."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from ..errors import UbikError
from ..native import compiled
from . import functions, nesting
from .quoting import commas, ident

Connection = duckdb.DuckDBPyConnection

_ARROW_HOURS = 2**63 // (3600 * 10**9)  # as many as 64 bits of nanoseconds hold

# Not threading.local: on DuckDB's own threads that is emptied after every call into Python.
# Thread identifiers are reused, so this stays as small as the most threads alive at once.
_scratch: dict[tuple[int, int, bool, int], Connection] = {}
_PREPARED_QUERIES = 64


def open_connection(**settings: Any) -> Connection:
    config = {
        "arrow_lossless_conversion": True,
        "python_enable_replacements": False,
        "autoinstall_known_extensions": False,
        **{name: value for name, value in settings.items() if value is not None},
    }
    con = duckdb.connect(config=config)
    run(con, "SET GLOBAL TimeZone = 'UTC'; SET GLOBAL Calendar = 'gregorian'")
    functions.install(con, list(functions.registered.values()))
    return without_progress_bar(con)


def open_threadless(*, lossless: bool = True) -> Connection:
    """Return a connection that works on its caller's thread, and touches no file."""
    return open_connection(threads=1, async_threads=0, temp_directory="", arrow_lossless_conversion=lossless)


def without_progress_bar(con: Connection) -> Connection:
    # In a notebook that lacks ipywidgets, DuckDB has no bar and refuses to be told so.
    with contextlib.suppress(duckdb.InvalidInputException):
        run(con, "SET enable_progress_bar = false")
    return con


def scratch(*, lossless: bool = True) -> Connection:
    """Return this thread's connection for parsing, typing and other work that keeps nothing."""
    key = os.getpid(), threading.get_ident(), lossless, functions.generation
    if key not in _scratch:
        _scratch[key] = open_threadless(lossless=lossless)
    return _scratch[key]


def run(con: Connection, sql: str) -> list[tuple[Any, ...]]:
    """Run statements and fetch the whole result, because an open result owns its connection."""
    return con.execute(sql).fetchall()


def value(con: Connection, sql: str) -> Any:
    return run(con, sql)[0][0]


def fetch(con: Connection, sql: str) -> pa.Table:
    return exported(con.sql(sql))


def exported(relation: duckdb.DuckDBPyRelation) -> pa.Table:
    """Return a result as Arrow, and refuse an interval that is too long for it.

    Arrow counts an interval's time in nanoseconds, and DuckDB lets that overflow unseen.
    """
    tests = [
        nesting.any_leaf(f"#{number}", kind, "interval", lambda value: f"abs(hour({value})) >= {_ARROW_HOURS}")
        for number, kind in enumerate(relation.types, 1)
        if nesting.holds(kind, ["interval"])
    ]
    if not tests:
        return relation.to_arrow_table()
    table = relation.project(f"*, CASE WHEN {' OR '.join(tests)} THEN 1 END").to_arrow_table()
    if table.columns[-1].null_count < len(table):
        message = f"An interval has {_ARROW_HOURS:,} hours or more, which Arrow cannot hold."
        raise UbikError("LIMIT_EXCEEDED", message, "Select it as text (::VARCHAR) or as seconds (epoch).")
    return table.remove_column(table.num_columns - 1).rename_columns(relation.columns)


def carry(con: Connection, sql: str) -> pa.Table:
    """Return a result for another connection, which must cast each column back. Intervals travel as text."""
    return with_text_for(con.sql(sql), ["interval"]).to_arrow_table()


def with_text_for(relation: duckdb.DuckDBPyRelation, leaves: Collection[str]) -> duckdb.DuckDBPyRelation:
    kinds = relation.types
    if not any(nesting.holds(kind, leaves) for kind in kinds):
        return relation
    columns = enumerate(zip(relation.columns, kinds, strict=True), 1)
    return relation.project(
        commas(f"#{i}::{nesting.with_text_for(kind, leaves)} AS {ident(name)}" for i, (name, kind) in columns)
    )


class _Rows:
    """Hides a table's class, so that scanning it imports neither pyarrow.dataset nor pandas."""

    def __init__(self, table: pa.Table) -> None:
        self.table = table

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.table.__arrow_c_stream__(requested_schema)


def register(con: Connection, name: str, table: pa.Table) -> None:
    con.register(name, _Rows(table))


class Slot:
    """A name under which one table after another is scanned. Registering each would cost a millisecond."""

    def __init__(self, con: Connection, name: str) -> None:
        self._con, self._name = con, name
        self._rows: _Rows | None = None

    def fill(self, table: pa.Table) -> None:
        if self._rows and self._rows.table.schema == table.schema:
            self._rows.table = table
        else:
            self._rows = _Rows(table)
            self._con.register(self._name, self._rows)

    def empty(self) -> None:
        if self._rows:
            self._rows.table = pa.Table.from_batches([], self._rows.table.schema)

    @contextlib.contextmanager
    def holding(self, table: pa.Table) -> Iterator[str]:
        self.fill(table)
        try:
            yield self._name
        finally:
            self.empty()


@contextlib.contextmanager
def registered(con: Connection, name: str, table: pa.Table) -> Iterator[Connection]:
    register(con, name, table)
    try:
        yield con
    finally:
        with contextlib.suppress(duckdb.Error):  # a failed transaction refuses every statement
            con.unregister(name)


def integers(values: Sequence[int] | np.ndarray) -> pa.Array:
    """Return integers as an Arrow array, without `pa.array`, which imports pandas where that is installed."""
    data = np.ascontiguousarray(values, dtype=np.int64)
    return pa.Array.from_buffers(pa.int64(), len(data), [None, pa.py_buffer(data)])


def strings(values: list[bytes]) -> pa.Array:
    return strings_of(*joined(values))


def optional_strings(values: Sequence[bytes | None]) -> pa.Array:
    return with_nulls(strings_of(*joined(list(values))), values)


def with_nulls(column: pa.Array, values: Sequence[Any]) -> pa.Array:
    """Return a column with NULL wherever a value is None."""
    if None not in values:
        return column
    present = np.packbits(np.array([value is not None for value in values], bool), bitorder="little")
    return pa.Array.from_buffers(column.type, len(column), [pa.py_buffer(present), *column.buffers()[1:]])


def joined(values: list[Any]) -> tuple[bytes, bytes]:
    """Return some bytes end to end, and their sizes in 64 bits each. None counts as empty."""
    if compiled:
        return compiled.join(values)
    values = values if all(values) else [value or b"" for value in values]
    return b"".join(values), np.fromiter(map(len, values), np.int64, len(values)).tobytes()


def strings_of(data: bytes, sizes: bytes) -> pa.Array:
    offsets = np.zeros(len(sizes) // 8 + 1, dtype=np.int64)
    np.cumsum(np.frombuffer(sizes, np.int64), out=offsets[1:])
    return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(data)])


def rows_where(table: pa.Table, is_kept: np.ndarray) -> pa.Table:
    return table if is_kept.all() else table.take(integers(np.flatnonzero(is_kept)))


def numbers(column: pa.ChunkedArray) -> np.ndarray:
    """Return a BIGINT column with no NULLs, as numpy."""
    parts = [
        np.frombuffer(part.buffers()[1], np.int64, len(part), part.offset * 8) for part in column.chunks if len(part)
    ]
    return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, np.int64), *parts])


class Prepared:
    """A connection's queries, each parsed once. On a small chunk, parsing costs more than running.

    Tables are looked up anew each time, but a query's types must stay the same.
    """

    def __init__(self, con: Connection) -> None:
        self._relation = functools.lru_cache(_PREPARED_QUERIES)(con.sql)

    def fetch(self, sql: str) -> pa.Table:
        return exported(self._relation(sql))

    def carry(self, sql: str) -> pa.Table:
        return with_text_for(self._relation(sql), ["interval"]).to_arrow_table()
