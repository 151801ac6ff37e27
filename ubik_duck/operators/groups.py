"""The state of a GROUP BY as tables, and the SQL that fills, merges and finishes them.

The first table has a row for every group, with the columns of all flat parts. Each other part has a table of its own.
A row belongs to windows __w0 to __w1, so a pane that HOP windows share is aggregated once.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from ..duck.quoting import commas, same_keys
from ..udaf.interface import Aggregate, Column, Feed, Part, Scope, Steps
from .columns import ORDER, POSITION, TIME


@dataclass(frozen=True)
class Measure:
    """An aggregate call. Its result is the finished groups' column __vN."""

    id: str  # the digest of its lineage
    name: str
    text: str
    aggregate: Aggregate
    feed: Feed


class Groups:
    """The keys, grouping sets and calls of one GROUP BY, laid out as tables."""

    def __init__(
        self,
        keys: Sequence[tuple[str, str]],
        sets: Sequence[Sequence[int]],
        measures: Sequence[Measure],
        *,
        keeps_rows: bool = False,
        tracks_time: bool = False,
        is_windowed: bool = True,
        incomplete: Collection[str] = (),
        arguments: Sequence[str] = (),
    ) -> None:
        """`keys` have the id and the text of the input's columns __kN, and `arguments` the ids of its __aN.

        If it `keeps_rows`, each row is a group of its own.
        If it `tracks_time`, __c0 and __c1 of the first table are a group's least and greatest time.
        Unless it `is_windowed`, all rows are in window 0, which is stored but slows no hashing or sorting.
        The `incomplete` calls were added to a job that had groups. A flag for each is false in those, which give NULL.
        """
        self._keys, self.sets, self.measures, self.keeps_rows = keys, sets, measures, keeps_rows
        self.key_texts, self.arguments = [text for _, text in keys], arguments
        self.user_keys = [f"__k{i}" for i in range(len(keys))]
        windows = ["__w0", "__w1"] if is_windowed or not keys else []  # an empty GROUP BY would make a row of none
        self._is_one_group = not (is_windowed or keys or keeps_rows)
        self.keys = [*windows, *self.user_keys, *(["__p"] if keeps_rows else [])]
        shared = [Column(f"min({TIME})", "min({0})"), Column(f"max({TIME})", "max({1})")] if tracks_time else []
        self.own_columns = ["__w0", "__w1", *self.keys, "__batch", *(f"__c{i}" for i in range(len(shared)))]
        own: list[Part] = []
        self._places: list[list[tuple[int, list[str]]]] = []  # for each measure's parts, a table and its columns
        for measure in measures:
            self._places.append([])
            for part in measure.aggregate.parts(measure.feed):
                if part.is_flat:
                    slots = range(len(shared), len(shared) + len(part.columns))
                    moved = [f"{{{slot}}}" for slot in slots]
                    shared += [replace(column, merge=column.merge.format(*moved)) for column in part.columns]
                    self._places[-1].append((0, [f"__c{slot}" for slot in slots]))
                else:
                    if part not in own:
                        own.append(part)
                    self._places[-1].append((own.index(part) + 1, part.names))
        self.flags: dict[str, str] = {}  # columns of the first table, by the call's id
        for call in dict.fromkeys(measure.id for measure in measures):
            if call in incomplete:
                self.flags[call] = f"__c{len(shared)}"
                shared.append(Column("bool_and(true)", f"bool_and({{{len(shared)}}})"))
        self.parts = [Part(Feed((), POSITION), tuple(shared), merges=not keeps_rows), *own]

    def places(self, measure: Measure) -> list[tuple[int, list[str]]]:
        """Return for each of a call's parts the number of a table and the columns in that."""
        return self._places[self.measures.index(measure)]

    def identities(self) -> Iterator[tuple[tuple[str, ...], dict[str, tuple[str, str]]]]:
        """Yield what each table holds, and the id and the text of each of its columns that comes of the query."""
        keys = dict(zip(self.user_keys, self._keys, strict=True))
        parts = [
            (table, names, f"{measure.id}/{number}", measure.text)
            for measure, places in zip(self.measures, self._places, strict=True)
            for number, (table, names) in enumerate(places)
        ]
        flat = {
            name: (f"{part}/{i}", text)
            for table, names, part, text in parts
            if not table
            for i, name in enumerate(names)
        }
        yield ("groups",), keys | flat | {name: (f"{call}/is complete", "") for call, name in self.flags.items()}
        for number in range(1, len(self.parts)):
            yield tuple(part for table, _, part, _ in parts if table == number), keys

    def update_sql(self, rows: str, *, overlaps: bool) -> list[str]:
        """Return each table's partial state. Unless a window `overlaps` another, __w1 is __w0, and is not hashed as well."""
        keys = self.keys if overlaps else [key for key in self.keys if key != "__w1"]
        updates = [part.update_sql(rows, keys) for part in self.parts]
        if keys != self.keys:
            updates = [f"SELECT __w0, __w0 AS __w1, * EXCLUDE (__w0) FROM ({sql})" for sql in updates]
        updates = list(map(self._as_stored, updates))
        if self._is_one_group and self.parts[0].columns:  # hashing its constant key would cost the most
            total = self.parts[0].update_sql(rows, [])
            updates[0] = f"SELECT 0::BIGINT AS __w0, 0::BIGINT AS __w1, * FROM ({total} HAVING count(*) > 0)"
        return updates

    def ungrouped_sql(self, rows: str) -> list[str | None]:
        """Return the same without a GROUP BY, where a table allows that."""
        return [(sql := part.ungrouped_sql(rows, self.keys)) and self._as_stored(sql) for part in self.parts]

    def compact_sql(self, number: int, table: str) -> str:
        """Return a table with one row for each key. A group with no aggregate changes only when it first appears."""
        batch = f"{'max' if self.measures else 'min'}(__batch) AS __batch"
        return self._as_stored(self.parts[number].merge_sql(table, self.keys, [batch]))

    def _as_stored(self, groups: str) -> str:
        return groups if "__w0" in self.keys else f"SELECT 0::BIGINT AS __w0, 0::BIGINT AS __w1, * FROM ({groups})"

    def finish_sql(
        self,
        tables: Sequence[str],
        bounds: Sequence[str],
        order: Sequence[str],
        *,
        changed_after: int | None = None,
        with_total: bool = False,
    ) -> str:
        """Return the groups' keys, `bounds` and results, with ORDER by `order` and then by key. Both are SQL over `g`.

        The tables have one window to a row. `changed_after` is a batch's number. With `with_total`, a grouping
        set with no keys has its row even if the tables have none.
        """
        sets = ["__set"] if len(self.sets) > 1 else []
        steps, keys = Steps(), (*self.keys, *sets)
        rows = [self._in_sets(table) for table in tables]
        if changed_after is not None:
            changed = f"SELECT DISTINCT {commas(keys)} FROM {rows[0]} WHERE __batch > {changed_after}"
            if not self.measures:
                changed += f" EXCEPT SELECT {commas(keys)} FROM {rows[0]} WHERE __batch <= {changed_after}"
            changed = steps.add(changed)
            rows = [f"(FROM {each} t SEMI JOIN {changed} c ON {same_keys('t', 'c', keys)})" for each in rows]
        if with_total and (totals := [number for number, members in enumerate(self.sets) if not members]):
            rows[0] = f"(FROM {rows[0]} UNION ALL BY NAME SELECT 0 AS __w0, 0 AS __w1, unnest({totals}) AS __set)"
        merged = [
            each if part.finishes_unmerged else steps.add(part.merge_sql(each, keys))
            for part, each in zip(self.parts, rows, strict=True)
        ]
        values, joins = self._values(Scope(steps, f"(SELECT {commas(keys)} FROM {merged[0]})", keys), merged)
        within = ["__p"] if self.keeps_rows else [*self.user_keys, *sets]
        in_order = f"{sort_key([*order, *(f'g.{key}' for key in within)])} AS {ORDER}"
        in_set = "g.__set" if sets else "0 AS __set"
        selected = commas((f"g.{key}" for key in self.user_keys), [in_set], bounds, [in_order], values)
        return steps.query(f"SELECT {selected} FROM {merged[0]} g{joins}")

    def _in_sets(self, rows: str) -> str:
        """Return state rows once for each grouping set, without the keys that the set leaves out."""
        if len(self.sets) < 2:
            return rows
        kept = []
        for number, key in enumerate(self.user_keys):
            having_it = [each for each, members in enumerate(self.sets) if number in members]
            kept.append(f"CASE WHEN list_contains({having_it}, __set) THEN {key} END AS {key}")
        selected = f"* REPLACE ({commas(kept)})" if kept else "*"
        return f"(SELECT {selected} FROM {rows}, range({len(self.sets)}) s(__set))"

    def _values(self, scope: Scope, merged: list[str]) -> tuple[list[str], str]:
        """Return each measure's result, and the joins that bring in those that are no expression over the first table."""
        values, joins = [], ""
        for number, (measure, places) in enumerate(zip(self.measures, self._places, strict=True)):
            is_flat = not any(table for table, _ in places)
            value = (
                measure.aggregate.value([[f"g.{name}" for name in names] for _, names in places]) if is_flat else None
            )
            if value is None:
                states = [merged[table] if table else _flat_part(merged[0], scope, names) for table, names in places]
                result = measure.aggregate.finish(scope, states)
                joins += f" LEFT JOIN {result} r{number} ON {same_keys('g', f'r{number}', scope.keys)}"
                value = f"r{number}.__v"
            if flag := self.flags.get(measure.id):
                value = f"CASE WHEN g.{flag} IS NOT false THEN {value} END"
            values.append(f"{value} AS __v{number}")
        return values, joins


def sort_key(terms: Sequence[str]) -> str:
    """Return one value that sorts as the terms do. DuckDB sorts a plain one three times as fast as a struct."""
    return terms[0] if len(terms) == 1 else f"row({commas(terms) or 0})"


def _flat_part(table: str, scope: Scope, names: list[str]) -> str:
    return f"(SELECT {commas(scope.keys, (f'{name} AS __c{i}' for i, name in enumerate(names)))} FROM {table})"
