"""Waiting for a sink that is unavailable."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable

from ..connectors.sink import Unavailable

_RETRY_SECONDS = 0.05
_QUIET_SECONDS = 2.0  # a reader's glance at a table is not worth a warning


class Outage:
    """Tries again, and says once for each outage that it does. After `patience` seconds of waiting it gives up."""

    def __init__(self, stop: threading.Event, warn: Callable[[str], None], patience: float = math.inf) -> None:
        self._stop, self._warn, self._patience = stop, warn, patience
        self._began: float | None = None
        self._retry_at, self._has_warned = 0.0, False

    def attempt(self, action: Callable[[], None], *, wait: bool) -> bool:
        """Whether the action was done. With `wait`, only a stop keeps it from that."""
        deadline = time.monotonic() + self._patience
        while True:
            if (tried := time.monotonic()) >= self._retry_at:
                try:
                    action()
                except Unavailable as error:
                    if time.monotonic() > deadline and wait:
                        raise
                    self._note(error, tried)
                else:
                    self._began, self._has_warned = None, False
                    return True
            if not wait or self._stop.wait(_RETRY_SECONDS):
                return False

    def _note(self, error: Unavailable, tried: float) -> None:
        now = time.monotonic()
        self._retry_at = now + max(_RETRY_SECONDS, now - tried)  # the job keeps at least half of its time
        self._began = tried if self._began is None else self._began
        if now - self._began > _QUIET_SECONDS and not self._has_warned:
            self._has_warned = True
            self._warn(f"{error.message} Results wait, and are delivered when the sink is back.")
