"""Deliveries that wait for the end of their commit, in a folder that readers and VACUUM pass over."""

from __future__ import annotations

import json
import secrets
from dataclasses import replace

import pyarrow as pa

from ...duck.results import Results
from ..mirror.commit import as_arrow_stream
from ..sink import Delivery
from ..storage import Storage

_FOLDER = "_ubik_staged"


class Staging:
    """Each is known by a random ticket, so that a run that loses the race to commit has overwritten nothing."""

    def __init__(self, storage: Storage, job: str) -> None:
        self._storage, self._job = storage, job

    def _path(self, ticket: int) -> str:
        return f"{_FOLDER}/{self._job}-{ticket}.arrow"

    def put(self, delivery: Delivery) -> int:
        """Gives the ticket, which is never 0."""
        rows = delivery.results.table.append_column("step", delivery.steps).append_column("is_delete", delivery.deletes)
        rows = rows.replace_schema_metadata(
            {"first": str(delivery.first), "types": json.dumps(list(delivery.results.types))}
        )
        ticket = 1 + secrets.randbits(52)
        self._storage.write(self._path(ticket), as_arrow_stream(rows, "lz4"))
        self._storage.sync([_FOLDER])
        return ticket

    def has(self, ticket: int) -> bool:
        return self._storage.stamp(self._path(ticket)) is not None

    def get(self, ticket: int, last: Delivery) -> Delivery:
        """`last` is the delivery that ends the commit."""
        rows = pa.ipc.open_stream(self._storage.read(self._path(ticket))).read_all()
        notes, width = rows.schema.metadata, rows.num_columns - 2
        results = Results(rows.select(range(width)), last.results.names, json.loads(notes[b"types"]))
        return replace(last, first=int(notes[b"first"]), results=results, steps=rows[width], deletes=rows[width + 1])

    def remove(self, ticket: int) -> None:
        self._storage.remove(self._path(ticket))
