"""An OVER that is ordered by event time gives each row once, with DuckDB's answer over the rows that were not late."""

import collections
import random
import re

import duckdb
import pyarrow as pa
import pytest
from support import append, assert_close, at, every, in_any_order, oracle, query, refusal, rows_of, run_rows

import ubik_duck

pytestmark = pytest.mark.filterwarnings("ignore:.*row\\(s\\)")

SCHEMA = "ts TIMESTAMP, id BIGINT, k VARCHAR, g BIGINT, v BIGINT, x DOUBLE"
DELAY, TTL = 6, 9
# DuckDB leaves ties open. `{tie}` is nothing for the stream, and for the oracle what makes the first arrival win.
BY_ROW, BY_PEERS = "PARTITION BY k{part} ORDER BY ts{tie}", "PARTITION BY k{part} ORDER BY ts"
SO_FAR = f"({BY_ROW} ROWS UNBOUNDED PRECEDING)"
FIRSTS = f"(FROM e QUALIFY row_number() OVER ({BY_ROW}) = 1)"
ARRIVALS = "(FROM e QUALIFY row_number() OVER (PARTITION BY k{part}{arrival}) = 1)"
CHANGE = f"(SELECT id, ts, g, v - lag(v) OVER ({BY_ROW}) AS d FROM e)"
NEXT = f"(SELECT id, ts AS t, g, lead(v) OVER ({BY_ROW}) AS d FROM e)"


def each_row(window, *calls):
    return f"SELECT id, {', '.join(f'{call} OVER w' for call in calls)} FROM e WINDOW w AS {window}"


def seconds(count):
    return f"INTERVAL {count} SECOND"


ON_ROWS = [
    each_row(f"({BY_PEERS})", "sum(v)", "count(*)", "avg(x)", "min(v)", "rank()", "dense_rank()", "count_if(v > 0)"),
    each_row(f"({BY_ROW})", "lag(v)", "lead(v, 2, -9)", "lag(id, 3, g)", "row_number()", "lag(v, -1)"),
    each_row(f"({BY_PEERS} RANGE {seconds(7)} PRECEDING)", "count(*)", "sum(x)", "median(v)", "count(DISTINCT g)"),
    f"SELECT id, k FROM {FIRSTS}",
    f"SELECT {{minute}} AS w, g, count(*), sum(d) FROM {NEXT.replace('AS t', '')} GROUP BY ALL",
    each_row(SO_FAR, "first_value(v)", "last_value(v IGNORE NULLS)", "first(v IGNORE NULLS)", "last(v)"),
    each_row(SO_FAR, "sum(v) FILTER (g = 1)", "max(x)", "bool_or(v > 3)", "bit_xor(v)", "product(x)", "any_value(v)"),
    each_row(SO_FAR, "list(v)", "stddev(x)", "nth_value(id, 3)", "lag(v IGNORE NULLS)"),
    each_row(f"({BY_PEERS})", "median(v)", "count(DISTINCT v)", "avg(v::DECIMAL(9, 2))", "sum(v::DECIMAL(9, 2))"),
    each_row(f"({BY_ROW} ROWS BETWEEN 2 PRECEDING AND 1 FOLLOWING)", "sum(v)", "list(id)", "last_value(v)"),
    each_row(f"({BY_ROW} ROWS BETWEEN 3 PRECEDING AND 2 PRECEDING)", "sum(v)", "string_agg(k, '-')"),
    each_row(f"({BY_ROW} ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)", "sum(v)"),
    each_row(f"({BY_PEERS} RANGE BETWEEN {seconds(4)} PRECEDING AND {seconds(12)} FOLLOWING)", "sum(v)", "max(id)"),
    each_row(f"({BY_PEERS} RANGE BETWEEN UNBOUNDED PRECEDING AND {seconds(3)} FOLLOWING)", "sum(v)"),
    each_row(f"({BY_PEERS} RANGE BETWEEN {seconds(20)} PRECEDING AND CURRENT ROW EXCLUDE GROUP)", "count(*)"),
    each_row(f"({BY_PEERS} RANGE CURRENT ROW)", "count(*)"),
    each_row(f"({BY_PEERS}, v DESC)", "rank()", "sum(g)"),
    f"SELECT id FROM (SELECT *, row_number() OVER ({BY_ROW}) AS n FROM e) WHERE n <= 2",
    f"SELECT id, sum(d) OVER (PARTITION BY k{{part}} ORDER BY ts) FROM {CHANGE.replace('g,', 'k{part},')}",
    f"SELECT id, sum(v) OVER ({BY_PEERS}) FROM {ARRIVALS}",
    f"SELECT {{minute}} AS w, count(*), list(id{{arrival}}) FROM {FIRSTS} GROUP BY ALL",
    f"SELECT {{minute}} AS w, g, max(d) FROM {CHANGE} WHERE d <> 0 GROUP BY ALL",
]
WITHOUT_TTL = [
    "SELECT id, sum(v) OVER (ORDER BY ts), lead(v) OVER (ORDER BY ts{tie}), lag(v) OVER (ORDER BY ts{tie}) FROM e",
    f"SELECT id, lead(v) OVER ({BY_ROW}), lead(x) OVER (PARTITION BY g % 2 ORDER BY ts{{tie}}) FROM e WHERE id % 5 > 0",
    f"SELECT id, sum(d) OVER (PARTITION BY g ORDER BY t RANGE {seconds(5)} PRECEDING) FROM {NEXT}",
    "SELECT id, i, sum(i) OVER (PARTITION BY k ORDER BY ts) FROM (SELECT *, unnest(range(g)) AS i FROM e)",
    f"SELECT id, lag(v) OVER ({BY_ROW}) FROM (FROM e QUALIFY row_number() OVER (PARTITION BY id // 2{{arrival}}) = 1)",
]
CHANGING_AFTER = [
    f"SELECT g, sum(d), count(*) FROM {NEXT} GROUP BY g",
    f"SELECT id, d FROM {CHANGE} ORDER BY d DESC, id LIMIT 4",
    f"SELECT id, lead(v) OVER ({BY_ROW}) AS d FROM e ORDER BY d, id",
    f"SELECT DISTINCT d FROM {CHANGE}",
    f"SELECT id, count(*) OVER (PARTITION BY d) FROM {NEXT}",
    f"SELECT DISTINCT ON (g) g, id FROM {NEXT} ORDER BY g, d, id",
    f"SELECT g, max(n) FROM (SELECT {{minute}}, g, count(d) AS n FROM {CHANGE} GROUP BY ALL) GROUP BY g",
]


def random_rows(rng, count):
    """With ties, NULLs, pauses, and rows out of order by more than the delay."""

    def maybe(value):
        return None if rng.random() < 0.1 else value

    now, rows = 30, []
    for i in range(count):
        now += rng.choice([0, 0, 1, 1, 2, 3, 12])
        values = {"k": maybe(rng.choice("abc")), "g": maybe(rng.randrange(3)), "v": maybe(rng.randint(-4, 4))}
        rows.append(at(now - rng.choice([0, 0, 0, 2, DELAY, DELAY + 3]), id=i, x=rng.random(), **values))
    return rows


def oracle_of(rows, *, is_timely="ts >= watermark", ttl=None):
    """`e` has the rows that are not late, each with the `part` of its key."""
    con = oracle()
    con.execute(f"CREATE TABLE every ({SCHEMA})").fetchall()
    con.from_arrow(pa.Table.from_pylist(rows).select(re.findall(r"(\w+) [A-Z]", SCHEMA))).insert_into("every")
    con.execute(
        f"""CREATE TABLE e AS
        SELECT *, count(*) FILTER (gap > {seconds(ttl or 10**6)}) OVER (PARTITION BY k ORDER BY ts) AS part
        FROM (
            SELECT *, ts - lag(ts) OVER (PARTITION BY k ORDER BY ts) AS gap
            FROM (SELECT *, max(ts) OVER (ORDER BY id) - {seconds(DELAY)} AS watermark FROM every)
            WHERE {is_timely})"""
    ).fetchall()
    return con


def spellings(sql):
    """For the stream and for DuckDB."""
    streaming = sql.format(tie="", part="", arrival="", minute="TUMBLE(ts, INTERVAL 1 MINUTE)")
    return streaming, sql.format(
        tie=", id", part=", part", arrival=" ORDER BY id", minute="time_bucket(INTERVAL 1 MINUTE, ts)"
    )


def in_three_runs(sql, rows, rng, tmp_path, **options):
    """The results of each run, of which only the last flushes, and the job's counts."""
    results, done = [], 0
    options |= {"schema": SCHEMA, "watermark_delay": f"{DELAY}s", "checkpoint": tmp_path / "job.duckdb"}
    for end in (rng.randint(1, 15), rng.randint(30, 45), len(rows)):
        source = append(tmp_path / "e.ndjson", rows[done:end])
        stream = ubik_duck.stream(sql, source, flush=end == len(rows), batch_rows=rng.choice([5, 11, 50]), **options)
        results.append(rows_of(stream.arrow()))
        done = end
    return results, stream.stats


def assert_same_rows(got, expected):
    assert_close(in_any_order(got), in_any_order(expected))


CASES = [(sql, ttl) for sql in ON_ROWS for ttl in (None, TTL)] + [(sql, None) for sql in WITHOUT_TTL]
CASES.insert(0, (f"SELECT {{minute}} AS w, k, list(id{{arrival}}) FROM {ARRIVALS} GROUP BY ALL", TTL))


@pytest.mark.parametrize(
    ("sql", "ttl", "seed"),
    every(3, [(*case, 0) for case in CASES[:10]]) + [pytest.param(*case, 1, marks=pytest.mark.long) for case in CASES],
)
def test_rows_are_final_and_duckdbs(sql, ttl, seed, tmp_path):
    rng, (streaming, one_shot) = random.Random(f"{seed} {sql} {ttl}"), spellings(sql)
    con = oracle_of(rows := random_rows(rng, 60), ttl=ttl)
    results, stats = in_three_runs(streaming, rows, rng, tmp_path, state_ttl=ttl and f"{ttl}s")
    assert_same_rows([row for run in results for row in run], query(con, one_shot))
    assert results[0] or results[1], "all waited for the flush"
    counted = "id % 5 > 0" if "id % 5 > 0" in sql else "g > 0" if "unnest" in sql else "true"
    assert [(stats.late,)] == query(con, f"SELECT count(*) FROM every ANTI JOIN e USING (id) WHERE {counted}")


@pytest.mark.parametrize(
    ("sql", "emit"), every(14, [(sql, emit) for sql in CHANGING_AFTER for emit in ("changes", "final")])
)
def test_a_changing_step_can_follow(sql, emit, tmp_path):
    rng, (streaming, one_shot) = random.Random(sql), spellings(sql)
    con = oracle_of(rows := random_rows(rng, 60))
    results, _ = in_three_runs(streaming, rows, rng, tmp_path, emit=emit)
    got = [row for run in results for row in run]
    if emit == "changes":
        counts = collections.Counter()
        for op, *row in got:
            counts[tuple(row)] += 1 if op == "insert" else -1
        assert min(counts.values()) >= 0
        got = list(counts.elements())
    assert_same_rows(got, query(con, one_shot))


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


@pytest.mark.parametrize(("window", "sql", "one_shot"), every(23, OVER_WINDOWS))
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
    streaming, one_shot = spellings(ON_ROWS[1])
    rows = random_rows(random.Random(0), 40)
    options = {"schema": SCHEMA, "watermark_delay": f"{DELAY}s", "flush": False, "checkpoint": tmp_path / "job.duckdb"}
    stream = ubik_duck.stream(streaming, append(tmp_path / "e.ndjson", rows), **options)
    emitted, waiting = rows_of(stream.arrow()), rows_of(stream.snapshot())
    assert emitted and waiting
    assert_same_rows(emitted + waiting, query(oracle_of(rows), one_shot))


def test_without_a_delay_nothing_is_late_and_rows_keep_their_order(tmp_path):
    streaming, one_shot = spellings(ON_ROWS[1])
    rows = random_rows(random.Random(1), 40)
    got = run_rows(streaming, append(tmp_path / "e.ndjson", rows), schema=SCHEMA, batch_rows=9)
    assert got == query(oracle_of(rows, is_timely="true"), f"{one_shot} ORDER BY id")


def test_a_flush_closes_for_good(tmp_path):
    sql, source = "SELECT v, lag(v) OVER w, lead(v) OVER w FROM e WINDOW w AS (ORDER BY ts)", tmp_path / "e.ndjson"
    checkpoint = tmp_path / "job.duckdb"
    assert run_rows(sql, append(source, [at(5, v=1)]), checkpoint=checkpoint) == [(1, None, None)]
    stream = ubik_duck.stream(sql, append(source, [at(5, v=2), at(6, v=3), {"v": 4}]), checkpoint=checkpoint)
    assert rows_of(stream.arrow()) == [(3, 1, None)]
    assert (stream.stats.late, stream.stats.no_time) == (1, 1)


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
    assert "keep_1" in stream.explain() and "over_1" not in stream.explain()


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
