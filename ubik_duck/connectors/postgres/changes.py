"""The statements that make a PostgreSQL table mirror a result, at a cost that follows the changes and not the table.

Rows are found by an index on one hash of the columns that identify them. Unlike an index on those columns, that takes
NULLs, values of any length, any number of columns, and several rows for a key. Each row that goes is then paired with
its successor, if it has one, and is updated in place.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import pyarrow as pa

from ...duck.quoting import all_of, commas
from ...errors import UbikError
from ..mirror.commit import Commit
from ..mirror.sink import Edited
from ..sink import RESULTS_KEPT, Revision
from .columns import Column
from .loading import Loader, Refusals, among, index_on_number
from .session import Rejection, Session
from .table import Table

# A temporary table has no statistics, and the planner would scan the sink's table to join the two.
_SCANS = ("enable_seqscan", "enable_bitmapscan")
_JOINS = ("enable_hashjoin", "enable_mergejoin")
_CLASHES = ("23505", "23P01")  # SQLSTATEs: a unique or an exclusion constraint
_NOT_NULL = "23502"


class Gain(NamedTuple):
    rows: int
    key_sum: int = 0


class Changes:
    """The statements for one commit.

    In them c0, c1, ... are values as they were sent, and s0, s1, ... as they are stored.
    """

    def __init__(self, session: Session, table: Table, columns: Sequence[Column], commit: Commit) -> None:
        self._session, self._table, self._columns, self._commit = session, table, columns, commit
        self._revision, self._keys, self._all = commit.delivery.revision, commit.keys, range(len(columns))
        self._refusals = Refusals(session, f"The table {table.name}", commit.delivery)
        self._loader = Loader(session, table.name, columns, self._refusals)

    @property
    def key_sum(self) -> str:
        """SQL for a checksum of the table's keys, in any order."""
        return f"coalesce(sum({_hash(self._columns[i].exact(self._columns[i].name) for i in self._keys)}), 0)"

    def rehearse(self, pieces: Iterable[pa.Table]) -> None:
        """Raise `Refused` for rows that are about to be staged, which is the last chance to. Nothing is written."""
        with self._session.undone():
            loaded = self._loader.load(pieces)
            if self._table.can_rehearse:
                self._insert(f"(SELECT * FROM {loaded} WHERE NOT is_delete)", loaded, "ON CONFLICT DO NOTHING")

    def apply(self, pieces: Iterable[pa.Table]) -> Gain:
        """Apply the commit's numbered rows, staged ones first, and return what the table has gained."""
        table, commit = self._table, self._commit
        is_empty = commit.before.rows == commit.staged_rows
        if self._revision is Revision.NONE and (is_empty or not commit.replaces_all):
            if not table.has_hooks and not any(column.may_change_values for column in self._columns):
                return Gain(self._loader.append(pieces, self._is_row_at_fault))
            loaded = self._loader.load(pieces)
            return Gain(self._insert(loaded, loaded))
        loaded = self._loader.load(pieces)
        if not is_empty:
            table.ensure_replica_identity()
            self._ensure_index()
        pairs = self._pair(loaded, is_paired=not is_empty and table.updates_in_place)
        counts = f"""
            SELECT count(place) FILTER (WHERE number IS NULL), count(*) FILTER (WHERE is_changed),
                count(number) FILTER (WHERE place IS NULL), coalesce(sum(key_gain), 0), min(missing)
            FROM {pairs}"""
        ((deletes, updates, inserts, key_gain, missing),) = self._session.rows(counts)
        missing = missing or next((f"of which {cause}" for cause in self._refusals.deletes.values()), None)
        if missing and commit.must_find_rows:
            raise Edited.lacks(missing)
        with self._session.without(*_SCANS, *_JOINS):
            self._require("DELETE", deletes, deletes and self._delete(pairs))
            self._require("UPDATE", updates, updates and self._update(pairs))
        self._require(
            "INSERT", inserts, inserts and self._insert(f"(SELECT * FROM {pairs} WHERE place IS NULL)", pairs)
        )
        if is_empty:
            self._ensure_index()  # which is built faster than it is filled
        if table.has_hooks and self._keys:
            self._require_keys_as_written(pairs)
        return Gain(inserts - deletes, int(key_gain))

    def _ensure_index(self) -> None:
        if self._keys:
            self._table.ensure_index(_hash(self._columns[i].hashable(self._columns[i].name) for i in self._keys))

    def _given(self, rows: str) -> str:
        stored = (f"{column.collated(column.stored(f'c{i}'))} AS s{i}" for i, column in enumerate(self._columns))
        return f"(SELECT *, {commas(stored)} FROM {rows} r)"

    def _exact(self, places: Iterable[int], rows: str) -> list[str]:
        return [self._columns[i].exact(f"{rows}.s{i}") for i in places]

    def _window(self, places: Iterable[int], rows: str) -> str:
        return f"PARTITION BY {commas(self._exact(places, rows)) or 'NULL::integer'}"

    def _same(self, places: Sequence[int], left: str, right: str) -> str:
        pairs = zip(self._exact(places, left), self._exact(places, right), strict=True)
        return all_of(f"{one} IS NOT DISTINCT FROM {other}" for one, other in pairs)

    def _index_hash(self, rows: str) -> str:
        return _hash(self._columns[i].hashable(f"{rows}.s{i}") for i in self._keys)

    @property
    def _held(self) -> str:
        """A query of the table's rows, with their partition and ctid. Each partition has its own ctids."""
        stored = (f"t.{column.name} AS s{i}" for i, column in enumerate(self._columns))
        return f"SELECT t.tableoid AS part, t.ctid AS place, {commas(stored)} FROM {self._table.name} t"

    @property
    def _held_with_key(self) -> str:
        """A query of the table's rows that have the key of `n`.

        The index narrows them down, by the column's own equality.
        """
        is_near = f"{self._index_hash('h')} = {self._index_hash('n')}" if self._keys else "true"
        return f"SELECT * FROM ({self._held}) h WHERE {is_near} AND {self._same(self._keys, 'h', 'n')}"

    def _net(self, loaded: str) -> str:
        """Return a query of how many copies of each row the table gains or loses, as equal rows cannot be told apart."""
        equal = self._window(self._keys, "n")
        return f"""(
            SELECT *, sum(CASE WHEN is_delete THEN -1 ELSE 1 END) OVER ({equal}) AS gain,
                row_number() OVER ({equal} ORDER BY is_delete, number DESC) AS nth
            FROM {self._given(loaded)} n)"""

    def _new_rows(self, loaded: str) -> str:
        """Return a query of the rows that the table gains.

        A key is left with those that the last step to touch it inserted.
        """
        rows = self._given(loaded)
        if self._revision is Revision.BY_ROW:
            return f"(SELECT * FROM {self._net(loaded)} n WHERE nth <= gain)"
        if self._revision is Revision.NONE or self._commit.is_one_step:
            return f"(SELECT * FROM {rows} n WHERE NOT is_delete)"
        stepped = f"(SELECT *, max(step) OVER ({self._window(self._keys, 'n')}) AS last_step FROM {rows} n)"
        return f"(SELECT * FROM {stepped} n WHERE step = last_step AND NOT is_delete)"

    def _old_rows(self, loaded: str) -> str:
        """Return the table's rows that go, and as `missing` the key of each delete that finds too few.

        They are read in the order of the index, which is then read once, and not at random.
        """
        lock = "FOR NO KEY UPDATE" if self._table.locks_rows else ""
        if self._commit.replaces_all:
            return f"(SELECT *, NULL AS missing FROM ({self._held} {lock}) h)"
        order = self._index_hash("n")
        if self._revision is Revision.BY_ROW:
            sought = f"SELECT *, -gain AS needed FROM {self._net(loaded)} n WHERE nth = 1 AND gain < 0 ORDER BY {order}"
        else:
            key = commas([order], self._exact(self._keys, "n"))
            firsts = f"DISTINCT ON ({key}) *, is_delete::integer AS needed"
            sought = f"SELECT {firsts} FROM {self._given(loaded)} n ORDER BY {key}, number"
        limit = "LIMIT n.needed" if self._revision is Revision.BY_ROW else "OFFSET 0"
        row = f"ROW({commas(f'n.c{i}' for i in self._keys)})::text"
        return f"""(
            SELECT h.*, CASE WHEN coalesce(h.copies, 0) < n.needed THEN {row} END AS missing
            FROM ({sought}) n
            LEFT JOIN LATERAL (SELECT *, count(*) OVER () AS copies FROM ({self._held_with_key} {limit} {lock}) h) h ON true
            WHERE h.place IS NOT NULL OR n.needed > 0)"""

    def _pair(self, loaded: str, *, is_paired: bool) -> str:
        """Return a temporary table of the new rows with their `number`, and the `place` of the row that each updates.

        A row with no place is to be inserted, and a place with no number is to be deleted.
        """
        pairs = self._loader.temporary(
            "number bigint, part oid, place tid, is_changed boolean, key_gain numeric, missing text"
        )
        new, old, is_pair = self._new_rows(loaded), self._old_rows(loaded), "false"
        if is_paired:
            new, old = self._with_copy(new, "number"), self._with_copy(old, "place")
            is_same = self._same(self._identity, "n", "o")
            is_pair = f"n.identity = o.identity AND n.copy = o.copy AND o.place IS NOT NULL AND {is_same}"
        new_values, old_values = (commas(f"{rows}.s{i}" for i in self._updated) for rows in "no")
        new_key, old_key = (_hash(self._exact(self._keys, rows)) for rows in "no")
        key_gain = f"""CASE WHEN n.number IS NULL THEN 0 ELSE {new_key}::numeric END
            - CASE WHEN o.place IS NULL THEN 0 ELSE {old_key} END"""
        with self._session.without(*_SCANS):
            self._session.run(f"""
                INSERT INTO {pairs}
                SELECT {commas(f"n.c{i}" for i in self._all)}, n.number, o.part, o.place,
                    n.number IS NOT NULL AND o.place IS NOT NULL
                        AND NOT record_image_eq(ROW({new_values}), ROW({old_values})),
                    {key_gain if self._revision is Revision.BY_KEY else 0}, o.missing
                FROM {new} n FULL JOIN {old} o ON {is_pair}""")
        return pairs

    @property
    def _identity(self) -> Sequence[int]:
        return self._commit.row_identity(self._table.unique_keys(self._columns))

    @property
    def _updated(self) -> list[int]:
        identity = self._identity
        return [i for i in self._all if i not in identity]

    def _with_copy(self, rows: str, order: str) -> str:
        identity = _hash(self._exact(self._identity, "r"))
        copy = (
            f"row_number() OVER (PARTITION BY {commas([identity], self._exact(self._identity, 'r'))} ORDER BY {order})"
        )
        return f"(SELECT *, {identity} AS identity, {copy} AS copy FROM {rows} r)"

    def _delete(self, pairs: str) -> int:
        gone = f"(SELECT part, place FROM {pairs} WHERE number IS NULL) n"
        return self._session.run(
            f"DELETE FROM {self._table.name} t USING {gone} WHERE t.ctid = n.place AND t.tableoid = n.part"
        )

    def _update(self, pairs: str) -> int:
        """Update the changed rows, and return their count.

        A clash is no row's fault: two may clash only while they swap a rank.
        """
        values = commas(f"{self._columns[i].name} = {self._columns[i].stored(f'n.c{i}')}" for i in self._updated)
        return self._sifted(
            f"UPDATE {self._table.name} t SET {values} FROM (SELECT * FROM {pairs} WHERE is_changed AND",
            ") n WHERE t.ctid = n.place AND t.tableoid = n.part",
            pairs,
            excused=_CLASHES,
        )

    def _insert(self, rows: str, temporary: str, on_conflict: str = "") -> int:
        """Insert rows, and return their count.

        Deferred constraints are checked at once, while a row can still be blamed.
        """
        into = f"{self._table.name} ({commas(column.name for column in self._columns)})"
        values = commas(f"s{i}" for i in self._all)
        order = self._index_hash("n") if self._keys and not self._table.has_checks else "number"
        return self._sifted(
            f"INSERT INTO {into} OVERRIDING SYSTEM VALUE SELECT {values} FROM {self._given(rows)} n WHERE",
            f"ORDER BY {order} {on_conflict}; SET CONSTRAINTS ALL IMMEDIATE",
            temporary,
        )

    def _sifted(self, before: str, after: str, temporary: str, excused: Sequence[str] = ()) -> int:
        """Run a statement with a condition on `number` between its two parts, and return how many rows it wrote."""
        counts = []
        self._refusals.sift(
            lambda part: counts.append(self._session.run(f"{before} {among(part)} {after}")),
            self._refusals.expected,
            lambda rejection: rejection.state not in excused and self._is_row_at_fault(rejection),
            index_on_number(temporary),
        )
        self._refusals.raise_any()
        return sum(counts)

    def _is_row_at_fault(self, rejection: Rejection) -> bool:
        """Return whether a row caused an error.

        A column that the job does not write, with no default, refuses every row.
        """
        return rejection.state != _NOT_NULL or rejection.column in (None, *(column.name for column in self._columns))

    def _require(self, statement: str, expected: int, written: int) -> None:
        if written != expected:
            message = (
                f"The {statement} of {expected:,} row(s) in the table {self._table.name} took effect on {written:,}."
            )
            hint = (
                f"Give the role a row security policy for {statement}, or drop the trigger or rule that holds it back, "
                f"and run again. {RESULTS_KEPT}"
            )
            raise UbikError("SINK_ERROR", message, hint)

    def _require_keys_as_written(self, pairs: str) -> None:
        written = self._given(f"(SELECT * FROM {pairs} WHERE is_changed OR place IS NULL AND number IS NOT NULL)")
        row = f"ROW({commas(f'n.c{i}' for i in self._keys)})::text"
        with self._session.without(*_SCANS):
            lost = self._session.rows(
                f"SELECT {row} FROM {written} n WHERE NOT EXISTS ({self._held_with_key} OFFSET 0) LIMIT 1"
            )
        if lost:
            names = commas(self._columns[i].name for i in self._keys)
            message = (
                f"The table {self._table.name} was given the row {lost[0][0]:.200}, and does not show it. "
                "So a later change could not find it."
            )
            hint = (
                f"Let no trigger or rule change {names}, and no row security policy hide the row. "
                f"Then run again. {RESULTS_KEPT}"
            )
            raise UbikError("SINK_ERROR", message, hint)


def _hash(values: Iterable[str]) -> str:
    return f"hash_record_extended(ROW({commas(values)}), 0)"
