"""When an output is given and how it is encoded, from `emit`, `follow` and the sink."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from .. import durability
from ..checkpoint.identity import Job
from ..checkpoint.manifest import Manifest
from ..checkpoint.progress import RESULT, Progress
from ..connectors.schemes import parse_target
from ..connectors.sink import Revision, Target
from ..duck.engine import integers
from ..duck.quoting import fold, places_of
from ..duck.results import OP, Results
from ..errors import UbikError, unsupported
from ..operators.changelog import Changelog
from ..options import Options
from ..plan.node import Properties
from ..plan.output import Amendment, Mode, Output, Pace, Plan


@dataclass(frozen=True)
class Emission:
    planned: Plan  # the part of the job's one plan that gives the output
    options: Options
    is_relation: bool  # a ubik_stream with a checkpoint
    target: Target | None
    stored_emit: str | None  # of the job's earlier runs
    is_provisional: bool  # this run or an earlier one ends with provisional results
    place: str = ""  # of its statement in a script

    @staticmethod
    def of_stored(planned: Plan, job: Job, name: str, options: Options) -> Emission:
        """Return an output's emission as a checkpoint's own job ran it."""
        own = job.outputs[name]
        options = replace(options, emit=own.emit if own.emit_given else None, follow=own.emit == "updates")
        target = parse_target(own.to) if own.to else None
        return Emission(planned.only(name), options, job.relation and name == RESULT, target, own.emit, job.provisional)

    @property
    def name(self) -> str:
        return self.planned.result.name

    @property
    def output(self) -> Output:
        return self.plan.result

    @property
    def own_tables(self) -> Manifest:
        """The tables of its results: as they were given, and on their way out."""
        return (*self.output.tables(), *(self.changelog.tables() if self.changelog else ()))

    @property
    def changelog(self) -> Changelog | None:
        return next(iter(self.plan.operators(Changelog)), None)

    @property
    def into_table(self) -> bool:
        return bool(self.target and self.target.is_table)

    @property
    def _is_mirrored(self) -> bool:
        """Whether the sink can take a row back: a table, or a topic if the result has a key."""
        return bool(self.target and not self.target.only_appends(self.planned.result.places(self._result.unique_key)))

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
        if self.planned.is_script and self.changes and self._is_mirrored:  # its steps are live in any case
            return "changes"
        never_gives_whole = self.changes and self.options.flush is False and not self.options.follow
        if self.options.early and (never_gives_whole or not self.into_table):
            return "changes"
        if not (self.options.follow and self.changes):
            return "final"
        # A job that began with updates goes on with them, and a mirror gets its deletes under either `emit`.
        keeps_layout = self.stored_emit == "updates" or (self.stored_emit and self._is_mirrored)
        needs_deletes = self._result.loses_groups and not keeps_layout
        return "changes" if needs_deletes or self._objection_to_updates else "updates"

    @property
    def keeps_default(self) -> bool:
        """Whether emit='updates' only overrules the `changes` that following would choose for a stored job."""
        return bool(self.stored_emit == "final" and self.options.follow and self.updates and self._result.loses_groups)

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
        deletes = plan.result.retracts or plan.result.mode.amendment is Amendment.RETRACT
        if self.into_table and deletes and plan.result.key_columns is None and "rowid" in names:
            message = "The result has a column rowid, which hides the one by which a table's rows are deleted."
            raise UbikError("BIND_ERROR", message, "Give it another name.")
        return plan

    def _mode(self) -> Mode:
        mode = Mode(pace := self._pace(), self._retracts(pace))
        return replace(mode, amendment=self._amendment(mode))

    def _pace(self) -> Pace:
        if self.options.early and self.emit != "changes" and not self.into_table:
            message = f"early corrects what it has given, and emit='{self.emit}' takes nothing back."
            raise UbikError("USAGE", message, "Use emit='changes', or send the results to a table.")
        if self._result.flush_only and (self.emit == "changes" or self.planned.is_script):
            raise self._result.flush_only
        if self.planned.is_script and self.updates and not self.changes:
            message = (
                "In a script, other results may share a window, so emit='updates' cannot give it while it is open."
            )
            raise unsupported(message, "Use early=True (--early), or run the query as a job of its own.")
        if self.emit == "changes":
            return Pace.BATCH if self.changes else Pace.FLUSH
        if self.updates and (objection := self._objection_to_updates):
            raise objection
        if self.options.follow:
            durability.check_following(self.planned)
        if self.emits_whole:
            return Pace.WHOLE
        return Pace.EARLY if self.updates and (self.options.follow or not self.is_relation) else Pace.FLUSH

    def _retracts(self, pace: Pace) -> bool:
        result = self._result
        if pace in (Pace.WHOLE, Pace.BATCH):
            return pace is Pace.BATCH and bool(result.upsert)
        has_key = result.upsert or (self.updates and self.planned.result.places(result.unique_key) is not None)
        return bool(has_key) and (self._mirrors_having or (self.is_provisional and self._has_waiting_input))

    @property
    def _mirrors_having(self) -> bool:
        """Whether the sink must lose a group that stops passing HAVING. A topic does unless the user asks for updates."""
        if self.into_table:
            return self._result.drops_groups
        may_send_tombstones = bool(self.options.checkpoint) and self.options.emit != "updates"
        return self._is_mirrored and self._result.loses_groups and may_send_tombstones

    @property
    def _has_waiting_input(self) -> bool:
        """Whether rows wait for a watermark on their way to the result's aggregate, which so has provisional input."""
        return any(each.waits for each in self.planned.graph.operators if each is not self.planned.aggregate)

    def _amendment(self, mode: Mode) -> Amendment:
        if mode.pace is Pace.WHOLE and self.into_table:
            return Amendment.REPLACE
        if not (self.options.checkpoint if mode.pace is Pace.WHOLE else self._leaves_results_open(mode)):
            return Amendment.NONE
        if self._cuts:
            return Amendment.CUT
        return Amendment.RETRACT if self._is_mirrored or self.has_op or mode.retracts else Amendment.ADD

    def _leaves_results_open(self, mode: Mode) -> bool:
        """Return whether a run's end finds results that wait. Updates with no key to retract by cannot be given early."""
        return self.is_provisional and self.planned.emitting(mode).graph.waits and (mode.retracts or not self.updates)

    @property
    def _cuts(self) -> bool:
        """Whether the sink is a file or a folder that is to have each result once, in its latest form."""
        return bool(self.is_provisional and self.target and self.target.can_cut and not (self.has_op or self.updates))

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
        """Whether the result is computed all at once, at the end of a run."""
        plan = self.planned
        has_subtotals = plan.aggregate and len(plan.aggregate.groups.sets) > 1
        is_unkeyed = plan.aggregate and not plan.window and (plan.result.key_columns is None or has_subtotals)
        is_shared = plan.is_script and not self.updates  # its steps give their changes in every batch
        is_replaced = (is_unkeyed and self.into_table) or (self.changes and (self._cuts or is_shared))
        return self.emit != "changes" and bool(self._result.blocking or is_replaced)

    @property
    def rewrites_all(self) -> bool:
        """Whether each run writes its file or its folder anew."""
        return self.emits_whole and self._cuts

    def revision(self, *, has_deletes: bool) -> Revision:
        """Return what some results do to earlier ones. They may have deletes just to amend provisional ones."""
        is_revised = self.revises or has_deletes or not (self.plan.window or self.emits_whole)
        if is_revised and self.plan.result.key_columns is not None:
            return Revision.BY_KEY
        return Revision.BY_ROW if has_deletes else Revision.NONE

    @property
    def named_key(self) -> tuple[str, ...]:
        return self.target.named_key(self.options) if self.target else ()

    @property
    def to_key(self) -> tuple[int, ...]:
        """The places of the columns that the user has chosen for a message's key."""
        return places_of(self.named_key, self.plan.result.names)

    @property
    def sink_key(self) -> tuple[int, ...] | None:
        """The columns by which the sink tells a row from the others."""
        own = self.plan.result.key_columns
        return self.to_key if own and set(own) <= set(self.to_key) else own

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
        has_results = progress.outputs[self.name].produced
        begins_to_retract = self.output.retracts and has_results and not progress.cursors.get(self.output.changelog)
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
            if not self._objection_to_updates:
                hint += " With emit='updates' it goes on, and says nothing of a group that stops passing HAVING."
            raise UbikError("CHECKPOINT_JOB_MISMATCH", message, hint)
