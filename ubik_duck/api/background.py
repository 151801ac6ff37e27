"""Jobs that run on a thread of their own."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator

from ..errors import UbikError
from ..job.plan import JobPlan
from ..runtime.run import Run

_POLL_SECONDS = 0.005
_IDLE_ROUNDS = 3  # two may have begun before a call of `wait`: one in the driver, and one in a reader
_running: set[Background] = set()


class Background:
    """Takes a job's steps until they end. `close` stops the job."""

    def __init__(self, job: JobPlan, steps: Iterator[object], close: Callable[[], None]) -> None:
        self.job, self._close = job, close
        self._thread = threading.Thread(target=self._work, args=[steps], name="ubik-job", daemon=True)

    def start(self, is_open: Callable[[], bool]) -> None:
        """Take the checkpoint over from any other job of this process, and return once it is open or has failed."""
        if earlier := holder(self.job.options.checkpoint):
            earlier.stop()
        _running.add(self)
        self._thread.start()
        self._await(lambda: is_open() or self.job.options.standby, None)

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def _work(self, steps: Iterator[object]) -> None:
        try:
            for _ in steps:
                pass
        except Exception as error:  # the stream keeps it, and `wait` raises it
            if threading.main_thread().is_alive():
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

    def stop(self) -> None:
        self._close()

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
