"""Every file that a source has had, indexed so that a look costs nothing for those that have gone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from ...errors import UbikError
from ...formats.compression import COMPRESSED
from ..source import MOST_PARTITIONS
from .entry import Entry


class History:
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
