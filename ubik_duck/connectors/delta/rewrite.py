"""One commit's results, applied in a DuckDB table to the rows of the files that they may touch."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
from pyarrow import compute

from ...duck import datatypes, nesting
from ...duck.datatypes import Type, widened
from ...duck.engine import Connection, integers, numbers, registered, run, value
from ...duck.quoting import commas
from ...errors import UbikError
from ..mirror.changes import TableChanges
from ..mirror.commit import Commit
from ..sink import Delivery, Revision
from .columns import ORDERED, TIMES, stored_type

_FILE_ROWS = 250_000  # a change to one row rewrites its whole file
_EXACT_NUMBERS = sorted(datatypes.INTEGERS | {"bignum", "decimal", "varchar"})  # the widest are stored as text


class Rewrite:
    """A copy in DuckDB of the rows that a commit may change, from which the new data files are made.

    Call `take` for each delivery, `load` for each of the `candidates`, `apply`, and then `new_files`. The columns are
    c0, c1, ...: the result's, and then those that only the table has.
    """

    def __init__(self, con: Connection, commit: Commit, columns: dict[str, Type], partitions: Sequence[int]) -> None:
        self._con, self._partitions, last = con, partitions, commit.delivery
        self._revision, nothing = last.revision, replace(last.results, table=last.results.table.slice(0, 0))
        # Every delivery is staged here as it is taken, and an empty one ends the commit.
        end = replace(last, first=last.end, results=nothing, steps=integers([]), deletes=integers([]))
        self._commit = Commit(end, 0, commit.before)
        self._keys = commit.keys if last.revision is Revision.BY_KEY else ()
        self._names, self._types = list(columns), list(columns.values())
        self._loaded: dict[int, int] = {}  # how many rows each file had
        definitions = (f"c{i} {kind}" for i, kind in enumerate(self._types))
        run(con, f"CREATE TABLE mirror ({commas(definitions)}, file BIGINT)")

    def _changes(self, commit: Commit) -> TableChanges:
        results = commit.delivery.results
        renamed = replace(commit.delivery, results=replace(results, names=[f"c{i}" for i in range(len(results.names))]))
        return TableChanges(replace(commit, delivery=renamed), "delivery", "mirror", "pending")

    def take(self, delivery: Delivery) -> None:
        part, taken = Commit(delivery), self._commit.staged_rows
        staged_types = list(map(str, self._con.sql("FROM pending").types)) if taken else []
        with registered(self._con, "delivery", part.numbered()) as con:
            self._refuse_rounding("delivery", delivery.results.columns())
            run(con, "; ".join(self._changes(part).stage(staged_types)))
        for i in self._partitions:  # to Delta an empty partition value is NULL
            if stored_type(self._types[i]).id == "varchar" and i not in self._keys:
                run(con, f"UPDATE pending SET c{i} = NULL WHERE c{i}::VARCHAR = ''")
        self._commit = replace(self._commit, staged_rows=taken + len(delivery.results.table))

    @property
    def replaces_all(self) -> bool:
        return self._commit.replaces_all

    def _refuse_rounding(self, table: str, columns: Sequence[tuple[str, Type]]) -> None:
        """Stop if a column's new type, which is a float, cannot hold a whole number that it has under its old."""
        for name, new, (sql, old) in zip(self._names, self._types, columns, strict=False):
            if old == new or not nesting.holds(new, datatypes.FLOATS):
                continue
            exact = 2**24 if nesting.holds(new, ["float"]) else 2**53
            is_great = f"abs(TRY_CAST({{}} AS DOUBLE)) >= {exact}"
            has_great = " OR ".join(nesting.any_leaf(sql, old, leaf, is_great.format) for leaf in _EXACT_NUMBERS)
            is_changed = f"TRY({widened(widened(sql, new), old)}) IS DISTINCT FROM {sql}"
            query = f"SELECT left({sql}::VARCHAR, 100) FROM {table} WHERE ({has_great}) AND {is_changed} LIMIT 1"
            if found := run(self._con, query):
                message = f"The column {name} has become {new}, which would round {found[0][0]} in the Delta table."
                hint = (
                    "The table is unchanged. Start a new job and table with an exact type there, such as DECIMAL(38,9)."
                )
                raise UbikError("SINK_ERROR", message, hint)

    def candidates(self, files: pa.Table) -> list[int]:
        """Return the files that may hold a row that is deleted or replaced, going by the log."""
        is_keyed = self._revision is Revision.BY_KEY
        sought = "(FROM pending)" if is_keyed else "(FROM pending WHERE is_delete)"
        if not len(files) or not run(self._con, f"FROM {sought} LIMIT 1"):
            return []
        found = set(range(len(files)))
        for i in self._commit.keys:
            if self._types[i].id in ORDERED and (bounds := self._bounds(files, i)):
                found -= self._ruled_out(bounds, sought, i)
        return sorted(found)

    def _bounds(self, files: pa.Table, i: int) -> pa.Table | None:
        def part(name: str) -> pa.ChunkedArray | None:
            index = files[name].type.get_field_index(self._names[i]) if name in files.column_names else -1
            return compute.struct_field(files[name], [index]) if index >= 0 else None

        if (partition := part("partition")) is not None:
            parts = [partition, partition, partition.is_null().cast(pa.int64())]
        else:
            parts = [part("min"), part("max"), part("null_count")]
        if any(each is None for each in parts):
            return None
        return pa.table([*parts, integers(np.arange(len(files)))], ["low", "high", "nulls", "file"])

    def _ruled_out(self, bounds: pa.Table, sought: str, i: int) -> set[int]:
        kind = self._types[i]
        is_beyond = "s.value > high"
        if kind.id in TIMES - {"date"}:  # other writers cut a bound to milliseconds, and text to a prefix
            is_beyond = "s.value > high + INTERVAL 1 MILLISECOND"
        elif kind.id == "varchar":
            is_beyond += " AND NOT starts_with(s.value, high)"
        query = f"""
            SELECT file FROM bounds
            ASOF LEFT JOIN (SELECT DISTINCT c{i}::{stored_type(kind)} AS value FROM {sought}) s ON low <= s.value
            WHERE low IS NOT NULL AND (s.value IS NULL OR {is_beyond})
                AND (nulls = 0 OR NOT EXISTS (FROM {sought} WHERE c{i} IS NULL))"""
        with registered(self._con, "bounds", bounds) as con:
            return {file for (file,) in run(con, query)}

    def load(self, file: int, rows: pa.Table) -> None:
        """Copy a file's rows, which come in the types that the table has for them."""
        values = (widened(f"c{i}", kind) for i, kind in enumerate(self._types))
        with registered(self._con, "held", rows.rename_columns([f"c{i}" for i in range(len(self._types))])) as con:
            self._refuse_rounding("held", [(f"c{i}", kind) for i, kind in enumerate(con.sql("FROM held").types)])
            self._loaded[file] = value(con, f"INSERT INTO mirror SELECT {commas(values)}, {file} FROM held")

    def apply(self, *, for_feed: bool) -> None:
        """Make the changes, or raise `Edited`. `for_feed` keeps the rows as they were, for `change_files`."""
        if for_feed:
            run(self._con, "CREATE TABLE before AS FROM mirror")
        changes = self._changes(self._commit)
        with registered(self._con, "delivery", self._commit.numbered()) as con:
            changes.require_rows_to_delete(con)
            run(con, "; ".join(changes.apply()))

    def spare_unchanged(self) -> list[int]:
        """Drop the rows of the files that have lost none, and return the other files, which must be rewritten."""
        left = dict(run(self._con, "SELECT file, count(*) FROM mirror GROUP BY file"))
        unchanged = {file for file, rows in self._loaded.items() if left.get(file) == rows}
        if unchanged:
            run(self._con, f"DELETE FROM mirror WHERE file IN ({commas(map(str, unchanged))})")
        return [file for file in self._loaded if file not in unchanged]

    def rows_of(self, files: Sequence[int]) -> int:
        return sum(self._loaded[file] for file in files)

    def count(self) -> int:
        """Return how many rows the new files have."""
        return int(value(self._con, "SELECT count(*) FROM mirror"))

    @property
    def _stored(self) -> str:
        """Return SQL for the columns in the types that the table has."""
        return commas(f"c{i}::{stored_type(kind)} AS c{i}" for i, kind in enumerate(self._types))

    def new_files(self) -> Iterator[pa.Table]:
        """Yield the rows of each new file, in the order of their keys, so that a later change finds few candidates."""
        order = [f"mirror.c{i}" for i in self._keys]
        return self._by_partition(
            self._stored, "mirror", [*order, "rowid"] if order or self._partitions else [], self._names
        )

    def change_files(self, outdated: Sequence[int]) -> Iterator[pa.Table]:
        """Yield the rows of each file of the change data feed, if the new files take the place of these."""
        old = f"SELECT {self._stored} FROM before WHERE file IN ({commas(map(str, outdated))})"
        new = f"SELECT {self._stored} FROM mirror"
        key = f"OVER (PARTITION BY {commas(f'c{i}' for i in self._keys) or 'NULL'})"
        is_update = f"{self._revision is Revision.BY_KEY} AND count(*) {key} = 2 AND sum(gain) {key} = 0"
        changes = f"""(
            SELECT * EXCLUDE (gain), CASE
                WHEN {is_update} THEN if(gain > 0, 'update_postimage', 'update_preimage')
                ELSE if(gain > 0, 'insert', 'delete') END AS change
            FROM (SELECT *, -1 AS gain FROM ({old} EXCEPT ALL {new}) UNION ALL SELECT *, 1 FROM ({new} EXCEPT ALL {old})))"""
        return self._by_partition("*", changes, [], [*self._names, "_change_type"])

    def _by_partition(self, values: str, table: str, order: list[str], names: list[str]) -> Iterator[pa.Table]:
        partitions = commas(f"c{i}::{stored_type(self._types[i])}" for i in self._partitions)
        group = f"dense_rank() OVER (ORDER BY {partitions})" if partitions else "1::BIGINT"
        order = ["part", *order] if partitions else order
        query = f"SELECT {values}, {group} AS part FROM {table}" + (f" ORDER BY {commas(order)}" if order else "")
        for batch in self._con.sql(query).to_arrow_reader(_FILE_ROWS):
            rows = pa.Table.from_batches([batch])
            starts = np.flatnonzero(np.diff(numbers(rows.columns[-1]), prepend=0))
            rows = rows.remove_column(len(names)).rename_columns(names)
            for start, end in itertools.pairwise([*starts, len(rows)]):
                yield rows.slice(start, end - start)
