"""What an operator is, and what flows between operators."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ..checkpoint.clock import NO_TIME
from ..checkpoint.manifest import StateTable
from ..checkpoint.transaction import Transaction
from ..duck.quoting import commas
from .windows import Window

Partials = Mapping[str, str]  # a relation for each of `PartialSql.states`


def latest(*times: int | None) -> int | None:
    return max((time for time in times if time is not None), default=None)


def as_rows_of(table: StateTable, query: str) -> str:
    """The query, with its columns given the table's names and types, in order."""
    return table.typed(f"({query}) t({commas(column.name for column in table.columns)})")


@dataclass(frozen=True)
class Shape:
    """What an operator's output is."""

    columns: dict[str, str]  # their types, without the hidden ones
    window: Window | None = None  # that each row is a result of
    roles: dict[str, str] = field(default_factory=dict)  # of some columns: 'start' or 'end' of a window, or 'key N'
    keys: frozenset[str] | None = None  # the roles of the group's keys; None if the rows are not groups
    labels: dict[str, str] = field(default_factory=dict)  # for people, of the columns that the planner has named

    @property
    def shown(self) -> dict[str, str]:
        """The columns that mean something to the query's author, each with a name for people."""
        return self.labels or {name: name for name in self.columns}

    @property
    def key_columns(self) -> tuple[int, ...] | None:
        """The columns that tell groups apart, if all of those are there."""
        if self.keys is None:
            return None
        roles = [self.roles.get(name) for name in self.columns]
        lacks_window = self.window and self.window.identified_by.isdisjoint(roles)
        if lacks_window or not self.keys.issubset(roles):
            return None
        return tuple(number for number, role in enumerate(roles) if role)


@dataclass(frozen=True)
class Relation:
    """A query that has not run yet, as a chain of named steps. Neighbouring operators so fuse into one statement."""

    steps: tuple[tuple[str, str], ...] = ()

    @staticmethod
    def merged(relations: Iterable[Relation]) -> Relation:
        """The steps of them all, for a next one that reads each. Those that they share come once."""
        return Relation(tuple({name: sql for each in relations for name, sql in each.steps}.items()))

    def then(self, name: str, sql: str) -> Relation:
        return Relation((*self.steps, (name, sql)))

    def query(self, final: str = "") -> str:
        """By default, for the rows of the last step."""
        named = commas(f"{name} AS NOT MATERIALIZED ({sql})" for name, sql in self.steps)
        return f"WITH {named} {final or 'FROM ' + self.steps[-1][0]}" if named else final


@dataclass(frozen=True)
class Delta:
    """What an operator gives in one step."""

    rows: Relation | None = None  # new rows; None if there are none, or the workers have already taken them in
    watermark: int | None = None  # no later row will have an earlier event time; None if that has not moved
    replaces: bool = False  # the rows take the place of all that came before
    retracts: str | None = None  # a table of scopes: `rows` take the place of all that these had
    deletes: Relation | None = None  # from the last operator only: earlier results that are void
    current: Callable[[], Relation | None] = lambda: None  # the graph sets it, to the operator's `current`


@dataclass(frozen=True)
class PartialSql:
    """An operator's share of the work on one chunk. It reads its input under that operator's name."""

    rows: str | None = None  # for the next operator, on the same worker; None if that must wait for `step`
    states: dict[str, str] = field(default_factory=dict)  # what `step` is given
    ungrouped: dict[str, str] = field(default_factory=dict)  # some of those, for chunks that a GROUP BY hardly reduces
    left_out: str | None = None  # the position and reason of each row that it rejects
    is_cheap: bool = False  # `rows` costs less to compute again than to store
    fans_out: bool = False  # `rows` may be many for each of the input's
    longest_list: int = 0  # about how long a list it may make for one row
    is_read_once: bool = False  # by `step`, so the driver need not store the states that it computes
    reads: StateTable | None = None  # its own state, if it needs that, and so the chunks one after another
    inputs: tuple[str, ...] = ()  # the graph sets them, to those that have rows of the chunk's stream


@dataclass(frozen=True)
class ShardKey:
    """Rows that differ in it never meet, so they may be in different shards."""

    terms: tuple[str, ...]  # SQL that gives one type whatever the rows have travelled as
    alias: str = "t"  # for the rows

    @staticmethod
    def of_tables(tables: Iterable[StateTable], columns: Sequence[str]) -> dict[str, ShardKey]:
        """For tables that all have these columns. Without any there is no key."""
        types = {table.name: {column.name: column.type for column in table.columns} for table in tables if columns}
        return {table: ShardKey(tuple(f"{name}::{own[name]}" for name in columns)) for table, own in types.items()}


@dataclass(frozen=True, kw_only=True)
class Operator:
    """A node of the graph. It holds only SQL: all its state is in the checkpoint, in its tables and its cursor.

    For each chunk, a worker runs the SQL of `partial`. For each batch of chunks, the driver calls `step` on every
    operator in order, within one transaction. `current` may be called between two transactions.
    """

    name: str
    inputs: tuple[str, ...] = ()  # by name
    shape: Shape
    waits: str = ""  # a clause that needs the whole result, so that only `current` gives the right rows

    def tables(self) -> list[StateTable]:
        return []

    def partial(self) -> PartialSql:
        return PartialSql()

    def shard_keys(self) -> dict[str, ShardKey]:
        """By name, of its tables and of the inputs that it takes as rows. Empty if it has to see all rows."""
        return {}

    def step(self, tx: Transaction, inputs: Sequence[Delta], partials: Partials) -> Delta:
        """Merges, emits and expires. The rows that it gives are read later, so writes go into `tx.later`."""
        raise NotImplementedError

    def current(self, tx: Transaction, inputs: Sequence[Relation | None], partials: Partials) -> Relation | None:
        """The results that it has not finished with, as they stand, given the same of its inputs."""
        return None

    def closing_time(self, tx: Transaction, wanted: int | None) -> int | None:
        """For a flush: the input's watermark that empties its state, and takes its own watermark to `wanted`."""
        return wanted

    def closing_times(self, tx: Transaction, wanted: int | None) -> Sequence[int | None]:
        """The same for each input."""
        return [self.closing_time(tx, wanted)] * len(self.inputs)

    def rewind(self, tx: Transaction, wanted: int | None) -> Sequence[int | None]:
        """The least watermark of each input that reopens nothing, and keeps its own at `wanted`. It forgets later ones."""
        return [wanted] * len(self.inputs)

    def watermarks(self, tx: Transaction, given: Sequence[Delta] = ()) -> list[int]:
        """Of each input, for an operator that has several. The cursor remembers those that are `given`."""
        cursor, names = tx.cursor(self.name), [f"watermark {number}" for number in range(len(self.inputs))]
        for name, delta in zip(names, given, strict=False):
            if delta.watermark is not None:
                cursor[name] = max(delta.watermark, cursor.get(name, NO_TIME))
        return [cursor.get(name, NO_TIME) for name in names]

    def set_watermarks(self, tx: Transaction, times: Sequence[int | None]) -> Sequence[int | None]:
        for number, time in enumerate(times):
            tx.cursor(self.name)[f"watermark {number}"] = NO_TIME if time is None else time
        return times

    def facts(self) -> list[tuple[str, str]]:
        """For `explain`."""
        return []

    def statements(self) -> list[tuple[str, str]]:
        """For `explain`: each with a title."""
        return []
