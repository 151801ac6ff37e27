"""Gives the results of a job that has evolved again, as far as they change."""

from __future__ import annotations

from collections.abc import Collection

from ..checkpoint.outbox import Outbox, delivery_end
from ..checkpoint.provisional import Provisional
from ..checkpoint.store import Store
from ..checkpoint.transaction import Cause, Transaction
from ..job.emission import Emission
from ..job.plan import JobPlan
from ..operators.aggregate import GroupAggregate, Trigger
from ..operators.base import Delta
from .results import store_results
from .sieve import Sieve, record


def renew_results(job: JobPlan, store: Store, renewed: Collection[str]) -> None:
    """Have the `renewed` outputs given again: at once if they are live or in a table, and else at the next flush.

    That step also fills whatever state is derived.
    """
    tx = Transaction(store, Cause.RESTATE, Sieve.of(job.plan, skips=True) if job.skips else None)
    given: dict[str, str | None] = {}
    for name in renewed:
        emission, outbox = job.emissions[name], Outbox(store, name)
        Provisional(outbox, tx).cursor.clear()
        if _is_due(emission, has_shown=outbox.progress.produced > job.record.outputs[name].sink_from):
            _keep_delivery(emission, outbox)
            given[name] = emission.changelog.take_all(tx) if emission.changelog else None
        elif emission.plan.aggregate and not job.plan.is_script:
            tx.cursor(emission.plan.aggregate.name).pop("emitted", None)
    if not (given or job.plan.is_script):
        return
    deltas = job.plan.graph.step(tx, {})
    for name, emission in job.emissions.items():
        if name in given:
            _restate(Outbox(store, name), tx, emission, deltas[emission.output.last], given[name])
        else:
            store_results(store, tx, emission, deltas[emission.output.last])
    tx.settle()
    record(store, tx)


def _is_due(emission: Emission, *, has_shown: bool) -> bool:
    is_live = any(each.trigger is Trigger.ON_CHANGE for each in emission.plan.operators(GroupAggregate))
    is_mirrored = emission.into_table and emission.changes and has_shown
    return not emission.emits_whole and (is_live or emission.output.retracts or is_mirrored)


def _keep_delivery(emission: Emission, outbox: Outbox) -> None:
    """Fix the end of the delivery that waits. The sink may have it already, so new results must not join it."""
    progress = outbox.progress
    if emission.target and progress.produced > progress.delivered:
        progress.receipt.setdefault("put_off_end", min(progress.produced, delivery_end(progress, progress.delivered)))


def _restate(outbox: Outbox, tx: Transaction, emission: Emission, delta: Delta, given: str | None) -> None:
    """Emit the whole result, or only the difference if the rows that were `given` so far are known."""
    rows = (emission.changelog.restated(tx) if emission.changelog else delta).rows
    if not rows or emission.is_relation:  # which gives its whole result in any case
        return
    whole, replaces = emission.output.query(rows), emission.into_table and emission.changes
    if replaces:
        Provisional(outbox, tx).forget()
    if replaces or not given:
        outbox.append(whole, None, replaces=replaces)
    else:
        outbox.append(f"({whole}) EXCEPT ALL FROM {given}", f"FROM {given} EXCEPT ALL ({whole})")
