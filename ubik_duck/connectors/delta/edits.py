"""Finds out whether others have changed a table's rows, as RESTORE and UPDATE do and OPTIMIZE does not."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from urllib.parse import unquote

import pyarrow as pa

from ...duck.datatypes import Type
from ...duck.engine import registered, scratch, value
from ...duck.quoting import commas
from . import data_files
from .log import Action, Log
from .places import Place


def is_edited(log: Log, place: Place, app: str, columns: dict[str, Type]) -> bool:
    """Return whether these columns have other rows than the application's last commit left, as far as the log tells."""
    gains, partitions = collections.Counter[str](), dict[str, dict[str, str | None]]()
    for gain, file in _file_actions(log, app):
        gains[path := unquote(file["path"])] += gain
        partitions[path] = file.get("partitionValues") or partitions.get(path, {})
    try:
        return (
            sum(gain * _checksum(place, path, partitions[path], columns) for path, gain in gains.items() if gain) != 0
        )
    except FileNotFoundError:  # VACUUM has removed the earlier rows
        return True


def _file_actions(log: Log, app: str) -> Iterator[tuple[int, Action]]:
    """Yield 1 with each file that was added to change data since that commit, and -1 with each that was removed."""
    for actions in log.commits_since(app):
        for action in actions:
            for kind, gain in (("add", 1), ("remove", -1)):
                if action.get(kind) and action[kind]["dataChange"]:
                    yield gain, action[kind]


def _checksum(place: Place, path: str, partition: dict[str, str | None], columns: dict[str, Type]) -> int:
    """Return the sum of the hashes of a file's rows."""
    entry = {"path": data_files.in_log(path), "partition": {name: text or None for name, text in partition.items()}}
    rows = data_files.read(place, entry, pa.schema((name, pa.string()) for name in columns))
    cells = commas(f"TRY_CAST(#{i} AS {kind})::VARCHAR" for i, kind in enumerate(columns.values(), 1))
    with registered(scratch(), "__ubik_file", rows) as con:
        return int(value(con, f"SELECT coalesce(sum(md5_number_lower([{cells}]::VARCHAR)), 0) FROM __ubik_file"))
