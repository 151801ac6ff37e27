"""The streams that a job reads: from what the user gives, to an open source for each."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

import duckdb

from ..checkpoint.progress import SOURCE
from ..connectors.schemes import open_source
from ..connectors.secrets import may_hold_password
from ..connectors.source import STAR, Source
from ..duck.quoting import commas, fold
from ..duck.typed_table import collated_columns, collation_refusal
from ..errors import UbikError, placed, within
from ..formats.changes import APPENDS, KEY, ChangeFormat
from ..formats.payloads import Payload
from ..options import Options, parse_stream_options
from ..syntax import addresses
from ..syntax.query import Query
from ..syntax.script import Script


@dataclass(frozen=True)
class Given:
    """A stream as the user gave it."""

    name: str  # empty for `source`
    origin: Any = dataclasses.field(repr=False)
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False)  # checked options


@dataclass(frozen=True)
class Input:
    """A stream that the query reads."""

    key: str
    name: str
    source: Source
    options: Options  # the job's, with its own in their place
    shared_types: Mapping[str, str]  # of a `schema` for several streams, which may name columns that this one lacks
    delay: int | None  # the watermark's, or None for no watermark
    label: str  # its name, if messages must tell it from other streams
    is_history: bool  # it is read to its end once, in a job that follows
    changes: ChangeFormat | None  # None if nothing says whether it changes

    def unwrapped(self, payload: Payload) -> Payload:
        """Return one of the source's payloads as rows of the stream's own columns."""
        if self.changes and self.changes.kind == "debezium":
            from ..formats.debezium.payload import DebeziumRows

            return cast(Payload, DebeziumRows(payload, self.changes.key))
        return payload


def given_streams(source: Any, streams: Any) -> dict[str, Given]:
    """Return the streams that the user has given, by key."""
    if not isinstance(streams, Mapping | None) or not all(name and isinstance(name, str) for name in streams or ()):
        raise UbikError("USAGE", "streams must be a dict from names to sources.", "As in {'orders': 'orders.csv'}.")
    given = {} if source is None else {SOURCE: Given("", source)}
    for name, stream in (streams or {}).items():
        if twin := given.get(fold(name)):
            message = f"The streams {twin.name} and {name} have the same name, as SQL ignores case."
            raise UbikError("USAGE", message, "Give each its own.")
        with about(name):
            given[fold(name)] = _with_overrides(name, stream) if isinstance(stream, Mapping) else Given(name, stream)
    return given


def with_addresses(given: Mapping[str, Given], sql: str, tables: Collection[str]) -> dict[str, Given]:
    """Return the streams with one for each path or address in the query, unless that only names the source."""
    source, found = given[SOURCE].origin if SOURCE in given else None, dict(given)
    for address in addresses.in_query(Script.of(sql).tree(), [*given, *tables]):
        if "://" in address.path and may_hold_password(address.path):
            message = "An address in FROM has a password, and a query's text is stored and shown."
            raise UbikError("USAGE", message, "Write a plain name in FROM, and give the address in streams.")
        is_source = isinstance(source, str | os.PathLike) and address.is_bare and os.fspath(source) == address.path
        if not is_source:
            with about(address.path):
                found[address.key] = Given(address.path, address.path, parse_stream_options(address.options))
    return found


def _with_overrides(name: str, stream: Mapping[str, Any]) -> Given:
    if stream.get("source") is None:
        hint = "Give {'source': ..., 'watermark_delay': ...}. Columns in a dict must be made a DataFrame first."
        raise UbikError("USAGE", "Its dict has no source.", hint)
    overrides = {option: setting for option, setting in stream.items() if option != "source"}
    return Given(name, stream["source"], parse_stream_options(overrides))


def about(label: str) -> contextlib.AbstractContextManager[None]:
    """Name the stream in an error, if it has a label."""
    return within(label and f"the stream {label}")


def labelled(label: str, message: str) -> str:
    return placed(label and f"the stream {label}", message)


def check_names(given: Mapping[str, Given], tables: Collection[str]) -> None:
    if both := [name for name in tables if name and fold(name) in given]:
        raise UbikError("USAGE", f"{both[0]} is the name of both a table and a stream.", "Give each its own.")


def open_inputs(
    given: Mapping[str, Given], query: Query, options: Options, own_files: Collection[str], *, relation: bool
) -> dict[str, Input]:
    """Open the streams that the query reads, and return them by key. The caller closes their sources."""
    if SOURCE in query.streams and SOURCE not in given:
        raise _no_such_stream(query.streams[SOURCE], [each.name for each in given.values()])
    _refuse_shared_origins([given[key].origin for key in query.streams])
    inputs, is_one_of_several = {}, len(query.streams) > 1
    shared_types = (options.schema or {}) if is_one_of_several else {}
    common = dataclasses.replace(options, schema=None) if is_one_of_several else options
    shared: dict[str, Any] = {}
    with contextlib.ExitStack() as opened:
        for key, spelling in query.streams.items():
            name, own = given[key].name or spelling, dataclasses.replace(common, **given[key].overrides)
            with about(label := name if is_one_of_several else ""):
                _refuse_collations(given[key].origin, query.mentioned(key))
                if own.follow and not options.follow:
                    hint = "Give the job follow=True (--follow), and follow false to each stream that is only history."
                    raise UbikError("USAGE", "A stream cannot follow unless its job does.", hint)
                star = {STAR} if query.mentioned(key) is None else set()
                source = open_source(given[key].origin, own, own_files, query.names | star, shared)
                opened.callback(source.close)
                _check_replayable(source, own)
                changes = source.changes or _changes(source, own)
            is_history = options.follow and not own.follow
            delay = _delay(source, own, waits=relation or is_history)
            inputs[key] = Input(key, name, source, own, shared_types, delay, label, is_history, changes)
        opened.pop_all()
    return inputs


def _no_such_stream(name: str, names: list[str]) -> UbikError:
    if not names:
        hint = f"Give one (--from SOURCE), or write a path in FROM, as in FROM '{name}.ndjson'."
        return UbikError("USAGE", f"The query reads {name}, and no source is given.", hint)
    by_key = {fold(each): each for each in names}
    near = difflib.get_close_matches(fold(name), by_key, 1)
    hint = f"Did you mean {by_key[near[0]]}?" if near else "Add it to streams (--stream NAME=SOURCE), or to tables."
    return UbikError("BIND_ERROR", f"No stream is named {name}. The streams are: {commas(names)}.", hint)


def _refuse_shared_origins(origins: list[Any]) -> None:
    """Refuse two streams with one origin, as each would get only some of the rows."""
    hint = "Give it once. A query may name one stream several times."
    if sum(isinstance(each, str | os.PathLike) and os.fspath(each) == "-" for each in origins) > 1:
        raise UbikError("USAGE", "Only one stream can read stdin.", hint)
    iterators = [id(each) for each in origins if isinstance(each, Iterator)]
    if len(set(iterators)) < len(iterators):
        raise UbikError("USAGE", "Two streams are the same iterator, which can be read only once.", hint)


def _refuse_collations(origin: Any, mentioned: Collection[str] | None) -> None:
    collated = collated_columns(origin) if isinstance(origin, duckdb.DuckDBPyRelation) else ()
    if read := [column for column in collated if mentioned is None or column.lower() in mentioned]:
        raise collation_refusal(read, "the source")


def _check_replayable(source: Source, options: Options) -> None:
    if options.checkpoint and not source.replayable:
        message = f"A checkpoint needs a source that can be read again after a crash, and {source.name} cannot."
        raise UbikError("USAGE", message, "Write the rows to a file or Kafka first, or leave checkpoint out.")


def _changes(source: Source, options: Options) -> ChangeFormat | None:
    """Return what `changelog` and `key` say of a source that has no changes of its own."""
    kind, key = options.changelog, options.key or ()
    if kind in (None, "none"):
        if key and not kind:
            raise UbikError("USAGE", "key needs a changelog.", "Add changelog='upsert', 'debezium' or 'op'.")
        return APPENDS if kind else None
    if kind == "upsert" and not (key or source.has_keys):
        raise UbikError("USAGE", "changelog='upsert' needs a key, as only a topic has its own.", "Give key='id'.")
    return ChangeFormat(str(kind), key if key or kind == "op" else (KEY,))


def _delay(source: Source, options: Options, *, waits: bool) -> int | None:
    waits_for_end = source.finite and not options.follow and (options.flush is not False or waits)
    return options.watermark_delay if options.watermark_delay is not None or waits_for_end else 0
