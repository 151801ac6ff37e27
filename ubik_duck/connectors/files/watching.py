"""Waits for files to change. Polling often enough for a quick answer would keep an idle job busy."""

from __future__ import annotations

import contextlib
import functools
import sys
import time
from collections.abc import Collection
from typing import Any

from ..source import POLL_SECONDS

_WATCHED_SECONDS = 0.1  # the system reports no change that another machine makes, so a wait is short even so


class Watcher:
    """A wait for changes to files, by inotify. Off Linux, and past the system's limit on watches, it is a plain pause."""

    def __init__(self) -> None:
        self._watches: set[int] = set()

    @functools.cached_property
    def _inotify(self) -> Any:
        if sys.platform == "linux":
            from inotify_simple import INotify

            with contextlib.suppress(OSError):
                return INotify()
        return None

    def watch(self, files: Collection[str], folders: Collection[str]) -> bool:
        """Watch these paths from now on. Return whether one is new, in which case a change to it may have been missed."""
        before, self._watches = self._watches, set()
        if self._inotify:
            from inotify_simple import flags

            arrivals = flags.CREATE | flags.MOVED_TO | flags.CLOSE_WRITE
            for path, events in (dict.fromkeys(files, flags.MODIFY) | dict.fromkeys(folders, arrivals)).items():
                with contextlib.suppress(OSError):
                    self._watches.add(self._inotify.add_watch(path, events))
        for watch in before - self._watches:
            with contextlib.suppress(OSError):  # it ended with its file
                self._inotify.rm_watch(watch)
        return bool(self._watches - before)

    @property
    def interval(self) -> float:
        """For how many seconds files may go without a scan."""
        return _WATCHED_SECONDS if self._watches else POLL_SECONDS

    def wait(self, seconds: float) -> bool:
        """Wait at most so long, and return whether something has changed since the last wait."""
        if self._watches:
            return bool(self._inotify.read(timeout=1000 * seconds))
        time.sleep(seconds)
        return False

    def close(self) -> None:
        if inotify := vars(self).get("_inotify"):
            inotify.close()
