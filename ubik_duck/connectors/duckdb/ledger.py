"""ubik.deliveries, where a DuckDB file records what each of its sink tables was given."""

from __future__ import annotations

import json

from ...duck.engine import Connection, run
from ...duck.quoting import commas, literal
from ..mirror.commit import LedgerEntry
from .columns import column_types

# The ledger is in the user's file and is shared by jobs, so it gains the columns that it lacks as it is written.
_OPTIONAL_COLUMNS = {"row_count": "BIGINT", "types": "VARCHAR", "key_sum": "VARCHAR", "is_edited": "BOOLEAN"}


class Ledger:
    """One table's entry. Its count includes the staged rows, and its types go by folded name."""

    def __init__(self, con: Connection, table: str, sink: str) -> None:
        self._con, self._table, self._sink = con, table, literal(sink)

    def read(self, job: str) -> LedgerEntry | None:
        if not (held := column_types(self._con, self._table)):
            return None
        columns = commas(name if name in held else "NULL" for name in _OPTIONAL_COLUMNS)
        mine = f"sink = {self._sink} AND job = {literal(job)}"
        if not (found := run(self._con, f"SELECT results, {columns} FROM {self._table} WHERE {mine}")):
            return None
        results, rows, types, key_sum, is_edited = found[0]
        if rows is None and "row_count" in held:
            key_sum, is_edited = None, True
        return LedgerEntry(results, rows, types and json.loads(types), key_sum, bool(is_edited))

    def write(self, job: str, entry: LedgerEntry) -> None:
        con, table = self._con, self._table
        if not (held := column_types(con, table)):
            run(con, f"CREATE TABLE {table} (job VARCHAR, sink VARCHAR, results BIGINT)")
        for name, kind in _OPTIONAL_COLUMNS.items():
            if name not in held:
                run(con, f"ALTER TABLE {table} ADD COLUMN {name} {kind}")
        values = (job, entry.results, entry.rows, json.dumps(entry.types), entry.key_sum, entry.is_edited)
        columns = f"sink, job, results, {commas(_OPTIONAL_COLUMNS)}"
        run(con, f"DELETE FROM {table} WHERE sink = {self._sink}")
        run(con, f"INSERT INTO {table} ({columns}) VALUES ({self._sink}, {commas(map(literal, values))})")

    def remove(self, job: str) -> None:
        """Delete the job's entry, and the ledger with its last one."""
        con, table = self._con, self._table
        if column_types(con, table):
            run(con, f"DELETE FROM {table} WHERE sink = {self._sink} AND job = {literal(job)}")
            if not run(con, f"FROM {table} LIMIT 1"):
                run(con, f"DROP TABLE {table}")
