"""Where records begin and end in UTF-8 text. Each function takes text that starts at a record."""

from __future__ import annotations

import csv
import functools
import re
from dataclasses import dataclass

import numpy as np

from ..native import compiled

Bytes = bytes | memoryview

MAX_RECORD_BYTES = 32 * 2**20
MAX_NESTING = 500
_BLOCK = 2**20
_NEWLINE, _RETURN, _QUOTE, _BACKSLASH = b'\n\r"\\'
SEPARATES = np.isin(np.arange(256), list(b" \t\r\n,[]"))  # by byte: whether it may stand between JSON objects


def where(data: Bytes, *wanted: int) -> np.ndarray:
    """Return the offsets of these bytes. numpy goes block by block, so that the marks stay in the processor's cache."""
    if compiled and len(wanted) == 1:
        return np.frombuffer(compiled.find(data, *wanted), np.int64)
    codes, marks = np.frombuffer(data, np.uint8), [np.empty(0, np.uint8)]
    for start in range(0, len(codes), _BLOCK):
        block = codes[start : start + _BLOCK]
        marks.append(
            np.packbits(functools.reduce(np.logical_or, (block == code for code in wanted)), bitorder="little")
        )
    bits = np.concatenate([*marks, np.zeros(-sum(map(len, marks)) % 8, np.uint8)])
    return _set_bits(bits.view("<u8"))


def _set_bits(words: np.ndarray) -> np.ndarray:
    filled = np.flatnonzero(words != 0)
    found = words[filled]
    if not (found & (found - 1)).any():  # one in each, as the breaks of lines over 64 bytes long are
        return 64 * filled + (np.frexp(found.astype(float))[1] - 1)
    octets = np.flatnonzero(words.view(np.uint8) != 0)
    within = np.flatnonzero(np.unpackbits(words.view(np.uint8)[octets], bitorder="little").view(bool))
    return 8 * octets[within >> 3] + (within & 7)


def _outside(places: np.ndarray, quotes: np.ndarray) -> np.ndarray:
    return places[np.searchsorted(quotes, places) % 2 == 0] if len(quotes) else places


@dataclass(frozen=True)
class Lines:
    """NDJSON and plain text: a record is a line."""

    def ends(self, data: Bytes, final: bool) -> np.ndarray:
        """Return the offset after each whole record. `final` says that no text follows."""
        return where(data, _NEWLINE) + 1

    def ends_at_each_line(self, data: bytes) -> bool:
        """Return whether it is plain at a glance that each line is a record."""
        return True


@dataclass(frozen=True)
class Objects:
    """JSON objects over any number of lines, in an array or one after another."""

    def ends(self, data: Bytes, final: bool) -> np.ndarray:
        braces, depth = nesting(data, b"{", b"}")
        # A stray closing brace ends a record of its own, which is then a bad row.
        floor = np.minimum.accumulate(np.minimum(depth, 0))
        ends = braces[depth == floor] + 1
        # So does anything else between two objects, such as null in an array.
        starts, gaps = np.concatenate([braces[:1], braces[1:][(depth == floor)[:-1]]]), np.concatenate([[0], ends])
        solid = np.flatnonzero(~SEPARATES[np.frombuffer(data, np.uint8)])
        is_odd = np.searchsorted(solid, starts) > np.searchsorted(solid, gaps[: len(starts)])
        return np.union1d(ends, starts[is_odd])

    def ends_at_each_line(self, data: bytes) -> bool:
        return False


def nesting(data: Bytes, opening: bytes, closing: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Return the brackets outside JSON strings, and the depth after each."""
    quotes, slashes = where(data, _QUOTE), where(data, _BACKSLASH)
    if len(slashes):
        run_starts = np.maximum.accumulate(np.where(np.diff(slashes, prepend=-2) > 1, slashes, 0))
        quotes = np.setdiff1d(quotes, slashes[(slashes - run_starts) % 2 == 0] + 1, assume_unique=True)
    brackets = _outside(where(data, *opening, *closing), quotes)
    opens = np.isin(np.frombuffer(data, np.uint8)[brackets], list(opening))
    return brackets, np.cumsum(np.where(opens, 1, -1))


@dataclass(frozen=True)
class Delimited:
    """CSV: a record ends at a line break outside a quoted field."""

    delimiter: str
    quote: str = '"'  # or empty
    escape: str = '"'  # what stands before a quote within quotes
    allows_space: bool = False  # whether one may stand between a delimiter and a quote
    is_lenient: bool = False  # whether a record is a line, in which a quote that does not close is text

    def ends(self, data: Bytes, final: bool) -> np.ndarray:
        return self.scan(data, final)[0]

    def ends_at_each_line(self, data: bytes) -> bool:
        return not self.quote or self.is_lenient or self.quote.encode() not in data

    def scan(self, data: Bytes, final: bool) -> tuple[np.ndarray, list[int], np.ndarray]:
        """Return the ends of records, the quotes that open a field but never close it properly, and all line breaks."""
        (quotes, stray), breaks = self._quotes(data, final), where(data, _NEWLINE)
        return _outside(breaks, quotes) + 1, stray, breaks

    def has_stray_quote(self, data: bytes) -> bool:
        return not self.ends_at_each_line(data) and bool(self._quotes(data, True)[1])

    def unquoted(self, data: Bytes, places: np.ndarray) -> np.ndarray:
        return _outside(places, self._quotes(data, True)[0])

    def _quotes(self, data: Bytes, final: bool) -> tuple[np.ndarray, list[int]]:
        quotes = where(data, ord(self.quote)) if self.quote and not self.is_lenient else np.empty(0, np.int64)
        if len(quotes) and (self.escape != self.quote or not self._all_paired(data, quotes, final)):
            return self._field_quotes(bytes(data), final)
        return quotes, []

    def _all_paired(self, data: Bytes, quotes: np.ndarray, final: bool) -> bool:
        codes, edges = np.frombuffer(data, np.uint8), [ord(self.delimiter), _NEWLINE, ord(self.quote)]
        opening, closing = quotes[::2], quotes[1::2]
        before, after = codes[opening[opening > 0] - 1], codes[closing[closing < len(codes) - 1] + 1]
        is_at_edges = np.isin(before, edges).all() and np.isin(after, [*edges, _RETURN]).all()
        return bool(is_at_edges) and not (final and len(quotes) % 2)

    @functools.cached_property
    def _patterns(self) -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
        """The patterns of a quote that opens a field, and of a quoted field up to its closing quote or the text's end."""
        edge, quote, escape = map(re.escape, (self.delimiter, self.quote, self.escape))
        escaped, plain = quote * 2 + (f"|{escape}.?" if escape != quote else ""), f"[^{quote}{escape}]*+"
        field = rf"{quote}{plain}(?:(?:{escaped}){plain})*+(?:({quote})(?=[\r\n{edge}]|\Z)|(\Z))"
        spaced = rf"|(?<= {quote})(?<![^\n{edge}] {quote})" if self.allows_space else ""
        opening = rf"{quote}(?:(?<![^\n{edge}]{quote}){spaced})"
        return re.compile(opening.encode()), re.compile(field.encode(), re.DOTALL)

    def _field_quotes(self, data: bytes, final: bool) -> tuple[np.ndarray, list[int]]:
        """Return the quotes that delimit fields, and the stray ones, by searching field by field.

        This slower way is for escapes, and for quotes inside plain fields, as in 5" nail.
        """
        opening, field = self._patterns
        quotes, stray, at = [], [], 0
        while start := opening.search(data, at):
            match = field.match(data, start.start())
            if match and match[1]:
                quotes += [match.start(), match.start(1)]
                at = match.end()
            elif match and not final:
                quotes.append(match.start())
                break
            else:
                stray.append(start.start())
                at = data.find(b"\n", start.start()) + 1 or len(data)
        return np.array(quotes, np.int64), stray

    @property
    def is_standard(self) -> bool:
        """Whether a quoted field is just as RFC 4180 has it."""
        return not self.quote or not (self.escape != self.quote or self.allows_space or self.is_lenient)

    def standard(self, record: bytes) -> bytes:
        """Return the record with its fields quoted in the standard way. An escape before anything else is text."""
        quote = self.quote.encode()
        if self.is_standard or quote not in record:
            return record
        (opening, field), pieces, at = self._patterns, [], 0
        while start := opening.search(record, at):
            pieces.append(record[at : start.start()].removesuffix(b" " * self.allows_space))
            if (match := field.match(record, start.start())) and match[1]:
                at, text = match.end(), self._unescaped(record[start.end() : match.start(1)])
            elif self.is_lenient:
                text = record[start.start() :].rstrip(b"\r\n").partition(self.delimiter.encode())[0]
                at = start.start() + len(text)
            else:
                return b"".join([*pieces, record[start.start() :]])
            pieces.append(quote + text.replace(quote, quote * 2) + quote)
        return b"".join([*pieces, record[at:]])

    def _unescaped(self, text: bytes) -> bytes:
        pairs = (self.quote * 2, self.escape + self.quote, self.escape * 2)
        return re.sub("|".join(map(re.escape, pairs)).encode(), lambda pair: pair[0][1:], text)

    def cells(self, record: str) -> list[str]:
        text = self.standard(record.removeprefix("\ufeff").encode()).decode()
        try:
            return next(csv.reader([text], delimiter=self.delimiter, quotechar=self.quote or None), [])
        except csv.Error:
            return []


Grammar = Lines | Objects | Delimited
