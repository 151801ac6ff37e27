"""Compares the plans of two queries, to tell whether the state of one serves the other."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from sqlglot import exp

from ..operators.aggregate import GroupAggregate, Trigger
from ..operators.base import Operator
from ..operators.changes import Changes
from ..operators.groups import Measure
from ..operators.join import StoredJoin
from ..operators.keep import Keep
from ..operators.limit import Limit
from ..operators.once import Once
from ..operators.project import Project
from ..operators.recompute import Recompute
from ..operators.rejoin import Rejoin
from ..udaf.interface import Part
from . import tree
from .parse import parse
from .plan import Plan

_ARGUMENT = re.compile(r"\b__a\d+\b")
_GROUPED = re.compile(r"__[ak]\d+|__p")  # the columns of an aggregate's input
_STRICT = ("+", "-", "*", "/", "//", "%", "abs", "round", "floor", "ceil", "sqrt", "ln", "epoch", "cast_to_type")
_NOT_DEFINING = ("inputs", "shape", "columns", "selected", "sql", "keeps", "is_cheap", "guard")
Place = tuple[int, str]  # the number of an aggregate's table, and a column of that


def is_derived(operator: Operator) -> bool:
    """Whether its state can be computed again from that of the steps before it."""
    return isinstance(operator, Changes | Recompute) or (
        isinstance(operator, Keep) and operator.input_scope is not None
    )


def stateful(plan: Plan) -> dict[str, Operator]:
    """The steps that remember what no other does, by name."""
    return {
        each.name: each
        for each in plan.graph.operators
        if isinstance(each, Limit | Once) or (each.tables() and not is_derived(each))
    }


def difference(old: Plan, new: Plan) -> str | None:
    """Why the old plan's state does not serve the new one, apart from the calls of its aggregates."""
    before, now = stateful(old), stateful(new)
    if added := now.keys() - before.keys():
        return f"the step {min(added)} is new, and has missed the rows so far"
    if dropped := before.keys() - now.keys():
        return f"the step {min(dropped)} is gone"
    for name, step in now.items():
        if _outline(old, before[name]).rows != _outline(new, step).rows:
            what = "keys or the window" if isinstance(step, GroupAggregate) else "definition"
            return f"the {what} of the step {name} changed"
        if _forgets(before[name]) != _forgets(step):
            return f"the step {name} must keep every window for one query, and frees them for the other"
        if not isinstance(step, Limit) and not _has_same_inputs(old, before[name], new, step):
            return f"the input of the step {name} changed"
    return None


def _forgets(step: Operator) -> bool:
    return isinstance(step, GroupAggregate) and bool(step.shape.window) and step.trigger is not Trigger.NEVER


@dataclass(frozen=True)
class _Outline:
    """What an operator makes of its inputs."""

    rows: object  # all that decides which rows it gives
    columns: dict[str, object] = field(default_factory=dict)  # what each is computed from


def _has_same_inputs(old: Plan, before: Operator, new: Plan, now: Operator) -> bool:
    """Columns may come and go. If each that both have is computed alike, so is all that reads only those."""
    if before.inputs != now.inputs:
        return False
    for name in now.inputs:
        first, second = _outline(old, old.named(name)), _outline(new, new.named(name))
        shared = first.columns.keys() & second.columns.keys()
        if isinstance(now, GroupAggregate):  # `sources` compares its arguments, however they are numbered
            shared = {column for column in shared if not _ARGUMENT.fullmatch(column)}
        if first.rows != second.rows or any(first.columns[each] != second.columns[each] for each in shared):
            return False
        if not _has_same_inputs(old, old.named(name), new, new.named(name)):
            return False
    return True


def _outline(plan: Plan, operator: Operator) -> _Outline:
    if isinstance(operator, GroupAggregate):
        groups = operator.groups
        results = {
            f"__v{number}": (measure.aggregate.recipe, _with_arguments(plan, operator, measure.feed))
            for number, measure in enumerate(groups.measures)
        }
        return _Outline((groups.key_texts, groups.sets, groups.keeps_rows, operator.shape.window), dict(results))
    if isinstance(operator, Once):
        return _Outline(operator.sql)
    if isinstance(operator, Project | Rejoin):
        return _of_select(operator.sql)
    own = [getattr(operator, each.name) for each in dataclasses.fields(operator) if each.name not in _NOT_DEFINING]
    if isinstance(operator, StoredJoin):
        return _Outline(own, _of_select(f"SELECT {operator.selected}").columns)
    return _Outline(own)


def _of_select(sql: str) -> _Outline:
    select = parse(sql)
    if not isinstance(select, exp.Select) or select.args.get("distinct") or select.args.get("limit"):
        return _Outline(sql)
    items = select.expressions
    columns: dict[str, object] = {}
    for item in items:
        columns.setdefault((item.alias or item.name).lower(), tree.sql(item.unalias()))
    fanning_out = [tree.sql(item) for item in items if any(map(tree.is_unnest, item.walk()))]
    select.set("expressions", [exp.Null()])
    return _Outline((tree.sql(select), fanning_out), columns)


def _with_arguments(plan: Plan, aggregate: GroupAggregate, described: object) -> str:
    """With the SQL of each argument in place of its column."""
    arguments = _outline(plan, plan.named(aggregate.inputs[0])).columns
    return _ARGUMENT.sub(lambda found: f"({arguments[found[0]]})", repr(described))


def sources(plan: Plan, aggregate: GroupAggregate, measure: Measure) -> dict[Place, str]:
    """What each column of a call's state is computed from. Columns that agree in that hold the same values."""
    places = aggregate.groups.places(measure)
    return {
        (table, name): _with_arguments(plan, aggregate, source)
        for part, (table, names) in zip(measure.aggregate.parts(measure.feed), places, strict=True)
        for name, source in zip(names or [""], _column_sources(part), strict=True)
    }


def _column_sources(part: Part) -> list[object]:
    if not part.is_flat:
        return [(part, name) for name in part.names or [""]]
    updates = [column.update for column in part.columns]
    return [(column.update, column.merge.format(*updates)) for column in part.columns]


def step_that_needs(plan: Plan, aggregate: GroupAggregate, measure: Measure) -> str | None:
    """A later step that would turn the call's NULLs into an answer: by a filter, a default, or a value for several groups."""
    reached, carriers = {aggregate.name}, {f"__v{aggregate.groups.measures.index(measure)}"}

    def carries(node: tree.Node | None) -> bool:
        return node is not None and not carriers.isdisjoint(_names(node))

    for operator in plan.graph.operators:
        if reached.isdisjoint(operator.inputs):
            continue
        reached.add(operator.name)
        if not isinstance(operator, Project | Rejoin | StoredJoin):
            continue
        select = parse(f"SELECT {operator.selected}" if isinstance(operator, StoredJoin) else operator.sql)
        tests = [select.args.get("where"), *select.find_all(exp.Join)]
        ranks = _sort_keys(select) if select.args.get("limit") else []
        groups = [item for item in select.expressions if _GROUPED.fullmatch(item.alias)]
        lenient = [node for item in select.expressions for node in item.walk() if not _passes_null_on(node)]
        if any(map(carries, [*tests, *ranks, *groups, *lenient])):
            return operator.name
        carriers |= {item.alias.lower() for item in select.expressions if carries(item)}
    return None


def _passes_null_on(node: tree.Node) -> bool:
    kind = tree.kind(node)
    if kind.startswith("COMPARE_"):
        return "DISTINCT" not in kind and kind != "COMPARE_BETWEEN"
    is_name = isinstance(node, exp.Alias | exp.Column | exp.Dot | exp.Identifier)
    return is_name or kind == "OPERATOR_CAST" or tree.function_name(node) in _STRICT


def _sort_keys(select: tree.Node) -> list[tree.Node]:
    terms = (term.this for term in tree.orders(select))
    return [select.expressions[number - 1] if (number := tree.integer(term)) else term for term in terms]


def _names(node: tree.Node) -> Iterator[str]:
    return (name.lower() for each in node.walk() if tree.is_reference(each) for name in tree.path(each))
