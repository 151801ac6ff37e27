"""When a job emits, and whether it retracts."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

from .. import durability
from ..operators.aggregate import Trigger
from ..options import Options
from ..planner.builder import Liveness
from ..planner.plan import Plan


@dataclass(frozen=True)
class Emission:
    waiting: Plan  # the query's plan, with all that needs the whole result waiting for a flush
    live: Callable[[Liveness], Plan]
    options: Options
    is_relation: bool  # a ubik_stream with a checkpoint
    into_table: bool
    stored_emit: str | None  # of the job's earlier runs

    @functools.cached_property
    def emit(self) -> str:
        if self.options.emit or self.stored_emit == "changes":
            return self.options.emit or "changes"
        if not (self.options.follow and self.waiting.changes):
            return "final"
        return "changes" if self._objection_to_updates else "updates"

    @property
    def _objection_to_updates(self) -> Exception | None:
        return durability.objection_to_updates(self.waiting, retains=self.retains, into_table=self.into_table)

    @functools.cached_property
    def plan(self) -> Plan:
        """The one that runs."""
        waiting, options = self.waiting, self.options
        if self.emit == "changes":
            return self.live(Liveness.ALL) if waiting.changes else waiting
        if self.updates and (objection := self._objection_to_updates):
            raise objection
        if options.follow:
            durability.check_following(waiting)
        if self.emits_whole:
            return waiting.recomputed(
                replaces=self.into_table, remembers=bool(options.checkpoint) and not self.into_table
            )
        is_eager = self.updates and (options.follow or not self.is_relation)
        return self._mirrored.triggered(Trigger.ON_CHANGE if is_eager else Trigger.ON_CLOSE)

    @property
    def _mirrored(self) -> Plan:
        """A table must lose a group that stops passing HAVING."""
        waiting = self.waiting
        if not (self.into_table and waiting.drops_groups and (self.updates or not waiting.window)):
            return waiting
        live = self.live(Liveness.GROUPS)
        return waiting if waiting.window and live.key_columns is None else live

    @property
    def updates(self) -> bool:
        return self.emit == "updates" and bool(self.waiting.aggregate)

    @property
    def retains(self) -> bool:
        """Whether results stay in the checkpoint once they are delivered."""
        is_live = "changes" in (self.options.emit, self.stored_emit) or (
            self.options.follow and bool(self.waiting.waits)
        )
        is_final = bool(self.waiting.window or not self.waiting.aggregate)
        return self.is_relation and is_final and not (is_live and self.waiting.changes)

    @property
    def emits_whole(self) -> bool:
        """Whether the result is computed all at once, at a flush."""
        plan = self.waiting
        has_subtotals = plan.aggregate and len(plan.aggregate.groups.sets) > 1
        is_unkeyed = plan.aggregate and not plan.window and (plan.key_columns is None or has_subtotals)
        return self.emit != "changes" and bool(plan.waits or (is_unkeyed and self.into_table))

    @property
    def replacement_keys(self) -> tuple[int, ...] | None:
        """The columns by which a result takes the place of an earlier one, if it may."""
        is_revised = self.plan.retracts or self.updates or not (self.plan.window or self.emits_whole)
        return self.plan.key_columns if is_revised else None
