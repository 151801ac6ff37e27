"""A commit costs what it changes, however many files the job has read."""

import json
import os
import random
from dataclasses import replace

import pytest
from support import append, at, run_rows

import ubik_duck
from ubik_duck.api.inspection import describe_job
from ubik_duck.checkpoint.clock import PartitionState
from ubik_duck.checkpoint.journal import Journal
from ubik_duck.checkpoint.lock import Lock, running_status
from ubik_duck.checkpoint.progress import Progress, StreamProgress

VALUES = "SELECT v FROM e"


def test_what_is_recorded_reads_back(tmp_path):
    rng, journal, lock = random.Random(1), Journal(), Lock(path := str(tmp_path / "job.duckdb"))
    progress = Progress({key: StreamProgress(key, {}) for key in ("", "b")})
    for step in range(400):
        stream = progress.streams[rng.choice(["", "b"])]
        keys = rng.sample(range(60), rng.choice([0, 1, 1, 1, 20]))
        if rng.random() < 0.03:
            stream.position = dict(list(stream.position.items())[1:])
        stream.position |= {str(key): {"offset": rng.randrange(3)} for key in keys}
        tracks, lines = {key: PartitionState(step) for key in keys}, {str(key): step for key in keys}
        stream.clock = replace(
            stream.clock, partitions=stream.clock.partitions | tracks, next_lines=stream.clock.next_lines | lines
        )
        before, (journal, text) = journal, journal.record(progress)
        assert journal is before or journal.pages[:-1] in (before.pages, ())
        assert journal.written <= 2 * 2 * 3 * 60
        lock.publish(journal.pages, text)
        pages, status = running_status(path)
        assert status == json.loads(text)
        assert Journal.of(pages).completed(Progress.from_record(status)) == progress
    lock.release()


@pytest.mark.parametrize("per", ["source", pytest.param("file", marks=pytest.mark.long)])
def test_files_that_have_gone_cost_nothing(tmp_path, monkeypatch, per):
    (logs := tmp_path / "logs").mkdir()
    job = {"sql": VALUES, "source": logs, "checkpoint": tmp_path / "job.duckdb", "watermark_per": per}
    gone = [append(logs / f"{v}.ndjson", [at(1, v=v)]) for v in range(300)]
    log = append(logs / "last.ndjson", [at(1, v=300)])
    assert len(run_rows(**job)) == 301
    for path in gone:
        os.unlink(path)
    with ubik_duck.stream(**job, follow=True) as stream:
        batches, written, looked_at = iter(stream), [], []

        def commit(path, v):
            append(path, [at(1, v=v)])
            assert next(batches)["v"].to_pylist() == [v]
            return os.path.getsize(tmp_path / "job.duckdb.wal")

        start = commit(log, 301)
        pwrite, stat = os.pwrite, os.stat
        monkeypatch.setattr(os, "pwrite", lambda to, data, at: written.append(len(data)) or pwrite(to, data, at))
        monkeypatch.setattr(os, "stat", lambda path, **how: looked_at.append(path) or stat(path, **how))
        commit(log, 302)
        assert 0 < commit(logs / "new.ndjson", 303) - start < 20_000
        assert max(written) < 5000 and len(set(gone) & set(looked_at)) <= 1  # whose inode the new file may have
        seen = describe_job(str(job["checkpoint"]))
        assert (seen["running"], seen["backlog"], len(seen["position"])) == (True, 0, 302)
    append(gone[7], [at(1, v=7), "{broken"])
    with pytest.raises(ubik_duck.UbikError, match=r"7\.ndjson.* line 2"):
        run_rows(**job)
