"""Binds a block's aggregate calls to the aggregates that compute them."""

from __future__ import annotations

from sqlglot import exp

from ..duck import datatypes
from ..duck.datatypes import Type
from ..errors import UbikError
from ..operators.groups import Measure
from ..syntax import calls, tree
from ..syntax.bind import is_own_aggregate
from ..syntax.tree import Expr
from ..udaf import factory
from ..udaf.bases import Base
from ..udaf.combinators import Decorator
from ..udaf.factory import Argument
from ..udaf.interface import Aggregate, Feed
from .lineage import Lineage
from .node import Block


class Measures:
    """A block's aggregate calls. Equal ones share a measure, and equal arguments a column __aN of the input."""

    def __init__(self, block: Block, position: str) -> None:
        self._block, self._position = block, position
        self.bound: list[Measure] = []
        self.arguments: list[Expr] = []
        self.lineages: list[Lineage] = []  # of each measure's call
        self._numbers: dict[Expr, tuple[int, Type | None]] = {}

    @property
    def uses_order(self) -> bool:
        return any(measure.aggregate.uses_order for measure in self.bound)

    def add(self, written: Expr, call: Expr) -> tuple[int, Type | None]:
        """Return a call's measure by its number, and the type that its result must be cast to, if any."""
        if call not in self._numbers:
            self._numbers[call] = len(self.bound), self._bind(written, call)
        return self._numbers[call]

    def _bind(self, written: Expr, node: Expr) -> Type | None:
        call = calls.read(node)
        if any(is_own_aggregate(part) for child in node.iter_expressions() for part in child.walk()):
            raise UbikError("BIND_ERROR", "Aggregate calls cannot be nested.", "Aggregate in a subquery, then again.")
        sort_keys = [order.this for order in call.orders]
        types = self._block.types([*call.arguments, *sort_keys])
        arguments = [Argument(kind, calls.constant(each)) for kind, each in zip(types, call.arguments, strict=False)]
        is_duckdbs = call.chain.base.duckdb_equal and not factory.resolve(node.this).suffixes  # type: ignore[union-attr]
        try:
            aggregate, fed = factory.bind(call.chain, arguments, call.front)
        except UbikError as error:
            raise UbikError("BIND_ERROR" if is_duckdbs else error.code, error.message, error.hint) from None
        result = _type_over_null(aggregate, [call.arguments[i] for i in fed]) if is_duckdbs else None
        inputs = [(call.arguments[i], types[i]) for i in fed]
        if call.orders and aggregate.uses_order:
            sorted_by = list(zip(sort_keys, types[len(arguments) :], strict=True))
            order = tuple((kind, tree.direction(way)) for (_, kind), way in zip(sorted_by, call.orders, strict=True))
            aggregate, inputs = factory.ordered(aggregate, order), inputs + sorted_by
        typed = (
            tree.cast(each, call.chain.base.null_type) if datatypes.is_unknown(kind) else each for each, kind in inputs
        )
        feed = Feed(tuple(map(self._argument, typed)), self._position)
        if condition := node.args.get("filter"):
            feed = feed.where(self._argument(condition))
        name = call.chain.name if call.chain.suffixes else node.this
        self.lineages.append(Lineage.of("call", self._block.filtered, self._block.lineage(node)))
        self.bound.append(Measure(self.lineages[-1].digest, name, self._block.readable(written), aggregate, feed))
        return result

    def _argument(self, node: Expr) -> str:
        if node not in self.arguments:
            self.arguments.append(node)
        return f"__a{self.arguments.index(node)}"


def _type_over_null(aggregate: Aggregate, arguments: list[Expr]) -> Type | None:
    """Return DuckDB's result type, if an argument is the literal NULL."""
    if not any(isinstance(each, exp.Null) for each in arguments):
        return None
    while isinstance(aggregate, Decorator):
        aggregate = aggregate.inner
    assert isinstance(aggregate, Base)
    typed = zip(arguments, aggregate.types, strict=True)
    nulls = ["NULL" if isinstance(each, exp.Null) else datatypes.null(kind) for each, kind in typed]
    return datatypes.type_of(aggregate.duckdb_call(nulls))
