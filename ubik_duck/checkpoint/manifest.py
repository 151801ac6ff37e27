"""What each stored table and column holds. State is found by its ids, never by its place or its name."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from ..duck.datatypes import widened
from ..duck.quoting import commas
from .records import Record


@dataclass(frozen=True)
class StateColumn:
    name: str  # in a stored table's description it may be a constant, for a column that the table lacks
    type: str
    id: str = ""  # from the lineage of its values; an operator's own columns go by their names
    label: str = field(default="", compare=False)  # for messages, and not stored


@dataclass(frozen=True)
class StateTable:
    name: str
    operator: str  # its id, which stays with the operator's fingerprint from plan to plan
    holds: tuple[str, ...]  # its role in the operator, or the ids of the calls' parts that share it
    columns: tuple[StateColumn, ...]
    key: tuple[str, ...] = ()  # rows that differ in these columns never meet

    @property
    def definition(self) -> str:
        return commas(f"{column.name} {column.type}" for column in self.columns)

    def typed(self, rows: str) -> str:
        """Return a query for rows that have these columns, in this table's types."""
        return f"SELECT {commas(f'{each.name}::{each.type} AS {each.name}' for each in self.columns)} FROM {rows}"

    def by_id(self) -> dict[tuple[str, int], StateColumn]:
        """Return the columns by their ids. Those with the same values are numbered."""
        seen, found = collections.Counter[str](), {}
        for column in self.columns:
            seen[own := column.id or column.name] += 1
            found[own, seen[own]] = column
        return found

    def unused(self) -> StateTable:
        """Return the description of a table that is only to be dropped."""
        return replace(self, operator="", holds=())

    def to_record(self) -> Record:
        columns = [{"name": column.name, "type": column.type, "id": column.id} for column in self.columns]
        return {"name": self.name, "operator": self.operator, "holds": self.holds, "columns": columns, "key": self.key}

    @staticmethod
    def from_record(record: Record) -> StateTable:
        columns = tuple(StateColumn(column["name"], column["type"], column["id"]) for column in record["columns"])
        return StateTable(record["name"], record["operator"], tuple(record["holds"]), columns, tuple(record["key"]))


Manifest = tuple[StateTable, ...]


def result_columns(types: Iterable[str]) -> tuple[StateColumn, ...]:
    """Return a result's columns under plain names, as two of them may share their own."""
    return tuple(StateColumn(f"c{i}", kind, label=f"result column {i + 1}") for i, kind in enumerate(types))


def source_of(table: StateTable, stored: Manifest) -> StateTable | None:
    """Return the stored table that has a wanted table's rows."""
    alike = (each for each in stored if each.operator == table.operator and not set(each.holds).isdisjoint(table.holds))
    return table if table in stored else next(alike, None)


def lost(stored: Manifest, wanted: Manifest) -> str | None:
    """Return which of the stored state no wanted operator would take, if any."""
    gone = {table.operator for table in stored if table.operator} - {table.operator for table in wanted}
    return f"it has the state of a step, {min(gone)}, that this job lacks" if gone else None


def missing(stored: Manifest, wanted: Manifest) -> str | None:
    """Return why the stored state is not the state that is wanted, if it is not. A new operator starts with none."""
    kept = {table.operator for table in stored}
    for table in (table for table in wanted if table.operator in kept):
        if not (source := source_of(table, stored)):
            return f"it does not have the state for {table.name}"
        if absent := [column for own, column in table.by_id().items() if own not in source.by_id()]:
            return f"it does not have {absent[0].label or absent[0].name}"
    return lost(stored, wanted)


def missing_for_rows(stored: Manifest, wanted: Manifest, rows: Mapping[str, int]) -> str | None:
    """Return what is `missing`, if a table may change freely while it is empty. `rows` counts each stored table's."""
    in_use = tuple(table for table in stored if rows.get(table.name))
    return missing(in_use, tuple(each for each in wanted if source_of(each, in_use) or not source_of(each, stored)))


def relabelled(
    stored: Manifest,
    old: StateTable,
    new: StateTable,
    pairs: Mapping[str, str],
    constants: Mapping[str, str] | None = None,
) -> Iterator[StateTable]:
    """Yield the stored table that one plan knows as `old`, if there is one, described so that another finds `new` in it.

    For some of the new columns, `pairs` name the old one that has its values, and `constants` give SQL for them.
    """
    if not (source := source_of(old, stored)):
        return
    found, columns = source.by_id(), []
    held = {column.name: found[own] for own, column in old.by_id().items() if own in found}
    for column in new.columns:
        origin = held.get(pairs.get(column.name, "")) or replace(
            column, name=(constants or {}).get(column.name, "NULL")
        )
        columns.append(origin if origin == column else replace(origin, id=column.id or column.name))
    used = {column.name for column in columns}
    unused = (replace(column, id="unused") for column in source.columns if column.name not in used)
    yield replace(new, name=source.name, columns=(*columns, *unused))


def select_from(stored: Manifest, table: StateTable, place: Callable[[str], str]) -> str:
    """Return a query for a wanted table's rows, from the stored table in the `place` of its name. What it lacks is NULL."""
    source = source_of(table, stored)
    found = source.by_id() if source else {}
    columns = (
        f"{widened(found[own].name, column.type) if own in found else f'NULL::{column.type}'} AS {column.name}"
        for own, column in table.by_id().items()
    )
    return f"SELECT {commas(columns)} " + (f"FROM {place(source.name)}" if source else "LIMIT 0")
