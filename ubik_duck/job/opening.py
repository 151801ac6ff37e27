"""Plans a job, afresh or to go on from its checkpoint, or refuses it. It does not change the checkpoint."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from .. import durability
from ..checkpoint import manifest, provisional, shard_files
from ..checkpoint.identity import Refusal, is_same_place, mismatch
from ..checkpoint.progress import RESULT, OutputProgress, Progress
from ..checkpoint.store import Store
from ..duck import datatypes
from ..errors import UbikError, within
from ..operators.over import Over
from ..options import Options
from ..plan import names
from ..plan.output import Plan
from ..plan.planner import Planner
from ..schema.fields import Schemas
from ..syntax import usage
from ..syntax.script import Script
from . import drift, evolution, relocation, resync, script_change, static_tables, widening
from .fitting import Fitter
from .inputs import about
from .plan import Evolution, JobPlan, Migration, has_values, small_streams
from .spec import JobSpec


def open_job(spec: JobSpec, store: Store | None = None, *, settles_types: bool = False) -> JobPlan:
    """Return a job's plan, with its migration if a `store` has its earlier runs.

    If it `settles_types`, for a reader that is told them before the first row, a new job reads each small source whole.
    """
    if store:
        relocation.follow_folder(store, spec)
        job = _Resumption(spec, store).job()
    else:
        job = _new(spec, small_streams(spec) if settles_types else [])
    if spec.options.checkpoint:
        durability.check_determinism(
            job.query.tree, {name.lower() for schema in job.schemas.values() for name in schema}
        )
    return job


def _new(spec: JobSpec, surveyed: list[str]) -> JobPlan:
    job = JobPlan.of(spec, spec.record, surveyed=surveyed)
    if _orders_by_null(job) or _only_ranks_at_the_end(job):
        return JobPlan.of(spec, replace(spec.record, overs_by_time=False))
    return job


def _orders_by_null(job: JobPlan) -> bool:
    """Return whether an OVER's time has only been NULL. Its state would be lost if a first value made it final."""
    untimed = (program for program in job.plan.programs.values() if not program.time)
    times = (kind for each in untimed for name, kind in each.columns.items() if name.lower() in job.query.times)
    return any(map(datatypes.has_unknown, times))


def _only_ranks_at_the_end(job: JobPlan) -> bool:
    """Return whether event time would bring a run nothing sooner, and only make it keep the rows that a rank prunes."""
    options, has_watermark = job.options, any(stream.delay is not None for stream in job.inputs.values())
    is_one_off = not has_watermark and not (
        job.plan.is_script or options.checkpoint or options.emit or options.state_ttl is not None
    )
    return is_one_off and bool(job.plan.operators(Over)) and usage.only_ranks(job.query.tree)


def has_shown(progress: Progress, options: Options) -> bool:
    """Return whether anyone may have seen a result or a reject of an earlier run."""
    has_delivered = progress.sinks or any(output.receipt for output in progress.outputs.values())
    return bool(progress.has_produced or has_delivered or (progress.rejects and options.rejects))


class _Resumption:
    def __init__(self, spec: JobSpec, store: Store) -> None:
        self._spec, self._store, self._stored, self._path = spec, store, store.job, store.path
        self._resynced = resync.tables_to_write_anew(store, spec)
        self._own = spec.record.with_ids_of(store.job, self._resynced)
        self._record = self._own.emitting_as(store.job)  # which the plan is yet to settle

    def job(self) -> JobPlan:
        options, stored, progress = self._spec.options, self._stored, self._store.progress
        difference = self._spec.record.with_ids_of(stored).emitting_as(stored).difference(stored)
        is_blank = not (progress.has_rows or has_shown(progress, options))  # so there is nothing to protect
        if not (difference or self._resynced or (options.evolve and self._star_gains_columns(progress))):
            job, migration = self._unchanged(progress)
        elif options.evolve or is_blank or not difference:
            job, migration = self._evolved_or_resynced()
        else:
            raise mismatch(self._path, difference, self._verdict())
        if not migration.starts_over and widening.would_round(
            self._store, migration.tables, job.plan.manifest, shard_files.attached
        ):
            message = f"The state in the checkpoint {self._path} holds integers past 2^53, which a DOUBLE would round."
            raise UbikError("CHECKPOINT_JOB_MISMATCH", message, "Give the column the type DECIMAL(38,9) in schema.")
        return replace(job, migration=migration)

    def _evolved_or_resynced(self) -> tuple[JobPlan, Migration]:
        """Plan an evolution. A table that is written anew counts as a new sink, which needs the final results again."""
        job, migration = self._evolved()
        if RESULT not in job.resynced or job.emissions[RESULT].changes or not migration.progress.has_rows:
            return job, migration
        if job.plan.is_script:
            reason = "the final results of a script's last SELECT cannot be written anew, as a COPY's can"
            raise Refusal(self._path, reason, "Write it as a COPY to a new table, with evolve.")
        if not job.can_read_again(migration.progress):
            reason = f"neither it nor the source has all the final results of {job.record.result.to}"
            raise Refusal(self._path, reason, resync.NEW_SINK)
        job = replace(job, record=job.record.with_output(RESULT, sink_from=0))
        return job, replace(
            migration, progress=job.taking_up(replace(migration.progress, outputs={})), starts_over=True
        )

    def _verdict(self) -> str:
        try:
            self._evolved_or_resynced()
        except UbikError as error:
            return f"evolve would refuse it too: {error.reason if isinstance(error, Refusal) else error.message}"
        return "Or add evolve=True (--evolve), which would take this change."

    def _unchanged(self, progress: Progress) -> tuple[JobPlan, Migration]:
        job, migration = self._take_up(progress, None, shares_ctes=self._stored.shares_ctes)
        if difference := replace(job.record, sources=self._stored.sources).difference(self._stored):
            raise mismatch(self._path, difference, "evolve would refuse it too: emit cannot change.")
        self._check_continues(job)
        if not migration.starts_over and (cause := self._misfit(job, progress)):
            raise mismatch(self._path, cause)
        return job, migration

    def _check_continues(self, job: JobPlan) -> None:
        for emission in job.emissions.values():
            with within(emission.place):
                emission.check_continues(self._path)

    def _misfit(self, job: JobPlan, progress: Progress) -> str | None:
        """Return why a plan would not find all its state. The last result may go, for it is then given again."""
        wanted, rows = job.plan.manifest, progress.state_rows
        spare = {
            name for each in job.plan.outputs.values() for name in (each.changelog, provisional.name_of(each.name))
        }
        spare -= {table.operator for table in wanted}
        stored = tuple(table for table in self._store.manifest if table.operator not in spare)
        in_use = _schemas_in_use(progress).items()
        retyped = (
            old.type for key, schema in in_use for name, old in schema.items() if job.schemas[key].get(name) != old
        )
        if not any(rows.values()) or any(map(datatypes.has_unknown, retyped)):
            # The first value of a column can change the kind of a state that has seen only NULL.
            return manifest.lost(tuple(table for table in stored if rows.get(table.name)), wanted)
        if all(stream.has_rows for stream in progress.streams.values()):
            return manifest.missing(stored, wanted)
        return manifest.missing_for_rows(stored, wanted, rows)

    def _evolved(self) -> tuple[JobPlan, Migration]:
        stored, store = self._stored, self._store
        if cause := self._record.difference(stored, evolves=True):
            raise Refusal(self._path, cause)
        progress = evolution.with_moved_sources(store, self._record)
        has_same_sinks = self._record.outputs.keys() == stored.outputs.keys() and is_same_place(
            self._record.result.to, stored.result.to
        )
        is_same = (
            self._record.has_query_of(stored)
            and has_same_sinks
            and self._record.sources.keys() == stored.sources.keys()
        )
        if is_same and not self._resynced and not self._star_gains_columns(progress):
            job, migration = self._unchanged(progress)
            return job, replace(migration, evolution=Evolution(stored))
        old = evolution.stored_plan(store, self._spec.options)
        if progress.has_rows and Script.of(stored.sql).settings != self._spec.query.script.settings:
            raise Refusal(self._path, "its state was computed under other settings")
        try:
            return self._with_new_query(progress, old, shares_ctes=stored.shares_ctes)
        except Refusal:
            if names.has_twins(stored.steps):  # equal subqueries may have become one CTE, and each has its state
                with contextlib.suppress(Refusal):
                    return self._with_new_query(progress, old, shares_ctes=False)
            raise

    def _with_new_query(self, progress: Progress, old: Plan, *, shares_ctes: bool) -> tuple[JobPlan, Migration]:
        stored, store = self._stored, self._store
        job, migration = self._take_up(progress, old, shares_ctes=shares_ctes)
        outputs = frozenset(name for name, each in job.record.outputs.items() if each.to in self._resynced)
        job = replace(job, resynced=outputs)
        if cause := job.record.difference(stored, evolves=True):
            raise Refusal(self._path, cause)
        self._check_continues(job)
        has_heading = any(  # an empty result has made its file
            progress.outputs.get(name, OutputProgress()).receipt
            for name, each in job.emissions.items()
            if not each.into_table
        )
        if migration.starts_over or not (progress.has_rows or progress.has_produced or has_heading):
            return job, evolution.dropping_all(job, store, replace(migration, progress=job.taking_up(progress)))
        evolved = script_change.evolved if old.is_script or job.plan.is_script else evolution.evolved
        return evolved(job, store, progress, old)

    def _take_up(self, progress: Progress, old: Plan | None, *, shares_ctes: bool) -> tuple[JobPlan, Migration]:
        """Plan the job with the checkpoint's types and names for steps. `old` is the checkpoint's plan, if that differs."""
        spec, stored, migration = self._spec, self._stored, Migration(progress, self._store.manifest)
        for key, stream in spec.inputs.items():
            with about(stream.label):
                stream.source.check(progress.streams[key].position)
        record = replace(
            self._own,
            overs_by_time=stored.overs_by_time,
            shares_ctes=shares_ctes,
            by_whole_keys=stored.by_whole_keys,
            provisional=stored.provisional or spec.record.provisional,
            steps=stored.steps,
            incomplete={} if old else stored.incomplete,
            changes={key: own for key, own in stored.changes.items() if key in spec.inputs} | dict(spec.record.changes),
        )
        if not progress.has_rows:
            return JobPlan.of(spec, record, stored), migration
        in_use = _schemas_in_use(progress, old)
        settled = self._with_declared_types(in_use)
        spec = self._with_conforming_tables(progress, has_changed=bool(old))
        job = JobPlan.of(
            spec,
            record,
            stored,
            _with_new_columns(spec, Planner.of(record, spec.query), settled) if old else settled,
        )
        if not (harm := job.harm_of_casting(in_use, settled, migration)):
            return job, migration
        if has_shown(progress, job.options) or not job.can_read_again(progress):
            hint = (
                "Start over with a new checkpoint, and a new sink if there is one. Or keep the old type, "
                "and use on_error='skip' (--on-error skip) to set aside the rows that do not fit it."
            )
            raise UbikError(
                "CHECKPOINT_JOB_MISMATCH",
                f"The state in the checkpoint {self._path} cannot take this schema: {harm}.",
                hint,
            )
        return job, replace(migration, starts_over=True)

    def _star_gains_columns(self, progress: Progress) -> bool:
        spec, in_use = self._spec, _schemas_in_use(progress)
        starred = [key for key in in_use if spec.query.mentioned(key) is None]
        now = _with_new_columns(spec, Planner.of(self._record, spec.query), in_use) if starred else {}
        return any(now[key].keys() != in_use[key].keys() for key in starred)

    def _with_declared_types(self, in_use: Schemas) -> Schemas:
        settled = {}
        for key, old in in_use.items():
            with about(self._spec.inputs[key].label):
                if isinstance(schema := self._spec.fitter.samplers[key].resumed(old), str):
                    raise mismatch(self._path, schema)
            settled[key] = schema
        return settled

    def _with_conforming_tables(self, progress: Progress, *, has_changed: bool) -> JobSpec:
        spec, stored = self._spec, self._stored
        if not spec.query.tables:
            return spec
        tree = (Planner.for_stored(stored) if has_changed else spec).query.tree
        has_results = bool(progress.stats.undelivered or (spec.is_relation and progress.has_produced))
        rests = has_values(progress) or has_results or usage.deduplicates(tree)

        def harm(column: str, old: str, new: str) -> str | None:
            return widening.harm(old, new, usage.operations(tree, column) if rests else None)

        given = spec.query.tables.items()
        return spec.with_tables(
            {
                name: static_tables.conform(name, each, stored.tables.get(name, each.types), tree, harm)
                for name, each in given
            }
        )


def _schemas_in_use(progress: Progress, old: Plan | None = None) -> Schemas:
    """Return the types that state may rest on: of the streams that have had rows, and the columns that `old` has read."""
    return {
        key: {name: column for name, column in stream.schema.items() if not old or name in old.programs[key].columns}
        for key, stream in progress.streams.items()
        if stream.has_rows
    }


def _with_new_columns(spec: JobSpec, planner: Planner, settled: Schemas) -> Schemas:
    """Return the schemas with the columns that the sources have gained."""
    # The job's own fitter would take a source with no row left for one with open types.
    fitter = Fitter.of(planner, spec.inputs)
    schemas, _ = fitter.fit(kept=settled, surveyed=small_streams(spec))
    return {key: drift.with_epochs(fitter.samplers[key], schemas[key]) for key in settled}
