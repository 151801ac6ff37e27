"""All that a worker needs to turn a chunk into partial states. It is plain data, so it can travel to another machine."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ..duck.engine import Connection, run
from ..duck.functions import PythonFunction, install, registered
from ..duck.quoting import literal
from ..duck.typed_table import TypedTable
from ..udaf import oneoff
from ..udaf.python import Functions
from .base import PartialSql, Relation
from .columns import TRAIL
from .timeliness import Timeliness


def failing_trails(rows: str, number: str) -> str:
    """Return a query for the number and the trail of each row on which an expression fails, be it one of many it gives."""
    trails = f"string_agg(DISTINCT {TRAIL}, '/' ORDER BY {TRAIL})"
    return f"SELECT {number}, {trails} AS trail FROM {rows} GROUP BY 1 HAVING contains(trail, '!')"


@dataclass(frozen=True)
class TimeQuery:
    """How a source row's event time is found."""

    query: Relation  # POSITION and TIME, from the scan
    fans_out: bool  # it may give a row several times, or none
    column: str | None  # the source's column, if the time is just that
    id: str  # the digest of its lineage


@dataclass(frozen=True)
class Program:
    scan: str  # the name under which the SQL reads a chunk
    columns: dict[str, str]  # the source's columns that the query reads, and their types
    steps: dict[str, PartialSql]  # by operator
    time: TimeQuery | None
    suspects: Relation | None  # from the scan: rows on which an expression may fail
    tables: tuple[tuple[str, TypedTable], ...]
    functions: tuple[Functions, ...]
    python_functions: tuple[PythonFunction, ...]  # the users' that it calls, which a worker's process may lack
    has_one_offs: bool  # whether some SQL of the plan evaluates a chain in one pass
    settings: Mapping[str, str]  # DuckDB's, that the script has chosen
    gate: Timeliness | None  # where the steps' rules for lateness differ, one that is applied before them all

    @property
    def is_sequential(self) -> bool:
        """Whether it reads state, and so must run in the driver, on one chunk after another."""
        return any(step.reads for step in self.steps.values())

    @property
    def fans_out(self) -> bool:
        """Whether a chunk may give far more rows than it has."""
        return any(step.fans_out for step in self.steps.values())

    def prepare(self, con: Connection) -> None:
        for name, setting in self.settings.items():
            run(con, f"SET SESSION {name} = {literal(setting)}")
        for name, table in self.tables:
            table.register(con, name)
        for functions in self.functions:
            functions.install(con)
        install(con, (each for each in self.python_functions if each.name.lower() not in registered))
        if self.has_one_offs:
            oneoff.install(con)
