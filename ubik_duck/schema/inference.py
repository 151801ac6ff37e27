"""Infers a source's columns from the records seen so far."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from .fields import MAX_COLUMNS, ColumnUsage
from .lineage import Lineage
from .notation import Notation
from .profile import ColumnProfile, is_name, twins_among


class Observer:
    """Builds a profile of each of a source's columns, from the records that it is shown.

    Those that the query does not name get only a glance.
    """

    def __init__(self, use: ColumnUsage, notation: Notation | None = None) -> None:
        self._use, self._notation = use, notation or Notation()
        self.columns = self.unseen()
        self.lineage = Lineage(use.named)
        self.supplied: set[str] = set()  # the columns that come from elsewhere than the records, in lower case
        self.rows = 0
        self.closed = False  # whether the source lists its columns, as CSV and Parquet do
        self.is_too_wide = False  # whether a record, or all of them together, passed MAX_COLUMNS
        self._renamed: dict[str, str] = {}  # the columns of keys whose own name is taken

    @staticmethod
    def of_names(named: Iterable[str]) -> Observer:
        return Observer(ColumnUsage(frozenset(named)))

    def _looks_at(self, name: str) -> bool:
        wanted = self._use.takes_all or name.lower() in self._use.named
        is_new = name.lower() not in self.columns.members
        if is_new and len(self.columns.members) >= MAX_COLUMNS and name.lower() not in self._use.named:
            self.is_too_wide |= self._use.takes_all
            return False
        return is_name(name) if is_new else wanted or self.rows < 50

    def see_object(self, record: Mapping[str, Any]) -> None:
        self.rows += 1
        self.is_too_wide |= len(record) > MAX_COLUMNS
        twins = twins_among(record)
        for key, item in record.items():
            name = self._column_for(key, key.lower() in twins) if twins or self._renamed else key
            if self._looks_at(name):
                self.columns.member(name).add(item)

    def _column_for(self, key: str, is_twin: bool) -> str:
        """Return the name of a key's column.

        Once a record has both `e` and `E`, each has a column to itself, and the later is `E_1` as in DuckDB.
        """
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

    def unseen(self) -> ColumnProfile:
        """Return an empty profile, for a column that no record has had."""
        return ColumnProfile(self._use, self._notation)

    def see_header(self, names: Iterable[str]) -> None:
        is_first, self.closed = not self.columns.members, True
        for name in names:
            self.columns.member(name).is_required |= is_first

    def see_cells(self, cells: Iterable[tuple[str, str]], delimiter: str) -> None:
        self.rows += 1
        for name, text in cells:
            if self._looks_at(name):
                self.columns.member(name).add_cell(text, delimiter)

    def offer(self, types: Mapping[str, str]) -> None:
        """Add metadata columns, which exist only if the query names them, and then in place of any field of that name."""
        for name in [name for name in types if name in self._use.named]:
            self.columns.members[name] = name, self.unseen()
            self.columns.member(name).typed = [types[name]]

    def supply(self, name: str, kind: str) -> None:
        """Add a column that is filled in for the records that lack such a field.

        Where one has had it, that gives the type.
        """
        if name.lower() in self.supplied or name.lower() not in self.columns.members:
            self.supplied.add(name.lower())
            profile = self.columns.member(name)
            profile.typed = list(dict.fromkeys([*profile.typed, kind]))

    def see_types(self, types: Mapping[str, str]) -> None:
        self.rows += 1
        self.see_header(types)
        for name, kind in types.items():
            if kind not in (known := self.columns.member(name).typed):
                known.append(kind)
