"""Runs operators in order."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from ..checkpoint.clock import NO_TIME
from ..checkpoint.manifest import StateTable
from ..checkpoint.transaction import Transaction
from .base import Delta, Operator, Partials, PartialSql, Relation
from .project import Project
from .screens import Stage
from .sources import Scan


@dataclass(frozen=True)
class Graph:
    """Operators in an order in which they can run: each after its inputs. In one output's graph, the last gives it."""

    operators: tuple[Operator, ...]

    @functools.cached_property
    def _partial_sql(self) -> dict[str, PartialSql]:
        return {operator.name: operator.partial() for operator in self.operators}

    @functools.cached_property
    def on_workers(self) -> set[str]:
        """The operators that take rows which have come from scans with no `step` in between."""
        return {each.name for each in self.operators if each.inputs and self.rows_on_workers.issuperset(each.inputs)}

    @functools.cached_property
    def rows_on_workers(self) -> set[str]:
        """The scans, and the operators whose rows stay on the workers for the next one."""
        found: set[str] = set()
        for operator in self.operators:
            is_fed = operator.inputs and found.issuperset(operator.inputs)
            if isinstance(operator, Scan) or (is_fed and operator.partial().rows):
                found.add(operator.name)
        return found

    def shares(self, scan: str) -> dict[str, PartialSql]:
        """Return each operator's share of the work on one stream's chunks."""
        found: dict[str, PartialSql] = {}
        for operator in (each for each in self.operators if each.name in self.on_workers):
            if inputs := tuple(name for name in operator.inputs if name == scan or name in found):
                is_whole = inputs == operator.inputs
                share = self._partial_sql[operator.name] if is_whole else replace(operator, inputs=inputs).partial()
                found[operator.name] = replace(share, inputs=inputs)
        return found

    @functools.cached_property
    def screens(self) -> dict[str, list[Stage]]:
        """The stages that a checked step tries together, by the name of the first.

        DuckDB fuses them, and so does not evaluate a column that a later one leaves out, or a row that it drops.
        """
        found: dict[str, list[Stage]] = {}
        open_runs: dict[str, list[Stage]] = {}  # by the name of the last
        readers = collections.Counter(name for each in self.operators for name in each.inputs)
        for stage in (stage for each in self.operators if isinstance(each, Project) for stage in each.stages):
            if stage.trailed:
                run = open_runs.get(stage.source) or found.setdefault(stage.name, [])
                run.append(stage)
                if stage.is_row_wise and readers[stage.name] < 2:
                    open_runs[stage.name] = run
        return found

    @functools.cached_property
    def trunk(self) -> tuple[Operator, ...]:
        """The operators from the last join or union on, or all if there is none."""
        starts = [number for number, operator in enumerate(self.operators) if len(operator.inputs) != 1]
        return self.operators[starts[-1] :]

    @property
    def combines(self) -> bool:
        """Whether it has a join or a union."""
        return any(len(operator.inputs) > 1 for operator in self.operators)

    def up_to(self, *ends: str) -> Graph:
        """Return the graph of some operators, and of all that they take rows from."""
        wanted = set(ends)
        for operator in reversed(self.operators):
            wanted.update(operator.inputs if operator.name in wanted else ())
        return Graph(tuple(operator for operator in self.operators if operator.name in wanted))

    @functools.cached_property
    def ends(self) -> list[Operator]:
        """The operators whose rows no other takes."""
        read = {name for operator in self.operators for name in operator.inputs}
        return [operator for operator in self.operators if operator.name not in read]

    @property
    def waits(self) -> bool:
        return any(operator.waits for operator in self.operators)

    @functools.cached_property
    def reads_clock(self) -> bool:
        return any(operator.reads_clock for operator in self.operators)

    def tables(self) -> list[StateTable]:
        return [table for operator in self.operators for table in operator.tables()]

    def step(self, tx: Transaction, arrived: Mapping[str, str]) -> Mapping[str, Delta]:
        """Step each operator, and return what each gives. `arrived` has the workers' partial states."""
        deltas: dict[str, Delta] = {}
        for operator in self.operators:
            inputs = [deltas[name] for name in operator.inputs]
            partials = self.partials(tx, operator, [each.rows for each in inputs], arrived)
            deltas[operator.name] = operator.step(tx, inputs, partials)
        return deltas

    def current(self, tx: Transaction) -> Relation | None:
        """Return the last operator's unfinished results."""
        found: dict[str, Relation | None] = {}
        for operator in self.operators:
            inputs = [found[each] for each in operator.inputs]
            found[operator.name] = rows = operator.current(tx, inputs, self.partials(tx, operator, inputs, {}))
        return rows

    def named(self, name: str) -> Operator:
        return next(operator for operator in self.operators if operator.name == name)

    def partials(
        self, tx: Transaction, operator: Operator, inputs: Sequence[Relation | None], arrived: Mapping[str, str]
    ) -> Partials:
        """Return an operator's partial states: those that have `arrived`, or else those of its input's rows."""
        share = self._partial_sql[operator.name]
        found = {name: arrived[name] for name in share.states if name in arrived}
        if found or not share.states or not (rows := inputs[0]):
            return found
        queries = self.partial_queries(tx, operator, rows)
        if share.is_read_once:
            return {name: f"({sql})" for name, sql in queries.items()}
        stored = {name: tx.materialize(f"{name}_partial", sql) for name, sql in queries.items()}
        return (
            {name: table for name, (table, _) in stored.items()} if any(count for _, count in stored.values()) else {}
        )

    def partial_queries(self, tx: Transaction, operator: Operator, rows: Relation) -> dict[str, str]:
        states = self._partial_sql[operator.name].states
        if len(states) > 1:
            name = operator.inputs[0]
            rows = Relation().then(name, f"FROM {tx.materialize(f'{name}_rows', rows.query())[0]}")
        return {name: rows.query(f"FROM ({sql})") for name, sql in states.items()}

    def closing_times(self, tx: Transaction) -> dict[str, int]:
        """Return for each stream that some state waits for the watermark that frees all of that."""
        return self.asked_of_streams(lambda operator, wanted: operator.closing_times(tx, wanted))

    def rewind(self, tx: Transaction) -> dict[str, int]:
        """Rewind each operator, and return the least watermark of each stream that has one."""
        return self.asked_of_streams(lambda operator, wanted: operator.rewind(tx, wanted))

    def asked_of_streams(self, ask: Callable[[Operator, int | None], Sequence[int | None]]) -> dict[str, int]:
        """Return the streams' watermarks, as each operator from the last turns its own into those of its inputs."""
        wanted: dict[str, int] = {}
        for operator in reversed(self.operators):
            for name, time in zip(operator.inputs, ask(operator, wanted.get(operator.name)), strict=True):
                if time is not None and time > NO_TIME:
                    wanted[name] = max(time, wanted.get(name, time))
        return {
            each.stream: wanted[each.name] for each in self.operators if isinstance(each, Scan) and each.name in wanted
        }
