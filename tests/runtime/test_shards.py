"""State that is split among shards. Ray is a stand-in here; test_ray.py has the real one.

`pytest --shards 3` runs any other test in the same way. The few that count rows in the checkpoint itself then fail.
"""

import contextlib
import itertools
import random
import shutil
import threading

import duckdb
import pytest
from crash import changing
from crash.harness import IN_ANY_ORDER, QUERIES, events
from support import append, assert_close, at, every, folded, oracle, query, read_ndjson, refusal, run_rows, wait_until
from support.jobs import Job

import ubik_duck
from ubik_duck.api.inspection import describe_job
from ubik_duck.api.repair import rewind
from ubik_duck.checkpoint import shard_files, store
from ubik_duck.formats import text

pytestmark = pytest.mark.usefixtures("inline_ray")
OPTIONS = {"watermark_delay": "2s", "on_error": "skip"}
ROWS = list(events(240, random.Random(7)))
TOTALS = "SELECT u % 20 AS b, count(*) AS n, sum(v)::BIGINT AS total FROM e GROUP BY b ORDER BY b"
JOINED = """SELECT x.k, window_start, count(*), count(y.id) FROM e x
    LEFT JOIN e y ON x.u = y.u AND y.ts > x.ts AND y.ts < x.ts + INTERVAL 30 SECOND
    GROUP BY x.k, TUMBLE(x.ts, INTERVAL 20 SECOND)"""
ALL = QUERIES | {"joined": JOINED}


def on(shards):
    return {"executor": "ray", "shards": shards} if shards else {}


class ShardedJob(Job):
    """A job whose source grows by some of ROWS for each run."""

    def __init__(self, folder, sql):
        super().__init__(folder, sql)
        self.checkpoint, self.sent = str(self.checkpoint), 0

    def stream(self, shards, more=0, **options):
        append(self.source, ROWS[self.sent : self.sent + more])
        self.sent += more
        return super().stream(**{"flush": self.sent >= len(ROWS)} | OPTIONS | on(shards) | options)

    def run(self, shards, more=0, **options):
        return [tuple(row.values()) for row in self.stream(shards, more, **options).rows()]

    def unbroken(self):
        return run_rows(self.sql, self.source, **OPTIONS)

    def shards(self):
        return sorted(self.folder.glob("job.duckdb.shards/*/*.duckdb"))

    def bytes(self):
        return {
            path: path.read_bytes() for path in self.folder.rglob("*.duckdb*") if path.suffix in (".duckdb", ".wal")
        }


@pytest.fixture
def job(tmp_path):
    return ShardedJob(tmp_path, TOTALS)


@pytest.mark.parametrize("name", every(11, ALL))
def test_results_their_order_and_late_rows_are_the_local_ones(tmp_path, monkeypatch, name):
    monkeypatch.setattr(text, "CHUNK_BYTES", 3000)
    source = append(tmp_path / "e.ndjson", ROWS)
    local, sharded = (run_rows(ALL[name], source, rejects=tmp_path / str(n), **OPTIONS, **on(n)) for n in (0, 3))
    assert_close(*((sorted(rows, key=repr) if name in IN_ANY_ORDER else rows) for rows in (sharded, local)))
    assert read_ndjson(tmp_path / "3") == read_ndjson(tmp_path / "0")


@pytest.mark.parametrize("name", every(11, reversed(ALL)))
@pytest.mark.long
def test_the_number_of_shards_changes_between_runs(tmp_path, name):
    job, got = ShardedJob(tmp_path, ALL[name]), []
    for shards in (2, 3, 0, 1, 2):
        got += job.run(shards, 48)
        assert len(job.shards()) == describe_job(job.checkpoint).get("shards", 0) == shards * (name != "rows")
    assert_close(*((sorted(rows, key=repr) if name in IN_ANY_ORDER else rows) for rows in (got, job.unbroken())))


@pytest.mark.parametrize("name", every(7, changing.QUERIES))
def test_changes_add_up_to_duckdbs_answer(tmp_path, name):
    job, con = ShardedJob(tmp_path, changing.QUERIES[name]), oracle()
    changes = [row for shards in (3, 0, 2) for row in job.run(shards, 80, emit="changes", batch_rows=45)]
    con.read_json(append(tmp_path / "good.ndjson", [row for row in ROWS if isinstance(row, dict)])).create("e")
    assert folded(changes) == sorted(query(con, job.sql), key=repr)


def test_each_key_is_in_one_shard_and_none_in_the_checkpoint(job):
    job.run(3, 200)
    keys = []
    for path in [job.checkpoint, *job.shards()]:
        with duckdb.connect(str(path), read_only=True) as con:
            ((table,),) = query(con, "SELECT table_name FROM duckdb_tables() WHERE table_name LIKE 'aggregate%'")
            keys.append(query(con, f"SELECT DISTINCT #1 FROM (SELECT COLUMNS('^__k') FROM ubik.{table})"))
    assert [bool(own) for own in keys] == [False, True, True, True]
    assert sorted(itertools.chain(*keys)) == [(key,) for key in range(20)]


@pytest.mark.parametrize(("name", "step"), every(27, itertools.product(("counts", "dedup", "joined"), range(1, 18, 2))))
def test_an_actor_is_lost_before_or_after_any_call(tmp_path, monkeypatch, inline_ray, name, step):
    job, calls, answer = ShardedJob(tmp_path, ALL[name]), itertools.count(), inline_ray.Actor.on_call
    lost = []

    def on_call(actor, method, *args):
        """Ray sends a call again if the actor dies before it has answered."""
        if len(lost) < 3 and next(calls) % 47 == 2 * step + len(lost):
            if step % 4 == 1:
                answer(actor, method, *args)
            actor.restart()
            lost.append(method)
        return answer(actor, method, *args)

    monkeypatch.setattr(inline_ray.Actor, "on_call", on_call)
    assert_close(job.run(2, len(ROWS), batch_rows=40), job.unbroken())
    assert lost


@pytest.mark.slow
def test_a_shard_that_is_always_lost_stops_the_job(job, monkeypatch, inline_ray):
    answer = inline_ray.Actor.on_call

    def on_call(actor, method, *args):
        if method == "run":
            actor.restart()
        return answer(actor, method, *args)

    with monkeypatch.context() as patch:
        patch.setattr(inline_ray.Actor, "on_call", on_call)
        assert "10 times" in refusal("RUNTIME_ERROR", job.run, 2, len(ROWS)).message
    assert job.run(2) == job.unbroken()


@contextlib.contextmanager
def failing_after_the_shards(monkeypatch, job):
    """They have the commit on disk, and the checkpoint never names it."""
    run = store.run

    def unless_it_counts_rows(con, sql):
        if sql.endswith("COMMIT") and f'"rows_in": {job.sent}' in sql:
            raise ZeroDivisionError
        return run(con, sql)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(store, "run", unless_it_counts_rows)
        yield


@pytest.mark.parametrize("then", every(3, [2, 3, 0]))
@pytest.mark.slow
def test_a_commit_that_only_the_shards_have_is_undone(job, monkeypatch, then):
    job.run(2, 100)
    before = query(ubik_duck.connect(), f"FROM ubik_state('{job.checkpoint}')")
    with failing_after_the_shards(monkeypatch, job):
        job.run(2, 100)
    assert all(path.with_suffix(".duckdb.wal").stat().st_size for path in job.shards())
    assert query(ubik_duck.connect(), f"FROM ubik_state('{job.checkpoint}')") == before
    assert job.run(then, 40) == job.unbroken()


def test_a_stale_actor_cannot_write(job):
    with job.stream(2, 100, emit="changes", batch_rows=10) as stream:
        batches = iter(stream)
        next(batches)
        shard_files.Fence(f"{job.checkpoint}.shards")  # as the next run does before all else
        before = {path: data for path, data in job.bytes().items() if ".shards" in str(path)}
        refusal("STATE_LOCKED", list, batches)
    assert {path: job.bytes()[path] for path in before} == before


@pytest.mark.parametrize("shards", every(2, [2, 0]))
@pytest.mark.parametrize(
    "harm", every(5, ["is missing", "is older", "is newer", "is a copy of another", "cannot be read"])
)
def test_a_wrong_shard_is_refused_before_anything_is_written(job, tmp_path_factory, harm, shards):
    job.run(2, 50)
    first, second = job.shards()
    old = {path: shutil.copy(path, tmp_path_factory.mktemp("old")) for path in (first, job.checkpoint)}
    job.run(2, 50)
    harms = {
        "is missing": first.unlink,
        "is older": lambda: shutil.copy(old[first], first),
        "is newer": lambda: shutil.copy(old[job.checkpoint], job.checkpoint),
        "is a copy of another": lambda: shutil.copy(second, first),
        "cannot be read": lambda: first.write_bytes(first.read_bytes()[:5000]),
    }
    harms[harm]()
    before = job.bytes()
    assert f"{first} {harm}" in refusal("CHECKPOINT_READ_FAILED", job.run, shards, 50).message
    assert job.bytes() == before


def test_storage_that_a_node_cannot_see_is_refused_before_anything_is_written(job, monkeypatch):
    monkeypatch.setattr(shard_files.Fence, "holds", False)
    assert "cannot see" in refusal("USAGE", job.run, 2, 50, to=job.folder / "out.ndjson").message
    assert [path.name for path in job.folder.iterdir()] == ["e.ndjson"]


@pytest.mark.slow
def test_evolve_adds_an_aggregate(job):
    job.run(3, 100)
    job.sql = TOTALS.replace("count(*) AS n", "count(*) AS n, max(v) AS most")
    job.run(3, 40, evolve=True)
    assert len(job.shards()) == 3
    assert job.run(3, 100) == job.unbroken()


def test_a_column_is_widened(tmp_path):
    source, sql = tmp_path / "e.ndjson", "SELECT k, sum(v) FROM e GROUP BY k ORDER BY k"
    options = {"checkpoint": tmp_path / "job.duckdb", **on(3)}
    run_rows(sql, append(source, [{"k": k, "v": 1} for k in range(9)]), flush=False, **options)
    append(source, [{"k": k / 2, "v": 0.5} for k in range(18)])
    assert run_rows(sql, source, **options) == [(k / 2, 0.5 if k % 2 else 1.5) for k in range(18)]


@pytest.mark.long
def test_a_running_job_and_a_stopped_one_are_read(job):
    job.sql = "SELECT u % 20 AS b, count(*) AS n FROM e GROUP BY b, TUMBLE(ts, INTERVAL 1 DAY)"
    job.run(3, 100)
    read, con = f"FROM ubik_state('{job.checkpoint}')", ubik_duck.connect()
    assert query(con, read) == job.unbroken()
    with job.stream(3, 100, follow=True) as stream:
        (thread := threading.Thread(target=list, args=[stream])).start()
        wait_until(lambda: stream.stats.rows_in == 200)
        assert query(con, read) == job.unbroken()
    thread.join()
    assert describe_job(job.checkpoint)["state_bytes"] > sum(path.stat().st_size for path in job.shards())


def test_rewind(tmp_path):
    source, sql = tmp_path / "e.ndjson", "SELECT k, count(*) FROM e GROUP BY k, TUMBLE(ts, INTERVAL 1 MINUTE)"
    options = {"checkpoint": tmp_path / "job.duckdb", "watermark_delay": "0s", **on(2)}
    append(source, [*(at(1, k=k) for k in range(6)), *[{"ts": "2036-01-01 00:00:00", "k": 9}] * 2])
    assert run_rows(sql, source, flush=False, **options) == [(k, 1) for k in range(6)]
    rewind(str(options["checkpoint"]))
    append(source, [at(second, k=k) for second in (2, 61) for k in range(6)])
    assert run_rows(sql, source, **options) == [*((k, 1) for k in range(6)), (9, 2)]


def test_explain_and_a_warning_say_what_is_not_split(job):
    job.sql = QUERIES["earliest"]
    assert "4, for over_1; not split: aggregate_1, over_2" in job.stream(4, 5).explain()
    for sql, executor in (("SELECT count(*) FROM e", "ray"), (TOTALS, "local")):
        with pytest.warns(UserWarning, match="shards has no effect"):
            run_rows(sql, job.source, executor=executor, shards=2)
