"""Splits a block that needs many rows at once in three: its aggregate's input, the aggregate, and a SELECT of that."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from sqlglot import exp

from ..duck import catalog, datatypes
from ..duck.quoting import fold
from ..errors import UbikError, unsupported
from ..operators.columns import POSITION
from ..operators.groups import Groups
from ..syntax import tree, windows
from ..syntax.bind import is_own_aggregate
from ..syntax.scope import bound_column, is_bound
from ..syntax.tree import Expr
from .measures import Measures
from .node import Block, Time, Windowing

GROUPS = "__ubik_groups"  # what the SELECT after the aggregate calls it
_LOSSLESS = ("VARCHAR", "TEXT", "STRING", "TIMESTAMP", "TIMESTAMPTZ", "TIMESTAMP WITH TIME ZONE")


def windowing_of(block: Block, call: Expr) -> Windowing:
    """Return the window that a call such as TUMBLE(ts, ...) names."""
    time = windows.time_of(call)
    return Windowing(windows.read(call, block.types([time])[0], block.readable(time)), Time(block, time))


class Grouping:
    """A block's keys, window and calls, and its `output`: what is left of it, as a SELECT over finished groups.

    Without GROUP BY, each row is a group of its own, and the columns that the block uses are its keys.
    """

    def __init__(self, block: Block) -> None:
        self.block, arrivals = block, block.given.arrivals
        self.position = POSITION if block.arrival == POSITION else "__p"  # the input's column for arrival order
        select = block.select.copy()
        does_more = block.groups or block.analytics or block.is_distinct_on
        self._is_distinct = bool(select.args.get("distinct")) and not does_more  # and so a GROUP BY of all items
        if self._is_distinct:
            select.set("distinct", None)
        self.keeps_rows = not (block.groups or self._is_distinct)
        self.keys: list[Expr] = []
        self._keys_over_window: list[Expr] = []  # as they were before `_per_row`
        self.measures = Measures(block, self.position)
        keys, sets = self._partitions() if self.keeps_rows else self._group_keys()
        self.windowing = self._find_window(keys, sets, arrivals.windowing if arrivals else None)
        self._is_windowed = bool(self.windowing and not self.windowing.is_labelled)
        self.sets: list[list[int]] = []
        if not self.keeps_rows:
            numbers = [self._group_by(key) for key in keys]
            self.sets = [[number for i in members if (number := numbers[i]) is not None] for members in sets]
        windows.refuse_calls(select.args.get("where"))
        self.output = self._over_groups(select)

    @property
    def inputs(self) -> list[Expr]:
        return [*self.keys, *self.measures.arguments]

    def groups(self, incomplete: Collection[str]) -> Groups:
        is_session = bool(self.windowing and self.windowing.window.is_session)
        return Groups(
            [(self.block.lineage(key).digest, self.block.readable(key)) for key in self.keys],
            self.sets,
            self.measures.bound,
            keeps_rows=self.keeps_rows,
            tracks_time=is_session,
            is_windowed=bool(self.windowing),
            incomplete=incomplete,
            arguments=[self.block.lineage(each).digest for each in self.measures.arguments],
        )

    # Keys and the window

    def _group_keys(self) -> tuple[list[Expr], list[list[int]]]:
        """Return the expressions of GROUP BY, and its grouping sets."""
        group = self.block.select.args.get("group")
        keys = list(group.expressions) if group else []
        if self._is_distinct or (group and group.args.get("all")):
            keys = [item.this for item in self.block.items if _is_key_of_all(item.this)] + keys
        if self._is_distinct and not keys:  # with no key there would be a group even of no rows
            keys = [self.block.items[0].this]
        sets = group.meta_get("sets") if group else None
        return keys, [list(members) for members in sets or [range(len(keys))]]

    def _partitions(self) -> tuple[list[Expr], list[list[int]]]:
        """Return each way in which the block divides its rows, as if those were grouping sets."""
        ways = [over.args["partition_by"] for over in self.block.analytics]
        if self.block.is_distinct_on:
            ways.append(self.block.distinct_keys)
        keys = [key for way in ways for key in way]
        return keys, [[keys.index(key) for key in way] for way in ways] or [[]]

    def _find_window(self, keys: list[Expr], sets: list[list[int]], labelled: Windowing | None) -> Windowing | None:
        bounds = [_bound_under_cast(key) for key in keys]
        if not any(bounds):
            bounds_in = [{self.block.bound_of(keys[i]) for i in members} for members in sets]
            return labelled if labelled and all(found & labelled.window.identified_by for found in bounds_in) else None
        in_keys = list(filter(windows.is_call, tree.local(*keys)))
        written = in_keys or filter(windows.is_call, self.block.own())
        windowing, *others = (windowing_of(self.block, call) for call in dict.fromkeys(written))
        if any(other != windowing for other in others):
            raise unsupported("A SELECT can have only one window.", "For a coarser one, group its result again.")
        if not all(any(bounds[i] for i in members) for members in sets):
            message = "The window must be in every grouping set and every PARTITION BY."
            raise unsupported(message, "Write GROUP BY TUMBLE(...), ROLLUP (a, b).")
        if windowing.window.is_session and (self.keeps_rows or len(sets) > 1):
            message = "SESSION needs one plain GROUP BY: its keys decide where sessions begin and end."
            raise unsupported(message, "Write GROUP BY key, SESSION(ts, gap), and build on its result.")
        return windowing

    def _group_by(self, key: Expr) -> int | None:
        """Add a key and return its number, or None if the window alone decides its value."""
        if any(map(is_own_aggregate, key.walk())):
            raise UbikError("BIND_ERROR", "GROUP BY cannot contain an aggregate.", "Group its result again.")
        if any(map(windows.bound_of, key.walk())):
            if self._is_windowed and not _has_column(key):
                return None
            self._keys_over_window.append(key)
        return self._key(self._per_row(key))

    def _key(self, node: Expr) -> int:
        if node not in self.keys:
            self.keys.append(node)
        return self.keys.index(node)

    def _per_row(self, expression: Expr) -> Expr:
        """Return a key or an aggregate's argument with the bounds of the row's own window."""

        def rule(node: Expr) -> Expr | None:
            if not (which := windows.bound_of(node)):
                return None
            windowing = windowing_of(self.block, node) if windows.is_call(node) else self.windowing
            if not windowing:
                raise windows.misplaced(node)
            if windowing.window.kind != "TUMBLE":
                message = "Only TUMBLE's bounds can be used inside an aggregate or a key."
                raise unsupported(message, "Write FROM HOP(table, ts, ...).")
            return windows.bound_for_row(windowing.window, windowing.time.expression, which)

        return tree.rewrite(expression, rule)

    # The SELECT over finished groups

    def _over_groups(self, select: exp.Select) -> exp.Select:
        output = exp.Select(expressions=[tree.rewrite(item, self._in_select) for item in select.expressions])
        if having := select.args.get("having"):
            output.set("where", exp.Where(this=tree.rewrite(having.this, self._in_later_clause)))
        for clause in ("qualify", "distinct", "order"):
            if select.args.get(clause):
                output.set(clause, tree.rewrite(select.args[clause], self._in_later_clause))
        for clause in ("limit", "offset"):
            output.set(clause, select.args.get(clause))
        return output

    def _in_select(self, node: Expr) -> Expr | None:
        found = self._of_group(node)
        if found is None and is_bound(node):
            name = self.block.readable(node)
            message = f'column "{name}" must appear in the GROUP BY clause or be part of an aggregate function.'
            raise UbikError("BIND_ERROR", message, f"Add it to GROUP BY, or write any_value({name}).")
        return found

    def _in_later_clause(self, node: Expr) -> Expr | None:
        """Rewrite as `_in_select` does, but a column that is no key gives way to an alias, or under DISTINCT to the first row's."""
        if is_bound(node) and not self.keeps_rows and node not in self.keys:
            aliased = [item.this for item in self.block.items if fold(item.alias) == fold(node.name)]
            if aliased and node.meta_get("is_bare") and not self._is_distinct:
                return tree.rewrite(aliased[-1], self._in_select)
            if self._is_distinct:
                return self._measure(tree.Call(this="first", expressions=[node.copy()]))
        return self._in_select(node)

    def _of_group(self, node: Expr) -> Expr | None:
        """Return the column of the finished groups that an expression is, if it is one."""
        if is_own_aggregate(node):
            return self._measure(node)
        if tree.kind(node) == "GROUPING_FUNCTION" and not node.find_ancestor(exp.Query):
            return self._grouping(node.expressions)
        if (which := windows.bound_of(node)) and self._is_own_window(node):
            return bound_column(GROUPS, f"__{which}")
        if _is_unknown_function(node):
            self.block.types([node])  # it may be meant for an aggregate, and DuckDB says what is wrong with the name
        if isinstance(node, exp.Literal | exp.Null | exp.Identifier):
            return None
        key = self._per_row(node) if node in self._keys_over_window else node
        is_kept = self.keeps_rows and bool(tree.path(node)) and is_bound(node.find(exp.Column) or node)
        if is_kept and node.find_ancestor(exp.Query) and isinstance(node, exp.Dot):
            return None  # a subquery gets the whole column
        if key in self.keys or is_kept:
            return bound_column(GROUPS, f"__k{self._key(key.copy()) if is_kept else self.keys.index(key)}")
        if which:
            raise windows.misplaced(node)
        return None

    def _is_own_window(self, node: Expr) -> bool:
        """Return whether a bound or a call is of the block's window, whose lengths it may spell in another way."""
        return self._is_windowed and (not windows.is_call(node) or windowing_of(self.block, node) == self.windowing)

    def _measure(self, call: Expr) -> Expr:
        number, result = self.measures.add(call, self._per_row(call))
        column = bound_column(GROUPS, f"__v{number}")
        if result and datatypes.is_unknown(result):  # nothing can be cast to the type of NULL
            return tree.scalar(f"CASE WHEN {tree.hole()} IS NULL THEN NULL END", column)
        cast = result and f"cast_to_type({tree.hole()}, {datatypes.null(result)})"
        return tree.standing_for(tree.SAME_VALUE, cast, column) if cast else column

    def _grouping(self, arguments: Sequence[Expr]) -> Expr:
        asked = [self._group_number(argument) for argument in arguments] or list(range(len(self.keys)))
        masks = [
            int("0" + "".join("0" if n is None or n in members else "1" for n in asked), 2) for members in self.sets
        ]
        return tree.scalar(f"{masks}[{tree.hole()} + 1]::BIGINT", bound_column(GROUPS, "__set"))

    def _group_number(self, argument: Expr) -> int | None:
        if windows.bound_of(argument) and self._is_own_window(argument):
            return None
        if argument not in self.keys or self.keeps_rows:
            raise UbikError("BIND_ERROR", "GROUPING takes keys of GROUP BY.", "Spell them as GROUP BY does.")
        return self.keys.index(argument)


def _is_unknown_function(node: Expr) -> bool:
    name = tree.function_name(node) if isinstance(node, exp.Anonymous) else ""
    return bool(name) and not catalog.lookup(name) and not tree.is_unnest(node)


def _has_column(key: Expr) -> bool:
    return any(map(is_bound, key.dfs(prune=windows.is_call)))


def _is_key_of_all(item: Expr) -> bool:
    is_computed = any(map(is_own_aggregate, item.walk())) or any(
        isinstance(node, exp.Window) or tree.kind(node) == "GROUPING_FUNCTION" for node in tree.local(item)
    )
    varies = _has_column(item) or any(isinstance(node, exp.Column) or tree.is_unnest(node) for node in tree.local(item))
    return varies and not is_computed


def _bound_under_cast(key: Expr) -> str | None:
    """Return the bound that a key is, perhaps in a type that still tells all windows apart."""
    return _bound_under_cast(key.expressions[0]) if tree.cast_type(key) in _LOSSLESS else windows.bound_of(key)
