"""A payload of Debezium's envelopes, as the rows of their table."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ...duck.engine import carry, fetch, integers, numbers, registered, rows_where, scratch
from ...duck.quoting import commas, ident, literal
from ...schema.fields import ColumnUsage
from ...schema.inference import Observer
from ..changes import CHANGE, HIDDEN, UNCHANGED
from ..payloads import LINE, TEXT, BadRow, Payload, Records, chosen, no_rows, on_lines, show_json, without
from . import envelopes, rows
from .columns import Columns, pointer
from .rows import CAUSE

_ROWS = "__ubik_changed_rows"
_LOST = (
    "it adds a row, but has Debezium's placeholder for the value of {}, as when an update changes a key. "
    "Set the table's REPLICA IDENTITY FULL"
)


class _Part(NamedTuple):
    """The changes that have one schema, or none."""

    table: pa.Table  # LINE, the hidden columns, and the row in TEXT
    columns: Columns | None


class _Changes(NamedTuple):
    parts: list[_Part]
    records: Records  # with no rows: the span, the tombstones and the bad rows


@dataclass(frozen=True)
class DebeziumRows:
    """A payload that wraps a source's. It is typed if the envelopes have a schema, and else its rows are JSON."""

    payload: Payload
    key: tuple[str, ...]  # as in a ChangeFormat

    def __reduce__(self) -> tuple[type[DebeziumRows], tuple[object, ...]]:
        return DebeziumRows, (self.payload, self.key)

    @functools.cached_property
    def _changes(self) -> _Changes:
        found, records = envelopes.read(self.payload)
        parts, bad, tombstones = [], list(records.bad), records.tombstones
        for each in found:
            table, causes = _without_causes(rows.changes(each.table, self.key))
            parts.append(
                _Part(table.set_column(table.num_columns - 1, TEXT, table[TEXT].cast("large_string")), each.columns)
            )
            bad += causes
            tombstones += each.table["op"].to_pylist().count(envelopes.TOMBSTONE)
        return _Changes(parts, Records(no_rows(), records.span, self._as_written(bad), tombstones))

    @property
    def kind(self) -> str:
        return "json" if [part.columns for part in self._changes.parts] == [None] else "typed"

    def records(self, columns: Collection[str]) -> Records:
        parts, records = self._changes
        tables, bad, hidden = [], [], [LINE, *(name for name in HIDDEN if name in columns)]
        metadata = self._metadata(columns)
        for part in parts:
            lost = _lost_values(part.table, columns)
            table = without(part.table, lost).select([*hidden, TEXT])
            if self.kind == "typed":
                table, misfits = _decoded(table, part.columns, [name for name in columns if name not in hidden])
                bad += misfits
            tables.append(_with_columns(table, metadata))
            bad += lost
        first, *others = tables or [no_rows()]
        return replace(records, table=first, others=others, bad=records.bad + self._as_written(bad))

    def _metadata(self, columns: Collection[str]) -> pa.Table:
        """Return LINE and the wanted columns that the source adds to its records, such as `_offset`."""
        if not (names := [name for name in columns if name.startswith("_") and name not in HIDDEN]):
            return no_rows()
        records = self.payload.records(names)
        tables = (
            each.select([LINE, *filter(each.column_names.count, names)]) for each in (records.table, *records.others)
        )
        return pa.concat_tables(tables, promote_options="default").sort_by(LINE)

    def _as_written(self, bad: list[BadRow]) -> list[BadRow]:
        """Return the bad rows, each with its whole envelope."""
        if not (lines := [row.line for row in bad if row.raw is None]):
            return bad
        found = on_lines(self.payload.texts(), np.array(lines))
        texts = dict(zip(found[LINE].to_pylist(), found[TEXT].to_pylist(), strict=True))
        return [row._replace(raw=row.raw or texts.get(row.line, "").strip()) for row in bad]

    def texts(self) -> pa.Table:
        if self.kind == "typed":
            return self.payload.texts()
        table = self._changes.parts[0].table.select([LINE, TEXT])
        return rows_where(table, np.diff(numbers(table[LINE]), append=-1) != 0)

    def show(self, observer: Observer, lines: Collection[int] | None = None) -> None:
        for table, columns in self._changes.parts:
            if columns:
                observer.see_types({name: column.type for name, column in columns.items()})
            else:
                show_json([text for text in chosen(table, lines) if text != "{}"], observer)
        self.payload.show(_MetadataOnly(observer), ())


class _MetadataOnly(Observer):
    """Passes on the columns that a source adds to its records, and nothing of the envelopes."""

    def __init__(self, observer: Observer) -> None:
        super().__init__(ColumnUsage())
        self._observer = observer

    def offer(self, types: Mapping[str, str]) -> None:
        self._observer.offer(types)

    def supply(self, name: str, kind: str) -> None:
        if name.startswith("_"):
            self._observer.supply(name, kind)


def _without_causes(table: pa.Table) -> tuple[pa.Table, list[BadRow]]:
    """Return the rows of the lines that have no CAUSE, without that column, and a bad row for each other line."""
    bad = {}
    if table[CAUSE].null_count < len(table):
        bad = dict(zip(*table.select([LINE, CAUSE]).drop_null().to_pydict().values(), strict=True))
    causes = [BadRow(line, cause) for line, cause in bad.items()]
    return without(table.drop_columns([CAUSE]), causes), causes


def _lost_values(table: pa.Table, columns: Collection[str]) -> list[BadRow]:
    """Return the inserts that lack a wanted value, and have no delete on their line to take it from."""
    if table[UNCHANGED].null_count == len(table):
        return []
    lost = f"list_filter({UNCHANGED}, lambda name: lower(name) IN {literal([name.lower() for name in columns])}::VARCHAR[])[1]"
    query = f"SELECT {LINE}, first({lost}) AS name FROM {_ROWS} GROUP BY 1 HAVING count({CHANGE}) = 1 AND name NOTNULL"
    with registered(scratch(), _ROWS, table) as con:
        found = fetch(con, query).to_pydict().values()
    return [BadRow(line, _LOST.format(name)) for line, name in zip(*found, strict=True)]


def _decoded(table: pa.Table, columns: Columns | None, wanted: list[str]) -> tuple[pa.Table, list[BadRow]]:
    """Return the rows with the wanted columns in place of TEXT, and those whose values do not fit their schema."""
    if columns is None:
        return no_rows(), [
            BadRow(line, "its schema describes no row") for line in np.unique(numbers(table[LINE])).tolist()
        ]
    spelled = {name.lower(): name for name in columns}
    found = {name: spelled[name.lower()] for name in wanted if name.lower() in spelled}
    if not found:
        return table.drop_columns([TEXT]), []
    kept = commas(name for name in table.column_names if name != TEXT)
    cells = commas(f"TRY({columns[own].cell(f'members[{i}]')}) AS c{i}" for i, own in enumerate(found.values(), 1))
    causes = " ".join(
        f"WHEN c{i} IS NULL AND members[{i}] <> 'null' THEN {literal(f'its {own} does not fit its schema: ')} || members[{i}][:200]"
        for i, own in enumerate(found.values(), 1)
    )
    members = f"SELECT {kept}, json_extract({TEXT}, {literal(list(map(pointer, found.values())))})::VARCHAR[] AS members FROM {_ROWS}"
    named = commas(f"c{i} AS {ident(name)}" for i, name in enumerate(found, 1))
    with registered(scratch(), _ROWS, table) as con:
        query = f"SELECT {kept}, {named}, CASE {causes} END AS {CAUSE} FROM (SELECT *, {cells} FROM ({members}))"
        return _without_causes(carry(con, query))


def _with_columns(table: pa.Table, metadata: pa.Table) -> pa.Table:
    """Return the rows with the other table's columns for their lines."""
    for name in metadata.column_names[1:]:
        places = integers(np.searchsorted(numbers(metadata[LINE]), numbers(table[LINE])))
        table = table.drop_columns([name] * (name in table.column_names)).append_column(
            name, metadata[name].take(places)
        )
    return table
