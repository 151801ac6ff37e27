"""A plan in words."""

from __future__ import annotations

from ..duck.quoting import commas
from ..planner.lanes import Selection
from ..planner.names import FRESH, GROUPS, ROWS
from ..runtime.job import PlannedJob


def facts(job: PlannedJob) -> list[tuple[str, str]]:
    plan, options = job.plan, job.options
    rows = [
        ("source", job.source.name),
        ("reads", commas(f"{name} {kind}" for name, kind in plan.program.columns.items()) or "no column"),
        ("window", plan.window.text if plan.window else "none"),
    ]
    if plan.window:
        rows.append(
            (
                "watermark",
                "none: windows wait for the end" if job.delay is None else f"{job.delay / 1e6:g} seconds behind",
            )
        )
    for call in plan.lanes.calls if plan.lanes else ():
        size = "bounded" if call.aggregate.bounded else "unbounded: it grows with the group's rows"
        rows.append(("aggregate", f"{call.text} keeps {call.aggregate.keeps} ({size})"))
    if plan.seen_columns:
        rows.append(("deduplication", "keeps every key (unbounded)"))
    rows += [("state", _state(job)), ("emits", _emits(job))]
    rows += [("result", commas(map("{} {}".format, plan.names, plan.types)))]
    return [
        *rows,
        ("checkpoint", options.checkpoint or "none"),
        ("to", job.target.name if job.target else "the caller"),
    ]


def _state(job: PlannedJob) -> str:
    plan = job.plan
    if not plan.lanes:
        return "no groups"
    unit = "row" if plan.lanes.keeps_rows else "group"
    if plan.window and not job.emits_whole and job.delay is not None:
        return f"bounded by the open windows: each {unit} leaves when its window closes"
    return f"unbounded: every {unit} stays" + (" until the flush" if plan.window and not job.emits_whole else "")


def _emits(job: PlannedJob) -> str:
    if not job.plan.lanes or job.updates:
        return "each changed group after each batch" if job.updates else "each row as it comes"
    if job.plan.waits:
        return f"at the end of the source, as {job.plan.waits} needs the whole result"
    return "each window once, when it closes" if job.plan.window else "at the end of the source"


def statements(job: PlannedJob) -> list[tuple[str, str]]:
    plan, program = job.plan, job.plan.program
    steps = [(f"each batch, as {FRESH}", program.fresh)] if program.fresh else []
    steps.append((f"each batch, as {ROWS}" if plan.lanes else "each batch", program.rows))
    if plan.lanes:
        tables = [f"state_{i}" for i in range(len(program.updates))]
        steps += [(f"each batch, appended to {table}", sql) for table, sql in zip(tables, program.updates, strict=True)]
        sessions = f"({plan.lanes.sessions_sql(tables[0])})" if plan.window and plan.window.is_session else ""
        steps.append(
            (
                f"merging and finishing, as {GROUPS}",
                plan.lanes.groups_steps(tables, Selection(), sessions).query(f"FROM {GROUPS}"),
            )
        )
        steps.append(("the result", plan.result))
    return steps


def explain(job: PlannedJob) -> str:
    lines = [f"{name:<14}{text}" for name, text in facts(job)]
    return "\n".join([*lines, *(f"\n-- {title}\n{sql};" for title, sql in statements(job))])
