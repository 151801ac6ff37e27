"""What makes a checkpoint one job's."""

from __future__ import annotations

import difflib
import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..duck.tokens import normalized
from ..errors import UbikError
from ..formats.changes import APPENDS, KEY, ChangeFormat
from .progress import RESULT
from .records import Record, fields_of, record_of

_WAY_OUT = "Run the job as it was, or give this one its own checkpoint."
_KEYS = (
    *("sql", "sources", "is_script", "relation", "aggregates", "tables", "state_ttl"),
    *("overs_by_time", "shares_ctes", "by_whole_keys", "provisional", "steps", "incomplete", "changes"),
)
_DESTINATION_KEYS = ("to", "emit", "emit_given", "to_key", "sink_from", "earlier")


class Step(NamedTuple):
    """An operator that has state."""

    fingerprint: str
    columns: tuple[str, ...]  # the ids of those that it stores, which tell apart steps with one fingerprint


Steps = Mapping[str, Step]  # by the operator's id


@dataclass(frozen=True)
class Destination:
    """Where one output goes, and in what form."""

    to: str | None = None
    emit: str = "final"
    emit_given: bool = False
    to_key: tuple[str, ...] = ()  # in lower case, if `to` is a topic
    sink_from: int = 0  # the number of the first result that went to `to`
    earlier: tuple[int, ...] = ()  # the same for each sink that it had before

    def changes(self, stored: Destination, *, evolves: bool) -> Iterator[tuple[str, object, object]]:
        if not (evolves or is_same_place(stored.to, self.to)):
            yield "to", stored.to, self.to
        if stored.to_key != self.to_key and is_same_place(stored.to, self.to):
            yield "to_key", ", ".join(stored.to_key) or None, ", ".join(self.to_key) or None
        if stored.emit != self.emit and (self.emit_given or stored.emit_given):
            yield "emit", stored.emit, self.emit


@dataclass(frozen=True)
class Job:
    """What must stay the same from run to run."""

    sql: str
    sources: dict[str, str]  # by stream
    outputs: Mapping[str, Destination]  # by id, in the script's order
    is_script: bool  # it has tables or copies
    relation: bool
    aggregates: dict[str, int]  # the versions of users' aggregates
    tables: dict[str, dict[str, str]]  # their columns, so that the query can be planned without them; these may change
    state_ttl: int | None = None
    changes: Mapping[str, ChangeFormat] = field(default_factory=dict)  # of the streams for which that is said
    # How it was planned. A job keeps the plan that its state was made by.
    overs_by_time: bool = True
    shares_ctes: bool = True
    by_whole_keys: bool = False  # streams are joined in pairs, and a change runs its key or group again, as shards need
    provisional: bool = False  # some run was to end with provisional results
    steps: Steps = field(default_factory=dict)
    incomplete: dict[str, list[str]] = field(default_factory=dict)  # by aggregate, calls that missed some groups' rows

    def to_record(self) -> Record:
        outputs = {name: record_of(each, _DESTINATION_KEYS) for name, each in self.outputs.items()}
        return record_of(self, _KEYS) | {"outputs": outputs}

    @staticmethod
    def from_record(record: Record) -> Job:
        fields = fields_of(record, _KEYS)
        fields["steps"] = {name: Step(own, tuple(columns)) for name, (own, columns) in fields["steps"].items()}
        fields["changes"] = {name: ChangeFormat(kind, tuple(key)) for name, (kind, key) in fields["changes"].items()}
        outputs = {
            name: Destination(
                **fields_of(each | {key: tuple(each.get(key, ())) for key in ("to_key", "earlier")}, _DESTINATION_KEYS)
            )
            for name, each in record["outputs"].items()
        }
        return Job(**fields, outputs=outputs)

    @property
    def result(self) -> Destination:
        """That of the job's own result. A script may have none."""
        return self.outputs.get(RESULT, Destination())

    def with_output(self, name: str, **changes: Any) -> Job:
        return replace(self, outputs={**self.outputs, name: replace(self.outputs[name], **changes)})

    def emitting_as(self, other: Job) -> Job:
        """Return the same with the `emit` that another has for each output."""
        emits = {name: replace(each, emit=other.outputs.get(name, each).emit) for name, each in self.outputs.items()}
        return replace(self, outputs=emits)

    def with_ids_of(self, stored: Job, renewed: Collection[str] = ()) -> Job:
        """Return the same with each copy under the id that a stored job has for its sink, or else under an unused one.

        A copy to one of the `renewed` addresses counts as new.
        """
        unused = (name for number in itertools.count(1) if (name := copy_id(number)) not in stored.outputs)
        copies = {name: each for name, each in stored.outputs.items() if name != RESULT and each.to not in renewed}

        def known(own: Destination) -> str:
            return next((name for name, each in copies.items() if is_same_place(each.to, own.to)), "") or next(unused)

        outputs = {RESULT if name == RESULT else known(each): each for name, each in self.outputs.items()}
        continued = {
            name: replace(each, sink_from=old.sink_from, earlier=old.earlier)
            if (old := stored.outputs.get(name))
            else each
            for name, each in outputs.items()
        }
        return replace(self, outputs=continued)

    def has_query_of(self, other: Job) -> bool:
        return other.sql == self.sql or normalized(other.sql) == normalized(self.sql)

    def difference(self, stored: Job, *, evolves: bool = False) -> str:
        """Return how it differs from a stored job, if it does. If it `evolves`, only in what can never change."""
        changes = (
            (what, *("absent" if each is None else repr(each) for each in pair))
            for what, *pair in self._changes(stored, evolves)
        )
        edits = (
            [] if evolves or self.has_query_of(stored) else [f"the query has changed: {_edits(stored.sql, self.sql)}"]
        )
        return "; ".join([*edits, *(f"{what} was {old} and is now {new}" for what, old, new in changes)])

    def _changes(self, stored: Job, evolves: bool) -> Iterator[tuple[str, object, object]]:
        for key in stored.sources | self.sources:
            old, new = stored.sources.get(key), self.sources.get(key)
            may_move = evolves and ((old and new) or self.is_script or stored.is_script)
            if not (may_move or is_same_place(old, new)):
                yield f"the stream {key}" if key else "the source", old, new
            was, now = (_described(job.changes.get(key, APPENDS)) for job in (stored, self))
            if old and new and was != now:
                yield f"the changelog of {key or 'the source'}", was, now
        for name, output in self.outputs.items():
            if name in stored.outputs:
                yield from output.changes(stored.outputs[name], evolves=evolves)
            elif not evolves and self.has_query_of(stored):  # a relative path, from another folder
                yield "the sink of a copy", None, output.to
        if stored.state_ttl != self.state_ttl:
            yield "state_ttl", _seconds(stored.state_ttl), _seconds(self.state_ttl)
        if stored.relation != self.relation:
            yield "being a ubik_stream relation", stored.relation, self.relation
        before, after = stored.aggregates, self.aggregates
        compared = before.keys() & after.keys() if evolves else before.keys() | after.keys()
        if any(before.get(name) != after.get(name) for name in compared):
            yield "the aggregates' version", before, after


def _edits(old: str, new: str) -> str:
    """Return the words in which two texts differ, marked as wdiff does, each with a few of those around it."""
    before, after = old.split(), new.split()

    def marked(kind: str, start: int, end: int, new_start: int, new_end: int) -> str:
        gone, added = " ".join(before[start:end]), " ".join(after[new_start:new_end])
        return gone if kind == "equal" else (gone and f"[-{gone}-]") + (added and f"{{+{added}+}}")

    groups = difflib.SequenceMatcher(None, before, after).get_grouped_opcodes()
    return " ... ".join(" ".join(marked(*each) for each in group) for group in groups) or "in the spaces of a text"


def copy_id(number: int) -> str:
    return f"copy_{number}"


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
