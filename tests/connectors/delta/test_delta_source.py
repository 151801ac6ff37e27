"""A Delta table as a source, against DuckDB over what deltalake reads of it."""

import datetime
import json
import shutil
from pathlib import Path

import pyarrow as pa
import pytest
from support import folded, in_any_order, oracle, query, refusal, rows_of, run_rows
from support.delta import Delta
from support.jobs import OutTable, TableJob

import ubik_duck

deltalake = pytest.importorskip("deltalake")
SUMS = "SELECT k, sum(v) AS s, count(*) AS n FROM t GROUP BY k"
long = pytest.mark.long


class Reader:
    """A Delta table, and a job that reads it."""

    def __init__(self, folder, sql=SUMS, s3=None):
        self.table, self.out, self.sql = Delta(folder / "t", s3), OutTable(folder / "out.duckdb"), sql
        self.options = {"checkpoint": folder / "job.duckdb", "to": self.out.to}

    def write(self, keys, values, mode="append", more=None, **options):
        rows = pa.table({"k": pa.array(list(keys), pa.string()), "v": pa.array(values, pa.int64())} | (more or {}))
        deltalake.write_deltalake(self.table.uri, rows, mode=mode, storage_options=self.table.settings, **options)

    def stream(self, **options):
        return ubik_duck.stream(self.sql, self.table.to, **self.options | options)

    def answer(self, version=None):
        return in_any_order(query(oracle().register("t", self.table.arrow(version)), self.sql))

    def check(self, **options):
        (stream := self.stream(**options)).run()
        assert sorted(self.out.rows(), key=str) == sorted(self.answer_in_python(), key=str)
        return stream.stats.rows_in

    def answer_in_python(self):
        return oracle().register("t", self.table.arrow()).sql(self.sql).fetchall()


@pytest.mark.parametrize(
    "layout",
    [
        {"partition_by": ["k"]},
        pytest.param({}, marks=long),
        pytest.param({"configuration": {"delta.enableChangeDataFeed": "true"}}, marks=long),
    ],
)
@pytest.mark.slow
def test_every_kind_of_commit(tmp_path, layout):
    job = Reader(tmp_path)
    job.write(["a", "a", "b c/%41", None], [1, 1, 2, 3], **layout)
    assert job.check() == 4
    job.write("ac", [4, 5])
    job.table.open().update({"v": "v + 10"}, predicate="v = 1")
    job.table.open().delete("v = 2")
    read = job.check(batch_rows=2)
    assert job.table.open().optimize.compact()["numFilesRemoved"]
    assert job.check() == read
    job.write("z", [9], "overwrite")
    job.check()
    job.table.open().restore(1)
    job.check()


def test_results_are_of_whole_versions_in_order(tmp_path):
    job = Reader(tmp_path, "SELECT sum(v) AS s, count(*) AS n FROM t")
    job.write("abc", [100, 20, 3])
    options = {"to": None, "emit": "changes", "batch_rows": 1}
    changes = rows_of(job.stream(**options).arrow())
    job.table.open().update({"v": "v * 2"})
    job.write("de", [1, 1])
    job.table.open().delete("k < 'c'")
    with job.stream(follow=True, **options) as stream:
        for batch in stream:
            changes += rows_of(batch)
            if changes[-1][1:] == job.answer()[0]:
                break
    assert [row[1:] for row in changes if row[0] == "insert"] == [job.answer(version)[0] for version in range(4)]
    assert folded(changes) == job.answer()


def test_read_once_and_as_a_lookup(tmp_path):
    job, day = Reader(tmp_path), datetime.date(2026, 1, 2)
    moment = datetime.datetime(2026, 1, 2, 3, tzinfo=datetime.UTC)
    more = {"d": [day, None], "at": [moment] * 2, "s": [{"x": [1]}, None]}
    job.write("ab", [1, 2], more=more, partition_by=["d", "at"])
    assert sorted(run_rows(f"FROM '{job.table.to}'", None)) == job.table.current()
    assert run_rows("SELECT count(*) FROM t", job.table.to) == [(2,)]
    assert run_rows("SELECT v FROM e JOIN t USING (k)", [{"k": "b"}], tables={"t": job.table.to}) == [(2,)]
    assert job.table.to in refusal("SOURCE_ERROR", run_rows, "FROM t", job.table.uri).hint
    refusal("SOURCE_ERROR", run_rows, "FROM t", f"delta://{tmp_path}/none")


@long
def test_columns_come_and_go(tmp_path):
    job = Reader(tmp_path)
    job.write("ab", [1, 2])
    job.check()
    job.write("a", [3], more={"w": [7]}, schema_mode="merge")
    job.check()
    job.write("ab", [5, 6], "overwrite", schema_mode="overwrite")
    job.check()
    deltalake.write_deltalake(job.table.uri, pa.table({"k": ["a"]}), mode="overwrite", schema_mode="overwrite")
    assert "column v" in refusal("SOURCE_CHANGED", job.check).message
    job.write("c", [8], "overwrite", schema_mode="overwrite")
    job.check()


@long
def test_a_star_does_not_miss_a_new_column(tmp_path):
    job = Reader(tmp_path, "FROM t")
    job.write("ab", [1, 2])
    job.check()
    job.write("a", [3], more={"w": [7]}, schema_mode="merge")
    assert "new column, w" in refusal("SOURCE_CHANGED", job.check).message


@long
def test_a_struct_gains_a_field(tmp_path):
    job = Reader(tmp_path, "SELECT k, s.x FROM t")
    job.write("ab", [1, 2], more={"s": [{"x": 1}, {"x": 2}]})
    job.check()
    job.write("c", [3], more={"s": [{"x": 3, "y": "new"}]}, schema_mode="merge")
    job.check()
    job.table.open().delete("k = 'a'")
    job.check()


@long
def test_a_replaced_table_is_refused(tmp_path):
    job = Reader(tmp_path)
    job.write("a", [1])
    with job.stream(follow=True) as stream:
        steps = stream._live()
        while not next(steps):
            pass
        job.table.empty()
        job.write("b", [2])
        refusal("SOURCE_CHANGED", list, steps)
    refusal("SOURCE_CHANGED", job.stream)


@long
def test_an_older_copy_that_went_another_way(tmp_path):
    job = Reader(tmp_path)
    job.write("a", [1])
    shutil.copytree(job.table.path, tmp_path / "copy")
    job.write("b", [2])
    job.check()
    job.table.empty()
    shutil.copytree(tmp_path / "copy", job.table.path)
    job.write("c", [3])
    job.check()


@long
@pytest.mark.parametrize("loses_log", [False, True])
def test_vacuumed_past_the_position(tmp_path, loses_log):
    job = Reader(tmp_path)
    job.write("aab", [1, 1, 2])
    job.check()
    job.write("c", [3])
    job.table.open().delete("k = 'b'")
    assert job.table.open().vacuum(0, dry_run=False, enforce_retention_duration=False)
    if loses_log:
        job.table.open().create_checkpoint()
        for version in (0, 1):
            (job.table.path / "_delta_log" / f"{version:020}.json").unlink()
    with pytest.warns(UserWarning, match="VACUUM"):
        job.check()


@pytest.mark.parametrize("feature", ["deletionVectors", pytest.param("column mapping", marks=long)])
def test_features_that_change_what_files_mean_are_refused(tmp_path, feature):
    job = Reader(tmp_path)
    if feature == "column mapping":
        job.write("a", [1], configuration={"delta.columnMapping.mode": "name"})
    else:
        job.write("a", [1])
        job.check()
        protocol = {
            "minReaderVersion": 3,
            "minWriterVersion": 7,
            "readerFeatures": [feature],
            "writerFeatures": [feature],
        }
        (job.table.path / "_delta_log" / f"{1:020}.json").write_text(json.dumps({"protocol": protocol}))
    assert feature in refusal("NOT_SUPPORTED", job.check).message


@long
@pytest.mark.parametrize("is_on_s3", [False, True])
def test_one_job_feeds_another(tmp_path, request, is_on_s3):
    second = Reader(
        tmp_path,
        "SELECT s % 2 AS odd, count(*) AS n FROM t GROUP BY 1",
        request.getfixturevalue("s3") if is_on_s3 else None,
    )
    first = TableJob(tmp_path / "first", "SELECT k, sum(v) AS s FROM e GROUP BY k", second.table)
    for pairs in ([("a", 1), ("b", 3)], [("a", 1), ("c", 4)]):
        first.run(*pairs)
        second.check()


@long
def test_follows_new_versions(tmp_path):
    job = Reader(tmp_path)
    job.write("ab", [1, 2])
    with job.stream(follow=True, checkpoint=None) as stream:
        steps = stream._live()
        for key in "ab":
            job.table.open().delete(f"k = '{key}'")
            while next(steps) is None or job.out.rows() != job.answer_in_python():
                pass


@long
def test_a_version_that_fails_halfway_is_not_committed(tmp_path):
    job = Reader(tmp_path)
    job.write("aab", [1, 2, 3])
    job.check()
    before, files = job.out.current(), set(job.table.open().file_uris())
    job.table.open().update({"v": "v + 1"})
    (added,) = map(Path, set(job.table.open().file_uris()) - files)
    data = added.read_bytes()
    added.write_bytes(b"damaged")
    refusal("SOURCE_ERROR", job.stream(batch_rows=1).run)
    assert job.out.current() == before
    added.write_bytes(data)
    job.check()
