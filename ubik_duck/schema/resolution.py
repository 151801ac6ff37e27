"""Gives a writer's values the names and the unions that a job's columns have, as Avro's schema resolution does."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

import duckdb
import numpy as np
import pyarrow as pa
from pyarrow import compute

from ..duck import datatypes, nesting
from ..duck.datatypes import Type
from ..duck.engine import fetch, registered, scratch
from ..duck.quoting import unique
from ..errors import describe
from .lineage import Marks, Shape


def resolved(record: Shape, columns: Collection[str] | None, values_of: Callable[[int], pa.Array]) -> pa.Table:
    """Return those of the columns that the record has, or all its fields. Raises ValueError if a value cannot be held.

    `columns` are names or a Schema. `values_of` gives the values of the field in a place.
    """
    arrays = {}
    for name in [member.name for member in record.members] if columns is None else columns:
        field = columns[name] if isinstance(columns, Mapping) else None
        if (place := record.place_of(name, field.marks.get("", ()) if field else ())) is not None:
            arrays[name] = array = values_of(place)
            if field:
                arrays[name] = _conformed(array, record.members[place], datatypes.parse(field.type), field.marks, "")
    return checked(arrays)


def _conformed(array: pa.Array, shape: Shape, wanted: Type, marks: Marks, path: str) -> pa.Array:
    members = nesting.members(wanted)
    if wanted.id == "struct" and (labels := _labels(shape, wanted, marks.get(f"{path}|", []))):
        return _as_union(array, shape, labels, wanted, marks, path)
    if shape.kind == "union":
        return _one_branch(array, shape, wanted, marks, path) if members else _any_branch(array, wanted)
    if shape.kind != _kind(wanted) or shape.kind == "plain":
        return array
    if shape.kind == "record":
        return _as_record(array, shape, wanted, marks, path)
    return with_items(array, lambda items: _conformed(items, shape.members[0], members[-1][1], marks, path))


def _labels(shape: Shape, wanted: Type, known: Collection[str]) -> Collection[str]:
    """Return the branches of the union that a struct stands for, or none if it is a record.

    They are the `known` ones, of which the struct may have only some. Without those, its members' names tell.
    """
    names = {spelling for name, _ in nesting.members(wanted) for spelling in (name, name.lower())}
    if names.intersection(known):
        return known
    if shape.kind == "union":
        return names if any(each.branch_among(names) in names for each in shape.members) else ()
    return names if shape.kind != "record" and shape.branch_among(names) in names else ()


def _kind(wanted: Type) -> str:
    return {"struct": "record", "list": "list", "array": "list", "map": "map"}.get(wanted.id, "plain")


def _as_record(array: pa.Array, shape: Shape, wanted: Type, marks: Marks, path: str) -> pa.Array:
    """Return the wanted fields under their wanted names, and then the writer's other fields."""
    arrays, found, rest = array.flatten(), {}, dict(enumerate(shape.members))
    for name, kind in nesting.members(wanted):
        inner = f"{path}/{name.lower()}"
        if (place := shape.place_of(name, marks.get(inner, ()))) is not None:
            found[name] = _conformed(arrays[place], shape.members[place], kind, marks, inner)
            rest.pop(place, None)
    found = found or _first_as_null(wanted, len(array))
    found |= {member.name: arrays[place] for place, member in rest.items()}
    return struct_of(list(found), list(found.values()), array.is_null())


def _first_as_null(wanted: Type, rows: int) -> dict[str, pa.Array]:
    """Return a member for a struct that has no wanted one, as DuckDB casts only structs that share a name."""
    return {nesting.members(wanted)[0][0]: pa.nulls(rows)}


def _as_union(
    array: pa.Array, shape: Shape, labels: Collection[str], wanted: Type, marks: Marks, path: str
) -> pa.Array:
    """Return a struct with each value in the member for its branch."""
    if shape.kind == "union":
        given = {branch.name: (branch, values) for branch, values in zip(shape.members, array.flatten(), strict=True)}
    else:
        given = {shape.label: (shape, array)}
    kinds, found = {name.lower(): kind for name, kind in nesting.members(wanted)}, dict[str, pa.Array]()
    for label, (branch, values) in given.items():
        if label not in labels and (wider := branch.branch_among(labels)) not in given.keys() | found.keys():
            label = wider
        kind = kinds.get(label.lower())
        found[label] = values if kind is None else _conformed(values, branch, kind, marks, f"{path}/{label.lower()}")
    if kinds.keys().isdisjoint(map(str.lower, found)):
        found |= _first_as_null(wanted, len(array))
    return struct_of(list(found), list(found.values()), array.is_null())


def _one_branch(array: pa.Array, union: Shape, wanted: Type, marks: Marks, path: str) -> pa.Array:
    """Return the branch that is most like a struct, list or map. Raises ValueError if a value is in another."""
    names = {name.lower() for name, _ in nesting.members(wanted)}
    branch, values = max(
        zip(union.members, array.flatten(), strict=True),
        key=lambda pair: (pair[0].kind == _kind(wanted), len(names & pair[0].places.keys())),
    )
    if values.null_count > array.null_count:
        raise ValueError(
            f"the field {union.name or 'item'} has become a union, and only its branch {branch.name} fits the column; "
            "a new job reads them all"
        )
    return _conformed(values, branch, wanted, marks, path)


def _any_branch(array: pa.Array, wanted: Type) -> pa.Array:
    """Return the branch that is set as text, which is then converted as any cell is. For a BLOB, bytes stay bytes."""
    branches = array.flatten()
    if wanted.id == "blob":
        return compute.coalesce(
            *(each if each.type == pa.binary() else _text(each).cast(pa.binary()) for each in branches)
        )
    return compute.coalesce(*map(_text, branches))


def _text(values: pa.Array) -> pa.Array:
    with registered(scratch(), "__ubik_branch", checked({"value": values})) as con:
        return fetch(con, "SELECT value::VARCHAR FROM __ubik_branch").column(0).combine_chunks().cast(pa.string())


def checked(columns: dict[str, pa.Array]) -> pa.Table:
    """Return the columns as a table.

    Raises ValueError for what DuckDB would fail on later: text that is not UTF-8, say, or a map with a key twice.
    """
    table = pa.Table.from_arrays(list(columns.values()), list(columns))
    table.validate(full=True)
    if with_maps := [field.name for field in table.schema if "map<" in str(field.type)]:
        try:
            with registered(scratch(), "__ubik_maps", table.select(with_maps)) as con:
                fetch(con, "FROM __ubik_maps")
        except duckdb.InvalidInputException as error:
            raise ValueError(describe(error)) from None
    return table


def struct_of(names: Sequence[str], members: Sequence[pa.Array], nulls: pa.Array) -> pa.Array:
    """Return a struct array. One with no members, which DuckDB cannot hold, is true where it is present."""
    if not members:
        return pa.array(np.ones(len(nulls), bool), mask=nulls.to_numpy(zero_copy_only=False))
    return pa.StructArray.from_arrays(members, unique(names), mask=nulls)


def with_items(array: pa.Array, convert: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Return a list with each element converted, or a map with each value. It must not be a slice."""
    if pa.types.is_map(array.type):
        return pa.MapArray.from_arrays(array.offsets, array.keys, convert(array.items), mask=array.is_null())
    return pa.ListArray.from_arrays(array.offsets, convert(array.values), mask=array.is_null())
