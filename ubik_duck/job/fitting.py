"""Finds column types that fit both the streams and the query, and wider ones when a value does not."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from ..duck.quoting import fold
from ..errors import UbikError
from ..formats.payloads import Payload
from ..plan.output import Plan
from ..plan.planner import Planner
from ..schema.fields import Field, Schema, Schemas, types_by_stream
from ..syntax.query import Query
from . import drift
from .inputs import Input
from .sampling import Sampler

_MISSING = re.compile(r'(?:Referenced column|column named|Column) "?((?<=")[^"]+|\w+(?= not found))')
_MISSING_TABLE = re.compile(r'Referenced table "([^".]+)')  # what DuckDB takes the `a` of `a.b` for
_OWNER = re.compile(r'"([^"]+)" does not have a column named')
_AMBIGUOUS = re.compile(r'Ambiguous reference to column name "([^"]+)"')
_NO_COLUMNS = re.compile("no columns|without selection list|same number of result columns")
Fit = tuple[Schemas, Plan]
Column = tuple[str, str]  # a stream's key, and a name
Choices = dict[Column, list[Field]]


@dataclass(frozen=True)
class Fitter:
    """Tries types for the streams' columns against a planner. The samplers go on learning as the job runs."""

    planner: Planner
    samplers: Mapping[str, Sampler]
    shared: Collection[str]  # the names in a `schema` for several streams
    plans: dict[str, Plan | UbikError]  # all that have been made

    @staticmethod
    def of(planner: Planner, inputs: Mapping[str, Input]) -> Fitter:
        samplers = {key: Sampler(planner.query, stream) for key, stream in inputs.items()}
        return Fitter(planner, samplers, {name for stream in inputs.values() for name in stream.shared_types}, {})

    def using(self, planner: Planner) -> Fitter:
        return replace(self, planner=planner, plans=self.plans if planner.query is self.planner.query else {})

    def plan(self, schemas: Schemas) -> Plan:
        types = types_by_stream(schemas)
        if (key := repr((self.planner, types))) not in self.plans:
            try:
                self.plans[key] = self.planner.plan(types)
            except UbikError as error:
                self.plans[key] = error
        if isinstance(found := self.plans[key], UbikError):
            raise found
        return found

    def fit(
        self, settled: Schemas | None = None, *, surveyed: Collection[str] = (), kept: Schemas | None = None
    ) -> Fit:
        """Return types that fit, and their plan. The `settled` streams keep their schemas, and the `kept` columns their types.

        The streams to be `surveyed` are read whole first.
        """
        settled, fixed = settled or {}, _only(kept or {})
        taken = {(key, name.lower()) for key, name in fixed}
        free = {key: sampler for key, sampler in self.samplers.items() if key not in settled}
        for key, sampler in free.items():
            sampler.look(thorough=key in surveyed)
        self._check_shared(free)
        guesser = _Guesser(self.planner.query, free, settled)
        while True:
            offered = {
                (key, name): found
                for key, each in free.items()
                for name, found in each.choices().items()
                if (key, name.lower()) not in taken
            }
            try:
                schemas, plan = self._first_that_binds(_only(settled) | fixed | offered)
            except UbikError as error:
                if guesser.learns_from(error):
                    continue
                doubts = [doubt for sampler in free.values() for doubt in sampler.doubts()]
                advises_cast = doubts and "CAST(" in error.hint  # which would fail on such text, or misread it
                message = " ".join([error.message, *doubts])
                raise UbikError(error.code, message, "" if advises_cast else error.hint) from None
            unsure = [
                sampler
                for key, sampler in free.items()
                if not sampler.is_surveyed
                and any(sampler.may_lack(*each) for each in plan.programs[key].columns.items())
            ]
            if not unsure:
                return schemas, plan
            for sampler in unsure:
                sampler.survey()

    def _check_shared(self, free: Mapping[str, Sampler]) -> None:
        if len(free) == len(self.samplers) and all(sampler.lists_columns for sampler in free.values()):
            for name in sorted(self.shared):
                if not any(sampler.has(name) for sampler in free.values()):
                    raise UbikError("USAGE", f"schema names {name}, which every stream lacks.", "Check its spelling.")

    def _candidates(self, choices: Choices) -> Iterator[dict[Column, Field]]:
        """Yield the widest types first, then with one column read another way, then with all of them."""
        widest = {column: found[0] for column, found in choices.items()}
        others = {
            (key, name): found[1:]
            for (key, name), found in choices.items()
            if self.samplers[key].is_read(name) and found[1:]
        }
        yield widest
        yield from (widest | {column: other} for column in list(others)[:20] for other in others[column])
        narrowed = widest | {
            column: found[0] for column, found in others.items() if widest[column].type in ("VARCHAR", "JSON")
        }
        yield narrowed
        yield from (narrowed | {column: other} for column in list(others)[:20] for other in others[column])

    def _first_that_binds(self, choices: Choices) -> Fit:
        errors = []
        for candidate in self._candidates(choices):
            schemas: Schemas = {key: {} for key in self.samplers}
            for (key, name), field in candidate.items():
                schemas[key][name] = field
            try:
                return schemas, self.plan(schemas)
            except UbikError as error:
                errors.append(error)
                if error.code not in ("BIND_ERROR", "ILLEGAL_TYPE_OF_ARGUMENT") or _MISSING.search(error.message):
                    raise
        raise errors[0]

    def afresh(self, schemas: Schemas, stream: str, payload: Payload) -> Fit | None:
        """Return the fit for a stream's first rows, if this payload has any and the job was planned without."""
        settled = {key: schema for key, schema in schemas.items() if not self.samplers[key].has_no_sample}
        return self.fit(settled) if self.samplers[stream].start_from(payload) else None

    def refit(self, schemas: Schemas, stream: str, wider: Schema) -> Fit | None:
        """Return a fit for those of the stream's wider types that the user has not fixed and the query can take."""
        choices = _only(schemas)
        for name, column in wider.items():
            if column != (old := schemas[stream].get(name)):
                choices[stream, name] = drift.successors(self.samplers[stream], name, old)
        with contextlib.suppress(UbikError):
            fit = self._first_that_binds(choices)
            return fit if fit[0] != schemas else None
        return None


def _only(schemas: Schemas) -> Choices:
    return {(key, name): [field] for key, schema in schemas.items() for name, field in schema.items()}


class _Guesser:
    """Reads from a bind error what the samples lack. A stream with no row yet is taken to have what the query names."""

    def __init__(self, query: Query, samplers: Mapping[str, Sampler], settled: Schemas) -> None:
        self._query, self._samplers = query, samplers
        self._known = list(next(iter(settled.values()), ()))
        self._tried: set[Column] = set()
        for key, sampler in samplers.items():
            for name in query.columns_of(key) if sampler.is_blank else ():
                sampler.assume(name)

    def learns_from(self, error: UbikError) -> bool:
        """Return whether the columns may be different now."""
        message = error.message
        if missing := _MISSING.search(message):
            owner = _OWNER.search(message)
            return self._find(missing[1], owner[1] if owner else "")
        if table := _MISSING_TABLE.search(message):
            return self._find(table[1], "")
        if ambiguous := _AMBIGUOUS.search(message):
            return self._retract(ambiguous[1])
        if _NO_COLUMNS.search(message):
            return self._fill_in()
        return "Could not find key" in message and self._survey(self._samplers)

    def _find(self, name: str, alias: str) -> bool:
        """Look for a column in a stream that has rows, or else assume it for one stream after another."""
        owners = {key: each for key, each in self._samplers.items() if fold(alias) in self._query.aliases[key]}
        suspects = owners or self._samplers
        if self._survey({key: each for key, each in suspects.items() if not each.is_blank}):
            return True
        for key, sampler in suspects.items():
            if sampler.may_gain(name) and (key, name.lower()) not in self._tried:
                self._tried.add((key, name.lower()))
                sampler.assume(name)
                return True
        return self._survey(suspects)

    def _retract(self, name: str) -> bool:
        """Take a column back from the first stream that it was assumed for, which was the wrong one."""
        for key, sampler in self._samplers.items():
            if (key, name.lower()) in self._tried and sampler.has(name):
                sampler.retract(name)
                return True
        return False

    def _fill_in(self) -> bool:
        """Give columns to a stream that has none, as a star needs some: for a union, those of another stream."""
        empty = [each for each in self._samplers.values() if each.is_blank and not each.names]
        model = next((each.names for each in self._samplers.values() if each.names), self._known or ["json"])
        for sampler, name in itertools.product(empty, model):
            sampler.assume(name)
        return bool(empty)

    @staticmethod
    def _survey(samplers: Mapping[str, Sampler]) -> bool:
        pending = [sampler for sampler in samplers.values() if not sampler.is_surveyed]
        for sampler in pending:
            sampler.survey()
        return bool(pending)
