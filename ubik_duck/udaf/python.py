"""The adapter that lets DuckDB call an aggregate's Python functions over Arrow arrays."""

from __future__ import annotations

import functools
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import duckdb
import pyarrow as pa

from ..duck import datatypes
from ..duck.engine import Connection, fetch, integers, registered, scratch, strings
from ..errors import UbikError


@dataclass(frozen=True)
class Functions:
    """The Python side of an aggregate. Each operation runs once for a group, never for a row."""

    name: str
    update: Callable[..., Any]
    merge: Callable[[list[Any]], Any] | None
    finish: Callable[[Any], Any]
    state_type: str | None
    result_type: str
    empty: Any = None
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def sql_name(self, operation: str) -> str:
        return f"__ubik_{operation}_{self.token}"

    def _is_installed(self, con: Connection) -> bool:
        """Return whether any connection to the database has created the functions.

        Failing to create a function again would abort a transaction.
        """
        try:
            con.sql(f"SELECT {self.sql_name('apply')}(NULL)")
        except duckdb.CatalogException:
            return False
        return True

    def install(self, con: Connection) -> None:
        if self._is_installed(con):
            return
        operations: dict[str, tuple[Callable[[Any], list[Any]], str]] = {"apply": (self._apply, self.result_type)}
        if self.state_type:
            operations["update"] = (self._update, self.state_type)
            operations["merge"] = (self._merge, self.state_type)
            operations["finish"] = (self._finish, self.result_type)
        for name, (operation, returns) in operations.items():
            function = self._guarded(operation, returns)
            settings: Any = {"type": "arrow", "null_handling": "special"}
            con.create_function(self.sql_name(name), function, None, datatypes.parse(returns), **settings)

    def _guarded(self, operation: Callable[[pa.Array], list[Any]], returns: str) -> Callable[[Any], pa.Array]:
        arrow_type = _arrow_type(returns)

        def function(column):  # type: ignore[no-untyped-def]  # DuckDB would read an annotation as a SQL type
            try:
                return _array(operation(_plain(column)), arrow_type)
            except Exception as error:
                message = f"The aggregate {self.name} failed: {type(error).__name__}: {error}"
                hint = "Fix its Python code, or its declared types, and run again."
                raise UbikError("RUNTIME_ERROR", message, hint) from error

        return function

    def _update(self, groups: pa.Array) -> list[Any]:
        return [self.update(*rows.values.flatten()) if rows.is_valid else None for rows in groups]

    def _merge(self, groups: pa.Array) -> list[Any]:
        assert self.merge
        return [self.merge(states) if states else None for states in groups.to_pylist()]

    def _finish(self, states: pa.Array) -> list[Any]:
        return [None if state is None else self.finish(state) for state in states.to_pylist()]

    def _apply(self, groups: pa.Array) -> list[Any]:
        return [None if state is None else self.finish(state) for state in self._update(groups)]


@functools.cache
def _arrow_type(kind: str) -> pa.DataType:
    return fetch(scratch(lossless=False), f"SELECT {datatypes.null(kind)}").schema.types[0]


def _array(values: list[Any], kind: pa.DataType) -> pa.Array:
    """Return Python values as an Arrow array.

    Sketches and their estimates do without `pa.array`, which imports pandas where that is installed.
    """
    classes = set(map(type, values))
    if kind == pa.binary() and classes == {bytes}:
        return strings(values).view(pa.large_binary()).cast(kind)
    return integers(values) if kind == pa.int64() and classes == {int} else pa.array(values, kind)


def _plain(column: pa.ChunkedArray) -> pa.Array:
    """Return a column without the extension types, such as bool8, that our connections use to lose nothing."""
    if "extension<" in str(column.type):
        with registered(scratch(lossless=False), "__ubik_values", pa.Table.from_arrays([column], ["v"])) as con:
            column = fetch(con, "FROM __ubik_values").column(0)
    return column.combine_chunks()
