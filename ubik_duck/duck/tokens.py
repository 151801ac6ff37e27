"""SQL text as DuckDB's tokens."""

from __future__ import annotations

import duckdb


def tokens(sql: str) -> list[tuple[int, bytes]]:
    """Return each token's offset in the UTF-8 text, and its text. Comments are left out."""
    data = sql.encode()
    found = duckdb.tokenize(sql)
    ends = [start for start, _ in found[1:]] + [len(data)]
    return [
        (start, data[start:end].strip())
        for (start, kind), end in zip(found, ends, strict=False)
        if kind != duckdb.token_type.comment
    ]


def normalized(sql: str) -> str:
    """Return SQL without its spacing, comments and letter case outside literals."""
    words = [text.decode() for _, text in tokens(sql)]
    kept = (word if "'" in word or word.startswith("$") else word.lower() for word in words)
    return " ".join(kept).rstrip("; ")
