"""Finds the files that a job has read, once its source has been moved."""

from __future__ import annotations

import os

from ..source import Position
from .entry import Entry, beside, inode_of
from .finding import Search
from .pattern import Pattern, log_of


def moved(position: Position, old: str, new: str) -> Position | None:
    """Return the position in the new source, or None if that has none of the files. A file is known by its bytes."""
    pattern, entries = Pattern(new, ()), {key: Entry(**stored) for key, stored in position.items()}
    listed = [item.path for item in beside(pattern.path)] if pattern.is_one_file else list(pattern.files())
    in_each_folder, logs = {os.path.dirname(path): path for path in listed}.values(), set(listed)
    listed += [item.path for log in in_each_folder for item in beside(log) if log_of(item.path) in logs]
    free, found = dict.fromkeys(listed), dict[str, str]()
    read = {key: entry for key, entry in entries.items() if entry.mark}
    for is_by_name in (True, False):  # so that two files with the same bytes keep their names
        for key, entry in read.items():
            expected = _expected(entry.path, old, pattern)
            candidates = [expected] if is_by_name else list(free)
            if key not in found and (path := next((p for p in candidates if p in free and entry.is_at(p)), None)):
                found[key] = path
                del free[path]
    for key, entry in entries.items():
        path, name = found.get(key) or _expected(entry.path, old, pattern), _expected(entry.name, old, pattern)
        is_renamed = entry.name == entry.path and log_of(path) != name  # and not rotated
        inode = (inode_of(path) if key in found or not entry.mark else None) or 0
        entry.path, entry.name = path, path if is_renamed else name
        entry.rotated |= entry.path != entry.name
        entry.gone &= key not in found
        entry.copied |= inode != entry.inode
        entry.inode = inode
    search = Search({})
    places = [
        *found.values(),
        *filter(None, (search.compressed_copy(entries[key]) for key in read if key not in found)),
    ]
    # Beside one file may be its rotations, but also the old source itself, which shows nothing about the new.
    if read and not any(path.startswith(pattern.path) or not pattern.is_one_file for path in places):
        return None
    return {key: vars(entry) for key, entry in entries.items()}


def has_rotated(position: Position) -> bool:
    """Return whether one name may have stood for several files. No other kind of source has such entries."""
    return any(isinstance(entry, dict) and entry.get("rotated") for entry in position.values())


def _expected(path: str, old: str, new: Pattern) -> str:
    """Return where a file of the old source is, if it has kept its place within that."""
    if new.is_one_file and path.startswith(old):
        return new.path + path.removeprefix(old)
    root = os.path.commonpath([old, os.path.dirname(path)])
    return os.path.join(_folder(new), os.path.relpath(path, root))


def _folder(pattern: Pattern) -> str:
    folder = pattern.path
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    return folder
