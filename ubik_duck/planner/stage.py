"""The first layer that needs more than one row at a time, split into state and a query over its result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from .. import durability, syntax, windows
from ..duck import catalog, datatypes
from ..duck.quoting import commas, ident
from ..errors import UbikError, unsupported
from ..syntax import Node
from ..udaf import calls, factory
from ..udaf.factory import Argument
from ..udaf.interface import Aggregate, Feed
from .before import Timing
from .layers import BOUNDS, Layer, Marks, is_unnest, misplaced_window, read_window, window_call
from .names import GROUPS, NUMBER, POSITION, TIME, WATERMARK

_RANKING = ("row_number", "rank", "dense_rank", "rank_dense")
_BOUND_COLUMNS = {"start": "__start", "end": "__end"}


@dataclass(frozen=True)
class Call:
    text: str
    aggregate: Aggregate
    feed: Feed


@dataclass
class Stage:
    """Groups rows by window and keys. With no GROUP BY, each row is a group and its columns are the keys."""

    layer: Layer
    timing: Timing | None = None
    keeps_rows: bool = False
    keys: list[Node] = field(default_factory=list)
    sets: list[list[int]] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    marks: Marks = field(default_factory=dict)  # of the finished groups' columns
    rows: Node = field(default_factory=dict)  # the SELECT of all that the state is made from
    key_types: list[str] = field(default_factory=list)
    _window_call: str = ""
    _arguments: dict[str, Node] = field(default_factory=dict)
    _results: dict[str, int] = field(default_factory=dict)

    def find_keys(self, depth: int, table_window: Timing | None, marks: Marks, is_last: bool) -> None:
        layer = self.layer
        distinct = syntax.modifier(layer.node, "DISTINCT")
        if distinct and not (layer.groups or layer.analytics or distinct.get("distinct_on_targets")):
            layer.node["modifiers"].remove(distinct)
            layer.node["aggregate_handling"] = "FORCE_AGGREGATES"
        self.keeps_rows = not layer.groups
        keys, sets = self._partitions(distinct) if self.keeps_rows else layer.group_keys()
        folded = layer.node.pop("folded_window", None)
        if call := folded or window_call(layer, keys):
            self.timing = Timing(read_window(layer, call), depth, syntax.arguments(call)[0])
            self._window_call = layer.fingerprint(call)
            is_window = [windows.is_call(key) or self._bound_name(key) is not None for key in keys]
            if not all(any(is_window[i] for i in members) for members in sets):
                message = "The window must be in every grouping set and every PARTITION BY."
                raise unsupported(message, "Write GROUP BY TUMBLE(...), ROLLUP (a, b).")
        else:
            is_window = [False] * len(keys)
            bounds = [{layer.mark(keys[i], marks) for i in members} for members in sets]
            if table_window and all(found & table_window.window.identified_by for found in bounds):
                self.timing = table_window
        self._check(sets, is_last)
        if not self.keeps_rows:
            plain = [[keys[i] for i in members if not is_window[i]] for members in sets]
            for key, windowed in zip(keys, is_window, strict=True):
                if not windowed:
                    self._key(key)
            self.sets = [[self._key(key) for key in members] for members in plain]
        self._input_marks = marks if self.timing and self.timing.numbered else {}

    def _partitions(self, distinct: Node | None) -> tuple[list[Node], list[list[int]]]:
        """Each way that the layer divides the rows, as if those were grouping sets."""
        layer = self.layer
        ways = [[layer.inline_aliases(key) for key in node.get("partitions", [])] for node in layer.analytics]
        if distinct and distinct.get("distinct_on_targets"):
            ways.append(layer.distinct_keys(distinct))
        keys = [key for way in ways for key in way]
        return keys, [[keys.index(key) for key in way] for way in ways] or [[]]

    def _check(self, sets: list[list[int]], is_last: bool) -> None:
        if self.timing and self.timing.window.is_session and (self.keeps_rows or len(sets) > 1):
            message = "SESSION needs one plain GROUP BY: its keys decide where sessions begin and end."
            raise unsupported(message, "Write GROUP BY key, SESSION(ts, gap), and build on its result.")
        if self.keeps_rows and not self.timing:
            filtered = "qualify" in self.layer.node or not is_last
            for node in self.layer.analytics:
                if node["function_name"] not in _RANKING or not filtered:
                    raise unsupported(
                        f"{node['function_name']}() OVER (...) across a whole stream would keep every row forever.",
                        "Use FROM TUMBLE(table, ts, size) and add window_start to PARTITION BY, or aggregate first.",
                    )

    def _bound_name(self, node: Node) -> str | None:
        return BOUNDS.get(syntax.bare_name(node)) if self._window_call else None

    def _key(self, node: Node) -> int:
        known = [self.layer.fingerprint(key) for key in self.keys]
        if (mine := self.layer.fingerprint(node)) in known:
            return known.index(mine)
        for part in syntax.walk(node, subqueries=False):
            if windows.is_call(part):
                raise misplaced_window(part)
            if calls.is_aggregate(part):
                raise UbikError("BIND_ERROR", "GROUP BY cannot contain an aggregate.", "Group its result again.")
        self.keys.append(syntax.named(node, ""))
        return len(known)

    def split(self, expands: bool) -> None:
        """Moves keys and aggregates into the state, and leaves the layer as a query over finished groups."""
        layer, node = self.layer, self.layer.node
        self._position = "__p" if expands else POSITION
        layer.name_items()
        for call in filter(windows.is_call, syntax.walk(node.get("where_clause"))):
            raise misplaced_window(call)
        outputs = {syntax.output_name(item).lower() for item in layer.items}
        rewritten = {
            clause: syntax.rewrite(node[clause], self._rule)
            for clause in ("select_list", "having", "qualify")
            if clause in node
        }
        for modifier in node.get("modifiers", []):
            for key in modifier.get("distinct_on_targets", []) + [
                order["expression"] for order in modifier.get("orders", [])
            ]:
                if syntax.integer(key) is None and syntax.bare_name(key) not in outputs:
                    syntax.replace(key, syntax.rewrite(key, self._rule))
        visible = self._for_subqueries()
        self._select_rows(expands)
        having = rewritten.pop("having", None)
        source = syntax.table(f"(SELECT {commas(['*'], visible)} FROM {GROUPS}) AS {ident(layer.leaf['alias'])}")
        finished = syntax.select([], source) | rewritten | {"modifiers": node.get("modifiers", [])}
        syntax.replace(node, finished | ({"where_clause": having} if having else {}))

    def _for_subqueries(self) -> list[str]:
        """The keys that a correlated subquery may name, under their own names."""
        inside = [
            node for part in self.layer.own() if syntax.is_a(part, "SUBQUERY") for node in syntax.walk(part["subquery"])
        ]
        named = {node["column_names"][-1].lower() for node in inside if syntax.is_a(node, "COLUMN_REF")}
        if self.keeps_rows:
            for name in self.layer.stream_columns:
                if name.lower() in named:
                    self._key(syntax.column(name))
        paths = [self.layer.stream_path(key) if syntax.is_a(key, "COLUMN_REF") else None for key in self.keys]
        return [
            f"__k{i} AS {ident(path[0])}"
            for i, path in enumerate(paths)
            if path and path[1:] == [] and path[0].lower() in named
        ]

    def _rule(self, node: Node) -> Node | None:
        layer = self.layer
        if calls.is_aggregate(node):
            return syntax.column(f"__v{self._aggregate(node)}")
        if node["type"] == "GROUPING_FUNCTION":
            return self._grouping(node["children"])
        if windows.is_call(node):
            self._require_own_window(layer.inline_aliases(node))
            return syntax.column(_BOUND_COLUMNS["start"])
        if (name := syntax.function_name(node)) and not catalog.lookup(name) and not is_unnest(node):
            layer.types([node])  # DuckDB says what is wrong with the name
        if bound := self._bound_name(node):
            return syntax.column(_BOUND_COLUMNS[bound])
        if syntax.is_a(node, "CONSTANT"):
            return None
        known = [layer.fingerprint(key) for key in self.keys]
        if (mine := layer.fingerprint(layer.inline_aliases(node))) in known:
            return syntax.column(f"__k{known.index(mine)}")
        return self._column(node, known) if syntax.is_a(node, "COLUMN_REF") and layer.is_input(node) else None

    def _require_own_window(self, call: Node) -> None:
        """Its lengths may be spelled in another way."""
        timing = self.timing if self._window_call else None
        same_time = timing and self.layer.fingerprint(syntax.arguments(call)[0]) == self.layer.fingerprint(timing.time)
        if (
            not timing
            or not same_time
            or replace(read_window(self.layer, call), text=timing.window.text) != timing.window
        ):
            raise misplaced_window(call)

    def _bound_of_row(self, node: Node) -> Node | None:
        """A window's bound inside an aggregate. Only TUMBLE gives a row just one."""
        bound = "start" if windows.is_call(node) else self._bound_name(node)
        if not bound or (syntax.is_a(node, "COLUMN_REF") and self.layer.is_input(node)):
            return None
        if not self.timing or self.timing.window.kind != "TUMBLE":
            raise unsupported(
                "Only TUMBLE's bounds can be used inside an aggregate.", "Write FROM HOP(table, ts, ...)."
            )
        if windows.is_call(node):
            self._require_own_window(node)
        window = self.timing.window
        number = window.last(windows.micros(syntax.expression_sql(self.timing.time)))
        return syntax.expression(window.timestamp((window.start if bound == "start" else window.end)(number)))

    def _column(self, node: Node, known: list[str]) -> Node | None:
        if self.keeps_rows:
            return syntax.column(f"__k{self._key(node)}")
        names = node["column_names"]
        for length in range(len(names) - 1, 0, -1):
            if (prefix := self.layer.fingerprint(syntax.column(*names[:length]))) in known:
                return syntax.column(f"__k{known.index(prefix)}", *names[length:])
        name = syntax.bare_name(node)
        if any(
            item.get("alias", "").lower() == name and not syntax.bare_name(item) for item in self.layer.items if name
        ):
            uses = [part for item in self.layer.items for part in syntax.walk(item)]
            if not any(part is node for part in uses):
                return None
        message = f'column "{".".join(names)}" must appear in the GROUP BY clause or be part of an aggregate function.'
        raise UbikError("BIND_ERROR", message, f"Add it to GROUP BY, or write any_value({names[-1]}).")

    def _grouping(self, arguments: Sequence[Node]) -> Node:
        known = [self.layer.fingerprint(key) for key in self.keys]
        asked = [self.layer.fingerprint(self.layer.inline_aliases(argument)) for argument in arguments]
        if not set(asked) <= {*known, self._window_call}:
            raise UbikError("BIND_ERROR", "GROUPING takes keys of GROUP BY.", "Spell them as GROUP BY does.")
        masks = [
            int("".join("01"[key in known and known.index(key) not in members] for key in asked), 2)
            for members in self.sets
        ]
        return syntax.expression(f"{masks}[__set + 1]::BIGINT")

    def _aggregate(self, node: Node) -> int:
        layer = self.layer
        mine = layer.fingerprint(node)
        if mine in self._results:
            return self._results[mine]
        call = calls.read(syntax.rewrite(layer.inline_aliases(node), self._bound_of_row))
        if any(map(calls.is_aggregate, syntax.walk(call.arguments, subqueries=False))):
            raise UbikError("BIND_ERROR", "Aggregate calls cannot be nested.", "Aggregate in a subquery, then again.")
        sort_keys = [order["expression"] for order in call.orders]
        types = layer.types([*call.arguments, *sort_keys])
        arguments = [Argument(kind, calls.constant(arg)) for kind, arg in zip(types, call.arguments, strict=False)]
        try:
            aggregate, fed = factory.bind(call.chain, arguments, call.front)
        except UbikError as error:
            plain = call.chain.base.duckdb_equal and not calls.chain_of(node).suffixes  # type: ignore[union-attr]
            raise UbikError("BIND_ERROR" if plain else error.code, error.message, error.hint) from None
        inputs = [(call.arguments[i], types[i]) for i in fed]
        if call.orders and aggregate.uses_order:
            sorted_by = list(zip(sort_keys, types[len(arguments) :], strict=True))
            order = tuple((kind, syntax.direction(way)) for (_, kind), way in zip(sorted_by, call.orders, strict=True))
            aggregate, inputs = factory.ordered(aggregate, order), inputs + sorted_by
        text = syntax.output_name(syntax.named(node, ""))
        if self.timing and self.timing.window.kind == "HOP":
            durability.check_overlap(
                call.chain.name if call.chain.suffixes else node["function_name"], aggregate, "HOP"
            )
        feed = Feed(tuple(self._argument(arg, datatypes.is_unknown(kind)) for arg, kind in inputs), self._position)
        if node.get("filter"):
            feed = feed.where(self._argument(layer.inline_aliases(node["filter"]), False))
        self.calls.append(Call(text, aggregate, feed))
        return self._results.setdefault(mine, len(self.calls) - 1)

    def _argument(self, node: Node, is_unknown: bool) -> str:
        typed = syntax.expression(f"({syntax.expression_sql(node)})::INTEGER") if is_unknown else node
        name = f"__a{len(self._arguments)}"
        return str(self._arguments.setdefault(self.layer.fingerprint(typed), syntax.named(typed, name))["alias"])

    def _select_rows(self, expands: bool) -> None:
        layer = self.layer
        for number, key in enumerate(self.keys):
            self.marks[f"__k{number}"] = layer.mark(key, self._input_marks) or f"key {number}"
        if self.timing:
            self.marks |= {name: bound for bound, name in _BOUND_COLUMNS.items()}
        self.key_types = [datatypes.storable(kind) for kind in layer.types(self.keys)]
        keys = [
            syntax.expression(f"({syntax.expression_sql(key)})::{kind} AS __k{i}")
            for i, (key, kind) in enumerate(zip(self.keys, self.key_types, strict=True))
        ]
        hidden = [syntax.column(POSITION), syntax.column(WATERMARK)]
        if self.timing and self.timing.numbered:
            hidden += [syntax.column(TIME), syntax.column(NUMBER)]
        elif self.timing:
            time = windows.usable(windows.micros(syntax.expression_sql(self.timing.time)))
            hidden.append(syntax.expression(f"{time} AS {TIME}"))
        if expands and (self.keeps_rows or any(call.aggregate.uses_order for call in self.calls)):
            hidden.append(syntax.expression(f"struct_pack(p := {POSITION}, n := row_number() OVER ()) AS __p"))
        elif self.keeps_rows:
            hidden.append(syntax.named(syntax.column(POSITION), "__p"))
        self.rows = layer.select([*keys, *self._arguments.values(), *hidden])
