"""A topic's messages as upserts, in which a tombstone or a JSON null deletes its key's row."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from ...duck.engine import integers, strings
from ...duck.quoting import fold
from ...formats.changes import CHANGE, DELETE, INSERT
from ...formats.payloads import TEXT, BadRow, record_offsets, split, texts_of

T = TypeVar("T")
DELETED = "__ubik_deleted"  # beside Avro and Protobuf values: the message's key, where a delete needs its fields
_LONGEST_NULL = 16


def identities(keys: Sequence[bytes | None], topic: str | None) -> Iterator[bytes | None]:
    """Yield keys that stay distinct when their odd bytes are escaped, and from those of other topics."""
    lead = f"{topic}/".encode() if topic else b""
    return (None if key is None else lead + key.replace(b"\\x", b"\\x5cx") for key in keys)


def as_upserts(messages: pa.Table, keys: Sequence[bytes | None], fields: Sequence[str], *, is_json: bool) -> pa.Table:
    """Return the messages with CHANGE. In JSON a delete's value becomes a record of `fields`, or empty if its key lacks any."""
    values = texts_of(messages)
    short = np.flatnonzero(np.diff(record_offsets(values)) < _LONGEST_NULL)
    texts = zip(short.tolist(), split(values.take(integers(short))), strict=True)
    deletes = [place for place, text in texts if not text or (is_json and text.strip() == b"null")]
    changes = np.full(len(messages), INSERT)
    changes[deletes] = DELETE
    if deletes and is_json:
        records = split(values)
        for place in deletes:
            record = fields_in(keys[place], fields)
            records[place] = b"" if record is None else json.dumps(record).encode()
        messages = messages.set_column(messages.column_names.index(TEXT), TEXT, strings(records))
    elif fields and not is_json:
        deleted = [key or b"" if change == DELETE else b"" for key, change in zip(keys, changes.tolist(), strict=True)]
        messages = messages.append_column(DELETED, strings(deleted))
    return messages.append_column(CHANGE, integers(changes))


def fields_in(key: bytes | None, fields: Sequence[str]) -> dict[str, Any] | None:
    """Return these fields of a message's key, if it has them: it is a JSON object, or the text of the only one.

    Numbers stay text, which each column converts without loss.
    """
    if not fields:
        return {}
    try:
        text = (key or b"").decode()
    except UnicodeDecodeError:
        return None
    if not text or "\0" in text:  # as in a number that was written in binary
        return None
    try:
        parsed = json.loads(text, parse_int=str, parse_float=str) if text.lstrip()[:1] in '{"' else text
    except (ValueError, RecursionError):
        parsed = text
    return named(parsed if isinstance(parsed, dict) else {fields[0]: parsed}, fields)


def named(found: Mapping[str, T], fields: Sequence[str]) -> dict[str, T] | None:
    """Return these fields, whatever their letter case, or None if one is missing."""
    folded = {fold(name): value for name, value in found.items()}
    return {name: folded[fold(name)] for name in fields} if folded.keys() >= set(map(fold, fields)) else None


def keyless_delete(line: int) -> BadRow:
    cause = "it is a tombstone, and its message's key does not give the columns in key"
    return BadRow(line, cause, raw="", fix="Leave key out, so that rows go by the message's key")
