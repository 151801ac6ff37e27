"""A stream's clock and schema in format versions 1 and 2, as the present records."""

from __future__ import annotations

import base64

import pyarrow as pa

from ...duck.engine import carry, registered, scratch
from ..clock import NO_TIME
from ..records import Record


def clock(version: int, stored: Record) -> Record:
    """Return the present record of a clock. Version 1 lacks a partition's `writer`, and 2 may lack its `leap`."""
    lacking = {"writer": "", "leap": None, "ahead": NO_TIME}
    tracks = {number: lacking | track for number, track in stored["tracks"].items()}
    for track in tracks.values():
        if version == 1 and (held := track["held"]):
            track["held"] = held | {"row": _with_text_for_intervals(held["row"])}
    return stored | {"tracks": tracks}


def schema(stored: Record) -> Record:
    """Return the present record of a schema. A column of version 1 has only `type` and `style`, and 2 adds `key`."""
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
