"""What is known of one stream's columns, and the types that each could have."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from ..duck import datatypes
from ..duck.engine import fetch, registered, scratch
from ..duck.quoting import fold
from ..errors import UbikError
from ..formats.decoder import Decoder
from ..formats.inference import Observer
from ..formats.notation import Notation
from ..formats.payloads import LINE, TEXT, Payload, show_json
from ..formats.schema import MAX_COLUMNS, Field, Schema
from ..planner.query import Query
from .inputs import Input, about
from .widening import is_widening

# For a column that has only been NULL, if the query needs a type.
_GUESSES = ("VARCHAR", "BIGINT", "TIMESTAMP", "BOOLEAN", f"{datatypes.UNKNOWN}[]", "BIGINT[]", "JSON")


class Sampler:
    """It goes by samples of the source, by a survey of all of it if need be, and by the rows that did not fit."""

    def __init__(self, query: Query, stream: Input) -> None:
        self._query, self._source, self._label = query, stream.source, stream.label
        self._notation = Notation.of(stream.options.csv or {})
        self._required = {name.lower(): (name, kind) for name, kind in (stream.options.schema or {}).items()}
        self._declared = {name.lower(): (name, kind) for name, kind in stream.shared_types.items()} | self._required
        self._mentioned = query.mentioned(stream.key)
        self._observer = self._new_observer()
        self._sampled = self.is_surveyed = False
        self._first: Payload | None = None

    def _new_observer(self) -> Observer:
        named, whole = self._query.names | self._declared.keys(), {path[-1].lower() for path in self._query.paths}
        return Observer(named, self._mentioned is None, whole, self._notation)

    def _sample(self) -> None:
        if not self._sampled:
            self._sampled = True
            for payload in self._source.sample():
                self._first = self._first or payload
                payload.show(self._observer)

    def first_sample(self) -> Payload | None:
        """Return a payload that shows the source's format, if it has any record or header yet."""
        self._sample()
        return self._first

    def look(self, *, thorough: bool) -> None:
        """`thorough` reads the whole source."""
        with about(self._label):
            self._sample()
            self._check_width()
        if thorough or (self._mentioned is None and not self._observer.closed):
            self.survey()
        if self._observer.closed and (absent := self._required.keys() - self._observer.columns.members.keys()):
            with about(self._label):
                message = f"schema names {min(absent)}, which the source lacks."
                raise UbikError("USAGE", message, f"Its columns are: {', '.join(self.names)}.")

    @property
    def names(self) -> list[str]:
        """Of the columns that have been seen or assumed."""
        return [name for name, _ in self._observer.columns.members.values()]

    def has(self, name: str) -> bool:
        return name.lower() in self._observer.columns.members

    @property
    def has_no_sample(self) -> bool:
        """Whether the types were chosen without a row to go by."""
        return self._sampled and not self._observer.rows

    @property
    def lists_columns(self) -> bool:
        """Whether the source does, as CSV and Parquet do."""
        return self._observer.closed

    @property
    def is_blank(self) -> bool:
        """Whether nothing tells what columns it has."""
        return not self._observer.rows and not self.lists_columns

    def has_guessed(self, columns: Collection[str]) -> bool:
        return self.has_no_sample and any(name.lower() not in self._declared for name in columns)

    def is_read(self, name: str) -> bool:
        return self._mentioned is None or name.lower() in self._mentioned

    def choices(self) -> dict[str, list[Field]]:
        """For each column, the widest first."""
        choices = {}
        for key, (name, evidence) in self._observer.columns.members.items():
            found = evidence.choices()
            if key in self._declared:
                found = [evidence.as_type(self._declared[key][1])]
            elif self.has_no_sample and key in self._query.times and found[0].type == datatypes.UNKNOWN:
                found.insert(0, Field("TIMESTAMP"))
            elif found[-1].type == datatypes.UNKNOWN:
                found += map(Field, _GUESSES)
            elif self.has_no_sample:
                kind = found[0].type
                blanks = re.finditer(datatypes.UNKNOWN, kind)
                found += [Field(kind[: at.start()] + guess + kind[at.end() :]) for at in blanks for guess in _GUESSES]
            if self.is_read(name):
                found = self._observer.lineage.choices(name, found, is_declared=key in self._declared)
            choices[name] = [replace(field, key=evidence.key) for field in found]
        absent = (pair for key, pair in self._required.items() if not self.has(key))
        return choices | {name: [self._observer.unseen().as_type(kind)] for name, kind in absent}

    def choices_for(self, name: str) -> list[Field]:
        return self.choices()[self._observer.columns.members[name.lower()][0]]

    def _check_width(self) -> None:
        if self._observer.is_too_wide:
            message = f"{self._source.name} has more than the limit of {MAX_COLUMNS:,} columns."
            hint = "Nest the keys in one object, or read the text with format='lines' and use the JSON functions."
            raise UbikError("LIMIT_EXCEEDED", message, hint)

    def may_lack(self, name: str, kind: str) -> bool:
        """Whether the samples may have missed what the query would see: a type, or a field of an object taken whole."""
        objects = {inner or name.lower() for inner in datatypes.names_of_structs(datatypes.parse(kind))}
        is_inferred = not self._observer.closed and name.lower() not in self._declared
        return datatypes.has_unknown(kind) or (is_inferred and any(p[-1].lower() in objects for p in self._query.paths))

    def may_gain(self, name: str) -> bool:
        """Whether it can be taken to have a column that no row has shown."""
        is_declared = name.lower() in self._declared and not self.lists_columns
        return not self.has(name) and (self.is_blank or is_declared)

    def assume(self, name: str, *, is_object: bool = False) -> None:
        """A column that is all NULL so far. An object has the fields that the query names."""
        evidence = self._observer.columns.member(name)
        for path in self._query.paths if is_object else ():
            if fold(path[0]) == fold(name):
                evidence.add(_nested(path[1:]))

    def assume_fields(self, alias: str, name: str) -> None:
        """A column, with any fields of it that the query names after the alias of the stream."""
        evidence = self._observer.columns.member(name)
        for path in self._query.paths:
            if len(path) > 2 and (fold(path[0]), fold(path[1])) == (fold(alias), fold(name)):
                evidence.add(_nested(path[2:]))

    def retract(self, name: str) -> None:
        """Takes an assumption back."""
        del self._observer.columns.members[name.lower()]

    def doubts(self) -> list[str]:
        members = self._observer.columns.members.values()
        return [doubt for name, evidence in members if self.is_read(name) and (doubt := evidence.doubt(name))]

    def survey(self) -> None:
        """Looks through the whole source for fields and values that the samples missed."""
        if self.is_surveyed:
            return
        self.is_surveyed, con = True, scratch()
        shapes: set[str] = set()
        for payload in self._source.survey():
            if payload.kind == "json":
                shaped = f"SELECT TRY(json_structure({TEXT}))::VARCHAR, first({TEXT}) FROM __ubik_survey"
                with registered(con, "__ubik_survey", payload.texts()):
                    found = fetch(con, f"{shaped} GROUP BY 1 ORDER BY min({LINE}) LIMIT 1000")
                new = {
                    shape: text for shape, text in zip(*found.to_pydict().values(), strict=True) if shape not in shapes
                }
                shapes.update(new)
                show_json(list(new.values()), self._observer)
                self._check_width()
            else:
                payload.show(self._observer, [])
            schema = {name: found[0] for name, found in self.choices().items() if self.is_read(name)}
            if payload.kind != "typed":
                self._observe(payload, Decoder(con, schema).decode(payload).misfits)

    def _observe(self, payload: Payload, misfits: Mapping[str, list[int]]) -> None:
        if misfits:
            payload.show(self._observer, {line for lines in misfits.values() for line in lines[:200]})

    def start_from(self, payload: Payload) -> bool:
        """Forgets all that was assumed, if this payload has a row. Gives whether it has."""
        observer = self._new_observer()
        payload.show(observer, range(2000))
        if observer.rows:
            self._observer, self._sampled, self.is_surveyed = observer, not self._source.replayable, False
        return bool(observer.rows)

    def wider(self, schema: Schema, payload: Payload, misfits: Mapping[str, list[int]]) -> Schema:
        """The schema with types that take these values too, whether or not the query does."""
        self._sample()
        self._observe(payload, misfits)
        members = self._observer.columns.members
        for name in misfits:
            if name.lower() in members and (evidence := members[name.lower()][1]).choices()[0] == schema[name]:
                evidence.kinds["VARCHAR"] += 1  # it only looks like its type, as 0000-00-00 does
        return schema | {name: members[name.lower()][1].choices()[0] for name in misfits if name.lower() in members}

    def has_long_integers(self, name: str, payload: Payload) -> bool:
        """Whether the samples or this payload give the column an integer that a DOUBLE may round."""
        payload.show(self._observer, range(2000))
        return self._observer.columns.member(name).has_long_integers

    def resumed(self, stored: Schema) -> Schema | str:
        """The stored schema with the declared types, or else what keeps them from being a widening."""
        schema, names = dict(stored), {name.lower(): name for name in stored}
        for key, (name, kind) in self._declared.items():
            old = stored.get(names.get(key, ""))
            if old and self.is_read(name) and not is_widening(old.type, kind):
                return f"the column {name} was {old.type}, and {kind} does not widen that"
            if old:
                schema[names[key]] = replace(old, type=kind)
        return schema


def _nested(keys: Collection[str]) -> Any:
    """NULL within an object for each key."""
    nested: Any = None
    for key in reversed(list(keys)):
        nested = {key: nested}
    return nested
