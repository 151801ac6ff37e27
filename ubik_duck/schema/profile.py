"""Infers a column's type from a profile of the values seen so far."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from ..duck import datatypes
from ..duck.datatypes import Type
from ..duck.engine import scratch, value
from ..duck.quoting import literal
from . import convert
from .fields import ColumnUsage, Field, common_type, path_to
from .notation import Notation, epoch_unit

_MAX_DEPTH = 6  # deeper values, and objects with more keys, are JSON
_MAX_KEYS = 200
_KEPT_NUMBERS = 1000  # to tell an epoch's unit by
_CLOCK = r"\d\d?:\d\d(:\d\d([.,]\d+)?)?( ?[AaPp][Mm])?"
_ZONE = r"(?P<zone>Z| ?[-+]\d\d(:?\d\d)?| UTC| GMT| [A-Z][a-z]+/[\w/]+)"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DAY = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?\.\d\d?\.\d{4}|(?P<a>\d\d?)[-/](?P<b>\d\d?)[-/]\d{4}"
    rf"|(\w{{3}}, )?\d\d?[-/ ]{_MONTH}[-/ ]\d{{4}}|{_MONTH} \d\d?,? \d{{4}}"
)
_TIME = re.compile(rf"({_DAY})(?P<clock>(,? |T|:){_CLOCK}{_ZONE}?)?")
_ISO_TIME = re.compile(rf"(?!\d{{8}} |[\d-]+ \d{{4}}\b){convert.ISO_TIME}", re.IGNORECASE)
_ABBREVIATED_ZONE = re.compile(rf"({_DAY})(,? |T){_CLOCK}( ?[-+][\d:]+)? (?P<zone>[A-Z]{{2,5}})")
_VERSION = re.compile(r"\d{4}\.(\d\.\d\d?|\d\d\.\d)")
_INTEGER = re.compile(r"[-+]?\d{1,400}")
_FLOAT = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE)
_GROUPED = {
    style: re.compile(re.sub(r"\\x\{(\w+)\}", lambda m: chr(int(m[1], 16)), pattern))
    for style, pattern in convert.GROUPED.items()
}
_STYLES = {"": ("comma", "thousands"), ",": ("comma",), ".": ("thousands",)}  # by decimal separator
_NUMBERS = ("BIGINT", "HUGEINT", "BIGNUM", "DOUBLE")  # narrowest first
_TIMES = ("DATE", "TIMESTAMP", "TIMESTAMP WITH TIME ZONE")
_FAMILIES = (_NUMBERS, _TIMES, ("BOOLEAN",))
_DAY_ORDERS = frozenset({"dmy", "mdy", "either order"})


class ColumnProfile:
    """A summary of the values that one column, field or list element has held.

    `kinds` counts its values by their narrowest type, and `signs` tells how they were written:

        bare, quoted        as a JSON number or boolean; as a JSON string. For CSV, the sign is the delimiter
        marker              a text for NULL, such as NA
        whole, padded       an integer in text; one like a code, such as 007 or +441234567890
        long                an integer past 2^53
        point, dot groups   a dot that must mark decimals, as in 1.5; one that may not, as in 1.234
        comma, thousands    1.234,5 and 1,234.5. 1,234 is `either`
        dmy, mdy            13/01/2026 and 01/13/2026. 01/02/2026 is `either order`
        spelled, version    another date that is not ISO 8601; one such as 2025.1.2
    """

    def __init__(
        self, use: ColumnUsage, notation: Notation, name: str = "", table: ColumnProfile | None = None
    ) -> None:
        """`table` is the record, object or list that it is in."""
        self._use, self._notation, self._name, self._table = use, notation, name.lower(), table
        self._is_whole: bool = use.takes_whole(name) or bool(table and table._is_whole)
        self._numbers: list[float] = []
        self.kinds: Counter[str] = Counter()
        self.members: dict[str, tuple[str, ColumnProfile]] = {}  # by lower-case name, with the first spelling
        self.element: ColumnProfile | None = None
        self.typed: list[str] = []
        self.signs: set[str] = set()
        self.example = ""
        self.key, self.is_required = "", False  # as in a Field
        self._twins: set[str] = set()  # members that one object has had in two letter cases
        self._zones: set[str] = set()  # abbreviations such as CEST
        self._uncounted: list[str] = []
        self._counted: Counter[str] = Counter()

    def member(self, name: str) -> ColumnProfile:
        if name.lower() not in self.members:
            self.members[name.lower()] = name, ColumnProfile(self._use, self._notation, name, self)
        return self.members[name.lower()][1]

    def add(self, item: Any, depth: int = 0) -> None:
        """Record a value from JSON."""
        if isinstance(item, str):
            self.add_text(item, convert.JSON_NULLS, "quoted")
        elif isinstance(item, dict | list) and (depth > _MAX_DEPTH or len(self.members) > _MAX_KEYS):
            self.kinds["JSON"] += 1
        elif isinstance(item, dict):
            self.kinds["STRUCT"] += 1
            if twins := twins_among(item):
                self._twins |= twins
                if self._is_whole or not twins.isdisjoint(self._use.named):
                    self.kinds["JSON"] += 1
            for name, child in itertools.islice(item.items(), _MAX_KEYS + 1):
                self.member(name).add(child, depth + 1)
        elif isinstance(item, list):
            self.kinds["LIST"] += 1
            self.element = self.element or ColumnProfile(self._use, self._notation, table=self)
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
        if isinstance(number, int) and abs(number) > 2**53:
            self.signs.add("long")
        self.add_epoch(number)

    def add_epoch(self, number: float) -> None:
        """Record a number that may count time. Zero is the same in every unit, and tells nothing."""
        if len(self._numbers) < _KEPT_NUMBERS and 0 < abs(number) < 1e30:
            self._numbers.append(number)

    def _epochs(self, kind: Type, path: str = "") -> Iterator[tuple[str, int]]:
        """Yield the unit of each time in a type, where the numbers tell it."""
        if convert.is_time(kind) and (digits := epoch_unit(self._numbers)) is not None:
            yield path, digits
        for name, inner in datatypes.fields(kind):
            profile = self.element if kind.id in datatypes.LISTS else self.members.get(name.lower(), ("", None))[1]
            yield from profile._epochs(inner, path_to(path, kind, name)) if profile else ()

    def completed(self, field: Field) -> Field:
        """Return the field with what its type and style do not say."""
        units = tuple(self._epochs(datatypes.parse(field.type)))
        return replace(field, key=self.key, epochs=units, is_required=self.is_required)

    def add_odd_value(self) -> None:
        """Record a value that only looks like its type, as 0000-00-00 does."""
        self.kinds["VARCHAR"] += 1

    def add_long_integer(self) -> None:
        """Record that the job has stored an integer past 2^53, which no sample may show."""
        self.signs.add("long")

    def add_cell(self, written: str, delimiter: str) -> None:
        """Record a value from CSV."""
        self.add_text(written, convert.CSV_NULLS, delimiter, self._notation.decimal_separator)
        if self._notation.formats and written.strip() not in convert.CSV_NULLS:
            self._uncounted.append(written.strip())

    def add_text(self, written: str, nulls: tuple[str, ...], sign: str, decimal_separator: str = "") -> None:
        """Record a value that was written as text.

        `sign` says where it stood: 'quoted' in JSON, or a CSV file's delimiter.
        """
        text = written.strip()
        self.signs.add(sign)
        if text in nulls:
            if text or sign == "quoted":
                self.signs.add("marker")
        elif _INTEGER.fullmatch(text):
            self.signs.add("padded" if re.match(r"0\d|\+\d{9}", text) else "whole")
            self._add_number(int(text))
        elif _FLOAT.fullmatch(text) and not (decimal_separator == "," and "." in text):
            if "." in text:
                self.signs.add("dot groups" if _GROUPED["comma"].fullmatch(text) else "point")
            self.example = self.example or text
            self._add_number(float(text))
        elif text.lower() in ("true", "false"):
            self.kinds["BOOLEAN"] += 1
        elif time := _TIME.fullmatch(text):
            self._add_time(time)
        elif time := _ISO_TIME.fullmatch(text):
            self.kinds["TIMESTAMP WITH TIME ZONE" if time[8] else "TIMESTAMP"] += 1
        elif styles := [style for style in _STYLES[decimal_separator] if _GROUPED[style].fullmatch(text)]:
            self.signs.add(styles[0] if len(styles) == 1 or "," not in text else "either")
            marks = decimal_separator or ("." if styles == ["thousands"] else ".,")
            self.kinds["DOUBLE" if any(mark in text for mark in marks) else "BIGINT"] += 1
            self.example = text
        else:
            if time := _ABBREVIATED_ZONE.fullmatch(text):
                self._zones.add(time["zone"])
            self.kinds["VARCHAR"] += 1

    def _add_time(self, time: re.Match[str]) -> None:
        self.kinds["TIMESTAMP WITH TIME ZONE" if time["zone"] else "TIMESTAMP" if time["clock"] else "DATE"] += 1
        if time["a"]:
            self.signs.add("dmy" if int(time["a"]) > 12 else "mdy" if int(time["b"]) > 12 else "either order")
            self.example = time[0]
        elif not re.match(r"\d{4}-\d\d-\d\d", time[0]):
            self.signs.add("spelled")
            self.example = time[0]
        if _VERSION.fullmatch(time[0]):
            self.signs.add("version")

    @property
    def _is_from_csv(self) -> bool:
        return not self.signs & {"bare", "quoted"}

    @property
    def has_long_integers(self) -> bool:
        """Whether it has held, at any depth, an integer that a DOUBLE may round."""
        inner = [self.element, *(child for _, child in self.members.values())]
        return "long" in self.signs or any(child.has_long_integers for child in inner if child)

    def _formats(self) -> Counter[str]:
        """Return how many cells each of the user's formats reads."""
        if self._uncounted:
            self._counted += self._notation.count(self._uncounted)
            self._uncounted = []
        return self._counted

    def as_type(self, kind: str) -> Field:
        """Return the field for a type that the user has declared."""
        formats = [each for each in self._notation.formats if self._formats()[each] or not self.kinds]
        is_formatted = formats and convert.is_time(datatypes.parse(kind))
        return self.completed(Field(kind, "\n".join(formats) if is_formatted else self.style or ""))

    @property
    def style(self) -> str | None:
        """How its text is to be read, or None if it can be read in two ways."""
        if orders := self.signs & _DAY_ORDERS:
            known = orders - {"either order"}
            return known.pop() if len(known) == 1 else None
        known = self.signs & {"comma", "thousands"}
        if self._notation.decimal_separator and self._is_from_csv:
            return convert.DECIMAL_COMMA if self._notation.decimal_separator == "," else "".join(known)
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

    def ambiguity(self, name: str) -> str:
        """Return why a column that looks like dates or numbers is text."""
        if self._zones:
            zones = ", ".join(sorted(self._zones))
            fix = f"Put each one's offset in its place, as in replace({name}, ' {min(self._zones)}', '+hh:mm')::TIMESTAMPTZ."
            return f"{name} is text because its zone is abbreviated ({zones}), which a cast drops or misreads. {fix}"
        if self.style is not None:
            return ""
        if self.signs & _DAY_ORDERS:
            setting = "dateformat" if self.kinds.keys() & set(_TIMES) == {"DATE"} else "timestampformat"
            fix = self._fix(setting, f"strptime({name}, '%d/%m/%Y ...') or '%m/%d/%Y ...'")
            return f"{name} is text because {self.example!r} may have the day or the month first. {fix}"
        mark = "," if "," in self.example else "."
        fix = self._fix(
            "decimal_separator", f"replace({name}, ',', '.')::DOUBLE or replace({name}, '{mark}', '')::DOUBLE"
        )
        return f"{name} is text because the '{mark}' in {self.example!r} may mark decimals or thousands. {fix}"

    def _fix(self, setting: str, expression: str) -> str:
        if self._is_from_csv:
            return f"Say which with {setting} in the csv option, or with {expression}."
        return f"Say which with {expression}."

    def choices(self) -> list[Field]:
        """Return the type that takes every value, then those to try if the query does not bind with it."""
        found = self._with_formats(self._from_values())
        if self.typed:
            found = [Field(common_type([*self.typed, found[0].type] if self.kinds else self.typed), found[0].style)]
        return list(map(self.completed, found))

    def _with_formats(self, guesses: list[Field]) -> list[Field]:
        """Return the guesses with the user's time formats, which overrule them if they read any cell."""
        formats = [each for each in self._notation.formats if self._formats()[each]]
        if not formats:
            return guesses
        time = Field(max(map(self._notation.type_of, formats), key=_TIMES.index), "\n".join(formats))
        others = [field for field in guesses if field.type not in _TIMES]
        return [*others, time] if self._formats()[""] else [time, *others]

    def _from_values(self) -> list[Field]:
        if not self.kinds:
            unknown = Field(datatypes.UNKNOWN)
            first = Field("VARCHAR" if "marker" in self.signs else self._unseen(self._name))
            return list(dict.fromkeys([first, unknown]))
        families = [family for family in _FAMILIES if self.kinds.keys() & set(family)]
        nested = [kind for kind in ("STRUCT", "LIST") if kind in self.kinds]
        narrow = [(sum(self.kinds[kind] for kind in family), self._widest(family)) for family in families]
        narrow += [(self.kinds[kind], Field(self._nested(kind)[0])) for kind in nested]
        ranked = [field for _, field in sorted(narrow, key=lambda pair: -pair[0]) if field]
        if ranked and ranked[0].type in _NUMBERS and epoch_unit(self._numbers) is not None:
            ranked.append(Field("TIMESTAMP"))
        ranked += [Field(other) for kind in nested for other in self._nested(kind)[1:]]
        text = Field("JSON" if nested or "JSON" in self.kinds else "VARCHAR")
        as_written = "padded" in self.signs or ("quoted" in self.signs and "bare" not in self.signs)
        uniform = len(narrow) == 1 and not self.kinds.keys() & {"VARCHAR", "JSON"}
        is_text = "version" in self.signs or (as_written and _TIMES not in families)
        return [*ranked, text] if uniform and not is_text else [text, *ranked]

    def _widest(self, family: tuple[str, ...]) -> Field | None:
        kind, style = [kind for kind in family if kind in self.kinds][-1], self.style
        if style is None or ("spelled" in self.signs and not _is_time(self.example, style)):
            return None
        if style == convert.DECIMAL_COMMA and family != _NUMBERS:
            return Field(kind)
        is_unpadded = kind == "BIGINT" and self._is_from_csv and "padded" not in self.signs
        return Field(kind, f"{style} unpadded".strip() if is_unpadded and style not in _GROUPED else style)

    def _unseen(self, name: str, depth: int = 0) -> str:
        """Return the type of a field that has only been NULL: an object, if the query picks fields of it."""
        picked = self._use.fields.get(name.lower(), ()) if depth < _MAX_DEPTH else ()
        members = [(each, self._unseen(each, depth + 1)) for each in picked]
        return datatypes.struct_type(members) if members else datatypes.UNKNOWN

    @property
    def _inner_types(self) -> list[str]:
        """Its choices as a part of a nested value, which has no style."""
        return ["VARCHAR" if field.style else field.type for field in self._from_values()]

    def _nested(self, kind: str) -> list[str]:
        """Return the type that takes every value, and then those with another type for one field that the query names."""
        if kind == "LIST":
            assert self.element
            return [f"{inner}[]" for inner in self.element._inner_types]
        members = {name: child._inner_types for key, (name, child) in self.members.items() if key not in self._twins}
        if not members or len(self.members) > _MAX_KEYS or not all(map(is_name, self.members)):
            return ["JSON"]
        first = {name: kinds[0] for name, kinds in members.items()}
        others = (
            {name: other} for name, kinds in members.items() if name.lower() in self._use.named for other in kinds[1:]
        )
        return [datatypes.struct_type(list((first | other).items())) for other in [{}, *itertools.islice(others, 20)]]


def is_name(key: str) -> bool:
    """Return whether a column or a field can be called so."""
    return bool(key) and "\0" not in key and not re.search("[\ud800-\udfff]", key)


def twins_among(keys: Collection[str]) -> set[str]:
    """Return the keys that differ from another only in case, in lower case."""
    if len(set(map(str.lower, keys))) == len(keys):
        return set()
    return {key for key, count in Counter(map(str.lower, keys)).items() if count > 1}


def _is_time(text: str, style: str) -> bool:
    return bool(value(scratch(), f"SELECT {convert.moment(literal(text), style)} IS NOT NULL"))
