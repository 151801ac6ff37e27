"""GROUP BY, and any other block over arrivals that needs many rows at once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ...duck import datatypes
from ...errors import UbikError, unsupported
from ...operators.aggregate import GroupAggregate
from ...operators.base import Retention
from ...operators.columns import NEVER_LATE, ORDER, POSITION, TIME, WATERMARK, WINDOW
from ...operators.project import Project
from ...operators.session_aggregate import SessionAggregate
from ...operators.timeliness import Timeliness
from ...operators.window_aggregate import WindowAggregate
from ...syntax import tree, windows
from ...syntax.clauses import has_collation, refuse_collation
from .. import event_time, ordering
from ..flow import Flow, Lowering
from ..grouping import GROUPS, Grouping
from ..lineage import Lineage
from ..names import fingerprint
from ..node import Block, Claim, Context, Node, Properties, Reconsider
from ..projection import project
from ..properties import Column, Key, Upsert
from ..trends import Trend
from .arrange import Arrange
from .totals import Totals, can_total

_BOUNDS = {"__start": "start", "__end": "end"}


@dataclass(frozen=True, eq=False, kw_only=True)
class Aggregate(Node):
    """A `Grouping`'s finished groups, with the keys as __kN and the calls' results as __vN."""

    grouping: Grouping
    is_stored: bool  # else each group's rows come all at once, and it needs no state
    closes: bool  # whether a watermark follows the time of its window
    sorted_by: tuple[int, ...] = ()  # keys that come before the others in the order of results
    input_key: Mapping[str, Lineage] = field(default_factory=dict)  # the columns that have its input's upsert key

    @staticmethod
    def of_arrivals(block: Block, context: Context) -> Block:
        """Return what is left of a block, over the aggregate that takes its rows in."""
        grouping, arrivals = Grouping(block), block.given.arrivals
        assert arrivals
        refuse_collation(block.reads_collated or has_collation(*grouping.inputs))
        windowing = grouping.windowing
        claims = event_time.claim(context, windowing.time) if windowing else ()
        if claims is not None:
            return _built(grouping, block.given, is_stored=True, closes=bool(windowing), claims=claims)
        if arrivals.is_sorted:  # a stream has one event time, and the window's wins
            raise Reconsider(replace(context, overs_by_time=False))
        assert windowing
        what = f"{windowing.window.kind} by a time that no watermark follows"
        refusal = unsupported(f"{what} needs the whole result.", "Go by a time that bounds the join before it.")
        given = block.given.derived(
            blocking=block.given.blocking or what,
            flush_only=block.given.flush_only or (refusal if windowing.window.is_session else None),
        )
        return _built(grouping, given, is_stored=True, closes=False)

    @staticmethod
    def of_results(block: Block, context: Context) -> Block:
        """Return what is left of a block, over an aggregate of results. That has state only if it can merge them."""
        grouping, given = Grouping(block), block.given
        windowing, closes = grouping.windowing, is_coarser(grouping, context) and not given.changes
        bounds = tuple(number for number, key in enumerate(grouping.keys) if ordering.identifies_window(block, key))
        if windowing and windowing.window.is_session and not closes:
            message = "SESSION over results must go by the window_start or window_end of a TUMBLE or a HOP."
            raise unsupported(message, "Run it as a second stream.")
        if windowing:
            is_within_window = False
            blocking = (
                ""
                if closes
                else f"{windowing.window.kind} over results, other than by the bounds of a TUMBLE or a HOP,"
            )
        else:
            is_within_window = all(set(bounds) & set(members) for members in grouping.sets)
            blocking = "" if is_within_window else "a second GROUP BY"
        own = given.derived(
            is_collated=grouping.block.reads_collated or has_collation(*grouping.inputs),
            window=given.window if is_within_window else None,
            blocking=given.blocking or blocking,
            compares=given.compares or "a second GROUP BY",
            flush_only=given.flush_only or (_arrival_order_refusal(grouping) if given.upsert else None),
        )
        merges = not (given.upsert or windowing or grouping.measures.uses_order or own.is_collated)
        if closes or (own.changes and merges):
            return _built(grouping, own, is_stored=True, closes=closes)
        has_keyed_input = given.upsert and given.upsert.key and not (given.window or own.is_collated)
        if has_keyed_input and not context.by_whole_keys and can_total(grouping):
            rest = _built(grouping, own, is_stored=True, closes=False)
            node = Totals(reads=rest.input.reads, properties=rest.given, grouping=grouping)
            return replace(rest, input=node)
        input_key = {}
        if own.changes and (not given.upsert or given.upsert.key):
            block, keys = Arrange.under(
                block, [[grouping.keys[number] for number in members] for members in grouping.sets]
            )
            input_key = {f"__k{grouping.keys.index(key)}": block.lineage(key) for key in keys}
            grouping, own = Grouping(block), replace(own, upsert=block.given.upsert)
        return _built(
            grouping,
            own,
            is_stored=False,
            closes=False,
            sorted_by=bounds if is_within_window else (),
            input_key=input_key,
        )

    def lateness(self, later: Timeliness | None) -> Sequence[Timeliness | None]:
        windowing = self.grouping.windowing
        return [Timeliness.for_window(windowing.window) if windowing and self.closes else None]

    @property
    def group_columns(self) -> dict[str, Lineage]:
        return _group_columns(self.grouping, self.properties.columns)

    @property
    def fingerprint(self) -> str:
        """The identity of its state, which its calls have no part in."""
        return fingerprint([self.grouping.block.filtered], _definition(self.grouping))

    def lower(self, inputs: Sequence[Flow], lowering: Lowering) -> Flow:
        (block,), describer = self.reads, lowering.describer
        flow = project(
            inputs[0], lowering, block, list(map(tree.scalar, self._hidden())), compares=not block.given.arrivals
        )
        operator = self._operator(flow.name, lowering)
        columns = describer.columns(sql := operator.one_pass_sql())
        if not self.is_stored:
            one_pass = Project(name=lowering.names.new("project"), inputs=(flow.name,), sql=sql)
            return replace(lowering.flow(one_pass, columns, flow), key=self.input_key)
        states = map(describer.columns, operator.partial().states.values())
        types = tuple({name: datatypes.storable(kind) for name, kind in state} for state in states)
        key = self.group_columns if self.properties.upsert else {}
        return replace(lowering.flow(replace(operator, types=types), columns, flow), key=key)

    def _hidden(self) -> list[str]:
        """Return the hidden columns that the state is made from."""
        grouping, windowing = self.grouping, self.grouping.windowing
        if not grouping.block.given.arrivals:
            # Results that share a time come in one step, so their number in that completes their order.
            return [
                NEVER_LATE,
                f"struct_pack(t := {TIME if self.closes else 0}, n := row_number() OVER (ORDER BY {ORDER})) AS __p",
            ]
        hidden = [POSITION, NEVER_LATE if windowing and not self.closes else WATERMARK]
        if windowing and windowing.is_labelled:
            hidden += [TIME, WINDOW]
        if grouping.keeps_rows or (grouping.position != POSITION and grouping.measures.uses_order):
            hidden.append(f"{grouping.block.arrival} AS __p")
        return hidden

    def _operator(self, source: str, lowering: Lowering) -> GroupAggregate:
        grouping, windowing = self.grouping, self.grouping.windowing
        name = lowering.names.new("aggregate", self.fingerprint) if self.is_stored else "one_pass"
        plain = GroupAggregate(
            name=name,
            inputs=(source,),
            fingerprint=self.fingerprint,
            retention=self.properties.retention,
            groups=grouping.groups(lowering.incomplete.get(name, ())),
            upsert_key=tuple(self.group_columns),
            is_final=self.closes,
            can_hold=lowering.is_blocked or not self.closes,
            sorted_by=self.sorted_by,
        )
        if not windowing:
            return plain
        kind = SessionAggregate if windowing.window.is_session else WindowAggregate
        rejects = self.closes and bool(grouping.block.given.arrivals)
        return kind(**vars(plain), window=windowing.window, is_labelled=windowing.is_labelled, rejects=rejects)


def is_coarser(grouping: Grouping, context: Context) -> bool:
    """Return whether a grouping of results has a window by the event time of the windows before it."""
    windowing, finer = grouping.windowing, grouping.block.given.window
    if not windowing or not finer or "start" not in finer.identified_by:
        return False
    bound = grouping.block.bound_of(windowing.time.expression)
    is_allowed = context.results_by_time or (windowing.window.kind, bound) == ("TUMBLE", "start")
    return is_allowed and bool(bound) and not (grouping.block.reads_collated or has_collation(*grouping.inputs))


def _arrival_order_refusal(grouping: Grouping) -> UbikError | None:
    for measure in grouping.measures.bound:
        is_by_key = measure.name.startswith(("arg", "min_by", "max_by"))  # arrival only breaks its ties
        if measure.aggregate.order_dependent and not is_by_key:
            message = f"{measure.name} goes by arrival order, and the rows of a changing result have none."
            return unsupported(message, "Give the call its own order, as in first(x ORDER BY ts).")
    return None


def _built(
    grouping: Grouping,
    given: Properties,
    *,
    is_stored: bool,
    closes: bool,
    claims: tuple[Claim, ...] = (),
    sorted_by: tuple[int, ...] = (),
    input_key: Mapping[str, Lineage] | None = None,
) -> Block:
    """Return the grouping's output over its node. `given` has the properties that do not follow from the grouping."""
    block, windowing = grouping.block, grouping.windowing
    key_types = [
        datatypes.parse(datatypes.storable(kind)) if is_stored else kind for kind in block.types(grouping.keys)
    ]
    keys = [tree.cast(key, str(kind)) if is_stored else key for key, kind in zip(grouping.keys, key_types, strict=True)]
    items = [
        tree.named(node, f"{prefix}{n}")
        for prefix, nodes in (("__k", keys), ("__a", grouping.measures.arguments))
        for n, node in enumerate(nodes)
    ]
    if windowing and not windowing.is_labelled:
        items.append(windows.as_event_time(windowing.time.expression))
    rows = Lineage.of("aggregate", block.filtered, _definition(grouping))
    columns, window = _columns(grouping, rows, key_types), windowing.window if windowing else given.window
    upsert = None if is_stored else given.upsert
    if is_stored and not (closes or grouping.keeps_rows):
        upsert = Upsert(tuple(_group_columns(grouping, columns).values()))
    values = frozenset(each.lineage for each in columns[: len(keys)] if not (window and each.bound))
    key = None if grouping.keeps_rows else Key(values, window)
    bounds = frozenset(each.lineage for each in columns if each.bound and window)
    measured = zip(reversed(columns), reversed(grouping.measures.bound), strict=False)
    properties = given.derived(
        columns=columns,
        trends={column.lineage: Trend.of_call(measure.name) for column, measure in measured},
        rows=rows,
        upsert=upsert,
        time=replace(given.time, usable=bounds, sides={}, stages=given.time.stages + is_stored),
        retention=_retention(grouping, closes=closes) if is_stored else Retention.NONE,
        arrivals=None,
        window=window,
        group_key=key,
        unique_key=key if len(grouping.sets) < 2 else None,  # a subtotal's NULL is like a key's
    )
    node = Aggregate(
        reads=(block.selecting(items),),
        properties=properties,
        claims=claims,
        grouping=grouping,
        is_stored=is_stored,
        closes=closes,
        sorted_by=sorted_by,
        input_key=input_key or {},
    )
    return Block.over(node, GROUPS, block.describer, grouping.output)


def _definition(grouping: Grouping) -> Lineage:
    """Return the lineage of the way in which rows fall into groups."""
    block, windowing = grouping.block, grouping.windowing
    parts = [*map(block.lineage, grouping.keys)]
    if windowing:
        parts.append(Lineage.of(windowing.window.definition, windowing.time.block.lineage(windowing.time.expression)))
    unnested = (node for node in tree.local(*grouping.measures.arguments) if tree.is_unnest(node))
    return Lineage.of(
        "rows" if grouping.keeps_rows else f"groups {grouping.sets}", *parts, *map(block.lineage, unnested)
    )


def _columns(grouping: Grouping, rows: Lineage, key_types: Sequence[datatypes.Type]) -> tuple[Column, ...]:
    block, windowing, measures = grouping.block, grouping.windowing, grouping.measures
    keeps_window = windowing.is_labelled if windowing else not block.given.arrivals  # a key that is a bound stays one
    columns = [
        Column(
            f"__k{n}",
            kind,
            Lineage.of(f"key {n}", rows),
            block.bound_of(key) if keeps_window else None,
            block.label(key),
        )
        for n, (key, kind) in enumerate(zip(grouping.keys, key_types, strict=True))
    ]
    columns.append(
        Column("__set", datatypes.parse("BIGINT" if len(grouping.sets) > 1 else "INTEGER"), Lineage.of("set", rows))
    )
    for name, which in _BOUNDS.items() if windowing else ():
        kind = datatypes.parse(windowing.window.bound_type if windowing else "")
        columns.append(Column(name, kind, Lineage.of(which, rows), which, f"window_{which}"))
    for number, (measure, call) in enumerate(zip(measures.bound, measures.lineages, strict=True)):
        block.describer.install(measure.aggregate)
        lineage = Lineage.of("result", call, Lineage.of(rows.digest), is_strict=True)
        columns.append(Column(f"__v{number}", measure.aggregate.result_type, lineage, label=measure.text))
    return tuple(columns)


def _group_columns(grouping: Grouping, columns: Sequence[Column]) -> dict[str, Lineage]:
    """Return the columns that tell groups apart."""
    keys = (f"__k{number}" for number in range(len(grouping.keys)))
    names = [*(_BOUNDS if grouping.windowing else ()), *keys, *(["__set"] if len(grouping.sets) > 1 else [])]
    lineages = {column.name: column.lineage for column in columns}
    return {name: lineages[name] for name in names}


def _retention(grouping: Grouping, *, closes: bool) -> Retention:
    if closes:
        return Retention.WATERMARK
    is_one_group = not (grouping.windowing or grouping.keys or grouping.keeps_rows)
    is_bounded = is_one_group and all(measure.aggregate.bounded for measure in grouping.measures.bound)
    return Retention.BOUNDED if is_bounded else Retention.UNBOUNDED
