"""A running job's answers to its readers. They are read from DuckDB's snapshots, so neither side waits for the other."""

from __future__ import annotations

import contextlib
import os
import tempfile
import threading
import time
from collections.abc import Callable
from typing import IO

import duckdb

from ..checkpoint import channel
from ..checkpoint.copying import write_copy
from ..checkpoint.store import Store
from ..duck.results import Results
from ..errors import describe, translate
from .state import State
from .views import Views

_SHARE = 0.03  # of the time, that may go into computing one view
_BURST_SECONDS = 0.25  # of such work that can be saved up, so that a reader who seldom asks gets the last commit
_KEPT_SECONDS = 10.0  # for which an answer that nobody asks for stays in memory
_NO_COMMIT = -1.0


class _SharedAnswer:
    """One view. It is computed again if there has been a commit since, unless that would exceed its share of time."""

    def __init__(self, state: State, read: Callable[[Store], Results]) -> None:
        self._state, self._store, self._read = state, state.store, read
        self._lock = threading.Lock()
        self._answer = b""
        self._commit: float | None = _NO_COMMIT  # the time of the one that the answer is as of
        self._asked_at, self._rests_until = time.monotonic(), 0.0
        self._snapshot: Store | None = None  # the last that was read
        self._is_closed = False

    def get(self) -> bytes:
        """Empty once the job has stopped, which sends the reader to the file."""
        with self._lock:
            self._asked_at = began = time.monotonic()
            is_current = self._commit == self._store.progress.committed_at
            is_good_enough = self._answer and (is_current or began < self._rests_until)
            if not is_good_enough and not self._is_closed:
                self._answer, self._commit = self._compute()
                rested_since = max(self._rests_until, began - _BURST_SECONDS / _SHARE)
                self._rests_until = rested_since + (time.monotonic() - began) / _SHARE
            return b"" if self._is_closed else self._answer

    def _compute(self) -> tuple[bytes, float | None]:
        """Whatever goes wrong is the reader's to hear of, and never the job's."""
        try:
            with self._state.held_still(), self._store.last_commit() as self._snapshot:
                return channel.encode(self._read(self._snapshot)), self._snapshot.progress.committed_at
        except Exception as error:
            return channel.encode(translate(error, "RUNTIME_ERROR")), _NO_COMMIT

    @property
    def is_unused(self) -> bool:
        return not self._lock.locked() and time.monotonic() > max(self._asked_at + _KEPT_SECONDS, self._rests_until)

    def close(self) -> None:
        """Stop answering, and wait until nothing reads the checkpoint."""
        self._is_closed = True
        while not self._lock.acquire(timeout=0.01):
            if self._snapshot:
                with contextlib.suppress(duckdb.Error):
                    self._snapshot.con.interrupt()
        self._answer = b""
        self._lock.release()


class Server:
    """`start` it once the checkpoint is open for writing, and `close` it before the checkpoint."""

    def __init__(self, state: State) -> None:
        self._checkpoint, self._state, self._views = state.store.path, state, Views(state)
        self._answers: dict[str, _SharedAnswer] = {}
        self._lock, self._copying = threading.Lock(), threading.Lock()
        self._listener: channel.Listener | None = None

    def start(self, warn: Callable[[str], None]) -> None:
        if not self._checkpoint:
            return
        try:
            with self._lock:
                self._listener = channel.Listener(self._checkpoint, self._answer, self._forget_unused)
        except OSError as error:
            socket = channel.socket_path(self._checkpoint)
            warn(f"This job cannot be read while it runs, because {socket} cannot be made: {describe(error)}")

    def _copy(self) -> bytes | IO[bytes]:
        """Return a copy of the last commit, as an open file that has no name."""
        state = self._state
        try:
            with self._copying, tempfile.TemporaryDirectory(dir=f"{self._checkpoint}.tmp") as folder:
                if not self._listener:
                    return b""
                with state.held_still(), state.store.last_commit() as snapshot:
                    write_copy(snapshot, path := os.path.join(folder, "copy.duckdb"), state.show_shards(snapshot))
                return open(path, "rb")
        except Exception as error:  # it is the reader's to hear of, and never the job's
            return channel.encode(translate(error, "RUNTIME_ERROR"))

    def _answer(self, view: str) -> bytes | IO[bytes]:
        if view == channel.COPY:
            return self._copy()
        with self._lock:
            if not self._listener:
                return b""
            if view not in self._answers:
                self._answers = self._answers | {
                    view: _SharedAnswer(self._state, lambda store: self._views.read(store, view))
                }
            answer = self._answers[view]
        return answer.get()

    def _forget_unused(self) -> None:
        with self._lock:
            self._answers = {view: answer for view, answer in self._answers.items() if not answer.is_unused}

    def close(self) -> None:
        with self._copying, self._lock:
            listener, self._listener = self._listener, None
        if listener:
            listener.close()
        for answer in self._answers.values():
            answer.close()
