"""The tables of format version 1, which has no manifest to say what they hold.

It numbered an aggregate's keys and calls in the order in which a SELECT's clauses mention them, as the planner does. But
it shared two only if they were spelled alike: a type's letter case told them apart, and for a call so did an alias.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from sqlglot import exp

from ...duck.quoting import fold
from ...operators.groups import Groups, Measure
from ...plan.grouping import Grouping
from ...plan.node import Block
from ...plan.output import Amendment, Mode, Pace, Plan
from ...plan.rules.aggregate import Aggregate
from ...syntax import calls, tree
from ...syntax.scope import bound_column
from ...syntax.tree import Expr
from ..manifest import Manifest, StateTable

_NAMES = {"deduplicate_1_keys": "seen", "recompute_1_shown": "shown", "outbox": "outbox", "rejects": "rejects"}
_ADDED = {"step": "0", "is_delete": "false", "stream": "NULL"}  # the outbox's columns that it lacks, as they read


def tables(plan: Plan, stored: Manifest) -> list[StateTable | None]:
    """Return the file's tables with their ids. One is None where version 1 planned the query wrongly."""
    found = {table.name: {column.name: column.type for column in table.columns} for table in stored}
    planned = plan.emitting(Mode(Pace.WHOLE, amendment=Amendment.ADD)).manifest
    expected = [replace(table, name=_NAMES[table.name]) for table in planned if table.name in _NAMES]
    expected += (replace(table, name=f"state_{number}") for number, table in enumerate(_aggregate_tables(plan)))
    described = {table.name: _as_found(table, found.get(table.name, {})) for table in expected}
    if not described["shown"]:  # it has that table whether or not the job needs it, and spare ones for state
        del described["shown"]
    others = (
        None if table.name in ("seen", "state_0") else table.unused() for table in stored if table.name not in described
    )
    return [*described.values(), *others]


def _as_found(table: StateTable, types: Mapping[str, str]) -> StateTable | None:
    renamed = [
        replace(each, name=each.name.replace("__ubik_key_", "__g"), id=each.id or each.name) for each in table.columns
    ]
    if [column.name for column in renamed if column.name not in _ADDED] != list(types):
        return None
    columns = (
        replace(each, name=_ADDED[each.name]) if each.name in _ADDED else replace(each, type=types[each.name])
        for each in renamed
    )
    return replace(table, columns=tuple(columns))


class _Spelled(Grouping):
    """A grouping that notes each key and call as it is written, with repeats."""

    def __init__(self, block: Block) -> None:
        self.written_keys: list[Expr] = []
        self.written_calls: list[tuple[Expr, int]] = []  # each with the number of its measure
        super().__init__(block)

    def _key(self, node: Expr) -> int:
        self.written_keys.append(node)
        return super()._key(node)

    def _measure(self, call: Expr) -> Expr:
        self.written_calls.append((call.copy(), self.measures.add(call, self._per_row(call))[0]))
        return super()._measure(call)


def _aggregate_tables(plan: Plan) -> list[StateTable]:
    """Return the tables of the plan's first aggregate, with no types."""
    node = next((node for node in plan.result.node.upstream() if isinstance(node, Aggregate)), None)
    if not (node and plan.aggregate):
        return []
    grouping = _Spelled(node.grouping.block)
    is_session = bool(grouping.windowing and grouping.windowing.window.is_session)
    groups = Groups(_keys(grouping), [], _measures(grouping), keeps_rows=grouping.keeps_rows, tracks_time=is_session)
    types = tuple(dict.fromkeys([*groups.keys, *part.hidden(), *part.names], "") for part in groups.parts)
    return replace(plan.aggregate, groups=groups, types=types).tables()


def _spelling(node: Expr, *, with_aliases: bool = False) -> object:
    def parts(child: Expr) -> object:
        alias = child.meta_get("alias") if with_aliases else None
        return alias or _spelling(child, with_aliases=with_aliases)

    own = node.name if isinstance(node, exp.Identifier | exp.Literal | tree.Call) else node.key
    flags = tuple(value for value in node.args.values() if isinstance(value, bool))
    return own, flags, node.meta_get("written_type"), tuple(map(parts, node.iter_expressions()))


def _keys(grouping: _Spelled) -> list[tuple[str, str]]:
    block, written = grouping.block, grouping.written_keys
    if grouping.keeps_rows:  # it kept each column whose name occurs in a subquery, after those that the block uses
        written = [key for key in written if not key.meta_get("is_correlated")]
        subqueries = [node for node in block.own() if isinstance(node, exp.Query)]
        named = {fold(tree.path(node)[-1]) for each in subqueries for node in each.walk() if tree.is_reference(node)}
        written += [bound_column(block.table, name) for name in block.columns if fold(name) in named]
    return [(block.lineage(key).digest, "") for key in {_spelling(key): key for key in written}.values()]


def _measures(grouping: _Spelled) -> list[Measure]:
    measures, bound = dict[object, Measure](), grouping.measures
    for call, number in grouping.written_calls:
        measure, read = bound.bound[number], calls.read(call)
        # Parts were shared if they read the same arguments, so those are named by their spelling.
        spelled = [*read.arguments, *(order.this for order in read.orders), *filter(None, [call.args.get("filter")])]
        known = [each for each in spelled if each in bound.arguments]
        names = {f"__a{bound.arguments.index(each)}": f"__a{abs(hash(_spelling(each)))}" for each in known}
        feed = replace(
            measure.feed,
            args=tuple(names.get(name, name) for name in measure.feed.args),
            conditions=tuple(names.get(name, name) for name in measure.feed.conditions),
        )
        measures.setdefault(_spelling(call, with_aliases=True), replace(measure, feed=feed))
    return list(measures.values())
