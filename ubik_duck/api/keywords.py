"""The options as keywords of `stream`, for editors and for `help()`. options.py declares and checks them."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, Literal, TypedDict, TypeVar

from ..options import DECLARED

F = TypeVar("F", bound=Callable[..., Any])
_Path = str | os.PathLike[str] | None
_Duration = str | timedelta | None
_Names = str | Sequence[str] | None
_Settings = Mapping[str, Any] | _Path


class Keywords(TypedDict, total=False):
    checkpoint: _Path
    evolve: bool
    from_now: bool
    resync: bool
    standby: bool
    to: _Path
    partition_by: _Names
    to_key: _Names
    roll_rows: int | None
    roll_age: _Duration
    follow: bool
    flush: bool | None
    watermark_delay: _Duration
    max_skew: _Duration
    idle_timeout: _Duration
    on_idle: Literal["advance", "close"]
    state_ttl: _Duration
    watermark_per: Literal["source", "file"]
    emit: Literal["final", "updates", "changes"] | None
    early: bool
    schema: str | Mapping[str, Any] | None
    format: Literal["ndjson", "json", "csv", "parquet", "lines", "avro", "protobuf"] | None
    csv: Mapping[str, Any] | str | None
    changelog: Literal["upsert", "debezium", "op", "none"] | None
    key: _Names
    tables: Mapping[str, Any] | None
    table_refresh: _Duration
    on_error: Literal["fail", "skip"]
    rejects: _Path
    keep_rejects: int | None
    escape_formulas: bool | None
    metrics: int | str | None
    batch_rows: int | None
    memory_limit: str | None
    threads: int | None
    start: str | datetime
    kafka_config: _Settings
    schema_registry: _Settings
    executor: Literal["local", "ray"]
    shards: int | None


def listing_options(function: F) -> F:
    """Add the options to a function's docstring."""
    lines = (f"        {name}: {option.metadata['help']}\n" for name, option in DECLARED.items())
    function.__doc__ = f"{(function.__doc__ or '').rstrip()}\n\n    Options:\n{''.join(lines)}"
    return function
