"""An OVER that is ordered by event time gives each row once, with DuckDB's answer over the rows that were not late."""

import random

import duckdb
import pytest
from support import append, at, every, oracle, query, refusal, rows_of, run_rows
from support.cases import spellings
from support.suites.over import DELAY, SCHEMA, assert_same_rows, in_three_runs, oracle_of, random_rows, seconds

import ubik_duck

pytestmark = pytest.mark.filterwarnings("ignore:.*row\\(s\\)")

BY_ROW = "PARTITION BY k{part} ORDER BY ts{tie}"
FIRSTS = f"(FROM e QUALIFY row_number() OVER ({BY_ROW}) = 1)"
CHANGE = f"(SELECT id, ts, g, v - lag(v) OVER ({BY_ROW}) AS d FROM e)"
NEIGHBOURS = f"""SELECT id, lag(v) OVER w, lead(v, 2, -9) OVER w, lag(id, 3, g) OVER w, row_number() OVER w, lag(v, -1) OVER w
    FROM e WINDOW w AS ({BY_ROW})"""


COUNTS = "SELECT window_start, window_end, k, count(*) AS n, sum(v) AS s FROM e GROUP BY k, {}"
WINDOWS = {
    "tumble": f"TUMBLE(ts, {seconds(10)})",
    "hop": f"HOP(ts, {seconds(5)}, {seconds(15)})",
    "cumulate": f"CUMULATE(ts, {seconds(5)}, {seconds(20)})",
    "session": f"SESSION(ts, {seconds(4)})",
}
ON_RESULTS = [
    "SELECT * FROM r QUALIFY n >= lag(n) OVER (PARTITION BY k ORDER BY window_start{by_end})",
    "SELECT *, lead(s) OVER (PARTITION BY k ORDER BY window_end), sum(n) OVER (ORDER BY window_end) FROM r",
    "SELECT *, sum(n) OVER (ORDER BY window_start), rank() OVER (PARTITION BY n ORDER BY window_start) FROM r",
    f"SELECT *, sum(s) OVER (ORDER BY window_end RANGE BETWEEN {seconds(20)} PRECEDING AND {seconds(9)} FOLLOWING), "
    "lead(n) OVER (PARTITION BY k ORDER BY window_end) FROM r",
    "SELECT window_end, max(d) FROM "
    "(SELECT *, n - lag(n) OVER (PARTITION BY k ORDER BY window_end) AS d FROM r) GROUP BY window_end",
]
STARTS = f"unnest(generate_series(time_bucket({seconds(20)}, t) - {seconds(20)}, t, {seconds(20)}))"
SESSIONS = f"""SELECT *, count(*) FILTER (gap > {seconds(10)}) OVER (PARTITION BY k ORDER BY t) AS session
    FROM (SELECT *, window_start AS t, t - lag(t) OVER (PARTITION BY k ORDER BY window_start) AS gap FROM r)"""
WINDOWS_ON_RESULTS = {
    f"SELECT TUMBLE(window_end, {seconds(20)}) AS w, sum(n) FROM r GROUP BY ALL": f"""
        SELECT time_bucket({seconds(20)}, window_end) AS w, sum(n) FROM r GROUP BY ALL""",
    f"SELECT HOP(window_start, {seconds(20)}, {seconds(40)}) AS w, k, max(n), median(n) FROM r GROUP BY ALL": f"""
        SELECT w, k, max(n), median(n) FROM (SELECT *, window_start AS t, {STARTS} AS w FROM r) GROUP BY ALL""",
    f"SELECT SESSION(window_start, {seconds(10)}) AS w, k, sum(n), list(n) FROM r GROUP BY ALL": f"""
        SELECT min(t), k, sum(n), list(n ORDER BY t) FROM ({SESSIONS}) GROUP BY k, session""",
    f"SELECT window_end, sum(n) FROM r GROUP BY CUMULATE(window_start, {seconds(20)}, {seconds(40)})": f"""
        SELECT time_bucket({seconds(40)}, window_start) + to_seconds(length) AS w, sum(n)
        FROM r, unnest([20, 40]) t(length) WHERE window_start < w GROUP BY w""",
    "SELECT w, sum(sum(n)) OVER (ORDER BY w) FROM (SELECT TUMBLE(window_start, INTERVAL 30 SECOND) AS w, k, sum(n) AS n "
    "FROM r GROUP BY ALL) GROUP BY w": f"""
        SELECT time_bucket({seconds(30)}, window_start) AS w, sum(sum(n)) OVER (ORDER BY w) FROM r GROUP BY w""",
}
OVER_WINDOWS = [
    *(
        (window, sql.format(by_end=", window_end"), sql.format(by_end=", window_end"))
        for sql in ON_RESULTS
        for window in WINDOWS
    ),
    *((window, *pair) for pair in WINDOWS_ON_RESULTS.items() for window in ("tumble", "hop")),
]


@pytest.mark.parametrize(("window", "sql", "one_shot"), every(30, OVER_WINDOWS))
def test_results_of_windows_have_event_time(window, sql, one_shot, tmp_path):
    rng, counts, con = random.Random(window + sql), COUNTS.format(WINDOWS[window]), oracle()
    rows = random_rows(rng, 60)
    results, _ = in_three_runs(f"WITH r AS ({counts}) {sql}", rows, rng, tmp_path)
    con.register(
        "r", ubik_duck.stream(counts, tmp_path / "e.ndjson", schema=SCHEMA, watermark_delay=f"{DELAY}s").arrow()
    )
    assert_same_rows([row for run in results for row in run], query(con, one_shot))
    assert results[0] or results[1], "all waited for the flush"


def state_rows(checkpoint):
    with duckdb.connect(checkpoint, read_only=True) as con:
        tables = con.sql("SELECT table_name FROM duckdb_tables() WHERE table_name LIKE 'over%'").fetchall()
        return sum(con.sql(f"SELECT count(*) FROM job.ubik.{table}").fetchall()[0][0] for (table,) in tables)


@pytest.mark.parametrize(
    ("call", "keys", "ttl", "kept"),
    every(
        3,
        [
            ("sum(v) OVER (PARTITION BY k ORDER BY ts)", 3, None, 3),
            ("lag(v, 2) OVER (PARTITION BY k ORDER BY ts)", 3, None, 6),
            (f"sum(v) OVER (PARTITION BY k ORDER BY ts RANGE {seconds(5)} PRECEDING)", 200, None, 5),
            ("row_number() OVER (PARTITION BY k ORDER BY ts)", 200, "5s", 5),
            ("lead(v) OVER (PARTITION BY k ORDER BY ts)", 200, "5s", 5),
            ("median(v) OVER (PARTITION BY k ORDER BY ts)", 200, "5s", 5),
        ],
    ),
)
def test_state_is_freed(call, keys, ttl, kept, tmp_path):
    source = append(tmp_path / "e.ndjson", [at(i, k=i % keys, v=i) for i in range(200)])
    options = {"checkpoint": tmp_path / "job.duckdb", "flush": False, "batch_rows": 70, "state_ttl": ttl}
    assert len(run_rows(f"SELECT {call} FROM e", source, **options)) >= 194
    assert state_rows(tmp_path / "job.duckdb") == kept + 1  # the last row is at the watermark


@pytest.mark.long
def test_a_snapshot_has_the_rows_that_wait(tmp_path):
    streaming, one_shot = spellings(NEIGHBOURS)
    rows = random_rows(random.Random(0), 40)
    options = {"schema": SCHEMA, "watermark_delay": f"{DELAY}s", "flush": False, "checkpoint": tmp_path / "job.duckdb"}
    stream = ubik_duck.stream(streaming, append(tmp_path / "e.ndjson", rows), **options)
    emitted, waiting = rows_of(stream.arrow()), rows_of(stream.snapshot())
    assert emitted and waiting
    assert_same_rows(emitted + waiting, query(oracle_of(rows), one_shot))


def test_without_a_delay_nothing_is_late_and_rows_keep_their_order(tmp_path):
    streaming, one_shot = spellings(NEIGHBOURS)
    rows = random_rows(random.Random(1), 40)
    got = run_rows(streaming, append(tmp_path / "e.ndjson", rows), schema=SCHEMA, batch_rows=9)
    assert got == query(oracle_of(rows, is_timely="true"), f"{one_shot} ORDER BY id")


def test_a_flush_closes_for_good(tmp_path):
    sql, source = "SELECT v, lag(v) OVER w, lead(v) OVER w FROM e WINDOW w AS (ORDER BY ts)", tmp_path / "e.ndjson"
    checkpoint = tmp_path / "job.duckdb"
    assert run_rows(sql, append(source, [at(5, v=1)]), checkpoint=checkpoint, flush=True) == [(1, None, None)]
    stream = ubik_duck.stream(sql, append(source, [at(5, v=2), at(6, v=3), {"v": 4}]), checkpoint=checkpoint)
    assert rows_of(stream.arrow()) == [(3, 1, 4), (4, 3, None)]
    assert (stream.stats.late, stream.stats.no_time) == (1, 0)


@pytest.mark.parametrize(
    "sql",
    every(
        8,
        [
            "SELECT lag(v) OVER (ORDER BY ts DESC) FROM e",
            "SELECT lag(v) OVER (ORDER BY id) FROM e",
            "SELECT lag(v, g) OVER (ORDER BY ts) FROM e",
            "SELECT lead(v IGNORE NULLS) OVER (ORDER BY ts) FROM e",
            "SELECT ntile(2) OVER (ORDER BY ts) FROM e",
            "SELECT sum(v) OVER (ORDER BY ts ROWS BETWEEN 1 PRECEDING AND UNBOUNDED FOLLOWING) FROM e",
            "SELECT lag(v) OVER (ORDER BY ts), lag(v) OVER (ORDER BY ts::DATE) FROM e",
            f"SELECT sum(d) FROM {spellings(CHANGE)[0]} GROUP BY TUMBLE(ts - to_days(g), INTERVAL 1 DAY)",
        ],
    ),
)
def test_any_other_over_changes(sql, tmp_path):
    source = append(tmp_path / "e.ndjson", random_rows(random.Random(0), 5))
    stream = ubik_duck.stream(sql, source, schema=SCHEMA, follow=True)
    assert "arrange_1" in stream.explain() and "over_1" not in stream.explain()


def test_state_ttl_is_part_of_the_job(tmp_path):
    sql, source = f"FROM {spellings(FIRSTS)[0]}", append(tmp_path / "e.ndjson", [at(0, k=1), at(9, k=1)])
    assert len(run_rows(sql, source, checkpoint=tmp_path / "job.duckdb", state_ttl="5s")) == 2
    error = refusal("CHECKPOINT_JOB_MISMATCH", run_rows, sql, source, checkpoint=tmp_path / "job.duckdb")
    assert "state_ttl was '5 seconds'" in str(error)
    with pytest.warns(UserWarning, match="state_ttl has no effect"):
        run_rows("FROM e", source, state_ttl="5s")


@pytest.mark.parametrize(
    ("sql", "first"),
    [
        (f"SELECT v, count(*) OVER (PARTITION BY k ORDER BY ts RANGE {seconds(300)} PRECEDING) FROM e", (1, 1)),
        (
            "SELECT k, sum(v) AS s FROM e GROUP BY k, TUMBLE(ts, INTERVAL 1 MINUTE) "
            "QUALIFY s >= 2 * lag(s) OVER (PARTITION BY k ORDER BY window_start)",
            ("a", 2),
        ),
    ],
)
def test_following_a_source_that_starts_empty(sql, first, tmp_path):
    with ubik_duck.stream(sql, source := append(tmp_path / "e.ndjson", []), follow=True) as stream:
        append(source, [at(60 * i, k="a", v=i + 1) for i in range(3)])
        assert rows_of(next(iter(stream)))[0] == first


@pytest.mark.long
def test_an_over_by_a_column_that_began_as_null_stays_changing(tmp_path):
    sql, source = "SELECT v, sum(v) OVER (ORDER BY ts) FROM e", tmp_path / "e.ndjson"
    assert run_rows(sql, append(source, [{"ts": None, "v": 1}]), checkpoint=tmp_path / "job.duckdb") == [(1, 1)]
    assert run_rows(sql, append(source, [at(0, v=2)]), checkpoint=tmp_path / "job.duckdb") == [(1, 3), (2, 2)]


def test_updates_of_a_window_take_the_rows_that_a_flush_releases(tmp_path):
    sql = f"SELECT TUMBLE(ts, INTERVAL 1 MINUTE), count(*) FROM {spellings(FIRSTS)[0]} GROUP BY 1"
    source = append(tmp_path / "e.ndjson", [at(i, k=i) for i in range(3)])
    assert [count for _, count in run_rows(sql, source, emit="updates", watermark_delay="0s")] == [2, 3]


@pytest.mark.long
def test_a_job_that_its_first_rows_make_changing_resumes(tmp_path):
    sql, source = "SELECT lag(v) OVER (ORDER BY v) FROM e", append(tmp_path / "e.ndjson", [])
    with ubik_duck.stream(sql, source, follow=True, checkpoint=tmp_path / "job.duckdb") as stream:
        append(source, [{"v": 1}])
        assert rows_of(next(iter(stream))) == [("insert", None)]
    assert run_rows(sql, append(source, [{"v": 2}]), checkpoint=tmp_path / "job.duckdb")[-1] == ("insert", 1)


def test_a_one_off_rank_keeps_rows_with_no_time(tmp_path):
    source = append(tmp_path / "e.ndjson", [at(5, k="a"), {"k": "b", "ts": None}, at(1, k="a")])
    sql = "SELECT k, second(ts) FROM e QUALIFY row_number() OVER (PARTITION BY k ORDER BY ts) = 1"
    assert run_rows(sql, source) == [("b", None), ("a", 1)]
