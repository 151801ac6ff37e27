"""What makes a checkpoint one job's."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ..duck.tokens import normalized
from ..errors import UbikError
from ..formats.changes import APPENDS, KEY, ChangeFormat
from .records import Record, fields_of, record_of

_WAY_OUT = "Run the job as it was, or give this one its own checkpoint."
_KEYS = (
    *("sql", "sources", "to", "emit", "emit_given", "relation", "aggregates", "tables", "state_ttl", "sink_from"),
    *("overs_by_time", "shares_ctes", "by_whole_keys", "provisional", "steps", "incomplete", "changes", "to_key"),
)


class Step(NamedTuple):
    """An operator that has state."""

    fingerprint: str
    columns: tuple[str, ...]  # the ids of those that it stores, which tell apart steps with one fingerprint


Steps = Mapping[str, Step]  # by the operator's id


@dataclass(frozen=True)
class Job:
    """What must stay the same from run to run."""

    sql: str
    sources: dict[str, str]  # by stream
    to: str | None
    emit: str
    emit_given: bool
    relation: bool
    aggregates: dict[str, int]  # the versions of users' aggregates
    tables: dict[str, dict[str, str]]  # their columns, so that the query can be planned without them; these may change
    state_ttl: int | None = None
    changes: Mapping[str, ChangeFormat] = field(default_factory=dict)  # of the streams for which that is said
    to_key: tuple[str, ...] = ()  # in lower case, if `to` is a topic
    sink_from: int = 0  # the number of the first result that went to `to`
    # How it was planned. A job keeps the plan that its state was made by.
    overs_by_time: bool = True
    shares_ctes: bool = True
    by_whole_keys: bool = False  # streams are joined in pairs, and a change runs its key or group again, as shards need
    provisional: bool = False  # some run was to end with provisional results
    steps: Steps = field(default_factory=dict)
    incomplete: dict[str, list[str]] = field(default_factory=dict)  # by aggregate, calls that missed some groups' rows

    def to_record(self) -> Record:
        return record_of(self, _KEYS)

    @staticmethod
    def from_record(record: Record) -> Job:
        fields = fields_of(record, _KEYS)
        fields["steps"] = {name: Step(own, tuple(columns)) for name, (own, columns) in fields["steps"].items()}
        fields["changes"] = {name: ChangeFormat(kind, tuple(key)) for name, (kind, key) in fields["changes"].items()}
        fields["to_key"] = tuple(fields["to_key"])
        return Job(**fields)

    def has_query_of(self, other: Job) -> bool:
        return other.sql == self.sql or normalized(other.sql) == normalized(self.sql)

    def difference(self, stored: Job, *, evolves: bool = False) -> str:
        """Return how it differs from a stored job, if it does. If it `evolves`, only in what can never change."""
        changes = (
            (what, *("absent" if each is None else repr(each) for each in pair))
            for what, *pair in self._changes(stored, evolves)
        )
        return "; ".join(f"{what} was {old} and is now {new}" for what, old, new in changes)

    def _changes(self, stored: Job, evolves: bool) -> Iterator[tuple[str, object, object]]:
        if not (evolves or self.has_query_of(stored)):
            yield "the query", stored.sql, self.sql
        for key in stored.sources | self.sources:
            old, new = stored.sources.get(key), self.sources.get(key)
            may_move = evolves and old and new
            if not (may_move or is_same_place(old, new)):
                yield f"the stream {key}" if key else "the source", old, new
            was, now = (_described(job.changes.get(key, APPENDS)) for job in (stored, self))
            if old and new and was != now:
                yield f"the changelog of {key or 'the source'}", was, now
        if not (evolves or is_same_place(stored.to, self.to)):
            yield "to", stored.to, self.to
        if stored.to_key != self.to_key and is_same_place(stored.to, self.to):
            yield "to_key", ", ".join(stored.to_key) or None, ", ".join(self.to_key) or None
        if stored.emit != self.emit and (self.emit_given or stored.emit_given):
            yield "emit", stored.emit, self.emit
        if stored.state_ttl != self.state_ttl:
            yield "state_ttl", _seconds(stored.state_ttl), _seconds(self.state_ttl)
        if stored.relation != self.relation:
            yield "being a ubik_stream relation", stored.relation, self.relation
        before, after = stored.aggregates, self.aggregates
        compared = before.keys() & after.keys() if evolves else before.keys() | after.keys()
        if any(before.get(name) != after.get(name) for name in compared):
            yield "the aggregates' version", before, after


def _described(changes: ChangeFormat) -> str:
    return changes.kind + (f" by {', '.join(changes.key).lower()}" if changes.key not in ((), (KEY,)) else "")


def _seconds(micros: int | None) -> str | None:
    return None if micros is None else f"{micros / 1e6:g} seconds"


def is_same_place(first: str | None, second: str | None) -> bool:
    """Return whether two addresses are one, whatever their brokers. A topic's id tells one cluster from another."""
    return len({place and re.sub(r"^kafka://[^/]+", "kafka://", place) for place in (first, second)}) == 1


def mismatch(path: str | None, difference: str, advice: str = "") -> UbikError:
    message = f"The checkpoint {path} belongs to another job: {difference}."
    return UbikError("CHECKPOINT_JOB_MISMATCH", message, f"{_WAY_OUT} {advice}".rstrip())


class Refusal(UbikError):
    """A change that `evolve` cannot take."""

    def __init__(self, path: str | None, reason: str, hint: str = _WAY_OUT) -> None:
        super().__init__("CHECKPOINT_JOB_MISMATCH", f"The checkpoint {path} cannot take this change: {reason}.", hint)
        self.reason = f"{reason}."
