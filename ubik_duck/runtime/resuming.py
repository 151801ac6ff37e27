"""Fits a job to the checkpoint of its earlier runs, or refuses it. Nothing here writes to the file."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from ..checkpoint import manifest, shard_files
from ..checkpoint.identity import is_same_place, mismatch, refusal
from ..checkpoint.progress import Progress
from ..checkpoint.store import Store
from ..duck import datatypes
from ..errors import UbikError
from ..options import Options
from ..planner import usage
from ..planner.plan import Plan
from ..schema.fields import Schemas
from . import drift, snapshot, static_tables, widening
from .evolve import change
from .fitting import Fitter
from .inputs import about

if TYPE_CHECKING:
    from .job import PlannedJob


def resume(job: PlannedJob, store: Store) -> None:
    """Afterwards the job's plan finds its state in the store."""
    job.evolution = None
    difference = replace(job.identity, emit=store.job.emit).difference(store.job)
    if not difference and not (job.options.evolve and _star_gains_columns(job, store)):
        _resume_unchanged(job, store)
    elif job.options.evolve:
        job.evolution = _evolution(job, store)
    else:
        raise mismatch(store.path, difference, _verdict(job, store))
    if not job.starts_over and widening.would_round(store, job.plan.manifest, shard_files.attached):
        message = f"The state in the checkpoint {store.path} holds integers past 2^53, which a DOUBLE would round."
        raise UbikError("CHECKPOINT_JOB_MISMATCH", message, "Give the column the type DECIMAL(38,9) in schema.")


def _star_gains_columns(job: PlannedJob, store: Store) -> bool:
    in_use = _schemas_in_use(store.progress)
    starred = [key for key in in_use if job.query.mentioned(key) is None]
    now = _with_new_columns(job, in_use) if starred else {}
    return any(now[key].keys() != in_use[key].keys() for key in starred)


def _verdict(job: PlannedJob, store: Store) -> str:
    try:
        _evolution(job, store)
    except UbikError as error:
        return f"evolve would refuse it too: {error.message.rpartition('cannot take this change: ')[2]}"
    return "Or add evolve=True (--evolve), which would take this change."


def _resume_unchanged(job: PlannedJob, store: Store) -> None:
    progress = store.progress
    _take_up(job, store)
    if difference := job.identity.difference(store.job):
        raise mismatch(store.path, difference, "evolve would refuse it too: emit cannot change.")
    job.emission.check_continues(store.path)
    snapshot.read_as(store, job.plan)
    # The first value of a column can change the kind of a state that has seen only NULL.
    retyped = [
        old.type
        for key, schema in _schemas_in_use(progress).items()
        for name, old in schema.items()
        if job.schemas[key].get(name) != old
    ]
    is_binding = any(progress.state_rows.values()) and not any(map(datatypes.has_unknown, retyped))
    needed = job.emission.still_needed(store.manifest)
    if all(stream.has_rows for stream in progress.streams.values()):
        cause = manifest.missing(needed, job.plan.manifest)
    else:
        cause = manifest.missing_for_rows(needed, job.plan.manifest, progress.state_rows)
    if cause and is_binding and not job.starts_over:
        raise mismatch(store.path, cause)


def _evolution(job: PlannedJob, store: Store) -> change.Evolution:
    stored, progress = store.job, store.progress
    if cause := replace(job.identity, emit=stored.emit).difference(stored, evolves=True):
        raise refusal(store.path, cause)
    change.move_sources(job, store)
    is_same = job.identity.has_query_of(stored) and is_same_place(job.identity.to, stored.to)
    if is_same and not _star_gains_columns(job, store):
        store.job = replace(stored, sources=job.identity.sources)
        _resume_unchanged(job, store)
        return change.Evolution(stored)
    old = change.stored_plan(job, store)
    _take_up(job, store, old)
    if cause := job.identity.difference(stored, evolves=True):
        raise refusal(store.path, cause)
    job.emission.check_continues(store.path)
    has_heading = "to" in progress.sinks and not job.emission.into_table  # an empty result has made its file
    if job.starts_over or not (progress.has_rows or progress.produced or has_heading):
        snapshot.describe(store, old)
        return change.drop_all(job, store)
    return change.plan_evolution(job, store, old)


def _take_up(job: PlannedJob, store: Store, old: Plan | None = None) -> None:
    """Plans the job with the checkpoint's types. `old` is the checkpoint's plan, if the job has changed."""
    stored, progress = store.job, store.progress
    for key, stream in job.inputs.items():
        with about(stream.label):
            stream.source.check(progress.streams[key].position)
    job.stored, job.stored_emit, job.starts_over = progress, stored.emit, False
    job.identity = replace(
        job.identity,
        has_final_over=stored.has_final_over,
        incomplete={} if old else stored.incomplete,
        sink_from=stored.sink_from,
    )
    job.use_query(job.query.tables)
    if not progress.has_rows:
        job.adopt(job.fitter.fit())
        return
    in_use = _schemas_in_use(progress, old)
    settled = _with_declared_types(job, store, in_use)
    _conform_tables(job, store, has_changed=bool(old))
    job.adopt(job.fitter.fit(_with_new_columns(job, settled) if old else settled))
    if harm := job.harm_of_casting(in_use, settled, progress):
        _require_fresh_start(job, store, harm)
        job.starts_over = True


def _schemas_in_use(progress: Progress, old: Plan | None = None) -> Schemas:
    """Nothing rests on the types of a stream that has had no row, nor of a column that the `old` plan did not read."""
    return {
        key: {name: column for name, column in stream.schema.items() if not old or name in old.programs[key].columns}
        for key, stream in progress.streams.items()
        if stream.has_rows
    }


def _with_declared_types(job: PlannedJob, store: Store, in_use: Schemas) -> Schemas:
    settled = {}
    for key, old in in_use.items():
        with about(job.inputs[key].label):
            if isinstance(schema := job.fitter.samplers[key].resumed(old), str):
                raise mismatch(store.path, schema)
        settled[key] = schema
    return settled


def _with_new_columns(job: PlannedJob, settled: Schemas) -> Schemas:
    """By a fitter of its own, since the job's would take a source with no row left for one whose types are open."""
    fitter = Fitter(job.query, job.inputs)
    schemas, _ = fitter.fit(kept=settled, surveyed=job.small_streams)
    return {key: drift.with_epochs(fitter.samplers[key], schemas[key]) for key in settled}


def _conform_tables(job: PlannedJob, store: Store, *, has_changed: bool) -> None:
    progress = store.progress
    tree = (snapshot.stored_query(store) if has_changed else job.query).tree
    has_rows = progress.produced > progress.delivered or bool(job.relation and progress.produced)
    rests = has_groups(progress) or has_rows or usage.deduplicates(tree)

    def harm(column: str, old: str, new: str) -> str | None:
        return widening.harm(old, new, usage.operations(tree, column) if rests else None)

    job.use_query(
        {
            name: static_tables.conform(name, table, store.job.tables.get(name, table.types), tree, harm)
            for name, table in job.given_tables.items()
        }
    )


def _require_fresh_start(job: PlannedJob, store: Store, harm: str) -> None:
    if has_shown(store.progress, job.options) or not job.can_read_again(store.progress):
        message = f"The state in the checkpoint {store.path} cannot take this schema: {harm}."
        hint = (
            "Start over with a new checkpoint, and a new sink if there is one. Or keep the old type, "
            "and use on_error='skip' (--on-error skip) to set aside the rows that do not fit it."
        )
        raise UbikError("CHECKPOINT_JOB_MISMATCH", message, hint)


def has_shown(progress: Progress, options: Options) -> bool:
    """Whether anyone may have seen a result or a reject of an earlier run."""
    return bool(progress.produced or progress.sinks or (progress.rejects and options.rejects))


def has_groups(progress: Progress) -> bool:
    return any(
        rows for table, rows in progress.state_rows.items() if not table.startswith(("deduplicate", "recompute"))
    )
