"""State and Merge: a state as a value.

The value is STRUCT(<recipe> STRUCT(p0 ..., p1 ...)), with a list of rows for each part. Positions are
not stored: rows are listed in their order.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal

import duckdb

from ..duck import datatypes
from ..duck.datatypes import Type
from ..duck.quoting import commas, ident, struct
from ..errors import UbikError
from .combinators import Combinator, Decorator, Layer
from .interface import Aggregate, Column, Feed, Part, Recipe, Scope, order_by

LAYOUT_VERSION = 1


def _encode(recipe: Recipe) -> str:
    fields = [recipe.base, recipe.suffixes, recipe.parameters, recipe.types, recipe.version]
    return json.dumps(["ubik", LAYOUT_VERSION, *fields], separators=(",", ":"), default=float)


def _decode(name: str) -> Recipe | None:
    try:
        mark, layout, *fields = json.loads(name, parse_float=Decimal)
        if mark == "ubik" and layout > LAYOUT_VERSION:
            message = f"This state has layout version {layout}, and this release reads up to {LAYOUT_VERSION}."
            raise UbikError("ILLEGAL_TYPE_OF_ARGUMENT", message, "Upgrade ubik-duck.")
        base, suffixes, parameters, types, version = fields
        checked = tuple(str(datatypes.parse(kind)) for kind in types)
        return Recipe(str(base), tuple(suffixes), tuple(parameters), checked, version) if mark == "ubik" else None
    except (ValueError, TypeError, duckdb.Error):
        return None


def _stored(aggregate: Aggregate, part: Part) -> list[tuple[str, Type]]:
    """Return the name and type of each hidden key and column that a packed row holds."""
    typed = zip(part.hidden() + part.names, aggregate.state_types(part), strict=True)
    return [(name, kind) for name, kind in typed if name not in part.positions]


def _packed_type(aggregate: Aggregate) -> str:
    lists = []
    for number, part in enumerate(aggregate.layout):
        members = [(name[2:], datatypes.portable(kind)) for name, kind in _stored(aggregate, part)]
        lists.append((f"p{number}", datatypes.struct_type(members) + "[]"))
    return datatypes.struct_type(lists)


class State(Combinator):
    """The suffix that gives an aggregate's state as a value."""

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        self.value_is_state = False

    def parts(self, feed: Feed) -> list[Part]:
        return [replace(part, finishes_unmerged=False) for part in self.inner.parts(feed)]

    def value(self, columns: list[list[str]]) -> None:
        return None

    def finish(self, scope: Scope, states: list[str]) -> str:
        lists = [self._pack(scope, part, state) for part, state in zip(self.inner.layout, states, strict=True)]
        body = struct((f"p{i}", f"coalesce(t{i}.__v, [])") for i in range(len(lists)))
        value = struct([(_encode(self.inner.recipe), f"CAST({body} AS {_packed_type(self.inner)})")])
        return scope.each_group(value, *lists)

    def _pack(self, scope: Scope, part: Part, state: str) -> str:
        found = dict(zip(part.hidden() + part.names, part.hidden(scope.depth) + part.names, strict=True))
        row = struct((name[2:], found[name]) for name, _ in _stored(self.inner, part))
        order = commas(part.positions, part.hidden(scope.depth))
        present = f" WHERE {part.positions[0]} IS NOT NULL" if part.positions else ""
        rows = f"list({row}{order_by(order)})"
        return scope.steps.add(f"SELECT {scope.listed}, {rows} AS __v FROM {state}{present} GROUP BY {scope.listed}")


class Merge(Combinator):
    """The suffix that merges State values.

    The factory builds its nested aggregate from the recipe, not from the arguments.
    """

    in_recipe = False

    def __init__(self, name: str, kind: Type, rebuild: Callable[[Recipe], Aggregate]) -> None:
        # UNION ALL of states that differ only in a quantile's level has a field for each.
        self._fields = datatypes.fields(kind) if kind.id == "struct" else []
        recipes = [recipe for field, _ in self._fields if (recipe := _decode(field))]
        if not recipes or len(recipes) < len(self._fields):
            message = f"{name} takes a state, not {kind}."
            raise UbikError("ILLEGAL_TYPE_OF_ARGUMENT", message, "A state is the result of the State suffix.")
        inner, *others = map(rebuild, recipes)
        layout = str(datatypes.parse(_packed_type(inner)))
        if any(other.recipe != inner.recipe for other in others) or any(str(k) != layout for _, k in self._fields):
            found = " and ".join(f"{recipe.name}({commas(recipe.types)})" for recipe in recipes)
            message = f"{name} got mixed or altered states of {found}."
            raise UbikError(
                "ILLEGAL_TYPE_OF_ARGUMENT",
                message,
                "Give every State the same arguments. pandas alters a state; Arrow and Parquet do not.",
            )
        Decorator.__init__(self, inner, [kind])
        self.skips_nulls = True

    def parts(self, feed: Feed) -> list[Part]:
        body = "coalesce(" + commas(f"({feed.args[0]}).{ident(field)}" for field, _ in self._fields) + ")"
        return [self._unpack(feed, part, f"({body}).p{i}") for i, part in enumerate(self.inner.layout)]

    def _unpack(self, feed: Feed, part: Part, packed: str) -> Part:
        rows, _ = feed.unnested([packed])
        found = {name: f"CAST(({rows.args[0]}).{name[2:]} AS {kind})" for name, kind in _stored(self.inner, part)}
        rows, names = rows.step(*(found.get(name, rows.position) for name in part.hidden() + part.names))
        hidden, values = names[: len(part.feed.keys)], names[len(part.feed.keys) :]
        keys = tuple(replace(key, sql=name) for key, name in zip(part.feed.keys, hidden, strict=True))
        columns = tuple(
            Column(column.merge.format(*values) if part.merges else name, column.merge, column.is_position)
            for column, name in zip(part.columns, values, strict=True)
        )
        return Part(replace(rows, keys=rows.keys + keys), columns, part.merges)
