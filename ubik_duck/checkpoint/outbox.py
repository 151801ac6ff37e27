"""Results and rejects that wait to be delivered. Each kind is numbered from 0 over the life of the job."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ..duck.engine import carry, fetch, integers, numbers, registered, run, value
from ..duck.quoting import commas, literal, same_keys
from ..duck.results import Results
from ..duck.spool import Rows
from ..options import Options
from .manifest import Manifest, StateColumn, StateTable, result_columns
from .progress import Progress, Span
from .store import Store

# Part of the checkpoint's format: a delivery that is made again must have the same rows.
DELIVERY_ROWS = 100_000
_REJECT_COLUMNS = ("reason", "position", "raw", "stream")
_NUMBER = StateColumn("seq", "BIGINT")
_STEP = StateColumn("step", "BIGINT")  # the number of the first result of its step
_IS_DELETE = StateColumn("is_delete", "BOOLEAN")
_OWN = (_NUMBER, _STEP, _IS_DELETE)


def tables(types: Iterable[str]) -> Manifest:
    rejects = (StateColumn(name, "VARCHAR") for name in _REJECT_COLUMNS)
    return (
        StateTable("outbox", "outbox", ("results",), (*_OWN, *result_columns(types))),
        StateTable("rejects", "outbox", ("rejects",), (_NUMBER, *rejects)),
    )


def stored_types(manifest: Manifest) -> list[str]:
    """Return the types in which the result's columns are stored."""
    (table,) = (table for table in manifest if table.name == "outbox")
    return [column.type for column in table.columns[len(_OWN) :]]


def append(store: Store, inserts: str | None, deletes: str | None, *, replaces: bool = False) -> None:
    """Add the rows of two queries as one step, deletes first."""
    progress, step = store.progress, store.progress.produced
    if replaces:
        progress.replaces_from = step
    for is_delete, query in ((True, deletes), (False, inserts)):
        if query:
            numbered = f"SELECT {progress.produced - 1} + row_number() OVER (), {step}, {is_delete}, * FROM ({query})"
            progress.produced += value(store.con, f"INSERT INTO {store.table('outbox')} {numbered}")


def append_rejects(store: Store, stream: str, rejects: Rows) -> None:
    with registered(store.con, "__ubik_rejects", rejects):
        _append_rejects(store, stream, "FROM __ubik_rejects")


def reject_results(store: Store, count: str, position: str, texts: pa.ChunkedArray, *, again: bool = False) -> None:
    """List and count rows that are no source's own. If they may have come before, those that are listed are left."""
    stream, rows = next(iter(store.progress.streams.values())), "FROM __ubik_rejects"
    if again:
        rows += f" EXCEPT ALL SELECT raw FROM {store.table('rejects')} WHERE position = {literal(position)} ORDER BY 1"
    with registered(store.con, "__ubik_rejects", pa.Table.from_arrays([texts], ["raw"])):
        stream.count(
            count, _append_rejects(store, stream.name, f"SELECT 'bad_row', {literal(position)}, raw FROM ({rows})")
        )


def _append_rejects(store: Store, stream: str, rows: str) -> int:
    numbered = f"SELECT {store.progress.rejects - 1} + row_number() OVER (), *, {literal(stream)} FROM ({rows})"
    added: int = value(store.con, f"INSERT INTO {store.table('rejects')} {numbered}")
    store.progress.rejects += added
    return added


def withdraw(store: Store, withdrawn: Sequence[int]) -> None:
    """Take out results that have not been delivered, and number the later ones as if those had never been produced."""
    progress, table = store.progress, store.table("outbox")
    with registered(store.con, "__ubik_withdrawn", pa.Table.from_arrays([integers(withdrawn)], ["seq"])) as con:
        gaps = "(SELECT seq AS gap, row_number() OVER (ORDER BY seq) AS lost FROM __ubik_withdrawn)"
        run(con, f"DELETE FROM {table} WHERE seq IN (FROM __ubik_withdrawn)")
        for column in ("step", "seq"):
            shifts = f"SELECT o.rowid AS id, lost FROM {table} o ASOF JOIN {gaps} ON {column} > gap"
            run(con, f"UPDATE {table} t SET {column} = {column} - lost FROM ({shifts}) WHERE t.rowid = id")
    progress.produced -= len(withdrawn)

    def moved(place: int) -> int:
        return place - sum(number < place for number in withdrawn)

    progress.replaces_from = progress.replaces_from and moved(progress.replaces_from)
    progress.provisional_from = progress.provisional_from and moved(progress.provisional_from)
    progress.cuts = [Span(moved(start), moved(end)) for start, end in progress.cuts if moved(start) < moved(end)]


def truncate(store: Store, first: int) -> None:
    """Take out the results from number `first` on, which this commit has produced."""
    run(store.con, f"DELETE FROM {store.table('outbox')} WHERE seq >= {first}")
    store.progress.produced = first


def has_deletes(store: Store) -> bool:
    with store.writing():
        return bool(value(store.con, f"SELECT EXISTS (FROM {store.table('outbox')} WHERE is_delete)"))


def rejects_sink(file: str | None) -> str:
    """Return the name under which the progress has the receipt of a rejects file."""
    return f"rejects {file}"


def trim_rejects(store: Store, options: Options) -> None:
    """Within a commit, drop all but the newest `keep_rejects`. One that has yet to reach the rejects file stays."""
    if options.keep_rejects is None:
        return
    end = store.progress.rejects - options.keep_rejects
    if options.rejects:
        end = min(end, store.progress.sinks.get(rejects_sink(options.rejects), {}).get("rows", 0))
    if end > 0:
        run(store.con, f"DELETE FROM {store.table('rejects')} WHERE seq < {end}")


def first_kept_reject(store: Store, progress: Progress, start: int) -> int:
    """Return the number of the first reject from `start` on that is still kept, or else of the next to come."""
    if start >= progress.rejects:
        return start
    with store.writing():
        kept = run(store.con, f"SELECT seq FROM {store.table('rejects')} WHERE seq >= {start} LIMIT 1")
    return int(kept[0][0]) if kept else progress.rejects


def clear(store: Store) -> None:
    run(store.con, f"DELETE FROM {store.table('outbox')}")


def delivery_end(progress: Progress, first: int) -> int:
    """Return where the next delivery ends, if that many results have been produced."""
    end: int = progress.sinks.get("to", {}).get("put_off_end", first + (progress.delivery_rows or DELIVERY_ROWS))
    return min([end, *(number for span in progress.provisional for number in span if number > first)])


def takes_several_deliveries(store: Store) -> bool:
    """Return whether the commits whose results wait take more than one delivery."""
    progress = store.progress
    first = value(store.con, f"SELECT min(seq) FROM {store.table('outbox')}")
    return bool(first < progress.delivered or delivery_end(progress, progress.delivered) < progress.produced)


class Page(NamedTuple):
    results: Results
    steps: pa.ChunkedArray  # for each, the step that gave it
    deletes: pa.ChunkedArray  # for each, 1 if it is a delete and else 0

    def with_bare_deletes(self, keys: Sequence[int]) -> Results:
        """Return the results with NULL outside a delete's key, where a sink may have refused a value."""
        table, is_delete = self.results.table, numbers(self.deletes) == 1
        inserts = pa.array(np.arange(len(table)), mask=is_delete)
        columns = [column if i in keys else column.take(inserts) for i, column in enumerate(table.columns)]
        return replace(self.results, table=pa.Table.from_arrays(columns, schema=table.schema))


def read(store: Store, start: int, end: int, names: Sequence[str], types: Sequence[str]) -> Page:
    if start >= end:
        rows = Results.none(["step", "is_delete", *names], ["BIGINT", "BIGINT", *types]).table
    else:
        with store.writing():
            query = f"SELECT * REPLACE (is_delete::BIGINT AS is_delete) FROM ({_between(store, 'outbox', start, end)})"
            rows = carry(store.con, query)
    return Page(Results(rows.remove_column(0).remove_column(0), names, types), rows.column(0), rows.column(1))


def superseded(store: Store, start: int, end: int, keys: Iterable[int]) -> frozenset[int]:
    """Return the numbers of the deletes in a range whose key has an insert in the same step, be that beyond the range."""
    table = store.table("outbox")
    query = f"""SELECT seq FROM {table} d
        SEMI JOIN (FROM {table} WHERE seq >= {start} AND step < {end} AND NOT is_delete) i
            ON d.step = i.step AND {same_keys("d", "i", (f"c{number}" for number in keys))}
        WHERE seq >= {start} AND seq < {end} AND is_delete"""
    with store.writing():
        return frozenset(number for (number,) in run(store.con, query))


def paired_deletes(store: Store, inserts: Sequence[int], keys: Iterable[int]) -> list[int]:
    """Return the numbers of the undelivered deletes that make an update of one of these inserts."""
    table = store.table("outbox")
    query = f"""SELECT seq FROM {table} d
        SEMI JOIN (FROM {table} WHERE seq IN ({commas(map(str, inserts))})) i
            ON d.step = i.step AND {same_keys("d", "i", (f"c{number}" for number in keys))}
        WHERE is_delete AND seq >= {store.progress.delivered}"""
    return [number for (number,) in run(store.con, query)]


def overtaken(store: Store, inserts: Sequence[int], keys: Sequence[int] | None) -> list[int]:
    """Return the numbers of those inserts that a later result makes void, with the deletes of those that have no key."""
    table, replaced = store.table("outbox"), store.progress.replaces_from or 0
    if void := [number for number in inserts if number < replaced]:
        return void
    columns = [f"c{number}" for number in (range(len(stored_types(store.manifest))) if keys is None else keys)]
    query = f"""SELECT min(i.seq), min(later.seq)
        FROM {table} i JOIN {table} later ON later.step > i.step AND {same_keys("i", "later", columns)}
        WHERE i.seq IN ({commas(map(str, inserts))}) AND {"later.is_delete" if keys is None else "true"}
        GROUP BY {commas(f"i.{column}" for column in columns) or "NULL"}"""
    return [number for pair in run(store.con, query) if pair[0] is not None for number in pair[: 1 + (keys is None)]]


def read_rejects(store: Store, progress: Progress, start: int, end: int) -> Results:
    """Return a range of the rejects, with their stream if the job's streams have names."""
    names = _REJECT_COLUMNS if progress.has_named_streams else _REJECT_COLUMNS[:-1]
    types = ["VARCHAR"] * len(names)
    if start >= end:
        return Results.none(names, types)
    with store.writing():
        query = f"SELECT {commas(names)} FROM ({_between(store, 'rejects', start, end)})"
        return Results(fetch(store.con, query), names, types)


def late_rows(store: Store, stream: str) -> dict[str, list[int]]:
    """Return the numbers of a stream's late rows that are still listed, by the text that comes before them in a place."""
    query = f"""SELECT rtrim(position, '0123456789'), list(regexp_extract(position, '[0-9]+$')::BIGINT)
        FROM {store.table("rejects")}
        WHERE reason = 'late' AND coalesce(stream = {literal(stream)}, true) GROUP BY 1"""
    return dict(run(store.con, query))


def _between(store: Store, table: str, start: int, end: int) -> str:
    """Return a query for a range of rows. They were appended in the order of their numbers, which a scan keeps."""
    return f"SELECT * EXCLUDE (seq) FROM {store.table(table)} WHERE seq >= {start} AND seq < {end}"
