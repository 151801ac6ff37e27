"""A connection to PostgreSQL that is made again when it is lost, and what its errors mean."""

from __future__ import annotations

import contextlib
import difflib
import hashlib
import os
import re
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import psycopg

from ...duck.quoting import ident
from ...errors import UbikError, describe
from ..retry import Unavailable
from ..sink import RESULTS_KEPT

_DEFAULTS = {
    "fallback_application_name": "ubik-duck",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "30000",
}
_CONNECT_SECONDS = "5"
_PROBE_SECONDS = 5.0

# All is local to the transaction, which may be all that a pooler lets us keep.
_BEGIN = """
    BEGIN ISOLATION LEVEL READ COMMITTED;  -- so that what is read after a lock is as its last holder left it
    SET LOCAL lock_timeout = '1s';
    SET LOCAL idle_in_transaction_session_timeout = '60s';  -- frees the locks of a client whose machine is gone
    SET LOCAL tcp_keepalives_idle = 10; SET LOCAL tcp_keepalives_interval = 5; SET LOCAL tcp_keepalives_count = 3;
    SET LOCAL TimeZone = 'GMT'; SET LOCAL DateStyle = 'ISO, YMD'; SET LOCAL IntervalStyle = 'postgres';
    SET LOCAL extra_float_digits = 3; SET LOCAL array_nulls = on; SET LOCAL jit = off;
    SELECT set_config('work_mem', '32MB', true) WHERE pg_size_bytes(current_setting('work_mem')) < 32 * 2 ^ 20;
    SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'"""

# libpq gives no SQLSTATE for a failure to connect.
_LASTING_REFUSAL = re.compile(
    "password|authentication failed|pg_hba|does not exist|permission denied|not permitted|invalid|certificate"
    "|does not support SSL|definition of service|service file"
)
# SQLSTATEs: a lost connection, a deadlock, a shutdown, a lock or a slot that is held, a timeout, and a standby after a failover.
_PASSING = ("08", "40", "57P", "55P03", "55006", "25P03", "25006")
_HINTS = {
    "42501": "Grant the role that right, and run again.",
    "22": "Give the column a type that holds the value, as text does any time or JSON, and run again.",
    "23505": "Drop that constraint, or make it DEFERRABLE if rows clash only while they are updated, and run again.",
    "23": "Drop or change that constraint, or give the column a default, and run again.",
}
_USUAL_HINT = "Fix the table or the server, and run again."
# SQLSTATEs that one row can cause: a value, a constraint, a size, or an exception that a trigger raises.
_OF_A_ROW = ("22", "23", "54000", "P0001")


class Rejection(NamedTuple):
    """An error that may be the fault of one row."""

    state: str
    column: str | None  # quoted
    cause: str
    hint: str


def check_parameters(parameters: Mapping[str, str]) -> None:
    """Refuse a parameter that libpq does not know. It is not quoted, as it may be the rest of a password with an &."""
    known = [option.keyword.decode() for option in psycopg.pq.Conninfo.get_defaults()]
    for name in parameters:
        if name not in known:
            near = difflib.get_close_matches(name, known, 1, 0.8)
            hint = f"Did you mean {near[0]}?" if near else "Write table=SCHEMA.NAME for a schema, and %26 for an &."
            raise UbikError("USAGE", "The PostgreSQL address has a parameter that libpq does not know.", hint)


def digest(text: str) -> str:
    """Return a hash that is short enough for a name, and in hexadecimal for a bigint."""
    return hashlib.sha256(text.encode()).hexdigest()[:15]


class Session:
    """A connection whose statements run within `transaction`.

    Their parameters are $1, $2 and so on, so a name may have a %.
    """

    def __init__(self, address: str, parameters: Mapping[str, str], code: str = "SINK_ERROR") -> None:
        self._address, self._parameters, self._code = address, parameters, code
        self._con: psycopg.Connection[Any] | None = None

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Hold a transaction. After any failure the connection is closed, which rolls back."""
        self._con = self._con or self.connect()
        try:
            with self._watched(self._con):
                self.run(_BEGIN)
                yield
                self.run("COMMIT")
        except BaseException as error:
            self.close()
            if isinstance(error, psycopg.Error):
                raise self.translated(error) from None
            raise

    @contextlib.contextmanager
    def _watched(self, con: psycopg.Connection[Any]) -> Iterator[None]:
        """Cut the connection off if the server stops answering new ones too. A statement may rightly take long."""
        done = threading.Event()

        def watch(line: socket.socket) -> None:
            while not done.wait(_PROBE_SECONDS):
                try:
                    self._open().close()
                except psycopg.errors.ConnectionTimeout:
                    with contextlib.suppress(OSError):
                        line.shutdown(socket.SHUT_RDWR)
                except psycopg.Error:
                    pass  # a refusal is an answer

        with socket.socket(fileno=os.dup(con.fileno())) as line:
            threading.Thread(target=watch, args=(line,), name="ubik-postgres", daemon=True).start()
            try:
                yield
            finally:
                done.set()

    def _open(self, **more: str) -> psycopg.Connection[Any]:
        timeout = {"connect_timeout": os.environ.get("PGCONNECT_TIMEOUT", _CONNECT_SECONDS)}
        settings: dict[str, Any] = {**_DEFAULTS, **timeout, **self._parameters, **more, "client_encoding": "UTF8"}
        return psycopg.connect(autocommit=True, prepare_threshold=None, cursor_factory=psycopg.RawCursor, **settings)

    def connect(self, **more: str) -> psycopg.Connection[Any]:
        """Return a new connection, with `more` of libpq's parameters."""
        try:
            return self._open(**more)
        except (psycopg.Error, UnicodeError) as error:
            cause = describe(error).rstrip(".")
            is_passing = isinstance(error, psycopg.OperationalError) and not _LASTING_REFUSAL.search(cause)
        # Out here, so that our error does not keep psycopg's, which holds the password.
        if is_passing:
            hint = "Check the address, and that the server is up."
            raise Unavailable(self._code, f"{self._address} cannot be reached: {cause}.", hint)
        hint = "Check the address, the password, and the server's pg_hba.conf."
        raise UbikError(self._code, f"The connection to {self._address} is refused: {cause}.", hint)

    def translated(self, error: psycopg.Error) -> UbikError:
        state, cause = error.sqlstate or "", _cause(error)
        if state.startswith(_PASSING) or (not state and isinstance(error, psycopg.OperationalError)):
            hint = "Check that the server is up and takes writes, and that no other session holds the table."
            return Unavailable(self._code, f"{self._address} is unavailable: {cause}.", hint)
        hint = (
            f"{_hint(state)} {RESULTS_KEPT}" if self._code == "SINK_ERROR" else error.diag.message_hint or _USUAL_HINT
        )
        return UbikError(self._code, f"{self._address} reports: {cause}.", hint)

    def attempt(self, write: Callable[[], object], is_row_at_fault: Callable[[Rejection], bool]) -> Rejection | None:
        """Call `write`. If a row makes it fail, undo it and return the reason."""
        self.run("SAVEPOINT attempt")
        try:
            write()
        except psycopg.Error as error:
            state, column = error.sqlstate or "", error.diag.column_name
            rejection = Rejection(state, column and ident(column), _cause(error), _hint(state))
            if not state.startswith(_OF_A_ROW) or not is_row_at_fault(rejection):
                raise
            self.run("ROLLBACK TO attempt; RELEASE attempt")
            return rejection
        self.run("RELEASE attempt")
        return None

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        self.run("SAVEPOINT undone")
        yield
        self.run("ROLLBACK TO undone; RELEASE undone")

    @contextlib.contextmanager
    def without(self, *settings: str) -> Iterator[None]:
        """Turn some of the planner's methods off."""
        self.run("; ".join(f"SET LOCAL {setting} = off" for setting in settings))
        yield
        self.run("; ".join(f"SET LOCAL {setting} TO DEFAULT" for setting in settings))

    def run(self, sql: str, *parameters: object) -> int:
        """Run a statement, and return the number of rows that it changed."""
        assert self._con
        return self._con.execute(sql, parameters or None).rowcount

    def rows(self, sql: str, *parameters: object) -> list[tuple[Any, ...]]:
        assert self._con
        return self._con.execute(sql, parameters or None, binary=True).fetchall()

    def value(self, sql: str, *parameters: object) -> Any:
        return self.rows(sql, *parameters)[0][0]

    def copy(self, into: str, text: bytes) -> None:
        assert self._con
        with self._con.cursor() as cursor, cursor.copy(f"COPY {into} FROM STDIN") as copy:
            copy.write(text)

    def lock(self, name: str) -> None:
        """Take an advisory lock until the transaction has ended, and what it wrote can be seen."""
        self.run(f"SELECT pg_advisory_xact_lock({int(digest(name), 16)})")

    def close(self) -> None:
        if self._con:
            self._con.close()
            self._con = None


def _cause(error: psycopg.Error) -> str:
    said = (error.diag.message_primary, error.diag.message_detail)
    return ": ".join(filter(None, said))[:1000].rstrip(".") or describe(error).rstrip(".")


def _hint(state: str) -> str:
    return next((hint for start, hint in _HINTS.items() if state.startswith(start)), _USUAL_HINT)
