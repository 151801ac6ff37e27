"""`_file`, the path of the file that a row was read from."""

from __future__ import annotations

import functools
import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import pyarrow as pa

from ...duck.engine import fetch, integers, numbers, registered, scratch, strings
from ...formats.inference import Observer
from ...formats.payloads import LINE, TEXT, Payload, Records, readable
from ..source import Chunk, Source

FILE = "_file"


class NamedFiles(Source):
    """A source that gives the column if the query names it and the data lacks it."""

    def __init__(self, named: Collection[str]) -> None:
        self._names_path = FILE in named

    def _samples(self) -> Iterator[Payload]:
        """As the files have them."""
        raise NotImplementedError

    def sample(self) -> Iterator[Payload]:
        return (self._named(Chunk(payload), [""]).payload for payload in self._samples())

    @functools.cached_property
    def _gives_path(self) -> bool:
        """A job that resumes sets it from its position."""
        return self._names_path and not _is_in_data(self._samples())

    def _named(self, chunk: Chunk, paths: Iterable[str]) -> Chunk:
        """`paths` are those of its stretches."""
        if not self._gives_path:
            return chunk
        texts = [os.fsencode(path).decode(errors="backslashreplace").encode() for path in paths]
        starts = [stretch.start for stretch in chunk.stretches]
        return replace(chunk, payload=cast(Payload, _WithPath(chunk.payload, texts, starts)))


def _is_in_data(samples: Iterable[Payload]) -> bool:
    observer = Observer({FILE}, takes_all=False)
    for payload in samples:
        payload.show(observer)
    return FILE in observer.columns.members


@dataclass(frozen=True)
class _WithPath:
    """A record that has a `_file` of its own keeps it."""

    payload: Payload
    paths: list[bytes]
    starts: list[int]  # the first line of each

    @property
    def kind(self) -> str:
        return self.payload.kind

    def records(self, columns: Collection[str]) -> Records:
        records = self.payload.records(columns)
        own = records.dialect.places([FILE]) if records.dialect else records.table.column_names
        if FILE in columns and FILE not in own:
            files = np.searchsorted(self.starts[1:], numbers(records.table[LINE]), "right")
            records.table = records.table.append_column(FILE, strings(self.paths).take(integers(files)))
            if self.kind == "json":
                records = readable(records)
                records.table = _with_own_values(records.table)
            if records.types:
                records.types = records.types | {FILE: "VARCHAR"}
        return records

    def texts(self) -> pa.Table:
        return self.payload.texts()

    def show(self, observer: Observer, lines: Collection[int] | None = None) -> None:
        self.payload.show(observer, lines)
        if FILE not in observer.columns.members:
            observer.offer({FILE: "VARCHAR"})


def _with_own_values(table: pa.Table) -> pa.Table:
    own = f"""CASE WHEN contains({TEXT}, '"{FILE}"') THEN TRY({TEXT} ->> '{FILE}') END"""
    with registered(scratch(), "__ubik_paths", table) as con:
        values = fetch(con, f"SELECT coalesce({own}, {FILE}) FROM __ubik_paths").column(0)
    return table.set_column(table.num_columns - 1, FILE, values)
