"""Which fields are the same across the schemas of an Avro or Protobuf source, and what types hold them all.

A field keeps its identity through a rename by its marks: its name and aliases in Avro, and its number in Protobuf.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Mapping, Set
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from ..duck import datatypes, nesting
from ..duck.datatypes import Type
from .fields import Field, common_type

# Marks by path: '' is the column, and '/geo/lat' a field of its field. A union's path and '|' has its branches.
Marks = dict[str, list[str]]
_PROMOTIONS = {
    "int": ("long", "float", "double"),
    "long": ("float", "double"),
    "float": ("double",),
    "string": ("bytes",),
    "bytes": ("string",),
}


@dataclass(frozen=True, eq=False)
class Shape:
    """A value as one writer's schema has it. A record and a union are both read as a struct."""

    kind: Literal["plain", "record", "union", "list", "map"] = "plain"
    members: tuple[Shape, ...] = ()  # its fields, its branches, or its one kind of item
    name: str = ""  # as a field or a branch
    marks: frozenset[str] = frozenset()
    label: str = ""  # the name that it would have as a branch

    @functools.cached_property
    def places(self) -> dict[str, int]:
        """The place of each member, by its name in lower case and by its marks."""
        by_mark = {mark: place for place, member in enumerate(self.members) for mark in member.marks}
        return by_mark | {member.name.lower(): place for place, member in enumerate(self.members)}

    def place_of(self, name: str, marks: Iterable[str]) -> int | None:
        """Return the place of the member with this name, or else of one with any of these marks."""
        return next((self.places[key] for key in (name.lower(), *marks) if key in self.places), None)

    def branch_among(self, labels: Collection[str]) -> str:
        """Return the branch of a union that takes this value, by Avro's rules, or else its own label."""
        return next((each for each in (self.label, *_PROMOTIONS.get(self.label, ())) if each in labels), self.label)


class _Version(NamedTuple):
    """A value in one writer's schema, with its DuckDB types."""

    shape: Shape
    members: list[Type]  # the type of each of the shape's
    type: str = ""

    def member(self, place: int) -> _Version:
        shape, kind = self.shape.members[place], self.members[place]
        inner = [member for _, member in nesting.members(kind)]
        return _Version(shape, inner[1:] if shape.kind == "map" else inner, str(kind))

    @property
    def branches(self) -> list[_Version]:
        """A union's branches, or else the value itself."""
        return [self.member(place) for place in range(len(self.members))] if self.shape.kind == "union" else [self]


class Lineage:
    """The writers' schemas that a source has shown."""

    def __init__(self, named: Set[str]) -> None:
        """`named` are the columns and fields that the query names, in lower case."""
        self._named = named
        self._records: dict[Shape, _Version] = {}

    def see(self, record: Shape, types: Mapping[str, str]) -> None:
        self._records[record] = _Version(record, list(map(datatypes.parse, types.values())))

    def choices(self, name: str, found: list[Field], *, is_declared: bool) -> list[Field]:
        """Return a column's choices with its marks, and first the types that span its renames and unions."""
        if not self._records:
            return found
        marks: Marks = {}
        merges = [_Merge(marks, self._named, way) for way in (None, "narrow", "union")]
        types = [merge.field(name, list(self._records.values()), "") for merge in merges]
        if merges[0].has_drifted and not is_declared:
            found = [Field(str(datatypes.parse(kind))) for kind in dict.fromkeys(types)]
        return [replace(field, marks=marks) for field in found]


@dataclass
class _Merge:
    """Finds one type for all versions of a field, and notes its marks on the way."""

    marks: Marks
    named: Set[str]
    # Where only some versions have a union: the others' type, or the union. None goes by what the query names.
    way: str | None
    has_drifted: bool = False

    def field(self, name: str, records: list[_Version], path: str) -> str:
        marks, known = {name.lower()}, set[str]()
        while new := marks - known:
            known |= new
            for shape in (record.shape for record in records):
                marks = marks.union(*(shape.members[shape.places[key]].marks for key in new if key in shape.places))
        if others := sorted(marks - {name.lower()}):
            self.marks[path] = others
        places = ((record, record.shape.place_of(name, others)) for record in records)
        versions = [record.member(place) for record, place in places if place is not None]
        self.has_drifted |= any(each.shape.name.lower() != name.lower() for each in versions)
        return self._value(versions, path) if versions else datatypes.UNKNOWN

    def _value(self, versions: list[_Version], path: str) -> str:
        versions = [each for each in versions if each.type != datatypes.UNKNOWN] or versions
        kinds = {each.shape.kind for each in versions}
        if "union" in kinds:
            return self._union(versions, path)
        if kinds == {"record"}:
            names = {member.name.lower(): member.name for each in versions for member in each.shape.members}
            members = [(name, self.field(name, versions, f"{path}/{key}")) for key, name in names.items()]
            return datatypes.struct_type(members)
        if kinds in ({"list"}, {"map"}):
            item = self._value([each.member(0) for each in versions], path)
            key = datatypes.element(datatypes.parse(versions[0].type))
            return f"{item}[]" if kinds == {"list"} else f"MAP({key}, {item})"
        return common_type(each.type for each in versions)

    def _union(self, versions: list[_Version], path: str) -> str:
        others = [each for each in versions if each.shape.kind != "union"]
        branches: dict[str, list[_Version]] = {}
        for branch in (branch for each in versions if each.shape.kind == "union" for branch in each.branches):
            branches.setdefault(branch.shape.name, []).append(branch)
        for each in others:
            branches.setdefault(each.shape.branch_among(branches), []).append(each)
        self.marks[f"{path}|"] = list(branches)
        self.has_drifted |= bool(others)
        members = [(label, self._value(each, f"{path}/{label.lower()}")) for label, each in branches.items()]
        way = (self.way or self._way(branches, others)) if others else "union"
        if way == "narrow":
            return self._value(others, path)
        return datatypes.struct_type(members) if way == "union" else common_type(kind for _, kind in members)

    def _way(self, branches: Mapping[str, list[_Version]], others: list[_Version]) -> str:
        """Return the way that has the members that the query names, or else one that holds every value."""
        own = {each.shape.name.lower() for each in others}  # a record is often named as its field is
        if not (self.named - own).isdisjoint(map(str.lower, branches)):
            return "union"
        if any(member.name.lower() in self.named for each in others for member in each.shape.members):
            return "narrow"
        return "common" if all(each[0].shape.kind == "plain" for each in branches.values()) else "union"
