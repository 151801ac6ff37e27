"""Sources that grow, and jobs that are stopped."""

import contextlib
import gzip
import json
import os
import random
import signal
import subprocess
import threading
import time
from pathlib import Path

import pytest
from crash.rotating import rotate
from support import UBIK, append, at, every, refusal, run_rows

import ubik_duck

VALUES = "SELECT v FROM e"
TENS = "SELECT second(window_start) AS s, count(*) AS n FROM e GROUP BY TUMBLE(ts, INTERVAL 10 SECOND)"


def values(*numbers):
    return [{"v": number} for number in numbers]


def take(batches, count):
    rows = []
    while len(rows) < count:
        rows += next(batches).to_pylist()
    return rows


def write(path, text):
    with open(path, "a") as file:
        file.write(text)


@pytest.mark.parametrize(
    ("name", "start", "rest"), [("e.ndjson", '{"v": 1}\n{"v": 2', "3}\n"), ("e.csv", "v\n1\n2", "3\n")]
)
def test_a_half_written_line_waits_for_its_end(tmp_path, name, start, rest):
    write(tmp_path / name, start)
    with ubik_duck.stream(VALUES, tmp_path / name, follow=True) as stream:
        assert take(batches := iter(stream), 1) == values(1)
        threading.Timer(0.2, write, [tmp_path / name, rest]).start()
        assert take(batches, 1) == values(23)


def test_an_empty_file_takes_its_types_from_the_first_rows(tmp_path):
    source = append(tmp_path / "e.ndjson", [])
    with ubik_duck.stream(
        "SELECT k, sum(v) AS s FROM e GROUP BY k", source, follow=True, checkpoint=tmp_path / "job.duckdb"
    ) as stream:
        threading.Timer(0.3, append, [source, [{"k": 7, "v": 0.5}]]).start()
        assert take(batches := iter(stream), 1) == [{"k": 7, "s": 0.5}]
        append(source, [{"k": 7, "v": 1}])
        assert take(batches, 1) == [{"k": 7, "s": 1.5}]
        assert stream.snapshot().to_pylist() == [{"k": 7, "s": 1.5}]


def test_a_folder_gains_files(tmp_path):
    append(tmp_path / "b.ndjson", values(1))
    with ubik_duck.stream(VALUES, tmp_path, follow=True, checkpoint=tmp_path / "job.duckdb") as stream:
        assert take(batches := iter(stream), 1) == values(1)
        append(tmp_path / "a.ndjson", values(2))
        assert take(batches, 1) == values(2)
        append(tmp_path / "b.ndjson", values(3))
        assert take(batches, 1) == values(3)


@pytest.mark.parametrize("deleted", every(2, [False, True]))
def test_rotation_is_followed(tmp_path, deleted):
    source = append(tmp_path / "e.log", values(1))
    with ubik_duck.stream(VALUES, source, follow=True) as stream:
        assert take(batches := iter(stream), 1) == values(1)
        append(source, values(2))
        os.unlink(source) if deleted else os.rename(source, source + ".1")
        threading.Timer(1, append, [source, values(3)]).start()
        assert take(batches, 2) == values(2, 3)
        append(source, values(4))
        assert take(batches, 1) == values(4)


@pytest.mark.parametrize("pattern", every(3, ["e.log", "e.log*", "*.log"]))
def test_rotations_while_the_job_is_stopped(tmp_path, pattern):
    source, job = str(tmp_path / "e.log"), (VALUES, tmp_path / pattern)
    append(source, values(0))
    seen = run_rows(*job, checkpoint=tmp_path / "job.duckdb")
    for round_ in (0, 10):
        for v in (1, 2):
            append(source, values(round_ + v))
            for age in (3, 2, 1, 0):
                if os.path.exists(old := f"{source}.{age}".removesuffix(".0")):
                    os.rename(old, f"{source}.{age + 1}")
        append(source, values(round_ + 3))
        seen += run_rows(*job, checkpoint=tmp_path / "job.duckdb")
    assert seen == [(v,) for v in (0, 1, 2, 3, 11, 12, 13)]


@pytest.mark.parametrize("deleted", [False, True])
def test_widening_keeps_the_rows_of_a_file_that_has_gone(tmp_path, deleted):
    (folder := tmp_path / "logs").mkdir()
    source, job = append(folder / "a.log", values(1, 2)), ("SELECT sum(v) FROM e", folder / "*.log")
    run_rows(*job, checkpoint=tmp_path / "job.duckdb", flush=False)
    os.unlink(source) if deleted else os.rename(source, source + ".1")
    append(folder / "b.txt.log", values(1, 2, 0.5))
    assert run_rows(*job, checkpoint=tmp_path / "job.duckdb") == [(6.5,)]


def test_a_rotated_file_that_is_compressed_is_not_read_twice(tmp_path):
    source = Path(append(tmp_path / "a.log", values(1)))
    run_rows(VALUES, tmp_path, checkpoint=tmp_path / "job.duckdb")
    append(source, values(2))
    (tmp_path / "a.log.1.gz").write_bytes(gzip.compress(source.read_bytes()))
    source.unlink()
    assert run_rows(VALUES, tmp_path, checkpoint=tmp_path / "job.duckdb") == [(2,)]


@pytest.mark.parametrize("follow", [False, True])
@pytest.mark.parametrize("pattern", ["logs", "logs/e.log"])
@pytest.mark.parametrize("style", every(3, ["rename", "compress", "delaycompress"]))
@pytest.mark.slow
def test_logrotate_loses_and_repeats_nothing(tmp_path, style, pattern, follow):
    (tmp_path / "logs").mkdir()
    log, rng, count = append(tmp_path / "logs/e.log", values(0)), random.Random(style + pattern), 1
    job = {"sql": VALUES, "source": tmp_path / pattern, "checkpoint": tmp_path / "job.duckdb"}
    with ubik_duck.stream(**job, follow=True) if follow else contextlib.nullcontext([]) as stream:
        batches = iter(stream)
        assert (take(batches, 1) if follow else ubik_duck.stream(**job).rows()) == values(0)
        for rotations in (1, 1, 2, 0, 2, 1):
            first = count
            for turn in range(rotations + 1):
                more = rng.choice([0, 1, 40]) if turn < rotations == 1 else rng.choice([1, 40])
                append(log, values(*range(count, count := count + more)))
                if turn < rotations:
                    time.sleep(0.01)  # so that the files differ in their times of change
                    rotate(log, style)
            got = take(batches, count - first) if follow else ubik_duck.stream(**job).rows()
            assert got == values(*range(first, count))


@pytest.mark.parametrize("style", every(2, ["rename", "compress"]))
def test_a_log_that_was_empty_when_the_job_stopped_is_rotated(tmp_path, style):
    log, seen = append(tmp_path / "e.log", values(0)), []
    for v in (1, 2, 3):
        seen += run_rows(VALUES, log, checkpoint=tmp_path / "job.duckdb")
        time.sleep(0.01)
        rotate(append(log, values(v)), style)
    assert seen + run_rows(VALUES, log, checkpoint=tmp_path / "job.duckdb") == [(0,), (1,), (2,), (3,)]


def test_another_logs_rotations_are_left_alone(tmp_path):
    job = {"sql": VALUES, "source": append(tmp_path / "app1.log", values(1)), "checkpoint": tmp_path / "job.duckdb"}
    assert run_rows(**job) == [(1,)]
    rotate(job["source"], "rename")
    rotate(append(tmp_path / "app2.log", values(2)), "rename")
    assert run_rows(**job) == []


@pytest.mark.parametrize("moved_to", every(2, ["done/current.ndjson", "2026-01-01.ndjson"]))
def test_a_file_moved_within_the_source_is_not_read_twice(tmp_path, moved_to):
    (tmp_path / "done").mkdir()
    job = {"sql": VALUES, "source": tmp_path, "checkpoint": tmp_path / "job.duckdb"}
    source = append(tmp_path / "current.ndjson", values(1))
    assert run_rows(**job) == [(1,)]
    os.rename(source, tmp_path / moved_to)
    append(source, values(2))
    assert run_rows(**job) == [(2,)]
    Path(tmp_path, moved_to + ".gz").write_bytes(gzip.compress((tmp_path / moved_to).read_bytes()))
    (tmp_path / moved_to).unlink()
    assert run_rows(**job) == []


def test_a_link_that_is_pointed_elsewhere(tmp_path):
    link, seen = tmp_path / "current.log", []
    for v in (1, 2):
        link.unlink(missing_ok=True)
        link.symlink_to(append(tmp_path / f"r{v}.log", values(v)))
        seen += run_rows(VALUES, link, checkpoint=tmp_path / "job.duckdb")
    assert seen == [(1,), (2,)]


def test_replacement_under_a_running_job(tmp_path):
    source = append(tmp_path / "e.ndjson", values(1, 2))
    with ubik_duck.stream(VALUES, source, follow=True) as stream:
        take(stream, 2)
        os.replace(append(tmp_path / "draft", values(1, 5, 3)), source)
        refusal("SOURCE_CHANGED", next, stream)


def test_truncation_under_a_running_job(tmp_path):
    source = append(tmp_path / "e.ndjson", values(1, 2))
    with ubik_duck.stream(VALUES, source, follow=True) as stream:
        take(batches := iter(stream), 2)
        Path(source).write_text('{"v": 3}\n' * 5)
        refusal("SOURCE_CHANGED", next, batches)


def test_idle_timeout_closes_windows_for_good(tmp_path):
    source, job = append(tmp_path / "e.ndjson", [at(1)]), tmp_path / "job.duckdb"
    closing = {"idle_timeout": "100ms", "on_idle": "close"}
    assert run_rows(TENS + " LIMIT 1", source, follow=True, **closing) == [(0, 1)]
    with ubik_duck.stream(TENS, source, follow=True, checkpoint=job, **closing) as stream:
        assert take(batches := iter(stream), 1) == [{"s": 0, "n": 1}]
        append(source, [at(11)])
        assert take(batches, 1) == [{"s": 10, "n": 1}]
    append(source, [at(12), at(21)])
    with pytest.warns(UserWarning, match="idle_timeout"):
        assert run_rows(TENS, source, checkpoint=job, **closing) == [(10, 1), (20, 1)]


@pytest.mark.slow
def test_close_from_another_thread_ends_a_run(tmp_path):
    stream = ubik_duck.stream(
        TENS, append(tmp_path / "e.ndjson", [at(1), at(11)]), follow=True, to=tmp_path / "out.csv"
    )
    threading.Timer(1.5, stream.close).start()
    assert stream.run().rows_out == 1


@pytest.mark.long
def test_a_slow_consumer_holds_the_reader_back():
    drawn = []
    with ubik_duck.stream(VALUES, ({"v": drawn.append(v) or v} for v in range(10**9))) as stream:
        next(batches := iter(stream))
        threading.Event().wait(1)
        before = len(drawn)
        threading.Event().wait(0.3)
        assert len(drawn) == before
        assert len(next(batches))


@pytest.mark.parametrize("number", every(2, [signal.SIGINT, signal.SIGTERM]))
@pytest.mark.slow
def test_a_signal_commits_and_does_not_flush(tmp_path, number):
    source, job = append(tmp_path / "e.ndjson", [at(1), at(11)]), tmp_path / "job.duckdb"
    command = [*UBIK, "--from", source, TENS, "--follow", "--checkpoint", job, "--stats"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == '{"s":0,"n":1}\n'
        process.send_signal(number)
        out, err = process.communicate(timeout=20)
    assert (process.returncode, out, json.loads(err)["rows_in"]) == (128 + number, "", 2)
    assert run_rows(TENS, source, checkpoint=job) == [(10, 1)]


def test_stdin_is_live_and_a_closed_stdout_is_quiet():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*UBIK, "--from", "-", VALUES], text=True, bufsize=1, **pipes) as process:
        process.stdin.write('{"v": 1}\n')
        assert process.stdout.readline() == '{"v":1}\n'
        process.stdout.close()
        process.stdin.write('{"v": 2}\n')
        assert (process.wait(20), process.stderr.read()) == (0, "")


def test_history_holds_no_watermark_back_once_it_is_read(tmp_path):
    history, live = (
        append(tmp_path / "old.ndjson", [at(12), at(1), at(3)]),
        append(tmp_path / "new.ndjson", [at(15), at(21)]),
    )
    sql = TENS.replace("FROM e", "FROM (FROM history UNION ALL FROM live)")
    options = {"streams": {"history": {"source": history, "follow": False}, "live": live}, "follow": True}
    with ubik_duck.stream(sql, checkpoint=tmp_path / "job.duckdb", **options) as stream:
        assert take(batches := iter(stream), 2) == [{"s": 0, "n": 2}, {"s": 10, "n": 2}]
        append(live, [at(30)])
        assert take(batches, 1) == [{"s": 20, "n": 1}]
    append(history, [at(4)])
    refusal("LATE_ROW", list, ubik_duck.stream(sql, checkpoint=tmp_path / "job.duckdb", **options))


def test_a_stream_follows_only_if_its_job_does(tmp_path):
    streams = {"e": {"source": append(tmp_path / "e.ndjson", values(1)), "follow": True}}
    assert "follow=True" in refusal("USAGE", ubik_duck.stream, VALUES, streams=streams).hint
