"""A SELECT that keeps nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..checkpoint.transaction import Transaction
from .base import Delta, Operator, Partials, PartialSql, Relation
from .screens import Stage, screened


@dataclass(frozen=True, kw_only=True)
class Project(Operator):
    """One SELECT over its input. It may look at several rows if they come in one step, as a closed window's do."""

    sql: str
    compares: bool = False  # it looks at several rows
    reads_tables: bool = False
    is_cheap: bool = False
    fans_out: bool = False  # a row may give several
    longest_list: int = 0  # as in `PartialSql`
    stages: tuple[Stage, ...] = ()  # the same for a checked step, if it has expressions of the query's

    def partial(self) -> PartialSql:
        return PartialSql(self.sql, is_cheap=self.is_cheap, fans_out=self.fans_out, longest_list=self.longest_list)

    def step(self, tx: Transaction, inputs: Sequence[Delta], partials: Partials) -> Delta:
        (given,) = inputs
        return Delta(
            self._rows(tx, given.rows, again=bool(given.changed_keys)), given.watermark, changed_keys=given.changed_keys
        )

    def current(self, tx: Transaction, inputs: Sequence[Relation | None], partials: Partials) -> Relation | None:
        return self._rows(tx, inputs[0], again=True)

    def _rows(self, tx: Transaction, given: Relation | None, *, again: bool) -> Relation | None:
        if given and tx.sieve and self.stages:
            return screened(tx, given, self.stages, again=again).enclosed()
        if given and self.longest_list and (few_at_a_time := tx.for_lists(given.query(), self.longest_list)):
            return Relation().then(self.inputs[0], few_at_a_time).then(self.name, self.sql).enclosed()
        return given and given.then(self.name, self.sql)

    def statements(self) -> list[tuple[str, str]]:
        return [(self.name, self.sql)]
