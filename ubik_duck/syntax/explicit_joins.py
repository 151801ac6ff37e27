"""Gives each join of a FROM an ON whose names are bound, in place of USING and NATURAL, so that the join can be moved."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from sqlglot import exp

from ..duck.quoting import commas, fold
from ..errors import UbikError
from . import relations, tree
from .bind import Names
from .describe import Describer
from .scope import Owned, Scope, bound_column, is_bound, over_from
from .tree import Expr


def of(select: exp.Select, describer: Describer) -> tuple[Expr, list[exp.Join]]:
    """Return a bound SELECT's first table and its joins. In place, a FULL join's USING column becomes that of either side."""
    writer = _Writer(describer)
    explicit = writer.joins(select)
    for node in list(filter(_is_merged, select.walk())):
        node.replace(writer.unmerged(node))
    return explicit


class _Writer:
    def __init__(self, describer: Describer) -> None:
        self._describer = describer
        self._merged: dict[str, Expr] = {}

    def unmerged(self, node: Expr) -> Expr:
        return tree.rewrite(node, lambda part: self._merged[fold(part.name)].copy() if _is_merged(part) else None)

    def joins(self, joined: Expr) -> tuple[Expr, list[exp.Join]]:
        first, written = relations.sides(joined)
        first = relations.alone(first)
        before, explicit = tree.select([], first.copy()), []
        for join in itertools.chain.from_iterable(map(_unnested, written)):
            explicit.append(self._join(before, join))
            before.append("joins", join.copy())
        return first, explicit

    def _join(self, before: exp.Select, join: exp.Join) -> exp.Join:
        crossed = over_from(before, []).join(exp.Join(this=join.this.copy(), kind="CROSS"), copy=False)
        left, both, explicit = Names(before, self._describer), Names(crossed, self._describer), join.copy()
        for part in ("on", "nearest"):
            if join.args.get(part):
                explicit.set(part, self.unmerged(both.bound(join.args[part])))
        if join.method == "NATURAL" or join.args.get("using"):
            explicit.set("on", tree.all_of(list(self._using(left.scope, both.scope, join))))
            explicit.set("using", None)
            explicit.set("method", "ASOF" if join.method == "ASOF" else None)
        if relations.is_nested_join(join.this):
            first, nested = self.joins(join.this)
            first.set("joins", nested)
            explicit.set("this", exp.Subquery(this=first))
        elif join.this.find(exp.Column):  # it may refer to the tables before it
            explicit.set("this", self.unmerged(left.bound(join.this)))
        return explicit

    def _using(self, left: Scope, both: Scope, join: exp.Join) -> Iterator[Expr]:
        on_left, on_right = _by_name(left.all), _by_name(both.all[len(left.all) :])
        shared = [name for name in on_left if name in on_right]
        names = [fold(name.name) for name in join.args.get("using") or []] or shared
        if not names or not {*names} <= {*shared}:
            message = f"USING and NATURAL need columns that both sides have; these share {commas(shared) or 'none'}."
            raise UbikError("BIND_ERROR", message, "Write the condition with ON.")
        for name in names:
            pair = self.unmerged(bound_column(*on_left[name])), self.unmerged(bound_column(*on_right[name]))
            if join.side == "FULL":
                self._merged[name] = tree.coalesce(*pair)
            yield tree.compared(">=" if join.method == "ASOF" and name == names[-1] else "=", *pair)


def _is_merged(node: Expr) -> bool:
    return is_bound(node) and not node.text("table")


def _by_name(columns: Sequence[Owned]) -> dict[str, Owned]:
    return {fold(name): (table, name) for table, name in columns}


def _unnested(join: exp.Join) -> list[exp.Join]:
    """Flatten joins such as `a, unnest(a.x) JOIN b`, where the comma binds last and yet the function sees `a`."""
    if join.kind != "CROSS" or not relations.is_nested_join(join.this):
        return [join]
    first, nested = relations.sides(join.this.copy())
    if not first.this.find(exp.Column) or any(each.side in ("RIGHT", "FULL") for each in nested):
        return [join]
    first.set("joins", None)
    return [exp.Join(this=first, kind="CROSS"), *nested]
