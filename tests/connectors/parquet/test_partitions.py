"""A Parquet sink's Hive folders, on disk and on S3."""

import random
from datetime import date, datetime

import pyarrow as pa
import pytest
from crash import harness
from pyarrow import dataset
from support import append, refusal, rows_of
from support.s3 import ParquetOnS3, PartitionedParquet

import ubik_duck
from ubik_duck.connectors import storage

SQL = "SELECT id, id % 3 AS k FROM e"
TEXTS = [
    "a", "A", "a/b", "..", "../../x", "/", "%", "%2F", "a=b", "", " ", None, "NULL", "null", "żółw 🐢", "a\nb", "a\\b", "a+b",
    "007", "*", "?x#", "'; --", "x" * 253,
]  # fmt: skip


@pytest.fixture(params=["disk", pytest.param("s3", marks=[pytest.mark.xdist_group("s3"), pytest.mark.long])])
def sink(request, tmp_path):
    return (
        PartitionedParquet(tmp_path / "out") if request.param == "disk" else ParquetOnS3(request.getfixturevalue("s3"))
    )


@pytest.fixture
def run(sink, tmp_path):
    def run(*ids, partition_by="k", **options):
        source = append(tmp_path / "e.ndjson", [{"id": number} for number in ids])
        options = {"checkpoint": tmp_path / "job.duckdb", "to": sink.to, "partition_by": partition_by} | options
        ubik_duck.stream(SQL, source, **options).run()

    return run


def with_keys(ids):
    return [(number, number % 3) for number in ids]


def write(table, sink):
    ubik_duck.stream("FROM e", table, to=sink.to, partition_by=table.column_names[1:]).run()


def test_any_text_stays_in_its_folder_and_duckdb_reads_it_back(sink):
    write(pa.table({"id": range(len(TEXTS)), "k": TEXTS}), sink)
    assert [file.count("/") for file in sink.files()] == [1] * len(TEXTS)
    assert sorted(sink.read("id, k")) == list(enumerate(TEXTS))


def test_pyarrow_and_polars_read_the_texts_back(tmp_path):
    write(pa.table({"id": range(len(TEXTS)), "k": TEXTS}), sink := PartitionedParquet(tmp_path / "out"))
    assert sorted(rows_of(dataset.dataset(sink.path, partitioning="hive").to_table())) == list(enumerate(TEXTS))
    polars = pytest.importorskip("polars")
    assert sorted(polars.read_parquet(sink.path, hive_partitioning=True).rows()) == list(enumerate(TEXTS))


def test_other_types_are_read_back(tmp_path):
    row = {"id": 1, "n": -5, "day": date(2026, 1, 2), "at": datetime(2026, 1, 2, 3, 4, 5, 6), "is it": True}
    write(
        table := pa.Table.from_pylist([row, dict.fromkeys(row) | {"id": 2}]), sink := PartitionedParquet(tmp_path / "o")
    )
    assert sink.files()[0].startswith("n=-5/day=2026-01-02/at=2026-01-02%2003%3A04%3A05.000006/is it=true/part-")
    assert sorted(
        sink.read('id, n, day, "at", "is it"', ", hive_types = {'at': TIMESTAMP, 'is it': BOOLEAN}")
    ) == rows_of(table)
    hive = dataset.partitioning(table.schema.remove(0), flavor="hive")
    assert sorted(rows_of(dataset.dataset(sink.path, partitioning=hive).to_table())) == rows_of(table)


@pytest.mark.parametrize(
    ("column", "partition_by", "code", "words"),
    [
        ("id AS k", "kk", "USAGE", "names kk"),
        ("id AS k", "k, ID", "USAGE", "every column"),
        ("id / 2 AS k", "k", "NOT_SUPPORTED", "DOUBLE"),
        ("[id] AS k", "k", "NOT_SUPPORTED", "BIGINT[]"),
        ('id AS "../k"', "../k", "USAGE", "its name"),
        ("id AS _k", "_k", "USAGE", "its name"),
    ],
)
def test_unsuitable_columns_are_refused_at_plan_time(tmp_path, column, partition_by, code, words):
    options = {"to": f"parquet://{tmp_path}/out", "partition_by": partition_by}
    assert words in refusal(code, ubik_duck.stream, f"SELECT id, {column} FROM e", [{"id": 1}], **options).message


@pytest.mark.parametrize("columns", ["*", "id, k"])
def test_a_source_with_no_row_yet_can_be_partitioned(tmp_path, columns):
    sink, source = PartitionedParquet(tmp_path / "out"), tmp_path / "e.ndjson"
    for rows in ([], [{"id": 1, "k": "a"}]):
        options = {"checkpoint": tmp_path / "job.duckdb", "to": sink.to, "partition_by": "k"}
        ubik_duck.stream(f"SELECT {columns} FROM e", append(source, rows), **options).run()
    assert sink.read() == [(1, "a")]


def test_changes_are_partitioned_by_the_named_column(sink):
    sql, rows = "SELECT k, count(*) AS n FROM e GROUP BY k", [{"k": "a"}, {"k": "b"}]
    ubik_duck.stream(sql, rows, to=sink.to, partition_by="K", emit="changes").run()
    assert sorted(sink.read("_op, k, n")) == [("insert", "a", 1), ("insert", "b", 1)]


@pytest.mark.parametrize(("was", "now"), [("k", "id"), ("k", None), (None, "k")])
def test_a_changed_partition_by_is_refused(run, sink, was, now):
    run(1, partition_by=was)
    assert "partition_by was" in refusal("CHECKPOINT_JOB_MISMATCH", run, 2, partition_by=now).message
    run(3, partition_by=was)
    assert sorted(sink.read("id, k")) == with_keys([1, 2, 3])


def test_a_new_sink_may_have_other_partitions(run, tmp_path):
    run(1)
    run(2, partition_by="id", to=(other := PartitionedParquet(tmp_path / "other")).to, evolve=True)
    assert other.read("id, k") == [(2, 2)]


def test_a_torn_delivery_is_mended(run, sink, monkeypatch):
    run(0, 1)
    with monkeypatch.context() as patch:
        for folder in (storage.LocalStorage, storage.S3Storage):
            patch.setattr(folder, "write", lambda *args, add=folder.write: (add(*args), 1 / 0))
        for files in (3, 4, 5):
            with pytest.raises(ZeroDivisionError):
                run(*range(2, 9) if files == 3 else ())
            assert len(sink.files()) == files
    run(9)
    assert sorted(sink.read("id, k")) == with_keys(range(10))


def test_a_lost_file_and_an_older_checkpoint_are_refused(run, sink, tmp_path):
    run(0, 1)
    older = (checkpoint := tmp_path / "job.duckdb").read_bytes()
    run(2, 3)
    newest = checkpoint.read_bytes()
    checkpoint.write_bytes(older)
    assert "older copy" in refusal("SINK_ERROR", run, 4).message
    checkpoint.write_bytes(newest)
    sink.remove(sink.files()[-1])
    assert "no longer has" in refusal("SINK_ERROR", run).message


def test_a_run_lists_the_sink_only_as_it_begins(run, sink, monkeypatch):
    run(0)
    listings = []
    for folder in (storage.LocalStorage, storage.S3Storage):
        patch = lambda *args, files=folder.files: (listings.append(args[1:]), files(*args))[1]  # noqa: E731
        monkeypatch.setattr(folder, "files", patch)
    run(*range(1, 9), batch_rows=1, roll_rows=1)
    assert (len(sink.files()), listings.count(())) == (9, 2)


@pytest.mark.long
def test_kills_leave_each_row_once(sink, tmp_path):
    rng, ids = random.Random(3), range(1200)
    args = ["--from", append(tmp_path / "e.ndjson", [{"id": number} for number in ids]), SQL, "--to", sink.to]
    args += ["--partition-by", "k", "--checkpoint", "job.duckdb", "--batch-rows", "10", "--roll-rows", "1"]
    torn = 0
    for step in range(5, 17):
        harness.run(args, tmp_path, **{"step": step} if hasattr(sink, "path") else {"after": rng.uniform(0.2, 0.6)})
        torn += len(sink.files()) % 3 > 0
    harness.run(args, tmp_path)
    assert torn or not hasattr(sink, "path")
    assert sorted(sink.read("id, k")) == with_keys(ids)
