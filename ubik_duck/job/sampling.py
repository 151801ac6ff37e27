"""Schema inference for one stream: what is known of its columns, and the types that each could have."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from ..duck import datatypes, nesting
from ..duck.datatypes import Type
from ..duck.engine import fetch, registered, scratch
from ..errors import UbikError
from ..formats.changes import APPENDS
from ..formats.decoder import Decoder
from ..formats.payloads import LINE, TEXT, Payload, show_json
from ..schema.fields import MAX_COLUMNS, RECORD, Field, ReadSchema, Schema
from ..schema.inference import Observer
from ..schema.notation import Notation
from ..syntax.query import Query
from .inputs import Input, about
from .widening import is_widening

# For a column that has only been NULL, if the query needs a type.
_GUESSES = ("VARCHAR", "BIGINT", "TIMESTAMP", "BOOLEAN", f"{datatypes.UNKNOWN}[]", "BIGINT[]", "JSON")
SHOWN_ROWS = 2000  # of a chunk that is taken as a sample


class Sampler:
    """Infers a stream's column types from samples, from rows that did not fit, and if need be from the whole source."""

    def __init__(self, query: Query, stream: Input) -> None:
        self._query, self._source, self._label = query, stream.source, stream.label
        self._notation = Notation.of(stream.options.csv or {})
        self._unwrapped, changes = stream.unwrapped, stream.changes or APPENDS
        self._hidden, required = changes.hidden, (stream.options.schema or {}) | changes.hidden
        self._required = {name.lower(): (name, kind) for name, kind in required.items()}
        self._declared = {name.lower(): (name, kind) for name, kind in stream.shared_types.items()} | self._required
        mentioned, use = query.mentioned(stream.key), query.use(stream.key)
        self._mentioned = None if mentioned is None else mentioned | changes.columns
        self.use = use = replace(use, named=use.named | changes.columns, whole=use.whole | changes.columns)
        self.new_observer = functools.partial(
            Observer, replace(use, named=use.named.union(self._declared)), self._notation
        )
        self.observer = self.new_observer()
        self._sampled = self.is_surveyed = False
        self._first: Payload | None = None

    def sample(self) -> None:
        """Show the source's samples to the observer, once."""
        if not self._sampled:
            self._sampled = True
            for payload in map(self._unwrapped, self._source.sample()):
                self._first = self._first or payload
                payload.show(self.observer)

    def first_sample(self) -> Payload | None:
        """Return a payload that shows the source's format, if it has any record or header yet."""
        self.sample()
        return self._first

    def look(self, *, thorough: bool) -> None:
        """Sample the source, and survey all of it if `thorough`, or if a star needs every field."""
        with about(self._label):
            self.sample()
            self._check_width()
        if thorough or (self._mentioned is None and not self.observer.closed):
            self.survey()
        absent = self._required.keys() - self._hidden.keys() - self.observer.columns.members.keys()
        if self.observer.closed and absent:
            with about(self._label):
                message = f"schema names {min(absent)}, which the source lacks."
                raise UbikError("USAGE", message, f"Its columns are: {', '.join(self.names)}.")

    @property
    def names(self) -> list[str]:
        """The names of the columns that have been seen or assumed."""
        return [name for name, _ in self.observer.columns.members.values()]

    def has(self, name: str) -> bool:
        return name.lower() in self.observer.columns.members

    @property
    def has_no_sample(self) -> bool:
        """Whether the types were chosen without a row to go by."""
        return self._sampled and not self.observer.rows

    @property
    def lists_columns(self) -> bool:
        """Whether the source names all its columns, as CSV and Parquet do."""
        return self.observer.closed

    @property
    def is_blank(self) -> bool:
        """Whether nothing tells yet what columns the stream has."""
        return not self.observer.rows and not self.lists_columns

    def has_guessed(self, columns: Collection[str]) -> bool:
        return self.has_no_sample and any(name.lower() not in self._declared for name in columns)

    def is_read(self, name: str) -> bool:
        return self._mentioned is None or name.lower() in self._mentioned

    def choices(self) -> dict[str, list[Field]]:
        """Return the fields that each column could be read as, the widest first."""
        choices = {}
        for key, (name, profile) in self.observer.columns.members.items():
            found = profile.choices()
            if key in self._declared:
                found = [profile.as_type(self._declared[key][1])]
            elif self.has_no_sample and key in self._query.times and found[0].type == datatypes.UNKNOWN:
                found.insert(0, Field("TIMESTAMP"))
            elif self.is_read(name):
                kinds = [
                    datatypes.parse(field.type) for field in (found[0], found[-1]) if datatypes.has_unknown(field.type)
                ]
                found += map(Field, dict.fromkeys(guess for kind in kinds for guess in self._guesses(kind)))
            if self.is_read(name):
                found = self.observer.lineage.choices(name, found, is_declared=key in self._declared)
            choices[name] = list(map(profile.completed, found))
        absent = (pair for key, pair in self._required.items() if not self.has(key))
        return choices | {name: [self.observer.unseen().as_type(kind)] for name, kind in absent}

    def _guesses(self, kind: Type) -> Iterator[str]:
        """Yield the type with each guess in each place that the query names, and that has only been NULL."""
        if datatypes.is_unknown(kind):
            yield from _GUESSES
        members = nesting.members(kind)
        for place, (member, inner) in enumerate(members):
            for guess in self._guesses(inner) if kind.id != "struct" or member.lower() in self.use.named else ():
                yield nesting.spelled(kind, [guess if i == place else str(each) for i, (_, each) in enumerate(members)])

    def wanted(self, schema: Schema) -> ReadSchema:
        """Return what a decoder must read of these columns. A declared type says all that is wanted of an object."""
        kinds = {name: datatypes.parse(field.type) for name, field in schema.items()}
        closed = {
            name: self.use.whole_objects(name, kind)
            for name, kind in kinds.items()
            if name.lower() not in self._declared
        }
        return ReadSchema(
            {name: replace(schema[name], type=self.use.narrowed(name, kind)) for name, kind in kinds.items()},
            closed | ({RECORD: frozenset([""])} if self.use.takes_all else {}),
        )

    def _check_width(self) -> None:
        if self.observer.is_too_wide:
            message = f"{self._source.name} has more than the limit of {MAX_COLUMNS:,} columns."
            hint = "Nest the keys in one object, or read the text with format='lines' and use the JSON functions."
            raise UbikError("LIMIT_EXCEEDED", message, hint)

    def may_lack(self, name: str, kind: str) -> bool:
        """Return whether the samples may have missed what the query would see: a type, or a field of an object taken whole."""
        kind = self.use.narrowed(name, datatypes.parse(kind))
        objects = {inner or name.lower() for inner in datatypes.names_of_structs(datatypes.parse(kind))}
        is_inferred = not self.observer.closed and name.lower() not in self._declared
        return datatypes.has_unknown(kind) or (is_inferred and any(p[-1].lower() in objects for p in self._query.paths))

    def may_gain(self, name: str) -> bool:
        """Return whether the stream can be assumed to have a column that no row has shown."""
        is_declared = name.lower() in self._declared and not self.lists_columns
        return not self.has(name) and (self.is_blank or is_declared)

    def assume(self, name: str) -> None:
        """Assume that the stream has a column, which has been NULL so far."""
        self.observer.columns.member(name)

    def retract(self, name: str) -> None:
        """Take back the assumption of a column."""
        del self.observer.columns.members[name.lower()]

    def doubts(self) -> list[str]:
        """Return a sentence for each column that is text only because its dates or numbers are ambiguous."""
        members = self.observer.columns.members.values()
        return list(filter(None, (profile.ambiguity(name) for name, profile in members if self.is_read(name))))

    def survey(self) -> None:
        """Look through the whole source for fields and values that the samples missed."""
        if self.is_surveyed:
            return
        self.is_surveyed, con = True, scratch()
        shapes: set[str] = set()
        for payload in map(self._unwrapped, self._source.survey()):
            if payload.kind == "json":
                shaped = f"SELECT TRY(json_structure({TEXT}))::VARCHAR, first({TEXT}) FROM __ubik_survey"
                with registered(con, "__ubik_survey", payload.texts()):
                    found = fetch(con, f"{shaped} GROUP BY 1 ORDER BY min({LINE}) LIMIT 1000")
                new = {
                    shape: text for shape, text in zip(*found.to_pydict().values(), strict=True) if shape not in shapes
                }
                shapes.update(new)
                show_json(list(new.values()), self.observer)
                self._check_width()
            else:
                payload.show(self.observer, ())
            schema = {name: found[0] for name, found in self.choices().items() if self.is_read(name)}
            if payload.kind != "typed":
                self.show_misfits(payload, Decoder(con, ReadSchema(schema)).decode(payload).misfits)

    def show_misfits(self, payload: Payload, misfits: Mapping[str, list[int]]) -> None:
        if misfits:
            payload.show(self.observer, {line for lines in misfits.values() for line in lines[:200]})

    def start_from(self, payload: Payload) -> bool:
        """Forget all that was assumed, and sample this payload, if it has a row. Return whether it has."""
        observer = self.new_observer()
        payload.show(observer, range(SHOWN_ROWS))
        if observer.rows:
            self.observer, self._sampled, self.is_surveyed = observer, not self._source.replayable, False
        return bool(observer.rows)

    def resumed(self, stored: Schema) -> Schema | str:
        """Return the stored schema with the declared types, or else what keeps them from being a widening."""
        schema, names = dict(stored), {name.lower(): name for name in stored}
        for key, (name, kind) in self._declared.items():
            old = stored.get(names.get(key, ""))
            if old and self.is_read(name) and not is_widening(old.type, kind):
                return f"the column {name} was {old.type}, and {kind} does not widen that"
            if old:
                schema[names[key]] = replace(old, type=kind)
        return schema
