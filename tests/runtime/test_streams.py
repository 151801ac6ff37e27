"""Jobs that read several streams: how those are given, typed, read in turn and checkpointed."""

import contextlib
import json
import queue
import random
import time
import warnings

import pyarrow as pa
import pytest
from support import append, at, every, oracle, query, read_ndjson, refusal, rows_of, ubik

import ubik_duck
from ubik_duck.api.inspection import describe_job
from ubik_duck.runtime import schedule

BAND = "p.k = o.k AND p.ts BETWEEN o.ts AND o.ts + INTERVAL 5 SECOND"
PAID = f"SELECT o.k, p.v FROM orders o LEFT JOIN pay p ON {BAND}"
BOTH = "SELECT k FROM orders UNION ALL SELECT k FROM pay"
TENS = """SELECT window_start, count(*) AS n FROM (SELECT ts FROM orders UNION ALL SELECT ts FROM pay)
    GROUP BY TUMBLE(ts, INTERVAL 10 SECOND)"""
ASOF = "SELECT o.k, p.v FROM orders o ASOF JOIN pay p ON o.k = p.k AND o.ts >= p.ts"


def orders(*seconds):
    return [at(second, k=second) for second in seconds]


def payments(*seconds):
    return [at(second + 2, k=second, v=second * 10) for second in seconds]


def files(folder, **rows):
    return {name: append(folder / f"{name}.ndjson", each) for name, each in rows.items()}


@pytest.fixture
def streams(tmp_path):
    return files(tmp_path, orders=orders(*range(40)), pay=payments(*range(0, 40, 3)))


def ordered(rows):
    return sorted(rows, key=repr)


def results(sql, streams, source=None, **options):
    return ordered(rows_of(ubik_duck.stream(sql, source, streams=streams, **options).arrow()))


def expected(sql, streams):
    con = oracle()
    for name, path in streams.items():
        con.read_json(path).create_view(name)
    return ordered(query(con, sql))


class Running:
    """A job that is stepped until something holds."""

    def __init__(self, sql, streams, **options):
        self.stream, self.rows = ubik_duck.stream(sql, streams=streams, **options), []
        self._deliveries = self.stream._live()

    def until(self, holds):
        deadline = time.monotonic() + 30
        while not holds():
            assert time.monotonic() < deadline, self.rows
            if delivered := next(self._deliveries):
                self.rows += rows_of(delivered.arrow())
        return ordered(self.rows)

    def read(self, name):
        return self.stream.stats["streams"][name]["rows_in"]

    def close(self):
        self._deliveries.close()


@pytest.fixture
def run():
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(contextlib.closing(Running(*args, **options)))


# How streams are given


def test_sources_of_any_kind_mix(streams):
    table = oracle().read_json(streams["orders"]).to_arrow_table()
    stream = ubik_duck.stream(PAID, table, streams={"PAY": iter(read_ndjson(streams["pay"]))})
    assert ordered(rows_of(stream.arrow())) == expected(PAID, streams)
    assert {name: each["rows_in"] for name, each in stream.stats["streams"].items()} == {"orders": 40, "PAY": 14}
    assert dict(stream.stats)["rows_in"] == 54


def test_one_source_has_its_stats_under_the_querys_name(streams):
    stats = ubik_duck.stream("FROM orders", streams["orders"]).run()
    assert stats["streams"]["orders"]["rows_in"] == 40
    assert "streams" not in dict(stats)


def test_the_command_takes_streams(streams):
    pay = json.dumps({"source": "-", "watermark_delay": "1m"})
    with open(streams["pay"]) as stdin:
        done = ubik("--stream", f"orders={streams['orders']}", "--stream", f"pay={pay}", "--stats", PAID, stdin=stdin)
    assert ordered(tuple(json.loads(line).values()) for line in done.stdout.splitlines()) == expected(PAID, streams)
    assert json.loads(done.stderr)["streams"]["pay"]["watermark"] == "2025-12-31 23:59:41"


@pytest.mark.parametrize("argument", every(2, ['pay={"kafka_config": "hunter2"', '{"sasl.password": "hunter2=="}']))
def test_the_command_does_not_quote_a_bad_stream(argument):
    done = ubik("--stream", argument, BOTH)
    assert (done.returncode, "USAGE" in done.stderr, "hunter2" in done.stderr) == (2, True, False)


@pytest.mark.slow
def test_the_plugin_takes_streams(streams):
    call = "FROM ubik_stream($sql, streams := {orders: $orders, pay: {source: $pay, schema: 'v DOUBLE'}})"
    rows = ubik_duck.connect().sql(call, params={"sql": PAID, **streams})
    assert (ordered(rows.fetchall()), str(rows.types[1])) == (results(PAID, streams, schema="v DOUBLE"), "DOUBLE")


@pytest.mark.parametrize(
    ("code", "words", "streams", "options"),
    [
        ("BIND_ERROR", "Did you mean order?", {"order": [], "pay": []}, {}),
        ("USAGE", "both a table and a stream", {"orders": [], "pay": []}, {"tables": {"Pay": {"k": [1]}}}),
        ("USAGE", "same name", {"pay": [], "PAY": []}, {}),
        ("USAGE", "must be a dict", ["pay"], {}),
        ("USAGE", "pay: Its dict has no source", {"pay": {"k": [1]}}, {}),
        ("USAGE", "early is an option of the whole job", {"pay": {"source": [], "early": True}}, {}),
        ("USAGE", "Did you mean max_skew?", {"pay": {"source": [], "maxskew": "1s"}}, {}),
        ("USAGE", "pay: Invalid kafka_config: ", {"pay": {"source": [], "kafka_config": "password=hunter2"}}, {}),
        ("USAGE", "Only one stream can read stdin", {"orders": "-", "pay": "-"}, {}),
        ("USAGE", "same iterator", dict.fromkeys(("orders", "pay"), iter([])), {}),
        ("SOURCE_ERROR", "In the stream pay: ", {"orders": [], "pay": "nowhere.csv"}, {}),
        (
            "USAGE",
            "schema names v, which every stream lacks",
            dict.fromkeys(("orders", "pay"), pa.table({"k": [1]})),
            {"schema": "v INT"},
        ),
    ],
)
def test_a_mistake_is_explained(code, words, streams, options):
    said = str(refusal(code, ubik_duck.validate, BOTH, streams=streams, **options))
    assert words in said and "hunter2" not in said


def test_a_stream_that_is_not_read_is_not_opened(streams):
    with pytest.warns(UserWarning, match="does not read the stream spare"):
        assert len(results(BOTH, streams | {"spare": "nowhere.csv"})) == 54


def test_explain_names_each_stream(streams):
    streams["pay"] = {"source": streams["pay"], "watermark_delay": "1m"}
    text = ubik_duck.stream(PAID, streams=streams, watermark_delay="2s").explain()
    assert "orders: 2 seconds behind" in text and "pay: 60 seconds behind" in text


# Checkpoints and rejects


@pytest.mark.slow
def test_each_stream_resumes_where_it_stood(tmp_path):
    job, got = {"checkpoint": tmp_path / "job.duckdb", "watermark_delay": "0s"}, []
    for flush, ordered_at, paid_at in ((False, range(20), [0, 3]), (False, [], [6, 18]), (True, range(20, 30), [21])):
        streams = files(tmp_path, orders=orders(*ordered_at), pay=payments(*paid_at))
        got += results(PAID, streams, flush=flush, **job)
        if not flush:
            waiting = query(ubik_duck.connect(), f"FROM ubik_state('{job['checkpoint']}')")
            assert ordered(got + waiting) == expected(PAID, streams)
    assert ordered(got) == expected(PAID, streams)
    pay = describe_job(str(job["checkpoint"]))["streams"]["pay"]
    assert (pay["source"], pay["rows_in"], pay["schema"]["v"]) == (f"file://{streams['pay']}", 5, "BIGINT")
    moved = streams | files(tmp_path, other=payments(1))
    moved["pay"] = moved.pop("other")
    assert "the stream pay was" in refusal("CHECKPOINT_JOB_MISMATCH", results, PAID, moved, **job).message


def test_a_reject_names_its_stream(tmp_path):
    streams = files(tmp_path, orders=orders(1, 30, 2), pay=[*payments(1), "{broken"])
    assert "In the stream pay: " in refusal("BAD_ROW", results, PAID, streams).message
    streams["pay"] = {"source": streams["pay"], "on_error": "skip"}
    with pytest.warns(UserWarning, match="In the stream orders: 1 late row.*In the stream pay: 1 row"):
        results(PAID, streams, watermark_delay="0s", rejects=tmp_path / "rejects")
    rejects = read_ndjson(tmp_path / "rejects")
    assert sorted((each["stream"], each["reason"]) for each in rejects) == [("orders", "late"), ("pay", "bad_row")]


@pytest.mark.parametrize("seed", every(3, range(3)))
@pytest.mark.slow
def test_lateness_does_not_depend_on_how_streams_interleave(seed, tmp_path):
    rng = random.Random(seed)
    seconds = [[i + rng.randrange(8) for i in range(30)] + [900] for _ in range(2)]
    streams, outcomes = files(tmp_path, orders=orders(*seconds[0]), pay=payments(*seconds[1])), []
    for sizes in ((None, None), (6, 20), (16, 5)):
        given = {name: {"source": streams[name], "batch_rows": size} for name, size in zip(streams, sizes, strict=True)}
        stream = ubik_duck.stream(PAID, streams=given, watermark_delay="2s", max_skew="1m")
        outcomes.append((ordered(rows_of(stream.arrow())), stream.stats))
    assert outcomes[0] == outcomes[1] == outcomes[2]
    assert outcomes[0][1].late and (900, 9000) in outcomes[0][0]


def test_each_stream_may_deduplicate(tmp_path):
    streams = files(tmp_path, orders=orders(1, 2, 1, 3, 2), pay=payments(2, 4, 4, 2))
    sql = "FROM (SELECT DISTINCT k FROM orders) UNION ALL FROM (SELECT DISTINCT k FROM pay)"
    assert results(sql, streams, batch_rows=2) == expected(sql, streams)


@pytest.mark.long
def test_a_file_meets_a_topic(cluster, streams, tmp_path, run):
    topic = cluster.topic(partitions=1)
    pay = {"source": cluster.url(topic), "kafka_config": {"client.id": "hunter2"}}
    job = run(PAID, streams | {"pay": pay}, follow=True, checkpoint=tmp_path / "job.duckdb")
    job.until(lambda: job.read("orders") == 40)
    cluster.send(topic, 0, [*read_ndjson(streams["pay"]), *payments(99)])
    assert job.until(lambda: len(job.rows) == 40) == expected(PAID, streams)
    assert "hunter2" not in job.stream.explain() + str(describe_job(str(tmp_path / "job.duckdb")))


# Types


def test_the_jobs_schema_applies_where_the_column_is(streams):
    schema = ubik_duck.validate("FROM orders JOIN pay USING (k)", streams=streams, schema="k INTEGER, v DOUBLE")
    assert (schema.names.count("v"), schema.field("k").type, schema.field("v").type) == (1, pa.int32(), pa.float64())


@pytest.mark.parametrize(
    ("sql", "empty"),
    every(
        8,
        [
            (PAID, ["pay"]),
            (PAID, ["orders"]),
            (PAID, ["orders", "pay"]),
            (ASOF, ["pay"]),
            ("SELECT k, v + 1 FROM orders JOIN pay USING (k)", ["orders", "pay"]),
            ("SELECT k, v + 1 FROM orders JOIN pay USING (k)", ["pay"]),
            ("SELECT o.k, v FROM orders o JOIN (SELECT k, v FROM pay) q ON o.k = q.k", ["orders", "pay"]),
            (BOTH, ["pay"]),
        ],
    ),
)
def test_a_stream_may_be_empty_when_the_job_is_planned(sql, empty, tmp_path, run):
    rows = {"orders": orders(*range(9), 50), "pay": [*payments(0, 3), at(3, k=4, v=1), at(90, k=50, v=2)]}
    rows["pay"].sort(key=lambda row: row["ts"])
    streams = files(tmp_path, **rows | {name: [] for name in empty})
    job = run(sql, streams, follow=True)
    for name in sorted(rows, key=empty.__contains__):
        files(tmp_path, **{name: rows[name] if name in empty else []})
        job.until(lambda name=name: job.read(name) == len(rows[name]))
    assert ordered(job.rows) == expected(sql, streams)


def test_an_empty_stream_in_a_union_is_taken_to_be_like_the_other(tmp_path, run):
    sql, streams = "FROM pay UNION ALL FROM orders", files(tmp_path, orders=orders(1), pay=[])
    job = run(sql, streams, follow=True)
    job.until(lambda: job.rows)
    files(tmp_path, pay=orders(2))
    assert job.until(lambda: len(job.rows) == 2) == expected(sql, streams)


def test_a_stream_may_be_empty_until_a_later_run(tmp_path):
    job = {"checkpoint": tmp_path / "job.duckdb", "watermark_delay": "0s"}
    got = results(PAID, files(tmp_path, orders=orders(1, 2), pay=[]), flush=False, **job)
    streams = files(tmp_path, orders=[], pay=payments(2))
    assert ordered(got + results(PAID, streams, **job)) == expected(PAID, streams)


@pytest.mark.parametrize("kind", ["starts over", "is cast"])
def test_a_column_of_one_stream_widens(kind, tmp_path, run):
    streams = files(tmp_path, orders=orders(*range(9)), pay=payments(1))
    job = run(PAID, streams, watermark_delay="1h", follow=True)
    if kind == "is cast":
        job.until(lambda: job.rows)
    files(tmp_path, pay=[at(7, k=6, v=0.5)])
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert job.until(lambda: len(job.rows) == 2) == [(1, 10), (6, 0.5)]
    assert job.stream.stats.rows_in == 11
    assert ["In the stream pay: " in str(each.message) for each in said] == ([True] if kind == "is cast" else [])


# Whose turn it is


def test_the_stream_that_is_behind_is_read(tmp_path, run):
    streams = files(tmp_path, orders=orders(*range(300)), pay=payments(*range(0, 300, 5)))
    job = run(PAID, streams, watermark_delay="0s", batch_rows=5, threads=1)
    job.until(lambda: job.read("orders") >= 100)
    assert 10 <= job.read("pay") <= 40


def test_streams_without_event_time_take_turns(streams, run):
    job = run(BOTH, streams, batch_rows=2)
    job.until(lambda: job.read("pay") == 6)
    assert 4 <= job.read("orders") <= 6


def test_an_idle_stream_stops_holding_the_others_back(tmp_path, run):
    streams = files(tmp_path, orders=orders(1, 2, 30), pay=payments(1))
    job = run(PAID, streams | {"pay": {"source": streams["pay"], "idle_timeout": "50ms"}}, follow=True)
    assert job.until(lambda: len(job.rows) == 2) == [(1, 10), (2, None)]
    files(tmp_path, pay=payments(2, 30))
    with pytest.warns(UserWarning, match="In the stream pay: 1 late row.*closed by idle_timeout"):
        assert (30, 300) in job.until(lambda: len(job.rows) == 3)
        job.close()


@pytest.mark.slow
def test_a_job_flushes_when_all_streams_are_idle(streams, run):
    job = run(PAID, streams, follow=True, idle_timeout="50ms")
    assert job.until(lambda: len(job.rows) == 40) == expected(PAID, streams)


def test_a_stream_that_has_ended_holds_nothing_back(tmp_path, run):
    live = queue.SimpleQueue()
    live.put(orders(1, 2, 30))
    job = run(PAID, files(tmp_path, pay=payments(1)) | {"orders": iter(live.get, None)})
    assert job.until(lambda: len(job.rows) == 2) == [(1, 10), (2, None)]
    live.put(None)


@pytest.mark.parametrize("sql", every(3, [PAID, TENS, ASOF]))
def test_a_stream_far_ahead_of_a_quiet_one_waits(sql, tmp_path, run, monkeypatch):
    monkeypatch.setattr(schedule, "_MOST_ROWS_AHEAD", 20)
    monkeypatch.setattr(schedule, "_WARNING_SECONDS", 0.1)
    job = run(sql, files(tmp_path, orders=orders(*range(150)), pay=payments(0)), follow=True, batch_rows=10, threads=1)
    with pytest.warns(UserWarning, match="orders is far ahead of pay, which is quiet.*idle_timeout") as said:
        job.until(lambda: said.list)
        assert job.read("orders") <= 70
        files(tmp_path, pay=payments(500))
        job.until(lambda: job.read("orders") == 150)
    assert len(said) == 1


def test_one_writer_may_feed_two_streams(monkeypatch):
    monkeypatch.setattr(schedule, "_MOST_ROWS_AHEAD", 20)
    turn = queue.SimpleQueue()

    def first():
        yield from (at(10 + i // 100, k=i) for i in range(30_000))
        turn.put(None)

    def second():
        yield from payments(0)
        turn.get(timeout=60)

    assert len(results(PAID, {"orders": first(), "pay": second()})) == 30_000
