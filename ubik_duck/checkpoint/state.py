"""A job's tables: merging partial states into them, and finishing groups into the outbox."""

from __future__ import annotations

from collections.abc import Sequence

import pyarrow as pa

from .. import windows
from ..duck.datatypes import widened
from ..duck.engine import carry, register, registered, run, value
from ..duck.quoting import commas, same_keys
from ..duck.results import Results
from ..planner.lanes import Selection
from ..planner.names import SEEN
from ..planner.plan import Plan
from ..runtime.clock import NO_TIME
from ..runtime.worker import NEWLY_SEEN, Partial, seen_view
from .store import SCHEMA, Store

OUTBOX, _REJECTS = f"{SCHEMA}.outbox", f"{SCHEMA}.rejects"
_SHOWN, _SEEN = f"{SCHEMA}.shown", f"{SCHEMA}.seen"
_NEW, _SESSIONS = "__ubik_new", "__ubik_sessions"
_REJECT_COLUMNS = ("reason", "position", "raw")
_SLACK_ROWS = 1_000_000

Columns = Sequence[tuple[str, str]]


def _layout(plan: Plan) -> dict[str, Columns]:
    """Every table but `job`. Their names and columns are the checkpoint's format."""
    numbered = [("seq", "BIGINT")]
    tables: dict[str, Columns] = {
        OUTBOX: numbered + plan.stored_columns,
        _REJECTS: numbered + [(name, "VARCHAR") for name in _REJECT_COLUMNS],
        _SHOWN: plan.stored_columns,
    }
    tables |= {f"{SCHEMA}.state_{i}": [*columns, ("__batch", "BIGINT")] for i, columns in enumerate(plan.lane_columns)}
    return tables | ({_SEEN: plan.seen_columns} if plan.seen_columns else {})


def create_tables(plan: Plan) -> str:
    return "; ".join(
        f"CREATE OR REPLACE TABLE {name} ({commas(map(' '.join, columns))})" for name, columns in _layout(plan).items()
    )


class State:
    def __init__(self, store: Store, plan: Plan) -> None:
        self._store, self._con, self._plan = store, store.con, plan
        self._lanes = [f"{SCHEMA}.state_{i}" for i in range(len(plan.lane_columns))]
        self._fresh: list[str] = []  # each lane's rows that are not in its table yet
        self._closed = "false"
        plan.program.prepare(self._con)

    def prepare_deduplication(self) -> None:
        run(self._con, f"DROP VIEW IF EXISTS {SEEN}; CREATE OR REPLACE TEMP TABLE {NEWLY_SEEN} AS FROM {_SEEN} LIMIT 0")
        run(self._con, seen_view(_SEEN))

    def widen(self) -> None:
        """Casts tables that were made for narrower source columns."""
        for table, columns in _layout(self._plan).items():
            run(self._con, f"CREATE TABLE IF NOT EXISTS {table} ({commas(map(' '.join, columns))})")
            stored = self._con.sql(f"FROM {table}")
            if list(zip(stored.columns, map(str, stored.types), strict=True)) == list(columns):
                continue
            if value(self._con, f"SELECT count(*) FROM {table}"):
                typed = commas(f"{widened(name, kind)} AS {name}" for name, kind in columns)
                self._rewrite(table, f"SELECT {typed} FROM {table}")
            else:
                run(self._con, f"CREATE OR REPLACE TABLE {table} ({commas(map(' '.join, columns))})")
        progress = self._store.progress
        progress.state_rows = [value(self._con, f"SELECT count(*) FROM {table}") for table in self._lanes]
        progress.compacted_rows = [0] * len(self._lanes)

    def _rewrite(self, table: str, query: str) -> int:
        count = value(self._con, f"CREATE OR REPLACE TABLE {table} AS {query}")
        return int(count)

    def _insert(self, tables: list[pa.Table], statement: str) -> int:
        with registered(self._con, _NEW, pa.concat_tables(tables)):
            return int(value(self._con, statement))

    def merge(self, partials: Sequence[Partial]) -> None:
        """Takes in partial states. They are appended, so a batch costs its own size; compaction merges them."""
        progress, self._fresh = self._store.progress, []
        if rejects := [partial.rejects for partial in partials if partial.rejects]:
            numbered = f"SELECT {progress.rejects - 1} + row_number() OVER (), * FROM {_NEW}"
            progress.rejects += self._insert(rejects, f"INSERT INTO {_REJECTS} {numbered}")
        if self._plan.seen_columns:
            run(self._con, f"INSERT INTO {_SEEN} FROM {NEWLY_SEEN}")
        if not self._plan.lanes:
            register(self._con, _NEW, pa.concat_tables([partial.tables[0] for partial in partials]))
            self._produce(f"FROM {_NEW}")
            self._con.unregister(_NEW)
            return
        if not progress.state_rows:
            progress.state_rows, progress.compacted_rows = [0] * len(self._lanes), [0] * len(self._lanes)
        progress.batch += any(len(partial.tables[0]) for partial in partials)
        for lane, columns in enumerate(self._plan.lane_columns):
            register(self._con, f"{_NEW}_{lane}", pa.concat_tables([partial.tables[lane] for partial in partials]))
            typed = commas(f"{name}::{kind} AS {name}" for name, kind in columns)
            self._fresh.append(f"(SELECT {typed}, {progress.batch}::BIGINT AS __batch FROM {_NEW}_{lane})")

    def store(self) -> None:
        """Writes what `merge` took in, less the windows that have closed since."""
        progress = self._store.progress
        for lane, fresh in enumerate(self._fresh):
            progress.state_rows[lane] += value(
                self._con, f"INSERT INTO {self._lanes[lane]} FROM {fresh} t WHERE NOT ({self._closed})"
            )
            self._con.unregister(f"{_NEW}_{lane}")
        self._fresh, self._closed = [], "false"
        self._compact()

    @property
    def _tables(self) -> list[str]:
        return [
            f"(FROM {table} UNION ALL FROM {fresh})" for table, fresh in zip(self._lanes, self._fresh, strict=False)
        ] or self._lanes

    def committed(self) -> None:
        if self._plan.seen_columns:
            run(self._con, f"DELETE FROM {NEWLY_SEEN}")

    def _compact(self) -> None:
        progress, lanes = self._store.progress, self._plan.lanes
        for lane, rows in enumerate(progress.state_rows):
            assert lanes
            if lanes.parts[lane].merges and rows > 3 * progress.compacted_rows[lane] + _SLACK_ROWS:
                count = self._rewrite(self._lanes[lane], lanes.compact_sql(lane, self._lanes[lane]))
                progress.state_rows[lane] = progress.compacted_rows[lane] = count

    def _results(self, selection: Selection, *, sessions_ready: bool = False) -> str:
        lanes = self._plan.lanes
        assert lanes
        sessions = (
            _SESSIONS if sessions_ready else f"({lanes.sessions_sql(self._tables[0])})" if self._is_session else ""
        )
        return lanes.groups_steps(self._tables, selection, sessions).query(f"FROM ({self._plan.result})")

    @property
    def _is_session(self) -> bool:
        return bool(self._plan.window and self._plan.window.is_session)

    def _produce(self, query: str) -> None:
        progress, plan = self._store.progress, self._plan
        numbered = f"SELECT {progress.matched - plan.offset - 1} + row_number() OVER (), * FROM ({query})"
        progress.matched += value(self._con, f"INSERT INTO {OUTBOX} {numbered}")
        progress.produced = max(0, progress.matched - plan.offset)
        if plan.limit is not None or plan.offset:
            progress.produced = progress.produced if plan.limit is None else min(progress.produced, plan.limit)
            run(self._con, f"DELETE FROM {OUTBOX} WHERE seq < 0 OR seq >= {progress.produced}")

    def emit_changed(self) -> None:
        progress = self._store.progress
        if progress.emitted_batch != progress.batch:
            since = progress.emitted_batch
            self._produce(self._results(Selection(progress.released, None, since or None, since is None)))
            progress.emitted_batch = progress.batch

    def emit_whole(self, *, replaces: bool) -> None:
        """The whole result if it `replaces` the last, else those of its rows that the last did not have."""
        progress, names = self._store.progress, [name for name, _ in self._plan.stored_columns]
        if progress.emitted_batch == progress.batch:
            return
        first, is_repeat = progress.produced, progress.emitted_batch is not None
        progress.emitted_batch = progress.batch
        self._produce(self._results(Selection()))
        if replaces:
            progress.replaces_from = first
        if replaces or not self._store.path:
            return
        whole = f"{SCHEMA}.whole"
        run(self._con, f"CREATE TABLE {whole} AS FROM {OUTBOX} WHERE seq >= {first}")
        if is_repeat:
            run(self._con, f"DELETE FROM {OUTBOX} WHERE seq >= {first}")
            progress.matched = progress.produced = first
            counted = f"SELECT *, row_number() OVER (PARTITION BY {commas(names)}) AS copy FROM"
            new = f"FROM ({counted} {whole}) n ANTI JOIN ({counted} {_SHOWN}) o ON {same_keys('n', 'o', [*names, 'copy'])}"
            self._produce(f"SELECT {commas(f'n.{name}' for name in names)} {new} ORDER BY n.seq")
        run(self._con, f"CREATE OR REPLACE TABLE {_SHOWN} AS SELECT {commas(names)} FROM {whole}; DROP TABLE {whole}")

    def close_windows(self, *, emit: bool) -> None:
        """Emits the windows that the clock has passed, and drops their state."""
        progress, window = self._store.progress, self._plan.window
        assert window
        if progress.clock.closed == NO_TIME:
            return
        until = (
            progress.clock.closed
            if window.is_session
            else windows.first_held([window, *self._plan.coarser], progress.clock.closed)
        )
        if progress.released is not None and until <= progress.released:
            return
        closed = f"__w1 < {until}"
        if window.is_session:
            closed = self._find_closed_sessions(until)
        if emit and value(
            self._con,
            f"SELECT EXISTS (FROM {self._tables[0]} t WHERE {closed if window.is_session else f'__w0 < {until}'})",
        ):
            self._produce(self._results(Selection(progress.released, until), sessions_ready=window.is_session))
        for lane, table in enumerate(self._lanes[: len(progress.state_rows)]):
            progress.state_rows[lane] -= value(self._con, f"DELETE FROM {table} t WHERE {closed}")
            progress.compacted_rows[lane] = min(progress.compacted_rows[lane], progress.state_rows[lane])
        progress.released, self._closed = until, closed if self._fresh else "false"

    def _find_closed_sessions(self, until: int) -> str:
        lanes = self._plan.lanes
        assert lanes
        run(
            self._con,
            f"CREATE OR REPLACE TEMP TABLE {_SESSIONS} AS FROM ({lanes.sessions_sql(self._tables[0])}) WHERE __to < {until}",
        )
        return f"EXISTS (FROM {_SESSIONS} s WHERE {same_keys('t', 's', [*lanes.user_keys, '__w0'])})"

    def end_of_open_windows(self) -> int | None:
        """A time that closes every window that has state."""
        window = self._plan.window
        assert window
        if window.is_session:
            last_row = value(self._con, f"SELECT max(__c1) FROM {self._lanes[0]}")
            return None if last_row is None else last_row + window.size + 1
        last = value(self._con, f"SELECT max(__w1) FROM {self._lanes[0]}")
        return None if last is None else windows.closing_time([window, *self._plan.coarser], last)

    def open_groups(self) -> pa.Table:
        """The results of the groups still in the state, as they stand."""
        names = [name for name, _ in self._plan.stored_columns]
        if not self._plan.lanes:
            return self.outbox(0, 0)
        typed = commas(f"{name}::{kind} AS {name}" for name, kind in self._plan.stored_columns)
        progress, plan = self._store.progress, self._plan
        results = self._results(Selection(progress.released))
        cut = f"LIMIT {'ALL' if plan.limit is None else plan.limit - progress.produced} OFFSET {max(0, plan.offset - progress.matched)}"
        with self._store.writing():
            return carry(self._con, f"SELECT {typed} FROM ({results}) t({commas(names)}) {cut}")

    def outbox(self, start: int, end: int) -> pa.Table:
        return numbered(self._store, OUTBOX, start, end)


def numbered(store: Store, table: str, start: int, end: int) -> pa.Table:
    with store.writing():
        return carry(
            store.con, f"SELECT * EXCLUDE (seq) FROM {table} WHERE seq >= {start} AND seq < {end} ORDER BY seq"
        )


def read_rejects(store: Store, start: int, end: int) -> Results:
    types = ["VARCHAR"] * len(_REJECT_COLUMNS)
    if start >= end:
        return Results.none(_REJECT_COLUMNS, types)
    return Results(numbered(store, _REJECTS, start, end), _REJECT_COLUMNS, types)
