"""The columns that a file's path gives its rows: `_file`, and one for each Hive folder such as `day=2026-01-01`."""

from __future__ import annotations

import contextlib
import datetime
import functools
import os
import re
import urllib.parse
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import pyarrow as pa

from ...duck.engine import fetch, integers, numbers, registered, scratch
from ...duck.quoting import literal
from ...formats.payloads import LINE, TEXT, Payload, Records, readable
from ...options import Options
from ...schema import convert
from ...schema.inference import Observer
from ..source import Chunk, Source
from .contents import FileReader

FILE = "_file"
_FOLDER = re.compile(r"/([^/=]+)=([^/]*)(?=/)")
_NULL_FOLDERS = ("NULL", "__HIVE_DEFAULT_PARTITION__")


class NamedFiles(Source):
    """A source of files whose paths give columns. It gives `_file` if the query names it and the data lacks it."""

    def __init__(self, options: Options, named: Collection[str]) -> None:
        self._options, self._names, self._reader = options, named, FileReader(options, named)

    def _samples(self) -> Iterator[tuple[Payload, str]]:
        """Yield records as the files have them, each with its file's path."""
        raise NotImplementedError

    def sample(self) -> Iterator[Payload]:
        return (self._with_path_columns(Chunk(payload), [path]).payload for payload, path in self._samples())

    @functools.cached_property
    def _gives_path(self) -> bool:
        """Whether `_file` is the path. A job that resumes takes this from its position."""
        return FILE in self._names and not _is_in_data(payload for payload, _ in self._samples())

    def _with_path_columns(self, chunk: Chunk, paths: Iterable[str]) -> Chunk:
        """Return the chunk with the columns of `paths`, which are those of its stretches."""
        texts = [os.fsencode(path).decode(errors="backslashreplace") for path in paths]
        values = [_folders(path) | ({FILE: path} if self._gives_path else {}) for path in texts]
        if not any(values):
            return chunk
        starts = [stretch.start for stretch in chunk.stretches]
        return replace(chunk, payload=cast(Payload, _WithPath(chunk.payload, values, starts)))


def _folders(path: str) -> dict[str, str | None]:
    unquote = urllib.parse.unquote
    return {unquote(key): None if text in _NULL_FOLDERS else unquote(text) for key, text in _FOLDER.findall(path)}


def _type_of(name: str, text: str) -> str:
    if name != FILE and re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text):
        return "BIGINT"
    with contextlib.suppress(ValueError):
        if name != FILE and re.fullmatch(r"\d{4}-\d\d-\d\d", text) and datetime.date.fromisoformat(text):
            return "DATE"
    return "VARCHAR"


def _is_in_data(samples: Iterable[Payload]) -> bool:
    observer = Observer.of_names({FILE})
    for payload in samples:
        payload.show(observer)
    return FILE in observer.columns.members


@dataclass(frozen=True)
class _WithPath:
    """A payload with the columns of its files' paths. A record that has a field of such a name keeps its own."""

    payload: Payload
    values: list[dict[str, str | None]]  # for each file
    starts: list[int]  # the first line of each

    @property
    def kind(self) -> str:
        return self.payload.kind

    def records(self, columns: Collection[str]) -> Records:
        records = self.payload.records(columns)
        own = records.dialect.places(columns) if records.dialect else records.table.column_names
        values = [{name.lower(): text for name, text in each.items()} for each in self.values]
        names = [name for name in columns if name not in own and any(name.lower() in each for each in values)]
        if names and self.kind == "json":
            records = readable(records)
        files = integers(np.searchsorted(self.starts[1:], numbers(records.table[LINE]), "right"))
        for name in names:
            texts = fetch(
                scratch(), f"SELECT unnest({literal([each.get(name.lower()) for each in values])}::VARCHAR[])"
            )
            records.table = records.table.append_column(name, texts.column(0).take(files))
            if self.kind == "json":
                records.table = _with_own_values(records.table, name)
            if records.types:
                records.types = records.types | {name: "VARCHAR"}
        return records

    def texts(self) -> pa.Table:
        return self.payload.texts()

    def show(self, observer: Observer, lines: Collection[int] | None = None) -> None:
        self.payload.show(observer, lines)
        for name, text in {pair: None for each in self.values for pair in each.items()}:
            if text is not None:
                observer.supply(name, _type_of(name, text))


def _with_own_values(table: pa.Table, name: str) -> pa.Table:
    """Return the table with a record's own value, where it has one, in place of the path's in the last column."""
    own = f"CASE WHEN contains(lower({TEXT}), {literal(name.lower())}) THEN TRY({convert.member(TEXT, name)}) END"
    chosen = "SELECT CASE WHEN own IS NULL THEN folder ELSE own ->> '$' END"
    with registered(scratch(), "__ubik_paths", table) as con:
        values = fetch(
            con, f"{chosen} FROM (SELECT {own} AS own, #{table.num_columns} AS folder FROM __ubik_paths)"
        ).column(0)
    return table.set_column(table.num_columns - 1, name, values)
