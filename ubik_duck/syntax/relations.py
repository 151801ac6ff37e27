"""The parts of a SELECT that bring it rows: its tables, their joins, and the subqueries that its WHERE tests."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from sqlglot import exp

from ..duck.quoting import fold
from ..errors import unsupported
from . import tree
from .tree import Expr

_INPUT = "__ubik_input"


def registered_name(table: str) -> str:
    """Return a name for one of the job's `tables` that cannot be mistaken for an operator's."""
    return f"__ubik_table_{fold(table)}"


def input_table(alias: str, columns: Iterable[str] = (), name: str = _INPUT) -> exp.Table:
    """Return a table that stands for an operator's rows."""
    table = exp.Table(this=tree.identifier(name), alias=tree.table_alias(alias or "unnamed_subquery", columns))
    table.meta["is_input"] = True
    return table


def input_of(select: Expr) -> exp.Table:
    return next(leaf for leaf in leaves(select) if isinstance(leaf, exp.Table) and leaf.meta_get("is_input"))


def inputs_of(select: Expr) -> dict[int, exp.Table]:
    """Return the inputs of a SELECT that joins streams, by number."""
    return {table.meta["input"]: table for table in select.find_all(exp.Table) if table.meta_get("is_input")}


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
    """Return the tables in a FROM."""
    if isinstance(joined, exp.Select) and not joined.args.get("from_"):
        return
    first, joins = sides(joined)
    yield first
    for join in joins:
        yield from joined_leaves(join)


def joined_leaves(join: exp.Join) -> Iterator[Expr]:
    yield from leaves(join.this) if is_nested_join(join.this) else [join.this]


@dataclass(frozen=True)
class Test:
    """[NOT] EXISTS or [NOT] IN, with a subquery."""

    query: Expr
    value: Expr | None  # that IN looks for
    is_negated: bool

    @staticmethod
    def of(condition: Expr) -> Test | None:
        is_negated = tree.kind(condition) == "OPERATOR_NOT"
        test = condition.expressions[0] if is_negated else condition
        if tree.kind(test) != "SUBQUERY" or not (test.name.startswith("EXISTS") or " = ANY(" in test.name):
            return None
        query, *value = sorted(test.expressions, key=lambda part: not isinstance(part, exp.Query))
        return Test(query, next(iter(value), None), is_negated)


def require_row_wise(joined: Expr, stream: Expr) -> None:
    """Refuse a join with tables unless each result row comes of one stream row, so that it can run batch by batch."""
    first, joins = sides(joined)
    has_entered = first is stream
    for join in joins:
        enters = any(leaf is stream for leaf in joined_leaves(join))
        if has_entered or enters:
            require_row_wise_join(join, "right" if enters else "left")
        if enters and is_nested_join(join.this):
            require_row_wise(join.this, stream)
        has_entered |= enters


def require_row_wise_join(join: exp.Join, side: str) -> None:
    """Refuse a join that cannot run batch by batch with a stream on one side and a table on the other."""
    kind, form = join.side or join.kind, "ASOF" if join.method == "ASOF" else ""
    if join.args.get("nearest"):
        form = "NEAREST"
    on_right = () if form else ("INNER", "CROSS", "RIGHT")
    allowed = ("INNER", "CROSS", "LEFT", "SEMI", "ANTI") if side == "left" else on_right
    if kind not in allowed:
        raise unsupported(
            f"With the stream on the {side}, a {form or kind} JOIN depends on rows that have not come yet.",
            "Put the stream on the left of an inner, LEFT, SEMI, ANTI or ASOF join, or pass the table in streams.",
        )
