"""A checkpointed run gives its open results as provisional, and the next one replaces them."""

import os
import random

import duckdb
import pytest
from support import append, at, every, read_ndjson, refusal, run_rows, sinks
from support.jobs import LAST, SUMS, TOP_TWO, UNPAID, Job, OutTable, TableJob, follow_until
from support.postgres import PostgresTable
from support.suites import cron
from support.suites.changes import LAYERS
from support.suites.joins import one_shot

import ubik_duck
from ubik_duck.runtime.delivery import Deliverer

MINUTES = "SELECT minute(window_start) AS m, count(*) AS n FROM e GROUP BY TUMBLE(ts, INTERVAL 1 MINUTE)"
BY_MINUTE = "SELECT TUMBLE(ts, INTERVAL 1 MINUTE) AS w, count(*) AS n FROM e GROUP BY w"
NEAR = "a.k = b.k AND b.ts BETWEEN a.ts AND a.ts + INTERVAL 10 SECOND"
# Each gives k, g and v, and has results that wait for a watermark.
WAITING = [
    "SELECT k, g, sum(v)::BIGINT AS v FROM e GROUP BY k, g, TUMBLE(ts, INTERVAL 20 SECOND)",
    f"SELECT a.k, a.g, b.v FROM a LEFT JOIN b ON {NEAR}",
    f"SELECT k, g, v FROM a ANTI JOIN b ON {NEAR}",
    "SELECT k, g, lead(v) OVER (PARTITION BY k ORDER BY ts, id) AS v FROM e",
]
KEYED = [
    "SELECT TUMBLE(ts, INTERVAL 20 SECOND) AS w, k, count(*) AS n FROM e GROUP BY k, w HAVING n % 3 > 0",
    f"SELECT a.g, count(*) AS n FROM a ANTI JOIN b ON {NEAR} GROUP BY a.g",
    "SELECT k, g, sum(v)::BIGINT AS due FROM e GROUP BY k, g HAVING due > 0",
    "SELECT k, sum(v)::BIGINT AS s FROM e GROUP BY k ORDER BY s DESC, k LIMIT 2",
    "SELECT k, v FROM e QUALIFY row_number() OVER (PARTITION BY k ORDER BY id DESC) = 1",
]


def check(sql, sink, folder, seed):
    rng = random.Random(f"{sql} {seed}")
    options = {"watermark_delay": f"{cron.DISORDER}s", "batch_rows": 13} if seed % 2 else {}
    odd_times = ["2036-01-01 00:00:00"] if "TUMBLE" in sql else [None]
    cron.check_runs(sql, one_shot(sql), sink, folder, rng, odd_times=odd_times, **options)


@pytest.mark.parametrize("seed", every(21, range(60)))
def test_any_query_into_any_local_sink(seed, tmp_path):
    rng = random.Random(seed)
    sql = rng.choice(WAITING)
    for layer in rng.sample(LAYERS, rng.randrange(3)):
        sql = layer.format(sql)
    check(sql, rng.choice(sinks.LOCAL)(tmp_path), tmp_path, seed)


@pytest.mark.parametrize(("sql", "seed"), every(18, [(sql, seed) for sql in WAITING + KEYED for seed in (1, 2)]))
@pytest.mark.slow
def test_into_delta(sql, seed, tmp_path):
    check(sql, sinks.DeltaTable(tmp_path), tmp_path, seed)


@pytest.mark.xdist_group("postgres")
@pytest.mark.parametrize(("sql", "seed"), every(18, [(sql, seed) for sql in WAITING + KEYED for seed in (1, 2)]))
def test_into_postgres(sql, seed, tmp_path, postgres):
    check(sql, sinks.Postgres(PostgresTable(postgres)), tmp_path, seed)


@pytest.mark.long
@pytest.mark.xdist_group("kafka")
@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("sql", KEYED)
def test_into_a_topic_with_keys(sql, seed, tmp_path, cluster):
    if not cluster.broker:
        pytest.skip("needs a real broker, and so Java and Maven")
    check(sql, sinks.Topic(cluster), tmp_path, seed)


@pytest.mark.usefixtures("inline_ray")
@pytest.mark.parametrize("sql", every(9, WAITING + KEYED))
@pytest.mark.slow
def test_with_shards(sql, tmp_path):
    sink = sinks.DuckTable(tmp_path)
    sink.options |= {"executor": "ray", "shards": 2}
    check(sql, sink, tmp_path, 1)


@pytest.mark.parametrize("sql", every(2, KEYED[:2]))
@pytest.mark.slow
def test_updates_into_a_table(sql, tmp_path):
    sink = sinks.DuckTable(tmp_path)
    sink.options["emit"] = "updates"
    check(sql, sink, tmp_path, 1)


class Minutes(Job):
    def __init__(self, folder, sql=MINUTES, **options):
        super().__init__(folder, sql, **{"watermark_delay": "0s"} | options)

    def run(self, *seconds, **options):
        append(self.source, map(at, seconds))
        return [tuple(row.values()) for row in self.stream(**options).rows()]


def test_a_reader_gets_what_is_new_or_has_changed(tmp_path):
    job = Minutes(tmp_path)
    assert job.run(0, 60) == [(0, 1), (1, 1)]
    assert job.run(61) == [(1, 2)]
    assert job.run(120) == [(2, 1)]
    assert job.run(180, flush=False) == []
    assert job.run(flush=True) == [(3, 1)]
    assert job.run() == []


def test_changes_delete_what_no_longer_holds(tmp_path):
    job = Minutes(tmp_path, emit="changes")
    assert job.run(0) == [("insert", 0, 1)]
    assert job.run(1, 60) == [("delete", 0, 1), ("insert", 0, 2), ("insert", 1, 1)]
    assert job.run(120) == [("insert", 2, 1)]


def test_a_limit_counts_only_final_results(tmp_path):
    job = Minutes(tmp_path, f"{MINUTES} LIMIT 2", to=tmp_path / "out.csv")
    for seconds in ([0, 60], [61], [62, 120, 180]):
        job.run(*seconds)
    assert (tmp_path / "out.csv").read_text() == "m,n\n0,1\n1,3\n"


def test_a_file_is_rewritten_only_after_its_last_final_row(tmp_path, monkeypatch):
    out = tmp_path / "out.csv"
    job, writes = Minutes(tmp_path, to=out), []
    job.run(0, 60, 120)
    monkeypatch.setattr(
        os, "pwrite", lambda *args, write=os.pwrite: writes.append((bytes(args[1]), args[2])) or write(*args)
    )
    job.run(121)
    assert out.read_text() == "m,n\n0,1\n1,1\n2,2\n" and (b"2,2\n", len("m,n\n0,1\n1,1\n")) in writes


@pytest.mark.parametrize("options", [{}, {"partition_by": "m"}])
def test_only_the_files_with_provisional_rows_are_replaced(options, tmp_path):
    job = Minutes(tmp_path, to=f"parquet://{tmp_path}/out", **options)

    def files():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.parquet")}

    job.run(0, 60, 120)
    before = files()
    job.run(121, 180)
    assert [path.name.endswith(".provisional.parquet") for path, _ in before.items() - files().items()] == [True]
    assert duckdb.sql(f"SELECT m, n FROM '{tmp_path}/out/**/*.parquet' ORDER BY m").fetchall() == [
        (0, 1), (1, 1), (2, 2), (3, 1)
    ]  # fmt: skip


def test_a_result_that_becomes_empty_leaves_the_header(tmp_path):
    job = Minutes(tmp_path, f"{MINUTES} HAVING n < 2", to=tmp_path / "out.csv")
    job.run(0)
    job.run(1)
    assert (tmp_path / "out.csv").read_text() == "m,n\n"


@pytest.mark.parametrize("edit", [lambda text: text + "9,9\n", lambda text: text.replace("1,1", "1,7")])
def test_nothing_is_cut_from_a_file_that_was_edited(edit, tmp_path):
    job = Minutes(tmp_path, to=(out := tmp_path / "out.csv"))
    job.run(0, 60)
    out.write_text(edited := edit(out.read_text()))
    refusal("SINK_ERROR", job.run, 61)
    assert out.read_text() == edited


@pytest.mark.parametrize("to", ["{}/out.csv", "parquet://{}/out"])
@pytest.mark.slow
def test_a_cut_that_waits_is_proved_again(to, tmp_path, monkeypatch):
    job = Minutes(tmp_path, to=to.format(tmp_path))
    job.run(0, 60)
    with monkeypatch.context() as patched:
        patched.setattr(Deliverer, "_make_cut", lambda self, wait: False)
        job.run(61)
    edited = max(tmp_path.glob("out/*.parquet"), default=tmp_path / "out.csv")
    whole = edited.read_bytes()
    edited.write_bytes(whole + b"mine")
    refusal("SINK_ERROR", job.run)
    assert edited.read_bytes() == whole + b"mine"
    edited.write_bytes(whole)
    assert job.run() == [(1, 2)]


@pytest.mark.parametrize(("flush", "lines"), [(None, ["k,s", "a,3", "b,1"]), (True, ["k,s", "a,1", "b,1", "a,3"])])
def test_totals_are_in_a_file_once_unless_each_run_flushes(flush, lines, tmp_path):
    job = Job(tmp_path, SUMS, to=tmp_path / "totals.csv", flush=flush)
    for rows in ([{"k": "a", "v": 1}, {"k": "b", "v": 1}], [{"k": "a", "v": 2}]):
        append(job.source, rows)
        job.stream().run()
    assert (tmp_path / "totals.csv").read_text().split() == lines


@pytest.mark.parametrize("sql", every(3, [BY_MINUTE, UNPAID, TOP_TWO, LAST]))
@pytest.mark.slow
def test_runs_and_following_take_turns_on_a_table(sql, tmp_path):
    job = TableJob(tmp_path, sql, watermark_delay="0s")
    job.check(("a", 1), ("b", 2))
    job.follow(("a", -1), ("c", 3), ("b", 1))
    job.check(("c", 1))
    job.check(("a", 5), flush=True)


def test_following_holds_open_results_back_again(tmp_path):
    job = Minutes(tmp_path, to=(out := tmp_path / "out.ndjson"))
    job.run(0, 60)
    append(job.source, [at(61)])
    with job.stream(follow=True) as stream:
        follow_until(stream, 3)
    assert read_ndjson(out) == [{"m": 0, "n": 1}]


@pytest.mark.parametrize("first", ["{}/old.csv", "duckdb://{}/old.duckdb/out"])
@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.long
def test_a_new_sink_gets_the_open_results_once(first, waits, tmp_path, monkeypatch):
    job = Minutes(tmp_path, to=first.format(tmp_path))
    job.run(0, 60)
    with monkeypatch.context() as patched:
        if waits:
            patched.setattr(Deliverer, "_deliver", lambda *args, **kwargs: False)
        job.run(61, 120)
    for seconds in ([121], [122]):
        job.run(*seconds, to=(new := tmp_path / "new.csv"), evolve=True)
    assert new.read_text().split() == ["m,n", *["1,2"] * waits, "2,3"]


def test_an_evolved_query_replaces_the_open_rows(tmp_path):
    job = Minutes(tmp_path, to=f"duckdb://{tmp_path}/out.duckdb/out")
    job.run(0, 60, 61)
    job.sql = MINUTES.replace(" AS n", " AS n, max(second(ts)) AS last")
    job.run(evolve=True)
    with duckdb.connect(tmp_path / "out.duckdb") as con:
        assert con.sql("FROM out ORDER BY m").fetchall() == [(0, 1, None), (1, 2, 1)]


@pytest.mark.xdist_group("s3")
@pytest.mark.parametrize("is_local", every(2, [True, False]))
def test_a_job_that_has_read_a_provisional_file_stops_when_that_is_replaced(is_local, tmp_path, request):
    folder = tmp_path / "out" if is_local else f"s3://{request.getfixturevalue('s3').prefix()}"
    writer, reader = Minutes(tmp_path, to=f"parquet://{folder}"), {"checkpoint": tmp_path / "reader.duckdb"}
    writer.run(0, 60)
    assert run_rows("SELECT sum(n) FROM e", str(folder), **reader) == [(2,)]
    writer.run(61)
    assert "provisional" in refusal("SOURCE_CHANGED", run_rows, "SELECT sum(n) FROM e", str(folder), **reader).message


@pytest.mark.filterwarnings("ignore:The end of")
@pytest.mark.parametrize(
    ("name", "pieces"), [("e.csv", ["v\n1\n", "2", "0\n"]), ("e.ndjson", ['{"v":1}\n', '{"v":2', "0}"])]
)
def test_a_line_that_is_half_written_waits(name, pieces, tmp_path):
    source, sums = tmp_path / name, []
    for piece in pieces:
        with open(source, "a") as file:
            file.write(piece)
        sums += ubik_duck.stream("SELECT sum(v) AS s FROM e", source, checkpoint=tmp_path / "job.duckdb").rows()
    assert sums == [{"s": 1}, {"s": 21}]


def test_a_table_in_memory_ends_though_it_is_followed(tmp_path):
    rows = duckdb.sql("SELECT TIMESTAMP '2026-01-01' AS ts").to_arrow_table()
    stream = ubik_duck.stream(MINUTES, rows, follow=True, checkpoint=tmp_path / "job.duckdb")
    assert "are provisional" in stream.explain()
    assert [batch.to_pylist() for batch in stream] == [[{"m": 0, "n": 1}]]


@pytest.mark.filterwarnings("ignore:The end of")
def test_a_last_line_is_taken_once_its_writer_is_done(tmp_path):
    source = tmp_path / "e.csv"

    def total():
        return run_rows("SELECT sum(v) FROM e", source, checkpoint=tmp_path / "job.duckdb")

    with open(source, "w") as file:
        print("v\n1\n2", end="", file=file, flush=True)
        assert total() == [(1,)]
        file.write("0")
    assert total() == []
    os.utime(source, (0, 0))
    assert total() == [(21,)]


@pytest.mark.parametrize("on_error", ["fail", "skip"])
@pytest.mark.slow
def test_a_window_that_is_partly_read_may_fail(on_error, tmp_path):
    sql = "SELECT (1 / (count(*) - 1))::INT AS n FROM e GROUP BY TUMBLE(ts, INTERVAL 1 MINUTE)"
    job = Minutes(tmp_path, sql, to=(table := OutTable(tmp_path / "out.duckdb")).to, on_error=on_error)
    job.run(0, 1)
    job.run(60, 61, batch_rows=1)
    assert table.rows() == [(1,), (1,)] and job.stream().stats.bad_row == 0


@pytest.mark.parametrize("kind", ["parquet", "table"])
@pytest.mark.slow
def test_a_provisional_row_that_the_sink_refuses_gives_way_to_a_later_one(kind, tmp_path):
    sink, sql = sinks.DuckTable(tmp_path), MINUTES.replace(" AS n", " AS n, repeat('x', 300 * (n % 2))||'y' AS p")
    if kind == "parquet":
        sink.options = sinks.Parquet(tmp_path).options | {"partition_by": "p"}
    else:
        OutTable(sink.path).run("CREATE TABLE out (m BIGINT, n BIGINT, p VARCHAR CHECK (p = 'y'))")
    job = Minutes(tmp_path, sql, **sink.options)
    job.run(0, 1, 60, 61)
    refusal("BAD_ROW", job.run, 62)
    job.run(63)
    held = f"FROM '{tmp_path}/out/*/*.parquet'"
    rows = duckdb.sql(held).fetchall() if kind == "parquet" else OutTable(sink.path).rows()
    assert sorted(rows) == [(0, 2, "y"), (1, 4, "y")]


@pytest.mark.filterwarnings("ignore:.*only appends")
def test_following_adds_only_the_groups_that_change_to_a_whole_result(tmp_path):
    job = Job(tmp_path, SUMS, to=tmp_path / "totals.csv")
    append(job.source, [{"k": "a", "v": 1}, {"k": "b", "v": 1}])
    job.stream().run()
    append(job.source, [{"k": "a", "v": 5}])
    with job.stream(follow=True) as stream:
        follow_until(stream, 3)
    assert (tmp_path / "totals.csv").read_text().split() == ["k,s", "a,1", "b,1", "a,6"]


@pytest.mark.filterwarnings("ignore:The column v")
def test_a_folder_that_is_written_anew_takes_wider_types(tmp_path):
    job = Job(tmp_path, SUMS, to=f"parquet://{tmp_path}/out")
    for value in (1, 1.5):
        append(job.source, [{"k": "a", "v": value}])
        job.stream().run()
    assert duckdb.sql(f"FROM '{tmp_path}/out/*.parquet'").fetchall() == [("a", 2.5)]


@pytest.mark.parametrize("sql", [MINUTES, f"{MINUTES} ORDER BY n, m LIMIT 5"])
@pytest.mark.slow
def test_following_a_backfill_keeps_the_windows_that_all_partitions_have_passed(sql, tmp_path):
    (logs := tmp_path / "logs").mkdir()
    for name in "ab":
        append(logs / f"{name}.ndjson", map(at, [0, 60, 120]))
    table = OutTable(tmp_path / "out.duckdb")
    options = {"checkpoint": tmp_path / "job.duckdb", "to": table.to, "watermark_per": "file"}
    ubik_duck.stream(sql, logs, **options).run()
    with ubik_duck.stream(sql, logs, follow=True, **options) as stream:
        for _ in stream._live():
            assert table.current()[:2] == [(0, 2), (1, 2)]
            if len(table.current()) == 2:
                break
