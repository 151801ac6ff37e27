"""The planner's tree: sqlglot's nodes, around scalars that stay in DuckDB's words.

Queries, joins, tables, columns and OVER are sqlglot's usual nodes. Its dialect of DuckDB would change the meaning
of some scalars, so a scalar is an `Anonymous` node: text that DuckDB printed, with a hole for each child.
An aggregate or analytic call is an `AnonymousAggFunc`. Two nodes are equal if they are the same expression.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from sqlglot import ErrorLevel, exp

from ..duck.quoting import commas, fold, ident, literal

Expr = exp.Expr
Call = exp.AnonymousAggFunc  # besides a name and arguments: parameters, distinct, order, filter and the like

SAME_VALUE = "same value"
_MARK = "\0"
_UNNESTING = ("unnest", "unlist", "generate_subscripts", "regexp_split_to_table")


@dataclass(frozen=True)
class StarDetails:
    """What `*` or COLUMNS(...) was written with. The node's children are the replacements."""

    table: str
    is_columns: bool
    is_all: bool  # it has no pattern, list or lambda
    excluded: tuple[tuple[str, str], ...]  # each table, if one is named, and column
    replaced: tuple[str, ...]
    renames: bool


@dataclass(frozen=True)
class Frame:
    """Of an OVER, in DuckDB's words: EXPR_PRECEDING_ROWS, CURRENT_ROW_RANGE, TIES and so on."""

    start: str
    end: str
    excluded: str


@dataclass(frozen=True)
class PivotColumn:
    keys: list[Expr]  # what PIVOT compares with the entries
    entries: list[Expr]  # each a value, or for UNPIVOT a column, or a row of those; perhaps with an alias
    names: list[str]  # of UNPIVOT's column of names


@dataclass(frozen=True)
class Pivot:
    """What a PIVOT or an UNPIVOT was written with."""

    source: Expr
    joins: list[exp.Join]
    columns: list[PivotColumn]
    aggregates: list[Expr]
    groups: list[str]
    values: list[str]  # UNPIVOT's columns of values
    keeps_nulls: bool
    column_names: list[str]  # after its alias


def hole(number: int = 0) -> str:
    return f"{_MARK}{number}{_MARK}"


def scalar(text: str, *children: Expr) -> exp.Anonymous:
    return exp.Anonymous(this=identifier(text), expressions=list(children))


def all_of(conditions: Sequence[Expr]) -> Expr:
    if len(conditions) == 1:
        return conditions[0].copy()
    text = " AND ".join(map(hole, range(len(conditions))))
    return _of_kind("CONJUNCTION_AND", f"({text or 'true'})", conditions)


def compared(operator: str, left: Expr, right: Expr) -> Expr:
    """Return a comparison by = or >=."""
    kind = {"=": "COMPARE_EQUAL", ">=": "COMPARE_GREATERTHANOREQUALTO"}[operator]
    return _of_kind(kind, f"({hole(0)} {operator} {hole(1)})", [left, right])


def coalesce(first: Expr, second: Expr) -> Expr:
    return _of_kind("OPERATOR_COALESCE", f"COALESCE({hole(0)}, {hole(1)})", [first, second])


def written_cast(node: Expr, kind: str) -> Expr:
    """Return a cast as the parser gives one."""
    return _of_kind("OPERATOR_CAST", f"CAST({hole()} AS {kind})", [node])


def cast(node: Expr, kind: str) -> Expr:
    """Return a cast of the planner's own, which leaves the value what it was."""
    return standing_for(SAME_VALUE, f"({hole()})::{kind}", node.copy())


def standing_for(operation: str, text: str, *children: Expr) -> Expr:
    """Return a scalar of the planner's own. Its text may vary with types and releases, and its `operation` does not."""
    node = scalar(text, *children)
    node.meta["operation"] = operation
    return node


def operation(node: Expr) -> str | None:
    """Return what a scalar of the planner's own stands for."""
    found: str | None = node.meta_get("operation")
    return found


def _of_kind(kind: str, text: str, children: Sequence[Expr]) -> Expr:
    node = scalar(text, *(child.copy() for child in children))
    node.meta["kind"] = kind
    return node


def identifier(name: str) -> exp.Identifier:
    return exp.Identifier(this=name, quoted=True)


def column(name: str, table: str = "") -> exp.Column:
    return exp.Column(this=identifier(name), table=identifier(table) if table else None)


def fields(node: Expr, names: Iterable[str]) -> Expr:
    for name in names:
        node = exp.Dot(this=node, expression=identifier(name))
    return node


def named(node: Expr, name: str) -> exp.Alias:
    return exp.Alias(this=node.unalias().copy(), alias=identifier(name))


def table_alias(name: str, columns: Iterable[str] = ()) -> exp.TableAlias:
    return exp.TableAlias(this=identifier(name), columns=[identifier(each) for each in columns])


def table(name: str) -> exp.Table:
    return exp.Table(this=identifier(name))


def table_name(source: Expr) -> str:
    """Return the name that qualifies a table's columns, if it has one."""
    if source.alias or not isinstance(source, exp.Table):
        return source.alias
    if isinstance(source.this, exp.Identifier):
        return source.name
    return str(source.meta_get("alias", function_name(source.this)))


def select(items: Iterable[Expr], source: Expr) -> exp.Select:
    return exp.Select(expressions=list(items), from_=exp.From(this=source))


def ascending(node: Expr) -> exp.Ordered:
    return exp.Ordered(this=node.copy())


def direction(order: Expr) -> str:
    return f"{'DESC' if order.args.get('desc') else 'ASC'} NULLS {'FIRST' if order.args.get('nulls_first') else 'LAST'}"


def orders(node: Expr) -> list[Expr]:
    """Return the terms of the ORDER BY of a query, a call or an OVER."""
    return list(order.expressions) if (order := node.args.get("order")) else []


def set_orders(node: Expr, terms: Sequence[Expr]) -> None:
    node.set("order", exp.Order(expressions=list(terms)) if terms else None)


def kind(node: Expr) -> str:
    """Return DuckDB's word for a scalar's form, such as COMPARE_EQUAL or OPERATOR_CAST."""
    return str(node.meta_get("kind", ""))


def cast_type(node: Expr) -> str:
    """Return the type that a node casts to, as it is written, if it is a cast."""
    return node.name.rpartition(" AS ")[2].rstrip(")").strip('"') if kind(node) == "OPERATOR_CAST" else ""


def function_name(node: Expr) -> str:
    return str(node.this if isinstance(node, Call) else node.meta_get("function", ""))


def conjuncts(condition: Expr | None) -> list[Expr]:
    """Return the terms that AND joins in a condition, a WHERE or a QUALIFY. One that is absent has none."""
    if condition is None:
        return []
    if isinstance(condition, exp.Where | exp.Qualify):
        return conjuncts(condition.this)
    return list(condition.expressions) if kind(condition) == "CONJUNCTION_AND" else [condition]


def is_unnest(node: Expr) -> bool:
    return function_name(node) in _UNNESTING


def is_expanding_star(node: Expr) -> bool:
    """Return whether a node is a star that stands for columns, unlike the one in countIf(*, c)."""
    return isinstance(node, exp.Star) and (node.meta["details"].is_columns or not isinstance(node.parent, Call))


def integer(node: Expr) -> int | None:
    return int(node.this) if isinstance(node, exp.Literal) else None


def is_reference(node: Expr) -> bool:
    """Return whether a node is a whole dotted name, and not the start of a longer one."""
    return bool(path(node)) and not isinstance(node.parent, exp.Dot)


def path(node: Expr) -> list[str]:
    """Return the parts of a dotted name, or none if it is something else."""
    if isinstance(node, exp.Dot):
        return [*root, node.expression.name] if (root := path(node.this)) else []
    return [part.name for part in node.parts] if isinstance(node, exp.Column) else []


def bare_name(node: Expr) -> str:
    return fold(node.name) if isinstance(node, exp.Column) and not node.table else ""


def local(*roots: Expr | None) -> Iterator[Expr]:
    """Yield every node, parents first, less those inside subqueries."""
    for root in roots:
        if root is not None:
            yield from root.dfs(prune=lambda node: isinstance(node, exp.Query))


def holds(outer: Expr | None, node: Expr) -> bool:
    """Return whether a node is another, or is within it."""
    return node is outer or (node.parent is not None and holds(outer, node.parent))


def enclosing(node: Expr) -> list[exp.Select]:
    """Return the SELECTs around a node, the innermost first."""
    select = node.parent_select
    return [] if select is None else [select, *enclosing(select)]


def after_grouping(query: Expr) -> list[Expr]:
    """Return the clauses of a SELECT that can hold an aggregate or an OVER."""
    clauses = (query.args.get(name) for name in ("having", "qualify", "distinct", "order"))
    return [*query.expressions, *(clause for clause in clauses if clause is not None)]


def rewrite(node: Expr, rule: Callable[[Expr], Expr | None]) -> Expr:
    """Return a copy in which each outermost node that the rule answers for is replaced."""
    return node.transform(lambda part: part if (new := rule(part)) is None else new)


def sql(node: Expr) -> str:
    """Return the text that DuckDB runs."""
    if isinstance(node, exp.Anonymous | exp.Star):
        return filled(node.this.this, [sql(child) for child in node.expressions])
    if isinstance(node, exp.Identifier):
        return node.name if re.fullmatch(r"__[a-z0-9_]+", node.name) else ident(node.name)
    if isinstance(node, exp.Column):
        return ".".join(map(sql, node.parts))
    if isinstance(node, exp.Dot):
        return f"{sql(node.this) if path(node) else f'({sql(node.this)})'}.{sql(node.expression)}"
    if isinstance(node, exp.Ordered):  # left unsaid, the way and the place of NULLs are the connection's to choose
        way = {True: " DESC", False: " ASC", None: ""}[node.args.get("desc")]
        nulls = {True: " NULLS FIRST", False: " NULLS LAST", None: ""}[node.args.get("nulls_first")]
        return sql(node.this) + way + nulls
    return _call_sql(node) if isinstance(node, Call) else _generated(node)


def filled(text: str, children: Sequence[str]) -> str:
    return "".join(children[int(piece)] if i % 2 else piece for i, piece in enumerate(text.split(_MARK)))


def _call_sql(call: Expr) -> str:
    clauses = [
        "DISTINCT" if call.args.get("distinct") else "",
        commas(map(sql, call.expressions)),
        f"ORDER BY {commas(map(sql, orders(call)))}" if orders(call) else "",
        "IGNORE NULLS" if call.args.get("ignore_nulls") else "",
    ]
    text = ident(call.this)
    if (parameters := call.args.get("parameters")) is not None:
        text += f"({commas(map(sql, parameters.expressions))})"
    text += f"({' '.join(filter(None, clauses))})"
    if condition := call.args.get("filter"):
        text += f" FILTER (WHERE {sql(condition)})"
    return f"{text} EXPORT_STATE" if call.args.get("export_state") else text


_PRINTED_HERE = (exp.Anonymous, exp.Star, exp.Identifier, exp.Column, exp.Dot, exp.Ordered, Call)


def _generated(node: Expr) -> str:
    node = node.copy()
    for part in reversed(list(node.dfs(prune=lambda each: isinstance(each, _PRINTED_HERE)))):
        if isinstance(part, _PRINTED_HERE):
            part.replace(exp.Var(this=sql(part)))
        elif isinstance(part, exp.Group) and (sets := part.meta_get("sets")):
            tuples = [exp.Tuple(expressions=[part.expressions[i].copy() for i in members]) for members in sets]
            part.set("grouping_sets", [exp.GroupingSets(expressions=tuples)])
            part.set("expressions", None)
        elif isinstance(part, exp.Select) and (sample := part.args.pop("sample", None)):
            qualify = part.args.get("qualify")  # DuckDB wants the sample right after this
            part.set("qualify", exp.Var(this=f"{f' {qualify.sql()}' if qualify else ''} {sample.name}"))
    return node.sql(copy=False, unsupported_level=ErrorLevel.RAISE)


def readable(node: Expr, own_table: str = "") -> str:
    """Return an expression for people: with few quotes, and with the letter case of a JSON key in a literal."""

    def rule(part: Expr) -> Expr | None:
        if isinstance(part, exp.Dot) and part.meta_get("is_exact"):
            return scalar(f"{readable(part.this, own_table)}[{literal(part.expression.name)}]")
        if isinstance(part, exp.Column) and part.table == own_table:
            return scalar(_spelled(part.name))
        if isinstance(part, exp.Dot):
            return scalar(f"{readable(part.this, own_table)}.{_spelled(part.expression.name)}")
        return None

    return re.sub(r'^"(\w+)"\(', r"\1(", sql(rewrite(node, rule)))


def _spelled(name: str) -> str:
    return name if name.isidentifier() else ident(name)
