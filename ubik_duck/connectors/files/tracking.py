"""Whether each of a source's files is still the file that was read, and where it has gone."""

from __future__ import annotations

import contextlib
import copy
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO

from ...errors import UbikError
from ...formats.compression import COMPRESSED, Seekable
from ..sink import PROVISIONAL_FILE, replaced_provisional
from ..source import MOST_PARTITIONS
from . import copies
from .entry import Entry, beside, changed, folder_of, inode_of, rotated_since
from .finding import Search
from .pattern import Pattern, Signature, log_of, signature

_MOST_RESCANS = 10
_MOST_HELD = 64


class _History:
    """Every file that a source has had, indexed so that a scan costs nothing for those that have gone."""

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}  # in the order that they were found, each under a key that never changes
        self.newest: dict[int, str] = {}  # the key of each partition's last file
        self._by_name = defaultdict[str, list[str]](list)
        self._gone: dict[str | int, str] = {}  # for a path or an inode, the last file that went from there
        self._partitions: dict[str, int] = {}  # by the names and paths of their files, uncompressed

    @property
    def next_key(self) -> int:
        return int(next(reversed(self.entries), -1)) + 1

    def record(self, key: str, entry: Entry) -> None:
        if key not in self.entries:
            self._by_name[entry.name].append(key)
            self.newest[entry.partition or 0] = key
        self.entries[key] = entry
        if entry.gone and entry.mark:
            self._gone[entry.path] = self._gone[entry.inode] = key
        if entry.partition is not None:
            self._partitions |= {COMPRESSED.sub("", path): entry.partition for path in (entry.name, entry.path)}

    def partition_for(self, entry: Entry) -> int:
        """Return that of the log that the file was, or of the file that was compressed to it, or else a new one."""
        number = self._partitions.get(COMPRESSED.sub("", entry.name), next(reversed(self.newest), -1) + 1)
        if number >= MOST_PARTITIONS:
            message = f"With watermark_per='file', a job can read {MOST_PARTITIONS:,} files besides their rotations."
            raise UbikError("LIMIT_EXCEEDED", message, "Name fewer files, or let them share a watermark.")
        return number

    def last_named(self, name: str) -> str | None:
        return self._by_name[name][-1] if name in self._by_name else None

    def gone_from(self, places: Iterable[str | int]) -> set[str]:
        """Return the keys of the files that last had these paths or inodes, and are still gone."""
        return {key for place in places if (key := self._gone.get(place)) and self.entries[key].gone}

    def named(self, names: Iterable[str]) -> set[str]:
        return {key for name in names for key in self._by_name.get(name, ())}


class Tracker:
    """A source's files. It watches those that are there, and looks for one that has gone only where a new one appears."""

    def __init__(self, pattern: Pattern, position: dict[str, Any], *, per_file: bool = False) -> None:
        self._pattern, self._per_file = pattern, per_file
        self._history = _History()
        for key in sorted(position, key=int):
            self._history.record(key, Entry(**position[key]))
        self.entries = self._history.entries
        self._watched = {key: entry for key, entry in self.entries.items() if not entry.gone}
        self._listed: Mapping[str, Signature] = {}
        self._signatures: dict[str, Signature | None] = {}
        self._held: dict[str, BinaryIO] = {}  # each partition's last file, in case it is deleted with rows unread
        self.moved: list[str] = []  # the entries that the last scan changed, which the position must record
        self.copies: dict[str, str] = {}  # files that are left unread for now, and the log that each repeats
        if pattern.is_missing and any(each.gone and each.mark and not each.rotated for each in self.entries.values()):
            raise pattern.not_found()

    def refresh(self) -> list[str]:
        """Follow rotations, add new files, and return the keys of those that may have more to read."""
        self.moved, self.copies = [], {}
        if not self._signatures and not self._pattern.is_one_file:  # with nothing to compare, the quick scan is wasted
            return self._scan_until_stable()
        self._listed = listed = self._pattern.files()
        now = {key: listed.get(entry.path) or signature(entry.path) for key, entry in self._watched.items()}
        due = [key for key in now if self._signatures.get(key, "unseen") != now[key]]
        has_only_grown = all(self._is_as_before(key, now[key]) for key in due)
        there = {(path, found[0]) for path, found in listed.items() if found[1] or not self._history.last_named(path)}
        if has_only_grown and there <= self._known():
            self._signatures |= now
            return [key for key in due if not self.entries[key].gone or key in self._held]
        return self._scan_until_stable()

    def likely_to_change(self) -> tuple[set[str], set[str]]:
        """Return the files that were read last, and their folders if a new file there may be the source's."""
        files = {self.entries[key].path for key in self._held}
        return files, set() if self._pattern.is_one_file else set(map(os.path.dirname, files))

    def partitions(self) -> set[int]:
        """Return the partitions that still have a file, if only an empty one."""
        named = filter(None, map(self._history.last_named, self._listed))
        present = (key for key, entry in self._watched.items() if not entry.gone)
        return {self.entries[key].partition or 0 for key in (*named, *present)}

    def newest(self) -> dict[int, str]:
        """Return the key of the last file of each partition that may have more to read."""
        return {number: self._history.newest[number] for number in {e.partition or 0 for e in self._watched.values()}}

    def _is_as_before(self, key: str, now: Signature | None) -> bool:
        entry, before = self.entries[key], self._signatures.get(key)
        return bool(before and now and before[0] == now[0] and (entry.gone or entry.is_at(entry.path)))

    def _known(self) -> set[tuple[str, int]]:
        return {(entry.path, entry.inode) for entry in self._watched.values() if not entry.gone}

    def _siblings(self) -> set[tuple[str, int]]:
        """Return the paths and inodes of all that is in the files' folders."""
        paths = [entry.path for entry in self._watched.values()]
        if self._pattern.is_one_file:
            paths.append(self._pattern.path)
        in_each_folder = {os.path.dirname(path): path for path in paths}.values()
        return {(item.path, item.inode()) for path in in_each_folder for item in beside(path)}

    def _scan_until_stable(self) -> list[str]:
        """Scan until no file was renamed or copied meanwhile, since such a scan may see it twice or not at all."""
        watched, signatures = self._watched, self._signatures
        for attempt in range(_MOST_RESCANS, -1, -1):
            self._watched = {key: copy.copy(entry) for key, entry in watched.items()}
            self._signatures, before = dict(signatures), self._siblings()
            try:
                due, new = self._scan()
                if not attempt or before <= self._siblings():
                    break
            except (UbikError, FileNotFoundError):
                if not attempt or before == self._siblings():
                    raise
        self._record(new)
        return due + new

    def _record(self, new: list[str]) -> None:
        """Add what a scan has found to the history, and stop watching the files that have gone."""
        for key, entry in list(self._watched.items()):
            if entry.gone and entry.mark and entry.name.endswith(PROVISIONAL_FILE):
                raise replaced_provisional(entry.path)
            if self._per_file and entry.partition is None:
                entry.partition = self._history.partition_for(entry)
            self._history.record(key, entry)
            if entry.gone and key not in self._held:
                del self._watched[key]
                self._signatures.pop(key, None)
        if self._per_file:
            self.moved += new

    def _scan(self) -> tuple[list[str], list[str]]:
        """Scan the source, and return the keys of the known files that may have more to read, and of the new ones."""
        self.moved, self.copies = [], {}
        self._listed = listed = self._pattern.files()
        self._watch_for_returns()
        now = {key: signature(entry.path) for key, entry in self._watched.items()}
        sought = {key: each for key, each in self._watched.items() if self._signatures.get(key, "unseen") != now[key]}
        search = Search(listed, (each for key, each in self._watched.items() if key not in sought and not each.gone))
        found = search.locate({key: each for key, each in sought.items() if each.mark or not each.gone})
        due = [key for key in sought if self._relocate(key, now[key], found.get(key), search)]
        files = list(self._new_files(listed))
        # A log that was copied and truncated before any of it was read is found anew, so as to come after its copy.
        logs = {name for path, name, _ in files if path != name}
        if blank := [key for key, each in self._watched.items() if each.path in logs and not (each.mark or each.gone)]:
            for key in blank:
                self._watched[key].gone = True
                if key in self._held:
                    self._held.pop(key).close()
            self.moved += blank
            due, files = [key for key in due if key not in blank], list(self._new_files(listed))
        return due, self._add(files)

    def _watch_for_returns(self) -> None:
        """Watch, for one scan, the files that had gone and that an unknown file could be."""
        known = self._known()
        if inodes := [found[0] for path, found in self._listed.items() if (path, found[0]) not in known]:
            keys = self._history.gone_from([*self._listed, *inodes]) - self._watched.keys()
            watched = self._watched | {key: copy.copy(self.entries[key]) for key in keys}
            self._watched = {key: watched[key] for key in sorted(watched, key=int)}

    def _last_named(self, name: str) -> Entry | None:
        key = self._history.last_named(name)
        return self._watched.get(key) or self.entries[key] if key else None

    def _add(self, files: Iterable[tuple[str, str, Signature]]) -> list[str]:
        names, new = set[str](), list[str]()
        for path, name, found in files:
            last = self._last_named(name)
            is_reused = bool(last) or name in names
            if found[1] or not is_reused:
                new.append(key := str(self._history.next_key + len(new)))
                entry = Entry(path, found[0], name=name, folder=folder_of(path), copied=bool(last and last.copied))
                self._watched[key], self._signatures[key] = entry, found
                if is_reused or name != path:  # rotation reuses inodes, so it is known by its bytes from the start
                    entry.continue_in(path)
                    self.moved.append(key)
                names.add(name)
        return new

    def _new_files(self, listed: Mapping[str, Signature]) -> Iterator[tuple[str, str, Signature]]:
        """Yield the path, the name before any rotation and the signature of each file that is not known."""
        names = [*listed]
        if self._pattern.is_one_file:
            names += [os.path.realpath(self._pattern.path), *(entry.name for entry in self._watched.values())]
        latest = filter(None, map(self._last_named, dict.fromkeys(names)))
        missed = {path: entry.name for entry in latest if entry.rotated for path in rotated_since(entry)}
        known, by_name = self._known(), defaultdict(list)
        for path in listed:
            by_name[os.path.basename(path)].append(path)
        in_place = {entry.path: entry for entry in self._watched.values() if not entry.gone}
        for path in dict.fromkeys([*missed, *listed]):
            found = listed.get(path) or signature(path)
            if not found or (path, found[0]) in known:
                continue
            logs = (log for name in copies.names_copied_to(path) for log in by_name.get(name, ()))
            if log := next((log for log in logs if copies.awaits_truncation(path, log, in_place.get(log))), None):
                self.copies[path] = log
            else:
                yield path, missed.get(path) or log_of(path), found

    def _relocate(self, key: str, now: Signature | None, path: str | None, search: Search) -> bool:
        """Point an entry at the `path` where it was found, or else record what became of it. Return whether to read on."""
        entry = self._watched[key]
        before = copy.copy(entry)
        held = os.fstat(self._held[key].fileno()) if key in self._held else None
        is_replaced = now and not entry.rotated and entry.mark
        # Still open, but moved out of sight or deleted. One that is deleted by putting another in its place was rewritten.
        is_orphan = held and held.st_ino != (now and now[0]) and (held.st_nlink or not is_replaced)
        compressed = None if path or entry.gone else search.compressed_copy(entry)
        if path and path != entry.path and not entry.mark:
            entry.continue_in(path)
        elif path:
            entry.path, entry.inode, entry.rotated = path, os.stat(path).st_ino, path != entry.name
        elif compressed and search.is_free(compressed) and (compressed, inode_of(compressed)) not in self._known():
            entry.continue_in(path := compressed)
        elif compressed or is_orphan or not entry.mark:
            entry.rotated = True
        elif is_replaced and entry.gone:  # the name is another file's now, and the inode may be too
            entry.rotated, entry.inode = True, 0
        elif is_replaced:
            if not (path := copies.follow(entry, search.unread())):
                raise changed(entry.path)
        elif not entry.rotated and self._pattern.is_missing:
            raise self._pattern.not_found()
        self._signatures[key] = signature(entry.path) if path != before.path else now
        entry.gone = not path
        if path:
            entry.folder = folder_of(path)
            entry.copied |= search.has_copies or before.folder not in (0, entry.folder)
        if path and entry.mark:
            search.take(path, entry)
        if entry != before and (entry.mark or before.mark or self._per_file):
            self.moved.append(key)
        return bool(path or is_orphan)

    def open(self, key: str) -> BinaryIO | None:
        """Return the file, for the caller to close, or None if it has moved since `refresh`."""
        entry = self.entries[key]
        if key not in self._held or os.fstat(self._held[key].fileno()).st_ino != entry.inode:
            for other in list(self._held):
                if self.entries[other].partition == entry.partition or len(self._held) >= _MOST_HELD:
                    self._held.pop(other).close()
            with contextlib.suppress(FileNotFoundError):
                self._held[key] = open(entry.path, "rb", buffering=0)  # noqa: SIM115
        if not (file := self._held.get(key)):
            return None
        if os.fstat(file.fileno()).st_ino != entry.inode or (entry.mark and not entry.matches(Seekable(file.fileno()))):
            self._held.pop(key).close()
            return None
        return open(os.dup(file.fileno()), "rb", buffering=0)

    def invalidate(self) -> None:
        """Make the next `refresh` take nothing for granted."""
        self._signatures.clear()

    def close(self) -> None:
        while self._held:
            self._held.popitem()[1].close()

    def already_read(self, entry: Entry, raw: Seekable) -> int:
        """Return how much of a compressed file was read before it was compressed, as when a rotated log is."""
        starts = {entry.path[:end] for end in range(len(entry.path) + 1)}
        kin = self._history.named([entry.name, *starts]) | self._history.gone_from(starts)
        kin |= {key for key, other in self._watched.items() if other.path in starts}
        for other in (self.entries[key] for key in sorted(kin, key=int, reverse=True)):
            if other.offset and other.was_compressed_to(raw):
                return other.offset
        return 0
