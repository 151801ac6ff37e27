"""Plans the FROM of a SELECT that reads several streams, from the left. Inner joins with no time bound are taken together.

What is left of it is a block over the last join's rows, like any block over a single stream.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from sqlglot import exp

from ..duck.quoting import commas, fold
from ..errors import NoRule, UbikError
from ..operators.columns import PREFIX
from ..syntax import explicit_joins, relations, tree
from ..syntax.bind import bind_in_place
from ..syntax.clauses import needs_many_rows
from ..syntax.describe import Describer
from ..syntax.scope import Owned, bound_column, is_bound
from ..syntax.tree import Expr
from .event_time import Timekeeper
from .inputs import Inputs
from .join_sides import Fed, Input, Sides
from .node import Block, Node
from .rules.inner_join import InnerJoin, keys_among
from .rules.join import FinalJoin, join_of

F = TypeVar("F", bound=Fed)
# The sides that a term of ON may filter before the join.
_FILTERED = {"INNER": (0, 1), "LEFT": (1,), "RIGHT": (0,), "SEMI": (0, 1), "ANTI": (1,), "FULL": ()}
_CLAUSES = ("where", "group", "having", "qualify", "distinct", "order")


@dataclass(frozen=True)
class _Side:
    """Some of the tables in a FROM. At most one stands for a stream, or for streams that have been joined."""

    first: Expr
    joins: tuple[exp.Join, ...] = ()
    node: Node | None = None
    tables: frozenset[str] = frozenset()  # as the SELECT calls them
    moved: dict[Owned, Expr] = field(default_factory=dict)  # the columns that have passed a join, as they are after it

    def reading(self, node: Expr) -> Expr:
        """Return an expression over this side's FROM."""

        def rule(part: Expr) -> Expr | None:
            if not is_bound(part) or (moved := self.moved.get(_owned(part))) is None:
                return None
            moved = moved.copy()
            moved.meta["is_bare"] = False
            return moved

        return tree.rewrite(node, rule)

    def block(self, select: exp.Select, describer: Describer) -> Block:
        """Give a SELECT this side as its FROM, and return its block."""
        assert self.node
        select.set("from_", exp.From(this=self.first.copy()))
        select.set("joins", [join.copy() for join in self.joins])
        return Block.of(select, self.node, describer)


def joined(select: exp.Select, inputs: Inputs, times: Timekeeper) -> Block:
    """Return what is left of a bound SELECT, over the join of its inputs."""
    select, describer = select.copy(), inputs.describer
    side = _Joiner(select, inputs, times).joined()
    select.set("from_", None)
    select.set("joins", None)
    rest = side.reading(select)
    assert isinstance(rest, exp.Select)
    return side.block(rest, describer)


class _Joiner:
    """Joins the inputs of a bound SELECT. It takes from the WHERE, in place, what the joins apply."""

    def __init__(self, select: exp.Select, inputs: Inputs, times: Timekeeper) -> None:
        self._select, self._inputs, self._describer, self._times = select, inputs, inputs.describer, times
        self._first, self._joins = explicit_joins.of(select, self._describer)
        self.where = tree.conjuncts(select.args.pop("where", None))
        # All that is still to read columns, besides the WHERE.
        self.wanted: list[Expr] = [
            *select.expressions,
            *filter(None, map(select.args.get, _CLAUSES)),
            *self._joins,
        ]

    def joined(self) -> _Side:
        side = self._side(self._first, self._joins, takes_where=True)
        if not side.node:
            raise NoRule("FROM reads no stream.")
        side = self._with_tests(side, lambda test: True)
        if self.where:
            self._select.set("where", exp.Where(this=tree.all_of(self.where)))
        return side

    def _with_tests(self, side: _Side, is_wanted: Callable[[relations.Test], bool]) -> _Side:
        """Return a side after some of the WHERE's EXISTS and IN, as joins. One that no rule takes stays a subquery."""
        for term in list(self.where):
            if (test := relations.Test.of(term)) and _can_join(test) and is_wanted(test):
                with self._trying([each for each in self.where if each is not term]):
                    side = self._tested(side, test)
        return side

    def _side(self, first: Expr, written: Sequence[exp.Join], *, takes_where: bool) -> _Side:
        """Return the join of some tables. If it `takes_where`, its rows are the SELECT's as they are, so WHERE applies at once."""
        side, later = self._leaf(first), list(written)
        while later:
            join = later.pop(self._next(side, later))
            is_kept = takes_where and not any(each.side in ("RIGHT", "FULL") for each in later)
            if relations.is_nested_join(join.this):
                right = self._side(*relations.sides(join.this), takes_where=is_kept and _is_inner(join))
            else:
                right = self._leaf(join.this)
            self.wanted = [node for node in self.wanted if node is not join]
            if not (side.node and right.node):
                side = _with_table(side, right, join)
                continue
            where, pair = list(self.where), self._join(side, right, join, takes_where=is_kept)
            more = list(itertools.takewhile(lambda each: _is_inner(each) and each.this.meta_get("is_input"), later))
            if _is_inner(join) and _is_unbounded(pair, has_more=bool(more)) and not self._times.context.by_whole_keys:
                with self._trying(where):
                    sides = [side, right, *(self._leaf(each.this) for each in more)]
                    pair, later = self._all_at_once(sides, [join, *more], takes_where=is_kept), later[len(more) :]
            side = pair
        return side

    @contextlib.contextmanager
    def _trying(self, where: list[Expr]) -> Iterator[None]:
        """Go on from a WHERE. If no rule then applies, all is put back as it was."""
        before, self.where = (self.where, self.wanted), where
        try:
            yield
        except NoRule:
            self.where, self.wanted = before

    def _all_at_once(self, sides: Sequence[_Side], joins: Sequence[exp.Join], *, takes_where: bool) -> _Side:
        """Return the inner join of several streams. What is no equality of keys is left to the WHERE."""
        terms = [term for join in joins for term in tree.conjuncts(join.args.get("on"))]
        later = [node for node in self.wanted if all(node is not join for join in joins)]
        self.wanted = [*later, *terms]
        if takes_where:
            sides = [self._with_tests(side, functools.partial(_is_filter, side)) for side in sides]
            terms += _taken(self.where, frozenset[str]().union(*(side.tables for side in sides)))
        self.wanted, filters = later, [_taken(terms, side.tables) for side in sides]
        every = self._fed(Fed, "INNER", sides, filters, terms)
        keys = keys_among(every)
        rest = [term for term, read in zip(terms, every.condition.terms, strict=True) if read not in keys]
        if rest and not takes_where:
            raise NoRule("A join's condition has more than keys, and an outer join follows.")
        self.where += rest
        fed = self._fed(Fed, "INNER", sides, filters, [term for term in terms if term not in rest]) if rest else every
        return self._after(InnerJoin.of(fed), fed, sides)

    def _next(self, side: _Side, later: Sequence[exp.Join]) -> int:
        """Return which join comes next: of streams listed with commas, the first that WHERE ties to those so far."""
        listed = itertools.takewhile(lambda join: join.kind == "CROSS" and join.this.meta_get("is_input"), later)
        ties = [{node.text("table") for node in term.walk() if is_bound(node)} for term in self.where]
        for number, join in enumerate(listed):
            if any(len(tables) > 1 and tables - side.tables == {join.this.alias} for tables in ties):
                return number
        return 0

    def _leaf(self, leaf: Expr) -> _Side:
        leaf = relations.alone(leaf)
        node = self._inputs.node(leaf) if leaf.meta_get("is_input") else None
        if not node and relations.inputs_in(leaf):
            raise NoRule(f"{tree.table_name(leaf)} refers to the tables before it, or is no plain subquery.")
        return _Side(leaf, (), node, frozenset([fold(tree.table_name(leaf))]))

    def _tested(self, side: _Side, test: relations.Test) -> _Side:
        """Return a side after EXISTS or IN as a SEMI join, or NOT EXISTS as an ANTI join."""
        select = test.query.copy()
        assert isinstance(select, exp.Select)
        if not test.value:
            select.set("expressions", [])
        if shared := {fold(tree.table_name(leaf)) for leaf in relations.leaves(select)} & side.tables:
            _rename_tables(select, shared)
        bind_in_place(select, self._describer)
        inner = _Joiner(select, self._inputs, self._times)
        terms = [term for term in inner.where if _refers_outside(term, select)]
        if any(_refers_outside(join, select) for join in inner._joins):
            raise NoRule("A join in a subquery refers to the SELECT around it.")
        inner.where = [term for term in inner.where if term not in terms]
        if test.value:
            terms += _equal_parts(test.value, [item.this for item in select.expressions])
        inner.wanted += terms
        right = inner.joined()
        on = tree.all_of([*terms, *tree.conjuncts(select.args.get("where"))])
        return self._join(side, right, exp.Join(kind="ANTI" if test.is_negated else "SEMI", on=on), takes_where=True)

    def _join(self, left: _Side, right: _Side, join: exp.Join, *, takes_where: bool) -> _Side:
        kind, sides, is_asof = _kind(join), (left, right), join.method == "ASOF"
        if join.args.get("nearest") or kind == "POSITIONAL":
            raise NoRule("A NEAREST or POSITIONAL JOIN takes two streams.")
        terms = tree.conjuncts(join.args.get("on"))
        filters: list[list[Expr]] = [[], []]
        if not is_asof:
            for side in _FILTERED[kind]:
                filters[side] += _taken(terms, sides[side].tables)
        if takes_where and kind in ("INNER", "LEFT", "SEMI", "ANTI"):
            filters[0] += _taken(self.where, left.tables)
        if takes_where and kind in ("INNER", "RIGHT") and not is_asof:
            filters[1] += _taken(self.where, right.tables)
        if takes_where and kind == "INNER" and not is_asof:
            terms += _taken(self.where, left.tables | right.tables)
        both = self._fed(Sides, kind, sides, filters, terms, is_asof=is_asof)
        return self._after(join_of(both, self._times.context), both, sides)

    def _fed(
        self,
        make: type[F],
        kind: str,
        sides: Sequence[_Side],
        filters: Sequence[Sequence[Expr]],
        terms: Sequence[Expr],
        *,
        is_asof: bool = False,
    ) -> F:
        """Return the inputs of a join, each filtered, and with the columns that are still to be read."""
        nodes = (node for root in (*self.wanted, *self.where, *terms) for node in root.walk())
        used = list(dict.fromkeys(map(_owned, filter(is_bound, nodes))))
        inputs = [_as_input(side, own, used, self._describer) for side, own in zip(sides, filters, strict=True)]
        for side in reversed(sides):
            terms = list(map(side.reading, terms))
        names = " with ".join(commas(sorted(side.tables)) for side in sides)
        return make(kind, inputs, terms, f"the {'ASOF ' * is_asof}{kind} JOIN of {names}", is_asof=is_asof)

    def _after(self, node: Node, fed: Fed, sides: Sequence[_Side]) -> _Side:
        """Return the side that a join's node is."""
        alias = f"{PREFIX}join of {commas(sorted(table for side in sides for table in side.tables))}"
        block = self._times.note(Block.over(node, alias, self._describer))
        moved = {owned: fed.after(column, alias) for each in fed.inputs for owned, column in each.columns.items()}
        shown = frozenset(table for side in fed.shown for table in sides[side].tables)
        return _Side(relations.input_of(block.select), (), node, shown, moved)


def _can_join(test: relations.Test) -> bool:
    query = test.query
    is_plain = isinstance(query, exp.Select) and query.args.get("from_") and not query.args.get("sample")
    return bool(test.can_be_join and is_plain and relations.inputs_in(query) and not needs_many_rows(query))


def _refers_outside(node: Expr, select: exp.Select) -> bool:
    own = {fold(tree.table_name(leaf)) for leaf in relations.leaves(select)}
    return any(is_bound(part) and part.text("table") not in own for part in node.walk())


def _kind(join: exp.Join) -> str:
    return "INNER" if join.kind == "CROSS" else join.side or join.kind


def _is_inner(join: exp.Join) -> bool:
    return _kind(join) == "INNER" and not join.method and not join.args.get("nearest")


def _is_unbounded(pair: _Side, *, has_more: bool) -> bool:
    """Return whether a join of two keeps all its rows, and either changes or has more to join."""
    if isinstance(pair.node, FinalJoin):
        return has_more and not pair.node.times
    return True


def _is_filter(side: _Side, test: relations.Test) -> bool:
    """Return whether a test only looks a value of one side up in a set, so that it is best applied before any join."""
    is_set = not test.query.args.get("where") and not any(map(is_bound, test.query.walk()))
    return bool(test.value and is_set and _taken([test.value], side.tables))


def _shown(left: _Side, right: _Side, join: exp.Join) -> frozenset[str]:
    return left.tables if join.kind in ("SEMI", "ANTI") else left.tables | right.tables


def _owned(column: Expr) -> Owned:
    return column.text("table"), column.name


def _taken(terms: list[Expr], tables: frozenset[str]) -> list[Expr]:
    """Remove and return the terms that need only these tables."""
    taken = [
        term
        for term in terms
        if not term.find(exp.Query) and all(node.text("table") in tables for node in term.walk() if is_bound(node))
    ]
    terms[:] = [term for term in terms if term not in taken]
    return taken


def _as_input(side: _Side, filters: Sequence[Expr], used: Sequence[Owned], describer: Describer) -> Input:
    select = exp.Select(where=exp.Where(this=side.reading(tree.all_of(filters))) if filters else None)
    columns = {owned: side.reading(bound_column(*owned)) for owned in used if owned[0] in side.tables}
    return Input(side.block(select, describer), columns)


def _with_table(left: _Side, right: _Side, join: exp.Join) -> _Side:
    """Return the join of two sides of which one at most is a stream's."""
    if (left.node or right.node) and not relations.is_row_wise_join(join, "left" if left.node else "right"):
        raise NoRule(f"A {_kind(join)} JOIN with a table depends on rows that have not come yet.")
    both = replace(left, node=left.node or right.node, tables=_shown(left, right, join), moved=left.moved | right.moved)
    table = right.first.copy()
    table.set("joins", [each.copy() for each in right.joins])
    join = join.copy()
    join.set("this", exp.Subquery(this=table) if right.joins else table)
    read = both.reading(join)
    assert isinstance(read, exp.Join)
    return replace(both, joins=(*left.joins, read))


def _equal_parts(value: Expr, items: Sequence[Expr]) -> list[Expr]:
    values = value.expressions if len(items) > 1 and tree.function_name(value) == "row" else [value]
    if len(values) != len(items):
        message = f"IN compares {len(values)} value(s) with a subquery that has {len(items)} column(s)."
        raise UbikError("BIND_ERROR", message, "Select one column for each.")
    return [tree.compared("=", *pair) for pair in zip(values, items, strict=True)]


def _rename_tables(select: exp.Select, names: set[str]) -> None:
    """Rename the tables of a subquery that hide some of the outer SELECT's. Its own columns are not bound yet."""
    for leaf in relations.leaves(select):
        if (name := fold(tree.table_name(leaf))) in names:
            leaf.set("alias", tree.table_alias(PREFIX + name, leaf.alias_column_names))
    for node in list(select.find_all(exp.Column)):
        if isinstance(node.parent, exp.Dot) and tree.bare_name(node) in names:
            node.replace(tree.column(PREFIX + tree.bare_name(node)))
