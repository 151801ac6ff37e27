"""SQL that turns text into a type without loss, and gives NULL where it cannot."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from decimal import Decimal

from ..duck import datatypes
from ..duck.datatypes import Type
from ..duck.quoting import all_of, commas, ident, literal, struct
from .fields import path_to
from .notation import END_SECOND, FIRST_SECOND, misread_epochs

JSON_NULLS = ("", "NA")
CSV_NULLS = (*JSON_NULLS, "N/A", "n/a", "#N/A", "NULL", "null", "\\N")

# Numbers whose digits are grouped, by style.
GROUPED = {
    "comma": r"[-+]?([1-9]\d{0,2}([. \x{a0}\x{202f}]\d{3})+|\d+)(,\d+)?([eE][-+]?\d+)?",
    "thousands": r"[-+]?[1-9]\d{0,2}([, \x{a0}\x{202f}']\d{3})+(\.\d+)?",
}
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p", " %H:%M:%S %z", " %H:%M:%S%z")
_NAMED_MONTHS = ("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%a %d %b %Y", "%d-%b-%Y", "%d/%b/%Y")
_SPELLINGS = {
    "": (*_NAMED_MONTHS, "%d.%m.%Y", "%Y.%m.%d"),
    "dmy": ("%d/%m/%Y", "%d-%m-%Y"),
    "mdy": ("%m/%d/%Y", "%m-%d-%Y"),
}
_OTHER_FORMATS = ("%d/%b/%Y:%H:%M:%S %z", "%Y-%m-%d %I:%M:%S %p", "%Y-%m-%d %I:%M %p")
# ISO 8601 in upper case, basic or extended, to the hour or finer.
ISO_TIME = r"(\d{4})-?(\d\d)-?(\d\d)[T ](\d\d)(?::?(\d\d)(?::?(\d\d)(?:[.,](\d+))?)?)? ?(Z|[-+]\d\d(?::?\d\d)?)?"
_ZONES = {  # the abbreviations that name one offset
    name: offset
    for offset, names in {
        "-10": "HST", "-07": "PDT", "-06": "MDT", "-05": "EST", "-04": "EDT", "+00": "UTC GMT WET", "+01": "CET WEST",
        "+02": "CEST EET SAST", "+03": "EEST", "+08": "HKT SGT AWST", "+09": "JST KST", "+10": "AEST", "+11": "AEDT",
        "+12": "NZST", "+13": "NZDT",
    }.items()
    for name in names.split()
}  # fmt: skip
GUESSED_STYLES = (*GROUPED, "dmy", "mdy")  # the others hold for CSV alone
DECIMAL_COMMA = "decimal comma"  # unlike 'comma', it takes no decimal point


def is_nested(kind: Type) -> bool:
    return kind.id in datatypes.NESTED or str(kind) == "JSON"


def is_time(kind: Type) -> bool:
    return kind.id in datatypes.TIMESTAMPS | {"date"}


def _plain_time(text: str, kind: Type) -> str:
    """Return SQL for a time in plain ISO spelling, or NULL for any other.

    DuckDB's cast drops an offset or zone, and reads 01-02-03 as the year 1.
    """
    odd = f"contains({text}, '+') OR {text} LIKE '%:%-%' OR {text} LIKE '%:% %' OR {text} NOT LIKE '____-%'"
    parsed = f"TRY_CAST({text} AS {'TIMESTAMP_NS' if kind.id == 'timestamp_ns' else 'TIMESTAMP'})"
    return f"CASE WHEN NOT ({odd}) THEN {_as_time(parsed, kind)} END"


def _number(text: str, kind: Type) -> str:
    cast = f"TRY_CAST({text} AS {kind})"
    if kind.id in datatypes.FLOATS:
        return cast
    # A cast to an exact type rounds: '1.5' becomes 2.
    back = f"{cast}::VARCHAR" if kind.id in ("hugeint", "uhugeint", "bignum", "decimal") else cast
    return f"CASE WHEN {back}::DOUBLE = TRY_CAST({text} AS DOUBLE) THEN {cast} END"


def _as_time(moment: str, kind: Type) -> str:
    if kind.id == datatypes.ZONED:
        return f"make_timestamptz(epoch_us({moment}))"
    if kind.id in ("timestamp", "timestamp_ns"):
        return f"TRY_CAST({moment} AS {kind})"
    return f"CASE WHEN TRY_CAST({moment} AS {kind}) = {moment} THEN TRY_CAST({moment} AS {kind}) END"


def from_text(text: str, kind: Type, style: str = "", *, dots_group: bool = True, epoch: int | None = None) -> str:
    """Return SQL for a text's value in a type, or NULL if it has none.

    Without `dots_group`, a number that has no comma is not read in the comma style. Without `epoch`, none is a time.
    """
    if datatypes.is_unknown(kind):
        return "NULL"
    if str(kind) == "VARCHAR":
        return text
    if is_time(kind) and "%" in style:
        parsed = (f"try_strptime(trim({text}), {literal(written)})" for written in style.split("\n"))
        return f"coalesce({commas(_as_time(each, kind) for each in parsed)})"
    if is_time(kind):
        return f"coalesce({_plain_time(text, kind)}, {_as_time(moment(f'trim({text})', style, epoch), kind)})"
    if kind.id not in datatypes.NUMBERS | {"bignum"}:
        return f"TRY_CAST(trim({text}) AS {kind})"
    if style.startswith(DECIMAL_COMMA):
        text = _ungrouped(text, "comma", f"CASE WHEN NOT contains({text}, '.') THEN {text} END")
    elif style == "comma" and not dots_group:
        text = f"CASE WHEN contains({text}, ',') THEN {_ungrouped(text, style, text)} ELSE {text} END"
    elif style in GROUPED:
        text = _ungrouped(text, style, text)
    if style.endswith("unpadded"):  # 02134 is a code, which a number would not keep
        return f"CASE WHEN NOT (starts_with({text}, '0') AND regexp_matches({text}, '^0\\d')) THEN {_number(text, kind)} END"
    return _number(text, kind)


def _ungrouped(text: str, style: str, otherwise: str) -> str:
    digits = f"regexp_replace({text}, {literal('[^-+eE0-9,]' if style == 'comma' else '[^-+0-9.]')}, '', 'g')"
    is_grouped = f"regexp_full_match(trim({text}), {literal(GROUPED[style])})"
    return f"CASE WHEN {is_grouped} THEN replace({digits}, ',', '.') ELSE {otherwise} END"


def _iso_in_full(text: str) -> str:
    """Return SQL that respells an ISO_TIME as DuckDB's cast takes it.

    A leap second becomes the last microsecond of its minute.
    """
    full = f"regexp_replace(upper({text}), {literal(f'^{ISO_TIME}$')}, '\\1-\\2-\\3 \\4:\\5:\\6.\\70\\8')"
    full = f"replace(replace({full}, ':.', ':00.'), '::', ':00:')"
    full = f"regexp_replace({full}, ':(59|29|44):60\\.\\d+', ':\\1:59.999999')"
    return f"CASE WHEN regexp_full_match(upper({text}), {literal(ISO_TIME)}) THEN {full} END"


def _from_epoch(text: str, digits: int | None) -> str:
    """Return SQL for microseconds since 1970, from a number in the unit with so many decimal digits."""
    if digits is None:
        return "NULL"
    micros = f"floor(TRY(TRY_CAST({text} AS DECIMAL(30, 9))::DECIMAL(27, 6) * {Decimal(10) ** (6 - digits):f}::DECIMAL(10, 3)))"
    tests = [f"{micros} BETWEEN {FIRST_SECOND * 10**6} AND {END_SECOND * 10**6 - 1}"]
    tests += [f"{micros} NOT BETWEEN {each.start} AND {each.stop - 1}" for each in misread_epochs(digits)]
    return f"CASE WHEN {all_of(tests)} THEN {micros}::BIGINT END"


def _with_offset(text: str) -> str:
    """Return SQL for the text with an offset for an abbreviated zone, or NULL if that may be several.

    DuckDB would pick one.
    """
    zone = f"upper(regexp_extract({text}, '(?i)\\d ?([a-z]{{2,5}})$', 1))"
    offset = f"{literal(list(_ZONES.values()))}[list_position({literal(list(_ZONES))}, {zone})]"
    return f"CASE WHEN {zone} IN ('', 'AM', 'PM') THEN {text} ELSE regexp_replace({text}, ' ?[A-Za-z]+$', '') || {offset} END"


def moment(text: str, style: str, epoch: int | None = None) -> str:
    """Return SQL for a TIMESTAMP in UTC, from any spelling that is known or from an epoch."""
    days = _SPELLINGS[""] + (_SPELLINGS[style] if style in ("dmy", "mdy") else ())
    formats = literal([*(day + clock for day in days for clock in _CLOCKS), *_OTHER_FORMATS])
    tidied = f"regexp_replace(replace({text}, ',', ''), ' (GMT|UTC)$', '')"
    spelled = f"CASE WHEN regexp_matches({text}, '\\d{{4}}') THEN try_strptime({tidied}, {formats}) END"
    unspaced = f"regexp_replace({_with_offset(text)}, ' ([-+]\\d\\d(:?\\d\\d)?)$', '\\1')"
    unspaced = f"regexp_replace({unspaced}, '(:\\d\\d),', '\\1.')"
    year_first = f"regexp_matches({text}, '^\\d{{4}}') AND NOT regexp_matches({text}, ' [AP]M$', 'i')"
    iso = f"CASE WHEN {year_first} THEN TRY_CAST({unspaced} AS TIMESTAMPTZ) END"
    rewritten = f"TRY_CAST({_iso_in_full(text)} AS TIMESTAMPTZ)"
    return f"make_timestamp(coalesce(epoch_us({iso}), {_from_epoch(text, epoch)}, epoch_us({rewritten}), epoch_us({spelled})))"


def misfit(text: str, value: str, nulls: tuple[str, ...]) -> str:
    """Return SQL for whether text that means something has become NULL."""
    return f"CASE WHEN {value} IS NULL AND {text} IS NOT NULL THEN trim({text}) NOT IN ({commas(map(literal, nulls))}) ELSE false END"


def from_json(document: str, kind: Type, epochs: Mapping[str, int], closed: Collection[str]) -> tuple[str, str]:
    """Return SQL for the value of a JSON expression, and for whether any part of it does not fit.

    `epochs` and `closed` go by path, as in a `Field` and in `ReadSchema`.
    """

    def read(document: str, kind: Type, path: str, depth: int) -> tuple[str, str]:
        if str(kind) == "JSON":
            return document, "false"
        if not is_nested(kind):
            text = f"({document} ->> '$')"
            value = from_text(text, kind, epoch=epochs.get(path))
            return value, misfit(text, value, JSON_NULLS)
        item, members = f"j{depth}", datatypes.fields(kind)
        if kind.id in datatypes.STRUCTS:
            parts = [
                read(f"{item}[{i}]", inner, path_to(path, kind, name), depth + 1)
                for i, (name, inner) in enumerate(members, 1)
            ]
            items = f"[[{commas(member(document, name) for name, _ in members)}]]"
            packed = struct((name, value) for (name, _), (value, _) in zip(members, parts, strict=True))
            value, bad = f"list_transform({items}, lambda {item}: {packed})[1]", " OR ".join(bad for _, bad in parts)
            bad += f" OR len({unknown_keys(document, [name for name, _ in members])}) > 0" if path in closed else ""
        else:
            each, bad = read(item, members[-1][1], path, depth + 1)
            items = f"json_extract({document}, '{'$.*' if kind.id == 'map' else '$[*]'}')"
            value = f"list_transform({items}, lambda {item}: {each})"
            value = f"TRY(map(json_keys({document}), {value}))" if kind.id == "map" else value
        fits = f"json_type({document}) = '{'ARRAY' if kind.id in datatypes.LISTS else 'OBJECT'}'"
        within = f"list_contains(list_transform({items}, lambda {item}: {bad}), true)"
        wrong = f"(CASE WHEN {fits} THEN {within} ELSE coalesce(json_type({document}) <> 'NULL', false) END)"
        return f"CASE WHEN {fits} THEN TRY_CAST({value} AS {kind}) END", wrong

    return read(document, kind, "", 0)


def unknown_keys(document: str, known: Collection[str]) -> str:
    """Return SQL for an object's keys that have a value, and are not among these in any letter case."""
    keys, folded = f"json_keys({document})", literal([key.lower() for key in known])
    is_unknown = f"CASE WHEN NOT list_contains({folded}::VARCHAR[], lower(k)) THEN ({document} ->> ({_pointer('k')})) IS NOT NULL END"
    return f"list_filter({keys}, lambda k: {is_unknown})"


def member(document: str, name: str) -> str:
    """Return SQL for an object's member as JSON, in whatever letter case its key is."""
    return f"coalesce(json_extract({document}, {_pointer(literal(name))}), {other_case(document, name)})"


def other_case(document: str, name: str) -> str:
    key = f"list_filter(json_keys({document}), lambda k: lower(k) = lower({literal(name)}))[1]"
    return f"CASE WHEN contains(lower({document}), lower({literal(ident(name))})) THEN json_extract({document}, {_pointer(key)}) END"


def _pointer(key: str) -> str:
    return f"'/' || replace(replace({key}, '~', '~0'), '/', '~1')"
