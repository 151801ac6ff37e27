"""Hive folders: a level named COLUMN=VALUE for each of some columns, which the files then leave out."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from urllib.parse import quote

import numpy as np
import pyarrow as pa

from ...duck import datatypes
from ...duck.engine import integers
from ...duck.quoting import commas, fold, unique
from ...duck.results import Results
from ...errors import UbikError, unsupported

NULL_FOLDER = "__HIVE_DEFAULT_PARTITION__"
_SUITABLE = datatypes.INTEGERS | datatypes.TIMESTAMPS | {"varchar", "enum", "uuid", "boolean", "date"}
_PLAIN_NAME = re.compile(r"[^\W_][\w -]*")  # readers pass over a folder that starts with _, and not all decode a name
_LONGEST_LEVEL = 255  # in bytes, on most disks


def partition_columns(partition_by: Sequence[str], names: Sequence[str]) -> list[int]:
    """Return the places of the `partition_by` columns among a result's."""
    numbers = {fold(name): number for number, name in enumerate(unique(names))}
    if unknown := [name for name in partition_by if fold(name) not in numbers]:
        message = f"partition_by names {unknown[0]}, which is not a column of the result."
        raise UbikError("USAGE", message, f"Select it, or choose among {commas(names)}.")
    if len(partition_by) == len(names):
        message = "partition_by names every column, which leaves no column for the files."
        raise UbikError("USAGE", message, "Select another column, or partition by fewer.")
    return [numbers[fold(name)] for name in partition_by]


def check(partition_by: Sequence[str], names: Sequence[str], types: Sequence[str]) -> None:
    columns = partition_columns(partition_by, names)
    for name, kind in ((names[column], types[column]) for column in columns):
        if not _PLAIN_NAME.fullmatch(name):
            hint = "Rename it with AS, to letters, digits and underscores that start with a letter."
            raise UbikError("USAGE", f"The column {name} cannot give its name to a folder.", hint)
        if kind != datatypes.UNKNOWN and datatypes.parse(kind).id not in _SUITABLE:
            hint = "Cast it to text, a whole number, a boolean, a date or a timestamp."
            raise unsupported(f"A Parquet sink cannot be partitioned by {name}, which is {kind}.", hint)


def split(results: Results, columns: Sequence[int]) -> Iterator[tuple[str, pa.Array]]:
    """Yield each Hive folder, ending in a slash, with the numbers of its rows in order."""
    names, selected = unique(results.names), results.columns()
    values = results.query(commas(f"({selected[column][0]})::VARCHAR AS key{column}" for column in columns))
    numbered = values.append_column("row", integers(np.arange(len(values))))
    groups = numbered.group_by(values.column_names, use_threads=False).aggregate([("row", "list")])
    for group, rows in zip(groups.select(values.column_names).to_pylist(), groups["row_list"], strict=True):
        yield "".join(f"{_level(names[column], group[f'key{column}'])}/" for column in columns), rows.values


def _level(name: str, value: str | None) -> str:
    written = NULL_FOLDER if value is None else quote(value, safe="")
    if value is not None and value.upper() in ("NULL", NULL_FOLDER):
        written = f"%{ord(value[0]):02X}{value[1:]}"
    return f"{name}={written}"


def why_too_long(file: str, longest_path: int) -> str | None:
    """Return a clause that says why a file cannot have this path, if it cannot."""
    for level in file.split("/"):
        if len(level.encode()) > _LONGEST_LEVEL:
            return f"its {level.partition('=')[0]} is too long for a folder's name of {_LONGEST_LEVEL} bytes"
    if len(file.encode()) > longest_path:
        return f"its values of {commas(columns_of(file))} are too long for one path"
    return None


def columns_of(file: str) -> list[str]:
    """Return the columns that a file's folders are named for."""
    return [level.partition("=")[0] for level in file.split("/")[:-1]]
