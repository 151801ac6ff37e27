"""Reads a blocking iterator ahead on a thread, so that the driver can commit while it is silent."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Iterator
from typing import Any

from ..errors import UbikError, describe

_END = object()


class Prefetcher:
    def __init__(self, items: Iterator[Any], capacity: int) -> None:
        self._queue: queue.Queue[Any] = queue.Queue(capacity)
        self._stopped = threading.Event()
        self._failure: BaseException | None = None
        self.ended = False
        threading.Thread(target=self._draw, args=(items,), name="ubik-source", daemon=True).start()

    def _draw(self, items: Iterator[Any]) -> None:
        try:
            for item in items:
                if not self._put(item):
                    return
        except BaseException as error:
            self._failure = error
        self._put(_END)

    def _put(self, item: Any) -> bool:
        while not self._stopped.is_set():
            with contextlib.suppress(queue.Full):
                self._queue.put(item, timeout=0.1)
                return True
        return False

    def take(self, most: int, wait: float) -> list[Any]:
        """Return the items that are ready, after waiting at most `wait` seconds for the first."""
        items: list[Any] = []
        with contextlib.suppress(queue.Empty):
            while len(items) < most and not self.ended:
                item = self._queue.get(timeout=0.002 if items else wait)
                if item is not _END:
                    items.append(item)
                elif self._failure and items:
                    self._queue.put(_END)
                    break
                else:
                    self.ended = True
        if self.ended and self._failure:
            message = f"The source raised {type(self._failure).__name__}: {describe(self._failure)}"
            raise UbikError("SOURCE_ERROR", message, "Results so far were delivered.") from self._failure
        return items

    def stop(self) -> None:
        self._stopped.set()
