"""A source's schema, and what a query takes of it.

A path names a place within a value: '' is the value itself, and '/geo/lat' a field of its field, in lower case.
A list's elements have the list's path.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import duckdb

from ..duck import datatypes, nesting
from ..duck.datatypes import Type

MAX_COLUMNS = 32_768
RECORD = ""  # in place of a column's name, stands for the record as a whole


@dataclass(frozen=True)
class Field:
    """A column's type, and how its values are written in the source."""

    type: str
    # Its spelling. Numbers: 'comma', 'decimal comma' or 'thousands', and 'unpadded' if a leading zero is refused.
    # Times: 'dmy', 'mdy', or formats of strptime, one a line.
    style: str = ""
    key: str = ""  # in JSON, the one key that it is read from; without it, its name in any letter case
    epochs: tuple[tuple[str, int], ...] = ()  # by path, the unit of a time that is a number: 3 for milliseconds
    is_required: bool = False  # whether each CSV header must have it, as the source's first did
    marks: dict[str, list[str]] = field(default_factory=dict, compare=False)  # for Avro and Protobuf: see lineage.py

    def __post_init__(self) -> None:
        object.__setattr__(self, "epochs", tuple(sorted(dict(self.epochs).items())))  # one pair for each path

    def with_epochs_of(self, other: Field) -> Field:
        """Return it with the other's units too. One that it has stays, as earlier rows were read by that."""
        return replace(self, epochs=(*other.epochs, *self.epochs))

    def to_record(self) -> dict[str, Any]:
        return {
            "type": self.type,
            "style": self.style,
            "key": self.key,
            "epochs": [list(pair) for pair in self.epochs],
            "is_required": self.is_required,
            "marks": self.marks,
        }

    @staticmethod
    def from_record(record: Mapping[str, Any]) -> Field:
        return Field(
            type=record["type"],
            style=record["style"],
            key=record["key"],
            epochs=record["epochs"],
            is_required=record["is_required"],
            marks=record["marks"],
        )


Schema = dict[str, Field]
Schemas = dict[str, Schema]  # by stream


def types_of(schema: Schema) -> dict[str, str]:
    return {name: field.type for name, field in schema.items()}


def types_by_stream(schemas: Schemas) -> dict[str, dict[str, str]]:
    return {key: types_of(schema) for key, schema in schemas.items()}


def common_type(types: Iterable[str]) -> str:
    """Return the type to which DuckDB casts all of these, or VARCHAR if there is none."""
    first, *others = distinct = dict.fromkeys(types)
    try:
        return str(datatypes.common(distinct)) if others else first
    except duckdb.Error:
        return "VARCHAR"


def path_to(path: str, parent: Type, member: str) -> str:
    return f"{path}/{member.lower()}" if parent.id == "struct" else path


def paths(kind: Type, path: str = "") -> Iterator[tuple[str, Type]]:
    """Yield a type and each type within it, with their paths."""
    yield path, kind
    for name, member in nesting.members(kind):
        yield from paths(member, path_to(path, kind, name))


@dataclass(frozen=True)
class ColumnUsage:
    """What a query takes of a stream. It goes by names alone, in lower case, so it may say too much but never too little."""

    named: frozenset[str] = frozenset()  # of columns and fields
    whole: frozenset[str] = frozenset()  # those that are used otherwise than to pick a field
    takes_all: bool = False  # as a star does
    fields: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # those that are picked of each

    def takes_whole(self, name: str) -> bool:
        return self.takes_all or name.lower() in self.whole

    def _picked(self, name: str, kind: Type) -> list[tuple[str, Type]]:
        """Return the fields that are read of a struct, or none if it is read whole."""
        members = nesting.members(kind) if kind.id == "struct" and not self.takes_whole(name) else []
        return [(member, inner) for member, inner in members if member.lower() in self.named]

    def narrowed(self, name: str, kind: Type) -> str:
        """Return a column's type without the fields that are not read."""
        picked = [(member, self.narrowed(member, inner)) for member, inner in self._picked(name, kind)]
        return str(datatypes.parse(datatypes.struct_type(picked))) if picked else str(kind)

    def whole_objects(self, name: str, kind: Type, path: str = "") -> frozenset[str]:
        """Return the paths of the structs in a column that are read with all their fields."""
        if picked := self._picked(name, kind):
            return frozenset().union(*(self.whole_objects(*each, path_to(path, kind, each[0])) for each in picked))
        is_taken = kind.id != "struct" or self.takes_whole(name)
        return frozenset(inner for inner, each in paths(kind, path) if is_taken and each.id == "struct")

    def changed(self, name: str, old: Type, new: Type) -> str:
        """Return the new type, but with the old one's fields wherever they are not read."""
        if old.id != "struct" or new.id != "struct" or self.takes_whole(name):
            return str(new)
        members = {member.lower(): (member, str(kind)) for member, kind in nesting.members(old)}
        for member, kind in self._picked(name, new):
            spelled, was = members.get(member.lower(), (member, str(kind)))
            members[member.lower()] = spelled, self.changed(member, datatypes.parse(was), kind)
        return str(datatypes.parse(datatypes.struct_type(list(members.values()))))


@dataclass(frozen=True)
class ReadSchema:
    """The columns that a decoder is to read."""

    schema: Schema
    # By column, the paths of the objects in which an unknown field would be lost, and so is a misfit. See RECORD.
    closed: Mapping[str, frozenset[str]] = field(default_factory=dict)
