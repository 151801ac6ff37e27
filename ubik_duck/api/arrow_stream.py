"""Carries errors and Ctrl-C across an Arrow C stream, which by itself passes only an error's text."""

from __future__ import annotations

import _thread
import itertools
import signal
import threading
from collections.abc import Iterable, Iterator
from typing import TypeVar

import pyarrow as pa

from ..errors import UbikError

T = TypeVar("T")
_FILLERS = 10_000  # DuckDB looks for a signal every few dozen chunks


def without_traceback(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Yield the batches, and raise our errors with no traceback, as pyarrow would bury the message in that."""
    try:
        yield from batches
    except UbikError as error:
        raise error.with_traceback(None) from None


def passing_on_interrupt(items: Iterator[T], filler: T) -> Iterator[T]:
    """Return the items, with Ctrl-C passed on to DuckDB.

    Arrow would report a KeyboardInterrupt as an unknown error, so the signal is sent again for DuckDB to find.

    Any Python code would take the signal first. So built-in iterators, which run none, send it and then give DuckDB
    fillers until it notices.
    """
    interrupts: list[BaseException] = []

    def until_interrupted() -> Iterator[T]:
        try:
            yield from items
        except (KeyboardInterrupt, RuntimeError) as error:  # within a query of our own, DuckDB wraps it
            is_interrupt = KeyboardInterrupt in (type(error), type(error.__cause__))
            if not (is_interrupt and threading.current_thread() is threading.main_thread()):
                raise
            interrupts.append(error)

    def stages() -> Iterator[Iterable[T]]:
        yield until_interrupted()
        if interrupts:
            send_signal: Iterable[T] = filter(None, map(_thread.interrupt_main, [signal.SIGINT]))
            yield itertools.chain(send_signal, itertools.repeat(filler, _FILLERS))
            raise interrupts.pop()  # the rows must not seem to have ended

    return itertools.chain.from_iterable(stages())
