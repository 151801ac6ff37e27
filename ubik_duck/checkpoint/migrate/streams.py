"""A stream's clock and schema, from the records of any format version to the present ones.

A job that has opened an older checkpoint publishes present records under that version, so those pass unchanged.
"""

from __future__ import annotations

import base64
from typing import Any

import pyarrow as pa

from ...duck.engine import carry, registered, scratch

Record = dict[str, Any]


def clock(version: int, stored: Record) -> Record:
    """Return the present record of a clock. Version 1 lacks a partition's `writer`, and 2 may lack its `leap`."""
    if version > 2:
        return stored
    tracks = {number: {"writer": "", "leap": None} | track for number, track in stored["tracks"].items()}
    for track in tracks.values():
        if version == 1 and (held := track["held"]):
            track["held"] = held | {"row": _with_text_for_intervals(held["row"])}
    return stored | {"tracks": tracks}


def schema(version: int, stored: Record) -> Record:
    """Return the present record of a schema. A column of version 1 has only `type` and `style`, and 2 adds `key`."""
    if version > 2:
        return stored
    return {
        name: {"key": "", "epochs": [], "is_required": False, "marks": {}} | column for name, column in stored.items()
    }


def _with_text_for_intervals(encoded: str) -> str:
    """Return a held row, which is Arrow IPC in base64, with text where version 1 has Arrow's own intervals."""
    with registered(scratch(), "__ubik_held", pa.ipc.open_stream(base64.b64decode(encoded)).read_all()) as con:
        row, sink = carry(con, "FROM __ubik_held"), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, row.schema) as writer:
        writer.write_table(row)
    return base64.b64encode(sink.getvalue()).decode()
