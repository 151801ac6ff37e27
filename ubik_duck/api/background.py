"""Jobs that run on a thread of their own."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator

from ..checkpoint.identity import mismatch
from ..errors import UbikError
from ..job.plan import JobPlan
from ..runtime.run import Run

_POLL_SECONDS = 0.005
_IDLE_ROUNDS = 3  # two may have begun before a call of `wait`: one in the driver, and one in a reader
_running: set[Background] = set()


class Background:
    """Takes a job's steps until they end. `stop` stops the job."""

    def __init__(
        self, job: JobPlan, steps: Iterator[object], stop: Callable[[], None], is_open: Callable[[], bool]
    ) -> None:
        self.job, self.stop, self._is_open = job, stop, is_open
        self._thread = threading.Thread(target=self._work, args=[steps], name="ubik-job", daemon=True)

    def start(self) -> None:
        """Take the checkpoint over from any other job of this process, and return once it is open or has failed."""
        if earlier := holder(self.job.options.checkpoint):
            if not (self.job.options.evolve or self.job.record.has_query_of(earlier.job.record)):
                advice = "Or add evolve=True. The other job is still running."
                raise mismatch(self.job.options.checkpoint, self.job.record.difference(earlier.job.record), advice)
            earlier.stop()
        _running.add(self)
        self._thread.start()
        self._await(lambda: self._is_open() or self.job.options.standby, None)

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def _work(self, steps: Iterator[object]) -> None:
        try:
            for _ in steps:
                pass
        except Exception as error:  # the stream keeps it, and `wait` raises it
            if self._is_open() and threading.main_thread().is_alive():
                warnings.warn(f"A job in the background has failed. {error}", stacklevel=1)
        finally:
            _running.discard(self)

    def wait(self, run: Run | None, timeout: float | None) -> bool:
        """Return whether the job has ended in time or, if it follows, has caught up with its sources as they are now."""
        if not (run and self.job.options.follow):
            return self._await(lambda: False, timeout)
        for source in run.job.sources:
            source.look_again()
        rounds = run.idle_rounds + _IDLE_ROUNDS
        return self._await(lambda: run.idle_rounds >= rounds, timeout)

    def _await(self, condition: Callable[[], bool], timeout: float | None) -> bool:
        began = time.monotonic()
        while self.is_alive and not condition():
            if timeout is not None and time.monotonic() - began > timeout:
                return False
            self._thread.join(_POLL_SECONDS)
        return True

    def join(self) -> None:
        if self.is_alive and threading.current_thread() is not self._thread:
            self._thread.join()


def holder(checkpoint: str | None) -> Background | None:
    """Return the job of this process that runs on a checkpoint in the background."""
    paths = {os.path.realpath(path): each for each in list(_running) if (path := each.job.options.checkpoint)}
    return paths.get(os.path.realpath(checkpoint)) if checkpoint else None


@atexit.register
def _stop_all() -> None:
    for each in list(_running):
        with contextlib.suppress(UbikError):
            each.stop()
