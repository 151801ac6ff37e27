"""What a checkpoint records besides its tables."""

from __future__ import annotations

import copy
import json
import uuid
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, NamedTuple

from ..schema.fields import Field, Schema, Schemas
from .clock import WatermarkState
from .records import Record, fields_of, record_of

SOURCE = ""  # the key of the stream that is given as `source`; any other goes by its name, in lower case
RESULT = "result"  # the id of a query's own output
# Counts of rows that are no source's own, and that `Stats` has among the bad rows. The first stream keeps them.
FAILED, REFUSED = "failed", "refused"  # by an expression after the workers, and by the sink

_KEYS = ("id", "batch", "cursors", "state_rows", "rejects", "committed_at", "commit_seconds", "sinks", "kept")
_STREAM_KEYS = ("name", "position", "counts", "backlog")
_OUTPUT_KEYS = (
    *("name", "produced", "delivered", "delivery_rows", "replaces_from", "provisional_from", "cuts"),
    *("receipt", "final_receipt"),
)
_LAYOUT_KEYS = ("count", "tables", "engine", "folder", "epoch")


@dataclass
class Stats:
    """Counts for the whole job, over all its runs, and then gauges, which take no part in a comparison."""

    rows_in: int = 0
    rows_out: int = 0
    late: int = 0
    rejected: int = 0
    no_time: int = 0
    future: int = 0
    bad_row: int = 0
    tombstones: int = 0
    watermark: datetime | None = None  # the least of the streams'
    streams: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False)  # each one's share, by name
    results: dict[str, dict[str, int]] = field(default_factory=dict, repr=False, compare=False)  # of a script, by name
    backlog: int | None = field(default=None, compare=False)  # bytes of files, messages of a topic, rows of a table
    state_rows: int = field(default=0, compare=False)
    state_bytes: int = field(default=0, compare=False)
    undelivered: int = field(default=0, compare=False)
    committed_at: str | None = field(default=None, compare=False)  # as text, so that stats with no watermark are JSON
    commit_seconds: float | None = field(default=None, compare=False)
    slot_bytes: int | None = field(default=None, compare=False)  # of PostgreSQL's log that the job's slots hold

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def keys(self) -> Any:
        """Return the names of its numbers. `streams`, `results` and a slot's are among them only if they apply."""
        absent = {"streams": len(self.streams) < 2, "results": not self.results, "slot_bytes": self.slot_bytes is None}
        return {name: None for name in vars(self) if not absent.get(name)}.keys()

    def measured(self, backlogs: dict[str, int | None], state_bytes: int) -> Stats:
        """Return the same with the gauges that a checkpoint does not record. `backlogs` go by the streams' names."""
        known = [backlog for backlog in backlogs.values() if backlog is not None]
        streams = {name: share | {"backlog": backlogs[name]} for name, share in self.streams.items()}
        return replace(self, streams=streams, backlog=sum(known) if known else None, state_bytes=state_bytes)


_COUNTS = ("rows_in", "late", "rejected", "no_time", "future", "bad_row", "tombstones")


@dataclass
class StreamProgress:
    name: str
    schema: Schema
    position: dict[str, Any] = field(default_factory=dict)
    clock: WatermarkState = field(default_factory=WatermarkState)
    counts: dict[str, int] = field(default_factory=dict)  # rows_in, tombstones, and each reason for leaving a row out
    backlog: int | None = None  # at its last commit, of a source that cannot be asked without the job's settings

    def count(self, name: str, more: int) -> None:
        self.counts[name] = self.counts.get(name, 0) + more

    @property
    def has_rows(self) -> bool:
        return bool(self.counts.get("rows_in"))

    @property
    def stats(self) -> dict[str, Any]:
        counts = dict.fromkeys(_COUNTS, 0) | self.counts
        counts["bad_row"] += counts.pop(FAILED, 0) + counts.pop(REFUSED, 0)
        rejected = sum(counts[reason] for reason in ("no_time", "future", "bad_row"))
        return counts | {"rejected": rejected, "watermark": self.clock.watermark}

    def to_record(self) -> Record:
        schema = {name: column.to_record() for name, column in self.schema.items()}
        return record_of(self, _STREAM_KEYS) | {"schema": schema, "clock": self.clock.to_record()}

    @staticmethod
    def from_record(record: Record) -> StreamProgress:
        schema = {name: Field.from_record(column) for name, column in record["schema"].items()}
        clock = WatermarkState.from_record(record["clock"])
        return StreamProgress(**fields_of(record, _STREAM_KEYS), schema=schema, clock=clock)


Cursors = dict[str, dict[str, int]]  # a few numbers for each operator or table


@dataclass
class Layout:
    """How state is split among shards. Two are equal if they put each row in the same one."""

    count: int
    tables: dict[str, str]  # for each that is split, SQL that follows its name and ends with a row's shard
    engine: str  # DuckDB's version, as its hash may change
    folder: str = field(default="", compare=False)
    epoch: int = field(default=0, compare=False)  # of the shards' last commit that counts


class Span(NamedTuple):
    """The results from number `start` up to `end`."""

    start: int
    end: int


@dataclass
class OutputProgress:
    """How far one output has come. Its results are numbered from 0 over its life."""

    name: str = ""  # for people, if it is a script's: its sink's address
    produced: int = 0
    delivered: int = 0
    delivery_rows: int | None = None  # the most in the next delivery, if the job sets that
    replaces_from: int | None = None  # this result and those after it take the place of all before
    provisional_from: int | None = None  # this result and those after it are provisional, in a sink that can be cut
    cuts: list[Span] = field(default_factory=list)  # void results, to be cut off the sink before it takes the next
    receipt: dict[str, Any] = field(default_factory=dict)  # what the sink needs to resume
    final_receipt: dict[str, Any] = field(default_factory=dict)  # the same from before its provisional results

    @property
    def provisional(self) -> list[Span]:
        """The results that a sink may have to cut off. A delivery has all of one span's kind, or none."""
        return self.cuts if self.provisional_from is None else [*self.cuts, Span(self.provisional_from, self.produced)]

    @property
    def stats(self) -> dict[str, int]:
        return {"rows_out": self.produced, "undelivered": self.produced - self.delivered}

    @staticmethod
    def from_record(record: Record) -> OutputProgress:
        fields = fields_of(record, _OUTPUT_KEYS)
        fields["cuts"] = [Span(*each) for each in fields["cuts"]]
        return OutputProgress(**fields)


@dataclass
class Progress:
    """How far a job has come."""

    streams: dict[str, StreamProgress]  # by key
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    batch: int = 0  # the number of the last batch in the state
    cursors: Cursors = field(default_factory=dict)
    state_rows: dict[str, int] = field(default_factory=dict)  # by table
    shards: Layout | None = None
    home: str | None = None  # the checkpoint's path at the last commit, which tells a copy of it
    outputs: dict[str, OutputProgress] = field(default_factory=dict)  # by id
    kept: dict[str, str] = field(default_factory=dict)  # for each table of a script, the stored one that has its rows
    rejects: int = 0
    committed_at: float | None = None  # in seconds since 1970
    commit_seconds: float | None = None  # how long the last batch took to commit
    sinks: dict[str, dict[str, Any]] = field(default_factory=dict)  # the receipt of each file of rejects

    @property
    def schemas(self) -> Schemas:
        return {key: stream.schema for key, stream in self.streams.items()}

    @property
    def has_rows(self) -> bool:
        return any(stream.has_rows for stream in self.streams.values())

    @property
    def has_named_streams(self) -> bool:
        return list(self.streams) != [SOURCE]

    @property
    def stats(self) -> Stats:
        shares = {stream.name: stream.stats for stream in self.streams.values()}
        totals = {name: sum(share[name] for share in shares.values()) for name in _COUNTS}
        least = min((share["watermark"] for share in shares.values() if share["watermark"]), default=None)
        committed = datetime.fromtimestamp(self.committed_at, UTC).isoformat() if self.committed_at else None
        logged = sorted(
            (each.position for each in self.streams.values() if "slot" in each.position), key=lambda at: at["lsn"]
        )
        slots = {position["slot"]: position["slot_bytes"] or 0 for position in logged}  # each as it was last seen
        return Stats(
            **totals,
            rows_out=sum(each.produced for each in self.outputs.values()),
            results={name: {"rows": self.state_rows.get(table, 0)} for name, table in self.kept.items()}
            | {each.name: each.stats for each in self.outputs.values() if each.name},
            watermark=least,
            streams=shares,
            state_rows=sum(self.state_rows.values()),
            undelivered=sum(each.produced - each.delivered for each in self.outputs.values()),
            committed_at=committed,
            commit_seconds=self.commit_seconds,
            slot_bytes=sum(slots.values()) if slots else None,
        )

    @property
    def has_produced(self) -> bool:
        return any(output.produced for output in self.outputs.values())

    def cursors_of(self, operators: Collection[str]) -> Cursors:
        """Return the cursors of some operators and of their tables."""
        return {
            name: each
            for name, each in self.cursors.items()
            if name in operators or name.rpartition("_")[0] in operators
        }

    def without(self, operators: Collection[str]) -> Progress:
        """Return the same without the cursors of some operators."""
        gone = self.cursors_of(operators)
        return replace(self, cursors={name: each for name, each in self.cursors.items() if name not in gone})

    def copy(self) -> Progress:
        """Return a copy that does not change with this.

        It shares each clock, schema and entry of a position, as those are only ever replaced.
        """
        shared: dict[int, Any] = {}
        for each in self.streams.values():
            shared |= {id(each.position): dict(each.position), id(each.clock): each.clock, id(each.schema): each.schema}
        return copy.deepcopy(self, shared)

    def dumps(self) -> str:
        record = record_of(self, _KEYS) | {
            "streams": {key: stream.to_record() for key, stream in self.streams.items()},
            "outputs": {name: record_of(each, _OUTPUT_KEYS) for name, each in self.outputs.items()},
            "home": self.home,
            "shards": self.shards and record_of(self.shards, _LAYOUT_KEYS),
        }
        return json.dumps(record)

    @staticmethod
    def from_record(record: Record) -> Progress:
        return Progress(
            streams={key: StreamProgress.from_record(stream) for key, stream in record["streams"].items()},
            home=record.get("home"),
            shards=record["shards"] and Layout(**fields_of(record["shards"], _LAYOUT_KEYS)),
            outputs={name: OutputProgress.from_record(each) for name, each in record["outputs"].items()},
            **fields_of(record, _KEYS),
        )
