"""On a real local Ray cluster."""

import importlib.util
import os
import random
import signal

import pytest
from crash.harness import IN_ANY_ORDER, QUERIES, events
from support import append, assert_close, every, read_ndjson, refusal, run_rows

import ubik_duck
from scripts import local_ray
from ubik_duck.formats import text

if not importlib.util.find_spec("ray"):
    pytest.skip("needs the ray extra", allow_module_level=True)
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]
OPTIONS = {"watermark_delay": "2s", "on_error": "skip", "max_skew": "20s"}


@pytest.fixture(scope="module", autouse=True)
def local_cluster():
    with local_ray.start(num_cpus=2, object_store_memory=200 * 2**20):
        yield


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "CHUNK_BYTES", 4500)
    return append(tmp_path / "e.ndjson", events(900, random.Random(4)))


def assert_same(name, got, expected):
    """Where no order is promised, it depends on when commits fall."""
    arrange = sorted if name in IN_ANY_ORDER else list
    assert_close(arrange(got), arrange(expected))


@pytest.mark.parametrize("name", every(10, QUERIES))
def test_results_and_late_rows_are_the_local_ones(source, tmp_path, name):
    local, remote = (
        run_rows(QUERIES[name], source, executor=on, rejects=tmp_path / on, **OPTIONS) for on in ("local", "ray")
    )
    assert_same(name, remote, local)
    assert read_ndjson(tmp_path / "ray") == read_ndjson(tmp_path / "local")


@pytest.mark.parametrize("name", every(10, ["as of", *(name for name in QUERIES if name not in ("as of", "rows"))]))
def test_shards_give_the_local_results_and_late_rows(source, tmp_path, name):
    local, sharded = (
        run_rows(QUERIES[name], source, rejects=tmp_path / str(len(on)), **on, **OPTIONS)
        for on in ({}, {"executor": "ray", "shards": 2})
    )
    assert_same(name, sharded, local)
    assert read_ndjson(tmp_path / "2") == read_ndjson(tmp_path / "0")


@pytest.mark.long
def test_a_job_moves_between_executors(tmp_path):
    rows, got = list(events(300, random.Random(5))), []
    for start, executor in ((0, "ray"), (100, "local"), (200, "ray")):
        source = append(tmp_path / "e.ndjson", rows[start : start + 100])
        got += run_rows(
            QUERIES["tumble"],
            source,
            executor=executor,
            checkpoint=tmp_path / "job.duckdb",
            flush=start == 200,
            batch_rows=40,
            **OPTIONS,
        )
    assert_close(got, run_rows(QUERIES["tumble"], source, **OPTIONS))


def test_a_killed_worker_loses_nothing(source, tmp_path):
    marker, driver = tmp_path / "killed", os.getpid()

    def update(ids):
        if os.getpid() != driver and 500 in ids.to_pylist() and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return len(ids)

    ubik_duck.register_aggregate("doomed", update=update, merge=int.__add__, state_type="BIGINT", result_type="BIGINT")
    assert run_rows("SELECT doomed(id) FROM e", source, executor="ray", on_error="skip") == [(891,)]
    assert marker.exists()


@pytest.mark.long
def test_two_streams_are_joined_as_on_threads(source):
    sql = "SELECT a.id, b.id FROM a JOIN b ON a.id = b.id + 1 AND a.ts BETWEEN b.ts AND b.ts + INTERVAL 5 SECOND"
    streams = {"a": source, "b": {"source": source, "watermark_delay": "9s"}}
    local, remote = (run_rows(sql, None, streams=streams, executor=on, **OPTIONS) for on in ("local", "ray"))
    assert sorted(remote) == sorted(local) != []


def test_a_bad_row_is_named(source):
    assert "line 51" in refusal("BAD_ROW", run_rows, QUERIES["plain"], source, executor="ray").message


@pytest.mark.long
def test_workers_read_kafka_offset_ranges():
    kafka = pytest.importorskip("support.kafka")
    with kafka.cluster() as cluster:
        topic = cluster.topic()
        for partition in range(3):
            cluster.send(topic, partition, [*events(200, random.Random(partition)), None])
        local, remote = (
            ubik_duck.stream(QUERIES["tumble"], cluster.url(topic), executor=on, batch_rows=70, **OPTIONS)
            for on in ("local", "ray")
        )
        assert_close(remote.rows(), local.rows())
        assert remote.stats == local.stats
