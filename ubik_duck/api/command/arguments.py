"""The command's flags, its help, and the settings that they come to."""

from __future__ import annotations

import argparse
import contextlib
import difflib
import json
import re
import threading
from collections.abc import Collection, Sequence
from typing import Any, NoReturn

import duckdb

from ...connectors.secrets import Secrets
from ...errors import UbikError
from ...options import DECLARED, duration

_EXAMPLE = 'ubik --from sales.ndjson "SELECT region, sum(amount) FROM sales GROUP BY region"'
_OUTPUTS = ("ndjson", "table", "csv")
COMMANDS = {
    "inspect": "describe a job, running or not",
    "backup": "write a consistent copy of a checkpoint, also while its job runs",
    "reset": "remove a stopped job, so that it can start afresh",
    "rewind": "set a stopped job's watermark back to the last window that it emitted",
    "completion": "print a script for your shell to complete flags",
}
_STATUSES = """exit status:
  0    the sources were read to their end
  1    the job failed after it had started; what it committed is kept
  2    it was refused before the first row
  130  Ctrl-C stopped it; for SIGTERM it is 143"""
_GROUPS = {
    "reading": "follow format csv schema changelog key tables table_refresh start kafka_config schema_registry",
    "writing": "to emit partition_by to_key roll_rows roll_age escape_formulas",
    "keeping state": "checkpoint evolve from_now resync standby",
    "time": "watermark_delay watermark_per max_skew idle_timeout on_idle state_ttl early flush",
    "bad rows": "on_error rejects keep_rejects",
    "resources": "memory_limit threads batch_rows executor shards",
    "watching": "metrics",
}
_FOR_SEVERAL = {
    "source": "Name a folder or a glob, or give each source as --stream NAME=SOURCE and UNION ALL them in the query.",
    "partition_by": "Give the columns together, with commas between them.",
    "to_key": "Give the columns together, with commas between them.",
    "schema": "Give the columns together, with commas between them.",
}


class _Once(argparse.Action):
    """Stores an argument's one value. The error quotes neither value, as one may hold a secret."""

    def __call__(self, parser: argparse.ArgumentParser, args: argparse.Namespace, value: Any, flag: Any = None) -> None:
        if getattr(args, self.dest) is not None:
            hint = _FOR_SEVERAL.get(self.dest, "Give it once.")
            raise UbikError("USAGE", f"{flag} is given twice, and takes one value.", hint)
        setattr(args, self.dest, value)


class Parser(argparse.ArgumentParser):
    def __init__(self, name: str, **kwargs: Any) -> None:
        super().__init__(name, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False, **kwargs)
        self.register("action", None, _Once)

    def error(self, message: str) -> NoReturn:
        raise UbikError("USAGE", f"{message}.", f"For example: {_EXAMPLE}. See ubik --help.")

    def parse(self, argv: Sequence[str]) -> argparse.Namespace:
        """Return the arguments. An error quotes only flags, as a value may hold a secret."""
        args, unknown = self.parse_known_args(argv)
        if flag := next((each.partition("=")[0] for each in unknown if each.startswith("-")), None):
            raise _no_such("flag", flag, self._option_string_actions)
        if unknown:
            raise UbikError("USAGE", "There are too many arguments.", "Put the query in quotes. See ubik --help.")
        return args


def _no_such(what: str, name: str, known: Collection[str]) -> UbikError:
    near = difflib.get_close_matches(name, known, 1)
    return UbikError("USAGE", f"There is no {what} {name}.", f"Did you mean {near[0]}?" if near else "See ubik --help.")


def command_of(argv: Sequence[str]) -> str | None:
    """Return the command that the arguments begin with, if they do. No query is a single word."""
    if not (argv and argv[0].isalpha()):
        return None
    if argv[0] not in (*COMMANDS, "help"):
        raise _no_such("command", argv[0], COMMANDS)
    return argv[0]


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(f"ubik-duck {version('ubik-duck')}")
        parser.exit()


def for_command(command: str) -> Parser:
    parser = Parser(f"ubik {command}", description=f"{COMMANDS[command].capitalize()}.")
    if command == "completion":
        parser.add_argument("shell", choices=("bash", "zsh", "tcsh"))
        return parser
    parser.add_argument("checkpoint", help="the checkpoint, or a .toml job file that names it")
    if command == "backup":
        parser.add_argument("copy", help="the new file")
    if command == "reset":
        parser.add_argument("--sinks", action="store_true", help="also remove what it wrote to files and tables")
    return parser


def for_job(first_words: Collection[str] | None = None) -> Parser:
    """Return the parser of a job's arguments. For completion, the commands stand in for a query, as `first_words`."""
    commands = "\n".join(f"  {name:<12}{summary}" for name, summary in COMMANDS.items())
    parser = Parser(
        "ubik",
        usage="ubik [flags] QUERY\n       ubik [flags] -f FILE\n       ubik [flags] --job FILE\n       ubik COMMAND ...",
        description=f"Durable streaming SQL. For example:\n  {_EXAMPLE}\n\ncommands:\n{commands}",
        epilog=_STATUSES,
    )
    parser.add_argument("query", nargs="?", choices=first_words, help="a query or a script")
    parser.add_argument("-f", "--file", dest="query_file", metavar="FILE", help="read the query from this file")
    parser.add_argument("--job", metavar="FILE", help="read the query, sources and options from this TOML file")
    parser.add_argument("--explain", action="store_true", help="print the plan and stop")
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version and stop")
    groups = {title: parser.add_argument_group(title) for title in _GROUPS}
    groups["reading"].add_argument(
        "--from",
        dest="source",
        help="a file, folder or glob, - for stdin, or an s3://, kafka://, postgresql://, delta:// or duckdb:// address",
    )
    groups["reading"].add_argument(
        "--stream", "--streams", dest="streams", action="append", metavar="NAME=SOURCE",
        help='a stream that the query names; SOURCE may be JSON: {"source": "pay.csv", "watermark_delay": "1m"}',
    )  # fmt: skip
    groups["writing"].add_argument(
        "--output", choices=_OUTPUTS, help="how results are printed (default: table on a terminal, else ndjson)"
    )
    switch, watching = argparse.BooleanOptionalAction, groups["watching"]
    watching.add_argument(
        "--verbose", action=switch, help="say where it resumes and what it did (default on a terminal)"
    )
    watching.add_argument("--stats", action=switch, help="write the job's stats to stderr at the end")
    watching.add_argument("--stats-every", metavar="DURATION", help="write them this often while it runs, as in 10s")
    for title, names in _GROUPS.items():
        for name in names.split():
            _add_option(groups[title], name)
    return parser


def _add_option(group: argparse._ArgumentGroup, name: str) -> None:
    option, flag = DECLARED[name], "--" + name.replace("_", "-")
    summary = option.metadata["help"] + (f" (default: {option.default})" if option.default else "")
    if name == "tables":
        group.add_argument("--table", "--tables", dest=name, action="append", metavar="NAME=PATH", help=summary)
    else:
        group.add_argument(
            flag, action=argparse.BooleanOptionalAction if option.metadata["is_flag"] else _Once, help=summary
        )


def _streams(arguments: Sequence[str], parser: Parser) -> dict[str, Any]:
    """Return the streams of the --stream flags. An error never quotes a source, which may hold a secret."""
    streams = {}
    for name, equals, source in (argument.partition("=") for argument in arguments):
        if not (name and equals) or re.search(r"[{/]", name):
            parser.error("--stream takes NAME=SOURCE")
        if name in streams:
            parser.error(f"--stream {name} is given twice")
        try:
            streams[name] = json.loads(source) if source.lstrip().startswith("{") else source
        except json.JSONDecodeError as error:
            parser.error(f"the JSON of --stream {name} cannot be read: {error}")
    return streams


def _tables(arguments: Sequence[str], parser: Parser) -> dict[str, str]:
    tables = {}
    for name, equals, path in (argument.partition("=") for argument in arguments):
        if not equals:
            parser.error("--table takes NAME=PATH")
        if name in tables:
            parser.error(f"--table {name} is given twice")
        tables[name] = path
    return tables


def settings_of(args: argparse.Namespace, parser: Parser, secrets: Secrets) -> dict[str, Any]:
    """Return the settings that are given, by flags or in the job file."""
    settings = {key: given for key, given in vars(args).items() if given is not None and key not in ("job", "explain")}
    settings["tables"] = _tables(args.tables or (), parser)
    settings["streams"] = _streams(args.streams or (), parser)
    if args.job is not None:
        from ..job_file import read_job

        settings = read_job(args.job, settings, secrets)
    if ("query" in settings) == ("query_file" in settings):
        parser.error("give the query, or -f FILE, but not both")
    if settings.get("output", _OUTPUTS[0]) not in _OUTPUTS:
        parser.error(f"output is one of {', '.join(_OUTPUTS)}")
    return settings


def stats_seconds(given: str | None, parser: Parser) -> float | None:
    if given is None:
        return None
    with contextlib.suppress(ValueError, duckdb.Error):
        if micros := duration(given):
            return min(micros / 1e6, threading.TIMEOUT_MAX)
    parser.error("--stats-every takes a duration above zero, such as 10s")
