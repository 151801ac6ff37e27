"""A query means what it would mean in the connection that calls it."""

import datetime
import random
import threading
import traceback

import duckdb
import pyarrow as pa
import pytest
from support import ROOT, append, every, in_any_order, query, refusal

import ubik_duck
from ubik_duck.api.keywords import Keywords
from ubik_duck.duck import functions
from ubik_duck.options import DECLARED

ORDERS = """CREATE TABLE orders AS SELECT i AS id, 'abc'[i % 3 + 1] AS shop, nullif(i % 7, 3) AS v,
    TIMESTAMPTZ '2026-01-01 00:00:00Z' + to_hours(5 * i) AS ts FROM range(20) r(i)"""
SETTINGS = [
    "SET TimeZone = 'Asia/Tokyo'",
    "SET integer_division = true",
    "SET default_order = 'desc'",
    "SET default_null_order = 'nulls_first'",
]
DEFINITIONS = """
CREATE TYPE mood AS ENUM ('c', 'b', 'a'); SET VARIABLE least = {n};
CREATE MACRO half(x, by_ := {n}) AS x / by_; CREATE MACRO net(x) AS half(x) + getvariable('least');
CREATE MACRO above(n) AS TABLE FROM orders WHERE v > n;
CREATE VIEW days AS SELECT day(ts) AS d, v FROM orders WHERE v >= getvariable('least');
CREATE SCHEMA dev; CREATE TABLE dev.orders AS FROM orders WHERE id < 9; CREATE MACRO dev.half(x) AS -x;
CREATE TEMP TABLE rates AS FROM (VALUES ('a', 2.5, [1]), ('b', 3, NULL), (NULL, 4, [])) r(shop, rate, list);
"""
QUERIES = [
    "SELECT day(ts) AS d, sum(net(v)) FROM orders GROUP BY d",
    "SELECT shop::mood AS m, v / 2 AS h, id FROM above(1) ORDER BY m, h, id LIMIT 5",
    "SELECT shop, list, sum(v * rate) FROM orders JOIN rates USING (shop) GROUP BY ALL",
    "SELECT d, count(*), max(dev.half(v)) FROM days GROUP BY d",
    "WITH orders AS (FROM orders WHERE v > 0) SELECT o.id, d.v FROM orders o LEFT JOIN dev.orders d USING (id)",
    "SELECT v, id FROM orders ORDER BY v, id LIMIT 4",
]
CHANGES = [
    "INSERT INTO orders SELECT id + 100 * {n}, shop, v + 1, ts FROM orders WHERE id % 5 = {n}",
    "INSERT INTO orders FROM orders WHERE id = {n}",
    "UPDATE orders SET v = {n} WHERE id % 4 = 1",
    "DELETE FROM orders WHERE id % 6 = {n}",
    "UPDATE rates SET rate = rate + {n}",
]


@pytest.fixture
def con(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ubik_duck.connect("shop.duckdb") as con:
        yield con.execute(ORDERS)


def streamed(con, sql, options=""):
    return rounded(con.execute(f"FROM ubik_stream(?{options})", [sql]).fetchall())


def plain(con, sql):
    return rounded(con.execute(sql).fetchall())


def rounded(rows):
    return in_any_order([tuple(round(each, 9) if isinstance(each, float) else each for each in row) for row in rows])


@pytest.mark.slow
@pytest.mark.parametrize("seed", every(5, range(30)))
def test_a_materialized_view_equals_its_query(con, seed):
    rng, sql = random.Random(seed), QUERIES[seed % len(QUERIES)]
    con.execute(DEFINITIONS.format(n=rng.randrange(2, 4)))
    for setting in rng.sample(SETTINGS, 2):
        con.execute(setting)
    assert streamed(con, sql) == plain(con, sql)
    for _ in range(4):
        assert streamed(con, sql, ", checkpoint := 'view.duckdb'") == plain(con, sql)
        con.execute(rng.choice(CHANGES).format(n=rng.randrange(1, 5)))
    assert rounded(ubik_duck.stream(sql, con=con).relation().fetchall()) == plain(con, sql)


def test_an_append_is_all_that_is_read(con):
    def read():
        return (
            ubik_duck.stream("SELECT sum(v) FROM orders", con=con, checkpoint="job.duckdb", to="out.csv").run().rows_in
        )

    assert read() == 20
    con.execute("INSERT INTO orders FROM orders LIMIT 2")
    assert (read(), read()) == (22, 22)
    assert query(con, "FROM 'out.csv'") == query(con, "SELECT sum(v) FROM orders")


def test_names_follow_use_and_the_source_keeps_its_own(con):
    con.execute("CREATE SCHEMA dev; CREATE TABLE dev.orders AS SELECT 1 AS id, 9 AS v; USE dev")
    append("e.ndjson", [{"id": 1}, {"id": 1}])
    for table, options in ("orders", ""), ("d", ", tables := {d: 'orders'}"):
        assert streamed(con, f"SELECT sum(v) FROM {table} JOIN e USING (id)", f", 'e.ndjson'{options}") == plain(
            con, "SELECT 18"
        )
    assert streamed(con, "SELECT count(*) FROM orders", ", 'e.ndjson'") == plain(con, "SELECT 2")


def test_a_transaction_that_has_written_gets_no_stale_answer(con):
    sql = "SELECT count(*) FROM orders"
    con.begin()
    assert streamed(con, sql) == plain(con, sql)
    con.execute("DELETE FROM orders WHERE id = 1")
    with pytest.raises(duckdb.Error, match="COMMIT first"):
        streamed(con, sql)


def test_another_writer_and_a_view_of_the_clock_are_no_open_transaction(con):
    con.execute("CREATE VIEW loaded AS SELECT *, now() AS at_ FROM orders; CREATE TABLE busy AS SELECT 1 AS n")
    assert streamed(con, "SELECT count(*) FROM loaded") == [(20,)]
    done, other = threading.Event(), con.cursor()

    def write():
        while not done.is_set():
            other.execute("INSERT INTO busy VALUES (1)")

    (writer := threading.Thread(target=write)).start()
    try:
        assert streamed(con, "SELECT max(n) FROM busy") == [(1,)]
    finally:
        done.set(), writer.join()


@pytest.mark.slow
def test_views_over_our_macros_and_variables_through_macros(con):
    con.execute("""CREATE VIEW totals AS SELECT shop, sumIf(v, v > 1) AS v FROM orders GROUP BY shop;
        SET VARIABLE ab = 5; CREATE MACRO setting(name) AS getvariable(name); CREATE SCHEMA dev; USE dev""")
    sql = "SELECT sum(v) * main.setting('ab'), current_schema() FROM main.totals"
    assert streamed(con, sql) == plain(con, sql)
    assert query(con, "WITH orders AS (SELECT 1) FROM ubik_stream('SELECT count(*) FROM orders')") == [(20,)]


@pytest.mark.slow
def test_a_column_that_changes_its_type_stops_the_job_with_one_message(con):
    job = "SELECT max(v) FROM orders", ", checkpoint := 'job.duckdb'"
    streamed(con, *job)
    con.execute("ALTER TABLE orders ALTER v TYPE VARCHAR")
    with pytest.raises(duckdb.Error, match=r"^Invalid Input Error: UbikError: SOURCE_CHANGED: [^\n]*\nHint: [^\n]*$"):
        streamed(con, *job)


@pytest.mark.slow
def test_a_checkpoint_keeps_its_settings_and_notices_a_macro(con):
    sql, job = "SELECT f(day(ts)) AS d, count(*) FROM orders GROUP BY d", ", checkpoint := 'job.duckdb'"
    con.execute("SET TimeZone = 'Asia/Tokyo'; CREATE MACRO f(x) AS x")
    in_tokyo = streamed(con, sql, job)
    con.execute("SET TimeZone = 'America/Lima'")
    with pytest.warns(UserWarning, match="keeps its own timezone Asia/Tokyo"):
        assert streamed(con, sql, job) == in_tokyo != plain(con, sql)
    con.execute("SET TimeZone = 'Asia/Tokyo'; CREATE OR REPLACE MACRO f(x) AS x + 1")
    with pytest.raises(duckdb.Error, match="CHECKPOINT_JOB_MISMATCH"):
        streamed(con, sql, job)


def test_temp_macros_and_registered_frames(con):
    con.execute("CREATE TEMP MACRO f(x) AS x + 1").register("frame", pa.table({"x": [1, 2]}))
    assert ubik_duck.stream("SELECT sum(f(x)) AS s FROM frame", con=con).rows() == [{"s": 5}]
    with pytest.raises(duckdb.Error, match="before the query"):
        streamed(con, "SELECT sum(f(x)) FROM frame")


def test_params_keep_their_types_and_stay_text(con):
    sql, day = "SELECT $text AS t, $day + 1 AS d FROM orders WHERE ts < $time LIMIT $n", datetime.date(2026, 1, 1)
    params = {"text": "'; --\n", "day": day, "time": "2026-01-02", "n": 2}
    expected = con.execute(sql, params).fetchall()
    assert ubik_duck.stream(sql, con=con, params=params).relation().fetchall() == expected
    assert con.execute("FROM ubik_stream(?, params := ?)", [sql, params]).fetchall() == expected
    assert ubik_duck.stream("SELECT v + ? AS v FROM e", [{"v": 1}], params=[2]).rows() == [{"v": 3}]


def test_a_registered_function_is_in_every_stream(con):
    ubik_duck.register_function("shout", str.upper, [str], "VARCHAR")
    ubik_duck.register_function("dice", lambda x: random.random(), ["BIGINT"], float, side_effects=True)
    try:
        sql = "SELECT {0}(shop) AS s, {0}(max(shop)) FROM orders GROUP BY s"
        assert streamed(con, sql.format("shout")) == plain(con, sql.format("upper"))
        refusal("DETERMINISM_NOT_SUPPORTED", ubik_duck.stream, "SELECT dice(v) FROM orders", con=con, checkpoint="j")
        refusal("USAGE", ubik_duck.register_function, "upper", str.upper, [str], str)
    finally:
        functions.registered.clear()
        functions.generation += 1


def test_cursors_have_the_plugin_and_nothing_is_installed(con):
    con.close()
    with ubik_duck.connect("shop.duckdb", read_only=True) as reader:
        cursor = (parent := reader.cursor()).cursor()
        assert query(parent, "SELECT maxIf(1, true)") == [(1,)]
        assert query(
            cursor,
            "SELECT sumIf(n, n > 6), uniq(n), avgMerge(s) FROM ubik_stream('SELECT count(*) n, avgState(1) s FROM orders')",
        ) == [(20, 1, 1)]
    with duckdb.connect("shop.duckdb") as other:
        assert query(other.cursor(), "SELECT count(*) FROM duckdb_functions() WHERE NOT internal") == [(0,)]


def test_sqlalchemy():
    import sqlalchemy

    with sqlalchemy.create_engine("duckdb:///:memory:").connect() as con:
        ubik_duck.load(con).exec_driver_sql("CREATE TABLE t AS FROM range(4)")
        con.commit()
        assert con.exec_driver_sql("FROM ubik_stream('SELECT sum(range) FROM t')").all() == [(6,)]


def test_an_error_has_no_frames_of_ours(con):
    error = refusal("BIND_ERROR", ubik_duck.stream, "SELECT nope FROM orders", con=con)
    assert str(ROOT / "ubik_duck") not in "".join(traceback.format_exception(error))
    with pytest.raises(duckdb.Error, match=r"^Invalid Input Error: UbikError: BIND_ERROR: .*nope"):
        streamed(con, "SELECT nope FROM orders")


def test_editors_and_help_show_every_option():
    assert list(Keywords.__annotations__) == list(DECLARED)
    assert "watermark_delay: how far" in ubik_duck.stream.__doc__
