"""Format version 1, which has no manifest. Its file is described here in the terms of the present version."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from .manifest import Manifest, StateTable
from .progress import SOURCE

_NAMES = {"deduplicate_1_keys": "seen", "recompute_1_shown": "shown", "outbox": "outbox", "rejects": "rejects"}
_ADDED = {"step": "0", "is_delete": "false", "stream": "NULL"}  # the outbox's columns that it lacks, as they read


def job(stored: dict[str, Any]) -> dict[str, Any]:
    new = dict(stored)
    new["sources"] = {SOURCE: new.pop("source")}
    return new


def progress(stored: dict[str, Any]) -> dict[str, Any]:
    """It had one stream, one aggregate at most, and one number for each thing that is now an operator's own."""
    new = dict(stored)
    stream = {name: new.pop(name) for name in ("schema", "position", "clock", "counts")}
    new["streams"] = {SOURCE: {"name": "source", **stream}}
    emitted, released, compacted = new.pop("emitted_batch"), new.pop("released"), new.pop("compacted_rows")
    numbers = {"emitted": emitted, "released": released} | {f"compacted {i}": rows for i, rows in enumerate(compacted)}
    new["cursors"] = {
        "aggregate_1": {name: number for name, number in numbers.items() if number is not None},
        "recompute_1": {} if emitted is None else {"emitted": emitted},
        "limit_1": {"seen": new.pop("matched")},
    }
    new["state_rows"] = {f"state_{i}": rows for i, rows in enumerate(new["state_rows"])}
    return new


def spare_tables(names: Iterable[str]) -> set[str]:
    """Return those of a file's tables that it has whether or not its job needs them."""
    return {name for name in names if re.fullmatch(r"shown|state_\d+", name)}


def manifest(planned: Manifest, found: Mapping[str, Mapping[str, str]]) -> Manifest | None:
    """`planned` is numbered as version 1 numbered it, and `found` has the file's tables and their columns' types.

    None if the two differ, as they do where version 1 planned the query wrongly.
    """
    described = []
    for table in planned:
        name = (
            table.name.replace("aggregate_1_", "state_") if table.operator == "aggregate_1" else _NAMES.get(table.name)
        )
        if name:
            described.append(_as_found(replace(table, name=name), found.get(name, {})))
    accounted = {table.name for table in described if table}
    if None in described or ({"seen", "state_0"} & found.keys()) - accounted:
        return None
    return tuple(filter(None, described))


def _as_found(table: StateTable, types: Mapping[str, str]) -> StateTable | None:
    renamed = [replace(column, name=column.name.replace("__ubik_key_", "__g")) for column in table.columns]
    if [column.name for column in renamed if column.name not in _ADDED] != list(types):
        return None
    columns = (
        replace(each, name=_ADDED[each.name]) if each.name in _ADDED else replace(each, type=types[each.name])
        for each in renamed
    )
    return replace(table, columns=tuple(columns))
