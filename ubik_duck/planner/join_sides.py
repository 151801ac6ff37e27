"""The two inputs of a join: the columns that each is fed as, and SQL over those."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sqlglot import exp

from ..duck import datatypes
from ..duck.quoting import commas, fold, ident
from ..operators.columns import LEFT, ORDER, PREFIX, RIGHT, SIDES
from ..operators.windows import Window
from . import blocks, inputs, tree
from .bind import Block
from .bounds import Condition
from .builder import Builder
from .collations import has_collation
from .scope import Owned, bound_column, is_bound
from .tree import Node

_MAY_LACK = {"LEFT": (RIGHT,), "RIGHT": (LEFT,), "FULL": (LEFT, RIGHT)}


@dataclass(frozen=True)
class Input:
    graph: Builder
    block: Block  # its FROM and WHERE
    columns: dict[Owned, Node]  # each that the query uses from here on, over that FROM

    @property
    def window(self) -> Window | None:
        """That each of its rows is in."""
        if self.graph.has_results:
            return self.block.input.shape.window
        return self.graph.labelled.window if self.graph.labelled else None


class Sides:
    def __init__(self, kind: str, given: Sequence[Input], terms: Sequence[Node], text: str, *, is_asof: bool) -> None:
        """`terms` are those of the condition, over the FROMs of both, and `text` is the join in words."""
        self.kind, self.inputs, self.text, self.is_asof = kind, given, text, is_asof
        self.graphs, self.describer = [each.graph for each in given], given[0].graph.describer
        tables = [{fold(tree.table_name(leaf)) for leaf in blocks.leaves(each.block.select)} for each in given]
        self.condition = Condition(terms, [each.block for each in given], tables)
        self.shown = (LEFT,) if kind in ("SEMI", "ANTI") else (LEFT, RIGHT)
        self.fed = [self._names(side) for side in (LEFT, RIGHT)]

    def _names(self, side: int) -> dict[Node, str]:
        """Keys are fed too, so that a row on which one fails can be set aside. A column that has only been NULL is not."""
        given = self.inputs[side]
        names = {node: f"{table.removeprefix(PREFIX)}.{name}" for (table, name), node in given.columns.items()}
        for number, pair in enumerate(self.condition.equalities().values()):
            if not has_collation(*pair):
                names.setdefault(pair[side], f"key {2 * number + side}: {tree.readable(pair[side])}")
        typed = zip(names.items(), given.block.types(list(names)), strict=True)
        return {node: name for (node, name), kind in typed if not datatypes.is_unknown(kind)}

    def is_always_there(self, side: int) -> bool:
        """Whether each row of the result has one of that side's."""
        return side not in _MAY_LACK.get(self.kind, ())

    def roles(self, side: int) -> dict[Node, str | None]:
        return {node: self.inputs[side].block.role(node) for node in self.fed[side]}

    def feed(self, side: int, hidden: Sequence[Node] = ()) -> Builder:
        graph, block = self.graphs[side], self.inputs[side].block
        items = [tree.named(node, name) for node, name in self.fed[side].items()]
        inputs.feed(graph, fed := replace(block, select=block.over_rows(items)), hidden)
        graph.row_blocks.append(fed)
        return graph

    def after(self, node: Node, *tables: str) -> Node:
        """An expression over the fed columns, which are in one table, or in one for each side."""

        def rule(part: Node) -> Node | None:
            for table, fed in zip(itertools.cycle(tables), self.fed):
                if part in fed:
                    return bound_column(table, fed[part])
            return exp.Null() if is_bound(part) else None

        return tree.rewrite(node, rule)

    def sql(self, *terms: Node) -> str:
        """An expression, or all of several conditions, as the operator runs it."""
        text = self.describer.text(exp.Select(expressions=[self.after(tree.all_of(terms), *SIDES)]))
        return text.removeprefix("SELECT ") if text.startswith("SELECT ") else f"({text})"  # it has a WITH

    def selected(self) -> list[str]:
        """As in a nested loop, the result goes by the left side's order and then by the right's."""
        order = commas(f"{word} := {SIDES[side]}.{ORDER}" for side, word in zip(self.shown, "lr", strict=False))
        columns = (f"{SIDES[side]}.{ident(name)}" for side in self.shown for name in self.fed[side].values())
        return [*columns, f"struct_pack({order}) AS {ORDER}"]

    def joined(self, selected: str, left: str, right: str, condition: str = "") -> str:
        join = f"{'ASOF ' if self.is_asof else ''}{self.kind} JOIN"
        condition = condition or self.sql(*self.condition.terms)
        return f"SELECT {selected} FROM {left} {SIDES[LEFT]} {join} {right} {SIDES[RIGHT]} ON {condition}"
