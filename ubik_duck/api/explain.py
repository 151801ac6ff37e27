"""A plan in words."""

from __future__ import annotations

from ..duck.quoting import commas
from ..runtime.job import PlannedJob


def facts(job: PlannedJob) -> list[tuple[str, str]]:
    plan = job.plan
    rows = [
        ("source", job.source.name),
        ("reads", commas(f"{name} {kind}" for name, kind in plan.program.columns.items()) or "no column"),
        ("operators", " -> ".join(operator.name for operator in plan.graph.operators)),
        ("window", plan.window.text if plan.window else "none"),
    ]
    if plan.window:
        behind = "none: windows wait for the end" if job.delay is None else f"{job.delay / 1e6:g} seconds behind"
        rows.append(("watermark", behind))
    return [
        *rows,
        *(fact for operator in plan.graph.operators for fact in operator.facts()),
        ("state", _state(job)),
        ("emits", _emits(job)),
        ("result", commas(map("{} {}".format, plan.names, plan.types))),
        ("checkpoint", job.options.checkpoint or "none"),
        ("to", job.target.name if job.target else "the caller"),
    ]


def _state(job: PlannedJob) -> str:
    plan = job.plan
    if not plan.aggregate:
        return "no groups"
    unit = "row" if plan.aggregate.groups.keeps_rows else "group"
    if plan.window and not job.emission.emits_whole and job.delay is not None:
        return f"bounded by the open windows: each {unit} leaves when its window closes"
    return f"unbounded: every {unit} stays" + (
        " until the flush" if plan.window and not job.emission.emits_whole else ""
    )


def _emits(job: PlannedJob) -> str:
    if not job.plan.aggregate or job.emission.updates:
        return "each changed group after each batch" if job.emission.updates else "each row as it comes"
    if job.plan.waits:
        return f"at the end of the source, as {job.plan.waits} needs the whole result"
    return "each window once, when it closes" if job.plan.window else "at the end of the source"


def statements(job: PlannedJob) -> list[tuple[str, str]]:
    return [statement for operator in job.plan.graph.operators for statement in operator.statements()]


def explain(job: PlannedJob) -> str:
    lines = [f"{name:<14}{text}" for name, text in facts(job)]
    return "\n".join([*lines, *(f"\n-- {title}\n{sql};" for title, sql in statements(job))])
