"""The files beside a checkpoint are open to those who may open the checkpoint."""

import os
import stat

import pytest
from crash.harness import wait_for
from support import append, every, run_rows

import ubik_duck
from ubik_duck.checkpoint import access

TOTALS = "SELECT k, sum(v) FROM e GROUP BY k"


@pytest.fixture
def job(tmp_path):
    source = append(tmp_path / "e.ndjson", [{"k": "a", "v": 1}])
    return {"sql": TOTALS, "source": source, "checkpoint": tmp_path / "state" / "job.duckdb"}


def readers(job):
    """Return who may read each file, by its last ending."""
    found = {}
    for path in job["checkpoint"].parent.rglob("*"):
        status = path.lstat()
        found.setdefault(path.suffix, set()).add((status.st_gid, stat.S_IMODE(status.st_mode) & 0o444))
    return found


def all_follow(job):
    status = job["checkpoint"].stat()
    return set.union(*readers(job).values()) == {(status.st_gid, status.st_mode & 0o444)}


@pytest.mark.parametrize("shards", every(2, [None, 2]))
@pytest.mark.slow
def test_at_the_start_and_while_it_runs(job, shards, request):
    if shards:
        request.getfixturevalue("inline_ray")
        job |= {"executor": "ray", "shards": shards}
    run_rows(**job, emit="updates")
    with ubik_duck.stream(**job, emit="updates", follow=True) as stream:
        batches = iter(stream)
        for mode in (0o600, 0o644, 0o640):
            os.chmod(job["checkpoint"], mode)
            os.chown(job["checkpoint"], -1, mode if os.geteuid() == 0 else -1)
            if mode == 0o600:
                append(job["source"], [{"k": "a", "v": 1}])
                next(batches)
                assert all_follow(job)
            wait_for(lambda: all_follow(job), 5, "the files follow the checkpoint")
        assert {".wal", ".lock", ".sock", ".tmp"} <= readers(job).keys()
    assert shards or readers(job).keys() == {".duckdb"}


def test_a_new_log_is_never_open_to_others(job, monkeypatch):
    run_rows(**job)
    os.chmod(job["checkpoint"], 0o600)
    monkeypatch.setattr(access, "follow", lambda checkpoint: None)
    log, sizes = job["checkpoint"].with_suffix(".duckdb.wal"), []
    with ubik_duck.stream(**job, follow=True) as stream:
        batches = iter(stream)
        for turn in range(5):  # DuckDB folds its log into the file, and removes it, every 4 MB
            append(job["source"], [{"k": f"{turn}{'x' * 1_000_000}", "v": 1}])
            next(batches)
            assert stat.S_IMODE(log.stat().st_mode) == 0o600
            sizes.append(log.stat().st_size)
    assert sizes != sorted(sizes)


def test_a_linked_spill_folder_is_left_alone(job, tmp_path):
    run_rows(**job)
    (shared := tmp_path / "shared").mkdir(0o755)
    other = append(shared / "other", [])
    job["checkpoint"].with_suffix(".duckdb.tmp").symlink_to(shared)
    os.chmod(job["checkpoint"], 0o600)
    before = os.stat(shared).st_mode, os.stat(other).st_mode
    run_rows(**job)
    assert (os.stat(shared).st_mode, os.stat(other).st_mode) == before
