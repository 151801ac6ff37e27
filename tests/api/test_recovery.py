"""Backups, resync, a standby, health, and jobs that have been moved."""

import os
import shutil
import socket
import threading
import urllib.error
import urllib.request
from unittest import mock

import duckdb
import pytest
from support import append, at, every, in_any_order, oracle, query, refusal, wait_until
from support.jobs import OutTable

import ubik_duck
from ubik_duck.api.inspection import describe_job
from ubik_duck.connectors.duckdb.sink import DuckTable
from ubik_duck.connectors.retry import Unavailable

pytestmark = pytest.mark.slow

TOTALS = "SELECT k, sum(v)::BIGINT AS v FROM e GROUP BY k"
WINDOWS = "SELECT window_start AS w, sum(v)::BIGINT AS v FROM e GROUP BY TUMBLE(ts, INTERVAL 1 MINUTE)"
ROWS = "SELECT k, v FROM e WHERE v % 2 = 0"
SINK = "duckdb://out.duckdb/out"


@pytest.fixture(autouse=True)
def _in_folder(tmp_path, monkeypatch):
    (tmp_path / "job").mkdir()
    monkeypatch.chdir(tmp_path / "job")


def add(start, count=8):
    append("e.ndjson", [at(25 * i, k=i % 3, v=i) for i in range(start, start + count)])


def job(sql=TOTALS, **options):
    return ubik_duck.stream(
        sql, "e.ndjson", **{"checkpoint": "job.duckdb", "to": SINK, "watermark_delay": "0"} | options
    )


def expected(sql):
    bucket = "time_bucket(INTERVAL 1 MINUTE, ts)"
    sql = sql.replace("window_start", bucket).replace("TUMBLE(ts, INTERVAL 1 MINUTE)", bucket)
    return in_any_order(query(oracle().execute("CREATE VIEW e AS FROM 'e.ndjson'"), sql))


def held(table="out"):
    with duckdb.connect("out.duckdb") as con:
        return in_any_order(query(con, f"FROM {table}"))


def lose_and_restore(sql, **options):
    """Back a job up while rows pour in, let it go on, and put the backup in the place of its checkpoint."""
    add(0)
    with job(sql, follow=True, batch_rows=3, **options).start() as running:
        running.wait()
        add(8, 20)
        ubik_duck.backup("job.duckdb", "copy.duckdb")
        add(28)
        running.wait()
    shutil.rmtree("job.duckdb.shards", ignore_errors=True)
    os.replace("copy.duckdb", "job.duckdb")
    add(36)


@pytest.fixture
def sink(request, tmp_path):
    if request.param == "postgres":
        from support.postgres import PostgresTable

        table = PostgresTable(request.getfixturevalue("postgres"))
        return table.to, table.rows
    if request.param == "delta":
        import deltalake

        return "delta://lake", lambda: [
            tuple(row.values()) for row in deltalake.DeltaTable("lake").to_pyarrow_table().to_pylist()
        ]
    return (table := OutTable(tmp_path / "out.duckdb")).to, table.rows


@pytest.mark.parametrize("sql", [TOTALS, WINDOWS, pytest.param(ROWS, marks=pytest.mark.long)])
@pytest.mark.parametrize(
    "sink", ["duckdb", "delta", pytest.param("postgres", marks=pytest.mark.xdist_group("postgres"))], indirect=True
)
def test_a_restored_job_resyncs_its_table(sql, sink):
    to, rows = sink
    lose_and_restore(sql, to=to)
    assert "--resync" in refusal("SINK_ERROR", job(sql, to=to).run).hint
    job(sql, to=to, resync=True).run()
    assert in_any_order(rows()) == expected(sql)
    add(44)
    job(sql, to=to).run()
    assert in_any_order(rows()) == expected(sql)


def test_a_backup_has_the_shards(inline_ray):
    lose_and_restore(TOTALS, executor="ray", shards=2)
    job(resync=True, executor="ray", shards=2).run()
    ubik_duck.backup("job.duckdb", "stopped.duckdb")
    add(44)
    job(checkpoint="stopped.duckdb").run()
    assert held() == expected(TOTALS)


def test_a_script_resyncs_from_its_kept_table_without_the_source():
    script = f"CREATE TABLE t AS {WINDOWS}; COPY t TO '{SINK}'; COPY ({TOTALS}) TO 'duckdb://out.duckdb/totals'"
    lose_and_restore(script, to=None)
    job(script, to=None, resync=True).run()
    assert (held(), held("totals")) == (expected(WINDOWS), expected(TOTALS))


@pytest.mark.parametrize("sql", every(2, [TOTALS, WINDOWS]))
def test_resync_undoes_an_edit(sql):
    add(0)
    job(sql).run()
    with duckdb.connect("out.duckdb") as con:
        con.execute("UPDATE out SET v = -1")
    job(sql, resync=True).run()
    assert held() == expected(sql)


def test_resync_refuses_what_it_cannot_compute_and_a_backup_overwrites_nothing():
    os.mkdir("in")
    options = {"checkpoint": "job.duckdb", "to": SINK}
    for name in ("in/1.ndjson", "in/2.ndjson"):
        append(name, [{"k": name, "v": 0}])
    ubik_duck.stream(ROWS, "in", **options).run()
    os.remove("in/1.ndjson")
    refusal("CHECKPOINT_JOB_MISMATCH", lambda: ubik_duck.stream(ROWS, "in", resync=True, **options).run())
    refusal("USAGE", ubik_duck.backup, "job.duckdb", "out.duckdb")
    assert len(held()) == 2


def test_resync_and_a_copys_reset_leave_what_is_not_theirs():
    add(0)
    job().run()
    ubik_duck.backup("job.duckdb", "copy.duckdb")
    assert ubik_duck.reset("copy.duckdb", sinks=True)["left"] and held() == expected(TOTALS)
    os.remove("out.duckdb")
    duckdb.connect("out.duckdb").execute("CREATE TABLE out AS SELECT 1 AS k, 2 AS v").close()
    assert "no record of this job" in refusal("SINK_ERROR", job, resync=True).message
    assert held() == [(1, 2)]


@pytest.mark.parametrize("sql", [TOTALS, f"COPY ({ROWS}) TO '{SINK}'"])
def test_a_backup_can_be_restored_twice(sql):
    to = None if sql.startswith("COPY") else SINK
    add(0)
    job(sql, to=to).run()
    ubik_duck.backup("job.duckdb", "copy.duckdb")
    for start in (8, 16):
        add(start)
        shutil.copy("copy.duckdb", "job.duckdb")
        job(sql, to=to, resync=True).run()
    assert held() == expected(TOTALS if to else ROWS)
    refusal("USAGE", job, sql, to=to, resync=True, from_now=True)


@pytest.mark.parametrize("to", every(2, [SINK, "out.csv"]))
def test_a_moved_folder_goes_on(to, tmp_path, monkeypatch):
    add(0)
    job(WINDOWS, to=to, rejects="bad.ndjson").run()
    monkeypatch.chdir(shutil.move(tmp_path / "job", tmp_path / "moved"))
    for start in (8, 16):
        add(start)
        assert job(WINDOWS, to=to, rejects="bad.ndjson").run().rows_in == start + 8
    assert (held() if to == SINK else in_any_order(query(oracle(), "FROM 'out.csv'"))) == expected(WINDOWS)
    assert "/moved/" in describe_job("job.duckdb")["to"]


@pytest.mark.parametrize("sql", every(2, [TOTALS, WINDOWS]))
def test_a_job_goes_back_to_its_table_after_a_typo(sql):
    for start, to in (0, SINK), (8, f"{SINK}t"), (16, SINK):
        add(start)
        job(sql, to=to, evolve=True).run()
    assert held() == expected(sql)


def test_a_job_that_has_read_nothing_takes_a_corrected_query_and_inspect_has_its_error():
    add(0)
    refusal("BAD_ROW", job("SELECT (v * 100)::TINYINT AS v FROM e WHERE v > 0 OR error('no')").run)
    assert describe_job("job.duckdb")["error"]["code"] == "BAD_ROW"
    job().run()
    assert (held(), "error" in describe_job("job.duckdb")) == (expected(TOTALS), False)
    assert (
        "[-sum(v)::BIGINT-]{+max(v)+}"
        in refusal("CHECKPOINT_JOB_MISMATCH", job, TOTALS.replace("sum(v)::BIGINT", "max(v)")).message
    )


def test_a_standby_takes_over():
    add(0)
    with job(follow=True) as first:
        next(first)
        assert f"in process {os.getpid()}" in refusal("STATE_LOCKED", job).message
        with pytest.warns(UserWarning, match="stands by") as said:
            (second := threading.Thread(target=job(standby=True).run)).start()
            wait_until(lambda: said.list)
    second.join()
    assert held() == expected(TOTALS)


@pytest.mark.filterwarnings("ignore:.*Results wait")
def test_health_tells_of_a_sink_that_is_away():
    def health():
        try:
            return (
                urllib.request.build_opener(urllib.request.ProxyHandler({}))
                .open(f"http://127.0.0.1:{port}/healthz")
                .read()
            )
        except urllib.error.HTTPError as error:
            return error.code, error.read()

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    add(0)
    with job(follow=True, metrics=port).start() as running:
        running.wait()
        assert health() == b"ok\n"
        with mock.patch.object(DuckTable, "_connect", side_effect=Unavailable("SINK_ERROR", "It is away.")):
            add(8)
            wait_until(lambda: health() == (503, b"It is away.\n"))
        wait_until(lambda: health() == b"ok\n")
