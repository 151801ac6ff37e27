"""One process's part in one pass over a sharded graph. The driver and every shard have one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import pyarrow as pa

from ...checkpoint.transaction import Transaction
from ...duck.results import Results
from ...operators.base import Delta, Relation
from .parcels import Parcel, joined_states
from .placement import Placement


class Pass:
    """Its operators `step`, or if it `only_looks`, give their `current` rows."""

    def __init__(self, placement: Placement, tx: Transaction, arrived: Mapping[str, str], *, only_looks: bool) -> None:
        self._placement, self._graph, self._only_looks = placement, placement.graph, only_looks
        self.tx, self._arrived = tx, dict(arrived)
        self.deltas: dict[str, Delta] = {}

    def take_states(self, parcels: Sequence[Parcel]) -> None:
        for name, table in joined_states(parcel.states for parcel in parcels).items():
            self._arrived[name] = self.tx.borrow(table)

    def run(self, name: str, parcels: Sequence[Parcel]) -> None:
        """Run an operator. `parcels` have the inputs that were computed elsewhere."""
        operator = self._placement.operators[name]
        self.take_states(parcels)
        inputs = [
            self._input(source, [each for each in parcels if each.source == source]) for source in operator.inputs
        ]
        rows = [delta.rows for delta in inputs]
        partials = self._graph.partials(self.tx, operator, rows, self._arrived)
        if self._only_looks:
            self.deltas[name] = Delta(operator.current(self.tx, rows, partials))
        else:
            self.deltas[name] = operator.step(self.tx, inputs, partials)

    def _input(self, source: str, parcels: Sequence[Parcel]) -> Delta:
        if not parcels:
            return self.deltas[source]
        watermarks = [parcel.watermark for parcel in parcels]
        watermark = None if None in watermarks else min(time for time in watermarks if time is not None)
        if any(parcel.states for parcel in parcels):
            return Delta(Relation(), watermark)  # there were rows, and the states stand for them
        rows = self._borrowed([parcel.rows for parcel in parcels if parcel.rows])
        keys = self._borrowed([parcel.changed_keys for parcel in parcels if parcel.changed_keys])
        return Delta(Relation().then(source, rows) if rows else None, watermark, changed_keys=keys and f"({keys})")

    def _borrowed(self, pieces: Sequence[Results]) -> str | None:
        if not pieces:
            return None
        whole = replace(pieces[0], table=pa.concat_tables(piece.table for piece in pieces))
        return f"SELECT {whole.select_list()} FROM {self.tx.borrow(whole.table)}"

    def pack(self, source: str, receiver: str) -> Parcel:
        """Pack an operator's rows for their receiver, reduced to its partial states if it has any."""
        delta, placement, tx = self.deltas[source], self._placement, self.tx
        parcel = Parcel(source=source, watermark=delta.watermark)
        if delta.changed_keys:
            parcel = replace(parcel, changed_keys=tx.export(f"FROM {delta.changed_keys}"))
        if not delta.rows:
            return parcel
        if queries := self._graph.partial_queries(tx, placement.operators[receiver], delta.rows):
            states = {name: tx.export(placement.routed(receiver, name, sql)).table for name, sql in queries.items()}
            return replace(parcel, states=states)
        return replace(parcel, rows=tx.export(placement.routed(receiver, source, delta.rows.query())))
