"""A job's settings from a TOML file, under those of the command line."""

from __future__ import annotations

import glob
import os
import re
import tomllib
from collections.abc import Container, Mapping
from typing import Any
from urllib.parse import quote

from ..connectors.postgres.address import is_within_password
from ..connectors.secrets import Secrets
from ..errors import UbikError, describe
from ..job.inputs import about
from ..options import DECLARED, OF_A_STREAM, require_known

# Besides the options, each with its type.
_OWN_KEYS = {
    "query": str, "query_file": str, "source": str, "streams": dict, "output": str, "stats": bool, "stats_every": str,
    "verbose": bool,
}  # fmt: skip
_KEYS = (*_OWN_KEYS, *DECLARED)
_STREAM_KEYS = ("source", *OF_A_STREAM)
_TYPE_NAMES = {str: "a string", dict: "a table", bool: "true or false"}
_PATHS = ("query_file", "checkpoint", "rejects", "kafka_config", "schema_registry", "to")
_NEVER_STORED = ("kafka_config", "schema_registry")
_PLACE = re.compile(r"((?:file|parquet|duckdb|delta)://)?(.*)", re.DOTALL)
_VARIABLE = re.compile(r"(\$?)\$\{(\w+)\}")
_SECRET_NAME = re.compile(
    r"PASSWORD|PASSWD|PASSPHRASE|SECRET|TOKEN|CREDENTIAL|(API|ACCESS|PRIVATE)_?KEY|(^|_)PASS$", re.IGNORECASE
)


def read_job(path: str, flags: Mapping[str, Any], secrets: Secrets, *, reads_inputs: bool = True) -> dict[str, Any]:
    """Return the file's settings, overruled by `flags`. The variables in an overruled setting need not be set."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            written = tomllib.loads(file.read())
    except (OSError, UnicodeError, tomllib.TOMLDecodeError) as error:
        message = f"The job file {path} cannot be read: {describe(error)}."
        raise UbikError("USAGE", message, 'It is TOML in UTF-8, with lines such as source = "events.ndjson".') from None
    try:
        _check(written)
        kept = _not_overruled(written if reads_inputs else _without(written, ("streams", "tables")), flags)
        is_stored = "checkpoint" in written or "checkpoint" in flags
        expanded = _expanded(kept, secrets, is_stored=is_stored)
    except UbikError as error:
        raise UbikError(error.code, f"In {path}: {error.message}", error.hint) from None
    return _merged(_located(expanded, os.path.dirname(os.path.abspath(path))), flags)


def query_of(settings: Mapping[str, Any]) -> str:
    """Return the query that some settings have, or whose file they name."""
    if "query" in settings:
        return str(settings["query"])
    try:
        with open(settings["query_file"], encoding="utf-8-sig") as file:
            return file.read()
    except (OSError, UnicodeError, KeyError) as error:
        raise UbikError("USAGE", f"The query cannot be read: {error}.", "Give the query, or a file in UTF-8.") from None


def checkpoint_of(path: str, secrets: Secrets) -> str:
    """Return the checkpoint that a path is, or that it names if it is a job file."""
    if not path.endswith(".toml"):
        return path
    others = dict.fromkeys(key for key in _KEYS if key not in ("checkpoint", "streams", "tables"))
    if not (checkpoint := read_job(path, others, secrets, reads_inputs=False).get("checkpoint")):
        raise UbikError("USAGE", f"The job file {path} names no checkpoint.", "Give the checkpoint's own path.")
    return str(checkpoint)


def _check(written: dict[str, Any]) -> None:
    """Check the file's keys and their types. Options' values are checked later, as they are for any job."""
    for key, setting in written.items():
        require_known(key, _KEYS)
        _require_type(key, setting, dict if key == "tables" else _OWN_KEYS.get(key, object))
    if "query" in written and "query_file" in written:
        raise UbikError("USAGE", "There is both a query and a query_file.", "Keep one.")
    for name, stream in written.get("streams", {}).items():
        with about(name):
            _check_stream(_as_table(stream))


def _check_stream(stream: dict[str, Any]) -> None:
    for key in stream:
        if key in _KEYS and key not in _STREAM_KEYS:
            raise UbikError("USAGE", f"{key} is for the whole job.", "Move it above the first [table].")
        require_known(key, _STREAM_KEYS)
    _require_type("source", stream.get("source", ""), str)


def _require_type(key: str, setting: Any, kind: type) -> None:
    if not isinstance(setting, kind):
        raise UbikError("USAGE", f"{key} must be {_TYPE_NAMES[kind]}.", "See ubik --help for what it means.")


def _as_table(stream: Any) -> dict[str, Any]:
    return stream if isinstance(stream, dict) else {"source": stream}


def _not_overruled(written: dict[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the file's settings that no flag overrules.

    Tables are overruled one by one, and so is each setting of a stream.
    """
    overruled = set(flags)
    if overruled & {"query", "query_file"}:
        overruled |= {"query", "query_file"}
    streams = {
        name: _without(_as_table(stream), _as_table(flags.get("streams", {}).get(name, {})))
        for name, stream in written.get("streams", {}).items()
    }
    tables = _without(written.get("tables", {}), flags.get("tables", {}))
    return _without(written, overruled) | {"streams": streams, "tables": tables}


def _without(settings: dict[str, Any], keys: Container[str]) -> dict[str, Any]:
    return {key: setting for key, setting in settings.items() if key not in keys}


def _merged(kept: dict[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    streams = kept["streams"]
    for name, stream in flags.get("streams", {}).items():
        streams[name] = streams.get(name, {}) | _as_table(stream)
    return {**kept, **flags, "streams": streams, "tables": kept["tables"] | flags.get("tables", {})}


def _expanded(setting: Any, secrets: Secrets, *, is_stored: bool) -> Any:
    """Return a setting with each `${NAME}` replaced by its value.

    A secret is refused where a checkpoint could record it: anywhere but in a client's settings or a sink's password.
    """

    def value_of(found: re.Match[str]) -> str:
        is_escaped, name = found.groups()
        if is_escaped:
            return found[0][1:]
        if name not in os.environ:
            hint = f"Set it, or write $${{{name}}} for the text itself."
            raise UbikError("USAGE", f"The environment has no variable {name}.", hint)
        if is_within_password(found.string[: found.start()], found.string[found.end() :]):
            return quote(os.environ[name], safe="", errors="surrogateescape")
        if _SECRET_NAME.search(name):
            if is_stored:
                hint = (
                    "Use it only in kafka_config, in schema_registry, or as the password of a PostgreSQL address. "
                    "If it is no secret, give the variable another name."
                )
                raise UbikError("USAGE", f"{name} looks like a secret, and the checkpoint would record it.", hint)
            secrets.add(name, os.environ[name])
        return os.environ[name]

    if isinstance(setting, dict):
        return {
            key: _expanded(each, secrets, is_stored=is_stored and key not in _NEVER_STORED)
            for key, each in setting.items()
        }
    if isinstance(setting, list):
        return [_expanded(each, secrets, is_stored=is_stored) for each in setting]
    return _VARIABLE.sub(value_of, setting) if isinstance(setting, str) else setting


def _located(settings: dict[str, Any], folder: str) -> dict[str, Any]:
    """Return a job's or a stream's settings, with relative paths taken from the folder."""
    located = dict(settings)
    for key, setting in settings.items():
        if key == "streams":
            located[key] = {name: _located(stream, folder) for name, stream in setting.items()}
        elif key == "tables":
            located[key] = {name: _place(table, folder, may_be_glob=True) for name, table in setting.items()}
        elif key == "schema_registry" and str(setting).lstrip().startswith("{"):
            continue  # settings, and not their file
        elif key == "source" or key in _PATHS:
            located[key] = _place(setting, folder, may_be_glob=key == "source")
    return located


def _place(setting: Any, folder: str, *, may_be_glob: bool) -> Any:
    if not isinstance(setting, str) or not (found := _PLACE.fullmatch(setting)):
        return setting
    scheme, path = found[1] or "", os.path.expanduser(found[2])
    if path in ("", "-") or re.match(r"[\w+:]+://", path):
        return setting
    is_glob = may_be_glob and glob.escape(path) != path and not os.path.exists(os.path.join(folder, path))
    return scheme + os.path.join(glob.escape(folder) if is_glob else folder, path)
