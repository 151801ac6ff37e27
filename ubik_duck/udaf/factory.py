"""From a name and arguments to an aggregate: strip the longest suffix, resolve the rest, wrap it."""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import duckdb

from ..duck import catalog, datatypes
from ..duck.datatypes import Type
from ..errors import UbikError, describe
from . import combinators, keyed, registry
from .bases import Call, Definition, Order, Pick
from .combinators import Combinator, Distinct, If, Layer, Null, Ordered
from .interface import Aggregate, Recipe
from .states import Merge, State

SUFFIXES: dict[str, type[Combinator]] = {
    kind.__name__: kind
    for kind in (
        *(If, combinators.Array, keyed.ForEach, keyed.Map, combinators.Tuple, Distinct, keyed.Resample),
        *(keyed.ArgMin, keyed.ArgMax, combinators.OrNull, combinators.OrDefault),
        *(State, Merge, combinators.SimpleState),
    )
}
_LONGEST_FIRST = sorted([*SUFFIXES, "Null"], key=len, reverse=True)
_MAX_SUFFIXES = 12


@dataclass(frozen=True)
class Chain:
    """A base aggregate and its suffixes, from the innermost out, as in sumArrayIf."""

    base: Definition
    suffixes: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.base.name + "".join(self.suffixes)

    @property
    def nested(self) -> Chain:
        return Chain(self.base, self.suffixes[:-1])

    def wrapped(self, suffix: str) -> Chain:
        """Return the chain with one more suffix, or raise if that may not follow."""
        if suffix == "Null":
            message = f"{self.name}Null does not exist: Null is applied for you where a base skips NULLs."
            raise UbikError("UNKNOWN_AGGREGATE_FUNCTION", message, f"Did you mean {self.name}OrNull?")
        if self.suffixes[-1:] == (suffix,) and not SUFFIXES[suffix].repeats:
            raise UbikError("ILLEGAL_AGGREGATION", f"{self.name}{suffix} repeats {suffix}.", f"Use {self.name}.")
        if len(self.suffixes) == _MAX_SUFFIXES:
            raise UbikError("LIMIT_EXCEEDED", f"A name takes at most {_MAX_SUFFIXES} suffixes.", "Use fewer.")
        return Chain(self.base, (*self.suffixes, suffix))

    def through(self, suffix: str) -> int:
        """Return how many suffixes there are up to and including the outermost of this name; 0 if there is none."""
        return max((number for number, each in enumerate(self.suffixes, 1) if each == suffix), default=0)

    def require_durable(self) -> None:
        if self.base.refusal:
            durable = ", ".join(entry.name for entry in registry.definitions() if not entry.refusal)
            named = f"{self.base.name} (in {self.name})" if self.suffixes else self.name
            raise UbikError(
                "DURABILITY_NOT_SUPPORTED",
                f"{named} cannot be checkpointed: {self.base.refusal}. The durable aggregates are: {durable}.",
                "Use a durable aggregate, or run a one-off query with ubik_duck.sql().",
            )

    @property
    def in_recipe(self) -> tuple[str, ...]:
        """The suffixes that shape its state. Distinct stores raw arguments, so all inside it do."""
        raw = self.through("Distinct")
        return self.suffixes[:raw] + tuple(name for name in self.suffixes[raw:] if SUFFIXES[name].in_recipe)


def _split(name: str) -> tuple[str, str] | None:
    suffix = next((suffix for suffix in _LONGEST_FIRST if name.endswith(suffix.lower())), None)
    return (name[: -len(suffix)], suffix) if suffix and len(suffix) < len(name) else None


def resolve(name: str) -> Chain | None:
    """Return the chain that a function's name spells, if it is an aggregate's."""
    name = name.lower()
    if base := registry.find(name):
        own = _with_suffix(name) if registry.is_clickhouses(name) else None  # as groupArray is, for a user's `group`
        return own if own and own.base.version is not None else Chain(base)
    # DuckDB's alias countif gives NULL for no rows. The combinator gives 0.
    if name != "countif" and (function := catalog.lookup(name)):
        return Chain(registry.foreign(name)) if function.is_aggregate else None
    return _with_suffix(name)


def _with_suffix(name: str) -> Chain | None:
    split = _split(name)
    nested = split and resolve(split[0])
    return nested.wrapped(split[1]) if split and nested else None


def unknown(name: str) -> UbikError | None:
    """Return the error for a function that does not exist, if its name looks meant for an aggregate."""
    known = [base + suffix for base in registry.names() for suffix in ("", *SUFFIXES)]
    spellings = {spelling.lower(): spelling for spelling in known}
    near = difflib.get_close_matches(name.lower(), spellings, 1, 0.8)
    if not _split(name.lower()) and not (near and not registry.find(near[0])):
        return None
    hint = f"Did you mean {spellings[near[0]]}?" if near else "FROM ubik_aggregates() lists the bases."
    return UbikError("UNKNOWN_AGGREGATE_FUNCTION", f"There is no aggregate named {name}.", hint)


@dataclass(frozen=True)
class Argument:
    """An argument of a call, as the planner knows it."""

    type: Type
    constant: tuple[Any] | None = None  # its value, if it has one before any row is read


@dataclass(frozen=True)
class Reading:
    """One way to share a call's arguments out: how many arguments and parameters each layer takes."""

    counts: tuple[tuple[int, int], ...]

    def roles(self, parameters_in_front: bool) -> list[bool]:
        """Return for each written argument whether it is a parameter."""
        roles = []
        for arguments, parameters in self.counts:
            roles += [False] * arguments
            if not parameters_in_front:
                roles += [True] * parameters
        return roles


def readings(chain: Chain) -> Iterator[Reading]:
    """Yield each way to divide a call's arguments among the layers, from the base or else from the outermost Merge."""
    merged = chain.through("Merge")
    innermost = list(itertools.product(chain.base.arguments, chain.base.parameters))
    if merged:
        fixed = sum(SUFFIXES[suffix].parameters for suffix in chain.suffixes[:merged])
        # A Merge may repeat the base's parameters, those of the suffixes, both or neither.
        counts = {own + more for own in (0, *chain.base.parameters) for more in (0, fixed)}
        innermost = [(1, count) for count in sorted(counts)]
    outer = [[(n, SUFFIXES[name].parameters) for n in SUFFIXES[name].arguments] for name in chain.suffixes[merged:]]
    return map(Reading, itertools.product(innermost, *outer))


def bind(
    chain: Chain, arguments: Sequence[Argument], front: Sequence[Any] | None = None
) -> tuple[Aggregate, list[int]]:
    """Return the aggregate for a call, and which of the call's arguments it is fed."""
    errors = []
    for reading in readings(chain):
        roles = reading.roles(front is not None)
        if len(roles) != len(arguments) or (front is not None and len(front) != sum(n for _, n in reading.counts)):
            continue
        fed = [i for i, is_parameter in enumerate(roles) if not is_parameter]
        inline = [argument.constant for argument, role in zip(arguments, roles, strict=True) if role]
        try:
            if None in inline:
                message = f"The parameters of {chain.name} must be constants."
                raise UbikError("NUMBER_OF_ARGUMENTS_DOESNT_MATCH", message, _usage(chain))
            parameters = tuple(front or (constant[0] for constant in inline if constant))
            return _build(chain, reading.counts, [arguments[i].type for i in fed], parameters), fed
        except UbikError as error:
            errors.append(error)
    if errors:
        raise min(errors, key=lambda error: error.code == "NUMBER_OF_ARGUMENTS_DOESNT_MATCH")
    raise _wrong_count(chain, arguments, front)


def _build(
    chain: Chain, counts: Sequence[tuple[int, int]], types: Sequence[Type], parameters: tuple[Any, ...]
) -> Aggregate:
    if not chain.suffixes:
        return _base(chain.base, types, parameters)
    kind = SUFFIXES[chain.suffixes[-1]]
    if kind is Merge:
        return Merge(chain.name, types[0], lambda recipe: _from_recipe(chain, recipe, parameters))
    if chain.name == "sumMap" and [each.id in datatypes.LISTS for each in types] == [True, True]:
        kind = keyed.SumOfLists
    split = len(parameters) - kind.parameters
    layer = Layer(
        chain.name,
        tuple(types),
        counts[-1][0],
        parameters[split:],
        lambda nested: _build(chain.nested, counts[:-1], nested, parameters[:split]),
        Recipe(chain.base.name, chain.suffixes, parameters, tuple(map(str, types)), chain.base.version),
    )
    aggregate = kind(layer)
    return Null(aggregate, types) if kind.notices_rows and aggregate.skips_nulls else aggregate


def _base(definition: Definition, types: Sequence[Type], parameters: tuple[Any, ...]) -> Aggregate:
    known = tuple(datatypes.parse(definition.null_type) if datatypes.is_unknown(kind) else kind for kind in types)
    try:
        base = definition.build(Call(definition, known, parameters))
        _ = base.result_type  # DuckDB checks the arguments as it binds the call
    except duckdb.Error as error:
        cause = describe(error).split(" Candidate functions")[0]
        if "between" in cause or "range" in cause:
            raise UbikError("ARGUMENT_OUT_OF_BOUND", cause, f"Check the parameters of {definition.name}.") from None
        hint = "Cast the argument, or give its column a type with the schema option."
        raise UbikError("ILLEGAL_TYPE_OF_ARGUMENT", cause, hint) from None
    return base


def _from_recipe(merge: Chain, recipe: Recipe, given: tuple[Any, ...]) -> Aggregate:
    base = merge.base
    if (base.name, merge.nested.in_recipe) != (recipe.base, recipe.suffixes):
        message = f"{merge.name} cannot merge a state of {recipe.name}."
        raise UbikError("ILLEGAL_TYPE_OF_ARGUMENT", message, f"Use {recipe.name}Merge.")
    if base.version != recipe.version:
        message = f"This state is of {base.name} version {recipe.version}, and version {base.version} is registered."
        raise UbikError("ILLEGAL_TYPE_OF_ARGUMENT", message, "Register the version that wrote it.")
    split = len(recipe.parameters) - sum(SUFFIXES[suffix].parameters for suffix in recipe.suffixes)
    own, fixed = recipe.parameters[:split], recipe.parameters[split:]
    if fixed and len(given) >= len(fixed):
        given, repeated = given[: -len(fixed)], given[-len(fixed) :]
        if repeated != fixed:
            message = f"{merge.name}{repeated} cannot merge a state of {recipe.name}{fixed}."
            raise UbikError("ILLEGAL_TYPE_OF_ARGUMENT", message, "Repeat the same buckets, or leave them out.")
    arguments = [Argument(datatypes.parse(kind)) for kind in recipe.types]
    return bind(Chain(base, recipe.suffixes), arguments, (given or own) + fixed)[0]


def _usage(chain: Chain) -> str:
    base = ["x", "y"][: max(1, min(chain.base.arguments))] + ["parameter"] * min(chain.base.parameters)
    for suffix in chain.suffixes:
        base = ["state"] if suffix == "Merge" else [*base, SUFFIXES[suffix].takes]
    return f"Call it as {chain.name}({', '.join(filter(None, base))})."


def _wrong_count(chain: Chain, arguments: Sequence[Argument], front: Sequence[Any] | None) -> UbikError:
    fewest = min(len(reading.roles(front is not None)) for reading in readings(chain))
    message = f"{chain.name} does not take {len(arguments)} argument(s)"
    message += "." if front is None else f" and {len(front)} parameter(s)."
    if "If" in chain.suffixes and len(arguments) == fewest - 1:
        if arguments and all(argument.type.id != "boolean" for argument in arguments):
            return If.no_condition(chain.name, arguments[-1].type)
        message += " Is the value or the condition missing?"
    return UbikError("NUMBER_OF_ARGUMENTS_DOESNT_MATCH", message, _usage(chain))


def ordered(aggregate: Aggregate, order: Order) -> Aggregate:
    """Return the aggregate with a call's ORDER BY, whose keys are fed after the arguments."""
    return aggregate.ordered_by(order) if isinstance(aggregate, Pick) else Ordered(aggregate, order)


def distinct(chain: Chain) -> Chain:
    """Return the chain for a call with DISTINCT."""
    return chain if chain.suffixes[-1:] == ("Distinct",) else replace(chain, suffixes=(*chain.suffixes, "Distinct"))
