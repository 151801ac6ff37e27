"""A delivery's rows as the values and keys of messages."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from ...duck import datatypes, nesting
from ...duck.datatypes import Type
from ...duck.engine import numbers, rows_where
from ...duck.quoting import commas
from ...duck.results import Results
from ..sink import Delivery, Refused

Message = tuple[bytes | None, bytes | None]  # a value and a key
_SPELLED_SEVERAL_WAYS = (*datatypes.FLOATS, "interval")


class JsonEncoding:
    format: ClassVar[str] = "json"

    def refusals(self, results: Results) -> dict[int, str]:
        """Return why it cannot hold some rows, by their places."""
        return {}

    def encode(self, results: Results, part: str) -> list[bytes]:
        """Return each row's bytes. `part` is 'key' or 'value'."""
        return list(results.query(f"encode({results.json_objects()})").column(0).to_pylist())


class AvroEncoding:
    """Avro in a registry's framing. Each schema is registered under TOPIC-value or TOPIC-key as it is first used."""

    format: ClassVar[str] = "avro"

    def __init__(self, topic: str, settings: Mapping[str, Any]) -> None:
        from .registry import Registry

        self._topic = topic
        self._registry = Registry(settings, self.format, "SINK_ERROR")

    def refusals(self, results: Results) -> dict[int, str]:
        from ...formats.avro import writer

        return writer.refusals(results)

    def encode(self, results: Results, part: str) -> list[bytes]:
        from ...formats.avro import writer
        from .framing import header

        schema = writer.schema_of(part.title(), results.names, results.types)
        number = self._registry.register(f"{self._topic}-{part}", json.dumps(schema))
        return list(writer.encoded(results, schema, header(number)))


def messages(delivery: Delivery, encoding: JsonEncoding | AvroEncoding, *, normalizes_keys: bool) -> dict[int, Message]:
    """Return the messages, by the places of their rows. A delete is a tombstone, unless its key gets a new row."""
    results, rows = delivery.results, len(delivery.results.table)
    inserts = numbers(delivery.deletes) == 0 if delivery.deletes else np.ones(rows, bool)
    keys = _key_columns(results, delivery.keys) if delivery.keys else None
    causes = {place: cause for place, cause in encoding.refusals(results).items() if inserts[place]}
    if causes := causes | (encoding.refusals(keys) if keys else {}):
        raise Refused(causes, "Cast the column to VARCHAR in the query, or leave such rows out.")
    values = iter(encoding.encode(replace(results, table=rows_where(results.table, inserts)), "value"))
    if not keys:
        return {place: (value, None) for place, value in enumerate(values)}
    spelled = encoding.encode(_normalized(keys) if normalizes_keys else keys, "key")
    found: dict[int, Message] = {
        place: (next(values) if inserts[place] else None, key) for place, key in enumerate(spelled)
    }
    if delivery.superseded:
        steps = numbers(delivery.steps).tolist() if delivery.steps else [0] * rows
        written = {(steps[place], key) for place, (value, key) in found.items() if value}
        for place in (number - delivery.first for number in delivery.superseded):
            # A new row replaces the old only under the very same bytes. It may be in the next delivery.
            if (steps[place], spelled[place]) in written or (steps[place] == steps[-1] and not delivery.ends_commit):
                del found[place]
    return found


def _key_columns(results: Results, places: Sequence[int]) -> Results:
    return Results(results.table.select(places), [results.names[i] for i in places], [results.types[i] for i in places])


def _normalized(keys: Results) -> Results:
    """Return the keys with one spelling for each group. DuckDB takes 0.0 and -0.0 for the same, and Kafka compares bytes."""
    columns = keys.columns()
    if not any(nesting.holds(kind, _SPELLED_SEVERAL_WAYS) for _, kind in columns):
        return keys
    table = keys.query(commas(f"{_normal(sql, kind)} AS c{i}" for i, (sql, kind) in enumerate(columns)))
    return Results(table, keys.names, keys.types)


def _normal(sql: str, kind: Type, depth: int = 0) -> str:
    if not nesting.holds(kind, _SPELLED_SEVERAL_WAYS):
        return sql
    item, members = f"item{depth}", [member for _, member in nesting.members(kind)]
    if kind.id in datatypes.FLOATS:
        normal = f"CASE WHEN {sql} = 0 THEN 0 WHEN isnan({sql}) THEN 'nan'::{kind} ELSE {sql} END"
    elif kind.id == "interval":
        normal = f"normalized_interval({sql})"
    elif kind.id in datatypes.LISTS:
        normal = f"list_transform({sql}, lambda {item}: {_normal(item, members[0], depth + 1)})"
    elif kind.id == "map":
        entry = commas(
            _normal(f"{item}.{part}", each, depth + 1) for part, each in zip(("key", "value"), members, strict=True)
        )
        normal = f"map_from_entries(list_transform(map_entries({sql}), lambda {item}: row({entry})))"
    elif kind.id in datatypes.STRUCTS:
        fields = commas(_normal(f"struct_extract_at({sql}, {i})", each, depth) for i, each in enumerate(members, 1))
        normal = f"CASE WHEN {sql} IS NOT NULL THEN row({fields}) END"
    else:
        return sql
    return f"({normal})::{kind}"
