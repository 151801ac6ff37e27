"""Column types from the values seen so far."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import duckdb

from ..duck import datatypes
from ..duck.engine import scratch, value
from ..duck.quoting import commas, literal
from . import convert
from .schema import Field

_MAX_DEPTH = 6  # deeper values, and objects with more keys, are JSON
_MAX_KEYS = 200
_CLOCK = r"\d\d?:\d\d(:\d\d([.,]\d+)?)?( ?[AaPp][Mm])?"
_ZONE = r"(?P<zone>Z| ?[-+]\d\d(:?\d\d)?| UTC| GMT| [A-Z][a-z]+/[\w/]+)"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DAY = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?\.\d\d?\.\d{4}|(?P<a>\d\d?)[-/](?P<b>\d\d?)[-/]\d{4}"
    rf"|(\w{{3}}, )?\d\d?[-/ ]{_MONTH}[-/ ]\d{{4}}|{_MONTH} \d\d?,? \d{{4}}"
)
_TIME = re.compile(rf"({_DAY}|\d{{8}}(?=T))(?P<clock>(,? |T|:)({_CLOCK}|\d{{6}}){_ZONE}?)?")
_INTEGER = re.compile(r"[-+]?\d{1,400}")
_FLOAT = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE)
_GROUPED = {
    style: re.compile(re.sub(r"\\x\{(\w+)\}", lambda m: chr(int(m[1], 16)), pattern))
    for style, pattern in convert.GROUPED.items()
}
_FAMILIES = (("BIGINT", "HUGEINT", "BIGNUM", "DOUBLE"), ("DATE", "TIMESTAMP", "TIMESTAMP WITH TIME ZONE"), ("BOOLEAN",))


class Evidence:
    """What one column, field or list element has held."""

    def __init__(self, table: Evidence | None = None) -> None:
        self._table = table
        self.kinds: Counter[str] = Counter()
        self.members: dict[str, tuple[str, Evidence]] = {}  # by lower-case name, with the first spelling
        self.element: Evidence | None = None
        self.typed: list[str] = []
        self.signs: set[str] = set()
        self.example = ""

    def member(self, name: str) -> Evidence:
        if name.lower() not in self.members:
            self.members[name.lower()] = name, Evidence(self)
        return self.members[name.lower()][1]

    def add(self, item: Any, depth: int = 0) -> None:
        """A value from JSON."""
        if isinstance(item, str):
            self.add_text(item, convert.JSON_NULLS, "quoted")
        elif isinstance(item, dict | list) and (depth > _MAX_DEPTH or len(self.members) > _MAX_KEYS):
            self.kinds["JSON"] += 1
        elif isinstance(item, dict):
            self.kinds["STRUCT"] += 1
            for name, child in item.items():
                self.member(name).add(child, depth + 1)
        elif isinstance(item, list):
            self.kinds["LIST"] += 1
            self.element = self.element or Evidence()
            for child in item[:1000]:
                self.element.add(child, depth + 1)
        elif isinstance(item, bool):
            self.signs.add("bare")
            self.kinds["BOOLEAN"] += 1
        elif item is not None:
            self.signs.add("bare")
            self._add_number(item)

    def _add_number(self, number: float) -> None:
        whole = "BIGINT" if -(2**63) <= number < 2**63 else "HUGEINT" if abs(number) < 10**38 else "BIGNUM"
        self.kinds[whole if isinstance(number, int) else "DOUBLE"] += 1
        if not any(6e8 * scale <= number < 4.2e9 * scale for scale in (1, 1e3, 1e6, 1e9)):
            self.signs.add("not an epoch")

    def add_text(self, written: str, nulls: tuple[str, ...], sign: str) -> None:
        """`sign` says where it stood: 'quoted' in JSON, or a CSV file's delimiter."""
        text = written.strip()
        self.signs.add(sign)
        if text in nulls:
            self.signs.update(["marker"] if text or sign == "quoted" else [])
        elif _INTEGER.fullmatch(text):
            self.signs.add("padded" if re.match(r"0\d|\+\d{9}", text) else "whole")
            self._add_number(int(text))
        elif _FLOAT.fullmatch(text):
            self.signs.update(["dot groups" if _GROUPED["comma"].fullmatch(text) else "point"] * ("." in text))
            self.example = self.example or text
            self._add_number(float(text))
        elif text.lower() in ("true", "false"):
            self.kinds["BOOLEAN"] += 1
        elif time := _TIME.fullmatch(text):
            self._add_time(time)
        elif styles := [style for style, pattern in _GROUPED.items() if pattern.fullmatch(text)]:
            self.signs |= {"not an epoch", styles[0] if len(styles) == 1 or "," not in text else "either"}
            self.kinds["DOUBLE" if "." in text or ("," in text and styles != ["thousands"]) else "BIGINT"] += 1
            self.example = text
        else:
            self.kinds["VARCHAR"] += 1

    def _add_time(self, time: re.Match[str]) -> None:
        self.kinds[_FAMILIES[1][2 if time["zone"] else 1 if time["clock"] else 0]] += 1
        if time["a"]:
            self.signs.add("dmy" if int(time["a"]) > 12 else "mdy" if int(time["b"]) > 12 else "either order")
            self.example = time[0]
        elif not re.match(r"\d{4}-\d\d-\d\d", time[0]):
            self.signs.add("spelled")
            self.example = time[0]

    @property
    def style(self) -> str | None:
        """How its text is to be read, or None if it can be read in two ways."""
        if orders := self.signs & {"dmy", "mdy", "either order"}:
            known = orders - {"either order"}
            return known.pop() if len(known) == 1 else None
        known = self.signs & {"comma", "thousands"}
        dotted = {";", "dot groups"} <= self.signs and "point" not in self.signs
        if not known and ("either" in self.signs or dotted):
            # 1,234 and 1.234 are read as the other numbers of their column are, or else of their file.
            around = set().union(*(other.signs for _, other in self._table.members.values())) if self._table else set()
            if "point" in self.signs or {",", "whole"} <= self.signs or ("point" in around and "comma" not in around):
                return "thousands"
            return "comma" if ";" in self.signs and (not dotted or "comma" in around) else None
        if len(known) > 1 or {"comma", "dot groups", "point"} <= self.signs:
            return None
        return known.pop() if known else ""

    def doubt(self, name: str) -> str:
        """Why a column that looks like dates or numbers is text."""
        if self.style is not None:
            return ""
        if self.signs & {"dmy", "mdy", "either order"}:
            fix = f"Say which with strptime({name}, '%d/%m/%Y ...') or '%m/%d/%Y ...'."
            return f"{name} is text because {self.example!r} may have the day or the month first. {fix}"
        mark = "," if "," in self.example else "."
        fix = f"Say which with replace({name}, ',', '.')::DOUBLE or replace({name}, '{mark}', '')::DOUBLE."
        return f"{name} is text because the '{mark}' in {self.example!r} may mark decimals or thousands. {fix}"

    def choices(self) -> list[Field]:
        """The type that takes every value, then those to try if the query does not bind with it."""
        found = self._from_values()
        return (
            [Field(_common([*self.typed, *[found[0].type] * bool(self.kinds)]), found[0].style)]
            if self.typed
            else found
        )

    def _from_values(self) -> list[Field]:
        if not self.kinds:
            return [Field("VARCHAR")] * ("marker" in self.signs) + [Field(datatypes.UNKNOWN)]
        families = [family for family in _FAMILIES if self.kinds.keys() & set(family)]
        nested = [kind for kind in ("STRUCT", "LIST") if kind in self.kinds]
        narrow = [(sum(self.kinds[kind] for kind in family), self._widest(family)) for family in families]
        narrow += [(self.kinds[kind], Field(self._nested(kind))) for kind in nested]
        ranked = [field for _, field in sorted(narrow, key=lambda pair: -pair[0]) if field]
        if ranked and ranked[0].type in _FAMILIES[0] and "not an epoch" not in self.signs:
            ranked.append(Field("TIMESTAMP"))
        text = Field("JSON" if nested or "JSON" in self.kinds else "VARCHAR")
        as_written = "padded" in self.signs or ("quoted" in self.signs and "bare" not in self.signs)
        uniform = len(narrow) == 1 and not self.kinds.keys() & {"VARCHAR", "JSON"}
        return [*ranked, text] if uniform and (not as_written or _FAMILIES[1] in families) else [text, *ranked]

    def _widest(self, family: tuple[str, ...]) -> Field | None:
        kind, style = [kind for kind in family if kind in self.kinds][-1], self.style
        if style is None or ("spelled" in self.signs and not _is_time(self.example, style)):
            return None
        in_csv = kind == "BIGINT" and not self.signs & {"padded", "bare", "quoted"}
        return Field(kind, style or "unpadded" * in_csv)

    def _nested(self, kind: str) -> str:
        def inner(evidence: Evidence) -> str:
            field = evidence.choices()[0]
            return "VARCHAR" if field.style else field.type

        if kind == "LIST":
            assert self.element
            return inner(self.element) + "[]"
        if not 0 < len(self.members) <= _MAX_KEYS or "" in self.members:
            return "JSON"
        return datatypes.struct_type([(name, inner(child)) for name, child in self.members.values()])


def _is_time(text: str, style: str) -> bool:
    return bool(value(scratch(), f"SELECT {convert.moment(literal(text), style)} IS NOT NULL"))


def _common(types: list[str]) -> str:
    try:
        return (
            types[0] if len(types) == 1 else str(datatypes.type_of(f"coalesce({commas(map(datatypes.null, types))})"))
        )
    except duckdb.Error:
        return "VARCHAR"


class Observer:
    """Gathers evidence on a source's columns. Those that the query does not name get only a glance."""

    def __init__(self, named: set[str], takes_all: bool) -> None:
        self.columns = Evidence()
        self.rows = 0
        self.closed = False  # whether the source lists its columns, as CSV and Parquet do
        self.twins: set[str] = set()  # names that one record has in two letter cases
        self._named, self._takes_all = named, takes_all

    def _looks_at(self, name: str) -> bool:
        wanted = self._takes_all or name.lower() in self._named
        return bool(name) and (wanted or self.rows < 50 or name.lower() not in self.columns.members)

    def see_object(self, record: Mapping[str, Any]) -> None:
        self.rows += 1
        if len(set(map(str.lower, record))) < len(record):
            self.twins |= {name for name, count in Counter(map(str.lower, record)).items() if count > 1}
        for name, item in record.items():
            if self._looks_at(name):
                self.columns.member(name).add(item)

    def see_header(self, names: Iterable[str]) -> None:
        self.closed = True
        for name in names:
            self.columns.member(name)

    def see_cells(self, cells: Iterable[tuple[str, str]], delimiter: str) -> None:
        self.rows += 1
        for name, text in cells:
            if self._looks_at(name):
                self.columns.member(name).add_text(text, convert.CSV_NULLS, delimiter)

    def offer(self, types: Mapping[str, str]) -> None:
        """Columns that exist only if the query names them, and then in place of any field of that name."""
        for name in [name for name in types if name in self._named]:
            self.columns.members[name] = name, Evidence(self.columns)
            self.columns.member(name).typed = [types[name]]

    def see_types(self, types: Mapping[str, str]) -> None:
        self.rows += 1
        self.see_header(types)
        for name, kind in types.items():
            if kind not in (known := self.columns.member(name).typed):
                known.append(kind)
