"""Which of an aggregate's stored columns give the state of its new calls."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ..checkpoint import manifest
from ..checkpoint.identity import Refusal
from ..checkpoint.manifest import Manifest, StateTable
from ..checkpoint.store import Store
from ..operators.aggregate import GroupAggregate
from ..operators.groups import Groups, Measure
from ..plan import lineage
from ..plan.output import Plan
from ..udaf.interface import Part

_ARGUMENT = re.compile(r"\b__a(\d+)\b")
Place = tuple[int, str]  # the number of an aggregate's table, and a column of that


def aggregate_named(plan: Plan, name: str) -> GroupAggregate:
    return next(each for each in plan.operators(GroupAggregate) if each.name == name)


def _sources(groups: Groups, measure: Measure) -> dict[Place, str]:
    """Return what each column of a call's state is computed from. Columns that agree in that hold the same values."""
    return {
        (table, name): _ARGUMENT.sub(lambda found: groups.arguments[int(found[1])], repr(source))
        for part, (table, names) in zip(measure.aggregate.parts(measure.feed), groups.places(measure), strict=True)
        for name, source in zip(names or [""], _column_sources(part), strict=True)
    }


def _column_sources(part: Part) -> list[object]:
    if not part.is_flat:
        return [(part, name) for name in part.names or [""]]
    updates = [column.update for column in part.columns]
    return [(column.update, column.merge.format(*updates)) for column in part.columns]


class _StoredState(NamedTuple):
    places: dict[str, Place]  # by what each is computed from
    flag: str | None  # if only some groups have this state, the column that says which


def _stored_state(aggregate: GroupAggregate) -> list[_StoredState]:
    """Return the state of all complete calls together, and then each incomplete call's."""
    complete, incomplete = _StoredState({}, None), []
    for measure in aggregate.groups.measures:
        places = {source: place for place, source in _sources(aggregate.groups, measure).items()}
        if flag := aggregate.groups.flags.get(measure.id):
            incomplete.append(_StoredState(places, flag))
        else:
            complete.places.update(places)
    return [complete, *incomplete]


@dataclass(frozen=True)
class AggregateChange:
    """One aggregate step, before and after. A call is known by its id."""

    old: GroupAggregate
    new: GroupAggregate
    origins: dict[Place, Place]  # for each new column of state, the old one that has its values
    flags: dict[str, str]  # for each call that was incomplete already, the old column that says for which groups
    lacking: list[str]  # the calls for which the open groups have no state
    can_replay: bool

    @staticmethod
    def of(store: Store, before: Plan, after: Plan, name: str, *, can_read_again: bool) -> AggregateChange:
        old, new = aggregate_named(before, name), aggregate_named(after, name)
        stored = _stored_state(old)
        first = manifest.source_of(old.tables()[0], store.manifest)
        has_groups = bool(first and store.progress.state_rows.get(first.name))
        origins, flags, lacking = dict[Place, Place](), dict[str, str](), list[str]()
        for measure in new.groups.measures if has_groups else ():
            wanted = _sources(new.groups, measure)
            state = next((each for each in stored if each.places.keys() >= set(wanted.values())), None)
            if state is None:
                lacking.append(measure.id)
                continue
            origins |= {place: state.places[source] for place, source in wanted.items()}
            if state.flag:
                flags[measure.id] = state.flag
        # Only the source's own order is numbered alike each time that it is read.
        has_own_order = any(each.aggregate.uses_order and each.feed.position == "__p" for each in new.groups.measures)
        can_replay = bool(lacking) and not has_own_order and can_read_again
        return AggregateChange(old, new, origins, flags, lacking, can_replay)

    @property
    def name(self) -> str:
        return self.new.name

    @property
    def incomplete(self) -> list[str]:
        return [*self.flags, *self.lacking]

    def carried(self, plan: Plan, stored: Manifest) -> Iterator[StateTable]:
        """Yield the stored tables, in the terms of a plan that knows which calls are `incomplete`."""
        new = aggregate_named(plan, self.name)
        (first, *others), groups = new.tables(), new.groups
        pairs = {name: name for name in groups.own_columns}
        pairs |= {name: origin for (table, name), (_, origin) in self.origins.items() if table == 0}
        pairs |= {groups.flags[call]: flag for call, flag in self.flags.items()}
        constants = {groups.flags[call]: "false" for call in self.lacking}
        yield from manifest.relabelled(stored, self.old.tables()[0], first, pairs, constants)
        tables = {table: origin for (table, _), (origin, _) in self.origins.items()}
        for number, table in enumerate(others, 1):
            if number in tables:
                alike = {column.name: column.name for column in table.columns}
                yield from manifest.relabelled(stored, self.old.tables()[tables[number]], table, alike)

    def refuse_partial_numbers(self, plan: Plan, path: str | None) -> None:
        """Refuse a plan in which a later step would skip the NULLs of an incomplete call, and give a number that looks whole."""
        result = plan.result.properties
        for measure in (each for each in self.new.groups.measures if each.id in self.incomplete):
            if lineage.makes_answer_of_null(measure.id, result.rows, (column.lineage for column in result.columns)):
                raise Refusal(
                    path, f"{measure.text} is unknown for some groups of {self.name}, and a later step needs them all"
                )

    def texts(self, calls: list[str]) -> list[str]:
        return [measure.text for measure in self.new.groups.measures if measure.id in calls]

    def describe(self) -> Iterator[str]:
        before, now = ({measure.id: measure.text for measure in each.groups.measures} for each in (self.old, self.new))
        yield from (f"{self.name} drops {text}" for call, text in before.items() if call not in now)
        for call, text in now.items():
            if call in self.lacking and self.can_replay:
                yield f"{self.name} gains {text}, by reading the source again"
            elif call in self.incomplete:
                yield f"{self.name} gives NULL for {text} in the groups that were open when it was added"
            elif call not in before:
                yield f"{self.name} gains {text}, from the state that it has"
