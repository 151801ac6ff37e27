"""A statement as a run of tokens, for the few that DuckDB gives no tree of: CREATE, COPY and SET."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from ..duck.quoting import fold
from ..duck.tokens import tokens
from ..errors import UbikError

_DEPTHS = {"(": 1, "[": 1, "{": 1, ")": -1, "]": -1, "}": -1}


class Words:
    """Tokens that are taken from the front."""

    def __init__(self, text: bytes, found: list[tuple[int, bytes]]) -> None:
        self._text, self._found = text, found

    @staticmethod
    def of(sql: str) -> Words:
        return Words(sql.encode(), tokens(sql))

    def __bool__(self) -> bool:
        return bool(self._found)

    @property
    def line(self) -> int:
        return self._text.count(b"\n", 0, self._found[0][0]) + 1

    @property
    def next(self) -> str:
        return self._found[0][1].decode() if self else ""

    @property
    def sql(self) -> str:
        """What is left, as it was written."""
        if not self:
            return ""
        (start, _), (last, word) = self._found[0], self._found[-1]
        return self._text[start : last + len(word)].decode()

    @property
    def in_place(self) -> str:
        """What is left, after as many line breaks as come before it, so that an error has the right line."""
        return "\n" * (self.line - 1) + self.sql if self else ""

    def take(self, *phrases: str) -> str:
        """Take the first of some phrases, in lower case, that comes next, and return it. With none, return nothing."""
        for phrase in phrases:
            count = len(wanted := phrase.split())
            if [fold(word.decode()) for _, word in self._found[:count]] == wanted:
                del self._found[:count]
                return phrase
        return ""

    def require(self, *phrases: str) -> str:
        if not (taken := self.take(*phrases)):
            raise self.unexpected(" or ".join(phrases).upper())
        return taken

    def unexpected(self, wanted: str) -> UbikError:
        found = f'"{self.next:.40}"' if self else "the end of the statement"
        return UbikError("PARSE_ERROR", f"Expected {wanted}, and found {found}.", "The script is in DuckDB's dialect.")

    def word(self) -> str:
        word = self.next
        del self._found[:1]
        return word

    def name(self) -> str:
        if self.next.startswith('"'):
            return self.word()[1:-1].replace('""', '"')
        if not self.next.replace("$", "_").isidentifier():
            raise self.unexpected("a name")
        return self.word()

    def path(self) -> tuple[str, ...]:
        name = self.name()
        return (name, *self.path()) if self.take(".") else (name,)

    def names(self) -> Iterator[tuple[tuple[str, ...], bool]]:
        """Take all, and yield each name with its qualifiers, and whether a parenthesis follows it."""
        path: tuple[str, ...] = ()
        while self:
            if not (self.next.startswith('"') or self.next.isidentifier()):
                path = path if self.word() == "." else ()
                continue
            path += (self.name(),)
            if self.next != ".":
                yield path, self.next == "("
                path = ()

    def enclosed(self) -> Words | None:
        """Take what is in parentheses, if they come next."""
        if self.next != "(":
            return None
        end = next((number for number, depth in enumerate(self._depths()) if not depth), None)
        if end is None:
            raise Words(self._text, []).unexpected(")")
        inner, self._found = self._found[1:end], self._found[end + 1 :]
        return Words(self._text, inner)

    def split(self, *marks: str) -> list[Words]:
        """Return the runs between some marks, other than those in brackets."""
        runs: list[list[tuple[int, bytes]]] = [[]]
        for token, depth in zip(self._found, self._depths(), strict=True):
            if token[1].decode() in marks and (not depth or token[1] == b";"):
                runs.append([])
            else:
                runs[-1].append(token)
        return [Words(self._text, run) for run in runs]

    def followed_by(self, others: Words) -> Words:
        """Return all from these to the end of some later ones, with the text between them."""
        return Words(self._text, [*self._found, *others._found])

    def _depths(self) -> Iterator[int]:
        return itertools.accumulate(_DEPTHS.get(word.decode(), 0) for _, word in self._found)
