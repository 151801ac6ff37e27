"""The parts of a SELECT that bring it rows: its tables, their joins, and the subqueries that its WHERE tests."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from sqlglot import exp

from ..duck.quoting import fold
from . import tree
from .tree import Expr

_INPUT = "__ubik_input"


def registered_name(table: str) -> str:
    """Return a name for one of the job's `tables` that cannot be mistaken for an operator's."""
    return f"__ubik_table_{fold(table)}"


def input_table(alias: str, name: str = _INPUT) -> exp.Table:
    """Return a table that stands for an operator's rows."""
    table = exp.Table(this=tree.identifier(name), alias=tree.table_alias(alias or "unnamed_subquery"))
    table.meta["is_input"] = True
    return table


def input_of(select: Expr) -> exp.Table:
    return next(leaf for leaf in leaves(select) if isinstance(leaf, exp.Table) and leaf.meta_get("is_input"))


def inputs_in(*nodes: Expr) -> list[exp.Table]:
    """Return the tables that stand for operators' rows, in subqueries too."""
    return [table for node in nodes for table in node.find_all(exp.Table) if table.meta_get("is_input")]


def leaf_for(part: Expr, select: Expr) -> Expr | None:
    """Return the table in a SELECT's FROM that is a table or a subquery, if one is."""
    holder = part if isinstance(part, exp.Table) else part.parent
    return holder if isinstance(select, exp.Select) and any(leaf is holder for leaf in leaves(select)) else None


def is_nested_join(node: Expr) -> bool:
    return (
        isinstance(node, exp.Subquery) and bool(node.this.args.get("joins")) and not isinstance(node.this, exp.Select)
    )


def sides(joined: Expr) -> tuple[Expr, list[exp.Join]]:
    """Return the first table of a SELECT or of a join in parentheses, and what is joined to it."""
    if isinstance(joined, exp.Select):
        return joined.args["from_"].this, joined.args.get("joins") or []
    return joined.this, joined.this.args["joins"]


def leaves(joined: Expr) -> Iterator[Expr]:
    """Yield the tables in a FROM."""
    if isinstance(joined, exp.Select) and not joined.args.get("from_"):
        return
    first, joins = sides(joined)
    yield first
    for join in joins:
        yield from joined_leaves(join)


def alone(table: Expr) -> Expr:
    """Return a copy of a table without those that are joined to it."""
    table = table.copy()
    table.set("joins", None)
    return table


def joined_leaves(join: exp.Join) -> Iterator[Expr]:
    yield from leaves(join.this) if is_nested_join(join.this) else [join.this]


@dataclass(frozen=True)
class Test:
    """[NOT] EXISTS or [NOT] IN, with a subquery."""

    query: Expr
    value: Expr | None  # that IN looks for
    is_negated: bool

    @property
    def can_be_join(self) -> bool:
        """Whether a SEMI or an ANTI join can do it. One NULL voids every row of a NOT IN."""
        return not (self.is_negated and self.value)

    @staticmethod
    def of(condition: Expr) -> Test | None:
        is_negated = tree.kind(condition) == "OPERATOR_NOT"
        test = condition.expressions[0] if is_negated else condition
        if tree.kind(test) != "SUBQUERY" or not (test.name.startswith("EXISTS") or " = ANY(" in test.name):
            return None
        query, *value = sorted(test.expressions, key=lambda part: not isinstance(part, exp.Query))
        return Test(query, next(iter(value), None), is_negated)


def is_row_wise(joined: Expr, stream: Expr) -> bool:
    """Return whether each row of a join with tables comes of one stream row, so that it can run batch by batch."""
    first, joins = sides(joined)
    has_entered = first is stream
    for join in joins:
        enters = any(leaf is stream for leaf in joined_leaves(join))
        if (has_entered or enters) and not is_row_wise_join(join, "right" if enters else "left"):
            return False
        if enters and is_nested_join(join.this) and not is_row_wise(join.this, stream):
            return False
        has_entered |= enters
    return True


def is_row_wise_join(join: exp.Join, side: str) -> bool:
    """Return whether a join can run batch by batch, with a stream on one side and a table on the other."""
    on_right = () if join.method == "ASOF" or join.args.get("nearest") else ("INNER", "CROSS", "RIGHT")
    return (join.side or join.kind) in (("INNER", "CROSS", "LEFT", "SEMI", "ANTI") if side == "left" else on_right)


def filterable(select: exp.Select) -> list[Expr]:
    """Return the tables that each row of a FROM has a row of, and whose other rows have no say in it."""
    if not select.args.get("from_") or select.args.get("sample"):
        return []
    first, joins = sides(select)
    if not all(is_row_wise_join(join, "left") for join in joins):
        return []
    inner = (join.this for join in joins if join.kind in ("INNER", "CROSS") and is_row_wise_join(join, "right"))
    return [leaf for leaf in (first, *inner) if not is_nested_join(leaf)]
