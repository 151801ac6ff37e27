"""Schema evolution: the schema that a stream needs once its records no longer fit the one that it has."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import pyarrow as pa

from ..duck import datatypes
from ..formats.payloads import Payload
from ..schema import convert
from ..schema.fields import RECORD, Field, Schema, paths
from .sampling import SHOWN_ROWS, Sampler


def observe(sampler: Sampler, schema: Schema, payload: Payload, misfits: Mapping[str, list[int]]) -> None:
    """Add the rows that did not fit to the samples. A payload with types shows no value, so it is asked for its numbers."""
    sampler.sample()
    sampler.show_misfits(payload, misfits)
    if payload.kind != "typed":
        return
    rows = payload.records({name: schema[name] for name in misfits}).table[:SHOWN_ROWS]
    for name in misfits:
        if name in rows.column_names and _is_number(rows[name].type):
            for number in rows[name].drop_null().to_pylist():
                sampler.observer.columns.member(name).add_epoch(float(number))


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind))


def with_epochs(sampler: Sampler, schema: Schema) -> Schema:
    """Return the schema with the units that are known by now."""
    return schema | {
        name: field.with_epochs_of(sampler.observer.columns.member(name).completed(field))
        for name, field in schema.items()
        if sampler.has(name) and any(convert.is_time(kind) for _, kind in paths(datatypes.parse(field.type)))
    }


def wider(sampler: Sampler, schema: Schema, misfits: Mapping[str, list[int]]) -> Schema:
    """Return the schema with types that take the observed misfits too, whether or not the query does."""
    found = dict(schema)
    for name in filter(sampler.has, misfits):
        profile, old = sampler.observer.columns.member(name), schema[name]
        if _succeeding(sampler, name, old, profile.choices()[0]) == old:
            profile.add_odd_value()
        found[name] = _succeeding(sampler, name, old, profile.choices()[0])
    added = with_new_columns(sampler, found) if RECORD in misfits else {}
    return found | {name: field for name, field in added.items() if field.type != datatypes.UNKNOWN}


def successors(sampler: Sampler, name: str, old: Field | None) -> list[Field]:
    """Return the fields that a column could have, the widest first. Its present one is among them."""
    found = sampler.choices()[sampler.observer.columns.members[name.lower()][0]]
    return list(dict.fromkeys([*(_succeeding(sampler, name, old, field) for field in found), old])) if old else found


def _succeeding(sampler: Sampler, name: str, old: Field, new: Field) -> Field:
    """Return the field that replaces `old`. It has the new type only in the parts that the query reads."""
    kind = sampler.use.changed(name, datatypes.parse(old.type), datatypes.parse(new.type))
    is_same = kind == str(datatypes.parse(old.type))
    return replace(
        new,
        type=old.type if is_same else kind,
        epochs=old.with_epochs_of(new).epochs,
        is_required=old.is_required,
        marks=old.marks | new.marks,
    )


def new_columns(sampler: Sampler, schema: Schema, payload: Payload) -> list[str]:
    """Return those that a star would take of a header or a writer's schema, and that the job lacks."""
    if not sampler.use.takes_all or payload.kind == "json":
        return []
    payload.show(observer := sampler.new_observer(), ())
    known = {name.lower() for name in schema} | observer.supplied
    return [name for key, (name, _) in observer.columns.members.items() if key not in known]


def with_new_columns(sampler: Sampler, schema: Schema) -> Schema:
    """Return the schema with the columns that have been observed since it was made."""
    known = {name.lower() for name in schema}
    return schema | {name: found[0] for name, found in sampler.choices().items() if name.lower() not in known}
