"""A stage's state as tables, and the SQL that fills, merges and finishes them.

Lane 0 has a row for every group, with the columns of all flat parts. Each other part is a lane of its own.
A state row belongs to windows __w0 to __w1, so a pane that HOP windows share is aggregated once.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..duck.quoting import commas, same_keys
from ..udaf.interface import Column, Feed, Part, Scope, Steps
from ..windows import Window
from .names import FUTURE, GROUPS, NUMBER, ORDER, POSITION, ROWS, TIME, WATERMARK
from .stage import Stage


@dataclass(frozen=True)
class Selection:
    """Which groups to finish. For SESSION, `since` and `until` are times at which sessions end."""

    since: int | None = None
    until: int | None = None
    changed_after: int | None = None  # a batch's number
    even_if_empty: bool = True  # whether an aggregate with no GROUP BY gives a row for no input


class Lanes:
    def __init__(self, stage: Stage) -> None:
        self.window: Window | None = stage.timing.window if stage.timing else None
        self.numbered = bool(stage.timing and stage.timing.numbered)
        self.calls = stage.calls
        self.sets = stage.sets if len(stage.sets) > 1 else []
        self.keeps_rows = stage.keeps_rows
        self.user_keys = [f"__k{i}" for i in range(len(stage.keys))]
        self.keys = ["__w0", "__w1", *self.user_keys, *["__p"] * stage.keeps_rows]
        self._has_total = not self.window and not stage.keeps_rows and [] in stage.sets
        shared = [Column(f"min({TIME})", "min({0})"), Column(f"max({TIME})", "max({1})")] * self._is_session
        own: list[Part] = []
        self._places: list[list[tuple[int, list[str]]]] = []  # for each call's parts, a lane and its columns
        for call in stage.calls:
            self._places.append([])
            for part in call.aggregate.parts(call.feed):
                if part.is_flat:
                    slots = range(len(shared), len(shared) + len(part.columns))
                    moved = [f"{{{slot}}}" for slot in slots]
                    shared += [replace(column, merge=column.merge.format(*moved)) for column in part.columns]
                    self._places[-1].append((0, [f"__c{slot}" for slot in slots]))
                else:
                    own += [part] * (part not in own)
                    self._places[-1].append((own.index(part) + 1, part.names))
        self.parts = [Part(Feed((), POSITION), tuple(shared), merges=not stage.keeps_rows), *own]

    @property
    def _is_session(self) -> bool:
        return bool(self.window and self.window.is_session)

    def _span(self, *, numbered: bool) -> tuple[str, str]:
        assert self.window
        return (NUMBER, NUMBER) if numbered else (self.window.first(TIME), self.window.last(TIME))

    def counts_sql(self, *, numbered: bool = False) -> str:
        """Whether a row still reaches a window."""
        if not self.window:
            return "true"
        first, last = self._span(numbered=numbered)
        if self._is_session:
            return f"coalesce({TIME} >= coalesce({WATERMARK}, {TIME}), false)"
        is_open = f"CASE WHEN {WATERMARK} = {FUTURE} THEN false ELSE {self.window.first(WATERMARK)} <= {last} END"
        has_window = f"{first} <= {last}" if self.window.size < self.window.step else f"{TIME} IS NOT NULL"
        return f"coalesce({has_window} AND ({WATERMARK} IS NULL OR {is_open}), false)"

    def update_sql(self) -> list[str]:
        """Each lane's partial state, from a batch."""
        spans = "0::BIGINT AS __w0, 0::BIGINT AS __w1"
        if self.window:
            first, last = self._span(numbered=self.numbered)
            if first != last:
                first = f"greatest({first}, {self.window.first(WATERMARK)})"
            spans = f"({first})::BIGINT AS __w0, ({last})::BIGINT AS __w1"
        rows = f"(SELECT *, {spans} FROM {ROWS} WHERE {self.counts_sql(numbered=self.numbered)})"
        return [part.update_sql(rows, self.keys) for part in self.parts]

    def left_out_sql(self) -> str | None:
        """The position and reason of each row that misses a window, and the watermark that made it late."""
        if not self.window:
            return None
        first, last = self._span(numbered=self.numbered)
        deadline = (
            f"{TIME} + 1" if self._is_session else f"CASE WHEN {first} <= {last} THEN {self.window.end(first)} END"
        )
        reason = f"""CASE WHEN {TIME} IS NULL THEN 'no_time' WHEN {WATERMARK} = {FUTURE} THEN 'future'
            WHEN {WATERMARK} >= {deadline} THEN 'late' END"""
        return f"""SELECT {POSITION}, min(reason) AS reason, min(deadline) AS deadline, max({WATERMARK}) AS watermark
            FROM (SELECT *, {reason} AS reason, {deadline} AS deadline FROM {ROWS} WHERE {WATERMARK} IS NOT NULL OR {TIME} IS NULL)
            WHERE reason IS NOT NULL GROUP BY 1"""

    def compact_sql(self, lane: int, table: str) -> str:
        """A lane with one row for each key. A group with no aggregate changes only when it first appears."""
        batch = f"{'max' if self.calls else 'min'}(__batch) AS __batch"
        return self.parts[lane].merge_sql(table, self.keys, [batch]) + f" ORDER BY {commas(self.keys)}"

    def sessions_sql(self, lane_zero: str) -> str:
        """The session, from __from to __to, that each stored stretch of time is part of."""
        assert self.window
        keys, gap = self.user_keys, self.window.size
        by_key = f"PARTITION BY {commas(keys)} " if keys else ""
        stretches = f"SELECT {commas(keys, ['__w0'])}, min(__c0) AS lo, max(__c1) AS hi FROM {lane_zero} GROUP BY ALL"
        begins = f"CASE WHEN lo - lag(hi) OVER w <= {gap} THEN NULL ELSE lo END AS begins"
        ends = f"CASE WHEN lead(lo) OVER w - hi <= {gap} THEN NULL ELSE hi + {gap} END AS ends"
        return f"""SELECT {commas(keys, ["__w0"])}, max(begins) OVER (w ROWS UNBOUNDED PRECEDING) AS __from,
            min(ends) OVER (w ROWS BETWEEN CURRENT ROW AND UNBOUNDED FOLLOWING) AS __to
            FROM (SELECT *, {begins}, {ends} FROM ({stretches}) WINDOW w AS ({by_key}ORDER BY __w0))
            WINDOW w AS ({by_key}ORDER BY __w0)"""

    def _in_windows(self, table: str, selection: Selection, sessions: str) -> str:
        """State rows, once for each selected window that they are in."""
        since, until = selection.since, selection.until
        if self._is_session:
            match = same_keys("t", "s", [*self.user_keys, "__w0"]) + (
                f" AND s.__to < {until}" if until is not None else ""
            )
            return (
                f"(SELECT t.* REPLACE (s.__from AS __w0, s.__to AS __w1) FROM {table} t JOIN {sessions} s ON {match})"
            )
        if not self.window:
            return table
        lowest, highest = -FUTURE if since is None else since, FUTURE if until is None else until
        wanted = f"FROM {table} WHERE __w1 >= {lowest} AND __w0 < {highest}"
        if self.window.kind == "TUMBLE" or self.numbered:
            return f"(SELECT * {wanted})"
        each = f"SELECT *, unnest(range(greatest(__w0, {lowest}), least(__w1 + 1, {highest}))) AS __n {wanted}"
        return f"(SELECT * EXCLUDE (__n) REPLACE (__n AS __w0, __n AS __w1) FROM ({each}))"

    def _in_sets(self, rows: str) -> str:
        """State rows, once for each grouping set, without the keys that the set leaves out."""
        if not self.sets:
            return f"(SELECT *, 0 AS __set FROM {rows})"
        kept = [
            f"CASE WHEN list_contains({[n for n, members in enumerate(self.sets) if i in members]}, __set) THEN {key} END AS {key}"
            for i, key in enumerate(self.user_keys)
        ]
        return f"(SELECT *{f' REPLACE ({commas(kept)})' if kept else ''} FROM {rows}, range({len(self.sets)}) s(__set))"

    def groups_steps(self, tables: Sequence[str], selection: Selection, sessions: str = "") -> Steps:
        """Steps that end in GROUPS: the selected groups' keys, bounds and finished aggregates."""
        steps, keys = Steps(), (*self.keys, "__set")
        rows = [self._in_sets(self._in_windows(table, selection, sessions)) for table in tables]
        if selection.changed_after is not None:
            changed = f"SELECT DISTINCT {commas(keys)} FROM {rows[0]} WHERE __batch > {selection.changed_after}"
            if not self.calls:
                changed += f" EXCEPT SELECT {commas(keys)} FROM {rows[0]} WHERE __batch <= {selection.changed_after}"
            changed = steps.add(changed)
            rows = [f"(FROM {lane} t SEMI JOIN {changed} c ON {same_keys('t', 'c', keys)})" for lane in rows]
        if self._has_total and selection.even_if_empty:
            totals = [n for n, members in enumerate(self.sets) if not members] or [0]
            rows[0] = f"(FROM {rows[0]} UNION ALL BY NAME SELECT 0 AS __w0, 0 AS __w1, unnest({totals}) AS __set)"
        merged = [
            steps.add(f"FROM {lane}" if part.finishes_unmerged else part.merge_sql(lane, keys))
            for part, lane in zip(self.parts, rows, strict=True)
        ]
        scope = Scope(steps, f"(SELECT {commas(keys)} FROM {merged[0]})", keys)
        values, joins = [], ""
        for number, (call, places) in enumerate(zip(self.calls, self._places, strict=True)):
            flat = not any(lane for lane, _ in places)
            value = call.aggregate.value([[f"g.{name}" for name in names] for _, names in places]) if flat else None
            if value is None:
                result = call.aggregate.finish(scope, [self._part_of(merged, keys, *place) for place in places])
                joins += f" LEFT JOIN {result} r{number} ON {same_keys('g', f'r{number}', keys)}"
            values.append(f"{value or f'r{number}.__v'} AS __v{number}")
        selected = [f"g.{key}" for key in (*self.user_keys, "__set")]
        steps.add(f"SELECT {commas(selected, self._bounds_and_order(), values)} FROM {merged[0]} g{joins}", GROUPS)
        return steps

    def _part_of(self, merged: list[str], keys: Sequence[str], lane: int, names: list[str]) -> str:
        renamed = (f"{name} AS __c{i}" for i, name in enumerate(names))
        return merged[lane] if lane else f"(SELECT {commas(keys, renamed)} FROM {merged[0]})"

    def _bounds_and_order(self) -> list[str]:
        within = (
            ["g.__p"] if self.keeps_rows else [f"g.{key}" for key in (*self.user_keys, *["__set"] * bool(self.sets))]
        )
        if not self.window:
            return [f"row({commas(within or ['0'])}) AS {ORDER}"]
        start, end = (
            ("g.__w0", "g.__w1") if self._is_session else (self.window.start("g.__w0"), self.window.end("g.__w0"))
        )
        order = commas(["g.__w1"], ["g.__w0"] * self._is_session, within)
        return [
            f"{self.window.timestamp(start)} AS __start",
            f"{self.window.timestamp(end)} AS __end",
            f"row({order}) AS {ORDER}",
        ]
