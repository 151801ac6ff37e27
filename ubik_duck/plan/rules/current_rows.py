"""An input that changes, as the table that it describes now."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sqlglot import exp

from ...checkpoint.manifest import StateColumn
from ...duck import datatypes
from ...duck.quoting import fold, literal
from ...duck.results import OP
from ...errors import UbikError
from ...formats.changes import CHANGE, CHANGELOGS, DELETE, INSERT, KEY, TRUNCATE, UNCHANGED, ChangeFormat
from ...operators import current_rows
from ...operators.base import Retention
from ...operators.columns import ORDER, PREFIX, key_names
from ...operators.timeliness import Timeliness
from ...syntax import tree
from ...syntax.describe import Describer
from ...syntax.scope import bound_column
from ...syntax.tree import Expr
from .. import exchange
from ..flow import Flow, Lowering
from ..lineage import Lineage
from ..names import fingerprint
from ..node import Block, Node, Properties
from ..properties import Key, Upsert

_CHANGES = f"{PREFIX}changes"
_FIXES = {
    "op": "Read the changes from their start, or give key, so that a delete needs only that.",
    "debezium": "That is right for a delete that has come twice. If `before` lacks the row's values, give its primary key in key.",
}


@dataclass(frozen=True, eq=False, kw_only=True)
class CurrentRows(Node):
    format: ChangeFormat
    key: tuple[str, ...]  # as the stream spells it

    @staticmethod
    def of(scan: Node, given: ChangeFormat, describer: Describer) -> CurrentRows:
        spelled = {fold(name): name for name in scan.properties.by_name}
        if lacking := [name for name in given.key if fold(name) not in spelled]:
            raise UbikError(
                "BIND_ERROR", f'Column "{lacking[0]}" is in key, and the stream lacks it.', "Check its spelling."
            )
        key = tuple(spelled[fold(name)] for name in given.key)
        rows = Lineage.of("current rows", scan.properties.rows)
        columns = {
            name: replace(
                each, type=datatypes.parse(datatypes.as_kept(each.type)), lineage=Lineage.of(fold(name), rows)
            )
            for name, each in scan.properties.by_name.items()
            if name not in given.hidden
        }
        passed = [*columns, *(name for name in given.hidden if name in (KEY, UNCHANGED))]
        items = [tree.named(bound_column(_CHANGES, name), name) for name in passed]
        select = exp.Select(expressions=[*items, tree.named(_change(given, key), CHANGE)])
        properties = Properties(
            columns=tuple(columns.values()),
            rows=rows,
            upsert=Upsert((Lineage.of("arrival", rows),)),
            retention=Retention.UNBOUNDED,
            unique_key=Key(frozenset(columns[name].lineage for name in key)) if key and KEY not in key else None,
            blocking="an input that changes",
        )
        return CurrentRows(
            reads=(Block.over(scan, _CHANGES, describer, select),), properties=properties, format=given, key=key
        )

    def lateness(self, later: Timeliness | None) -> Sequence[Timeliness | None]:
        return [None]

    def lower(self, inputs: Sequence[Flow], lowering: Lowering) -> Flow:
        (flow,), own = exchange.untimed(self, inputs, lowering), self.properties
        columns = [StateColumn(each.name, str(each.type), each.lineage.digest, each.name) for each in own.columns]
        columns += [StateColumn(KEY, "VARCHAR", "key", "key")] * (KEY in self.key)
        identity = fingerprint([own.rows], Lineage.of(f"by {sorted(map(fold, self.key))}"))
        operator = current_rows.CurrentRows(
            name=lowering.names.new("table", identity),
            inputs=(flow.name,),
            fingerprint=identity,
            retention=own.retention,
            columns=tuple(columns),
            key=tuple(place for place, column in enumerate(columns) if column.name in self.key),
            keeps_unchanged=UNCHANGED in self.format.hidden,
            is_reloaded=self.format.kind not in CHANGELOGS,
            fix=_FIXES.get(self.format.kind, "Start over with a new checkpoint."),
        )
        hidden = [(name, datatypes.parse("BIGINT")) for name in (ORDER, *key_names(1))]
        assert own.upsert
        return lowering.flow(operator, [*own.typed, *hidden], flow).keyed(own.upsert.key)


def _change(given: ChangeFormat, key: Sequence[str]) -> Expr:
    """Return a row's CHANGE. It fails on a row that has none, or no key, which so is a bad row."""
    code = f"coalesce({tree.hole()}, {INSERT})"
    if given.kind == "op":
        odd = literal(f"its {OP} is neither insert nor delete")
        code = (
            f"CASE {tree.hole()}::VARCHAR WHEN 'insert' THEN {INSERT} WHEN 'delete' THEN {DELETE} ELSE error({odd}) END"
        )
    if key and given.kind != "op":  # a group's key may well be NULL
        is_null = " AND ".join(f"{tree.hole(number)} IS NULL" for number in range(1, len(key) + 1))
        cause = (
            "it has no key. Name the columns that make one in key"
            if KEY in key
            else f"its key, {', '.join(key)}, is NULL"
        )
        code = f"CASE WHEN {code} <> {TRUNCATE} AND {is_null} THEN error({literal(cause)}) ELSE {code} END"
    operands = (OP if given.kind == "op" else CHANGE, *key)
    return tree.scalar(f"({code})::BIGINT", *(bound_column(_CHANGES, name) for name in operands))
