"""A SELECT that keeps nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..checkpoint.transaction import Transaction
from .base import Delta, Operator, Partials, PartialSql, Relation
from .screens import Stage, screened


@dataclass(frozen=True, kw_only=True)
class Project(Operator):
    """It may look at several rows at once, if they all come in one delta, as those of a closed window do."""

    sql: str
    compares: str = ""  # a clause that looks at several rows
    reads_tables: bool = False
    is_cheap: bool = False
    filters: bool = False  # a row may give none
    fans_out: bool = False  # or several
    longest_list: int = 0  # as in `PartialSql`
    stages: tuple[Stage, ...] = ()  # the same for a careful step, if it has expressions of the query's

    def partial(self) -> PartialSql:
        return PartialSql(self.sql, is_cheap=self.is_cheap, fans_out=self.fans_out, longest_list=self.longest_list)

    def step(self, tx: Transaction, inputs: Sequence[Delta], partials: Partials) -> Delta:
        (given,) = inputs
        return Delta(self._rows(tx, given.rows, again=bool(given.retracts)), given.watermark, retracts=given.retracts)

    def current(self, tx: Transaction, inputs: Sequence[Relation | None], partials: Partials) -> Relation | None:
        return self._rows(tx, inputs[0], again=True)

    def _rows(self, tx: Transaction, given: Relation | None, *, again: bool) -> Relation | None:
        if given and tx.sieve and self.stages:
            return screened(tx, given, self.stages, again=again)
        if given and self.longest_list and (few_at_a_time := tx.for_lists(given.query(), self.longest_list)):
            given = Relation().then(self.inputs[0], few_at_a_time)
        return given and given.then(self.name, self.sql)

    def statements(self) -> list[tuple[str, str]]:
        return [(self.name, self.sql)]
