"""Every option, declared once for Python, SQL and the command line."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import enum
import json
import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import duckdb

from . import disk
from .duck import datatypes
from .duck.engine import scratch, value
from .duck.quoting import fold, literal
from .errors import UbikError, describe

_MOST_SHARDS = 1024


def duration(given: Any) -> int:
    """Return a duration in microseconds, from a timedelta or from text such as '5s'."""
    if isinstance(given, timedelta):
        micros = given // timedelta(microseconds=1)
    elif str(given).strip() == "0":
        micros = 0
    elif not isinstance(given, str) or re.fullmatch(r"[\d.\s]*", given):
        raise ValueError("a duration needs a unit, as in '5 seconds' or '5s'")
    else:
        micros = int(value(scratch(), f"SELECT round(epoch({literal(given)}::INTERVAL) * 1e6)::BIGINT"))
    if not 0 <= micros < 2**60:
        raise ValueError("a duration is zero or more, and under 30,000 years")
    return micros


def _flag(given: Any) -> bool:
    if str(given).lower() not in ("true", "false", "1", "0"):
        raise ValueError("expected true or false")
    return str(given).lower() in ("true", "1")


def _count(given: Any) -> int:
    if not str(given).isdecimal() or int(given) < 1:
        raise ValueError("expected a whole number, 1 or more")
    return int(given)


def _shards(given: Any) -> int:
    if _count(given) > _MOST_SHARDS:
        raise ValueError(f"expected at most {_MOST_SHARDS:,}")
    return int(given)


def _count_or_zero(given: Any) -> int:
    if not str(given).isdecimal():
        raise ValueError("expected a whole number, 0 or more")
    return int(given)


def _path(given: Any) -> str:
    if not os.fspath(given):
        raise ValueError("expected a path")
    return os.path.expanduser(os.fspath(given))


def _own_file(given: Any) -> str:
    if re.match(r"\w+://", _path(given)):
        raise ValueError("expected a path on this machine, since the file is locked and written in place")
    return os.path.abspath(_path(given))


def _database(given: Any) -> str:
    disk.require_room_for_log(path := _own_file(given))
    return path


def _one_of(*choices: str) -> Callable[[Any], str]:
    def convert(given: Any) -> str:
        if str(given).lower() not in choices:
            raise ValueError("expected one of " + ", ".join(choices))
        return str(given).lower()

    return convert


def _schema(given: Any) -> dict[str, str]:
    if isinstance(given, Mapping):
        return {str(name): str(datatypes.parse(str(kind))) for name, kind in given.items()}
    return {name: str(kind) for name, kind in datatypes.fields(datatypes.parse(f"STRUCT({given})"))}


def _size(given: Any) -> str:
    if not re.fullmatch(r"\d+(\.\d+)?\s*[KMGT]i?B", str(given), re.IGNORECASE):
        raise ValueError("expected a size such as '512MB'")
    return str(given)


class Ending(enum.Enum):
    """What becomes of the open results when a run reaches the end of its sources."""

    FINAL = enum.auto()  # a flush closes them for good
    PROVISIONAL = enum.auto()  # they are given as they stand, and a later run amends them
    HELD = enum.auto()


class Address(NamedTuple):
    host: str
    port: int


def _address(given: Any) -> Address:
    match = re.fullmatch(r"(?:([\w.-]+):|\[([\w:.%]+)\]:)?(\d+)", str(given), re.ASCII)
    if not match or not 0 < int(match[3]) < 2**16:
        raise ValueError("expected PORT or HOST:PORT, with a port from 1 to 65535")
    return Address(match[1] or match[2] or "127.0.0.1", int(match[3]))


def _mapping(given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise ValueError("expected a dict")
    return dict(given)


def _csv_settings(given: Any) -> dict[str, Any]:
    """Return the checked settings of the `csv` option, from a dict or JSON."""
    settings = _mapping(json.loads(given) if isinstance(given, str) else given)
    for name, setting in settings.items():
        if name not in _CSV_SETTINGS:
            raise ValueError(f"there is no setting {name!r}; the settings are {', '.join(_CSV_SETTINGS)}")
        kind, is_valid, expected = _CSV_SETTINGS[name]
        if type(setting) is not kind or not is_valid(setting):
            raise ValueError(f"{name} must be {expected}")
    return settings


def _is_encoding(name: str) -> bool:
    with contextlib.suppress(LookupError, ValueError):
        return not "".encode(name).decode(name)
    return False


_CHARACTER = re.compile(r"[\x01-\t\x0b\x0c\x0e-\x7f]")  # ASCII, but no NUL or line break
_CHARACTER_OR_NONE = (
    str,
    lambda text: not text or _CHARACTER.fullmatch(text),
    "one ASCII character, or empty for none",
)
# Each setting's type, its check, and what is expected in words.
_CSV_SETTINGS: dict[str, tuple[type, Callable[[Any], object], str]] = {
    "header": (bool, lambda _: True, "true or false"),
    "delim": (str, lambda text: text == "\\t" or _CHARACTER.fullmatch(text), "one ASCII character"),
    "quote": _CHARACTER_OR_NONE,
    "escape": _CHARACTER_OR_NONE,
    "comment": _CHARACTER_OR_NONE,
    "union_by_name": (bool, lambda _: True, "true or false"),
    "skip": (int, lambda lines: lines >= 0, "a number of lines"),
    "names": (list, lambda names: all(isinstance(name, str) and name for name in names), "a list of names"),
    "encoding": (str, _is_encoding, "an encoding that Python knows, such as 'shift_jis'"),
    "dateformat": (str, lambda text: "%" in text, "a format such as '%d/%m/%Y'"),
    "timestampformat": (str, lambda text: "%" in text, "a format such as '%d/%m/%Y %H:%M'"),
    "decimal_separator": (str, lambda text: text in (".", ","), "'.' or ','"),
}


def _start(given: Any) -> str | datetime:
    if str(given).lower() in ("earliest", "latest"):
        return str(given).lower()
    try:
        moment = given if isinstance(given, datetime) else datetime.fromisoformat(str(given))
    except ValueError:
        raise ValueError("expected earliest, latest or an ISO 8601 time") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _client_settings(given: Any) -> dict[str, Any]:
    """Return a client's settings, from a dict or from the path of a JSON or properties file.

    Errors never quote the content.
    """
    if isinstance(given, Mapping):
        return dict(given)
    try:
        with open(_path(given), encoding="utf-8-sig") as file:
            text = file.read()
    except (OSError, UnicodeError):
        raise ValueError("expected a dict, or the path of a readable file of settings") from None
    if text.lstrip().startswith("{"):
        return dict(json.loads(text))
    settings = {}
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if line and not line.startswith(("#", "!")):
            if not (match := re.fullmatch(r"([\w.-]+)\s*[=:]\s*(.*)", line)):
                raise ValueError(f"line {number} of the file is not name=value or name: value")
            settings[match[1]] = match[2]
    return settings


def _registry(given: Any) -> dict[str, Any]:
    """Return a schema registry's settings, from a URL, a dict, JSON or a file."""
    if isinstance(given, str) and re.match(r"https?://", given):
        return {"url": given}
    is_json = isinstance(given, str) and given.lstrip().startswith("{")
    settings = dict(json.loads(given)) if is_json else _client_settings(given)
    if not settings.get("url"):
        raise ValueError("expected a URL that starts with http:// or https://, or settings that have a url")
    return settings


def _names(given: Any) -> tuple[str, ...]:
    """Return column names, from a list or from text with commas."""
    names = tuple(map(str.strip, given.split(",")) if isinstance(given, str) else given)
    if not all(isinstance(name, str) and name for name in names) or len(set(map(fold, names))) < len(names):
        raise ValueError("expected the names of columns, each once")
    return names


def _option(convert: Callable[[Any], Any], summary: str, default: Any = None, *, secret: bool = False) -> Any:
    metadata = {"convert": convert, "help": summary, "is_flag": convert is _flag}
    return field(default=default, repr=not secret, metadata=metadata)


@dataclass(frozen=True)
class Options:
    """Checked options. Durations are in microseconds."""

    checkpoint: str | None = _option(_database, "a DuckDB file that the first run creates and later runs resume")
    evolve: bool = _option(_flag, "let the checkpoint take a changed job, and keep the state that still applies", False)
    from_now: bool = _option(_flag, "with evolve, a script's new steps take only the rows from here on", False)
    resync: bool = _option(_flag, "bring a sink's table that is ahead or was edited back to the job's result", False)
    standby: bool = _option(_flag, "wait while another job has the checkpoint, and then take over", False)
    to: str | None = _option(
        _path,
        "a sink: out.ndjson, out.csv, or a parquet://, delta://, duckdb://, postgresql:// or kafka:// address",
        secret=True,
    )
    partition_by: tuple[str, ...] | None = _option(
        _names, "result columns that become a Parquet or Delta sink's folders"
    )
    to_key: tuple[str, ...] | None = _option(_names, "result columns that make a Kafka message's key")
    roll_rows: int | None = _option(_count, "how many results make a file of a Parquet or Delta sink")
    roll_age: int | None = _option(duration, "how long fewer results than that may wait for their file")
    follow: bool = _option(_flag, "at the end of the source, wait for more", False)
    flush: bool | None = _option(_flag, "the source has ended for good, so open results are final; or hold them back")
    watermark_delay: int | None = _option(duration, "how far out of order rows may come, as in '5 seconds'")
    max_skew: int | None = _option(duration, "reject a row this far ahead of the rows around it")
    idle_timeout: int | None = _option(duration, "a partition silent this long stops holding windows open")
    on_idle: str = _option(
        _one_of("advance", "close"),
        "after idle_timeout, advance event time with the clock, or close all windows",
        "advance",
    )
    state_ttl: int | None = _option(duration, "an OVER forgets a key that has had no row for this much event time")
    watermark_per: str = _option(
        _one_of("source", "file"), "source, or file if each file is in order by itself", "source"
    )
    emit: str | None = _option(
        _one_of("final", "updates", "changes"),
        "final, updates for each changed group, or changes for inserts and deletes",
    )
    early: bool = _option(_flag, "count open windows as they stand, and correct them until they close", False)
    schema: dict[str, str] | None = _option(_schema, "types of some or all columns: 'amount DOUBLE, ts TIMESTAMP'")
    format: str | None = _option(
        _one_of("ndjson", "json", "csv", "parquet", "lines", "avro", "protobuf"),
        "ndjson, json, csv, parquet, lines, avro or protobuf",
    )
    csv: dict[str, Any] | None = _option(
        _csv_settings, 'settings of read_csv that overrule guessing: {"header": false}'
    )
    changelog: str | None = _option(
        _one_of("upsert", "debezium", "op", "none"), "how records change a table: upsert, debezium, op, or none"
    )
    key: tuple[str, ...] | None = _option(_names, "the columns by which a changelog's record replaces or deletes a row")
    tables: dict[str, Any] | None = _option(_mapping, "a table to join with, as NAME=PATH")
    table_refresh: int | None = _option(duration, "how often a table given by path is read again, if it has changed")
    on_error: str = _option(_one_of("fail", "skip"), "fail on a bad row, or skip it", "fail")
    rejects: str | None = _option(_own_file, "an NDJSON file for the rows left out")
    keep_rejects: int | None = _option(_count_or_zero, "how many of the newest rejects the checkpoint keeps")
    escape_formulas: bool | None = _option(
        _flag, "put a ' before all CSV text that starts like a formula; or before none"
    )
    metrics: Address | None = _option(_address, "serve Prometheus metrics at PORT on loopback, or at HOST:PORT")
    batch_rows: int | None = _option(_count, "the most rows in a micro-batch")
    memory_limit: str | None = _option(_size, "state past this size spills to disk, as in '512MB'")
    threads: int | None = _option(_count, "how many threads work")
    start: str | datetime = _option(_start, "where a new Kafka job begins: earliest, latest or a time", "earliest")
    kafka_config: dict[str, Any] | None = _option(_client_settings, "a file of Kafka settings", secret=True)
    schema_registry: dict[str, Any] | None = _option(
        _registry, "a schema registry's URL, or its client's settings", secret=True
    )
    executor: str = _option(_one_of("local", "ray"), "local, or ray to aggregate on a Ray cluster", "local")
    shards: int | None = _option(_shards, "on Ray, among how many actors the state is split by key")

    @property
    def shard_count(self) -> int:
        """The number of shards, or 0 if the state is not split."""
        return (self.shards or 0) if self.executor == "ray" else 0

    @property
    def ending(self) -> Ending:
        if self.flush is None:
            return Ending.PROVISIONAL if self.checkpoint else Ending.FINAL
        return Ending.FINAL if self.flush else Ending.HELD

    @property
    def encoding(self) -> str | None:
        return (self.csv or {}).get("encoding")


DECLARED = {option.name: option for option in dataclasses.fields(Options)}
OF_A_STREAM = (
    "format", "csv", "schema", "watermark_delay", "max_skew", "idle_timeout", "watermark_per", "start", "kafka_config",
    "schema_registry", "on_error", "batch_rows", "follow", "changelog", "key",
)  # fmt: skip


OF_A_COPY = ("emit", "partition_by", "to_key", "roll_rows", "roll_age", "escape_formulas")


def parse_options(given: Mapping[str, Any]) -> Options:
    return Options(**_checked(given, DECLARED))


def parse_stream_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return one stream's checked options: those about reading and time, by which it may differ from its job."""
    if others := [name for name in given if name in DECLARED and name not in OF_A_STREAM]:
        hint = f"Give it to the job. A stream's own options are {', '.join(OF_A_STREAM)}."
        raise UbikError("USAGE", f"{others[0]} is an option of the whole job.", hint)
    return _checked(given, OF_A_STREAM)


def for_copy(job: Options, to: str, given: Mapping[str, Any]) -> Options:
    """Return the options of a script's copy. Of the job's, those that describe a result are for its own alone."""
    if others := [name for name in given if name in DECLARED and name not in OF_A_COPY]:
        hint = f"Give it to the job. A copy's own options are {', '.join(OF_A_COPY)}."
        raise UbikError("USAGE", f"{others[0]} is an option of the whole job.", hint)
    unset: dict[str, Any] = dict.fromkeys(("emit", "partition_by", "to_key"))
    return dataclasses.replace(job, **unset | _checked(given, OF_A_COPY) | _checked({"to": to}, ["to"]))


def require_known(name: str, known: Collection[str]) -> None:
    if name not in known:
        near = " or ".join(difflib.get_close_matches(str(name), known, 2, cutoff=0.65))
        hint = f"Did you mean {near}?" if near else "The options are " + ", ".join(known) + "."
        raise UbikError("USAGE", f"There is no option {name!r}.", hint)


def _checked(given: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    checked = {}
    for name, setting in given.items():
        require_known(name, known)
        if setting is None:
            continue
        option = DECLARED[name]
        try:
            checked[name] = option.metadata["convert"](setting)
        except (ValueError, TypeError, duckdb.Error) as error:
            shown = f" {setting!r}" if option.repr and name != "tables" else ""
            message = f"Invalid {name}{shown}: {describe(error)}."
            raise UbikError("USAGE", message, f"{name}: {option.metadata['help']}.") from None
    return checked
