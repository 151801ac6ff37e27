"""A planned job, and the migration that brings its checkpoint to that plan. Both are frozen."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from .. import durability
from ..checkpoint import provisional
from ..checkpoint.identity import Job
from ..checkpoint.manifest import Manifest
from ..checkpoint.progress import Progress, StreamProgress
from ..connectors.sink import Target
from ..connectors.source import Source
from ..duck.typed_table import TypedTable
from ..operators.arrange import Arrange
from ..operators.current_rows import CurrentRows
from ..operators.over import Over
from ..options import Options
from ..plan.output import Output, Plan
from ..plan.planner import Planner
from ..schema.fields import ReadSchema, Schemas
from ..syntax import usage
from ..syntax.query import Query
from . import message_key, widening
from .aggregate_change import AggregateChange
from .emission import Emission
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
    results: ResultChange | None = None  # None if there are none yet, or only a source has moved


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
    emission: Emission
    migration: Migration | None = None  # None if there is no checkpoint yet

    @staticmethod
    def of(
        spec: JobSpec,
        record: Job,
        stored_emit: str | None = None,
        settled: Schemas | None = None,
        surveyed: Collection[str] = (),
    ) -> JobPlan:
        """Plan a job by the rules in its record. The `settled` streams keep their types, and `surveyed` ones are read whole."""
        fitter = spec.fitter.using(Planner.of(record, spec.query))
        schemas, plan = fit = fitter.fit(settled, surveyed=surveyed)
        emission = Emission(plan, spec.options, spec.is_relation, spec.target, stored_emit, record.provisional)
        return JobPlan(spec, record, fitter, schemas, emission).adopting(fit)

    def adopting(self, fit: Fit) -> JobPlan:
        """Return the job with other types and their plan. Later plans give its steps the names that this one does."""
        schemas, plan = fit
        durability.check_overlap(plan)
        if self.target:
            options = replace(self.options, partition_by=None) if self._awaits_columns else self.options
            self.target.check(plan.result.names, plan.result.types, options)
        emission = replace(self.emission, planned=plan)
        if emission.named_key and not self._awaits_columns:
            message_key.check(emission)
        record = replace(self.record, emit=emission.emit, steps=emission.plan.steps, tables=self.spec.record.tables)
        record = replace(record, emit_given=record.emit_given and not emission.keeps_default)
        fitter = self.fitter.using(Planner.of(record, self.query))
        return replace(self, record=record, fitter=fitter, schemas=schemas, emission=emission)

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

    @property
    def plan(self) -> Plan:
        """The plan as it runs."""
        return self.emission.plan

    @property
    def result(self) -> Output:
        return self.plan.result

    @property
    def query(self) -> Query:
        return self.spec.query

    @property
    def options(self) -> Options:
        return self.spec.options

    @property
    def target(self) -> Target | None:
        return self.spec.target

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
    def skips(self) -> bool:
        """Whether a bad row that is no one stream's own is set aside."""
        return all(stream.options.on_error == "skip" for stream in self.inputs.values())

    @property
    def _awaits_columns(self) -> bool:
        """Whether a star stands for the columns of a stream that has shown none yet."""
        samplers = self.fitter.samplers.items()
        return any(each.has_no_sample and each.is_blank and self.query.mentioned(key) is None for key, each in samplers)

    def new_progress(self) -> Progress:
        return Progress({key: StreamProgress(stream.name, self.schemas[key]) for key, stream in self.inputs.items()})

    def taking_up(self, progress: Progress) -> Progress:
        """Return a progress with the names and types that the streams have now."""
        streams = {
            key: replace(progress.streams[key], name=each.name, schema=self.schemas[key])
            for key, each in self.inputs.items()
        }
        return replace(progress, streams=streams)

    def can_read_again(self, progress: Progress) -> bool:
        return all(each.source.origin(progress.streams[key].position) is not None for key, each in self.inputs.items())

    def harm_of_casting(self, old: Schemas, new: Schemas, stored: Migration | None = None) -> str | None:
        """Return why state built with some schemas cannot be cast for others. Unless it is `stored`, there may be any."""
        plan, tree = self.plan, self.query.tree
        if stored:
            tracks = (track for each in stored.progress.streams.values() for track in each.clock.partitions.values())
            has_results = self.emission.retains and stored.progress.produced
            keeps_values = has_values(stored.progress) or has_results or any(track.held for track in tracks)
        else:
            keeps_rows = any(isinstance(each, Over | Arrange | CurrentRows) for each in plan.graph.operators)
            keeps_values = bool(plan.aggregate or keeps_rows or plan.graph.combines or self.emission.retains)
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
    return any(
        rows for name, rows in progress.state_rows.items() if not name.startswith(("deduplicate", provisional.NAME))
    )
