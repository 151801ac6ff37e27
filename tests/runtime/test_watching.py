"""Stats, metrics and warnings while a job runs."""

import contextlib
import json
import os
import pty
import socket
import subprocess
import sys
import threading
import warnings

import pytest
from support import ROOT, UBIK, append, at, refusal, wait_until
from support.metrics import scrape

import ubik_duck
from scripts.loopback import free_port
from ubik_duck.api.inspection import describe_job

TENS = "SELECT count(*) AS n FROM e GROUP BY TUMBLE(ts, INTERVAL 10 SECOND)"


@pytest.fixture
def source(tmp_path):
    """One row is late."""
    return append(tmp_path / "e.ndjson", [at(1), at(25), at(2)])


@contextlib.contextmanager
def following(source, **options):
    stream = ubik_duck.stream(TENS, source, follow=True, watermark_delay="0s", **options)
    thread = threading.Thread(target=list, args=(stream,))
    thread.start()
    try:
        wait_until(lambda: stream.stats.rows_out and not stream.stats.undelivered)
        yield stream
    finally:
        stream.close()
        thread.join()


def test_each_job_serves_its_own_metrics_while_it_runs(source, tmp_path):
    other = append(tmp_path / "other.ndjson", [at(1), at(25)])
    with following(source, metrics=(port := free_port()), checkpoint=tmp_path / "job.duckdb"):
        with following(other, metrics=f"127.0.0.1:{(other_port := free_port())}"):
            assert scrape(other_port)["ubik_rows_in_total", "e"] == 2
        samples, described = scrape(port), describe_job(str(tmp_path / "job.duckdb"))
    assert all(f"`{name}`" in (ROOT / "docs" / "operating.md").read_text() for name, *_ in samples)
    assert samples.pop(("ubik_commit_seconds",)) == described["commit_seconds"] > 0
    assert samples.pop(("ubik_state_bytes",)) == described["state_bytes"] > 0
    assert samples == {
        ("ubik_rows_in_total", "e"): 3,
        ("ubik_late_rows_total", "e"): 1,
        ("ubik_rejected_rows_total", "e"): 0,
        ("ubik_watermark_seconds", "e"): 1767225625,
        ("ubik_source_backlog", "e"): 0,
        ("ubik_rows_out_total",): 1,
        ("ubik_state_rows",): 1,
        ("ubik_undelivered_rows",): 0,
    }
    socket.create_server(("127.0.0.1", port)).close()


@pytest.mark.parametrize("address", ["", "0", "70000", "localhost", ":9464", "http://localhost:9464"])
def test_a_bad_address_is_refused(source, address):
    assert "HOST:PORT" in refusal("USAGE", ubik_duck.stream, TENS, source, metrics=address).message


def test_a_taken_port_or_a_missing_extra_stops_the_job_before_it_writes(source, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = {"metrics": listener.getsockname()[1], "checkpoint": tmp_path / "job.duckdb"}
        assert "in use" in refusal("USAGE", ubik_duck.stream(TENS, source, **options).rows).message
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    assert "[metrics]" in refusal("USAGE", ubik_duck.stream(TENS, source, **options).rows).hint
    assert os.listdir(tmp_path) == ["e.ndjson"]


def test_a_stopped_job_has_a_backlog(source, tmp_path):
    own = {"checkpoint": tmp_path / "job.duckdb", "to": tmp_path / "out.ndjson", "rejects": tmp_path / "late.ndjson"}
    stats = ubik_duck.stream(TENS, tmp_path, flush=False, watermark_delay="0s", **own).run()
    size = os.path.getsize(source)
    append(source, [at(30)])
    described = describe_job(str(own["checkpoint"]))
    assert (stats.backlog, described["backlog"]) == (0, os.path.getsize(source) - size)
    assert described["committed_at"] == stats.committed_at and described["commit_seconds"] > 0


def test_state_in_memory_is_weighed_and_an_iterable_has_no_backlog():
    stream = ubik_duck.stream(TENS, iter([at(1), at(25)]), flush=False)
    stream.rows()
    assert (stream.stats.backlog, stream.stats.undelivered, stream.stats.state_rows) == (None, 0, 1)
    assert stream.stats.state_bytes > 0


@pytest.mark.parametrize(("more", "counts"), [(0, ["1"]), (2, ["1", "3"])])
def test_late_rows_are_warned_of_again_only_if_there_are_more(source, more, counts):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        with following(source) as stream:
            for late in range(2, 2 + more):
                append(source, [at(3)])
                wait_until(lambda late=late: stream.stats.late == late)
    assert [str(each.message).split()[0] for each in said] == counts


def test_stats_are_reported_while_the_job_runs(source):
    command = [*UBIK, "--from", source, TENS, "--follow", "--watermark-delay", "0s", "--stats-every", "50ms"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        try:
            assert any(json.loads(line).get("rows_in") == 3 for line in process.stderr)
        finally:
            process.terminate()


@pytest.mark.long
def test_an_idle_job_shows_no_rate(tmp_path):
    source, (ours, theirs) = append(tmp_path / "e.ndjson", [at(1)] * 1000), pty.openpty()
    with subprocess.Popen([*UBIK, "--from", source, TENS, "--follow"], stderr=theirs) as process:
        try:
            wait_until(lambda: b"1,000 rows" in os.read(ours, 1000))
            append(source, [at(1)] * 1000)
            wait_until(lambda: b"2,000 rows  0 rows/s" in os.read(ours, 1000))
        finally:
            process.terminate()


@pytest.mark.long
@pytest.mark.xdist_group("kafka")
def test_a_followed_topic_has_a_backlog(cluster, tmp_path):
    topic, checkpoint = cluster.topic(partitions=1), tmp_path / "job.duckdb"
    cluster.send(topic, 0, [at(1)])
    with ubik_duck.stream("FROM e", cluster.url(topic), follow=True, checkpoint=checkpoint, batch_rows=10) as stream:
        next(stream)
        cluster.send(topic, 0, [at(2)] * 1000)
        while stream.stats.rows_in == 1:
            next(stream)
    stats = stream.stats
    assert stats.backlog == describe_job(str(checkpoint))["backlog"] == 1001 - stats.rows_in > 0
