"""Which operators run in the shards, and by what key rows reach each."""

from __future__ import annotations

from dataclasses import replace

import duckdb

from ...checkpoint.progress import Layout
from ...operators.arrange import Arrange
from ...operators.base import Operator, PartialSql, ShardKey
from ...operators.exchange import Exchange
from ...operators.graph import Graph
from ...operators.program import Program
from ...operators.project import Project
from ...operators.recompute import Recompute

SHARD = "__ubik_shard"


class Placement:
    """Places the operators. A keyed one is in every shard, and so is each stateless one after it that needs no other shard's rows."""

    def __init__(self, graph: Graph, count: int) -> None:
        self.graph, self.count = graph, count
        self.operators = {operator.name: operator for operator in graph.operators}
        self.sharded: set[str] = set()
        self._keys = {operator.name: operator.shard_keys() for operator in graph.operators}
        self._stays: set[tuple[str, str]] = set()  # each operator whose rows are already where another needs them
        for operator in graph.operators:
            if self._keys[operator.name]:
                self._place_keyed(operator)
            elif operator.inputs and self.sharded.issuperset(operator.inputs) and self._can_follow(operator):
                self.sharded.add(operator.name)
                self._stays.update((name, operator.name) for name in operator.inputs)

    def _place_keyed(self, operator: Operator) -> None:
        self.sharded.add(operator.name)
        for name in operator.inputs:
            if isinstance(self.operators[name], Exchange):  # so the workers send its rows straight to the right shard
                self._keys[name] = {name: self._keys[operator.name][name]}
                self.sharded.add(name)
                self._stays.add((name, operator.name))

    def _can_follow(self, operator: Operator) -> bool:
        if not isinstance(operator, Project):
            return isinstance(operator, Recompute)
        orders_result = operator.name in map(self._last_select, self.graph.ends)
        has_all_it_compares = not operator.compares or isinstance(self.operators[operator.inputs[0]], Arrange)
        may_add_collation = "COLLATE" in operator.sql.upper()  # which Arrow would lose
        return has_all_it_compares and not (
            orders_result or may_add_collation or operator.name in self.graph.on_workers
        )

    def _last_select(self, operator: Operator) -> str:
        is_last = isinstance(operator, Project) or not operator.inputs
        return operator.name if is_last else self._last_select(self.operators[operator.inputs[0]])

    def travels(self, source: str, operator: Operator) -> bool:
        """Return whether an input's rows have to be sent to the operator."""
        return (source, operator.name) not in self._stays and not self.sharded.isdisjoint((source, operator.name))

    def routed(self, operator: str, name: str, rows: str) -> str:
        """Return a query for an input's rows or a partial state, with SHARD as its last column if the operator is sharded."""
        key = self._keys[operator].get(name)
        return f"SELECT *, {self._shard(key)} AS {SHARD} FROM ({rows}) {key.alias}" if key else rows

    def _shard(self, key: ShardKey) -> str:
        """Return SQL for a row's shard. DuckDB's hash tables go by the first hash, so a shard's keys must not share that."""
        return f"(hash(hash({', '.join(key.terms)})) % {self.count})::BIGINT"

    @property
    def layout(self) -> Layout | None:
        keys = {table.name: self._keys[table.operator].get(table.name) for table in self.graph.tables()}
        tables = {name: f"{key.alias} WHERE {self._shard(key)}" for name, key in keys.items() if key}
        return Layout(self.count, tables, duckdb.__version__) if tables else None

    def routing(self, program: Program) -> Program:
        """Return a program in which each partial state of a sharded operator has SHARD."""

        def routed(operator: str, step: PartialSql) -> PartialSql:
            states, ungrouped = (
                {name: self.routed(operator, name, sql) for name, sql in queries.items()}
                for queries in (step.states, step.ungrouped)
            )
            return replace(step, states=states, ungrouped=ungrouped)

        return replace(program, steps={name: routed(name, step) for name, step in program.steps.items()})
