"""A script's results each equal plain DuckDB's, and share their work."""

import random
import re
from unittest import mock

import duckdb
import pytest
from support import append, at, every, in_any_order, oracle, query, read_ndjson, refusal
from support.jobs import follow_until

import ubik_duck
from ubik_duck.api.reading import read_view
from ubik_duck.connectors.duckdb.sink import DuckTable
from ubik_duck.connectors.retry import Unavailable

BASE = """
CREATE MACRO net(amount, share := 4) AS amount * share;
CREATE VIEW paid AS SELECT ts, id, shop, net(v) AS net FROM e WHERE v > 0;
CREATE TABLE minutes AS SELECT window_start AS w, shop, sum(net)::BIGINT AS net FROM paid GROUP BY shop, TUMBLE(ts, INTERVAL 1 MINUTE);
CREATE TABLE best AS SELECT shop, sum(net)::BIGINT AS net FROM minutes GROUP BY shop ORDER BY net DESC, shop LIMIT 2;
COPY minutes TO 'duckdb://out.duckdb/minutes';
COPY best TO 'duckdb://out.duckdb/best';
COPY (SELECT id FROM paid WHERE net > 12) TO 'large.ndjson';
"""
ADDED = {
    "over final windows": "SELECT shop, max(net) AS most, count(*) AS n FROM minutes GROUP BY shop",
    "a coarser window": "SELECT window_start AS h, sum(net)::BIGINT AS net FROM minutes GROUP BY TUMBLE(w, INTERVAL 2 MINUTE)",
    "over a changing table": "SELECT sum(net)::BIGINT AS total, count(*) AS n FROM best",
    "over the view": "SELECT id % 3 AS k, count(*) AS n FROM paid GROUP BY 1",
    "plain rows": "SELECT id, v FROM e WHERE v < 2",
    "a join": "SELECT p.id, b.net FROM paid p JOIN best b USING (shop)",
    "an OVER": "SELECT id, sum(net) OVER (PARTITION BY shop ORDER BY ts)::BIGINT AS so_far FROM paid",
}


class Pipeline:
    def __init__(self, script=BASE, **options):
        self.script, self.count, self.rng = script, 0, random.Random(1)
        self.options = {"checkpoint": "job.duckdb", "watermark_delay": "5s"} | options

    def stream(self, rows=12, **options):
        numbers, self.count = range(self.count, self.count + rows), self.count + rows
        append("e.ndjson", [at(13 * i, id=i, shop=self.rng.choice("abc"), v=self.rng.randrange(6)) for i in numbers])
        return ubik_duck.stream(self.script, "e.ndjson", **self.options | options)

    def run(self, rows=12, **options):
        return self.stream(rows, **options).run()

    def answers(self, source="FROM 'e.ndjson'"):
        con = oracle().execute(f"CREATE TABLE e AS {source}")
        for statement in filter(str.strip, self.script.split(";")):
            if window := re.search(r"TUMBLE\((\w+), ([^)]+)\)", statement):
                bucket = f"time_bucket({window[2]}, {window[1]})"
                statement = statement.replace(window[0], bucket).replace("window_start", bucket)
            if not statement.strip().startswith("COPY"):
                con.execute(statement)
        return con

    def check(self, source="FROM 'e.ndjson'"):
        con = self.answers(source)
        for name in re.findall(r"CREATE TABLE (\w+)", self.script):
            assert in_any_order(view(name)) == in_any_order(query(con, f"FROM {name}")), name
        with duckdb.connect("out.duckdb") as out:
            for name in re.findall(r"out.duckdb/(\w+)", self.script):
                assert in_any_order(query(out, f"FROM {name}")) == in_any_order(query(con, f"FROM {name}")), name
        assert [(row["id"],) for row in read_ndjson("large.ndjson")] == query(con, "SELECT id FROM paid WHERE net > 12")


def view(name=None, checkpoint="job.duckdb"):
    table = read_view(checkpoint, f'"{name}"' if name else "view").arrow()
    return list(zip(*(column.to_pylist() for column in table.columns), strict=True))


@pytest.fixture(autouse=True)
def _in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("options", every(4, [{}, {"batch_rows": 5}, {"watermark_delay": None}, {"early": True}]))
def test_every_result_is_duckdbs_after_each_run(options):
    job = Pipeline(**options)
    for _ in range(3):
        stats = job.run()
        job.check()
    assert stats.results["minutes"]["rows"] <= len(view("minutes"))
    assert {each["undelivered"] for name, each in stats.results.items() if "://" in name} == {0}


@pytest.mark.slow
def test_it_runs_with_shards(inline_ray):
    job = Pipeline(executor="ray", shards=2)
    for _ in range(3):
        job.run()
        job.check()


@pytest.mark.slow
def test_a_running_job_gives_its_tables_with_their_open_windows():
    job, con = Pipeline(), ubik_duck.connect()
    with job.stream(follow=True) as stream:
        follow_until(stream, 12)
        for name in ("minutes", "best"):
            assert query(con, f"FROM ubik_view('job.duckdb', '{name.upper()}')") == query(
                job.answers(), f"FROM {name} ORDER BY {'w, shop' if name == 'minutes' else 'net DESC, shop'}"
            )
        with pytest.raises(duckdb.Error, match="Its tables are: minutes, best"):
            con.sql("FROM ubik_view('job.duckdb', 'bets')").fetchall()


def test_a_shared_step_is_planned_and_stored_once():
    text = Pipeline().stream().explain()
    assert len(set(re.findall(r"aggregate_\d+\b", text))) == 2
    assert re.search(r"the view paid at line 3: .*shared by the table minutes", text)


@pytest.mark.slow
def test_a_sink_that_is_away_holds_up_no_other():
    job = Pipeline()
    job.run()
    with pytest.MonkeyPatch.context() as patch, job.stream(follow=True) as stream:
        patch.setattr(DuckTable, "_connect", mock.Mock(side_effect=Unavailable("SINK_ERROR", "away")))
        follow_until(stream, 24)
        waiting = {name.rpartition("/")[2] for name, each in stream.stats.results.items() if each.get("undelivered")}
    assert waiting == {"minutes", "best"}
    assert len(read_ndjson("large.ndjson")) == len(query(job.answers(), "FROM paid WHERE net > 12"))
    job.run()
    job.check()


@pytest.mark.slow
@pytest.mark.parametrize("name", every(4, list(ADDED)))
def test_an_added_table_is_filled_and_no_other_result_is_touched(name):
    job = Pipeline()
    job.run()
    before = job.run().results
    job.script += f"CREATE TABLE added AS {ADDED[name]}; COPY added TO 'duckdb://out.duckdb/added';"
    assert "evolve=True" in refusal("CHECKPOINT_JOB_MISMATCH", job.stream, 0).hint
    after = job.run(0, evolve=True).results
    assert {name: after[name] for name in before} == before
    job.check()
    job.run()
    job.check()


@pytest.mark.slow
def test_a_table_over_a_kept_one_needs_no_source_and_one_over_the_source_does(tmp_path):
    job = Pipeline(BASE + "CREATE TABLE clean AS FROM paid;")
    (folder := tmp_path / "in").mkdir()

    def run(number, **options):
        rows = [at(13 * i, id=i, shop="ab"[i % 2], v=i % 6) for i in range(20 * number, 20 * number + 20)]
        append(folder / f"{number}.ndjson", rows), append("e.ndjson", rows)
        ubik_duck.stream(job.script, folder, **job.options | options).run()

    run(0)
    (folder / "0.ndjson").unlink()
    job.script += f"CREATE TABLE most AS {ADDED['over final windows']};"
    job.script += (
        "CREATE TABLE pairs AS SELECT window_start, count(*) FROM clean GROUP BY TUMBLE(ts, INTERVAL 2 MINUTE);"
    )
    run(1, evolve=True)
    job.check()
    job.script += "CREATE TABLE zeros AS SELECT count(*) AS n FROM e WHERE v = 0;"
    error = refusal("CHECKPOINT_JOB_MISMATCH", run, 2, evolve=True)
    assert "the table zeros at line 9" in error.message
    assert "from_now" in error.hint
    run(3, evolve=True, from_now=True)
    assert view("zeros") == [(sum(i % 6 == 0 for i in range(40, 80)),)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new"),
    every(
        3,
        [
            ("LIMIT 2", "LIMIT 1"),
            ("share := 4", "share := 4 + 0"),
            ("shop, sum(net)::BIGINT AS net FROM minutes", "shop, max(net) AS net FROM minutes"),
            ("COPY best TO 'duckdb://out.duckdb/best';", ""),
        ],
    ),
)
def test_a_statement_may_change_or_go(old, new):
    job = Pipeline()
    job.run(30)
    job.script = job.script.replace(old, new)
    job.run(0, evolve=True)
    job.check()
    job.run()
    job.check()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("COPY best TO", "COPY (SELECT shop, net FROM paid) TO", "would only add to it"),
        (
            "COPY best",
            f"CREATE TABLE a AS {ADDED['over final windows']}; CREATE TABLE b AS {ADDED['over the view']}; COPY best",
            "kept table",
        ),
    ],
)
def test_a_change_that_would_make_results_disagree_is_refused(old, new, said):
    (job := Pipeline()).run()
    job.script = job.script.replace(old, new)
    assert said in refusal("CHECKPOINT_JOB_MISMATCH", job.run, evolve=True).message


DEFINED = [
    "CREATE MACRO f(a) AS a + 1, (a, b) AS a * b; SELECT f(v), f(v, 3), v.f() FROM e",
    "CREATE MACRO f(a, b := 2, c DOUBLE := 2) AS a * b + c; SELECT f(v, c := 1), f(v, 5) FROM e",
    "CREATE MACRO total(x) AS sum(x) + count(*); CREATE MACRO twice(x) AS 2 * total(x); SELECT k, twice(v) FROM e GROUP BY k",
    "CREATE MACRO over_(n) AS TABLE SELECT k, v, n FROM e WHERE v > n; FROM over_(1) t(a)",
    "CREATE MACRO m(l, x) AS list_transform(l, lambda x: x + 1)[x]; CREATE MACRO s(p) AS p.a; SELECT m([v, 7], 2), s({a: v}) FROM e",
    "CREATE TYPE mood AS ENUM ('b', 'a'); CREATE TYPE moods AS mood[]; SELECT k::mood AS m, [k]::moods FROM e ORDER BY m, v",
    "CREATE VIEW d AS FROM (VALUES ('a', 1), ('b', 2)) t(k, r); CREATE MACRO rate(x) AS (SELECT max(r) FROM d WHERE k = x); "
    "CREATE MACRO twice(y) AS (SELECT 2 * rate(y)); SELECT v, rate(k), twice(k) FROM e",
    "CREATE MACRO f(x) AS list_transform([1, 2], lambda v: v + x); CREATE MACRO IF NOT EXISTS f(x) AS 0; SELECT f(v) FROM e",
    "SET VARIABLE x = 1; SET VARIABLE y = getvariable('x'); SET VARIABLE x = getvariable('x') + 1; SET VARIABLE c = k; "
    "SELECT getvariable('y'), getvariable('c'), v FROM e ORDER BY getvariable('x'), v DESC LIMIT 2",
    "CREATE MACRO two() AS 2; SELECT v, k FROM e ORDER BY two(), v DESC LIMIT 2",
    "SET VARIABLE least = 1 + 1; SELECT v FROM e WHERE v >= getvariable('least')",
    "SET TimeZone = 'Asia/Tokyo'; SELECT day(at_) AS d, count(*) FROM e GROUP BY d",
    "SET integer_division = true; SET default_order = 'desc'; SET default_null_order = 'first'; SELECT v / 2 FROM e ORDER BY 1 LIMIT 3",
    'CREATE VIEW "a;b"(x) AS SELECT v FROM e; -- ;\n WITH t AS (FROM "A;b") SELECT x, \';\' FROM t;',
    "CREATE TABLE rates AS FROM (VALUES ('a', 2), ('b', 3)) r(k, rate); SELECT sum(v * rate) FROM e JOIN rates USING (k)",
    "CREATE TABLE top AS FROM e ORDER BY v DESC LIMIT 2; SELECT v FROM top ORDER BY v",
]


@pytest.mark.parametrize("script", DEFINED)
def test_definitions_mean_what_they_do_in_duckdb(script):
    con = oracle()
    con.execute("""CREATE TABLE e AS SELECT 'ab'[i % 2 + 1] AS k, nullif(i, 4) AS v,
        TIMESTAMPTZ '2026-01-01 12:00:00Z' + to_hours(i) AS at_ FROM range(6) r(i)""")
    got, expected = ubik_duck.stream(script, con.table("e").to_arrow_table()).arrow(), con.sql(script).to_arrow_table()
    assert got.column_names == expected.column_names
    assert sorted(map(repr, got.to_pylist())) == sorted(map(repr, expected.to_pylist()))


@pytest.mark.parametrize(
    ("script", "code", "said"),
    [
        ("CREATE VIEW a AS FROM e;\nINSERT INTO a VALUES (1); FROM a", "NOT_SUPPORTED", "line 2: INSERT"),
        ("CREATE TABLE a (x INT); FROM e", "NOT_SUPPORTED", "has no query"),
        (
            "CREATE VIEW a AS FROM b;\nCREATE VIEW b AS FROM a; FROM b",
            "BIND_ERROR",
            "the view b at line 2, which comes later",
        ),
        ("CREATE VIEW a AS FROM a; FROM a", "BIND_ERROR", "reads itself"),
        ("CREATE MACRO f(x) AS g(x); CREATE MACRO g(x) AS f(x); SELECT f(v) FROM e", "BIND_ERROR", "calls itself"),
        ("COPY (FROM e) TO 'a.csv';\nCOPY (FROM e) TO './a.csv'", "USAGE", "the copy at line 1 and the copy at line 2"),
        ("COPY (FROM 'a.csv') TO 'a.csv'", "USAGE", "circle"),
        ("\n\nCREATE VIEW a AS SELECT nope FROM e;\nCOPY a TO 'a.csv'", "BIND_ERROR", "the view a at line 3"),
        ("CREATE VIEW a AS FROM e;\nCOPY (SELEC 1) TO 'a.csv'", "PARSE_ERROR", "line 2"),
        (
            "CREATE VIEW a AS FROM e;\nCREATE TABLE b AS SELECT random() FROM a",
            "DETERMINISM_NOT_SUPPORTED",
            "the table b at line 2",
        ),
        ("COPY (FROM e) TO 'a.csv' (follow true)", "USAGE", "whole job"),
        ("COPY (FROM e) TO 'a.csv' (to_kee ['v'])", "USAGE", "to_key"),
        ("COPY (FROM e) TO 'postgresql://app:hunter2@db/shop?table=t'", "USAGE", "password"),
        ("SET VARIABLE t = now(); FROM e", "DETERMINISM_NOT_SUPPORTED", "another value in each run"),
        ("CREATE MACRO s(x) AS sum(x); SELECT s(v) FILTER (v > 1) FROM e", "BIND_ERROR", "takes no"),
        ("CREATE VIEW a AS\nSELECT 1,\n(2 +) FROM e; FROM a", "PARSE_ERROR", "(line 3)"),
        ("SET threads = 1; FROM e", "NOT_SUPPORTED", "threads"),
        ("FROM e; FROM e", "PARSE_ERROR", "one SELECT"),
    ],
)
def test_what_cannot_be_a_stream_is_refused_with_its_line(script, code, said):
    error = refusal(code, ubik_duck.stream, script, append("e.ndjson", [{"v": 1}]), checkpoint="job.duckdb")
    assert said in str(error)
    assert "hunter2" not in str(error)


def test_a_row_that_fails_names_its_result():
    script = (
        "CREATE VIEW t AS SELECT k, sum(v) AS s FROM e GROUP BY k;\nCOPY (SELECT (s * 100)::TINYINT FROM t) TO 'a.csv'"
    )
    error = refusal("BAD_ROW", ubik_duck.stream(script, [{"k": 1, "v": 9}]).run)
    assert error.message.startswith("In the copy at line 2: The step")


def test_copy_takes_duckdbs_own_options():
    script = "COPY (FROM e) TO 'lake' (FORMAT parquet, PARTITION_BY (k)); COPY e (v) TO 'v.csv' WITH (HEADER TRUE, FORMAT 'csv')"
    ubik_duck.stream(script, [{"k": "a", "v": 1}]).run()
    assert query(oracle(), "SELECT k, l.v, c.v FROM 'lake/*/*.parquet' l, 'v.csv' c") == [("a", 1, 1)]


@pytest.mark.parametrize(
    "options", every(2, [{}, {"flush": False}, {"flush": False, "emit": "updates"}, {"to": "duckdb://job.duckdb/out"}])
)
def test_a_single_querys_view_has_its_final_and_its_open_windows(options):
    sql = "SELECT window_start, shop, count(*) FROM e GROUP BY shop, TUMBLE(ts, INTERVAL 1 MINUTE)"
    job = Pipeline(sql, **{"to": "duckdb://out.duckdb/out"} | options)
    for _ in range(2):
        job.run()
        expected = "SELECT time_bucket(INTERVAL 1 MINUTE, ts), shop, count(*) FROM 'e.ndjson' GROUP BY ALL"
        assert in_any_order(view()) == in_any_order(query(oracle(), expected))


@pytest.mark.slow
def test_reset_removes_what_every_copy_wrote(tmp_path):
    Pipeline().run()
    assert not ubik_duck.reset("job.duckdb", sinks=True)["left"]
    assert not (tmp_path / "large.ndjson").exists()
    assert query(duckdb.connect("out.duckdb"), "SHOW TABLES") == []
