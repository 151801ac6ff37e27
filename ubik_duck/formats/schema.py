"""A source's columns."""

from __future__ import annotations

from dataclasses import dataclass

MAX_COLUMNS = 4096


@dataclass(frozen=True)
class Field:
    type: str
    style: str = ""  # its spelling: 'comma', 'thousands' or 'unpadded' for numbers, 'dmy' or 'mdy' for dates


Schema = dict[str, Field]


def types_of(schema: Schema) -> dict[str, str]:
    return {name: field.type for name, field in schema.items()}
