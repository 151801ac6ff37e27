"""A query, its streams and options, checked and planned. Making one runs nothing and writes nothing."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Mapping

from .. import durability
from ..checkpoint.identity import Job
from ..checkpoint.progress import SOURCE, Progress, Stats, StreamProgress
from ..checkpoint.store import Store
from ..connectors.schemes import parse_target
from ..connectors.source import Source
from ..duck import datatypes
from ..duck.typed_table import TypedTable, collation_refusal
from ..errors import UbikError, reported_as
from ..operators.changes import Changes
from ..operators.over import Over
from ..options import Options
from ..planner import usage
from ..planner.builder import EventTimeRules
from ..planner.plan import Plan
from ..planner.query import Query
from ..schema.fields import ReadSchema, Schemas, types_by_stream
from . import resuming, snapshot, widening
from .emission import Emission
from .evolve.change import Evolution
from .fitting import Fit, Fitter
from .inputs import Given, check_names, open_inputs
from .refreshing import TableWatch

_SURVEYED_BYTES = 64 * 2**20


class PlannedJob:
    schemas: Schemas
    plan: Plan
    emission: Emission
    table_watch: TableWatch | None = None

    def __init__(
        self,
        sql: str,
        given: Mapping[str, Given],
        options: Options,
        tables: Mapping[str, TypedTable],
        *,
        relation: bool = False,
    ) -> None:
        self.relation = relation and bool(options.checkpoint)
        self.options = options = dataclasses.replace(options, flush=False) if self.relation else options
        self.stored: Progress | None = None
        self.stored_emit: str | None = None
        self.starts_over = False  # whether the checkpoint's state is to be built again, for wider types
        self.evolution: Evolution | None = None  # if the checkpoint is another job's, and is to become this one's
        if self.relation and options.to:
            raise UbikError(
                "USAGE",
                "With a checkpoint, ubik_stream is a relation and takes no sink.",
                "Use INSERT or COPY, or stream().",
            )
        check_names(given, tables)
        self.given_tables = tables
        self.query = query = Query(sql, tables, EventTimeRules(ttl=options.state_ttl), given.keys() - {SOURCE})
        self.unread = [stream.name for key, stream in given.items() if key not in query.streams]
        durability.check_aggregates(query.tree)
        self.target = parse_target(options.to) if options.to else None
        with reported_as("SOURCE_ERROR", "Check the source and its permissions."):
            _refuse_collations(query)
            self.inputs = open_inputs(given, query, options, self._own_files(), relation=self.relation)
            try:
                self._plan(sql, query)
            except BaseException:
                self.close()
                raise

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

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for source in self.sources:
                stack.callback(source.close)

    def _own_files(self) -> list[str]:
        options = self.options
        files = [path for path in (options.checkpoint, options.rejects) if path]
        target = self.target
        is_in_checkpoint = target and target.kind == "duckdb" and target.path == options.checkpoint
        if target and target.path and not is_in_checkpoint:
            files.append(target.path)
        if target and (place := target.name.partition("://")[2]).startswith("s3://"):
            files.append(place)
        if len(set(files)) < len(files):
            raise UbikError("USAGE", "Two of checkpoint, rejects and to name the same file.", "Give each its own.")
        return files

    def _plan(self, sql: str, query: Query) -> None:
        options = self.options
        self.fitter = Fitter(query, self.inputs)
        self.identity = Job(
            sql=sql,
            sources={key: stream.source.name for key, stream in self.inputs.items()},
            to=self.target.name if self.target else None,
            emit=options.emit or "final",
            emit_given=bool(options.emit),
            relation=self.relation,
            aggregates=query.versions,
            tables={name: table.types for name, table in query.tables.items()},
            state_ttl=options.state_ttl,
            has_final_over=True,
        )
        if options.checkpoint and os.path.lexists(options.checkpoint):
            with contextlib.closing(Store(options.checkpoint, options)) as store:
                store.read()
                resuming.resume(self, store)
        else:
            self.adopt(self.fitter.fit())
            if self._orders_by_null() or self._only_ranks_at_the_end():
                self.identity = dataclasses.replace(self.identity, has_final_over=False)
                self.use_query(self.query.tables)
                self.adopt(self.fitter.fit())
        if options.checkpoint:
            columns = {name.lower() for schema in self.schemas.values() for name in schema}
            durability.check_determinism(query.tree, columns)

    def new_progress(self) -> Progress:
        return Progress({key: StreamProgress(stream.name, self.schemas[key]) for key, stream in self.inputs.items()})

    def streams_after(self, progress: Progress) -> dict[str, StreamProgress]:
        """Where the streams stand, with the names and types that they have now."""
        return {
            key: dataclasses.replace(progress.streams[key], name=stream.name, schema=self.schemas[key])
            for key, stream in self.inputs.items()
        }

    @property
    def stats(self) -> Stats:
        """Before it runs."""
        progress = self.stored or self.new_progress()
        return dataclasses.replace(progress, streams=self.streams_after(progress)).stats

    def can_read_again(self, progress: Progress) -> bool:
        return all(
            stream.source.origin(progress.streams[key].position) is not None for key, stream in self.inputs.items()
        )

    def _orders_by_null(self) -> bool:
        """Such an OVER is changing, and its state would be lost if the column's first value made it final."""
        untimed = (program for program in self.plan.programs.values() if not program.time)
        times = (kind for each in untimed for name, kind in each.columns.items() if name.lower() in self.query.times)
        return any(map(datatypes.has_unknown, times))

    def _only_ranks_at_the_end(self) -> bool:
        """Event time would bring such a run nothing sooner, and would cost it the rows whose time is NULL."""
        options = self.options
        has_watermark = any(stream.delay is not None for stream in self.inputs.values())
        is_one_off = not has_watermark and not (options.checkpoint or options.emit or options.state_ttl is not None)
        return is_one_off and bool(self.plan.operators(Over)) and usage.only_ranks(self.query.tree)

    def plan_with(self, *, incomplete: dict[str, list[str]]) -> None:
        """Plans again, for state that lacks the earlier rows of these calls."""
        if incomplete != self.identity.incomplete:
            self.identity = dataclasses.replace(self.identity, incomplete=incomplete)
            self.query = snapshot.query_of(self.identity, self.query.tables)
            self.fitter.use(self.query)
            self.adopt((self.schemas, self.fitter.plan(self.schemas)))

    def with_tables(self, tables: Mapping[str, TypedTable]) -> Fit:
        """In mid-run, for tables that have been read again. They must keep their columns and types."""
        self.given_tables = tables
        self.query = snapshot.query_of(self.identity, tables)
        self.fitter.use(self.query)
        return self.schemas, self.fitter.plan(self.schemas)

    def use_query(self, tables: Mapping[str, TypedTable]) -> None:
        """With these tables, and by the rules of the job's identity."""
        is_same = (
            self.query.rules == snapshot.rules_of(self.identity) and self.query.incomplete == self.identity.incomplete
        )
        if not is_same or any(table is not self.query.tables[name] for name, table in tables.items()):
            self.query = snapshot.query_of(self.identity, tables)
            self.fitter = Fitter(self.query, self.inputs)
            types = {name: table.types for name, table in tables.items()}
            self.identity = dataclasses.replace(self.identity, tables=types)

    def harm_of_casting(self, old: Schemas, new: Schemas, progress: Progress | None = None) -> str | None:
        """Why state built with some schemas cannot be cast for others. Without `progress`, any state may be there."""
        plan, tree = self.plan, self.query.tree
        if progress:
            holds_row = any(
                track.held for each in progress.streams.values() for track in each.clock.partitions.values()
            )
            keeps_values = bool(
                resuming.has_groups(progress) or holds_row or (self.emission.retains and progress.produced)
            )
        else:
            keeps_values = bool(plan.aggregate or plan.operators(Over) or plan.graph.combines or self.emission.retains)
        for key in old:
            program, label, closed = (
                plan.programs[key],
                self.inputs[key].label,
                () if progress else self.wanted[key].closed,
            )
            for name in (name for name in program.columns if name in old[key] and name in new[key]):
                was, now = old[key][name].type, new[key][name].type
                if was == now:
                    continue
                rests = keeps_values or (program.is_sequential and not usage.is_only_selected(tree, name))
                if harm := widening.harm(
                    was, now, usage.operations(tree, name) if rests else None, was_closed=name in closed
                ):
                    return f"the column {f'{label}.{name}' if label else name} was {was}, and {harm}"
        return None

    @property
    def small_streams(self) -> list[str]:
        """Those that cost little to read whole."""
        sizes = {key: stream.source.remaining({}) for key, stream in self.inputs.items()}
        return [key for key, size in sizes.items() if size is not None and size < _SURVEYED_BYTES]

    def settle_types(self) -> None:
        """Looks at the whole of each small source, for a reader that is told the types before the first row."""
        if not self.stored and (small := self.small_streams):
            with reported_as("SOURCE_ERROR"):
                self.adopt(self.fitter.fit(surveyed=small))

    @property
    def _awaits_columns(self) -> bool:
        """Whether a star stands for the columns of a stream that has shown none yet."""
        return any(
            sampler.has_no_sample and sampler.is_blank and self.query.mentioned(key) is None
            for key, sampler in self.fitter.samplers.items()
        )

    def adopt(self, fit: Fit) -> None:
        """Takes on a plan, and settles when it emits."""
        self.schemas, plan = fit
        durability.check_overlap(plan)
        if self.target:
            options = dataclasses.replace(self.options, partition_by=None) if self._awaits_columns else self.options
            self.target.check(plan.names, plan.types, options)
        self.emission = self.emission_of(fit)
        self.plan = self.emission.plan
        self.identity = dataclasses.replace(self.identity, emit=self.emission.emit)

    def emission_of(self, fit: Fit) -> Emission:
        schemas, plan = fit
        live, into_table = (
            functools.partial(self.query.plan, types_by_stream(schemas)),
            self.target and self.target.is_table,
        )
        return Emission(plan, live, self.options, self.relation, bool(into_table), self.stored_emit)

    def restates(self, progress: Progress) -> bool:
        """Whether a run begins with the whole result: for a followed relation, or if it has just become live."""
        has_begun = any(progress.cursors.get(each.name) for each in self.plan.operators(Changes))
        turns_live = self.emission.turns_to_changes or (
            self.plan.retracts and not has_begun and bool(progress.produced)
        )
        return turns_live or (self.relation and self.emission.revises and self.options.follow)


def _refuse_collations(query: Query) -> None:
    for name, table in query.tables.items():
        if read := [column for column in table.collated if usage.reads(query.tree, name, column)]:
            raise collation_refusal(read, f"the table {name}")
