"""The suite `events`: the stream sql/cases/events.ndjson, and two tables."""

import datetime
import functools

import pyarrow as pa

import ubik_duck

from .. import oracle
from ..cases import FOLDER, assert_same_result, stream_with_restart

EVENTS = FOLDER / "events.ndjson"
TABLES = {
    "names": pa.table({"k": ["a", "b", "z"], "label": ["Ant", "Bee", "Zebu"]}),
    "rates": pa.table({"since": [datetime.datetime(2026, 3, 28, 22, m) for m in (0, 59)], "rate": [1.5, 2.0]}),
}
OPTIONS = {"watermark_delay": "30 seconds", "tables": TABLES}


@functools.cache
def _oracle():
    con = oracle()
    con.execute("CREATE TABLE events AS SELECT * REPLACE (v::BIGINT AS v) FROM read_json(?)", [str(EVENTS)]).fetchall()
    con.execute("""CREATE MACRO bucket(ts, seconds) AS time_bucket(to_seconds(seconds), ts);
        CREATE TABLE timed AS SELECT *, max(ts) OVER (ORDER BY id ROWS UNBOUNDED PRECEDING EXCLUDE CURRENT ROW) AS greatest
        FROM events""").fetchall()
    for name, table in TABLES.items():
        con.register(name, table)
    return con


def whole_and_across_a_restart(case, folder):
    options = OPTIONS | case.options
    assert_same_result(ubik_duck.stream(case.sql, EVENTS, **options).arrow(), _oracle(), case.oracle)
    resumed = stream_with_restart(case.sql, EVENTS.read_text().splitlines(), folder, 20, batch_rows=7, **options)
    assert_same_result(resumed, _oracle(), case.oracle)


def at_another_batch_size(case, folder):
    options = OPTIONS | {"batch_rows": 17} | case.options
    assert_same_result(ubik_duck.stream(case.sql, EVENTS, **options).arrow(), _oracle(), case.oracle)


def refused(case, folder):
    case.assert_refused(ubik_duck.stream, case.sql, EVENTS, checkpoint=folder / "job.duckdb", **OPTIONS | case.options)
    assert not list(folder.iterdir())
