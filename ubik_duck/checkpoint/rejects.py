"""The rows that a job has left out, numbered from 0 over its life."""

from __future__ import annotations

import pyarrow as pa

from ..duck.engine import fetch, registered, run, value
from ..duck.quoting import commas, literal
from ..duck.results import Results
from ..duck.spool import Rows
from ..options import Options
from .manifest import StateColumn, StateTable
from .progress import Progress
from .store import Store

_COLUMNS = ("reason", "position", "raw", "stream")
TABLE = StateTable(
    "rejects",
    "outbox",
    ("rejects",),
    (StateColumn("seq", "BIGINT"), *(StateColumn(name, "VARCHAR") for name in _COLUMNS)),
)


def append(store: Store, stream: str, rejects: Rows) -> None:
    with registered(store.con, "__ubik_rejects", rejects):
        _append(store, stream, "FROM __ubik_rejects")


def append_results(store: Store, count: str, position: str, texts: pa.ChunkedArray, *, again: bool = False) -> None:
    """List and count rows that are no source's own. If they may have come before, those that are listed are left."""
    stream, rows = next(iter(store.progress.streams.values())), "FROM __ubik_rejects"
    if again:
        rows += f" EXCEPT ALL SELECT raw FROM {store.table('rejects')} WHERE position = {literal(position)} ORDER BY 1"
    with registered(store.con, "__ubik_rejects", pa.Table.from_arrays([texts], ["raw"])):
        stream.count(count, _append(store, stream.name, f"SELECT 'bad_row', {literal(position)}, raw FROM ({rows})"))


def _append(store: Store, stream: str, rows: str) -> int:
    numbered = f"SELECT {store.progress.rejects - 1} + row_number() OVER (), *, {literal(stream)} FROM ({rows})"
    added: int = value(store.con, f"INSERT INTO {store.table('rejects')} {numbered}")
    store.progress.rejects += added
    return added


def sink_name(file: str | None) -> str:
    """Return the name under which the progress has the receipt of a rejects file."""
    return f"rejects {file}"


def trim(store: Store, options: Options) -> None:
    """Within a commit, drop all but the newest `keep_rejects`. One that has yet to reach the rejects file stays."""
    if options.keep_rejects is None:
        return
    end = store.progress.rejects - options.keep_rejects
    if options.rejects:
        end = min(end, store.progress.sinks.get(sink_name(options.rejects), {}).get("rows", 0))
    if end > 0:
        run(store.con, f"DELETE FROM {store.table('rejects')} WHERE seq < {end}")


def first_kept(store: Store, progress: Progress, start: int) -> int:
    """Return the number of the first reject from `start` on that is still kept, or else of the next to come."""
    if start >= progress.rejects:
        return start
    with store.writing():
        kept = run(store.con, f"SELECT seq FROM {store.table('rejects')} WHERE seq >= {start} LIMIT 1")
    return int(kept[0][0]) if kept else progress.rejects


def read(store: Store, progress: Progress, start: int, end: int) -> Results:
    """Return a range of the rejects, with their stream if the job's streams have names."""
    names = _COLUMNS if progress.has_named_streams else _COLUMNS[:-1]
    types = ["VARCHAR"] * len(names)
    if start >= end:
        return Results.none(names, types)
    with store.writing():
        query = f"SELECT {commas(names)} FROM {store.table('rejects')} WHERE seq >= {start} AND seq < {end}"
        return Results(fetch(store.con, query), names, types)


def late_rows(store: Store, stream: str) -> dict[str, list[int]]:
    """Return the numbers of a stream's late rows that are still listed, by the text that comes before them in a place."""
    query = f"""SELECT rtrim(position, '0123456789'), list(regexp_extract(position, '[0-9]+$')::BIGINT)
        FROM {store.table("rejects")}
        WHERE reason = 'late' AND coalesce(stream = {literal(stream)}, true) GROUP BY 1"""
    return dict(run(store.con, query))
