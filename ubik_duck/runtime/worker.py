"""Turns one chunk into partial state. It needs only the clock from before the chunk, so chunks run side by side."""

from __future__ import annotations

from dataclasses import dataclass, field

import duckdb
import numpy as np
import pyarrow as pa

from .. import windows
from ..connectors.source import Chunk
from ..duck.engine import Connection, Slot, carry, fetch, integers, numbers, open_threadless, register, run, strings
from ..duck.quoting import commas, ident, literal
from ..errors import UbikError, translate
from ..formats.decoder import Decoded, Decoder
from ..formats.payloads import LINE, TEXT, BadRow
from ..formats.schema import Schema
from ..planner.names import FRESH, POSITION, ROWS, SEEN, SOURCE, TIME, WATERMARK
from ..planner.plan import BatchProgram
from .clock import NO_TIME, Timed

_BATCH = "__ubik_batch"
NEWLY_SEEN = "__ubik_newly_seen"


@dataclass
class Partial:
    """What a chunk adds to a job."""

    tables: list[pa.Table]  # each lane's state, or the results of a query with no aggregate
    rows: int
    tombstones: int
    rejects: pa.Table | None = None  # reason, position, raw
    counts: dict[str, int] = field(default_factory=dict)  # by reason
    needed_delay: int = 0  # how much more delay would have kept every late row
    forced_late: int = 0
    first_bad: tuple[str, BadRow] | None = None  # with its place
    misfits: dict[str, list[int]] = field(default_factory=dict)


class Worker:
    def __init__(self, program: BatchProgram, schema: Schema, *, skips: bool, con: Connection | None = None) -> None:
        self._program, self._skips = program, skips
        self._con = con or open_threadless()
        self._batch = Slot(self._con, _BATCH)
        program.prepare(self._con)
        self._decoder = Decoder(self._con, {name: schema[name] for name in program.columns})
        self._time_column = next(
            (name for name in program.columns if program.time == windows.micros(ident(name))), None
        )

    def close(self) -> None:
        self._con.close()

    def decode(self, chunk: Chunk) -> Decoded:
        decoded = self._decoder.decode(chunk.payload)
        if self._program.time or self._program.time_query:
            decoded.table = decoded.table.append_column(TIME, self._times(decoded.table))
        return decoded

    def _times(self, rows: pa.Table) -> pa.Array | pa.ChunkedArray:
        column = rows[self._time_column] if self._time_column else None
        if column and not column.null_count and getattr(column.type, "unit", "") == "us":
            micros = numbers(column)
            if micros.min() > -windows.FAR and micros.max() < windows.FAR:
                return integers(micros)
        self._batch.fill(rows.append_column(POSITION, rows[LINE]))
        time, source = self._program.time, SOURCE
        if not time:
            time, source = (
                f"t.{TIME}",
                f"{_BATCH} LEFT JOIN ({self._program.time_query}) t USING ({POSITION}) ORDER BY {POSITION}",
            )
        return fetch(
            self._con, f"WITH {self._source([])} SELECT coalesce({windows.usable(time)}, {NO_TIME}) FROM {source}"
        ).column(0)

    def _source(self, present: list[str]) -> str:
        # Arrow loses a few types, such as ENUM.
        columns = (f"{ident(name)}::{kind} AS {ident(name)}" for name, kind in self._program.columns.items())
        times = (
            f"CASE WHEN {name} > {NO_TIME} THEN {name} END AS {name}" if name in present else f"NULL::BIGINT AS {name}"
            for name in (TIME, WATERMARK)
        )
        return f"{SOURCE} AS NOT MATERIALIZED (SELECT {commas(columns, [POSITION], times)} FROM {_BATCH})"

    def aggregate(self, chunk: Chunk, decoded: Decoded, timed: Timed) -> Partial:
        batch = timed.table.append_column(POSITION, integers(timed.positions))
        checks = not timed.all_timely or bool(self._program.time_query)
        if checks and timed.watermarks is not None:
            batch = batch.append_column(WATERMARK, integers(timed.watermarks))
        bad = list(decoded.bad)
        outcome = self._attempt(batch, checks)
        if isinstance(outcome, UbikError):
            failed = self._failing(batch, outcome)
            bad += [BadRow(position - timed.base, cause) for position, cause in failed.items()]
            kept = np.flatnonzero(~np.isin(timed.positions, list(failed)))
            outcome = self._attempt(batch.take(integers(kept)), checks) if self._skips else ([], None)
            if isinstance(outcome, UbikError):
                raise outcome
        tables, left_out = outcome
        partial = Partial(tables, len(decoded.table) + len(decoded.bad), decoded.tombstones, misfits=decoded.misfits)
        if bad:
            first = min(bad, key=lambda row: row.line)
            held = timed.released if first.line < 0 else None
            partial.first_bad = held.place if held else f"{chunk.label}{timed.first_line + first.line}", first
        if bad or left_out:
            self._account(partial, chunk, timed, bad, left_out)
        return partial

    def remember_keys(self, keys: list[str]) -> None:
        """Lets the rows of the last batch shadow their duplicates."""
        run(self._con, f"INSERT INTO {NEWLY_SEEN} SELECT {commas(keys)} FROM {FRESH} WHERE __counts")

    def _attempt(self, batch: pa.Table, checks: bool) -> tuple[list[pa.Table], pa.Table | None] | UbikError:
        """The batch's tables and the rows that it leaves out, or the error that some row causes."""
        program, con = self._program, self._con
        self._batch.fill(batch)
        source = self._source(batch.column_names)
        queries = [*(program.updates or [f"FROM {ROWS}"]), *([program.left_out] if checks and program.left_out else [])]
        try:
            if program.fresh:
                run(con, f"CREATE OR REPLACE TEMP TABLE {FRESH} AS WITH {source} {program.fresh}")
            rows = f"WITH {source}, {ROWS} AS NOT MATERIALIZED ({program.rows})"
            is_shared = len(queries) > 1 and not program.failing  # a lone SELECT is cheaper to repeat than to store
            if is_shared:
                run(con, f"CREATE OR REPLACE TEMP TABLE {ROWS} AS {rows} FROM {ROWS}")
            tables = [carry(con, query if is_shared else f"{rows} {query}") for query in queries]
        except (duckdb.InterruptException, duckdb.FatalException):
            raise
        except duckdb.Error as error:
            failure = translate(error, "BAD_ROW")
            if failure.code != "BAD_ROW":
                raise failure from error
            return failure
        count = len(program.updates) or 1
        return tables[:count], tables[count] if len(tables) > count else None

    def _failing(self, batch: pa.Table, error: UbikError) -> dict[int, str]:
        """The position of each row that fails by itself, and why. Unless rows are skipped, only the first."""
        failed: dict[int, str] = {}
        positions = numbers(batch[POSITION])
        if isinstance(self._attempt(batch.slice(0, 0), False), UbikError):
            raise UbikError("RUNTIME_ERROR", error.message, "The query fails whatever the rows are.")
        if self._skips and self._program.failing:
            self._batch.fill(batch)
            found = numbers(
                fetch(self._con, f"WITH {self._source(batch.column_names)} {self._program.failing}").column(0)
            )
            failed = dict.fromkeys(found.tolist(), "an expression of the query fails on it")
            batch = batch.take(integers(np.flatnonzero(~np.isin(positions, found))))
        halves = [batch]
        while halves and (self._skips or not failed):
            rows = halves.pop()
            if not isinstance(outcome := self._attempt(rows, False), UbikError):
                continue
            if len(rows) == 1:
                failed[rows[POSITION][0].as_py()] = outcome.message
            else:
                halves += [rows.slice(len(rows) // 2), rows.slice(0, len(rows) // 2)]
        if not failed:
            raise UbikError("RUNTIME_ERROR", error.message, "No single row causes this. A sum may need a wider type.")
        return failed

    def _account(
        self, partial: Partial, chunk: Chunk, timed: Timed, bad: list[BadRow], left_out: pa.Table | None
    ) -> None:
        con = self._con
        columns = [integers([timed.base + row.line for row in bad]), strings([(row.raw or "").encode() for row in bad])]
        register(con, "__ubik_bad", pa.Table.from_arrays(columns, [POSITION, "raw"]))
        rows = f"SELECT {POSITION}, 'bad_row' AS reason, nullif(raw, '') AS raw FROM __ubik_bad"
        if left_out:
            register(con, "__ubik_left_out", left_out)
            rows += f" UNION ALL SELECT {POSITION}, reason, NULL FROM __ubik_left_out"
            forced = f"watermark IS NOT DISTINCT FROM {literal(timed.floor)}"
            summary = f"SELECT max(watermark - deadline + 1) FILTER (NOT {forced}), count(*) FILTER ({forced})"
            ((needed, partial.forced_late),) = run(con, f"{summary} FROM __ubik_left_out WHERE reason = 'late'")
            partial.needed_delay = needed or 0
        register(con, "__ubik_texts", chunk.payload.texts())
        held = timed.released
        line = f"{POSITION} - {timed.base}"
        place = f"CASE WHEN {line} < 0 THEN {literal(held and held.place)} ELSE {literal(chunk.label)} || ({line} + {timed.first_line}) END"
        raw = f"coalesce(raw, {TEXT}, CASE WHEN {line} < 0 THEN {literal(held and held.raw)} END)"
        partial.rejects = fetch(
            con,
            f"""SELECT reason, {place} AS position, regexp_replace({raw}, '\\r?\\n$', '') AS raw
                FROM ({rows}) LEFT JOIN __ubik_texts ON {LINE} = {line} ORDER BY {POSITION}""",
        )
        partial.counts = dict(run(con, f"SELECT reason, count(*) FROM ({rows}) GROUP BY 1"))


def seen_view(stored: str) -> str:
    return f"CREATE OR REPLACE TEMP VIEW {SEEN} AS FROM {stored} UNION ALL FROM {NEWLY_SEEN}"
