"""The parts of a job's progress that have an entry for each file or partition, stored so that a commit writes few.

The progress that each commit writes has only the entries that changed lately. Once those are many, they are appended
to the table `positions` as a page, and a later page overrules an earlier one.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import filterfalse
from typing import Any

from .clock import PartitionState
from .progress import Progress

_MOST_RECENT = 32
_Parts = dict[tuple[str, str], dict[Any, Any]]  # entries, by their stream's key and their own name


@dataclass(frozen=True)
class Journal:
    """The contents of the table `positions`."""

    pages: tuple[str, ...] = ()
    parts: _Parts = field(default_factory=dict)  # what the pages add up to
    written: int = 0  # how many entries the pages have, with those that are overruled

    @staticmethod
    def of(pages: Iterable[str]) -> Journal:
        pages, parts, written = tuple(pages), _Parts(), 0
        for page in pages:
            for stream, name, entries in json.loads(page):
                typed = PartitionState.from_records(entries) if name == "tracks" else entries
                parts.setdefault((stream, name), {}).update(typed)
                written += len(entries)
        return Journal(pages, parts, written)

    def completed(self, stored: Progress) -> Progress:
        """Return a stored progress with all its entries."""
        return _with_parts(stored, {part: self.parts.get(part, {}) | each for part, each in _parts(stored).items()})

    def record(self, progress: Progress) -> tuple[Journal, str]:
        """Return the journal and the JSON that together store a progress. The journal differs in its last page at most."""
        parts = _parts(progress)
        recent = {
            part: dict(filterfalse(self.parts.get(part, {}).items().__contains__, entries.items()))
            for part, entries in parts.items()
        }
        has_lost_entries = any(
            len(parts.get(part, ())) < len(filed) + sum(key not in filed for key in recent.get(part, ()))
            for part, filed in self.parts.items()
        )
        if _count(recent) <= _MOST_RECENT and not has_lost_entries:
            return self, _with_parts(progress, recent).dumps()
        filed, written = {part: dict(entries) for part, entries in parts.items()}, self.written + _count(recent)
        if has_lost_entries or written > 2 * _count(parts):
            journal = Journal((_page(parts),), filed, _count(parts))
        else:
            journal = Journal((*self.pages, _page(recent)), filed, written)
        return journal, _with_parts(progress, {part: {} for part in parts}).dumps()


def _count(parts: _Parts) -> int:
    return sum(map(len, parts.values()))


def _page(parts: _Parts) -> str:
    return json.dumps(
        [[*part, entries] for part, entries in parts.items() if entries], default=PartitionState.to_record
    )


def _parts(progress: Progress) -> _Parts:
    parts = _Parts()
    for key, stream in progress.streams.items():
        parts[key, "position"] = stream.position
        parts[key, "tracks"], parts[key, "next_lines"] = stream.clock.partitions, stream.clock.next_lines
    return parts


def _with_parts(progress: Progress, parts: _Parts) -> Progress:
    streams = {}
    for key, stream in progress.streams.items():
        clock = replace(stream.clock, partitions=parts[key, "tracks"], next_lines=parts[key, "next_lines"])
        streams[key] = replace(stream, position=parts[key, "position"], clock=clock)
    return replace(progress, streams=streams)
