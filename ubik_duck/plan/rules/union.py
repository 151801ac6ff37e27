"""UNION, INTERSECT and EXCEPT. Each is a UNION ALL, and then SELECTs that count each row's copies if they must."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sqlglot import exp

from ...duck import datatypes
from ...duck.quoting import commas, fold, ident, unique
from ...operators import union
from ...operators.columns import ORDER, key_names
from ...operators.timeliness import Timeliness
from ...syntax import relations, tree
from ...syntax.clauses import refuse_collation
from ...syntax.describe import Columns, Describer
from ...syntax.parse import parse
from ...syntax.scope import bound_column
from ...syntax.tree import Expr
from .. import exchange
from ..flow import Flow, Lowering
from ..lineage import Lineage
from ..names import fingerprint
from ..node import Arrivals, Block, Node, Properties
from ..properties import Column, EventTime, Upsert
from .arrange import Arrangement

_SIDE = "__ubik_side"
_ON_LEFT, _ON_RIGHT = "count(*) FILTER (side = 0)", "count(*) FILTER (side = 1)"
_COPIES = {exp.Intersect: f"least({_ON_LEFT}, {_ON_RIGHT})", exp.Except: f"{_ON_LEFT} - {_ON_RIGHT}"}
_HAS_COPY = {exp.Intersect: "min(side) < max(side)", exp.Except: "max(side) = 0"}


@dataclass(frozen=True, eq=False, kw_only=True)
class Union(Node):
    """The rows of all sides, as c0, c1 and so on. For INTERSECT and EXCEPT each also has its `side`."""

    names: tuple[str, ...]  # that the operation gives the columns

    @staticmethod
    def of(operation: exp.SetOperation, sides: Sequence[Node], describer: Describer) -> Union:
        given, word = [side.properties for side in sides], operation.key.upper()
        refuse_collation(any(each.is_collated for each in given))
        described = (
            f"SELECT {commas(f'{datatypes.null(kind)} AS {ident(name)}' for name, kind in each.typed)}"
            for each in given
        )
        result = describer.columns(f" UNION ALL{' BY NAME' if operation.args.get('by_name') else ''} ".join(described))
        reads = tuple(
            _aligned(operation, Block.over(side, _SIDE, describer), number, result) for number, side in enumerate(sides)
        )
        on_workers = all(each.arrivals and each.arrivals.on_workers for each in given)
        types = [kind if on_workers else datatypes.parse(datatypes.as_kept(kind)) for _, kind in result]
        columns = tuple(
            Column(
                items[0].alias,
                kind,
                Lineage.of("union", *map(Block.lineage, reads, (each.this for each in items)), is_strict=True),
            )
            for *items, kind in zip(
                *(block.items for block in reads), [*types, datatypes.parse("INTEGER")], strict=False
            )
        )
        properties = Properties(
            columns=columns,
            rows=Lineage.of("union", *(each.rows for each in given)),
            flush_only=next(filter(None, (each.flush_only for each in given)), None),
        )
        if any(each.upsert for each in given):
            keys = enumerate(block.given.upsert or _arrangement(block).upsert for block in reads)
            key = (
                Lineage.of("side"),
                *(Lineage.of(f"of side {number}", part) for number, each in keys for part in each.key),
            )
            properties = replace(properties, upsert=Upsert(key), blocking=f"{word} of a changing result")
        else:
            time, arrivals = EventTime.merged((each.time for each in given), None), Arrivals(None, on_workers)
            properties = replace(properties, time=time, arrivals=arrivals, blocking="" if word == "UNION" else word)
        return Union(reads=reads, properties=properties, names=tuple(name for name, _ in result))

    def lateness(self, later: Timeliness | None) -> Sequence[Timeliness | None]:
        arrivals = self.properties.arrivals
        if not (later and arrivals):
            return [None] * len(self.reads)
        by_row = Timeliness.by_row(needs_time=later.needs_time)  # the driver knows no row's watermark
        return [later if arrivals.on_workers else by_row] * len(self.reads)

    def lower(self, inputs: Sequence[Flow], lowering: Lowering) -> Flow:
        orders = list(map(exchange.order_of, inputs, self.reads))
        types = [
            block.reading(flow.name).types([tree.scalar(sql)])[0]
            for flow, block, sql in zip(inputs, self.reads, orders, strict=True)
        ]
        flows = [
            exchange.feed(flow, lowering, block, _order(types, number, orders[number]))
            for number, (flow, block) in enumerate(zip(inputs, self.reads, strict=True))
        ]
        if not (self.properties.arrivals and self.properties.arrivals.on_workers):
            flows = [exchange.to_driver(flow, lowering, lowering.lateness) for flow in flows]
        if upsert := self.properties.upsert:
            return self._keyed(flows, lowering).keyed(upsert.key)
        identity = fingerprint([self.properties.rows], Lineage.of("union"))
        operator = union.Union(
            name=lowering.names.new("union", identity), inputs=tuple(flow.name for flow in flows), fingerprint=identity
        )
        return lowering.flow(operator, lowering.describer.columns(str(operator.partial().rows)), *flows)

    def _keyed(self, flows: Sequence[Flow], lowering: Lowering) -> Flow:
        """Return the union of sides that change. One that only appends is arranged, so that all its rows are at hand."""
        flows = [
            flow if block.given.upsert else _arrangement(block).lower(flow, lowering)
            for flow, block in zip(flows, self.reads, strict=True)
        ]
        parts = [(number, name) for number, flow in enumerate(flows) for name in flow.key]

        def widened(side: int) -> str:
            values = (name if owner == side else datatypes.null(flows[owner].types[name]) for owner, name in parts)
            return commas(map("{} AS {}".format, [side, *values], key_names(len(parts) + 1)))

        operator = union.KeyedUnion(
            name=lowering.names.new("union"),
            inputs=tuple(flow.name for flow in flows),
            columns=commas(self.properties.by_name, [ORDER]),
            keys=tuple(map(widened, range(len(flows)))),
        )
        return lowering.flow(
            operator, lowering.describer.columns(" UNION ALL ".join(operator.selects().values())), *flows
        )


def sides_of(operation: exp.SetOperation) -> list[exp.Query]:
    """Return an operation's sides. The parser gives `a UNION b UNION c` in pairs, and this gives all three."""
    first = operation.this
    is_union = isinstance(first, exp.Union) and isinstance(operation, exp.Union)
    return [*(sides_of(first) if is_union else [first.unnest()]), operation.expression.unnest()]


def _aligned(operation: exp.SetOperation, block: Block, number: int, result: Columns) -> Block:
    """Return a block of a side's columns, in the result's order and types."""
    own = {fold(name): name for name in block.columns}
    names = [own.get(fold(name)) for name, _ in result] if operation.args.get("by_name") else block.columns
    items = []
    for i, (name, (_, kind)) in enumerate(zip(names, result, strict=True)):
        value: Expr = bound_column(block.table, name) if name else exp.Null()
        is_typed = datatypes.is_unknown(kind) or (name and str(block.given.by_name[name].type) == str(kind))
        items.append(tree.named(value if is_typed else tree.cast(value, str(kind)), f"c{i}"))
    return block.selecting(
        items if isinstance(operation, exp.Union) else [*items, tree.named(exp.Literal.number(number), "side")]
    )


def _arrangement(block: Block) -> Arrangement:
    """Return the arrangement of a side by all its columns."""
    columns = {column.name: replace(column, label=column.name) for column in block.output()}
    keys = tuple((bound_column(_SIDE, name), column) for name, column in columns.items())
    return Arrangement(block.rows, columns, _SIDE, keys, is_derived=False)


def _order(types: Sequence[datatypes.Type], side: int, own: str) -> str:
    """Return SQL for the order of a side's rows. As in DuckDB, all of them come before the next side's."""
    parts = (f"o{number} := {own if number == side else datatypes.null(kind)}" for number, kind in enumerate(types))
    return f"struct_pack(side := {side}, {commas(parts)})"


def finishing_selects(operation: exp.SetOperation, names: Sequence[str]) -> list[exp.Select]:
    """Return the SELECTs that make an operation's result of a `Union`'s rows, innermost first."""
    columns, kind = commas(f"c{i}" for i in range(len(names))), type(operation)
    named = commas(f"c{i} AS {ident(name)}" for i, name in enumerate(names))
    if kind is exp.Union:
        texts = [f"SELECT {'DISTINCT ' if operation.args['distinct'] else ''}{named} FROM t"]
    elif operation.args["distinct"]:
        texts = [f"SELECT {named} FROM t GROUP BY {columns} HAVING {_HAS_COPY[kind]}"]
    else:
        texts = [
            f"SELECT {columns}, {_COPIES[kind]} AS copies FROM t GROUP BY {columns}",
            f"SELECT {named} FROM t, range(copies)",
        ]
    modifiers = {clause: node for clause in ("order", "limit", "offset") if (node := operation.args.get(clause))}
    if modifiers:  # these know the columns by the result's names alone
        kept = (f"{ident(own)} AS {ident(name)}" for own, name in zip(unique(names), names, strict=True))
        texts.append(f"SELECT {commas(kept)} FROM t")
    selects = [select for select in map(parse, texts) if isinstance(select, exp.Select)]
    for select in selects:
        select.args["from_"].set("this", relations.input_table("__ubik_sides"))
    for clause, node in modifiers.items():
        selects[-1].set(clause, node.copy())
    return selects
