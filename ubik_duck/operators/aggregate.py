"""GROUP BY without a window, and what all aggregates share."""

from __future__ import annotations

import enum
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from ..checkpoint.manifest import StateColumn, StateTable
from ..checkpoint.transaction import Cause, Transaction
from ..duck.quoting import commas
from ..udaf.interface import Steps
from .base import Delta, Operator, Partials, PartialSql, Relation, Retention, ShardKey
from .columns import key_names
from .groups import Groups
from .state import KeyedState
from .windows import Window


class Trigger(enum.Enum):
    """When a group is emitted."""

    ON_CLOSE = enum.auto()  # when its window closes; without a window, at a flush
    ON_CHANGE = enum.auto()  # after each batch that touches it
    AT_ONCE = enum.auto()  # and it is dropped, for a later operator keeps the rows
    NEVER = enum.auto()  # and it is never dropped, for the whole result is asked of `current`


@dataclass(frozen=True, kw_only=True)
class GroupAggregate(Operator):
    """A GROUP BY. Partial states are appended, so a batch costs its own size, and finishing and compaction merge them.

    All groups are in window 0. The cursor has the last batch whose changes were `emitted`, and whether it `lags`.
    """

    BATCH_NUMBERS: ClassVar = ("emitted", "more batches", "lags")  # in its cursor

    groups: Groups
    upsert_key: tuple[str, ...]  # its own columns that tell groups apart
    is_final: bool  # a watermark closes its windows
    can_hold: bool  # no later operator needs its results before a flush
    trigger: Trigger = Trigger.ON_CLOSE
    retracts: bool = False  # it names the groups that it gives again, as changed keys
    may_lag: bool = False  # within a backlog, as the result is made of its groups alone
    sorted_by: tuple[int, ...] = ()  # keys that come before the others in the order of results
    types: tuple[dict[str, str], ...] = ()  # of each table's partial state, as DuckDB binds `partial`

    def tables(self) -> list[StateTable]:
        return self._tables

    @functools.cached_property
    def _tables(self) -> list[StateTable]:
        tables = []
        for name, types, (holds, ids) in zip(self._table_names, self.types, self.groups.identities(), strict=True):
            columns = (
                StateColumn(column, kind, *ids.get(column, ()))
                for column, kind in (types | {"__batch": "BIGINT"}).items()
            )
            tables.append(StateTable(name, self.name, holds, tuple(columns), tuple(self.groups.user_keys)))
        return tables

    @property
    def holds(self) -> bool:
        return self.trigger is Trigger.NEVER

    @property
    def windowed_by(self) -> Window | None:
        return None

    @property
    def _table_names(self) -> list[str]:
        return [f"{self.name}_{number}" for number in range(len(self.groups.parts))]

    def partial(self) -> PartialSql:
        rows = self._in_panes()
        states = dict(zip(self._table_names, self.groups.update_sql(rows, overlaps=self._overlaps), strict=True))
        ungrouped = zip(states, self.groups.ungrouped_sql(rows), strict=True)
        return PartialSql(
            states=states,
            # The empty side of the union gives the rows the types of the groups.
            ungrouped={name: f"FROM ({states[name]}) WHERE false UNION ALL {sql}" for name, sql in ungrouped if sql},
            is_read_once=self.trigger is Trigger.AT_ONCE,
        )

    def shard_keys(self) -> dict[str, ShardKey]:
        if self.trigger is Trigger.AT_ONCE:
            return ShardKey.of_tables(self.tables(), ["__p"])
        groups = self.groups
        in_all_sets = [key for n, key in enumerate(groups.user_keys) if all(n in members for members in groups.sets)]
        return ShardKey.of_tables(self.tables(), in_all_sets)

    @property
    def _overlaps(self) -> bool:
        """Whether a row can be in several windows."""
        return bool(self.windowed_by and self.windowed_by.kind in ("HOP", "CUMULATE"))

    def _in_panes(self) -> str:
        """Return the input's rows that count, with the first and the last window of each."""
        return f"(SELECT *, 0::BIGINT AS __w0, 0::BIGINT AS __w1 FROM {self.inputs[0]})"

    def step(self, tx: Transaction, inputs: Sequence[Delta], partials: Partials) -> Delta:
        if self.trigger is Trigger.AT_ONCE:
            return Delta(self._drained(tx, partials))
        delta = self._merge_and_emit(tx, inputs[0], partials)
        if not (self.retracts and delta.rows):
            return delta
        groups, count = tx.materialize(f"{self.name}_groups", delta.rows.query())
        if not count:
            return Delta(watermark=delta.watermark)
        key = commas(map("{} AS {}".format, self.upsert_key, key_names(len(self.upsert_key))))
        return replace(
            delta, rows=Relation().then(self.name, f"FROM {groups}"), changed_keys=f"(SELECT {key or 0} FROM {groups})"
        )

    def _merge_and_emit(self, tx: Transaction, given: Delta, partials: Partials) -> Delta:
        self._count_batch(tx, given)
        tx.later(lambda: self._store(tx, partials))
        if self.holds and tx.cause is Cause.FLUSH:  # the whole result is given, so later updates go on from here
            tx.cursor(self.name)["emitted"] = self._batch(tx)
        is_asked = tx.cause in (Cause.FLUSH, Cause.RESTATE) and self.trigger is not Trigger.NEVER
        cursor = tx.cursor(self.name)
        has_changes = cursor.pop("lags", 0) or partials or (given.rows and "emitted" not in cursor)
        is_due = is_asked or (self.trigger is Trigger.ON_CHANGE and has_changes)
        if is_due and self.may_lag and tx.cause is Cause.BACKLOG:
            is_due, cursor["lags"] = False, 1
        return Delta(self._changed(tx, self._state(tx, partials)) if is_due else None)

    def _drained(self, tx: Transaction, partials: Partials) -> Relation | None:
        """Return the new rows, with any that it held while the result was computed only at a flush."""
        stored = [state for table in self.tables() if (state := KeyedState(tx, table)).count]
        for state in stored:
            tx.later(functools.partial(state.delete, "true"))
        return self.current(tx, [], partials) if partials or stored else None

    def _count_batch(self, tx: Transaction, given: Delta) -> None:
        """Count another operator's results as a batch, since they may come in a step that has none."""
        if given.rows:
            tx.cursor(self.name)["more batches"] = tx.cursor(self.name).get("more batches", 0) + 1

    def _batch(self, tx: Transaction) -> int:
        return tx.progress.batch + tx.cursor(self.name).get("more batches", 0)

    def current(self, tx: Transaction, inputs: Sequence[Relation | None], partials: Partials) -> Relation | None:
        return Relation().then(self.name, self.finish_sql(self._open(tx, self._state(tx, partials))))

    def finish_sql(self, tables: Sequence[str], changed_after: int | None = None) -> str:
        order = [f"g.__k{number}" for number in self.sorted_by]
        return self.groups.finish_sql(tables, [], order, changed_after=changed_after, with_total=changed_after is None)

    def one_pass_sql(self) -> str:
        """Return the whole aggregate as one query, for an input that brings each group's rows all at once."""
        steps = Steps()
        tables = [steps.add(sql, name) for name, sql in self.partial().states.items()]
        return steps.query(f"FROM ({self.finish_sql(self._each_window(tables))})")

    def _each_window(self, tables: Sequence[str], since: int | None = None, until: int | None = None) -> list[str]:
        """Return state rows once for each window in a range that they are in."""
        return list(tables)

    def _open(self, tx: Transaction, tables: Sequence[str]) -> list[str]:
        return self._each_window(tables, since=tx.cursor(self.name).get("released"))

    def _state(self, tx: Transaction, partials: Partials) -> list[str]:
        """Return each table with the partial state that is not in it yet."""
        return [
            f"(FROM {tx.table(table.name)} UNION ALL {self._new(tx, table, partials)})"
            if partials
            else tx.table(table.name)
            for table in self.tables()
        ]

    def _new(self, tx: Transaction, table: StateTable, partials: Partials) -> str:
        return table.typed(f"(SELECT *, {self._batch(tx)} AS __batch FROM {partials[table.name]})")

    def _changed(self, tx: Transaction, tables: Sequence[str]) -> Relation | None:
        cursor = tx.cursor(self.name)
        emitted = None if tx.cause is Cause.RESTATE else cursor.get("emitted")
        if emitted == self._batch(tx):
            return None
        cursor["emitted"] = self._batch(tx)
        return Relation().then(self.name, self.finish_sql(self._open(tx, tables), emitted))

    def _store(self, tx: Transaction, partials: Partials, expired: str | None = None) -> None:
        """Append the partial states, and drop the rows `t` that have expired."""
        is_looked_up = self.trigger is Trigger.ON_CHANGE and not self.windowed_by
        is_read_often = is_looked_up or bool(self.windowed_by)
        for number, (table, part) in enumerate(zip(self.tables(), self.groups.parts, strict=True)):
            state = KeyedState(tx, table)
            if part.merges:  # state that only a flush reads can wait longer
                merged = functools.partial(self.groups.compact_sql, number)
                state = KeyedState(
                    tx,
                    table,
                    self.groups.keys if is_read_often else (),
                    is_looked_up,
                    merged,
                    3 if is_read_often else 8,
                )
            if expired:
                state.delete(expired)
            if partials:
                state.append(f"FROM ({self._new(tx, table, partials)}) t WHERE NOT ({expired or 'false'})")

    def facts(self) -> list[tuple[str, str]]:
        sizes = {True: "of a fixed size", False: "which grows with the group's rows"}
        calls = [
            ("aggregate", f"{measure.text} keeps {measure.aggregate.keeps}, {sizes[measure.aggregate.bounded]}")
            for measure in self.groups.measures
        ]
        return [(self.name, self._life()), *calls]

    def _life(self) -> str:
        """Return whether its results are final, and what frees its state."""
        unit = "row" if self.groups.keeps_rows else "group"
        results = "changing" if self.trigger is Trigger.ON_CHANGE else "final"
        return {
            Retention.NONE: "passes its rows on, and keeps none",
            Retention.BOUNDED: "changing; keeps one group",
            Retention.WATERMARK: f"{results}; each {unit} is freed when its window closes",
            Retention.UNBOUNDED: f"changing; every {unit} stays (unbounded)",
        }[self.retention]

    def statements(self) -> list[tuple[str, str]]:
        partial = [(f"appended to {table}", sql) for table, sql in self.partial().states.items()]
        return [*partial, (f"{self.name}, merged and finished", self.finish_sql(self._each_window(self._table_names)))]
