"""The results that wait to be delivered."""

from __future__ import annotations

import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ..duck.engine import carry, integers, numbers, registered, run, value
from ..duck.quoting import commas, same_keys
from ..duck.results import Results
from .manifest import Manifest, StateColumn, StateTable, result_columns
from .progress import RESULT, OutputProgress, Span
from .store import Store

# Part of the checkpoint's format: a delivery that is made again must have the same rows.
DELIVERY_ROWS = 100_000
_NUMBER = StateColumn("seq", "BIGINT")
_STEP = StateColumn("step", "BIGINT")  # the number of the first result of its step
_IS_DELETE = StateColumn("is_delete", "BOOLEAN")
_OWN = (_NUMBER, _STEP, _IS_DELETE)


def table_name(output: str) -> str:
    return "outbox" if output == RESULT else f"outbox_{output}"


def table(output: str, types: Iterable[str]) -> StateTable:
    holds = "results" if output == RESULT else f"results of {output}"
    return StateTable(table_name(output), "outbox", (holds,), (*_OWN, *result_columns(types)))


def stored_types(manifest: Manifest, output: str) -> list[str]:
    """Return the types in which an output's columns are stored."""
    (stored,) = (each for each in manifest if each.name == table_name(output))
    return [column.type for column in stored.columns[len(_OWN) :]]


def delivery_end(progress: OutputProgress, first: int) -> int:
    """Return where the next delivery ends, if that many results have been produced."""
    end: int = progress.receipt.get("put_off_end", first + (progress.delivery_rows or DELIVERY_ROWS))
    return min([end, *(number for span in progress.provisional for number in span if number > first)])


def writer_id(job: str, output: str) -> str:
    """Return the id by which an output's sink knows its writer. Two outputs may share a file or a broker."""
    return job if output == RESULT else uuid.uuid5(uuid.NAMESPACE_OID, f"{job} {output}").hex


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


@dataclass(frozen=True)
class Outbox:
    """One output's results. They were appended in the order of their numbers, which a scan keeps."""

    store: Store
    output: str = RESULT

    @property
    def progress(self) -> OutputProgress:
        return self.store.progress.outputs[self.output]

    @property
    def table(self) -> str:
        return self.store.table(table_name(self.output))

    def append(self, inserts: str | None, deletes: str | None, *, replaces: bool = False) -> None:
        """Add the rows of two queries as one step, deletes first."""
        progress, step = self.progress, self.progress.produced
        if replaces:
            progress.replaces_from = step
        for is_delete, query in ((True, deletes), (False, inserts)):
            if query:
                numbered = (
                    f"SELECT {progress.produced - 1} + row_number() OVER (), {step}, {is_delete}, * FROM ({query})"
                )
                progress.produced += value(self.store.con, f"INSERT INTO {self.table} {numbered}")

    def withdraw(self, withdrawn: Sequence[int]) -> None:
        """Take out results that have not been delivered, and number the later ones as if those had never been produced."""
        progress, table = self.progress, self.table
        with registered(
            self.store.con, "__ubik_withdrawn", pa.Table.from_arrays([integers(withdrawn)], ["seq"])
        ) as con:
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

    def truncate(self, first: int) -> None:
        """Take out the results from number `first` on, which this commit has produced."""
        run(self.store.con, f"DELETE FROM {self.table} WHERE seq >= {first}")
        self.progress.produced = first

    def clear(self) -> None:
        run(self.store.con, f"DELETE FROM {self.table}")

    def has_deletes(self) -> bool:
        with self.store.writing():
            return bool(value(self.store.con, f"SELECT EXISTS (FROM {self.table} WHERE is_delete)"))

    def takes_several_deliveries(self) -> bool:
        """Return whether the commits whose results wait take more than one delivery."""
        progress, first = self.progress, value(self.store.con, f"SELECT min(seq) FROM {self.table}")
        return bool(first < progress.delivered or delivery_end(progress, progress.delivered) < progress.produced)

    def read(self, start: int, end: int, names: Sequence[str], types: Sequence[str]) -> Page:
        if start >= end:
            rows = Results.none(["step", "is_delete", *names], ["BIGINT", "BIGINT", *types]).table
        else:
            selected = "* EXCLUDE (seq) REPLACE (is_delete::BIGINT AS is_delete)"
            with self.store.writing():
                rows = carry(
                    self.store.con, f"SELECT {selected} FROM {self.table} WHERE seq >= {start} AND seq < {end}"
                )
        return Page(Results(rows.remove_column(0).remove_column(0), names, types), rows.column(0), rows.column(1))

    def superseded(self, start: int, end: int, keys: Iterable[int]) -> frozenset[int]:
        """Return the numbers of the deletes in a range whose key has an insert in the same step, be that beyond the range."""
        inserts = f"seq >= {start} AND step < {end} AND NOT is_delete"
        with self.store.writing():
            return frozenset(self._deletes_beside(inserts, keys, f"seq >= {start} AND seq < {end}"))

    def paired_deletes(self, inserts: Sequence[int], keys: Iterable[int]) -> list[int]:
        """Return the numbers of the undelivered deletes that make an update of one of these inserts."""
        return self._deletes_beside(f"seq IN ({commas(map(str, inserts))})", keys, f"seq >= {self.progress.delivered}")

    def _deletes_beside(self, inserts: str, keys: Iterable[int], among: str) -> list[int]:
        query = f"""SELECT seq FROM {self.table} d
            SEMI JOIN (FROM {self.table} WHERE {inserts}) i
                ON d.step = i.step AND {same_keys("d", "i", (f"c{number}" for number in keys))}
            WHERE is_delete AND {among}"""
        return [number for (number,) in run(self.store.con, query)]

    def overtaken(self, inserts: Sequence[int], keys: Sequence[int] | None) -> list[int]:
        """Return the numbers of those inserts that a later result makes void, with the deletes of those that have no key."""
        if void := [number for number in inserts if number < (self.progress.replaces_from or 0)]:
            return void
        width = len(stored_types(self.store.manifest, self.output))
        columns = [f"c{number}" for number in (range(width) if keys is None else keys)]
        query = f"""SELECT min(i.seq), min(later.seq)
            FROM {self.table} i JOIN {self.table} later ON later.step > i.step AND {same_keys("i", "later", columns)}
            WHERE i.seq IN ({commas(map(str, inserts))}) AND {"later.is_delete" if keys is None else "true"}
            GROUP BY {commas(f"i.{column}" for column in columns) or "NULL"}"""
        pairs = run(self.store.con, query)
        return [number for pair in pairs if pair[0] is not None for number in pair[: 1 + (keys is None)]]
