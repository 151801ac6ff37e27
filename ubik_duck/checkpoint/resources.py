"""The threads and the memory of the database that holds a job's state."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

import duckdb

from ..duck.engine import Connection, run, value

_CACHE_BYTES = 192 * 2**20


class Resources:
    def __init__(self, con: Connection, *, is_limited: bool) -> None:
        self._con, self.is_limited = con, is_limited
        self._threads, self._has_several = value(con, "SELECT current_setting('threads')"), True
        self._readers, self._lock = 0, threading.Lock()
        self._most = value(con, "SELECT parse_formatted_bytes(current_setting('memory_limit'))")
        if is_limited:  # DuckDB's allocator and its unmanaged buffers take about an eighth more
            self._limit(self._most * 7 // 8)

    def use_threads(self, *, several: bool) -> None:
        """Choose between all threads and one. Waking the others costs a small statement a third more."""
        if several != self._has_several:
            run(self._con, f"SET threads = {self._threads if several else 1}")
            self._has_several = several

    def trim_cache(self) -> None:
        """Between commits, drop most of the file's blocks from memory, where DuckDB would keep all that it has written.

        Only a lower limit makes it do so. No reader may run under that.
        """
        used = (
            "SELECT sum(memory_usage_bytes) FILTER (tag = 'BASE_TABLE'), sum(memory_usage_bytes) FROM duckdb_memory()"
        )
        ((cached, total),) = run(self._con, used)
        with self._lock:
            if cached > _CACHE_BYTES and not (self.is_limited or self._readers):
                with contextlib.suppress(duckdb.OutOfMemoryException):  # the rest is in use
                    self._limit(total - cached + _CACHE_BYTES // 2)
                self._limit(self._most)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Count another thread as a reader meanwhile."""
        with self._lock:
            self._readers += 1
        try:
            yield
        finally:
            with self._lock:
                self._readers -= 1

    def _limit(self, size: int) -> None:
        run(self._con, f"SET memory_limit = '{size}B'")
