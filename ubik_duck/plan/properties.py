"""The parts of a node's properties: its columns, its keys and its event time."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ..duck.datatypes import Type
from ..operators.windows import Window
from .lineage import Lineage

_PICKING = ("OPERATOR_COALESCE", "greatest", "least")


@dataclass(frozen=True)
class Column:
    name: str  # two columns may share one
    type: Type
    lineage: Lineage
    bound: str | None = None  # 'start' or 'end', if it is that of the row's window
    label: str = ""  # for people, if the planner has named it


@dataclass(frozen=True)
class Upsert:
    """Rows that come take the place of all that their key had. With an empty key they replace the whole result."""

    key: tuple[Lineage, ...]


@dataclass(frozen=True)
class Key:
    """Values that tell rows or groups apart, within a window if there is one."""

    values: frozenset[Lineage]
    window: Window | None = None

    def places(self, columns: Sequence[Column]) -> tuple[int, ...] | None:
        """Return the numbers of the columns that have the key, if all of it is there."""
        lacks_window = self.window and self.window.identified_by.isdisjoint(column.bound for column in columns)
        if lacks_window or not self.values <= {column.lineage for column in columns}:
            return None
        return tuple(n for n, each in enumerate(columns) if each.lineage in self.values or (self.window and each.bound))


@dataclass(frozen=True)
class EventTime:
    """Which timestamps of a node's rows its watermark holds for, and how a flush reaches the node."""

    usable: frozenset[Lineage] | None = frozenset()  # None while any may still become its streams' event time
    sides: Mapping[Lineage, int] = field(default_factory=dict)  # a join's times, each NULL in a row without its side
    stages: int = 0  # how many operators since the last join or union have held the rows for a watermark
    looks_ahead: bool = False  # an OVER upstream waits for later rows
    follows_look_ahead: bool = False  # and a join or a union is in between

    @staticmethod
    def merged(inputs: Iterable[EventTime], usable: frozenset[Lineage] | None) -> EventTime:
        looks_ahead = any(each.looks_ahead for each in inputs)
        return EventTime(usable, looks_ahead=looks_ahead, follows_look_ahead=looks_ahead)

    def holds_for(self, time: Lineage) -> bool:
        """Return whether a time is usable, or is a choice among a join's times that is never NULL."""
        usable = self.usable or frozenset()
        if time.function not in _PICKING or not all(part in self.sides for part in time.parts):
            return time in usable
        return len({self.sides[part] for part in time.parts}) > 1 or not usable.isdisjoint(time.parts)
