"""A stream as HTML."""

from __future__ import annotations

import collections
import contextlib
import html
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import pyarrow as pa

from ..checkpoint.progress import Stats
from ..connectors.sink import Revision
from ..duck.results import Results
from ..errors import missing_extra
from ..job.emission import Emission
from ..job.plan import JobPlan
from ..runtime.snapshot import own_part
from . import explain

_REDRAW_SECONDS = 0.2


class Stream(Protocol):
    """What a notebook needs of an `ubik_duck.Stream`."""

    @property
    def _job(self) -> JobPlan: ...

    _closed: bool

    @property
    def stats(self) -> Stats: ...

    def snapshot(self) -> pa.Table: ...


def _table(header: Sequence[str], rows: Iterable[Iterable[Any]]) -> str:
    def line(tag: str, cells: Iterable[Any]) -> str:
        tagged = "".join(f'<{tag} style="text-align:left">{html.escape(str(cell))}</{tag}>' for cell in cells)
        return f"<tr>{tagged}</tr>"

    body = "".join(line("td", row) for row in rows)
    return f"<table><thead>{line('th', header)}</thead><tbody>{body}</tbody></table>"


def _stats(stream: Stream) -> str:
    totals = {name: each for name, each in dict(stream.stats).items() if name != "results"}
    if not (shares := totals.pop("streams", None)):
        return _table(list(totals), [totals.values()])
    rows = ([name, *(share.get(count, "") for count in totals)] for name, share in shares.items())
    return _table(["stream", *totals], [["", *totals.values()], *rows])


def summary_html(stream: Stream) -> str:
    job, heading = stream._job, stream._job.heading
    statements = "".join(
        f"<p>{html.escape(title)}</p><pre>{html.escape(sql)}</pre>" for title, sql in explain.statements(job)
    )
    return (
        f"<div><b>ubik-duck stream</b><pre>{html.escape(job.record.sql)}</pre>"
        + _table(["plan", ""], (fact for fact in explain.facts(job) if fact[0] != "result"))
        + _table(["column", "type"], zip(heading.names, heading.types, strict=True))
        + f"{_stats(stream)}<details><summary>The SQL that DuckDB runs</summary>{statements}</details></div>"
    )


def _tuples(columns: Iterable[pa.ChunkedArray]) -> Iterator[tuple[Any, ...]]:
    return zip(*(column.to_pylist() for column in columns), strict=True)


def _own(stream: Stream) -> Emission:
    return stream._job.emissions[own_part(stream._job.plan).result.name]


class _Latest:
    """The last rows of a result that only grows or updates. A group that comes again replaces its earlier row."""

    def __init__(self, stream: Stream, most: int) -> None:
        self._stream, self._most = stream, most
        self._rows: collections.OrderedDict[object, tuple[Any, ...]] = collections.OrderedDict()

    def add(self, results: Results | None) -> None:
        if not results:
            return
        own = _own(self._stream)
        keys = own.output.key_columns if own.revision(has_deletes=False) is Revision.BY_KEY else None
        without_op = results.arrow().columns[-len(own.output.names) :]
        for row in _tuples(column[-self._most :] for column in without_op):
            self._rows[object() if keys is None else repr([row[i] for i in keys])] = row
            if len(self._rows) > self._most:
                self._rows.popitem(last=False)

    def rows(self) -> Iterable[tuple[Any, ...]]:
        return self._rows.values()


class _Current:
    """The first rows of a result that can lose some. It is read from the state, which gives them in their order."""

    def __init__(self, stream: Stream, most: int) -> None:
        self._stream, self._most = stream, most
        self._rows: list[tuple[Any, ...]] = []
        self._stats: object = None  # as of the last snapshot
        self._has_begun = False

    def add(self, results: Results | None) -> None:
        self._has_begun = True

    def rows(self) -> Iterable[tuple[Any, ...]]:
        stream = self._stream
        if self._has_begun and self._stats != stream.stats and not stream._closed:
            self._rows, self._stats = list(_tuples(stream.snapshot().slice(0, self._most).columns)), stream.stats
        return self._rows


def show_live(stream: Stream, deliveries: Iterator[Results | None], rows: int) -> None:
    """Keep some rows on show until the stream ends or the cell is interrupted."""
    try:
        from IPython.display import display
    except ImportError:
        raise missing_extra("notebook", "A live table") from None
    emission = _own(stream)
    loses_rows = emission.plan.result.retracts or (emission.updates and emission.plan.result.properties.drops_groups)
    result = _Current(stream, rows) if loses_rows and emission.changes else _Latest(stream, rows)

    def view() -> dict[str, str]:
        return {
            "text/html": _table(_own(stream).output.names, result.rows()) + _stats(stream),
            "text/plain": repr(stream),
        }

    shown, drawn = view(), time.monotonic()
    handle = display(shown, raw=True, display_id=True)
    with contextlib.suppress(KeyboardInterrupt):
        for results in deliveries:
            result.add(results)
            if handle and time.monotonic() - drawn > _REDRAW_SECONDS and (latest := view()) != shown:
                handle.update(latest, raw=True)
                shown, drawn = latest, time.monotonic()
    if handle:
        handle.update(view(), raw=True)
