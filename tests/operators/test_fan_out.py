"""Under a memory limit, rows that fan out take another way, and give DuckDB's answer all the same."""

import pytest
from support import append, at, every, oracle, query, run_rows

from ubik_duck.duck import spool

ROWS = [at(7 * i, k=i % 9, v=i) for i in range(40)]
TABLES = {"t": [{"n": n} for n in range(3)]}
QUERIES = [
    "SELECT v, unnest(range(600)) AS n, to_days(v) AS span, 'x'::ENUM('x') FROM e ORDER BY ALL",
    "SELECT k, count(*), unnest(range(max(v) * 20)) AS n, NULL FROM e GROUP BY k ORDER BY ALL",
    "SELECT v, unnest(range(v)) FROM e",
    "SELECT k, list(n), first(v) FROM (SELECT k, v, unnest(range(v)) AS n FROM e) GROUP BY k ORDER BY k",
    "SELECT v, n FROM e, t ORDER BY ALL",
    "SELECT DISTINCT ON (n) n, v FROM (SELECT v, unnest(range(v)) AS n FROM e)",
]


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "_HELD_BYTES", 0)
    monkeypatch.setattr(spool, "_STREAMED_ROWS", 2048)
    return append(tmp_path / "e.ndjson", ROWS)


def duckdbs(sql, source):
    con = oracle()
    con.read_json(source).create("e")
    con.sql("FROM range(3) t(n)").create("t")
    return query(con, sql)


@pytest.mark.parametrize("sql", every(3, QUERIES))
def test_rows_that_wait_on_disk_keep_their_values_and_order(source, sql):
    assert run_rows(sql, source, tables=TABLES, memory_limit="200MB", batch_rows=25) == duckdbs(sql, source)


@pytest.mark.parametrize("seconds", every(2, [513, 512, 1300, 100_000]))
@pytest.mark.parametrize("is_in_from", [False, True])
def test_a_row_is_in_each_of_very_many_windows(tmp_path, seconds, is_in_from):
    source, hop = append(tmp_path / "e.ndjson", ROWS[:3]), f"ts, INTERVAL 1 SECOND, INTERVAL {seconds} SECOND"
    grouped = f"HOP(e, {hop}) GROUP BY window_start, window_end" if is_in_from else f"e GROUP BY HOP({hop})"
    expected = f"SELECT ts - to_seconds(i), count(*) FROM e, range({seconds}) r(i) GROUP BY 1 ORDER BY 1"
    got = run_rows(f"SELECT window_start, count(*) FROM {grouped}", source, memory_limit="200MB")
    assert got == duckdbs(expected, source)


@pytest.mark.filterwarnings("ignore:.*skipped")
def test_a_bad_row_is_found_among_rows_that_fan_out(source):
    sql = "SELECT v, unnest(range(600)), (1 / (v - 30))::INT FROM e"
    got = run_rows(sql, source, memory_limit="200MB", on_error="skip")
    assert got == duckdbs(f"{sql} WHERE v <> 30", source)
