"""When a job's result is given and how it is encoded, from `emit`, `follow` and the sink."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from .. import durability
from ..checkpoint.progress import Progress
from ..connectors.sink import Revision
from ..duck.engine import integers
from ..duck.quoting import fold
from ..duck.results import OP, Results
from ..errors import UbikError
from ..operators.encoders import Changelog
from ..options import Options
from ..plan.node import Properties
from ..plan.output import Encoding, Mode, Pace, Plan


@dataclass(frozen=True)
class Emission:
    planned: Plan  # the query's one plan
    options: Options
    is_relation: bool  # a ubik_stream with a checkpoint
    into_table: bool
    stored_emit: str | None  # of the job's earlier runs

    @property
    def _result(self) -> Properties:
        return self.planned.result.properties

    @property
    def changes(self) -> bool:
        """Whether later rows can revise the result."""
        return self._result.changes

    @functools.cached_property
    def emit(self) -> str:
        if self.options.emit or self.stored_emit == "changes":
            return self.options.emit or "changes"
        if not (self.options.follow and self.changes):
            return "final"
        return "changes" if self._objection_to_updates else "updates"

    @property
    def _objection_to_updates(self) -> Exception | None:
        return durability.objection_to_updates(self.planned, retains=self.retains, into_table=self.into_table)

    @functools.cached_property
    def plan(self) -> Plan:
        """The plan with its result in the job's `Mode`."""
        plan = self.planned.emitting(self._mode())
        names = set(map(fold, plan.result.names))
        if self.has_op and OP in names:
            message = f"The result has a column {OP}, and emit='changes' puts its own first."
            raise UbikError("BIND_ERROR", message, f"Give yours another name, or leave it out with * EXCLUDE ({OP}).")
        if self.into_table and plan.result.retracts and plan.result.key_columns is None and "rowid" in names:
            message = "The result has a column rowid, which hides the one by which a table's rows are deleted."
            raise UbikError("BIND_ERROR", message, "Give it another name.")
        return plan

    def _mode(self) -> Mode:
        result, options, planned = self._result, self.options, self.planned
        if self.emit == "changes":
            if result.flush_only:
                raise result.flush_only
            return Mode(Pace.BATCH, Encoding.CHANGELOG if result.upsert else Encoding.ROWS) if self.changes else Mode()
        if self.updates and (objection := self._objection_to_updates):
            raise objection
        if options.follow:
            durability.check_following(planned)
        if self.emits_whole:
            remembers = Encoding.NEW_ROWS if options.checkpoint else Encoding.ROWS
            return Mode(Pace.WHOLE, Encoding.REPLACEMENT if self.into_table else remembers)
        # A table must lose a group that stops passing HAVING.
        may_retract = result.upsert or (self.updates and planned.result.places(result.unique_key) is not None)
        encoding = Encoding.CHANGELOG if self.into_table and result.drops_groups and may_retract else Encoding.ROWS
        return Mode(Pace.EARLY if self.updates and (options.follow or not self.is_relation) else Pace.FLUSH, encoding)

    @property
    def updates(self) -> bool:
        return self.emit == "updates" and bool(self.planned.aggregate or self._result.blocking)

    @property
    def revises(self) -> bool:
        """Whether a batch may give results that take the place of earlier ones."""
        return self.updates or self.plan.result.retracts

    @property
    def retains(self) -> bool:
        """Whether results stay in the checkpoint once they are delivered."""
        if not self.is_relation:
            return False
        is_live = "changes" in (self.options.emit, self.stored_emit) or (self.options.follow and self._result.blocking)
        if is_live and self.changes:
            return not self._result.upsert  # as under a mere ORDER BY, no operator keeps the rows
        return bool(self.planned.window or not self.planned.aggregate)

    @property
    def emits_whole(self) -> bool:
        """Whether the result is computed all at once, at a flush."""
        plan = self.planned
        has_subtotals = plan.aggregate and len(plan.aggregate.groups.sets) > 1
        is_unkeyed = plan.aggregate and not plan.window and (plan.result.key_columns is None or has_subtotals)
        return self.emit != "changes" and bool(self._result.blocking or (is_unkeyed and self.into_table))

    @property
    def replacement_keys(self) -> tuple[int, ...] | None:
        """The columns by which a result takes the place of an earlier one, if it may."""
        is_revised = self.revises or not (self.plan.window or self.emits_whole)
        return self.plan.result.key_columns if is_revised else None

    @property
    def revision(self) -> Revision:
        if self.replacement_keys is not None:
            return Revision.BY_KEY
        return Revision.BY_ROW if self.plan.result.retracts else Revision.NONE

    @property
    def has_op(self) -> bool:
        """Whether a reader gets changes. A relation that is not followed gives the result as it stands."""
        return self.emit == "changes" and (self.options.follow or not self.is_relation)

    @functools.cached_property
    def heading(self) -> Results:
        """The columns that a reader gets, with no rows."""
        empty = Results.none(self.plan.result.names, self.plan.result.types)
        return empty.with_op(integers([])) if self.has_op else empty

    @property
    def turns_to_changes(self) -> bool:
        """Whether earlier runs had another `emit`."""
        return self.emit == "changes" and self.stored_emit not in (None, "changes")

    def restates(self, progress: Progress) -> bool:
        """Return whether a run begins with the whole result: for a followed relation, or if it has just become live."""
        begins_to_retract = self.plan.result.retracts and not progress.cursors.get(Changelog.name) and progress.produced
        return bool(
            self.turns_to_changes or begins_to_retract or (self.is_relation and self.revises and self.options.follow)
        )

    def check_continues(self, checkpoint: str | None) -> None:
        """Refuse to go on from a plain result with its changes, which only a table or a relation can take."""
        if self.turns_to_changes and not (self.into_table or self.is_relation):
            message = (
                f"The checkpoint {checkpoint} belongs to a job with emit='{self.stored_emit}'. With follow this query "
                f"emits changes, and its results would gain a column {OP} or tombstones."
            )
            hint = (
                "Start over with a new checkpoint and sink, and give emit='changes' (--emit changes) from the first "
                "run on. Or send the results to a table."
            )
            raise UbikError("CHECKPOINT_JOB_MISMATCH", message, hint)
