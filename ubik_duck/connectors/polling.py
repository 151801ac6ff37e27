"""What the sources have in common that look at a table from time to time, and tell what has changed."""

from __future__ import annotations

import hashlib
import math
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import pyarrow as pa

from ..duck.engine import integers
from ..duck.typed_table import TypedTable
from ..errors import UbikError
from ..formats.changes import CHANGE, HIDDEN, TRUNCATE, ChangeFormat
from ..formats.payloads import CHUNK_ROWS, Payload, TypedRows, Unreadable
from ..options import Options
from ..schema.inference import Observer
from .retry import Outage, RetryPolicy
from .source import POLL_SECONDS, Chunk, Position, ReadContext, Source, Stretch

T = TypeVar("T")
Chunks = Iterator[Chunk | None]

_RETRIES = RetryPolicy(0.05, "The job waits, and reads on when it can.", quiet=2.0)


def fingerprint(facts: object) -> str:
    """Return a digest of plain values, for a position."""
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class _ChangeRows(TypedRows):
    """A payload of CHANGE and the columns that are read. It shows all of the table's, so that a star sees a new one."""

    shown: Mapping[str, str] = field(default_factory=dict)

    def show(self, observer: Observer, lines: object = None) -> None:
        observer.see_types(dict(self.shown))


class PolledTable(Source):
    """A table as a source. A kind of table supplies `types` and `catch_up`.

    A run with no checkpoint that does not follow sees only one version, and takes that as plain rows.
    """

    patience = 10.0  # how many seconds a job that is not followed waits for it
    interval = 0.05  # the least number of seconds between two looks

    def __init__(self, name: str, kind: str, options: Options) -> None:
        self.name = self.group = name
        self.changes = ChangeFormat(kind) if options.checkpoint or options.follow else None
        self._options, self._chunk_rows = options, min(options.batch_rows or CHUNK_ROWS, CHUNK_ROWS)
        self._context, self._is_current = ReadContext(), False
        self._is_wanted = False

    def types(self) -> dict[str, str]:
        """Return the types of the table's columns, by name. It may raise `Unavailable`."""
        raise NotImplementedError

    def catch_up(self, position: Position) -> Chunks:
        """Yield the changes from the position to the table as it is now, each transaction ending in `_end`."""
        raise NotImplementedError

    def sample(self) -> Iterator[Payload]:
        empty = TypedTable.empty(self._awaited(self.types))
        yield TypedRows(empty.table, empty.types)

    def read(self, position: Position, context: ReadContext) -> Chunks:
        self._context, position = context, dict(position)
        while True:
            self._is_current = self._is_wanted = False
            for chunk in self.catch_up(position):
                position |= chunk.position if chunk else {}
                yield chunk
            self._is_current = True
            if not self._options.follow:
                return
            due = time.monotonic() + self.interval
            yield None
            while time.monotonic() < due and not self._is_wanted:
                time.sleep(context.poll_seconds)
                yield None

    def origin(self, position: Position) -> Position | None:
        return None if self.changes else {}

    def partitions(self, quiet: bool) -> dict[int, bool]:
        return {0: quiet and self._is_current and not self._is_wanted}

    def look_again(self) -> None:
        self._is_wanted = True

    def _awaited(self, action: Callable[[], T]) -> T:
        """Return the action's result once it is not `Unavailable`, for a job that is being planned."""
        results: list[T] = []
        for _ in Outage(_RETRIES, self._context.warn, self.patience).retrying(
            lambda: results.append(action()), POLL_SECONDS
        ):
            pass
        return results[0]

    def _retrying(self, action: Callable[[], T]) -> Generator[None, None, T]:
        """Return the action's result, and yield None for as long as it is `Unavailable`."""
        outage = Outage(_RETRIES, self._context.warn, math.inf if self._options.follow else self.patience)
        return outage.retrying(action, self._context.poll_seconds)

    def _wanted(self, types: Mapping[str, str]) -> dict[str, str]:
        """Return the types of those of the table's columns that the job reads."""
        names = {name.lower() for name in (types if self._context.columns is None else self._context.columns)}
        return {name: kind for name, kind in types.items() if name.lower() in names}

    def _require_columns(self, types: Mapping[str, str]) -> None:
        present = {CHANGE, *map(str.lower, types)}
        if lost := [name for name in self._context.columns or () if name.lower() not in present]:
            message = f"{self.name} no longer has the column {lost[0]}, which the query takes."
            raise UbikError("SOURCE_CHANGED", message, "Put it back, or start over with a query that does not.")

    def _chunk(self, change: int, count: int, columns: Mapping[str, pa.Array], types: Mapping[str, str]) -> Chunk:
        """Return `count` rows of a transaction that goes on. `types` are the whole table's."""
        rows = pa.Table.from_arrays([*columns.values(), integers(np.full(count, change))], [*columns, CHANGE])
        payload = _ChangeRows(rows, {name: types[name] for name in columns} | {CHANGE: HIDDEN[CHANGE]}, types)
        return Chunk(payload, stretches=(Stretch("row "),), is_partial=bool(self.changes))

    def _truncate(self, types: Mapping[str, str]) -> Chunk:
        return self._chunk(TRUNCATE, 1, {}, types)

    @staticmethod
    def _end(position: Position) -> Chunk:
        return Chunk(Unreadable(), position)
