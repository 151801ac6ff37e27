"""A topic's messages as upserts, in which a tombstone or a JSON null deletes its key's row."""

from __future__ import annotations

import json
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from ...duck.engine import integers, strings
from ...formats.changes import CHANGE, DELETE, INSERT, KEY
from ...formats.payloads import TEXT, record_offsets, split, texts_of

_LONGEST_NULL = 16


def as_upserts(messages: pa.Table, key: Sequence[str], *, is_json: bool) -> pa.Table:
    """Return the messages with CHANGE. In JSON, a delete's value becomes a record of the columns of `key`."""
    values = texts_of(messages)
    short = np.flatnonzero(np.diff(record_offsets(values)) < _LONGEST_NULL)
    texts = zip(short.tolist(), split(values.take(integers(short))), strict=True)
    deletes = [place for place, text in texts if not text or (is_json and text.strip() == b"null")]
    changes = np.full(len(messages), INSERT)
    changes[deletes] = DELETE
    if deletes and is_json:
        records, keys = split(values), messages[KEY].to_pylist()
        for place in deletes:
            records[place] = _record_of(keys[place], key).encode()
        messages = messages.set_column(messages.column_names.index(TEXT), TEXT, strings(records))
    return messages.append_column(CHANGE, integers(changes))


def _record_of(text: str | None, key: Sequence[str]) -> str:
    """Return the record that a message's key gives: it is an object, or else the value of the only column."""
    if text is None or not key:
        return "{}"
    try:
        is_object = isinstance(json.loads(text), dict)
    except ValueError:
        is_object, text = False, json.dumps(text)
    return text if is_object else f"{{{json.dumps(key[0])}: {text}}}" if len(key) == 1 else "{}"
