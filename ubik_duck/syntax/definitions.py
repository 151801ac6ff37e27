"""Macros, types, variables and the settings that change what SQL means, written out in the tree wherever they apply.

The planner so sees through them, and a step's fingerprint changes with a definition that it uses.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..duck.quoting import commas, fold
from ..errors import UbikError, unsupported
from .serialized import Json, column_ref, expression_json

Path = tuple[str, ...]  # a name with its schema, if it has one, in lower case
_WAYS = {"ASC": "ASCENDING", "DESC": "DESCENDING"}
_NULLS = {  # for each setting, where NULLs go in an ascending order and in a descending one
    "NULLS_FIRST": ("NULLS FIRST", "NULLS FIRST"),
    "NULLS_LAST": ("NULLS LAST", "NULLS LAST"),
    "SQLITE": ("NULLS FIRST", "NULLS LAST"),
    "POSTGRES": ("NULLS LAST", "NULLS FIRST"),
}
_SORTING = {"list_sort": 3, "array_sort": 3, "list_grade_up": 3, "array_grade_up": 3, "list_reverse_sort": 2}
WRITTEN_OUT = {"default_order": "ASC", "default_null_order": "NULLS_LAST", "integer_division": "false"}  # the defaults


class Parameter(NamedTuple):
    name: str
    type: Json | None
    default: Json | None


class Macro(NamedTuple):
    """One overload."""

    parameters: Sequence[Parameter]
    body: Json  # an expression, or for a table macro a query

    def applied(self, arguments: Sequence[Json]) -> Json | None:
        """Return the body with a call's arguments in it, or None if they do not fit."""
        names, unnamed = [each.name for each in self.parameters], [each for each in arguments if "name" not in each]
        given = {name: each["expression"] for name, each in zip(names, unnamed, strict=False)}
        given |= {fold(each["name"]): each["expression"] for each in arguments if "name" in each}
        values = {each.name: given.get(each.name, each.default) for each in self.parameters}
        if len(given) < len(arguments) or given.keys() - values.keys() or None in values.values():
            return None
        for name, kind, _ in self.parameters:
            if kind:
                values[name] = {"class": "CAST", "type": "OPERATOR_CAST", "child": values[name], "type_expr": kind}
        return dict(_substituted(self.body, values))


@dataclass
class Definitions:
    macros: dict[Path, Sequence[Macro]] = field(default_factory=dict)
    table_macros: dict[Path, Sequence[Macro]] = field(default_factory=dict)
    types: dict[Path, Json] = field(default_factory=dict)
    variables: dict[str, Json] = field(default_factory=dict)  # and parameters, by $ and their name or number
    settings: dict[str, str] = field(default_factory=lambda: dict(WRITTEN_OUT))

    def names_itself(self, path: Path) -> bool:
        """Return whether a macro calls itself, through any others."""
        pending, seen = [path], set[Path]()
        while pending:
            bodies = [
                each.body for defined in (self.macros, self.table_macros) for each in defined.get(pending[-1], ())
            ]
            called = {_path(node) for node in walk(bodies) if node.get("class") == "FUNCTION"} - seen
            pending[-1:], seen = called, seen | called
        return path in seen

    def parsed(self, whole: Json) -> Json:
        """Return a tree as DuckDB's parser would have made it under the settings."""
        for node in walk(whole) if self.settings["integer_division"] == "true" else ():
            if node.get("function_name") == "/":
                node |= {"function_name": "//", "qualified_name": {"path": ["//"]}}
        return whole

    def expression(self, node: Json) -> Json:
        """Return an expression whose outermost node uses no definition."""
        if node["class"] == "CAST":
            return node | {"type_expr": self.type(node["type_expr"])}
        if node["class"] == "PARAMETER" and (name := f"${fold(node['identifier'])}") in self.variables:
            return self.expression(self.variables[name])
        if node["class"] != "FUNCTION":
            return node
        path, arguments = _path(node), node.get("arguments", [])
        if path == ("getvariable",) and (name := fold(_text(arguments))) in self.variables:
            return self.expression(self.variables[name])
        if path == ("getvariable",) and any(each["expression"]["class"] != "CONSTANT" for each in arguments):
            raise unsupported(
                "A stream cannot read a variable whose name is computed.", "Write the name in single quotes."
            )
        if len(arguments) < _SORTING.get(path[-1], 0) and any(
            self.settings[name] != WRITTEN_OUT[name] for name in ("default_order", "default_null_order")
        ):
            message = f"{path[-1]} would not follow default_order and default_null_order."
            raise unsupported(message, "Give it the order and the place of NULLs as arguments.")
        if not (found := _named(self.macros, path)) and path[0] != "system" and (found := self.macros.get(path[-1:])):
            arguments = [{"expression": column_ref("") | {"column_names": [*path[:-1]]}}, *arguments]  # as in x.f()
        if not found:
            return node
        if node.get("distinct") or node.get("filter") or node["order_bys"].get("orders"):
            hint = "Put it on the aggregate inside the macro."
            raise UbikError("BIND_ERROR", f"The macro {path[-1]} takes no DISTINCT, FILTER or ORDER BY.", hint)
        body = self.expression(_applied(found, path, arguments))
        is_number = body["class"] == "CONSTANT" and str(body["literal"].get("kind")) == "INTEGER"
        return _with(expression_json("+x"), x=body) if is_number else body  # which is no column's number in ORDER BY

    def table(self, node: Json) -> Json:
        """Return a table, as a subquery if it calls a macro."""
        call = node.get("function")
        if not (call and (found := _named(self.table_macros, path := _path(call)))):
            return node
        if bare := next(filter(_is_bare_column, walk(call.get("arguments"))), None):
            message = f"In the table macro {path[-1]}, {bare['column_names'][0]} could mean a column of its own query."
            raise UbikError("BIND_ERROR", message, "Put its table's name before it.")
        kept = {key: node[key] for key in ("column_name_alias", "sample") if key in node}
        query = {"node": _applied(found, path, call.get("arguments", []))}
        return kept | {"type": "SUBQUERY", "subquery": query, "alias": node.get("alias", path[-1])}

    def type(self, node: Json) -> Json:
        if node.get("class") != "TYPE":
            return node
        if found := _named(self.types, _path(node)):
            return found | {"alias": node.get("alias", "")}
        return node | {"children": list(map(self.type, node["children"]))} if "children" in node else node

    def ordered(self, term: Json) -> Json:
        """Return a term of ORDER BY, with what it leaves to a setting that is not DuckDB's default."""
        way, nulls = self.settings["default_order"], self.settings["default_null_order"]
        if term["type"] == "ORDER_DEFAULT" and way != WRITTEN_OUT["default_order"]:
            term = term | {"type": _WAYS[way]}
        if term["null_order"] == "ORDER_DEFAULT" and nulls != WRITTEN_OUT["default_null_order"]:
            term = term | {"null_order": _NULLS[nulls][term["type"] == "DESCENDING"]}
        return term


def walk(part: Any) -> Iterator[Json]:
    """Yield every node of a tree."""
    if isinstance(part, dict):
        yield part
    for child in part.values() if isinstance(part, dict) else part if isinstance(part, list) else ():
        yield from walk(child)


def type_json(sql: str) -> Json:
    return dict(expression_json(f"NULL::{sql}")["type_expr"])


def _path(node: Json) -> Path:
    return tuple(map(fold, node["qualified_name"]["path"]))


def _named(defined: Mapping[Path, Any], path: Path) -> Any:
    return defined.get(path) or (path[0] == "main" and defined.get(path[1:]))


def _text(arguments: Sequence[Json]) -> str:
    return str(arguments[0]["expression"].get("literal", {}).get("text", "")) if arguments else ""


def _applied(overloads: Sequence[Macro], path: Path, arguments: Sequence[Json]) -> Json:
    fitting = [body for macro in overloads if (body := macro.applied(arguments))]
    if len(fitting) > 1:
        message = f"The macro {path[-1]} has several overloads for {len(arguments)} argument(s)."
        raise unsupported(message, "Give each a name of its own.")
    if not fitting:
        forms = (f"{path[-1]}({commas(each.name for each in macro.parameters)})" for macro in overloads)
        raise UbikError("BIND_ERROR", f"The macro {path[-1]} does not take these arguments.", f"Call {commas(forms)}.")
    return fitting[0]


def _is_bare_column(node: Json) -> bool:
    return node.get("class") == "COLUMN_REF" and len(node["column_names"]) == 1


def _with(template: Any, /, **values: Json) -> Any:
    return _substituted(template, values, is_safe=True)


def _substituted(part: Any, values: Mapping[str, Any], *, is_safe: bool = False) -> Any:
    """Return a part of a macro's body with an argument in the place of each parameter.

    Unless that `is_safe`, an argument's columns are kept from the names that the body's subqueries bring in.
    """
    if isinstance(part, list):
        return [_substituted(child, values, is_safe=is_safe) for child in part]
    if not isinstance(part, dict):
        return part
    if part.get("class") == "COLUMN_REF" and fold(part["column_names"][0]) in values:
        name, *fields = part["column_names"]
        value = values[fold(name)] | {"alias": ""}
        for each in fields:
            text = {"class": "CONSTANT", "type": "VALUE_CONSTANT", "literal": {"kind": "STRING", "text": each}}
            value = {"class": "OPERATOR", "type": "STRUCT_EXTRACT", "children": [value, text]}
        return value | {"alias": part.get("alias", "")}
    if part.get("class") == "LAMBDA" and "ARROW" not in part.get("syntax_type", "ARROW"):
        own, taken = _names_in(part["lhs"]), _names_in(list(values.values()))
        values = {**values, **{name: column_ref(_unused(name, taken | _names_in(part))) for name in own}}
    elif part.get("class") == "SUBQUERY" and not is_safe:
        return _with_arguments_outside(part, values)
    return {key: _substituted(child, values, is_safe=is_safe) for key, child in part.items()}


def _with_arguments_outside(subquery: Json, values: Mapping[str, Any]) -> Json:
    """Return a subquery of a macro's body within another, which evaluates the arguments that have columns."""
    names = [name for name in sorted(values.keys() & _names_in(subquery["subquery"])) if _names_in(values[name])]
    stand_ins = {
        name: _unused(f"__ubik_{number}", _names_in(list(values.values()))) for number, name in enumerate(names)
    }
    inner = _with(subquery, **{**values, **{name: column_ref(each) for name, each in stand_ins.items()}})
    if not names:
        return dict(inner)
    outer = expression_json(f"SELECT body FROM (SELECT {commas(f'{each} AS {each}' for each in stand_ins.values())})")
    return _with(outer, body=inner, **{each: values[name] for name, each in stand_ins.items()}) | {
        "alias": subquery.get("alias", "")
    }


def _names_in(part: Any) -> set[str]:
    return {fold(node["column_names"][0]) for node in walk(part) if node.get("class") == "COLUMN_REF"}


def _unused(name: str, taken: set[str]) -> str:
    return _unused(f"{name}_", taken) if name in taken else name
