"""Questions about a SELECT's clauses and expressions, which need no types."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from sqlglot import exp

from ..duck import catalog
from ..errors import NoRule
from . import calls, relations, tree
from .tree import Expr

Cut = tuple[int | None, int]  # a LIMIT and an OFFSET


def needs_many_rows(select: Expr) -> bool:
    """Return whether a SELECT groups, compares, sorts or cuts its rows."""
    has_clause = any(select.args.get(clause) for clause in ("group", "having", "distinct", "order", "limit", "offset"))
    return has_clause or any(isinstance(node, tree.Call) for node in tree.local(*tree.after_grouping(select)))


def plain_limit(select: exp.Select) -> Cut | None:
    """Return a SELECT's LIMIT and OFFSET, if it has any and they are plain numbers."""
    limit, offset = select.args.get("limit"), select.args.get("offset")
    if not (limit or offset):
        return None
    most, skipped = (calls.constant(clause.expression) if clause else (None,) for clause in (limit, offset))
    if not (most and skipped):
        return None
    numbers = most[0], skipped[0] or 0
    return numbers if all(each is None or (isinstance(each, int) and each >= 0) for each in numbers) else None


def without_limit(select: exp.Select) -> exp.Select:
    select = select.copy()
    select.set("limit", None)
    select.set("offset", None)
    return select


def upper_limits(condition: Expr | None) -> Iterator[tuple[Expr, int]]:
    """Yield each expression that a condition holds to be at most a whole number, with that number."""
    for test in tree.conjuncts(condition):
        less = {"COMPARE_EQUAL": 0, "COMPARE_LESSTHANOREQUALTO": 0, "COMPARE_LESSTHAN": 1}.get(tree.kind(test))
        if less is not None and (number := tree.integer(test.expressions[1])) is not None:
            yield test.expressions[0], number - less


def can_try(expression: Expr) -> bool:
    """Return whether DuckDB lets TRY wrap an expression."""
    return not any(
        isinstance(node, exp.Query | exp.Window)
        or tree.is_unnest(node)
        or ((name := tree.function_name(node)) and (catalog.lookup(name) or catalog.Function()).is_volatile)
        for node in expression.walk()
    )


def has_collation(*expressions: Expr) -> bool:
    """Return whether a value has a COLLATE, which a stored key would lose. One within a comparison does not count."""

    def is_closed(node: Expr) -> bool:
        only_chooses_rows = isinstance(node.parent, exp.Query) and node.arg_key in (
            "where",
            "having",
            "qualify",
            "order",
        )
        return only_chooses_rows or tree.kind(node).startswith("COMPARE_")

    return any(tree.kind(node) == "COLLATE" for root in expressions for node in root.dfs(prune=is_closed))


def has_collated_table(select: exp.Select, ctes: Sequence[exp.CTE]) -> bool:
    """Return whether a COLLATE in a subquery of a SELECT's FROM, or in a CTE of tables, may reach its columns."""
    leaves = list(relations.leaves(select))
    named = {table.name for leaf in leaves for table in leaf.find_all(exp.Table)}
    return has_collation(*leaves, *(ctes if any(cte.alias in named for cte in ctes) else ()))


def refuse_collation(is_collated: bool) -> None:
    if is_collated:
        raise NoRule("A value that is stored would lose its COLLATE.", "Use lower() or strip_accents().")
