"""The records of format versions 1 and 2, as the present ones. Their tables have no ids until `state` gives those."""

from __future__ import annotations

import re

from ..progress import RESULT, SOURCE
from ..records import FileTables, Record, Records
from . import connectors, streams

_OUTPUT = ("produced", "delivered", "delivery_rows", "replaces_from")
_NO_PROVISIONAL: Record = {"provisional_from": None, "cuts": [], "final_receipt": {}}
# What version 1 lacks. Its OVERs did not go by event time, and its jobs keep the plans that their state was made by.
_JOB: Record = {"state_ttl": None, "has_final_over": False, "incomplete": {}, "sink_from": 0}
_PROGRESS = dict.fromkeys(("shards", "delivery_rows", "replaces_from", "committed_at", "commit_seconds"))


def upgrade(version: int, records: Records, tables: FileTables) -> Records:
    job, progress, manifest = _from_version_1(records, tables) if version == 1 else records
    job = _JOB | job
    job |= {"overs_by_time": job["has_final_over"], "shares_ctes": True, "steps": {}, "provisional": False}
    job["changes"] = dict.fromkeys(job["sources"], ("none", ()))  # even if a stream has _op first
    job |= {"to_key": [], "by_whole_keys": True, "is_script": False}
    job["outputs"] = {RESULT: dict(job)}
    return Records(job, _progress(version, job, _PROGRESS | progress), list(map(_table, manifest)))


def _from_version_1(records: Records, tables: FileTables) -> Records:
    """Return version 2's records. Version 1 had one stream, one aggregate at most, and no manifest."""
    job, progress = records.job | {"sources": {SOURCE: records.job["source"]}}, dict(records.progress)
    progress["streams"] = {
        SOURCE: {"name": "source"} | {name: progress[name] for name in ("schema", "position", "clock", "counts")}
    }
    numbers = {"emitted": progress["emitted_batch"], "released": progress["released"]}
    numbers |= {f"compacted {i}": rows for i, rows in enumerate(progress["compacted_rows"])}
    progress["cursors"] = {
        "aggregate_1": {name: number for name, number in numbers.items() if number is not None},
        "recompute_1": {} if numbers["emitted"] is None else {"emitted": numbers["emitted"]},
        "limit_1": {"seen": progress["matched"]},
    }
    progress["state_rows"] = {f"state_{i}": rows for i, rows in enumerate(progress["state_rows"])}
    own = (name for name in tables if re.fullmatch(r"seen|shown|state_\d+", name))
    manifest = [
        {
            "name": name,
            "operator": "",
            "columns": [{"name": each, "type": kind} for each, kind in tables.get(name, {}).items()],
            "key": [],
        }
        for name in dict.fromkeys(["outbox", "rejects", *progress["state_rows"], *own])
    ]
    return Records(job, progress, manifest)


def _progress(version: int, job: Record, stored: Record) -> Record:
    receipt = connectors.receipt(version, job["to"], stored["sinks"].get("to", {}))
    progress = stored | {
        "outputs": {RESULT: {key: stored[key] for key in _OUTPUT} | _NO_PROVISIONAL | {"name": "", "receipt": receipt}},
        "sinks": {name: each for name, each in stored["sinks"].items() if name != "to"},
        "kept": {},
        "cursors": _cursors(stored["cursors"]),
    }
    progress["streams"] = {
        key: {"backlog": None}
        | stream
        | {
            "clock": streams.clock(version, stream["clock"]),
            "schema": streams.schema(stream["schema"]),
            "position": connectors.position(job["sources"][key], stream["position"]),
        }
        for key, stream in stored["streams"].items()
    }
    return progress


def _cursors(stored: Record) -> Record:
    """Return the cursors with each table's size at its last merge in its own, where an aggregate had them all."""
    cursors = {name: dict(cursor) for name, cursor in stored.items()}
    for name, cursor in stored.items():
        for key in (key for key in cursor if key.startswith("compacted ")):
            cursors.setdefault(f"{name}_{key.removeprefix('compacted ')}", {})["merged"] = cursors[name].pop(key)
    return cursors


def _table(stored: Record) -> Record:
    return stored | {"holds": [], "columns": [column | {"id": ""} for column in stored["columns"]]}
