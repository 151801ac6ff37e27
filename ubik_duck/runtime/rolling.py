"""When a sink that makes files is written to. Until then results wait in the checkpoint, where they are safe."""

from __future__ import annotations

from time import monotonic

from ..options import Options

_SHORTEST_SECONDS, _LONGEST_SECONDS = 1.0, 60.0


class Rolling:
    """The timer for writing the next file.

    Without a `roll_age`, the wait grows with the run, so a trial shows results soon and a long job makes few files.
    """

    def __init__(self, options: Options) -> None:
        self._age = None if options.roll_age is None else options.roll_age / 1e6
        self._began = monotonic()
        self._due_at = self._began + (self._age or 0)

    @property
    def is_due(self) -> bool:
        """Whether all that waits is to be written, however little."""
        return monotonic() >= self._due_at

    def note_all_written(self) -> None:
        now = monotonic()
        growing = min(max(now - self._began, _SHORTEST_SECONDS), _LONGEST_SECONDS)
        self._due_at = now + (growing if self._age is None else self._age)
