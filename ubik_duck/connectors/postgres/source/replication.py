"""Reads all of a job's tables in one database: a snapshot of them, and then their changes through one slot."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Collection, Generator, Iterator, Sequence
from dataclasses import dataclass, field

import psycopg

from ....duck.quoting import commas, fold, ident
from ....errors import UbikError
from ....formats.changes import HIDDEN, INSERT
from ....options import Options
from ...retry import Outage, RetryPolicy, Unavailable
from ...source import Position, ReadContext
from ..address import PostgresTarget
from ..session import Session
from . import catalog, pgoutput, values
from .pgoutput import Changes
from .slot import Slot, lsn_text
from .values import PostgresRows
from .wire import Wire

_CHUNK_ROWS = 32_768
_CHECK_SECONDS = 1.0  # between two looks at the catalog, and two commits of a position that no change has moved
_PATIENCE = 10.0  # how many seconds a job that does not follow waits for the server
_RETRIES = RetryPolicy(0.2, "The job waits for it.", quiet=2.0)
_KEEPALIVE, _HEADER = ord("k"), 25  # a message of pgoutput comes after so many bytes


@dataclass(frozen=True)
class Wanted:
    """What one stream reads."""

    address: PostgresTarget
    key: tuple[str, ...] | None  # None if it reads only the snapshot
    columns: Collection[str]


@dataclass(frozen=True)
class Slice:
    """Some rows of each stream, by its number. With a position they end a transaction."""

    rows: dict[int, PostgresRows] = field(default_factory=dict)
    position: Position | None = None


class _Reshaped(Exception):
    """A table has been altered in a way that only a new snapshot shows."""


class Replication:
    def __init__(self, streams: Sequence[Wanted], position: Position, options: Options, context: ReadContext) -> None:
        self._streams, self._options, self._context = streams, options, context
        self._address = streams[0].address
        self._session = Session(self._address.name, self._address.parameters, "SOURCE_ERROR")
        self._replicates, self._most = streams[0].key is not None, min(options.batch_rows or _CHUNK_ROWS, _CHUNK_ROWS)
        self._wire: Wire | None = None
        self._read_lsn: int | None = position.get("lsn")  # up to which all is read; None until a snapshot is whole
        self._given_lsn = self._committed_lsn = self._read_lsn or 0
        self._shapes: list[str] = position.get("shapes", [])
        self._has_given_rows = bool(position)
        self._changes: list[Changes] = []
        self._place, self._is_inside = 0, False  # within the transaction that the server is sending
        self._taken = 0  # how many changes of the next transaction have been read, by this connection or an earlier one
        self._check_due, self._held_bytes, self._end_lsn = 0.0, position.get("slot_bytes"), 0

    def slices(self) -> Iterator[Slice | None]:
        """Yield the rows, and None whenever there are no more for now."""
        outage = Outage(_RETRIES, self._context.warn, math.inf if self._options.follow else _PATIENCE)
        while True:
            try:
                with self._translating():
                    self._connect()
                    outage.end()
                    if self._read_lsn is None:
                        yield from self._snapshot()
                    if self._replicates:
                        yield from self._follow()
                return
            except _Reshaped:
                self._read_lsn = None
            except Unavailable as error:
                if self._has_given_rows and not self._replicates:
                    raise
                outage.failed(error)
                again = time.monotonic() + _RETRIES.pause
                while time.monotonic() < again:
                    yield None
                    time.sleep(self._context.poll_seconds)

    @contextlib.contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            raise self._session.translated(error) from None

    def _connect(self) -> None:
        """Make sure that the slot goes on from what has been read, or else get ready for a snapshot."""
        self.close()
        with self._session.transaction():
            tables = self._tables()
            self._slot = Slot(self._session, self._context.job if self._options.checkpoint else None, tables)
            if self._read_lsn is None or self._slot.is_temporary or self._shapes_of(tables) != self._shapes:
                self._read_lsn, self._changes, self._taken = None, [], 0
                if self._replicates:
                    self._slot.publish(tables)
                    self._slot.drop()
                    self._shapes = self._shapes_of(tables)
            else:
                self._require_slot(self._read_lsn)
            self._look_at_log()
        self._changes = self._changes or [
            Changes(table, [column.name for column in table.columns if column.name in stream.columns])
            for table, stream in zip(tables, self._streams, strict=True)
        ]
        self._wire = Wire(self._session, replicates=self._replicates)

    def _tables(self) -> list[catalog.Table]:
        return [_checked(catalog.describe(self._session, stream.address), stream) for stream in self._streams]

    def _shapes_of(self, tables: Sequence[catalog.Table]) -> list[str]:
        members = self._slot.members()
        paired = zip(tables, self._streams, strict=True)
        return sorted(f"{table.shape(stream.columns)} {members.get(table.oid)}" for table, stream in paired)

    def _require_slot(self, lsn: int) -> None:
        state, hint = self._slot.state(), "Changes have been missed. Start over: ubik reset CHECKPOINT --sinks"
        if not state or state.is_lost:
            fate = "has lost the log that the job needs, as max_slot_wal_keep_size allows" if state else "is gone"
            raise UbikError("SOURCE_CHANGED", f"The slot {self._slot.name} of {self._address.name} {fate}.", hint)
        if state.confirmed > lsn:
            message = f"The slot {self._slot.name} is at {lsn_text(state.confirmed)}, and the checkpoint only at {lsn_text(lsn)}."
            raise UbikError("SOURCE_CHANGED", f"{message} It may be an old copy.", hint)

    def _look_at_log(self) -> None:
        """Note how much log the slot holds, and where it ends. A run that does not follow keeps the first end."""
        if self._replicates and (self._options.follow or not self._end_lsn):
            self._end_lsn = self._session.value("SELECT (pg_current_wal_flush_lsn() - '0/0')::bigint")
        self._held_bytes = state.held_bytes if (state := self._slot.state()) else 0
        self._check_due = time.monotonic() + _CHECK_SECONDS

    def _begin_snapshot(self, wire: Wire) -> Generator[None, None, int]:
        """Lock the tables, as one that is rewritten would look empty. Return where in the log the snapshot stands."""
        tables, pause = [changes.table for changes in self._changes], self._context.poll_seconds
        wire.run("BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ")
        lsn = (yield from self._slot.create(wire, pause)) if self._replicates else 0
        locks = "".join(f"SELECT FROM {table.name} LIMIT 0; " for table in tables)
        oids = commas(str(oid) for table in tables for oid in table.parts)
        rewritten = (
            f"SELECT 1 FROM pg_class WHERE oid IN ({oids}) AND nullif(relfilenode, 0) <> pg_relation_filenode(oid)"
        )
        if (yield from wire.wait_for(locks + rewritten, pause)):
            raise _Reshaped
        return lsn

    def _telling_of_delay(self, waiting: Generator[None, None, int]) -> Generator[None, None, int]:
        due = time.monotonic() + _RETRIES.quiet
        try:
            while True:
                yield next(waiting)
                if time.monotonic() > due:
                    self._context.warn(f"The snapshot of {self._address.name} waits for open transactions to end.")
                    return (yield from waiting)
        except StopIteration as done:
            return int(done.value)

    def _snapshot(self) -> Iterator[Slice | None]:
        """Yield all rows as one transaction. They take the place of any that were given before."""
        wire = self._wire
        assert wire
        lsn = yield from self._telling_of_delay(self._begin_snapshot(wire))
        if self._has_given_rows:
            for changes in self._changes:
                changes.truncate()
            yield Slice(self._pending())
        for number, changes in enumerate(self._changes):
            selected = commas([str(INSERT)], map(ident, changes.names))
            wire.start(f"COPY (SELECT {selected} FROM {changes.table.name}) TO STDOUT (FORMAT csv)")
            lines: list[bytes] = []
            while wire.is_receiving:
                lines += (more := wire.receive(self._most - len(lines), self._context.poll_seconds))
                if lines and not (wire.is_drained and len(lines) < self._most):
                    self._has_given_rows = True
                    yield Slice({number: values.of_csv(b"".join(lines), changes.names, changes.types)})
                    lines = []
                elif not more:
                    yield None
        wire.run("COMMIT")
        self._read_lsn, self._has_given_rows = lsn, True
        yield self._end_transaction()
        yield None

    def _follow(self) -> Iterator[Slice | None]:
        wire = self._wire
        assert wire and self._read_lsn is not None
        self._slot.follow(wire, self._read_lsn)
        self._place, self._is_inside = 0, False
        while self._options.follow or self._is_inside or self._given_lsn < self._end_lsn:
            messages = wire.receive(self._most, self._context.poll_seconds)
            yield from self._take(messages)
            if not wire.is_receiving:
                raise psycopg.OperationalError("the server has ended the replication")
            if is_due := time.monotonic() > self._check_due:
                self._check()
            has_moved = not self._is_inside and self._read_lsn > self._given_lsn
            if has_moved and (
                is_due or self._read_lsn >= self._end_lsn > self._given_lsn
            ):  # so that the server can drop its log
                yield self._end_transaction()
            if is_due or not (messages or self._options.follow):
                wire.report(self._read_lsn, self._committed_lsn, asks=True)
            if wire.is_drained:
                yield None

    def _take(self, messages: Sequence[bytes]) -> Iterator[Slice]:
        """Decode some messages, and yield at the last commit among them, or if enough rows wait."""
        ends = [n for n, each in enumerate(messages) if each[0] != _KEEPALIVE and each[_HEADER] == pgoutput.COMMIT][-1:]
        by_table: dict[int, list[Changes]] = {}
        for changes in self._changes:
            by_table.setdefault(changes.table.oid, []).append(changes)
        for number, whole in enumerate(messages):
            if whole[0] == _KEEPALIVE:
                yield from self._keep_alive(int.from_bytes(whole[1:9]), is_urgent=bool(whole[17]))
                continue
            message = whole[_HEADER:]
            if (kind := message[0]) in pgoutput.ROW_CHANGES:
                self._place += 1
                if self._place > self._taken:
                    self._taken = self._place
                    for table in pgoutput.relations_of(message):
                        for changes in by_table.get(table, ()):
                            changes.add(message)
            elif kind == pgoutput.BEGIN:
                self._is_inside = True
            elif kind == pgoutput.COMMIT:
                self._read_lsn, self._place, self._taken, self._is_inside = pgoutput.commit_end(message), 0, 0, False
                if number in ends:
                    yield self._end_transaction()
            elif kind == pgoutput.RELATION:
                (table,) = pgoutput.relations_of(message)
                is_known = any(
                    table in changes.table.parts for changes in self._changes
                )  # or a partition came and went
                if not (is_known and all(changes.describe(message) for changes in by_table.get(table, ()))):
                    raise _Reshaped
        if sum(changes.count for changes in self._changes) >= self._most:
            yield Slice(self._pending())

    def _keep_alive(self, sent: int, *, is_urgent: bool) -> Iterator[Slice]:
        """Move on to where the server has read its log. One that shuts down waits until that is confirmed."""
        assert self._wire and self._read_lsn is not None
        if not (self._is_inside or self._taken):
            self._read_lsn = max(self._read_lsn, sent)
            if is_urgent and self._read_lsn > self._given_lsn:
                yield self._end_transaction()
        if is_urgent:
            self._wire.report(self._read_lsn, self._committed_lsn)

    def _check(self) -> None:
        with self._session.transaction():
            self._look_at_log()
            if self._shapes_of(tables := self._tables()) != self._shapes:
                raise _Reshaped
        for changes, table in zip(self._changes, tables, strict=True):
            changes.table = table  # so that a star learns of a new column

    def _pending(self) -> dict[int, PostgresRows]:
        return {number: changes.take() for number, changes in enumerate(self._changes) if changes.count}

    def _end_transaction(self) -> Slice:
        """Return the rows that wait, which end a transaction. If there are none, each stream gets the position."""
        self._given_lsn = self._read_lsn or 0
        rows = self._pending() or {number: changes.take() for number, changes in enumerate(self._changes)}
        position = {
            "lsn": self._read_lsn,
            "shapes": self._shapes,
            "slot": self._slot.name,
            "slot_bytes": self._held_bytes,
        }
        return Slice(rows, position if self._replicates else {})

    @property
    def backlog(self) -> int | None:
        """About how many bytes of the server's log are yet to be read."""
        return max(self._end_lsn - self._given_lsn, 0) if self._given_lsn else None

    def confirm(self, lsn: int) -> None:
        """Let the server drop its log up to a position that has been committed."""
        self._committed_lsn = max(self._committed_lsn, lsn)
        if self._wire and self._wire.is_receiving and self._read_lsn is not None:
            with contextlib.suppress(psycopg.Error):  # the next read finds the connection lost
                self._wire.report(self._read_lsn, self._committed_lsn)

    def close(self) -> None:
        self._session.close()
        if self._wire:
            self._wire.close()
            self._wire = None


def _checked(table: catalog.Table | None, stream: Wanted) -> catalog.Table:
    """Return a table, if it still has what the stream reads."""
    name, hint = stream.address.name, "Undo that, or start over: ubik reset CHECKPOINT --sinks"
    if not table:
        raise UbikError("SOURCE_CHANGED", f"The table {name} is gone.", hint)
    if gone := {*stream.columns} - {*HIDDEN} - {column.name for column in table.columns}:
        message = f"{name} no longer has the column {min(gone)}."
        raise UbikError("SOURCE_CHANGED", message, "Leave it out of the query, and run with evolve=True (--evolve).")
    folded = [fold(column.name) for column in table.columns]
    if twins := [column for column in stream.columns if folded.count(fold(column)) > 1]:
        message = f"{name} has several columns that are spelled like {twins[0]}, and DuckDB ignores case."
        raise UbikError("SOURCE_ERROR", message, "Rename one of them.")
    if stream.key is None:
        return table
    if table.objection:
        raise table.objection
    if table.key != stream.key:
        raise UbikError("SOURCE_CHANGED", f"The key of {name} has changed.", hint)
    if generated := [each.name for each in table.columns if each.is_generated and each.name in stream.columns]:
        message = f"The column {generated[0]} of {name} is generated, so its changes are not published."
        raise UbikError("SOURCE_ERROR", message, "Compute it in the query.")
    return table
