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
    if plan.program.time:
        behind = "none: results wait for the end" if job.delay is None else f"{job.delay / 1e6:g} seconds behind"
        rows.append(("watermark", behind))
    steps = [fact for operator in plan.graph.operators for fact in operator.facts()]
    return [
        *rows,
        *steps,
        ("state", _state(job, steps)),
        ("emits", _emits(job)),
        ("result", commas(map("{} {}".format, plan.names, plan.types))),
        ("checkpoint", job.options.checkpoint or "none"),
        ("to", job.target.name if job.target else "the caller"),
    ]


def _state(job: PlannedJob, steps: list[tuple[str, str]]) -> str:
    """A step whose state nothing frees says so with the word unbounded."""
    if growing := [name for name, text in steps if "unbounded" in text]:
        return f"unbounded, in {commas(growing)}"
    if job.plan.program.time:
        return "unbounded until the flush" if job.delay is None else "bounded: it is freed as the watermark moves"
    return "bounded" if job.plan.graph.tables() else "none"


def _emits(job: PlannedJob) -> str:
    plan, emission = job.plan, job.emission
    if emission.emit == "changes" and plan.changes:
        return "inserts and deletes after each batch"
    if emission.updates:
        return "each changed group after each batch"
    if plan.waits:
        return f"at the end of the source, as {plan.waits} needs the whole result"
    if plan.aggregate:
        return "each window once, when it closes" if plan.window else "at the end of the source"
    return "each row once, when the watermark proves it complete" if plan.program.time else "each row as it comes"


def statements(job: PlannedJob) -> list[tuple[str, str]]:
    return [statement for operator in job.plan.graph.operators for statement in operator.statements()]


def explain(job: PlannedJob) -> str:
    lines = [f"{name:<14}{text}" for name, text in facts(job)]
    return "\n".join([*lines, *(f"\n-- {title}\n{sql};" for title, sql in statements(job))])
