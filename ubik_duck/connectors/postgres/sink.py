"""A PostgreSQL table. One transaction, under a lock, holds the proof, the delivery and its record."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from ...duck.engine import registered, scratch
from ...duck.quoting import ident, literal, unique
from ...errors import UbikError
from ..mirror.columns import require_exact_stage
from ..mirror.commit import Commit, LedgerEntry
from ..mirror.sink import MirrorSink, TableState, require_same_keys
from ..sink import Delivery, Receipt, Revision
from .changes import Changes
from .columns import Column, has_doubtful_values
from .ledger import Ledger
from .session import Session, digest
from .table import Table

_STAGED = "__ubik_staged"
_SMALL_TABLE_ROWS = 1000
_PIECE_BYTES = 16 << 20


class _Scan(NamedTuple):
    """When the whole table was last read, and found as recorded."""

    storage: object = None  # what `Table.inspect` gave
    results: int = 0

    def is_due(self, now: _Scan, rows: int) -> bool:
        """Return whether to scan: after a new connection or a TRUNCATE, and else as often as costs no more than the changes."""
        return now.storage != self.storage or rows <= _SMALL_TABLE_ROWS + now.results - self.results


class PostgresTable(MirrorSink):
    """A PostgreSQL table as a sink.

    Its rows are counted, and their keys summed, only when a scan is due. In between, the ledger is trusted. The
    checksum of the keys is in the receipt, since a role that does not own the ledger could not add a column to it.
    """

    patience = 30.0  # a restart may have a log to replay

    def __init__(self, address: str, session: Session, schema: str | None, table: str) -> None:
        self.name = f"The table {address}"
        self._session, self._schema, self._table_name = session, schema, table
        self._counted, self._summed = _Scan(), _Scan()

    @contextlib.contextmanager
    def claimed(self, *, to_write: bool) -> Iterator[None]:
        """Hold a transaction and the table's lock, which also waits for a killed run whose commit is still under way."""
        with self._session.transaction():
            self._schema = self._schema or self._default_schema()
            self._table = Table(self._session, self._schema, self._table_name)
            self._ledger = Ledger(self._session, self._schema, self._table_name)
            self._session.lock(self._table.name)
            yield

    def _default_schema(self) -> str:
        sql = """
            SELECT coalesce(
                (SELECT nspname FROM pg_class t JOIN pg_namespace s ON s.oid = relnamespace WHERE t.oid = to_regclass($1)),
                current_schema())::text"""
        if not (schema := self._session.value(sql, ident(self._table_name))):
            message = f"{self.name} has no schema: the role may use none on its search_path."
            raise UbikError("SINK_ERROR", message, "Write table=SCHEMA.NAME, or grant USAGE on the schema.")
        return str(schema)

    def inspect(self, delivery: Delivery) -> TableState:
        self._now, self._has_ledger = _Scan(self._table.inspect(), delivery.first), self._ledger.exists()
        self._key_sum: str | None = None
        if not self._table.exists:
            return TableState(exists=False)
        entry, staged = (self._ledger.read(delivery.job), self._ledger.staged_rows()) if self._has_ledger else (None, 0)
        if not entry:
            return TableState(self._table.count(1) + staged)
        if entry.rows is None or not self._counted.is_due(self._now, entry.rows):
            return TableState(entry.rows or 0, entry, staged)
        state = TableState(self._table.count(entry.rows + 1) + staged, entry, staged)
        if state.is_as_recorded:
            self._counted = self._now
        return state

    def clear(self, delivery: Delivery, *, drops: bool) -> None:
        if self._table.exists:
            self._session.run(f"{'DROP TABLE' if drops else 'DELETE FROM'} {self._table.name}")
        if self._has_ledger:
            self._ledger.remove()

    def how_to_accept(self, delivery: Delivery) -> str:
        accept = f"UPDATE {self._ledger.name} SET row_count = NULL WHERE sink = {literal(self._table_name)}"
        return f"If others change its rows on purpose, run this once: {accept}"

    def _prepare(self, commit: Commit) -> list[Column]:
        """Create the ledger and the table, or fit the table to the result, and return the result's columns."""
        types, former = _types(commit.delivery), commit.before.types or {}
        if not self._has_ledger:
            self._ledger.create()
        if not commit.before.results:
            self._ledger.clear_stage()  # left by a job whose table was dropped
        if not self._table.exists:
            self._table.create(former := types)
        return self._table.fit(types, former, commit)

    def stage(self, commit: Commit) -> None:
        delivery, columns, rows = commit.delivery, self._prepare(commit), commit.numbered()
        if self._table.can_rehearse or has_doubtful_values(rows, columns):
            Changes(self._session, self._table, columns, commit).rehearse(_pieces(rows))
        for piece in _pieces(rows):
            self._ledger.stage(piece)
        self._key_sum = delivery.receipt.get("key_sum")
        self._ledger.write(delivery.job, commit.staged_entry(commit.dropped_columns() | _types(delivery)))

    def apply(self, commit: Commit) -> None:
        delivery, columns, rows = commit.delivery, self._prepare(commit), commit.before.rows
        changes, pieces = Changes(self._session, self._table, columns, commit), _pieces(commit.numbered())
        if commit.staged_rows:
            pieces = itertools.chain(self._staged(delivery), pieces)
        if commit.replaces_all:
            self._table.reset(commit.dropped_columns())
            pieces = _from_number(delivery.replaces_from or 0, pieces)
        has_key_sum = delivery.revision is Revision.BY_KEY and rows is not None
        key_sum = self._proved_key_sum(commit, changes, columns) if has_key_sum else None
        gain = changes.apply(pieces)
        if key_sum:
            method, total = key_sum.split(":")
            self._key_sum = f"{method}:{int(total) + gain.key_sum}"
        if commit.staged_rows:
            self._ledger.clear_stage()
        rows = None if rows is None else rows - commit.staged_rows + gain.rows
        self._ledger.write(delivery.job, LedgerEntry(delivery.end, rows, _types(delivery)))

    def _proved_key_sum(self, commit: Commit, changes: Changes, columns: Sequence[Column]) -> str:
        """Return the checksum of the table's keys, as `METHOD:SUM`."""
        delivery, method = commit.delivery, digest(str([changes.key_sum, *(columns[i].held for i in commit.keys)]))
        # An empty delivery is written again after a crash, so its receipt may be out of date.
        is_stale = commit.replaces_all or delivery.end == delivery.first
        recorded: str = "" if is_stale else delivery.receipt.get("key_sum", "")
        if recorded.startswith(method) and not self._summed.is_due(self._now, commit.before.rows or 0):
            return recorded
        found = f"{method}:{self._session.value(f'SELECT {changes.key_sum} FROM {self._table.name}')}"
        require_same_keys(recorded, found)
        self._summed = self._now
        return found

    def _staged(self, delivery: Delivery) -> Iterator[pa.Table]:
        types = delivery.results.table.schema.types
        for piece in self._ledger.staged():
            if piece.schema.types[: len(types)] != types:
                with registered(scratch(), _STAGED, piece) as con:
                    require_exact_stage(con, _STAGED, self.name, delivery.results)
            yield piece

    def receipt(self, delivery: Delivery) -> Receipt:
        return {"key_sum": self._key_sum} if self._key_sum else {}

    def close(self) -> None:
        self._session.close()


def _types(delivery: Delivery) -> dict[str, str]:
    return dict(zip(unique(delivery.results.names), delivery.results.types, strict=True))


def _pieces(rows: pa.Table) -> Iterator[pa.Table]:
    """Split rows into pieces that are easily held as text, or as one value."""
    length = max(1, len(rows) * _PIECE_BYTES // max(1, rows.nbytes))
    return (rows.slice(start, length) for start in range(0, len(rows), length))


def _from_number(start: int, pieces: Iterable[pa.Table]) -> Iterator[pa.Table]:
    return (piece.slice(max(0, start - piece["number"][0].as_py())) for piece in pieces)
