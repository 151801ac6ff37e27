"""A planned job, and the migration that brings its checkpoint to that plan. Both are frozen."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from .. import durability
from ..checkpoint import provisional
from ..checkpoint.identity import Job
from ..checkpoint.manifest import Manifest
from ..checkpoint.progress import RESULT, OutputProgress, Progress, StreamProgress
from ..connectors.source import Source
from ..duck.results import Results
from ..duck.typed_table import TypedTable
from ..errors import within
from ..operators.arrange import Arrange
from ..operators.current_rows import CurrentRows
from ..operators.over import Over
from ..options import Options
from ..plan.output import Plan
from ..plan.planner import Planner
from ..schema.fields import ReadSchema, Schemas
from ..syntax import usage
from ..syntax.query import Query
from . import message_key, widening
from .aggregate_change import AggregateChange
from .emission import Emission
from .filling import Fill
from .fitting import Fit, Fitter
from .inputs import Input
from .result_change import ResultChange
from .spec import JobSpec

_SURVEYED_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Evolution:
    """How a changed job differs from the checkpoint's."""

    stored: Job
    aggregates: tuple[AggregateChange, ...] = ()
    results: tuple[ResultChange, ...] = ()  # none if there are none yet, or only a source has moved
    fill: Fill | None = None  # of a script


@dataclass(frozen=True)
class Migration:
    """A checkpoint as a job takes it up. One commit makes it so."""

    progress: Progress
    tables: Manifest  # the stored ones, described so that the job's plan finds its state in them
    starts_over: bool = False  # the state is to be built again, for wider types
    evolution: Evolution | None = None  # if the checkpoint is another job's


@dataclass(frozen=True)
class JobPlan:
    spec: JobSpec
    record: Job
    fitter: Fitter
    schemas: Schemas
    planned: Plan
    stored_emits: Mapping[str, str]  # by output, of the job's earlier runs
    migration: Migration | None = None  # None if there is no checkpoint yet
    resynced: frozenset[str] = frozenset()  # the outputs whose tables are emptied, and written anew

    @staticmethod
    def of(
        spec: JobSpec,
        record: Job,
        stored: Job | None = None,
        settled: Schemas | None = None,
        surveyed: Collection[str] = (),
    ) -> JobPlan:
        """Plan a job by the rules in its record. The `settled` streams keep their types, and `surveyed` ones are read whole."""
        fitter = spec.fitter.using(Planner.of(record, spec.query))
        schemas, plan = fit = fitter.fit(settled, surveyed=surveyed)
        emits = {name: output.emit for name, output in stored.outputs.items()} if stored else {}
        return JobPlan(spec, record, fitter, schemas, plan, emits).adopting(fit)

    def adopting(self, fit: Fit) -> JobPlan:
        """Return the job with other types and their plan. Later plans give its steps the names that this one does."""
        schemas, plan = fit
        durability.check_overlap(plan)
        job, record, parts = replace(self, schemas=schemas, planned=plan), self.record, []
        for name, emission in job.emissions.items():
            with within(emission.place if plan.is_script else ""):
                self._check_sink(emission)
                parts.append(emission.plan)
                is_given = record.outputs[name].emit_given and not emission.keeps_default
            record = record.with_output(name, emit=emission.emit, emit_given=is_given)
        for table in plan.tables.values():
            with within(plan.graph.named(table.operator).place):
                if table.properties.flush_only:
                    raise table.properties.flush_only
        record = replace(record, steps=plan.with_outputs(parts).steps, tables=self.spec.record.tables)
        return replace(job, record=record, fitter=self.fitter.using(Planner.of(record, self.query)))

    def _check_sink(self, emission: Emission) -> None:
        if emission.target:
            options, planned = emission.options, emission.planned.result
            emission.target.check(
                planned.names, planned.types, replace(options, partition_by=None) if self._awaits_columns else options
            )
        if emission.named_key and not self._awaits_columns:
            message_key.check(emission)

    def with_incomplete(self, calls: dict[str, list[str]]) -> JobPlan:
        """Return the job for state that lacks the earlier rows of some calls."""
        return (
            self
            if calls == self.record.incomplete
            else self._replanned(self.spec, replace(self.record, incomplete=calls))
        )

    def with_tables(self, tables: Mapping[str, TypedTable]) -> JobPlan:
        """Return the job with tables that have been read again. They must keep their columns and types."""
        return self._replanned(self.spec.with_tables(tables), self.record)

    def _replanned(self, spec: JobSpec, record: Job) -> JobPlan:
        fitter = self.fitter.using(Planner.of(record, spec.query))
        return replace(self, spec=spec, record=record, fitter=fitter).adopting(
            (self.schemas, fitter.plan(self.schemas))
        )

    @functools.cached_property
    def emissions(self) -> Mapping[str, Emission]:
        """Each output's emission, by its id."""
        found = {}
        for name, (options, target, place, is_own) in zip(self.record.outputs, self.spec.outlets, strict=True):
            is_relation, stored = self.spec.is_relation and is_own, self.stored_emits.get(name)
            part = self.planned.only(name)
            found[name] = Emission(part, options, is_relation, target, stored, self.record.provisional, place)
        return found

    @property
    def own(self) -> Emission | None:
        """The emission of the job's own result. A script may have none."""
        return self.emissions.get(RESULT)

    @property
    def heading(self) -> Results:
        """The columns that a reader gets, with no rows. A script with no SELECT has those of a CREATE statement."""
        return self.own.heading if self.own else Results.none(["Success"], ["BOOLEAN"])

    @functools.cached_property
    def plan(self) -> Plan:
        """The plan as it runs."""
        return self.planned.with_outputs([each.plan for each in self.emissions.values()])

    @property
    def query(self) -> Query:
        return self.spec.query

    @property
    def options(self) -> Options:
        return self.spec.options

    @property
    def inputs(self) -> Mapping[str, Input]:
        return self.spec.inputs

    @property
    def sources(self) -> list[Source]:
        return [stream.source for stream in self.inputs.values()]

    @property
    def wanted(self) -> dict[str, ReadSchema]:
        """What is read of each stream."""
        return {
            key: self.fitter.samplers[key].wanted({name: self.schemas[key][name] for name in program.columns})
            for key, program in self.plan.programs.items()
        }

    @property
    def retracts(self) -> bool:
        """Whether a commit takes rows back by key, from an output or from a table of a script."""
        tables = self.planned.tables.values()
        return any(each.output.retracts for each in self.emissions.values()) or any(
            each.properties.upsert for each in tables
        )

    @property
    def revises(self) -> bool:
        """Whether later rows may take the place of those that a batch gives, and so mend one that fails."""
        return self.retracts or any(each.revises for each in self.emissions.values())

    @property
    def skips(self) -> bool:
        """Whether a bad row that is no one stream's own is set aside."""
        return all(stream.options.on_error == "skip" for stream in self.inputs.values())

    @property
    def _awaits_columns(self) -> bool:
        """Whether a star stands for the columns of a stream that has shown none yet."""
        samplers = self.fitter.samplers.items()
        return any(each.has_no_sample and each.is_blank and self.query.mentioned(key) is None for key, each in samplers)

    def new_progress(self) -> Progress:
        return self.taking_up(Progress({key: StreamProgress("", {}) for key in self.inputs}))

    def taking_up(self, progress: Progress) -> Progress:
        """Return a progress with the names and types that the streams have now, and with the job's outputs and tables."""
        streams = {
            key: replace(progress.streams[key], name=each.name, schema=self.schemas[key])
            for key, each in self.inputs.items()
        }
        outputs = {
            name: replace(
                progress.outputs.get(name, OutputProgress()), name=(own.to or RESULT) if self.record.is_script else ""
            )
            for name, own in self.record.outputs.items()
        }
        graph = self.planned.graph
        kept = {name: graph.named(table.operator).tables()[0].name for name, table in self.planned.tables.items()}
        return replace(progress, streams=streams, outputs=outputs, kept=kept)

    def can_read_again(self, progress: Progress) -> bool:
        return all(each.source.origin(progress.streams[key].position) is not None for key, each in self.inputs.items())

    def harm_of_casting(self, old: Schemas, new: Schemas, stored: Migration | None = None) -> str | None:
        """Return why state built with some schemas cannot be cast for others. Unless it is `stored`, there may be any."""
        plan, tree, retains = self.plan, self.query.tree, any(each.retains for each in self.emissions.values())
        if stored:
            tracks = (track for each in stored.progress.streams.values() for track in each.clock.partitions.values())
            has_results = retains and stored.progress.has_produced
            keeps_values = has_values(stored.progress) or has_results or any(track.held for track in tracks)
        else:
            keeps_rows = any(isinstance(each, Over | Arrange | CurrentRows) for each in plan.graph.operators)
            keeps_values = bool(plan.aggregate or keeps_rows or plan.graph.combines or retains or plan.is_script)
        for key in old:
            program, label, closed = (
                plan.programs[key],
                self.inputs[key].label,
                () if stored else self.wanted[key].closed,
            )
            for name in (name for name in program.columns if name in old[key] and name in new[key]):
                if (was := old[key][name].type) == (now := new[key][name].type):
                    continue
                rests = keeps_values or (program.is_sequential and not usage.is_only_selected(tree, name))
                if harm := widening.harm(
                    was, now, usage.operations(tree, name) if rests else None, was_closed=name in closed
                ):
                    return f"the column {f'{label}.{name}' if label else name} was {was}, and {harm}"
        return None


def small_streams(spec: JobSpec) -> list[str]:
    """Return the keys of the streams that cost little to read whole."""
    sizes = {key: stream.source.remaining({}) for key, stream in spec.inputs.items()}
    return [key for key, size in sizes.items() if size is not None and size < _SURVEYED_BYTES]


def has_values(progress: Progress) -> bool:
    """Return whether any state rests on the rows' values, beyond the keys that were seen and the provisional results."""
    others = ("deduplicate", *map(provisional.name_of, progress.outputs))
    return any(rows for name, rows in progress.state_rows.items() if not name.startswith(others))
