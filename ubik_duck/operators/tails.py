"""The kinds of `Over`, each by the tail that a key's earlier rows leave for its later ones."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..checkpoint.manifest import StateColumn
from ..checkpoint.transaction import Transaction
from ..duck.quoting import commas, same_keys
from .columns import FUTURE, ROW, TIME
from .over import PART, Over
from .windows import FAR

_EMITTED = StateColumn("__emitted", "BOOLEAN")
_IS_DONE = StateColumn("__is_done", "BOOLEAN")  # whether its part has given a row


@dataclass(frozen=True, kw_only=True)
class Frames(Over):
    """Calls that need the very rows of their frames. The tail has the rows that wait, and those that a frame may reach."""

    calls: tuple[str, ...]  # with their OVERs
    reads: frozenset[str]  # the columns that those use
    behind: int | None  # how far a frame reaches; None if to the key's first row
    ahead: int

    @property
    def looks_ahead(self) -> bool:
        return self.ahead > 0

    def tail_columns(self) -> Sequence[StateColumn]:
        needed = {*self.reads, *self.keys, TIME, self.arrival}
        return [*(column for column in self.columns if self.looks_ahead or column.name in needed), _EMITTED]

    def _is_complete(self, watermark: int) -> str:
        """Return SQL for whether a row's frames have all their rows."""
        raise NotImplementedError

    def _stays(self) -> str:
        return "true"

    def _until(self) -> str:
        """Return SQL for the last watermark that a row is kept for. For one that waits, time alone completes it then."""
        return self._end_of_part

    @property
    def _end_of_part(self) -> str:
        """The last time at which a row could join the part."""
        if self.ttl is None:
            return str(FUTURE)
        return f"max({TIME}) OVER (PARTITION BY {commas(self.keys, [PART])}) + {self.ttl}"

    def evaluate_sql(self, buffer: str, tail: str, watermark: int, *, drains: bool) -> str:
        kept = commas(column.name for column in self.tail_columns())
        both = f"""(
            SELECT *, false AS __emitted FROM {buffer} WHERE {self.is_ready(watermark, drains=drains)}
            UNION ALL BY NAME
            SELECT {kept} FROM {tail})"""
        is_complete = f"__emitted OR {self._is_complete(watermark)}" if self.looks_ahead and not drains else "true"
        return f"""SELECT * REPLACE (__complete AS __emitted), __complete AND NOT __emitted AS __emits, {self._until()} AS __until
            FROM (
                SELECT *, {commas(map("{} AS {}".format, self.calls, self.results))},
                    {is_complete} AS __complete, {self._stays()} AS __stays
                FROM {self.in_parts(both)})"""

    def keeps(self) -> str:
        return f"every row of each key ({self.freed_by_ttl(is_bounded=False)})"

    def _touched(self, tx: Transaction, ready: str, watermark: int) -> str:
        if not self.looks_ahead:
            return ready
        keys = commas(self.keys) or "0"
        due = f"SELECT {keys} FROM {tx.table(self._tail.name)} WHERE NOT __emitted AND __until < {watermark}"
        return f"(SELECT {keys} FROM {ready} UNION ALL {due})"


@dataclass(frozen=True, kw_only=True)
class RowsFrames(Frames):
    """Frames that reach a number of rows, as for lag and lead."""

    def _is_complete(self, watermark: int) -> str:
        return f"lead({TIME}, {self.ahead}) OVER {self.window()} IS NOT NULL OR {self._end_of_part} < {watermark}"

    def _stays(self) -> str:
        if self.behind is None:
            return "true"
        return f"lead({TIME}, {self.behind + self.ahead}) OVER {self.window()} IS NULL"

    def _own_watermark(self, tx: Transaction, touched: str, evaluated: str, watermark: int) -> int:
        if not self.looks_ahead:
            return watermark
        first_waiting = f"""SELECT least(min({TIME}), {watermark})
            FROM (
                SELECT {TIME} FROM {evaluated} WHERE NOT __emitted
                UNION ALL
                SELECT {TIME} FROM {tx.table(self._tail.name)}
                WHERE NOT __emitted AND rowid NOT IN (SELECT {ROW} FROM {touched}))"""
        return int(tx.value(first_waiting))

    def keeps(self) -> str:
        if self.behind is None:
            return super().keeps()
        return f"the last {self.behind + self.ahead:,} row(s) of each key ({self.freed_by_ttl()})"


@dataclass(frozen=True, kw_only=True)
class RangeFrames(Frames):
    """Frames that reach a number of microseconds."""

    @property
    def lag(self) -> int:
        return self.ahead

    @property
    def expires(self) -> bool:
        return self.behind is not None or super().expires

    def _is_complete(self, watermark: int) -> str:
        return f"{TIME} + {self.ahead} < {watermark}"

    def _until(self) -> str:
        last_reader = self._end_of_part if self.behind is None else f"{TIME} + {self.behind}"
        return f"CASE WHEN __complete THEN {last_reader} ELSE {TIME} END + {self.ahead}"

    def _own_watermark(self, tx: Transaction, touched: str, evaluated: str, watermark: int) -> int:
        return watermark - self.ahead

    def _completed_by(self, tx: Transaction) -> int | None:
        time: int | None = tx.value(
            f"""SELECT max({TIME}) + {self.ahead + 1}
            FROM (
                SELECT {TIME} FROM {tx.table(self._buffer.name)}
                UNION ALL
                SELECT {TIME} FROM {tx.table(self._tail.name)} WHERE NOT __emitted)
            WHERE {TIME} < {FAR}"""
        )
        return time

    def keeps(self) -> str:
        if self.behind is None:
            return super().keeps()
        return f"the rows of the last {(self.behind + self.ahead) / 1e6:g} seconds (bounded: the watermark frees them)"


@dataclass(frozen=True)
class Carry:
    """A call whose result over all rows follows from that of the key's last row and that over the rows since."""

    column: StateColumn
    call: str  # with its OVER
    combine: str  # SQL over {before} and {since}; the key `{is_new}` if it has no last row


@dataclass(frozen=True, kw_only=True)
class Running(Over):
    """Calls from a key's first row to the current one. The tail is one row, with the time and the carries of its last."""

    carries: tuple[Carry, ...]
    values: tuple[str, ...]  # each result, as SQL over the carries

    def tail_columns(self) -> Sequence[StateColumn]:
        own = (column for column in self.columns if column.name in (*self.keys, TIME))
        return [*own, *(carry.column for carry in self.carries)]

    def evaluate_sql(self, buffer: str, tail: str, watermark: int, *, drains: bool) -> str:
        rows = f"(FROM {buffer} WHERE {self.is_ready(watermark, drains=drains)})"
        names = [carry.column.name for carry in self.carries]
        is_same_key, until = same_keys("r", "t", self.keys), str(FUTURE)
        goes_on = is_same_key
        if self.ttl is not None:
            joined = f"(SELECT r.*, t.{TIME} AS __before FROM {rows} r LEFT JOIN {tail} t ON {is_same_key})"
            rows, goes_on = self.in_parts(joined, "__before"), f"{is_same_key} AND r.{PART} = 0"
            until = f"{TIME} + {self.ttl}"
        calls = (f"{carry.call} AS {carry.column.name}" for carry in self.carries)
        combined = (
            carry.combine.format(before=f"t.{name}", since=f"r.{name}", is_new=f"t.{TIME} IS NULL") + f" AS {name}"
            for carry, name in zip(self.carries, names, strict=True)
        )
        return f"""SELECT *, {commas(map("{} AS {}".format, self.values, self.results))}, true AS __emits, {until} AS __until
            FROM (
                SELECT r.* REPLACE ({commas(combined)})
                FROM (SELECT *, {commas(calls)}, lead({TIME}) OVER {self.window(by_part=False)} IS NULL AS __stays FROM {rows}) r
                LEFT JOIN {tail} t ON {goes_on})"""

    def keeps(self) -> str:
        return f"one running state for each key ({self.freed_by_ttl()})"


@dataclass(frozen=True, kw_only=True)
class FirstOfKey(Over):
    """Deduplication under state_ttl. Only the watermark tells where a part of a key begins, so rows wait for it.

    The first arrival may be later in time than its duplicates, so those are compared with the rows still in the buffer.
    """

    def tail_columns(self) -> Sequence[StateColumn]:
        return [*(column for column in self.columns if column.name in (*self.keys, TIME)), _IS_DONE]

    def evaluate_sql(self, buffer: str, tail: str, watermark: int, *, drains: bool) -> str:
        is_ready, part = self.is_ready(watermark, drains=drains), f"(PARTITION BY {commas(self.keys, [PART])})"
        rows = f"""(
            SELECT *, false AS __is_done FROM {buffer} b
            SEMI JOIN (FROM {buffer} WHERE {is_ready}) r ON {same_keys("b", "r", self.keys)}
            UNION ALL BY NAME
            SELECT {commas(column.name for column in self.tail_columns())} FROM {tail})"""
        return f"""SELECT * REPLACE (bool_or(__is_done OR __emits) OVER {part} AS __is_done),
                lead({TIME}) OVER {self.window(by_part=False)} IS NULL AS __stays, {TIME} + {self.ttl} AS __until
            FROM (
                SELECT *, NOT bool_or(__is_done) OVER {part}
                    AND coalesce({self.arrival} = min({self.arrival}) OVER {part}, false) AS __emits
                FROM {self.in_parts(rows)})
            WHERE {is_ready}"""

    def keeps(self) -> str:
        return f"the time of each key's last row ({self.freed_by_ttl()})"
