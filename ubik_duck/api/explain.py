"""A plan in words."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Iterator

from .. import native
from ..duck.quoting import commas
from ..formats.scanner import Scanner, Unscannable
from ..job import evolution
from ..job.emission import Emission
from ..job.inputs import Input
from ..job.plan import JobPlan
from ..operators.base import Operator, Retention
from ..options import Ending
from ..plan.output import Amendment, Plan
from ..runtime.shards.placement import Placement

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_QUOTED_OR_LINE = re.compile(r"""(?:"[^"]*"|'[^']*'|[^\n])+""")
_AMENDMENTS = {
    Amendment.ADD: "are provisional; the next run gives those that are new or have changed",
    Amendment.RETRACT: "are provisional; the next run updates or deletes them",
    Amendment.CUT: "are provisional; the next run cuts them off the sink, and writes them anew",
    Amendment.REPLACE: "are provisional; the next run replaces them all",
}


def _escaped(text: str) -> str:
    """Return text with its control characters written out, as a terminal would obey them."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def facts(job: JobPlan) -> list[tuple[str, str]]:
    plan = job.plan
    streams = [(stream, plan.programs[key]) for key, stream in job.inputs.items()]
    working = [operator for operator in plan.graph.operators if not (operator.tables() and operator.name in plan.idle)]
    change = job.migration and job.migration.evolution
    rows = [
        *(("source", _of(stream, stream.source.name)) for stream, _ in streams),
        *(("reads", _of(stream, _columns(program.columns.items()))) for stream, program in streams),
        *(("reader", _of(stream, _reader(job, stream))) for stream, _ in streams),
        *(_statements(plan) if plan.is_script else _operators(plan)),
        *(("watermark", _of(stream, _behind(stream.delay))) for stream in _timed(job)),
        *(fact for operator in working for fact in operator.facts()),
        ("state", _state(job, working)),
        *_shards(job),
        *(("table", f"{name}: {_columns(table.properties.typed)}") for name, table in plan.tables.items()),
        *(fact for emission in job.emissions.values() for fact in _output(job, emission)),
        ("checkpoint", job.options.checkpoint or "none"),
        *(("evolve", line) for line in (evolution.describe(job, change) if change else ())),
    ]
    return [(name, _escaped(text)) for name, text in rows]


def _operators(plan: Plan) -> list[tuple[str, str]]:
    names = " -> ".join(operator.name for operator in plan.graph.operators)
    return [("operators", names), ("window", plan.window.text if plan.window else "none")]


def _statements(plan: Plan) -> Iterator[tuple[str, str]]:
    """Yield each statement's operators, with the results that share them."""
    graph, users = plan.graph, collections.defaultdict[str, list[str]](list)
    for end in (*(each.operator for each in plan.tables.values()), *(each.operator for each in plan.outputs.values())):
        for place in dict.fromkeys(operator.place for operator in graph.up_to(end).operators):
            users[place].append(graph.named(end).place)
    for place in filter(None, users):
        shared = f"; shared by {commas(users[place])}" if len(users[place]) > 1 else ""
        yield "operators", f"{place}: {commas(each.name for each in graph.operators if each.place == place)}{shared}"


def _output(job: JobPlan, emission: Emission) -> list[tuple[str, str]]:
    rows = [
        ("emits", _emits(job, emission)),
        *_open_results(job, emission),
        ("result", _columns(zip(emission.output.names, emission.output.types, strict=True))),
        ("to", emission.target.name if emission.target else "the caller"),
    ]
    return [(title, f"{emission.place}: {text}") for title, text in rows] if job.plan.is_script else rows


def _of(stream: Input, text: str) -> str:
    return f"{stream.label}: {text}" if stream.label else text


def _columns(columns: Iterable[tuple[str, object]]) -> str:
    return commas(f"{name} {kind}" for name, kind in columns) or "no column"


def _reader(job: JobPlan, stream: Input) -> str:
    sample, wanted = job.fitter.samplers[stream.key].first_sample(), job.wanted[stream.key]
    if not sample and native.compiled:
        return "not known until the source has a record"
    if sample and sample.kind == "typed":
        return "Arrow, as there is no JSON or CSV to parse"
    dialect = sample.records(wanted.schema).dialect if sample else None
    try:
        Scanner(wanted, dialect)
    except Unscannable as reason:
        return f"{'Arrow and DuckDB' if dialect else 'DuckDB'}, as {reason}"
    return "the compiled scanner, and DuckDB for the records that it leaves"


def _behind(delay: int | None) -> str:
    return "none: results wait for the end" if delay is None else f"{delay / 1e6:g} seconds behind"


def _timed(job: JobPlan) -> list[Input]:
    return [stream for key, stream in job.inputs.items() if job.plan.programs[key].time]


def _state(job: JobPlan, operators: list[Operator]) -> str:
    if growing := [each.name for each in operators if each.retention is Retention.UNBOUNDED]:
        return f"unbounded, in {commas(growing)}"
    if job.plan.graph.reads_clock:
        return "bounded: it is freed as time passes"
    if delays := [stream.delay for stream in _timed(job)]:
        until = "until the flush" if job.options.ending is Ending.FINAL else "without a watermark_delay"
        return f"unbounded {until}" if None in delays else "bounded: it is freed as the watermark moves"
    return "bounded" if job.plan.graph.tables() else "none"


def _shards(job: JobPlan) -> list[tuple[str, str]]:
    if not job.options.shard_count:
        return []
    graph, count = job.plan.graph, job.options.shard_count
    sharded = Placement(graph, count).sharded
    split = [each.name for each in graph.operators if each.tables() and each.name in sharded]
    whole = [each.name for each in graph.operators if each.tables() and each.name not in sharded]
    text = f"{count}, for {commas(split) or 'nothing'}"
    return [("shards", f"{text}; not split: {commas(whole)}" if whole else text)]


def _open_results(job: JobPlan, emission: Emission) -> list[tuple[str, str]]:
    if (amendment := emission.output.mode.amendment) is Amendment.RETRACT and job.options.early:
        return [("open results", "are given after each batch as they stand, and corrected until they are final")]
    return (
        [("open results", _AMENDMENTS[amendment])] if job.spec.ends_provisionally and amendment in _AMENDMENTS else []
    )


def _emits(job: JobPlan, emission: Emission) -> str:
    plan = emission.plan
    if emission.emit == "changes" and emission.changes:
        return "inserts and deletes after each batch"
    if emission.updates:
        return "each changed group after each batch"
    if blocking := plan.result.properties.blocking:
        return f"at the end of the source, as {blocking} needs the whole result"
    if plan.aggregate:
        return "each window once, when it closes" if plan.window else "at the end of the source"
    if plan.graph.combines:
        return "each row once, as soon as it is certain"
    return "each row once, when the watermark proves it complete" if _timed(job) else "each row as it comes"


def statements(job: JobPlan) -> list[tuple[str, str]]:
    """Return each operator's SQL with a title. Only its line breaks outside quotes are left as they are."""
    found = (statement for operator in job.plan.graph.operators for statement in operator.statements())
    return [(title, _QUOTED_OR_LINE.sub(lambda line: _escaped(line[0]), sql)) for title, sql in found]


def explain(job: JobPlan) -> str:
    lines = [f"{name:<14}{text}" for name, text in facts(job)]
    return "\n".join([*lines, *(f"\n-- {title}\n{sql};" for title, sql in statements(job))])
