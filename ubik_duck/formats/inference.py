"""A source's columns, from the records seen so far."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Set
from typing import Any

from .evidence import Evidence, Reading, twins_among
from .lineage import Lineage
from .notation import Notation
from .schema import MAX_COLUMNS


class Observer:
    """Gathers evidence on a source's columns. Those that the query does not name get only a glance."""

    def __init__(
        self, named: Set[str], takes_all: bool, whole: Set[str] = frozenset(), notation: Notation | None = None
    ) -> None:
        self._reading = Reading(named, whole, notation or Notation())
        self.columns = Evidence(self._reading, is_whole=takes_all)
        self.lineage = Lineage(named)
        self.rows = 0
        self.closed = False  # whether the source lists its columns, as CSV and Parquet do
        self.is_too_wide = False  # whether a record, or all of them together, passed MAX_COLUMNS
        self._renamed: dict[str, str] = {}  # the columns of keys whose own name is taken
        self._named, self._takes_all = named, takes_all

    def _looks_at(self, name: str) -> bool:
        wanted = self._takes_all or name.lower() in self._named
        is_new = name.lower() not in self.columns.members
        if is_new and len(self.columns.members) >= MAX_COLUMNS and name.lower() not in self._named:
            self.is_too_wide |= self._takes_all
            return False
        return bool(name) and (wanted or self.rows < 50 or is_new)

    def see_object(self, record: Mapping[str, Any]) -> None:
        self.rows += 1
        self.is_too_wide |= len(record) > MAX_COLUMNS
        twins = twins_among(record)
        for key, item in record.items():
            name = self._column_for(key, key.lower() in twins) if twins or self._renamed else key
            if self._looks_at(name):
                self.columns.member(name).add(item)

    def _column_for(self, key: str, is_twin: bool) -> str:
        """Once a record has both `e` and `E`, each has a column to itself, and the later is `E_1` as in DuckDB."""
        members = self.columns.members
        if key in self._renamed or key.lower() not in members:
            return self._renamed.get(key, key)
        first, holder = members[key.lower()]
        if is_twin:
            holder.key = holder.key or first
        if holder.key in ("", key):
            return key
        name = next(name for n in itertools.count(1) if (name := f"{key}_{n}").lower() not in members)
        self._renamed[key], self.columns.member(name).key = name, key
        return name

    def unseen(self) -> Evidence:
        """For a column that no record has had."""
        return Evidence(self._reading)

    def see_header(self, names: Iterable[str]) -> None:
        self.closed = True
        for name in names:
            self.columns.member(name)

    def see_cells(self, cells: Iterable[tuple[str, str]], delimiter: str) -> None:
        self.rows += 1
        for name, text in cells:
            if self._looks_at(name):
                self.columns.member(name).add_cell(text, delimiter)

    def offer(self, types: Mapping[str, str]) -> None:
        """Columns that exist only if the query names them, and then in place of any field of that name."""
        for name in [name for name in types if name in self._named]:
            self.columns.members[name] = name, self.unseen()
            self.columns.member(name).typed = [types[name]]

    def see_types(self, types: Mapping[str, str]) -> None:
        self.rows += 1
        self.see_header(types)
        for name, kind in types.items():
            if kind not in (known := self.columns.member(name).typed):
                known.append(kind)
