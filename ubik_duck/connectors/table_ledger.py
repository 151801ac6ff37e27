"""ubik.deliveries, where a DuckDB file records what each of its sink tables was given."""

from __future__ import annotations

import json
from typing import NamedTuple

from ..duck.engine import Connection, run
from ..duck.quoting import commas, literal
from .table_columns import column_types

# Those that the table of an earlier format may lack.
_LATER_COLUMNS = {"row_count": "BIGINT", "types": "VARCHAR", "key_sum": "VARCHAR", "is_edited": "BOOLEAN"}


class Record(NamedTuple):
    results: int
    row_count: int | None  # the table's and the staged. The user sets it to NULL to accept the table as it is
    types: dict[str, str] | None  # of the columns that the job writes, by folded name
    key_sum: str | None  # a checksum of the table's keys, if rows are replaced by key
    is_edited: bool  # whether the user has ever accepted edits, so that a delete may find no row


class Ledger:
    def __init__(self, con: Connection, table: str, sink: str) -> None:
        self._con, self._table, self._sink = con, table, literal(sink)

    def read(self, job: str) -> Record | None:
        if not (held := column_types(self._con, self._table)):
            return None
        columns = commas(name if name in held else "NULL" for name in _LATER_COLUMNS)
        mine = f"sink = {self._sink} AND job = {literal(job)}"
        if not (found := run(self._con, f"SELECT results, {columns} FROM {self._table} WHERE {mine}")):
            return None
        results, row_count, types, key_sum, is_edited = found[0]
        if row_count is None and "row_count" in held:
            key_sum, is_edited = None, True
        return Record(results, row_count, types and json.loads(types), key_sum, bool(is_edited))

    def write(self, job: str, record: Record) -> None:
        con, table = self._con, self._table
        run(con, f"CREATE TABLE IF NOT EXISTS {table} (job VARCHAR, sink VARCHAR, results BIGINT)")
        held = column_types(con, table)
        for name, kind in _LATER_COLUMNS.items():
            if name not in held:
                run(con, f"ALTER TABLE {table} ADD COLUMN {name} {kind}")
        results, row_count, types, key_sum, is_edited = record
        values = commas(map(literal, (job, results, row_count, json.dumps(types), key_sum, is_edited)))
        run(con, f"DELETE FROM {table} WHERE sink = {self._sink}")
        run(con, f"INSERT INTO {table} (sink, job, {commas(Record._fields)}) VALUES ({self._sink}, {values})")
