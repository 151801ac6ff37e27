"""GROUP BY without a window, and what all aggregates share."""

from __future__ import annotations

import enum
import functools
from collections.abc import Sequence
from dataclasses import dataclass

from ..checkpoint.manifest import StateColumn, StateTable
from ..checkpoint.transaction import Cause, Transaction
from ..duck.quoting import commas
from ..udaf.interface import Steps
from .base import Delta, Operator, Partials, PartialSql, Relation, ShardKey
from .groups import Groups
from .scopes import is_due_for_sorting

_SLACK_ROWS = 1_000_000


class Trigger(enum.Enum):
    """When a group is emitted."""

    ON_CLOSE = enum.auto()  # when its window closes; without a window, at a flush
    ON_CHANGE = enum.auto()  # after each batch that touches it
    AT_ONCE = enum.auto()  # and it is dropped, for a later operator keeps the rows
    NEVER = enum.auto()  # and it is never dropped, for a later operator asks for `current`


@dataclass(frozen=True, kw_only=True)
class GroupAggregate(Operator):
    """Partial states are appended, so a batch costs its own size. Finishing and compaction merge them.

    All groups are in window 0. The cursor has the last batch whose changes were `emitted`.
    """

    groups: Groups
    trigger: Trigger = Trigger.ON_CLOSE
    sorted_by: tuple[int, ...] = ()  # keys that come before the others in the order of results
    types: tuple[dict[str, str], ...] = ()  # of each table's partial state, as DuckDB binds `partial`

    def tables(self) -> list[StateTable]:
        return self._tables

    @functools.cached_property
    def _tables(self) -> list[StateTable]:
        window, key = self.shape.window.text if self.shape.window else "", tuple(self.groups.user_keys)
        tables = []
        for name, types, (holds, meanings) in zip(self._table_names, self.types, self.groups.meanings(), strict=True):
            columns = (
                StateColumn(column, kind, meanings[column]) for column, kind in (types | {"__batch": "BIGINT"}).items()
            )
            tables.append(StateTable(name, self.name, window, holds, tuple(columns), key))
        return tables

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
        return bool(self.shape.window and self.shape.window.kind in ("HOP", "CUMULATE"))

    def _in_panes(self) -> str:
        """The input's rows that count, with the first and the last window of each."""
        return f"(SELECT *, 0::BIGINT AS __w0, 0::BIGINT AS __w1 FROM {self.inputs[0]})"

    def step(self, tx: Transaction, inputs: Sequence[Delta], partials: Partials) -> Delta:
        if self.trigger is Trigger.AT_ONCE:
            return Delta(self._drained(tx, partials))
        self._count_batch(tx, inputs[0])
        tx.later(lambda: self._store(tx, partials))
        is_asked = tx.cause in (Cause.FLUSH, Cause.RESTATE) and self.trigger is not Trigger.NEVER
        is_due = is_asked or (self.trigger is Trigger.ON_CHANGE and partials)
        return Delta(self._changed(tx, self._state(tx, partials)) if is_due else None)

    def _drained(self, tx: Transaction, partials: Partials) -> Relation | None:
        """It has stored rows only if an earlier run waited for a flush."""
        stored = [table.name for table in self.tables() if tx.count(table.name)]
        for name in stored:
            tx.later(functools.partial(tx.delete, name, "true"))
        return self.current(tx, [], partials) if partials or stored else None

    def _count_batch(self, tx: Transaction, given: Delta) -> None:
        """Another operator's results may come in a step that has no batch of its own."""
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
        """For an input that brings each group's rows all at once, and so needs no state."""
        steps = Steps()
        tables = [steps.add(sql, name) for name, sql in self.partial().states.items()]
        return steps.query(f"FROM ({self.finish_sql(self._each_window(tables))})")

    def _each_window(self, tables: Sequence[str], since: int | None = None, until: int | None = None) -> list[str]:
        """State rows, once for each of those windows that they are in."""
        return list(tables)

    def _open(self, tx: Transaction, tables: Sequence[str]) -> list[str]:
        return self._each_window(tables, since=tx.cursor(self.name).get("released"))

    def _state(self, tx: Transaction, partials: Partials) -> list[str]:
        """Each table, with the partial state that is not in it yet."""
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
        """Appends the partial states, drops the rows `t` that have expired, and compacts what has grown."""
        cursor = tx.cursor(self.name)
        is_looked_up = self.trigger is Trigger.ON_CHANGE and not self.shape.window
        growth = 3 if self.shape.window or is_looked_up else 8  # state that only a flush reads can wait longer
        for number, table in enumerate(self.tables()):
            if expired:
                tx.delete(table.name, expired)
            compacted = min(cursor.get(f"compacted {number}", 0), tx.count(table.name))
            added = 0
            if partials:
                new = self._new(tx, table, partials)
                added = tx.insert(table.name, f"FROM ({new}) t WHERE NOT ({expired or 'false'})")
            has_grown = tx.count(table.name) > growth * compacted + _SLACK_ROWS
            is_due = (is_looked_up and is_due_for_sorting(tx, table.name, added)) or has_grown
            if self.groups.parts[number].merges and is_due:
                in_order = f" ORDER BY {commas(self.groups.keys)}" if is_looked_up or self.shape.window else ""
                tx.rewrite(table.name, self.groups.compact_sql(number, tx.table(table.name)) + in_order)
                compacted = tx.count(table.name)
            cursor[f"compacted {number}"] = compacted

    def facts(self) -> list[tuple[str, str]]:
        sizes = {True: "of a fixed size", False: "which grows with the group's rows"}
        calls = [
            ("aggregate", f"{measure.text} keeps {measure.aggregate.keeps}, {sizes[measure.aggregate.bounded]}")
            for measure in self.groups.measures
        ]
        return [(self.name, self._life()), *calls]

    def _life(self) -> str:
        """Whether its results are final, and what frees its state."""
        unit = "row" if self.groups.keeps_rows else "group"
        if self.trigger is Trigger.AT_ONCE:
            return "passes its rows on, and keeps none"
        if self.shape.window and self.trigger is not Trigger.NEVER:
            kind = "changing" if self.trigger is Trigger.ON_CHANGE else "final"
            return f"{kind}; each {unit} is freed when its window closes"
        has_many = self.shape.window or self.groups.user_keys or self.groups.keeps_rows
        if has_many or not all(measure.aggregate.bounded for measure in self.groups.measures):
            return f"changing; every {unit} stays (unbounded)"
        return "changing; keeps one group"

    def statements(self) -> list[tuple[str, str]]:
        partial = [(f"appended to {table}", sql) for table, sql in self.partial().states.items()]
        return [*partial, (f"{self.name}, merged and finished", self.finish_sql(self._each_window(self._table_names)))]
