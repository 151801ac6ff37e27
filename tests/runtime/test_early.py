"""`early`: open windows count as they stand after each batch, through any later step."""

import pytest
from support import append, at, every, folded, in_any_order, oracle, query, refusal, rows_of
from support.jobs import TableJob, follow_until

import ubik_duck

MINUTES = "SELECT TUMBLE(ts, INTERVAL 1 MINUTE) AS minute, k, sum(v) AS s FROM e GROUP BY 1, 2"
QUERIES = [
    MINUTES,
    f"{MINUTES} QUALIFY rank() OVER (PARTITION BY minute ORDER BY s DESC) = 1",
    f"FROM ({MINUTES}) ORDER BY s DESC, minute, k LIMIT 3",
    f"SELECT k, max(s) AS top FROM ({MINUTES}) GROUP BY k",
    f"SELECT minute, k, s - lag(s) OVER (PARTITION BY k ORDER BY minute) AS rise FROM ({MINUTES})",
    f"FROM ({MINUTES}) WHERE s > (SELECT avg(s) FROM ({MINUTES}))",
    f"{MINUTES} HAVING s < 6",
]
ROWS = [at(13 * n, k="ab"[n % 3 % 2], v=n * 7 % 5) for n in range(24)]


@pytest.mark.parametrize("sql", every(3, QUERIES))
def test_each_commit_gives_duckdbs_answer(tmp_path, sql):
    source, changes, con = tmp_path / "e.ndjson", [], oracle()
    one_shot = sql.replace("TUMBLE(ts, INTERVAL 1 MINUTE)", "time_bucket(INTERVAL 1 MINUTE, ts)")
    options = {"checkpoint": tmp_path / "job.duckdb", "flush": False, "early": True, "batch_rows": 3}
    for rows in (ROWS[:10], ROWS[10:]):
        with ubik_duck.stream(sql, append(source, rows), **options) as stream:
            for batch in stream._live():
                changes += rows_of(batch.arrow()) if batch else []
                if batch is None and stream.stats.rows_in:
                    so_far = f"WITH e AS (FROM '{source}' LIMIT {stream.stats.rows_in}) FROM ({one_shot})"
                    assert in_any_order(folded(changes)) == in_any_order(query(con, so_far))
    assert changes


def test_a_followed_table_has_the_current_minute_and_the_state_is_freed(tmp_path):
    job = TableJob(tmp_path, MINUTES, early=True)
    with job.stream(*[("a", 1)] * 61, follow=True, batch_rows=20) as stream:
        follow_until(stream, 61)
        assert stream.stats.state_rows <= 3
    assert job.is_right()


def test_a_table_has_a_changing_result_with_no_flush(tmp_path):
    job = TableJob(tmp_path, QUERIES[3], early=True, flush=False, watermark_delay="0s")
    job.check(("a", 1), ("b", 2))
    job.check(("a", 5), ("b", 2), ("a", 1))


@pytest.mark.slow
def test_early_can_come_and_go(tmp_path):
    job = TableJob(tmp_path, MINUTES, watermark_delay="0s")
    for early in (False, True, False, True):
        job.check(("a", 1), ("b", 2), early=early)


def test_early_needs_a_reader_that_takes_rows_back():
    assert "changes" in refusal("USAGE", ubik_duck.stream, MINUTES, ROWS, early=True, emit="final").hint
