"""A CSV file's dialect and header.

DuckDB's `sniff_csv` tells the delimiter, quote and escape. It is asked with a line to take as the header,
because left to itself it skips good rows to get past a bad one, and a stream must account for every row.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import duckdb
import numpy as np

from ..duck.engine import run, scratch
from ..duck.quoting import literal, unique
from .compression import recoded
from .grammar import Delimited

_SAMPLED_LINES = 1000
_TITLE_LINES = 20
_UNMARKED = bytes(set(range(256)) - set(b",;|\t\"'"))  # neither a delimiter nor a quote
_NUMBER_OR_TIME = re.compile(r"\s*[-+]?\.?\d[-+\d.,:/TZ\s]*")


@dataclass(frozen=True)
class Dialect:
    grammar: Delimited
    header: tuple[str, ...]
    lines_above: int  # how many lines the titles and the header have
    spaced: bool = False  # a space follows each delimiter
    header_is_doubtful: bool = False  # it reads like the rows below it

    def places(self, columns: Iterable[str]) -> dict[str, int]:
        """Return the place in a row of each of these columns that the header has."""
        place = {name.lower(): i for i, name in enumerate(self.header)}
        return {name: place[name.lower()] for name in columns if name.lower() in place}


@dataclass(frozen=True)
class _Reading:
    """The sample as a table that starts at some line."""

    grammar: Delimited
    skipped: int
    rows: list[list[str]]
    first_span: int  # how many lines the first row has
    has_header: bool

    @property
    def score(self) -> tuple[int, int]:
        """How many rows fit under the first, and how wide that is. One column fits anything, so it counts for nothing."""
        least, width = max(2, _filled_width(self.rows[0])), len(self.rows[0])
        if width <= 1:
            return 0, width
        return sum(least <= len(row) and _filled_width(row) <= width for row in self.rows), width


def sniff(head: bytes, is_whole: bool, settings: Mapping[str, Any]) -> Dialect:
    """`settings` are the user's, and overrule all guessing."""
    most = _SAMPLED_LINES + settings.get("skip", 0)
    *lines, last = head.split(b"\n", most)
    if len(lines) < most and (is_whole or not lines):
        lines.append(last)
    sample = tuple(line.rstrip(b"\r").replace(b"\r", b" ") + b"\n" for line in lines)
    given = {name: tuple(value) if isinstance(value, list) else value for name, value in settings.items()}
    return _sniff(sample, frozenset(given.items()))


@functools.lru_cache(maxsize=16)  # a followed file is sniffed whenever it grows
def _sniff(lines: tuple[bytes, ...], settings: frozenset[tuple[str, Any]]) -> Dialect:
    given: dict[str, Any] = dict(settings)
    if named := re.fullmatch(rb"sep=([ -~\t])\n", lines[0]):
        given.setdefault("delim", named[1].decode())
    skipped = max(given.get("skip", 0), 1 if named else 0)
    starts = [i for i in range(skipped, len(lines)) if lines[i].strip(b" \t\n,;|")]
    if not starts:
        return Dialect(Delimited(","), given.get("names") or ("column0",), max(len(lines), given.get("skip", 0)))
    is_told = "skip" in given or given.get("header") is False
    return _dialect(_read(lines, starts[0], given) if is_told else _below_titles(lines, starts, given), given)


def _below_titles(lines: tuple[bytes, ...], starts: list[int], given: Mapping[str, Any]) -> _Reading:
    """`starts` are the lines that have any text."""
    table = _read(lines, starts[0], given)
    for passed, start in enumerate(starts[1:_TITLE_LINES], 1):
        is_caption = table.skipped == starts[passed - 1] and _may_be_caption(table.rows[0])
        could_fit_more = len(starts) - passed >= table.score[0]
        if start >= table.skipped + table.first_span and (is_caption or could_fit_more):
            below = _read(lines, start, given)
            table = below if _is_under_title(below, table, is_caption) else table
    return table


def _read(lines: tuple[bytes, ...], skipped: int, given: Mapping[str, Any]) -> _Reading:
    """Quoting other than the standard must fit more rows: an apostrophe is seldom a quote."""
    text = b"".join(lines[skipped:])
    sniffed, has_header = (None if given else _evident(lines[skipped:])) or _ask_duckdb(text, given)
    standard = Delimited(sniffed.delimiter, quote := given.get("quote", '"'), given.get("escape") or quote)
    # A quote that never closes is a bad row, except between tabs, where text is commonly written as it is.
    is_rival = sniffed.quote or sniffed.delimiter == "\t"
    readings = [
        _Reading(grammar, skipped, *_rows(text, grammar), has_header)
        for grammar in dict.fromkeys([standard, sniffed] if is_rival else [standard])
    ]
    return max(readings, key=lambda reading: reading.score[0])


def _rows(text: bytes, grammar: Delimited) -> tuple[list[list[str]], int]:
    """The rows that are not blank, and how many lines the first has. One with a stray quote has no cells."""
    ends, stray, _ = grammar.scan(text, True)
    broken = set(np.searchsorted(ends, stray, "right").tolist()) - {0}
    records = [recoded(text[begin:end], "replace").decode() for begin, end in itertools.pairwise([0, *ends.tolist()])]
    rows = [[] if i in broken else grammar.cells(record) for i, record in enumerate(records)]
    return [row for i, row in enumerate(rows) if not i or i in broken or _filled_width(row)], records[0].count("\n")


def _evident(lines: tuple[bytes, ...]) -> tuple[Delimited, bool] | None:
    """Asking costs milliseconds a file. It is needless under a header of words, if all lines have the same delimiters."""
    marks = {line.translate(None, _UNMARKED) for line in lines}
    only = marks.pop()
    is_evident = not marks and len(set(only)) == 1 and only[0] in b",;|\t" and not re.search(rb"\d", lines[0])
    return (Delimited(only[:1].decode()), True) if is_evident else None


def _ask_duckdb(text: bytes, given: Mapping[str, Any]) -> tuple[Delimited, bool]:
    fixed = {name: given[name].replace("\\t", "\t") for name in ("delim", "quote", "escape") if name in given}
    options = "".join(f", {name} = {literal(mark)}" for name, mark in fixed.items())
    found, has_header = {"delim": ",", "quote": '"', "escape": ""}, True
    with tempfile.NamedTemporaryFile() as file, contextlib.suppress(duckdb.InvalidInputException):
        file.write(text.decode(errors="replace").encode())
        file.flush()
        call = f"sniff_csv({literal(file.name)}, skip = 0, comment = '', ignore_errors = true{options})"
        ((*marks, has_header),) = run(scratch(), f"SELECT Delimiter, Quote, Escape, HasHeader FROM {call}")
        found = {name: mark.replace("(empty)", "") for name, mark in zip(found, marks, strict=True)}
    delimiter, quote, escape = (found | fixed).values()
    return Delimited(delimiter, quote, escape or quote), has_header


def _filled_width(cells: list[str]) -> int:
    return max((number for number, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _numbers(cells: list[str]) -> int:
    return sum(bool(_NUMBER_OR_TIME.fullmatch(cell)) for cell in cells)


def _may_be_caption(cells: list[str]) -> bool:
    """Words that a spreadsheet has padded to the table's width, or that have commas of their own."""
    is_prose = all(cell.startswith(" ") for cell in cells[1:] if cell)
    return len(cells) > 1 and bool(cells[0]) and (is_prose or 2 * _filled_width(cells) <= len(cells))


def _is_under_title(below: _Reading, above: _Reading, is_caption: bool) -> bool:
    """Whether the table starts further down. Taking a header for a title would lose a row."""
    header, (fitting, width) = below.rows[0], below.score
    if is_caption and below.score <= above.score:
        heads_numbers = not _numbers(header) and any(map(_numbers, below.rows[1:]))
        is_lone = _filled_width(above.rows[0]) == 1 and len(above.rows[0]) > 2
        is_spaced_too = all(cell.startswith(" ") for cell in header[1:])
        return is_lone or (heads_numbers and not is_spaced_too and fitting + 1 >= above.score[0])
    most_numbers = 0 if above.score[0] > 1 else width - 1
    has_rows = fitting > 1 or len(above.rows) == 2  # or a title and a header are all that has been written
    return below.score > above.score and has_rows and 2 * fitting > len(below.rows) and _numbers(header) <= most_numbers


def _dialect(table: _Reading, given: Mapping[str, Any]) -> Dialect:
    (cells, *rows), grammar, has_header = table.rows, table.grammar, given.get("header", True)
    cells = cells or [""]
    if len(cells) == 1 and "delim" not in given:  # in a single column, a comma among digits is a decimal mark
        is_decimal = any(re.fullmatch(r"-?\d+,\d+", grammar.delimiter.join(row)) for row in rows)
        grammar = replace(grammar, delimiter=";" if is_decimal else ",")
    widths = {len(row) for row in rows if len(row) > 1}
    if has_header and widths and _filled_width(cells) <= max(widths) < len(cells):
        cells = cells[: max(widths)]
    if len(cells) > 1 and widths == {len(cells) + 1} and all(_filled_width(row) <= len(cells) for row in rows):
        cells = [*cells, ""]
    digits = 1 if has_header else len(str(len(cells) - 1))
    names = [(has_header and cell.strip()) or f"column{i:0{digits}}" for i, cell in enumerate(cells)]
    names[: len(given.get("names", ()))] = given.get("names", ())
    return Dialect(
        grammar,
        tuple(unique(names)),
        table.skipped + table.first_span if has_header else table.skipped,
        spaced=len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:]),
        header_is_doubtful="header" not in given and not table.has_header and bool(_numbers(cells)),
    )
