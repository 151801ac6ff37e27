"""Plans the SQL by which a checked step finds the rows that fail in a join's condition."""

from __future__ import annotations

from ..duck.quoting import all_of
from ..operators.columns import LEFT, RIGHT
from ..operators.screens import Check, Guard
from ..syntax import tree
from ..syntax.clauses import can_try
from ..syntax.tree import Expr
from .join_sides import Sides


def guard(sides: Sides) -> Guard | None:
    """Return the checked form of a join's condition, or None if it has no term that can fail and be caught.

    Workers have computed the keys. An equality stays one, so that it is still hashed.
    """
    if sides.is_asof:
        return None
    keys, kept, risky, checks = sides.condition.equalities(), [], [], []
    for term in sides.condition.terms:
        if term in keys and (cast := _cast_key(sides, term, keys[term])):
            kept.append(cast[0])
            checks.append(cast[1])
        elif term in keys or not can_try(term):
            kept.append(sides.sql(term))
        else:
            risky.append(sides.sql(term))
    if risky:  # a pair that another term rules out has not failed
        undecided = (f"TRY({term}) OR {_fails(term)}" for term in risky)
        fails = all_of([*kept, *undecided, " OR ".join(map(_fails, risky))])
        checks.append(Check((LEFT, RIGHT), fails, all_of(risky)))
    condition = all_of([*kept, *(f"TRY({term})" for term in risky)])
    return Guard(condition, tuple(checks), tuple(map(sides.names, (LEFT, RIGHT)))) if checks else None


def _cast_key(sides: Sides, term: Expr, pair: tuple[Expr, Expr]) -> tuple[str, Check] | None:
    """Return the checked form of an equality of text with another type, to which DuckDB casts the text."""
    if not all(key in fed for key, fed in zip(pair, sides.fed, strict=True)):
        return None
    types = [str(fed[key].type) for fed, key in zip(sides.fed, pair, strict=True)]
    if types.count("VARCHAR") != 1 or any(kind.startswith("ENUM") for kind in types):
        return None
    side = types.index("VARCHAR")
    cast = f"({sides.sql(pair[side])})::{types[1 - side]}"
    operator = "=" if tree.kind(term) == "COMPARE_EQUAL" else "IS NOT DISTINCT FROM"
    same = f"TRY({cast}) {operator} {sides.sql(pair[1 - side])} AND NOT {_fails(cast)}"
    return same, Check((side,), _fails(cast), cast)


def _fails(expression: str) -> str:
    return f"(TRY(row({expression})) IS NULL)"
