"""Gives cells their columns' types. No value is rounded or turned into NULL in silence."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ..duck import datatypes, nesting
from ..duck.datatypes import Type
from ..duck.engine import Connection, Prepared, Slot, numbers, value
from . import convert
from .fields import Field, ReadSchema, path_to

# Unlike DuckDB's, Arrow's casts to these refuse to round a number or to drop an offset.
ARROW_TYPES = {
    "BIGINT": pa.int64(),
    "INTEGER": pa.int32(),
    "DOUBLE": pa.float64(),
    "VARCHAR": pa.string(),
    "DATE": pa.date32(),
    "TIMESTAMP": pa.timestamp("us"),
    "TIMESTAMP WITH TIME ZONE": pa.timestamp("us", "UTC"),
}
_PROBE = 64  # Arrow is slow to refuse many cells, so it is asked about a few first


class Conversion(NamedTuple):
    """All that decides how a column's cells are read."""

    field: Field
    kind: str  # of the payload
    given: str | None = None  # the cells' own type, unless they are text or JSON from a record
    dots_group: bool = False
    closed: frozenset[str] = frozenset()  # as in `ReadSchema`

    @property
    def style(self) -> str:
        return self.field.style if self.kind == "csv" or self.field.style in convert.GUESSED_STYLES else ""

    def sql(self) -> tuple[str, str]:
        """Return SQL for the value of `cell`, and for whether `value` has lost anything of it."""
        wanted, epochs = datatypes.parse(self.field.type), dict(self.field.epochs)
        if self.given == str(wanted):
            return "cell", "false"
        if not convert.is_nested(wanted):
            nulls = convert.CSV_NULLS if self.kind == "csv" else convert.JSON_NULLS
            converted = convert.from_text(
                "cell::VARCHAR", wanted, self.style, dots_group=self.dots_group, epoch=epochs.get("")
            )
            return converted, convert.misfit("cell::VARCHAR", "value", nulls)
        if self.given or self.kind == "typed":
            return f"TRY_CAST(cell AS {wanted})", "cell IS NOT NULL AND TRY(cell = value) IS NOT TRUE"
        if self.kind == "json":
            return convert.from_json("cell", wanted, epochs, self.closed)
        converted, misfit = convert.from_json("TRY_CAST(cell AS JSON)", wanted, epochs, self.closed)
        return converted, f"{misfit} OR (cell IS NOT NULL AND NOT json_valid(cell))"

    def by_arrow(self, cells: pa.ChunkedArray) -> pa.ChunkedArray | None:
        """Return the values, if Arrow's much quicker cast takes every cell as the SQL would."""
        wanted = ARROW_TYPES.get(self.field.type)
        if self.given:  # other Arrow types, such as a dictionary, would differ from chunk to chunk
            is_usual = cells.type == wanted or (self.given, cells.type) == ("VARCHAR", pa.large_string())
            is_usual |= pa.types.is_decimal128(cells.type)
            return cells if is_usual and self.given == self.field.type else None
        if cells.type == wanted:
            return cells
        if not wanted or self.style not in ("", "unpadded") or self._has_codes(cells):
            return None
        try:
            cells[:_PROBE].cast(wanted)
            return cells.cast(wanted)
        except pa.ArrowInvalid:
            return None

    def _has_codes(self, texts: pa.ChunkedArray) -> bool:
        """Return whether Arrow would read as an integer what the column refuses: 0x1f, or 007 if it is unpadded."""
        from pyarrow import compute

        if not self.style and self.field.type not in ("BIGINT", "INTEGER"):
            return False
        zeros = texts.filter(compute.starts_with(texts, "0"))
        if (compute.max(compute.binary_length(zeros)).as_py() or 0) <= 1:
            return False
        return bool(self.style or compute.any(compute.starts_with(zeros, "0x", ignore_case=True)).as_py())


class Converted(NamedTuple):
    """A column's values in its type."""

    name: str
    values: pa.ChunkedArray
    misfits: np.ndarray | None = None  # for each row, whether the type cannot take its cell


class Converter:
    """Converts columns of cells to the types of one schema."""

    def __init__(self, con: Connection, wanted: ReadSchema) -> None:
        self._con, self._wanted, self._prepared = con, wanted, Prepared(con)
        self._slots: dict[pa.DataType, Slot] = {}
        self._query = functools.cache(_query)

    def conversions(self, kind: str, given: Mapping[str, str], *, dots_group: bool) -> dict[str, Conversion]:
        """Return each column's conversion. `given` has the types of the cells that are not text."""
        found = {}
        for name, field in self._wanted.schema.items():
            own, closed = given.get(name), self._wanted.closed.get(name, frozenset())
            if own and convert.is_nested(datatypes.parse(own)):
                own = _known_part(datatypes.parse(own), datatypes.parse(field.type), closed)
            found[name] = Conversion(field, kind, own, dots_group, closed)
        return found

    def convert(self, table: pa.Table, conversions: dict[str, Conversion]) -> Iterator[Converted]:
        """Yield each column's values.

        Columns that are read alike go through one statement, end to end, as planning costs more than running.
        """
        alike = collections.defaultdict[tuple[Conversion, pa.DataType], dict[str, pa.ChunkedArray]](dict)
        present, rows = set(table.column_names), len(table)
        for name, conversion in conversions.items():
            cells = table[name] if name in present else pa.chunked_array([pa.nulls(rows, pa.string())])
            if (values := conversion.by_arrow(cells)) is not None:
                yield Converted(name, values)
            else:
                alike[conversion, cells.type][name] = cells
        for (conversion, arrow), columns in alike.items():
            cells = pa.chunked_array([chunk for column in columns.values() for chunk in column.chunks], arrow)
            with self._slot(arrow).holding(pa.Table.from_arrays([cells], ["given"])) as relation:
                values, marks = self._prepared.carry(self._query(conversion, relation)).columns
            misfits = numbers(marks).astype(bool).reshape(len(columns), rows)
            yield from (Converted(name, values.slice(i * rows, rows), misfits[i]) for i, name in enumerate(columns))

    def spelled(self, cell: pa.ChunkedArray, conversion: Conversion) -> str:
        """Return the text of one cell, for a message."""
        with self._slot(cell.type).holding(pa.Table.from_arrays([cell], ["given"])) as relation:
            return str(value(self._con, f"SELECT cell::VARCHAR FROM ({_cells(conversion, relation)})"))

    def _slot(self, arrow: pa.DataType) -> Slot:
        if arrow not in self._slots:
            self._slots[arrow] = Slot(self._con, f"__ubik_cells_{len(self._slots)}")
        return self._slots[arrow]


def _cells(conversion: Conversion, relation: str) -> str:
    return f"SELECT {f'given::{conversion.given}' if conversion.given else 'given'} AS cell FROM {relation}"


def _query(conversion: Conversion, relation: str) -> str:
    converted, misfit = conversion.sql()
    rows = f"SELECT cell, {converted} AS value FROM ({_cells(conversion, relation)})"
    return f"SELECT value, coalesce({misfit}, false)::BIGINT FROM ({rows})"


def _known_part(given: Type, wanted: Type, closed: frozenset[str], path: str = "") -> str:
    """Return the given type, without the fields that the wanted one lacks, unless their struct is closed."""
    if path in closed:
        return str(given)
    known = {name.lower(): member for name, member in nesting.members(wanted)} if given.id == wanted.id else {}
    kept = [
        (name, _known_part(member, known[name.lower()], closed, path_to(path, given, name)))
        for name, member in nesting.members(given)
        if name.lower() in known
    ]
    if not kept:
        return str(given)
    spelled = datatypes.struct_type(kept) if given.id == "struct" else nesting.spelled(given, [k for _, k in kept])
    return str(datatypes.parse(spelled))
