"""Puts what a step gives into each output's outbox."""

from __future__ import annotations

from ..checkpoint.outbox import Outbox
from ..checkpoint.provisional import Provisional
from ..checkpoint.store import Store
from ..checkpoint.transaction import Cause, Transaction
from ..job.emission import Emission
from ..operators.base import Delta


def store_results(store: Store, tx: Transaction, emission: Emission, delta: Delta, *, restates: bool = False) -> None:
    """Append an output's share of a step. In a step that gives all rows again, it takes them only if it `restates`."""
    if restates and emission.changelog:
        delta = emission.changelog.restated(tx)
    is_repeated = tx.cause is Cause.RESTATE and emission.changes and not (restates or emission.changelog)
    if delta.rows and not (emission.emits_whole or is_repeated):
        outbox = Outbox(store, emission.name)
        replaces = delta.replaces and not Provisional(outbox, tx).are_out  # which are then all that the sink has
        deletes = delta.deletes.query() if delta.deletes else None
        outbox.append(emission.output.query(delta.rows), deletes, replaces=replaces)
