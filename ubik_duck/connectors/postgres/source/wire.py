"""A connection on which PostgreSQL sends a table's rows, or a slot's changes."""

from __future__ import annotations

import contextlib
import select
import struct
from collections.abc import Generator

import psycopg
from psycopg import pq

from ..session import Session

_SETTINGS = """SET TimeZone = 'GMT'; SET DateStyle = 'ISO, YMD'; SET IntervalStyle = 'postgres'; SET bytea_output = 'hex';
    SET extra_float_digits = 3; SET row_security = off; SET statement_timeout = 0;
    SET idle_in_transaction_session_timeout = 0"""
_MOST_BYTES = 16 * 2**20


class Wire:
    def __init__(self, session: Session, *, replicates: bool) -> None:
        self._con = session.connect(**{"replication": "database"} if replicates else {})
        self.is_receiving = self.is_drained = False
        self.run(_SETTINGS)

    def run(self, sql: str) -> None:
        self._con.execute(sql)

    def wait_for(self, sql: str, pause: float) -> Generator[None, None, list[bytes | None]]:
        """Run statements that may wait for other sessions, and yield meanwhile. Return the first row of the last."""
        con, row = self._con.pgconn, list[bytes | None]()
        con.send_query(sql.encode())
        while True:
            while con.flush() or con.is_busy():
                if not select.select([con.socket], [], [], pause)[0]:
                    yield None
                con.consume_input()
            if not (result := con.get_result()):
                return row
            self._check(result)
            row = [result.get_value(0, column) for column in range(result.nfields if result.ntuples else 0)]

    def start(self, command: str) -> None:
        """Run a COPY or a START_REPLICATION, whose messages are then to be received."""
        self._check(self._con.pgconn.exec_(command.encode()))
        self.is_receiving = True

    def receive(self, most: int, wait: float) -> list[bytes]:
        """Return the messages that have come, after waiting so long for the first."""
        con, found, size, has_asked = self._con.pgconn, list[bytes](), 0, False
        self.is_drained = False
        while len(found) < most and size < _MOST_BYTES:
            length, data = con.get_copy_data(1)
            if length > 0:
                found.append(bytes(data))
                size, has_asked = size + length, False
            elif length < 0:
                self.is_receiving = False
                while result := con.get_result():
                    self._check(result)
                break
            elif has_asked and (found or not select.select([con.socket], [], [], wait)[0]):
                self.is_drained = True
                break
            else:
                con.consume_input()
                has_asked = True
        return found

    def _check(self, result: pq.abc.PGresult) -> None:
        if result.status == pq.ExecStatus.FATAL_ERROR:
            has_state = result.error_field(pq.DiagnosticField.SQLSTATE)
            raise (
                psycopg.errors.error_from_result(result)
                if has_state
                else psycopg.OperationalError(result.get_error_message())
            )

    def report(self, received: int, committed: int, *, asks: bool = False) -> None:
        """Tell the server how far the log has been read, and how far it may be dropped. It answers if the job `asks`."""
        self._con.pgconn.put_copy_data(struct.pack("!cQQQQ?", b"r", received, committed, committed, 0, asks))
        self._con.pgconn.flush()

    def close(self) -> None:
        if self._con.pgconn.transaction_status == pq.TransactionStatus.ACTIVE and not self.is_receiving:
            with contextlib.suppress(psycopg.Error):  # or else the server would go on waiting, and hold the slot
                self._con.cancel_safe(timeout=1)
        self._con.close()
