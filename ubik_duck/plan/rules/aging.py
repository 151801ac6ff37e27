"""A WHERE that compares a row with the clock, as in `ts > now() - INTERVAL 1 DAY`. Rows come and go as time passes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import duckdb
from sqlglot import exp

from ...duck import datatypes
from ...duck.quoting import all_of
from ...operators import aging
from ...operators.columns import NOW, PREFIX, key_names
from ...operators.timeliness import Timeliness
from ...syntax import clock, relations, tree, windows
from ...syntax.bind import Names
from ...syntax.clauses import can_try, has_collation
from ...syntax.scope import bound_column, is_bound, rebound
from ...syntax.tree import Expr
from .. import exchange
from ..bounds import inequalities
from ..flow import Flow, Lowering
from ..inputs import Inputs
from ..lineage import Lineage
from ..node import Block, Node, Properties
from ..properties import Column
from ..trends import Trend
from .arrange import Arrangement

_AGED = f"{PREFIX}aged"
_TIMES = ("TIMESTAMPTZ", "TIMESTAMP WITH TIME ZONE", "TIMESTAMP", "DATE")
_GUARDS = ("CASE_EXPR", "CONJUNCTION_OR", "CONJUNCTION_AND", "OPERATOR_COALESCE", "if")
_KEEPING_ORDER = (
    *("date_trunc", "datetrunc", "time_bucket", "date_diff", "datediff", "floor"),
    *("epoch", "epoch_ms", "epoch_us", "epoch_ns"),
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Aging(Node):
    """Its input's rows that pass a condition at the time of the commit. They are kept by the values that it compares."""

    arrangement: Arrangement
    condition: str  # over the key
    expiry: str  # whether a row can never pass again, if any is known not to
    text: str

    @staticmethod
    def under_tables(query: Expr, inputs: Inputs) -> None:
        """Move each term of a query's WHEREs that needs only the clock and one input to a node under that, in place."""
        for select in query.find_all(exp.Select):
            terms = tree.conjuncts(select.args.get("where"))
            if not any(map(clock.is_read_by, terms)):
                continue
            for table in (leaf for leaf in relations.filterable(select) if leaf.meta_get("is_input")):
                if own := _terms_of(table, select, terms, inputs):
                    inputs.point(table, _built(table, list(own.values()), inputs))
                    terms = [term for term in terms if term not in own]
            select.set("where", exp.Where(this=tree.all_of(terms)) if terms else None)

    @staticmethod
    def under(block: Block, inputs: Inputs) -> Block:
        """Return a block over such a node, if its WHERE has any term for one."""
        if not any(map(clock.is_read_by, tree.conjuncts(block.select.args.get("where")))):
            return block
        select = block.select.copy()
        inputs.point(table := relations.input_of(select), block.input)
        Aging.under_tables(select, inputs)
        return Block.of(select, inputs.node(table), block.describer)

    def lateness(self, later: Timeliness | None) -> Sequence[Timeliness | None]:
        return [None]

    def lower(self, inputs: Sequence[Flow], lowering: Lowering) -> Flow:
        (flow,) = exchange.untimed(self, inputs, lowering)
        kind = functools.partial(aging.Aging, condition=self.condition, expiry=self.expiry, text=self.text)
        return self.arrangement.lower(flow, lowering, kind)


def _terms_of(table: Expr, select: exp.Select, terms: Sequence[Expr], inputs: Inputs) -> dict[Expr, Expr]:
    """Return the terms that need only a table's row and the clock, each with its bound form, if any reads the latter."""
    found = {}
    for term in terms:
        with contextlib.suppress(duckdb.Error):  # it refers to an outer SELECT
            bound = Names(select.copy(), inputs.describer).bound(term, sees_bounds=False)
            is_own = all(is_bound(column) and column.table == table.alias for column in bound.find_all(exp.Column))
            is_plain = can_try(bound) and not (bound.find(tree.Call) or has_collation(*bound.walk()))
            if is_own and is_plain and not _has_guarded_operand(bound):
                found[term] = bound
    return found if any(map(clock.is_read_by, found)) and not inputs.node(table).properties.is_collated else {}


def _has_guarded_operand(term: Expr) -> bool:
    """Return whether a term may spare some rows a computation, which could fail if it were made a key of them all."""

    def is_computed(node: Expr) -> bool:
        return (
            tree.kind(node) in ("FUNCTION", "OPERATOR_CAST")
            and bool(node.find(exp.Column))
            and not clock.is_read_by(node)
        )

    guards = (node for node in term.walk() if (tree.function_name(node) or tree.kind(node)) in _GUARDS)
    return any(is_computed(node) for guard in guards if clock.is_read_by(guard) for node in guard.walk())


def _built(table: Expr, terms: Sequence[Expr], inputs: Inputs) -> Aging:
    node, describer, operands = inputs.node(table), inputs.describer, list[Expr]()
    given = node.properties

    def over_input(part: Expr) -> Expr:
        return rebound(part, table, list(given.by_name), _AGED)

    def as_key(part: Expr) -> Expr | None:
        if clock.is_read_by(part) or not part.find(exp.Column):
            return None
        if (operand := over_input(part)) not in operands:
            operands.append(operand)
        return tree.column(key_names(len(operands))[operands.index(operand)])

    filters = [over_input(term) for term in terms if not clock.is_read_by(term)]  # they come first, and may guard a key
    terms = list(filter(clock.is_read_by, terms))
    over_keys = [tree.rewrite(term, as_key) for term in terms]
    whole = Block.over(
        node, _AGED, describer, exp.Select(where=exp.Where(this=tree.all_of(filters)) if filters else None)
    )
    keys = [
        Column(f"{PREFIX}operand_{number}", kind, whole.lineage(operand), label=whole.label(operand))
        for number, (operand, kind) in enumerate(zip(operands, whole.types(operands), strict=True))
    ]
    items = [tree.named(bound_column(_AGED, name), name) for name in given.by_name]
    block = whole.selecting(
        [*items, *(tree.named(operand, key.name) for operand, key in zip(operands, keys, strict=True))]
    )
    # DuckDB raises an error here if it cannot compare the operands.
    describer.columns(tree.select([tree.all_of(terms)], relations.alone(table)))
    rows = Lineage.of("aging", given.rows, *(key.lineage for key in keys), *map(whole.lineage, [*over_keys, *filters]))
    expiry = _expiry(over_keys, keys)
    arrangement = Arrangement(
        rows,
        given.by_name,
        _AGED,
        tuple((bound_column(_AGED, key.name), key) for key in keys),
        bool(given.upsert),
        split_by=0,
        ages_out=bool(expiry),
    )
    properties = Properties(
        columns=tuple(
            replace(each, type=datatypes.parse(datatypes.as_kept(each.type)), bound=None) for each in given.columns
        ),
        rows=rows,
        upsert=arrangement.upsert,
        retention=arrangement.retention,
        unique_key=None if given.window else given.unique_key,
        blocking="a condition on the clock",
        flush_only=given.flush_only,
    )
    text = tree.readable(tree.all_of(terms), table.alias).replace(NOW, "now()")
    condition = all_of(map(tree.sql, over_keys))
    return Aging(
        reads=(block,),
        properties=properties,
        arrangement=arrangement,
        condition=condition,
        expiry=expiry,
        text=text,
    )


def _expiry(terms: Sequence[Expr], keys: Sequence[Column]) -> str:
    """Return SQL for whether a row fails a comparison that time can only make fail.

    A month before 23:00 on 30 March is later than a month before the next midnight, so months are taken from the day's start.
    """
    sql = " OR ".join(
        f"({tree.sql(greater)} {'>' if is_strict else '>='} {tree.sql(lesser)}) IS NOT TRUE"
        for term in terms
        for lesser, greater, is_strict in _implied(term)
        if (_trend(greater) | _trend(lesser).opposite) == Trend.FALLS
    )
    constants = (tree.sql(node) for term in terms for node in term.walk() if _is_constant(node))
    has_months = any(windows.is_interval(each) and windows.interval_parts(each, "")[0] for each in constants)
    may_have_months = has_months or any(key.type.id == "interval" for key in keys)
    return sql.replace(NOW, f"date_trunc('day', {NOW})") if may_have_months else sql


def _is_constant(node: Expr) -> bool:
    return isinstance(node, exp.Anonymous) and not (node.find(exp.Column) or clock.is_read_by(node))


def _implied(term: Expr) -> list[tuple[Expr, Expr, bool]]:
    """Return the `inequalities` of a term, and for an equality one in each direction."""
    if tree.kind(term) != "COMPARE_EQUAL":
        return inequalities(term)
    first, second = term.expressions
    return [(first, second, False), (second, first, False)]


def _trend(node: Expr) -> Trend:
    """Return how a value moves as time passes."""
    if clock.is_now(node) or not clock.is_read_by(node):
        return Trend.RISES if clock.is_now(node) else Trend.STEADY
    name, parts = tree.function_name(node), list(map(_trend, node.expressions))
    if name == "+" or (name in ("*", "/", "//") and (tree.integer(node.expressions[1]) or 0) > 0):
        return functools.reduce(Trend.__or__, parts)
    if name == "-" and len(parts) == 2:
        return parts[0] | parts[1].opposite
    is_by_last = name in _KEEPING_ORDER and not any(parts[:-1]) and (name != "time_bucket" or len(parts) == 2)
    return parts[-1] if tree.cast_type(node) in _TIMES or is_by_last else Trend.ANY
