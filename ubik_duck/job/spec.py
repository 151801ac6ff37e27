"""A job as its user has given it: checked, and with its sources open."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

from .. import durability
from ..checkpoint.identity import Job
from ..checkpoint.progress import SOURCE
from ..connectors.schemes import parse_target
from ..connectors.sink import Target
from ..duck.quoting import fold
from ..duck.typed_table import TypedTable, collation_refusal
from ..errors import UbikError
from ..options import Ending, Options
from ..plan.planner import Planner
from ..syntax import usage
from ..syntax.query import Query
from .fitting import Fitter
from .inputs import Given, Input, check_names, open_inputs, with_addresses
from .refreshing import TableWatch


@dataclass(frozen=True)
class JobSpec:
    sql: str
    query: Query
    options: Options
    inputs: Mapping[str, Input]  # the streams that the query reads, by key
    unread: tuple[str, ...]  # the names of those that it does not
    target: Target | None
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
        target = parse_target(options.to) if options.to else None
        _refuse_collations(query)
        inputs = open_inputs(given, query, options, _own_files(options, target), relation=is_relation)
        unread = tuple(stream.name for key, stream in given.items() if key not in query.streams)
        return JobSpec(
            sql, query, options, inputs, unread, target, is_relation, Fitter.of(Planner(query), inputs), table_watch
        )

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
            to=self.target.name if self.target else None,
            emit=self.options.emit or "final",
            emit_given=bool(self.options.emit),
            relation=self.is_relation,
            aggregates=self.query.versions,
            tables={name: table.types for name, table in self.query.tables.items()},
            state_ttl=self.options.state_ttl,
            changes={key: stream.changes for key, stream in self.inputs.items() if stream.changes},
            to_key=tuple(map(fold, self.target.named_key(self.options))) if self.target else (),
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


def _own_files(options: Options, target: Target | None) -> list[str]:
    """Return the files that a job writes, and so must not read."""
    files = [path for path in (options.checkpoint, options.rejects) if path]
    is_in_checkpoint = target and target.kind == "duckdb" and target.path == options.checkpoint
    if target and target.path and not is_in_checkpoint:
        files.append(target.path)
    if target and (place := target.name.partition("://")[2]).startswith("s3://"):
        files.append(place)
    if len(set(files)) < len(files):
        raise UbikError("USAGE", "Two of checkpoint, rejects and to name the same file.", "Give each its own.")
    return files


def _refuse_collations(query: Query) -> None:
    for name, table in query.tables.items():
        if read := [column for column in table.collated if usage.reads(query.tree, name, column)]:
            raise collation_refusal(read, f"the table {name}")
