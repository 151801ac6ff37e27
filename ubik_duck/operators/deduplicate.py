"""Keeps the first row of each key."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..checkpoint.manifest import StateColumn, StateTable
from ..checkpoint.transaction import Transaction
from ..duck.quoting import commas, same_keys
from .base import Delta, Operator, Partials, PartialSql, ShardKey
from .columns import POSITION, ROW
from .state import KeyedState


@dataclass(frozen=True, kw_only=True)
class Deduplicate(Operator):
    """Passes on the first arrival of each key, and remembers every key that it has seen."""

    keys: tuple[StateColumn, ...]  # hidden columns of the input
    is_timely: str = "true"  # a row that is about to be late passes, and shadows no later row

    def tables(self) -> list[StateTable]:
        names = tuple(key.name for key in self.keys)
        return [StateTable(f"{self.name}_keys", self.name, ("keys",), self.keys, names)]

    def partial(self) -> PartialSql:
        (seen,) = self.tables()
        firsts = f"""FROM (SELECT *, {self.is_timely} AS __ubik_counts, row_number() OVER () AS {ROW} FROM {self.inputs[0]}) r
            WHERE NOT __ubik_counts OR NOT EXISTS (FROM {seen.name} s WHERE {same_keys("r", "s", seen.key)})
            QUALIFY NOT __ubik_counts
                OR row_number() OVER (PARTITION BY __ubik_counts, {commas(seen.key)} ORDER BY {POSITION}, {ROW}) = 1
            ORDER BY {POSITION}, {ROW}"""
        new_keys = f"SELECT {commas(seen.key)} FROM {self.name} WHERE __ubik_counts"
        return PartialSql(firsts, {seen.name: new_keys}, reads=seen)

    def shard_keys(self) -> dict[str, ShardKey]:
        return ShardKey.of_tables(self.tables(), [key.name for key in self.keys])

    def step(self, tx: Transaction, inputs: Sequence[Delta], partials: Partials) -> Delta:
        for keys in partials.values():
            KeyedState(tx, self.tables()[0]).append(f"FROM {keys}")
        return Delta(watermark=inputs[0].watermark)

    def facts(self) -> list[tuple[str, str]]:
        return [("deduplication", "final; keeps every key (unbounded)")]

    def statements(self) -> list[tuple[str, str]]:
        return [(self.name, str(self.partial().rows))]
