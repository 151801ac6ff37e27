"""What becomes of a job when its columns prove too narrow: a new plan, or the advice for one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ..connectors.source import Chunk
from ..duck import datatypes
from ..duck.quoting import ident
from ..duck.typed_table import TypedTable
from ..errors import UbikError
from ..job import drift
from ..job.emission import Emission
from ..job.fitting import Fit
from ..job.inputs import Input, labelled
from ..job.plan import JobPlan
from ..job.sampling import SHOWN_ROWS
from ..job.widening import changes, harm, is_widening
from ..plan.output import Output
from ..schema.fields import RECORD, Schema
from ..syntax import usage
from .worker import ChunkResult


@dataclass(frozen=True)
class Replan:
    fit: Fit
    from_start: bool  # the state is built again; else it is cast
    warning: str = ""
    first_rows_of: Input | None = None  # the stream whose types had been guessed
    tables: Mapping[str, TypedTable] | None = None  # if it is those that have changed, and no type
    to_double: tuple[tuple[str, str], ...] = ()  # the streams' columns in which integers become DOUBLE


def first_types(job: JobPlan, stream: Input, chunk: Chunk, result: ChunkResult) -> Replan | None:
    """Return a plan with the types of the first rows, if the job was planned before the stream had one."""
    is_first = job.fitter.samplers[stream.key].has_no_sample and result.rows
    fit = job.fitter.afresh(job.schemas, stream.key, chunk.payload) if is_first else None
    return fit and Replan(fit, from_start=False, first_rows_of=stream)


def first_epochs(job: JobPlan, stream: Input) -> Replan | None:
    """Return a plan with the units of the times whose first numbers have come. No type changes, and no earlier row."""
    timed = job.schemas | {stream.key: drift.with_epochs(job.fitter.samplers[stream.key], job.schemas[stream.key])}
    return None if timed == job.schemas else Replan((timed, job.planned), from_start=False)


def new_columns(
    job: JobPlan, stream: Input, chunk: Chunk, names: list[str], *, can_start_over: bool
) -> Replan | UbikError:
    """Return a plan with the columns that a star has yet to take, or the error that says how the job can go on."""
    sampler = job.fitter.samplers[stream.key]
    chunk.payload.show(sampler.observer, range(SHOWN_ROWS))
    wider = drift.with_new_columns(sampler, job.schemas[stream.key])
    if can_start_over and (fit := job.fitter.refit(job.schemas, stream.key, wider)):
        return Replan(fit, from_start=True)
    message = f"{chunk.stretches[0].label.rpartition(', ')[0] or stream.source.name} has a new column, {names[0]}."
    return UbikError("SOURCE_CHANGED", labelled(stream.label, message), f"{_star_advice(job)}.")


def _star_advice(job: JobPlan) -> str:
    if not job.options.checkpoint:
        return "The query takes every column, so name those that it needs, or give the new one in schema"
    return (
        "The query takes every column. Run it with evolve=True (--evolve), as it is or naming only those that it needs"
    )


def wider_types(
    job: JobPlan, stream: Input, chunk: Chunk, wider: Schema, *, has_shown: bool, can_start_over: bool
) -> Replan | None:
    """Return a plan with wider types, if one is safe. `has_shown` says that someone may have seen a result or a reject."""
    schema, sampler = job.schemas[stream.key], job.fitter.samplers[stream.key]
    if wider == schema or not (fit := job.fitter.refit(job.schemas, stream.key, wider)):
        return None
    if can_start_over:
        return Replan(fit, from_start=True)
    changed = {
        name: (old.type, new.type)
        for name, old in schema.items()
        if (new := fit[0][stream.key][name]) != old and (new.type == old.type or any(_changes(old.type, new.type)))
    }
    leaves = [(name, str(was), str(now)) for name, pair in changed.items() for was, now in _changes(*pair) if was]
    to_double = tuple(dict.fromkeys((stream.key, name) for name, _, now in leaves if now == "DOUBLE"))
    if not all(now != "VARCHAR" and is_widening(was, now) for _, was, now in leaves):
        return None
    chunk.payload.show(sampler.observer, range(SHOWN_ROWS))
    may_round = any(sampler.observer.columns.member(name).has_long_integers for _, name in to_double)
    if may_round or job.harm_of_casting(job.schemas, fit[0]):
        return None
    if not has_shown or not changed:
        return Replan(fit, from_start=False, to_double=to_double)
    is_respelled = any(old == new for old, new in changed.values())  # earlier text might have been read otherwise
    if is_respelled or not _keeps_results(job, stream, fit):
        return None
    said = (
        f"The column {name} was {old} and is now {new}, to take a new value." for name, (old, new) in changed.items()
    )
    warning = labelled(stream.label, f"{' '.join(said)} Earlier results keep their values.")
    return Replan(fit, from_start=False, warning=warning, to_double=to_double)


def _changes(old: str, new: str) -> list[tuple[datatypes.Type | None, datatypes.Type]]:
    return list(changes(datatypes.parse(old), datatypes.parse(new)))


def _keeps_results(job: JobPlan, stream: Input, fit: Fit) -> bool:
    """Return whether the results so far would have had the same values with these types, and the sink can take both."""
    schemas, plan = fit
    for name in job.plan.programs[stream.key].columns:
        old, new = job.schemas[stream.key][name].type, schemas[stream.key][name].type
        if old != new and harm(old, new, usage.operations(job.query.tree, name), was_closed=True):
            return False
    return all(_takes(emission, plan.outputs[name]) for name, emission in job.emissions.items())


def _takes(emission: Emission, wider: Output) -> bool:
    """Return whether an output's sink can go on with wider types."""
    if wider.names != emission.output.names:
        return False
    retyped = {i for i, (old, new) in enumerate(zip(emission.output.types, wider.types, strict=True)) if old != new}
    keys = emission.to_key or wider.key_columns or ()
    return not emission.target or emission.rewrites_all or emission.target.can_retype(retyped, keys)


def bad_row_error(job: JobPlan, stream: Input, result: ChunkResult, wider: Schema) -> UbikError:
    assert result.first_bad
    place, row = result.first_bad
    narrow = [
        name
        for name, lines in result.misfits.items()
        if name != RECORD and row.line in lines and wider[name].type != job.schemas[stream.key][name].type
    ]
    advice = _advice(job, stream, narrow[0], wider) if narrow else row.fix
    fix = f"{advice}. Or use" if advice else "Fix the row, or use"
    message = labelled(stream.label, f"{place}: {row.cause}")
    return UbikError(row.code, message, f"{fix} on_error='skip' (--on-error skip) to set it aside.")


def _advice(job: JobPlan, stream: Input, name: str, wider: Schema) -> str | None:
    """Return the `schema` that takes a column's odd value, and what it costs, if the query can run with it."""
    schema, kind = job.schemas[stream.key], wider[name].type
    if job.fitter.samplers[stream.key].observer.columns.member(name).has_long_integers:
        kind = datatypes.map_leaves(
            datatypes.parse(kind), lambda leaf: "DECIMAL(38,9)" if leaf.id == "double" else str(leaf)
        )
    schemas = job.schemas | {stream.key: schema | {name: replace(wider[name], type=kind)}}
    try:
        job.fitter.plan(schemas)
    except UbikError:
        return None
    advice = f"schema='{name if name.isidentifier() else ident(name)} {kind}' would take it"
    if not job.options.checkpoint:
        return advice
    if is_widening(schema[name].type, kind) and not job.harm_of_casting(job.schemas, schemas):
        return f"{advice}, and the checkpoint stays valid"
    return f"{advice} in a job that starts over, with a new checkpoint"
