"""Typed columns straight from the bytes of JSON or CSV, by the compiled module.

It gives only the rows that DuckDB would read alike, and leaves every other record to DuckDB.
"""

from __future__ import annotations

import enum
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from .. import native
from ..duck import datatypes
from ..duck.datatypes import Type
from ..schema.convert import CSV_NULLS
from ..schema.converter import ARROW_TYPES
from ..schema.fields import RECORD, Field, ReadSchema, path_to
from .dialect import Dialect
from .payloads import record_offsets

if TYPE_CHECKING:
    from ..native._native import CsvDialect, Description, Filled, Span

_Kind = enum.IntEnum(
    "_Kind", "NOTHING BOOLEAN INTEGER BIGINT DOUBLE DECIMAL DATE TIMESTAMP VARCHAR LIST STRUCT", start=0
)
_KINDS = {kind.name: kind for kind in _Kind} | {
    datatypes.UNKNOWN: _Kind.NOTHING,
    "TIMESTAMP WITH TIME ZONE": _Kind.TIMESTAMP,
}
_PLAIN = ARROW_TYPES | {datatypes.UNKNOWN: pa.null(), "BOOLEAN": pa.bool8()}  # as our connections give them


class Unscannable(Exception):
    """The scanner cannot read some columns, so DuckDB has to read every record. The message says why."""


@dataclass(frozen=True)
class _Column:
    """A column, or a place within one, as the compiled module is told of it."""

    kind: _Kind
    key: str
    arrow: pa.DataType
    members: tuple[_Column, ...] = ()
    precision: int = 0  # of a DECIMAL
    scale: int = -1  # of a DECIMAL; for a time, the decimal digits from its epoch's unit to nanoseconds
    is_closed: bool = False  # as in `ReadSchema`

    @staticmethod
    def of(key: str, kind: Type, field: Field, closed: Collection[str], path: str = "") -> _Column:
        """Describe a column, or the place within it at a path."""
        if str(kind) in _PLAIN:
            digits = dict(field.epochs).get(path)
            return _Column(_KINDS[str(kind)], key, _PLAIN[str(kind)], scale=-1 if digits is None else 9 - digits)
        if kind.id == "decimal":
            sizes: dict[str, Any] = dict(kind.children)
            return _Column(_Kind.DECIMAL, key, pa.decimal128(**sizes), **sizes)
        members = [
            _Column.of(name, inner, field, closed, path_to(path, kind, name)) for name, inner in datatypes.fields(kind)
        ]
        if kind.id == "list":
            return _Column(_Kind.LIST, key, pa.list_(members[0].arrow), tuple(members))
        if kind.id == "struct":
            return _Column.of_members(key, members, is_closed=path in closed)
        raise Unscannable(f"the scanner does not read {kind}")

    @staticmethod
    def of_members(key: str, members: Sequence[_Column], *, is_closed: bool) -> _Column:
        """Describe a JSON object. The module searches its members by key, so it has them sorted."""
        if len({member.key.lower() for member in members}) < len(members):
            raise Unscannable("two keys differ only in letter case")
        ordered = sorted(members, key=lambda member: (len(encoded := member.key.encode()), encoded.lower()))
        return _Column(_Kind.STRUCT, key, _struct_of(members), tuple(ordered), is_closed=is_closed)

    @staticmethod
    def of_cells(members: Sequence[_Column]) -> _Column:
        """Describe a CSV row, whose members are in the order of their cells."""
        if any(member.members for member in members):
            raise Unscannable("the scanner does not read JSON within CSV")
        return _Column(_Kind.STRUCT, "", _struct_of(members), tuple(members))

    def description(self) -> Description:
        members = tuple(member.description() for member in self.members)
        return self.kind, self.key.encode(), self.precision, self.scale, self.is_closed, members

    def array(self, owner: object, filled: Filled) -> pa.Array:
        """Wrap what the module has written, without a copy."""
        rows, validity, values, text, members = filled
        if self.kind is _Kind.NOTHING:
            return pa.nulls(rows)
        children = {each.key: each.array(owner, own) for each, own in zip(self.members, members, strict=True)}
        keys = self.arrow.names if self.kind is _Kind.STRUCT else children
        buffers = [_buffer(owner, span) for span in (validity, values, text)[: self.arrow.num_buffers]]
        return pa.Array.from_buffers(self.arrow, rows, buffers, children=[children[key] for key in keys])


def _struct_of(members: Sequence[_Column]) -> pa.DataType:
    return pa.struct([(member.key, member.arrow) for member in members])


def _buffer(owner: object, span: Span) -> pa.Buffer:
    return pa.foreign_buffer(*span, owner) if span[1] else pa.py_buffer(b"")


def _column(key: str, field: Field, closed: Collection[str]) -> _Column:
    if field.style not in ("", "unpadded"):  # no number with a leading zero is certain
        raise Unscannable(f"the scanner does not read the notation of {key}")
    return _Column.of(key, datatypes.parse(field.type), field, closed)


def _described(dialect: Dialect, wanted: list[int]) -> CsvDialect:
    if dialect.spaced:
        raise Unscannable("a space follows each delimiter")
    places, grammar = np.full(len(dialect.header), -1, np.int64), dialect.grammar
    places[wanted] = range(len(wanted))
    delimiter, quote, escape = (ord(mark or "\0") for mark in (grammar.delimiter, grammar.quote, grammar.escape))
    return delimiter, quote, escape, places.tobytes(), "".join(f"{null}\n" for null in CSV_NULLS).encode()


class Scanner:
    """Reads some columns from JSON, or from CSV of one dialect. Making one raises `Unscannable` if it cannot."""

    def __init__(self, wanted: ReadSchema, dialect: Dialect | None = None) -> None:
        if not native.compiled:
            raise Unscannable(native.absence)
        schema, closed = wanted.schema, wanted.closed
        if dialect:
            places = dialect.places(schema)
            self._keys = {name: name for name in sorted(places, key=places.__getitem__)}
        else:
            self._keys = {name: field.key or name for name, field in schema.items()}
        columns = [_column(key, schema[name], closed.get(name, ())) for name, key in self._keys.items()]
        self._table = (
            _Column.of_cells(columns) if dialect else _Column.of_members("", columns, is_closed=RECORD in closed)
        )
        self._description = self._table.description()
        self._dialect = [_described(dialect, sorted(places.values()))] if dialect else []

    def scan(self, texts: pa.Array) -> tuple[dict[str, pa.Array], np.ndarray]:
        """Return the columns of the records that are certain, and for each record whether it is."""
        data = texts.buffers()[2] or b""
        owner, filled, marks = native.compiled.scan(self._description, data, record_offsets(texts), *self._dialect)
        table = self._table.array(owner, filled)
        return {name: table.field(key) for name, key in self._keys.items()}, np.frombuffer(marks, bool)
