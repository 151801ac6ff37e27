"""Which objects a source has."""

from __future__ import annotations

import fnmatch
import glob
import itertools
from collections.abc import Collection, Sequence

from ..address import s3_path
from ..files.pattern import ASIDE, DELTA_LOG, refused_as_delta
from .client import Client, Listed

_PAGE = 1000  # keys in the answer to one request


class Prefix:
    """A folder, one object or a glob."""

    def __init__(self, url: str, client: Client, ignored: Collection[str]) -> None:
        self.path, self._client = s3_path(url), client
        levels = self.path.split("/")
        plain = list(itertools.takewhile(lambda level: glob.escape(level) == level, levels))
        self._folder, self._glob = "/".join(plain), levels[len(plain) :]
        self._ignored = tuple(f"{s3_path(own)}/" for own in ignored if own.startswith("s3://"))
        self.requests = 1  # about how many the last listing took

    def objects(self) -> list[Listed]:
        """In the order of their keys. An empty one is a placeholder, and is left out."""
        return sorted(listed for listed in self._candidates() if listed.size)

    def _candidates(self) -> list[Listed]:
        is_deep = len(self._glob) != 1 or self._glob == ["**"]
        found = self._client.objects_under(self._folder, recursive=is_deep)
        self.requests = 1 + len(found) // _PAGE
        if not found and not self._glob and (only := self._client.find(self.path)):
            return [only]
        if not self._glob and any(listed.path.startswith(f"{self.path}/{DELTA_LOG}/") for listed in found):
            raise refused_as_delta(f"s3://{self.path}")
        return [listed for listed in found if self._is_data(listed.path)]

    def _is_data(self, path: str) -> bool:
        """By the rules for a folder on disk."""
        within = path.removeprefix(self._folder)
        if path.startswith(self._ignored) or path.endswith("._COPYING_"):
            return False
        if self._glob:
            return path == self.path or _matches(within.split("/")[1:], self._glob)
        return "/." not in within and not ASIDE.search(within)


def _matches(levels: Sequence[str], patterns: Sequence[str]) -> bool:
    if not levels or not patterns:
        return not levels and not patterns
    level, pattern, is_hidden = levels[0], patterns[0], levels[0].startswith(".")
    if pattern == "**":
        rests = (patterns, patterns[1:])
        return _matches(levels, patterns[1:]) or (not is_hidden and any(_matches(levels[1:], rest) for rest in rests))
    is_match = fnmatch.fnmatchcase(level, pattern) and (not is_hidden or pattern.startswith("."))
    return is_match and _matches(levels[1:], patterns[1:])
