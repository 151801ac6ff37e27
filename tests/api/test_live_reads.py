"""ubik_state, ubik_rejects and ubik_results, while a job runs and once it has stopped; and keep_rejects."""

import contextlib
import math
import os
import socket
import stat
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import duckdb
import pytest
from support import UBIK, append, at, every, oracle, query, read_ndjson, refusal, run_rows

import ubik_duck
from ubik_duck.api.reading import read_view
from ubik_duck.checkpoint import channel, migrate
from ubik_duck.checkpoint.store import Store
from ubik_duck.options import Options
from ubik_duck.runtime import serving

TOTALS = "SELECT k, sum(v) AS total FROM e GROUP BY k"
MINUTES = "SELECT window_start AS w, count(*) AS n FROM e GROUP BY TUMBLE(ts, INTERVAL 1 MINUTE)"


@pytest.fixture(scope="module")
def con():
    return ubik_duck.connect()


@pytest.fixture
def source(tmp_path):
    return append(tmp_path / "e.ndjson", [at(1, k="a", v=1), at(2, k="b", v=2), at(70, k="a", v=4)])


@pytest.fixture
def job(tmp_path):
    return str(tmp_path / "job.duckdb")


@pytest.fixture
def always_current(monkeypatch):
    monkeypatch.setattr(serving, "_SHARE", math.inf)


@contextlib.contextmanager
def running(sql, source, checkpoint, **options):
    """A job that has delivered once, and whose consumer then takes its time."""
    with ubik_duck.stream(sql, source, checkpoint=checkpoint, follow=True, **options) as stream:
        next(stream)
        yield stream


def read(con, view, checkpoint):
    return con.execute(f"FROM ubik_{view}(?) ORDER BY ALL", [checkpoint]).fetchall()


def totals(source):
    return oracle().sql(f"WITH e AS (FROM '{source}') {TOTALS} ORDER BY ALL").fetchall()


@pytest.mark.parametrize("file", every(2, ["job.duckdb", "out.duckdb"]))
def test_a_running_job_answers_as_a_stopped_one(con, source, job, tmp_path, file, always_current):
    with running(TOTALS, source, job, to=f"duckdb://{tmp_path}/{file}/out", on_error="skip") as stream:
        assert read(con, "state", job) == read(con, "results", job) == totals(source)
        append(source, [at(80, k="c", v=8)])
        expected = totals(source)
        append(source, ["{oops"])
        next(stream)
        answers = [read(con, view, job) for view in ("state", "results", "rejects")]
    assert answers == [expected, expected, [("bad_row", f"{source}, line 5", "{oops")]]
    assert [read(con, view, job) for view in ("state", "results", "rejects")] == answers
    assert not os.path.exists(channel.socket_path(job))


@pytest.mark.parametrize("file", every(2, ["out.duckdb", "job.duckdb"]))
def test_types_come_through_exactly(con, source, job, tmp_path, file):
    sql = """SELECT k::ENUM('b', 'a') AS k, sum(v) + 170141183460469231731687303715884105000 AS huge,
        340282366920938463463374607431768211455::UHUGEINT AS unsigned, to_hours(max(v)) AS span,
        TIMETZ '01:02:03+04' AS zoned, {ids: [md5(min(v)::VARCHAR)::UUID], ok: true} AS nested, max(v)::DECIMAL(9, 2) AS d
        FROM e GROUP BY 1"""

    def shown(con, rows):
        return con.sql(f"SELECT typeof(COLUMNS(*)), COLUMNS(*)::VARCHAR FROM {rows} ORDER BY ALL").fetchall()

    expected = shown(oracle(), f"(WITH e AS (FROM '{source}') {sql})")
    views = [f"ubik_state('{job}')", f"ubik_results('{job}')"]
    with running(sql, source, job, to=f"duckdb://{tmp_path}/{file}/out"):
        assert [shown(con, view) for view in views] == [expected] * 2
    assert [shown(con, view) for view in views] == [expected] * 2


def test_results_that_are_retained_or_yet_to_come(con, source, job, tmp_path):
    con.execute("FROM ubik_stream(?, ?, checkpoint := ?, watermark_delay := '0s')", [MINUTES, source, job]).fetchall()
    assert [n for _, n in read(con, "results", job)] == [2]
    waiting = str(tmp_path / "waiting.duckdb")
    options = {"flush": False, "watermark_delay": "1h"}
    ubik_duck.stream(MINUTES, source, checkpoint=waiting, to=f"duckdb://{waiting}/out", **options).run()
    assert query(con, f"SELECT count(w), count(n) FROM ubik_results('{waiting}')") == [(0, 0)]


def test_a_jobs_refusal_reaches_the_reader(source, job):
    with running(TOTALS, source, job):
        assert "ubik_state" in refusal("USAGE", read_view, job, "results").hint
        refusal("USAGE", channel.ask, job, "SELECT 1")


def test_a_users_aggregate_is_read_and_goes_on(con, source, job, always_current):
    ubik_duck.register_aggregate(
        "live_total",
        update=lambda xs: sum(xs.to_pylist()),
        merge=int.__add__,
        state_type="BIGINT",
        result_type="BIGINT",
    )
    with running(TOTALS.replace("sum", "live_total"), source, job) as stream:
        for _ in range(2):
            assert read(con, "state", job) == totals(source)
            append(source, [at(80, k="a", v=8)])
            next(stream)


def test_readers_share_an_answer_while_the_job_has_no_time_for_another(con, source, job, monkeypatch):
    monkeypatch.setattr(serving, "_BURST_SECONDS", 0)
    monkeypatch.setattr(serving, "_SHARE", 1e-9)
    with running(TOTALS, source, job) as stream:
        before = read(con, "state", job)
        append(source, [at(80, k="a", v=8)])
        next(stream)
        assert read(con, "state", job) == before


def test_readers_that_hang_hold_nobody_up(con, tmp_path, job, always_current):
    source = append(tmp_path / "e.ndjson", [{"k": f"{i:0500}", "v": i} for i in range(2000)])
    with contextlib.ExitStack() as readers, running(TOTALS, source, job) as stream:
        for request in (b"", b"sta", b"state\n"):
            reader = readers.enter_context(socket.socket(socket.AF_UNIX))
            with channel._address(channel.socket_path(job)) as address:
                reader.connect(address)
            reader.sendall(request)
        append(source, [{"k": "new", "v": 1}])
        next(stream)
        assert read(con, "state", job) == totals(source)


def test_the_socket_follows_the_checkpoints_permissions(con, source, job):
    with running(TOTALS, source, job):
        for of_file, of_socket in [(0o644, 0o666), (0o640, 0o660), (0o600, 0o600)]:
            os.chmod(job, of_file)
            assert read(con, "rejects", job) == []
            assert stat.S_IMODE(os.stat(channel.socket_path(job)).st_mode) == of_socket


def test_a_long_path(con, source, tmp_path):
    job = str(tmp_path / ("folder" * 30) / f"{'name' * 40}.duckdb")
    with running(TOTALS, source, job):
        assert read(con, "state", job) == totals(source)


def test_a_file_in_the_sockets_place_is_left_alone(source, job):
    append(f"{job}.sock", ["mine"])
    with pytest.warns(UserWarning, match="cannot be read while it runs"):
        run_rows(TOTALS, source, checkpoint=job)
    assert os.path.isfile(f"{job}.sock")


def test_a_starting_job_waits_for_a_reader_of_the_file(source, job):
    run_rows(TOTALS, source, checkpoint=job, flush=False)
    reader = Store(job, Options())
    migrate.read(reader)
    threading.Timer(0.5, reader.close).start()
    assert sorted(run_rows(TOTALS, source, checkpoint=job)) == totals(source)


def test_a_killed_jobs_socket_is_no_obstacle(con, source, job):
    run_rows(TOTALS, source, checkpoint=job, flush=False)
    with socket.socket(socket.AF_UNIX) as stale, channel._address(channel.socket_path(job)) as address:
        stale.bind(address)
    assert read(con, "state", job) == totals(source)
    with running(TOTALS, append(source, [at(80, k="c", v=8)]), job):
        assert read(con, "state", job) == totals(source)


@pytest.mark.long
@pytest.mark.parametrize("file", ["out.duckdb", "job.duckdb"])
def test_no_read_fails_while_a_job_starts_stops_and_is_killed(tmp_path, job, file):
    """Each line gives both keys a row, so an answer that mixed two commits would show unequal totals."""
    sql = "SELECT k, sum(v) AS total FROM (SELECT unnest(['a', 'b']) AS k, v FROM e) GROUP BY k"
    source, to, done = append(tmp_path / "e.ndjson", [{"v": 1}]), f"duckdb://{tmp_path}/{file}/out", threading.Event()
    ubik_duck.stream(sql, source, checkpoint=job, to=to, emit="updates").run()

    def total(view):
        a, b = read_view(job, view).arrow()["total"].to_pylist()
        assert a == b
        return a

    def poll(view):
        seen = 0
        while not done.wait(0.2):
            assert seen <= (seen := total(view))

    command = [*UBIK, sql, "--from", source, "--checkpoint", job, "--to", to, "--emit", "updates", "--follow"]
    with ThreadPoolExecutor(10) as pool:
        readers = [pool.submit(poll, view) for view in ["state", "results"] * 5]
        try:
            for number in range(3):
                with subprocess.Popen(command) as process:
                    try:
                        goal = total("state") + 20
                        while total("results") < goal:
                            assert process.poll() is None
                            append(source, [{"v": 1}] * 5)
                            time.sleep(0.05)
                    finally:
                        process.terminate() if number % 2 else process.kill()
        finally:
            done.set()
        for reader in readers:
            reader.result()


@pytest.mark.long
def test_a_job_and_its_readers_share_another_file(con, source, job, tmp_path, always_current):
    done = threading.Event()

    def poll():
        while not done.wait(0.02):
            read_view(job, "results")

    with running(TOTALS, source, job, to=f"duckdb://{tmp_path}/out.duckdb/out") as stream, ThreadPoolExecutor() as pool:
        reader = pool.submit(poll)
        try:
            for _ in range(100):
                append(source, [at(80, k="a", v=1)])
                next(stream)
        finally:
            done.set()
        reader.result()
        assert read(con, "results", job) == totals(source)


def test_results_of_a_file_that_the_reader_has_open(source, job, tmp_path):
    ubik_duck.stream(TOTALS, source, checkpoint=job, to=f"duckdb://{tmp_path}/out.duckdb/out").run()
    with duckdb.connect(tmp_path / "out.duckdb") as own:
        assert len(read_view(job, "results").table) == 2
        own.execute("DROP TABLE out").fetchall()
        refusal("SINK_ERROR", read_view, job, "results")


def bad_rows(numbers):
    return [f"{{{number:02}" for number in numbers]


@pytest.mark.parametrize("keep", every(2, [3, 0]))
def test_keep_rejects_keeps_the_newest_and_the_counts(con, source, job, tmp_path, keep):
    def run(numbers, **options):
        append(source, bad_rows(numbers))
        stream = ubik_duck.stream(TOTALS, source, checkpoint=job, on_error="skip", keep_rejects=keep, **options)
        stream.arrow()
        assert stream.stats.rejected == numbers.stop
        assert sorted(raw for *_, raw in read(con, "rejects", job)) == bad_rows(
            range(numbers.stop - keep, numbers.stop)
        )

    run(range(10), batch_rows=4)
    run(range(10, 20), batch_rows=4, rejects=tmp_path / "rejects.ndjson")
    assert [row["raw"] for row in read_ndjson(tmp_path / "rejects.ndjson")] == bad_rows(range(10 - keep, 20))
