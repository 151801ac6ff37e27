"""One job, never started over, is read, scraped, changed, poisoned and rewound."""

import contextlib
import json
import signal
import subprocess

import pyarrow as pa
import pytest
from support import UBIK, append, at, in_any_order, oracle, query, read_ndjson, ubik, wait_until
from support.metrics import scrape

import ubik_duck
from scripts.loopback import free_port
from ubik_duck.api.inspection import describe_job

JOB = """
source = "e.ndjson"
query_file = "query.sql"
checkpoint = "job.duckdb"
to = "duckdb://out.duckdb/minutes"
rejects = "late.ndjson"
watermark_delay = "0s"
follow = true
"""
MINUTES = "SELECT {window} AS minute, k, count(*) AS n{more} FROM e GROUP BY ALL"
TUMBLE, BUCKET = "TUMBLE(ts, INTERVAL 1 MINUTE)", "time_bucket(INTERVAL 1 MINUTE, ts)"


def events(start, end):
    return [at(second, id=second, k=second % 3, v=second * 7 % 100) for second in range(start, end, 7)]


@contextlib.contextmanager
def running(folder, *flags, ending):
    with open(folder / "stderr", "a") as stderr:
        process = subprocess.Popen([*UBIK, "--job", folder / "job.toml", *flags], stderr=stderr)
    try:
        wait_until(lambda: (folder / "job.duckdb").exists() and describe_job(str(folder / "job.duckdb"))["running"])
        yield
    finally:
        process.send_signal(ending)
        process.wait(30)


@pytest.mark.long
def test_the_sink_is_duckdbs_answer_over_the_rows_that_were_not_late(tmp_path):
    checkpoint, port, con, rows = str(tmp_path / "job.duckdb"), free_port(), ubik_duck.connect(), []

    def send(more):
        rows.extend(more)
        append(tmp_path / "e.ndjson", more)

    def wait_for_all():
        wait_until(lambda: ((job := describe_job(checkpoint))["rows_in"], job["undelivered"]) == (len(rows), 0))

    (tmp_path / "job.toml").write_text(JOB)
    (tmp_path / "query.sql").write_text(MINUTES.format(window=TUMBLE, more=""))
    send(events(0, 90))
    with running(tmp_path, "--metrics", str(port), ending=signal.SIGKILL):
        wait_for_all()
        assert query(con, f"SELECT sum(n) FROM ubik_results('{checkpoint}')") == [(9,)]
        assert query(con, f"SELECT sum(n) FROM ubik_state('{checkpoint}')") == [(4,)]
        assert scrape(port)["ubik_rows_in_total", "e"] == 13

    (tmp_path / "query.sql").write_text(MINUTES.format(window=TUMBLE, more=", max(v) AS most"))
    assert "--evolve" in ubik("--job", tmp_path / "job.toml").stderr
    with running(tmp_path, "--evolve", ending=signal.SIGTERM):
        send([*events(91, 150), *[{"ts": "2136-01-01 00:00:00", "id": -1, "k": 0, "v": 1}] * 2])
        wait_until(lambda: "ubik rewind" in (tmp_path / "stderr").read_text())
        send(late := events(154, 200))
        wait_for_all()

    assert json.loads(ubik("rewind", checkpoint).stdout)["watermark"] == at(180)["ts"]
    send(events(203, 300))
    assert ubik("--job", tmp_path / "job.toml", "--no-follow").returncode == 0

    assert [json.loads(each["raw"]) for each in read_ndjson(tmp_path / "late.ndjson")] == late
    duck = oracle()
    duck.from_arrow(pa.Table.from_pylist([row for row in rows if row not in late])).project(
        "k, v, ts::TIMESTAMP AS ts"
    ).create("e")
    since_the_change = f", max(v) FILTER (ts >= '{at(60)['ts']}')"
    expected = query(duck, MINUTES.format(window=BUCKET, more=since_the_change))
    assert in_any_order(query(con, f"FROM ubik_results('{checkpoint}')")) == in_any_order(expected)
