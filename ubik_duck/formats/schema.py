"""A source's columns."""

from __future__ import annotations

from dataclasses import dataclass, field

MAX_COLUMNS = 32_768


@dataclass(frozen=True)
class Field:
    type: str
    # Its spelling. Numbers: 'comma', 'decimal comma' or 'thousands', and 'unpadded' if a leading zero is refused.
    # Times: 'dmy', 'mdy', or formats of strptime, one a line.
    style: str = ""
    key: str = ""  # in JSON, the one key that it is read from; without it, its name in any letter case
    marks: dict[str, list[str]] = field(default_factory=dict, compare=False)  # for Avro and Protobuf: see lineage.py


Schema = dict[str, Field]
Schemas = dict[str, Schema]  # by stream


def types_of(schema: Schema) -> dict[str, str]:
    return {name: field.type for name, field in schema.items()}


def types_by_stream(schemas: Schemas) -> dict[str, dict[str, str]]:
    return {key: types_of(schema) for key, schema in schemas.items()}
