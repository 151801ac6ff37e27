"""Reads a job's tables again while it runs, for `table_refresh`."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping
from typing import Any

from ..connectors.files.pattern import Pattern
from ..duck.typed_table import TypedTable
from ..errors import UbikError
from ..syntax.query import Query
from . import static_tables


class TableWatch:
    """Notices changes to tables' files. Make it before the tables are first read, so that none is missed."""

    def __init__(self, given: Mapping[str, Any], every: int, read: Callable[[str, Any], TypedTable]) -> None:
        self._paths = {name: os.fspath(data) for name, data in given.items() if isinstance(data, str | os.PathLike)}
        self._seconds, self._read = every / 1e6, read
        self._due = time.monotonic() + self._seconds
        self._seen = {name: self._files(name) for name in self._paths}

    def _files(self, name: str) -> object:
        return Pattern(self._paths[name].removeprefix("file://"), ()).files()

    def changed(self, query: Query, warn: Callable[[str], None]) -> dict[str, TypedTable]:
        """Return those of the query's tables that have other rows now, if it is time to look."""
        if time.monotonic() < self._due:
            return {}
        self._due, changed = time.monotonic() + self._seconds, {}
        for name in self._paths:
            if (files := self._files(name)) == self._seen[name]:
                continue
            try:
                table = self._as_before(name, query)
            except UbikError as error:
                self._seen[name] = files
                warn(f"The table {name} has changed, and the job keeps the rows that it had. {error.message}")
                continue
            if files == self._files(name):  # else it is still being written
                changed[name], self._seen[name] = table, files
        return changed

    def _as_before(self, name: str, query: Query) -> TypedTable:
        table = self._read(name, self._paths[name])
        return static_tables.conform(
            name, table, query.tables[name].types, query.tree, lambda *_: "a running job cannot change its type"
        )
