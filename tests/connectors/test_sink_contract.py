"""One rule for every sink: it proves that it holds what the checkpoint says, and then continues exactly or refuses."""

import os
import re
import shutil
import subprocess
import time

import duckdb
import pytest
from support import append, compacted, folded, query, read_ndjson, refusal, ubik
from support.delta import Delta
from support.jobs import Job, OutTable
from support.postgres import PostgresTable
from support.s3 import ParquetOnS3

SQL = "SELECT id FROM e"


class Text:
    def __init__(self, path):
        self.path, self.to = path, str(path)

    def ids(self):
        return [int(number) for number in re.findall(r"\d+", self.path.read_text())]

    def empty(self):
        self.path.write_text("")

    def current(self):
        return folded(query(duckdb.connect(), f"FROM '{self.path}'"))


class Parquet:
    def __init__(self, path):
        self.path, self.to = path, f"parquet://{path}"

    def ids(self):
        return [number for (number,) in query(duckdb.connect(), f"FROM '{self.path}/*.parquet'")]

    def empty(self):
        shutil.rmtree(self.path)

    def current(self):
        return folded(query(duckdb.connect(), f"FROM '{self.path}/*.parquet'"))


class Topic:
    def __init__(self, cluster):
        self.cluster, self.name = cluster, cluster.topic(partitions=1)
        self.to = cluster.url(self.name)

    def messages(self):
        time.sleep(0.3)  # the broker writes a transaction's marker after it has answered
        return self.cluster.committed(self.name)

    def ids(self):
        return [row["id"] for _, row in self.messages()]

    def current(self):
        return sorted(compacted(self.messages()))

    def empty(self):
        self.cluster.admin.delete_topics([self.name])[self.name].result()
        time.sleep(1)
        self.cluster.topic(self.name, partitions=1)


LOCAL = {"out.ndjson": Text, "out.csv": Text, "parts": Parquet, "out.duckdb": OutTable, "delta": Delta}
ON_DISK = [pytest.param(name, marks=pytest.mark.long if name == "out.csv" else ()) for name in LOCAL]
ON_SERVERS = [
    *(pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in ("kafka", "postgres")),
    *(
        pytest.param(f"{name} on s3", marks=[pytest.mark.xdist_group("s3"), pytest.mark.long])
        for name in ("parquet", "delta")
    ),
]


@pytest.fixture(params=[*ON_DISK, *ON_SERVERS])
def sink(request, tmp_path):
    if request.param in LOCAL:
        return LOCAL[request.param](tmp_path / request.param)
    if request.param == "postgres":
        return PostgresTable(request.getfixturevalue("postgres"))
    if request.param == "parquet on s3":
        return ParquetOnS3(request.getfixturevalue("s3"))
    if request.param == "delta on s3":
        return Delta(None, request.getfixturevalue("s3"))
    if not (cluster := request.getfixturevalue("cluster")).broker:
        pytest.skip("needs a real broker, and so Java and Maven")
    return Topic(cluster)


class IdsJob(Job):
    def __init__(self, folder, sink, sql=SQL, **options):
        super().__init__(folder, sql, to=sink.to, **options)

    def stream(self, *ids, **options):
        append(self.source, [{"id": number} for number in ids])
        return super().stream(**options)

    def run(self, *ids):
        self.stream(*ids).run()

    def refuses(self, words, *ids):
        before = self.checkpoint.read_bytes()
        error = refusal("SINK_ERROR", self.run, *ids)
        assert words in error.message
        assert self.checkpoint.read_bytes() == before
        return error


@pytest.fixture
def job(tmp_path, sink):
    return IdsJob(tmp_path, sink)


def test_an_older_copy_of_the_checkpoint_is_refused(job, sink):
    job.run(1)
    older = job.checkpoint.read_bytes()
    job.run(2)
    newest = job.checkpoint.read_bytes()
    job.checkpoint.write_bytes(older)
    job.refuses("older copy", 3, 4)
    job.checkpoint.write_bytes(newest)
    job.run(5)
    assert sink.ids() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("kept", [0, pytest.param(0.3, marks=pytest.mark.long)], ids=["lost", "cut"])
def test_a_checkpoint_without_its_whole_log_is_refused(job, sink, tmp_path, kept):
    job.run(1)
    with job.stream(2, 3, 4, batch_rows=1) as stream:
        for _ in range(3):
            next(stream)
        log = tmp_path / "job.duckdb.wal"
        as_if_killed = subprocess.check_output(["cat", job.checkpoint]), log.read_bytes()
    job.checkpoint.write_bytes(as_if_killed[0])
    log.write_bytes(as_if_killed[1][: int(kept * len(as_if_killed[1]))])
    job.refuses(".wal", 5)
    assert sink.ids() == [1, 2, 3, 4]


def test_an_emptied_sink_is_refused(job, sink):
    job.run(1)
    sink.empty()
    job.refuses("no longer has", 2)


def test_a_delivery_that_was_not_acknowledged_is_not_repeated(job, sink, monkeypatch):
    job.run(1)
    with monkeypatch.context() as patch:
        patch.setattr("ubik_duck.runtime.delivery.Deliverer._acknowledge", lambda *args: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            job.run(2, 3)
    assert job.stream(4).rows() == [{"id": 2}, {"id": 3}, {"id": 4}]
    assert sink.ids() == [1, 2, 3, 4]


ODD_COUNTS = "SELECT id, count(*) AS n FROM e GROUP BY id HAVING n % 2 = 1"


@pytest.mark.parametrize("is_keyed", [True, False], ids=["keyed", "unkeyed"])
@pytest.mark.long
def test_deletes_arrive_once_though_a_commit_is_split_and_a_part_unacknowledged(sink, tmp_path, monkeypatch, is_keyed):
    monkeypatch.setattr("ubik_duck.checkpoint.outbox.DELIVERY_ROWS", 2)
    job = IdsJob(tmp_path, sink, ODD_COUNTS if is_keyed else f"SELECT n FROM ({ODD_COUNTS})", emit="changes")
    job.run(1, 2, 3, 4)
    with monkeypatch.context() as patch:
        patch.setattr("ubik_duck.runtime.delivery.Deliverer._acknowledge", lambda *args: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            job.run(1, 2, 2, 3, 3)
    if isinstance(sink, OutTable | Delta | PostgresTable):
        assert sink.current() == ([(1, 1), (2, 1), (3, 1), (4, 1)] if is_keyed else [(1,)] * 4)
    job.run()
    assert sink.current() == ([(2, 3), (3, 3), (4, 1)] if is_keyed else [(1,), (3,), (3,)])
    if isinstance(sink, Topic) and is_keyed:
        changed = [({"id": 1}, None), ({"id": 2}, {"id": 2, "n": 3}), ({"id": 3}, {"id": 3, "n": 3})]
        assert sorted(sink.messages()[4:], key=repr) == changed


def test_of_two_jobs_on_one_sink_the_first_to_write_keeps_it(sink, tmp_path):
    first, second = IdsJob(tmp_path / "first", sink), IdsJob(tmp_path / "second", sink)
    with second.stream(follow=True, schema="id BIGINT") as waiting:
        steps = waiting._live()
        assert next(steps) is None  # it has found the sink empty
        first.run(1)
        append(second.source, [{"id": 7}])
        if isinstance(sink, Topic):  # which many producers may share
            next(filter(None, steps))
        else:
            refusal("SINK_ERROR", next, filter(None, steps))
    first.run(2)
    assert sink.ids() == ([1, 7, 2] if isinstance(sink, Topic) else [1, 2])


@pytest.mark.parametrize("sink", ["out.csv", "parts"], indirect=True)
def test_the_way_out_for_an_older_checkpoint_works(job, sink):
    job.run(1)
    older = job.checkpoint.read_bytes()
    job.run(2)
    job.checkpoint.write_bytes(older)
    hint = job.refuses("older copy", 3).hint
    if isinstance(sink, Text):
        subprocess.run(hint.split(": ")[-1], shell=True, check=True)
    else:
        os.unlink(sink.path / re.search(r"part-\S+", hint)[0])
    job.run(4)
    assert sink.ids() == [1, 2, 3, 4]


@pytest.mark.parametrize("sink", ["parts"], indirect=True)
def test_a_missing_part_is_noticed_by_a_running_job(job, sink):
    with job.stream(1, 2, 3, 4, batch_rows=1) as stream:
        for _ in range(3):
            next(stream)
        time.sleep(0.02)
        sorted(sink.path.iterdir())[1].unlink()
        refusal("SINK_ERROR", next, stream)


@pytest.mark.parametrize("sink", ["out.duckdb"], indirect=True)
def test_rows_deleted_on_purpose_can_be_accepted(job, sink):
    job.run(1, 2)
    sink.run("DELETE FROM out WHERE id = 1")
    sink.run(job.refuses("no longer has", 3).hint.split(": ")[-1])
    job.run(4)
    assert sink.ids() == [2, 3, 4]


@pytest.mark.parametrize("sink", ["out.ndjson"], indirect=True)
def test_a_page_that_a_power_cut_zeroed_is_written_again(job, sink, monkeypatch):
    job.run(0)
    with monkeypatch.context() as patch:
        patch.setattr("ubik_duck.runtime.delivery.Deliverer._acknowledge", lambda *args: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            job.run(*range(1, 2000))
    with open(sink.path, "r+b") as file:
        file.seek(4096)
        file.write(bytes(4096))
    job.run()
    assert read_ndjson(sink.path) == [{"id": number} for number in range(2000)]


def test_a_folder_with_a_question_mark_is_refused_by_name(tmp_path):
    source = append(tmp_path / "e.ndjson", [{"id": 1}])
    for option in (["--checkpoint", tmp_path / "a?b/job.duckdb"], ["--to", f"duckdb://{tmp_path}/a?b/out.duckdb/out"]):
        assert "question mark" in ubik("--from", source, SQL, *option).stderr
    assert ubik("--from", source, SQL, "--checkpoint", tmp_path / "a?b.duckdb").stdout == '{"id":1}\n'
