"""PostgreSQL's types for DuckDB's, and their values as the text of COPY. DuckDB spells every value."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from ...duck import datatypes, nesting
from ...duck.datatypes import Type
from ...duck.quoting import ident, unique
from ...duck.results import Results, as_json
from ...errors import unsupported

NAME_BYTES = 63
_MOST_COLUMNS = 1597  # PostgreSQL's limit, less those that number a change
_SYSTEM_COLUMNS = ("tableoid", "xmin", "cmin", "xmax", "cmax", "ctid")
_JSON = ("json", "jsonb")
_FLOATS = ("real", "double precision")
_NANOSECONDS = ("timestamp_ns", "timestamptz_ns", "time_ns")

# By DuckDB's id, and as format_type() spells them.
_PLAIN = {
    "boolean": "boolean",
    **dict.fromkeys(("tinyint", "utinyint", "smallint"), "smallint"),
    **dict.fromkeys(("usmallint", "integer"), "integer"),
    **dict.fromkeys(("uinteger", "bigint"), "bigint"),
    "ubigint": "numeric(20,0)",
    **dict.fromkeys(("hugeint", "uhugeint"), "numeric(39,0)"),
    "bignum": "numeric",
    "float": "real",
    "double": "double precision",
    **dict.fromkeys(("varchar", "enum", "null"), "text"),
    "blob": "bytea",
    "bit": "bit varying",
    "uuid": "uuid",
    "date": "date",
    "time": "time without time zone",
    "time with time zone": "time with time zone",
    **dict.fromkeys(("timestamp", "timestamp_s", "timestamp_ms"), "timestamp without time zone"),
    datatypes.ZONED: "timestamp with time zone",
    "interval": "interval",
}


def postgres_type(kind: Type) -> str | None:
    """Return PostgreSQL's type that holds the same values, if there is one."""
    if str(kind) == "JSON":
        return "json"
    if kind.id == "decimal":
        return str(kind).replace("DECIMAL", "numeric")
    if kind.id not in datatypes.NESTED:
        return _PLAIN.get(kind.id)
    inner = ["text" if child.id in _NANOSECONDS else postgres_type(child) for _, child in nesting.members(kind)]
    if None in inner:
        return None
    if kind.id in datatypes.LISTS and _fits_in_array(datatypes.element(kind)):
        return f"{inner[0]}[]"
    return "json" if kind.id == "map" or "json" in inner else "jsonb"  # jsonb would reorder a map


def _fits_in_array(kind: Type) -> bool:
    """Return whether a list of this type can be an array.

    One of arrays must be rectangular, and one of bits or JSON cannot be indexed.
    """
    return kind.id in (*_PLAIN, "decimal") and kind.id != "bit" and str(kind) != "JSON"


def check(names: Sequence[str], types: Sequence[str]) -> None:
    if len(names) > _MOST_COLUMNS:
        raise unsupported(f"A PostgreSQL sink takes at most {_MOST_COLUMNS:,} columns.", "Pack some into a struct.")
    for name, kind in zip(unique(names), map(datatypes.parse, types), strict=True):
        if len(name.encode()) > NAME_BYTES:
            message = f"PostgreSQL would cut the name of the column {ident(name)} to {NAME_BYTES} bytes."
            raise unsupported(message, "Give it a shorter one with AS.")
        if name in _SYSTEM_COLUMNS:
            raise unsupported(f"PostgreSQL keeps the column name {name} for itself.", "Give it another with AS.")
        if not postgres_type(kind):
            rounded = ", or to a type with microseconds, such as TIMESTAMP" if kind.id in _NANOSECONDS else ""
            message = f"PostgreSQL has no type that holds the column {ident(name)}, which is {kind}."
            raise unsupported(message, f"Cast it to VARCHAR{rounded}.")


def usual_type(kind: Type) -> str:
    mapped = postgres_type(kind)
    assert mapped, "refused at plan time"
    return mapped


def converted(sql: str, former: Type, kind: Type) -> str:
    """Return PostgreSQL's SQL for a column's value, once its results have a wider type."""
    new = usual_type(kind)
    if new in _JSON:
        return f"to_{new}({sql})"
    return f"{sql}::{new}" if usual_type(former) not in _JSON else f"{sql}::text::{new}"


def converts_alike(former: Type, kind: Type) -> bool:
    """Return whether `converted` gives what DuckDB's cast does, so that a later change finds its row."""
    if usual_type(kind) in _JSON:
        return _is_same_json(former, kind, keeps_spelling=usual_type(kind) == "json")
    if former.id in datatypes.LISTS and kind.id in datatypes.LISTS:
        return converts_alike(datatypes.element(former), datatypes.element(kind))
    return kind.id != "varchar" or former.id in (*datatypes.INTEGERS, "null", "boolean", "enum", "uuid", "date")


def _is_same_json(former: Type, kind: Type, *, keeps_spelling: bool) -> bool:
    if str(former) == str(kind) or datatypes.is_unknown(former):
        return True
    was, now = dict(nesting.members(former)), dict(nesting.members(kind))
    if was and was.keys() == now.keys():
        return all(_is_same_json(was[name], now[name], keeps_spelling=keeps_spelling) for name in was)
    return {former.id, kind.id} <= (datatypes.INTEGERS if keeps_spelling else datatypes.NUMBERS)


@dataclass(frozen=True)
class Column:
    """A column of the result, and the table's column that takes it."""

    name: str  # the table's, quoted
    kind: Type
    held: str  # the table's type, which may be the user's choice
    collation: str | None = None  # quoted, if the table's takes different texts for equal
    is_key: bool = False  # whether results replace each other by it, so that no two values may be stored alike

    @property
    def sent(self) -> str:
        """The type in which it is loaded. A column of text takes any time, and one of bytea any text."""
        usual = usual_type(self.kind)
        if self.held == "bytea":
            return "bytea"
        is_time_as_text = self.held == "text" and nesting.holds(self.kind, datatypes.TIMES)
        return "text" if usual in _JSON or self.held in _JSON or is_time_as_text else usual

    @property
    def may_change_values(self) -> bool:
        if self.held == "jsonb":
            return self.is_key and self.kind.id == "varchar"
        return self.held not in (self.sent, "json")

    def stored(self, sql: str) -> str:
        """Return PostgreSQL's SQL for a loaded value in the table's type."""
        if self.sent in _FLOATS and self.held not in _FLOATS:
            sql += "::text"  # a cast straight to numeric keeps 15 digits
        return f"{sql}::{self.held}"

    def collated(self, sql: str) -> str:
        return f"{sql} COLLATE {self.collation}" if self.collation else sql

    def returned(self, sql: str) -> str:
        """Return PostgreSQL's SQL for a stored value in the type in which it was sent."""
        if self.held in ("inet", "inet[]"):  # whose cast to text adds a mask
            sql = f"abbrev({sql})" if self.held == "inet" else f"{sql}::text"
        return f"{sql}::{self.sent}"

    def hashable(self, sql: str) -> str:
        """Return PostgreSQL's SQL for a stored value that an index can hash. Different values may count as equal."""
        return f"{sql}::text" if self.held in ("json", "xml") or self.held.startswith(("bit ", "bit(")) else sql

    def exact(self, sql: str) -> str:
        """Return PostgreSQL's SQL for a stored value that compares as in the query, whatever its type and collation."""
        if self.held == "jsonb" and self.kind.id != "varchar":
            return sql
        if self.sent == "bit varying":
            return f"{self.returned(sql)}::text"
        return f'{self.returned(sql)} COLLATE "C"' if self.sent in ("text", "text[]") else self.returned(sql)

    def is_changed(self, sql: str) -> str:
        """Return PostgreSQL's SQL for whether storing a loaded value changes it. It fails if the cast does."""
        stored = self.stored(sql)
        if not self.may_change_values:
            return f"num_nulls({stored}, {sql}) = 1"
        spellings = {self.returned(stored)} if self.is_key else {self.returned(stored), f"{stored}::{self.sent}"}
        given = f'{sql} COLLATE "C"' if self.sent in ("text", "text[]") else sql
        return " AND ".join(f"{spelling} <> {given}" for spelling in sorted(spellings))

    def doubt(self, sql: str) -> str:
        """Return DuckDB's SQL for whether a server whose encoding is UTF8 might not take a value."""
        value = f"({sql}::{self.kind})"
        if self.held != usual_type(self.kind):
            return "true"
        if self.held == "text":
            return f"contains({sql}::VARCHAR, chr(0))"
        if self.kind.id in datatypes.TIMESTAMPS | {"date"}:
            return f"year({value}) NOT BETWEEN 1 AND 9999"
        return "false" if self.kind.id in datatypes.NUMBERS | {"boolean", "uuid", "blob"} else "true"

    def field(self, sql: str) -> str:
        """Return DuckDB's SQL for a value as a field of COPY."""
        kind = datatypes.parse(datatypes.storable(self.kind))
        value = f"({datatypes.widened(sql, kind)})"
        text = _json(value, kind) if self.held in _JSON and kind.id != "varchar" else _text(value, kind)
        if self.sent == "bytea" and self.kind.id != "blob":
            text = _hex(f"encode({text})")
        if self.sent == "bytea" or self.kind.id not in datatypes.NUMBERS | datatypes.TIMES:
            text = rf"replace(replace(replace(replace({text}, '\', '\\'), chr(9), '\t'), chr(10), '\n'), chr(13), '\r')"
        return rf"coalesce({text}, '\N')"


def _hex(blob: str) -> str:
    return rf"'\x' || hex({blob})"


def _json(sql: str, kind: Type) -> str:
    return f"CASE WHEN {sql} IS NOT NULL THEN {as_json(sql, kind)} END"


def _text(sql: str, kind: Type) -> str:
    usual = usual_type(kind)
    if usual in _JSON and str(kind) != "JSON":
        return _json(sql, kind)
    if usual.endswith("[]"):
        item = rf"""'"' || replace(replace({_text("item", datatypes.element(kind))}, '\', '\\'), '"', '\"') || '"'"""
        return f"'{{' || array_to_string(list_transform({sql}, lambda item: coalesce({item}, 'NULL')), ',') || '}}'"
    return _hex(sql) if kind.id == "blob" else f"({sql})::VARCHAR"


def copy_text(rows: pa.Table, columns: Sequence[Column]) -> bytes:
    """Return rows as the text of COPY. Their first columns are the result's, and any others are integers."""
    stored = list(map(ident, rows.column_names))
    fields = [column.field(sql) for column, sql in zip(columns, stored, strict=False)] + stored[len(columns) :]
    return Results(rows, (), ()).lines(f"concat({', chr(9), '.join(fields)})")


def has_doubtful_values(rows: pa.Table, columns: Sequence[Column]) -> bool:
    """Return whether only the server can tell if it takes all these rows' values."""
    doubts = (column.doubt(ident(name)) for column, name in zip(columns, rows.column_names, strict=False))
    return bool(Results(rows, (), ()).query(f"count(*) FILTER ({' OR '.join(doubts)})")[0][0].as_py())
