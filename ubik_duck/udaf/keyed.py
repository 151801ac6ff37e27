"""The suffixes that add a hidden key to a state, and fold it away at the finish."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import duckdb

from ..duck import datatypes
from ..duck.datatypes import Type
from ..duck.engine import run, scratch, value
from ..duck.quoting import literal, struct
from ..errors import UbikError
from .combinators import Array, Combinator, Layer, paired
from .interface import Feed, Part, Scope, row_count

MAX_BUCKETS = 1_048_576
_Bucket = Callable[[str], tuple[str, str]]  # from a key to SQL for whether it is in range, and for its bucket's number


class Keyed(Combinator):
    """A suffix that runs the nested aggregate for each value of a hidden key.

    Its first part records which keys were seen, because the nested aggregate may ignore their rows.
    """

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
        elements, index = paired(feed, self._name)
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
        maps = [number for number, kind in enumerate(layer.types) if kind.id == "map"]
        if maps != [0]:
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


class SumOfLists(Map):
    """ClickHouse's sumMap(keys, values): a list of keys and one of their sums, less those that sum to zero."""

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        self.value_is_state, self.recipe = False, layer.spelled

    def nested_types(self, layer: Layer) -> Sequence[Type]:
        return [datatypes.element(layer.types[1])]

    def keyed(self, feed: Feed) -> Feed:
        entries, _ = paired(feed, "sumMap")
        key, value = entries.args
        return entries.given([value]).where(f"{key} IS NOT NULL").keyed(key)

    def finish(self, scope: Scope, states: list[str]) -> str:
        keys, sums = (
            f"coalesce(list({each} ORDER BY {scope.next_key}) FILTER (WHERE __v <> 0), [])"
            for each in (scope.next_key, "__v")
        )
        return scope.folded(struct([("keys", keys), ("values", sums)]), self.each_key(scope, states))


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
    """Gives a result for each bucket of a key's range."""

    arguments = (1,)
    parameters = 3
    takes = "key, start, end, step"

    def __init__(self, layer: Layer) -> None:
        key = layer.types[-1]
        if key.id in datatypes.INTEGERS:
            self._bucket, self._buckets = self._by_integers(layer)
        elif key.id in datatypes.TIMESTAMPS | {"date"}:
            self._bucket, self._buckets = self._by_times(layer)
        else:
            raise layer.wrong_type(
                f"takes an integer or a time as its key, not {key}", "Cast it: floor(key::DOUBLE)::BIGINT."
            )
        if not 1 <= self._buckets <= MAX_BUCKETS:
            message = f"{layer.name}{layer.parameters} must make between 1 and {MAX_BUCKETS:,} buckets."
            raise UbikError("ARGUMENT_OUT_OF_BOUND", message, "Give start < end and a positive step.")
        super().__init__(layer)
        self.value_is_state = False
        self.keeps += ", per bucket"

    @staticmethod
    def _by_integers(layer: Layer) -> tuple[_Bucket, int]:
        if not all(type(number) is int for number in layer.parameters):
            raise layer.wrong_type("takes integers for start, end and step", "Write sumResample(0, 10, 2)(x, key).")
        start, end, step = layer.parameters

        def bucket(key: str) -> tuple[str, str]:
            wide = f"{key}::HUGEINT"
            return f"{wide} >= {literal(start)} AND {wide} < {literal(end)}", f"({wide} - {literal(start)}) // {step}"

        return bucket, -((start - end) // step) if step > 0 else 0

    @staticmethod
    def _by_times(layer: Layer) -> tuple[_Bucket, int]:
        """Return how times are put in buckets, in UTC, and how many buckets there are.

        A step is a number of months, or else has a fixed length.
        """
        hint = "Write countResample('2026-01-01', '2026-01-02', INTERVAL 1 HOUR)(ts)."
        start, end = (f"{literal(str(given))}::TIMESTAMPTZ" for given in layer.parameters[:2])
        step = f"{literal(str(layer.parameters[2]))}::INTERVAL"
        months = f"(year({step}) * 12 + month({step}))"
        parts = f"{months}, epoch_us({step}), {months} <> 0 AND {step} <> to_months({months}), {start} < {end}"
        try:  # the last column only checks that both are times
            ((in_months, micros, is_mixed, _),) = run(scratch(), f"SELECT {parts}")
        except duckdb.Error:
            is_mixed = True
        if is_mixed or not all(isinstance(given, str) for given in layer.parameters):
            raise layer.wrong_type(
                "of a time takes two times and an interval, in months or else in days and less", hint
            )

        def bucket(key: str) -> tuple[str, str]:
            time, first = f"make_timestamp(epoch_us({key}))", f"make_timestamp(epoch_us({start}))"
            number = (
                f"date_sub('month', {first}, {time}) // {in_months}"
                if in_months
                else f"(epoch_us({key}) - epoch_us({start})) // {micros}"
            )
            return f"epoch_us({key}) >= epoch_us({start}) AND epoch_us({key}) < epoch_us({end})", number

        is_inside, last = bucket(f"({end} - INTERVAL 1 MICROSECOND)")
        return bucket, value(scratch(), f"SELECT CASE WHEN {is_inside} AND {micros} > 0 THEN {last} + 1 ELSE 0 END")

    def parts(self, feed: Feed) -> list[Part]:
        *args, key = feed.args
        is_inside, number = self._bucket(key)
        return self.inner.parts(feed.given(args).where(is_inside).keyed(f"({number})::BIGINT"))

    def value(self, columns: list[list[str]]) -> None:
        return None

    def finish(self, scope: Scope, states: list[str]) -> str:
        buckets = f"SELECT {scope.listed}, unnest(range({self._buckets})) AS {scope.next_key} FROM {scope.groups}"
        return scope.folded(f"list(__v ORDER BY {scope.next_key})", self.inner.finish(scope.deeper(buckets), states))
