"""ClickHouse's f(0.5)(x), which DuckDB's grammar lacks. Before parsing, the parameters become a first argument."""

from __future__ import annotations

import functools
import re

from ..duck.engine import scratch, value
from ..duck.tokens import tokens

PARAMETERS = "__ubik_parameters"  # the function that holds them


def mark_parameters(sql: str) -> str:
    if not re.search(r"\)\s*(/\*|--|\()", sql):
        return sql
    found, data = tokens(sql), sql.encode()
    opened: list[int] = []
    edits: list[tuple[int, bytes]] = []
    for i, (_, text) in enumerate(found):
        if text == b"(":
            opened.append(i)
        elif text == b")" and opened:
            start = opened.pop()
            name = found[start - 1][1].lower() if start else b""
            follows = [token for _, token in found[i + 1 : i + 3]]
            if follows[:1] == [b"("] and re.fullmatch(rb"[\w$\x80-\xff]+", name) and name not in _keywords():
                edits.append((found[start][0], f"({PARAMETERS}(".encode()))
                edits.append((found[i + 1][0], b"" if follows[1:] == [b")"] else b","))
    for offset, text in sorted(edits, reverse=True):
        data = data[:offset] + text + data[offset + 1 :]
    return data.decode()


@functools.cache
def _keywords() -> frozenset[bytes]:
    words = value(scratch(), "SELECT list(keyword_name) FROM duckdb_keywords()")
    return frozenset(word.encode() for word in words) - {b"first", b"last"}
