"""The deletes and inserts that envelopes stand for."""

from __future__ import annotations

import base64
import functools
import hashlib
import json
import uuid
from collections.abc import Sequence

import pyarrow as pa

from ...duck.engine import fetch, registered, scratch
from ...duck.quoting import literal
from ..changes import CHANGE, DELETE, INSERT, KEY, STRICT_DELETE, TRUNCATE, UNCHANGED
from ..payloads import LINE, TEXT
from .envelopes import BROKEN, NOTICE, TOMBSTONE

CAUSE = "__ubik_cause"  # why a record is a bad row

_ENVELOPES = "__ubik_envelopes"
_NO_ENVELOPE = (
    "it is not a Debezium envelope, as it has no op. Rows that Debezium has flattened need changelog='upsert'"
)
_NO_BEFORE = (
    "it changes a row, but has neither a key nor the old row in before. "
    "Give key, with the table's primary key, or set the table's REPLICA IDENTITY FULL"
)
_NO_OLD_ROW = "it is a delete with no row in before. Leave key out to use the message's, or set REPLICA IDENTITY FULL"
_EMPTY = literal(["null", "0", "0.0", "false", '""', '"AA=="', "[]", "{}", '"1970-01-01T00:00:00Z"', '"1970-01-01"'])


def _placeholders() -> list[str]:
    """Return what Debezium writes for a value that PostgreSQL left out: as text or bytes, in an array, or in a map."""
    text = "__debezium_unavailable_value"
    encoded = base64.b64encode(text.encode()).decode()
    as_uuid = str(uuid.UUID(bytes=hashlib.md5(text.encode(), usedforsecurity=False).digest(), version=3))
    nested = [[text], [encoded], [as_uuid], list(text.encode()), {text: text}]
    return [text, encoded, *(json.dumps(each, separators=(",", ":")) for each in nested)]


def _member(row: str, name: str) -> str:
    return f"json_extract({row}, '/' || replace(replace({name}, '~', '~0'), '/', '~1'))"


def _unavailable(row: str) -> str:
    """Return SQL for the names of a row's placeholders, or NULL if it has none."""
    texts = _placeholders()
    signs = sorted({text.lstrip('[{"')[:24] for text in texts})
    may_have = " OR ".join(f"contains({row}, {literal(sign)})" for sign in signs)
    names = f"list_filter(json_keys({row}), lambda name: ({_member(row, 'name')} ->> '$') IN {literal(texts)})"
    return f"CASE WHEN {may_have} THEN nullif({names}, []) END"


def _patched(row: str, names: str, value: str) -> str:
    """Return SQL for a row in which these members have the value, which may depend on `name`."""
    patch = f"to_json(map({names}, list_transform({names}, lambda name: {value})))"
    return f"CASE WHEN {names} IS NULL THEN {row} ELSE json_merge_patch({row}, {patch}) END"


def _canonical(row: str) -> str:
    """Return SQL for a text that equal rows share. It leaves NULLs out, so that a column can be added."""
    return f"json_normalize(json_merge_patch('{{}}', {row}))::VARCHAR"


def _is_by_columns(key: Sequence[str]) -> bool:
    """Return whether the user has named the key. If not, a row is found by its message's key, or else as a whole."""
    return KEY not in key


def _is_strict(key: Sequence[str]) -> str:
    """Return SQL for whether `before` seems to lack what its row is found by. Debezium fills it up with empty values."""
    if _is_by_columns(key):
        is_key = f"lower(name) IN {literal([name.lower() for name in key])}"
        empty = f"list_filter(json_keys(old), lambda name: {is_key} AND {_member('old', 'name')}::VARCHAR IN {_EMPTY})"
        lacks = f"len({empty}) = {len(key)}"
    else:
        lacks = "message_key IS NULL"
    count = f"len(list_filter(json_extract(old, '$.*'), lambda member: member::VARCHAR IN {_EMPTY}))"
    return f"CASE WHEN {lacks} THEN 2 * {count} >= len(json_keys(old)) END"


def _message_key() -> str:
    """Return SQL for the message's key without its schema."""
    return f"""CASE WHEN NOT starts_with({KEY}, '{{') OR NOT json_valid({KEY}) THEN {KEY}
        WHEN list_sort(json_keys({KEY})) = ['payload', 'schema'] THEN json_extract({KEY}, '/payload')::VARCHAR
        ELSE json({KEY})::VARCHAR END"""


def _cause(key: Sequence[str]) -> str:
    """Return SQL for why a record is a bad row."""
    ops, lacks_row = ("('d')", _NO_OLD_ROW) if _is_by_columns(key) else ("('u', 'd')", _NO_BEFORE)
    return f"""CASE
        WHEN op IS NULL THEN {literal(_NO_ENVELOPE)}
        WHEN op = '{BROKEN}' THEN 'it is not valid JSON'
        WHEN op IN ('t', 'm', '{NOTICE}', '{TOMBSTONE}') THEN NULL
        WHEN op NOT IN ('c', 'r', 'u', 'd') THEN 'its op is ' || left(op, 20) || ', and not c, r, u, d, t or m'
        WHEN op <> 'd' AND starts_with(after, '{{') IS NOT TRUE THEN 'its after is not a row'
        WHEN NOT starts_with(before, '{{') THEN 'its before is not a row'
        WHEN op IN {ops} AND before IS NULL AND message_key IS NULL THEN {literal(lacks_row)} END"""


@functools.lru_cache(maxsize=64)
def _query(key: tuple[str, ...]) -> str:
    """Return SQL for the changes. An update deletes too if it may change the key, or keeps values of the old row."""

    def key_of(row: str) -> str:
        return "NULL::VARCHAR" if _is_by_columns(key) else f"coalesce(message_key, {_canonical(row)})"

    return f"""
        WITH keyed AS (SELECT *, {"NULL::VARCHAR" if _is_by_columns(key) else _message_key()} AS message_key FROM {_ENVELOPES}),
        judged AS MATERIALIZED (SELECT {LINE}, op, before, after, message_key, {_cause(key)} AS cause FROM keyed),
        marked AS (
            SELECT *, {_unavailable("before")} AS unknown, {_unavailable("after")} AS unchanged
            FROM judged WHERE cause IS NULL AND op IN ('c', 'r', 'u', 'd')),
        good AS MATERIALIZED (
            SELECT {LINE}, op, message_key, unchanged, {_patched("before", "unknown", "NULL::JSON")} AS old,
                {_patched("after", "unchanged", "NULL::JSON")} AS new
            FROM marked)
        SELECT {LINE}, (CASE WHEN {_is_strict(key)} THEN {STRICT_DELETE} ELSE {DELETE} END)::BIGINT AS {CHANGE},
            {key_of("old")} AS {KEY}, NULL::VARCHAR[] AS {UNCHANGED}, coalesce(old, new, '{{}}')::VARCHAR AS {TEXT},
            NULL::VARCHAR AS {CAUSE}
        FROM good WHERE op = 'd' OR (op = 'u' AND (unchanged IS NOT NULL OR (old IS NOT NULL AND message_key IS NULL)))
        UNION ALL
        SELECT {LINE}, {INSERT}, {key_of(_patched("new", "unchanged", _member("old", "name")))}, unchanged, new::VARCHAR, NULL
        FROM good WHERE op <> 'd'
        UNION ALL
        SELECT {LINE}, CASE op WHEN 't' THEN {TRUNCATE} END, NULL, NULL, '{{}}', cause FROM judged WHERE op = 't' OR cause IS NOT NULL
        ORDER BY 1, 2 DESC"""


def changes(envelopes: pa.Table, key: tuple[str, ...]) -> pa.Table:
    """Return LINE, the hidden columns, the row as JSON in TEXT, and CAUSE. On a line, a delete comes before an insert."""
    with registered(scratch(), _ENVELOPES, envelopes) as con:
        return fetch(con, _query(key))
