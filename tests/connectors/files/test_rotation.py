"""The order of a folder's files, copy-and-truncate rotation, a watermark for each file, and `_file`."""

import gzip
import os
import random
import shutil
import threading
import time
from pathlib import Path

import pytest
from crash.harness import run
from support import append, at, every, oracle, query, read_ndjson, refusal, rows_of, run_rows

import ubik_duck
from ubik_duck.connectors.files import interleaving

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

VALUES = "SELECT v FROM e"
TENS = "SELECT second(window_start) AS s, count(*) AS n FROM e GROUP BY TUMBLE(ts, INTERVAL 10 SECOND)"
PER_FILE = {"watermark_per": "file", "watermark_delay": "0s"}


@pytest.fixture
def logs(tmp_path):
    (tmp_path / "logs").mkdir()
    return tmp_path / "logs"


@pytest.fixture
def resume(logs, tmp_path):
    def new_values(**options):
        return [v for (v,) in run_rows(VALUES, logs, checkpoint=tmp_path / "job.duckdb", flush=False, **options)]

    return new_values


def put(path, *numbers):
    return append(path, [{"v": number} for number in numbers])


def compress(path):
    Path(f"{path}.gz").write_bytes(gzip.compress(Path(path).read_bytes()))
    shutil.copystat(path, f"{path}.gz")
    os.unlink(path)


def copy(log):
    for old in sorted(log.parent.glob(f"{log.name}.*"), reverse=True):
        age = old.name.split(".")[2]
        old.rename(old.with_name(old.name.replace(f".{age}", f".{int(age) + 1}")))
    return shutil.copy(log, f"{log}.1")


def copytruncate(log):
    copied = copy(log)
    os.truncate(log, 0)
    return copied


def take(batches, count):
    rows = []
    while len(rows) < count:
        rows += rows_of(next(batches))
    return rows


@pytest.mark.parametrize(
    "names",
    [
        ["a.log.10.gz", "a.log.9.gz", "a.log.2", "a.log.1", "a.log", "b.log.1", "b.log"],
        ["a.log-20251231.gz", "a.log-20260101", "a.log"],
        ["e.ndjson.2", "e.ndjson.1", "e.ndjson"],
        ["part.1", "part.2", "x.log.001", "x.log.002"],
    ],
)
def test_rotations_come_oldest_first_and_other_files_in_name_order(logs, names):
    for v, name in enumerate(names):
        path = put(logs / name.removesuffix(".gz"), v)
        if name.endswith(".gz"):
            compress(path)
    assert run_rows(VALUES, logs) == [(v,) for v in range(len(names))]


def test_what_a_folder_leaves_aside(logs):
    for v, name in enumerate(["_day=1/a.json", "_temporary/a.json", "_day=1/_a=b", "b.json._COPYING_"]):
        (logs / name).parent.mkdir(exist_ok=True)
        put(logs / name, v)
    assert run_rows(VALUES, logs) == [(0,)]
    assert (3,) not in run_rows(VALUES, logs / "**")


def test_rotations_found_by_a_first_run_go_on_rotating(logs, resume):
    for v, name in enumerate(["a.log.2", "a.log.1", "a.log"]):
        put(logs / name, v)
    assert resume() == [0, 1, 2]
    for v in (3, 4):
        os.replace(logs / "a.log.1", logs / "a.log.2")
        os.replace(logs / "a.log", logs / "a.log.1")
        put(logs / "a.log", v)
    assert resume() == [3, 4]


def test_a_name_is_free_once_its_file_was_seen_to_be_gone(logs, resume):
    path = put(logs / "a.json", 1)
    assert resume() == [1]
    os.unlink(path)
    assert resume() == []
    put(path, 2)
    assert resume() == [2]
    os.unlink(path)
    put(path, 3)
    refusal("SOURCE_CHANGED", resume)


def test_a_file_that_comes_back_is_not_read_again(logs, resume, tmp_path):
    path = put(logs / "a.json", 1)
    assert resume() == [1]
    os.rename(path, tmp_path / "away")
    assert resume() == []
    shutil.copy(put(tmp_path / "away", 2), path)
    assert resume() == [2]


@pytest.mark.parametrize("per", every(2, ["source", "file"]))
@pytest.mark.parametrize("compresses", [False, True])
@pytest.mark.slow
def test_copytruncate_between_runs(logs, resume, per, compresses):
    log, count = Path(put(logs / "a.log")), 0
    resume(watermark_per=per)
    for rotations in (1, 2, 0, 1):
        first = count
        for turn in range(rotations + 1):
            put(log, *range(count, count := count + 2))
            if turn < rotations:
                copied = copytruncate(log)
                if compresses:
                    compress(copied)
        assert resume(watermark_per=per) == list(range(first, count))


@pytest.mark.parametrize("was_read", [False, True])
def test_a_run_between_the_copy_and_the_truncation(logs, resume, was_read):
    log = Path(put(logs / "a.log", 1))
    seen = resume() if was_read else []
    put(log, 2)
    copy(log)
    with pytest.warns(UserWarning, match=r"a\.log\.1 was not read"):
        seen += resume()
    os.truncate(log, 0)
    put(log, 3)
    assert seen + resume() == [1, 2, 3]


@pytest.mark.parametrize("compresses", [False, True])
@pytest.mark.slow
def test_a_line_that_was_read_but_missed_the_copy(logs, resume, compresses):
    log = Path(put(logs / "a.log", 1))
    resume()
    copied = copy(log)
    put(log, 2)
    with pytest.warns(UserWarning, match="was not read"):
        assert resume() == [2]
    os.truncate(log, 0)
    put(log, 3)
    if compresses:
        compress(copied)
    assert resume() == [3]
    if not compresses:
        compress(copied)
    assert resume() == []


def test_copytruncate_while_the_log_is_being_read(logs):
    log = Path(put(logs / "a.log", *range(40)))
    with ubik_duck.stream(VALUES, logs, follow=True, batch_rows=2, threads=1) as stream:
        seen = take(batches := iter(stream), 2)
        copytruncate(log)
        put(log, *range(40, 90))
        assert seen + take(batches, 88) == [(v,) for v in range(90)]


@pytest.mark.long
def test_copytruncate_of_csv_across_kills(logs, tmp_path):
    args = ["--from", "logs", VALUES, "--checkpoint", "job.duckdb", "--to", "out.ndjson", "--no-flush"]
    log = Path(append(logs / "a.csv", ["v,k"]))
    for first in (0, 20):
        append(log, [f"{v},x" for v in range(first, first + 20)])
        assert run([*args, "--batch-rows", "2"], tmp_path, step=20)
        copytruncate(log)
        append(log, ["v,k"])
    run(args, tmp_path)
    assert [row["v"] for row in read_ndjson(tmp_path / "out.ndjson")] == list(range(40))


@pytest.mark.parametrize("source", ["a.log", "*.log", "."])
def test_truncation_without_a_copy_in_the_source_is_refused(logs, tmp_path, source):
    log, job = Path(put(logs / "a.log", 1, 2)), {"checkpoint": tmp_path / "job.duckdb"}
    run_rows(VALUES, logs / source, **job)
    copied = copytruncate(log)
    if source == ".":
        Path(copied).write_text('{"v": 7}\n')
    refusal("SOURCE_CHANGED", run_rows, VALUES, logs / source, **job)


@pytest.mark.parametrize(("batch_rows", "most_open"), every(3, [(None, 64), (7, 64), (7, 2)]))
def test_each_file_has_its_own_watermark(logs, monkeypatch, batch_rows, most_open):
    monkeypatch.setattr(interleaving, "_MOST_OPEN", most_open)
    rng, paths = random.Random(1), []
    for host in range(3):
        seconds = sorted(rng.choices(range(60), k=30))
        for name, part in ((f"web{host}.log.1", seconds[:10]), (f"web{host}.log", seconds[10:])):
            paths.append(append(logs / name, [at(second, v=rng.randrange(99)) for second in part]))
    sql = "SELECT second({}) AS s, count(*), list(v) FROM {} GROUP BY {}"
    once = sql.format("time_bucket(INTERVAL 10 SECOND, ts)", f"read_json({paths})", "1 ORDER BY 1")
    streamed = sql.format("window_start", "e", "TUMBLE(ts, INTERVAL 10 SECOND)")
    assert run_rows(streamed, logs, batch_rows=batch_rows, **PER_FILE) == query(oracle(), once)
    assert run_rows(VALUES, logs, batch_rows=batch_rows, watermark_per="file") == query(
        oracle(), f"SELECT v FROM read_json({paths})"
    )


def test_files_are_read_side_by_side(logs):
    append(logs / "a.log", [at(second // 2) for second in range(120)])
    append(logs / "b.log", [at(second) for second in range(60)])
    append(logs / "c.log", [at(0)])
    with ubik_duck.stream(TENS, logs, batch_rows=5, threads=1, **PER_FILE) as stream:
        assert take(iter(stream), 1) == [(0, 31)]
        assert stream.stats.rows_in < 80


def test_a_file_keeps_its_partition_across_restarts_and_rotations(logs, tmp_path):
    job = {"checkpoint": tmp_path / "job.duckdb", "flush": False, **PER_FILE}
    append(logs / "b.log", [at(1), at(31)])
    append(logs / "c.log", [at(2)])
    assert run_rows(TENS, logs, **job) == []
    os.rename(logs / "c.log", logs / "c.log.1")
    append(logs / "c.log", [at(25)])
    append(logs / "a.log", [at(3), at(11)])
    assert run_rows(TENS, logs, **job) == [(0, 3)]
    os.unlink(logs / "a.log")
    assert run_rows(TENS, logs, **job) == [(10, 1)]
    append(logs / "d.log", [at(4)])
    with pytest.warns(UserWarning, match="closed by the other files before theirs was found"):
        assert run_rows(TENS, logs, **job) == []


@pytest.mark.long
def test_a_silent_file_holds_windows_open_until_idle_timeout(logs):
    append(logs / "quiet.log", [at(1)])
    busy, stop = append(logs / "busy.log", [at(2), at(11)]), threading.Event()

    def write():
        while not stop.wait(0.03):
            append(busy, [at(12)])

    with ubik_duck.stream(TENS, logs, follow=True, idle_timeout="700ms", **PER_FILE) as stream:
        began = time.monotonic()
        threading.Thread(target=write).start()
        try:
            assert take(batches := iter(stream), 1) == [(0, 2)]
            assert time.monotonic() - began > 0.7
        finally:
            stop.set()
        append(logs / "new.log", [at(21)])
        assert [s for s, _ in take(batches, 2)] == [10, 20]
        assert stream.stats.late == 0


@pytest.mark.parametrize(("before", "after"), [("source", "file"), ("file", "source")])
def test_a_checkpoint_keeps_its_watermark_per(logs, resume, before, after):
    put(logs / "a.log", 1)
    resume(watermark_per=before)
    assert f"watermark_per was {before!r}" in refusal("CHECKPOINT_JOB_MISMATCH", resume, watermark_per=after).message


@pytest.mark.parametrize("source", [[{"v": 1}], "-"])
def test_watermark_per_file_needs_files(source):
    assert "watermark_per" in refusal("USAGE", run_rows, VALUES, source, watermark_per="file").message


@pytest.mark.parametrize(
    ("files", "helps"),
    [
        ({"a.log": [1, 30], "b.log": [2]}, True),
        ({"a.log": [1], "b.log": [30, 2]}, False),
        ({"a.log.1": [1, 30], "a.log": [2]}, False),
    ],
)
def test_the_late_warning_names_watermark_per_if_that_would_help(logs, files, helps):
    for name, seconds in files.items():
        append(logs / name, map(at, seconds))
    with pytest.warns(UserWarning) as warned:
        run_rows(TENS, logs, watermark_delay="0s")
    said = " ".join(str(each.message) for each in warned)
    assert ("1 late row" in said, "watermark_per" in said) == (True, helps)


@pytest.mark.parametrize("kind", every(3, ["json", "csv", "parquet"]))
@pytest.mark.parametrize("columns", ["range AS v", "range AS v, nullif(range % 3, 0) AS _file"])
def test_file_is_the_path_unless_the_data_has_it(logs, kind, columns):
    con = oracle()
    for name, count in (("a", 3), ("b", 2000)):
        con.execute(f"COPY (SELECT {columns} FROM range({count})) TO '{logs}/{name}.{kind}'")
    table = f"read_{kind}('{logs}/*'" + (")" if "_file" in columns else ", filename = '_file')")
    sql = "SELECT _file, sum(v)::INT FROM {} GROUP BY 1 ORDER BY 1"
    assert run_rows(sql.format("e"), logs) == query(con, sql.format(table))


def test_file_exists_only_if_named_and_also_for_a_folder_that_starts_empty(logs, tmp_path):
    job = {"sql": "SELECT _file, v FROM e", "source": logs, "checkpoint": tmp_path / "job.duckdb"}
    with ubik_duck.stream(**job, follow=True) as stream:
        threading.Timer(0.2, put, [logs / "a.log", 1]).start()
        assert take(iter(stream), 1) == [(str(logs / "a.log"), 1)]
    assert run_rows("FROM e", logs) == [(1,)]
    append(logs / "b.log", [{"v": 2}, {"v": 3, "_file": "own"}])
    assert run_rows(**job)[-2:] == [(str(logs / "b.log"), 2), ("own", 3)]
