"""The operators that bring rows from the workers to the driver."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..checkpoint.transaction import Transaction
from ..duck import datatypes
from ..duck.quoting import commas, ident
from .base import Delta, Operator, Partials, PartialSql, Relation
from .columns import WATERMARK
from .timeliness import Timeliness
from .windows import Window


@dataclass(frozen=True, kw_only=True)
class Exchange(Operator):
    """Brings rows to a join or a union. It rejects those that are late, so that none is for a later step."""

    columns: dict[str, str]  # the input's, hidden ones too
    timeliness: Timeliness | None = None  # None if no later step goes by event time
    window: Window | None = None  # FROM has put the rows in these, and their event time is then the window's start

    def partial(self) -> PartialSql:
        kept = commas(ident(name) for name in self.columns if name != WATERMARK)
        rows = f"SELECT {kept} FROM {self.inputs[0]}"
        if not self.timeliness:
            return PartialSql(states={self.name: rows})
        return PartialSql(
            states={self.name: f"{rows} WHERE {self.timeliness.is_timely}"},
            left_out=self.timeliness.left_out(self.inputs[0]),
        )

    def step(self, tx: Transaction, inputs: Sequence[Delta], partials: Partials) -> Delta:
        watermark = inputs[0].watermark
        if self.window and watermark is not None:
            watermark = self.window.start_of(self.window.first_of(watermark))
        return Delta(self.current(tx, [], partials), watermark)

    def current(self, tx: Transaction, inputs: Sequence[Relation | None], partials: Partials) -> Relation | None:
        typed = commas(f"{_restored(name, kind)} AS {ident(name)}" for name, kind in self.columns.items())
        return Relation().then(self.name, f"SELECT {typed} FROM {partials[self.name]}") if partials else None

    def closing_time(self, tx: Transaction, wanted: int | None) -> int | None:
        return self.window.closing(wanted) if self.window and wanted is not None else wanted

    def rewind(self, tx: Transaction, wanted: int | None) -> Sequence[int | None]:
        return self.closing_times(tx, wanted)


def _restored(name: str, kind: str) -> str:
    """Return SQL for a column in its own type, which Arrow may have lost."""
    return datatypes.null(kind) if name == WATERMARK or kind == datatypes.UNKNOWN else f"{ident(name)}::{kind}"


@dataclass(frozen=True, kw_only=True)
class Gather(Operator):
    """Brings the result's rows to the driver."""

    sql: str  # which gives them in arrival order, and without their hidden columns

    def partial(self) -> PartialSql:
        return PartialSql(states={self.name: self.sql})

    def step(self, tx: Transaction, inputs: Sequence[Delta], partials: Partials) -> Delta:
        return Delta(Relation().then(self.name, f"FROM {partials[self.name]}") if partials else None)
