"""A file is known by its bytes, on whatever volume they are."""

import itertools
import os
import random
import shutil
import time

import pytest
from crash.rotating import rotate
from support import append, every, refusal, run_rows

import ubik_duck

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

VALUES = "SELECT v FROM e"


def put(path, numbers):
    time.sleep(0.005)  # so that the files differ in their times of change
    return append(path, [{"v": number} for number in numbers])


def copy_to_new_volume(folder, *, keeps_times=False, to=None, seed=0):
    """Every file gets another inode, in any order, and that may be the one that another file had."""
    rng, old = random.Random(seed), folder.rename(folder.with_name("old"))
    (to := to or folder).mkdir()
    files = {path.name: (path.read_bytes(), path.stat()) for path in old.iterdir()}
    if seed % 2:
        shutil.rmtree(old)
    for name in rng.sample(sorted(files), len(files)):
        data, status = files[name]
        time.sleep(0.005)
        (to / name).write_bytes(data)
        if keeps_times:
            os.utime(to / name, ns=(status.st_atime_ns, status.st_mtime_ns))
    shutil.rmtree(old, ignore_errors=True)


@pytest.fixture
def logs(tmp_path):
    (tmp_path / "logs").mkdir()
    return tmp_path / "logs"


@pytest.fixture
def resume(logs, tmp_path):
    def new_values(source=logs, **options):
        return [v for (v,) in run_rows(VALUES, source, checkpoint=tmp_path / "job.duckdb", flush=False, **options)]

    return new_values


HISTORIES = itertools.product(("rename", "compress", "delaycompress"), ("", "e.log", "e.log*", "*.log"), range(10))


@pytest.mark.parametrize(("style", "source", "seed"), every(120, HISTORIES))
def test_a_folder_is_copied_between_rotations(logs, resume, style, source, seed):
    rng, log, count = random.Random(f"{style}{source}{seed}"), logs / "e.log", 1
    options = {"watermark_per": rng.choice(["source", "file"])}
    put(log, [0])
    assert resume(logs / source, **options) == [0]
    for _ in range(4):
        first, steps = count, ["copy", *rng.choices(["rotate", "write"], k=rng.randrange(4))]
        for step in rng.sample(steps, len(steps)):
            if step == "copy":
                copy_to_new_volume(logs, keeps_times=rng.random() < 0.5, seed=rng.randrange(99))
                continue
            put(log, range(count, count := count + rng.choice([1, 40])))
            if step == "rotate":
                rotate(str(log), style, kept=4)
        if rng.random() < 0.3:
            options["evolve"], old, logs = True, logs, logs.with_name(logs.name + "2")
            copy_to_new_volume(old, to=logs)
            log = logs / "e.log"
        assert resume(logs / source, **options) == list(range(first, count))


def test_rotations_from_before_the_job_stay_unread(logs, resume):
    for v, name in enumerate(["e.log.2", "e.log.1", "e.log"]):
        put(logs / name, [v])
    assert resume(logs / "e.log") == [2]
    rotate(str(logs / "e.log"), "rename", kept=9)
    for seed in range(3):
        copy_to_new_volume(logs, seed=seed)
        assert resume(logs / "e.log") == []


@pytest.mark.parametrize("rows", [1, 40])
def test_rotations_that_keep_their_ending(logs, resume, rows):
    for turn in range(3):
        for age in range(turn, 0, -1):
            (logs / f"e.{age - 1}.log".replace(".0", "")).rename(logs / f"e.{age}.log")
        put(logs / "e.log", numbers := range(turn * rows, turn * rows + rows))
        copy_to_new_volume(logs, seed=turn)
        assert resume() == list(numbers)


def test_a_volume_that_is_empty_for_a_run(logs, resume, tmp_path):
    for v in range(3):
        put(logs / "e.log", [v])
        assert resume() == [v]
        rotate(str(logs / "e.log"), "delaycompress", kept=9)
    assert resume() == []
    away = logs.rename(tmp_path / "away")
    logs.mkdir()
    assert resume() == []
    shutil.copytree(away, logs, dirs_exist_ok=True, copy_function=shutil.copy)
    put(logs / "e.log", [3])
    assert resume() == [3]


def test_a_folder_is_swapped_under_a_running_job(logs, tmp_path):
    put(logs / "e.log.1", [0])
    put(logs / "e.log", [1])
    with ubik_duck.stream(VALUES, logs, follow=True) as stream:
        assert next(batches := iter(stream))["v"].to_pylist() == [0, 1]
        copy_to_new_volume(logs)
        put(logs / "e.log", [2])
        assert next(batches)["v"].to_pylist() == [2]


@pytest.mark.parametrize("rotations", [1, 2])
@pytest.mark.slow
def test_a_log_that_repeats_itself(logs, resume, rotations):
    log, times = put(logs / "e.log", [7]), itertools.count()
    os.utime(log, (0, next(times)))
    assert resume() == [7]
    for _ in range(3):
        held = [open(path) for path in logs.iterdir()]  # noqa: SIM115  (so that no inode is reused)
        for _ in range(rotations):
            rotate(str(log), "rename", kept=2)
            os.utime(put(log, [7]), (0, next(times)))  # too old to be a copy that awaits its log's truncation
        assert resume() == [7] * rotations
        for file in held:
            file.close()


@pytest.mark.parametrize(("rows", "is_seen_gone"), every(3, [(1, False), (1, True), (40, True)]))
def test_the_same_batch_under_a_new_name_counts_again(logs, resume, rows, is_seen_gone):
    for name in ("1.json", "11.json", "111.json"):
        put(logs / name, range(rows))
        assert resume() == list(range(rows))
        os.unlink(logs / name)
        if is_seen_gone:
            assert resume() == []


def test_a_copy_with_other_bytes_is_refused(logs, resume):
    put(logs / "e.log", [1, 2])
    resume()
    copy_to_new_volume(logs)
    (logs / "e.log").write_text('{"v": 1}\n{"v": 3}\n')
    refusal("SOURCE_CHANGED", resume)
