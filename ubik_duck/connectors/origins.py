"""From what a user names as the source to a `Source`."""

from __future__ import annotations

import importlib
import os
import re
import stat
from collections.abc import Collection, Iterable, Mapping
from typing import Any
from urllib.parse import unquote

import duckdb
import pyarrow as pa

from ..duck.typed_table import as_reader, as_table
from ..errors import UbikError
from ..options import Options
from .files.source import Files
from .python import Items, Table
from .source import Source

_KINDS = (
    "Give a path, -, s3://BUCKET/PREFIX, kafka://HOST:PORT/TOPIC, a DataFrame, Arrow data, a relation, "
    "or an iterable of dicts."
)


def open_source(source: Any, options: Options, own_files: Collection[str], named: Collection[str]) -> Source:
    """`own_files` are those that the job writes, which a folder must not give back; `named` are the query's names."""
    if isinstance(source, str | os.PathLike):
        return _open_address(os.fspath(source), options, own_files, named)
    _refuse_file_options(options)
    if isinstance(source, duckdb.DuckDBPyRelation):
        reader, types = as_reader(source)
        return Items(reader, options, types)
    if (table := as_table(source)) is not None:
        return Table(table, options)
    if hasattr(source, "__arrow_c_stream__") and not isinstance(source, pa.RecordBatchReader):
        source = pa.RecordBatchReader.from_stream(source)
    if isinstance(source, Iterable) and not isinstance(source, bytes | Mapping):
        return Items(source, options)
    raise UbikError("USAGE", f"A {type(source).__name__} is not a source.", _KINDS)


def _open_address(name: str, options: Options, own_files: Collection[str], named: Collection[str]) -> Source:
    if name.startswith("kafka://"):
        if options.format in ("avro", "protobuf"):  # so that its extra is asked for first, which includes Kafka's
            importlib.import_module(f"..formats.{options.format}.reader", __package__)
        from .kafka.source import Topic

        _refuse_file_options(options)
        return Topic(name, options, named)
    if name.startswith("s3://"):
        from .s3.source import Objects

        _refuse_file_options(options)
        return Objects(name, options, own_files, named)
    path = name.removeprefix("file://")
    if not path:
        raise UbikError("USAGE", "There is no unnamed source.", _KINDS)
    if scheme := re.match(r"(\w+)://", path):
        raise UbikError("USAGE", f"There is no {scheme[1]} source.", _KINDS)
    if name == "-" or (os.path.exists(path) and stat.S_ISFIFO(os.stat(path).st_mode)):
        from .pipe import Pipe

        _refuse_file_options(options)
        return Pipe(path, options, named)
    if name.startswith("file://") and not os.path.exists(path) and os.path.exists(unquote(path)):
        path = unquote(path)
    return Files(path, options, own_files, named)


def _refuse_file_options(options: Options) -> None:
    if options.watermark_per == "file":
        hint = "Leave it out. Each partition of a Kafka topic has its own watermark already."
        raise UbikError(
            "USAGE", "watermark_per='file' needs a source that is a file, a folder or a glob on disk.", hint
        )
