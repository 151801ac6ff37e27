"""The versions of the stored format, and how each one's records read in the terms of the present one.

Version 1 has a module of its own. Version 2 is version 3 without a journal: its progress has every entry.
"""

from __future__ import annotations

from typing import Any

from ..errors import UbikError
from . import version1
from .identity import Job
from .journal import Journal
from .migrate import connectors, streams
from .progress import Progress

FORMAT_VERSION = 3


def unreadable(path: str, cause: str) -> UbikError:
    hint = "Restore it, and its sink, from a copy, or give another path to start over. It has not been changed."
    return UbikError("CHECKPOINT_READ_FAILED", f"The checkpoint {path} cannot be read: {cause}", hint)


def require_known(path: str, version: int) -> None:
    if version > FORMAT_VERSION:
        cause = f"its format is version {version}, and this release reads up to {FORMAT_VERSION}. Upgrade ubik-duck."
        raise unreadable(path, cause)


def has_journal(version: int) -> bool:
    return version > 2


def decode(version: int, job: dict[str, Any], progress: dict[str, Any], journal: Journal) -> tuple[Job, Progress]:
    if version == 1:
        job, progress = version1.job(job), version1.progress(progress)
    for stream in progress["streams"].values():
        stream.update(clock=streams.clock(version, stream["clock"]), schema=streams.schema(version, stream["schema"]))
    for key, stream in progress["streams"].items():
        stream["position"] = connectors.position(version, job["sources"][key], stream["position"])
    if receipt := connectors.receipt(version, job["to"], progress["sinks"].get("to", {})):
        progress["sinks"]["to"] = receipt
    return Job(**job), journal.completed(Progress.from_json(progress))
