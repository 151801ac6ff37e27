"""A job as its user has given it: checked, and with its sources open."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from .. import durability
from ..checkpoint.identity import Destination, Job, copy_id, is_same_place
from ..checkpoint.progress import RESULT, SOURCE
from ..connectors.schemes import parse_target
from ..connectors.sink import Target
from ..duck.quoting import fold
from ..duck.typed_table import TypedTable, collation_refusal
from ..errors import UbikError, within
from ..options import Ending, Options, for_copy
from ..plan.planner import Planner
from ..syntax import usage
from ..syntax.query import Query
from ..syntax.script import Kind, Script, Statement
from .fitting import Fitter
from .inputs import Given, Input, check_names, open_inputs, with_addresses
from .refreshing import TableWatch


class Outlet(NamedTuple):
    """Where one output goes."""

    options: Options  # the job's, with its own in their place
    target: Target | None
    place: str  # of its statement
    is_own: bool  # it is the job's own result, and no copy

    @staticmethod
    def of(statement: Statement, options: Options) -> Outlet:
        is_own = statement.kind is Kind.SELECT
        with within("" if is_own else statement.place):
            own = options if is_own else for_copy(options, statement.name, statement.options)
            return Outlet(own, parse_target(own.to) if own.to else None, statement.place, is_own)

    @property
    def record(self) -> Destination:
        options, target = self.options, self.target
        to_key = tuple(map(fold, target.named_key(options))) if target else ()
        return Destination(target.name if target else None, options.emit or "final", bool(options.emit), to_key)


@dataclass(frozen=True)
class JobSpec:
    sql: str
    query: Query
    options: Options
    inputs: Mapping[str, Input]  # the streams that the query reads, by key
    unread: tuple[str, ...]  # the names of those that it does not
    outlets: tuple[Outlet, ...]  # in the script's order
    is_relation: bool  # a ubik_stream with a checkpoint
    fitter: Fitter
    table_watch: TableWatch | None

    @staticmethod
    def open(
        sql: str,
        given: Mapping[str, Given],
        options: Options,
        tables: Mapping[str, TypedTable],
        *,
        relation: bool = False,
        table_watch: TableWatch | None = None,
    ) -> JobSpec:
        """Return the spec, whose sources the caller must `close`."""
        if is_relation := relation and bool(options.checkpoint):
            options = replace(options, flush=False)
        if is_relation and options.to:
            message = "With a checkpoint, ubik_stream is a relation and takes no sink."
            raise UbikError("USAGE", message, "Use INSERT or COPY, or stream().")
        if is_relation and options.early:
            message = "With a checkpoint, ubik_stream gives each window once, and takes no early."
            raise UbikError("USAGE", message, "ubik_state gives the open windows.")
        check_names(given, tables)
        given = with_addresses(given, sql, tables)
        query = Query(sql, tables, given.keys() - {SOURCE})
        durability.check_aggregates(query.tree)
        outlets = _outlets(query.script, options)
        _refuse_collations(query)
        _refuse_circle(outlets, [given[key].origin for key in query.streams if key in given])
        inputs = open_inputs(given, query, options, _own_files(options, outlets), relation=is_relation)
        unread = tuple(stream.name for key, stream in given.items() if key not in query.streams)
        fitter = Fitter.of(Planner(query), inputs)
        return JobSpec(sql, query, options, inputs, unread, outlets, is_relation, fitter, table_watch)

    @property
    def is_endless(self) -> bool:
        return self.options.follow or not all(stream.source.finite for stream in self.inputs.values())

    @property
    def ends_provisionally(self) -> bool:
        """Whether the run comes to an end by itself, and then gives provisional results."""
        is_endless = any(stream.options.follow and stream.source.can_grow for stream in self.inputs.values())
        return self.options.ending is Ending.PROVISIONAL and not is_endless

    @property
    def record(self) -> Job:
        """What a checkpoint is to record of it, before it is planned."""
        return Job(
            sql=self.sql,
            sources={key: stream.source.name for key, stream in self.inputs.items()},
            outputs={RESULT if each.is_own else copy_id(n): each.record for n, each in enumerate(self.outlets, 1)},
            is_script=self.query.script.has_named_results,
            relation=self.is_relation,
            aggregates=self.query.versions,
            tables={name: table.types for name, table in self.query.tables.items()},
            state_ttl=self.options.state_ttl,
            changes={key: stream.changes for key, stream in self.inputs.items() if stream.changes},
            by_whole_keys=bool(self.options.shard_count),
            provisional=self.ends_provisionally or self.options.early,
        )

    def with_tables(self, tables: Mapping[str, TypedTable]) -> JobSpec:
        if all(table is self.query.tables[name] for name, table in tables.items()):
            return self
        return replace(self, query=Query(self.sql, tables, self.inputs.keys() - {SOURCE}))

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for stream in self.inputs.values():
                stack.callback(stream.source.close)


def _outlets(script: Script, options: Options) -> tuple[Outlet, ...]:
    outlets = tuple(Outlet.of(each, options) for each in script.of_kind(Kind.COPY, Kind.SELECT))
    if options.to and not script.of_kind(Kind.SELECT):
        raise UbikError("USAGE", "to is for the script's last SELECT, and it has none.", "Add one, or use COPY ... TO.")
    if not (outlets or options.checkpoint):
        message = "The script has only tables, and with no checkpoint nothing would keep them."
        raise UbikError("USAGE", message, "Give a checkpoint, or end the script with a SELECT or a COPY.")
    for first, second in itertools.combinations(outlets, 2):
        if first.target and second.target and is_same_place(*(_spelled(each.target) for each in (first, second))):
            message = f"Both {first.place} and {second.place} go to {first.target.name}."
            raise UbikError("USAGE", message, "Give each its own sink, or UNION ALL them in one.")
    return outlets


def _spelled(target: Target | None) -> str:
    """Return a sink's address, with a DuckDB table's name in one letter case."""
    place, mark, table = (target.name if target else "").rpartition("/")
    return place + mark + (fold(table) if target and target.kind == "duckdb" else table)


def _refuse_circle(outlets: Sequence[Outlet], origins: Sequence[object]) -> None:
    for outlet in (each for each in outlets if not each.is_own):
        if any(isinstance(origin, str) and is_same_place(origin, outlet.options.to) for origin in origins):
            with within(outlet.place):
                raise UbikError(
                    "USAGE", "The job reads this sink too, which makes a circle.", "Read its query, as a view."
                )


def _own_files(options: Options, outlets: Sequence[Outlet]) -> list[str]:
    """Return the files that a job writes, and so must not read."""
    targets = [each.target for each in outlets if each.target]
    # A database holds many tables, so several sinks and the checkpoint may share one.
    databases = {each.path for each in targets if each.kind == "duckdb"} - {options.checkpoint}
    files = [options.checkpoint, options.rejects, *databases, *(each.path for each in targets if each.kind != "duckdb")]
    files += (place for each in targets if (place := each.name.partition("://")[2]).startswith("s3://"))
    if len(set(named := [file for file in files if file])) < len(named):
        raise UbikError("USAGE", "Two of checkpoint, rejects and to name the same file.", "Give each its own.")
    return named


def _refuse_collations(query: Query) -> None:
    for name, table in query.tables.items():
        if read := [column for column in table.collated if usage.reads(query.tree, name, column)]:
            raise collation_refusal(read, f"the table {name}")
