"""How the command stops."""

from __future__ import annotations

import os
import signal
import threading
import time

from ..stream import Stream

_GRACE_SECONDS = 2
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Signals:
    """Handles SIGINT and SIGTERM.

    The first signal lets the job commit. If that takes long, or another comes, it ends as a crash would.
    """

    def __init__(self) -> None:
        self.stream: Stream | None = None
        self.status = 0
        read_end, write_end = os.pipe()
        os.set_blocking(write_end, False)
        signal.set_wakeup_fd(write_end)
        threading.Thread(target=self._end_after_grace, args=(read_end,), name="ubik-signals", daemon=True).start()
        for number in _STOP_SIGNALS:
            signal.signal(number, self._handle)

    def _handle(self, number: int, _: object) -> None:
        if self.status or not self.stream:
            os._exit(self.status or 128 + number)
        self.status = 128 + number
        self.stream._stop.set()

    @staticmethod
    def _end_after_grace(wakeup: int) -> None:
        """Exit a moment after a signal.

        It is a thread's work, because Python runs a handler only once a blocking library call has returned.
        """
        while (number := os.read(wakeup, 1)[0]) not in _STOP_SIGNALS:
            pass
        time.sleep(_GRACE_SECONDS)
        os._exit(128 + number)
