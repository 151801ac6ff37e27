"""The `ubik` command."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import duckdb

from ..connectors.secrets import Secrets
from ..errors import UbikError, describe
from ..options import DECLARED, duration, parse_options
from ..runtime import cautions
from .planning import plan_job
from .progress_bar import CLEAR_LINE
from .stream import Stream

_EXAMPLE = 'ubik --from sales.ndjson "SELECT region, sum(amount) FROM sales GROUP BY region"'
_OUTPUTS = ("ndjson", "table", "csv")
_ON_CHECKPOINTS = {
    "inspect": "Describes a job, running or not, as one line of JSON.",
    "reset": "Removes a stopped job, so that it can start afresh.",
    "rewind": "Sets a stopped job's watermark back to the end of the last window that it emitted.",
}
_FOR_SEVERAL = {
    "source": "Name a folder or a glob, or give each source as --stream NAME=SOURCE and UNION ALL them in the query.",
    "partition_by": "Give the columns together, with commas between them.",
    "to_key": "Give the columns together, with commas between them.",
    "schema": "Give the columns together, with commas between them.",
}
_GRACE_SECONDS = 2
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class _Once(argparse.Action):
    """Stores an argument's one value. The error quotes neither value, as one may hold a secret."""

    def __call__(self, parser: argparse.ArgumentParser, args: argparse.Namespace, value: Any, flag: Any = None) -> None:
        if getattr(args, self.dest) is not None:
            hint = _FOR_SEVERAL.get(self.dest, "Give it once.")
            raise UbikError("USAGE", f"{flag} is given twice, and takes one value.", hint)
        setattr(args, self.dest, value)


class _Parser(argparse.ArgumentParser):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.register("action", None, _Once)

    def error(self, message: str) -> NoReturn:
        raise UbikError("USAGE", f"{message}.", f"For example: {_EXAMPLE}. See ubik --help.")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(f"ubik-duck {version('ubik-duck')}")
        parser.exit()


def _parser() -> _Parser:
    examples = (_EXAMPLE, "ubik --job job.toml", *(f"ubik {command} CHECKPOINT" for command in _ON_CHECKPOINTS))
    description = "\n  ".join(["Durable streaming SQL. For example:", *examples])
    parser = _Parser(
        "ubik", description=description, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("query", nargs="?", help="the query")
    parser.add_argument("-f", "--file", dest="query_file", metavar="FILE", help="read the query from this file")
    parser.add_argument("--job", metavar="FILE", help="read the query, sources and options from this TOML file")
    parser.add_argument(
        "--from",
        dest="source",
        help="a file, folder or glob, - for stdin, or an s3://, kafka://, postgresql://, delta:// or duckdb:// address",
    )
    parser.add_argument(
        "--stream", "--streams", dest="streams", action="append", metavar="NAME=SOURCE",
        help='a stream that the query names; SOURCE may be JSON: {"source": "pay.csv", "watermark_delay": "1m"}',
    )  # fmt: skip
    parser.add_argument("--output", choices=_OUTPUTS, help="how results are printed")
    parser.add_argument("--explain", action="store_true", help="print the plan and stop")
    parser.add_argument(
        "--stats", action=argparse.BooleanOptionalAction, help="write the job's stats to stderr at the end"
    )
    parser.add_argument("--stats-every", metavar="DURATION", help="write them this often while it runs, as in 10s")
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version and stop")
    for name, option in DECLARED.items():
        flag, summary = "--" + name.replace("_", "-"), option.metadata["help"]
        if name == "tables":
            parser.add_argument("--table", "--tables", dest=name, action="append", metavar="NAME=PATH", help=summary)
        elif option.metadata["is_flag"]:
            parser.add_argument(flag, action=argparse.BooleanOptionalAction, help=summary)
        else:
            parser.add_argument(flag, help=summary)
    return parser


def _streams(arguments: Sequence[str], parser: _Parser) -> dict[str, Any]:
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


def _tables(arguments: Sequence[str], parser: _Parser) -> dict[str, str]:
    tables = {}
    for name, equals, path in (argument.partition("=") for argument in arguments):
        if not equals:
            parser.error("--table takes NAME=PATH")
        if name in tables:
            parser.error(f"--table {name} is given twice")
        tables[name] = path
    return tables


def _settings(args: argparse.Namespace, parser: _Parser, secrets: Secrets) -> dict[str, Any]:
    """Return the settings that are given, by flags or in the job file."""
    settings = {key: given for key, given in vars(args).items() if given is not None and key not in ("job", "explain")}
    settings["tables"] = _tables(args.tables or (), parser)
    settings["streams"] = _streams(args.streams or (), parser)
    if args.job is not None:
        from .job_file import read_job

        settings = read_job(args.job, settings, secrets)
    if ("query" in settings) == ("query_file" in settings):
        parser.error("give the query, or -f FILE, but not both")
    if settings.setdefault("output", _OUTPUTS[0]) not in _OUTPUTS:
        parser.error(f"output is one of {', '.join(_OUTPUTS)}")
    return settings


def _query(settings: dict[str, Any], parser: _Parser) -> str:
    if "query" in settings:
        return settings["query"]
    try:
        with open(settings["query_file"], encoding="utf-8-sig") as file:
            return file.read()
    except (OSError, UnicodeError) as error:
        parser.error(f"the query cannot be read: {error}")


def _stats_seconds(given: str | None, parser: _Parser) -> float | None:
    if given is None:
        return None
    with contextlib.suppress(ValueError, duckdb.Error):
        if micros := duration(given):
            return min(micros / 1e6, threading.TIMEOUT_MAX)
    parser.error("--stats-every takes a duration above zero, such as 10s")


def _write(data: bytes) -> None:
    try:
        if sys.stderr.isatty():
            sys.stderr.write(CLEAR_LINE)
            sys.stderr.flush()
        # Under PYTHONUNBUFFERED sys.stdout is raw, and a raw write may take only some of its bytes.
        with open(sys.stdout.fileno(), "wb", closefd=False) as stdout:
            stdout.write(data)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UbikError(
            "SINK_ERROR", f"Results cannot be written to stdout: {error.strerror}.", "Fix that, and run again."
        ) from None


def _report(document: dict[str, Any]) -> None:
    """Write a line of JSON to stderr, in one write, as two threads may report at once."""
    over_progress = CLEAR_LINE if sys.stderr.isatty() else ""
    sys.stderr.write(over_progress + json.dumps(document, separators=(",", ":"), default=str) + "\n")
    sys.stderr.flush()


@contextlib.contextmanager
def _reporting_stats(planned: Stream, seconds: float | None) -> Iterator[None]:
    """Report the stats every so many seconds, on a thread, so that a job that is held up still reports."""
    if seconds is None:
        yield
        return
    done = threading.Event()

    def report() -> None:
        while not done.wait(seconds):
            _report(dict(planned.stats))

    reporter = threading.Thread(target=report, name="ubik-stats", daemon=True)
    reporter.start()
    try:
        yield
    finally:
        done.set()
        reporter.join()


def _print_results(planned: Stream, output: str, *, escape_formulas: bool | None) -> None:
    job = planned._job
    will_end = all(source.finite for source in job.sources) and not job.options.follow
    if job.options.to or not job.own:
        planned.run()
    elif output == "csv":
        _print_csv(planned, escape_formulas=escape_formulas)
    elif output == "table" and will_end:
        planned._collect(lambda results: _write(results.box()))
    else:
        with contextlib.closing(planned._live()) as deliveries:
            for results in filter(None, deliveries):
                _write(results.box() if output == "table" else results.ndjson())


def _print_csv(planned: Stream, *, escape_formulas: bool | None) -> None:
    """Print the results as CSV. The header waits for the first rows, which may settle the columns."""
    has_header = False
    with contextlib.closing(planned._live()) as deliveries:
        for results in filter(None, deliveries):
            header = b"" if has_header else results.csv_header(escape_formulas=escape_formulas)
            _write(header + results.csv(escape_formulas=escape_formulas))
            has_header = True
    if not has_header:
        _write(planned._job.heading.csv_header(escape_formulas=escape_formulas))


class _Signals:
    """Handles SIGINT and SIGTERM.

    The first signal lets the job commit. If that takes long, or another comes, it ends as a crash would.
    """

    def __init__(self) -> None:
        self.stream: Stream | None = None
        self.status = 0
        read_end, write_end = os.pipe()
        os.set_blocking(write_end, False)
        signal.set_wakeup_fd(write_end)
        threading.Thread(target=self._end_after_grace, args=(read_end,), name="ubik-signals", daemon=True).start()
        for number in _STOP_SIGNALS:
            signal.signal(number, self._handle)

    def _handle(self, number: int, _: object) -> None:
        if self.status or not self.stream:
            os._exit(self.status or 128 + number)
        self.status = 128 + number
        self.stream._stop.set()

    @staticmethod
    def _end_after_grace(wakeup: int) -> None:
        """Exit a moment after a signal.

        It is a thread's work, because Python runs a handler only once a blocking library call has returned.
        """
        while (number := os.read(wakeup, 1)[0]) not in _STOP_SIGNALS:
            pass
        time.sleep(_GRACE_SECONDS)
        os._exit(128 + number)


def _run_on_checkpoint(command: str, argv: Sequence[str]) -> None:
    parser = _Parser(f"ubik {command}", description=_ON_CHECKPOINTS[command])
    parser.add_argument("checkpoint")
    if command == "reset":
        parser.add_argument("--sinks", action="store_true", help="also remove what it wrote to files and tables")
    args = parser.parse_args(argv)
    path = args.checkpoint
    if command == "inspect":
        from .inspection import describe_job

        answer = describe_job(path)
    elif command == "reset":
        from .reset import reset

        answer = reset(path, args.sinks)
    else:
        from .repair import rewind

        answer = rewind(path)
    _write(json.dumps(answer, default=str).encode() + b"\n")


def _run_job(argv: Sequence[str], signals: _Signals, secrets: Secrets) -> None:
    def warn(message: str) -> None:
        _report({"warning": secrets.redact(message)})

    parser = _parser()
    args = parser.parse_args(argv)
    settings = _settings(args, parser, secrets)
    stats_seconds = _stats_seconds(settings.get("stats_every"), parser)
    options = parse_options({name: settings.get(name) for name in DECLARED})
    escape_formulas = options.escape_formulas
    if settings["output"] == "csv" and not options.to:  # it applies to stdout, so the job must not call it unused
        options = dataclasses.replace(options, escape_formulas=None)
    job = plan_job(_query(settings, parser), settings.get("source"), settings["streams"], options)
    for caution in cautions.about_plan(job):
        warn(caution)
    with Stream(job) as planned:
        if args.explain:
            _write(secrets.redact(planned.explain()).encode() + b"\n")
            return
        signals.stream, planned._warn = planned, warn
        with _reporting_stats(planned, stats_seconds):
            _print_results(planned, settings["output"], escape_formulas=escape_formulas)
    if settings.get("stats"):
        _report(dict(planned.stats))


def _as_ours(error: Exception) -> UbikError:
    if isinstance(error, UbikError):
        return error
    message = f"{type(error).__name__}: {describe(error)}"
    return UbikError("RUNTIME_ERROR", message, "This is a fault in ubik-duck. Committed work is safe.")


def _discard_stdout() -> None:
    """Point stdout at the null device, so that the flush at exit cannot fail too."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main(argv: Sequence[str] | None = None) -> int:
    signals, secrets = _Signals(), Secrets()
    argv = sys.argv[1:] if argv is None else argv
    try:
        if argv and argv[0] in _ON_CHECKPOINTS:
            _run_on_checkpoint(argv[0], argv[1:])
        else:
            _run_job(argv, signals, secrets)
    except BrokenPipeError:
        _discard_stdout()
    except Exception as caught:
        error = _as_ours(caught)
        message, hint = map(secrets.redact, (error.message, error.hint))
        _report({"error": {"code": error.code, "message": message, "hint": hint}})
        _discard_stdout()
        return 1 if signals.stream and signals.stream._has_run else 2
    return signals.status
