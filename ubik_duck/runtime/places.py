"""Where a chunk's lines stand in the source, in the words of a message or a reject."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ..connectors.source import Stretch
from ..duck.engine import integers, strings


@dataclass(frozen=True)
class Places:
    """For each of the chunk's stretches."""

    starts: np.ndarray
    first_lines: np.ndarray
    labels: list[str]

    @staticmethod
    def numbered(
        stretches: Sequence[Stretch], span: int, next_lines: Mapping[str, int]
    ) -> tuple[Places, dict[str, int]]:
        """Also gives each counter's next line, after the chunk."""
        starts, first_lines, after = [each.start for each in stretches], [], dict(next_lines)
        for stretch, end in zip(stretches, [*starts[1:], span], strict=True):
            first_lines.append(after.get(stretch.counter, 1) if stretch.first_line is None else stretch.first_line)
            if end > stretch.start:
                after[stretch.counter] = first_lines[-1] + end - stretch.start
        return Places(np.array(starts), np.array(first_lines), [each.label for each in stretches]), after

    def stretch_of(self, lines: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts[1:], lines, "right")

    def of(self, line: int) -> str:
        (stretch,) = self.stretch_of(np.array([line]))
        return f"{self.labels[stretch]}{line + self.first_lines[stretch] - self.starts[stretch]}"

    def of_each(self, lines: np.ndarray) -> tuple[pa.Array, pa.Array]:
        """The labels and the numbers."""
        stretches = self.stretch_of(lines)
        labels = strings([label.encode(errors="backslashreplace") for label in self.labels])
        return labels.take(integers(stretches)), integers(lines + (self.first_lines - self.starts)[stretches])
