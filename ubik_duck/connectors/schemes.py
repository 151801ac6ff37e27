"""Turns what a user names into a `Source` or a `Target`. A connector's library is imported on first use."""

from __future__ import annotations

import importlib
import os
import stat
from collections.abc import Collection, Iterable, Mapping
from typing import Any
from urllib.parse import unquote

import duckdb
import pyarrow as pa

from ..duck.typed_table import as_reader, as_table
from ..errors import UbikError
from ..options import Options
from .address import split_scheme
from .duckdb.own import OwnTable, OwnTableSource
from .files.source import Files
from .python import IterableSource, TableSource
from .secrets import may_hold_password
from .sink import Target
from .source import Position, Source

_SOURCES = (
    "Give a path, -, s3://BUCKET/PREFIX, kafka://HOST:PORT/TOPIC, postgresql://USER@HOST/DB?table=T, delta://DIR, "
    "duckdb://FILE/TABLE, a DataFrame, Arrow data, a relation, or an iterable of dicts."
)
_SINKS = (
    "Use out.ndjson, out.csv, parquet://DIR, delta://DIR, duckdb://FILE/TABLE, kafka://HOST:PORT/TOPIC "
    "or postgresql://USER@HOST/DB?table=T."
)
# Each module's `target` takes what follows the scheme, and returns None if that is not a sink's address.
_SINK_MODULES = {
    "file": "files.text_sink",
    "parquet": "parquet.sink",
    "duckdb": "duckdb.sink",
    "kafka": "kafka.sink",
    "postgresql": "postgres.address",
    "postgres": "postgres.address",
    "delta": "delta.address",
}
# Each module's `open_table` takes what follows the scheme, the options, and what the job's sources share.
_TABLE_MODULES = {
    "postgresql": "postgres.source",
    "postgres": "postgres.source",
    "delta": "delta.address",
    "duckdb": "duckdb.source",
}


def parse_target(to: str) -> Target:
    """Return the sink that an address names, without opening it."""
    scheme, rest = split_scheme(to)
    if scheme == "s3":
        hint = "Use parquet://s3://BUCKET/PREFIX or delta://s3://BUCKET/PREFIX."
        raise UbikError("USAGE", "A sink on S3 needs its format before the address.", hint)
    if not (module := _SINK_MODULES.get(scheme or "file")):
        raise UbikError("USAGE", f"{scheme}:// is not a sink.", _SINKS)  # the rest may hold a password
    target: Target | None = importlib.import_module(f".{module}", __package__).target(rest)
    if not target:
        raise UbikError("USAGE", f"{'The address in to' if may_hold_password(to) else to} is not a sink.", _SINKS)
    return target


def open_source(
    source: Any,
    options: Options,
    own_files: Collection[str],
    named: Collection[str],
    shared: dict[str, Any] | None = None,
) -> Source:
    """Return the source for an address or a Python object.

    `own_files` are those that the job writes, which a folder must not give back. `named` are the names in the query.
    A job's sources keep what they have in common in `shared`.
    """
    if isinstance(source, str) and (module := _TABLE_MODULES.get(split_scheme(source)[0])):
        _refuse_file_options(options)
        opener = importlib.import_module(f".{module}", __package__).open_table
        table: Source = opener(split_scheme(source)[1], options, {} if shared is None else shared)
        return table
    if isinstance(source, str | os.PathLike):
        return _open_address(os.fspath(source), options, own_files, named)
    _refuse_file_options(options)
    if isinstance(source, OwnTable):
        return OwnTableSource(source, options)
    if isinstance(source, duckdb.DuckDBPyRelation):
        reader, types = as_reader(source)
        return IterableSource(reader, options, types)
    if (rows := as_table(source)) is not None:
        return TableSource(rows, options)
    if hasattr(source, "__arrow_c_stream__") and not isinstance(source, pa.RecordBatchReader):
        source = pa.RecordBatchReader.from_stream(source)
    if isinstance(source, Iterable) and not isinstance(source, bytes | Mapping):
        return IterableSource(source, options)
    raise UbikError("USAGE", f"A {type(source).__name__} is not a source.", _SOURCES)


def release(address: str, job_id: str, position: Position) -> list[str]:
    """Remove what a job that is reset has on a source's server, and return its names. A second call does no harm."""
    scheme, rest = split_scheme(address)
    module = importlib.import_module(f".{_TABLE_MODULES[scheme]}", __package__) if scheme in _TABLE_MODULES else None
    return list(module.release(rest, job_id, position)) if module and hasattr(module, "release") else []


def _open_address(name: str, options: Options, own_files: Collection[str], named: Collection[str]) -> Source:
    scheme, path = split_scheme(name)
    if scheme == "kafka":
        if options.format in ("avro", "protobuf"):  # so that its extra is asked for first, which includes Kafka's
            importlib.import_module(f"..formats.{options.format}.reader", __package__)
        from .kafka.source import TopicSource

        _refuse_file_options(options)
        return TopicSource(name, options, named)
    if scheme == "s3":
        from .s3.source import S3Source

        _refuse_file_options(options)
        return S3Source(name, options, own_files, named)
    if (unknown := split_scheme(path)[0] if scheme == "file" else scheme) or not path:
        raise UbikError("USAGE", f"There is no {unknown or 'unnamed'} source.", _SOURCES)
    if name == "-" or (os.path.exists(path) and stat.S_ISFIFO(os.stat(path).st_mode)):
        from .pipe import Pipe

        _refuse_file_options(options)
        return Pipe(path, options, named)
    if scheme and not os.path.exists(path) and os.path.exists(unquote(path)):
        path = unquote(path)
    return Files(path, options, own_files, named)


def _refuse_file_options(options: Options) -> None:
    if options.watermark_per == "file":
        hint = "Leave it out. Each partition of a Kafka topic has its own watermark already."
        raise UbikError(
            "USAGE", "watermark_per='file' needs a source that is a file, a folder or a glob on disk.", hint
        )
