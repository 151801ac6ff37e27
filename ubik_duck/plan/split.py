"""Splits a block around its OVERs: the expressions that operators are fed, and a SELECT of their results."""

from __future__ import annotations

from sqlglot import exp

from ..operators.columns import PREFIX
from ..syntax import tree
from ..syntax.clauses import has_collation
from ..syntax.scope import bound_column, is_bound
from ..syntax.tree import Expr
from .node import Block

ROWS = "__ubik_rows"  # what the SELECT after the operators calls them


class Split:
    """A block's operands as the columns __rN, its OVERs as `calls` of those, and the `rest` over their results __vN."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self._inputs: list[Expr] = []
        self.results = {over: f"__v{number}" for number, over in enumerate(dict.fromkeys(block.analytics))}
        self.calls = {over: self._over_inputs(over) for over in self.results}
        self.rest = self._over_results()

    def input(self, node: Expr, table: str = "") -> exp.Column:
        """Return the column that an expression is fed as."""
        if node not in self._inputs:
            self._inputs.append(node.copy())
        return bound_column(table, f"__r{self._inputs.index(node)}")

    def _over_inputs(self, over: exp.Window) -> exp.Window:
        """Return an OVER of fed columns. All but constants are computed beforehand, where a row that fails can be set aside."""
        over = over.copy()
        over.meta.pop("name", None)  # it would be printed as an alias
        for node in _operands(over):
            if node.find(exp.Column, exp.Query) or node.arg_key == "partition_by":
                node.replace(self.input(node))
        return over

    def _over_results(self) -> exp.Select:
        def rule(node: Expr) -> Expr | None:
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
        """Return a block that selects the fed columns."""
        return self.block.selecting([tree.named(node, f"__r{number}") for number, node in enumerate(self._inputs)])

    @property
    def labels(self) -> dict[str, str]:
        """A name for people of each operand and result."""
        nodes = {f"__r{number}": node for number, node in enumerate(self._inputs)}
        nodes |= {result: over for over, result in self.results.items()}
        labels = {name: self.block.label(node) for name, node in nodes.items()}
        return {name: label for name, label in labels.items() if not label.startswith(PREFIX)}


def _operands(over: exp.Window) -> list[Expr]:
    call = over.this
    terms = (term.this for term in (*tree.orders(over), *tree.orders(call)))
    return [*over.args["partition_by"], *terms, *call.expressions, *filter(None, [call.args.get("filter")])]


def can_split(block: Block) -> bool:
    """Return whether the operands of a block's OVERs can be stored as columns."""
    operands = [node for over in block.analytics for node in _operands(over)]
    is_named = any(node.name.endswith(f":= {tree.hole()}") for node in operands)
    is_nested = any(isinstance(node, exp.Window) or tree.is_unnest(node) for node in tree.local(*operands))
    return not (is_named or is_nested or has_collation(*operands, *block.items))
