"""The source of one table. All of a job's in one database take their chunks from one `Replication`."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ....errors import UbikError
from ....formats.changes import ChangeFormat
from ....formats.payloads import Payload
from ....options import Options
from ...source import Chunk, Position, ReadContext, Source, Stretch
from ..address import PostgresTarget, target
from ..session import Session, check_parameters
from . import catalog
from .pgoutput import Changes
from .replication import Replication, Slice, Wanted


def open_table(rest: str, options: Options, shared: dict[str, Any]) -> Source:
    """Return a table's source. A run that has no checkpoint and does not follow needs only its rows."""
    address, replicates = target(rest), bool(options.checkpoint or options.follow)
    check_parameters(address.parameters)
    with (
        contextlib.closing(Session(address.name, address.parameters, "SOURCE_ERROR")) as session,
        session.transaction(),
    ):
        if not (table := catalog.describe(session, address)):
            raise UbikError("SOURCE_ERROR", f"There is no table {address.name}.", "Check table=SCHEMA.NAME.")
        if replicates:
            catalog.require_replication(session)
            if table.objection:
                raise table.objection
        group = f"postgresql {catalog.database_id(session)} {replicates}"
    database: _Database = shared.setdefault(group, _Database(options))
    if database.options.follow != options.follow:
        message = "The tables of one database share a slot, so either all follow or none."
        raise UbikError("USAGE", message, "Give them the same follow, or pass this one in tables.")
    return TableSource(address, table, ChangeFormat("postgresql", table.key) if replicates else None, group, database)


class _Database:
    """Hands each slice's rows to their streams. It reads no further until all have taken theirs."""

    def __init__(self, options: Options) -> None:
        self.options, self.count = options, 0
        self.replication: Replication | None = None
        self.is_caught_up = False
        self._joined: dict[int, tuple[Wanted, Position]] = {}
        self._waiting = collections.defaultdict[int, collections.deque[Chunk | None]](collections.deque)
        self._slices: Iterator[Slice | None] = iter(())

    def chunks(self, number: int, wanted: Wanted, position: Position, context: ReadContext) -> Iterator[Chunk | None]:
        if number in self._joined:  # the job reads again from its last commit
            self.close()
        self._joined[number] = wanted, position
        while len(self._joined) < self.count:
            yield None
        if not self.replication:
            streams, positions = zip(*(self._joined[each] for each in range(self.count)), strict=True)
            latest = max(positions, key=lambda each: each.get("lsn", 0))
            self.replication = Replication(streams, latest, self.options, context)
            self._slices = self.replication.slices()
        while any(self._waiting.values()) or self._read_on():
            chunk = self._waiting[number].popleft() if self._waiting[number] else None
            yield replace(chunk, is_partial=True) if chunk and any(map(any, self._waiting.values())) else chunk

    def _read_on(self) -> bool:
        """Queue the next slice, or a pause for every stream. Return whether there was either."""
        for found in self._slices:
            self.is_caught_up = found is None
            for number, (wanted, _) in self._joined.items():
                if found is None:
                    self._waiting[number].append(None)
                elif rows := found.rows.get(number):
                    places, is_partial = (Stretch(f"{wanted.address.table}, change "),), found.position is None
                    self._waiting[number].append(Chunk(rows, found.position or {}, places, is_partial=is_partial))
            return True
        return False

    def close(self) -> None:
        """Stop reading. The streams may then begin again, each from its position."""
        if self.replication:
            self.replication.close()
        self.replication, self._slices = None, iter(())
        self._joined.clear()
        self._waiting.clear()


class TableSource(Source):
    """Its position has the end of the last transaction read. A stream that had no row in that may have an earlier one."""

    is_remote = True

    def __init__(
        self,
        address: PostgresTarget,
        table: catalog.Table,
        changes: ChangeFormat | None,
        group: str,
        database: _Database,
    ) -> None:
        self.name, self.changes, self.group = address.name, changes, group
        self._address, self._table, self._database, self._number = address, table, database, database.count
        database.count += 1

    def sample(self) -> Iterator[Payload]:
        yield Changes(self._table, ()).take()

    def read(self, position: Position, context: ReadContext) -> Iterator[Chunk | None]:
        columns = [column.name for column in self._table.columns] if context.columns is None else context.columns
        wanted = Wanted(self._address, self.changes.key if self.changes else None, columns)
        return self._database.chunks(self._number, wanted, position, context)

    def origin(self, position: Position) -> Position | None:
        return None

    def partitions(self, quiet: bool) -> dict[int, bool]:
        return {0: self._database.is_caught_up}

    def remaining(self, position: Position) -> int | None:
        replication = self._database.replication
        return replication.backlog if replication and not self._number else None  # the tables share it

    def committed(self, position: Position) -> None:
        if self._database.replication and "lsn" in position:
            self._database.replication.confirm(position["lsn"])

    def close(self) -> None:
        self._database.close()
