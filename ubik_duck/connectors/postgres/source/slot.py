"""A job's replication slot, and the publication that names its tables."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Collection, Generator
from typing import Any, NamedTuple

import psycopg

from ....duck.quoting import commas
from ....errors import UbikError
from ...source import Position
from ..address import target
from ..session import Session, digest
from .catalog import Table
from .wire import Wire

_STATE = """SELECT wal_status = 'lost', (confirmed_flush_lsn - '0/0')::bigint, (pg_current_wal_lsn() - restart_lsn)::bigint
    FROM pg_replication_slots WHERE slot_name = $1"""
_MEMBERS = "SELECT prrelid, r.oid FROM pg_publication_rel r JOIN pg_publication p ON p.oid = prpubid WHERE pubname = $1"


class SlotState(NamedTuple):
    is_lost: bool
    confirmed: int
    held_bytes: int | None  # of the server's log


def lsn_text(lsn: int) -> str:
    return f"{lsn >> 32:X}/{lsn & 0xFFFFFFFF:X}"


class Slot:
    """Its methods need the session to be in a transaction."""

    def __init__(self, session: Session, job: str | None, tables: Collection[Table] = ()) -> None:
        """Without a job's id it ends with its connection, and shares a publication with any other of those tables."""
        self._session, self.is_temporary = session, job is None
        database = session.value("SELECT oid FROM pg_database WHERE datname = current_database()")
        self.name = f"ubik_{job or uuid.uuid4().hex}_{database}"
        self.publication = self.name if job else f"ubik_{digest(repr(sorted({each.name for each in tables})))}"

    def state(self) -> SlotState | None:
        return next((SlotState(*row) for row in self._session.rows(_STATE, self.name)), None)

    def members(self) -> dict[int, int]:
        """Return for each table in the publication a number that changes if it is taken out and put back."""
        return dict(self._session.rows(_MEMBERS, self.publication))

    def publish(self, tables: Collection[Table]) -> None:
        if self.members().keys() == {table.oid for table in tables}:
            return
        names = commas(sorted({table.name for table in tables}))
        statements = (
            f"DROP PUBLICATION IF EXISTS {self.publication}; "
            f"CREATE PUBLICATION {self.publication} FOR TABLE {names} WITH (publish_via_partition_root);"
        )
        try:
            self._session.run(statements)
        except psycopg.errors.InsufficientPrivilege as error:
            message = f"The job may not publish the changes of {names}: {error.diag.message_primary}."
            raise UbikError(
                "SOURCE_ERROR", message, f"As a superuser, run this, and then the job: {statements}"
            ) from None

    def drop(self) -> None:
        self._session.run(
            "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = $1", self.name
        )

    def create(self, wire: Wire, pause: float) -> Generator[None, None, int]:
        """Make the slot, and give the wire's transaction its snapshot. Return where in the log that stands."""
        command = f"CREATE_REPLICATION_SLOT {self.name} {'TEMPORARY' * self.is_temporary} LOGICAL pgoutput USE_SNAPSHOT"
        _, start, *_ = yield from wire.wait_for(command, pause)
        high, low = (start or b"").split(b"/")
        return int(high, 16) << 32 | int(low, 16)

    def follow(self, wire: Wire, lsn: int) -> None:
        options = f"proto_version '1', publication_names '{self.publication}'"
        wire.start(f"START_REPLICATION SLOT {self.name} LOGICAL {lsn_text(lsn)} ({options})")


def _session_of(rest: str) -> contextlib.closing[Any]:
    address = target(rest)
    return contextlib.closing(Session(address.name, address.parameters, "SOURCE_ERROR"))


def release(rest: str, job: str, position: Position) -> list[str]:
    """Drop a job's slot, and its publication unless that is another role's. Return the slot, if there was one."""
    try:
        with _session_of(rest) as session, session.transaction():
            slot = Slot(session, job)
            dropped = [f"the slot {slot.name}"] if slot.state() else []
            slot.drop()
            if session.rows(
                "SELECT 1 FROM pg_publication WHERE pubname = $1 AND pg_has_role(pubowner, 'usage')", slot.name
            ):
                session.run(f"DROP PUBLICATION {slot.name}")
            return dropped
    except UbikError as error:
        statement = (
            f"SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name LIKE 'ubik_{job}_%';"
        )
        fix = "A checkpoint has no password, so give it in PGPASSWORD." if "password" in error.message else error.hint
        hint = f"{fix} Or delete the checkpoint yourself, and run: {statement}"
        raise UbikError(error.code, error.message, hint) from None


def slot_bytes(rest: str, job: str) -> int | None:
    """Return how much log a job's slot holds now, if the server tells."""
    with contextlib.suppress(UbikError), _session_of(rest) as session, session.transaction():
        return state.held_bytes if (state := Slot(session, job).state()) else None
    return None
