"""Conditions on now(): rows come and go with the time of the commit."""

import random
from datetime import UTC, datetime, timedelta

import pytest
from support import append, every, folded, in_any_order, oracle, query, refusal, rows_of
from support.jobs import OutTable

import ubik_duck

START = datetime(2026, 3, 28, 21, tzinfo=UTC)
DAY = "SELECT id FROM e WHERE ts > now() - INTERVAL 1 DAY"
QUERIES = [
    DAY,
    "SELECT k, count(*) AS n FROM e WHERE ts >= current_date AND id > 1 GROUP BY k",
    "SELECT count(*) AS n FROM e WHERE now() - ts::TIMESTAMPTZ < INTERVAL 9 HOUR",
    "SELECT id FROM e WHERE ts BETWEEN now() - INTERVAL 1 DAY AND now()",
    "SELECT id FROM e WHERE ts < now() - INTERVAL 5 HOUR",
    "SELECT id FROM e WHERE ts::DATE = today() OR k = 0",
    "SELECT id FROM e WHERE hour(ts) % 3 = hour(now()) % 3",
    "SELECT id FROM e WHERE ts - INTERVAL 30 DAY > now() - INTERVAL 1 MONTH",
    "SELECT k FROM e GROUP BY k HAVING max(ts) > now() - INTERVAL 5 HOUR",
    "SELECT a.id, b.id FROM e a JOIN e b USING (k) WHERE a.ts > now() - INTERVAL 8 HOUR AND b.id < 5",
    "SELECT a.id, b.id FROM e a LEFT JOIN e b ON a.id = b.id + 1 AND b.ts > now() - INTERVAL 8 HOUR",
    "SELECT id FROM e a WHERE NOT EXISTS (FROM e b WHERE b.k = a.k AND b.ts > now() - INTERVAL 3 HOUR)",
    "SELECT k FROM e GROUP BY k HAVING count(*) FILTER (ts > now() - INTERVAL 1 DAY) > 1",
    "SELECT k, count(*) FILTER (ts > now() - INTERVAL 1 DAY) AS n FROM e GROUP BY k",
    "SELECT id, count(*) FILTER (ts > now() - INTERVAL 1 DAY) OVER (ORDER BY id) AS n FROM e",
    "SELECT id FROM e WHERE id IN (SELECT range FROM range(30) WHERE range < hour(now()))",
]


@pytest.fixture
def clock(monkeypatch):
    """A list whose one item is the time."""
    time = [START]
    monkeypatch.setattr("ubik_duck.checkpoint.clock.now", lambda: time[0].timestamp())
    return time


def hours(number):
    return (START + timedelta(hours=number)).strftime("%Y-%m-%d %H:%M:%S")


def answer(sql, source, time):
    now = f"TIMESTAMPTZ '{time}'"
    sql = sql.replace("now()", now).replace("current_date", f"{now}::DATE").replace("today()", f"{now}::DATE")
    return in_any_order(query(oracle(), f"WITH e AS (FROM '{source}') FROM ({sql})"))


@pytest.mark.slow
@pytest.mark.parametrize(("sql", "emit"), every(15, [(sql, emit) for sql in QUERIES for emit in ("changes", None)]))
def test_each_run_gives_duckdbs_answer_at_its_time(tmp_path, clock, sql, emit):
    rng, table, source, count = random.Random(sql), OutTable(tmp_path / "out.duckdb"), tmp_path / "e.ndjson", 0
    for hour, more in zip((0, 2, 4, 26, 50, 52, 100), (12, 0, 4, 4, 0, 4, 0), strict=True):
        clock[0] = START + timedelta(hours=hour)
        append(
            source,
            [{"id": count + n, "k": rng.randrange(3), "ts": hours(hour + rng.randint(-30, 8))} for n in range(more)],
        )
        count += more
        ubik_duck.stream(sql, source, checkpoint=tmp_path / "job.duckdb", to=table.to, emit=emit, batch_rows=5).run()
        assert in_any_order(table.rows()) == answer(sql, source, clock[0]), hour


@pytest.mark.parametrize("sql", every(3, QUERIES[:4]))
def test_the_state_of_rows_that_have_left_is_freed(tmp_path, clock, sql):
    source = append(tmp_path / "e.ndjson", [{"id": n, "k": n, "ts": hours(-n)} for n in range(40)])
    options = {"checkpoint": tmp_path / "job.duckdb", "to": tmp_path / "out.ndjson", "emit": "changes"}
    assert ubik_duck.stream(sql, source, **options).run().state_rows > 9
    clock[0] += timedelta(days=2)
    assert ubik_duck.stream(sql, source, **options).run().state_rows <= 1


def test_a_followed_job_lets_rows_go_with_no_new_input(tmp_path, clock):
    source = append(tmp_path / "e.ndjson", [{"id": 1, "ts": hours(-23)}, {"id": 2, "ts": hours(0)}])
    with ubik_duck.stream(DAY, source, follow=True) as stream:
        assert rows_of(next(stream)) == [("insert", 1), ("insert", 2)]
        clock[0] += timedelta(hours=1)
        assert rows_of(next(stream)) == [("delete", 1)]


def test_the_time_never_goes_back(tmp_path, clock):
    source, changes = append(tmp_path / "e.ndjson", [{"id": 1, "ts": hours(-2)}]), []
    for time in (START, START - timedelta(days=1)):
        clock[0] = time
        append(source, [{"id": 2, "ts": hours(-25)}])
        changes += rows_of(ubik_duck.stream(DAY, source, checkpoint=tmp_path / "job.duckdb", emit="changes").arrow())
    assert folded(changes) == [(1,)]


@pytest.mark.parametrize(
    ("condition", "ids"),
    every(
        3,
        [
            ("s <> 'never' AND {}", [1]),
            ("s = 'never' OR {}", [1, 2]),
            ("CASE s WHEN 'never' THEN true ELSE {} END", [1, 2]),
        ],
    ),
)
def test_a_guard_spares_a_row_the_comparison(clock, condition, ids):
    rows = [{"id": 1, "s": hours(0)}, {"id": 2, "s": "never"}, {"id": 3, "s": hours(-30)}]
    sql = f"SELECT id FROM e WHERE {condition.format('s::TIMESTAMPTZ > now() - INTERVAL 1 DAY')} ORDER BY id"
    assert [row["id"] for row in ubik_duck.stream(sql, rows, schema="s VARCHAR").rows()] == ids


def test_a_column_wins_over_a_keyword():
    rows = [{"current_date": 1}, {"current_date": 2}]
    assert ubik_duck.stream("FROM e WHERE current_date > 1", rows).rows() == rows[1:]


@pytest.mark.parametrize(
    "sql", ["SELECT now() - ts FROM e", "FROM e WHERE ts > (SELECT now())", "FROM e ORDER BY today()"]
)
def test_with_a_checkpoint_the_clock_stays_in_conditions(tmp_path, sql):
    source = append(tmp_path / "e.ndjson", [{"ts": hours(0)}])
    refusal("DETERMINISM_NOT_SUPPORTED", ubik_duck.stream, sql, source, checkpoint=tmp_path / "job.duckdb")
