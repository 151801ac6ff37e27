"""Finds the key by which the inputs of a SELECT can be split, so that it can be run for some of its values alone."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import duckdb
from sqlglot import exp

from ..duck import datatypes
from ..duck.quoting import fold
from ..syntax import clock, relations, tree
from ..syntax.clauses import can_try, has_collation
from ..syntax.describe import Describer
from ..syntax.scope import Scope, is_bound
from ..syntax.tree import Expr


@dataclass(frozen=True)
class Value:
    """An expression over the row of one input table."""

    input: int
    expression: Expr
    type: str


@dataclass(frozen=True)
class Partitioning:
    """Each row of the SELECT has a row of the `lead` input, and needs of the keyed ones only those with its key."""

    lead: int
    keys: Mapping[int, Sequence[Expr]]  # by input, all in the same `types`; there are none if no other shares any
    types: Sequence[str]


def of(select: exp.Select, describer: Describer) -> Partitioning | None:
    """Return the partitioning that splits the most inputs, or None if a row need not have one of any."""
    leads = [leaf.meta["input"] for leaf in relations.filterable(select) if leaf.meta_get("is_input")]
    fixes, scopes = collections.defaultdict[Value, list[Value]](list), _Scopes(describer)
    for each in select.find_all(exp.Select):
        for known, fixed in _Equalities(each, scopes, describer).found():
            fixes[known].append(fixed)
    classes = [_reached(value, fixes) for value in list(fixes) if value.input in leads]
    typed = [(found, kind) for found in classes if (kind := _common_type(found))]
    if not typed:
        return Partitioning(leads[0], {}, ()) if leads else None
    best = max((found for found, _ in typed), key=len)
    lead = next(iter(best))  # each class begins with the input from which it was reached
    parts = [(found, kind) for found, kind in typed if next(iter(found)) == lead and {*found} == {*best}]
    keys = {number: [_as_type(found[number], kind) for found, kind in parts] for number in best}
    return Partitioning(lead, keys, [kind for _, kind in parts])


def _reached(start: Value, fixes: Mapping[Value, Sequence[Value]]) -> dict[int, Value]:
    """Return, by input, a value that equals the first in all the rows that count."""
    found, pending = {start.input: start}, [start]
    while pending:
        for value in fixes.get(pending.pop(), ()):
            if value.input not in found:
                found[value.input] = value
                pending.append(value)
    return found


def _common_type(values: Mapping[int, Value]) -> str | None:
    """Return the type that some values are compared in. With three types, pairs may be compared in different ones."""
    types = {value.type for value in values.values()}
    if len(types - {datatypes.UNKNOWN}) > 2:
        return None
    with contextlib.suppress(duckdb.BinderException):
        return datatypes.storable(datatypes.common(sorted(types)))
    return None


def _as_type(value: Value, kind: str) -> Expr:
    return value.expression if value.type == kind else tree.cast(value.expression, kind)


class _Equalities:
    """The equalities in one SELECT's WHERE and ONs, which may refer to the SELECTs around it."""

    def __init__(self, select: exp.Select, scopes: _Scopes, describer: Describer) -> None:
        self._select, self._scopes, self._describer = select, scopes, describer

    def found(self) -> Iterator[tuple[Value, Value]]:
        """Yield each pair of equal values such that the second one's table needs no row in which they differ."""
        select = self._select
        if not (always := relations.filterable(select)):
            return
        conditions = [(select.args.get("where"), always)]
        for join in select.args.get("joins") or ():
            is_inner = any(leaf is join.this for leaf in always)
            conditions.append((join.args.get("on"), always if is_inner else [join.this]))
            for name in join.args.get("using") or ():
                yield from self._using(name.name, join, always)
        for condition, tables in conditions:
            for term in _implied(condition):
                sides = [self._value(side) for side in term.expressions]
                for (known, owner), (fixed, table) in zip(sides, reversed(sides), strict=True):
                    if known and fixed and owner is not table and _is_always_there(owner) and _among(table, tables):
                        yield known, fixed

    def _using(self, name: str, join: exp.Join, always: Sequence[Expr]) -> Iterator[tuple[Value, Value]]:
        """Yield the pairs for a column of USING that the first table has."""
        (first, _), (joined, _) = (
            self._value(tree.fields(tree.column(leaf.alias or "unnamed"), [name])) for leaf in (always[0], join.this)
        )
        if first and joined and join.method != "ASOF":
            yield first, joined
            yield from [(joined, first)] if _among(join.this, always) else ()

    def _value(self, node: Expr) -> tuple[Value | None, Expr | None]:
        """Return an expression as a value of the one input table that it reads, and that table."""
        if not can_try(node) or has_collation(node) or node.find(tree.Call) or clock.is_read_by(node):
            return None, None
        tables: list[Expr | None] = []

        def rule(part: Expr) -> Expr | None:
            if not tree.is_reference(part):
                return None
            table, column = self._resolved(part)
            tables.append(table)
            return column

        value = tree.rewrite(node, rule)
        if (
            not tables
            or not (table := tables[0])
            or not table.meta_get("is_input")
            or not all(t is table for t in tables)
        ):
            return None, None
        kinds = self._describer.columns(tree.select([value.copy()], relations.alone(table)))
        return Value(table.meta["input"], value, str(kinds[0][1])), table

    def _resolved(self, name: Expr) -> tuple[Expr | None, Expr | None]:
        """Return the table that a name refers to and the name bound, if it is sure of them."""
        if is_bound(column := name.find(exp.Column) or name):  # as only the outermost SELECT's are
            return _named(column, relations.leaves(self._select.root())), name.copy()
        path, inner = tree.path(name), self._select
        for select in (inner, *tree.enclosing(inner)):
            if (scope := self._scopes(select)) is None:
                break
            if found := scope.resolve(path):
                visible = itertools.takewhile(lambda leaf: not tree.holds(leaf, inner), relations.leaves(select))
                return _named(found.find(exp.Column) or found, visible), found
            if fold(path[0]) in {*scope.tables, *(fold(item.alias) for item in select.expressions)}:
                break
        return None, None


class _Scopes:
    """The scope of each SELECT that has a FROM, unless a table in that refers to an outer one."""

    def __init__(self, describer: Describer) -> None:
        self._describer, self._found = describer, dict[int, Scope | None]()

    def __call__(self, select: exp.Select) -> Scope | None:
        if id(select) not in self._found and select.args.get("from_"):
            self._found[id(select)] = None
            with contextlib.suppress(duckdb.Error):
                self._found[id(select)] = Scope(select.copy(), self._describer)
        return self._found.get(id(select))


def _named(column: Expr, tables: Iterable[Expr]) -> Expr | None:
    return next((table for table in tables if table.alias and fold(table.alias) == column.text("table")), None)


def _is_always_there(table: Expr | None) -> bool:
    return bool(table and table.parent_select and _among(table, relations.filterable(table.parent_select)))


def _among(table: Expr | None, tables: Sequence[Expr]) -> bool:
    return any(table is each for each in tables)


def _implied(condition: Expr | None) -> list[Expr]:
    """Return the equalities that hold wherever a condition does: its own, and those in every branch of an OR."""
    found = []
    for term in tree.conjuncts(condition):
        if tree.kind(term) == "COMPARE_EQUAL":
            found.append(term)
        elif tree.kind(term) == "CONJUNCTION_OR":
            first, *others = map(_implied, term.expressions)
            found += (each for each in first if all(each in branch for branch in others))
    return found
