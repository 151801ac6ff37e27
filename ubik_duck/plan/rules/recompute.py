"""The rule of last resort: keep a query's inputs, and have DuckDB run it again for the keys that a commit touches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sqlglot import exp

from ...duck import datatypes
from ...duck.quoting import commas, ident, unique
from ...errors import NoRule
from ...operators import arrange, recompute
from ...operators.base import Retention
from ...operators.columns import ORDER, PREFIX
from ...operators.timeliness import Timeliness
from ...syntax import calls, clock, oneoff, relations, tree, windows
from ...syntax.bind import is_own_aggregate
from ...syntax.clauses import has_collated_table, has_collation, refuse_collation
from ...syntax.describe import Describer
from ...syntax.scope import bound_column, is_bound, over_from, rebound
from ...syntax.tree import Expr
from .. import copartition, exchange, lineage
from ..flow import Flow, Lowering
from ..inputs import Inputs, visible_columns
from ..lineage import Lineage
from ..node import Block, Node, Properties
from ..properties import Column, Upsert
from .arrange import Arrangement, by_row
from .result import no_columns_yet

_ROWS = f"{PREFIX}recomputed"  # what the SELECT after it calls its rows
_KEPT = f"{PREFIX}kept"  # and what a key calls an input's
_LATER_CLAUSES = ("group", "having", "qualify", "distinct", "order")


@dataclass(frozen=True, eq=False, kw_only=True)
class Recompute(Node):
    """Any query over arranged inputs. DuckDB decorrelates it, and this only finds the keys."""

    select: exp.Select  # with a table for each input
    places: dict[int, int]  # which of `reads` each of those tables has, by its number
    arrangements: tuple[Arrangement, ...]  # for each of `reads`; one with no key is needed whole
    lead: int | None  # the table whose key is the result's
    is_row_wise: bool  # so its rows are in the order of the tables in its FROM

    @staticmethod
    def of_query(query: exp.Query, inputs: Inputs, cause: str) -> Block:
        """Return a block that gives the rows of a query, which is run in full and as it was written."""
        oneoff.keep_names(query)
        rows = tree.select([tree.scalar("*")], exp.Subquery(this=query))
        named = inputs.describer.columns(query if isinstance(query, exp.Select) else rows)
        if any(name.startswith(PREFIX) for name, _ in named):
            raise no_columns_yet()
        names = [f"c{number}" for number in range(len(named))]
        rows.args["from_"].this.set("alias", tree.table_alias(_ROWS, names))
        node = _built(rows, inputs, None, cause, labels=unique(name for name, _ in named))
        is_collated = any(has_collation(*each.expressions) for each in query.find_all(exp.Select))
        node = replace(node, properties=replace(node.properties, is_collated=is_collated))
        items = [tree.named(bound_column(_ROWS, own), name) for own, (name, _) in zip(names, named, strict=True)]
        return Block.over(node, _ROWS, inputs.describer, exp.Select(expressions=items))

    @staticmethod
    def of_rows(select: exp.Select, inputs: Inputs, cause: str) -> Block:
        """Return what is left of a bound SELECT, over a node for its FROM, its WHERE and its subqueries of each row."""
        windows.refuse_calls(select.args.get("where"))
        lifted, values = _subqueries_of_rows(select), list[Expr]()
        refuse_collation(has_collation(*lifted) or has_collated_table(select, inputs.describer.ctes))

        def rule(node: Expr) -> Expr | None:
            if not (is_bound(node) or node in lifted):
                return None
            if node not in values:
                values.append(node.copy())
            return bound_column(_ROWS, f"c{values.index(node)}")

        rest = exp.Select(expressions=[tree.rewrite(item, rule) for item in select.expressions])
        for clause in (*_LATER_CLAUSES, "limit", "offset"):
            rest.set(clause, select.args.get(clause) and tree.rewrite(select.args[clause], rule))
        rows = over_from(select, [tree.named(node, f"c{n}") for n, node in enumerate(values or [exp.Null()])])
        rows.set("where", select.args.get("where") and select.args["where"].copy())
        labels = [node.name if is_bound(node) else "a subquery" for node in values] or [""]
        node = _built(rows, inputs, copartition.of(rows, inputs.describer), cause, labels=labels, is_row_wise=True)
        return Block.over(node, _ROWS, inputs.describer, rest)

    @staticmethod
    def under(block: Block, inputs: Inputs, cause: str = "") -> Block:
        """Return a block with no subquery of a stream and no clock in its rows' clauses. With a `cause`, over a node anyway."""
        select = block.select
        of_rows = [*_from_and_where(select), *_subqueries_of_rows(select)]
        if len(relations.inputs_in(*of_rows)) > 1:
            cause = "a subquery of a stream"
        elif any(map(clock.is_read_by, of_rows)):
            cause = "a condition on the clock"
        if not cause:
            return block
        select = select.copy()
        inputs.point(relations.input_of(select), block.input)
        return Recompute.of_rows(select, inputs, cause)

    def lateness(self, later: Timeliness | None) -> Sequence[Timeliness | None]:
        return [None] * len(self.reads)

    def lower(self, inputs: Sequence[Flow], lowering: Lowering) -> Flow:
        name, has_keys = lowering.names.new("recompute"), [bool(each.keys) for each in self.arrangements]
        reads_clock = clock.is_read_by(self.select)
        is_split = bool(has_keys) and all(has_keys) and not reads_clock
        flows = [
            replace(each, split_by=None if is_split else 0).lower(flow, lowering)
            for each, flow in zip(self.arrangements, exchange.untimed(self, inputs, lowering), strict=True)
        ]
        operator = recompute.Recompute(
            name=name,
            inputs=tuple(flow.name for flow in flows),
            sides=tuple(each for flow in flows if isinstance(each := flow.operators[-1], arrange.Arrange)),
            sql=self._sql(flows, lowering.describer),
            text=self.properties.blocking,
            reads_tables=any(not each.meta_get("is_input") and each.name for each in self.select.find_all(exp.Table)),
        )
        assert self.properties.upsert
        return lowering.flow(operator, lowering.describer.columns(operator.sql), *flows).keyed(
            self.properties.upsert.key
        )

    def _sql(self, flows: Sequence[Flow], describer: Describer) -> str:
        """Return the query over the arrangements, with ORDER and the key. Only the tables of its FROM show hidden columns."""
        select, steps = self.select.copy(), {}
        ordering = [leaf for leaf in _shown_leaves(select) if leaf.meta_get("is_input")] if self.is_row_wise else []
        is_sorted = not self.is_row_wise or any(map(_follows_order, select.walk()))
        key = list(flows[self.places[self.lead]].key) if self.lead is not None else []
        for table in relations.inputs_in(select):
            number, place = table.meta["input"], self.places[table.meta["input"]]
            node = self.reads[place].input
            columns = [*map(ident, node.properties.by_name)] or [f"NULL AS {visible_columns(node)[0][0]}"]
            columns += [f"{ORDER} AS {ORDER}_{number}"] if any(table is leaf for leaf in ordering) else ()
            columns += key if number == self.lead else ()
            table.set("this", tree.identifier(step := f"{PREFIX}input_{number}"))
            steps[step] = f"SELECT {commas(columns)} FROM {flows[place].name}{f' ORDER BY {ORDER}' * is_sorted}"
        fields = commas(f"o{n} := {ORDER}_{leaf.meta['input']}" for n, leaf in enumerate(ordering))
        order = f"struct_pack({fields})" if ordering else "row_number() OVER ()"
        select.select(*map(tree.scalar, [f"{order} AS {ORDER}", *key]), copy=False)
        named = commas(f"{step} AS NOT MATERIALIZED ({sql})" for step, sql in steps.items())
        return f"WITH {named} FROM ({describer.text(select)})" if steps else describer.text(select)


def _built(
    select: exp.Select,
    inputs: Inputs,
    partitioning: copartition.Partitioning | None,
    cause: str,
    *,
    labels: Sequence[str],
    is_row_wise: bool = False,
) -> Recompute:
    describer, places, kept = inputs.describer, {}, dict[tuple[Node, Upsert], tuple[Block, Arrangement]]()
    for table in relations.inputs_in(select):
        node = inputs.node(table)
        refuse_collation(node.properties.is_collated)
        block, arrangement = _arranged(table, node, partitioning, describer)
        kept.setdefault(shared := (node, arrangement.upsert), (block, arrangement))
        places[table.meta["input"]] = list(kept).index(shared)
    reads, arrangements = tuple(block for block, _ in kept.values()), tuple(each for _, each in kept.values())

    def lineage_of(node: Expr) -> Lineage:
        return lineage.of_expression(node, lambda column: Lineage.of(tree.sql(column)), describer.ctes)

    rows = Lineage.of("recompute", *map(lineage_of, _from_and_where(select)))
    described = describer.columns(select)
    items = select.expressions if is_row_wise else [tree.column(name) for name, _ in described]
    columns = (
        Column(
            name,
            datatypes.parse(datatypes.as_kept(kind)),
            Lineage.of("of", rows, lineage_of(item.unalias())),
            label=label,
        )
        for (name, kind), item, label in zip(described, items, labels, strict=True)
    )
    lead = partitioning.lead if partitioning else None
    properties = Properties(
        columns=tuple(columns),
        rows=rows,
        upsert=Upsert(()) if lead is None else arrangements[places[lead]].upsert,
        retention=Retention.UNBOUNDED,
        blocking=cause,
        flush_only=next(filter(None, (block.given.flush_only for block in reads)), None),
    )
    return Recompute(
        reads=reads,
        properties=properties,
        select=select,
        places=places,
        arrangements=arrangements,
        lead=lead,
        is_row_wise=is_row_wise,
    )


def _arranged(
    table: exp.Table, node: Node, partitioning: copartition.Partitioning | None, describer: Describer
) -> tuple[Block, Arrangement]:
    """Return the block that feeds an input table's rows, and how they are kept."""
    given, number = node.properties, table.meta["input"]
    items = [tree.named(bound_column(_KEPT, name), name) for name in given.by_name]
    block = Block.over(node, _KEPT, describer, exp.Select(expressions=items))
    keys: list[tuple[Expr, Column]] = []
    if partitioning and partitioning.keys:
        for written, kind in zip(partitioning.keys.get(number, ()), partitioning.types, strict=False):
            key = rebound(written, table, block.columns, _KEPT)
            keys.append(
                (key, Column("", datatypes.parse(kind), block.lineage(key), label=tree.readable(written, table.alias)))
            )
    elif partitioning and number == partitioning.lead:
        keys = [by_row()]
    return block, Arrangement(given.rows, given.by_name, _KEPT, tuple(keys), bool(given.upsert))


def _from_and_where(select: exp.Select) -> list[Expr]:
    return [select.args["from_"], *(select.args.get("joins") or ()), *filter(None, [select.args.get("where")])]


def _subqueries_of_rows(select: exp.Select) -> list[Expr]:
    """Return the subqueries of streams that a bound SELECT evaluates for each row, other than in its FROM and WHERE."""
    clauses = tree.after_grouping(select)
    aggregates = [node for clause in clauses for node in clause.find_all(tree.Call) if is_own_aggregate(node)]
    if aggregates or select.args.get("group") or select.args.get("having"):
        clauses = [*aggregates, *filter(None, [select.args.get("group")])]
    nodes = (node for clause in clauses for node in clause.dfs(prune=lambda each: tree.kind(each) == "SUBQUERY"))
    found = [node for node in nodes if tree.kind(node) == "SUBQUERY" and relations.inputs_in(node)]
    if any(
        isinstance(node, exp.Window) or tree.is_unnest(node) or windows.bound_of(node) for node in tree.local(*found)
    ):
        raise NoRule("A subquery is compared with a value that is not a row's own.")
    return found


def _shown_leaves(select: exp.Select) -> list[Expr]:
    """Return the tables whose columns a SELECT can name: all but those on the right of SEMI and ANTI joins."""
    tested = (join for join in select.find_all(exp.Join) if join.kind in ("SEMI", "ANTI"))
    hidden = {id(leaf) for join in tested for leaf in relations.joined_leaves(join)}
    return [leaf for leaf in relations.leaves(select) if id(leaf) not in hidden]


def _follows_order(node: Expr) -> bool:
    """Return whether what a node gives may depend on the order of rows."""
    if isinstance(node, tree.Call):
        return not (chain := calls.chain_of(node)) or chain.base.uses_order
    is_by_place = isinstance(node, exp.Join) and (node.kind == "POSITIONAL" or node.method == "ASOF")
    return is_by_place or isinstance(node, exp.Limit | exp.Offset | exp.Window | exp.Distinct)
