"""The two tables of ours in a sink's schema: what each sink was given, and the parts of commits that are incomplete."""

from __future__ import annotations

import json
from collections.abc import Iterator

import pyarrow as pa

from ...duck.quoting import ident
from ..mirror.commit import LedgerEntry, as_arrow_stream
from .session import Session


class Ledger:
    """One table's entry and staged rows. Its count includes those, and stays NULL once the user has set it so."""

    def __init__(self, session: Session, schema: str, sink: str) -> None:
        self._session, self._sink = session, sink
        self.name, self._stage = f"{ident(schema)}.ubik_deliveries", f"{ident(schema)}.ubik_staged"

    def exists(self) -> bool:
        return bool(self._session.value("SELECT to_regclass($1) IS NOT NULL", self.name))

    def create(self) -> None:
        self._session.lock(self.name)  # IF NOT EXISTS fails beside another session that creates the same
        self._session.run(f"""
            CREATE TABLE IF NOT EXISTS {self.name} (
                sink text PRIMARY KEY, job text NOT NULL, results bigint NOT NULL, row_count bigint, types json NOT NULL);
            CREATE TABLE IF NOT EXISTS {self._stage} (
                sink text, first bigint, row_count bigint NOT NULL, arrow bytea NOT NULL, PRIMARY KEY (sink, first))""")

    def read(self, job: str) -> LedgerEntry | None:
        sql = f"SELECT results, row_count, types FROM {self.name} WHERE sink = $1 AND job = $2"
        for results, rows, types in self._session.rows(sql, self._sink, job):
            return LedgerEntry(results, rows, types, is_edited=rows is None)
        return None

    def write(self, job: str, entry: LedgerEntry) -> None:
        sql = f"""
            INSERT INTO {self.name} (sink, job, results, row_count, types) VALUES ($1, $2, $3, $4, $5)
            ON CONFLICT (sink) DO UPDATE SET job = $2, results = $3, row_count = $4, types = $5"""
        self._session.run(sql, self._sink, job, entry.results, entry.rows, json.dumps(entry.types))

    def staged_rows(self) -> int:
        return int(self._session.value(f"SELECT sum(row_count) FROM {self._stage} WHERE sink = $1", self._sink) or 0)

    def stage(self, rows: pa.Table) -> None:
        """Stage numbered rows. They are kept as Arrow, so that one table serves every sink."""
        entry = self._sink, rows["number"][0].as_py(), len(rows), as_arrow_stream(rows, "zstd")
        self._session.run(f"INSERT INTO {self._stage} VALUES ($1, $2, $3, $4)", *entry)

    def staged(self) -> Iterator[pa.Table]:
        for (first,) in self._session.rows(f"SELECT first FROM {self._stage} WHERE sink = $1 ORDER BY 1", self._sink):
            arrow = self._session.value(
                f"SELECT arrow FROM {self._stage} WHERE sink = $1 AND first = $2", self._sink, first
            )
            yield pa.ipc.open_stream(arrow).read_all()

    def clear_stage(self) -> None:
        self._session.run(f"DELETE FROM {self._stage} WHERE sink = $1", self._sink)

    def remove(self) -> None:
        """Delete the table's entry and its staged rows."""
        self.clear_stage()
        self._session.run(f"DELETE FROM {self.name} WHERE sink = $1", self._sink)
