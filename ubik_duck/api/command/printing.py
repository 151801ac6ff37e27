"""Results on stdout."""

from __future__ import annotations

import contextlib
import json
import sys
import time
from dataclasses import replace

from ...duck.results import Results
from ...errors import UbikError
from ..progress_bar import CLEAR_LINE
from ..stream import Stream

_REDRAW_SECONDS = 0.2


def write(data: bytes) -> None:
    if sys.stdout.isatty():  # these escapes are JSON's too
        data = "".join(c if c.isprintable() or c == "\n" else json.dumps(c)[1:-1] for c in data.decode()).encode()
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


def print_results(planned: Stream, chosen: str | None, *, escape_formulas: bool | None) -> None:
    """Run the job, and print its own result unless that has a sink."""
    job, output = planned._job, chosen or default_output()
    will_end = all(source.finite for source in job.sources) and not job.options.follow
    if job.options.to or not job.own:
        planned.run()
    elif output == "csv":
        _print_csv(planned, escape_formulas=escape_formulas)
    elif output == "table" and will_end:
        planned._collect(lambda results: write(results.box()))
    elif not chosen and output == "table" and job.options.follow and job.own.changes and not job.options.emit:
        _show_in_place(planned)
    else:
        with contextlib.closing(planned._live()) as deliveries:
            for results in filter(None, deliveries):
                print_rows(results, output)


def default_output() -> str:
    return "table" if sys.stdout.isatty() else "ndjson"


def print_rows(results: Results, output: str) -> None:
    if output == "csv":
        write(results.csv_header(escape_formulas=None) + results.csv(escape_formulas=None))
    else:
        write(results.box() if output == "table" else results.ndjson())


def _show_in_place(planned: Stream) -> None:
    """Keep as much of a changing result on the screen as fits."""
    from rich.live import Live
    from rich.text import Text

    def draw() -> None:
        results = planned._current_results()
        shown = replace(results, table=results.table.slice(0, max(1, live.console.height - 4)))
        footer = f"{len(shown.table):,} of {len(results.table):,} rows, from {planned.stats.rows_in:,} read"
        live.update(Text(shown.box().decode() + footer, no_wrap=True, overflow="ellipsis"), refresh=True)

    planned._shows_progress, drawn, due = False, None, 0.0
    with Live(auto_refresh=False, redirect_stderr=False) as live, contextlib.closing(planned._live()) as deliveries:
        for _ in deliveries:
            stats, began = planned.stats, time.monotonic()
            if (stats.rows_in, stats.rows_out) != drawn and (began > due or planned._stop.is_set()):
                draw()
                drawn, due = (
                    (stats.rows_in, stats.rows_out),
                    began + max(_REDRAW_SECONDS, 5 * (time.monotonic() - began)),
                )


def _print_csv(planned: Stream, *, escape_formulas: bool | None) -> None:
    """Print the results as CSV. The header waits for the first rows, which may settle the columns."""
    has_header = False
    with contextlib.closing(planned._live()) as deliveries:
        for results in filter(None, deliveries):
            header = b"" if has_header else results.csv_header(escape_formulas=escape_formulas)
            write(header + results.csv(escape_formulas=escape_formulas))
            has_header = True
    if not has_header:
        write(planned._job.heading.csv_header(escape_formulas=escape_formulas))
