"""Gives each operator its id. One that has state keeps the id under which a checkpoint has its fingerprint."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence

from ..checkpoint.identity import Step, Steps
from ..operators.base import Operator
from .lineage import Lineage


def fingerprint(inputs: Sequence[Lineage], definition: Lineage) -> str:
    """Return what identifies an operator's state: the rows that it takes, and what it makes of them."""
    return f"{Lineage.of('inputs', *inputs).digest}.{definition.digest}"


def step_of(operator: Operator) -> Step:
    ids = {column.id for table in operator.tables() for column in table.columns if column.id}
    return Step(operator.fingerprint, tuple(sorted(ids)))


class Names:
    def __init__(self, stored: Steps) -> None:
        """Twins, which are steps with one fingerprint, are handed out in the order of `stored`."""
        self._taken = set(stored)
        self._waiting = collections.defaultdict[str, list[str]](list)
        for name, step in stored.items():
            self._waiting[step.fingerprint].append(name)

    def new(self, kind: str, fingerprint: str = "") -> str:
        if waiting := self._waiting.get(fingerprint):
            return waiting.pop(0)
        name = next(name for number in itertools.count(1) if (name := f"{kind}_{number}") not in self._taken)
        self._taken.add(name)
        return name


def has_twins(steps: Steps) -> bool:
    return len({step.fingerprint for step in steps.values()}) < len(steps)


def by_number(steps: Steps) -> Steps:
    return dict(sorted(steps.items(), key=lambda step: int(step[0].rpartition("_")[2])))


def rematched(stored: Steps, planned: Steps) -> Steps:
    """Return the stored steps in the order that gives each twin of a plan the one with most of its columns.

    The plan has had them in their present order.
    """
    pairs = [
        (-len({*step.columns} & {*old.columns}), len(old.columns), name != old_name, name, old_name)
        for name, step in planned.items()
        for old_name, old in stored.items()
        if name in stored and step.fingerprint == old.fingerprint
    ]
    chosen: dict[str, str] = {}
    for *_, name, old_name in sorted(pairs):
        if name not in chosen and old_name not in chosen.values():
            chosen[name] = old_name
    return {chosen[name]: stored[chosen[name]] for name in stored if name in chosen} | dict(stored)
