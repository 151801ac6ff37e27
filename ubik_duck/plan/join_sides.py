"""The inputs of a join: the columns that each is fed as, and expressions over those."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from sqlglot import exp

from ..duck import datatypes
from ..duck.quoting import commas, fold, ident
from ..operators.columns import LEFT, ORDER, PREFIX, RIGHT, SIDES
from ..operators.windows import Window
from ..syntax import relations, tree
from ..syntax.clauses import has_collation
from ..syntax.scope import Owned, bound_column, is_bound
from ..syntax.tree import Expr
from . import lineage
from .bounds import Condition
from .lineage import Lineage
from .node import Block, require_own_rows
from .properties import Column

_MAY_LACK = {"LEFT": (RIGHT,), "RIGHT": (LEFT,), "FULL": (LEFT, RIGHT)}


@dataclass(frozen=True)
class Input:
    block: Block  # its FROM and WHERE
    columns: dict[Owned, Expr]  # each that the query uses from here on, over that FROM

    @property
    def window(self) -> Window | None:
        """The window that each of its rows is in."""
        given = self.block.given
        return given.arrivals.windowing.window if given.arrivals and given.arrivals.windowing else given.window


class Fed:
    """The inputs of a join, with the columns that each is fed as."""

    def __init__(self, kind: str, inputs: Sequence[Input], terms: Sequence[Expr], text: str, *, is_asof: bool) -> None:
        """`terms` are those of the condition, over the FROMs of all, and `text` is the join in words."""
        require_own_rows(*terms)
        self.kind, self.inputs, self.text, self.is_asof = kind, inputs, text, is_asof
        self.blocks, self.describer = [each.block for each in inputs], inputs[0].block.describer
        self._tables = [{fold(tree.table_name(leaf)) for leaf in relations.leaves(each.select)} for each in self.blocks]
        self.condition = Condition(terms, self.blocks, self._tables)
        self.shown = (LEFT,) if kind in ("SEMI", "ANTI") else tuple(range(len(inputs)))
        self.fed = [self._fed(side) for side in range(len(inputs))]

    def _fed(self, side: int) -> dict[Expr, Column]:
        """Return a side's columns and its keys, so that a row on which a key fails can be set aside.

        A column that has only been NULL is left out.
        """
        block, used = self.blocks[side], self.inputs[side].columns
        names = {node: f"{table.removeprefix(PREFIX)}.{name}" for (table, name), node in used.items()}
        for number, pair in enumerate(self.condition.equalities().values()):
            for place, key in enumerate(pair):
                if self.condition.side_of(key) == side and not has_collation(*pair):
                    names.setdefault(key, f"key {2 * number + place}: {tree.readable(key)}")
        return {
            node: Column(name, kind, self.lineage(node), block.bound_of(node))
            for (node, name), kind in zip(names.items(), block.types(list(names)), strict=True)
            if not datatypes.is_unknown(kind)
        }

    def lineage(self, node: Expr) -> Lineage:
        """Return the lineage that an expression over any of the FROMs has after the join."""

        def of_column(column: Expr) -> Lineage:
            owners = (side for side, tables in enumerate(self._tables) if column.text("table") in tables)
            side = next(owners, RIGHT)
            return Lineage.of(f"side {side}", self.blocks[side].lineage(column), is_strict=True)

        return lineage.of_expression(node, of_column, self.describer.ctes)

    @functools.cached_property
    def definition(self) -> Lineage:
        return Lineage.of(f"{'ASOF ' * self.is_asof}{self.kind} JOIN", *map(self.lineage, self.condition.terms))

    def names(self, side: int) -> tuple[str, ...]:
        return tuple(column.name for column in self.fed[side].values())

    def feeding(self, side: int) -> Block:
        """Return the block that selects a side's fed columns."""
        return self.blocks[side].selecting([tree.named(node, column.name) for node, column in self.fed[side].items()])

    def after(self, node: Expr, *tables: str) -> Expr:
        """Return an expression over the fed columns, which are in one table, or in one for each side."""

        def rule(part: Expr) -> Expr | None:
            for table, fed in zip(itertools.cycle(tables), self.fed):
                if part in fed:
                    return bound_column(table, fed[part].name)
            return exp.Null() if is_bound(part) else None

        return tree.rewrite(node, rule)

    def sql(self, *terms: Expr, aliases: Sequence[str] = SIDES) -> str:
        """Return an expression, or all of several conditions, as the operator runs it."""
        text = self.describer.text(exp.Select(expressions=[self.after(tree.all_of(terms), *aliases)]))
        return text.removeprefix("SELECT ") if text.startswith("SELECT ") else f"({text})"  # it has a WITH


class Sides(Fed):
    """The two inputs of a join of any kind."""

    def is_always_there(self, side: int) -> bool:
        """Return whether each row of the result has one of that side's."""
        return side not in _MAY_LACK.get(self.kind, ())

    def selected(self) -> list[str]:
        """Return the result's columns and its ORDER: as in a nested loop, the left side's and then the right's."""
        order = commas(f"{word} := {SIDES[side]}.{ORDER}" for side, word in zip(self.shown, "lr", strict=False))
        columns = (f"{SIDES[side]}.{ident(name)}" for side in self.shown for name in self.names(side))
        return [*columns, f"struct_pack({order}) AS {ORDER}"]

    def joined(self, selected: str, left: str, right: str, condition: str = "") -> str:
        join = f"{'ASOF ' * self.is_asof}{self.kind} JOIN"
        condition = condition or self.sql(*self.condition.terms)
        return f"SELECT {selected} FROM {left} {SIDES[LEFT]} {join} {right} {SIDES[RIGHT]} ON {condition}"
