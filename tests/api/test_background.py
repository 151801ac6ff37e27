"""A started job runs beside its caller, who can ask for its result at any time."""

import asyncio

import pytest
from support import append, at, every, in_any_order, oracle, query, refusal

import ubik_duck

MINUTE = "time_bucket(INTERVAL 1 MINUTE, ts)"
QUERIES = {
    "SELECT k, sum(v) FROM e GROUP BY k": None,
    "SELECT window_start, sum(v) FROM e GROUP BY TUMBLE(ts, INTERVAL 1 MINUTE)": f"SELECT {MINUTE}, sum(v) FROM e GROUP BY 1",
    "SELECT v FROM e WHERE v > 2": None,
    "SELECT v FROM e ORDER BY v DESC LIMIT 3": None,
}
OPTIONS = [{}, {"checkpoint": "job.duckdb"}, {"checkpoint": "job.duckdb", "to": "duckdb://out.duckdb/t"}]


@pytest.fixture(autouse=True)
def _in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def add(start):
    append("e.ndjson", [at(25 * i, k=i % 2, v=i) for i in range(start, start + 6)])


def expected(sql):
    return in_any_order(query(oracle().execute("CREATE VIEW e AS FROM 'e.ndjson'"), QUERIES[sql] or sql))


@pytest.mark.slow
@pytest.mark.parametrize(("sql", "options"), every(4, [(sql, each) for sql in QUERIES for each in OPTIONS]))
def test_the_relation_is_the_whole_result_each_time(sql, options):
    add(0)
    with ubik_duck.stream(sql, "e.ndjson", follow=True, **options).start() as job:
        live = job.relation()
        for start in (6, 12):
            add(start)
            assert job.wait()
            assert in_any_order(live.fetchall()) == expected(sql)
        assert job.status == "running"
    assert job.status == "stopped"
    (job := ubik_duck.stream(sql, "e.ndjson", **options).start()).wait()
    assert (job.status, in_any_order(job.relation().fetchall())) == ("finished", expected(sql))


def test_a_cell_can_be_run_again_and_follows_the_connections_table():
    con = ubik_duck.connect().execute("CREATE TABLE t AS SELECT 1 AS v")
    first, second = (
        ubik_duck.stream("SELECT sum(v) FROM t", con=con, checkpoint="job.duckdb", follow=True).start() for _ in "12"
    )
    with second:
        con.execute("UPDATE t SET v = 5")
        second.wait()
        assert (first.status, second.relation().fetchall()) == ("stopped", [(5,)])


def test_a_failure_is_kept_and_raised():
    job = ubik_duck.stream("SELECT v::TINYINT FROM e", [{"v": 300}])
    assert (job.status, job.error) == ("planned", None)
    with pytest.warns(UserWarning, match="has failed"):
        error = refusal("BAD_ROW", job.start().wait)
    assert (job.status, job.error) == ("failed", error)


def test_cancelling_async_for_stops_the_job():
    add(0)
    job, rows = ubik_duck.stream("SELECT v FROM e", "e.ndjson", follow=True, checkpoint="job.duckdb"), []

    async def read():
        async for batch in job:
            rows.extend(batch["v"].to_pylist())
            asyncio.get_running_loop().call_later(0.05, asyncio.current_task().cancel)

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(read())
    assert (rows, job.status) == (list(range(6)), "stopped")
    assert ubik_duck.stream("SELECT v FROM e", "e.ndjson", checkpoint="job.duckdb").rows() == []
