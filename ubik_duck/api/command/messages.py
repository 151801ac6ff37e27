"""What the command says on stderr: plain text on a terminal, and a line of JSON anywhere else."""

from __future__ import annotations

import json
import re
import sys
from typing import Any

from ...checkpoint.progress import Stats
from ...connectors.secrets import Secrets
from ...errors import UbikError
from ...job import evolution
from ...job.plan import JobPlan
from ..progress_bar import CLEAR_LINE

_ABOUT_THE_QUERY = ("PARSE_ERROR", "BIND_ERROR", "NOT_SUPPORTED", "DETERMINISM_NOT_SUPPORTED")
_SHOWN_WIDTH = 50  # on each side of the place that is marked


class Messages:
    def __init__(self) -> None:
        self.secrets, self.sql = Secrets(), ""
        self._before = (0, 0)  # the rows that earlier runs have read and produced

    def warn(self, message: str) -> None:
        message = self.secrets.redact(message)
        _say({"warning": message}, ("Warning: ", "yellow", message))

    def fail(self, error: UbikError) -> None:
        message, hint, sql = map(self.secrets.redact, (error.message, error.hint, self.sql))
        marked = _marked(sql, message) if error.code in _ABOUT_THE_QUERY else []
        lines = [(f"{error.code}: ", "bold red", message), *(("    ", "", line) for line in marked)]
        lines += [("Hint: ", "bold", hint)] if hint else []
        _say({"error": {"code": error.code, "message": message, "hint": hint}}, *lines)

    def started(self, job: JobPlan, stats: Stats) -> None:
        """Say where a job begins, given the stats of its earlier runs."""
        self._before, checkpoint = (stats.rows_in, stats.rows_out), job.options.checkpoint
        change = job.migration and job.migration.evolution
        changes = [self.secrets.redact(line) for line in evolution.describe(job, change)] if change else []
        event = {"event": "resumed" if job.migration else "started", "checkpoint": checkpoint, "rows_in": stats.rows_in}
        text = (
            f"Resuming {checkpoint} after {stats.rows_in:,} row(s)."
            if job.migration
            else f"Starting {checkpoint or 'the job'}."
        )
        _say(event | {"changes": changes}, ("", "", text), *(("  - ", "dim", line) for line in changes))

    def ended(self, status: str, stats: Stats, seconds: float) -> None:
        read, written = stats.rows_in - self._before[0], stats.rows_out - self._before[1]
        waiting = f" {stats.undelivered:,} wait to be delivered." if stats.undelivered else ""
        event = {
            "event": status,
            "read": read,
            "written": written,
            "undelivered": stats.undelivered,
            "seconds": round(seconds, 3),
        }
        _say(event, ("", "", f"Read {read:,} row(s) and wrote {written:,} result(s) in {seconds:.1f} s.{waiting}"))


def report(document: dict[str, Any]) -> None:
    """Write a line of JSON, in one write, as two threads may report at once."""
    over_progress = CLEAR_LINE if sys.stderr.isatty() else ""
    sys.stderr.write(over_progress + json.dumps(document, separators=(",", ":"), default=str) + "\n")
    sys.stderr.flush()


def _say(document: dict[str, Any], *lines: tuple[str, str, str]) -> None:
    """Write a document, or on a terminal some lines: each a label, its style and a text."""
    if not sys.stderr.isatty():
        return report(document)
    from rich.console import Console
    from rich.text import Text

    text = Text("\n").join(Text.assemble((label, style), _printable(words)) for label, style, words in lines)
    sys.stderr.write(CLEAR_LINE)
    Console(file=sys.stderr).print(text, soft_wrap=True)


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def _marked(sql: str, message: str) -> list[str]:
    """Return the line of a query that has the first word which a message quotes, and a mark under that word."""
    quoted, numbers = re.search(r'"([^"]+)"|named (\w+)', message), re.findall(r"\bline (\d+)", message)
    if not quoted:
        return []
    word, first = re.escape(quoted[1] or quoted[2]), int(numbers[-1]) if numbers else 1
    for number, line in list(enumerate(sql.split("\n"), 1))[first - 1 :]:
        line = _printable(line.rstrip().expandtabs(4))
        if found := re.search(rf"(?<!\w){word}(?!\w)" if word[0].isalnum() else word, line, re.IGNORECASE):
            before = f"{number} | {line[: found.start()][-_SHOWN_WIDTH:]}"
            return [before + line[found.start() : found.end() + _SHOWN_WIDTH], " " * len(before) + "^" * len(found[0])]
    return []
