"""A Delta table mirrors the result, exactly once, in types and partitions that its readers get back as they were."""

import contextlib
import os
import random
import shutil
import sys

import pyarrow as pa
import pytest
from crash import harness
from support import every, in_any_order, oracle, query, refusal
from support.delta import Delta
from support.jobs import LAST, ROWS, SUMS, TOP_TWO, UNKEYED, TableJob, spelled

import ubik_duck

deltalake = pytest.importorskip("deltalake")
polars = pytest.importorskip("polars")

UNPAID = f"{SUMS} HAVING s > 0"


class DeltaJob(TableJob):
    def __init__(self, folder, sql, s3=None, **options):
        super().__init__(folder, sql, Delta(folder / "out", s3), **options)

    def answer(self):
        """Return DuckDB's result through Arrow, as the table's rows come."""
        return query(oracle(), f"WITH e AS (FROM '{self.source}') FROM ({self.sql})")

    def files(self):
        return set(self.table.open().file_uris())


def before_next_file(monkeypatch, action, method="write"):
    """Between a delivery's proof and its commit. The lock is off, as on S3 or for another program."""
    from ubik_duck.connectors.storage import LocalStorage

    original, actions = getattr(LocalStorage, method), [action]

    def interrupted(*args):
        if actions:
            actions.pop()()
        return original(*args)

    monkeypatch.setattr(LocalStorage, method, interrupted)
    monkeypatch.setattr(LocalStorage, "locked", lambda self, to_write: contextlib.nullcontext())


@pytest.mark.parametrize(
    ("sql", "emit", "partition_by"),
    every(
        10,
        [
            (UNPAID, "updates", "k"),
            *((UNPAID, emit, None) for emit in ("updates", "final", "changes")),
            *((sql, "changes", None) for sql in (TOP_TWO, UNKEYED, LAST)),
            (LAST, "changes", "v"),
            (TOP_TWO, "final", "k"),
            ("SELECT sum(v) AS s FROM e HAVING s > 5", "updates", None),
        ],
    ),
)
def test_the_table_is_the_result_after_each_run(tmp_path, sql, emit, partition_by, small_deliveries):
    job = DeltaJob(tmp_path, sql, emit=emit, batch_rows=3, partition_by=partition_by)
    job.check(("a", 1), ("b", 1), (None, 5), ("c", 1))
    job.check(("a", -1), (None, -5), ("b", 3), ("d", -2))
    job.check(("a", 9), ("b", -4), ("c", -1))


@pytest.mark.long
@pytest.mark.parametrize("key", ["k", "k::VARCHAR", "DATE '2026-01-01' + k::INT", "make_timestamp(k * 333)"])
@pytest.mark.parametrize("shape", ["{key} AS g, sum(v) AS s FROM e GROUP BY g", "max({key}) AS g FROM e GROUP BY v"])
def test_random_changes_with_compactions_between(tmp_path, key, shape):
    job, rng = (
        DeltaJob(tmp_path, "SELECT " + shape.format(key=key), emit="changes", schema="k BIGINT"),
        random.Random(1),
    )
    for turn in range(7):
        near = rng.randrange(12)
        job.check(*((rng.choice([None, near, near + 1, near + 2]), rng.randrange(9)) for _ in range(4)))
        if turn % 3 == 2:
            job.table.open().optimize.compact()


@pytest.mark.long
@pytest.mark.parametrize("sql", [TOP_TWO, f"{UNPAID} ORDER BY s LIMIT 5", "SELECT k, v FROM e ORDER BY v"])
def test_a_result_that_is_given_anew_replaces_the_last(tmp_path, sql, small_deliveries):
    job = DeltaJob(tmp_path, sql)
    job.check(("a", 1), ("b", 2), ("c", 3))
    job.check(("a", -1), ("b", -2), ("c", -3))
    job.check(("d", 1))


@pytest.mark.long
def test_the_proof_outlasts_a_log_checkpoint_and_files_that_optimize_has_named(tmp_path):
    job = DeltaJob(tmp_path, "SELECT k, v, count(*) AS n FROM e GROUP BY ALL", emit="updates", partition_by="k")
    texts = TEXTS[:-1]  # deltalake does not shorten a folder's name
    for v in (1, 2):
        job.run(*((text, v) for text in texts))
    table = job.table.open()
    assert table.optimize.compact()["numFilesAdded"] == len(texts)
    table.create_checkpoint()
    for commit in sorted((tmp_path / "out/_delta_log").glob("*.json"))[:-1]:
        commit.unlink()
    job.check(*((text, 1) for text in texts))


def test_no_version_shows_part_of_a_commit(tmp_path, small_deliveries):
    job = DeltaJob(tmp_path, TOP_TWO, emit="changes")
    before, start = job.run(("a", 1), ("b", 2)), job.table.open().version()
    after, end = job.run(("a", 5), ("b", 7)), job.table.open().version()
    assert [in_any_order(job.table.rows(version)) for version in range(start, end + 1)] == [before, before, after]
    assert not os.listdir(tmp_path / "out/_ubik_staged")


@pytest.mark.long
def test_staged_rows_survive_a_vacuum_and_a_wider_type_and_are_missed_if_lost(tmp_path, small_deliveries):
    job = DeltaJob(tmp_path, UNKEYED, emit="changes", schema="v BIGINT")
    job.run(("a", 2), ("b", 3))
    with job.stream(("a", 2), ("b", 3), ("c", 7), ("d", 8), ("e", 9)) as stream:
        next(stream), next(stream)
    job.table.open().vacuum(0, dry_run=False, enforce_retention_duration=False, full=True)
    os.rename(tmp_path / "out/_ubik_staged", tmp_path / "away")
    assert "no longer has" in refusal("SINK_ERROR", job.run).message
    os.rename(tmp_path / "away", tmp_path / "out/_ubik_staged")
    assert job.run(("a", 0.5), schema="v DOUBLE") == [(4.5,), (6,), (7,), (8,), (9,)]


@pytest.mark.long
def test_a_change_reads_only_the_files_that_may_hold_its_keys(tmp_path, monkeypatch):
    from ubik_duck.connectors.storage import LocalStorage

    job, read, original = DeltaJob(tmp_path, SUMS, emit="updates"), [], LocalStorage.read
    job.run(("a", 1), ("c", 1))
    first = job.files()
    job.run(("m", 1), ("o", 1))
    second = job.files() - first
    monkeypatch.setattr(
        LocalStorage, "read", lambda self, path: read.append(f"{self.url}/{path}") or original(self, path)
    )
    job.check(("a", 1), ("z", 1))
    assert {path for path in read if path.endswith(".parquet")} == first
    assert job.files() & (first | second) == second


@pytest.mark.parametrize("moment", every(2, ["read", "write"]))
def test_optimize_and_vacuum_in_the_middle_of_a_delivery(tmp_path, monkeypatch, moment):
    job = DeltaJob(tmp_path, SUMS, emit="updates")
    job.run(("a", 1)), job.run(("b", 1))

    def tidy():
        assert job.table.open().optimize.compact()["numFilesRemoved"] == 2
        assert job.table.open().vacuum(0, dry_run=False, enforce_retention_duration=False, full=True)

    before_next_file(monkeypatch, tidy, moment)
    job.check(("a", 2))
    assert "OPTIMIZE" in [commit["operation"] for commit in job.table.open().history()]


@pytest.mark.parametrize("is_same_job", [True, False])
@pytest.mark.long
def test_of_two_writers_that_have_both_made_their_proof_one_commits(tmp_path, monkeypatch, is_same_job):
    job, rival = DeltaJob(tmp_path, ROWS), tmp_path / "rival.duckdb"
    if is_same_job:
        job.run(("a", 1))
        shutil.copy(tmp_path / "job.duckdb", rival)
    before_next_file(monkeypatch, lambda: job.run(checkpoint=rival))
    if is_same_job:
        job.run(("b", 2))
    else:
        refusal("SINK_ERROR", job.run, ("a", 1), ("b", 2))
    assert job.table.current() == [("a", 1), ("b", 2)]


@pytest.mark.long
def test_rows_deleted_on_purpose_can_be_accepted(tmp_path):
    job = DeltaJob(tmp_path, ROWS, partition_by="k")
    job.run(("a", 1), ("b", 2))
    job.table.open().delete("v = 1")
    exec(refusal("SINK_ERROR", job.run, ("c", 3)).hint.split("in Python: ")[1])
    assert job.run() == [("b", 2), ("c", 3)]


@pytest.mark.long
def test_what_the_job_did_not_write_is_left_alone(tmp_path):
    job = DeltaJob(tmp_path, ROWS)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/notes.txt").touch()
    assert "did not write" in refusal("SINK_ERROR", job.run, ("a", 1)).message
    deltalake.write_deltalake(job.table.uri, pa.table({"k": ["x"], "v": [7]}))
    assert "did not write" in refusal("SINK_ERROR", job.run).message
    job.table.open().delete()
    job.table.open().alter.add_constraint({"positive": "v > 0"})
    assert "constraints" in refusal("SINK_ERROR", job.run).message
    job.table.open().alter.drop_constraint("positive")
    assert job.run() == [("a", 1)]


VALUES = [
    "true", "(-128)::TINYINT", "255::UTINYINT", "65535::USMALLINT", "4294967295::UINTEGER", "(-9223372036854775808)::BIGINT",
    "18446744073709551615::UBIGINT", f"-{'9' * 38}::HUGEINT", f"'{2**128 - 1}'::UHUGEINT", f"'{10**50}'::BIGNUM",
    "'nan'::FLOAT", "'-inf'::DOUBLE", "-1.5::DECIMAL(3,1)", f"0.{'1' * 37}::DECIMAL(38,37)", "'é\"'", "repeat('x', 999)",
    r"'\x00\xFF'::BLOB", "'0101'::BIT", "'00000000-0000-0000-0000-000000000001'::UUID", "'b'::ENUM('b', 'a')",
    """'{"a": 1}'::JSON""", "DATE '0001-01-01'", "DATE '2026-02-03'", "TIME '01:02:03.456789'", "'01:02:03+05'::TIMETZ",
    "'01:02:03.123456789'::TIME_NS", "INTERVAL '1 month 2 days 3 microseconds'", "TIMESTAMP '1969-12-31 23:59:59.999999'",
    "'2026-01-01 01:02:03'::TIMESTAMP_S", "'2026-01-01 01:02:03.456'::TIMESTAMP_MS",
    "'2026-01-01 01:02:03.123456789'::TIMESTAMP_NS", "TIMESTAMPTZ '2026-01-01 01:02:03.456789+05'",
    "[1, NULL]::UBIGINT[]", "[1, 2]::INTEGER[2]", "{'a b': [TIME '01:02:03'], 'c': {'d': TIMESTAMP '2026-01-01'}}",
    "MAP {'a': 255::UTINYINT}", "(1, 'a')", "[{'a': 1::HUGEINT}]",
]  # fmt: skip


@pytest.mark.parametrize(
    "values", every(2, [(VALUES,), (["'infinity'::DATE", "'-infinity'::TIMESTAMP", "DATE '12000-01-01'"],)])
)
@pytest.mark.slow
def test_every_value_comes_back_and_is_found_by_its_delete(tmp_path, values):
    columns = ", ".join(f"CASE WHEN max(v) > 0 THEN [{sql}] END[1] AS x{i}" for i, sql in enumerate(values))
    job, con = DeltaJob(tmp_path, f"SELECT count(*) AS n, {columns} FROM e GROUP BY k", emit="changes"), oracle()
    job.stream(("a", 1), ("b", 1), ("c", 0)).run()
    job.stream(("a", 1), ("c", 0)).run()
    expected = con.sql(f"WITH e AS (FROM '{job.source}') {job.sql}")
    as_text = ", ".join(f"#{i}::{kind}::VARCHAR" for i, kind in enumerate(expected.types, 1))
    for table in (job.table.arrow(), job.table.polars().to_arrow()):
        assert in_any_order(con.from_arrow(table).project(as_text).fetchall()) == in_any_order(
            expected.project(as_text).fetchall()
        )


@pytest.mark.long
def test_odd_names(tmp_path):
    names = ["a b", "x.y", 'q"`', "é/=%", "rowid", "file", "count_star()"]
    quoted = ", ".join('{} AS "{}"'.format("sum(v)::BIGINT", name.replace('"', '""')) for name in names)
    job = DeltaJob(
        tmp_path, f"SELECT k, {quoted}, 1 AS k FROM e GROUP BY 1", emit="updates", partition_by=["É/=%".lower(), "K"]
    )
    job.stream(("a", 1), ("b", 2)).run()
    job.stream(("a", 2)).run()
    frame = job.table.polars()
    assert frame.columns == ["k", *names, "k_1"]
    assert sorted(frame.rows()) == [("a", *[3] * 7, 1), ("b", *[2] * 7, 1)]


@pytest.mark.parametrize(
    ("select", "partition_by", "code", "words"),
    [
        ("union_value(a := v) AS u", None, "NOT_SUPPORTED", "cannot hold u"),
        ("[v::VARIANT] AS u", None, "NOT_SUPPORTED", "cannot hold u"),
        ('k AS "é", v AS "É"', None, "NOT_SUPPORTED", "only by case"),
        ("k, v", "day", "USAGE", "not a column"),
        ("k, v", ["k", "v"], "USAGE", "no column"),
        ("k, v / 2 AS half", "half", "NOT_SUPPORTED", "partitioned by half"),
    ],
)
def test_refused_at_plan_time(tmp_path, select, partition_by, code, words):
    job = DeltaJob(tmp_path, f"SELECT {select} FROM e", partition_by=partition_by)
    assert words in refusal(code, lambda: job.stream(("a", 1)).explain()).message
    assert not (tmp_path / "out").exists()


def test_bad_addresses_and_a_missing_extra(tmp_path, monkeypatch):
    job = DeltaJob(tmp_path, ROWS)
    for place in ("", "s3://", "gs://lake/t", "s3://me:hunter2@lake/t", f"{tmp_path}/a%41"):
        assert "hunter2" not in str(refusal("USAGE", job.run, ("a", 1), to=f"delta://{place}"))
    monkeypatch.setitem(sys.modules, "deltalake", None)
    assert "[delta]" in refusal("USAGE", job.run).hint


def check_it_is_no_source(job):
    job.run(("a", 1))
    assert "is a Delta table" in refusal("SOURCE_ERROR", ubik_duck.stream, "FROM e", job.table.uri).message
    assert ubik_duck.stream("FROM e", job.table.polars()).rows() == [{"k": "a", "s": 1}]


def test_a_table_is_not_read_as_a_folder_of_files(tmp_path):
    check_it_is_no_source(DeltaJob(tmp_path, SUMS))


@pytest.mark.long
def test_an_odd_folder(tmp_path):
    (folder := tmp_path / "a b#é'=%").mkdir()
    job = DeltaJob(folder, SUMS, emit="updates")
    assert job.run(("a", 1)) + job.run(("a", 1)) == [("a", 1), ("a", 2)]


TEXTS = ["a/b", "..", ".", "../../x", "%41", "100%", "a=b", None, "é 日本", " ", "a\\b\n", "?#*:+", "null", "x" * 300]


def check_texts_as_partitions(job):
    job.check(*((text, 1) for text in TEXTS))
    job.check(*((text, 2) for text in TEXTS))
    assert in_any_order(job.table.polars().rows()) == in_any_order(job.answer())


def test_partition_values_stay_text(tmp_path):
    job = DeltaJob(tmp_path, SUMS, emit="updates", partition_by="k")
    check_texts_as_partitions(job)
    assert {path.parent.parent for path in tmp_path.rglob("*.parquet")} == {tmp_path / "out"}
    assert "partitioned by k, not by nothing" in refusal("SINK_ERROR", job.run, partition_by=None).message


@pytest.mark.long
def test_an_empty_partition_value_is_null(tmp_path):
    job = DeltaJob(tmp_path, "SELECT min(k) AS k, count(*) AS n FROM e GROUP BY v", emit="changes", partition_by="k")
    job.run(("", 1), (None, 2), ("a", 3))
    assert job.run(("", 1)) == [("a", 1), (None, 1), (None, 2)]


@pytest.mark.long
@pytest.mark.parametrize(
    "key", ["v > 1", "-v", "DATE '0999-01-01' + v::INT", "make_timestamp(v * 1001)", "to_timestamp(v / 8)"]
)
def test_partitions_of_other_types(tmp_path, key):
    job = DeltaJob(tmp_path, f"SELECT {key} AS p, count(*) AS n FROM e GROUP BY p", emit="updates", partition_by="p")
    job.check(("a", 1), ("a", 2), ("a", None))
    job.check(("a", 1), ("a", None))
    assert sorted(job.table.polars().rows(), key=spelled) == sorted(job.answer(), key=spelled)


@pytest.mark.long
def test_readers_that_skip_files_by_statistics_miss_no_row(tmp_path):
    select = "repeat(k, v) AS t, v, v / 2 AS half, make_timestamp(v * 1001) AS ts, to_timestamp(v / 1000000) AS tz, v > 1 AS b"
    job = DeltaJob(tmp_path, f"SELECT {select} FROM e")
    job.run(("a", 1), ("b", 2)), job.run(("c", 777)), job.run((None, None))
    for row in job.table.polars().drop_nulls().iter_rows(named=True):
        for name, value in row.items():
            assert len(polars.scan_delta(job.table.uri).filter(polars.col(name) == value).collect()), name
            assert job.table.open().to_pyarrow_dataset().count_rows(pa.compute.field(name) == value), name


@pytest.mark.long
@pytest.mark.parametrize("sql", [ROWS, SUMS])
def test_earlier_rows_follow_a_wider_type(tmp_path, sql):
    job = DeltaJob(tmp_path, sql, partition_by="k")
    job.run(("a", 1), ("b", 2))
    job.table.open().alter.set_table_properties({"delta.checkpointInterval": "7"})
    identity = job.table.open().metadata().id
    job.check(("a", 0.5), schema="v DOUBLE")
    assert job.table.arrow().schema.types[1] == pa.float64()
    metadata = job.table.open().metadata()
    assert (metadata.id, metadata.configuration) == (identity, {"delta.checkpointInterval": "7"})


@pytest.mark.long
def test_a_column_that_was_only_null_becomes_a_timestamp(tmp_path):
    job = DeltaJob(tmp_path, ROWS)
    job.run(("a", None))
    assert [str(v) for _, v in job.run(("b", "2026-01-01 01:02:03"))] == ["None", "2026-01-01 01:02:03"]


def test_evolve_adds_columns_and_keeps_those_that_were_dropped(tmp_path):
    job = DeltaJob(tmp_path, ROWS)
    job.run(("a", 1))
    job.sql = "SELECT ts, k FROM e"
    rows = job.run(("b", 2), evolve=True)
    assert list(map(spelled, rows)) == [["a", "1", "None"], ["b", "None", "2026-01-01 00:00:20"]]


@pytest.mark.long
def test_a_result_with_no_rows_makes_its_table(tmp_path):
    job = DeltaJob(tmp_path, f"{ROWS} WHERE v > 5")
    assert job.run(("a", 1)) == [] and job.table.arrow().column_names == ["k", "v"]
    assert job.run(("b", 6)) == [("b", 6)]


@pytest.mark.long
def test_a_commit_that_a_power_cut_left_empty_is_made_again(tmp_path, monkeypatch):
    job = DeltaJob(tmp_path, ROWS)
    job.run(("a", 1))
    with monkeypatch.context() as patch:
        patch.setattr("ubik_duck.connectors.delta.log.Log.sync", lambda *args: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            job.run(("b", 2))
    max((tmp_path / "out/_delta_log").glob("*.json")).write_text("")
    job.check()


@pytest.mark.long
@pytest.mark.parametrize("sql", [SUMS, UNKEYED])
def test_kills(tmp_path, sql):
    job, rng = DeltaJob(tmp_path, sql), random.Random(0)
    args = ["--from", job.source, sql, "--checkpoint", "job.duckdb", "--to", job.table.to, "--emit", "changes"]
    for step in range(2, 14, 2):
        job.stream(*((rng.choice("abcde"), rng.randrange(9)) for _ in range(5))).close()
        assert harness.run(args, tmp_path, step=step // 2 + 1, delivery_rows=3)
    harness.run(args, tmp_path, delivery_rows=3)
    assert sorted(job.table.rows(), key=spelled) == sorted(job.answer(), key=spelled)


@pytest.mark.long
@pytest.mark.xdist_group("s3")
class TestOnS3:
    def test_partition_values_stay_text(self, tmp_path, s3):
        check_texts_as_partitions(DeltaJob(tmp_path, SUMS, s3, emit="updates", partition_by="k"))

    def test_a_table_is_not_read_as_a_folder_of_objects(self, tmp_path, s3):
        check_it_is_no_source(DeltaJob(tmp_path, SUMS, s3))

    def test_a_missing_bucket(self, tmp_path, s3):
        job = DeltaJob(tmp_path, ROWS, to="delta://s3://no-such-bucket/t")
        assert "no bucket no-such-bucket" in refusal("SINK_ERROR", job.run, ("a", 1)).message

    def test_missing_rights(self, tmp_path, s3, monkeypatch):
        from scripts.s3_server import READER_KEY, READER_SECRET

        job = DeltaJob(tmp_path, ROWS, s3)
        for secret in (READER_SECRET, "hunter2-is-wrong", READER_SECRET):
            with monkeypatch.context() as patch:
                patch.setenv("AWS_ACCESS_KEY_ID", READER_KEY)
                patch.setenv("AWS_SECRET_ACCESS_KEY", secret)
                error = refusal("SINK_ERROR", job.run, ("a", 1))
            assert "is denied" in error.message and "hunter2" not in str(error)
            job.check()

    @pytest.mark.parametrize("moment", ["stamp", "read", "write"])
    def test_a_restart_of_the_server(self, tmp_path, s3, monkeypatch, moment):
        from ubik_duck.connectors.retry import Outage
        from ubik_duck.connectors.storage import S3Storage

        job, original, outages = DeltaJob(tmp_path, SUMS, s3, emit="updates"), getattr(S3Storage, moment), []
        job.run(("a", 1))

        def killing(*args):
            if not outages:
                s3.kill()
            return original(*args)

        def restart(outage, error, tried):
            if not outages:
                s3.start()
            outages.append(error.message)

        monkeypatch.setattr(S3Storage, moment, killing)
        monkeypatch.setattr(Outage, "_note", restart)
        monkeypatch.setattr("ubik_duck.connectors.delta.sink.DeltaSink.patience", 120)
        try:
            job.check(("a", 2), ("b", 3))
        finally:
            if s3.process.poll() is not None:
                s3.start()
        assert "cannot be reached" in outages[0]
