"""What the reader of a SELECT does with its rows, as far as that decides how the SELECT is planned."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from sqlglot import exp

from ..duck.quoting import fold, unique
from ..syntax import tree
from ..syntax.clauses import needs_many_rows, upper_limits
from ..syntax.tree import Expr
from .node import Block


@dataclass(frozen=True)
class Reader:
    """What is done with a SELECT's rows. Two readers that are equal can share a CTE's nodes."""

    is_caller: bool = False  # the rows are the query's result
    keeps_state: bool = True  # it or a later step groups, compares or joins them
    limits: tuple[tuple[str, int], ...] = ()  # its WHERE holds each of these columns to be at most a number
    renames: tuple[str, ...] = ()  # its own names for the first columns

    def through(self, select: exp.Select, table: Expr, below: Expr | None) -> Reader:
        """Return the reader of the rows that a SELECT takes from a table, which may stand for the query `below`."""
        keeps_state = self.keeps_state or needs_many_rows(select)
        if (
            not isinstance(below, exp.Select)
            or below.args.get("qualify")
            or not any(isinstance(each, exp.Window) for each in tree.local(*below.expressions))
        ):
            return Reader(keeps_state=keeps_state)
        alias = tree.table_name(table) or "unnamed_subquery"
        paths = ((tree.path(tested), most) for tested, most in upper_limits(select.args.get("where")))
        limits = ((fold(path[-1]), most) for path, most in paths if path and [*map(fold, path[:-1])] in ([], [alias]))
        return Reader(False, keeps_state, tuple(limits), tuple(table.alias_column_names))

    def limits_on(self, block: Block, over: Expr) -> Iterator[int]:
        """Yield each number that a block's QUALIFY, or else its reader, holds the value of an OVER to be at most."""
        if qualify := block.select.args.get("qualify"):
            yield from (most for tested, most in upper_limits(qualify) if tested == over)
        elif not any(map(tree.is_unnest, tree.local(*block.items))):
            own = unique(item.alias for item in block.items)
            names = map(fold, unique([*self.renames, *own[len(self.renames) :]]))
            ranks = {name for name, item in zip(names, block.items, strict=False) if item.this == over}
            yield from (most for name, most in self.limits if name in ranks)
