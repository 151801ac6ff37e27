"""A table or view of the connection that calls a job, as a source."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ...duck.engine import Connection, run
from ...errors import reported_as
from ...options import Options
from .source import ComparedTable


class OwnTable(NamedTuple):
    key: str  # among the job's streams
    sql: str  # its name, on a connection from `connect`
    connect: Callable[[], Connection]


class OwnTableSource(ComparedTable):
    def __init__(self, table: OwnTable, options: Options) -> None:
        super().__init__(f"connection://{table.key}", options)
        self._table = table

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[Connection, str]]:
        with (
            reported_as("SOURCE_ERROR", "The job needs the table, and its connection open."),
            self._table.connect() as con,
        ):
            run(con, "BEGIN")
            yield con, self._table.sql
