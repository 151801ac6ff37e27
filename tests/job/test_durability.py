"""Resuming, delivering, and refusing a checkpoint."""

import json
import os
import resource
import shutil

import duckdb
import pyarrow as pa
import pytest
from support import append, at, every, query, read_ndjson, refusal, run_rows, ubik

import ubik_duck

TOTALS = "SELECT k, sum(v) AS total FROM e GROUP BY k"
SECONDS = "SELECT second(window_start) AS s, count(*) AS n FROM e GROUP BY TUMBLE(ts, INTERVAL 1 SECOND)"


@pytest.fixture
def source(tmp_path):
    return append(tmp_path / "e.ndjson", [at(i, k="ab"[i % 2], v=i) for i in range(6)])


@pytest.fixture
def job(tmp_path):
    return tmp_path / "job.duckdb"


def table(path, name="out"):
    with duckdb.connect(str(path), read_only=True) as con:
        return sorted(query(con, f'FROM "{name}"'))


def test_a_later_run_emits_only_the_groups_that_changed(source, job):
    assert run_rows(TOTALS, source, checkpoint=job) == [("a", 6), ("b", 9)]
    assert run_rows(TOTALS, source, checkpoint=job) == []
    append(source, [at(9, k="b", v=1)])
    stream = ubik_duck.stream(
        "select K,  SUM(v) as total -- as before\n from e group by k;", source, checkpoint=job, batch_rows=1
    )
    assert stream.rows() == [{"k": "b", "total": 10}]
    assert (stream.stats.rows_in, stream.stats["rows_out"]) == (7, 3)


@pytest.mark.parametrize(
    ("sql", "first", "second"),
    every(
        3,
        [
            ("SELECT count(*) FROM e WHERE v > 50", [(0,)], []),
            ("SELECT DISTINCT k FROM e", [("a",), ("b",)], [("c",)]),
            (f"{TOTALS} ORDER BY total DESC", [("b", 9), ("a", 6)], [("a", 7), ("c", 1)]),
        ],
    ),
)
def test_nothing_is_said_twice(source, job, sql, first, second):
    assert run_rows(sql, source, checkpoint=job) == first
    append(source, [at(9, k="a", v=1), at(9, k="c", v=1)])
    assert run_rows(sql, source, checkpoint=job) == second


def test_leaving_an_iterator_repeats_only_the_batch_in_hand(source, job):
    seen = []
    for _ in range(2):
        with ubik_duck.stream("SELECT v FROM e", source, checkpoint=job, batch_rows=2) as stream:
            for number, batch in enumerate(stream):
                seen += batch["v"].to_pylist()
                if number == 1:
                    break
    assert seen == [0, 1, 2, 3, 2, 3, 4, 5]
    assert run_rows("SELECT v FROM e", source, checkpoint=job) == [(4,), (5,)]


def test_collecting_delivers_all_or_nothing(source, job):
    reader = pa.RecordBatchReader.from_stream(ubik_duck.stream("SELECT v FROM e", source, checkpoint=job, batch_rows=2))
    assert [len(reader.read_next_batch()) for _ in range(2)] == [2, 2]
    del reader
    append(source, ["{broken"])
    assert "line 7" in refusal("BAD_ROW", run_rows, "SELECT v FROM e", source, checkpoint=job, batch_rows=2).message
    assert run_rows("SELECT v FROM e", source, checkpoint=job, on_error="skip") == [(v,) for v in range(6)]


def test_flushed_windows_stay_closed(source, job):
    assert len(run_rows(SECONDS, source, checkpoint=job, flush=True)) == 6
    append(source, [at(5), at(6)])
    with pytest.warns(UserWarning, match="1 late row.*--flush"):
        assert run_rows(SECONDS, source, checkpoint=job) == [(6, 1)]


def test_the_watermark_never_goes_back(source, job):
    run_rows(SECONDS, source, checkpoint=job, flush=False)
    append(source, [at(4), at(5)])
    assert run_rows(SECONDS, source, checkpoint=job, watermark_delay="1 hour") == [(5, 2)]


def test_resuming_seeks(tmp_path, job):
    source = append(tmp_path / "e.ndjson", [{"k": "a", "v": 1}] * 20_000)
    run_rows(TOTALS, source, checkpoint=job)
    with open(source, "r+b") as file:
        file.seek(150_000)
        file.write(b"never read again")
    append(source, [{"k": "a", "v": 1}])
    assert run_rows(TOTALS, source, checkpoint=job) == [("a", 20_001)]


@pytest.mark.slow
def test_compaction_keeps_results_and_bounds_state(job, monkeypatch):
    monkeypatch.setattr("ubik_duck.operators.state._UNMERGED_ROWS", 10)
    rows = pa.table({"k": [i % 3 for i in range(120)], "v": range(120)})
    sql = "SELECT k, first(v), median(v % 4), sumArgMax(v, v), list(v)[2] FROM e GROUP BY k"
    assert run_rows(sql, rows, checkpoint=job, batch_rows=4) == [(k, k, 1.5, 117 + k, 3 + k) for k in range(3)]
    assert json.loads(ubik("inspect", job).stdout)["state_rows"] < 240


def refuses_unchanged(code, path, *args, **options):
    before = path.read_bytes()
    error = refusal(code, run_rows, *args, checkpoint=path, **options)
    assert path.read_bytes() == before
    return error.message


def test_another_job_is_refused(source, job, tmp_path):
    run_rows(TOTALS, source, checkpoint=job)
    assert "max(v)" in refuses_unchanged("CHECKPOINT_JOB_MISMATCH", job, TOTALS.replace("sum", "max"), source)
    assert "source" in refuses_unchanged(
        "CHECKPOINT_JOB_MISMATCH", job, TOTALS, shutil.copy(source, tmp_path / "other.ndjson")
    )
    assert "out.csv" in refuses_unchanged("CHECKPOINT_JOB_MISMATCH", job, TOTALS, source, to=tmp_path / "out.csv")
    assert "emit" in refuses_unchanged("CHECKPOINT_JOB_MISMATCH", job, TOTALS, source, emit="updates")
    assert "INTEGER" in refuses_unchanged("CHECKPOINT_JOB_MISMATCH", job, TOTALS, source, schema="v INTEGER")


@pytest.mark.parametrize("rewrite", [lambda text: text[:50], lambda text: text.replace('"v": 1', '"v": 7') + text])
def test_a_rewritten_source_is_refused(source, job, tmp_path, rewrite):
    run_rows(TOTALS, source, checkpoint=job)
    (tmp_path / "e.ndjson").write_text(rewrite((tmp_path / "e.ndjson").read_text()))
    refuses_unchanged("SOURCE_CHANGED", job, TOTALS, source)


@pytest.mark.parametrize("damage", every(3, ["empty", "text", "truncated", "scrambled", "foreign", "newer"]))
def test_a_file_that_cannot_be_read_is_refused(source, job, damage):
    run_rows(TOTALS, source, checkpoint=job)
    data = job.read_bytes()
    if damage in ("foreign", "newer"):
        with duckdb.connect(str(job)) as con:
            con.execute(
                "UPDATE ubik.job SET format_version = 99" if damage == "newer" else "DROP SCHEMA ubik CASCADE"
            ).fetchall()
    else:
        job.write_bytes(
            {
                "empty": b"",
                "text": b"a,b\n" * 9,
                "truncated": data[:20_000],
                "scrambled": data[:13_000] + data[:12_999:-1],
            }[damage]
        )
    refuses_unchanged("CHECKPOINT_READ_FAILED", job, TOTALS, source)


@pytest.mark.slow
def test_a_second_writer_is_refused_and_inspect_is_not(source, job):
    with ubik_duck.stream(SECONDS, source, checkpoint=job, follow=True) as first:
        next(batches := iter(first))
        refusal("STATE_LOCKED", run_rows, SECONDS, source, checkpoint=job)
        assert (
            json.loads(ubik("--from", source, "--checkpoint", job, SECONDS).stderr)["error"]["code"] == "STATE_LOCKED"
        )
        seen = json.loads(ubik("inspect", job).stdout)
        assert (seen["running"], seen["rows_in"], seen["watermark"]) == (True, 6, "2026-01-01 00:00:05")
        assert seen["position"] == {source: os.path.getsize(source)}
        append(source, [at(7)])
        assert next(batches).to_pylist() == [{"s": 5, "n": 1}]
    with duckdb.connect(str(job)):
        refusal("STATE_LOCKED", run_rows, SECONDS, source, checkpoint=job)


def test_only_a_source_that_can_be_replayed_takes_a_checkpoint(job):
    refusal("USAGE", ubik_duck.stream, TOTALS, iter([{"k": "a", "v": 1}]), checkpoint=job)
    rows = pa.table({"k": ["a", "a", "a"], "v": [1, 2, 4]})
    assert run_rows(TOTALS, rows[:2], checkpoint=job) == [("a", 3)]
    refuses_unchanged("SOURCE_CHANGED", job, TOTALS, rows[1:])
    assert run_rows(TOTALS, rows, checkpoint=job) == [("a", 7)]


@pytest.mark.parametrize("file", ["job.duckdb", "other.duckdb"])
@pytest.mark.parametrize(
    "sql", every(4, [TOTALS, "SELECT sum(v) FROM e GROUP BY k", "SELECT sum(v) FROM e", f"{TOTALS} ORDER BY 2 LIMIT 1"])
)
@pytest.mark.slow
def test_a_table_holds_each_groups_last_row(source, job, tmp_path, file, sql):
    for _ in range(2):
        ubik_duck.stream(sql, source, checkpoint=job, to=f'duckdb://{tmp_path / file}/o"ut').run()
        assert table(tmp_path / file, 'o""ut') == sorted(run_rows(sql, source))
        append(source, [at(9, k="a", v=10)])


def test_a_table_in_a_database_that_this_process_has_open(source, tmp_path):
    with duckdb.connect(str(tmp_path / "mine.duckdb")) as con:
        ubik_duck.stream(TOTALS, source, to=f"duckdb://{tmp_path}/mine.duckdb/out").run()
        assert query(con, "FROM out") == [("a", 6), ("b", 9)]


@pytest.mark.parametrize("to", ["{}/out.ndjson", "{}/out.csv", "parquet://{}/out", "duckdb://{}/out.duckdb/out"])
def test_a_sink_with_other_data_is_never_overwritten(source, job, tmp_path, to):
    ubik_duck.stream(TOTALS, source, to=to.format(tmp_path)).run()
    refusal("SINK_ERROR", ubik_duck.stream(TOTALS, source, to=to.format(tmp_path), checkpoint=job).run)
    assert not job.exists()


def test_a_sink_that_lost_results_is_refused(source, job, tmp_path):
    ubik_duck.stream(TOTALS, source, to=tmp_path / "out.csv", checkpoint=job).run()
    assert (tmp_path / "out.csv").read_text() == "k,total\na,6\nb,9\n"
    (tmp_path / "out.csv").unlink()
    refusal("SINK_ERROR", ubik_duck.stream(TOTALS, source, to=tmp_path / "out.csv", checkpoint=job).run)


def test_an_empty_result_still_makes_its_sink(source, job, tmp_path):
    for _ in range(2):
        ubik_duck.stream("SELECT v FROM e WHERE v > 9", source, to=tmp_path / "out.csv", checkpoint=job).run()
    append(source, [at(9, v=10)])
    ubik_duck.stream("SELECT v FROM e WHERE v > 9", source, to=tmp_path / "out.csv", checkpoint=job).run()
    assert (tmp_path / "out.csv").read_text() == "v\n10\n"


@pytest.mark.parametrize("limit", every(3, [100_000, 1_200_000, 2_500_000]))
@pytest.mark.slow
def test_after_a_full_disk_the_next_run_completes(tmp_path, job, limit):
    source = append(tmp_path / "e.ndjson", [{"v": i} for i in range(3000)])
    args = [
        "--from",
        source,
        "SELECT v, repeat('x', 1000) AS pad FROM e",
        "--checkpoint",
        job,
        "--to",
        tmp_path / "out.ndjson",
        "--batch-rows",
        500,
    ]
    full = ubik(*args, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)))
    assert full.returncode and "too large" in json.loads(full.stderr)["error"]["message"]
    assert ubik(*args).returncode == 0
    assert [row["v"] for row in read_ndjson(tmp_path / "out.ndjson")] == list(range(3000))
