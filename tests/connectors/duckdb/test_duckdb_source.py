"""A DuckDB table as a source, against the same query in its own file."""

import contextlib
import subprocess
import sys

import duckdb
import pytest
from support import refusal, run_rows
from support.jobs import OutTable

import ubik_duck
from ubik_duck.connectors.duckdb import source

SUMS = "SELECT k, sum(v) AS s, count(*) AS n FROM t GROUP BY k"
ROWS = "CREATE TABLE t (k VARCHAR, v INTEGER, other INTEGER); INSERT INTO t (k, v) VALUES ('a', 1), ('a', 1), (NULL, 2)"
long = pytest.mark.long


class Reader:
    """A user's database, and a job that reads it."""

    def __init__(self, folder, sql=SUMS, setup=ROWS, table="t", out="out.duckdb"):
        self.db, self.out, self.sql = OutTable(folder / "shop.duckdb"), OutTable(folder / out), sql
        self.source = f"duckdb://{self.db.path}/{table}"
        self.options = {"checkpoint": folder / "job.duckdb", "to": self.out.to}
        self.db.run(setup)

    def stream(self, **options):
        return ubik_duck.stream(self.sql, self.source, **self.options | options)

    def is_right(self):
        as_text = "SELECT COLUMNS(*)::VARCHAR, typeof(COLUMNS(*)) FROM ({}) ORDER BY ALL".format
        return self.out.run(as_text("FROM out")) == self.db.run(as_text(self.sql))

    def check(self, change="SELECT 1", **options):
        self.db.run(change)
        (stream := self.stream(**options)).run()
        assert self.is_right()
        return stream.stats


def is_locked(path):
    opening = [
        sys.executable,
        "-c",
        "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'r+'), fcntl.LOCK_EX | fcntl.LOCK_NB)",
        path,
    ]
    return subprocess.run(opening, capture_output=True).returncode != 0


@pytest.mark.parametrize(
    "out", ["shop.duckdb", pytest.param("out.duckdb", marks=long), pytest.param("job.duckdb", marks=long)]
)
@pytest.mark.slow
def test_each_run_gives_what_differs(tmp_path, out):
    job = Reader(tmp_path, out=out)
    assert job.check().rows_in == 3
    assert job.check("UPDATE t SET other = 5").rows_in == 3
    job.check("DELETE FROM t WHERE rowid = 0; INSERT INTO t VALUES ('b', 7, 0)", batch_rows=1)
    job.check("TRUNCATE t")
    job.check("CREATE OR REPLACE TABLE t AS SELECT 4 AS v, 'z' AS k")


def test_the_file_is_left_as_it_was_and_not_opened_again(tmp_path, monkeypatch):
    job = Reader(tmp_path)
    before = job.db.path.read_bytes()
    monkeypatch.setattr(source, "_SETTLED_SECONDS", -1)
    job.stream().run()
    assert job.db.path.read_bytes() == before
    monkeypatch.setattr(source.DuckSource, "_look", None)
    job.stream().run()


@long
def test_types_are_kept(tmp_path):
    values = """170141183460469231731687303715884105727::HUGEINT h, uuid() u, INTERVAL '1 month 3 days' i, 'b'::ENUM('b', 'a') e,
        1.50::DECIMAL(9,2) d, {'x': [1, NULL]} s, MAP {1: 'a'} m, [1, 2]::INTEGER[2] a, '101'::BIT b, '\\xff'::BLOB bl,
        '{"a": 1}'::JSON j, TIMETZ '10:00:00+02' tt, TIMESTAMP_NS '2026-01-01 00:00:00.123456789' ns, 'nan'::FLOAT f,
        'infinity'::DATE dt, 255::UTINYINT "odd ""name" """
    job = Reader(tmp_path, "FROM t", f"CREATE TABLE t AS SELECT {values} FROM range(2)")
    job.check()
    job.check("UPDATE t SET d = 2 WHERE rowid = 0; INSERT INTO t (h) VALUES (1)")


@long
def test_a_view_over_another_file(tmp_path):
    (csv := tmp_path / "rows.csv").write_text("k,v\na,1\n")
    setup = f"CREATE SCHEMA s; CREATE VIEW s.w AS FROM '{csv}'; CREATE VIEW t AS FROM shop.s.w"
    job = Reader(tmp_path, setup=setup)
    job.check()
    csv.write_text("k,v\nb,2\n")
    job.stream().run()
    assert job.is_right()
    assert run_rows("FROM t", f"duckdb://{job.db.path}/s.w") == [("b", 2)]


@long
def test_read_once_and_as_a_lookup(tmp_path):
    job = Reader(tmp_path)
    assert run_rows(f"FROM '{job.source}'", None) == job.db.run("FROM t")
    assert run_rows("SELECT count(*) FROM t", job.source) == [(3,)]
    assert run_rows("SELECT v FROM e JOIN t USING (k)", [{"k": "a"}], tables={"t": job.source}) == [(1,), (1,)]


@long
def test_follows_a_file_that_this_process_writes(tmp_path):
    job = Reader(tmp_path, out="shop.duckdb")
    with duckdb.connect(job.db.path) as con, job.stream(follow=True) as stream:
        steps = filter(None, stream._live())
        next(steps)
        for change in ("UPDATE t SET v = v + 1", "DELETE FROM t WHERE k = 'a'"):
            con.execute(change)
            next(steps)
            assert job.is_right()
        assert is_locked(job.db.path)


def test_a_reader_in_this_process_keeps_its_lock(tmp_path):
    job = Reader(tmp_path)
    with duckdb.connect(job.db.path, read_only=True):
        assert len(run_rows("FROM t", job.source)) == 3
        assert is_locked(job.db.path)
    assert not is_locked(job.db.path)


@contextlib.contextmanager
def written_elsewhere(path, change):
    """Have another process make a change, and keep the file until its stdin is closed."""
    code = "import duckdb, sys; c = duckdb.connect(sys.argv[1]); c.execute(sys.argv[2]); print(flush=True); sys.stdin.read()"
    with subprocess.Popen(
        [sys.executable, "-c", code, path, change], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as owner:
        assert owner.stdout.readline()
        yield


@long
def test_waits_for_the_owner(tmp_path, monkeypatch):
    job = Reader(tmp_path)
    with job.stream(follow=True) as stream:
        steps = stream._live()
        next(filter(None, steps))
        with written_elsewhere(job.db.path, "UPDATE t SET v = 9"):
            assert not any(next(steps) for _ in range(5))
        next(filter(None, steps))
    assert job.is_right()
    monkeypatch.setattr(source.DuckSource, "patience", 0.1)
    with written_elsewhere(job.db.path, "UPDATE t SET v = 8"):
        assert "locked" in refusal("SOURCE_ERROR", lambda: job.stream().run()).message


@long
def test_refusals(tmp_path):
    job = Reader(tmp_path, setup=f"{ROWS}; CREATE TABLE c (k VARCHAR COLLATE nocase, v VARIANT)")
    assert "c, t" in refusal("SOURCE_ERROR", run_rows, "FROM t", f"{job.source}x").hint
    refusal("SOURCE_ERROR", run_rows, "FROM t", f"duckdb://{tmp_path}/none.duckdb/t")
    refusal("USAGE", run_rows, "FROM t", f"duckdb://{job.db.path}")
    refusal("USAGE", job.stream, checkpoint=job.db.path)
    for column in "kv":
        refusal("NOT_SUPPORTED", run_rows, f"SELECT {column} FROM t", f"duckdb://{job.db.path}/c")
    with duckdb.connect() as con:
        con.execute(f"ATTACH '{job.db.path}'")
        assert "DETACH" in refusal("SOURCE_ERROR", job.stream).hint
        assert is_locked(job.db.path)
    job.check()
    assert "column v" in refusal("SOURCE_CHANGED", job.check, "ALTER TABLE t DROP v").message


@long
def test_a_column_that_widens_is_read_again(tmp_path):
    job = Reader(tmp_path, "SELECT k, count(v) AS n FROM t GROUP BY k")
    job.check()
    with pytest.warns(UserWarning, match="is now BIGINT"):
        job.check("ALTER TABLE t ALTER v TYPE BIGINT; INSERT INTO t VALUES ('b', 2 ** 40, 0)", batch_rows=1)
