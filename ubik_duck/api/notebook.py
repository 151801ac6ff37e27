"""A stream as HTML."""

from __future__ import annotations

import collections
import contextlib
import html
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ..duck.results import Results
from ..errors import missing_extra
from . import explain

if TYPE_CHECKING:
    from .stream import Stream

_REDRAW_SECONDS = 0.2


def _table(header: Sequence[str], rows: Iterable[Iterable[Any]]) -> str:
    def line(tag: str, cells: Iterable[Any]) -> str:
        return (
            "<tr>"
            + "".join(f'<{tag} style="text-align:left">{html.escape(str(cell))}</{tag}>' for cell in cells)
            + "</tr>"
        )

    return (
        f"<table><thead>{line('th', header)}</thead><tbody>{''.join(line('td', row) for row in rows)}</tbody></table>"
    )


def _stats(stream: Stream) -> str:
    stats = dict(stream.stats)
    return _table(list(stats), [stats.values()])


def summary_html(stream: Stream) -> str:
    job = stream._job
    statements = "".join(
        f"<p>{html.escape(title)}</p><pre>{html.escape(sql)}</pre>" for title, sql in explain.statements(job)
    )
    return (
        f"<div><b>ubik-duck stream</b><pre>{html.escape(job.identity.sql)}</pre>"
        + _table(["plan", ""], (fact for fact in explain.facts(job) if fact[0] != "result"))
        + _table(["column", "type"], zip(job.plan.names, job.plan.types, strict=True))
        + f"{_stats(stream)}<details><summary>The SQL that DuckDB runs</summary>{statements}</details></div>"
    )


def show_live(stream: Stream, deliveries: Iterator[Results | None], rows: int) -> None:
    """Keeps the latest rows on show until the stream ends or the cell is interrupted."""
    try:
        from IPython.display import display
    except ImportError:
        raise missing_extra("notebook", "A live table") from None
    latest: collections.OrderedDict[object, tuple[Any, ...]] = collections.OrderedDict()

    def view() -> dict[str, str]:
        return {
            "text/html": _table(stream._job.plan.names, latest.values()) + _stats(stream),
            "text/plain": repr(stream),
        }

    handle, drawn, shown = display(view(), raw=True, display_id=True), time.monotonic(), view()
    with contextlib.suppress(KeyboardInterrupt):
        for results in deliveries:
            keys = stream._job.emission.replacement_keys
            for row in (
                zip(*(column[-rows:].to_pylist() for column in results.arrow().columns), strict=True) if results else ()
            ):
                latest[object() if keys is None else repr([row[i] for i in keys])] = row
                if len(latest) > rows:
                    latest.popitem(last=False)
            if handle and time.monotonic() - drawn > _REDRAW_SECONDS and view() != shown:
                handle.update(shown := view(), raw=True)
                drawn = time.monotonic()
    if handle:
        handle.update(view(), raw=True)
