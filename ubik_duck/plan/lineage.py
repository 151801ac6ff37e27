"""What a value or a set of rows is computed from, apart from names, types and spelling.

A checkpoint finds its state by the digests of these, so the way in which each is built is part of the stored format.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from sqlglot import exp

from ..duck.quoting import fold
from ..duck.tokens import normalized
from ..syntax import tree
from ..syntax.scope import is_bound
from ..syntax.tree import Expr

_STRICT = ("+", "-", "*", "/", "//", "%", "abs", "round", "floor", "ceil", "sqrt", "ln", "epoch", "cast_to_type")


@dataclass(frozen=True)
class Lineage:
    """An operation and its operands. Two are equal if their digests are."""

    digest: str
    operation: str = field(compare=False)
    parts: tuple[Lineage, ...] = field(compare=False, repr=False)
    function: str = field(compare=False)  # the scalar's name or form, if it is one
    is_strict: bool = field(compare=False)  # it is NULL if a part is

    @staticmethod
    def of(operation: str, *parts: Lineage, function: str = "", is_strict: bool = False) -> Lineage:
        text = "\0".join([operation, *(part.digest for part in parts)])
        digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).hexdigest()
        return Lineage(digest, operation, parts, function, is_strict)

    def substituted(self, others: Mapping[Lineage, Lineage]) -> Lineage:
        """Return the same computation from other operands."""
        done = dict(others)

        def visit(each: Lineage) -> Lineage:
            if each not in done:
                parts = map(visit, each.parts)
                done[each] = Lineage.of(each.operation, *parts, function=each.function, is_strict=each.is_strict)
            return done[each]

        return visit(self)


def of_expression(node: Expr, of_column: Callable[[Expr], Lineage], ctes: Iterable[Expr] = ()) -> Lineage:
    """Return a bound expression's lineage. `ctes` are those that a subquery in it may read."""
    if is_bound(node):
        return of_column(node)
    if isinstance(node, exp.Dot):  # only a key of JSON or of a map has a letter case
        name = node.expression.name if node.meta_get("is_exact") else fold(node.expression.name)
        return Lineage.of(f"field {name}", of_expression(node.this, of_column, ctes), is_strict=True)
    if isinstance(node, exp.Anonymous):
        parts = [of_expression(child, of_column, ctes) for child in node.expressions]
        if tree.operation(node) == tree.SAME_VALUE:
            return parts[0]
        operation = tree.operation(node) or normalized(tree.filled(node.name, [f"${n}" for n in range(len(parts))]))
        function = tree.function_name(node) or tree.kind(node)
        return Lineage.of(operation, *parts, function=function, is_strict=_is_strict(node))
    parts = []

    def as_operand(part: Expr) -> Expr | None:
        is_field = isinstance(part, exp.Dot) and is_bound(part.find(exp.Column) or part)
        if not (is_bound(part) or is_field or tree.operation(part)):
            return None
        parts.append(of_expression(part, of_column, ctes))
        return tree.scalar(f"${len(parts)}")

    text = tree.sql(tree.rewrite(node, as_operand))
    definitions = map(tree.sql, ctes) if "__ubik_cte_" in text else ()
    return Lineage.of(normalized(" ".join([text, *definitions])), *parts)


def _is_strict(node: Expr) -> bool:
    kind = tree.kind(node)
    if kind.startswith("COMPARE_"):
        return "DISTINCT" not in kind and kind != "COMPARE_BETWEEN"
    return kind == "OPERATOR_CAST" or tree.function_name(node) in _STRICT


def makes_answer_of_null(digest: str, rows: Lineage, columns: Iterable[Lineage]) -> bool:
    """Return whether a NULL in the value with this digest would decide which rows there are, or give a column a value."""
    pending, seen = [(rows, False), *((column, True) for column in columns)], set()
    while pending:
        each, stays_null = reached = pending.pop()
        if each.digest == digest and not stays_null:
            return True
        if each.digest != digest and reached not in seen:
            seen.add(reached)
            pending += ((part, stays_null and each.is_strict) for part in each.parts)
    return False
