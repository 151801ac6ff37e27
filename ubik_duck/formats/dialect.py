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
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import duckdb
import numpy as np

from ..duck.engine import run, scratch
from ..duck.quoting import literal, unique
from .grammar import Delimited

_SAMPLED_LINES = 1000
_TITLE_LINES = 20
_UNMARKED = bytes(set(range(256)) - set(b",;|\t\"'"))  # neither a delimiter nor a quote
_YEAR = re.compile(r"\s*(19|20)\d\d\s*")
_NUMBER_OR_TIME = re.compile(r"\s*[-+]?\.?\d[-+\d.,:/TZ\s]*")


@dataclass(frozen=True)
class Dialect:
    """How a CSV file is written, and what its header says."""

    grammar: Delimited
    header: tuple[str, ...]
    lines_above: int  # how many lines the titles and the header have
    spaced: bool = False  # a space follows each delimiter
    comment: str = ""  # what a line starts with if it is no row
    is_comment_guessed: bool = False
    union_by_name: bool = False  # whether a column that the header lacks is NULL
    first_cell: str = field(default="", compare=False)

    def is_comment(self, record: str) -> bool:
        """Return whether a record that starts with `comment` is one."""
        return not self.is_comment_guessed or _reads_like_comment(record, self.grammar, len(self.header))

    def places(self, columns: Iterable[str]) -> dict[str, int]:
        """Return the place in a row of each of these columns that the header has."""
        place = {name.lower(): i for i, name in enumerate(self.header)}
        return {name: place[name.lower()] for name in columns if name.lower() in place}


@dataclass(frozen=True)
class _Reading:
    """One way to read a sample: as a table that starts at some line."""

    grammar: Delimited
    skipped: int
    rows: list[list[str]]
    first_line: str  # the first row as it is written, with any line breaks in it
    has_header: bool

    @property
    def first_span(self) -> int:
        return self.first_line.count("\n")

    @property
    def score(self) -> tuple[int, int]:
        """How many rows fit under the first, and how wide that is. One column fits anything, so it counts for nothing."""
        least, width = max(2, _filled_width(self.rows[0])), len(self.rows[0])
        if width <= 1:
            return 0, width
        return sum(least <= len(row) and _filled_width(row) <= width for row in self.rows), width


def sniff(head: bytes, encoding: str, is_whole: bool, settings: Mapping[str, Any], known: Collection[str]) -> Dialect:
    """Return the dialect of a CSV text, from its first bytes.

    `settings` are the user's, and overrule all guessing. `known` are names that columns may have.
    """
    most = _SAMPLED_LINES + settings.get("skip", 0)
    *lines, last = head.decode(encoding, "replace").encode().split(b"\n", most)
    if len(lines) < most and (is_whole or not lines):
        lines.append(last)
    sample = tuple(line.rstrip(b"\r").replace(b"\r", b" ") + b"\n" for line in lines)
    given = {name: tuple(value) if isinstance(value, list) else value for name, value in settings.items()}
    return _sniff(sample, frozenset(given.items()), frozenset(map(str.lower, known)))


@functools.lru_cache(maxsize=16)  # a followed file is sniffed whenever it grows
def _sniff(lines: tuple[bytes, ...], settings: frozenset[tuple[str, Any]], known: frozenset[str]) -> Dialect:
    given: dict[str, Any] = dict(settings)
    if named := re.fullmatch(rb"sep=([ -~\t])\n", lines[0]):
        given.setdefault("delim", named[1].decode())
    skipped = max(given.get("skip", 0), 1 if named else 0)
    written, lines = lines, _without_comments(lines, given.get("comment"))
    starts = [i for i in range(skipped, len(lines)) if lines[i].strip(b" \t\n,;|")]
    if not starts:
        return Dialect(Delimited(","), given.get("names") or ("column0",), max(len(lines), given.get("skip", 0)))
    is_told = "skip" in given or given.get("header") is False
    table = _read(lines, starts[0], given) if is_told else _below_titles(lines, starts, given, known)
    found = _dialect(table, given, given.get("header", _has_header(table, known)))
    is_guessed = "comment" not in given and _has_comments(written, table)
    comment, union_by_name = given.get("comment", "#" * is_guessed), given.get("union_by_name", False)
    return replace(found, comment=comment, is_comment_guessed=is_guessed, union_by_name=union_by_name)


def _without_comments(lines: tuple[bytes, ...], mark: str | None) -> tuple[bytes, ...]:
    """Blank the lines that are comments. Unless the mark is given, one of those at the top may be the header."""
    first = next((i for i, line in enumerate(lines) if not line.startswith(b"#")), len(lines)) if mark is None else 0
    start = b"# " if mark is None else mark.encode()
    return tuple(b"\n" if start and i >= first and line.startswith(start) else line for i, line in enumerate(lines))


def _reads_like_comment(record: str, grammar: Delimited, width: int) -> bool:
    """Return whether a record looks like a comment.

    `# paused` does, and so does `#paused` in a table of several columns. `#ff0000,red` does not.
    """
    return record.startswith("#") and (record[1:2] in " #\r\n" or (width > 1 and grammar.delimiter not in record))


def _has_comments(lines: tuple[bytes, ...], table: _Reading) -> bool:
    """Return whether a line that starts with # stands above the table, or a record that reads like a comment does not fit it."""
    text, grammar, width = b"".join(lines[table.skipped :]), table.grammar, len(table.rows[0])
    edges = itertools.pairwise([0, *grammar.ends(text, True).tolist()]) if b"\n#" in text else ()
    records = (text[begin:end].decode() for begin, end in edges)
    misfits = (
        each for each in records if _reads_like_comment(each, grammar, width) and len(grammar.cells(each)) != width
    )
    return any(line.startswith(b"#") for line in lines[: table.skipped]) or any(misfits)


def _has_header(table: _Reading, known: Collection[str]) -> bool:
    """Return whether the first row is a header. Where it reads like the others, a name that the job uses decides."""
    cells = table.rows[0]
    if _names_any(table, known):
        return True
    return table.has_header and not any(
        cell and name in known for cell, name in zip(cells, _numbered(len(cells)), strict=True)
    )


def _names_any(table: _Reading, known: Collection[str]) -> bool:
    return any(cell.strip().lower() in known for cell in table.rows[0])


def _numbered(width: int) -> list[str]:
    """Return the names that DuckDB gives the columns of a file with no header."""
    return [f"column{i:0{len(str(width - 1))}}" for i in range(width)]


def _below_titles(
    lines: tuple[bytes, ...], starts: list[int], given: Mapping[str, Any], known: Collection[str]
) -> _Reading:
    """Return the reading that starts below any title lines. `starts` are the lines that have any text."""
    table = _read(lines, starts[0], given)
    for passed, start in enumerate(starts[1:_TITLE_LINES], 1):
        is_caption = table.skipped == starts[passed - 1] and _may_be_caption(table.rows[0])
        could_fit_more = len(starts) - passed >= table.score[0]
        if start >= table.skipped + table.first_span and (is_caption or could_fit_more):
            below = _read(lines, start, given)
            if not is_caption and _is_short_header(table, below) and not _names_any(below, known):
                break
            table = below if _is_under_title(below, table, is_caption) else table
    return table


def _read(lines: tuple[bytes, ...], skipped: int, given: Mapping[str, Any]) -> _Reading:
    """Return the best reading of the lines from `skipped` on.

    Quoting other than the standard must fit more rows: an apostrophe is seldom a quote.
    """
    text = b"".join(lines[skipped:])
    sniffed, has_header = (None if given else _evident(lines[skipped:])) or _ask_duckdb(text, given)
    standard = Delimited(sniffed.delimiter, quote := given.get("quote", '"'), given.get("escape") or quote)
    # A quote that never closes is a bad row, except between tabs, where text is commonly written as it is.
    is_rival = sniffed.quote or sniffed.delimiter == "\t"
    grammars = [standard, sniffed] if is_rival else [standard]
    if quote and f"{sniffed.delimiter} {quote}".encode() in text:
        grammars.insert(0, replace(standard, allows_space=True))
    readings = [_Reading(grammar, skipped, *_rows(text, grammar), has_header) for grammar in dict.fromkeys(grammars)]
    best = max(readings, key=lambda reading: reading.score[0])
    if best.grammar.delimiter == "\t" and best.grammar.quote and "quote" not in given:
        grammar = replace(best.grammar, is_lenient=True)
        lenient = _Reading(grammar, skipped, *_rows(text, grammar), has_header)
        best = min(lenient, best, key=lambda reading: len(reading.rows) - reading.score[0])
    return replace(best, has_header=has_header or not _numbers(best.rows[0]) or _heads_with_years(best.rows))


def _heads_with_years(rows: list[list[str]]) -> bool:
    """Return whether the only numbers in the first row are several years, above columns that hold none."""
    header, *others = ([bool(_YEAR.fullmatch(cell)) for cell in row] for row in rows)
    is_year_below = any(is_year and below for row in others for is_year, below in zip(header, row, strict=False))
    return bool(others) and 1 < sum(header) == _numbers(rows[0]) and not is_year_below


def _rows(text: bytes, grammar: Delimited) -> tuple[list[list[str]], str]:
    """Return the rows that are not blank, and the text of the first. One with a stray quote has no cells."""
    ends, stray, _ = grammar.scan(text, True)
    broken = set(np.searchsorted(ends, stray, "right").tolist()) - {0}
    records = [text[begin:end].decode() for begin, end in itertools.pairwise([0, *ends.tolist()])]
    rows = [[] if i in broken else grammar.cells(record) for i, record in enumerate(records)]
    return [row for i, row in enumerate(rows) if not i or i in broken or _filled_width(row)], records[0]


def _evident(lines: tuple[bytes, ...]) -> tuple[Delimited, bool] | None:
    """Return the grammar, if all lines have the same delimiters under a header of words.

    Asking DuckDB costs milliseconds a file.
    """
    marks = {line.translate(None, _UNMARKED) for line in lines}
    only = marks.pop()
    is_evident = not marks and len(set(only)) == 1 and only[0] in b",;|\t" and not re.search(rb"\d", lines[0])
    return (Delimited(only[:1].decode()), True) if is_evident else None


def _ask_duckdb(text: bytes, given: Mapping[str, Any]) -> tuple[Delimited, bool]:
    fixed = {name: given[name].replace("\\t", "\t") for name in ("delim", "quote", "escape") if name in given}
    options = "".join(f", {name} = {literal(mark)}" for name, mark in fixed.items())
    found, has_header = {"delim": ",", "quote": '"', "escape": ""}, True
    with tempfile.NamedTemporaryFile() as file, contextlib.suppress(duckdb.InvalidInputException):
        file.write(text)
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
    """Return whether a row is words that a spreadsheet has padded to the table's width, or prose with commas."""
    is_prose = all(cell.startswith(" ") for cell in cells[1:] if cell)
    return (
        len(cells) > 1
        and bool(cells[0])
        and not _numbers(cells[:1])
        and (is_prose or 2 * sum(map(bool, cells)) <= len(cells))
    )


def _is_under_title(below: _Reading, above: _Reading, is_caption: bool) -> bool:
    """Return whether the table starts further down. Taking a header for a title would lose a row."""
    header, (fitting, width) = below.rows[0], below.score
    if is_caption and below.score <= above.score:
        heads_numbers = not _numbers(header) and any(map(_numbers, below.rows[1:]))
        is_lone = _filled_width(above.rows[0]) == 1 and len(above.rows[0]) > 2
        is_spaced_too = all(cell.startswith(" ") for cell in header[1:])
        return (is_lone and below.has_header) or (heads_numbers and not is_spaced_too and fitting + 1 >= above.score[0])
    most_numbers = 0 if above.score[0] > 1 else width - 1
    has_rows = fitting > 1 or len(above.rows) == 2  # or a title and a header are all that has been written
    return below.score > above.score and has_rows and 2 * fitting > len(below.rows) and _numbers(header) <= most_numbers


def _is_short_header(above: _Reading, below: _Reading) -> bool:
    """Return whether a line of several names stands right above rows that are longer, and of which none looks like a header."""
    names, (first, *rows) = above.rows[0], below.rows
    is_list = 1 < len(names) < len(first) and not _numbers(names) and all(name[:1].isalpha() for name in names)
    is_next = above.grammar.delimiter == below.grammar.delimiter and below.skipped == above.skipped + above.first_span
    return is_list and is_next and bool(_numbers(first) or not any(map(_numbers, rows)))


def _dialect(table: _Reading, given: Mapping[str, Any], has_header: bool) -> Dialect:
    (cells, *rows), grammar = table.rows, table.grammar
    cells = cells or [""]
    if len(cells) == 1 and "delim" not in given:  # in a single column, a comma among digits is a decimal mark
        is_decimal = any(re.fullmatch(r"-?\d+,\d+", grammar.delimiter.join(row)) for row in rows)
        grammar = replace(grammar, delimiter=";" if is_decimal else ",")
    widths = {len(row) for row in rows if len(row) > 1}
    if has_header and widths and _filled_width(cells) <= max(widths) < len(cells):
        cells = cells[: max(widths)]
    if len(cells) > 1 and widths == {len(cells) + 1} and all(_filled_width(row) <= len(cells) for row in rows):
        cells = [*cells, ""]
    names = [cell.strip() or f"column{i}" for i, cell in enumerate(cells)] if has_header else _numbered(len(cells))
    _, *others = re.sub(r'"[^"]*"', "quoted", table.first_line).split(grammar.delimiter)[: len(cells)]
    spaced = bool(others) and all(cell.startswith(" ") for cell in others)
    names[: len(given.get("names", ()))] = given.get("names", ())
    return Dialect(
        replace(grammar, allows_space=grammar.allows_space or spaced),
        tuple(unique(names)),
        table.skipped + table.first_span if has_header else table.skipped,
        spaced=spaced,
        first_cell=cells[0],
    )
