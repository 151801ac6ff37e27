"""A PostgreSQL table. One transaction, under a lock, holds the proof, the delivery and its record."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from ...duck.engine import registered, scratch
from ...duck.quoting import fold, ident, literal, unique
from ...errors import UbikError
from ..mirroring import Edited, has_other_keys, rounded_value, would_round
from ..sink import Delivery, Holding, Receipt, Revision, Sink
from ..table_changes import identifying, numbered, replaced_from, table_holding
from .changes import Changes
from .columns import Column, has_doubtful_values
from .ledger import Ledger, Record
from .session import Session, digest
from .table import Table

_STAGED = "__ubik_staged"
_SMALL_TABLE_ROWS = 1000
_PIECE_BYTES = 16 << 20


class _Scan(NamedTuple):
    """When the whole table was last read, and found as recorded."""

    storage: object = None  # what `Table.look` gave
    results: int = 0

    def is_due(self, now: _Scan, rows: int) -> bool:
        """After a new connection or a TRUNCATE, and else as often as keeps its cost within that of the changes."""
        return now.storage != self.storage or rows <= _SMALL_TABLE_ROWS + now.results - self.results


class PostgresTable(Sink):
    """The table's rows are counted, and their keys summed, only when a scan is due. In between, the record is trusted.

    The checksum of the keys is in the receipt, since a role that does not own the ledger could not add a column to it.
    """

    patience = 30.0  # a restart may have a log to replay

    def __init__(self, address: str, session: Session, schema: str | None, table: str) -> None:
        self.name = f"The table {address}"
        self._session, self._schema, self._table_name = session, schema, table
        self._counted, self._summed = _Scan(), _Scan()

    @contextlib.contextmanager
    def claimed(self, *, to_write: bool) -> Iterator[None]:
        """The lock also waits for a killed run whose commit is still under way."""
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

    def holding(self, delivery: Delivery) -> Holding:
        self._now, self._has_ledger = _Scan(self._table.look(), delivery.first), self._ledger.exists()
        self._key_sum: str | None = None
        self._record: Record | None = None
        self._staged_rows = 0
        if not self._table.exists:
            return Holding.of(0, delivery)
        if self._has_ledger:
            self._record, self._staged_rows = self._ledger.read(), self._ledger.staged_rows()
        if not self._record or self._record.job != delivery.job:
            self._record = None
            return table_holding(delivery, self._table.count(1) + self._staged_rows, None)
        _, results, recorded_rows, _ = self._record
        if recorded_rows is not None and self._counted.is_due(self._now, recorded_rows):
            rows = self._table.count(recorded_rows + 1) + self._staged_rows
            if rows != recorded_rows:
                self._record = None
                return table_holding(delivery, rows, (results, recorded_rows))
            self._counted = self._now
        return Holding.of(results, delivery)

    def way_out(self, holding: Holding, delivery: Delivery) -> str:
        return f"{super().way_out(holding, delivery)} {self._accepting}"

    @property
    def _accepting(self) -> str:
        accept = f"UPDATE {self._ledger.name} SET row_count = NULL WHERE sink = {literal(self._table_name)}"
        return f"If others change its rows on purpose, run this once: {accept}"

    def write(self, delivery: Delivery) -> None:
        types = dict(zip(unique(delivery.results.names), delivery.results.types, strict=True))
        if not self._has_ledger:
            self._ledger.create()
        if not self._record:
            self._ledger.clear_stage()  # left by a job whose table was dropped
        before = self._record or Record(delivery.job, 0, 0, {})
        if not self._table.exists:
            self._table.create(types)
            before = before._replace(types=types)
        is_replaced = replaced_from(delivery, self._staged_rows) is not None
        columns = self._table.fit(types, before.types, delivery, is_replaced=is_replaced)
        written = set(map(fold, types))
        dropped = {name: kind for name, kind in before.types.items() if fold(name) not in written}
        if delivery.ends_commit:
            self._table.reset(dropped if is_replaced else ())
            try:
                gained = self._apply(delivery, columns, before)
            except Edited as edited:
                raise edited.error(self.name, self._accepting) from None
        else:
            gained, types = self._stage(delivery, columns), dropped | types
        rows = None if before.row_count is None else before.row_count + gained
        self._ledger.write(Record(delivery.job, delivery.end, rows, types))

    def _stage(self, delivery: Delivery, columns: Sequence[Column]) -> int:
        rows = numbered(delivery)
        if self._table.can_rehearse or has_doubtful_values(rows, columns):
            Changes(self._session, self._table, columns, delivery).rehearse(_pieces(rows))
        for piece in _pieces(rows):
            self._ledger.stage(piece)
        self._key_sum = delivery.receipt.get("key_sum")
        return len(rows)

    def _apply(self, delivery: Delivery, columns: Sequence[Column], before: Record) -> int:
        """With all that is staged. Gives the number of rows that the table and the stage have gained together."""
        changes, pieces = Changes(self._session, self._table, columns, delivery), _pieces(numbered(delivery))
        if self._staged_rows:
            pieces = itertools.chain(self._exact(self._ledger.staged(), delivery, columns), pieces)
        if (start := replaced_from(delivery, self._staged_rows)) is not None:
            pieces = _from_number(start, pieces)
        key_sum = None
        if delivery.revision is Revision.BY_KEY and before.row_count is not None:
            key_sum = self._proved_key_sum(delivery, changes, columns, before.row_count, is_replaced=start is not None)
        gain = changes.apply(
            pieces,
            is_empty=before.row_count == self._staged_rows,
            is_replaced=start is not None,
            may_miss=delivery.has_refused or before.row_count is None,
        )
        if key_sum:
            method, total = key_sum.split(":")
            self._key_sum = f"{method}:{int(total) + gain.key_sum}"
        if self._staged_rows:
            self._ledger.clear_stage()
        return gain.rows - self._staged_rows

    def _proved_key_sum(
        self, delivery: Delivery, changes: Changes, columns: Sequence[Column], rows: int, *, is_replaced: bool
    ) -> str:
        """Return the checksum of the table's keys, as `METHOD:SUM`.

        An insert by key may or may not have a row to update, so only this shows that one is lost.
        """
        method = digest(str([changes.key_sum, *(columns[i].held for i in identifying(delivery))]))
        # An empty delivery is written again after a crash, so its receipt may be out of date.
        recorded: str = "" if is_replaced or delivery.end == delivery.first else delivery.receipt.get("key_sum", "")
        if recorded.startswith(method) and not self._summed.is_due(self._now, rows):
            return recorded
        found = f"{method}:{self._session.value(f'SELECT {changes.key_sum} FROM {self._table.name}')}"
        if has_other_keys(recorded, found):
            raise Edited.in_keys()
        self._summed = self._now
        return found

    def _exact(self, staged: Iterable[pa.Table], delivery: Delivery, columns: Sequence[Column]) -> Iterator[pa.Table]:
        """Pass on the staged pieces, unless the result's types have widened since and would round one of their values."""
        for piece in staged:
            for i, (column, field) in enumerate(zip(columns, delivery.results.table.schema, strict=True)):
                if piece.schema[i].type == field.type:
                    continue
                with registered(scratch(), _STAGED, piece) as con:
                    if stored := rounded_value(con, _STAGED, ident(piece.column_names[i]), column.kind):
                        raise would_round(self.name, column.name, stored, column.kind, None)
            yield piece

    def receipt(self, delivery: Delivery) -> Receipt:
        return {"key_sum": self._key_sum} if self._key_sum else {}

    def close(self) -> None:
        self._session.close()


def _pieces(rows: pa.Table) -> Iterator[pa.Table]:
    """Of a size that is easily held as text, or as one value."""
    length = max(1, len(rows) * _PIECE_BYTES // max(1, rows.nbytes))
    return (rows.slice(start, length) for start in range(0, len(rows), length))


def _from_number(start: int, pieces: Iterable[pa.Table]) -> Iterator[pa.Table]:
    return (piece.slice(max(0, start - piece["number"][0].as_py())) for piece in pieces)
