"""Warnings about a job that can run, but perhaps not as its user expects."""

from __future__ import annotations

import os
import re

from ..checkpoint import outbox
from ..checkpoint.store import Store
from ..duck import datatypes
from ..duck.results import OP
from ..errors import placed
from ..job.emission import Emission
from ..job.plan import JobPlan
from ..operators.recompute import Recompute
from .applicability import unused_options

_TRUNCATED_TIME = re.compile(r"\b(date_?trunc|time_bucket|strftime|date)\"?\(|(::| AS )\"?DATE\b", re.IGNORECASE)


def about_options(job: JobPlan) -> list[str]:
    """Warn of options that were given and cannot apply, and of a followed folder that is not there."""
    unread = [
        f"The query does not read {f'the stream {name}' if name else 'source'}, so it is not opened."
        for name in job.spec.unread
    ]
    patterns = (source.name.removeprefix("file://") for source in job.sources if source.name.startswith("file://"))
    folders = (os.path.dirname(re.split(r"[*?[]", each)[0]) for each in patterns if job.options.follow)
    absent = [f"The folder {each} does not exist. The job waits for it." for each in folders if not os.path.isdir(each)]
    return [*unread, *absent, *unused_options(job)]


def about_plan(job: JobPlan) -> list[str]:
    """Return the warnings that a job gets when it is planned."""
    slow = (each for each in job.plan.operators(Recompute) if each.full_runs and job.options.follow)
    said = [
        placed(
            each.place,
            f"The step {each.name}, {each.text}, runs again over all its rows {each.full_runs}, so it slows as they grow. "
            "explain() shows it. An equality between its inputs would let it run for single keys.",
        )
        for each in slow
    ]
    return [*said, *(placed(each.place, text) for each in job.emissions.values() if (text := _about_appending(each)))]


def _about_appending(emission: Emission) -> str | None:
    """Warn if rows that revise earlier ones go into a sink that keeps both, and the user did not ask for that."""
    plan, target = emission.plan, emission.target
    if emission.options.emit or not (emission.revises and target and target.only_appends(plan.result.key_columns)):
        return None
    what = "a group again whenever that changes" if emission.updates else f"inserts and deletes, marked by {OP}"
    said = [
        f"{target.name} only appends, and gets {what}, so its rows must not be summed.",
        f"A DuckDB table would hold the current result, and emit='{emission.emit}' silences this warning.",
    ]
    keys = plan.aggregate.groups.key_texts if plan.aggregate and not plan.window else []
    if time := next(filter(_TRUNCATED_TIME.search, keys), None):
        said.append(f"To get each period once, when it is complete, group by TUMBLE in place of {time}.")
    return " ".join(said)


def about_retyped_deletes(job: JobPlan, emission: Emission, store: Store) -> str | None:
    """Warn if the stored result is about to take the job's types, and its rows have left with others."""
    progress, name = store.progress, emission.name
    has_results = name in progress.outputs and progress.outputs[name].produced
    if not (emission.output.retracts and emission.has_op and has_results) or emission.into_table:
        return None
    retyped = (
        old.type
        for key, schema in progress.schemas.items()
        for name, old in schema.items()
        if job.schemas[key].get(name, old).type != old.type
    )
    if all(map(datatypes.has_unknown, retyped)):  # NULL is NULL in any type
        return None
    columns = zip(
        emission.output.names, outbox.stored_types(store.manifest, name), emission.output.stored_types, strict=False
    )
    changed = [f"{name} from {old} to {new}" for name, old, new in columns if old != new]
    if not changed:
        return None
    return (
        f"The result's type has changed: {', '.join(changed)}. A delete has the new type even if its insert had the "
        "old, as 10.0 for 10, so cast earlier rows before you match them."
    )
