"""The suffixes that add a hidden key to a state, and fold it away at the finish."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..duck import datatypes
from ..duck.datatypes import Type
from ..duck.quoting import literal
from ..errors import UbikError
from .combinators import Array, Combinator, Layer
from .interface import Feed, Part, Scope, row_count

MAX_BUCKETS = 1_048_576


class Keyed(Combinator):
    """Its first part records which keys were seen, because the nested aggregate may ignore their rows."""

    notices_rows = True
    per = "key"

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        self.keeps += f", per {self.per}"

    def keyed(self, feed: Feed) -> Feed:
        raise NotImplementedError

    def parts(self, feed: Feed) -> list[Part]:
        feed = self.keyed(feed)
        return [row_count(feed), *self.inner.parts(feed)]

    def value(self, columns: list[list[str]]) -> None:
        return None

    def each_key(self, scope: Scope, states: list[str]) -> str:
        seen = f"SELECT {scope.listed}, {scope.next_key} FROM {states[0]}"
        return self.inner.finish(scope.deeper(seen), states[1:])


class ForEach(Keyed, Array):
    repeats = False
    in_recipe = True
    per = "position"

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        self.value_is_state = False
        self.recipe = replace(self.recipe, types=tuple(f"{kind}[]" for kind in self.recipe.types))

    def keyed(self, feed: Feed) -> Feed:
        elements, index = self.elements(feed)
        return elements.keyed(index)

    def finish(self, scope: Scope, states: list[str]) -> str:
        results = self.each_key(scope, states)
        return scope.folded(f"list(__v ORDER BY {scope.next_key})", results, "coalesce(t0.__v, [])")


class Map(Keyed):
    arguments = (0, 1)
    takes = "key, unless the value is a map"

    def __init__(self, layer: Layer) -> None:
        self._of_map = not layer.own
        super().__init__(layer)
        self.bounded = False
        if self._of_map:
            self.recipe = replace(self.recipe, types=(*self.recipe.types, str(datatypes.element(layer.types[0]))))

    def nested_types(self, layer: Layer) -> Sequence[Type]:
        if not self._of_map:
            return layer.types[:-1]
        if [kind.id == "map" for kind in layer.types] != [True] + [False] * (len(layer.types) - 1):
            message = f"{layer.name} takes one map, or a value and then a key. Is the key missing?"
            raise UbikError("NUMBER_OF_ARGUMENTS_DOESNT_MATCH", message, "Write sumMap(a_map) or sumMap(value, key).")
        return [datatypes.fields(layer.types[0])[1][1], *layer.types[1:]]

    def keyed(self, feed: Feed) -> Feed:
        if not self._of_map:
            *args, key = feed.args
            return feed.given(args).where(f"{key} IS NOT NULL").keyed(key)
        entries, _ = feed.unnested([f"map_keys({feed.args[0]})", f"map_values({feed.args[0]})"])
        key, value = entries.args
        return entries.given([value, *feed.args[1:]]).keyed(key)

    def finish(self, scope: Scope, states: list[str]) -> str:
        entries = f"list(struct_pack(k := {scope.next_key}, v := __v) ORDER BY {scope.next_key})"
        return scope.folded(entries, self.each_key(scope, states), "map_from_entries(coalesce(t0.__v, []))")


class ArgMin(Keyed):
    arguments = (1,)
    takes = "key"
    per = "best key"
    _best = "min"

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        self.value_is_state = False

    def keyed(self, feed: Feed) -> Feed:
        *args, key = feed.args
        return feed.given(args).where(f"{key} IS NOT NULL").keyed(key, keep=self._best)

    def finish(self, scope: Scope, states: list[str]) -> str:
        best = scope.folded(f"{self._best}({scope.next_key})", states[0])
        chosen = scope.deeper(f"SELECT {scope.listed}, __v AS {scope.next_key} FROM {best}")
        return scope.steps.add(f"SELECT {scope.listed}, __v FROM {self.inner.finish(chosen, states[1:])}")


class ArgMax(ArgMin):
    _best = "max"


class Resample(Combinator):
    arguments = (1,)
    parameters = 3
    takes = "key, start, end, step"

    def __init__(self, layer: Layer) -> None:
        if layer.types[-1].id not in datatypes.INTEGERS:
            raise layer.wrong_type(f"takes an integer key, not {layer.types[-1]}", "Cast it: floor(key)::BIGINT.")
        if not all(type(number) is int for number in layer.parameters):
            raise layer.wrong_type("takes integers for start, end and step", "Write sumResample(0, 10, 2)(x, key).")
        self._start, self._end, self._step = layer.parameters
        self._buckets = -((self._start - self._end) // self._step) if self._step > 0 else 0
        if not 1 <= self._buckets <= MAX_BUCKETS:
            message = f"{layer.name}{layer.parameters} must make between 1 and {MAX_BUCKETS:,} buckets."
            raise UbikError("ARGUMENT_OUT_OF_BOUND", message, "Give start < end and a positive step.")
        super().__init__(layer)
        self.value_is_state = False
        self.keeps += ", per bucket"

    def parts(self, feed: Feed) -> list[Part]:
        *args, key = feed.args
        key, start = f"{key}::HUGEINT", literal(self._start)
        inside = feed.given(args).where(f"{key} >= {start} AND {key} < {literal(self._end)}")
        return self.inner.parts(inside.keyed(f"(({key} - {start}) // {self._step})::BIGINT"))

    def value(self, columns: list[list[str]]) -> None:
        return None

    def finish(self, scope: Scope, states: list[str]) -> str:
        buckets = f"SELECT {scope.listed}, unnest(range({self._buckets})) AS {scope.next_key} FROM {scope.groups}"
        return scope.folded(f"list(__v ORDER BY {scope.next_key})", self.inner.finish(scope.deeper(buckets), states))
