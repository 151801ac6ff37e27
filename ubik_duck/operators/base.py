"""What an operator is, and what flows between operators."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ..checkpoint.clock import NO_TIME
from ..checkpoint.manifest import StateTable
from ..checkpoint.transaction import Transaction
from ..duck.quoting import commas

Partials = Mapping[str, str]  # a relation for each of `PartialSql.states`


def latest(*times: int | None) -> int | None:
    return max((time for time in times if time is not None), default=None)


def as_rows_of(table: StateTable, query: str) -> str:
    """Return a query with its columns given the table's names and types, in order."""
    rows = table.typed(f"({query}) t({commas(column.name for column in table.columns)})")
    texts = (
        f'{each.name} COLLATE "binary" AS {each.name}' if each.type == "VARCHAR" else each.name
        for each in table.columns
    )
    return f"SELECT {commas(texts)} FROM ({rows})"  # as a cast keeps a collation, and the table has none


class Retention(enum.IntEnum):
    """What frees a step's state."""

    NONE = 0  # it has none
    BOUNDED = 1  # nothing, but it does not grow
    WATERMARK = 2
    UNBOUNDED = 3


@dataclass(frozen=True)
class Relation:
    """A query that has not run yet, as a chain of named steps. Neighbouring operators so fuse into one statement."""

    steps: tuple[tuple[str, str], ...] = ()
    shared: frozenset[str] = frozenset()  # the steps that several later ones read, and that are to run once

    @staticmethod
    def merged(relations: Iterable[Relation]) -> Relation:
        """Return the steps of them all, for a next one that reads each."""
        steps, shared = dict[str, str](), set[str]()
        for relation in relations:
            common = [name for name, _ in relation.steps if name in steps]
            shared |= {*relation.shared, *common[1:][-1:]}  # a first step only reads a table or a chunk
            steps.update(relation.steps)
        return Relation(tuple(steps.items()), frozenset(shared))

    @property
    def name(self) -> str:
        """The last step's name."""
        return self.steps[-1][0]

    def then(self, name: str, sql: str) -> Relation:
        return Relation((*self.steps, (name, sql)), self.shared)

    def enclosed(self) -> Relation:
        """Return the same rows as one step, for a chain that gives other operators' names to steps of its own."""
        return Relation().then(self.name, self.query())

    def query(self, final: str = "") -> str:
        """Return the chain as SQL, with a `final` query. By default that gives the rows of the last step."""
        named = commas(
            f"{name} AS {'' if name in self.shared else 'NOT '}MATERIALIZED ({sql})" for name, sql in self.steps
        )
        return f"WITH {named} {final or f'FROM {self.name}'}" if named else final


@dataclass(frozen=True)
class Delta:
    """What an operator gives in one step."""

    rows: Relation | None = None  # new rows; None if there are none, or the workers have already taken them in
    watermark: int | None = None  # no later row will have an earlier event time; None if that has not moved
    replaces: bool = False  # the rows take the place of all that came before
    changed_keys: str | None = None  # a table of upsert keys: `rows` take the place of all that these had
    deletes: Relation | None = None  # earlier rows that are void, from `Changelog` and `Differences`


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
    is_shared: bool = False  # several results of a script are made of `rows`
    reads: StateTable | None = None  # its own state, if it needs that, and so the chunks one after another
    inputs: tuple[str, ...] = ()  # the graph sets them, to those that have rows of the chunk's stream


@dataclass(frozen=True)
class ShardKey:
    """What rows must share in order to meet. Those that differ in it may be in different shards."""

    terms: tuple[str, ...]  # SQL that gives one type whatever the rows have travelled as
    alias: str = "t"  # for the rows

    @staticmethod
    def of_tables(tables: Iterable[StateTable], columns: Sequence[str]) -> dict[str, ShardKey]:
        """Return the key of each table, all of which have these columns. Without any there is no key."""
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
    fingerprint: str = ""  # by which a checkpoint knows its state, if it has any
    retention: Retention = Retention.NONE
    place: str = ""  # in a script, the statement that it comes of

    @property
    def holds(self) -> bool:
        """Whether it gives no rows in a step, as all are asked of `current` when the result is due."""
        return False

    @property
    def waits(self) -> bool:
        """Whether some of its results wait for a watermark."""
        return False

    @property
    def is_derived(self) -> bool:
        """Whether its state can be computed again from that of the operators before it."""
        return False

    @property
    def reads_clock(self) -> bool:
        """Whether its rows depend on the time of the commit."""
        return False

    def is_moved_by(self, tx: Transaction, time: int) -> bool:
        """Return whether a commit at a later time may change its rows, with no new input."""
        return False

    def tables(self) -> list[StateTable]:
        return []

    def partial(self) -> PartialSql:
        return PartialSql()

    def shard_keys(self) -> dict[str, ShardKey]:
        """Return the key of each of its tables and each input that it takes as rows. Empty if it must see all rows."""
        return {}

    def step(self, tx: Transaction, inputs: Sequence[Delta], partials: Partials) -> Delta:
        """Merge, emit and expire. The rows that it returns are read later, so writes go into `tx.later`."""
        raise NotImplementedError

    def current(self, tx: Transaction, inputs: Sequence[Relation | None], partials: Partials) -> Relation | None:
        """Return the results that it has not finished with, as they stand, given the same of its inputs."""
        return None

    def closing_time(self, tx: Transaction, wanted: int | None) -> int | None:
        """Return the input's watermark that empties its state in a flush, and takes its own watermark to `wanted`."""
        return wanted

    def closing_times(self, tx: Transaction, wanted: int | None) -> Sequence[int | None]:
        """Return the `closing_time` of each input."""
        return [self.closing_time(tx, wanted)] * len(self.inputs)

    def rewind(self, tx: Transaction, wanted: int | None) -> Sequence[int | None]:
        """Set each input's watermark back as far as it can go, and return those watermarks.

        None may reopen a final result, or take the operator's own watermark below `wanted`.
        """
        return [wanted] * len(self.inputs)

    def watermarks(self, tx: Transaction, given: Sequence[Delta] = ()) -> list[int]:
        """Return the watermark of each of several inputs. The cursor remembers those that are `given`."""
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
        """Return what `explain` says of it, each line with a title."""
        return []

    def statements(self) -> list[tuple[str, str]]:
        """Return the SQL that `explain` shows, each statement with a title."""
        return []
