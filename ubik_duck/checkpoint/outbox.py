"""Results and rejects that wait to be delivered. Each kind is numbered from 0 over the life of the job."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import pyarrow as pa

from ..duck.engine import carry, fetch, registered, run, value
from ..duck.results import Results
from .manifest import Manifest, StateColumn, StateTable, result_columns
from .store import Store

_REJECT_COLUMNS = ("reason", "position", "raw")
_NUMBER = StateColumn("seq", "BIGINT", "the number")
_STEP = StateColumn("step", "BIGINT", "the number of the first result of its step")


def tables(types: Iterable[str]) -> Manifest:
    rejects = (StateColumn(name, "VARCHAR", f"the {name}") for name in _REJECT_COLUMNS)
    return (
        StateTable("outbox", "outbox", "", ("results",), (_NUMBER, _STEP, *result_columns(types))),
        StateTable("rejects", "outbox", "", ("rejects",), (_NUMBER, *rejects)),
    )


def append(store: Store, query: str, *, replaces: bool) -> None:
    progress = store.progress
    if replaces:
        progress.replaces_from = progress.produced
    numbered = f"SELECT {progress.produced - 1} + row_number() OVER (), {progress.produced}, * FROM ({query})"
    progress.produced += value(store.con, f"INSERT INTO {store.table('outbox')} {numbered}")


def append_rejects(store: Store, rejects: pa.Table) -> None:
    with registered(store.con, "__ubik_rejects", rejects) as con:
        numbered = f"SELECT {store.progress.rejects - 1} + row_number() OVER (), * FROM __ubik_rejects"
        store.progress.rejects += value(con, f"INSERT INTO {store.table('rejects')} {numbered}")


def clear(store: Store) -> None:
    run(store.con, f"DELETE FROM {store.table('outbox')}")


def read(
    store: Store, start: int, end: int, names: Sequence[str], types: Sequence[str]
) -> tuple[Results, pa.ChunkedArray]:
    """Some results, and the step that gave each."""
    if start >= end:
        nothing = Results.none(["step", *names], ["BIGINT", *types]).table
        return Results(nothing.remove_column(0), names, types), nothing.column(0)
    with store.writing():
        rows = carry(store.con, _between(store, "outbox", start, end))
    return Results(rows.remove_column(0), names, types), rows.column(0)


def read_rejects(store: Store, start: int, end: int) -> Results:
    types = ["VARCHAR"] * len(_REJECT_COLUMNS)
    if start >= end:
        return Results.none(_REJECT_COLUMNS, types)
    with store.writing():
        return Results(fetch(store.con, _between(store, "rejects", start, end)), _REJECT_COLUMNS, types)


def _between(store: Store, table: str, start: int, end: int) -> str:
    """Rows are appended in the order of their numbers, which a scan keeps."""
    return f"SELECT * EXCLUDE (seq) FROM {store.table(table)} WHERE seq >= {start} AND seq < {end}"
