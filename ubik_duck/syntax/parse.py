"""From DuckDB's syntax tree to the planner's. Any node or field that it does not know is refused."""

from __future__ import annotations

import functools
import itertools
import json
import re
from collections.abc import Callable
from typing import Any

from sqlglot import exp

from ..duck import catalog
from ..duck.engine import run, scratch
from ..duck.quoting import fold, ident, literal
from ..udaf import factory
from . import tree
from .definitions import Definitions
from .parameters import PARAMETERS
from .serialized import (
    HOLE,
    MAX_DEPTH,
    Json,
    base_table,
    checked,
    column_ref,
    filled,
    hole_for,
    in_upper_case,
    is_query,
    query_json,
    selecting,
    stripped,
    too_deep,
)
from .tree import Expr

_PIECE_DEPTH = 100
_NAMING = ("struct_pack", "struct_insert", "struct_update", "union_value")  # these name a field after a column
_ENCLOSED = {"PIVOT": "(FROM {})", "SHOW_REF": "({})"}  # bare, a PIVOT would take in all that is joined before it


def parse(
    sql: str, users_functions: Callable[[], set[str]] | None = None, definitions: Definitions | None = None
) -> exp.Query:
    """Parse one SELECT statement. If it is to run on the user's connection, that has schemas and `users_functions`."""
    converter = _Converter(users_functions, definitions := definitions or Definitions())
    query = converter.query(definitions.parsed(query_json(sql)))
    converter.print_texts()
    return query


def expression(sql: str) -> Expr:
    item: Expr = parse(f"SELECT {sql}").expressions[0]
    return item


class _Converter:
    """From DuckDB's JSON to the planner's tree, for one statement."""

    def __init__(self, users_functions: Callable[[], set[str]] | None, definitions: Definitions) -> None:
        self._definitions = definitions
        self._has_schemas = users_functions is not None  # without any, `k.upper()` can only mean `upper(k)`
        self._users_functions = functools.cache(users_functions or set)
        self._unprinted: list[tuple[Json, str, Callable[[str], object]]] = []
        self._lambda_parameters: frozenset[str] = frozenset()
        self._depth = 0

    # Text. DuckDB prints it all at the end, in one statement.

    def _print(self, query: Json, pattern: str, receive: Callable[[str], object]) -> None:
        self._unprinted.append((query, pattern, receive))

    def _print_in_pieces(self, whole: Json, receive: Callable[[str], object]) -> None:
        """Print an expression or a query as it was written. DuckDB reads back less deep JSON than it writes."""
        pieces: dict[int, str] = {}
        numbers = itertools.count()

        def cut(part: Any, depth: int) -> Any:
            if not isinstance(part, dict):
                return [cut(child, depth + 1) for child in part] if isinstance(part, list) else part
            if depth < _PIECE_DEPTH or not (is_query(part) or part.get("class", "TYPE") != "TYPE"):
                return {key: cut(child, depth + 1) for key, child in part.items()}
            self._print_in_pieces(part, functools.partial(pieces.__setitem__, number := next(numbers)))
            return hole_for(part, number)

        query, pattern = (whole, "(.*)") if is_query(whole) else (selecting(whole | {"alias": ""}), "SELECT (.*)")
        self._print(cut(query, 0), pattern, lambda text: receive(filled(text, pieces.__getitem__) if pieces else text))

    def print_texts(self) -> None:
        documents = [json.dumps({"error": False, "statements": [{"node": query}]}) for query, _, _ in self._unprinted]
        texts = run(scratch(), f"SELECT json_deserialize_sql(unnest({literal(documents)}::VARCHAR[]))")
        for (_, pattern, receive), (text,) in zip(self._unprinted, texts, strict=True):
            match = re.fullmatch(pattern, text, re.DOTALL)
            assert match, text
            receive(match[1])

    def _template(self, query: Json, pattern: str, children: list[Expr], node: Expr | None = None) -> Expr:
        """Return a node for the part of the query's text that the pattern captures."""
        made = exp.Anonymous() if node is None else node
        made.set("expressions", children)

        def receive(text: str) -> None:
            made.set("this", tree.identifier(filled(text, tree.hole) if children else text))

        self._print(query, pattern, receive)
        return made

    def _with_holes(self, part: Any, children: list[Expr], *, expressions: bool = True) -> Any:
        """Return the JSON with holes for the expressions, queries and tables in it, which are added to `children`."""
        if isinstance(part, list):
            return [self._with_holes(child, children, expressions=expressions) for child in part]
        if not isinstance(part, dict) or part.get("class") == "TYPE":
            return part
        if is_query(part) or ("class" in part and expressions):
            children.append(self.query(part) if is_query(part) else self.expression(part))
            return hole_for(part, len(children) - 1)
        if part.get("type") == "BASE_TABLE":
            children.append(self._named_table(part))
            unnamed = {key: child for key, child in part.items() if key not in ("schema_name", "catalog_name")}
            return unnamed | base_table(f"{HOLE}{len(children) - 1}") | {"alias": _alias_of(part)}
        return {key: self._with_holes(child, children, expressions=expressions) for key, child in part.items()}

    # Queries

    def query(self, node: Json) -> exp.Query:
        query = self._select(node) if checked(node) == "SELECT_NODE" else self._set_operation(node)
        for modifier in node.get("modifiers", []):
            self._modify(query, modifier)
        if entries := node["cte_map"].get("map"):
            is_recursive = any(entry["value"]["query_node"]["type"] == "RECURSIVE_CTE_NODE" for entry in entries)
            query.set("with_", exp.With(expressions=[self._cte(entry) for entry in entries], recursive=is_recursive))
        return query

    def _cte(self, entry: Json) -> exp.CTE:
        checked(cte := entry["value"], "CTE")
        return exp.CTE(
            this=self.query(cte["query_node"]),
            alias=tree.table_alias(fold(entry["key"]), cte.get("aliases", [])),
            materialized={"CTE_MATERIALIZE_ALWAYS": True, "CTE_MATERIALIZE_NEVER": False}.get(cte["materialized"]),
            key_expressions=[self._item(key) for key in cte.get("key_targets", [])],
        )

    def _set_operation(self, node: Json) -> exp.Query:
        name = node.get("setop_type", "UNION")
        is_all = node.get("setop_all", True) if "setop_type" in node else node.get("union_all", False)
        operation = {"EXCEPT": exp.Except, "INTERSECT": exp.Intersect}.get(name, exp.Union)
        first, *others = (
            exp.Subquery(this=self.query(side)) for side in node.get("children") or (node["left"], node["right"])
        )
        query: exp.Query = first
        for other in others:
            query = operation(this=query, expression=other, distinct=not is_all, by_name=name.endswith("BY_NAME"))
        return query

    def _select(self, node: Json) -> exp.Select:
        select = exp.Select(expressions=[self._item(item) for item in node["select_list"]])
        if node["from_table"]["type"] != "EMPTY":
            first, joins = self._joined(node["from_table"])
            select.set("from_", exp.From(this=first))
            select.set("joins", joins)
        for field, clause in (("where_clause", exp.Where), ("having", exp.Having), ("qualify", exp.Qualify)):
            if field in node:
                select.set(clause.key, clause(this=self.expression(node[field])))
        if node["aggregate_handling"] == "FORCE_AGGREGATES":
            select.set("group", exp.Group(all=True))
        elif sets := node.get("group_sets"):
            group = exp.Group(expressions=[self.expression(key) for key in node.get("group_expressions", [])])
            if len(sets) > 1 or not sets[0]:
                group.meta["sets"] = tuple(map(tuple, sets))
            select.set("group", group)
        if "sample" in node:
            sampled = selecting(column_ref("x"), base_table("t")) | {"sample": node["sample"]}
            select.set("sample", self._template(sampled, "SELECT x FROM t (.*)", []))
        return select

    def _item(self, item: Json) -> Expr:
        """Convert a selected expression. Without an alias, it notes the name that DuckDB would give it."""
        node = self.expression(item)
        if item.get("alias"):
            return exp.Alias(this=node, alias=tree.identifier(item["alias"]))
        if item["class"] not in ("COLUMN_REF", "STAR"):

            def receive(text: str) -> None:
                node.meta["name"] = re.sub(rf"\({PARAMETERS}\(([^()]*)\)(?:, )?", r"(\1)(", text)

            self._print_in_pieces(item, receive)
        return node

    def _modify(self, query: exp.Query, modifier: Json) -> None:
        kind = checked(modifier)
        if kind == "DISTINCT_MODIFIER":
            keys = [self.expression(key) for key in modifier.get("distinct_on_targets", [])]
            query.set("distinct", exp.Distinct(on=exp.Tuple(expressions=keys) if keys else None))
        elif kind == "ORDER_MODIFIER":
            query.set("order", self._order(modifier.get("orders", [])))
        else:
            if "limit" in modifier:
                unit = "%" if modifier.get("limit_type") == "PERCENTAGE" else ""
                amount = tree.scalar(f"({tree.hole()}){unit}", self.expression(modifier["limit"]))
                query.set("limit", exp.Limit(expression=amount))
            if "offset" in modifier:
                query.set("offset", exp.Offset(expression=self.expression(modifier["offset"])))

    def _order(self, terms: list[Json]) -> exp.Order | None:
        def term(node: Json) -> exp.Ordered:
            checked(node := self._definitions.ordered(node), "ORDER")
            desc = {"DESCENDING": True, "ASCENDING": False}.get(node["type"])
            nulls_first = {"NULLS FIRST": True, "NULLS LAST": False}.get(node["null_order"])
            return exp.Ordered(this=self.expression(node["expression"]), desc=desc, nulls_first=nulls_first)

        return exp.Order(expressions=[term(node) for node in terms]) if terms else None

    # Tables

    def _joined(self, node: Json) -> tuple[Expr, list[exp.Join]]:
        if checked(node) != "JOIN" or "sample" in node:
            return self._table(node), []
        first, joins = self._joined(node["left"])
        right, nested = self._joined(node["right"])
        if nested:
            right.set("joins", nested)
            right = exp.Subquery(this=right)
        kind, form = node["join_type"], node["ref_type"]
        join = exp.Join(this=right, using=[tree.identifier(name) for name in node.get("using_columns", [])])
        if form in ("CROSS", "POSITIONAL"):
            join.set("kind", form)
        elif kind in ("INNER", "SEMI", "ANTI"):
            join.set("kind", kind)
        else:
            join.set("side", kind)
        if form in ("NATURAL", "ASOF"):
            join.set("method", form)
        if "condition" in node:
            join.set("on", self.expression(node["condition"]))
        if form == "NEAREST":
            children: list[Expr] = []
            ranking = self._with_holes(node["ranking_expression"], children)
            bare = node | {"left": base_table("a"), "right": base_table("b"), "ranking_expression": ranking}
            join.set("nearest", self._template(selecting(column_ref("x"), bare), r".*? JOIN b (.*)\)", children))
        return first, [*joins, join]

    def _named_table(self, node: Json) -> exp.Table:
        parts = map(tree.identifier, reversed(node["qualified_name"]["path"]))
        return exp.Table(**dict(zip(("this", "db", "catalog"), parts, strict=False)))

    def _table(self, node: Json) -> Expr:
        node = self._definitions.table(node)
        kind = node["type"]
        if "sample" in node or "at_clause" in node or kind not in ("BASE_TABLE", "SUBQUERY", "TABLE_FUNCTION"):
            return self._opaque_table(node)
        if kind == "BASE_TABLE":
            table: Expr = self._named_table(node)
        elif kind == "SUBQUERY":
            table = exp.Subquery(this=self.query(node["subquery"]["node"]))
        else:
            is_numbered = node.get("with_ordinality") == "WITH_ORDINALITY"
            table = exp.Table(this=self._scalar(node["function"]), ordinality=is_numbered)
        if node.get("alias"):
            table.set("alias", tree.table_alias(node["alias"], node.get("column_name_alias", [])))
        return table

    def _opaque_table(self, node: Json) -> exp.Table:
        """Convert a table that cannot take a stream, and so is only ever handed back to DuckDB."""
        children: list[Expr] = []
        outline = self._with_holes(node, children, expressions=node["type"] == "EXPRESSION_LIST")
        text = self._template(selecting(column_ref("x"), outline), "(?:SELECT x FROM )?(.*)", children)
        if node["type"] in _ENCLOSED:
            alias = f" AS {ident(node['alias'])}" if node.get("alias") else ""
            text = tree.scalar(_ENCLOSED[node["type"]].format(tree.hole()) + alias, text)
        table = exp.Table(this=text)
        form = "AT" if "at_clause" in node else node["type"]
        if "sample" in node:
            form = "a sample"
        table.meta.update(opaque=form, alias=_alias_of(node), has_sample='"sample":' in json.dumps(outline))
        if form == "PIVOT":
            table.meta["pivot"] = self._pivot(node)
        return table

    def _pivot(self, node: Json) -> tree.Pivot:
        columns = [
            tree.PivotColumn(
                [self.expression(key) for key in column.get("pivot_expressions", [])],
                [self._pivot_entry(entry) for entry in column.get("entries", [])],
                column.get("unpivot_names", []),
            )
            for column in node["pivots"]
        ]
        aggregates = [self._item(each) for each in node.get("aggregates", [])]
        listed = node.get("groups", []), node.get("unpivot_names", [])
        keeps_nulls, names = node.get("include_nulls", False), node.get("column_name_alias", [])
        return tree.Pivot(*self._joined(node["source"]), columns, aggregates, *listed, keeps_nulls, names)

    def _pivot_entry(self, entry: Json) -> Expr:
        if "star_expr" in entry:
            return self._item(entry["star_expr"])
        names = expression(f"row({', '.join(ident(each['value']) for each in entry['values'])})")  # written bare
        return tree.named(names, entry["alias"]) if entry.get("alias") else names

    # Expressions

    def expression(self, node: Json) -> Expr:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise too_deep()
        node = self._definitions.expression(node)
        convert = {
            "COLUMN_REF": self._reference,
            "CONSTANT": self._constant,
            "FUNCTION": self._function,
            "LAMBDA": self._lambda,
            "STAR": self._star,
            "WINDOW": self._over,
        }.get(checked(node), self._scalar)
        made = convert(node | {"alias": ""})
        self._depth -= 1
        return made

    def _scalar(self, node: Json) -> Expr:
        children: list[Expr] = []
        if node["type"] in ("STRUCT_EXTRACT", "ARRAY_SLICE"):  # how these are printed depends on their constants
            first, *rest = node["children"]
            parts = [self._with_holes(first, children)]
            parts += [part if _is_blank(part) else self._with_holes(part, children) for part in rest]
            outline = node | {"children": parts}
        else:
            outline = {key: self._with_holes(child, children) for key, child in node.items()}
        if "type_expr" in node:
            outline["type_expr"] = in_upper_case(node["type_expr"])
        made = self._template(selecting(outline), "SELECT (.*)", children)
        made.meta.update(kind=node["type"], function=node.get("function_name", "").lower())
        if "type_expr" in node:
            made.meta["written_type"] = json.dumps(
                stripped(node["type_expr"], "query_location", "query_location_length")
            )
        if "index" in node:
            made.meta["index"] = node["index"]
        return made

    def _constant(self, node: Json) -> Expr:
        if node["literal"]["kind"] == "INTEGER":
            return exp.Literal(this=node["literal"]["text"], is_string=False)
        return exp.Null() if node["literal"]["kind"] == "NULL_LITERAL" else self._scalar(node)

    def _reference(self, node: Json) -> Expr:
        root, *rest = node["column_names"]
        if fold(root) in self._lambda_parameters:
            return tree.scalar(".".join(map(ident, [_parameter_name(root), *rest])))
        return tree.fields(tree.column(root), rest)

    def _lambda(self, node: Json) -> Expr:
        """Convert a lambda. Its parameters are renamed, so that they hide no name that the planner puts into its body."""
        if "ARROW" in node.get("syntax_type", "ARROW"):  # the JSON operator
            return self._scalar(node)
        written = [each["expression"] for each in node["lhs"].get("arguments", [])] or [node["lhs"]]
        names, outer = [fold(each["column_names"][0]) for each in written], self._lambda_parameters
        self._lambda_parameters |= set(names)
        body = self.expression(node["expr"])
        self._lambda_parameters = outer
        return tree.scalar(f"(lambda {', '.join(ident(_parameter_name(name)) for name in names)}: {tree.hole()})", body)

    def _star(self, node: Json) -> Expr:
        inner = node["expr"] if node.get("expr", {}).get("class") == "STAR" else node
        children: list[Expr] = []
        outline = inner | {"replace_list": self._with_holes(inner.get("replace_list", []), children)}
        outline = outline if inner is node else node | {"expr": outline}
        star = self._template(selecting(outline), "SELECT (.*)", children, exp.Star())
        unrenamed = selecting(stripped(outline, "rename_list"))
        self._print(unrenamed, "SELECT (.*)", lambda text: star.meta.update(plain=filled(text, lambda _: "NULL")))
        excluded = [("", name) for name in inner.get("exclude_list", [])]
        excluded += [(each.get("table", ""), each["column"]) for each in inner.get("qualified_exclude_list", [])]
        star.meta["details"] = tree.StarDetails(
            table=inner.get("relation_name", ""),
            is_columns=bool(node.get("columns")),
            is_all="expr" not in inner,
            excluded=tuple(excluded),
            replaced=tuple(entry["key"] for entry in inner.get("replace_list", [])),
            renames="rename_list" in inner,
        )
        return star

    def _function(self, node: Json) -> Expr:
        *qualifier, name = node["qualified_name"]["path"]
        is_users = not catalog.lookup(name.lower()) and name.lower() in self._users_functions()
        is_aggregate = not is_users and factory.resolve(name) is not None
        is_method = qualifier and qualifier[-1] not in ("main", "system", "pg_catalog")
        if is_method and (is_aggregate or not self._has_schemas or fold(qualifier[0]) in self._lambda_parameters):
            arguments = [{"expression": column_ref("") | {"column_names": qualifier}}, *node.get("arguments", [])]
            node = node | {"qualified_name": {"path": [name]}, "schema": "", "catalog": "", "arguments": arguments}
        if is_aggregate:
            return self._call(node, node.get("filter"), node["order_bys"].get("orders", []))
        if name.lower() in _NAMING:
            node = node | {
                "arguments": [_with_field_name(each, i, name) for i, each in enumerate(node.get("arguments", []))]
            }
        return self._scalar(node)

    def _call(self, node: Json, condition: Json | None, orders: list[Json]) -> tree.Call:
        call = tree.Call(this=node["function_name"].lower())
        call.set("filter", condition and self.expression(condition))
        call.set("order", self._order(orders))
        arguments = [self._argument(argument) for argument in node.get("arguments", [])]
        if arguments and tree.function_name(arguments[0]) == PARAMETERS:
            call.set("parameters", exp.Tuple(expressions=arguments.pop(0).expressions))
        call.set("expressions", arguments)
        for flag in ("distinct", "ignore_nulls", "export_state"):
            call.set(flag, node.get(flag))
        return call

    def _argument(self, argument: Json) -> Expr:
        node = self.expression(argument["expression"])
        return tree.scalar(f"{ident(argument['name'])} := {tree.hole()}", node) if argument.get("name") else node

    def _over(self, node: Json) -> exp.Window:
        over = exp.Window(partition_by=[self.expression(key) for key in node.get("partitions", [])])
        over.set("order", self._order(node.get("orders", [])))
        children: list[Expr] = []
        frame = {key: node[key] for key in ("start", "end", "start_expr", "end_expr", "exclude_clause") if key in node}
        counting = {
            "class": "WINDOW",
            "type": "WINDOW_AGGREGATE",
            "function_name": "count",
            "qualified_name": {"path": ["count"]},
        }
        framed = selecting(counting | self._with_holes(frame, children))
        over.set("spec", self._template(framed, r"SELECT count\(\) OVER \((.*)\)", children))
        over.set("this", self._call(node, node.get("filter_expr"), node.get("arg_orders", [])))
        over.meta.update(
            frame=tree.Frame(node["start"], node["end"], node.get("exclude_clause", "")), site=len(self._unprinted)
        )
        return over


def _alias_of(table: Json) -> str:
    return str(table.get("alias") or table.get("table_name", ""))


def _parameter_name(name: str) -> str:
    return f"__lambda_{fold(name)}"


def _is_blank(part: Json) -> bool:
    """Return whether a node is a field's name, or the empty list that stands for a slice's missing bound."""
    return part["class"] == "CONSTANT" or (part.get("function_name") == "list_value" and "arguments" not in part)


def _with_field_name(argument: Json, number: int, function: str) -> Json:
    """Name a field outright, as the column that it is named for may be replaced by another."""
    given = argument["expression"]
    is_target = number == 0 and function.lower() in ("struct_insert", "struct_update")
    if argument.get("name") or given["class"] != "COLUMN_REF" or is_target:
        return argument
    return {"name": given["column_names"][-1], "expression": given | {"alias": given["column_names"][-1]}}
