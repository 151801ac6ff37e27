"""Waiting out the outage of a server, or of a file that is locked."""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections.abc import Callable, Generator
from typing import NamedTuple, TypeVar

from ..errors import UbikError

T = TypeVar("T")


class Unavailable(UbikError):
    """A server or file cannot be reached for now. A delivery may or may not have been made, and is offered again."""


class RetryPolicy(NamedTuple):
    """How often to try again, and what to tell the user meanwhile."""

    pause: float  # the least number of seconds between two tries
    notice: str  # a sentence that follows the error's message in the warning
    quiet: float = 0.0  # how many seconds an outage may last without a warning


# A reader's glance at a table is not worth a warning.
SINK_RETRIES = RetryPolicy(0.05, "Results wait, and are delivered when the sink is back.", quiet=2.0)


class Outage:
    """The retries of one server: it spaces them, warns once for each outage, and gives up after `patience` seconds."""

    def __init__(self, policy: RetryPolicy, warn: Callable[[str], None], patience: float) -> None:
        self._policy, self._warn, self._patience = policy, warn, patience
        self._began: float | None = None
        self._retry_at = 0.0

    @property
    def is_under_way(self) -> bool:
        return self._began is not None

    def end(self) -> None:
        self._began = None
        _reported.pop(self, None)

    def failed(self, error: Unavailable) -> None:
        """Record a failure of a caller that times its own tries. Raise it if the outage has lasted too long."""
        now = time.monotonic()
        if self._began is not None and now - self._began > self._patience:
            raise error
        self._note(error, now)

    def retrying(self, action: Callable[[], T], nap: float = 0.0, *, gives_up: bool = True) -> Generator[None, None, T]:
        """Return the action's result, and yield every `nap` seconds for as long as it is `Unavailable`."""
        deadline = time.monotonic() + self._patience if gives_up else math.inf
        while True:
            if (tried := time.monotonic()) >= self._retry_at:
                try:
                    result = action()
                except Unavailable as error:
                    if time.monotonic() > deadline:
                        raise
                    self._note(error, tried)
                else:
                    self.end()
                    return result
            yield
            time.sleep(nap)

    def attempt(self, action: Callable[[], None], stop: threading.Event, *, wait: bool) -> bool:
        """Return whether the action was done. With `wait`, it is tried until then or until `stop` is set."""
        return all(wait and not stop.wait(self._policy.pause) for _ in self.retrying(action, gives_up=wait))

    def _note(self, error: Unavailable, tried: float) -> None:
        now = time.monotonic()
        self._retry_at = now + max(self._policy.pause, now - tried)  # the job keeps at least half of its time
        self._began = tried if self._began is None else self._began
        if now - self._began >= self._policy.quiet and self not in _reported:
            _reported[self] = error.message
            self._warn(f"{error.message} {self._policy.notice}")


_reported: weakref.WeakKeyDictionary[Outage, str] = weakref.WeakKeyDictionary()  # the cause of each that is under way


def reported_to(warn: Callable[[str], None]) -> list[str]:
    """Return the causes of a job's outages. The job is known by the function through which they have warned."""
    return [cause for outage, cause in list(_reported.items()) if outage._warn is warn]
