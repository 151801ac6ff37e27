"""A sink that makes files gets one when enough results wait, or when they have waited long enough."""

import itertools
import threading

import pytest
from pyarrow import parquet
from support import append, oracle, query, refusal, wait_until
from support.delta import Delta
from support.jobs import Job
from support.s3 import ParquetOnS3, PartitionedParquet

import ubik_duck
from ubik_duck.connectors.sink import Sink
from ubik_duck.options import parse_options
from ubik_duck.runtime import rolling


class ParquetJob(Job):
    def __init__(self, folder):
        self.out = folder / "out"
        super().__init__(folder, "FROM e", to=f"parquet://{self.out}")

    def stream(self, ids, **options):
        append(self.source, [{"id": number} for number in ids])
        return super().stream(**options)

    def files(self):
        return [parquet.read_table(file)["id"].to_pylist() for file in sorted(self.out.glob("*.parquet"))]


@pytest.fixture
def job(tmp_path):
    return ParquetJob(tmp_path)


@pytest.mark.parametrize("batch_rows", [1, 3, 100])
def test_files_have_roll_rows_whatever_the_commits(job, batch_rows):
    job.stream(range(10), roll_rows=4, roll_age="1h", batch_rows=batch_rows).run()
    assert job.files() == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


def test_a_file_may_be_larger_than_the_usual_delivery(job, monkeypatch):
    monkeypatch.setattr("ubik_duck.checkpoint.outbox.DELIVERY_ROWS", 2)
    job.stream(range(6), roll_rows=5, roll_age="1h").run()
    assert job.files() == [[0, 1, 2, 3, 4], [5]]


def test_an_age_of_zero_writes_each_commit(job):
    job.stream(range(3), roll_age="0", batch_rows=1).run()
    assert job.files() == [[0], [1], [2]]


def test_a_followed_job_writes_when_the_age_is_reached_and_when_it_stops(job, monkeypatch):
    now = [0]
    monkeypatch.setattr(rolling, "monotonic", lambda: now[0])
    stream = job.stream(range(3), follow=True, roll_age="1m", batch_rows=1)
    (thread := threading.Thread(target=stream.run)).start()
    try:
        wait_until(lambda: stream.stats.undelivered == 3)
        assert job.files() == []
        now[0] = 60
        wait_until(job.files)
        append(job.source, [{"id": 3}, {"id": 4}])
        wait_until(lambda: stream.stats.rows_out == 5)
        assert job.files() == [[0, 1, 2]]
    finally:
        stream.close()
        thread.join()
    assert job.files() == [[0, 1, 2], [3, 4]]


def test_by_default_the_wait_grows_to_a_minute(monkeypatch):
    now, written = [0], []
    monkeypatch.setattr(rolling, "monotonic", lambda: now[0])
    policy = rolling.Rolling(parse_options({}))
    for now[0] in range(200):
        if policy.is_due:
            written.append(now[0])
            policy.note_all_written()
    assert written == [0, 1, 2, 4, 8, 16, 32, 64, 124, 184]


def test_what_waits_is_written_before_a_bad_row_stops_the_job(job):
    append(job.source, [{"id": 0}, {"id": 1}, "{broken", {"id": 2}])
    refusal("BAD_ROW", job.stream([], roll_age="1h", batch_rows=1).run)
    assert job.files() == [[0, 1]]


def test_a_file_that_was_not_acknowledged_keeps_its_size_when_roll_rows_changes(job, monkeypatch):
    deliver = Sink.deliver

    def and_crash(self, delivery):
        deliver(self, delivery)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Sink, "deliver", and_crash)
        job.stream(range(9), roll_rows=2).run()
    job.stream([], roll_rows=5).run()
    assert job.files() == [[0, 1], [2, 3, 4, 5, 6], [7, 8]]


PLACES = ["disk", pytest.param("s3", marks=[pytest.mark.xdist_group("s3"), pytest.mark.long])]


@pytest.fixture(params=PLACES)
def server(request):
    return request.getfixturevalue("s3") if request.param == "s3" else None


def test_roll_rows_are_counted_across_partitions(tmp_path, server):
    sink = ParquetOnS3(server) if server else PartitionedParquet(tmp_path / "out")
    source = append(tmp_path / "e.ndjson", [{"id": number, "k": number % 2} for number in range(9)])
    ubik_duck.stream("FROM e", source, to=sink.to, partition_by="k", roll_rows=4, roll_age="1h", batch_rows=1).run()
    files = sink.read("list(id) OVER (PARTITION BY filename)", ", filename = true")
    assert sorted({tuple(ids) for (ids,) in files}) == [(0, 2), (1, 3), (4, 6), (5, 7), (8,)]
    assert len(files) == 9


def versions(table):
    """The rows of each that differs from the one before."""
    held = (sorted(table.rows(version)) for version in range(table.open().version() + 1))
    return [rows for rows, _ in itertools.groupby(held) if rows]


@pytest.mark.parametrize("partition_by", [None, "k"])
def test_a_delta_table_gets_a_version_for_roll_rows(tmp_path, server, partition_by):
    table, rows = Delta(tmp_path / "out", server), [(number, number % 2) for number in range(10)]
    source = append(tmp_path / "e.ndjson", [{"id": number, "k": k} for number, k in rows])
    options = {"to": table.to, "partition_by": partition_by, "roll_rows": 4, "roll_age": "1h", "batch_rows": 1}
    ubik_duck.stream("FROM e", source, **options).run()
    assert versions(table) == [rows[:4], rows[:8], rows]
    assert len(table.open().file_uris()) == (6 if partition_by else 3)


@pytest.mark.slow
def test_a_delta_table_that_rolls_shows_whole_commits_of_a_changing_result(tmp_path, server):
    table, sql = Delta(tmp_path / "out", server), "SELECT id % 5 AS k, sum(id) AS total FROM e GROUP BY k"
    source = append(tmp_path / "e.ndjson", [{"id": number} for number in range(30)])
    ubik_duck.stream(sql, source, to=table.to, emit="changes", roll_rows=11, roll_age="1h", batch_rows=3).run()
    after_each_commit = [
        sorted(query(oracle(), f"WITH e(id) AS (FROM range({count})) {sql}")) for count in range(3, 31, 3)
    ]
    shown = versions(table)
    assert shown == [rows for rows in after_each_commit if rows in shown]
    assert shown[-1] == after_each_commit[-1]
    assert 1 < len(shown) <= 5


def test_a_followed_delta_table_is_written_when_the_age_is_reached(tmp_path, monkeypatch):
    table, now = Delta(tmp_path / "out"), [0]
    monkeypatch.setattr(rolling, "monotonic", lambda: now[0])
    source = append(tmp_path / "e.ndjson", [{"id": number} for number in range(3)])
    stream = ubik_duck.stream("FROM e", source, to=table.to, follow=True, roll_age="1m", batch_rows=1)
    (thread := threading.Thread(target=stream.run)).start()
    try:
        wait_until(lambda: stream.stats.undelivered == 3)
        now[0] = 60
        wait_until(lambda: not stream.stats.undelivered)
        assert versions(table) == [[(0,), (1,), (2,)]]
    finally:
        stream.close()
        thread.join()
