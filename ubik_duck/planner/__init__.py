"""From SQL text to a frozen plan, in small steps over DuckDB's syntax tree."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import duckdb

from .. import durability, syntax, windows
from ..api.query import bind_error, lower_aggregates
from ..duck import datatypes
from ..duck.engine import Connection, run, scratch
from ..duck.quoting import commas, ident
from ..duck.typed_table import TypedTable
from ..errors import UbikError
from ..syntax import Node
from ..udaf import calls, oneoff
from . import before, prepare
from .after import After, counted_limit
from .before import HIDDEN, Gate, Timing
from .lanes import Lanes, Selection
from .layers import BOUNDS, Layer, Marks, refuse_collations, spine, stars_in
from .names import GROUPS, NUMBER, POSITION, PREFIX, ROWS, SOURCE
from .plan import BatchProgram, Plan
from .stage import Stage

_REWRITES = (
    prepare.open_table_windows,
    prepare.inline_ctes,
    prepare.open_method_calls,
    prepare.expand_aggregate_macros,
)


class Query:
    """A parsed query that is known to be durable. It can be planned against any schema."""

    def __init__(self, sql: str, tables: Mapping[str, TypedTable]) -> None:
        self.tree = syntax.parse(sql)
        self.tables = tables
        for rewrite in _REWRITES:
            rewrite(self.tree)
        durability.check_aggregates(self.tree)
        prepare.find_source(self.tree, tables)
        self.names = {name.lower() for name in _words(self.tree)}
        self.paths = [node["column_names"] for node in syntax.walk(self.tree) if syntax.is_a(node, "COLUMN_REF")]
        timed = [syntax.arguments(node)[:1] for node in syntax.walk(self.tree) if windows.is_call(node)]
        self.times = {time["column_names"][-1].lower() for found in timed for time in found if "column_names" in time}

    def mentioned(self) -> set[str] | None:
        """Every name that may be a source column, in lower case, or None if the query takes them all."""
        source = prepare.find_source(self.tree, self.tables)
        layers = spine(copy.copy(self.tree), source, None)  # type: ignore[arg-type]  # nothing is bound here
        first = next((i for i, layer in enumerate(layers) if layer.groups), len(layers) - 1)
        for depth, layer in enumerate(layers[: first + 1]):
            stars = [star for item in layer.items for star in stars_in(item)]
            shaped = any(star.get("columns") or star.get("rename_list") for star in stars)
            whole_row = any(syntax.bare_name(node) == layer.leaf["alias"].lower() for node in layer.own())
            natural = any(node.get("ref_type") == "NATURAL" for node in syntax.walk(layer.node["from_table"]))
            if (stars and (depth == first or layer.is_stateful)) or shaped or natural or whole_row:
                return None
            if layer.leaf.get("column_name_alias") and (depth == 0 or any(map(stars_in, layers[depth - 1].items))):
                return None
        return self.names

    def plan(self, columns: Mapping[str, str]) -> Plan:
        """`columns` are the source's, with their types."""
        mentioned = self.mentioned()
        read = {name: kind for name, kind in columns.items() if mentioned is None or name.lower() in mentioned}
        with scratch().cursor() as con:
            try:
                return _Planner(copy.deepcopy(self.tree), read, self.tables, con).plan()
            except duckdb.Error as error:
                listed = commas(f"{name} {kind}" for name, kind in list(columns.items())[:50]) or "none yet"
                raise bind_error(error, f"The source's columns are: {listed}. The schema option sets types.") from error


def _words(tree: Node) -> list[str]:
    words = []
    for node in syntax.walk(tree):
        words += node.get("column_names", []) + node.get("using_columns", [])
        if syntax.is_a(node, "STAR"):
            words += [
                node.get("relation_name", ""),
                *(word for word in node.get("exclude_list", []) if isinstance(word, str)),
            ]
            words += [entry["key"] for entry in node.get("replace_list", [])]
    return words


class _Planner:
    def __init__(self, tree: Node, columns: dict[str, str], tables: Mapping[str, TypedTable], con: Connection) -> None:
        self.tree, self.columns, self.tables, self.con = tree, columns, tables, con
        self.gate: Gate | None = None
        self.table_window: Timing | None = None
        self.marks: Marks = {}
        self.expands = self._one_off = False
        self._limit: Node | None = None
        typed = [f"{datatypes.null(kind)} AS {ident(name)}" for name, kind in columns.items()]
        run(con, f"CREATE TEMP VIEW {SOURCE} AS SELECT {commas(typed, (f'0::BIGINT AS {name}' for name in HIDDEN))}")
        for name, table in tables.items():
            table.register(con, name)
        source = prepare.find_source(tree, tables)
        self.layers = spine(tree, source, con)
        source |= {"table_name": SOURCE, "qualified_name": {"path": [SOURCE]}, "schema_name": "", "catalog_name": ""}

    def plan(self) -> Plan:
        self._lower_side_queries()
        for layer, above in zip(self.layers, self.layers[1:], strict=False):
            if "table_window" in layer.node:
                before.fold_table_window(layer, above)
        limit = self._take_plain_limit()
        for depth, layer in enumerate(self.layers):
            layer.expand_stars()
            self.marks = layer.renamed(self.marks)
            self.expands |= layer.expands
            if not self._row_by_row(depth, layer):
                return self._aggregating(depth, layer)
        return replace(self._passing(), limit=limit[0], offset=limit[1])

    def _lower_side_queries(self) -> None:
        """Subqueries over `tables` are one-off queries."""
        own = [id(layer.node) for layer in self.layers]
        for node in reversed(list(syntax.walk(self.tree))):
            if "select_list" in node and id(node) not in own:
                self._allow_one_off(node)
                lower_aggregates(node, [])

    def _allow_one_off(self, tree: Any) -> None:
        """Installs the functions that evaluate a chain in one pass, if the tree calls one."""
        written = [calls.read(node) for node in syntax.walk(tree) if calls.chain_of(node)]
        if not self._one_off and any(c.chain.suffixes or c.front or not c.chain.base.duckdb_equal for c in written):
            self._one_off = True
            oneoff.install(scratch())

    def _take_plain_limit(self) -> tuple[int | None, int]:
        """Leaves the LIMIT of a query that passes rows through to the driver, which counts."""
        top = self.layers[-1]
        cut = syntax.modifier(top.node, "LIMIT")
        counted = counted_limit(cut) if cut else None
        if not counted:
            return None, 0
        top.node["modifiers"].remove(cut)
        self._limit = cut
        return counted

    def _row_by_row(self, depth: int, layer: Layer) -> bool:
        hidden = [*HIDDEN, *[NUMBER] * bool(self.table_window)]
        keys = None if self.gate else before.keep_first_keys(layer, self.layers[depth + 1 :])
        if keys and not any(windows.is_call(key) or layer.mark(key, self.marks) for key in keys):
            self.marks = layer.carried(self.marks)
            self.gate = before.make_gate(layer, keys, hidden)
        elif layer.is_stateful:
            return False
        elif "table_window" in layer.node:
            self.table_window = before.open_table_window(layer, depth)
            self.expands |= self.table_window.window.kind != "TUMBLE"
            self.marks = dict(BOUNDS)
            before.pass_on(layer, HIDDEN)
        else:
            self.marks = layer.carried(self.marks)
            before.pass_on(layer, hidden)
        return True

    def _program(self, rows: Node, counts: str) -> BatchProgram:
        return BatchProgram(
            self.columns,
            syntax.query_sql(rows),
            failing=before.failing_rows(rows),
            fresh=self.gate.fresh_sql(counts) if self.gate else None,
            tables=tuple(self.tables.items()),
            one_off=self._one_off,
        )

    def _described(self, sql: str) -> tuple[tuple[str, str], ...]:
        relation = self.con.sql(sql)
        return tuple(zip(relation.columns, map(datatypes.storable, relation.types), strict=True))

    def _passing(self) -> Plan:
        top = self.layers[-1]
        top.node["select_list"] = [item for item in top.items if not syntax.output_name(item).startswith(PREFIX)]
        if not top.items:
            raise UbikError(
                "BIND_ERROR", "The source has no columns to select yet.", "Name them with the schema option."
            )
        if self.expands or any(syntax.is_a(node, "SUBQUERY") for node in syntax.walk(self.tree)):
            order = [syntax.column(POSITION), syntax.expression("row_number() OVER ()")]
            top.node["modifiers"] = [{"type": "ORDER_MODIFIER", "orders": [*map(syntax.ascending, order)]}]
        program = self._program(top.node, "true")
        names, types = zip(*self._described(program.rows), strict=True)
        if any(top.aliased(node) for node in syntax.walk([top.items, top.node.get("where_clause")])):
            program = replace(program, failing=None)
        return Plan(program, names, types, seen_columns=self.gate.keys if self.gate else ())

    def _aggregating(self, depth: int, layer: Layer) -> Plan:
        if self._limit:
            self.layers[-1].node.setdefault("modifiers", []).append(self._limit)
        stage = Stage(layer)
        stage.find_keys(depth, self.table_window, self.marks, layer is self.layers[-1])
        time = before.source_time(self.layers, stage.timing) if stage.timing else None
        time_query = before.pipeline_time(self.layers, stage.timing) if stage.timing and not time else None
        stage.split(self.expands)
        refuse_collations(
            [stage.rows["select_list"], *(below.node.get("gated_items", below.items) for below in self.layers[:depth])]
        )
        lanes = Lanes(stage)
        functions = {
            call.aggregate.functions.token: call.aggregate.functions for call in stage.calls if call.aggregate.functions
        }
        for each in functions.values():
            each.install(scratch())
        run(self.con, f"CREATE TEMP VIEW {ROWS} AS {syntax.query_sql(stage.rows)}")
        updates = lanes.update_sql()
        after = self._after(depth, stage, lanes, [f"({sql})" for sql in updates])
        result = syntax.query_sql(self.tree)
        names, types = zip(*self._described(result), strict=True)
        program = replace(
            self._program(stage.rows, lanes.counts_sql()),
            updates=tuple(updates),
            left_out=lanes.left_out_sql(),
            time=time,
            time_query=time_query,
            functions=tuple(functions.values()),
        )
        return Plan(
            program,
            names,
            types,
            lanes,
            lane_columns=tuple(map(self._described, updates)),
            seen_columns=self.gate.keys if self.gate else (),
            result=result,
            coarser=after.coarser,
            compares=after.compares,
            waits=after.waits,
            key_columns=_key_columns(names, stage, after),
            limit=after.limit[0],
            offset=after.limit[1],
        )

    def _after(self, depth: int, stage: Stage, lanes: Lanes, states: list[str]) -> After:
        sessions = f"({lanes.sessions_sql(states[0])})" if lanes.window and lanes.window.is_session else ""
        groups = self.con.sql(lanes.groups_steps(states, Selection(), sessions).query(f"FROM {GROUPS}"))
        typed = map("{} AS {}".format, map(datatypes.null, groups.types), groups.columns)
        run(self.con, f"CREATE TEMP VIEW {GROUPS} AS SELECT {commas(typed)}")
        after = After(lanes.window, stage.marks)
        node = stage.layer.node
        for layer in [Layer(node, node["from_table"], self.con), *self.layers[depth + 1 :]]:
            if layer.node is not node:
                layer.expand_stars()
                after.marks = layer.renamed(after.marks)
            self._allow_one_off(layer.after_grouping)
            after.add(layer, layer.node is self.tree)
        return after


def _key_columns(names: tuple[str, ...], stage: Stage, after: After) -> tuple[int, ...] | None:
    marks = [after.marks.get(name.lower()) for name in names]
    window = stage.timing.window if stage.timing else None
    keys = {mark for mark in stage.marks.values() if mark.startswith("key")}
    if stage.keeps_rows or not keys <= set(marks) or (window and not window.identified_by & set(marks)):
        return None
    return tuple(i for i, mark in enumerate(marks) if mark)


def versions(query: Query) -> dict[str, int]:
    """The version of each user's aggregate that the query calls."""
    bases = [chain.base for node in syntax.walk(query.tree) if (chain := calls.chain_of(node))]
    return {base.name: base.version for base in bases if base.version is not None}
