"""Runs a job, a query over checkpoints, or one of the commands."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

from ...errors import UbikError, describe
from ...options import DECLARED, parse_options
from ...runtime import cautions
from .. import job_file
from ..planning import plan_job
from ..stream import Stream
from . import arguments, looking, messages, printing
from .messages import Messages
from .signals import Signals


@contextlib.contextmanager
def _reporting_stats(planned: Stream, seconds: float | None) -> Iterator[None]:
    """Report the stats every so many seconds, on a thread, so that a job that is held up still reports."""
    if seconds is None:
        yield
        return
    done = threading.Event()

    def report() -> None:
        while not done.wait(seconds):
            messages.report(dict(planned.stats))

    reporter = threading.Thread(target=report, name="ubik-stats", daemon=True)
    reporter.start()
    try:
        yield
    finally:
        done.set()
        reporter.join()


def _run_command(command: str, argv: Sequence[str], said: Messages) -> None:
    if command == "help":
        topic = argv[0] if argv else None
        return (arguments.for_command(topic) if topic in arguments.COMMANDS else arguments.for_job()).print_help()
    args = arguments.for_command(command).parse(argv)
    if command == "completion":
        import shtab

        return printing.write(
            shtab.complete(arguments.for_job(first_words=arguments.COMMANDS), args.shell).encode() + b"\n"
        )
    answer = _answer(command, job_file.checkpoint_of(args.checkpoint, said.secrets), args)
    printing.write(json.dumps(answer, default=str, indent=2 if sys.stdout.isatty() else None).encode() + b"\n")


def _answer(command: str, checkpoint: str, args: Any) -> dict[str, Any]:
    from .. import backup, inspection, repair, reset

    if command == "backup":
        return backup.backup(checkpoint, args.copy)
    if command == "reset":
        return reset.reset(checkpoint, args.sinks)
    return inspection.describe_job(checkpoint) if command == "inspect" else repair.rewind(checkpoint)


def _run_job(argv: Sequence[str], signals: Signals, said: Messages) -> None:
    parser = arguments.for_job()
    args = parser.parse(argv)
    settings = arguments.settings_of(args, parser, said.secrets)
    said.sql, output = job_file.query_of(settings), settings.get("output")
    if looking.reads_checkpoints(said.sql):
        return printing.print_rows(
            looking.answer(said.sql, settings | {"explain": args.explain}), output or printing.default_output()
        )
    stats_seconds = arguments.stats_seconds(settings.get("stats_every"), parser)
    options = parse_options({name: settings.get(name) for name in DECLARED})
    escape_formulas = options.escape_formulas
    if output == "csv" and not options.to:  # it applies to stdout, so the job must not call it unused
        options = dataclasses.replace(options, escape_formulas=None)
    job, began = plan_job(said.sql, settings.get("source"), settings["streams"], options), time.monotonic()
    for caution in cautions.about_plan(job):
        said.warn(caution)
    is_verbose = settings.get("verbose", sys.stderr.isatty() and bool(options.checkpoint or options.to or not job.own))
    with Stream(job) as planned:
        if args.explain:
            return printing.write(said.secrets.redact(planned.explain()).encode() + b"\n")
        signals.stream, planned._warn = planned, said.warn
        if is_verbose:
            planned._on_open = said.started
        with _reporting_stats(planned, stats_seconds):
            printing.print_results(planned, output, escape_formulas=escape_formulas)
    if is_verbose:
        said.ended(planned.status, planned.stats, time.monotonic() - began)
    if settings.get("stats"):
        messages.report(dict(planned.stats))


def _as_ours(error: Exception) -> UbikError:
    if isinstance(error, UbikError):
        return error
    message = f"{type(error).__name__}: {describe(error)}"
    return UbikError("RUNTIME_ERROR", message, "This is a fault in ubik-duck. Committed work is safe.")


def _discard_stdout() -> None:
    """Point stdout at the null device, so that the flush at exit cannot fail too."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main(argv: Sequence[str] | None = None) -> int:
    signals, said = Signals(), Messages()
    argv = sys.argv[1:] if argv is None else argv
    try:
        if command := arguments.command_of(argv):
            _run_command(command, argv[1:], said)
        else:
            _run_job(argv, signals, said)
    except BrokenPipeError:
        _discard_stdout()
    except Exception as caught:
        said.fail(_as_ours(caught))
        _discard_stdout()
        return 1 if signals.stream and signals.stream._has_run else 2
    return signals.status
