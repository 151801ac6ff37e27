"""Which files a source has."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Collection

from ...errors import UbikError

_OWN = re.compile(r"(\.(wal|lock|tmp|new))*(/.*)?")
_ASIDE = re.compile(r"/_|/README[^/]*$|\.(tmp|part|crc|md)$")


class Pattern:
    """A file, a folder or a glob."""

    def __init__(self, path: str, ignored: Collection[str]) -> None:
        self.path = os.path.abspath(os.path.expanduser(path))
        self.is_glob = not os.path.exists(self.path) and glob.escape(path) != path
        self._glob = os.path.join(glob.escape(os.getcwd()), os.path.expanduser(path))
        self._ignored = tuple(ignored)

    @property
    def is_one_file(self) -> bool:
        return not self.is_glob and not os.path.isdir(self.path)

    def not_found(self) -> UbikError:
        hint = "Check the path. To follow a new file, create it empty."
        return UbikError("SOURCE_ERROR", f"No file matches {self.path}.", hint)

    def files(self) -> list[str]:
        """In name order, each once, and under the name that a link points to."""
        if self.is_one_file:
            return [os.path.realpath(self.path)] * os.path.exists(self.path)
        pattern = self._glob if self.is_glob else os.path.join(glob.escape(self.path), "**")
        found = sorted(filter(self._is_data, map(os.path.abspath, glob.glob(pattern, recursive=True))))
        return list(dict.fromkeys(map(os.path.realpath, found)))

    def _is_data(self, path: str) -> bool:
        """Not the job's own files, nor the markers, notes and unfinished files that writers leave in a folder."""
        if any(path.startswith(own) and _OWN.fullmatch(path, len(own)) for own in self._ignored):
            return False
        return os.path.isfile(path) and (self.is_glob or not _ASIDE.search(path, len(self.path)))
