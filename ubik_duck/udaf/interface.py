"""What an aggregate is: SQL that turns rows into state, merges state, and finishes it.

A state is one or more parts. A part is rows of (group keys, hidden keys, columns), so merging is
always a GROUP BY. Hidden keys are named __h0, __h1, ... from the outermost layer in, and columns
__c0, __c1, ...
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..duck import datatypes
from ..duck.datatypes import Type
from ..duck.engine import Connection, scratch
from ..duck.quoting import all_of, commas, group_by, same_keys
from .python import Functions


def order_by(terms: str) -> str:
    """Return the ORDER BY for the end of a call's arguments, if there are terms."""
    return f" ORDER BY {terms}" if terms else ""


@dataclass(frozen=True)
class Key:
    """A hidden key. With `keep` ('min' or 'max'), rows under its other values can never matter."""

    sql: str
    keep: str | None = None


@dataclass(frozen=True)
class Feed:
    """The rows that reach one layer of an aggregate, as SQL over the input relation."""

    args: tuple[str, ...]
    position: str
    keys: tuple[Key, ...] = ()
    conditions: tuple[str, ...] = ()
    steps: tuple[tuple[str, str], ...] = ()  # a condition, then the columns added to rows that meet it

    def given(self, args: Sequence[str]) -> Feed:
        return replace(self, args=tuple(args))

    def where(self, *conditions: str) -> Feed:
        return replace(self, conditions=self.conditions + conditions)

    def without_nulls(self) -> Feed:
        return self.where(*(f"{arg} IS NOT NULL" for arg in self.args))

    def step(self, *added: str) -> tuple[Feed, list[str]]:
        """Drop the rows that fail a condition and add columns. Return the new feed, and the columns' names."""
        names = [f"__s{len(self.steps)}_{i}" for i in range(len(added))]
        columns = commas(["*"], (f"{sql} AS {name}" for sql, name in zip(added, names, strict=True)))
        return replace(self, conditions=(), steps=(*self.steps, (all_of(self.conditions), columns))), names

    def keyed(self, sql: str, keep: str | None = None) -> Feed:
        feed, (name,) = self.step(sql)
        return replace(feed, keys=(*self.keys, Key(name, keep)))

    def unnested(self, lists: Sequence[str]) -> tuple[Feed, str]:
        """Return a feed with a row for each element of equally long lists, and the name of its index."""
        feed, (index, *elements) = self.step(
            f"generate_subscripts({lists[0]}, 1)", *(f"unnest({items})" for items in lists)
        )
        position = f"struct_pack(outer_row := {self.position}, element := {index})"
        return replace(feed, args=tuple(elements), position=position), index

    def call(self, function: str, *args: str, order: str = "") -> str:
        """Return SQL for one of DuckDB's aggregates over these rows."""
        call = f"{function}({commas(args)}{order_by(order)})"
        return f"{call} FILTER (WHERE {all_of(self.conditions)})" if self.conditions else call

    def alone(self, value: str) -> str:
        """Return SQL for a value of one row, or NULL if the row does not reach the aggregate."""
        return f"CASE WHEN {all_of(self.conditions)} THEN {value} END" if self.conditions else value

    def relation(self, source: str) -> str:
        for condition, columns in self.steps:
            source = f"(SELECT {columns} FROM {source} WHERE {condition})"
        return source


@dataclass(frozen=True)
class Column:
    """One column of a state.

    `update` aggregates input rows; `merge` aggregates states, with {0}, {1}, ... for the part's columns.
    """

    update: str
    merge: str = ""
    is_position: bool = False
    alone: str = ""  # the state of a single row, if an expression gives it
    is_sum: bool = False  # of the rows' `alone`, so that a row can be taken out again if the type is exact


@dataclass(frozen=True)
class Part:
    """One table's worth of a state. If it does not `merge`, each input row is kept as a row."""

    feed: Feed
    columns: tuple[Column, ...]
    merges: bool = True
    finishes_unmerged: bool = False  # the finish takes several rows for a key as well as one

    @property
    def is_flat(self) -> bool:
        """Whether it is plain columns of a GROUP BY over the input, and can share that with others."""
        return self.merges and not self.feed.steps

    @property
    def names(self) -> list[str]:
        return [f"__c{i}" for i in range(len(self.columns))]

    @property
    def positions(self) -> list[str]:
        """The names of the columns that hold an arrival position."""
        return [name for name, column in zip(self.names, self.columns, strict=True) if column.is_position]

    def hidden(self, depth: int = 0) -> list[str]:
        return [f"__h{depth + i}" for i in range(len(self.feed.keys))]

    def update_sql(self, source: str, keys: Sequence[str], depth: int = 0) -> str:
        hidden = [key.sql for key in self.feed.keys]
        values = hidden + [column.update for column in self.columns]
        selected = map("{} AS {}".format, values, self.hidden(depth) + self.names)
        grouping = group_by([*keys, *hidden]) if self.merges else ""
        return f"SELECT {commas(keys, selected)} FROM {self.feed.relation(source)}{grouping}"

    def ungrouped_sql(self, source: str, keys: Sequence[str]) -> str | None:
        """Return SQL for a state for each row, if every column has one. They merge to the same as `update_sql`'s."""
        if not self.merges or not all(column.alone for column in self.columns):
            return None
        return Part(self.feed, tuple(Column(column.alone) for column in self.columns), False).update_sql(source, keys)

    def merge_sql(self, source: str, keys: Sequence[str], extra: Sequence[str] = ()) -> str:
        """Return SQL that merges the states of each key.

        `extra` are more aggregates to select, by alias, for a part that merges.
        """
        hidden = self.hidden()
        if not self.merges:
            return f"SELECT {commas(keys, hidden, self.names)} FROM {source}"
        merged = map("{} AS {}".format, (column.merge.format(*self.names) for column in self.columns), self.names)
        sql = f"SELECT {commas(keys, hidden, merged, extra)} FROM {source}{group_by([*keys, *hidden])}"
        best = [
            f"__h{i} = {key.keep}(__h{i}) OVER (PARTITION BY {commas(keys, hidden[:i])})"
            for i, key in enumerate(self.feed.keys)
            if key.keep
        ]
        return f"{sql} QUALIFY {all_of(best)}" if best else sql


def counted(feed: Feed, index: int, *args: str) -> Column:
    """Return the part's column number `index`, which counts the rows in which no argument is NULL."""
    counts = all_of([*feed.conditions, *(f"{arg} IS NOT NULL" for arg in args)])
    return Column(feed.call("count", *args), f"sum({{{index}}})::BIGINT", alone=f"if({counts}, 1, 0)", is_sum=True)


def row_count(feed: Feed) -> Part:
    return Part(feed, (counted(feed, 0),))


def kept_rows(feed: Feed) -> Part:
    """Return a part that keeps the rows themselves: the position as __c0, then the arguments."""
    columns = (Column(feed.position, is_position=True), *map(Column, feed.args))
    return Part(feed.step()[0], columns, merges=False)


def earliest(feed: Feed, index: int) -> Column:
    """Return the part's column number `index`, which keeps the first position."""
    return Column(feed.call("min", feed.position), f"min({{{index}}})", is_position=True)


class Steps:
    """A query under construction, as a chain of named relations."""

    def __init__(self) -> None:
        self._named: list[str] = []

    def add(self, sql: str, name: str = "") -> str:
        name = name or f"__r{len(self._named)}"
        self._named.append(f"{name} AS ({sql})")
        return name

    def query(self, final: str) -> str:
        return f"WITH {commas(self._named)} {final}" if self._named else final


@dataclass(frozen=True)
class Scope:
    """The groups to finish: `groups` has one row for each, and the last `depth` keys are hidden ones."""

    steps: Steps
    groups: str
    keys: tuple[str, ...]
    depth: int = 0

    @property
    def listed(self) -> str:
        return commas(self.keys)

    @property
    def next_key(self) -> str:
        return f"__h{self.depth}"

    def deeper(self, groups_sql: str) -> Scope:
        return Scope(self.steps, self.steps.add(groups_sql), (*self.keys, self.next_key), self.depth + 1)

    def each_group(self, value: str, *relations: str) -> str:
        """Add a relation with a result for each group, from at most one row of each relation, named t0, t1, ..."""
        joins = "".join(
            f" LEFT JOIN {relation} t{i} ON {same_keys('g', f't{i}', self.keys)}"
            for i, relation in enumerate(relations)
        )
        return self.steps.add(f"SELECT g.*, {value} AS __v FROM {self.groups} g{joins}")

    def folded(self, aggregate: str, relation: str, value: str = "t0.__v") -> str:
        """Add a relation with a result for each group, from an aggregate over its rows in the relation."""
        sql = f"SELECT {self.listed}, {aggregate} AS __v FROM {relation} GROUP BY {self.listed}"
        return self.each_group(value, self.steps.add(sql))


@dataclass(frozen=True)
class Recipe:
    """All that is needed to build the aggregate that reads a state."""

    base: str
    suffixes: tuple[str, ...]
    parameters: tuple[Any, ...]
    types: tuple[str, ...]
    version: int | None = None  # of a user's aggregate

    @property
    def name(self) -> str:
        return self.base + "".join(self.suffixes)


class Aggregate:
    """A base or a chain, bound to its arguments' types. The planner asks these abilities, never names."""

    types: tuple[Type, ...]
    recipe: Recipe
    order_dependent = False  # the result follows arrival order
    uses_order = False  # arrival order can matter, if only in a tie
    skips_nulls = True
    value_is_state = False
    bounded = True  # the state does not grow with the group's rows
    keeps = ""  # the state, in words
    functions: Functions | None = None

    def parts(self, feed: Feed) -> list[Part]:
        raise NotImplementedError

    def value(self, columns: list[list[str]]) -> str | None:
        """Return the result as an expression over each part's merged columns, if no part has hidden keys.

        The columns are NULL for a group with no state.
        """
        return None

    def finish(self, scope: Scope, states: list[str]) -> str:
        """Return a relation of (keys, __v) with a row for each group, from one merged relation for each part."""
        columns = [[f"t{i}.{name}" for name in part.names] for i, part in enumerate(self.layout)]
        value = self.value(columns)
        assert value is not None, "an aggregate defines value() or finish()"
        return scope.each_group(value, *states)

    def install(self, con: Connection) -> None:
        """Create the functions that its SQL calls."""
        if self.functions:
            self.functions.install(con)

    def over(self, scope: Scope, rows: str, feed: Feed) -> str:
        """Update and finish in one pass over a relation that has the scope's keys."""
        states = [part.update_sql(rows, scope.keys, scope.depth) for part in self.parts(feed)]
        return self.finish(scope, [scope.steps.add(sql) for sql in states])

    @property
    def _sample_feed(self) -> Feed:
        return Feed(tuple(f"__a{i}" for i in range(len(self.types))), "__p")

    @property
    def _sample_rows(self) -> str:
        typed = (f"{datatypes.null(kind)} AS __a{i}" for i, kind in enumerate(self.types))
        return f"(SELECT {commas(['0 AS __g', '0::BIGINT AS __p'], typed)})"

    @functools.cached_property
    def layout(self) -> list[Part]:
        """The parts over sample arguments, for callers that need only their shape."""
        return self.parts(self._sample_feed)

    def state_types(self, part: Part) -> list[Type]:
        """Return the types of the hidden keys, then the columns, of a part in `layout`."""
        self.install(scratch())
        return list(scratch().sql(part.update_sql(self._sample_rows, ["__g"])).types[1:])

    @functools.cached_property
    def result_type(self) -> Type:
        self.install(scratch())
        steps = Steps()
        result = self.over(Scope(steps, "(SELECT 0 AS __g)", ("__g",)), self._sample_rows, self._sample_feed)
        return scratch().sql(steps.query(f"SELECT __v FROM {result}")).types[0]
