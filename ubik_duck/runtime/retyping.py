"""What becomes of a job when its columns prove too narrow: a new plan, or the advice for one."""

from __future__ import annotations

from dataclasses import dataclass

from ..connectors.source import Chunk
from ..duck import datatypes
from ..duck.quoting import ident
from ..errors import UbikError
from ..formats.schema import Schema
from .fitting import Fit
from .job import PlannedJob
from .widening import is_widening
from .worker import ChunkResult


@dataclass(frozen=True)
class Replan:
    fit: Fit
    from_start: bool  # the state is built again; else it is cast
    warning: str = ""


def first_types(job: PlannedJob, chunk: Chunk, result: ChunkResult) -> Replan | None:
    """For a job that was planned before its source had a row."""
    fit = job.fitter.afresh(chunk.payload) if job.fitter.has_no_sample and result.rows else None
    return fit and Replan(fit, from_start=False)


def wider_types(
    job: PlannedJob, chunk: Chunk, wider: Schema, *, has_shown: bool, can_start_over: bool
) -> Replan | None:
    """`has_shown` says that someone may have seen a result or a reject."""
    if wider == job.schema or not (fit := job.fitter.refit(job.schema, wider)):
        return None
    if can_start_over:
        return Replan(fit, from_start=True)
    changes = {
        name: (job.schema[name].type, column.type)
        for name, column in fit[0].items()
        if column != job.schema[name] and not datatypes.has_unknown(job.schema[name].type)
    }
    can_be_cast = all(new != "VARCHAR" and is_widening(old, new) for old, new in changes.values())
    if not can_be_cast or job.harm_of_casting(job.schema, fit[0]):
        return None
    if not has_shown or not changes:
        return Replan(fit, from_start=False)
    for name, (old, new) in changes.items():
        is_respelled = old == new  # earlier text might have been read otherwise
        if is_respelled or ("DOUBLE" in new and job.fitter.has_long_integers(name, chunk.payload)):
            return None
    if not job.keeps_results(fit):
        return None
    said = (
        f"The column {name} was {old} and is now {new}, to take a new value." for name, (old, new) in changes.items()
    )
    return Replan(fit, from_start=False, warning=f"{' '.join(said)} Earlier results keep their values.")


def bad_row_error(job: PlannedJob, result: ChunkResult, wider: Schema) -> UbikError:
    assert result.first_bad
    place, row = result.first_bad
    narrow = [
        name
        for name, lines in result.misfits.items()
        if row.line in lines and wider[name].type != job.schema[name].type
    ]
    advice = _advice(job, narrow[0], wider) if narrow else None
    fix = f"{advice}. Or use" if advice else "Fix the row, or use"
    return UbikError(row.code, f"{place}: {row.cause}", f"{fix} on_error='skip' (--on-error skip) to set it aside.")


def _advice(job: PlannedJob, name: str, wider: Schema) -> str | None:
    """The `schema` that takes a column's odd value, and what it costs, if the query can run with it."""
    schema = job.schema | {name: wider[name]}
    try:
        job.fitter.plan(schema)
    except UbikError:
        return None
    advice = f"schema='{name if name.isidentifier() else ident(name)} {wider[name].type}' would take it"
    if not job.options.checkpoint:
        return advice
    if is_widening(job.schema[name].type, wider[name].type) and not job.harm_of_casting(job.schema, schema):
        return f"{advice}, and the checkpoint stays valid"
    return f"{advice} in a job that starts over, with a new checkpoint"
