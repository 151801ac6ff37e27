import datetime

import pyarrow as pa
import pytest
from support import ROOT, every, oracle, refusal
from support.cases import assert_same_result, read_cases, stream_with_restart

import ubik_duck

FOLDER = ROOT / "sql" / "cases"
EVENTS = FOLDER / "events.ndjson"
ALL = [case for path in sorted(FOLDER.glob("*.sql")) for case in read_cases(path)]
TABLES = {
    "names": pa.table({"k": ["a", "b", "z"], "label": ["Ant", "Bee", "Zebu"]}),
    "rates": pa.table({"since": [datetime.datetime(2026, 3, 28, 22, m) for m in (0, 59)], "rate": [1.5, 2.0]}),
}


@pytest.fixture(scope="module")
def con():
    con = oracle()
    con.execute("CREATE TABLE events AS SELECT * REPLACE (v::BIGINT AS v) FROM read_json(?)", [str(EVENTS)]).fetchall()
    con.execute("""CREATE MACRO bucket(ts, seconds) AS time_bucket(to_seconds(seconds), ts);
        CREATE TABLE timed AS SELECT *, max(ts) OVER (ORDER BY id ROWS UNBOUNDED PRECEDING EXCLUDE CURRENT ROW) AS greatest
        FROM events""").fetchall()
    for name, table in TABLES.items():
        con.register(name, table)
    return con


@pytest.mark.parametrize("case", every(3, ALL), ids=lambda case: case.name)
def test_case(case, con, tmp_path):
    options = {"watermark_delay": "30 seconds", "tables": TABLES} | case.options
    if case.error:
        code, words = case.error.split(" ", 1)
        error = refusal(code, ubik_duck.stream, case.sql, EVENTS, checkpoint=tmp_path / "job.duckdb", **options)
        assert words in str(error)
        assert not list(tmp_path.iterdir())
        return
    assert_same_result(ubik_duck.stream(case.sql, EVENTS, **options).arrow(), con, case.oracle)
    resumed = stream_with_restart(case.sql, EVENTS.read_text().splitlines(), tmp_path, 20, batch_rows=7, **options)
    assert_same_result(resumed, con, case.oracle)


@pytest.mark.long
@pytest.mark.parametrize("case", [case for case in ALL if not case.error], ids=lambda case: case.name)
def test_case_at_another_batch_size(case, con):
    options = {"watermark_delay": "30 seconds", "tables": TABLES, "batch_rows": 17} | case.options
    assert_same_result(ubik_duck.stream(case.sql, EVENTS, **options).arrow(), con, case.oracle)
