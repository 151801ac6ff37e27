"""Turns one chunk into partial state. It needs only the clock from before the chunk, so chunks run side by side."""

from __future__ import annotations

import collections
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from ..checkpoint.clock import NO_TIME
from ..checkpoint.manifest import StateTable
from ..checkpoint.store import Store
from ..connectors.source import Chunk
from ..duck.engine import Prepared, Slot, fetch, integers, numbers, open_threadless, register, run
from ..duck.quoting import commas, ident
from ..duck.spool import Rows, Spool, for_lists, spooled
from ..errors import UbikError
from ..formats.decoder import Decoded, Decoder
from ..formats.payloads import LINE, BadRow, Payload
from ..operators import windows
from ..operators.base import PartialSql, Relation
from ..operators.columns import POSITION, TIME, WATERMARK
from ..operators.program import Program
from ..schema.fields import ReadSchema
from .rejects import Bisection, Lateness, Rejects, attempt
from .watermarks import TimedRows

_BATCH = "__ubik_batch"
_UNGROUPED_CHUNKS = 15  # after a GROUP BY that hardly reduced its rows, before it is tried again
_MANY_ROWS = 10_000
Computed = tuple[dict[str, Rows], pa.Table | None]  # partial states, and the rows left out


@dataclass
class ExchangeOutput:
    """Partial states that go from a worker to the shards."""

    rows: int = 0
    bytes_each: int = 0  # that a shard gets, on average
    parcels: Sequence[object] = ()  # for each shard, Ray's reference


@dataclass
class ChunkResult:
    """What a chunk adds to a job."""

    partials: dict[str, Rows]
    rows: int
    tombstones: int
    rejects: pa.Table | None = None  # reason, position, raw
    counts: dict[str, int] = field(default_factory=dict)  # by reason
    lateness: Lateness = field(default_factory=Lateness)
    first_bad: tuple[str, BadRow] | None = None  # with its place
    misfits: dict[str, list[int]] = field(default_factory=dict)
    excerpt: Payload | None = None  # of the misfits
    exchanged: ExchangeOutput = field(default_factory=ExchangeOutput)


class Worker:
    """Decodes one stream's chunks, and runs its operators' partial SQL on them."""

    def __init__(self, program: Program, wanted: ReadSchema, *, skips: bool, store: Store | None = None) -> None:
        """A program that `is_sequential` reads its state from the store, and from what it is told to `remember`.

        One that `fans_out` stays within the store's memory limit, and gives on disk the states that are large.
        """
        self._program, self._skips, self._store = program, skips, store
        self._con = store.con if store else open_threadless()
        self._batch, self._prepared = Slot(self._con, _BATCH), Prepared(self._con)
        self._rejects = Rejects(self._con)
        self._uncommitted = collections.defaultdict[str, Spool](Spool)
        self._spools = bool(store) and program.fans_out
        self._ungrouped = collections.Counter[str]()  # for how many more chunks each state is not grouped
        program.prepare(self._con)  # whose settings are the query's, and have no say in how a source is read
        self._decoder = Decoder(open_threadless() if program.settings else self._con, wanted, explains=not skips)

    def close(self) -> None:
        self._con.close()

    def decode(self, chunk: Chunk) -> Decoded:
        decoded = self._decoder.decode(chunk.payload)
        if self._program.time:
            decoded.table = decoded.table.append_column(TIME, self._times(decoded.table))
        return decoded

    def _times(self, rows: pa.Table) -> pa.Array | pa.ChunkedArray:
        time = self._program.time
        assert time
        column = rows[time.column] if time.column else None
        if column and not column.null_count and getattr(column.type, "unit", "") == "us":
            micros = numbers(column)
            if micros.min() > -windows.FAR and micros.max() < windows.FAR:
                return integers(micros)
        times = f"({self._scan(rows.append_column(POSITION, rows[LINE]), time.query).query()})"
        if time.fans_out:
            greatest = f"SELECT {POSITION}, max({TIME}) AS {TIME} FROM {times} GROUP BY 1"
            times = f"{_BATCH} LEFT JOIN ({greatest}) USING ({POSITION}) ORDER BY {POSITION}"
        return fetch(self._con, f"SELECT coalesce({windows.usable(TIME)}, {NO_TIME}) FROM {times}").column(0)

    def _scan(self, batch: pa.Table, then: Relation | None = None) -> Relation:
        if self._spools:
            batch = for_lists(batch, max(step.longest_list for step in self._program.steps.values()))
        self._batch.fill(batch)
        # Arrow loses a few types, such as ENUM.
        columns = (f"{ident(name)}::{kind} AS {ident(name)}" for name, kind in self._program.columns.items())
        times = (
            f"CASE WHEN {name} > {NO_TIME} THEN {name} END AS {name}"
            if name in batch.column_names
            else f"NULL::BIGINT AS {name}"
            for name in (TIME, WATERMARK)
        )
        scan = self._program.scan, f"SELECT {commas(columns, [POSITION], times)} FROM {_BATCH}"
        return Relation((scan, *(then.steps if then else ())))

    def compute(self, chunk: Chunk, decoded: Decoded, timed: TimedRows) -> ChunkResult:
        """Return a chunk's partial states and rejects. Rows on which the query fails are bad rows."""
        batch = timed.table.append_column(POSITION, integers(timed.positions))
        fans_out = bool(self._program.time and self._program.time.fans_out)
        checks = fans_out or not timed.all_timely
        if checks and timed.watermarks:
            watermarks = timed.watermarks()
            if not fans_out:  # most rows need no check
                watermarks = np.where(numbers(batch[TIME]) < watermarks, watermarks, NO_TIME)
            batch = batch.append_column(WATERMARK, integers(watermarks))
        (partials, left_out), failed = self._without_failing(batch, checks)
        bad = decoded.bad + [BadRow(position - timed.base, cause) for position, cause in failed.items()]
        rows = len(decoded.table) + len(decoded.bad)
        result = ChunkResult(partials, rows, decoded.tombstones, misfits=decoded.misfits, excerpt=decoded.excerpt)
        if bad:
            first = min(bad, key=lambda row: row.line)
            held = timed.released if first.line < 0 else None
            result.first_bad = held.place if held else timed.origins.of(first.line), first
            result.counts["bad_row"] = len(bad)
        if left_out:
            counts, result.lateness = self._rejects.count(timed, left_out)
            result.counts |= counts
        if bad or left_out:
            result.rejects = self._rejects.describe(
                functools.partial(self._decoder.texts, chunk.payload), timed, bad, left_out
            )
        return result

    def remember(self, partials: Mapping[str, Rows]) -> None:
        """Let the next chunks see state that is not in the store."""
        for table in (step.reads.name for step in self._program.steps.values() if step.reads):
            if table in partials:
                self._uncommitted[table].add(partials[table])
                self._uncommitted[table].spill()

    def forget_uncommitted(self) -> None:
        self._uncommitted.clear()

    def _without_failing(self, batch: pa.Table, checks: bool) -> tuple[Computed, dict[int, str]]:
        """Return what the steps give, and by position why each row that had to be left out fails."""
        outcome, failed = attempt(lambda: self._run_steps(batch, checks)), dict[int, str]()
        if isinstance(outcome, UbikError):
            search = Bisection(POSITION, lambda rows: self._run_steps(rows, False), self._suspects)
            failed = search.failing(batch, outcome, finds_all=self._skips)
            if not self._skips:
                return ({}, None), failed
            outcome = attempt(lambda: self._run_steps(search.without(batch, failed), checks))
        if isinstance(outcome, UbikError):
            raise outcome
        return outcome, failed

    def _run_steps(self, batch: pa.Table, checks: bool) -> Computed:
        scanned, count = self._scan(batch), len(batch)
        partials, left_out = dict[str, Rows](), list[pa.Table]()
        ((scan, chunk),) = scanned.steps
        if checks and (gate := self._program.gate):
            left_out.append(self._prepared.carry(scanned.query(gate.left_out(scan))))
            scanned = Relation().then(scan, f"FROM ({chunk}) WHERE {gate.is_timely}")
        given = {scan: (scanned, True)}  # each operator's rows, and whether they are cheap to read again
        for name, step in self._program.steps.items():
            rows = Relation.merged(given[each][0] for each in step.inputs)
            is_cheap = all(given[each][1] for each in step.inputs)
            if step.rows:
                rows = rows.then(step.reads.name, self._state(step.reads)) if step.reads else rows
                rows, is_cheap = rows.then(name, step.rows), is_cheap and step.is_cheap and len(rows.steps) == 1
            readers = len(step.states) + bool(checks and step.left_out) + bool(step.rows)
            if (readers > 1 and not is_cheap) or (step.is_shared and step.rows):
                last = rows.steps[-1][0]
                run(self._con, f"CREATE OR REPLACE TEMP TABLE {last}_rows AS {rows.query()}")
                rows, is_cheap = Relation().then(last, f"FROM {last}_rows"), True
            given[name] = rows, is_cheap
            partials |= {table: self._partial(rows, count, step, table) for table in step.states}
            if checks and step.left_out:
                left_out.append(self._prepared.carry(rows.query(step.left_out)))
        return partials, _each_once(left_out)

    def _partial(self, rows: Relation, count: int, step: PartialSql, table: str) -> Rows:
        if self._spools:
            return spooled(self._con.sql(rows.query(step.states[table])))
        if self._ungrouped[table]:
            self._ungrouped[table] -= 1
            return self._prepared.carry(rows.query(step.ungrouped[table]))
        partial = self._prepared.carry(rows.query(step.states[table]))
        if table in step.ungrouped and count > _MANY_ROWS and len(partial) > 0.8 * count:
            self._ungrouped[table] = _UNGROUPED_CHUNKS
        return partial

    def _state(self, table: StateTable) -> str:
        nothing = f"SELECT {commas(f'NULL::{each.type} AS {each.name}' for each in table.columns)} WHERE false"
        stored = f"FROM {self._store.table(table.name)}" if self._store else nothing
        if table.name not in self._uncommitted:
            return stored
        register(self._con, name := f"__ubik_uncommitted_{table.name}", self._uncommitted[table.name].rows)
        return f"{stored} UNION ALL {table.typed(name)}"

    def _suspects(self, batch: pa.Table) -> list[list[int]]:
        if not (suspects := self._program.suspects):
            return []
        query = f"SELECT list({POSITION}) FROM ({self._scan(batch, suspects).query()}) GROUP BY trail"
        return [positions for (positions,) in run(self._con, query)]


def _each_once(left_out: list[pa.Table]) -> pa.Table | None:
    """Return the rows left out, each once. A query that reads its stream twice may reject a row twice."""
    if len(left_out) < 2:
        return next(iter(left_out), None)
    rows = pa.concat_tables(left_out)
    return rows.take(integers(np.unique(numbers(rows[POSITION]), return_index=True)[1])) if rows else None
