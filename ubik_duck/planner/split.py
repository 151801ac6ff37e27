"""Splits a block around its OVERs: the expressions that operators are fed, and a SELECT of their results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from sqlglot import exp

from ..checkpoint.manifest import StateColumn
from ..duck import datatypes
from ..operators.base import Operator
from ..operators.columns import ORDER, POSITION, PREFIX, TIME, WATERMARK
from . import blocks, tree
from .bind import Block
from .collations import has_collation
from .ordering import Reach
from .scope import bound_column, is_bound
from .tree import Node

if TYPE_CHECKING:
    from .builder import Builder

ROWS = "__ubik_rows"  # what the SELECT after the operators calls them
_MEANINGS = {POSITION: "the position", ORDER: "the order", TIME: "the time"}


class Split:
    """The expressions are the columns __rN, and the results __vN."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self._inputs: list[Node] = []
        self.results = {over: f"__v{number}" for number, over in enumerate(dict.fromkeys(block.analytics))}
        self.calls = {over: self._over_inputs(over) for over in self.results}
        self._rest = self._over_results()

    def input(self, node: Node, table: str = "") -> exp.Column:
        """The column that an expression is fed as."""
        if node not in self._inputs:
            self._inputs.append(node.copy())
        return bound_column(table, f"__r{self._inputs.index(node)}")

    def _over_inputs(self, over: exp.Window) -> exp.Window:
        """All but constants are computed beforehand, where a row that fails can be set aside."""
        over = over.copy()
        for node in _operands(over):
            if node.find(exp.Column, exp.Query) or node.arg_key == "partition_by":
                node.replace(self.input(node))
        return over

    def _over_results(self) -> exp.Select:
        def rule(node: Node) -> Node | None:
            if isinstance(node, exp.Window) and node in self.results:
                return bound_column(ROWS, self.results[node])
            return self.input(node, ROWS) if is_bound(node) else None

        select = self.block.select
        rest = exp.Select(expressions=[tree.rewrite(item, rule) for item in select.expressions])
        if qualify := select.args.get("qualify"):
            rest.set("where", exp.Where(this=tree.rewrite(qualify.this, rule)))
        for clause in ("distinct", "order", "limit", "offset"):
            if select.args.get(clause):
                rest.set(clause, tree.rewrite(select.args[clause], rule))
        return rest

    def operands(self) -> Block:
        """Return a block that selects the expressions."""
        items: list[Node] = [tree.named(node, f"__r{number}") for number, node in enumerate(self._inputs)]
        return replace(self.block, select=self.block.over_rows(items))

    def feed(self, graph: Builder, hidden: Sequence[Node], reach: Reach | None = None) -> Block:
        """Projects the expressions."""
        fed = self.operands()
        graph.project(fed, fed.over_rows([*fed.items, *hidden]), reach)
        return fed

    @property
    def _nodes(self) -> dict[str, Node]:
        nodes = {f"__r{number}": node for number, node in enumerate(self._inputs)}
        return nodes | {result: over for over, result in self.results.items()}

    @property
    def labels(self) -> dict[str, str]:
        """A name for people of each expression and result."""
        labels = {name: self.block.label(node) for name, node in self._nodes.items()}
        return {name: label for name, label in labels.items() if not label.startswith(PREFIX)}

    def stored(self, graph: Builder) -> tuple[StateColumn, ...]:
        """The last operator's columns, as the next stores them."""
        nodes = self._nodes
        meanings = _MEANINGS | {name: f"the value of {self.block.readable(node)}" for name, node in nodes.items()}
        kinds = graph.types.items()
        return tuple(
            StateColumn(name, datatypes.storable(kind), meanings[name]) for name, kind in kinds if name != WATERMARK
        )

    def rest(self, last: Operator) -> Block:
        """What is left of the block, over the operator that has the results."""
        table = blocks.input_table(ROWS, name=last.name)
        return Block(self._rest.from_(table), last, ROWS, tuple(last.shape.columns), self.block.describer)


def _operands(over: exp.Window) -> list[Node]:
    call = over.this
    terms = (term.this for term in (*tree.orders(over), *tree.orders(call)))
    return [*over.args["partition_by"], *terms, *call.expressions, *filter(None, [call.args.get("filter")])]


def can_split(block: Block) -> bool:
    """Whether the operands of its OVERs can be stored as columns."""
    operands = [node for over in block.analytics for node in _operands(over)]
    is_named = any(node.name.endswith(f":= {tree.hole()}") for node in operands)
    is_nested = any(isinstance(node, exp.Window) or tree.is_unnest(node) for node in tree.local(*operands))
    return not (is_named or is_nested or has_collation(*operands, *block.items))
