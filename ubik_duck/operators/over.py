"""What every OVER that is ordered by event time shares."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from ..checkpoint.clock import NO_TIME
from ..checkpoint.manifest import StateColumn, StateTable
from ..checkpoint.transaction import Cause, Transaction
from ..duck.quoting import commas
from . import settled
from .base import Delta, Operator, Partials, PartialSql, Relation, ShardKey, latest
from .columns import FUTURE, NEVER_LATE, POSITION, ROW, TIME
from .state import KeyedState
from .timeliness import Timeliness
from .windows import FAR

PART = "__part"  # numbers the stretches of a key's rows that state_ttl keeps apart
_UNTIL = StateColumn("__until", "BIGINT")  # the last watermark that a row is kept for


@dataclass(frozen=True, kw_only=True)
class Over(Operator):
    """Adds results to each row, and gives the row once, when no later one can change them.

    A row waits in the buffer until the watermark has passed it, so a key's rows leave that in order, and peers together.
    They are then evaluated with the key's tail: what earlier rows have left for later ones. The cursor has the `watermark`.
    """

    columns: tuple[StateColumn, ...]  # the input's, with TIME and `arrival`
    keys: tuple[str, ...]
    order: str  # of a key's rows; it leaves ties only if no call tells those apart
    arrival: str
    results: tuple[str, ...]  # the columns that it adds
    text: str  # the calls, in words
    timeliness: Timeliness
    takes_arrivals: bool  # and not windows' results, of which more may come while a flush drains
    ttl: int | None = None
    is_sorted: bool = False  # the input brings a key's rows in order and peers together, so none need be buffered
    orders_fan_out: bool = False  # later steps number the rows that one source row has given as they leave this one

    @property
    def waits(self) -> bool:
        return True

    @property
    def looks_ahead(self) -> bool:
        """Whether a row may have to wait for later ones."""
        return False

    @property
    def lag(self) -> int:
        """How far the watermark must be past a row, in microseconds."""
        return 0

    @property
    def expires(self) -> bool:
        """Whether time alone frees the tail."""
        return self.ttl is not None

    def tail_columns(self) -> Sequence[StateColumn]:
        raise NotImplementedError

    def evaluate_sql(self, buffer: str, tail: str, watermark: int, *, drains: bool) -> str:
        """Return the ready rows with their results and the tail's columns, and whether each `__emits` and `__stays`.

        If it `drains`, no row waits for later ones.
        """
        raise NotImplementedError

    def keeps(self) -> str:
        """Return what the tail holds, in words."""
        raise NotImplementedError

    def tables(self) -> list[StateTable]:
        return [self._buffer, self._tail]

    @functools.cached_property
    def _buffer(self) -> StateTable:
        return StateTable(f"{self.name}_buffer", self.name, ("buffer",), self.columns)

    @functools.cached_property
    def _tail(self) -> StateTable:
        columns = (*self.tail_columns(), _UNTIL)
        return StateTable(f"{self.name}_tail", self.name, ("tail",), columns, self.keys)

    def partial(self) -> PartialSql:
        names = commas(column.name for column in self.columns)
        timely = f"SELECT {names} FROM {self.inputs[0]} WHERE {self.timeliness.is_timely}"
        return PartialSql(states={self._buffer.name: timely}, left_out=self.timeliness.left_out(self.inputs[0]))

    def shard_keys(self) -> dict[str, ShardKey]:
        return {} if self.orders_fan_out else ShardKey.of_tables(self.tables(), self.keys)

    def step(self, tx: Transaction, inputs: Sequence[Delta], partials: Partials) -> Delta:
        cursor, given = tx.cursor(self.name), inputs[0].watermark
        before = cursor.get("watermark", NO_TIME)
        cursor["watermark"] = watermark = before if given is None else max(before, given)
        drains = tx.cause is Cause.DRAIN and (self.looks_ahead or self.takes_arrivals)
        is_ready = self.is_ready(watermark, drains=drains)
        tx.later(lambda: self._store_buffer(tx, partials, is_ready))
        if not (watermark > before or drains or (partials and self.is_sorted)):
            return Delta()
        buffer = self._buffered(tx, partials)
        touched = self._touched(tx, f"(FROM {buffer} WHERE {is_ready})", FUTURE + 1 if drains else watermark)
        tail, _ = KeyedState(tx, self._tail).look_up(touched)
        evaluated, count = tx.materialize(
            f"{self.name}_evaluated", self.evaluate_sql(buffer, tail, watermark, drains=drains)
        )
        settled.note(tx, self.name, before, watermark, self._needed(tx, evaluated, watermark))
        tx.later(lambda: self._store_tail(tx, tail, evaluated, watermark))
        rows = self._emitted(evaluated) if count else None
        if watermark == NO_TIME:
            return Delta(rows)
        return Delta(rows, watermark if drains else self._own_watermark(tx, tail, evaluated, watermark))

    def _needed(self, tx: Transaction, evaluated: str, watermark: int) -> str:
        """Return a query for the watermark that the evaluated rows have waited for, and the tails that expire."""
        tails = f"(SELECT __until FROM {evaluated} UNION ALL SELECT __until FROM {tx.table(self._tail.name)})"
        expired = f"(SELECT max(__until) FROM {tails} WHERE __until < {watermark})" if self.expires else "NULL"
        return f"SELECT greatest(max({TIME}) + {self.lag}, {expired}) + 1 FROM {evaluated}"

    def rewind(self, tx: Transaction, wanted: int | None) -> Sequence[int | None]:
        cursor = tx.cursor(self.name)
        time = settled.recall(tx, self.name, cursor.get("watermark", NO_TIME))
        cursor["watermark"] = time = time if wanted is None else max(time, wanted + self.lag)
        return [time]

    def is_ready(self, watermark: int, *, drains: bool) -> str:
        """Return SQL for whether a row can leave the buffer."""
        return "true" if drains or self.is_sorted else f"{TIME} < {watermark}"

    def _buffered(self, tx: Transaction, partials: Partials) -> str:
        """Return the buffer with the rows that are not in its table yet."""
        stored = tx.table(self._buffer.name)
        return f"(FROM {stored} UNION ALL {self._buffer.typed(partials[self._buffer.name])})" if partials else stored

    def _touched(self, tx: Transaction, ready: str, watermark: int) -> str:
        """Return rows that have the keys to evaluate."""
        return ready

    def _own_watermark(self, tx: Transaction, touched: str, evaluated: str, watermark: int) -> int:
        """Return a time that no row which still waits is before."""
        return watermark

    def _emitted(self, evaluated: str) -> Relation:
        """Return the rows that it gives. Where POSITION is their whole order, a later step sorts by that if it must."""
        columns = commas((column.name for column in self.columns), self.results, [NEVER_LATE])
        order = "" if self.arrival == POSITION else f" ORDER BY {self.arrival}"
        return Relation().then(self.name, f"SELECT {columns} FROM {evaluated} WHERE __emits{order}")

    def _store_buffer(self, tx: Transaction, partials: Partials, is_ready: str) -> None:
        (buffer := KeyedState(tx, self._buffer)).delete(is_ready)
        if partials and not self.is_sorted:
            buffer.append(f"{self._buffer.typed(partials[self._buffer.name])} WHERE NOT {is_ready}")

    def _store_tail(self, tx: Transaction, touched: str, evaluated: str, watermark: int) -> None:
        expired = f" OR __until < {watermark}" if self.expires else ""
        (tail := KeyedState(tx, self._tail)).delete(f"t.rowid IN (SELECT {ROW} FROM {touched}){expired}")
        tail.append(f"{self._tail.typed(evaluated)} WHERE __stays AND __until >= {watermark}")

    def window(self, *, by_part: bool = True) -> str:
        """Return what follows OVER, for a key's rows in their order."""
        keys = commas(self.keys, [PART] if by_part and self.ttl is not None else [])
        return f"({keys and f'PARTITION BY {keys} '}ORDER BY {self.order})"

    def in_parts(self, rows: str, time_before: str = "NULL") -> str:
        """Return the rows with their PART, of which the first goes on from `time_before`."""
        if self.ttl is None:
            return rows
        window = self.window(by_part=False)
        return f"""(
            SELECT *, count(*) FILTER (__gap > {self.ttl}) OVER {window} AS {PART}
            FROM (SELECT *, {TIME} - coalesce(lag({TIME}) OVER {window}, {time_before}) AS __gap FROM {rows}))"""

    def current(self, tx: Transaction, inputs: Sequence[Relation | None], partials: Partials) -> Relation | None:
        evaluated = self.evaluate_sql(self._buffered(tx, partials), tx.table(self._tail.name), NO_TIME, drains=True)
        return self._emitted(f"({evaluated})")

    def closing_time(self, tx: Transaction, wanted: int | None) -> int | None:
        return latest(wanted, self._completed_by(tx))

    def _completed_by(self, tx: Transaction) -> int | None:
        """Return the watermark that proves all its rows complete, but for those after all times, which only drain."""
        time: int | None = tx.value(f"SELECT max({TIME}) + 1 FROM {tx.table(self._buffer.name)} WHERE {TIME} < {FAR}")
        return time

    def facts(self) -> list[tuple[str, str]]:
        buffer = "" if self.is_sorted else "each row until the watermark passes it, and "
        return [(self.name, f"final; {self.text} keeps {buffer}{self.keeps()}")]

    def freed_by_ttl(self, *, is_bounded: bool = True) -> str:
        if self.ttl is not None:
            return f"freed once the key has had no row for {self.ttl / 1e6:g} seconds"
        if not is_bounded:
            return "unbounded: it grows with the rows, unless state_ttl frees it"
        return "unbounded: it grows with the keys, unless state_ttl frees it" if self.keys else "bounded"

    def statements(self) -> list[tuple[str, str]]:
        return [(self.name, self.evaluate_sql(self._buffer.name, self._tail.name, 0, drains=False))]
