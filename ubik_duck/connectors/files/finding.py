"""Finds the files that were read, by their bytes. An inode only tells where to look first."""

from __future__ import annotations

import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import pyarrow as pa

from ...formats.compression import COMPRESSED, Seekable
from .entry import Entry, beside, inode_of
from .pattern import Signature, log_of, oldest_first, signature


class Search:
    """One search for a source's files. No file is taken for two entries by its bytes alone."""

    def __init__(self, listed: Mapping[str, Signature], unmoved: Iterable[Entry] = ()) -> None:
        """`unmoved` are the entries whose files are known to be where they were."""
        self._listed = listed
        self._by_inode = {found[0]: path for path, found in listed.items()}
        self._taken = {entry.path: entry for entry in unmoved if entry.mark}
        self._in_folder = functools.cache(_Folder)
        self.has_copies = False  # whether a file was found under another inode

    def locate(self, entries: Mapping[str, Entry]) -> dict[str, str]:
        """Return the path of each entry that is found."""
        found = {key: path for key, entry in entries.items() if (path := self._by_its_inode(entry))}
        self._taken |= {path: entries[key] for key, path in found.items() if entries[key].mark}
        # The longest choose first, since a short file's bytes may be the start of several.
        lost = sorted((key for key in entries if key not in found), key=lambda key: -entries[key].mark)
        for is_anywhere in (False, True):  # once one file proves to be a copy, the others may have any names
            for key in lost if self.has_copies or not is_anywhere else ():
                entry = entries[key]
                if entry.mark and key not in found and (path := self._by_its_bytes(entry, is_anywhere=is_anywhere)):
                    found[key], self._taken[path] = path, entry
                    self.has_copies |= not entry.has_its_inode  # a truncated log has kept it
        return found

    def take(self, path: str, entry: Entry) -> None:
        self._taken[path] = entry

    def is_free(self, path: str) -> bool:
        return path not in self._taken

    def unread(self) -> list[str]:
        """Return the listed files that are no entry's."""
        return list(filter(self.is_free, self._listed))

    def compressed_copy(self, entry: Entry) -> str | None:
        """Return the file that the entry's was compressed to, which may be another entry's."""
        for path in self._beside(entry).compressed if entry.offset in (0, entry.mark) else ():
            if entry.is_named_like(path):
                with contextlib.suppress(OSError, pa.ArrowException), open(path, "rb") as file:
                    if entry.was_compressed_to(Seekable(file.fileno())):
                        return path
        return None

    def _beside(self, entry: Entry) -> _Folder:
        return self._in_folder(os.path.dirname(entry.path))

    def _by_its_inode(self, entry: Entry) -> str | None:
        if inode_of(entry.path) == entry.inode and not entry.gone:
            return entry.path if entry.is_at(entry.path) else None
        path = self._by_inode.get(entry.inode) or self._beside(entry).by_inode.get(entry.inode)
        return path if path and entry.was_moved_to(path) else None

    def _by_its_bytes(self, entry: Entry, *, is_anywhere: bool) -> str | None:
        for path in self._any_names(entry) if is_anywhere else self._likely_names(entry):
            found = None if path in self._taken else self._listed.get(path) or signature(path)
            is_possible = found and found[1] >= entry.mark and (found[2] == entry.modified or self._fits(entry, path))
            if is_possible and entry.is_at(path):
                return path
        return None

    def _likely_names(self, entry: Entry) -> Iterator[str]:
        """Return the paths that a rotation or a move may have taken the file to."""
        yield entry.path
        is_truncated = entry.has_its_inode and not (entry.rotated or self.has_copies)
        for path in self._beside(entry).rotations.get(entry.name, ()):
            if path in self._listed or not is_truncated:
                yield path
        if inode_of(entry.path) and not entry.gone:  # it has made way for another, as app.1.log does for app.log
            yield from filter(entry.is_named_like, self._listed)
        if entry.is_known_by_bytes:
            yield from self._by_time.get(entry.modified, ())

    def _any_names(self, entry: Entry) -> Iterator[str]:
        if not entry.gone:
            yield from self._by_time.get(entry.modified, ())
            yield from filter(entry.is_told_by_bytes_at, self.unread())

    @functools.cached_property
    def _by_time(self) -> dict[int, list[str]]:
        paths = defaultdict(list)
        for path, found in self._listed.items():
            paths[found[2]].append(path)
        return paths

    def _fits(self, entry: Entry, path: str) -> bool:
        """Return whether a path with an entry's few bytes can be that rotation.

        A log may repeat a few bytes by chance, but a rotation only grows older, and stays older than the later ones.
        """
        if entry.is_known_by_bytes or not entry.rotated:
            return True
        if path == entry.name or log_of(path) != entry.name:
            return path != entry.name and (path == entry.path or entry.is_named_like(path))
        place, was = oldest_first(path), oldest_first(entry.path)
        others = (
            (oldest_first(other.path), oldest_first(now))
            for now, other in self._taken.items()
            if other.name == entry.name and not other.gone
        )
        return place <= was and all(place < now for before, now in others if before > was)


class _Folder:
    """What a folder holds, whether or not the source lists it."""

    def __init__(self, path: str) -> None:
        items = beside(os.path.join(path, ""))
        self.by_inode = {item.inode(): item.path for item in items}
        self.compressed = [item.path for item in items if COMPRESSED.search(item.name)]
        self.rotations = defaultdict[str, list[str]](list)  # by their log, newest first
        for rotation in (item.path for item in items if log_of(item.path) != item.path):
            self.rotations[log_of(rotation)].append(rotation)
        for paths in self.rotations.values():
            paths.sort(key=oldest_first, reverse=True)
