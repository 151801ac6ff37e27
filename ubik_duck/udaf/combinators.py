"""The decorator that every suffix is, and the suffixes that change an aggregate's input or output."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from ..duck import datatypes
from ..duck.datatypes import Type
from ..duck.quoting import all_of, commas, literal, struct
from ..errors import UbikError
from .bases import Order
from .interface import Aggregate, Feed, Part, Recipe, Scope, earliest, kept_rows, row_count


@dataclass(frozen=True)
class Layer:
    """One suffix of a call, with the types and parameters from which its combinator is built."""

    name: str  # the chain up to and including this suffix
    types: tuple[Type, ...]  # the nested aggregate's arguments, then this layer's own
    own: int  # how many arguments are this layer's
    parameters: tuple[Any, ...]
    nested: Callable[[Sequence[Type]], Aggregate]
    spelled: Recipe  # the chain as written, with no suffix left out

    def wrong_type(self, message: str, hint: str) -> UbikError:
        return UbikError("ILLEGAL_TYPE_OF_ARGUMENT", f"{self.name} {message}.", hint)

    def require_all(self, kinds: frozenset[str], plural: str, hint: str) -> None:
        if not self.types:
            raise UbikError("NUMBER_OF_ARGUMENTS_DOESNT_MATCH", f"{self.name} takes {plural}, and got none.", hint)
        for number, kind in enumerate(self.types, 1):
            if kind.id not in kinds:
                raise self.wrong_type(f"takes {plural}, but argument {number} is {kind}", hint)


class Decorator(Aggregate):
    """Holds one nested aggregate, and is that aggregate in all that it does not override."""

    def __init__(self, inner: Aggregate, types: Sequence[Type]) -> None:
        self.inner = inner
        self.types = tuple(types)
        self.recipe = inner.recipe
        self.order_dependent = inner.order_dependent
        self.uses_order = inner.uses_order
        self.skips_nulls = inner.skips_nulls
        self.value_is_state = inner.value_is_state
        self.bounded = inner.bounded
        self.keeps = inner.keeps
        self.functions = inner.functions

    def parts(self, feed: Feed) -> list[Part]:
        return self.inner.parts(feed)

    def value(self, columns: list[list[str]]) -> str | None:
        return self.inner.value(columns)

    def finish(self, scope: Scope, states: list[str]) -> str:
        return self.inner.finish(scope, states)


class Combinator(Decorator):
    """A suffix, named as its class is."""

    arguments: ClassVar[tuple[int, ...]] = (0,)  # how many it may add
    parameters: ClassVar[int] = 0
    takes: ClassVar[str] = ""  # its own arguments, in words
    repeats: ClassVar[bool] = False
    notices_rows: ClassVar[bool] = False  # a row changes its state even if the nested aggregate ignores the row
    in_recipe: ClassVar[bool] = True

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer.nested(self.nested_types(layer)), layer.types)
        if self.in_recipe:
            inner = self.inner.recipe
            self.recipe = replace(
                inner,
                suffixes=(*inner.suffixes, type(self).__name__),
                parameters=inner.parameters + layer.parameters,
                types=inner.types + tuple(map(str, layer.types[len(layer.types) - layer.own :])),
            )

    def nested_types(self, layer: Layer) -> Sequence[Type]:
        """Check the arguments' types, and return those of the nested aggregate."""
        return layer.types[: len(layer.types) - layer.own]


class Null(Decorator):
    """Drops rows with a NULL argument before a layer that would notice them."""

    def parts(self, feed: Feed) -> list[Part]:
        return self.inner.parts(feed.without_nulls())


class If(Combinator):
    arguments = (1,)
    takes = "condition"
    in_recipe = False

    def nested_types(self, layer: Layer) -> Sequence[Type]:
        if layer.types[-1].id not in ("boolean", "null"):
            raise self.no_condition(layer.name, layer.types[-1])
        return layer.types[:-1]

    @staticmethod
    def no_condition(name: str, last: Type) -> UbikError:
        message = f"{name} takes a BOOLEAN condition last, and got {last}. Is the condition missing?"
        return UbikError("ILLEGAL_TYPE_OF_ARGUMENT", message, "Add one, as in sumIf(amount, amount > 0).")

    def parts(self, feed: Feed) -> list[Part]:
        return self.inner.parts(feed.given(feed.args[:-1]).where(feed.args[-1]))


def paired(feed: Feed, name: str) -> tuple[Feed, str]:
    """Return a feed with a row for each position in the list arguments, and the name of that position."""
    first, *others = feed.args
    if others:
        equal = all_of(f"len({first}) = len({other})" for other in others)
        complaint = literal(f"{name} takes lists of equal length")
        first = f"CASE WHEN NOT ({equal}) THEN error({complaint}) ELSE {first} END"
    return feed.without_nulls().unnested([first, *others])


class Array(Combinator):
    repeats = True
    in_recipe = False

    def nested_types(self, layer: Layer) -> Sequence[Type]:
        layer.require_all(datatypes.LISTS, "lists", "For plain values, leave this suffix out.")
        self._name = layer.name
        return [datatypes.element(kind) for kind in layer.types]

    def parts(self, feed: Feed) -> list[Part]:
        return self.inner.parts(paired(feed, self._name)[0])


class Tuple(Combinator):
    def __init__(self, layer: Layer) -> None:
        layer.require_all(datatypes.STRUCTS, "structs", "Build one with {a: x, b: y}.")
        members = [datatypes.fields(kind) for kind in layer.types]
        if len({len(fields) for fields in members}) > 1:
            raise layer.wrong_type("takes structs with equally many fields", "Fields are paired by position.")
        self._names = [name for name, _ in members[0]]
        self._fields = [layer.nested([kind for _, kind in column]) for column in zip(*members, strict=True)]
        Decorator.__init__(self, self._fields[0], layer.types)
        self.value_is_state = False
        types = [
            datatypes.struct_type(list(zip(self._names, kinds, strict=True)))
            if all(self._names)
            else f"TUPLE({commas(kinds)})"
            for kinds in zip(*(field.recipe.types for field in self._fields), strict=True)
        ]
        self.recipe = replace(self.recipe, suffixes=(*self.recipe.suffixes, "Tuple"), types=tuple(types))

    def parts(self, feed: Feed) -> list[Part]:
        return [
            part
            for number, field in enumerate(self._fields, 1)
            for part in field.parts(feed.given([f"struct_extract_at({arg}, {number})" for arg in feed.args]))
        ]

    def _packed(self, values: list[str]) -> str:
        return struct(zip(self._names, values, strict=True)) if all(self._names) else f"row({commas(values)})"

    def value(self, columns: list[list[str]]) -> None:
        return None

    def finish(self, scope: Scope, states: list[str]) -> str:
        left = iter(states)
        results = [field.finish(scope, [next(left) for _ in field.layout]) for field in self._fields]
        return scope.each_group(self._packed([f"t{i}.__v" for i in range(len(results))]), *results)


class Distinct(Combinator):
    """Keeps the distinct rows. The nested aggregate runs over them only at the finish."""

    notices_rows = True

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        self.recipe = layer.spelled
        self.value_is_state = self.bounded = False
        self.keeps = "each distinct row"

    def parts(self, feed: Feed) -> list[Part]:
        for arg in feed.args:
            feed = feed.keyed(arg)
        return [Part(feed, (earliest(feed, 0),))] if self.uses_order else [row_count(feed)]

    def value(self, columns: list[list[str]]) -> None:
        return None

    def finish(self, scope: Scope, states: list[str]) -> str:
        args = [f"__a{i}" for i in range(len(self.types))]
        renamed = (f"__h{scope.depth + i} AS {name}" for i, name in enumerate(args))
        rows = scope.steps.add(
            f"SELECT {commas(scope.keys, renamed)}, __c0 AS __p FROM {states[0]} WHERE __c0 IS NOT NULL"
        )
        return self.inner.over(scope, rows, Feed(tuple(args), "__p"))


class Ordered(Decorator):
    """ORDER BY in a call. Keeps the rows, with the sort keys as further arguments."""

    def __init__(self, inner: Aggregate, order: Order) -> None:
        super().__init__(inner, inner.types + tuple(kind for kind, _ in order))
        self._directions = [direction for _, direction in order]
        self.order_dependent = self.bounded = False
        self.keeps = "every row"

    def parts(self, feed: Feed) -> list[Part]:
        return [kept_rows(feed)]

    def value(self, columns: list[list[str]]) -> None:
        return None

    def finish(self, scope: Scope, states: list[str]) -> str:
        stored, count = self.layout[0].names[1:], len(self.inner.types)
        args = [f"__a{i}" for i in range(count)]
        order = commas(map("{} {}".format, stored[count:], self._directions), ["__c0"])
        position = f"row_number() OVER (PARTITION BY {scope.listed} ORDER BY {order}) AS __p"
        renamed = map("{} AS {}".format, stored, args)
        rows = scope.steps.add(f"SELECT {commas(scope.keys, renamed, [position])} FROM {states[0]}")
        return self.inner.over(scope, rows, Feed(tuple(args), "__p"))


class OrNull(Combinator):
    repeats = notices_rows = True

    def parts(self, feed: Feed) -> list[Part]:
        return [row_count(feed), *self.inner.parts(feed)]

    def value(self, columns: list[list[str]]) -> str | None:
        value = self.inner.value(columns[1:])
        return value and f"CASE WHEN {columns[0][0]} > 0 THEN {value} END"

    def finish(self, scope: Scope, states: list[str]) -> str:
        result = self.inner.finish(scope, states[1:])
        return scope.each_group("CASE WHEN t0.__c0 > 0 THEN t1.__v END", states[0], result)


class OrDefault(Combinator):
    repeats = True

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        self._zero = datatypes.zero(self.inner.result_type)
        if self._zero is None:
            raise layer.wrong_type(f"knows no zero for {self.inner.result_type}", "Use coalesce(..., your value).")

    def value(self, columns: list[list[str]]) -> str | None:
        value = self.inner.value(columns)
        return value and f"coalesce({value}, {self._zero})"

    def finish(self, scope: Scope, states: list[str]) -> str:
        return scope.each_group(f"coalesce(t0.__v, {self._zero})", self.inner.finish(scope, states))


class SimpleState(Combinator):
    in_recipe = False

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        if not self.value_is_state:
            message = f"{layer.name} does not exist: the value of {self.recipe.name} is not its state."
            raise UbikError("ILLEGAL_AGGREGATION", message, f"Use {self.recipe.name}State.")
