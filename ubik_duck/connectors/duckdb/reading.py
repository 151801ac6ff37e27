"""Opens a user's DuckDB file for a moment, to read it, whoever else in this process has it open."""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Iterator

import duckdb

from ... import disk
from ...duck.engine import Connection, open_connection, run, without_progress_bar
from ...duck.quoting import ident, literal
from ...errors import UbikError
from ..retry import Unavailable
from .sink import SESSION, connect_shared


@contextlib.contextmanager
def opened(path: str, **settings: object) -> Iterator[Connection]:
    """Yield a connection that sees one snapshot of the file. `settings` hold unless this process is writing to it."""
    if not os.path.isfile(path):
        raise UbikError("SOURCE_ERROR", f"There is no DuckDB file {path}.", "Write duckdb://FILE/TABLE.")
    with contextlib.ExitStack() as stack:
        try:
            try:
                con = stack.enter_context(_read_only(path, settings))
            except duckdb.Error as error:
                if "handle conflict" not in str(error):
                    raise
                con = stack.enter_context(connect_shared(path, "SOURCE_ERROR"))
        except duckdb.Error as error:
            if not disk.is_in_use(error):
                raise
            hint = "Close that connection, or keep it open only while it writes."
            raise Unavailable("SOURCE_ERROR", f"{path} is locked by another connection.", hint) from error
        run(without_progress_bar(con), f"{SESSION}; BEGIN TRANSACTION READ ONLY")
        yield con


@contextlib.contextmanager
def _read_only(path: str, settings: dict[str, object]) -> Iterator[Connection]:
    stem = os.path.basename(path).lstrip(".").partition(".")[0]  # by which a view may name its tables
    name = ident(f"{stem}_db" if stem.lower() in ("", "main", "memory", "system", "temp") else stem)
    with open_connection(**settings) as con:
        run(con, f"ATTACH {literal(path)} AS {name} (TYPE duckdb, READ_ONLY); USE {name}")
        try:
            yield con
        finally:
            con.close()
            _lock_again(path)


def _lock_again(path: str) -> None:
    """Give this process's other readers of the file their lock back, which closing any descriptor of it drops."""
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            is_same = os.path.samestat(os.fstat(descriptor), os.stat(path))
            if is_same and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
